//! Loads run beside the stream. A session in the copy holds one up, just after its snapshot.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use serde_json::Value;

use super::{LOADED, Pair};
use crate::support::relay::{Fault, Relay};
use crate::support::{Pg, Session, json_lines};

const TABLES: [&str; 3] = ["a", "b", "c"];
/// With no key, so that a change applied twice shows as a row too many.
const SCHEMA: &str = "CREATE TABLE a AS SELECT 1 AS n; ALTER TABLE a REPLICA IDENTITY FULL;
                      CREATE TABLE b AS TABLE a; ALTER TABLE b REPLICA IDENTITY FULL;
                      CREATE TABLE c AS TABLE a; ALTER TABLE c REPLICA IDENTITY FULL";
const PATIENT: [&str; 3] = ["run", "--sink-timeout", "60s"];

fn holding(pair: &Pair, statement: &str) -> Session {
    let mut session = pair.target.session();
    session.sql(&format!("BEGIN; {statement}"));
    session
}

fn await_blocked(pair: &Pair, count: usize) {
    pair.target.wait_until(&format!("SELECT count(*) = {count} FROM pg_locks WHERE NOT granted"));
}

fn rewrite(table: &str) -> String {
    format!("ALTER TABLE {table} ALTER n TYPE int USING n * 10; INSERT INTO {table} VALUES (2)")
}

fn loads(pair: &Pair) -> Vec<Value> {
    let status = pair.rig.run(&["status", "--json"]).events().remove(0);
    status["loads"].as_array().unwrap().clone()
}

#[test]
fn several_tables_load_at_once_on_one_spare_slot_and_get_what_they_missed() {
    let source = Pg::with(&[("max_replication_slots", "2")]);
    let pair = Pair::of(source, Pg::start(), SCHEMA, &TABLES);
    pair.catch_up();
    let mut blocker = holding(&pair, "LOCK a, b IN SHARE MODE");
    let mut running = pair.rig.start(&PATIENT);
    for (count, table) in [(1, "a"), (2, "b")] {
        pair.source.sql(&rewrite(table));
        await_blocked(&pair, count);
    }
    pair.source
        .each(&["INSERT INTO a VALUES (3); INSERT INTO c VALUES (3)", "DELETE FROM b WHERE n = 2"]);
    let missed = pair.source.flushed_lsn();
    pair.source.sql("INSERT INTO c VALUES (4)");
    pair.target.wait_until("SELECT sum(n) = 8 FROM c");
    assert_eq!(pair.target.rows("TABLE a"), ["1"], "readers see the old rows");
    running.wait_for("both loads in status", |_| {
        loads(&pair).iter().map(|load| &load["table"]).eq(&["public.a", "public.b"])
    });
    assert!(!pair.source.confirmed(&missed), "the slot holds what the loads will need");

    blocker.sql("COMMIT");
    pair.source.wait_for_ack(&missed);
    running.wait_for("the end of the loads", |_| loads(&pair).is_empty());
    pair.assert_equal(&TABLES);
    assert_eq!(running.stop().hides(&["WARN"]).stderr.matches(LOADED).count(), 2);
}

#[test]
fn a_killed_first_load_keeps_its_finished_tables_and_all_appear_together() {
    const SHOWN: &str = "SELECT count(*) FROM pg_class WHERE relname IN ('a', 'b', 'c')";
    let schema = format!("{SCHEMA}; ALTER TABLE b ADD PRIMARY KEY (n)");
    let pair =
        Pair::new(&format!("{schema}; INSERT INTO c SELECT generate_series(1, 999)"), &TABLES);
    let mut blocker = holding(&pair, "CREATE TABLE c ()");
    let running = pair.rig.start(&PATIENT);
    await_blocked(&pair, 1);
    assert_eq!(pair.target.value(SHOWN), "0");
    running.kill().says(&["of public.a", "of public.b"]);
    blocker.sql("ROLLBACK");

    // A finished table follows the stream while it waits, migrations too.
    pair.source
        .each(&["INSERT INTO a VALUES (2); DELETE FROM b", "ALTER TABLE a ADD tax int DEFAULT 7"]);
    pair.catch_up().says(&["of public.c"]).hides(&["of public.a", "of public.b"]);
    pair.assert_equal(&TABLES);
    let classes =
        "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1";
    assert_eq!(pair.target.rows(classes), ["a", "b", "b_pkey", "c"]);
    assert_eq!(pair.target.value("SELECT count(DISTINCT xmin::text) FROM walstep.tables"), "1");
}

#[test]
fn a_finished_table_that_is_outdated_before_it_appears_leaves_nothing_behind() {
    let pair =
        Pair::new(&format!("{SCHEMA}; INSERT INTO c SELECT generate_series(1, 999)"), &TABLES);
    let mut blocker = holding(&pair, "CREATE TABLE c ()");
    let running = pair.rig.start(&PATIENT);
    await_blocked(&pair, 1);
    running.kill();
    blocker.sql("ROLLBACK");
    pair.follows(&[&rewrite("a"), "DROP TABLE b"], &["a", "c"]);
    let tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!(pair.target.rows(tables), ["a", "c"]);
}

#[test]
fn a_load_that_fails_is_shown_and_retried_for_as_long_as_is_allowed() {
    let pair = Pair::loaded(SCHEMA, &TABLES);
    let mut blocker = holding(&pair, "LOCK a IN SHARE MODE");
    pair.source.sql(&rewrite("a"));
    let impatient = ["run", "--sink-timeout", "100ms"];
    let given_up = pair.rig.run(&[&impatient[..], &["--once", "--retry-for", "300ms"]].concat());
    given_up.exits(75).says(&["cannot load public.a", "--sink-timeout"]);

    let mut running = pair.rig.start(&impatient);
    running
        .wait_for("the error in status", |_| loads(&pair).iter().any(|it| it["error"].is_string()));
    pair.source.sql("INSERT INTO b VALUES (2)");
    pair.target.wait_until("SELECT sum(n) = 3 FROM b");
    blocker.sql("COMMIT");
    pair.target.wait_until("SELECT sum(n) = 12 FROM a");
}

#[test]
fn a_terminal_gets_a_bar() {
    let pair = Pair::new(SCHEMA, &["a"]);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let _blocker = holding(&pair, "CREATE TABLE a ()");
    let _running = pair.rig.start_with(&["run", "--once", "--retry-for", "0"], |command| {
        command.stderr(terminal.slave);
    });
    let mut screen = File::from(terminal.master);
    let mut shown = String::new();
    while !shown.contains("\r\x1b[K[....................]   0%, 0 rows of public.a") {
        let mut bytes = [0; 4096];
        let length = screen.read(&mut bytes).unwrap_or(0);
        assert!(length > 0, "no bar in {shown:?}");
        shown += &String::from_utf8_lossy(&bytes[..length]);
    }
}

#[test]
fn a_copy_among_several_routes_loads_and_verifies_and_repeats_nothing_to_the_others() {
    let mut pair = Pair::new(SCHEMA, &TABLES);
    pair.rig.unset_env("WALSTEP_SINK");
    let routes = format!(
        "[[route]]\nname = 'log'\nsink = 'file:events'\n[[route]]\nname = 'copy'\nsink = '{}'\n",
        pair.target.url()
    );
    pair.rig.set_env("WALSTEP_CONFIG", pair.rig.write("routes.toml", routes));
    pair.follows(&["INSERT INTO a VALUES (5)"], &TABLES);

    let mut blocker = holding(&pair, "LOCK a IN SHARE MODE");
    pair.source.sql(&rewrite("a"));
    let mut once = pair.rig.start(&[&PATIENT[..], &["--once"]].concat());
    await_blocked(&pair, 1);
    pair.source.sql("INSERT INTO a VALUES (6)");
    once.wait_for("the other route", |_| pair.rig.read("events").lines().count() == 3);
    blocker.sql("COMMIT");
    once.wait().exits(0);
    pair.assert_equal(&TABLES);

    pair.source.sql("INSERT INTO b VALUES (7)");
    pair.target.sql("DELETE FROM c");
    pair.rig
        .run(&["verify", "--route", "copy"])
        .exits(1)
        .prints(&["--table public.c --route copy"]);
    pair.rig.ok(&["snapshot", "--table", "public.c", "--route", "copy"]);
    pair.applies(&[], &TABLES);
    let events = json_lines(&pair.rig.read("events"));
    assert!(events.iter().map(|event| &event["after"]["n"]).eq(&[5, 2, 6, 7]), "{events:?}");
}

#[test]
fn a_stop_takes_effect_amid_thousands_of_tables() {
    let pair = Pair::new("CREATE PUBLICATION walstep FOR ALL TABLES", &[]);
    pair.source.sql(
        "DO $$ BEGIN FOR n IN 1..2000 LOOP EXECUTE format('CREATE TABLE t%s (n int)', n); END LOOP; END $$",
    );
    let mut running = pair.rig.start(&["run", "--timeout", "10s"]);
    running.wait_for_log(LOADED);
    running.signal(libc::SIGTERM);
    let log = running.wait_within(Duration::from_secs(12)).exits(0).stderr;
    assert!(log.matches(LOADED).count() < 2000, "it went on to the end");
}

#[test]
fn a_load_that_is_broken_off_on_a_silent_link_leaves_no_session_that_blocks_the_next() {
    const COPY_DONE: &[u8] = b"c\0\0\0\x04";
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", &["t"]);
    let faults =
        [(&pair.source, Fault::RefuseAt(b"TO STDOUT")), (&pair.target, Fault::HangAt(COPY_DONE))];
    let [(source, from), (target, to)] = faults.map(|(pg, fault)| {
        let relay = Relay::to(pg.port());
        relay.inflict(Some(fault));
        let url = pg.url().replace(&pg.port().to_string(), &relay.port().to_string());
        (relay, url)
    });
    let mut running =
        pair.rig.start(&["run", "--source", &from, "--sink", &to, "--sink-timeout", "300ms"]);
    running.wait_for_log("cannot read public.t from the source");
    source.inflict(None);
    running.wait().exits(75).says(&["a statement on the copy made no progress"]);
    assert_eq!(target.strikes(), 1);
    pair.follows(&[], &["t"]);
}
