//! Which stream a command acts on, and which settings its running process has.

use std::fs;

use super::{other_shop, problems, status};
use crate::support::{
    Pg, PostgresOptions, Receiver, Rig, SHOP, assert_mentions, sandbox, wait_for,
};

#[test]
fn a_second_database_is_not_taken_for_the_stream_and_a_second_spelling_is() {
    let (source, other) = (Pg::start(), Pg::start());
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", "file:events");
    let clone = source.base_backup(&[], PostgresOptions::default());
    other_shop(&other, 1);
    for second in [&other, &clone] {
        rig.ok(&["init", "--source", second.url(), "--table", "purchases"]);
    }
    let respelt = source.url().replace("127.0.0.1", "localhost");
    rig.ok(&["run", "--once"]);
    assert_eq!(status(&rig, &["--source", &respelt])["healthy"], true);
    assert_mentions(
        &problems(&rig, &["--source", other.url()]),
        &["another source", "--state-dir"],
    );
    rig.run(&["drop", "--yes", "--source", other.url()]).exits(1).says(&["--state-dir"]);
    let snapshots = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v3/health/snapshots");
    fs::copy(snapshots, rig.state("snapshots")).unwrap();
    for command in [&["drop", "--yes", "--route", "default"][..], &["snapshot", "--cancel"]] {
        rig.run(&[command, &["--source", other.url()]].concat()).exits(1).says(&["--state-dir"]);
    }
    assert!(rig.state("position").exists());
    rig.ok(&["snapshot", "--cancel"]).prints(&["Gave up"]);

    let mut running = rig.start(&["run"]);
    running.wait_for_log("delivering");
    let report = status(&rig, &["--source", other.url()]);
    assert!(report["healthy"] == false && report["running"] == false, "{report}");
    assert_mentions(&problems(&rig, &["--source", clone.url()]), &["is in use by process"]);
    for command in [&["stop"][..], &["drop", "--yes"], &["snapshot"], &["run"]] {
        rig.run(&[command, &["--source", other.url()]].concat()).exits(2).says(&["another source"]);
    }
    rig.run(&["stop", "--source", clone.url()]).exits(2).says(&["nothing shows", "`kill "]);
    assert!(running.is_running());

    assert_eq!(status(&rig, &["--source", &respelt])["healthy"], true);
    rig.ok(&["run", "--source", &respelt]);
    rig.ok(&["stop", "--source", &respelt]);
    running.wait().exits(0);
}

#[test]
fn a_second_database_that_takes_turns_changes_no_record_of_the_first_and_is_told_once() {
    let (source, mut other, phone) = (Pg::start(), Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_ALERT", phone.url());
    let tables = fs::read(rig.state("tables")).unwrap();
    other.sql("CREATE TABLE refunds (id int PRIMARY KEY)");
    let url = other.url().to_owned();
    rig.ok(&["init", "--table", "refunds", "--source", &url]);
    assert!(fs::read(rig.state("tables")).unwrap() == tables, "before the first run");
    rig.drain(&[]);
    let second = |args: &[&str], code| {
        let done = rig.run(&[args, &["--source", &url]].concat()).exits(code);
        assert_eq!(problems(&rig, &[]), "[]");
        assert!(fs::read(rig.state("tables")).unwrap() == tables);
        rig.drain(&[]);
        done
    };
    second(&["init", "--table", "refunds"], 0);
    for command in [&["run", "--once"][..], &["run", "--once"], &["snapshot"]] {
        second(command, 1).says(&["another cluster", "--state-dir", "--accept-gap"]);
    }
    second(&["run", "--once", "--when", "after.id >"], 2);
    other.stop();
    second(&["run", "--once"], 75);
    let [alert] = &phone.requests()[..] else { panic!("{} alerts", phone.count()) };
    assert_mentions(alert.text(), &["needs a person", "another cluster"]);
}

#[test]
fn a_clone_whose_slot_fits_the_position_is_not_healthy_between_two_runs() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    rig.drain(&[]);
    source.stop();
    let clone = Pg::filled(PostgresOptions::default(), |clone| {
        let mut copy = std::process::Command::new("cp");
        copy.arg("-a").arg(source.server.data()).arg(clone.data());
        sandbox::output(copy).map(drop)
    });
    source.restart();
    assert_eq!(problems(&rig, &[]), "[]");
    assert_mentions(&problems(&rig, &["--source", clone.url()]), &["the last run read"]);
}

#[test]
fn stop_works_beside_a_mistake_and_never_guesses_which_stream_is_meant() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    rig.unset_env("WALSTEP_SOURCE");
    let sound = format!("source = '{}'\nsink = 'stdout'\n", source.url());
    let start = || {
        rig.write("shop.toml", &sound);
        let mut running = rig.start(&["run", "--config", "shop.toml"]);
        running.wait_for_log("delivering");
        running
    };
    let mut running = start();
    for mistake in ["slto = 'other'", "slot = other", "statedir = 'other'", "sorce = 'host=other'"]
    {
        rig.write("other.toml", mistake);
        rig.run(&["stop", "--config", "other.toml"]).exits(2).says(&["other.toml, line 1"]);
        let report = rig.run(&["status", "--json", "--config", "other.toml"]).exits(2);
        report.prints(&[r#""healthy":false"#, "other.toml, line 1"]);
    }
    rig.run(&["stop", "--config", "absent.toml"]).exits(2);
    assert!(running.is_running());
    rig.write("other.toml", format!("{sound}mesage = 'x'\ntimeout = '5'"));
    rig.ok(&["stop", "--config", "other.toml"]).says(&["mesage"]);
    running.wait().exits(0);

    // The file that the process was started with names its stream, whatever the file says now.
    for changed in ["slot = 'walstep", "source = 'host=/moved'"] {
        let running = start();
        rig.write("shop.toml", changed);
        rig.ok(&["stop", "--config", "shop.toml"]);
        running.wait().exits(0);
    }
}

#[test]
fn a_config_with_relative_paths_names_the_same_stream_from_another_folder() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let mut rig = Rig::shop(&source);
    rig.unset_env("WALSTEP_STATE_DIR");
    fs::create_dir(rig.path("shop")).unwrap();
    let settings = format!("state-dir = 'kept'\nsink = '{}'\n", receiver.url());
    rig.write("shop/walstep.toml", &settings);
    let mut running = rig.start_with(&["run", "--config", "walstep.toml"], |command| {
        command.current_dir(rig.path("shop"));
    });
    running.wait_for_log("delivering");
    let config = ["--config", "shop/walstep.toml"];
    assert_eq!(status(&rig, &config)["healthy"], true);
    rig.write("shop/walstep.toml", settings + "ca-file = 'roots.pem'");
    let problems = status(&rig, &config)["problems"].take();
    assert_eq!(problems.as_array().unwrap().len(), 1, "{problems}");
    assert!(problems[0].as_str().unwrap().contains("in ca-file. Run `walstep reload`"));
    rig.ok(&[&["stop"], &config[..]].concat()).prints(&["Stopped"]);
    running.wait().exits(0);
    assert!(!rig.path("kept").exists());
}

#[test]
fn init_publishes_no_table_to_a_process_that_lacks_an_exclusion_of_the_config() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let tables =
        "CREATE TABLE users (id int PRIMARY KEY, pw text); CREATE TABLE t (id int PRIMARY KEY)";
    let rig = Rig::follow(&source, &format!("{SHOP}; {tables}"), &["purchases"])
        .with_env("WALSTEP_CONFIG", "walstep.toml");
    let configure = |of_a: &str, of_b: &str| {
        let route = |name, excluded| {
            let sink = receiver.url();
            format!("[[route]]\nname = '{name}'\nsink = '{sink}'\nexclude-column = [{excluded}]\n")
        };
        rig.write("walstep.toml", route("a", of_a) + &route("b", of_b));
    };
    let init = ["init", "--table", "users"];
    configure("'purchases.buyer'", "");
    let mut running = rig.start(&["run"]);
    running.wait_for_log("delivering");
    wait_for("the slot is held", || source.slot("active") == "t");
    configure("'Purchases.BUYER'", "");
    rig.ok(&["init", "--table", "t"]);

    configure("'purchases.buyer'", "'purchases.buyer'");
    rig.run(&init).exits(1).says(&["purchases.buyer", "`walstep reload`"]);
    configure("'purchases.buyer', 'users.pw'", "");
    rig.run(&init).exits(1).says(&["--exclude-column users.pw", "`walstep reload`"]);
    rig.run(&[&init[..], &["--state-dir", "elsewhere"]].concat()).exits(1).says(&["users.pw"]);
    rig.ok(&["init", "--remove-table", "t"]);

    // The note of an earlier release has no exclusions.
    configure("'purchases.buyer'", "");
    let mut note: serde_json::Value =
        fs::read_to_string(rig.state("lock")).unwrap().parse().unwrap();
    note.as_object_mut().unwrap().retain(|key, _| ["pid", "command", "source"].contains(&&**key));
    fs::write(rig.state("lock"), note.to_string()).unwrap();
    rig.run(&init).exits(1).says(&["purchases.buyer"]);
    assert_eq!(source.number("SELECT count(*) FROM pg_publication_tables"), 1);
    rig.ok(&["stop"]);
    rig.ok(&init);
}
