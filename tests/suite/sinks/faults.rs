//! Every sink meets the same faults: refuse, hang, drip, accept and then drop, reject.
//!
//! The three sinks on a network are real servers behind a relay. For stdout and a file, the faults
//! are what a pipe's reader and a disk can do.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use super::hint;
use crate::support::relay::{Fault, Relay};
use crate::support::{self, Pg, Receiver, Reply, Rig, Running, SHOP};
use crate::support::{first_sightings, json_lines, row_ids, wait_for};

/// What keeps walstep going through a fault: it is started again after exit 75, as cron would.
struct Supervised<'a> {
    rig: &'a Rig,
    args: &'a [&'a str],
    running: Running,
    past_logs: String,
}

impl<'a> Supervised<'a> {
    fn start(rig: &'a Rig, args: &'a [&'a str]) -> Self {
        Self { rig, args, running: rig.start(args), past_logs: String::new() }
    }

    fn complaints(&self) -> usize {
        let log = self.past_logs.clone() + &self.running.log();
        log.matches(" WARN ").count() + log.matches(" ERROR ").count()
    }

    #[track_caller]
    fn wait_for(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        wait_for(what, || {
            if !self.running.is_running() {
                let ended = std::mem::replace(&mut self.running, self.rig.start(self.args));
                self.past_logs += &ended.wait().exits(75).stderr;
            }
            holds(self)
        });
    }
}

/// Puts a purchase through each fault, and gives the ids that the sink holds in the end.
///
/// Each fault is logged, is not acknowledged, and ends with the purchase and the next delivered.
fn survives_each_fault(relay: &Relay, sink: &[&str], held: impl Fn() -> Vec<i64>) -> Vec<i64> {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let args = [&["run", "--timeout", "400ms"], sink].concat();
    let mut walstep = Supervised::start(&rig, &args);
    let deliver = |walstep: &mut Supervised, id| {
        source.buy(id..=id);
        let end = source.flushed_lsn();
        walstep.wait_for("a delivery", |_| held().last() == Some(&id) && source.confirmed(&end));
    };
    deliver(&mut walstep, 1);
    let faults = [Fault::Refuse, Fault::Hang, Fault::Drip, Fault::AcceptThenDrop];
    for (fault, id) in faults.into_iter().zip((2..).step_by(2)) {
        let (strikes, complaints) = (relay.strikes(), walstep.complaints());
        relay.inflict(Some(fault));
        source.buy(id..=id);
        let end = source.flushed_lsn();
        walstep.wait_for(&format!("{fault:?} is logged"), |it| {
            relay.strikes() > strikes && it.complaints() > complaints
        });
        // A copy learns from its position that the commit went through, and may acknowledge it.
        let arrived = fault == Fault::AcceptThenDrop && held().contains(&id);
        assert!(arrived || !source.confirmed(&end), "acknowledged during {fault:?}");
        relay.inflict(None);
        deliver(&mut walstep, id + 1);
    }
    held()
}

const ALL: [i64; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 9];

#[test]
fn a_webhook_gets_everything_in_order_through_each_fault() {
    let receiver = Receiver::ok();
    let relay = Relay::to(receiver.port());
    let sink = format!("http://127.0.0.1:{}/hook", relay.port());
    let held = survives_each_fault(&relay, &["--sink", &sink], || receiver.row_ids());
    assert!(held.is_sorted() && first_sightings(&held) == ALL, "{held:?}");
}

#[test]
fn ntfy_gets_everything_in_order_through_each_fault() {
    let Some(ntfy) = support::ntfy() else { return };
    let relay = Relay::to(ntfy.port);
    let sink = format!("ntfy+http://127.0.0.1:{}/sales", relay.port());
    let held = survives_each_fault(&relay, &["--sink", &sink, "--message", "{{ key.id }}"], || {
        let messages = ntfy.read("sales").unwrap();
        messages.iter().map(|it| it["message"].as_str().unwrap().parse().unwrap()).collect()
    });
    assert!(held.is_sorted() && first_sightings(&held) == ALL, "{held:?}");
}

#[test]
fn a_copy_gets_everything_once_through_each_fault() {
    let target = Pg::start();
    // With no key here, a purchase applied twice would be two rows.
    target.sql(&SHOP.replace("PRIMARY KEY", ""));
    let relay = Relay::to(target.port());
    let sink = format!("postgres://postgres@127.0.0.1:{}/postgres", relay.port());
    let held = survives_each_fault(&relay, &["--sink", &sink], || {
        let ids = target.rows("SELECT id FROM purchases ORDER BY id");
        ids.iter().map(|id| id.parse().unwrap()).collect()
    });
    assert_eq!(held, ALL);
}

#[test]
fn stdout_gets_everything_through_a_reader_that_hangs_drips_and_leaves() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let piped = || rig.start_with(&["run"], |it| _ = it.stdout(Stdio::piped()));
    source.buy_many(1..=1, 2000); // More than a pipe holds.
    let end = source.flushed_lsn();

    let mut refused = piped();
    drop(refused.take_pipe());
    assert!(!refused.wait().exits(0).stderr.contains("ERROR"));

    let mut dropped = piped();
    let mut pipe = dropped.take_pipe();
    for _ in 0..1000 {
        pipe.read_exact(&mut [0]).unwrap();
        assert!(dropped.is_running());
    }
    assert!(!source.confirmed(&end));
    drop(pipe);
    dropped.wait().exits(0);
    assert!(!source.confirmed(&end));

    let mut read = piped();
    let lines = BufReader::with_capacity(7, read.take_pipe()).lines().take(2000);
    let lines: Vec<_> = lines.map(Result::unwrap).collect();
    assert_eq!(row_ids(&json_lines(&lines.join("\n"))), Vec::from_iter(1..=2000));
    source.wait_for_ack(&end);
}

/// Purchase 2 of three is rejected. It stops every run, until `--skip` as the error prints it.
///
/// `held` gives the ids in the sink, given all that was printed so far.
fn stops_and_skips(sink: &[&str], cause: &str, held: impl Fn(&str) -> Vec<i64>) {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let run = |more: &[&str]| rig.run(&[&["run", "--once"], sink, more].concat());
    run(&[]).exits(0);
    source.buy(1..=3);

    let first = run(&[]).exits(1).says(&[cause, "WAL"]);
    let lsn = hint(&first, "--skip");
    let again = run(&[]).exits(1).says(&[&lsn]);
    let mut printed = first.stdout + &again.stdout;
    assert_eq!(held(&printed), [1]);
    assert!(!source.confirmed(&lsn));

    printed += &run(&["--skip", &lsn]).exits(0).says(&["WARN", &lsn]).stdout;
    source.buy(4..=4);
    printed += &run(&["--skip", &lsn]).exits(0).stdout;
    assert_eq!(held(&printed), [1, 3, 4]);
}

/// An expression that cannot be evaluated for purchase 2.
const FAILS_ON_2: &str = "1 // (after.id - 2) < 9";

#[test]
fn a_webhooks_rejection_stops_the_run_until_it_is_skipped() {
    let receiver = Receiver::start(|it| match row_ids(&it.events()).contains(&2) {
        true => Reply::with_body(422, "no such product"),
        false => Reply::OK,
    });
    let sink = ["--sink", &receiver.url(), "--batch", "10"];
    stops_and_skips(&sink, "no such product", |_| receiver.row_ids());
}

#[test]
fn a_template_that_fails_stops_the_run_until_it_is_skipped() {
    let Some(ntfy) = support::ntfy() else { return };
    let message = format!("{{{{ key.id if {FAILS_ON_2} }}}}");
    stops_and_skips(&["--sink", &ntfy.sink("sales"), "--message", &message], "--message", |_| {
        let messages = ntfy.read("sales").unwrap();
        messages.iter().map(|it| it["message"].as_str().unwrap().parse().unwrap()).collect()
    });
}

#[test]
fn a_row_that_the_copy_refuses_stops_the_run_until_it_is_skipped() {
    let target = Pg::start();
    target.sql(&format!("{SHOP}; ALTER TABLE purchases ADD CONSTRAINT not_two CHECK (id <> 2)"));
    stops_and_skips(&["--sink", target.url()], "not_two", |_| {
        let ids = target.rows("SELECT id FROM purchases ORDER BY id");
        ids.iter().map(|id| id.parse().unwrap()).collect()
    });
}

#[test]
fn a_filter_that_fails_stops_a_file_until_it_is_skipped() {
    let folder = support::Folder::new().unwrap();
    let path = folder.join("events");
    let sink = ["--sink", &format!("file:{}", path.display()), "--when", FAILS_ON_2];
    stops_and_skips(&sink, "--when", |_| {
        row_ids(&json_lines(&std::fs::read_to_string(&path).unwrap()))
    });
}

#[test]
fn a_filter_that_fails_stops_stdout_until_it_is_skipped() {
    let sink = ["--batch", "10", "--when", FAILS_ON_2];
    stops_and_skips(&sink, "--when", |printed| row_ids(&json_lines(printed)));
}
