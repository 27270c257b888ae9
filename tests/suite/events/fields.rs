//! The fields of an event: ids, keys and old rows, which rows and columns, and the outbox.

use serde_json::{Value, json};

use crate::support::{Pg, Rig, lsn, row_ids};

/// For each event, an array of these fields. One that is left out shows as `"absent"`.
pub fn pick(events: &[Value], fields: &[&str]) -> Value {
    let field = |event: &Value, name| event.get(name).cloned().unwrap_or(json!("absent"));
    events.iter().map(|it| fields.iter().map(|name| field(it, name)).collect::<Value>()).collect()
}

const ROWS: &[&str] = &["op", "key", "before", "after", "unchanged"];

#[test]
fn an_event_names_its_transaction_as_postgres_does() {
    let source = Pg::with(&[("track_commit_timestamp", "on")]);
    let rig = Rig::shop(&source);
    source.buy_many(1..=1, 2);
    let flushed = source.flushed_lsn();
    let events = rig.drain(&[]);

    let xid = source.number("SELECT DISTINCT xmin::text FROM purchases");
    let committed_at = source.value(&format!(
        r#"SELECT to_char(pg_xact_commit_timestamp('{xid}'), 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"#
    ));
    assert_eq!(
        pick(&events, &["schema", "table", "xid", "committed_at", "seq", "last", "prefix"]),
        json!([
            ["public", "purchases", xid, committed_at, 1, false, "absent"],
            ["public", "purchases", xid, committed_at, 2, true, "absent"],
        ])
    );
    let end = lsn(events[0]["lsn"].as_str().unwrap());
    assert!(end <= lsn(&flushed));
    let (tag, rest) = events[1]["id"].as_str().unwrap().split_at(8);
    assert!(tag.bytes().all(|digit| digit.is_ascii_hexdigit()), "{tag}");
    assert_eq!(rest, format!("-{end:016x}-0000000002"));
}

#[test]
fn ids_sort_in_delivery_order_and_each_slot_has_its_own_tag() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let other = ["--slot", "other", "--publication", "walstep"];
    rig.ok(&[&["init"], &other[..]].concat());
    // The rows of a COPY share one WAL record, and the first to begin is the last to commit.
    let mut slow = source.session();
    slow.sql("BEGIN; INSERT INTO purchases VALUES (0)");
    source.sql("COPY purchases (id) FROM PROGRAM 'seq 1 120'");
    slow.sql("COMMIT");

    let [ours, theirs] = [rig.drain(&[]), rig.drain(&other)].map(|events| {
        events.iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    });
    assert_eq!(ours.len(), 121);
    assert!(ours.is_sorted_by(|a, b| a < b), "{ours:?}");
    assert_ne!(ours[0][..8], theirs[0][..8]);
    assert_eq!(ours[0][8..], theirs[0][8..]);
}

#[test]
fn null_unchanged_and_absent_are_three_things() {
    let source = Pg::start();
    let schema = "CREATE TABLE p (id int PRIMARY KEY, stock int, manual text);
                  ALTER TABLE p ALTER manual SET STORAGE EXTERNAL";
    let rig = Rig::follow(&source, schema, &["p"]);
    source.each(&[
        "INSERT INTO p VALUES (1, 5, repeat('x', 3000))",
        "UPDATE p SET stock = NULL",
        "UPDATE p SET id = 2",
        "UPDATE p SET manual = NULL",
        "DELETE FROM p",
    ]);
    let long = "x".repeat(3000);
    assert_eq!(
        pick(&rig.drain(&[]), ROWS),
        json!([
            ["insert", {"id": 1}, null, {"id": 1, "stock": 5, "manual": long}, "absent"],
            ["update", {"id": 1}, null, {"id": 1, "stock": null}, ["manual"]],
            ["update", {"id": 2}, {"id": 1}, {"id": 2, "stock": null}, ["manual"]],
            ["update", {"id": 2}, null, {"id": 2, "stock": null, "manual": null}, "absent"],
            ["delete", {"id": 2}, {"id": 2}, null, "absent"],
        ])
    );
}

#[test]
fn identity_full_gives_the_old_row_and_keeps_the_primary_key() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE p (id int, stock int, manual text, PRIMARY KEY (id) INCLUDE (stock));
                  ALTER TABLE p ALTER manual SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
                  CREATE TABLE keyless (n int); ALTER TABLE keyless REPLICA IDENTITY FULL;
                  INSERT INTO p VALUES (1, NULL, repeat('x', 3000)); \
                  INSERT INTO keyless VALUES (1)";
    let rig = Rig::follow(&source, schema, &["p", "keyless"]);
    source.sql("UPDATE p SET id = 2; DELETE FROM p; UPDATE keyless SET n = NULL");
    let row = |id| json!({"id": id, "stock": null, "manual": "x".repeat(3000)});
    assert_eq!(
        pick(&rig.drain(&[]), ROWS),
        json!([
            ["update", {"id": 2}, row(1), row(2), "absent"],
            ["delete", {"id": 2}, row(2), null, "absent"],
            ["update", null, {"n": 1}, {"n": null}, "absent"],
        ])
    );
}

#[test]
fn an_identity_index_is_the_key_even_where_its_value_is_large() {
    let source = Pg::start();
    let schema = "CREATE TABLE p (id int PRIMARY KEY, code text NOT NULL UNIQUE);
                  ALTER TABLE p ALTER code SET STORAGE EXTERNAL,
                      REPLICA IDENTITY USING INDEX p_code_key;
                  INSERT INTO p VALUES (1, repeat('x', 2300))";
    let rig = Rig::follow(&source, schema, &["p"]);
    source.sql("UPDATE p SET id = 2");
    let code = "x".repeat(2300);
    let want = json!([[{"code": code}, {"id": 2, "code": code}, "absent"]]);
    for events in [rig.drain(&[]), rig.ok(&["snapshot"]).events()] {
        assert_eq!(pick(&events, &["key", "after", "unchanged"]), want);
    }
}

#[test]
fn each_row_is_decoded_with_the_columns_that_its_table_had_then() {
    let source = Pg::start();
    let rig = Rig::follow(&source, "CREATE TABLE p (id int PRIMARY KEY, a int)", &["p"]);
    // The filler makes the transaction spill between two shapes.
    source.sql(
        "INSERT INTO p VALUES (1, 1);
         ALTER TABLE p ALTER a TYPE text, ADD b bool; INSERT INTO p VALUES (2, '2', true);
         INSERT INTO p VALUES (0, repeat('filler', 400000));
         ALTER TABLE p DROP a; ALTER TABLE p RENAME TO q; INSERT INTO q VALUES (3, false)",
    );
    source.sql("DROP TABLE q");
    assert_eq!(
        pick(&rig.drain(&["--when", "key.id > 0"]), &["table", "after"]),
        json!([
            ["p", {"id": 1, "a": 1}],
            ["p", {"id": 2, "a": "2", "b": true}],
            ["q", {"id": 3, "b": false}],
        ])
    );
}

#[test]
fn a_truncate_is_one_event_for_each_table() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY REFERENCES a)";
    let rig = Rig::follow(&source, schema, &["a", "b"]);
    source.sql("TRUNCATE a RESTART IDENTITY CASCADE");
    assert_eq!(
        pick(&rig.drain(&[]), &["op", "table", "key", "before", "after", "seq", "last"]),
        json!([
            ["truncate", "a", null, null, null, 1, false],
            ["truncate", "b", null, null, null, 2, true],
        ])
    );
}

#[test]
fn a_transaction_that_was_itself_replicated_is_delivered() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.each(&[
        "SELECT pg_replication_origin_create('upstream')",
        "SELECT pg_replication_origin_session_setup('upstream')",
        "SELECT pg_replication_origin_xact_setup('FF/0', now()); INSERT INTO purchases VALUES (1)",
    ]);
    source.buy(2..=2);
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2]);
}

#[test]
fn names_that_need_quoting_work_in_the_stream_and_in_a_snapshot() {
    let source = Pg::start();
    let table = r#""My ""Shop"""."it's \ a.b""#;
    source.sql(&format!(
        r#"CREATE SCHEMA "My ""Shop"""; CREATE TABLE {table} ("select" int PRIMARY KEY, "a""\" int)"#
    ));
    let rig = Rig::new(&source).with_env("WALSTEP_PUBLICATION", r#"It's, "ours" \"#);
    rig.ok(&["init", "--table", table]);
    source.sql(&format!("INSERT INTO {table} VALUES (1, 2)"));
    for events in [rig.drain(&[]), rig.ok(&["snapshot", "--table", table]).events()] {
        assert_eq!(
            pick(&events, &["schema", "table", "after"]),
            json!([["My \"Shop\"", "it's \\ a.b", {"select": 1, "a\"\\": 2}]])
        );
    }
}

#[test]
fn a_partitions_rows_arrive_under_the_roots_name_and_columns() {
    let source = Pg::start();
    let schema = "CREATE TABLE p (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
                  CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
                  CREATE TABLE high (note text, id int NOT NULL);
                  ALTER TABLE p ATTACH PARTITION high DEFAULT";
    let rig = Rig::follow(&source, schema, &["p"]);
    source.sql("INSERT INTO low VALUES (1, 'a'); UPDATE p SET id = 11");
    assert_eq!(
        pick(&rig.drain(&[]), &["op", "table", "key", "after"]),
        json!([
            ["insert", "p", {"id": 1}, {"id": 1, "note": "a"}],
            ["delete", "p", {"id": 1}, null],
            ["insert", "p", {"id": 11}, {"id": 11, "note": "a"}],
        ])
    );
}

#[test]
fn the_outbox_delivers_committed_messages_of_its_prefix_in_their_place() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.each(&[
        "BEGIN; SELECT pg_logical_emit_message(true, 'shop', 'rolled back'),
             pg_logical_emit_message(false, 'shop', 'outside any transaction'); ROLLBACK",
        "SELECT pg_logical_emit_message(true, 'shop', 'señal'); INSERT INTO purchases VALUES (1);
         SELECT pg_logical_emit_message(true, 'shopping', 'another prefix')",
        "SELECT pg_logical_emit_message(true, 'other', 'alone')",
        r"SELECT pg_logical_emit_message(true, 'shop', '\x00ff'::bytea)",
    ]);
    let events = rig.drain(&["--outbox", "shop"]);
    assert_eq!(
        pick(&events, &["op", "table", "prefix", "content", "content_base64", "seq", "last"]),
        json!([
            ["message", null, "shop", "señal", "absent", 1, false],
            ["insert", "purchases", "absent", "absent", "absent", 2, true],
            ["message", null, "shop", "absent", "AP8=", 1, true],
        ])
    );
    let rest = pick(&events[..1], &["schema", "key", "before", "after"]);
    assert_eq!(rest, json!([[null, null, null, null]]));

    source.sql("SELECT pg_logical_emit_message(true, 'shop', 'not asked for')");
    assert_eq!(rig.drain(&[]), [] as [Value; 0]);
}

#[test]
fn a_row_that_enters_a_row_filter_names_the_large_values_that_it_lacks() {
    let source = Pg::start();
    let (filter, op) =
        if source.version() < 15 { ("", "update") } else { ("WHERE (id > 0)", "insert") };
    let schema = format!(
        "CREATE TABLE p (id int PRIMARY KEY, manual text);
         ALTER TABLE p ALTER manual SET STORAGE EXTERNAL;
         INSERT INTO p VALUES (-1, repeat('x', 3000));
         CREATE PUBLICATION walstep FOR TABLE p {filter}"
    );
    let rig = Rig::follow(&source, &schema, &[]);
    source.sql("UPDATE p SET id = 1");
    let events = pick(&rig.drain(&[]), &["op", "after", "unchanged"]);
    assert_eq!(events, json!([[op, {"id": 1}, ["manual"]]]));
}
