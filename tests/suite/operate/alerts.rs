//! `--alert`: one message for each incident, whoever starts the process and however often.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use walstep::state::health::{self, Alerts};
use walstep::state::record;

use super::status;
use crate::support::{self, Pg, Receiver, Reply, Rig, assert_mentions, wait_for};

fn texts(phone: &Receiver) -> Vec<String> {
    let text = |request: &support::Request| request.json()["text"].as_str().unwrap().to_owned();
    phone.accepted().iter().map(text).collect()
}

#[test]
fn a_stop_is_told_once_across_restarts_with_no_row_and_no_secret_and_so_is_its_end() {
    let source = Pg::start();
    let receiver = Receiver::start(|_| Reply::with_body(400, "no such buyer: Private"));
    let phone = Receiver::replies([Reply::Status(503)]);
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_SINK", receiver.url() + "/s3cr3t")
        .with_env("WALSTEP_ALERT", phone.url() + "/s3cr3t");
    let buy =
        |id| source.sql(&format!("INSERT INTO purchases (id, buyer) VALUES ({id}, 'Private')"));
    buy(1);
    rig.run(&["run", "--once"])
        .exits(1)
        .says(&["cannot send an alert", "Private"])
        .hides(&["s3cr3t"]);
    for _ in 0..3 {
        rig.run(&["run"]).exits(1);
    }
    let [alert] = &texts(&phone)[..] else { panic!("{:?}", texts(&phone)) };
    assert_mentions(alert, &["needs a person", "400", "--skip 0/", "of WAL", "`walstep status`"]);

    rig.ok(&["run", "--once", "--dead-letter", "dead"]);
    rig.ok(&["run", "--once", "--dead-letter", "dead"]);
    let [_, recovery, letters] = &texts(&phone)[..] else { panic!("{:?}", texts(&phone)) };
    assert_mentions(recovery, &["has recovered"]);
    assert_mentions(letters, &["dead letters", "1 event", "walstep replay"]);

    // Each kind of failure that quotes a row, and a mistake that keeps `run` from starting.
    let copy = source.create_database("copy");
    let handler = "exec:cat >&2; exit 65";
    for (id, (flag, value, exit, cause)) in (2..).zip([
        ("--sink", handler, 1, "exited with 65"),
        ("--when", "after.buyer | fixed(2)", 1, "--when failed"),
        ("--when", "query(after.buyer ~ ' !').it", 1, "SQLSTATE 42601"),
        ("--batch", "many", 2, "cannot start: --batch"),
    ]) {
        buy(id);
        let before = texts(&phone).len();
        let run = ["run", "--once", "--lookup", "query=SELECT to_tsquery($1) AS it", flag, value];
        rig.run(&run).exits(exit);
        rig.run(&run).exits(exit);
        rig.drain(&[]);
        let all = texts(&phone);
        assert_eq!(all.len(), before + 2, "{all:?}");
        assert_mentions(&all[before], &["needs a person", cause, "of WAL"]);
    }
    rig.ok(&["run", "--once", "--sink", copy.url()]);
    copy.sql("ALTER TABLE purchases ADD CHECK (id < 9)");
    buy(987_654);
    rig.run(&["run", "--once", "--sink", copy.url()]).exits(1).says(&["Private", "987654"]);
    assert_mentions(texts(&phone).last().unwrap(), &["SQLSTATE 23514"]);
    for text in texts(&phone) {
        assert!(["Private", "987654", "s3cr3t"].iter().all(|it| !text.contains(it)), "{text}");
    }
}

#[test]
fn a_route_that_is_left_behind_is_told_and_then_that_the_slot_is_at_risk() {
    let Some(ntfy) = support::ntfy() else { return };
    let source = Pg::with(&[("max_slot_wal_keep_size", "64MB")]);
    let sick = Receiver::start(|_| Reply::Status(503));
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.toml");
    let config = |max_delay: &str| {
        let routes = format!(
            "[[route]]\nname = 'sound'\nsink = 'stdout'\n[[route]]\nname = 'sick'\nsink = '{}'",
            sick.url()
        );
        let alert = ntfy.sink("ops");
        rig.write(
            "walstep.toml",
            format!("alert = '{alert}'\nmax-delay = '{max_delay}'\n{routes}"),
        );
    };
    let alerts = || ntfy.read("ops").unwrap();
    let titles = || -> Vec<String> {
        let title = |alert: &serde_json::Value| alert["title"].as_str().unwrap().to_owned();
        alerts().iter().map(title).map(|it| it.split_once("/postgres ").unwrap().1.into()).collect()
    };
    config("2s");
    source.buy(1..=1);
    let mut running = rig.start(&["run"]);
    running.wait_for("an alert", |_| !alerts().is_empty());
    assert_eq!(alerts()[0]["priority"], 4);
    assert_mentions(alerts()[0]["message"].as_str().unwrap(), &["route sick", "503", "--config"]);

    let report = status(&rig, &[]);
    let routes = report["routes"].as_array().unwrap();
    let names: Vec<_> = routes.iter().map(|it| (&it["name"], it["last_error"].is_null())).collect();
    assert_eq!(json!(names), json!([["sound", true], ["sick", false]]));
    let table = rig.run(&["status"]).exits(1).stdout;
    let rows = table.lines().rev().take(2).map(|it| it.split_whitespace().take(3).collect());
    let rows: Vec<Vec<_>> = rows.collect();
    assert_eq!(rows, [["sick", "webhook", "FAILING"], ["sound", "stdout", "ok"]]);
    rig.ok(&["doctor", "--verbose"]).prints(&[
        "ok    alert address",
        "ok    route sick: the webhook",
        "503",
    ]);

    running.kill();
    let mut running = rig.start(&["run"]);
    while source.slot("safe_wal_size < 32 * 2^20") == "f" {
        source.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
    }
    running.wait_for("a second alert", |_| alerts().len() > 1);
    assert_mentions(&status(&rig, &[])["problems"].to_string(), &["max_slot_wal_keep_size"]);
    running.stop();

    source.each(&["ALTER SYSTEM SET max_slot_wal_keep_size = -1", "SELECT pg_reload_conf()"]);
    source.wait_for_slot("safe_wal_size IS NULL");
    sick.answer(|_| Reply::OK);
    config("10m");
    let mut running = rig.start(&["run"]);
    running.wait_for("the recovery", |_| alerts().len() > 2);
    assert_eq!(sick.row_ids(), [1]);
    assert_eq!(titles(), ["is unhealthy", "is about to lose its slot", "has recovered"]);
}

#[test]
fn a_stored_incident_is_recalled_and_a_receiver_that_hangs_delays_no_delivery() {
    let source = Pg::start();
    let phone = Receiver::ok();
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v2");
    fs::create_dir_all(rig.state("")).unwrap();
    for name in ["alerts", "caught-up"] {
        fs::copy(fixtures.join(name), rig.state(name)).unwrap();
    }
    assert!(status(&rig, &[])["behind_seconds"].as_u64() > Some(365 * 86_400));
    rig.run(&["run", "--publication", "gone"]).exits(1);
    let [reminder] = &texts(&phone)[..] else { panic!("{:?}", texts(&phone)) };
    assert_mentions(reminder, &["is still unhealthy", " days", "gone"]);

    phone.answer(|_| Reply::Hang);
    let mut running = rig.start(&["run", "--timeout", "10m"]);
    phone.wait_for_requests(2);
    source.buy(1..=1);
    running.wait_for_events(1);
    wait_for("health", || status(&rig, &["--max-delay", "1m"])["healthy"] == true);
    running.stop();
    rig.ok(&["drop", "--yes"]);
    assert!(!rig.state("alerts").exists() && !rig.state("caught-up").exists());
}

#[test]
fn a_mistake_in_the_config_file_or_in_what_the_alert_itself_uses_is_told() {
    let source = Pg::start();
    let phone = Receiver::ok();
    let rig = Rig::shop(&source);
    let url = phone.url();
    rig.write("typo.env", format!("WALSTEP_MAX_DEALY=1m\nWALSTEP_ALERT={url}"));
    rig.write("twice.env", format!("WALSTEP_BATCH=1\nWALSTEP_BATCH=2\nWALSTEP_ALERT={url}"));
    rig.write("quote.toml", format!("batch = '1\nalert = '{url}'\n[[route]]\nname = 'a'"));
    for (flags, cause) in [
        (&["--config", "typo.env"][..], "WALSTEP_MAX_DEALY"),
        (&["--config", "twice.env"], "already set"),
        (&["--config", "quote.toml"], "not TOML"),
        (&["--config", "absent.env", "--alert", &url], "cannot read the config file"),
        (&["--timeout", "10", "--alert", &url], "--timeout"),
        (&["--ca-file", "absent.pem", "--alert", &url], "absent.pem"),
    ] {
        let before = texts(&phone).len();
        for _ in 0..2 {
            rig.run(&[&["run"], flags].concat()).says(&[cause]);
        }
        rig.drain(&["--alert", &url]);
        let [alert, _recovery] = &texts(&phone)[before..] else { panic!("{:?}", texts(&phone)) };
        assert_mentions(alert, &["needs a person", cause]);
    }
}

#[test]
fn a_run_that_dies_at_each_start_is_told_and_so_is_a_reader_that_does() {
    let source = Pg::start();
    let phone = Receiver::ok();
    let hanging = Receiver::start(|_| Reply::Hang);
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    // As if the first such end had been long ago.
    let backdate = || {
        let mut alerts: Alerts = health::read(&rig.state("")).unwrap();
        alerts.incident.as_mut().unwrap().since = 0;
        fs::write(rig.state("alerts"), record::encode(&alerts)).unwrap();
    };
    source.buy(1..=1);
    let run = ["run", "--sink", &hanging.url(), "--sink-timeout", "10m"];
    for calls in 1..=2 {
        let running = rig.start(&run);
        hanging.wait_for_requests(calls);
        let has_incident = || health::read::<Alerts>(&rig.state("")).unwrap().incident.is_some();
        wait_for("the death is noted", || has_incident() == (calls == 2));
        running.kill();
    }
    assert!(texts(&phone).is_empty());
    backdate();
    let mut running = rig.start(&run);
    running.wait_for_log("sent the alert");
    running.kill();
    assert_mentions(&texts(&phone)[0], &["is unhealthy", "last run died"]);
    rig.drain(&[]);

    source.buy(2..=2);
    let unread = || {
        let mut running = rig.start_with(&["run"], |it| _ = it.stdout(Stdio::piped()));
        drop(running.take_pipe());
        running.wait().exits(0);
    };
    unread();
    assert_eq!(texts(&phone).len(), 2);
    backdate();
    unread();
    assert_mentions(&texts(&phone)[2], &["is unhealthy", "stdout was closed"]);
}

#[test]
fn a_restart_that_gets_on_is_no_recovery_before_the_source_has_been_checked() {
    let source = Pg::start();
    let phone = Receiver::ok();
    let receiver = Receiver::ok();
    let table = "CREATE TABLE t (id int PRIMARY KEY)";
    let rig = Rig::follow(
        &source,
        &format!("{table}; CREATE TABLE w (LIKE t INCLUDING ALL)"),
        &["t", "w"],
    )
    .with_env("WALSTEP_ALERT", phone.url())
    .with_env("WALSTEP_SINK", receiver.url());
    rig.ok(&["run", "--once"]);
    source.sql(&format!("DROP TABLE t; {table}"));
    rig.run(&["run", "--once"]).exits(1);
    source.sql("INSERT INTO w VALUES (1)");

    // The transaction in hand is later than the incident, while the checks wait for a catalog.
    let mut holder = source.session();
    receiver.answer(|_| Reply::Hang);
    let mut running = rig.start(&["run", "--timeout", "1m", "--sink-timeout", "1m"]);
    receiver.wait_for_requests(1);
    holder.sql("BEGIN; LOCK pg_publication_rel");
    source.wait_until(
        "SELECT count(*) > 0 FROM pg_stat_activity
         WHERE wait_event_type = 'Lock' AND now() - query_start > '2s'",
    );
    holder.sql("COMMIT");
    running.wait_for_log("public.t");
    assert_eq!(texts(&phone).len(), 1, "{:?}", texts(&phone));
}

#[test]
fn a_slot_that_an_open_write_holds_back_is_not_blamed_on_the_sink() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "64MB")]);
    let phone = Receiver::ok();
    let rig = Rig::shop(&source);
    rig.write("source", source.url());
    let mut open = source.session();
    open.sql("BEGIN; INSERT INTO purchases (id) VALUES (1)");
    while source.slot("safe_wal_size < 32 * 2^20") == "f" {
        source.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
    }
    rig.drain(&[]);
    let mut running = rig.start(&["run", "--source-file", "source", "--alert", &phone.url()]);
    running.wait_for("an alert", |_| !texts(&phone).is_empty());
    assert_mentions(&texts(&phone)[0], &["lose its slot", "long been open", "same --source-file"]);
}

/// Answers as Discord's reference says, but for a request that would not wait to be saved.
fn discord(request: &support::Request) -> Reply {
    let key = if request.path.contains("/slack") { "text" } else { "content" };
    let length = request.json()[key].as_str().map_or(0, |text| text.encode_utf16().count());
    let is_good = (1..=2000).contains(&length) && request.path.ends_with("?thread_id=7&wait=true");
    Reply::Status(if is_good { 200 } else { 400 })
}

#[test]
fn discord_gets_alerts_digests_and_bodies_in_its_form_and_no_row_pings_anybody() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    for (id, endpoint, key) in [(10, "", "content"), (20, "/slack", "text")] {
        let chat = Receiver::start(discord);
        let url = format!("{}/api/webhooks/1/s3cr3t{endpoint}?wait=false&thread_id=7", chat.url());
        source.sql(&format!(
            "INSERT INTO purchases (id, buyer)
             SELECT {id} + n, '@everyone ' || repeat('🛒', 1500) FROM generate_series(1, 2) n"
        ));
        let body = format!(r#"{{"{key}": "{{{{ after.buyer }}}}", "username": "shop"}}"#);
        let limit = format!("{}/1h", id / 10);
        rig.ok(&["run", "--once", "--sink", &url, "--body", &body, "--limit", &limit]);
        rig.run(&["run", "--alert", &url, "--batch", "many"]).exits(2).hides(&["s3cr3t"]);
        rig.drain(&["--alert", &url]);
        assert_eq!(chat.accepted().len(), chat.count());
        let bodies: Vec<_> = chat.accepted().iter().map(support::Request::json).collect();
        let all: String = bodies.iter().map(|body| body[key].as_str().unwrap()).collect();
        assert_mentions(&all, &["🛒…", "needs a person", "has recovered"]);
        assert_eq!(bodies[0]["username"], "shop");
        if endpoint.is_empty() {
            assert_mentions(&all, &["1 more held back"]);
            assert!(bodies.iter().all(|body| body["allowed_mentions"] == json!({"parse": []})));
        } else {
            assert!(!all.contains("@everyone"), "{all}");
        }
    }
}
