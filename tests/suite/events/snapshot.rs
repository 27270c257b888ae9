//! A snapshot is one more transaction in the stream, and reads what the stream would.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use super::fields::pick;
use crate::support::traffic::{between_point_and_lock, while_writing};
use crate::support::{Pg, Receiver, Reply, Rig, SHOP, json_lines, row_ids};

/// A source whose purchases `1..=rows` are older than the slot.
fn stocked(source: &Pg, rows: i64) -> Rig {
    source.sql(SHOP);
    source.buy_many(1..=1, rows);
    Rig::follow(source, "", &["purchases"])
}

#[test]
fn a_snapshot_follows_the_backlog_as_one_transaction_with_a_position_of_its_own() {
    let source = Pg::start();
    let schema = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY);
                  CREATE TABLE vacant (id int PRIMARY KEY); INSERT INTO a VALUES (1)";
    let rig = Rig::follow(&source, schema, &["a", "b", "vacant"]);
    source.sql("INSERT INTO b VALUES (2)");
    let mut events = rig.ok(&["snapshot"]).events();
    assert_eq!(pick(&events[..1], &["op", "last"]), json!([["insert", true]]));
    assert_eq!(
        pick(&events[1..], &["op", "key", "before", "xid", "committed_at", "lsn", "seq", "last"]),
        json!([
            ["read", {"id": 1}, null, null, null, events[1]["lsn"], 1, false],
            ["read", {"id": 2}, null, null, null, events[1]["lsn"], 2, true],
        ])
    );
    assert!(source.confirmed(events[1]["lsn"].as_str().unwrap()));

    events.extend(rig.ok(&["snapshot", "--table", "vacant"]).events());
    events.extend(rig.ok(&["snapshot", "--table", "b"]).events());
    source.sql("INSERT INTO a VALUES (3)");
    events.extend(rig.drain(&[]));
    assert_eq!(row_ids(&events), [2, 1, 2, 2, 3]);
    assert!(events.is_sorted_by(|a, b| a["id"].as_str() < b["id"].as_str()), "{events:?}");
    assert_eq!(source.rows("SELECT slot_name FROM pg_replication_slots"), ["walstep"]);
}

#[test]
fn under_writes_a_snapshot_joins_the_stream_with_no_gap_and_no_overlap() {
    let source = Pg::start();
    let schema = "CREATE TABLE c (id int PRIMARY KEY, n int); INSERT INTO c VALUES (1, 0)";
    let rig = Rig::follow(&source, schema, &["c"]);
    let mut events: Vec<Value> = while_writing(&source, "UPDATE c SET n = n + 1", || {
        (0..5).flat_map(|_| rig.ok(&["snapshot"]).events()).collect()
    });
    events.extend(rig.drain(&[]));

    let mut n = 0;
    for event in &events {
        n += i64::from(event["op"] == "update");
        assert_eq!(event["after"]["n"], n, "{event}");
    }
    assert_eq!(n, source.number("SELECT n FROM c"));
    assert_eq!(events.len() as i64, n + 5);
    assert!(events.is_sorted_by(|a, b| a["id"].as_str() < b["id"].as_str()));
}

/// Asserts that the stream gives `want` for these inserts, and that a snapshot gives the same.
#[track_caller]
fn assert_both_give(source: &Pg, rig: &Rig, inserts: &str, want: Value) {
    source.sql(inserts);
    assert_eq!(pick(&rig.drain(&[]), &["table", "after"]), want, "the stream");
    let mut events = rig.ok(&["snapshot"]).events();
    events.sort_by_key(|event| event["after"]["id"].as_i64());
    assert_eq!(pick(&events, &["table", "after"]), want, "the snapshot");
}

#[test]
fn a_snapshot_reads_children_partitions_and_generated_columns_as_the_stream_does() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF root DEFAULT;
        CREATE TABLE sums (gone int, twice int GENERATED ALWAYS AS (id * 2) STORED, id int);
        ALTER TABLE sums DROP gone;
        CREATE PUBLICATION walstep FOR ALL TABLES
            WITH (publish = 'insert', publish_via_partition_root)";
    assert_both_give(
        &source,
        &Rig::follow(&source, schema, &[]),
        "INSERT INTO parent VALUES (1); INSERT INTO child VALUES (2); INSERT INTO root VALUES (3);
         INSERT INTO sums (id) VALUES (4)",
        json!([
            ["parent", {"id": 1}], ["child", {"id": 2}], ["root", {"id": 3}], ["sums", {"id": 4}]
        ]),
    );
}

#[test]
fn a_snapshot_names_partitions_by_themselves_where_the_publication_does() {
    let source = Pg::start();
    let schema = "CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id);
                  CREATE TABLE leaf PARTITION OF root DEFAULT;
                  CREATE PUBLICATION walstep FOR TABLE root";
    let rig = Rig::follow(&source, schema, &[]);
    assert_both_give(&source, &rig, "INSERT INTO root VALUES (1)", json!([["leaf", {"id": 1}]]));
}

#[test]
fn a_snapshot_obeys_row_filters_and_column_lists() {
    let source = Pg::start();
    let schema = "CREATE TABLE p (id int PRIMARY KEY, secret text, note text)";
    // Postgres 14 has neither, and publishes the table whole.
    let (clauses, want) = match source.version() {
        ..15 => (
            "",
            json!([
                ["p", {"id": 1, "secret": "x", "note": "a"}],
                ["p", {"id": 2, "secret": "y", "note": "b"}],
            ]),
        ),
        _ => ("(id, note) WHERE (id % 2 = 0)", json!([["p", {"id": 2, "note": "b"}]])),
    };
    let schema = format!("{schema}; CREATE PUBLICATION walstep FOR TABLE p {clauses}");
    let rig = Rig::follow(&source, &schema, &[]);
    assert_both_give(&source, &rig, "INSERT INTO p VALUES (1, 'x', 'a'), (2, 'y', 'b')", want);
}

#[test]
fn a_table_that_is_not_published_is_refused() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("CREATE TABLE private (id int PRIMARY KEY); INSERT INTO private VALUES (1)");
    let done = rig.run(&["snapshot", "--table", "private"]).says(&["private", "init"]);
    assert!(matches!(done.code, Some(1 | 2)) && done.stdout.is_empty(), "{done:?}");
}

#[test]
fn the_catalog_of_thousands_of_published_tables_can_be_read() {
    let source = Pg::start();
    let rig = stocked(&source, 2);
    source.sql(
        "DO $$ BEGIN FOR n IN 1..3000 LOOP
             EXECUTE format('CREATE TABLE t%s (); ALTER PUBLICATION walstep ADD TABLE t%1$s', n);
         END LOOP; END $$",
    );
    let done = rig.ok(&["snapshot", "--table", "purchases", "--retry-for", "1s"]);
    assert_eq!(row_ids(&json_lines(&done.stdout)), [1, 2]);
}

#[test]
fn rows_that_a_policy_hides_are_an_error() {
    let source = Pg::start();
    let mut rig = stocked(&source, 2);
    source.sql(
        "CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON purchases TO reader;
         ALTER TABLE purchases ENABLE ROW LEVEL SECURITY;
         CREATE POLICY some_rows ON purchases USING (id = 1)",
    );
    rig.set_env("WALSTEP_SOURCE", source.url().replace("postgres@", "reader@"));
    let refused = rig.run(&["snapshot"]).exits(1).says(&["purchases", "BYPASSRLS"]);
    assert_eq!(refused.stdout, "");
    source.sql("ALTER ROLE reader BYPASSRLS");
    assert_eq!(row_ids(&rig.ok(&["snapshot"]).events()), [1, 2]);
}

#[test]
fn a_roles_timeouts_do_not_end_a_snapshot_to_a_slow_sink() {
    let source = Pg::start();
    let mut rig = stocked(&source, 3);
    source.sql(
        "CREATE ROLE hasty LOGIN SUPERUSER; ALTER ROLE hasty SET statement_timeout = '200ms';
         ALTER ROLE hasty SET idle_in_transaction_session_timeout = '200ms';
         ALTER ROLE hasty SET idle_session_timeout = '200ms'",
    );
    if source.version() >= 17 {
        source.sql("ALTER ROLE hasty SET transaction_timeout = '200ms'");
    }
    rig.set_env("WALSTEP_SOURCE", source.url().replace("postgres@", "hasty@"));
    let receiver = Receiver::start(|_| {
        std::thread::sleep(std::time::Duration::from_millis(250));
        Reply::OK
    });
    let done = rig.ok(&["snapshot", "--sink", &receiver.url(), "--max-body", "300"]);
    assert_eq!(receiver.row_ids(), [1, 2, 3]);
    assert!(!done.stderr.contains("timeout"), "{}", done.stderr);
}

#[test]
fn a_table_rewritten_between_the_point_and_the_lock_is_not_read_as_empty() {
    let source = Pg::start();
    let schema = "CREATE TABLE plain (id int PRIMARY KEY, n int); INSERT INTO plain VALUES (1, 1);
                  CREATE TABLE root (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
                  CREATE TABLE leaf PARTITION OF root DEFAULT; INSERT INTO root VALUES (2, 2)";
    let rig = Rig::follow(&source, schema, &["plain", "root"]);
    for table in ["plain", "root"] {
        let rewrite = format!("ALTER TABLE {table} ALTER n TYPE bigint");
        let snapshot = between_point_and_lock(&source, &rewrite, || rig.start(&["snapshot"]));
        assert_eq!(row_ids(&snapshot.wait().exits(0).events()), [1, 2], "{table}");
    }
}

#[test]
fn a_snapshot_holds_no_lock_while_the_sink_is_down_and_stays_one_point() {
    let source = Pg::start();
    let rig = stocked(&source, 3);
    let receiver = Receiver::start(|it| Reply::Status(if it.number == 0 { 200 } else { 503 }));
    let sink = receiver.url();
    let snapshot =
        rig.start(&["snapshot", "--sink", &sink, "--max-body", "300", "--retry-for", "5m"]);
    receiver.wait_for_requests(2);
    source.sql("SET lock_timeout = '80s'; ALTER TABLE purchases ADD tax int DEFAULT 21");
    receiver.answer(|_| Reply::OK);
    snapshot.wait().exits(0);

    let events = receiver.events();
    assert_eq!(row_ids(&events), [1, 2, 3]);
    assert_eq!(pick(&events, &["seq", "last"]), json!([[1, false], [2, false], [3, true]]));
    for event in &events {
        assert!(event["lsn"] == events[0]["lsn"] && event["after"].get("tax").is_none(), "{event}");
    }
}

#[ignore = "runs in make test-long"]
#[test]
fn a_snapshot_gets_through_a_rate_limit_in_the_end() {
    let source = Pg::start();
    let rig = stocked(&source, 2);
    let receiver = Receiver::start(|it| match it.number {
        1 | 3 => Reply::with_header(429, "Retry-After: 11"),
        _ => Reply::OK,
    });
    let sink = receiver.url();
    let done = rig.ok(&["snapshot", "--sink", &sink, "--max-body", "300", "--retry-for", "5m"]);
    assert_eq!(row_ids(&receiver.events()), [1, 1, 2]);
    done.says(&["taken again", "the transaction 0/"]);
}

#[test]
fn a_killed_snapshot_leaves_no_slot_and_no_rows_in_a_file() {
    let source = Pg::start();
    let rig = stocked(&source, 100_000);
    let mut snapshot = rig.start(&["snapshot", "--sink", "file:events"]);
    snapshot.wait_for("rows", |_| rig.path("events").metadata().is_ok_and(|it| it.len() > 0));
    snapshot.kill();
    source.wait_until("SELECT count(*) = 1 FROM pg_replication_slots");
    source.buy(0..=0);
    rig.ok(&["run", "--once", "--sink", "file:events"]);
    // On a busy machine the snapshot can finish before the signal arrives.
    let file = rig.read("events");
    assert!(matches!(file.lines().count(), 1 | 100_001), "{} lines", file.lines().count());
    assert_eq!(row_ids(&json_lines(file.lines().last().unwrap())), [0]);
}

#[test]
fn a_snapshot_streams_in_flat_memory_and_lets_the_application_write() {
    let source = Pg::start();
    let schema = "CREATE TABLE wide AS SELECT id, repeat('x', 500) note
                  FROM generate_series(1, 100000) id; ALTER TABLE wide REPLICA IDENTITY FULL";
    let rig = Rig::follow(&source, schema, &["wide"]);
    let mut snapshot = rig.start_with(&["snapshot"], |it| _ = it.stdout(Stdio::piped()));
    let mut lines = BufReader::new(snapshot.take_pipe()).lines();
    assert_eq!(lines.by_ref().take(10).count(), 10);
    let early = snapshot.peak_data_megabytes();
    source.sql("SET lock_timeout = '1s'; INSERT INTO wide VALUES (0)");
    assert_eq!(lines.by_ref().take(98_990).count(), 98_990);
    let late = snapshot.peak_data_megabytes();
    assert!(late - early < 4.0 && late < 12.0, "{early} MB, then {late} MB");
    assert_eq!(lines.count(), 1000);
    snapshot.wait().exits(0);
    assert_eq!(row_ids(&rig.drain(&[])), [0]);
}

#[test]
fn a_condition_narrows_the_rows_of_a_snapshot_and_not_its_backlog() {
    let source = Pg::start();
    let rig = stocked(&source, 4);
    source.sql(
        "CREATE TABLE wanted AS SELECT 2 AS id UNION SELECT 5;
         CREATE FUNCTION is_wanted(bigint) RETURNS bool LANGUAGE plpgsql
             AS 'BEGIN RETURN $1 IN (SELECT id FROM wanted); END';
         CREATE FUNCTION scribble() RETURNS bool LANGUAGE sql AS 'DELETE FROM wanted RETURNING true'",
    );
    source.buy(5..=6);
    let snapshot = |condition| rig.run(&["snapshot", "--table", "purchases", "--where", condition]);

    for (wrong, cause) in [
        ("idd = 2", "idd"),
        ("id", "boolean"),
        ("", "syntax"),
        ("id = 2;", "syntax"),
        ("WHERE id = 2", "syntax"),
        ("false) OR (true", "syntax"),
        ("true ORDER BY id", "syntax"),
        ("id = $1", "parameter"),
    ] {
        assert_eq!(snapshot(wrong).exits(2).says(&["--where", cause]).stdout, "");
    }
    rig.run(&["snapshot", "--where", "id = 2"]).exits(2).says(&["--table"]);
    rig.run(&["snapshot", "--table", "purchases", "--where", "id = 2", "--sink", source.url()])
        .exits(2)
        .says(&["a copy", "--where"]);

    let events = snapshot("is_wanted(id) OR id = 1 -- and a comment").exits(0).events();
    assert_eq!(row_ids(&events), [5, 6, 1, 2, 5]);
    assert_eq!(pick(&events[3..], &["op", "last"]), json!([["read", false], ["read", true]]));
    assert_eq!(snapshot("id > 100").exits(0).stdout, "");
    snapshot("scribble()").exits(1).says(&["read-only"]);
    assert_eq!(source.number("SELECT count(*) FROM wanted"), 2);

    if source.version() >= 15 {
        source.sql("ALTER PUBLICATION walstep SET TABLE purchases WHERE (id = 1 OR id = 3)");
        assert_eq!(row_ids(&snapshot("id = 2 OR id = 3").exits(0).events()), [3]);
    }
}
