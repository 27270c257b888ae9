//! Memory follows the largest row, never the transaction, and never a length that a peer claims.

use std::io::{self, Write};
use std::net::TcpStream;

use super::tap::{Meddler, Tap, pgoutput};
use super::{notifying, texts};
use crate::support::{Done, Pg, Receiver, Reply, Rig, json_lines, row_ids};

#[test]
fn a_large_transaction_adds_no_memory_and_leaves_no_file() {
    const ROWS: usize = 100_000;
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let walstep = rig.start(&["run"]);
    source.buy(0..=0);
    source.wait_for_ack(&source.flushed_lsn());
    // An unoptimized build's code alone nearly fills the 16 MB, so this measures growth.
    let at_rest = walstep.peak_megabytes();

    source.sql(&format!(
        "INSERT INTO purchases (id, buyer) SELECT generate_series(1, {ROWS}), repeat('x', 300)"
    ));
    source.wait_for_ack(&source.flushed_lsn());
    let growth = walstep.peak_megabytes() - at_rest;
    assert!(growth < 8.0, "{growth:.1} MB more for a transaction of 35 MB");
    let files = std::fs::read_dir(rig.state("")).unwrap();
    let stored: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(stored < 100_000, "{stored} bytes in the state folder");

    let output = walstep.stop().stdout;
    assert_eq!(output.lines().count(), 1 + ROWS);
    for (id, line) in output.lines().enumerate() {
        assert!(line.contains(&format!(r#""key":{{"id":{id}}}"#)), "line {id}: {line}");
    }
}

#[test]
fn a_spilled_transaction_is_replayed_from_the_event_that_failed() {
    let source = Pg::start();
    let receiver =
        Receiver::start(|request| Reply::Status(if request.number == 25 { 503 } else { 200 }));
    let rig = notifying(Rig::shop(&source), &receiver);
    source.sql(
        "INSERT INTO purchases (id, buyer) SELECT generate_series(1, 30), repeat('x', 100000)",
    );
    rig.ok(&["run", "--once"]);
    assert_eq!((receiver.messages(), receiver.count()), (texts(1..=30), 31));
}

#[test]
fn a_frame_over_the_limit_of_postgres_is_refused_on_its_header() {
    struct Boastful;
    impl Meddler for Boastful {
        fn forward(&self, frame: &[u8], client: &mut TcpStream) -> io::Result<()> {
            client.write_all(if pgoutput(frame).is_some() { b"d\x7f\xff\xff\xff" } else { frame })
        }
    }
    let source = Pg::start();
    let tap = Tap::on(&source, Boastful);
    let rig = tap.before(Rig::shop(&source));
    source.buy(1..=1);
    let refusal = rig.run(&["run", "--once", "--retry-for", "100ms"]).says(&["2147483647"]);
    assert!(matches!(refusal.code, Some(1 | 75)), "{refusal:?}");
    assert_eq!(Rig::new(&source).drain(&[]).len(), 1);
}

/// Runs walstep with 64 MiB for all its data.
fn capped(rig: &Rig, args: &[&str]) -> Done {
    rig.start_capped(64, args).wait()
}

#[ignore = "runs in make test-long"]
#[test]
fn a_row_that_memory_cannot_hold_is_a_rejection_that_skip_passes() {
    let source = Pg::start();
    let copy = source.create_database("copy");
    let receiver = Receiver::start(|_| Reply::OK);
    let to_file = Rig::shop(&source).with_env("WALSTEP_SINK", "file:events");
    let to_file = to_file.with_env("WALSTEP_DEAD_LETTER", "dead");
    let others = [("hook", receiver.url().to_string()), ("copy", copy.url().to_string())];
    let [to_hook, to_copy] = others.map(|(slot, sink)| {
        let rig = Rig::new(&source).with_env("WALSTEP_SLOT", slot).with_env("WALSTEP_SINK", sink);
        rig.ok(&["init", "--table", "purchases"]);
        rig.ok(&["run", "--once"]);
        rig
    });
    // Too large to read, too large to work on, too large once it is escaped, and one that fits.
    let values = [("'x'", 50), ("'x'", 12), ("chr(1)", 3), ("'x'", 2)];
    for ((letter, megabytes), id) in values.into_iter().zip(1..) {
        let value = format!("repeat(repeat({letter}, 1000), {megabytes}000)");
        source.sql(&format!("INSERT INTO purchases (id, buyer) VALUES ({id}, {value})"));
    }
    source.buy(5..=5);

    for rig in [&to_file, &to_hook, &to_copy] {
        let mut skip = "0/1".to_owned();
        for _ in 0..3 {
            let done = capped(rig, &["run", "--once", "--skip", &skip]).exits(1);
            let done = done.says(&["a row of public.purchases has", "too little memory"]);
            let (_, rest) = done.stderr.rsplit_once("--skip ").unwrap();
            skip = rest.split_whitespace().next().unwrap().to_owned();
        }
        capped(rig, &["run", "--once", "--skip", &skip]).exits(0);
    }
    assert_eq!(row_ids(&json_lines(&to_file.read("events"))), [4, 5]);
    assert_eq!(to_file.read("dead"), "");
    assert_eq!(receiver.count(), 2);
    assert_eq!(copy.rows("SELECT id FROM purchases ORDER BY 1"), ["4", "5"]);
    capped(&to_file, &["snapshot"]).exits(1).says(&["public.purchases", "too little memory"]);

    source.sql("SELECT pg_logical_emit_message(true, 'other', repeat(repeat('x', 1000), 50000))");
    capped(&to_file, &["run", "--once", "--outbox", "mail"]).exits(0);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_backlog_of_large_rows_needs_no_more_memory_than_one_of_them() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", "file:events");
    // Otherwise glibc may keep a freed row in its heap, where the cap still counts it.
    let rig = rig.with_env("MALLOC_MMAP_THRESHOLD_", "1048576");
    for id in 1..=4 {
        source.sql(&format!(
            "INSERT INTO purchases (id, buyer) VALUES ({id}, repeat('x', 21000000))"
        ));
    }
    // One such row takes about 115 MiB to deliver, and a second one in memory would add 21.
    rig.start_capped(128, &["run", "--once"]).wait().exits(0);
    assert_eq!(rig.read("events").lines().count(), 4);
}
