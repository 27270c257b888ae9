//! The keys of Debezium's records, as a `pipe:` handler and Redis get them.

use serde_json::value::RawValue;

use crate::support::{Pg, Redis, Rig};

const SCHEMA: &str = "
    CREATE TABLE stock (id int, shop text, count int, PRIMARY KEY (shop, id) INCLUDE (count));
    CREATE TABLE whole (id int, shop text, PRIMARY KEY (shop, id));
    CREATE TABLE indexed (a int NOT NULL, b int NOT NULL, c int PRIMARY KEY, CONSTRAINT ba UNIQUE (b, a));
    CREATE TABLE keyless (count int);
    CREATE TABLE seats (id int PRIMARY KEY DEFERRABLE); ALTER TABLE seats REPLICA IDENTITY FULL;
    ALTER TABLE whole REPLICA IDENTITY FULL;
    ALTER TABLE indexed REPLICA IDENTITY USING INDEX ba;
    ALTER TABLE keyless REPLICA IDENTITY FULL";

const KEEP: &str = r#"pipe:while read -r line; do printf '%s\n' "$line" >>lines; echo ok; done"#;
const REJECT: &str = "pipe:while read -r line; do echo reject no; done";

fn follow(source: &Pg) -> Rig {
    let rig = Rig::follow(source, SCHEMA, &["stock", "whole", "indexed", "keyless", "seats"]);
    rig.with_env("WALSTEP_FORMAT", "debezium").with_env("WALSTEP_OUTBOX", "news")
}

/// Takes the lines that the handler has kept. Gives each record's `op`, and its key's own text.
fn take_keys(rig: &Rig) -> Vec<String> {
    #[derive(serde::Deserialize)]
    struct Line {
        events: Vec<serde_json::Value>,
        keys: Vec<Box<RawValue>>,
    }
    let mut found = Vec::new();
    for line in rig.read("lines").lines() {
        let Line { events, keys } = serde_json::from_str(line).unwrap();
        assert_eq!(events.len(), keys.len(), "{line}");
        let ops = events.iter().map(|record| record["op"].as_str().unwrap());
        found.extend(ops.zip(keys).map(|(op, key)| format!("{op} {key}")));
    }
    rig.write("lines", "");
    found
}

#[test]
fn a_handler_gets_each_records_key_in_the_keys_own_order_also_from_dead_letters() {
    const CHANGES: &str = "
        INSERT INTO stock VALUES (1, 'a', 5); UPDATE stock SET count = 4; UPDATE stock SET id = 2;
        INSERT INTO whole VALUES (1, 'b'); DELETE FROM whole; INSERT INTO indexed VALUES (1, 2, 3);
        INSERT INTO keyless VALUES (1); DELETE FROM keyless; TRUNCATE stock, indexed;
        SELECT pg_logical_emit_message(true, 'news', 'hello')";
    let expected = [
        r#"c {"shop":"a","id":1}"#,
        r#"u {"shop":"a","id":1}"#,
        r#"d {"shop":"a","id":1}"#,
        r#"c {"shop":"a","id":2}"#,
        r#"c {"shop":"b","id":1}"#,
        r#"d {"shop":"b","id":1}"#,
        r#"c {"b":2,"a":1}"#,
        "c null",
        "d null",
        "t null",
        "t null",
        r#"m {"prefix":"news"}"#,
    ];
    let source = Pg::start();
    let rig = follow(&source);
    source.sql(CHANGES);
    rig.ok(&["run", "--once", "--sink", KEEP]);
    assert_eq!(take_keys(&rig), expected);

    source.sql(CHANGES);
    rig.ok(&["run", "--once", "--sink", REJECT, "--dead-letter", "dead"]);
    rig.write("stored", include_str!("../../fixtures/v3/debezium/dead-letters-with-keys.jsonl"));
    for file in ["dead", "stored"] {
        rig.ok(&["replay", file, "--sink", KEEP]).hides(&["WARN"]);
        assert_eq!(take_keys(&rig), expected, "{file}");
    }

    // In a swap, the second row's tombstone would erase the first row.
    source.sql("INSERT INTO seats VALUES (1), (2); UPDATE seats SET id = 3 - id");
    rig.ok(&["run", "--once", "--sink", KEEP]);
    assert_eq!(take_keys(&rig), ["c null", "c null", "d null", "c null", "d null", "c null"]);

    // A `--when` that fails sets its event aside by another way.
    source.sql("INSERT INTO stock VALUES (3, 'c', 0)");
    rig.ok(&[
        "run",
        "--once",
        "--sink",
        KEEP,
        "--when",
        "1 // after.count",
        "--dead-letter",
        "odd",
    ]);
    rig.ok(&["replay", "odd", "--sink", KEEP]);
    assert_eq!(take_keys(&rig), [r#"c {"shop":"c","id":3}"#]);

    // A null key would say that the row has none.
    rig.write("records", include_str!("../../fixtures/v3/debezium/change-lsn.jsonl"));
    rig.ok(&["replay", "records", "--sink", KEEP]).says(&["without `keys`"]);
    let lines = rig.json_lines("lines");
    assert!(!lines.is_empty() && lines.iter().all(|line| line.get("keys").is_none()), "{lines:?}");
    rig.write("lines", "");

    // The backlog has a name that the catalog has forgotten.
    source.each(&["UPDATE stock SET count = 1", "ALTER TABLE stock RENAME id TO item"]);
    rig.ok(&["snapshot", "--table", "stock", "--sink", KEEP]);
    assert_eq!(take_keys(&rig), [r#"u {"shop":"c","id":3}"#, r#"r {"shop":"c","item":3}"#]);

    source.sql("INSERT INTO whole SELECT id, repeat('k', 200) FROM generate_series(1, 100) id");
    rig.ok(&["run", "--once", "--sink", KEEP, "--max-body", "4000B"]);
    assert!(rig.read("lines").lines().all(|line| line.len() <= 4000));
    assert_eq!(take_keys(&rig).len(), 100);
}

#[test]
fn redis_gets_a_key_in_its_own_order_and_never_a_part_of_a_key() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = follow(&source);
    source.sql(
        "CREATE TABLE part (a int, b int, c int GENERATED ALWAYS AS (b + 1) STORED, PRIMARY KEY (a, c));
         ALTER PUBLICATION walstep ADD TABLE part",
    );
    source.sql(
        "INSERT INTO stock VALUES (1, 'a'); DELETE FROM stock; INSERT INTO part VALUES (1, 2)",
    );
    rig.run(&["run", "--once", "--sink", &redis.url(), "--stream", "all"]);
    let entries: Vec<(String, Vec<String>)> = redis.ask("XRANGE all - +");
    let keys: Vec<_> = entries.iter().map(|(_, fields)| fields[3].as_str()).collect();
    let key = r#"{"shop":"a","id":1}"#;
    assert_eq!(keys, [key, key, key, "null"]);
}
