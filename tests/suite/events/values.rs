//! A value is what `to_jsonb` gives, in the stream and in a snapshot. Postgres is the judge.

use serde_json::{Value, json};

use crate::support::samples::{ODD_SETTINGS, Samples, USUAL_SETTINGS};
use crate::support::{Db, Exact, Pg, Rig, Rng, json_lines};

/// The output of the stream, and then of a snapshot.
fn stream_and_snapshot(rig: &Rig) -> [String; 2] {
    [rig.ok(&["run", "--once"]).stdout, rig.ok(&["snapshot"]).stdout]
}

/// Asserts that `field` of these events holds each row of each table, to the last digit.
fn assert_equal_to_jsonb(source: &Db, samples: &Samples, output: &str, field: &str) {
    let mut session = source.session();
    session.sql(USUAL_SETTINGS);
    session.sql("CREATE TEMP TABLE got (event jsonb)");
    let lines: Vec<_> = output.lines().collect();
    session.0.execute("INSERT INTO got SELECT unnest($1::text[])::jsonb", &[&lines]).unwrap();
    let differences = samples.tables().flat_map(|(table, name)| {
        session.rows(&format!(
            "SELECT '{name}', key, want.value, got.value
             FROM (SELECT n, key, value FROM {table} t, jsonb_each(to_jsonb(t))) want
             FULL JOIN (SELECT (event #>> '{{{field},n}}')::int n, key, value
                        FROM got, jsonb_each(event -> '{field}')
                        WHERE event ->> 'table' = '{table}') got USING (n, key)
             WHERE want.value::text IS DISTINCT FROM got.value::text LIMIT 2"
        ))
    });
    let differences = differences.collect::<Vec<_>>().join("\n");
    assert!(differences.is_empty(), "type|column|to_jsonb|{field}\n{differences}");
}

#[test]
fn every_built_in_type_equals_to_jsonb_whatever_the_databases_settings() {
    let source = Pg::with(&ODD_SETTINGS);
    let samples = Samples::for_server(&source);
    samples.create_types(&source);
    samples.create_tables(&source);
    assert_eq!(Samples::missing_from(&source), [""; 0]);
    let rig = Rig::follow(&source, "CREATE PUBLICATION walstep FOR ALL TABLES", &[]);
    samples.insert(&source, &mut Rng::from_env(1), 24);

    for output in stream_and_snapshot(&rig) {
        assert_equal_to_jsonb(&source, &samples, &output, "after");
    }
    let updates = samples.tables().map(|(table, _)| format!("UPDATE {table} SET n = n;"));
    source.sql(&updates.collect::<String>());
    assert_equal_to_jsonb(&source, &samples, &rig.ok(&["run", "--once"]).stdout, "before");
}

/// Inserts one row of these expressions, and gives it as stream and snapshot both deliver it.
fn delivered(source: &Db, types: &str, columns: &str) -> String {
    let schema = format!("{types}; CREATE TABLE v AS SELECT {columns} WITH NO DATA");
    let rig =
        Rig::follow(source, &format!("{schema}; ALTER TABLE v REPLICA IDENTITY FULL"), &["v"]);
    source.sql(&format!("INSERT INTO v SELECT {columns}"));
    let [streamed, read] = stream_and_snapshot(&rig).map(|line| {
        assert_eq!(line.lines().count(), 1, "{line:.500}");
        let fields: std::collections::HashMap<&str, &serde_json::value::RawValue> =
            serde_json::from_str(&line).unwrap();
        fields["after"].get().to_owned()
    });
    assert_eq!(streamed, read);
    streamed
}

fn parse(text: &str) -> Value {
    json_lines(text).remove(0)
}

fn database_in(server: &Pg, encoding: &str) -> Db {
    server.sql(&format!("CREATE DATABASE other ENCODING '{encoding}' TEMPLATE template0"));
    Db::at(server.server.url("other"))
}

#[test]
fn a_composite_and_an_extensions_type_are_text_and_a_name_is_qualified() {
    let row = delivered(
        &Pg::start(),
        "CREATE EXTENSION hstore; CREATE TYPE pair AS (a int, b text); CREATE TABLE other ()",
        "(1, 'x y')::pair one, ARRAY[(NULL, '')::pair] many, 'a=>1'::hstore map,
         'other'::regclass class",
    );
    let want = json!({
        "one": "(1,\"x y\")", "many": ["(,\"\")"], "map": "\"a\"=>\"1\"", "class": "public.other"
    });
    assert_eq!(parse(&row), want);
}

#[test]
fn a_type_of_the_users_is_not_taken_for_the_built_in_one_of_its_name() {
    let row = delivered(
        &Pg::start(),
        "CREATE TYPE public.int4 AS ENUM ('one'); CREATE TYPE public._bool AS ENUM ('{t}')",
        "'one'::public.int4 a, '{t}'::public._bool b",
    );
    assert_eq!(parse(&row), json!({"a": "one", "b": "{t}"}));
}

#[test]
fn json_that_jsonb_or_a_recursive_parser_would_refuse_arrives_whole() {
    let row = delivered(
        &Pg::start(),
        "",
        r#"(repeat('[', 5000) || repeat(']', 5000))::json deep, '"\u0000"'::json zero,
           '1e999999'::json huge"#,
    );
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    assert_eq!(row, format!(r#"{{"deep":{deep},"zero":"\u0000","huge":1e999999}}"#));
}

#[test]
fn a_latin1_database_arrives_as_utf8_names_included() {
    let server = Pg::start();
    let source = database_in(&server, "LATIN1");
    let schema = "CREATE TABLE años (número int PRIMARY KEY, señas text[])";
    let rig = Rig::follow(&source, schema, &["años"]);
    source.sql("INSERT INTO años VALUES (1, '{ñandú,ÿ}')");
    for event in stream_and_snapshot(&rig).map(|line| parse(&line)) {
        assert_eq!((&event["table"], &event["key"]), (&json!("años"), &json!({"número": 1})));
        assert_eq!(event["after"]["señas"], json!(["ñandú", "ÿ"]));
    }
}

#[test]
fn bytes_that_are_not_utf8_in_sql_ascii_are_replaced_and_stop_nothing() {
    let server = Pg::start();
    let bad = r"convert_from('\x61ff62', 'SQL_ASCII')";
    let columns = format!("{bad} bad, ARRAY[{bad}] list, to_json({bad}) doc, 'é'::text good");
    let row = delivered(&database_in(&server, "SQL_ASCII"), "", &columns);
    let bad = "a\u{fffd}b";
    assert_eq!(parse(&row), json!({"bad": bad, "list": [bad], "doc": bad, "good": "é"}));
}

#[test]
fn a_type_that_was_dropped_before_delivery_stops_nothing() {
    let source = Pg::start();
    let schema = "CREATE DOMAIN cents AS bigint; CREATE TYPE mood AS ENUM ('ok');
                  CREATE TABLE v (id int PRIMARY KEY, price cents, mood mood)";
    let rig = Rig::follow(&source, schema, &["v"]);
    source.each(&["INSERT INTO v VALUES (1, 250, 'ok')", "DROP TYPE cents, mood CASCADE"]);
    assert_eq!(rig.drain(&[])[0]["after"], json!({"id": 1, "price": 250, "mood": "ok"}));
}

#[test]
fn a_type_created_while_walstep_runs_is_known_at_its_first_row() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let mut running = rig.start(&["run"]);
    source.buy(1..=1);
    running.wait_for_events(1);
    source.sql(
        "CREATE DOMAIN cents AS numeric; ALTER TABLE purchases ADD tips cents[];
         INSERT INTO purchases (id, tips) VALUES (2, '{1.50}')",
    );
    running.wait_for_events(2);
    let event = Exact::parse(running.stdout().lines().last().unwrap());
    assert_eq!(event["after"]["tips"], Exact::parse("[1.50]"));
}

#[ignore = "runs in make test-long"]
#[test]
fn a_value_of_100_megabytes_is_delivered_to_stdout() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("INSERT INTO purchases (id, buyer) VALUES (1, repeat('0123456789', 10000000))");
    let line = rig.ok(&["run", "--once"]).stdout;
    let (_, rest) = line.split_once(r#""buyer":""#).unwrap();
    let (value, rest) = rest.split_at(100_000_000);
    assert!(value == "0123456789".repeat(10_000_000));
    assert!(rest.starts_with("\",") && rest.ends_with("}\n"), "{rest:.200}");
}
