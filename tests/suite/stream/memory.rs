//! Memory follows the largest row, never the transaction, and never a length that a peer claims.

use std::io::{self, Write};
use std::net::TcpStream;

use super::tap::{Meddler, Tap, pgoutput};
use super::{notifying, texts};
use crate::support::{Pg, Receiver, Reply, Rig};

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
