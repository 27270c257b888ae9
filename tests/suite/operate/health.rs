//! What a stream tells its owner, and how they end it: `status`, pings, the log, `stop` and `drop`.

use std::fs;
use std::process::Stdio;

use super::{after, problems, status};
use crate::support::{
    Pg, Receiver, Reply, Rig, assert_mentions, binary, free_port, lsn, row_ids, wait_for,
};

/// It takes a minute, nearly all of it idle.
#[ignore = "runs in make test-long"]
#[test]
fn a_minute_ends_in_a_ping_only_where_it_was_healthy() {
    let (source, monitor) = (Pg::start(), Receiver::ok());
    let (broken, hanging) =
        (Receiver::start(|_| Reply::Status(503)), Receiver::start(|_| Reply::Hang));
    let rig = Rig::shop(&source);
    let start = |slot: &str, monitor: &Receiver, args: &[&str], piped: bool| {
        rig.ok(&["init", "--slot", slot, "--publication", "walstep"]);
        let url = format!("{}/{slot}", monitor.url());
        let common = ["run", "--slot", slot, "--publication", "walstep", "--ping-url", &url];
        rig.start_with(&[&common, args].concat(), |it| _ = piped.then(|| it.stdout(Stdio::piped())))
    };
    let mut failing = start("failing", &monitor, &["--sink", &broken.url()], false);
    let mut lagging = start("lagging", &monitor, &["--max-lag", "10kB"], true);
    let mut unheard = start("unheard", &hanging, &["--timeout", "10m"], false);
    let _healthy = start("healthy", &monitor, &[], false);
    source.buy_many(1..=1, 2000);

    lagging.wait_for_log("more than --max-lag");
    failing.wait_for_log("still retrying");
    monitor.wait_for_requests(1);
    hanging.wait_for_requests(1);
    source.buy(3000..=3000);
    unheard.wait_for_events(2001);
    let pings: Vec<_> = monitor.requests().into_iter().map(|it| (it.method, it.path)).collect();
    assert_eq!(pings, [("GET".to_owned(), "/healthy".to_owned())]);
}

#[test]
fn only_a_good_once_ends_in_a_ping_and_a_failed_ping_is_only_a_warning() {
    let (source, monitor) = (Pg::start(), Receiver::replies([Reply::Status(500)]));
    let broken = Receiver::start(|_| Reply::Status(503));
    let rig = Rig::shop(&source).with_env("WALSTEP_PING_URL", monitor.url() + "/s3cr3t");
    source.buy(1..=1);
    rig.run(&["run", "--once", "--sink", &broken.url(), "--retry-for", "0"]).exits(75);
    assert_eq!(monitor.count(), 0);
    let done = rig.ok(&["run", "--once", "--sink", "stdout"]);
    assert_eq!(row_ids(&done.says(&["WARN", "500"]).hides(&["s3cr3t"]).events()), [1]);
    rig.drain(&[]);
    assert_eq!(monitor.accepted()[0].path, "/s3cr3t");
}

#[test]
fn status_tells_never_started_healthy_stuck_and_stopped_apart() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    let fresh = status(&rig, &[]);
    assert!(fresh["running"] == false && fresh["last_delivery_at"].is_null(), "{fresh}");
    rig.run(&["status"]).exits(1).prints(&["UNHEALTHY", "not running", "walstep run"]);

    let running = rig.start(&["run"]);
    source.buy(1..=1);
    receiver.wait_for_accepted(1);
    let delivered = receiver.events()[0]["lsn"].as_str().unwrap().to_owned();
    source.wait_for_ack(&delivered);
    let good = status(&rig, &[]);
    assert!(good["healthy"] == true && good["running"] == true && good["last_error"].is_null());
    assert!(good["pid"] == running.pid() && good["slot"] == "walstep" && good["sink"] == "webhook");
    assert!(lsn(good["confirmed_lsn"].as_str().unwrap()) >= lsn(&delivered));
    assert!(good["retained_bytes"].as_u64() > good["lag_bytes"].as_u64(), "{good}");
    good["last_delivery_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    rig.ok(&["status"]).prints(&["healthy", &format!("pid {}", running.pid()), " ago"]);

    receiver.answer(|_| Reply::Status(503));
    source.buy(2..=2);
    receiver.wait_for_requests(3);
    let stuck = status(&rig, &[]);
    assert!(stuck["running"] == true && stuck["last_error"].as_str().unwrap().contains("503"));
    assert!(stuck["lag_bytes"].as_u64() > Some(0) && stuck["lag_seconds"].as_f64() > Some(0.0));
    rig.run(&["status"]).exits(1).prints(&["Delivery is failing", "503", "the oldest commit"]);

    receiver.answer(|_| Reply::OK);
    wait_for("recovery", || {
        let now = status(&rig, &[]);
        now["healthy"] == true && now["lag_seconds"] == 0.0
    });
    running.kill();
    assert_mentions(&problems(&rig, &[]), &["not running"]);
}

#[test]
fn status_remembers_how_the_last_run_ended() {
    let (mut source, receiver) = (Pg::start(), Receiver::start(|_| Reply::Status(422)));
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    source.buy(1..=2);
    rig.run(&["run"]).exits(1);
    assert_mentions(status(&rig, &[])["last_error"].as_str().unwrap(), &["422", "--skip"]);

    rig.ok(&["run", "--once", "--dead-letter", "dead"]);
    let done = status(&rig, &[]);
    assert!(done["healthy"] == true && done["running"] == false && done["dead_lettered"] == 2);
    rig.ok(&["status"]).prints(&["dead letters", "2 events"]);

    source.buy_many(2..=2, 2000);
    assert_eq!(status(&rig, &[])["healthy"], true);
    assert_mentions(&problems(&rig, &["--max-lag", "100kB"]), &["--max-lag"]);
    rig.ok(&["doctor", "--max-lag", "100kB"]).prints(&["warn  lag"]);
    assert_mentions(&problems(&rig, &["--slot", "other"]), &["does not exist"]);

    let frozen = source.freeze();
    assert_mentions(&problems(&rig, &["--timeout", "300ms"]), &["unreachable"]);
    rig.run(&["doctor", "--timeout", "300ms"]).exits(1).prints(&["FAIL  source"]);
    frozen.thaw();
    source.stop();
    let down = status(&rig, &[]);
    assert!(down["lag_bytes"].is_null() && down["dead_lettered"] == 2, "{down}");
}

#[test]
fn verify_leaves_a_run_alone_and_does_not_make_a_stopped_stream_look_healthy() {
    let (source, target) = (Pg::start(), Pg::start());
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", target.url());
    let mut running = rig.start(&["run"]);
    running.wait_for_log("delivering");
    rig.ok(&["verify"]);
    source.buy(1..=1);
    target.wait_until("SELECT count(*) = 1 FROM purchases");
    running.stop();
    rig.ok(&["verify"]);
    assert_mentions(&problems(&rig, &[]), &["not running"]);
}

#[test]
fn an_outage_is_a_few_lines_and_its_end_is_one_more() {
    let (mut source, receiver) = (Pg::start(), Receiver::replies(vec![Reply::Status(503); 4]));
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    let mut running = rig.start_with(&["run"], |it| _ = it.env("RUST_LOG", "debug"));
    source.buy(1..=1);
    running.wait_for_log("4 failed attempts");
    assert_eq!(running.log().matches(" WARN ").count(), 1);

    source.stop();
    running.wait_for_log("after 5 attempts");
    assert_mentions(status(&rig, &[])["last_error"].as_str().unwrap(), &["refused"]);
    source.restart();
    source.buy(2..=2);
    receiver.wait_for_accepted(2);
    running.wait_for("a second recovery", |it| it.log().matches("INFO  recovered").count() == 2);
    wait_for("health", || status(&rig, &[])["healthy"] == true);
    let log = running.stop().stderr;
    assert!(log.matches(" WARN ").count() <= 4 && !log.contains(" ERROR "), "{log}");
    assert_eq!(receiver.row_ids(), [1, 2]);
}

#[test]
fn no_secret_reaches_a_log_an_error_the_status_or_the_state_folder() {
    const KEY: &str = "czNjcjN0IHNpZ25pbmcga2V5IG9mIDMyIGJ5dGVzISE=";
    let source = Pg::start();
    let echo = |status| {
        Receiver::start(move |it| {
            Reply::with_body(status, &format!("{} {:?} {}", it.path, it.headers, it.text()))
        })
    };
    let (refusing, failing, dead) = (echo(403), echo(503), free_port().unwrap());
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_SOURCE", source.url().replace('@', ":s3cr3t-source@"))
        .with_env("WALSTEP_TOKEN", "tk_s3cr3t")
        .with_env("WALSTEP_SECRET", format!("whsec_{KEY}"))
        .with_env("WALSTEP_HEADER", "X-Key: s3cr3t-header")
        .with_env("WALSTEP_PING_URL", format!("http://127.0.0.1:{dead}/s3cr3t-ping"))
        .with_env("WALSTEP_RETRY_FOR", "0")
        .with_env("RUST_LOG", "trace");
    source.buy(1..=1);
    let mut sinks = vec![format!("postgres://u:s3cr3t-copy@127.0.0.1:{dead}/copy")];
    for port in [refusing.port(), failing.port(), dead] {
        sinks.push(format!("http://u:s3cr3t-login@127.0.0.1:{port}/s3cr3t-path?key=s3cr3t-query"));
        sinks.push(format!("ntfy+http://127.0.0.1:{port}/s3cr3t-topic"));
    }
    sinks.extend(["htp", "ntfy+http"].map(|scheme| format!("{scheme}://127.0.0.1:{dead}/s3cr3t!")));
    for sink in &sinks {
        let done = rig.run(&["run", "--once", "--sink", sink]).hides(&["s3cr3t", KEY]);
        assert_ne!(done.code, Some(0), "{sink}");
        for command in [&["status"][..], &["status", "--json"], &["doctor"], &["drop"]] {
            rig.run(&[command, &["--sink", sink]].concat()).hides(&["s3cr3t", KEY]);
        }
        rig.run(&["run", sink]).exits(2).hides(&["s3cr3t"]);
        rig.run(&["run", &format!("--sinc={sink}")]).exits(2).hides(&["s3cr3t"]);
        for file in fs::read_dir(rig.state("")).unwrap() {
            assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("s3cr3t"));
        }
    }
    for receiver in [refusing, failing] {
        assert_eq!(receiver.requests().iter().filter(|it| it.method == "POST").count(), 2);
    }
}

#[test]
fn a_full_state_folder_stops_the_run_and_loses_nothing() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    // No file may grow past so many blocks. The log goes through a pipe, which has no such limit.
    let with_room = |blocks: u32| {
        let script = format!(
            r#"(ulimit -f {blocks}; "$0" run --once --retry-for 200ms; echo "exit $?") 2>&1 | cat"#
        );
        rig.start_program("sh", &["-c", &script, binary().to_str().unwrap()], |_| {}).wait()
    };
    source.buy(1..=1);
    with_room(0).prints(&["position", "Free some space", "exit 75"]);
    assert_eq!(receiver.count(), 0);

    // Only a transaction that spills needs room once the records exist.
    source.sql(
        "INSERT INTO purchases (id, buyer) \
         SELECT id, repeat('x', 1000) FROM generate_series(2, 2000) id",
    );
    with_room(16).prints(&["Free some space", "exit 75"]);
    assert_eq!(receiver.row_ids(), [1]);
    assert_mentions(&problems(&rig, &[]), &["Free some space"]);
    rig.ok(&["run", "--once"]);
    assert_eq!(receiver.row_ids(), (1..=2000).collect::<Vec<_>>());
}

#[test]
fn a_damaged_position_is_never_guessed_at_and_its_fix_loses_nothing() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_STATE_DIR", "my state");
    let path = rig.path("my state/walstep/position");
    source.buy(1..=1);
    rig.drain(&[]);
    source.buy(2..=2);
    let whole = fs::read_to_string(&path).unwrap();
    let altered = whole.replace(r#""delivered":"0"#, r#""delivered":"1"#);
    for damaged in [&altered, &whole[..100], "", &"\0".repeat(512)] {
        fs::write(&path, damaged).unwrap();
        let done =
            rig.run(&["run", "--once"]).exits(1).says(&["my state/walstep/position", "is damaged"]);
        assert_eq!(done.stdout, "");
    }
    assert_mentions(&problems(&rig, &[]), &["is damaged"]);
    let report = rig.run(&["doctor"]).exits(1).prints(&["FAIL  state folder"]).stdout;
    let fix = after(&report, "Remove it with `", &['`']);
    rig.start_program("sh", &["-c", fix], |_| {}).wait().exits(0);
    fs::write(path.with_file_name("status"), "damaged too").unwrap();
    assert_eq!(row_ids(&rig.drain(&[])), [2]);
    assert_eq!(status(&rig, &[])["healthy"], true);
}

#[test]
fn stop_returns_once_the_run_has_acknowledged_and_gone() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    rig.ok(&["stop"]).prints(&["Nothing is running"]);
    let mut running = rig.start(&["run"]);
    source.buy(1..=3);
    let last = running.wait_for_events(3)[2]["lsn"].as_str().unwrap().to_owned();
    rig.ok(&["stop"]).prints(&[&format!("Stopped process {}", running.pid())]);
    assert!(source.confirmed(&last));
    assert_eq!(rig.drain(&[]).len(), 0);
    running.wait().exits(0).says(&["stopped", "of WAL"]);
    rig.ok(&["stop"]).prints(&["Nothing is running"]);
}

#[test]
fn drop_on_the_wrong_server_keeps_the_streams_position() {
    let (source, other) = (Pg::start(), Pg::start());
    let rig = Rig::shop(&source);
    rig.drain(&[]);
    rig.run(&["drop", "--yes", "--source", other.url()]).exits(1).says(&["--source", "rm -r"]);
    assert!(rig.state("position").exists());
    source.sql("SELECT pg_drop_replication_slot('walstep')");
    rig.ok(&["drop", "--yes"]);
    assert!(!rig.state("position").exists());
}

#[test]
fn drop_removes_what_init_made_and_a_new_stream_starts_afresh() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let left = || {
        source.value(
            "SELECT count(*), (SELECT count(*) FROM pg_publication) FROM pg_replication_slots",
        )
    };
    let mut running = rig.start(&["run"]);
    source.buy(1..=1);
    running.wait_for_events(1);
    rig.run(&["drop"]).exits(2).says(&["--yes"]);
    let elsewhere = rig.run(&["drop", "--yes", "--state-dir", "elsewhere", "--retry-for", "0"]);
    elsewhere.exits(75).says(&["another machine"]);
    assert!(running.is_running() && left() == "1|1");

    rig.ok(&["drop", "--yes"]).prints(&["Dropped the slot", "Dropped the publication"]);
    running.wait().exits(0);
    assert!(left() == "0|0" && !rig.state("position").exists());
    rig.ok(&["drop", "--yes"]).prints(&["There is no slot walstep"]);

    source.buy(2..=2);
    rig.ok(&["init", "--table", "purchases"]);
    source.buy(3..=3);
    assert_eq!(row_ids(&rig.drain(&[])), [3]);
    let second = ["--slot", "second", "--publication", "walstep"];
    rig.ok(&[&["init"], &second[..]].concat());
    rig.ok(&[&["drop", "--yes"], &second[..]].concat()).prints(&["Kept the publication"]);
    assert_eq!(left(), "1|1");
}
