//! The saved position: what it spares a restart from repeating, and when it must not be believed.

use std::process::Command;
use std::time::Duration;

use super::{notifying, texts};
use crate::sinks::hint;
use crate::support::{
    Pg, PostgresOptions, Receiver, Redis, Reply, Rig, Rng, first_sightings, row_ids, sandbox,
};

#[test]
fn kill_nine_loses_nothing_and_repeats_at_most_the_call_in_flight() {
    const KILLS: usize = 10;
    let (source, mut dice) = (Pg::start(), Rng::from_env(1));
    let receiver = Receiver::start(|_| {
        std::thread::sleep(Duration::from_millis(2));
        Reply::OK
    });
    let rig = notifying(Rig::shop(&source), &receiver);
    source.buy(1..=400);
    for _ in 0..KILLS {
        let walstep = rig.start(&["run"]);
        receiver.wait_for_requests((receiver.count() + 1 + dice.below(20)).min(400));
        walstep.kill();
    }
    rig.ok(&["run", "--once"]);
    assert_eq!(first_sightings(&receiver.messages()), texts(1..=400));
    assert!(receiver.count() <= 400 + KILLS, "{} requests", receiver.count());
}

#[test]
fn a_slot_that_falls_back_in_a_crash_repeats_nothing() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=20);
    let events = rig.drain(&[]);
    source.crash();
    source.restart();
    assert!(!source.confirmed(events[19]["lsn"].as_str().unwrap()), "the slot fell back");
    source.buy(21..=22);
    assert_eq!(row_ids(&rig.drain(&[])), [21, 22]);
}

fn copy_of_files(source: &mut Pg) -> Pg {
    source.stop();
    let restored = Pg::filled(PostgresOptions::default(), |copy| {
        let mut files = Command::new("cp");
        files.arg("-a").arg(source.server.data()).arg(copy.data());
        sandbox::output(files).map(drop)
    });
    source.restart();
    restored
}

#[test]
fn a_source_restored_without_the_latest_state_folder_is_a_gap_for_a_file_redis_and_a_copy() {
    let Some(redis) = Redis::start() else { return };
    let mut source = Pg::start();
    let mut rig = Rig::shop(&source);
    let target = Pg::start();
    let routes = [("queue", &*redis.url()), ("audit", "file:audit"), ("copy", target.url())]
        .map(|(name, sink)| format!("[[route]]\nname = '{name}'\nsink = '{sink}'\n"));
    rig.set_env("WALSTEP_CONFIG", rig.write("walstep.toml", routes.concat()));
    let restored = copy_of_files(&mut source);
    source.buy(1..=2);
    rig.ok(&["run", "--once"]);

    restored.buy(11..=12);
    restored.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 500000))");
    rig.set_env("WALSTEP_SOURCE", restored.url());
    rig.set_env("WALSTEP_STATE_DIR", rig.path("other"));
    rig.run(&["doctor"]).exits(1).prints(&["FAIL  routes queue, audit, copy: no gap"]);
    let refusal = rig.run(&["run", "--once"]).exits(1);
    let refusal = refusal.says(&["queue: changes may", "audit: changes may", "copy: changes may"]);
    rig.ok(&["run", "--once", "--accept-gap", &hint(&refusal, "--accept-gap")]);
    rig.ok(&["run", "--once"]);
    assert_eq!(row_ids(&rig.json_lines("audit")), [1, 2, 11, 12]);
    assert_eq!(row_ids(&redis.events("walstep")), [1, 2, 11, 12]);
    assert_eq!(target.value("SELECT array_agg(id ORDER BY id) FROM purchases"), "{11,12}");
}

#[test]
fn a_source_restored_from_a_copy_of_its_files_is_a_gap_and_then_delivers_its_new_rows() {
    // What is delivered after the backup: purchases, or only the position of other writes.
    for has_purchases in [true, false] {
        let (mut source, target) = (Pg::start(), Pg::start());
        let mut rig = Rig::shop(&source);
        let routes = format!(
            "[[route]]\nname = 'copy'\nsink = '{}'\n[[route]]\nname = 'audit'\nsink = 'file:audit'",
            target.url()
        );
        rig.set_env("WALSTEP_CONFIG", rig.write("walstep.toml", routes));
        rig.ok(&["run", "--once"]);
        let restored = copy_of_files(&mut source);
        let mut expected = if has_purchases { vec![1, 2] } else { vec![] };
        expected.iter().for_each(|&id| source.buy(id..=id));
        source.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 5000))");
        rig.ok(&["run", "--once"]);

        restored.buy(11..=12);
        restored.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 500000))");
        rig.set_env("WALSTEP_SOURCE", restored.url());
        rig.run(&["run", "--once"]).exits(1);
        let refusal = rig.run(&["run", "--once"]).exits(1).says(&["a copy of its files"]);
        rig.run(&["status"]).exits(1);
        rig.set_env("WALSTEP_ACCEPT_GAP", hint(&refusal, "--accept-gap"));
        rig.ok(&["run", "--once"]);
        restored.buy(13..=13);
        rig.ok(&["run", "--once"]);
        expected.extend([11, 12, 13]);
        assert_eq!(row_ids(&rig.json_lines("audit")), expected);
        assert_eq!(target.digest("purchases"), restored.digest("purchases"));
    }
}

#[test]
fn a_change_of_publication_or_outbox_hides_no_restore_and_makes_no_crash_a_gap() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("CREATE PUBLICATION other FOR TABLE purchases");
    let restored = copy_of_files(&mut source);
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    source.buy(1..=1);
    source.sql("SELECT pg_logical_emit_message(true, 'shop', 'not selected yet')");
    source.sql("CREATE TABLE unpublished ()");
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    source.sql("DROP PUBLICATION walstep");

    restored.buy(11..=11);
    restored.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 500000))");
    let changed = ["--publication", "other", "--outbox", "shop"];
    let on_restored = [&changed[..], &["--source", restored.url()]].concat();
    // First with a position of the former settings, then with one that the new settings have moved.
    for _ in 0..2 {
        let doctor = rig.run(&[&["doctor"], &on_restored[..]].concat());
        doctor.exits(1).prints(&["FAIL  no gap", "a copy of its files"]);
        let run = rig.run(&[&["run", "--once"], &on_restored[..]].concat());
        run.exits(1).says(&["a copy of its files"]);
        assert!(rig.drain(&changed).is_empty());
    }

    // The slot falls back, as in a crash.
    source.buy(2..=2);
    source.sql("SELECT pg_drop_replication_slot('walstep')");
    source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
    rig.ok(&[&["doctor", "--verbose"], &changed[..]].concat()).prints(&["ok    no gap"]);
    assert_eq!(row_ids(&rig.drain(&changed)), [2]);
}

#[test]
fn a_running_stream_rides_out_a_restart_a_crash_and_a_killed_walsender() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    let mut walstep = rig.start(&["run"]);
    let kill_walsender = |source: &mut Pg| drop(source.slot("pg_terminate_backend(active_pid)"));
    let crash = |source: &mut Pg| {
        source.crash();
        source.restart();
    };
    let blows: [fn(&mut Pg); 4] = [|_| {}, Pg::restart, crash, kill_walsender];
    for (blow, id) in blows.into_iter().zip(1..) {
        blow(&mut source);
        source.buy(id..=id);
        walstep.wait_for_events(id as usize);
    }
    assert_eq!(row_ids(&walstep.stop().says(&[" WARN "]).events()), [1, 2, 3, 4]);
}

#[test]
fn a_forgotten_sink_consumes_nothing() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let mut rig = notifying(Rig::shop(&source), &receiver);
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    source.buy(2..=2);
    rig.unset_env("WALSTEP_SINK");
    assert_eq!(rig.run(&["run", "--once"]).exits(2).says(&["--sink"]).stdout, "");
    assert_eq!(row_ids(&rig.drain(&[])), [2], "stdout is still there when it is named");
}

#[test]
fn the_state_folder_is_the_flags_else_under_xdg_state_home() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    rig.set_env("XDG_STATE_HOME", rig.path("xdg"));
    source.buy(1..=1);
    rig.drain(&[]);
    assert!(rig.path("xdg/walstep/walstep/position").exists());
    source.buy(2..=2);
    assert_eq!(row_ids(&rig.drain(&["--state-dir", "named"])), [2], "with none, trust the slot");
    assert!(rig.path("named/walstep/position").exists());
}
