//! A cutover under live writes: the rehearsal, the pause, and where each mishap leaves the application.
//!
//! The application's commands note themselves in the file `steps`, so a test sees which ran, in order.

use std::process::Command;

use super::Pair;
use crate::support::relay::{Fault, Relay};
use crate::support::traffic::while_writing;
use crate::support::{Done, Running, Session, wait_for};

const SHOP: &str = "
    CREATE TABLE orders (id serial PRIMARY KEY, net int);
    CREATE TABLE visits (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE all_visits PARTITION OF visits DEFAULT;
    CREATE UNLOGGED TABLE cache (id int);
    CREATE MATERIALIZED VIEW takings AS SELECT sum(net) FROM orders;
    INSERT INTO orders (net) VALUES (10); INSERT INTO visits VALUES (1)";
const ORDER: &str = "INSERT INTO orders (net) VALUES (1)";
/// In a command: the process id of walstep, whose child is the shell that holds the commands' lock.
const WALSTEP: &str = "$(cut -d ' ' -f 4 /proc/$PPID/stat)";
const FINISH: &str = "walstep cutover --finish";

impl Pair {
    fn shop() -> Self {
        let pair = Pair::new(SHOP, "ALL TABLES");
        pair.catch_up();
        pair
    }

    /// Each of `--pause`, `--switch` and `--resume` notes its name, and then runs its script.
    fn start_moving(&self, scripts: [&str; 3], more: &[&str]) -> Running {
        let flags = ["pause", "switch", "resume"].into_iter().zip(scripts);
        let flags = Vec::from_iter(
            flags.map(|(step, script)| format!("--{step}=echo {step} >> steps; {script}")),
        );
        let flags = flags.iter().map(String::as_str).chain(more.iter().copied());
        self.rig.start(&Vec::from_iter(["cutover"].into_iter().chain(flags)))
    }

    #[track_caller]
    fn move_by(&self, scripts: [&str; 3]) -> Done {
        self.start_moving(scripts, &[]).wait()
    }

    /// The commands that have run since the last call.
    fn steps(&self) -> String {
        let steps = Vec::from_iter(self.rig.read("steps").split_whitespace()).join(" ");
        self.rig.write("steps", "");
        steps
    }

    fn has_taken_over(&self) -> bool {
        self.target.value("SELECT to_regclass('walstep.cutover') IS NOT NULL") == "t"
    }

    /// As the refusal after a cutover advises.
    #[track_caller]
    fn mirror_again(&self) {
        let advice =
            ["walstep drop --yes", "DROP SCHEMA walstep CASCADE", "walstep verify --repair --yes"];
        self.rig.run(&["run", "--once"]).exits(1).says(&advice);
        self.rig.ok(&["drop", "--yes"]);
        self.target.sql(advice[1]);
        self.rig.ok(&["init"]);
        self.rig.ok(&["verify", "--repair", "--yes"]);
    }

    /// Starts a cutover, and holds it just ahead of its record until the session ends.
    fn hold_at_record(&self) -> (Running, Session) {
        let mut holder = self.target.session();
        holder.sql("BEGIN; LOCK walstep.streams IN ACCESS SHARE MODE");
        let mut cutover = self.start_moving([""; 3], &[]);
        let is_waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'walstep.streams'::regclass AND NOT granted";
        cutover.wait_for("the record waits", |_| self.target.number(is_waiting) > 0);
        (cutover, holder)
    }
}

/// A script that waits for the file, or until the test's folder is gone.
fn await_file(name: &str) -> String {
    format!("while [ -e steps ] && [ ! -e {name} ]; do sleep 0.02; done")
}

fn psql(url: &str, statement: &str) -> String {
    format!("psql -qX '{url}' -c \"{statement}\"")
}

#[ignore = "runs in make test-long"]
#[test]
fn a_rehearsal_lists_all_that_is_in_the_way_and_stops_nothing() {
    let pair = Pair::shop();
    pair.source.sql("INSERT INTO cache VALUES (1); SELECT lo_from_bytea(77, 'x')");
    pair.target.sql("UPDATE visits SET id = 2; CREATE INDEX mine ON orders (net)");
    let mut run = pair.rig.start(&["run"]);
    run.wait_for("the stream has begun", |_| pair.source.slot("active") == "t");

    while_writing(&pair.source, ORDER, || {
        let checklist = pair.start_moving([""; 3], &["--check"]).wait().exits(1).prints(&[
            "walstep verify --repair --table public.visits",
            "only the mirror has the index public.mine",
            "public.cache is unlogged",
            "large objects are not streamed",
        ]);
        pair.rig.ok(&["verify", "--repair", "--table", "public.visits"]);
        let waivers = checklist.stdout.lines().filter_map(|line| {
            line.split_once("to accept that: ").or(line.split_once("to do without: "))
        });
        let waivers = Vec::from_iter(waivers.map(|(_, flags)| flags)).join(" ");
        let script = format!("\"$0\" cutover --check {waivers} --waive misspelt");
        let binary = crate::support::binary();
        let shell = ["-c", &script, binary.to_str().unwrap()];
        let passed = pair.rig.start_program("/bin/sh", &shell, |_| {}).wait().exits(0);
        passed.prints(&["only the pause is missing", "misspelt, but no difference has that name"]);
    });

    assert_eq!(pair.steps(), "");
    let untouched =
        "SELECT is_called, relispopulated FROM orders_id_seq, pg_class WHERE relname = 'takings'";
    assert_eq!(pair.target.value(untouched), "f|f");
    assert!(run.is_running() && !pair.has_taken_over());
    run.stop();
}

#[test]
fn the_application_moves_under_writes_and_what_it_leaves_behind_is_not_lost_in_silence() {
    let pair = Pair::shop();
    pair.source.each(&[
        "SELECT pg_create_logical_replication_slot('search', 'pgoutput')",
        "CREATE PUBLICATION searched FOR TABLE orders",
        "GRANT UPDATE (net) ON orders TO PUBLIC",
    ]);
    pair.rig.run(&["cutover", "--resume", "true"]).exits(2).says(&["--switch"]);
    pair.rig.run(&["cutover", "--pause", "no-such-program"]).exits(2).says(&["--pause"]);
    let mut run = pair.rig.start(&["run"]);
    run.wait_for("the stream has begun", |_| pair.source.slot("active") == "t");

    let fence = psql(pair.source.url(), "REVOKE ALL ON orders FROM PUBLIC");
    let application = format!("({}; echo up; touch up) &", await_file("gone"));
    let cutover = while_writing(&pair.source, ORDER, || {
        let mut cutover = pair.start_moving([&await_file("paused"), &fence, &application], &[]);
        cutover.wait_for("the pause", |_| !pair.rig.read("steps").is_empty());
        pair.source.sql(ORDER);
        cutover
    });
    pair.rig.write("paused", "");
    cutover.wait().exits(0).prints(&["search", "searched", "has moved", "The pause has lasted"]);

    pair.rig.write("gone", "");
    wait_for("what --resume has started outlives walstep", || pair.rig.path("up").exists());
    assert_eq!(pair.steps(), "pause switch resume");
    pair.assert_same_rows();
    let next = "SELECT nextval('orders_id_seq') - max(id) FROM orders";
    assert_eq!(pair.target.value(next), "1");
    let analyzed = "SELECT DISTINCT tablename FROM pg_stats WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!(pair.target.rows(analyzed), ["all_visits", "orders", "takings", "visits"]);
    run.kill();
    pair.rig.ok(&["status"]).prints(&["has taken over"]);

    pair.move_by([""; 3]).exits(0).prints(&["already"]);
    let forgetful = ["--state-dir", "elsewhere"];
    pair.start_moving([""; 3], &forgetful).wait().exits(1).says(&["no command was run"]);
    assert_eq!(pair.steps(), "");

    let mut late = pair.source.session();
    late.sql("BEGIN; INSERT INTO orders VALUES (-1, 4711)");
    pair.rig.run(&["drop", "--yes"]).exits(1).says(&["write transaction open"]);
    late.sql("COMMIT");
    pair.rig.run(&["drop", "--yes", "--state-dir", "new"]).exits(1).says(&["written to since"]);
    pair.rig.run(&["status"]).exits(1).prints(&["written to since the cutover"]);
    let advice = ["walstep tail --once", "walstep drop --yes --discard"];
    pair.rig.run(&["drop", "--yes"]).exits(1).says(&advice);
    pair.rig.ok(&["tail", "--once"]).prints(&["4711"]);
    pair.rig.ok(&["drop", "--yes", "--discard"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn any_doubt_in_the_pause_resumes_the_application_at_the_old_server() {
    let pair = Pair::shop();
    let [source, target] = [&pair.source, &pair.target].map(|db| |it: &str| psql(db.url(), it));
    let mishaps = [
        ("exit 3".to_owned(), "the --pause command"),
        (source("CREATE INDEX ON orders (net)"), "the source's schema has changed"),
        (source("ALTER TABLE orders ALTER id TYPE int USING -id"), "FAIL"),
        (source("REFRESH MATERIALIZED VIEW takings"), "a materialized view was refreshed"),
        (source("ALTER ROLE postgres SET work_mem = '5MB'"), "a role's settings have changed"),
        (target("ALTER TABLE orders ALTER net SET DEFAULT 5"), "schema has changed"),
        (source("INSERT INTO cache VALUES (1)"), "public.cache is unlogged"),
    ];
    for (pause, cause) in mishaps {
        pair.target.sql("ALTER TABLE orders ALTER net DROP DEFAULT");
        pair.source.sql("ALTER ROLE postgres RESET ALL");
        let done = pair.move_by([&pause, "", ""]).exits(1).prints(&["at the old server"]);
        assert!(done.stdout.contains(cause) || done.stderr.contains(cause), "{cause}: {done:?}");
        assert_eq!(pair.steps(), "pause resume", "{pause}");
    }

    // What fails before the pause never stops the application.
    pair.move_by([""; 3]).exits(1).prints(&["public.cache is unlogged"]);
    assert_eq!(pair.steps(), "");
    pair.source.sql("TRUNCATE cache");

    let briefly = ["--max-pause", "1500ms"];
    let mut open = pair.source.session();
    let mut cutover = pair.start_moving([&await_file("paused"), "", ""], &briefly);
    cutover.wait_for("the pause", |_| !pair.rig.read("steps").is_empty());
    open.sql(&format!("BEGIN; {ORDER}"));
    pair.rig.write("paused", "");
    cutover.wait().exits(1);
    assert_eq!(pair.steps(), "pause resume");
    open.sql("COMMIT");

    let (cutover, holder) = pair.hold_at_record();
    pair.source.sql("SELECT nextval('orders_id_seq')");
    drop(holder);
    cutover.wait().exits(1).prints(&["a sequence has moved"]);
    assert_eq!(pair.steps(), "pause resume");

    assert!(!pair.has_taken_over());
    let late = format!(
        "{ORDER}; INSERT INTO cache VALUES (1); SELECT lo_create(0); CREATE TABLE late (id int)"
    );
    pair.move_by(["", &source(&late), ""]).exits(1).prints(&[
        "has moved",
        "written to since",
        "public.cache was written to",
        "a large object was written to",
        "a table was made or altered",
    ]);
    assert_eq!(pair.steps(), "pause switch resume");
}

#[test]
fn the_application_is_resumed_although_the_state_folder_takes_no_file() {
    let pair = Pair::shop();
    let hooks = pair.rig.state("hooks");
    let pause =
        format!("cd '{}' && rm handler && mkdir handler resume.log; exit 3", hooks.display());
    let done = pair.move_by([&pause, "", ""]).exits(1).prints(&["goes on at the old server"]);
    done.says(&["output of the --resume command is lost", "runs without its lock"]);
    assert_eq!(pair.steps(), "pause resume");
}

#[test]
fn a_signal_gives_up_before_the_record_and_waits_after_it() {
    let pair = Pair::shop();
    let signal = &format!("kill -TERM {WALSTEP}");
    pair.move_by([&format!("{signal}; sleep 60"), "", ""]).exits(75);
    assert_eq!(pair.steps(), "pause resume");

    let (mut cutover, holder) = pair.hold_at_record();
    cutover.signal(libc::SIGINT);
    cutover.signal(libc::SIGINT);
    wait_for("the application goes on", || pair.rig.read("steps").contains("resume"));
    drop(holder);
    cutover.wait().exits(75);
    assert_eq!(pair.steps(), "pause resume");
    assert!(!pair.has_taken_over());

    pair.move_by(["", &format!("{signal}; {signal}"), signal]).exits(0).prints(&["has moved"]);
    assert_eq!(pair.steps(), "pause switch resume");
}

#[ignore = "runs in make test-long"]
#[test]
fn after_a_kill_or_a_failed_command_every_command_says_what_to_type() {
    let pair = Pair::new("CREATE TABLE orders (id serial PRIMARY KEY)", "ALL TABLES");
    let [kill, fail] = [&format!("kill -KILL {WALSTEP}"), "exit 3"]
        .map(|mishap| format!("if [ -e once ]; then rm once; {mishap}; fi"));
    let cases = [
        ([&kill, "", ""], "pause", "has not taken over", "resume"),
        (["false", "", &fail], "pause resume", "has not taken over", "resume"),
        (["", &kill, ""], "pause switch", "paused at the old server", "switch resume"),
        (["", &fail, ""], "pause switch", "paused at the old server", "switch resume"),
        (["", "", &kill], "pause switch resume", "points at it", "resume"),
    ];
    for (scripts, before, stands, after) in cases {
        if pair.has_taken_over() {
            pair.mirror_again();
        }
        pair.rig.write("once", "");
        let done = pair.move_by(scripts);
        if done.code.is_some() {
            done.exits(1).says(&[stands, FINISH]);
        }
        assert_eq!(pair.steps(), before, "{scripts:?}");
        pair.rig.run(&["status"]).exits(1).prints(&[stands, FINISH]);
        for command in [&["stop"][..], &["drop", "--yes"], &["cutover"]] {
            pair.rig.run(command).says(&[stands, FINISH]);
        }
        let elsewhere = |command: &mut Command| _ = command.current_dir("/");
        pair.rig.start_with(&["cutover", "--finish"], elsewhere).wait().exits(0);
        assert_eq!(pair.steps(), after, "{scripts:?}");
        assert_eq!(pair.has_taken_over(), before.contains("switch"));
    }
    pair.rig.ok(&["cutover", "--finish"]).prints(&["No cutover is unfinished"]);
    assert_eq!(pair.steps(), "");
}

#[test]
fn only_the_target_decides_a_record_whose_commit_is_in_doubt() {
    let mut pair = Pair::new(SHOP, "ALL TABLES");
    let relay = Relay::to(pair.target.port());
    let ports = [pair.target.port(), relay.port()].map(|port| format!(":{port}/"));
    pair.rig.set_env("WALSTEP_SINK", pair.target.url().replace(&ports[0], &ports[1]));
    pair.catch_up();
    let with_fault_at_commit = |fault| {
        let (mut cutover, holder) = pair.hold_at_record();
        let strikes = relay.strikes();
        relay.inflict(Some(fault));
        drop(holder);
        cutover.wait_for("the commit is in doubt", |_| {
            pair.rig.read(".local/state/walstep/walstep/cutover").contains("recording")
                && relay.strikes() > strikes
        });
        cutover
    };

    with_fault_at_commit(Fault::HangAt(b"COMMIT")).kill();
    relay.inflict(None);
    pair.rig.run(&["status"]).exits(1).prints(&["It is not known whether", FINISH]);
    pair.rig.ok(&["cutover", "--finish"]).prints(&["at the old server"]);
    assert_eq!((pair.steps().as_str(), pair.has_taken_over()), ("pause resume", false));

    let mut cutover = with_fault_at_commit(Fault::AcceptThenDrop);
    cutover.wait_for_log("asking the target whether it has taken over");
    assert_eq!(pair.steps(), "pause");
    relay.inflict(None);
    cutover.wait().exits(0).prints(&["has moved"]);
    assert_eq!((pair.steps().as_str(), pair.has_taken_over()), ("switch resume", true));
}
