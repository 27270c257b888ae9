//! Promotions. The stream goes on only where the new primary has the slot and all that we
//! delivered.

use super::Streams;
use crate::support::{
    Pg, PostgresControl, PostgresOptions, Rig, SHOP, left_out_before, row_ids, wait_for,
};

fn promote(standby: &Pg) {
    assert_eq!(standby.value("SELECT pg_promote(true, 90)"), "t");
}

#[test]
fn a_promoted_standby_that_lacks_the_slot_is_a_gap() {
    let mut primary = Pg::start();
    let mut streams = Streams::of(&primary);
    let standby = primary.base_backup(&["-R"], PostgresOptions::default());
    streams.go_on(&primary, 2, &[2]);
    primary.wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    primary.stop();
    promote(&standby);
    standby.buy(3..=3);

    streams.point_at(standby.url());
    streams.refuse("does not exist");
    streams.init();
    streams.accept_gap("the slot is ahead");
    streams.go_on(&standby, 4, &[4]);

    primary.restart();
    streams.point_at(primary.url());
    streams.refuse("timeline 2 is no ancestor");
}

#[test]
fn a_timeline_that_forked_before_our_position_is_a_gap() {
    let primary = Pg::start();
    let mut streams = Streams::of(&primary);
    let standby = primary.base_backup(&["-R"], PostgresOptions::default());
    promote(&standby);
    streams.point_at(standby.url());
    streams.init();

    // The new timeline has a slot behind our position and WAL beyond it, so only its history tells.
    streams.point_at(primary.url());

    primary.sql("SELECT pg_logical_emit_message(true, '', repeat('x', 100000))");
    streams.go_on(&primary, 2, &[2]);
    standby.sql("SELECT pg_switch_wal()");
    streams.point_at(standby.url());
    streams.accept_gap("forked before that");
    streams.go_on(&standby, 3, &[3]);
}

#[test]
fn a_new_timeline_that_keeps_the_slot_is_no_gap() {
    let mut source = Pg::start();
    let streams = Streams::of(&source);
    let tag = streams.go_on(&source, 2, &[2]);
    source.buy(3..=3);
    source.server.write("standby.signal", "").unwrap();
    source.restart();
    promote(&source);
    assert_eq!(streams.go_on(&source, 4, &[3, 4]), tag);
    assert_eq!(streams.go_on(&source, 5, &[5]), tag);
}

#[test]
fn a_failover_slot_carries_a_running_stream_over_a_promotion_from_17_on() {
    let mut primary = Pg::with(&[("hot_standby_feedback", "on"), ("autovacuum", "off")]);
    primary.sql(SHOP);
    if left_out_before(17, &primary) {
        let done = Rig::new(&primary).run(&["init", "--table", "purchases", "--failover"]);
        done.exits(1).says(&["PostgreSQL 17"]);
        return assert_eq!(primary.slot("count(*)"), "0");
    }
    let standby = primary.base_backup(&["-R", "-C", "-S", "standby"], PostgresOptions::default());
    let target = Pg::start();
    let (first, second) = (primary.port(), standby.port());
    let both = format!(
        "host=127.0.0.1,127.0.0.1 port={first},{second} user=postgres target_session_attrs=primary"
    );
    let events = Rig::bare().with_env("WALSTEP_SOURCE", &both);
    let copy = Rig::bare()
        .with_env("WALSTEP_SOURCE", &both)
        .with_env("WALSTEP_SLOT", "copy")
        .with_env("WALSTEP_PUBLICATION", "walstep");
    events.ok(&["init", "--table", "purchases"]);
    events.ok(&["init", "--failover"]).prints(&["a failover slot"]);
    copy.ok(&["init", "--failover"]);
    // A standby takes on a slot only once that has caught up with its own horizon.
    wait_for("both slots are on the standby", || {
        primary.sql("SELECT pg_log_standby_snapshot()");
        events.drain(&[]);
        copy.ok(&["run", "--once", "--sink", target.url()]);
        let _may_lag = standby.session().try_rows("SELECT pg_sync_replication_slots()");
        standby.number("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary") == 2
    });
    events.ok(&["doctor"]).prints(&["warn  failover", "synchronized_standby_slots"]);
    primary.each(&[
        "ALTER SYSTEM SET synchronized_standby_slots = 'standby'",
        "SELECT pg_reload_conf()",
    ]);
    primary.wait_until("SELECT current_setting('synchronized_standby_slots') = 'standby'");
    events.ok(&["doctor", "--verbose"]).prints(&["ok    failover"]);

    let (mut printing, copying) =
        (events.start(&["run"]), copy.start(&["run", "--sink", target.url()]));
    primary.buy(1..=6);
    printing.wait_for_events(6);
    target.wait_until("SELECT count(*) = 6 FROM purchases");
    primary.crash();
    promote(&standby);
    standby.buy(7..=9);

    let delivered = printing.wait_for_events(9);
    assert_eq!(row_ids(&delivered), (1..=9).collect::<Vec<_>>());
    assert_eq!(
        delivered[0]["id"].as_str().unwrap()[..8],
        delivered[8]["id"].as_str().unwrap()[..8]
    );
    target.wait_until("SELECT count(*) = 9 FROM purchases");
    assert_eq!(target.digest("purchases"), standby.digest("purchases"));
    printing.stop();
    copying.stop();
}
