//! What walstep tells Postgres that it may forget: only what is delivered, and to the byte.

use std::time::Instant;

use super::tap::{Seen, Tap};
use super::{Gate, notifying, texts};
use crate::support::{Pg, Receiver, Reply, Rig, lsn, row_ids, wait_for};

/// With no autovacuum, the only commits are the test's own.
fn still_source() -> Pg {
    Pg::with(&[("autovacuum", "off")])
}

/// Each ACK is a position that the server had named by then, and none moves back.
#[track_caller]
fn assert_acks_are_named_positions(tap: &Tap, start: u64) {
    let (mut named, mut last) = (vec![0, start], 0);
    for seen in tap.seen() {
        match seen {
            Seen::Commit { end_lsn: position, .. } | Seen::Keepalive(position) => {
                named.push(position);
            }
            Seen::Status { flushed, .. } => {
                assert!(named.contains(&flushed), "ACK of {flushed:X}, not among {named:X?}");
                assert!(flushed >= last, "the ACK went back from {last:X} to {flushed:X}");
                last = flushed;
            }
        }
    }
}

#[test]
fn the_ack_is_exactly_the_end_of_the_last_delivered_commit() {
    let (source, gate) = (still_source(), Gate::closed());
    let tap = Tap::on(&source, ());
    let rig = tap.before(gate.in_front_of(Rig::shop(&source)));
    let start = lsn(&source.slot("confirmed_flush_lsn"));
    source.buy(1..=4);
    let walstep = rig.start(&["run"]);

    for delivered in 1..=3 {
        gate.allow(delivered);
        gate.wait_for_requests(delivered + 1);
        let (commit_lsn, end_lsn) = tap.commits()[delivered - 1];
        let slot = || lsn(&source.slot("confirmed_flush_lsn"));
        wait_for("the ACK of the delivered transaction", || slot() >= commit_lsn);
        assert_eq!(slot(), end_lsn, "with {delivered} delivered and the next in flight");
    }
    gate.open();
    walstep.stop();
    assert_acks_are_named_positions(&tap, start);
}

#[test]
fn nothing_is_acknowledged_while_the_sink_fails() {
    let source = Pg::with(&[("autovacuum", "off"), ("wal_sender_timeout", "3s")]);
    let (tap, receiver) = (Tap::on(&source, ()), Receiver::start(|_| Reply::Status(503)));
    let rig = tap.before(notifying(Rig::shop(&source), &receiver));
    source.buy(1..=3);
    source.sql("CREATE TABLE noise AS SELECT generate_series(1, 1000)");

    let walstep = rig.start(&["run"]);
    receiver.wait_for_requests(2);
    let before = tap.acks().len();
    wait_for("two status updates during the outage", || tap.acks().len() >= before + 2);
    walstep.stop();

    let (commit_lsn, _) = tap.commits()[0];
    assert!(tap.acks().iter().all(|ack| *ack <= commit_lsn), "{:X?}", tap.seen());
    assert!(receiver.requests().iter().all(|request| request.message() == "1"));
    let from_the_slot_alone = Rig::new(&source).drain(&[]);
    assert_eq!(row_ids(&from_the_slot_alone), [1, 2, 3]);
}

#[test]
fn half_a_transaction_is_not_acknowledged() {
    let (source, gate) = (still_source(), Gate::closed());
    let rig = gate.in_front_of(Rig::shop(&source));
    source.buy_many(1..=1, 3);
    gate.allow(2);
    let walstep = rig.start(&["run"]);
    gate.wait_for_requests(3);
    walstep.kill();
    assert_eq!(row_ids(&Rig::new(&source).drain(&[])), [1, 2, 3]);
}

#[test]
fn a_commit_that_starts_where_the_last_one_ended_survives_a_restart_between_them() {
    let source = still_source();
    let receiver = Receiver::replies([Reply::OK, Reply::Status(401)]);
    let tap = Tap::on(&source, ());
    let rig = tap.before(notifying(Rig::shop(&source), &receiver));
    // The background writer logs a record of its own at most every 15 s, and not while frozen.
    let writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'background writer'";
    let frozen = crate::support::freeze([source.number(writer) as u32]);
    let (mut one, mut two) = (source.session(), source.session());
    one.sql("BEGIN; INSERT INTO purchases VALUES (1)");
    two.sql("BEGIN; INSERT INTO purchases VALUES (2)");
    one.sql("COMMIT");
    two.sql("COMMIT");
    frozen.thaw();

    rig.run(&["run", "--once"]).exits(1);
    let commits = tap.commits();
    assert_eq!(commits[0].1, commits[1].0, "the commits are adjacent");
    rig.ok(&["run", "--once"]);
    assert_eq!(receiver.messages(), ["1", "2"]);
}

#[test]
fn a_quiet_publication_in_a_busy_cluster_pins_no_wal() {
    let source = Pg::start();
    let tap = Tap::on(&source, ());
    let rig = tap.before(Rig::shop(&source));
    let start = lsn(&source.slot("confirmed_flush_lsn"));
    let elsewhere = source.create_database("elsewhere");
    let walstep = rig.start(&["run"]);
    for database in [&elsewhere, &*source] {
        database.sql("CREATE TABLE noise AS SELECT generate_series(1, 20000)");
        source.wait_for_ack(&source.flushed_lsn());
    }
    assert_eq!(walstep.stop().stdout, "");
    assert_acks_are_named_positions(&tap, start);
}

#[test]
fn an_open_transaction_is_delivered_although_acks_have_passed_its_rows() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let walstep = rig.start(&["run"]);
    let mut slow = source.session();
    slow.sql("BEGIN; INSERT INTO purchases VALUES (1)");
    source.sql("CREATE TABLE noise ()");
    source.wait_for_ack(&source.flushed_lsn());
    walstep.stop();
    slow.sql("COMMIT");
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn acks_are_coalesced_and_the_last_is_not_left_waiting() {
    let (source, receiver) = (still_source(), Receiver::ok());
    let tap = Tap::on(&source, ());
    let rig = tap.before(notifying(Rig::shop(&source), &receiver));
    source.buy(1..=300);
    let began = Instant::now();
    let _walstep = rig.start(&["run"]);
    source.wait_for_ack(&source.flushed_lsn());
    let (acks, seconds) = (tap.acks().len(), began.elapsed().as_secs_f64());
    assert!(acks as f64 <= 10.0 * seconds + 5.0, "{acks} ACKs in {seconds} s");
    assert_eq!(receiver.messages(), texts(1..=300));
}

#[test]
fn once_ends_only_after_the_server_has_taken_the_ack() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    for id in 1..=5 {
        source.buy(id..=id);
        let events = rig.drain(&[]);
        assert_eq!(row_ids(&events), [id]);
        assert!(source.confirmed(events[0]["lsn"].as_str().unwrap()));
    }
}

/// The next start would take a slot that is ahead of the record for a gap.
#[cfg(target_os = "linux")]
#[test]
fn nothing_is_acknowledged_that_a_full_disk_kept_out_of_the_record() {
    let (source, gate) = (still_source(), Gate::closed());
    let rig = gate.in_front_of(Rig::shop(&source));
    source.buy(1..=2);
    let walstep = rig.start(&["run"]);
    gate.wait_for_requests(1);
    walstep.limit_file_size(0);
    gate.open();
    walstep.stop();

    rig.ok(&["run", "--once"]);
    assert_eq!(gate.messages(), ["1", "1", "2"]);
}
