//! `verify --repair` gets through what the copy has of its own, and writes to no table of another's.

use std::time::Duration;

use super::Pair;
use super::damage::reported;
use crate::support::{Rig, holds_within};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, n int)";
const ROWS: &str = "INSERT INTO t SELECT id, id FROM generate_series(1, 100) id";
const REPAIR: [&str; 2] = ["verify", "--repair"];

#[test]
fn a_repair_keeps_own_columns_and_gets_through_unique_indexes_and_foreign_keys() {
    let schema = "CREATE TABLE users (id int PRIMARY KEY, email text UNIQUE);
        CREATE TABLE posts (id int PRIMARY KEY, author int REFERENCES users ON DELETE CASCADE)";
    let rows = "INSERT INTO users SELECT id, 'user' || id FROM generate_series(1, 9) id;
                INSERT INTO posts SELECT id, id FROM users";
    let tables = ["users", "posts"];
    let pair = Pair::with_own_schema(schema, rows, &tables);
    pair.target.sql(
        "ALTER TABLE users ADD own text NOT NULL DEFAULT 'new'; UPDATE users SET own = 'of ' || id;
         UPDATE users SET email = NULL WHERE id = 1; UPDATE users SET email = 'user1' WHERE id = 2;
         UPDATE users SET email = 'user2' WHERE id = 1;
         DELETE FROM users WHERE id = 3;
         INSERT INTO users VALUES (10, 'user3'); UPDATE posts SET author = 10 WHERE id = 4",
    );
    assert_eq!(pair.written_by(&tables, || pair.rig.ok(&REPAIR)), [vec![1, 2, 3], vec![3, 4]]);
    pair.assert_equal(&tables);
    let own = pair.target.rows("SELECT own FROM users WHERE id < 5 ORDER BY id");
    assert_eq!(own, ["of 1", "of 2", "new", "of 4"]);
}

#[test]
fn tables_that_hold_rows_are_taken_over_only_with_yes() {
    let schema =
        format!("{T}; {ROWS}; CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t");
    let tables = ["t", "u"];
    let pair = Pair::new(&schema, &tables);
    pair.target.sql(&schema);
    pair.source.sql("UPDATE t SET n = 0 WHERE id = 1; DELETE FROM t WHERE id IN (2, 3)");
    pair.source.sql("INSERT INTO u VALUES (101); ALTER TABLE u ADD note text");
    let before = tables.map(|table| pair.target.digest(table));
    pair.rig.run(&["run", "--once"]).exits(1).says(&["`walstep verify --repair`"]);
    pair.rig.run(&REPAIR).exits(2).says(&["--yes"]).prints(&[
        "public.t holds 100 rows. Taking it over means 0 added, 1 changed and 2 deleted",
        "public.u holds 100 rows. Taking it over means 1 added, 0 changed and 0 deleted",
        "It lacks the column note, which would be added and filled in every row",
    ]);
    assert_eq!(tables.map(|table| pair.target.digest(table)), before);
    let take_over = || pair.rig.ok(&["verify", "--repair", "--yes"]);
    assert_eq!(pair.written_by(&tables, take_over), [[1], [101]]);
    pair.applies(&["UPDATE t SET n = -n; DELETE FROM u WHERE id = 5"], &tables);
}

#[test]
fn a_repair_outlasts_a_table_that_the_copy_drops_meanwhile_and_waits_for_no_other() {
    let schema = format!("{T}; {ROWS}; CREATE TABLE u (LIKE t INCLUDING ALL)");
    let pair = Pair::new(&schema, &["t", "u"]);
    pair.target.sql(&schema);
    let mut migration = pair.target.session();
    migration.sql("BEGIN; DROP TABLE u");
    pair.rig.run(&["verify", "--repair", "--table", "t"]).exits(2).says(&["public.t", "--yes"]);

    let repairing = pair.rig.start(&["verify", "--repair", "--yes"]);
    pair.target.wait_until(
        "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'u'::regclass AND NOT granted",
    );
    migration.sql("COMMIT");
    repairing.wait().exits(0);
    pair.assert_equal(&["t", "u"]);
}

#[test]
fn a_table_that_another_stream_or_an_enabled_subscription_feeds_is_refused() {
    let pair = Pair::loaded(&format!("{T}; {ROWS}"), &["t"]);
    pair.target.sql("UPDATE t SET n = 0 WHERE id = 1");
    let before = pair.target.digest("t");
    let insist = ["verify", "--repair", "--yes"];
    let other = Rig::new(&pair.source)
        .with_env("WALSTEP_SLOT", "other")
        .with_env("WALSTEP_SINK", pair.target.url());
    other.ok(&["init", "--table", "t"]);
    other.run(&insist).exits(1).says(&["public.t is fed by another stream"]);

    pair.target.sql(&format!(
        "CREATE SUBSCRIPTION feed CONNECTION '{}' PUBLICATION walstep WITH (copy_data = false)",
        pair.source.url()
    ));
    let refusal = pair.rig.run(&insist).exits(1).says(&["is fed by the subscription feed"]).stderr;
    assert_eq!(pair.target.digest("t"), before);
    let (_, fix) = refusal.split_once("run there: ").expect("the statement to run");
    pair.target.sql(fix.lines().next().unwrap());
    assert_eq!(pair.written_by(&["t"], || pair.rig.ok(&REPAIR)), [[1]]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_repair_outlasts_retry_for_after_one_failure_but_not_if_it_keeps_failing() {
    const END_THE_WAITER: &str = "SELECT bool_or(pg_terminate_backend(pid, 10000))
                                  FROM pg_stat_activity WHERE wait_event = 'transactionid'";
    let pair = Pair::loaded(&format!("{T}; {ROWS}"), &["t"]);
    pair.target.sql("UPDATE t SET n = 0 WHERE id = 1");
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; SELECT FROM t WHERE id = 1 FOR UPDATE");
    let repair = |timeout| {
        pair.rig.start(&["verify", "--repair", "--retry-for", "1s", "--sink-timeout", timeout])
    };
    repair("200ms").wait().exits(75);

    let mut repairing = repair("60s");
    pair.target.wait_until(END_THE_WAITER);
    assert!(!holds_within(Duration::from_secs(3), || !repairing.is_running()), "it has given up");
    blocker.sql("COMMIT");
    repairing.wait().exits(0);
    pair.assert_equal(&["t"]);
}

/// The stream will stop at row 1, which the copy lacks. Row 2 differs too, and row 3 changes later.
fn damage_so_that_the_stream_stops(pair: &Pair) {
    pair.target.sql("DELETE FROM t WHERE id = 1; UPDATE t SET n = 0 WHERE id = 2");
    pair.source.each(&["UPDATE t SET n = -1 WHERE id = 1", "UPDATE t SET n = -3 WHERE id = 3"]);
}

#[test]
fn a_stopped_stream_can_be_verified_and_a_repair_gets_it_going() {
    let pair = Pair::loaded(&format!("{T}; {ROWS}"), &["t"]);
    damage_so_that_the_stream_stops(&pair);
    pair.rig.run(&["run", "--once"]).exits(1).says(&["walstep verify --repair"]);
    let done = pair.rig.run(&["verify"]).exits(1).prints(&["The stream has stopped"]);
    assert_eq!(reported(&done), [("t".into(), [1, 0, 2])]);
    assert_eq!(pair.written_by(&["t"], || pair.rig.ok(&REPAIR)), [[1, 2, 3]]);
    pair.applies(&["UPDATE t SET n = 7 WHERE id = 1"], &["t"]);
    pair.rig.ok(&["status"]);
}

#[test]
fn an_excepted_column_outlasts_a_takeover_and_a_stop_but_not_a_migration() {
    let pair = Pair::new(&format!("{T}; {ROWS}"), &["t"]);
    pair.target.sql(&format!("{T}; {ROWS}; UPDATE t SET n = 0"));
    let repair = || pair.rig.ok(&["verify", "--repair", "--yes", "--verify-except", "t.n"]);
    let written = "SELECT id FROM t WHERE n <> 0";
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
    let killed = pair.rig.start(&["verify", "--repair", "--yes", "--verify-except", "t.n"]);
    pair.target.wait_until(
        "SELECT count(*) > 0 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted",
    );
    killed.kill();
    drop(blocker);
    pair.rig.ok(&["run", "--once", "--verify-except", "t.n"]);
    assert!(pair.target.rows(written).is_empty());

    pair.target.sql("DELETE FROM t WHERE id = 1");
    pair.source.sql("UPDATE t SET n = -1 WHERE id = 1");
    repair();
    assert_eq!(pair.target.rows(written), ["1"]);

    pair.source.sql("ALTER TABLE t ALTER n TYPE int USING n + 1");
    repair();
    pair.assert_equal(&["t"]);
}

#[test]
fn a_stopped_copy_among_several_routes_is_verified_and_repaired_while_the_others_go_on() {
    let mut pair = Pair::new(&format!("{T}; {ROWS}"), &["t"]);
    pair.rig.unset_env("WALSTEP_SINK");
    let routes = format!(
        "[[route]]\nname = 'log'\nsink = 'file:events'\n[[route]]\nname = 'copy'\nsink = '{}'\n",
        pair.target.url()
    );
    pair.rig.set_env("WALSTEP_CONFIG", pair.rig.write("routes.toml", routes));
    pair.catch_up();
    let mut running = pair.rig.start(&["run"]);
    damage_so_that_the_stream_stops(&pair);
    running.wait_for_log("walstep verify --repair");

    let done = pair.rig.run(&["verify", "--route", "copy"]).exits(1);
    assert_eq!(reported(&done.prints(&["The stream has stopped"])), [("t".into(), [1, 0, 2])]);
    let repair = || pair.rig.ok(&["verify", "--repair", "--route", "copy"]);
    assert_eq!(pair.written_by(&["t"], repair), [[1, 2, 3]]);
    pair.source.sql("UPDATE t SET n = 7 WHERE id = 1");
    running.wait_for("both routes go on", |_| {
        pair.target.value("SELECT n FROM t WHERE id = 1") == "7"
            && pair.rig.json_lines("events").len() >= 3
    });
    running.stop();
    let events = pair.rig.json_lines("events");
    assert!(events.iter().map(|event| &event["after"]["n"]).eq(&[-1, -3, 7]), "{events:?}");
    pair.assert_equal(&["t"]);
}
