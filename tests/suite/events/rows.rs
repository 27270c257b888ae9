//! `--rows` and `--whole-rows`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use walstep::runtime::digest::digest;
use walstep::state::position::Position;
use walstep::state::record;

use crate::support::{Pg, Rig, json_lines, row_ids};

/// Too long and too random to stay in its row, and different for each `id`.
const LARGE: &str = "(SELECT id || string_agg(md5(i::text), ' ') FROM generate_series(1, 200) i)";
const POSTS: &str = "CREATE TABLE posts (id int PRIMARY KEY, published bool, n int, body text)";
const PUBLISHED: [&str; 2] = ["--rows", "row.published"];

fn tail(rig: &Rig, args: &[&str]) -> Vec<Value> {
    rig.ok(&[&["tail", "--once"], args].concat()).events()
}

/// Each event as `[op, before, after]`.
fn changes(events: &[Value]) -> Value {
    events.iter().map(|event| json!([event["op"], event["before"], event["after"]])).collect()
}

#[test]
fn rows_makes_a_delete_of_what_stops_matching_and_shows_only_the_key_of_other_rows() {
    let source = Pg::start();
    let schema = "CREATE TABLE t (id int PRIMARY KEY, published bool);
        CREATE TABLE f (LIKE t INCLUDING ALL); ALTER TABLE f REPLICA IDENTITY FULL";
    let rig = Rig::follow(&source, schema, &["t", "f"]);
    let script = "INSERT INTO @ VALUES (1, true), (2, false), (3, true), (4, false);
        UPDATE @ SET published = true WHERE id = 2; UPDATE @ SET published = false WHERE id = 1;
        UPDATE @ SET id = 5 WHERE id = 2; UPDATE @ SET id = 6, published = false WHERE id = 3;
        DELETE FROM @ WHERE id = 4; DELETE FROM @ WHERE id = 5; TRUNCATE @";
    source.each(&[&script.replace('@', "t"), &script.replace('@', "f")]);
    let (key, row) = (|id| json!({"id": id}), |id| json!({"id": id, "published": true}));
    let expected = |entered: Value, old: &dyn Fn(i32) -> Value| {
        json!([
            ["insert", null, row(1)],
            ["insert", null, row(3)],
            ["update", entered, row(2)],
            ["delete", old(1), null],
            ["update", old(2), row(5)],
            ["delete", old(3), null],
            ["delete", key(4), null],
            ["delete", old(5), null],
            ["truncate", null, null]
        ])
    };
    let events = tail(&rig, &PUBLISHED);
    assert_eq!(changes(&events[..9]), expected(Value::Null, &key));
    assert_eq!(changes(&events[9..]), expected(key(2), &row));
    assert_eq!(events[5]["key"], key(3));

    // An event has the id that it has with no filter, and `--when` sees what `--rows` made of it.
    let deletes = tail(&rig, &[&PUBLISHED[..], &["--when", "op == 'delete'"]].concat());
    assert_eq!((deletes.len(), &deletes[0]["id"]), (8, &tail(&rig, &[])[5]["id"]));

    let records = tail(&rig, &[&PUBLISHED[..], &["--format", "debezium"]].concat());
    let ops = String::from_iter(records.iter().map(|record| record["op"].as_str().unwrap()));
    assert_eq!(ops, "ccuddcdddt".repeat(2));
    assert_eq!(records[12]["before"], json!({"id": 2, "published": null}));

    // A replay gives the same, whether or not its file has been through `--rows`.
    for (file, args) in [("raw", &[][..]), ("filtered", &PUBLISHED[..])] {
        rig.write(file, rig.ok(&[&["tail", "--once"], args].concat()).stdout);
        let replayed = rig.ok(&[&["replay", file], &PUBLISHED[..]].concat()).events();
        assert_eq!(changes(&replayed), changes(&events), "{file}");
    }

    assert_eq!(changes(&rig.drain(&PUBLISHED)), changes(&events));
    source.sql("INSERT INTO t VALUES (7, false), (8, true); SELECT pg_switch_wal()");
    rig.drain(&PUBLISHED);
    rig.run(&["snapshot"]).exits(2).says(&["the same --rows as `run`"]);
    assert_eq!(row_ids(&rig.ok(&[&["snapshot"], &PUBLISHED[..]].concat()).events()), [8]);
    rig.ok(&["run", "--once", "--rows", "row.id > 1"]).says(&["--rows has changed"]);
}

#[test]
fn a_stored_position_remembers_the_rows_of_the_last_run() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3/rows");
    let position: Position = record::read(&folder).unwrap().unwrap();
    assert_eq!(position.last_run.unwrap().rows, Some(digest("row.published") as u32));
}

#[test]
fn whole_rows_are_read_many_to_a_query_each_with_its_own_values_and_no_excluded_one() {
    let source = Pg::with(&[("shared_preload_libraries", "pg_stat_statements")]);
    let schema = format!(
        "CREATE EXTENSION pg_stat_statements; {POSTS}; ALTER TABLE posts ADD secret text;
         CREATE TABLE notes (LIKE posts INCLUDING ALL);
         INSERT INTO posts SELECT id, true, 0, {LARGE}, 'SECRET' || {LARGE}
             FROM generate_series(1, 600) id;
         UPDATE posts SET body = repeat(body, 200) WHERE id IN (7, 8);
         INSERT INTO notes SELECT id, true, 0, 'note' || body FROM posts WHERE id > 500;
         CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT (id, body) ON posts, notes TO reader"
    );
    let mut rig = Rig::follow(&source, &schema, &["posts", "notes"]);
    let body = |table: &str| -> BTreeMap<String, String> {
        let rows = source.rows(&format!("SELECT id, body FROM {table}"));
        rows.iter()
            .map(|row| row.split_once('|').unwrap())
            .map(|(id, body)| (id.into(), body.into()))
            .collect()
    };
    source.sql("UPDATE posts SET n = 1 WHERE id <= 500");
    source.sql(
        "DO $$ BEGIN FOR i IN 501..600 LOOP
             UPDATE posts SET n = 1 WHERE id = i; UPDATE notes SET n = 1 WHERE id = i; COMMIT;
         END LOOP; END $$",
    );
    source.sql("DELETE FROM posts WHERE id = 3");
    rig.set_env("WALSTEP_SOURCE", source.url().replace("postgres@", "reader@"));
    rig.set_env("WALSTEP_EXCLUDE_COLUMN", "posts.secret");
    let done = rig.ok(&["run", "--once", "--whole-rows", "--sink", "file:out"]);
    done.says(&["body stays unchanged", "the row has gone"]);

    let bodies = BTreeMap::from(["posts", "notes"].map(|table| (table, body(table))));
    let events = rig.json_lines("out");
    assert_eq!(events.len(), 701);
    assert_eq!(events.iter().filter(|event| event["last"] == true).count(), 102);
    assert!(events.is_sorted_by_key(|event| event["id"].as_str()));
    for event in &events[..700] {
        let body = bodies[event["table"].as_str().unwrap()].get(&event["key"]["id"].to_string());
        assert!(event["after"]["body"] == json!(body), "{}", event["key"]);
        assert_eq!(event["unchanged"], json!(body.is_none().then_some(["body"])));
    }
    assert!(!rig.read("out").contains("SECRET"));
    let queries = source.number(
        "SELECT sum(calls) FROM pg_stat_statements WHERE query LIKE '%WITH RECURSIVE found (place%'",
    );
    assert!((1..50).contains(&queries), "{queries} queries for 700 rows");
}

#[test]
fn whole_rows_take_flat_memory() {
    let source = Pg::start();
    let schema = format!(
        "{POSTS}; INSERT INTO posts SELECT id, true, 0, repeat('x', 400000) FROM generate_series(1, 150) id"
    );
    let rig = Rig::follow(&source, &schema, &["posts"]);
    source.sql("UPDATE posts SET n = 1");
    let mut running = rig.start(&["run", "--whole-rows", "--when", "key.id == 150"]);
    assert_eq!(running.wait_for_events(1)[0]["after"]["body"].as_str().unwrap().len(), 400_000);
    let peak = running.peak_data_megabytes();
    assert!(peak < 30.0, "{peak} MB for 60 MB of values");
}

#[test]
fn rows_reads_large_values_and_rejects_what_it_cannot_judge() {
    let source = Pg::start();
    let schema = format!(
        "{POSTS}; CREATE TABLE whole (LIKE posts INCLUDING ALL);
         ALTER TABLE whole REPLICA IDENTITY FULL; CREATE ROLE reader LOGIN REPLICATION;
         INSERT INTO posts SELECT id, false, 1, {LARGE} FROM generate_series(1, 3) id;
         INSERT INTO whole TABLE posts LIMIT 1"
    );
    let mut rig = Rig::follow(&source, &schema, &["posts", "whole"]);
    source.sql(
        "UPDATE whole SET published = true; UPDATE posts SET published = true WHERE id = 1;
         UPDATE posts SET n = 0 WHERE id = 2; UPDATE posts SET n = 2 WHERE id = 3;
         DELETE FROM posts WHERE id = 3",
    );
    let body = json!(source.value("SELECT body FROM posts WHERE id = 1"));
    let ops = |events: &[Value]| {
        String::from_iter(events.iter().map(|it| &it["op"].as_str().unwrap()[..1]))
    };
    let events = tail(&rig, &PUBLISHED);
    assert_eq!(ops(&events), "uuddd");
    assert_eq!([&events[0]["after"]["body"], &events[1]["after"]["body"]], [&body; 2]);
    assert_eq!(events[0]["before"], json!({"id": 1}));
    // The value of a row that has gone is not known, and so is not taken for null.
    assert_eq!(ops(&tail(&rig, &["--rows", "(row.body or '')[:1] != '2'"])), "uuddd");
    let failing = rig.run(&["tail", "--once", "--rows", "1 // row.n > 0"]);
    failing.exits(1).prints(&["--rows failed"]).says(&["1 rejection"]);

    // Only the row that matches needs its value.
    rig.set_env("WALSTEP_SOURCE", source.url().replace("postgres@", "reader@"));
    let fix = r#"GRANT SELECT ("id", "body", "published") ON "public"."posts" TO "reader";"#;
    rig.run(&[&["doctor"], &PUBLISHED[..]].concat()).prints(&["if --rows reads", fix]);
    assert_eq!(ops(&rig.drain(&[&PUBLISHED[..], &["--dead-letter", "dead"]].concat())), "uddd");
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), [1]);
    source.sql(fix);
    let replayed = rig.ok(&[&["replay", "dead"], &PUBLISHED[..]].concat()).events();
    assert_eq!(replayed[0]["after"]["body"], body);

    // What a row holds after it has stopped matching reaches neither an event nor a template.
    source.sql("UPDATE posts SET n = 5 WHERE id = 1");
    source.sql("UPDATE posts SET published = false, body = 'DRAFT' || body WHERE id = 1");
    let hook = ["--sink", "http://127.0.0.1:1", "--body", "{{ after | tojson }}"];
    let done = rig.ok(&[&["tail", "--once"], &PUBLISHED[..], &hook].concat()).hides(&["DRAFT"]);
    assert_eq!(ops(&done.says(&["no longer matches --rows"]).events()), "ud");
}

#[test]
fn rows_refuses_a_copy_a_wrong_name_and_a_table_with_no_key_or_a_deferrable_one() {
    let source = Pg::start();
    let rig = Rig::follow(&source, POSTS, &["posts"]);
    let once = |args: &[&str]| rig.run(&[&["run", "--once"], args].concat());
    let copy = ["--sink", "postgres://127.0.0.1:1/copy"];
    once(&[&copy[..], &PUBLISHED].concat()).exits(2).says(&["a copy must receive every change"]);
    once(&[&copy[..], &["--whole-rows"]].concat()).exits(2).says(&["always holds whole rows"]);
    once(&["--rows", "after.published"]).exits(2).says(&["--rows uses after", "row.NAME"]);
    once(&["--rows", "row.publishd"]).exits(0).says(&["row.publishd", "Did you mean published?"]);

    let mut running = rig.start(&[&["run"], &PUBLISHED[..]].concat());
    source.sql("INSERT INTO posts VALUES (1, true)");
    running.wait_for_events(1);
    source.sql(
        "CREATE TABLE logs (published bool); ALTER TABLE logs REPLICA IDENTITY FULL;
         ALTER PUBLICATION walstep ADD TABLE logs",
    );
    source.sql("INSERT INTO logs VALUES (true); INSERT INTO posts VALUES (2, true)");
    let refusal = ["the events of public.logs have no key", r#"--when 'table != "logs"'"#];
    running.wait().exits(1).says(&refusal);
    once(&PUBLISHED).exits(2).says(&refusal);
    rig.run(&[&["doctor"], &PUBLISHED[..]].concat()).exits(1).prints(&refusal);
    let without_logs = [&PUBLISHED[..], &["--when", r#"table != "logs""#]].concat();
    assert_eq!(row_ids(&rig.drain(&without_logs)), [2]);

    let mut running = rig.start(&[&["run"], &without_logs[..]].concat());
    source.sql("INSERT INTO posts VALUES (3, true)");
    running.wait_for_events(1);
    source.sql(
        "ALTER TABLE posts DROP CONSTRAINT posts_pkey, ADD PRIMARY KEY (id) DEFERRABLE,
             REPLICA IDENTITY FULL;
         UPDATE posts SET id = 3 - id WHERE id < 3",
    );
    let refusal = ["the key of public.posts is deferrable", "backfill --table public.posts"];
    assert_eq!(running.wait().exits(1).says(&refusal).events().len(), 1);
    once(&without_logs).exits(2).says(&refusal);
    source.sql("ALTER TABLE posts DROP CONSTRAINT posts_pkey, ADD PRIMARY KEY (id)");
    rig.ok(&["backfill", "--table", "public.posts"]);
    assert_eq!(row_ids(&rig.drain(&without_logs)), [2, 1, 1, 2, 3]);

    source.sql(
        "CREATE TABLE parted (id int PRIMARY KEY, published bool) PARTITION BY RANGE (id);
         CREATE TABLE part (id int PRIMARY KEY DEFERRABLE, published bool);
         ALTER TABLE part REPLICA IDENTITY FULL; ALTER TABLE parted ATTACH PARTITION part DEFAULT",
    );
    rig.ok(&["init", "--table", "parted"]);
    source.sql("INSERT INTO parted VALUES (1, true)");
    once(&without_logs).exits(1).says(&["the key of public.parted is deferrable"]);
}
