//! Too few descriptors or threads: a temporary error that names the limit, and never a panic.

use crate::support::{Done, Pg, Receiver, Rig, binary, row_ids};

const NO_RETRY: (&str, &str) = ("WALSTEP_RETRY_FOR", "0");

/// Runs walstep under one limit after another, until one is enough.
#[track_caller]
fn climb(rig: &Rig, limits: impl Iterator<Item = String>, args: &[&str], fix: &str) -> Done {
    let binary = binary();
    for (failures, limit) in limits.enumerate() {
        let script = format!("{limit} && exec \"$0\" \"$@\"");
        let shell = [&["-c", &script, binary.to_str().unwrap()], args].concat();
        let done = rig.start_program("/bin/sh", &shell, |_| {}).wait().hides(&["panicked"]);
        if done.code == Some(0) {
            assert!(failures > 0, "the first limit was enough for {args:?}");
            return done;
        }
        done.exits(75).says(&[fix]);
    }
    panic!("no limit was enough for {args:?}");
}

#[ignore = "runs in make test-long"]
#[test]
fn at_every_limit_on_descriptors_the_error_is_temporary_and_names_the_fix() {
    let source = Pg::start();
    let by_name = source.url().replace("127.0.0.1", "localhost");
    let mut rig = Rig::shop(&source).with_env(NO_RETRY.0, NO_RETRY.1);
    rig.set_env("WALSTEP_SOURCE", by_name);
    let copy = source.create_database("copy");
    let limits = || (4..100).map(|most| format!("ulimit -n {most}"));
    for (id, sink) in (1..).zip(["file:events", "exec:cat >>handled", copy.url()]) {
        source.buy(id..=id);
        climb(&rig, limits(), &["run", "--once", "--sink", sink], "ulimit -n");
    }
    assert_eq!(row_ids(&rig.json_lines("events")), [1]);
    assert_eq!(row_ids(&rig.json_lines("handled")), [2]);
    assert_eq!(copy.digest("purchases"), source.digest("purchases"));
}

/// The limit on processes spares root. So each thread gets a huge stack, and the address space has
/// room for only so many.
#[cfg(target_os = "linux")]
#[test]
fn at_every_limit_on_threads_the_error_is_temporary_and_names_the_fix() {
    const STACK_MEGABYTES: u64 = 400;
    let source = Pg::start();
    let receiver = Receiver::ok();
    let rig = Rig::shop(&source)
        .with_env(NO_RETRY.0, NO_RETRY.1)
        .with_env("RUST_MIN_STACK", (STACK_MEGABYTES << 20).to_string())
        .with_env("MALLOC_ARENA_MAX", "1");
    source.buy(1..=1);
    let limits =
        || (0..30).map(|threads| format!("ulimit -v {}", (threads * STACK_MEGABYTES + 300) << 10));
    let printed = climb(&rig, limits(), &["run", "--once"], "ulimit -u").stdout;
    // A replay has few threads, so the webhook's name lookup is the first to find none.
    rig.write("events", printed);
    climb(&rig, limits(), &["replay", "events", "--sink", &receiver.url()], "ulimit -u");
    assert_eq!(receiver.row_ids(), [1]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_run_that_finds_no_descriptors_later_waits_and_loses_nothing() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let mut running = rig.start(&["run"]);
    source.buy(1..=1);
    running.wait_for_events(1);
    running.limit_descriptors(3);
    source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    source.buy(2..=2);
    running.wait_for_log("ulimit -n");
    running.limit_descriptors(200);
    assert_eq!(row_ids(&running.wait_for_events(2)), [1, 2]);
    running.stop().exits(0);
}

/// A link to itself fails a read as surely as a lack of descriptors does, and at a chosen file.
#[test]
fn a_failed_read_in_the_state_folder_is_not_taken_for_a_missing_file() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env(NO_RETRY.0, NO_RETRY.1);
    let run = ["run", "--once", "--sink", "file:events"];
    rig.ok(&run);
    source.buy(1..=1);
    for name in ["routes", "paths", "file", "status"] {
        let _routes_is_missing = std::fs::remove_file(rig.state(name));
        std::os::unix::fs::symlink(name, rig.state(name)).unwrap();
        rig.run(&run).exits(75).says(&["cannot read", name]);
        rig.run(&["status"]).exits(1);
        std::fs::remove_file(rig.state(name)).unwrap();
    }
    assert_eq!(rig.read("events"), "");
}
