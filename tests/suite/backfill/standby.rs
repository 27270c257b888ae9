//! A backfill from a standby, whose snapshots do not say which transactions are running.

use super::{held_receiver, read_ids};
use crate::support::{Pg, PostgresOptions, Rig, left_out_before};

#[test]
fn a_transaction_that_is_open_while_a_standby_is_read_leaves_no_stale_row() {
    let primary = Pg::with(&[("hot_standby_feedback", "on")]);
    if left_out_before(16, &primary) {
        return;
    }
    primary.sql(
        "CREATE TABLE t(id int PRIMARY KEY, note text); INSERT INTO t SELECT generate_series(1, 40);
         CREATE TABLE log(id int); ALTER TABLE log REPLICA IDENTITY FULL;
         INSERT INTO log VALUES (101), (102);
         CREATE PUBLICATION walstep FOR TABLE t, log",
    );
    let standby = primary.base_backup(&["-R", "-C", "-S", "near"], PostgresOptions::default());
    let rig = Rig::new(&standby);
    let write = || {
        primary.sql("SELECT pg_log_standby_snapshot(), pg_current_xact_id(), pg_logical_emit_message(true, 'x', '')")
    };
    let mut init = rig.start(&["init", "--publication", "walstep"]);
    while init.is_running() {
        write();
    }
    init.wait().exits(0);

    let mut open = primary.session();
    open.sql(
        "BEGIN; UPDATE t SET note = 'new' WHERE id = 30; DELETE FROM t WHERE id = 31;
         DELETE FROM log WHERE id = 101",
    );
    write();
    let replayed = || format!("SELECT pg_last_wal_replay_lsn() >= '{}'", primary.flushed_lsn());
    standby.wait_until(&replayed());
    // All rows of `t` are read at once, and the receiver holds the first part.
    let (index, release) = held_receiver();
    rig.ok(&["backfill", "--table", "t"]);
    rig.ok(&["backfill", "--table", "log"]);
    let mut running = rig.start(&["run", "--once", "--sink", &index.url()]);
    running.wait_for("the first part", |_| {
        write();
        !index.requests().is_empty()
    });
    open.sql("COMMIT");
    standby.wait_until(&replayed());
    drop(release);
    while running.is_running() {
        write();
    }
    running.wait().exits(0);
    let events = index.events();
    assert_eq!(read_ids(&events), Vec::from_iter((1..=30).chain(32..=40).chain([102])));
    assert!(events.iter().all(|it| it["after"]["id"] != 30 || it["after"]["note"] == "new"));
}
