//! `reload`, and the commands that leave a running stream alone.

use std::fs;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use walstep::state::lock;

use crate::support::traffic::while_writing;
use crate::support::{
    self, Pg, Receiver, Reply, Rig, Running, assert_mentions, free_port, json_lines, row_ids,
    wait_for,
};

const BUY: &str = "INSERT INTO purchases (id) SELECT coalesce(max(id), 0) + 1 FROM purchases;
                   SELECT pg_sleep(0.01)";

fn shop(source: &Pg) -> Rig {
    Rig::shop(source).with_env("WALSTEP_CONFIG", "walstep.toml")
}

fn route(name: &str, sink: &str, more: &str) -> String {
    format!("[[route]]\nname = '{name}'\nsink = '''{sink}'''\n{more}\n")
}

fn start(rig: &Rig, flags: &[&str]) -> Running {
    let mut running = rig.start(&[&["run"], flags].concat());
    running.wait_for_log("delivering");
    running
}

fn ids_in(rig: &Rig, file: &str) -> Vec<i64> {
    row_ids(&rig.json_lines(file))
}

#[test]
fn reloads_under_writes_lose_and_repeat_nothing_and_never_free_the_lock() {
    let (source, hook) = (Pg::start(), Receiver::ok());
    let copy = source.create_database("copy");
    let rig = shop(&source);
    let configure = |round: usize| {
        let handler = format!(
            "pipe:while read -r line; do echo \"$line\" >>handled; echo ok; done; echo {round} >>ended"
        );
        let routes = [
            route("file", "file:events", ""),
            route("hook", &hook.url(), &format!("header = 'Round: {round}'")),
            route("handler", &handler, "batch = 100"),
            route("copy", copy.url(), ""),
            route("out", "stdout", ""),
        ];
        rig.write("walstep.toml", routes.concat());
    };
    configure(0);
    // The file of the running program is replaced, as by an upgrade.
    let program = rig.path("walstep");
    fs::hard_link(support::binary(), &program)
        .or_else(|_| fs::copy(support::binary(), &program).map(drop))
        .unwrap();
    let mut running = rig.start_program(&program, &["run"], |it| _ = it.stdout(Stdio::piped()));
    running.wait_for_log("delivering");
    fs::remove_file(&program).unwrap();
    let (pid, mut pipe) = (running.pid(), running.take_pipe());
    // It reads only now and then, so that events lie in the pipe at each reload.
    let reader = thread::spawn(move || {
        let (mut text, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        while let count @ 1.. = pipe.read(&mut buffer).unwrap() {
            text.extend_from_slice(&buffer[..count]);
            thread::sleep(Duration::from_millis(150));
        }
        String::from_utf8(text).unwrap()
    });

    let folder = rig.state("");
    thread::scope(|scope| {
        let writes = scope.spawn(|| {
            while_writing(&source, BUY, || {
                for round in 1..=4 {
                    let handled = rig.read("handled").len();
                    wait_for("the handler has events", || rig.read("handled").len() > handled);
                    configure(round);
                    rig.ok(&["reload"]).prints(&[&format!("Process {pid} has reloaded")]);
                    let is_new =
                        |it: &support::Request| it.header("round") == Some(&round.to_string());
                    wait_for("the new header", || hook.requests().last().is_some_and(is_new));
                }
            });
        });
        while !writes.is_finished() {
            assert_eq!(lock::holder(&folder).unwrap().map(|it| it.pid as u32), Some(pid));
            thread::sleep(Duration::from_micros(200));
        }
    });
    let all = Vec::from_iter(1..=source.number("SELECT max(id) FROM purchases"));
    rig.ok(&["verify"]);
    wait_for("the last event", || hook.row_ids().last() == all.last());
    wait_for("the file's last event", || ids_in(&rig, "events").last() == all.last());
    let handled = || {
        let requests = rig.json_lines("handled");
        Vec::from_iter(requests.iter().flat_map(|it| row_ids(it["events"].as_array().unwrap())))
    };
    wait_for("the handler's last event", || handled().last() == all.last());
    wait_for("stdout has been read", || {
        super::status(&rig, &[])["routes"][4]["delivered_lsn"].as_str().map(support::lsn)
            >= hook.events().last().unwrap()["lsn"].as_str().map(support::lsn)
    });
    if cfg!(target_os = "linux") {
        assert_eq!(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), "walstep\n");
    }
    assert!(rig.read("ended").starts_with("0\n1\n2\n3\n"), "each handler has seen its input end");
    running.stop();
    assert_eq!(hook.row_ids(), all);
    assert_eq!(ids_in(&rig, "events"), all);
    assert_eq!(handled(), all);
    assert_eq!(row_ids(&json_lines(&reader.join().unwrap())), all);
}

#[test]
fn a_rotated_secret_is_unhealthy_until_a_reload_takes_it() {
    let (mut source, phone) = (Pg::start(), Receiver::ok());
    source.sql("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'first_word'");
    source.prepend_hba("host all app 127.0.0.1/32 scram-sha-256");
    let mut rig = shop(&source);
    rig.unset_env("WALSTEP_SOURCE");
    let url = |word| format!("postgres://app:{word}@127.0.0.1:{}/postgres", source.port());
    let config = format!("source-file = 'source'\nsink = '{}'\n", phone.as_ntfy());
    rig.write("walstep.toml", &config);
    rig.write("source", url("first_word"));
    rig.write("token", "tk_first");
    let port = free_port().unwrap();
    // Only the process has these flags.
    let mut running = start(&rig, &["--token-file", "token", "--listen", &port.to_string()]);
    let healthz = || {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).build().new_agent();
        let answer = agent.get(format!("http://127.0.0.1:{port}/healthz")).call();
        answer.unwrap().body_mut().read_to_string().unwrap()
    };

    rig.write("walstep.toml", format!("# A comment is no change.\n{config}"));
    rig.write("token", "tk_first\n");
    rig.ok(&["status"]);
    rig.write("token", "tk_second");
    rig.run(&["status"]).exits(1).prints(&["token", "`walstep reload`"]).hides(&["tk_"]);
    wait_for("the process is unhealthy", || healthz().contains("`walstep reload`"));

    rig.write("source", url("second_word"));
    rig.run(&["reload"]).exits(2).says(&["password"]).hides(&["_word"]);
    source.buy(1..=1);
    let tokens = || {
        let posts = phone.accepted().into_iter().filter(|it| it.method == "POST");
        Vec::from_iter(posts.map(|it| it.headers["authorization"].clone()))
    };
    wait_for("the first notification", || tokens().len() == 1);
    source.sql("ALTER ROLE app PASSWORD 'second_word'");
    rig.ok(&["reload"]);
    source.buy(2..=2);
    wait_for("the second notification", || tokens().len() == 2);
    assert_eq!(tokens(), ["Bearer tk_first", "Bearer tk_second"]);
    rig.ok(&["status"]);
    assert!(!healthz().contains("reload") && running.is_running());
    let stored = rig.start_program("grep", &["-rE", "tk_|_word", ".local"], |_| {});
    stored.wait().exits(1);
    running.stop().hides(&["tk_", "_word"]);
}

#[test]
fn a_reload_mends_a_stuck_route_and_a_route_is_dropped_without_a_stop() {
    let (source, right) = (Pg::start(), Receiver::ok());
    let wrong = Receiver::start(|_| Reply::Status(503));
    let rig = shop(&source);
    rig.write("walstep.toml", route("hook", &wrong.url(), ""));
    let mut running = start(&rig, &[]);
    source.buy(1..=2);
    wrong.wait_for_requests(2);
    let hook = route("hook", &right.url(), "");
    rig.write("walstep.toml", hook.clone() + &route("more", &wrong.url(), ""));
    rig.ok(&["reload"]);
    right.wait_for_accepted(2);

    rig.write("walstep.toml", &hook);
    rig.run(&["reload"]).exits(2).says(&["`walstep drop --route more --yes`"]);
    rig.ok(&["drop", "--route", "more", "--yes"]);
    source.buy(3..=3);
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!(right.row_ids(), [1, 2, 3]);
    rig.ok(&["status"]);

    // A call that outlasts --timeout is not cut short, and so not repeated.
    let slow = "exec:cat >>handled; sleep 2";
    rig.write("walstep.toml", format!("timeout = '500ms'\n{}", route("hook", slow, "")));
    rig.ok(&["reload"]);
    source.buy(4..=4);
    wait_for("the call", || !rig.read("handled").is_empty());
    rig.write("walstep.toml", route("hook", "exec:cat >>handled", ""));
    rig.ok(&["reload"]);
    source.buy(5..=5);
    wait_for("the next call", || ids_in(&rig, "handled").last() == Some(&5));
    assert_eq!(ids_in(&rig, "handled"), [4, 5]);

    // A transaction of several requests goes whole to the sink that has its start.
    let slow = Receiver::start(|_| {
        thread::sleep(Duration::from_millis(100));
        Reply::OK
    });
    rig.write("walstep.toml", route("hook", &slow.url(), "body = '{\"id\": {{ after.id }}}'"));
    rig.ok(&["reload"]);
    source.sql("INSERT INTO purchases (id) SELECT generate_series(6, 15)");
    slow.wait_for_requests(1);
    rig.write("walstep.toml", route("hook", "file:later", ""));
    rig.ok(&["reload"]);
    source.buy(16..=16);
    wait_for("the next transaction", || ids_in(&rig, "later").last() == Some(&16));
    assert_eq!((slow.count(), ids_in(&rig, "later")), (10, vec![16]));
    assert!(running.is_running());
}

#[test]
fn a_wrong_config_or_a_command_that_only_reads_leaves_the_stream_as_it_was() {
    let source = Pg::start();
    let other = source.create_database("other");
    let mut rig = shop(&source);
    let good = format!("source = '{}'\nsink = 'file:events'\n", source.url());
    rig.write("walstep.toml", &good);
    rig.unset_env("WALSTEP_SOURCE");
    rig.run(&["reload"]).exits(2).says(&["no stream has run"]);
    let mut running = start(&rig, &[]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let with = |line: &str| format!("{good}{line}");
    let closed = format!(":{}/", free_port().unwrap());
    for (config, cause) in [
        (with("mesage = 'x'"), "mesage"),
        (with("when = 'after.id >'"), "line 3"),
        (with("exclude-column = 'purchases.absent'"), "absent"),
        (with("publication = 'absent'"), "absent"),
        (with("dead-letter = 'absent/dead'"), "absent/dead"),
        (with(&format!("listen = '{}'", taken.local_addr().unwrap())), "cannot listen"),
        (with("slot = 'other'"), "--slot"),
        (with("state-dir = 'elsewhere'"), "--state-dir"),
        (good.replace("file:events", "pipe:./absent"), "not found"),
        (good.replace("file:events", "file:absent/events"), "absent/events"),
        (good.replace("sink = 'file:events'", ""), "no sink is named"),
        (good.replace(source.url(), other.url()), "source"),
        (good.replace(&format!(":{}/", source.port()), &closed), "source"),
    ] {
        rig.write("walstep.toml", config);
        rig.run(&["reload"]).exits(2).says(&[cause]);
    }
    rig.write("walstep.toml", with("slot = 'other'"));
    rig.run(&["reload", "--slot", "walstep"]).exits(2).says(&["cannot change"]);
    rig.write("walstep.toml", &good);
    rig.write("other.toml", with("batch = 5"));
    rig.run(&["reload", "--config", "other.toml"]).exits(2).says(&["walstep.toml, and not"]);
    let cutover = walstep::state::cutover::take_lock(&rig.state("")).unwrap();
    rig.run(&["reload"]).exits(75).says(&["cutover"]);
    drop(cutover);

    source.buy(1..=1);
    wait_for("the event", || ids_in(&rig, "events") == [1]);
    assert_eq!(row_ids(&rig.ok(&["replay", "events", "--sink", "stdout"]).events()), [1]);
    rig.run(&["verify", "--sink", other.url()]).exits(2).says(&["`walstep reload`"]);
    assert!(running.is_running());
    assert_eq!(running.log().matches("delivering").count(), 1);

    let port = free_port().unwrap();
    rig.write("walstep.toml", with(&format!("listen = '{port}'")));
    rig.ok(&["reload"]);
    TcpStream::connect(("127.0.0.1", port)).unwrap();

    // An earlier release would never answer.
    let mut note = lock::last_note(&rig.state("")).unwrap();
    note.reloads = None;
    fs::write(rig.state("lock"), serde_json::to_vec(&note).unwrap()).unwrap();
    rig.run(&["reload"]).exits(1).says(&["earlier release", "`walstep stop`"]);
    running.stop();

    rig.ok(&["reload"]).prints(&["Nothing is running"]);
    rig.write("walstep.toml", with("when = 'after.id >'"));
    rig.run(&["reload"]).exits(2);

    rig.write("walstep.toml", good.replace("file:events", "stdout"));
    let mut unread =
        rig.start_with(&["run", "--timeout", "1s"], |it| _ = it.stdout(Stdio::piped()));
    source.buy(2..=2);
    let pipe = unread.take_pipe();
    wait_for("an event in the pipe", || walstep::runtime::unread::in_pipe(pipe.as_fd()) > 0);
    rig.run(&["reload"]).exits(75).says(&["unread events twice"]);
    unread.stop();

    let silent = Receiver::start(|_| Reply::Hang);
    rig.write("walstep.toml", good.replace("file:events", &silent.url()));
    let _once = rig.start(&["run", "--once"]);
    silent.wait_for_requests(1);
    let refused = rig.run(&["reload", "--retry-for", "100ms"]).exits(75);
    assert_mentions(&refused.stderr, &["`walstep run --once` is at work"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_reload_sits_out_a_long_transaction_that_a_slow_receiver_keeps_reading() {
    let source = Pg::start();
    let rig = shop(&source);
    let slowly = r#"while read -r line; do echo "$line" >>$FILE; sleep 0.005; done"#;
    let [handler, reader] = ["handled", "printed"].map(|file| slowly.replace("$FILE", file));
    let handler = route("handler", &format!("exec:{handler}"), "sink-timeout = '1s'");
    rig.write("walstep.toml", format!("timeout = '1s'\n{handler}{}", route("out", "stdout", "")));
    let mut running = rig.start_with(&["run"], |it| _ = it.stdout(Stdio::piped()));
    let pipe = running.take_pipe();
    let _reader = rig.start_program("/bin/sh", &["-c", &reader], |it| _ = it.stdin(pipe));
    source.sql("INSERT INTO purchases (id) SELECT generate_series(1, 800)");
    for (file, next) in [("handled", 801), ("printed", 802)] {
        wait_for("the first event", || !rig.read(file).is_empty());
        rig.ok(&["reload"]);
        source.buy(next..=next);
    }
    for file in ["handled", "printed"] {
        wait_for("the last event", || rig.read(file).contains(r#""id":802"#));
        assert_eq!(ids_in(&rig, file), Vec::from_iter(1..=802), "{file}");
    }
}

#[test]
fn names_that_would_end_the_process_refuse_a_reload_even_with_no_walsender_to_spare() {
    let source = Pg::with(&[("max_wal_senders", "1")]);
    let rig = shop(&source);
    let file = |more| route("file", "file:events", more);
    rig.write("walstep.toml", file(""));
    let mut running = start(&rig, &[]);
    rig.write("walstep.toml", file("exclude-column = 'purchases.absent'"));
    rig.run(&["reload"]).exits(2).says(&["absent"]);
    rig.write("walstep.toml", file("when = 'after.byer != 1'"));
    rig.ok(&["reload"]).says(&["byer"]);

    // The copy's settings do not change, but a migration makes them wrong.
    let copy = source.create_database("copy");
    let copy = route("copy", copy.url(), "exclude-column = 'purchases.buyer'");
    rig.write("walstep.toml", file("") + &copy);
    rig.ok(&["reload"]);
    source.sql("ALTER TABLE purchases DROP CONSTRAINT purchases_pkey, ADD PRIMARY KEY (id, buyer)");
    rig.run(&["reload"]).exits(2).says(&["buyer is in the key"]);
    source.buy(1..=1);
    wait_for("the event", || ids_in(&rig, "events") == [1]);
    assert!(running.is_running());
}

#[test]
fn a_reload_does_not_succeed_with_a_setting_that_it_cannot_put_in_force() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.env");
    let configure = |rig: &Rig, when, batch| {
        let lines = format!("WALSTEP_SINK=file:events\nWALSTEP_WHEN={when}\nWALSTEP_BATCH={batch}");
        rig.write("walstep.env", lines);
    };
    configure(&rig, "true", 1);
    rig.set_env("WALSTEP_WHEN", "true");
    let mut running = start(&rig, &["--batch", "5"]);
    rig.ok(&["reload", "--batch", "5"]);

    for (when, batch, place) in [("false", 1, "WALSTEP_WHEN"), ("true", 2, "--batch")] {
        configure(&rig, when, batch);
        rig.run(&["status"]).exits(1).prints(&["differ from the settings in force"]);
        rig.run(&["reload"]).exits(2).says(&[place, "overrides", "`walstep stop`"]);
    }
    configure(&rig, "true", 1);
    rig.run(&["reload", "--exclude-column", "purchases.buyer"]).exits(2).says(&["cannot take"]);
    rig.set_env("WALSTEP_WHEN", "false");
    rig.run(&["reload"]).exits(2).says(&["cannot take", "WALSTEP_WHEN"]);
    rig.unset_env("WALSTEP_WHEN");
    rig.set_env("WALSTEP_BATCH", "7");
    rig.ok(&["reload"]);
    assert!(running.is_running());
}

#[test]
fn a_stored_note_says_whether_its_process_reloads() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3");
    let [earlier, later] =
        ["health", "reload"].map(|it| lock::last_note(&stored.join(it)).unwrap());
    assert_eq!((earlier.reloads, earlier.watches_files), (None, false));
    assert_eq!((later.reloads, later.watches_files), (Some(true), true));
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_that_started_on_a_full_disk_can_reload_once_there_is_room() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", "stdout");
    let binary = crate::support::binary().display().to_string();
    let script = "trap '' XFSZ; ulimit -S -f 0; exec \"$0\" run";
    let running = rig.start_program("/bin/sh", &["-c", script, &binary], |_| {});
    source.wait_until("SELECT count(*) > 0 FROM pg_stat_replication");
    running.limit_file_size(libc::RLIM_INFINITY);
    source.wait_for_slot("active");
    rig.ok(&["reload", "--retry-for", "5s"]).prints(&["has reloaded"]);
}
