//! `--max-delay` and `--listen`.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::status;
use crate::support::{
    self, PATIENCE, Pg, Receiver, Reply, Rig, assert_mentions, free_port, freeze, wait_for,
};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/prometheus-rules.yml");

#[test]
fn an_idle_stream_is_not_behind_and_one_that_is_frozen_cut_off_or_not_run_is() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_MAX_DELAY", "1s");
    let becomes = |healthy: bool| {
        let mut report = status(&rig, &[]);
        wait_for("a change of health", || {
            report = status(&rig, &[]);
            report["healthy"] == healthy
        });
        assert_eq!(report["problems"].to_string().contains("--max-delay"), !healthy, "{report}");
        assert!(healthy || report["behind_seconds"].as_u64() >= Some(1), "{report}");
    };
    assert!(status(&rig, &[])["behind_seconds"].is_null());
    rig.drain(&[]);
    becomes(false);
    rig.ok(&["status", "--max-delay", "1h"]).prints(&["caught up"]);

    let running = rig.start(&["run"]);
    becomes(true);
    // The process itself, and then the walsender, which leaves the reader as idle as ever.
    for pid in [running.pid(), source.slot("active_pid").parse().unwrap()] {
        let frozen = freeze([pid]);
        source.sql("INSERT INTO purchases (id) SELECT count(*) FROM purchases");
        becomes(false);
        frozen.thaw();
        becomes(true);
    }
    rig.run(&["status", "--max-delay", "0"]).exits(2).says(&["--max-delay", "at least 1s"]);
}

fn ask(port: u16, request: &str) -> String {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn nothing_is_served_as_healthy_before_the_source_has_answered() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let port = free_port().unwrap();
    let get = |path: &str| ask(port, &format!("GET {path} HTTP/1.1\r\n\r\n"));
    let frozen = source.freeze();
    let mut running = rig.start(&["run", "--listen", &port.to_string(), "--timeout", "90s"]);
    running.wait_for_log("serving /metrics");
    assert_mentions(&get("/healthz"), &["HTTP/1.1 503 ", "first health checks"]);
    assert_mentions(&get("/metrics"), &["\nwalstep_healthy 0\n"]);
    frozen.thaw();
    wait_for("health", || get("/healthz").starts_with("HTTP/1.1 200 "));
}

#[test]
fn metrics_and_health_are_served_past_silent_clients_and_a_stuck_sink() {
    let source = Pg::start();
    let receiver = Receiver::ok();
    let port = free_port().unwrap();
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_SINK", receiver.url())
        .with_env("WALSTEP_LISTEN", port.to_string());
    let get = |path: &str| ask(port, &format!("GET {path} HTTP/1.1\r\nHost: here\r\n\r\n"));
    let mut running = rig.start(&["run"]);
    running.wait_for_log("serving /metrics");
    let silent: Vec<_> =
        (0..40).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    source.buy_many(1..=2, 3);
    let count = r#"walstep_delivery_seconds_count{route="default"} 2"#;
    wait_for(count, || get("/metrics").contains(count));
    wait_for("the slot's figures", || !get("/metrics").contains("walstep_lag_bytes NaN"));
    let page = get("/metrics?debug");
    assert_mentions(
        &page,
        &[
            "\nwalstep_healthy 1\n",
            "\nwalstep_events_total{route=\"default\"} 6\n",
            "\nwalstep_transactions_total{route=\"default\"} 2\n",
            "\nwalstep_failures_total{route=\"default\"} 0\n",
            "\nwalstep_delivery_seconds_bucket{route=\"default\",le=\"300\"} 2\n",
        ],
    );
    assert!(get("/healthz").starts_with("HTTP/1.1 200 "));
    assert!(get("/").starts_with("HTTP/1.1 404 "));
    assert!(ask(port, "HEAD /healthz HTTP/1.0\r\n\r\n").ends_with("\r\n\r\n"));
    assert!(ask(port, "POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 405 "));
    assert!(ask(port, "hello\n").starts_with("HTTP/1.1 400 "));
    drop(silent);

    receiver.answer(|_| Reply::with_body(503, "Private"));
    source.buy(7..=7);
    wait_for("a 503", || get("/healthz").starts_with("HTTP/1.1 503 "));
    let health = get("/healthz");
    assert!(health.contains("Delivery is failing") && !health.contains("Private"), "{health}");
    let failing = ["\nwalstep_healthy 0\n", "\nwalstep_route_failing{route=\"default\"} 1\n"];
    assert_mentions(&get("/metrics"), &failing);

    rig.ok(&["run"]);
    rig.run(&["run", "--slot", "other"]).exits(1).says(&["cannot listen", "--listen"]);
    rig.run(&["run", "--listen", "127.0.0.1"]).exits(2).says(&["--listen", "HOST:PORT"]);

    let metrics = page.split_once("\r\n\r\n").unwrap().1;
    let names = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let names: Vec<_> = names.collect();
    assert_mentions(include_str!("../../../docs/running/monitoring.md"), &names);
    let rules = std::fs::read_to_string(RULES).unwrap();
    let words = rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for name in words.filter(|word| word.starts_with("walstep_")) {
        assert!(names.contains(&name), "the rules use {name}");
    }
    let Some(promtool) = support::program("promtool") else { return };
    let page = File::open(rig.write("metrics", metrics)).unwrap();
    rig.start_program(&promtool, &["check", "metrics"], |it| _ = it.stdin(page)).wait().exits(0);
    rig.start_program(&promtool, &["check", "rules", RULES], |_| {}).wait().exits(0);
}
