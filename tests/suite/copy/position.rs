//! The copy carries its own position, committed with the rows.
//!
//! The ledger has no key, so that a transaction applied twice shows as a row too many.

use std::fs;

use super::{Pair, assert_equal};
use crate::sinks::hint;
use crate::support::{Pg, PostgresOptions, Rig, wait_for};

const LEDGER: &str = "CREATE TABLE ledger (n int); ALTER TABLE ledger REPLICA IDENTITY FULL";
const ENTRY: &str = "INSERT INTO ledger VALUES (1)";
const SOMEONE_WAITS: &str = "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted";

/// The rows and the position are held up in turn, so one of the two crashes falls between the
/// writes, in whichever order they come.
#[test]
fn a_crash_between_the_rows_and_the_position_keeps_neither() {
    let mut pair = Pair::loaded(LEDGER, &["ledger"]);
    pair.target.sql(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END'",
    );
    let holds = [
        ("LOCK ledger IN SHARE MODE", "relation = 'ledger'::regclass"),
        ("SELECT pg_advisory_xact_lock(1)", "locktype = 'advisory'"),
    ];
    for (earlier_rows, (hold, held_lock)) in holds.into_iter().enumerate() {
        let before_commit =
            pair.source.value(&format!("{ENTRY} RETURNING pg_current_wal_insert_lsn()"));
        // A lock on the table would also stop a write that leaves the position before the entry.
        pair.target.sql(&format!(
            "CREATE OR REPLACE TRIGGER stall AFTER UPDATE ON walstep.streams FOR EACH ROW
                 WHEN (NEW.lsn > '{before_commit}') EXECUTE FUNCTION stall();
             ALTER TABLE walstep.streams ENABLE ALWAYS TRIGGER stall"
        ));
        let mut blocker = pair.target.session();
        blocker.sql(&format!("BEGIN; {hold}"));
        let running = pair.rig.start(&["run"]);
        pair.target.wait_until(&format!("{SOMEONE_WAITS} AND {held_lock}"));
        running.kill();
        pair.target.crash();
        pair.target.restart();

        let rows = pair.target.value("SELECT count(*) FROM ledger");
        assert_eq!(rows, earlier_rows.to_string(), "the row was kept without its position");
        let has_moved = format!("SELECT lsn > '{before_commit}' FROM walstep.streams");
        assert_eq!(pair.target.value(&has_moved), "f", "the position was kept without its row");
        pair.applies(&[], &["ledger"]);
    }
}

#[test]
fn what_was_acknowledged_survives_a_crash_of_a_target_that_commits_asynchronously() {
    let target = Pg::with(&[("synchronous_commit", "off"), ("wal_writer_delay", "10s")]);
    let mut pair = Pair::of(Pg::start(), target, LEDGER, &["ledger"]);
    for _ in 0..2 {
        pair.follows(&[ENTRY], &[]);
        pair.target.crash();
        pair.target.restart();
        pair.assert_equal(&["ledger"]);
    }
}

#[test]
fn a_late_commit_from_an_abandoned_connection_is_not_applied_again() {
    let pair = Pair::loaded(LEDGER, &["ledger"]);
    pair.target.sql(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END'
             SET client_connection_check_interval = 0;
         CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON ledger INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION stall();
         ALTER TABLE ledger ENABLE ALWAYS TRIGGER stall",
    );
    let mut gate = pair.target.session();
    gate.sql("SELECT pg_advisory_lock(1)");
    pair.source.sql(ENTRY);
    let first = pair.rig.start(&["run"]);
    pair.target.wait_until(SOMEONE_WAITS);
    first.kill();

    let second = pair.rig.start(&["run", "--once"]);
    pair.target.wait_until("SELECT count(*) = 2 FROM pg_locks WHERE NOT granted");
    drop(gate);
    second.wait().exits(0);
    pair.assert_equal(&["ledger"]);
}

#[test]
fn a_copy_needs_no_state_folder_even_after_idle_acknowledgements() {
    let pair = Pair::loaded(LEDGER, &["ledger"]);
    let running = pair.rig.start(&["run"]);
    pair.source.each(&[ENTRY, "CREATE TABLE unpublished AS SELECT generate_series(1, 1000)"]);
    pair.source.wait_for_ack(&pair.source.flushed_lsn());
    running.kill();
    fs::remove_dir_all(pair.rig.state("")).unwrap();
    pair.applies(&[ENTRY], &["ledger"]);
}

#[test]
fn a_slot_that_fell_back_repeats_nothing_in_the_copy() {
    let pair = Pair::loaded(LEDGER, &["ledger"]);
    pair.source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    pair.applies(&[ENTRY, ENTRY], &["ledger"]);
    pair.source.wait_for_slot("NOT active");
    pair.source.sql("SELECT pg_drop_replication_slot('walstep')");
    pair.source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
    fs::remove_dir_all(pair.rig.state("")).unwrap();
    pair.applies(&[ENTRY], &["ledger"]);
}

#[test]
fn a_copy_restored_from_a_backup_is_a_gap_and_accepting_it_resyncs() {
    let mut pair = Pair::loaded(LEDGER, &["ledger"]);
    let restored = pair.target.base_backup(&[], PostgresOptions::default());
    pair.applies(&[ENTRY], &["ledger"]);
    pair.rig.set_env("WALSTEP_SINK", restored.url());
    pair.target = restored;

    let position = hint(&pair.rig.run(&["run", "--once"]).exits(1), "--accept-gap");
    pair.rig.set_env("WALSTEP_ACCEPT_GAP", position);
    pair.follows(&[ENTRY], &["ledger"]);
    pair.applies(&[ENTRY], &["ledger"]);
}

#[test]
fn changes_that_another_sink_consumed_are_a_gap_for_the_copy() {
    let pair = Pair::loaded(LEDGER, &["ledger"]);
    pair.source.sql(ENTRY);
    assert_eq!(pair.rig.drain(&[]).len(), 1);
    pair.rig.run(&["run", "--once"]).exits(1).says(&["--accept-gap"]);
}

#[test]
fn two_sources_with_the_same_slot_name_feed_one_copy_each_at_its_own_position() {
    let pair = Pair::loaded(LEDGER, &["ledger"]);
    let second = Pg::start();
    let schema = format!("{LEDGER}; {}", LEDGER.replace("ledger", "other"));
    let rig = Rig::follow(&second, &schema, &["other"]).with_env("WALSTEP_SINK", pair.target.url());
    for _ in 0..2 {
        second.sql("INSERT INTO other VALUES (2)");
        rig.ok(&["run", "--once"]);
        assert_equal(&second, &pair.target, &["other"]);
        pair.applies(&[ENTRY], &["ledger"]);
    }
    // A table belongs to the stream that loaded it.
    rig.ok(&["init", "--table", "ledger"]);
    rig.run(&["run", "--once"]).exits(1).says(&["ledger"]);
    pair.assert_equal(&["ledger"]);
}

#[test]
fn a_copy_in_the_sources_own_cluster_loads_follows_and_then_falls_quiet() {
    // With this timeout, walstep reports to the source each second.
    let source = Pg::with(&[("wal_sender_timeout", "4s")]);
    let target = source.create_database("copy");
    let rig = Rig::follow(&source, &format!("{LEDGER}; {ENTRY}"), &["ledger"]);
    let running = rig.start(&["run", "--sink", target.url()]);
    target.wait_until("SELECT count(*) = 1 FROM ledger");
    source.each(&[ENTRY, "ALTER TABLE ledger ADD tax int DEFAULT 21", ENTRY]);
    target.wait_until("SELECT sum(tax) = 63 FROM ledger");

    // Its own commits are WAL to acknowledge, and each acknowledgement could be one more commit.
    let commits = || source.number("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    // An idle copy moves its position every 10 s. The reports show that walstep ran meanwhile.
    wait_for("the copy commits nothing through 3 s of reports", || {
        let (before, since) = (commits(), source.value("SELECT now()"));
        source.wait_until(&format!(
            "SELECT reply_time > '{since}'::timestamptz + '3s' FROM pg_stat_replication"
        ));
        commits() == before
    });
    running.stop();
    rig.ok(&["verify", "--sink", target.url()]);
}

#[test]
fn a_restart_of_the_target_and_a_deadlock_there_are_retried() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)";
    let target = Pg::with(&[("deadlock_timeout", "2s")]);
    let mut pair = Pair::of(Pg::start(), target, schema, &["t"]);
    let mut running = pair.rig.start(&["run"]);
    pair.target.wait_until("SELECT count(*) = 2 FROM t");
    pair.target.restart();

    let mut rival = pair.target.session();
    rival.sql("SET deadlock_timeout = '10min'; BEGIN; SELECT FROM t WHERE id = 2 FOR UPDATE");
    pair.source.sql("UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET n = 1 WHERE id = 2");
    pair.target.wait_until(SOMEONE_WAITS);
    rival.sql("LOCK t IN SHARE MODE; COMMIT");
    running.wait_for("both rows", |_| pair.target.value("SELECT sum(n) FROM t") == "2");
    running.stop().says(&["WARN"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_frozen_source_is_given_up_although_its_catalog_still_answers_the_copy() {
    let source = Pg::with(&[("wal_sender_timeout", "5s")]);
    let pair = Pair::of(source, Pg::start(), "CREATE TABLE t (id int PRIMARY KEY)", &["t"]);
    pair.rig.ok(&["run", "--once", "--mirror"]);
    let mut walstep = pair.rig.start(&["run", "--mirror"]);
    pair.source
        .wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    let pid = pair.source.number("SELECT pid FROM pg_stat_replication");
    let frozen = crate::support::freeze([pid as _]);
    // Every copy reads the source's catalog each minute. A mirror does at each change of schema.
    let mut default = 0;
    walstep.wait_for("the source is given up", |walstep| {
        default += 1;
        pair.source.sql(&format!("ALTER TABLE t ALTER id SET DEFAULT {default}"));
        walstep.log().contains("has been silent")
    });
    frozen.thaw();
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.target.wait_until("SELECT count(*) = 1 FROM t");
}
