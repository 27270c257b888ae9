//! No silent gap: each way in which a slot can fail to continue the stream, for events and a copy.

use std::fs;

use super::{Streams, after, other_shop, status};
use crate::support::{Db, Pg, PostgresOptions, Rig, row_ids};

const AHEAD: &str = "the slot is ahead";

fn on_each_slot(source: &Db, call: &str) {
    source.wait_until("SELECT NOT bool_or(active) FROM pg_replication_slots");
    source.sql(&format!("SELECT {call} FROM pg_replication_slots"));
}

#[test]
fn a_lost_slot_stops_the_run_until_it_is_replaced_and_the_gap_accepted() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "1MB")]);
    let mut streams = Streams::of(&source);
    on_each_slot(&source, "1");
    for id in 2..=4 {
        source.buy(id..=id);
        source.each(&["SELECT pg_switch_wal()", "CHECKPOINT"]);
    }
    source.wait_until("SELECT bool_and(wal_status = 'lost') FROM pg_replication_slots");

    streams.refuse("is lost");
    assert!(status(&streams.events, &[])["problems"].to_string().contains("is lost"));
    streams.events.run(&["doctor"]).exits(1).prints(&["is lost", "walstep init"]);
    streams.init();
    streams.events.run(&["doctor"]).exits(1).prints(&["FAIL  no gap", "--accept-gap"]);
    streams.accept_gap(AHEAD);
    streams.go_on(&source, 5, &[5]);
}

#[test]
fn an_accepted_gap_changes_the_tag_and_excuses_no_later_gap() {
    let source = Pg::start();
    let mut streams = Streams::of(&source);
    let first = streams.go_on(&source, 2, &[2]);
    on_each_slot(&source, "pg_drop_replication_slot(slot_name)");
    source.sql("DELETE FROM purchases WHERE id = 1");
    streams.refuse("does not exist");
    streams.init();
    source.buy(3..=3);
    streams.events.run(&["run", "--once", "--accept-gap", "0/1"]).exits(1).says(&[AHEAD]);
    streams.accept_gap(AHEAD);
    let second = streams.go_on(&source, 4, &[3, 4]);
    assert_ne!(second, first);
    assert_eq!(streams.go_on(&source, 5, &[5]), second);

    source.buy(6..=6);
    on_each_slot(&source, "pg_replication_slot_advance(slot_name, pg_current_wal_flush_lsn())");
    streams.accept_gap("something else has read it");
    assert!(![first, second].contains(&streams.go_on(&source, 7, &[7])));
}

#[test]
fn without_a_state_folder_events_trust_the_slot_and_a_copy_still_sees_the_gap() {
    let source = Pg::start();
    let mut streams = Streams::of(&source);
    source.buy(2..=2);
    on_each_slot(&source, "pg_replication_slot_advance(slot_name, pg_current_wal_flush_lsn())");
    for rig in [&streams.events, &streams.copy] {
        fs::remove_dir_all(rig.path(".local")).unwrap();
    }
    let error = streams.copy.run(&["run", "--once"]).exits(1).says(&["the copy's position"]).stderr;
    streams.copy.set_env("WALSTEP_ACCEPT_GAP", after(&error, "--accept-gap ", &[' ']));
    streams.go_on(&source, 3, &[3]);
}

#[test]
fn another_cluster_is_a_gap() {
    let (source, other) = (Pg::start(), Pg::start());
    let mut streams = Streams::of(&source);
    other_shop(&other, 100);
    streams.point_at(other.url());
    streams.init();
    streams.accept_gap("another cluster");
    streams.go_on(&other, 101, &[101]);
    streams.go_on(&other, 102, &[102]);
}

#[test]
fn another_database_is_a_gap() {
    let source = Pg::start();
    let mut streams = Streams::of(&source);
    let other = source.create_database("other");
    other_shop(&other, 100);
    streams.point_at(other.url());
    streams.refuse("in database postgres");
    on_each_slot(&source, "pg_drop_replication_slot(slot_name)");
    streams.init();
    streams.accept_gap("belongs to the database");
    streams.go_on(&other, 101, &[101]);
}

#[test]
fn a_source_restored_to_before_our_position_is_a_gap() {
    let source = Pg::start();
    let mut streams = Streams::of(&source);
    let restored = source.base_backup(&[], PostgresOptions::default());
    for id in 2..=3 {
        source.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
        streams.go_on(&source, id, &[id]);
    }
    streams.point_at(restored.url());
    streams.init();
    streams.accept_gap("as after a restore");
    streams.go_on(&restored, 10, &[10]);
    streams.go_on(&restored, 11, &[11]);
}

#[test]
fn a_file_keeps_its_events_across_a_gap_and_takes_those_of_a_restored_source() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source).with_env("WALSTEP_SINK", "file:events");
    let restored = source.base_backup(&[], PostgresOptions::default());
    for id in 1..=2 {
        source.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
        source.buy(id..=id);
    }
    rig.ok(&["run", "--once"]);
    rig.set_env("WALSTEP_SOURCE", restored.url());
    rig.ok(&["drop", "--yes"]);
    rig.ok(&["init", "--table", "purchases"]);

    let error = rig.run(&["run", "--once"]).exits(1).says(&["as after a restore"]).stderr;
    rig.set_env("WALSTEP_ACCEPT_GAP", after(&error, "--accept-gap ", &[' ']));
    for id in 10..=11 {
        restored.buy(id..=id);
        rig.ok(&["run", "--once"]);
    }
    assert_eq!(row_ids(&crate::support::json_lines(&rig.read("events"))), [1, 2, 10, 11]);
}
