//! Others write to a mirror too: a person, or a successor while this process is frozen.

use super::{PARTITIONED, Pair};
use crate::support::{Frozen, Running, Session, freeze};

const ALL: &str = "ALL TABLES";

#[test]
fn a_table_that_is_dropped_in_a_running_mirror_is_made_and_loaded_again() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (9); CREATE TABLE high PARTITION OF p DEFAULT;
        INSERT INTO t VALUES (1); INSERT INTO p VALUES (1), (10)";
    let pair = Pair::new(schema, ALL);
    pair.catch_up();
    for (dropped, next, root, sum) in [
        ("t", "INSERT INTO t VALUES (2)", "t", "3"),
        ("high", "CREATE VIEW unrelated AS SELECT 1", "p", "11"),
        ("high", "INSERT INTO p VALUES (20)", "p", "31"),
    ] {
        pair.target.sql("DELETE FROM walstep.mirror");
        let mut running = pair.rig.start(&["run"]);
        // The schemas have been compared, and will not be again for a minute.
        pair.target.wait_until("SELECT count(*) = 1 FROM walstep.mirror");
        pair.target.sql(&format!("DROP TABLE {dropped}"));
        pair.source.sql(next);
        let found = || pair.target.session().try_rows(&format!("SELECT sum(id) FROM {root}"));
        running.wait_for(next, |_| found().is_ok_and(|rows| rows == [sum]));
        running.stop().exits(0);
    }
}

#[test]
fn a_dropped_partition_gets_its_rows_back_whatever_else_the_source_has_done_to_its_table() {
    let pair = Pair::new(PARTITIONED, ALL);
    pair.catch_up();
    for (dropped, change) in [
        ("p1", "GRANT SELECT ON p TO PUBLIC"),
        (
            "p2",
            "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40); INSERT INTO p VALUES (31)",
        ),
        ("p3", "ALTER TABLE p3 RENAME TO late; REVOKE SELECT ON p FROM PUBLIC"),
    ] {
        pair.target.sql(&format!("DROP TABLE {dropped}"));
        pair.follows(&[change]);
    }
}

#[test]
fn a_partition_that_is_dropped_while_a_new_one_waits_to_be_made_gets_its_rows_back() {
    let mut pair = Pair::new(PARTITIONED, ALL);
    pair.catch_up();
    let refuse = pair.rig.path("refuse");
    pair.wrap_pg_dump(&format!("[ \"$1\" != --version ] && [ -e {} ] && exit 1", refuse.display()));
    // The run records the new partition, and is killed before it has made it.
    let add = |n| {
        pair.source.sql(&format!(
            "CREATE TABLE p{n} PARTITION OF p FOR VALUES FROM ({n}0) TO ({n}9); INSERT INTO p VALUES ({n}1)"
        ));
        pair.rig.write("refuse", "");
        let running = pair.rig.start(&["run"]);
        pair.target.wait_until(&format!("SELECT definition::text ~ 'p{n}' FROM walstep.tables"));
        running.kill();
        std::fs::remove_file(&refuse).unwrap();
    };
    pair.without_resync(&["p"], || {
        add(3);
        pair.follows(&[]);
    });
    add(4);
    pair.target.sql("DROP TABLE p3");
    pair.follows(&[]);
}

/// The source has a new index, and the session holds a lock that keeps the mirror from being dumped.
fn with_an_index_behind_a_lock() -> (Pair, Session) {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)", ALL);
    pair.target.sql("CREATE TABLE own ()");
    pair.catch_up();
    pair.source.sql("CREATE INDEX late ON t (id)");
    let mut holder = pair.target.session();
    holder.sql("BEGIN; LOCK own");
    (pair, holder)
}

#[test]
fn a_single_run_waits_out_a_brief_lock_and_leaves_the_schemas_equal() {
    let (pair, mut holder) = with_an_index_behind_a_lock();
    let mut running = pair.rig.start_with(&["run", "--once"], |it| _ = it.env("RUST_LOG", "debug"));
    running.wait_for_log("the mirror's schema has to wait");
    holder.sql("COMMIT");
    running.wait().exits(0);
    assert_eq!(pair.target.value("SELECT to_regclass('late') IS NOT NULL"), "t");
}

#[ignore = "runs in make test-long"]
#[test]
fn a_single_run_ends_with_a_warning_under_a_lasting_lock() {
    let (pair, mut holder) = with_an_index_behind_a_lock();
    let log = pair.catch_up().stderr;
    assert!(log.contains("the mirror's schema may be behind until the next run"), "{log}");
    holder.sql("DROP TABLE own; COMMIT");
    pair.follows(&[]);
}

/// Freezes `former` until the result is dropped. After `meanwhile`, a successor catches up.
fn take_over(pair: &Pair, former: &Running, meanwhile: impl FnOnce()) -> Frozen {
    let frozen = freeze([former.pid()]);
    pair.source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    // It may have been caught in a write to the record, which would keep the successor waiting.
    pair.target.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE backend_xid IS NOT NULL AND wait_event IS DISTINCT FROM 'advisory'",
    );
    meanwhile();
    pair.catch_up();
    frozen
}

#[test]
fn a_process_that_wakes_up_does_not_drop_a_table_that_its_successor_has_loaded() {
    const AT_THE_GATE: &str = "FROM pg_locks WHERE locktype = 'advisory' AND objid = 1";
    let pair =
        Pair::new("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1)", ALL);
    pair.catch_up();
    // The first DROP TABLE waits here, before it has locked the table. Any other passes.
    pair.target.sql(
        "CREATE SCHEMA gate; CREATE FUNCTION gate.hold() RETURNS event_trigger LANGUAGE plpgsql AS $$
         BEGIN IF pg_try_advisory_xact_lock(1) THEN PERFORM pg_advisory_xact_lock(2); END IF; END $$;
         CREATE EVENT TRIGGER hold ON ddl_command_start WHEN TAG IN ('DROP TABLE') EXECUTE FUNCTION gate.hold();
         ALTER EVENT TRIGGER hold ENABLE ALWAYS",
    );
    for (first, meanwhile) in [
        ("ALTER TABLE t ALTER v TYPE bigint USING 7", ""),
        (
            "DROP TABLE t",
            "CREATE TABLE t (id int PRIMARY KEY, v bigint); INSERT INTO t VALUES (1, 7)",
        ),
    ] {
        let mut gate = pair.target.session();
        gate.sql("SELECT pg_advisory_lock(2)");
        pair.source.sql(first);
        let former = pair.rig.start(&["run", "--sink-timeout", "2m", "--state-dir", "former"]);
        pair.target.wait_until(&format!("SELECT count(*) = 1 {AT_THE_GATE}"));
        let writer = pair.target.number(&format!("SELECT pid {AT_THE_GATE}"));
        let frozen = take_over(&pair, &former, || pair.source.sql(meanwhile));
        let loaded = pair.target.value("SELECT 't'::regclass::oid");

        gate.sql("SELECT pg_advisory_unlock(2)");
        drop(frozen);
        pair.target.wait_until(&format!("SELECT count(*) = 0 FROM pg_locks WHERE pid = {writer}"));
        assert_eq!(pair.target.value("SELECT to_regclass('t')::oid"), loaded, "{first}");
        pair.source.sql("INSERT INTO t VALUES (2, 8)");
        pair.target.wait_until("SELECT sum(v) = 15 FROM t");
        former.stop().exits(0);
    }
}

#[test]
fn a_process_that_wakes_up_in_a_load_goes_on_from_where_its_successor_left_the_copy() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)", ALL);
    pair.catch_up();
    let mut open = pair.source.session();
    // No load gets its snapshot while this is open.
    open.sql("BEGIN; SELECT pg_current_xact_id()");
    pair.source.sql("CREATE TABLE new (id int PRIMARY KEY); INSERT INTO new VALUES (1)");
    let mut former = pair.rig.start(&["run", "--state-dir", "former"]);
    pair.source.wait_until("SELECT count(*) = 1 FROM pg_replication_slots WHERE temporary");
    drop(take_over(&pair, &former, || open.sql("INSERT INTO t VALUES (1); COMMIT")));
    pair.source.sql("INSERT INTO new VALUES (2)");
    former.wait_for("the next row", |_| pair.target.value("SELECT count(*) FROM new") == "2");
    former.stop().exits(0);
    pair.assert_same_rows();
}
