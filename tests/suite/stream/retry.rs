//! A failure that may pass is retried with growing pauses, and ends in exit 75 if it does not.

use std::time::Duration;

use super::{complaints, notifying};
use crate::support::{Pg, Receiver, Reply, Rig, free_port, row_ids};

#[test]
fn pauses_between_attempts_grow_and_the_first_failure_is_a_warning() {
    let (source, receiver) = (Pg::start(), Receiver::replies(vec![Reply::Status(503); 4]));
    let rig = notifying(Rig::shop(&source), &receiver).with_env("RUST_LOG", "debug");
    source.buy(1..=2);
    let log = rig.ok(&["run", "--once"]).stderr;
    assert_eq!(receiver.messages(), ["1", "2"]);
    assert!(complaints(&log)[0].contains("503") && !log.contains(" ERROR "), "{log}");

    // A loaded machine may lengthen any pause, so only the log can show that none was too long.
    let planned = log.lines().filter_map(|line| line.split_once("the next attempt is in "));
    let planned = planned.map(|(_, rest)| rest.trim_end_matches(" ms").parse::<u64>().unwrap());
    let planned: Vec<_> = planned.collect();
    assert_eq!(planned.len(), 4, "{log}");
    let calls = receiver.requests();
    for ((pair, pause), least) in calls.windows(2).zip(planned).zip([100, 200, 400, 800]) {
        assert!((least..=least * 5 / 4).contains(&pause), "{log}");
        assert!(pair[1].at - pair[0].at >= Duration::from_millis(pause));
    }
}

#[test]
fn a_sink_that_stays_down_ends_in_exit_75_with_the_wal_that_is_pinned() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    let sink = format!("ntfy+http://127.0.0.1:{}/secret-topic", free_port().unwrap());
    let gave_up = rig.run(&["run", "--sink", &sink, "--retry-for", "300ms"]).exits(75);
    gave_up.says(&["refused", "WAL"]).hides(&["secret-topic"]);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn a_source_that_is_down_at_the_start_is_waited_for() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    source.stop();
    rig.run(&["run", "--once", "--retry-for", "200ms"]).exits(75);
    let mut walstep = rig.start(&["run"]);
    walstep.wait_for_log(" WARN ");
    source.restart();
    assert_eq!(row_ids(&walstep.wait_for_events(1)), [1]);
}

#[test]
fn a_busy_slot_is_waited_for() {
    let source = Pg::start();
    let (rig, rival) = (Rig::shop(&source), Rig::new(&source));
    let holder = rival.start(&["run"]);
    source.wait_for_slot("active");
    let mut waiter = rig.start(&["run"]);
    waiter.wait_for_log(" WARN ");
    holder.stop();
    source.buy(1..=1);
    assert_eq!(row_ids(&waiter.wait_for_events(1)), [1]);
}
