//! Streams that deliver nothing, or too little, while their last record says that all is well.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use walstep::runtime::clock::Moment;
use walstep::state::health::{self, HealthRecord};
use walstep::state::{lock, record};

use super::{after, problems, status};
use crate::support::{Pg, Receiver, Reply, Rig, assert_mentions, binary, freeze, wait_for};

const HOUR: i64 = 3_600_000_000;

/// Root would write anywhere. For any other user this fails, and is not needed.
fn obey_file_modes(command: &mut Command) {
    #[cfg(target_os = "linux")]
    // SAFETY: the closure makes one system call, and touches no memory.
    unsafe {
        const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
        command.pre_exec(|| {
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE);
            Ok(())
        });
    }
}

#[test]
fn a_state_folder_that_cannot_be_written_is_unhealthy_and_is_told_once() {
    let (source, phone) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    let run = |args: &[&str]| rig.start_with(args, obey_file_modes).wait();
    let set_modes = |mode: u32| {
        for file in fs::read_dir(rig.state("")).unwrap() {
            fs::set_permissions(file.unwrap().path(), Permissions::from_mode(mode)).unwrap();
        }
        fs::set_permissions(rig.state(""), Permissions::from_mode(mode | 0o100)).unwrap();
    };
    rig.drain(&[]);
    set_modes(0o400);
    run(&["status"]).exits(1).prints(&["cannot write", "--state-dir"]);
    for _ in 0..2 {
        run(&["run", "--once"]).exits(1);
    }
    set_modes(0o600);
    run(&["run", "--once"]).exits(0);
    run(&["status"]).exits(0);
    let [alert, recovery] = &phone.requests()[..] else { panic!("{} alerts", phone.count()) };
    assert_mentions(alert.text(), &["needs a person", "cannot lock"]);
    assert_mentions(recovery.text(), &["has recovered"]);

    // As on a full disk that does not overwrite in place.
    let script = r#"ulimit -f 0; "$0" run --once --retry-for 0 2>/dev/null"#;
    rig.start_program("sh", &["-c", script, binary().to_str().unwrap()], |_| {}).wait().exits(75);
    assert_mentions(&problems(&rig, &[]), &["not running"]);
}

#[test]
fn status_gives_the_mistake_that_keeps_run_from_starting_whatever_flags_it_has_itself() {
    let (source, phone) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    rig.write("typo.toml", "mesage = 'x'");
    rig.write("routes.toml", "[[route]]\nname = 'other'\nsink = 'stdout'");
    for (flags, cause) in [
        (&["--when", "after.id >"][..], "--when"),
        (&["--config", "typo.toml"], "mesage"),
        (&["--config", "routes.toml"], "the settings lack it"),
        (&["--sink", "file:absent/events"], "absent/events"),
        (&["--bacth", "5", "--sink", "stdout"], "--bacth"),
    ] {
        rig.drain(&[]);
        assert_ne!(rig.run(&[&["run"], flags].concat()).code, Some(0));
        assert_mentions(&problems(&rig, &[]), &[cause]);
        assert_mentions(phone.requests().last().unwrap().text(), &["needs a person", cause]);
    }
    // These may be meant for any stream, so they leave no trace in this one.
    rig.drain(&[]);
    rig.run(&["run", "--slto", "other"]).exits(2);
    rig.run(&["run", "--slot", "Other"]).exits(2);
    assert_mentions(phone.requests().last().unwrap().text(), &["--slot", "lower-case"]);
    assert_eq!(status(&rig, &[])["healthy"], true);

    let config = ["--config", "shop.toml"];
    // The note of 0.1.0 names no config, and its `run` may have had the flag that this file needs.
    rig.write("shop.toml", "sink = 'stdout'\nwhen = 'is_vip(after.id)'");
    fs::write(rig.state("lock"), r#"{"pid":1,"command":"run","source":"db"}"#).unwrap();
    assert_eq!(status(&rig, &config)["healthy"], true);
    // A `run` at a terminal leaves its note, and no record of its refusal.
    let record = fs::read(rig.state("status")).unwrap();
    rig.run(&["run", "--config", "routes.toml"]).exits(2);
    fs::write(rig.state("status"), record).unwrap();
    assert_mentions(&problems(&rig, &["--config", "routes.toml"]), &["the settings lack it"]);
    rig.write("shop.toml", "sink = 'stdout'");
    let mut running = rig.start(&[&["run"], &config[..]].concat());
    running.wait_for_log("delivering");
    assert_eq!(status(&rig, &config)["healthy"], true);
    for (content, cause) in [
        ("sink = 'stdout'\nwhen = 'after.id >'", "line 2"),
        ("mesage = 'x'", "mesage"),
        (&rig.read("routes.toml"), "the settings lack it"),
    ] {
        rig.write("shop.toml", content);
        assert_mentions(&problems(&rig, &config), &["next start will fail", cause]);
    }
}

#[test]
fn a_snapshot_shows_hides_no_rejection_and_is_unhealthy_until_finished_or_given_up() {
    let (source, hook, monitor) = (Pg::start(), Receiver::ok(), Receiver::ok());
    let sick = Receiver::start(|_| Reply::Status(422));
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.toml");
    let route = |name, sink| format!("[[route]]\nname = '{name}'\nsink = '{sink}'\n");
    rig.write("walstep.toml", route("hook", hook.url()) + &route("sick", sick.url()));
    source.buy(1..=2);
    rig.run(&["run", "--once"]).exits(1);
    rig.run(&["snapshot", "--route", "hook", "--table", "absent"]).exits(1);
    assert!(!problems(&rig, &[]).contains("not finished"));

    hook.answer(|_| Reply::Hang);
    let some_rows = ["--route", "hook", "--table", "purchases", "--where", "buyer > 'a'"];
    let snapshot = rig.start(&[&["snapshot", "--timeout", "90s"], &some_rows[..]].concat());
    hook.wait_for_requests(3);
    let shown = ["running `walstep snapshot`", "the route sick gets no change", "422"];
    rig.run(&["status"]).exits(1).prints(&shown).hides(&["not finished"]);
    rig.run(&["snapshot", "--cancel", "--route", "hook"]).exits(75);
    snapshot.kill();
    source.sql("ALTER TABLE purchases RENAME TO sales");
    hook.answer(|_| Reply::OK);
    let report = rig.run(&["status"]).exits(1).stdout;
    let finish = format!("\"$0\" {}", after(&report, "lacks rows. `walstep ", &['`']));
    rig.start_program("sh", &["-c", &finish, binary().to_str().unwrap()], |_| {}).wait().exits(0);
    rig.run(&["status"]).exits(1).prints(&["422", "NEEDS A PERSON"]).hides(&["not finished"]);

    rig.run(&["snapshot", "--route", "sick", "--skip", after(&report, "--skip ", &[' '])]).exits(1);
    rig.run(&["snapshot", "--route", "sick", "--table", "absent"]).exits(1);
    rig.ok(&["snapshot", "--route", "hook"]);
    assert_mentions(&problems(&rig, &[]), &["route sick", "422"]);
    sick.answer(|_| Reply::OK);
    let once = ["run", "--once", "--ping-url", &monitor.url()];
    rig.ok(&once).says(&["not finished"]);
    assert_mentions(&problems(&rig, &[]), &["`walstep snapshot --route sick --cancel`"]);
    assert_eq!(monitor.count(), 0);
    rig.ok(&["snapshot", "--route", "sick", "--cancel"]).prints(&["Gave up"]);
    rig.ok(&once);
    assert!(status(&rig, &[])["healthy"] == true && monitor.count() == 1);
}

#[test]
fn neither_a_clock_that_is_set_back_nor_a_frozen_process_nor_a_moved_slot_is_healthy() {
    let (source, phone) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source);
    let edit = |change: &dyn Fn(&mut HealthRecord)| {
        let mut caught_up: HealthRecord = health::read(&rig.state("")).unwrap();
        change(&mut caught_up);
        fs::write(rig.state("caught-up"), record::encode(&caught_up)).unwrap();
    };
    rig.drain(&[]);
    // An hour has passed, and the clock was then set back by an hour. Then by two more.
    edit(&|it| it.uptime = it.uptime.map(|uptime| uptime - HOUR));
    assert_mentions(&problems(&rig, &["--max-delay", "50m"]), &["--max-delay"]);
    // Another machine's uptime says nothing.
    edit(&|it| it.boot_id = Some("another".into()));
    assert_eq!(status(&rig, &["--max-delay", "50m"])["healthy"], true);
    edit(&|it| it.boot_id = walstep::runtime::clock::boot_id());
    edit(&|it| it.at = it.at.map(|time| time + 2 * HOUR));
    rig.run(&["status"]).exits(1).prints(&["clock has been set back"]).hides(&["just now"]);
    assert!(status(&rig, &[])["behind_seconds"].is_null());
    let failing = ["--source", "host=/nowhere", "--retry-for", "0", "--alert", &phone.url()];
    rig.run(&[&["run", "--once"], &failing[..]].concat()).exits(75);
    assert!(status(&rig, &[])["behind_seconds"].as_u64() >= Some(3600));
    assert_mentions(phone.requests()[0].text(), &["is unhealthy"]);

    let mut running = rig.start(&["run"]);
    running.wait_for_log("delivering");
    wait_for("health", || status(&rig, &["--max-delay", "50m"])["healthy"] == true);
    let frozen = freeze([running.pid()]);
    let long_ago = Some(Moment::now().earlier_by(HOUR));
    let note = lock::Note { started: long_ago, ..lock::last_note(&rig.state("")).unwrap() };
    fs::write(rig.state("lock"), serde_json::to_vec(&note).unwrap()).unwrap();
    wait_for("the silence shows", || {
        edit(&|it| it.heartbeat = long_ago);
        problems(&rig, &[]).contains("frozen")
    });
    frozen.thaw();
    wait_for("a heartbeat", || status(&rig, &[])["healthy"] == true);
    running.stop();

    rig.drain(&[]);
    source.buy(1..=1);
    source.sql("SELECT pg_replication_slot_advance('walstep', pg_current_wal_flush_lsn())");
    assert_mentions(&problems(&rig, &[]), &["the slot is ahead", "--accept-gap"]);
}

#[test]
fn a_stream_whose_once_is_no_longer_started_is_unhealthy_by_its_own_pace() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let pass = |micros: i64| {
        let mut caught_up: HealthRecord = health::read(&rig.state("")).unwrap();
        caught_up.heartbeat = caught_up.heartbeat.map(|time| time.earlier_by(micros));
        fs::write(rig.state("caught-up"), record::encode(&caught_up)).unwrap();
    };
    rig.drain(&[]);
    source.buy(1..=1);
    pass(25 * HOUR);
    assert_eq!(status(&rig, &[])["healthy"], true);
    pass(12 * HOUR);
    assert_mentions(&problems(&rig, &[]), &["not running", "last ran", "--max-delay"]);
    assert_eq!(status(&rig, &["--max-delay", "2d"])["healthy"], true);

    // That outage doubles the usual pause, and a few runs by hand hardly shorten it.
    for _ in 0..4 {
        rig.drain(&[]);
    }
    pass(60 * HOUR);
    assert_eq!(status(&rig, &[])["healthy"], true);
    pass(12 * HOUR);
    assert_mentions(&problems(&rig, &[]), &["last ran"]);
}

#[test]
fn a_health_record_that_cannot_be_read_just_now_is_neither_ignored_nor_replaced() {
    let (source, phone) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    rig.drain(&[]);
    // Opening a link to itself fails as opening with no descriptor does, but for this file alone.
    for name in ["caught-up", "alerts"] {
        let _ = fs::remove_file(rig.state(name));
        std::os::unix::fs::symlink(name, rig.state(name)).unwrap();
        rig.run(&["run", "--once"]).exits(75).says(&["cannot read", name]);
        assert!(rig.state(name).is_symlink());
        assert_ne!(rig.run(&["status"]).code, Some(0));
        fs::remove_file(rig.state(name)).unwrap();
    }
}

#[test]
fn an_edited_config_is_checked_with_the_flags_that_run_has() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "shop.toml");
    let configure = |when: &str| {
        let route = "[[route]]\nname = 'default'\nsink = 'stdout'\ndecimals = 'string'";
        rig.write("shop.toml", format!("{route}\nwhen = '{when}'"));
    };
    configure("is_vip(after.id)");
    let lookup = "is_vip=SELECT $1::int8 > 0 AND 's3cr3t' <> ''";
    rig.ok(&["run", "--once", "--lookup", lookup, "--format", "debezium"]);
    assert!(!fs::read_to_string(rig.state("caught-up")).unwrap().contains("s3cr3t"));
    configure("not is_vip(after.id)");
    assert_eq!(problems(&rig, &[]), "[]");
    configure("is_vop(after.id)");
    assert_mentions(&problems(&rig, &[]), &["cannot start", "is_vop"]);
}

#[test]
fn a_stored_note_heartbeat_and_unfinished_snapshot_are_read_and_continued() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    rig.drain(&[]);
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3/health");
    let note = lock::last_note(&stored).unwrap();
    assert!(note.started.is_some() && note.config.is_some() && !note.holds_up("default"));
    assert!(note.excluded.unwrap()["default"].contains("purchases.buyer"));
    let caught_up: HealthRecord = health::read(&stored).unwrap();
    assert!(
        caught_up.uptime.is_some() && caught_up.boot_id.is_some() && caught_up.heartbeat.is_some()
    );
    for name in ["lock", "caught-up", "snapshots"] {
        fs::copy(stored.join(name), rig.state(name)).unwrap();
    }
    rig.drain(&[]);
    assert_mentions(&problems(&rig, &[]), &["--table public.purchases --where='id > 5'"]);
    rig.ok(&["snapshot"]);
    rig.drain(&[]);
    assert_eq!(status(&rig, &[])["healthy"], true);
}

#[test]
fn a_stored_difference_and_a_stored_cutover_journal_are_read() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    rig.drain(&[]);
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3");
    for (name, problem) in [
        ("comparisons", "the copy of public.orders differs from its source in at least 1 row"),
        ("cutover", "has taken over, but the application may still be paused at the old server"),
    ] {
        fs::copy(stored.join(name), rig.state(name)).unwrap();
        assert_mentions(&problems(&rig, &[]), &[problem]);
    }
}
