//! Whole transactions, in commit order, and each kind of message that pgoutput sends.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::{Pg, Rig, row_ids};

fn fields(events: &[Value], names: &[&str]) -> Value {
    let picked = |event: &Value| names.iter().map(|name| event[name].clone()).collect::<Value>();
    events.iter().map(picked).collect()
}

fn ids_ascend(events: &[Value]) -> bool {
    events.is_sorted_by(|one, next| one["id"].as_str().unwrap() < next["id"].as_str().unwrap())
}

#[test]
fn overlapping_transactions_arrive_in_commit_order_and_rolled_back_work_never() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let [mut one, mut two, mut three] = [(); 3].map(|()| source.session());
    one.sql("BEGIN; INSERT INTO purchases VALUES (1)");
    two.sql("BEGIN; INSERT INTO purchases VALUES (2)");
    three.sql("BEGIN; INSERT INTO purchases VALUES (3)");
    one.sql("SAVEPOINT s; INSERT INTO purchases VALUES (4); ROLLBACK TO s");
    one.sql("INSERT INTO purchases VALUES (5)");
    two.sql("COMMIT");
    three.sql("ROLLBACK");
    one.sql("COMMIT");

    let events = rig.drain(&[]);
    assert_eq!(row_ids(&events), [2, 1, 5]);
    assert_eq!(fields(&events, &["seq", "last"]), json!([[1, true], [1, false], [2, true]]));
    assert!(ids_ascend(&events), "row 1 is older in the WAL than row 2, and its id is not");
    assert!(rig.drain(&[]).is_empty());
}

#[test]
fn a_transaction_too_large_for_the_servers_memory_is_held_until_its_fate_is_known() {
    let source =
        Pg::with(&[("logical_decoding_work_mem", "64kB"), ("max_prepared_transactions", "1")]);
    let rig = Rig::shop(&source);
    let mut walstep = rig.start(&["run"]);
    let mut large = source.session();
    large.sql("BEGIN; INSERT INTO purchases SELECT generate_series(100, 5000)");
    source.sql("BEGIN; INSERT INTO purchases VALUES (3); PREPARE TRANSACTION 'later'");
    source.buy(1..=1);
    walstep.wait_for_events(1);
    large.sql("ROLLBACK");
    source.buy(2..=2);
    source.sql("COMMIT PREPARED 'later'");
    assert_eq!(row_ids(&walstep.wait_for_events(3)), [1, 2, 3]);
}

#[test]
fn concurrent_writers_reach_the_sink_in_the_order_that_the_row_saw_them() {
    let source = Pg::start();
    let rig = Rig::follow(&source, "CREATE TABLE stock (id int PRIMARY KEY, n int)", &["stock"]);
    source.sql("INSERT INTO stock VALUES (1, 0)");
    let mut walstep = rig.start(&["run"]);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| source.each(&["UPDATE stock SET n = n + 1"; 100]));
        }
    });
    let events = walstep.wait_for_events(401);
    let counts: Vec<_> = events.iter().map(|event| event["after"]["n"].as_i64().unwrap()).collect();
    assert_eq!(counts, Vec::from_iter(0..=400));
    assert!(ids_ascend(&events));
}

#[test]
fn insert_update_delete_and_truncate_each_become_their_event() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE a (id int PRIMARY KEY, note text); CREATE TABLE b (id int PRIMARY KEY)";
    let rig = Rig::follow(&source, schema, &["a", "b"]);
    source.each(&[
        "INSERT INTO a VALUES (1, 'one')",
        "UPDATE a SET note = NULL",
        "UPDATE a SET id = 2",
        "DELETE FROM a",
        "TRUNCATE a, b",
    ]);
    assert_eq!(
        fields(&rig.drain(&[]), &["op", "schema", "table", "key", "before", "after"]),
        json!([
            ["insert", "public", "a", {"id": 1}, null, {"id": 1, "note": "one"}],
            ["update", "public", "a", {"id": 1}, null, {"id": 1, "note": null}],
            ["update", "public", "a", {"id": 2}, {"id": 1}, {"id": 2, "note": null}],
            ["delete", "public", "a", {"id": 2}, {"id": 2}, null],
            ["truncate", "public", "a", null, null, null],
            ["truncate", "public", "b", null, null, null],
        ])
    );
}

#[test]
fn the_rows_of_a_copy_share_an_lsn_and_still_have_ids_of_their_own() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let mut session = source.session();
    let mut copy = session.0.copy_in("COPY purchases (id) FROM STDIN").unwrap();
    (1..=50).for_each(|id| writeln!(copy, "{id}").unwrap());
    copy.finish().unwrap();
    let events = rig.drain(&[]);
    assert_eq!(row_ids(&events), Vec::from_iter(1..=50));
    assert!(ids_ascend(&events));
}

#[test]
fn each_row_has_the_shape_that_its_table_had_at_that_row() {
    let source = Pg::start();
    let rig = Rig::follow(&source, "CREATE TABLE t (id int PRIMARY KEY, a text)", &["t"]);
    source.sql(
        "INSERT INTO t VALUES (1, 'a');
         ALTER TABLE t ADD b int, DROP a; INSERT INTO t VALUES (2, 7);
         ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (3, 8)",
    );
    assert_eq!(
        fields(&rig.drain(&[]), &["table", "after", "seq"]),
        json!([["t", {"id": 1, "a": "a"}, 1], ["t", {"id": 2, "b": 7}, 2], ["u", {"id": 3, "b": 8}, 3]])
    );
}

#[test]
fn type_and_origin_messages_and_empty_transactions_leave_no_trace() {
    let source = Pg::start();
    let schema = "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (id int PRIMARY KEY, m mood);
                  CREATE TABLE unpublished (n int)";
    let rig = Rig::follow(&source, schema, &["t"]);
    source.each(&[
        "INSERT INTO unpublished VALUES (1)",
        "SELECT pg_replication_origin_create('upstream')",
        "SELECT pg_replication_origin_session_setup('upstream')",
        "INSERT INTO t VALUES (1, 'calm')",
        "INSERT INTO unpublished VALUES (2)",
    ]);
    let written = source.flushed_lsn();
    assert_eq!(fields(&rig.drain(&[]), &["after"]), json!([[{"id": 1, "m": "calm"}]]));
    assert!(source.confirmed(&written));
}

#[test]
fn a_message_outside_any_transaction_is_passed_over() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.each(&[
        "BEGIN; SELECT pg_logical_emit_message(false, 'shop', 'from work that rolls back'); \
         ROLLBACK",
        "SELECT pg_logical_emit_message(false, 'shop', 'early'); INSERT INTO purchases VALUES (1)",
    ]);
    let events = rig.drain(&["--outbox", "shop"]);
    assert_eq!(fields(&events, &["op", "seq", "last"]), json!([["insert", 1, true]]));
}
