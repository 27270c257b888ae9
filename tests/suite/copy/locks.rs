//! No lock on a source's table outlasts a chunk, however slow the other side is.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::Pair;
use crate::support::{Db, Pg, Receiver, Reply, Rig, row_ids};

/// If walstep held a lock, it would do so until the test lets the other side go on.
fn migrate(source: &Db, migration: &str) {
    source.sql(&format!("SET lock_timeout = '20s'; {migration}"));
}

#[test]
fn a_migration_passes_while_a_slow_sink_takes_a_snapshot_and_no_row_is_lost() {
    const ROWS: i64 = 2500;
    let source = Pg::start();
    // A block holds one row, so these are more chunks than are read ahead.
    let schema = format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int, pad text) WITH (fillfactor = 10);
         INSERT INTO t SELECT id, 0, rpad('', 450, 'x') FROM generate_series(1, {ROWS}) id"
    );
    let rig = Rig::follow(&source, &schema, &["t"]);
    let snapshot_across = |migration: &str| {
        let gate = Arc::new(Mutex::new(()));
        let (closed, passage) = (gate.lock().unwrap(), gate.clone());
        let receiver = Receiver::start(move |_| {
            drop(passage.lock());
            Reply::OK
        });
        let sink = ["--sink", &receiver.url(), "--sink-timeout", "60s", "--batch", "50"];
        let snapshot = rig.start(&[&["snapshot", "--table", "t"], &sink[..]].concat());
        receiver.wait_for_requests(1);
        migrate(&source, migration);
        drop(closed);
        snapshot.wait().exits(0);
        receiver.events()
    };

    let events = snapshot_across("ALTER TABLE t ADD tax int DEFAULT 7");
    assert!(row_ids(&events).into_iter().eq(1..=ROWS), "a new column has cost the one point");

    let events = snapshot_across("ALTER TABLE t ALTER n TYPE bigint USING 1");
    assert_eq!(events[0]["after"]["n"], 0);
    let rewritten = Vec::from_iter(events.into_iter().filter(|event| event["after"]["n"] == 1));
    assert!(BTreeSet::from_iter(row_ids(&rewritten)).into_iter().eq(1..=ROWS));

    let events = snapshot_across("ALTER TABLE t RENAME TO renamed");
    assert!(BTreeSet::from_iter(row_ids(&events)).into_iter().eq(1..=ROWS));
}

#[test]
fn a_migration_passes_while_the_copy_builds_an_index() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", &["t"]);
    pair.target.sql(
        "CREATE FUNCTION linger() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             PERFORM pg_advisory_xact_lock(1) WHERE current_query() ~ 'ADD PRIMARY KEY';
         END $$;
         CREATE EVENT TRIGGER linger ON ddl_command_start EXECUTE FUNCTION linger();
         ALTER EVENT TRIGGER linger ENABLE ALWAYS",
    );
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; SELECT pg_advisory_xact_lock(1)");
    let loading = pair.rig.start(&["run", "--once", "--sink-timeout", "60s"]);
    pair.target
        .wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'advisory'");
    migrate(&pair.source, "ALTER TABLE t ALTER id TYPE bigint USING id + 1");
    // This waits for every older snapshot.
    pair.source.each(&["SET lock_timeout = '20s'", "CREATE INDEX CONCURRENTLY ON t (id)"]);
    blocker.sql("ROLLBACK");
    loading.wait().exits(0);
    pair.follows(&[], &["t"]);
}
