//! The background check finds what differs, and mends nothing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::Pair;
use crate::support::{Pg, assert_mentions, free_port, wait_for};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";
const STRAY_WRITE: &str = "UPDATE t SET n = 0 WHERE id = 1";
const FOUND: &str = "the copy of public.t differs from its source in at least 1 row";

fn status(pair: &Pair) -> Value {
    pair.rig.run(&["status", "--json"]).events().remove(0)
}

fn verified_at(pair: &Pair) -> Option<String> {
    status(pair)["routes"][0]["verified_at"].as_str().map(String::from)
}

/// Each look starts a process, so they are few.
#[track_caller]
fn await_status(pair: &Pair, what: &str, holds: impl Fn(&Value) -> bool) {
    wait_for(what, || {
        sleep(Duration::from_millis(250));
        holds(&status(pair))
    });
}

fn has_problem(status: &Value, cause: &str) -> bool {
    status["problems"].to_string().contains(cause)
}

fn verified_age(port: u16) -> u64 {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut metrics = String::new();
    socket.read_to_string(&mut metrics).unwrap();
    let line = metrics.lines().find(|line| line.starts_with("walstep_verified_age_seconds"));
    line.unwrap_or_else(|| panic!("{metrics}")).rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_stray_write_is_reported_until_a_comparison_finds_none_and_is_not_mended() {
    let started = Instant::now();
    let pair = Pair::loaded(T, &["t"]);
    let loaded_at = verified_at(&pair).expect("a load counts as a comparison");
    pair.target.sql(STRAY_WRITE);
    let port = free_port().unwrap();
    let listen = format!("127.0.0.1:{port}");
    let running = pair.rig.start(&["run", "--verify-every", "1s", "--listen", &listen]);
    await_status(&pair, "the difference", |status| has_problem(status, FOUND));
    assert!(verified_at(&pair).unwrap() > loaded_at);
    assert!(verified_age(port) <= started.elapsed().as_secs());
    running.stop();

    pair.catch_up();
    let report = pair.rig.run(&["status"]).exits(1);
    let fix = "`walstep verify --repair --table public.t`";
    assert_mentions(&(report.stdout + &report.stderr), &[FOUND, fix]);
    assert_eq!(pair.target.value("SELECT n FROM t WHERE id = 1"), "0");
    pair.rig.ok(&["verify", "--repair", "--table", "public.t"]);
    assert!(!has_problem(&status(&pair), "differs"));
}

#[test]
fn a_copy_with_no_record_is_due_one_period_later_and_short_runs_then_check_it() {
    let pair = Pair::loaded(T, &["t"]);
    pair.target.sql(STRAY_WRITE);
    std::fs::remove_file(pair.rig.state("comparisons")).unwrap();
    pair.rig.ok(&["run", "--once", "--verify-every", "1h"]);
    pair.rig.ok(&["status"]);
    assert_eq!(verified_at(&pair), None);

    // The period has begun with the run above, and passes while nothing runs.
    sleep(Duration::from_secs(2));
    pair.rig.ok(&["run", "--once", "--verify-every", "off"]);
    assert_eq!(verified_at(&pair), None);
    pair.rig.ok(&["run", "--once", "--verify-every", "2s"]);
    assert!(has_problem(&status(&pair), FOUND));
    assert!(verified_at(&pair).is_some());
}

#[test]
fn a_check_with_no_spare_slot_is_put_off_and_unhealthy_only_after_three_periods() {
    const PUT_OFF: &str = "the background check of the copy has been put off";
    let pair = Pair::of(Pg::with(&[("max_replication_slots", "2")]), Pg::start(), T, &["t"]);
    pair.catch_up();
    pair.source.wait_until("SELECT count(*) = 1 FROM pg_replication_slots");
    pair.source.sql("SELECT pg_create_physical_replication_slot('taken')");
    let started = Instant::now();
    let running = pair.rig.start(&["run", "--verify-every", "1s"]);
    await_status(&pair, "the overdue check", |status| has_problem(status, PUT_OFF));
    assert!(started.elapsed() >= Duration::from_secs(3));
    pair.source.sql("INSERT INTO t VALUES (3, 3)");
    pair.target.wait_until("SELECT count(*) = 3 FROM t");

    pair.source.sql("SELECT pg_drop_replication_slot('taken')");
    await_status(&pair, "a check", |status| status["healthy"] == true);
    running.stop();
}

#[test]
fn a_difference_that_is_then_excepted_is_looked_at_again() {
    let pair = Pair::loaded(T, &["t"]);
    pair.target.sql(STRAY_WRITE);
    pair.rig.run(&["verify"]).exits(1);
    assert!(has_problem(&status(&pair), FOUND));
    pair.rig.ok(&["run", "--once", "--verify-except", "t.n"]);
    pair.rig.ok(&["status"]);

    pair.rig.run(&["verify", "--repair", "--verify-except", "t.id"]).exits(2).says(&["its key"]);
    assert_eq!(pair.target.rows("TABLE t ORDER BY id"), ["1|0", "2|2"]);
}
