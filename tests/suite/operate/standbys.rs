//! Standbys that make the stream wait. Neither kind is a fault of the slot.

use crate::support::{Pg, PostgresOptions, Rig, SHOP, left_out_before, row_ids};

const BRIEFLY: [&str; 4] = ["run", "--once", "--retry-for", "200ms"];

#[test]
fn a_synchronized_standby_that_is_down_is_a_wait_that_status_shows_from_17_on() {
    let source = Pg::start();
    source.sql(SHOP);
    let rig = Rig::new(&source);
    let init = rig.run(&["init", "--table", "purchases", "--failover"]);
    if left_out_before(17, &source) {
        init.exits(1).says(&["PostgreSQL 17"]);
        return;
    }
    let await_standby = |slot: &str| {
        let set = format!("ALTER SYSTEM SET synchronized_standby_slots = '{slot}'");
        source.each(&[&set, "SELECT pg_reload_conf()"]);
        let setting = "trim(current_setting('synchronized_standby_slots'), '\"')";
        source.wait_until(&format!("SELECT {setting} = '{slot}'"));
    };
    rig.drain(&[]);
    source.sql("SELECT pg_create_physical_replication_slot('absent', true)");
    await_standby("absent");
    source.buy(1..=1);
    rig.run(&["status"]).exits(1).prints(&["standby that is not connected", "names absent"]);
    rig.run(&BRIEFLY).exits(75).says(&["waits for a standby", "absent"]).hides(&["Drop the slot"]);

    let mut running = rig.start(&["run"]);
    running.wait_for_log("waits for a standby");
    await_standby("");
    assert_eq!(row_ids(&running.wait_for_events(1)), [1]);
}

#[test]
fn a_standby_that_has_not_replayed_our_position_is_waited_for_and_its_new_timeline_is_no_gap() {
    let primary = Pg::with(&[("hot_standby_feedback", "on")]);
    let rig = Rig::shop(&primary);
    let standby = primary.base_backup(&["-R", "-C", "-S", "near"], PostgresOptions::default());
    if left_out_before(16, &primary) {
        rig.run(&["run", "--source", standby.url()]).exits(1).says(&["does not exist"]);
        return;
    }
    let mut init = rig.start(&[
        "init",
        "--slot",
        "far",
        "--publication",
        "walstep",
        "--source",
        standby.url(),
    ]);
    while init.is_running() {
        primary.sql("SELECT pg_log_standby_snapshot()");
    }
    init.wait().exits(0);
    let has_told =
        "SELECT catalog_xmin IS NOT NULL FROM pg_replication_slots WHERE slot_name = 'near'";
    standby.sql("SELECT pg_reload_conf()");
    primary.wait_until(has_told);
    rig.ok(&["drop", "--yes"]).prints(&["Kept the publication", "the standby that uses near"]);
    rig.ok(&["init", "--slot", "far", "--publication", "walstep"]);
    let rig = rig.with_env("WALSTEP_SLOT", "far").with_env("WALSTEP_PUBLICATION", "walstep");

    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_until("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    primary.buy(1..=1);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    let rig = rig.with_env("WALSTEP_SOURCE", standby.url());
    rig.run(&BRIEFLY).exits(75).says(&["still replaying"]).hides(&["may have been lost"]);

    primary.buy(2..=2);
    let mut running = rig.start(&["run"]);
    standby.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(row_ids(&running.wait_for_events(1)), [2]);

    // The standby changes its timeline under the stream, which is no gap for the next run.
    assert_eq!(standby.value("SELECT pg_promote(true, 90)"), "t");
    standby.buy(3..=3);
    running.wait_for_events(2);
    assert_eq!(row_ids(&running.stop().events()), [2, 3]);
    standby.buy(4..=4);
    assert_eq!(row_ids(&rig.drain(&[])), [4]);
}
