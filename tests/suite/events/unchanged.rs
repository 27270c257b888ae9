//! Large values that Postgres did not send again, as templates and `--when` see them.

use serde_json::{Value, json};

use crate::support::{self, Db, Done, Pg, Receiver, Rig, json_lines, left_out_before, row_ids};

/// Too long and too random to stay in its row.
const LARGE: &str = "(SELECT string_agg(md5(i::text), ' ') FROM generate_series(1, 200) i)";
const ARTICLES: &str = "CREATE TABLE articles (id int PRIMARY KEY, title text, body text)";

/// `tail` consumes nothing, and contacts no sink.
fn preview(rig: &Rig, body: &str, args: &[&str]) -> Done {
    rig.run(&[&["tail", "--once", "--sink", "http://127.0.0.1:1", "--body", body], args].concat())
}

#[track_caller]
fn rendered(done: Done) -> Vec<Value> {
    done.exits(0).events().iter().map(|event| event["rendered"].clone()).collect()
}

#[test]
fn an_unchanged_value_is_what_the_stream_gave_however_it_is_read() {
    let source = Pg::start();
    let schema = r#"CREATE EXTENSION citext; CREATE TYPE pair AS (a text, at timestamptz);
        CREATE TYPE kind AS ENUM ('new'); CREATE DOMAIN sort AS kind;
        CREATE TABLE t (name citext, at timestamptz, sort sort, path int[], n int, body text,
            "a doc" jsonb, padded char(9000), list timestamptz[], pair pair, bytes bytea,
            PRIMARY KEY (name, at, sort, path));
        ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'"#;
    let rig = Rig::follow(&source, schema, &["t"]);
    source.sql(&format!(
        r"INSERT INTO t VALUES ('it''s \', now(), 'new', '{{1,2}}', 0, {LARGE},
            jsonb_build_object('price', 1.50, 'text', {LARGE}), {LARGE},
            ARRAY(SELECT now() + random() * interval '9 years' FROM generate_series(1, 900)),
            ({LARGE}, now()), convert_to({LARGE}, 'UTF8'))"
    ));
    let mut row = rig.drain(&[])[0]["after"].clone();
    source.sql("UPDATE t SET n = 1");
    row["n"] = 1.into();
    let body = r#"{"whole": {{ after | tojson }}, "price": "{{ after['a doc'].price }}",
        "named": {{ after[unchanged[0]] | tojson }}, "unchanged": {{ unchanged | length }},
        "looped": "{% for name in after %}x{% endfor %}"}"#;
    let expected = [json!({
        "whole": row, "price": "1.50", "named": row["body"], "unchanged": 6, "looped": "x".repeat(11)
    })];
    assert_eq!(rendered(preview(&rig, body, &[])), expected);
    let each =
        "[{{ events[0].after | tojson }}, {{ events | map(attribute='after.body') | tojson }}]";
    let seen = rendered(preview(&rig, each, &["--per", "transaction"]));
    assert_eq!(seen, [json!([row, [row["body"]]])]);
    for (sink, setting, field) in [
        ("redis://127.0.0.1:1", "--stream", "stream"),
        ("ntfy+http://127.0.0.1:1/topic", "--title", "title"),
    ] {
        let tail = ["tail", "--once", "--sink", sink, setting, "{{ after['a doc'].price }}"];
        assert_eq!(rendered(rig.run(&tail))[0][field], "1.50");
    }

    // The event itself stays as Postgres sent it.
    rig.ok(&["run", "--once", "--sink", "file:out", "--when", "after['a doc'].price > 1"]);
    assert_eq!(rig.json_lines("out")[0]["after"].get("body"), None);
    let hook = Receiver::ok();
    rig.ok(&["replay", "out", "--sink", &hook.url(), "--body", body]);
    assert_eq!([hook.requests()[0].json()], expected);

    // Its size does not count against the template.
    source.sql("UPDATE t SET body = repeat('x', 17 << 20); UPDATE t SET n = 2");
    let length = preview(&rig, "{{ after.body | trim | length }}", &["--when", "after.n == 2"]);
    assert_eq!(rendered(length), [17 << 20]);
}

#[test]
fn an_unchanged_value_comes_from_its_own_row_and_column_or_the_log_says_why_not() {
    let source = Pg::start();
    let tables =
        ["renamed", "swapped", "shifted", "dropped", "readded", "moved", "parent", "hidden"];
    let mut schema = String::from(
        "CREATE TABLE parted (id int PRIMARY KEY, n int, pw text, body text) PARTITION BY HASH (id);
         CREATE TABLE part PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);",
    );
    schema.extend(tables.map(|name| format!("CREATE TABLE {name} (LIKE parted INCLUDING ALL);")));
    let tables = [&tables[..], &["parted"]].concat();
    let rig = Rig::follow(&source, &schema, &tables);
    for table in &tables {
        source.sql(&format!("INSERT INTO {table} VALUES (1, 0, 'SECRET', 'body ' || {LARGE})"));
    }
    let hide = ["--exclude-column", "hidden.pw"];
    rig.drain(&hide);
    let mut older_migration = source.session();
    older_migration.sql("BEGIN; SELECT pg_current_xact_id()");
    source.sql(&String::from_iter(tables.iter().map(|name| format!("UPDATE {name} SET n = 1;"))));
    older_migration.sql(
        "ALTER TABLE hidden RENAME body TO old; ALTER TABLE hidden RENAME pw TO body;
         ALTER TABLE hidden ADD town text; COMMIT",
    );
    source.sql(
        "ALTER TABLE renamed RENAME body TO content; ALTER TABLE renamed RENAME id TO number;
         ALTER TABLE renamed RENAME TO newer;
         ALTER TABLE swapped RENAME body TO x; ALTER TABLE swapped RENAME pw TO body;
         ALTER TABLE swapped RENAME x TO pw;
         ALTER TABLE shifted RENAME body TO old; ALTER TABLE shifted ADD body text;
         DROP TABLE dropped;
         ALTER TABLE readded DROP body, ADD body text DEFAULT 'other';
         UPDATE moved SET id = 2;
         CREATE TABLE child () INHERITS (parent); INSERT INTO child VALUES (1, 0, '', 'other')",
    );
    let body = r#""{{ table }}:{{ (after.body or '')[:4] }}""#;
    let done = preview(&rig, body, &["--when", "table != 'hidden'"]).says(&[
        "public.dropped: the table has gone (1 such read so far)",
        "public.readded: the column was dropped",
        "public.moved: the row has gone, or has another key (3 such reads so far)",
    ]);
    let expected = "renamed:body swapped:body shifted:body dropped: readded: moved: parent:body \
        parted:body moved:body";
    assert_eq!(rendered(done), Vec::from_iter(expected.split(' ')));
    let only_hidden = [&hide[..], &["--when", "table == 'hidden'"]].concat();
    let done = preview(&rig, "{{ after | tojson }}", &only_hidden).hides(&["SECRET"]);
    assert!(rendered(done)[0]["body"].as_str().unwrap().starts_with("body "));
}

#[test]
fn a_row_is_read_only_while_the_publications_row_filter_lets_it_through() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let schema = format!(
        "{ARTICLES};
         INSERT INTO articles SELECT id, 'draft', {LARGE} FROM generate_series(1, 2) id;
         CREATE PUBLICATION walstep FOR TABLE articles WHERE (id > 10)"
    );
    let rig = Rig::follow(&source, &schema, &[]);
    source.sql("UPDATE articles SET id = id + 10");
    source.sql("ALTER PUBLICATION walstep SET TABLE articles WHERE (id = 11)");
    let done = preview(&rig, r#""{{ op }} {{ after.body is string }}""#, &[]);
    assert_eq!(rendered(done), ["insert true", "insert false"]);
}

#[test]
fn a_value_that_cannot_be_read_is_a_rejection_that_was_warned_of_with_its_fix() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "1GB")]);
    let mut rig = Rig::follow(&source, ARTICLES, &["articles"]);
    let when = ["--when", "op == 'update' and after.body"];
    let doctor = |rig: &Rig| rig.ok(&[&["doctor"], &when[..]].concat());
    doctor(&rig).prints(&["0 warnings"]);
    source.sql(&format!("INSERT INTO articles VALUES (1, 'first', {LARGE})"));
    doctor(&rig).prints(&["the present value", "REPLICA IDENTITY FULL", "1 warning"]);
    rig.ok(&[&["run", "--once"], &when[..]].concat()).hides(&["WARN"]);

    source.sql(
        "CREATE ROLE reader LOGIN REPLICATION; ALTER TABLE articles ENABLE ROW LEVEL SECURITY;
         UPDATE articles SET title = 'second'",
    );
    rig.set_env("WALSTEP_SOURCE", source.url().replace("postgres@", "reader@"));
    // No value is read here, so the role needs no privilege.
    let unread = "{{ events | selectattr('after') | map(attribute='after.title') | tojson }}";
    let args = ["--per", "transaction", "--when", "after and (after.id == 1 or after.body)"];
    assert_eq!(rendered(preview(&rig, unread, &args)), [json!(["second"])]);

    let fix = r#"GRANT SELECT ("id", "body") ON "public"."articles" TO "reader"; ALTER ROLE "reader" BYPASSRLS;"#;
    let warning = ["the role reader may not read public.articles", fix];
    doctor(&rig).prints(&warning);
    rig.ok(&[&["run", "--once", "--dead-letter", "dead"], &when[..]].concat()).says(&warning);
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), [1]);
    source.sql(fix);
    assert_eq!(row_ids(&rig.ok(&[&["replay", "dead"], &when[..]].concat()).events()), [1]);

    // Only the partition has a key, so the events have none.
    rig.set_env("WALSTEP_SOURCE", source.url());
    source.sql(
        "CREATE TABLE logs (id int, n int, body text) PARTITION BY LIST (id);
         CREATE TABLE log PARTITION OF logs (PRIMARY KEY (id)) DEFAULT;
         ALTER PUBLICATION walstep ADD TABLE logs",
    );
    source.sql(&format!("INSERT INTO logs VALUES (1, 0, {LARGE}); UPDATE logs SET n = 1"));
    let run = rig.run(&[&["run", "--once"], &when[..]].concat());
    run.exits(1).says(&["whose events have no whole key", "the event has no whole key", "--skip"]);
}

#[test]
fn an_unchanged_value_is_converted_from_the_databases_encoding_as_the_stream_is() {
    let server = Pg::start();
    for encoding in ["win1252", "sql_ascii"] {
        server.sql(&format!("CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0"));
        let source = Db::at(server.server.url(encoding));
        source.sql("CREATE TABLE t (name text PRIMARY KEY, n int, body text)");
        let rig = Rig::new(&source).with_env("WALSTEP_SLOT", encoding);
        rig.ok(&["init", "--table", "t"]);
        source.sql(&format!(
            r"INSERT INTO t VALUES (E'\xe9', 0, E'\xe9\x81' || {LARGE}); UPDATE t SET n = 1"
        ));
        let bodies = rendered(preview(&rig, "{{ after.body | tojson }}", &[]));
        assert_eq!(bodies[1], bodies[0], "{encoding}");
    }
}

#[test]
fn a_read_that_waits_for_a_migration_is_made_again_under_the_new_names() {
    let source = Pg::start();
    let rig = Rig::follow(&source, ARTICLES, &["articles"]);
    source.sql(&format!("INSERT INTO articles VALUES (1, 'first', {LARGE})"));
    let when = "op == 'insert' or after[unchanged[0]] | length > 1000";
    let mut running = rig.start(&["run", "--timeout", "60s", "--when", when]);
    running.wait_for_events(1);
    let migrations = [
        "ALTER TABLE articles RENAME body TO x; ALTER TABLE articles RENAME title TO body;
         ALTER TABLE articles RENAME x TO title",
        "ALTER TABLE articles RENAME TO posts",
    ];
    for (done, migration) in migrations.into_iter().enumerate() {
        let frozen = support::freeze([running.pid()]);
        source.sql("UPDATE articles SET id = id");
        let mut migrator = source.session();
        migrator.sql("BEGIN; LOCK articles");
        frozen.thaw();
        source.wait_until(
            "SELECT count(*) = 1 FROM pg_stat_activity
             WHERE wait_event_type = 'Lock' AND query LIKE '-- Some values%'",
        );
        migrator.sql(&format!("{migration}; COMMIT"));
        running.wait_for_events(done + 2);
    }
    running.stop().says(&["altered meanwhile"]);
}
