//! Ways past an event that the sink will not take: `--skip` and `--dead-letter`.

use serde_json::Value;

use super::hint;
use super::webhook::shop_with;
use crate::support::{Pg, Receiver, Reply, Rig, json_lines, row_ids};

/// Answers 422 to a request that holds a purchase for which `is_bad` holds.
fn picky(is_bad: impl Fn(i64) -> bool + Send + Sync + 'static) -> Receiver {
    Receiver::start(move |request| match row_ids(&request.events()).into_iter().any(&is_bad) {
        true => Reply::with_body(422, "no such\n\"product\""),
        false => Reply::OK,
    })
}

fn dead(rig: &Rig) -> Vec<Value> {
    json_lines(&rig.read("dead"))
}

const WITH_DEAD_LETTERS: [&str; 4] = ["run", "--once", "--dead-letter", "dead"];

#[test]
fn each_rejecting_status_is_dead_lettered_with_its_cause_and_counted() {
    let source = Pg::start();
    let receiver =
        Receiver::replies([400, 413, 422].map(|it| Reply::with_body(it, "not\n\"this\"")));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=4);
    let end = source.flushed_lsn();
    rig.ok(&WITH_DEAD_LETTERS).says(&["WARN", "dead"]);

    assert_eq!((receiver.row_ids(), row_ids(&dead(&rig))), (vec![4], vec![1, 2, 3]));
    for ((mut letter, request), status) in
        dead(&rig).into_iter().zip(receiver.requests()).zip([400, 413, 422])
    {
        let error = letter.as_object_mut().unwrap().remove("error").unwrap().to_string();
        assert!(error.contains(&status.to_string()) && error.contains("this"), "{error}");
        assert!(!error.contains("private-path"), "{error}");
        assert_eq!(letter.as_object_mut().unwrap().remove("route").unwrap(), "default");
        assert_eq!([letter], request.events()[..]);
    }
    assert!(source.confirmed(&end));
    assert_eq!(rig.run(&["status", "--json"]).stdout.parse::<Value>().unwrap()["dead_lettered"], 3);
}

#[test]
fn a_rejected_batch_is_tried_again_one_transaction_at_a_time() {
    let (source, receiver) = (Pg::start(), picky(|id| id == 14 || id == 39));
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=40, 2);
    rig.ok(&[&WITH_DEAD_LETTERS[..], &["--batch", "50", "--max-body", "4KiB"]].concat());
    let bad = [13, 14, 39, 40];
    assert_eq!(row_ids(&dead(&rig)), bad);
    assert_eq!(receiver.row_ids(), Vec::from_iter((1..=80).filter(|id| !bad.contains(id))));
}

#[test]
fn a_batch_that_is_only_too_large_loses_nothing() {
    let source = Pg::start();
    let receiver =
        Receiver::start(|it| Reply::Status(if it.events().len() > 1 { 413 } else { 200 }));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=60);
    rig.ok(&["run", "--once", "--batch", "5"]);
    assert_eq!(receiver.row_ids(), Vec::from_iter(1..=60));
}

#[test]
fn only_the_rejected_part_of_a_large_transaction_is_dead_lettered() {
    let (source, receiver) = (Pg::start(), picky(|id| id == 2 || id == 4));
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=2, 4);
    rig.ok(&[&WITH_DEAD_LETTERS[..], &["--max-body", "400"]].concat());
    assert_eq!((receiver.row_ids(), row_ids(&dead(&rig))), (vec![1, 3, 5, 6, 7, 8], vec![2, 4]));
}

#[test]
fn a_restart_after_a_rejection_repeats_no_part_that_was_delivered() {
    let (source, receiver) = (Pg::start(), picky(|id| id == 7));
    let rig = shop_with(&source, &receiver).with_env("WALSTEP_MAX_BODY", "400");
    source.buy_many(1..=3, 4);
    rig.run(&["run", "--batch", "10"]).exits(1);
    let lsn = hint(&rig.run(&["run"]).exits(1), "--skip");
    assert_eq!(receiver.requests().pop().unwrap().events()[0]["lsn"], lsn);
    rig.ok(&["run", "--once", "--skip", &lsn]);
    assert_eq!(receiver.row_ids(), [1, 2, 3, 4, 5, 6, 9, 10, 11, 12]);
}

#[test]
fn skip_passes_over_no_transaction_but_the_one_that_ends_there() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    let inside = source.value("SELECT pg_current_wal_insert_lsn() + 8");
    source.buy(2..=3);
    assert_eq!(row_ids(&rig.drain(&["--skip", &inside])), [1, 2, 3]);
}

#[test]
fn the_tenth_rejection_in_a_row_stops_the_run_even_across_restarts() {
    let (source, receiver) = (Pg::start(), picky(|id| id != 10));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=15);
    rig.ok(&WITH_DEAD_LETTERS);
    source.buy(16..=22);
    for _ in 0..2 {
        rig.run(&WITH_DEAD_LETTERS).exits(1).says(&["in a row"]);
        assert_eq!(row_ids(&dead(&rig)), Vec::from_iter((1..=19).filter(|id| *id != 10)));
    }
    receiver.answer(|_| Reply::OK);
    rig.ok(&WITH_DEAD_LETTERS);
    assert_eq!(receiver.row_ids(), [10, 20, 21, 22]);
}

#[test]
fn transactions_that_are_filtered_out_do_not_break_a_row_of_rejections() {
    let (source, receiver) = (Pg::start(), picky(|_| true));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=30);
    rig.run(&[&WITH_DEAD_LETTERS[..], &["--when", "after.id is odd"]].concat()).exits(1);
    assert_eq!(dead(&rig).len(), 9);
}

#[test]
fn an_event_that_a_filter_fails_on_is_dead_lettered_and_the_rest_delivered_once() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_WHEN", "1 // (after.id % 4 - 2) < 9");
    for (number, sink) in [(1, "stdout"), (2, "file:events")] {
        source.buy_many(number..=number, 4);
        let printed = rig.ok(&[&WITH_DEAD_LETTERS[..], &["--sink", sink]].concat()).stdout;
        let events = json_lines(&(printed + &rig.read("events")));
        assert_eq!(row_ids(&events), [3, 1, 0].map(|back| number * 4 - back), "{sink}");
    }
    assert_eq!(row_ids(&dead(&rig)), [2, 6]);
}

#[test]
fn a_dead_letter_that_cannot_be_written_is_not_acknowledged() {
    let (source, receiver) = (Pg::start(), picky(|_| true));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    let done = rig.run(&["run", "--once", "--dead-letter", "nowhere/dead", "--retry-for", "200ms"]);
    assert_ne!(done.says(&["nowhere/dead"]).code, Some(0));
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn a_dead_letter_starts_on_a_line_of_its_own_after_a_torn_one() {
    let (source, receiver) = (Pg::start(), picky(|_| true));
    let rig = shop_with(&source, &receiver);
    rig.write("dead", r#"{"id":"torn"#);
    source.buy(1..=1);
    rig.ok(&WITH_DEAD_LETTERS);
    assert_eq!(row_ids(&json_lines(rig.read("dead").lines().last().unwrap())), [1]);
}

#[test]
fn a_crash_in_or_after_the_write_of_dead_letters_repeats_none() {
    let (source, receiver) = (Pg::start(), picky(|_| true));
    let rig = shop_with(&source, &receiver);
    rig.ok(&WITH_DEAD_LETTERS);
    let position = std::fs::read(rig.state("position")).unwrap();
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    source.buy_many(1..=2, 3);
    rig.ok(&WITH_DEAD_LETTERS);
    let whole = rig.read("dead");
    let (four_lines, _) = whole.match_indices('\n').nth(3).unwrap();
    for length in [whole.len(), four_lines + 60] {
        source.sql("SELECT pg_drop_replication_slot('walstep')");
        source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
        std::fs::write(rig.state("position"), &position).unwrap();
        rig.write("dead", &whole[..length]);
        rig.ok(&WITH_DEAD_LETTERS);
        let letters: Vec<Value> = rig.read("dead").lines().flat_map(str::parse).collect();
        assert_eq!(row_ids(&letters), [1, 2, 3, 4, 5, 6]);
    }
}

#[test]
fn a_413_that_comes_before_the_body_is_sent_is_a_rejection() {
    use std::io::{Read, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let sink = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().take(20) {
            let _ = socket.read(&mut [0; 4096]);
            let _ = socket.write_all(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n");
        }
    });
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("INSERT INTO purchases (id, buyer) VALUES (1, repeat('x', 12000000))");
    rig.run(&["run", "--once", "--sink", &sink]).exits(1).says(&["413", "--skip"]);
}

#[test]
fn a_restarted_run_is_unhealthy_until_it_has_passed_its_rejection() {
    let (source, receiver) = (Pg::start(), picky(|_| true));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    rig.run(&["run"]).exits(1);
    receiver.answer(|_| Reply::Hang);
    let restarted = rig.start(&["run", "--timeout", "90s"]);
    receiver.wait_for_requests(2);
    rig.run(&["status"]).exits(1).prints(&["running, pid", "422"]);
    restarted.kill();

    receiver.answer(|_| Reply::OK);
    let _mended = rig.start(&["run"]);
    source.wait_for_ack(&source.flushed_lsn());
    rig.ok(&["status"]);
}
