//! Asking for a backfill, its parts, and what gets in its way.

use serde_json::{Value, json};

use super::{assert_ids_rise, held_receiver, read_ids};
use crate::support::{Db, Pg, Receiver, Reply, Rig, left_out_before, wait_for};

/// Follows `t`, whose rows were there before the slot.
fn table_of(source: &Db, rows: i64) -> Rig {
    let schema = format!(
        "CREATE TABLE t(id int PRIMARY KEY, note text, body text);
         ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         INSERT INTO t SELECT generate_series(1, {rows})"
    );
    Rig::follow(source, &schema, &["t"])
}

fn loads(rig: &Rig) -> Value {
    serde_json::from_str::<Value>(&rig.run(&["status", "--json"]).stdout).unwrap()["loads"].take()
}

#[test]
fn a_request_waits_for_run_and_can_be_narrowed_cancelled_or_followed() {
    let source = Pg::start();
    let rig = table_of(&source, 300);
    rig.ok(&["backfill"]).prints(&["public.t", "The next `walstep run`"]);
    let again = rig.ok(&["backfill", "--when", "after.id > 1"]);
    again.says(&["was asked for before", "gets no deletes", "--rows"]);
    assert_eq!(loads(&rig).as_array().unwrap().len(), 1);
    rig.ok(&["backfill", "--cancel"]).prints(&["Gave up"]);
    assert_eq!((loads(&rig), rig.drain(&[]).len()), (json!([]), 0));

    rig.run(&["backfill", "--table", "t", "--where", "true) OR (true"]).exits(2);
    rig.run(&["backfill", "--sink", source.url()]).exits(2).says(&["walstep verify --repair"]);
    rig.ok(&["backfill", "--table", "t", "--where", "id % 100 = 0 -- few"]);
    source.sql("ALTER TABLE t RENAME TO renamed");
    assert_eq!(read_ids(&rig.drain(&[])), [100, 200, 300]);
    assert_eq!(rig.drain(&[]).len(), 0);

    let events = rig.ok(&["backfill", "--wait"]).events();
    assert_eq!(read_ids(&events), Vec::from_iter(1..=300));
    assert_ids_rise(&events);
    let mut running = rig.start(&["run", "--format", "debezium"]);
    running.wait_for_log("delivering");
    rig.ok(&["backfill", "--wait"]);
    let records = running.stop().events();
    assert_eq!(records.len(), 300);
    assert!(records.iter().all(|record| record["source"]["snapshot"] == "incremental"));

    // Each waiter looks only after its request has ended, and a later request too.
    for (is_cancelled, code) in [(true, 1), (false, 0)] {
        let (index, release) = held_receiver();
        let mut running = rig.start(&["run", "--sink", &index.url()]);
        running.wait_for_log("delivering");
        let mut waiter = rig.start(&["backfill", "--wait"]);
        index.wait_for_requests(1);
        waiter.signal(libc::SIGSTOP);
        if is_cancelled {
            rig.ok(&["backfill", "--cancel"]);
        }
        drop(release);
        rig.ok(&["backfill", "--table", "renamed", "--where", "id = 1", "--wait"]);
        waiter.signal(libc::SIGCONT);
        waiter.wait().exits(code).says(&[if is_cancelled {
            "was cancelled"
        } else {
            "has the rows"
        }]);
        running.stop();
    }
}

#[test]
fn every_kind_of_key_is_read_once_and_a_table_with_none_is_one_part() {
    let source = Pg::start();
    let schema = "CREATE TYPE size AS ENUM ('small', 'large', 'huge');
        CREATE TABLE sized(size size, name text, id int, PRIMARY KEY (name, size));
        INSERT INTO sized SELECT (enum_range(NULL::size))[1 + g % 3], e'\\t''é\\\\' || g / 3, g
        FROM generate_series(1, 9000) g;
        CREATE TABLE log(id int); ALTER TABLE log REPLICA IDENTITY FULL;
        INSERT INTO log SELECT 0 FROM generate_series(1, 500);
        CREATE TABLE empty(id int PRIMARY KEY)";
    let rig = Rig::follow(&source, schema, &["sized", "log", "empty"]);
    rig.ok(&["backfill"]);
    let events = rig.drain(&[]);
    let (log, sized): (Vec<_>, Vec<_>) = events.into_iter().partition(|it| it["table"] == "log");
    let mut ids = read_ids(&sized);
    ids.sort();
    assert_eq!(ids, Vec::from_iter(1..=9000));
    assert_eq!(log.len(), 500);
    assert!(log.iter().all(|event| event["lsn"] == log[0]["lsn"]));
}

#[test]
fn a_key_that_cannot_bound_a_range_gives_one_part_and_changes_that_name_no_row_are_refused() {
    let source = Pg::start();
    let mut schema = "CREATE TYPE size AS ENUM ('small'); CREATE DOMAIN fit AS size;
        CREATE TYPE pair AS (a int, b text); CREATE DOMAIN relation AS regclass;
        CREATE TABLE parted(id int) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF parted (PRIMARY KEY (id)) DEFAULT;
        INSERT INTO parted VALUES (1);
        CREATE FUNCTION even(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN $1 % 2 = 0; END';
        CREATE FUNCTION odd(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN NOT even($1); END';"
        .to_owned();
    let keys = [("fit", "small"), ("pair", "(1,a)"), ("regclass", "part"), ("relation", "part")];
    for (index, (kind, value)) in keys.iter().enumerate() {
        schema += &format!(
            "CREATE TABLE t{index}(k {kind}, id int, pad text, PRIMARY KEY (k, id));
             INSERT INTO t{index} SELECT '{value}', generate_series(1, 600), repeat('x', 1000);"
        );
    }
    let rig = Rig::follow(&source, &schema, &["parted", "t0", "t1", "t2", "t3"]);
    let fix = "ALTER TABLE public.part REPLICA IDENTITY FULL;";
    rig.run(&["backfill"]).exits(1).says(&["the changes of public.parted carry neither", fix]);
    source.sql(fix);
    let events = rig.ok(&["backfill", "--wait"]).events();
    let expected = [1].into_iter().chain(keys.iter().flat_map(|_| 1..=600));
    assert_eq!(read_ids(&events), Vec::from_iter(expected));

    // The condition needs the role's path for each row, and the key must have the stream's text.
    let events = rig.ok(&["backfill", "--wait", "--table", "t2", "--where", "odd(id)"]).events();
    assert_eq!(read_ids(&events), Vec::from_iter((1..600).step_by(2)));
    assert!(events.iter().all(|event| event["key"]["k"] == "public.part"));
}

#[test]
fn rows_that_change_between_their_reading_and_their_part_are_not_stale() {
    let source = Pg::start();
    let rig = table_of(&source, 200);
    source.sql("UPDATE t SET body = repeat(id::text, 3000) WHERE id IN (150, 190)");
    rig.drain(&[]);
    // All rows are read at once, and the receiver holds the first part.
    let (index, release) = held_receiver();
    rig.ok(&["backfill"]);
    let running = rig.start(&["run", "--once", "--sink", &index.url()]);
    index.wait_for_requests(1);
    source.each(&[
        "UPDATE t SET note = 'new' WHERE id = 150",
        "DELETE FROM t WHERE id = 160",
        "UPDATE t SET id = 0 WHERE id = 190",
    ]);
    drop(release);
    running.wait().exits(0);
    let events = index.events();
    let find = |op: &str, id: i64| {
        events.iter().find(|it| it["op"] == op && it["after"]["id"] == id).map(|it| &it["after"])
    };
    assert_eq!(
        find("read", 150),
        Some(&json!({"id": 150, "note": "new", "body": "150".repeat(3000)}))
    );
    assert_eq!((find("read", 160), find("read", 190)), (None, None));
    assert_eq!(find("update", 0).unwrap()["body"], "190".repeat(3000));
    assert_eq!(read_ids(&events).len(), 198);
}

#[test]
fn a_row_that_changes_under_a_new_replica_identity_is_not_stale() {
    let source = Pg::start();
    let schema = "CREATE TABLE t(id int PRIMARY KEY, code int NOT NULL UNIQUE);
                  INSERT INTO t SELECT g, g FROM generate_series(1, 40) g";
    let rig = Rig::follow(&source, schema, &["t"]);
    let (index, release) = held_receiver();
    rig.ok(&["backfill"]);
    let running = rig.start(&["run", "--once", "--sink", &index.url()]);
    index.wait_for_requests(1);
    source.each(&[
        "ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key",
        "UPDATE t SET id = 99 WHERE id = 30",
    ]);
    drop(release);
    running.wait().exits(0);
    let ids = read_ids(&index.events());
    assert!(ids.contains(&99) && !ids.contains(&30), "{ids:?}");

    // Under a deferrable key, a row that passes through another's key must not take that row along.
    source.sql(
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) INITIALLY DEFERRED,
             REPLICA IDENTITY FULL",
    );
    let (index, release) = held_receiver();
    rig.ok(&["backfill"]);
    let running = rig.start(&["run", "--once", "--sink", &index.url()]);
    index.wait_for_requests(1);
    source.sql(
        "UPDATE t SET id = 36 WHERE code = 35; UPDATE t SET id = 0 WHERE code = 35;
         DELETE FROM t WHERE id = 37",
    );
    drop(release);
    running.wait().exits(0);
    assert!(read_ids(&index.events()).ends_with(&[34, 36, 38, 39, 40, 99]));
}

#[test]
fn rows_are_recognised_after_a_rename_and_after_equal_rows_take_each_others_keys() {
    let source = Pg::start();
    let schema = "CREATE TYPE mood AS ENUM ('glad');
        CREATE TABLE labelled(id int, mood mood, PRIMARY KEY (mood, id));
        INSERT INTO labelled SELECT generate_series(1, 40), 'glad';
        CREATE TABLE naming(id int PRIMARY KEY DEFERRABLE, relation regclass); CREATE TABLE named();
        INSERT INTO naming SELECT generate_series(1, 40), 'named'; ALTER TABLE naming REPLICA IDENTITY FULL;
        CREATE TABLE shifted(id int PRIMARY KEY DEFERRABLE); ALTER TABLE shifted REPLICA IDENTITY FULL;
        INSERT INTO shifted SELECT generate_series(1, 40)";
    let rig = Rig::follow(&source, schema, &["labelled", "naming", "shifted"]);
    // Gives the rows that are read after the first event of the change.
    let read_after = |table: &str, change: &str| {
        let (index, release) = held_receiver();
        rig.ok(&["backfill", "--table", table]);
        let running = rig.start(&["run", "--once", "--sink", &index.url()]);
        index.wait_for_requests(1);
        source.sql(change);
        drop(release);
        running.wait().exits(0);
        read_ids(&Vec::from_iter(index.events().into_iter().skip_while(|it| it["op"] == "read")))
    };
    let rename =
        "ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'; DELETE FROM labelled WHERE id = 40";
    assert_eq!(read_after("labelled", rename), Vec::from_iter(1..40));
    let rename = "ALTER TABLE named RENAME TO renamed; DELETE FROM naming WHERE id = 40";
    assert_eq!(read_after("naming", rename), Vec::from_iter(1..40));
    let and_back = "ALTER TABLE renamed RENAME TO named; DELETE FROM naming WHERE id = 39;
        ALTER TABLE named RENAME TO renamed";
    assert!(read_after("naming", and_back).ends_with(&[37, 38]));
    let shift = "UPDATE shifted SET id = id + 1 WHERE id >= 37";
    assert!(read_after("shifted", shift).ends_with(&[35, 36, 38, 39, 40]));
}

/// While a chunk's mark is fresh, its part goes before the changes that follow the reading.
const STALE_MARK: &str = "SELECT pg_sleep(0.2)";

#[test]
fn a_deleted_row_with_no_key_is_not_read_though_its_delete_shows_another_name() {
    let source = Pg::start();
    let schema = "CREATE TABLE first(id int PRIMARY KEY); INSERT INTO first VALUES (0);
        CREATE DOMAIN relation AS regclass; CREATE TABLE jobs(id int, relation relation);
        ALTER TABLE jobs REPLICA IDENTITY FULL; INSERT INTO jobs VALUES (1, 'first')";
    let rig = Rig::follow(&source, schema, &["first", "jobs"]);
    let (index, release) = held_receiver();
    rig.ok(&["backfill", "--table", "first", "--table", "jobs"]);
    let mut running = rig.start(&["run", "--once", "--sink", &index.url()]);
    running.wait_for_log("read 1 row of public.jobs");
    source.each(&[
        "CREATE TABLE staging(); INSERT INTO jobs VALUES (2, 'staging')",
        "DROP TABLE staging",
        "DELETE FROM jobs WHERE id = 2",
        STALE_MARK,
    ]);
    drop(release);
    running.wait().exits(0);
    assert_eq!(read_ids(&index.events()), [0, 1]);
}

#[test]
fn where_also_holds_for_the_rows_that_a_table_with_no_key_gains_while_it_is_read() {
    let source = Pg::start();
    let schema = "CREATE TABLE first(id int PRIMARY KEY, tag text, size int); INSERT INTO first VALUES (0, 'in', 2);
        CREATE FUNCTION wanted(text) RETURNS bool LANGUAGE sql RETURN $1 = 'in';
        CREATE TABLE jobs(id int, tag text, size int GENERATED ALWAYS AS (length(tag)) STORED);
        ALTER TABLE jobs REPLICA IDENTITY FULL";
    let rig = Rig::follow(&source, schema, &["first", "jobs"]);
    // The stream's rows lack the generated column, so for that one the table is read again.
    for (condition, readings) in [("wanted(tag) -- a comment", 1), ("size = 2", 2)] {
        source.sql("DELETE FROM jobs; INSERT INTO jobs VALUES (1, 'in'), (2, 'in'), (3, 'out')");
        rig.drain(&[]);
        let (index, release) = held_receiver();
        rig.ok(&["backfill", "--table", "first", "--table", "jobs", "--where", condition]);
        let mut running = rig.start(&["run", "--once", "--sink", &index.url()]);
        running.wait_for_log("read 2 rows of public.jobs");
        source.each(&[
            "INSERT INTO jobs SELECT 9, repeat('out', 100) FROM generate_series(1, 1000)",
            "INSERT INTO jobs VALUES (4, 'in'), (5, NULL)",
            "UPDATE jobs SET tag = CASE id WHEN 2 THEN 'out' ELSE 'in' END WHERE id IN (2, 3)",
            STALE_MARK,
        ]);
        drop(release);
        let log = running.wait().exits(0).stderr;
        let mut ids = read_ids(&index.events());
        ids.sort();
        assert_eq!(ids, [0, 1, 3, 4], "{condition}");
        assert_eq!(log.matches("rows of public.jobs in").count(), readings, "{log}");
    }
}

#[test]
fn a_table_whose_key_names_objects_is_read_once_while_new_rows_are_updated() {
    let source = Pg::start();
    let schema = "CREATE TABLE first(id int PRIMARY KEY); INSERT INTO first VALUES (0);
        CREATE TABLE jobs(id int, relation regclass, tries int, PRIMARY KEY (id, relation));
        INSERT INTO jobs VALUES (1, 'first')";
    let rig = Rig::follow(&source, schema, &["first", "jobs"]);
    let (index, release) = held_receiver();
    rig.ok(&["backfill", "--table", "first", "--table", "jobs"]);
    let mut running = rig.start(&["run", "--once", "--sink", &index.url()]);
    running.wait_for_log("read 1 row of public.jobs");
    source.each(&["INSERT INTO jobs VALUES (2, 'first'); UPDATE jobs SET tries = 1", STALE_MARK]);
    drop(release);
    running.wait().exits(0);
    // A second reading would have had the new row.
    assert_eq!(read_ids(&index.events()), [0, 1]);
}

#[test]
fn a_bad_row_is_a_dead_letter_and_its_neighbours_arrive_once() {
    let source = Pg::start();
    let rig = table_of(&source, 2000);
    source.sql("UPDATE t SET note = 'bad' WHERE id IN (700, 701, 1999)");
    source.sql("UPDATE t SET note = 'no number' WHERE id = 690");
    rig.drain(&[]);
    let index = Receiver::start(|request| {
        Reply::Status(if request.text().contains("\"bad\"") { 422 } else { 200 })
    });
    rig.ok(&["backfill"]);
    let refusal =
        rig.run(&["run", "--once", "--sink", &Receiver::replies([Reply::Status(422)]).url()]);
    refusal.exits(1).says(&["--dead-letter", "walstep backfill --cancel"]);
    let fails_once = "after.note != 'no number' or after.note + 1 > 0";
    rig.ok(&[
        "run",
        "--once",
        "--sink",
        &index.url(),
        "--dead-letter",
        "dead",
        "--when",
        fails_once,
    ]);
    let bad = [690, 700, 701, 1999];
    assert_eq!(read_ids(&rig.json_lines("dead")), bad);
    let good = (1..=2000).filter(|id| !bad.contains(id));
    assert_eq!(read_ids(&index.events()), Vec::from_iter(good));
    assert_ids_rise(&index.events());
}

#[test]
fn cancelling_frees_a_route_whose_receiver_fails_on_a_part() {
    let source = Pg::start();
    let rig = table_of(&source, 3);
    let index =
        Receiver::start(|it| Reply::Status(if it.text().contains("\"read\"") { 500 } else { 200 }));
    rig.ok(&["backfill"]);
    let mut running = rig.start(&["run", "--sink", &index.url()]);
    running.wait_for_log("answered 500");
    source.sql("INSERT INTO t VALUES (4)");
    rig.ok(&["backfill", "--cancel"]);
    index.wait_for_accepted(1);
    assert_eq!(index.row_ids(), [4]);
}

#[test]
fn changes_go_on_while_a_backfill_cannot_read() {
    let source = Pg::start();
    let schema = "CREATE TABLE t(id int PRIMARY KEY); INSERT INTO t VALUES (1), (2);
                  CREATE TABLE other(id int PRIMARY KEY);
                  CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON t TO reader";
    let mut rig = Rig::follow(&source, schema, &["t", "other"]);
    rig.set_env("WALSTEP_SOURCE", source.url().replacen("postgres@", "reader@", 1));
    rig.run(&["backfill"]).exits(1).says(&["GRANT SELECT"]);
    rig.ok(&["backfill", "--table", "t"]);
    source.sql("REVOKE SELECT ON t FROM reader");
    rig.run(&["run", "--once"]).exits(1).says(&["the backfill", "permission denied"]);

    let mut running = rig.start(&["run"]);
    running.wait_for_log("permission denied");
    wait_for("the failure", || rig.run(&["status"]).code == Some(1));
    assert!(loads(&rig)[0]["error"].is_string());
    let mut migration = source.session();
    source.sql("GRANT SELECT ON t TO reader");
    migration.sql("BEGIN; LOCK t");
    source.sql("INSERT INTO other VALUES (7)");
    assert_eq!(running.wait_for_events(1)[0]["table"], "other");
    migration.sql("COMMIT");
    assert_eq!(read_ids(&running.wait_for_events(3)), [1, 2]);
    wait_for("the end", || loads(&rig) == json!([]));
}

#[test]
fn a_swapped_table_that_is_published_whole_is_not_read_until_its_column_list_is_back() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let table = "CREATE TABLE t(id int PRIMARY KEY, secret text); INSERT INTO t VALUES (1, 'hush')";
    let publication = "CREATE PUBLICATION walstep FOR TABLE t (id)";
    let rig = Rig::follow(&source, &format!("{table}; {publication}"), &[]);
    let mut running = rig.start(&["run"]);
    running.wait_for_log("delivering");
    source.each(&["DROP TABLE t", table, "ALTER PUBLICATION walstep ADD TABLE t"]);
    rig.ok(&["backfill"]);
    running.wait_for_log("the backfill: public.t was swapped");
    rig.ok(&["init", "--table", "t"]);
    assert_eq!(running.wait_for_events(1)[0]["after"], json!({"id": 1}));
}

#[test]
fn a_commit_that_was_delivered_and_is_not_visible_yet_holds_the_first_part_back() {
    let source = Pg::with(&[("max_prepared_transactions", "1")]);
    let rig = table_of(&source, 3);
    let standby = |name: &str| {
        let set = format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'");
        source.each(&[&set, "SELECT pg_reload_conf()"]);
    };
    // A transaction that is only prepared holds nothing back.
    source.sql("BEGIN; UPDATE t SET note = 'prepared' WHERE id = 2; PREPARE TRANSACTION 'p'");
    assert_eq!(read_ids(&rig.ok(&["backfill", "--wait"]).events()), [1, 2, 3]);

    let commits =
        [("COMMIT PREPARED 'p'", "prepared"), ("UPDATE t SET note = 'new' WHERE id = 2", "new")];
    for (commit, note) in commits {
        standby("absent");
        let mut running = rig.start(&["run"]);
        running.wait_for_log("delivering");
        std::thread::scope(|scope| {
            scope.spawn(|| source.sql(commit));
            source.wait_until(
                "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
            );
            running.wait_for_events(1);
            rig.ok(&["backfill"]);
            source.wait_until(
                "SELECT count(*) > 0 FROM pg_stat_activity \
                 WHERE query ~ 'may be in their commit' AND pid <> pg_backend_pid()",
            );
            standby("");
        });
        assert_eq!(running.wait_for_events(4)[2]["after"]["note"], note);
        wait_for("the end", || loads(&rig) == json!([]));
        running.stop();
    }
}

#[test]
fn a_stored_backfill_goes_on_and_distrusts_the_cursor_of_a_table_that_was_replaced() {
    let source = Pg::start();
    source.sql("CREATE TABLE first AS SELECT 0 AS id; ALTER TABLE first ADD PRIMARY KEY (id)");
    let rig = table_of(&source, 5);
    rig.ok(&["init", "--table", "first"]);
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v3/backfill/.");
    std::fs::create_dir_all(rig.state("")).unwrap();
    let state = rig.state("").display().to_string();
    rig.start_program("cp", &["-R", fixture, &state], |_| {}).wait().exits(0);
    rig.run(&["status"]).prints(&["public.t: 1 of about 300 rows"]);
    assert_eq!(read_ids(&rig.drain(&[])), [1, 2]);
    assert_eq!(rig.state("requests").read_dir().unwrap().count(), 0, "an answered request stays");
}
