//! Slips and surroundings that must not lose a change, or deliver one twice.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use crate::support::{Pg, Receiver, Reply, Rig, json_lines, row_ids};

#[test]
fn what_lies_unread_in_a_pipe_is_not_acknowledged() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let piped = |args: &[&str]| rig.start_with(args, |it| _ = it.stdout(Stdio::piped()));
    source.buy(1..=5);

    let mut walstep = piped(&["run"]);
    let mut pipe = BufReader::with_capacity(1, walstep.take_pipe());
    let mut line = String::new();
    pipe.read_line(&mut line).unwrap();
    source.wait_for_ack(json_lines(&line)[0]["lsn"].as_str().unwrap());
    drop(pipe);
    walstep.wait().exits(0);
    source.buy(6..=6);

    let mut walstep = piped(&["run", "--once", "--sink-timeout", "500ms"]);
    let mut pipe = walstep.take_pipe();
    walstep.wait().exits(75);
    let mut text = String::new();
    pipe.read_to_string(&mut text).unwrap();
    assert_eq!(row_ids(&json_lines(&text)), [2, 3, 4, 5, 6]);
    assert_eq!(row_ids(&rig.drain(&[])), [2, 3, 4, 5, 6]);
}

#[test]
fn a_transaction_is_finished_under_the_outbox_that_it_began_with() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let outbox = ["--outbox", "shop"];
    for (ids, before, after, count) in
        [([1, 2], &outbox[..], &[][..], 3), ([3, 4], &[], &outbox, 2)]
    {
        let receiver = Receiver::replies([Reply::OK, Reply::Status(401)]);
        source.sql(&format!(
            "SELECT pg_logical_emit_message(true, 'shop', 'opened');
             INSERT INTO purchases (id) VALUES ({}), ({})",
            ids[0], ids[1]
        ));
        let run = ["run", "--once", "--sink", &receiver.url(), "--max-body", "1"];
        rig.run(&[&run, before].concat()).exits(1);
        rig.ok(&[&run, after].concat());
        let events = receiver.events();
        let numbers: Vec<_> = events.iter().map(|event| event["seq"].as_i64().unwrap()).collect();
        assert_eq!(numbers, Vec::from_iter(1..=count));
        assert_eq!(row_ids(&events[events.len() - 2..]), ids);
    }
}

#[test]
fn restarts_during_an_outage_write_a_dead_letter_once() {
    let (source, receiver) = (Pg::start(), Receiver::start(|_| Reply::Status(503)));
    let rig = Rig::shop(&source);
    source.buy_many(1..=1, 3);
    let filter = ["--when", "1 // (after.id - 2) < 9", "--dead-letter", "dead"];
    let url = receiver.url();
    let run = [&["run", "--once", "--sink", &url, "--retry-for", "200ms"], &filter[..]].concat();
    for _ in 0..3 {
        rig.run(&run).exits(75);
    }
    receiver.answer(|_| Reply::OK);
    rig.ok(&run);
    assert_eq!((receiver.row_ids(), row_ids(&rig.json_lines("dead"))), (vec![1, 3], vec![2]));
}

#[test]
fn a_snapshot_neither_filters_the_backlog_away_nor_claims_what_it_did_not_finish() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    rig.drain(&["--outbox", "shop"]);
    source.buy(1..=2);
    rig.run(&["snapshot", "--outbox", "shop", "--when", "after.id == 1"])
        .exits(2)
        .says(&["--when", "--where"]);
    rig.run(&["snapshot"]).exits(2).says(&["--outbox"]);
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2]);

    let mut blocker = source.session();
    blocker.sql("BEGIN; SELECT txid_current()");
    let mut snapshot = rig.start(&["snapshot"]);
    source.wait_until("SELECT count(*) = 1 FROM pg_replication_slots WHERE temporary");
    snapshot.signal(libc::SIGTERM);
    snapshot.wait().exits(75).says(&["Run it again"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_second_host_waits_through_a_delivery_that_outlasts_wal_sender_timeout() {
    let source = Pg::with(&[("wal_sender_timeout", "4s")]);
    let rig = Rig::shop(&source);
    source.buy(1..=2);
    let slow = "exec:echo >>calls; until test -e go; do sleep 0.05; done; cat >>seen";
    let mut first = rig.start(&["run", "--sink", slow]);
    first.wait_for("the handler starts", |_| !rig.read("calls").is_empty());
    let holder = source.slot("active_pid");

    let other_host = Rig::new(&source);
    other_host.run(&["run", "--once", "--sink", "file:seen", "--retry-for", "11s"]).exits(75);
    assert_eq!((source.slot("active_pid"), other_host.read("seen")), (holder, String::new()));
    rig.write("go", "");
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!(row_ids(&rig.json_lines("seen")), [1, 2]);
}

#[test]
fn a_misspelt_variable_is_named_without_its_value() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_TOKN", "hunter2");
    rig.ok(&["run", "--once"]).says(&["WARN", "WALSTEP_TOKN", "WALSTEP_TOKEN"]).hides(&["hunter2"]);
    rig.ok(&["doctor"]).prints(&["WALSTEP_TOKN"]).hides(&["hunter2"]);
}
