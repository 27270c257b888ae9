//! A load of a table that holds rows writes only what differs, so any doubt about a table can lead to one.

use super::Pair;
use crate::support::Meter;
use crate::support::{Pg, left_out_before};

const NO_ROWS: [i64; 0] = [];
const MONTHS: &str = "CREATE TABLE hits (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE jan PARTITION OF hits FOR VALUES FROM (100) TO (200);
    INSERT INTO hits VALUES (101, 1), (102, 2)";
const ALL_TABLES: &str =
    "CREATE PUBLICATION walstep FOR ALL TABLES WITH (publish_via_partition_root)";

/// `committed` gives the name of the table that holds the first part, once there is one.
fn killed_first_load_goes_on(pair: &Pair, committed: &str) {
    // The first chunk takes over a second, and so is committed. The others would take seven more.
    let slow = Meter::to(pair.target.port(), Some(3e6));
    let mut running = pair.rig.start(&["run", "--sink", &slow.url(pair.target.url())]);
    let mut session = pair.target.session();
    running.wait_for("the first part", |_| {
        session.try_rows(committed).is_ok_and(|rows| !rows.is_empty())
    });
    running.kill();
    let kept = pair.target.number(&format!("SELECT count(*) FROM {}", session.value(committed)));
    assert!((3..3000).contains(&kept), "{kept} rows");

    pair.source.sql("UPDATE t SET pad = 'new' WHERE id IN (1, 3000); DELETE FROM t WHERE id = 2");
    let expected = Vec::from_iter([1].into_iter().chain(kept + 1..=3000));
    assert!(pair.written_by(&["t"], || pair.catch_up()) == [expected], "rows were written twice");
    pair.applies(&["UPDATE t SET pad = '' WHERE id = 3"], &["t"]);
    let classes =
        "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1";
    assert_eq!(pair.target.rows(classes), ["t", "t_pkey"]);
}

const LARGE: &str = "CREATE TABLE t (id int PRIMARY KEY, pad text);
    INSERT INTO t SELECT id, rpad('', 1000, md5(id::text)) FROM generate_series(1, 3000) id";

#[test]
fn a_killed_first_load_goes_on_inside_its_table_which_is_hidden_until_the_end() {
    let hidden = "SELECT relname FROM pg_class
                  WHERE relname ~ '^walstep_loading_' AND to_regclass('t') IS NULL";
    killed_first_load_goes_on(&Pair::new(LARGE, &["t"]), hidden);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_mirrors_killed_first_load_goes_on_inside_its_table() {
    let mut pair = Pair::new(LARGE, &["t"]);
    pair.rig.set_env("WALSTEP_MIRROR", "true");
    killed_first_load_goes_on(&pair, "SELECT 't' FROM t LIMIT 1");
}

#[test]
fn a_resync_writes_only_what_differs_and_keeps_the_copys_own_columns() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n int);
                  INSERT INTO t SELECT id, id FROM generate_series(1, 500) id";
    let pair = Pair::loaded(schema, &["t"]);
    pair.target.sql("ALTER TABLE t ADD own int; UPDATE t SET own = id");
    let rewrite = "ALTER TABLE t ALTER n TYPE int USING CASE WHEN id % 200 = 0 THEN 0 ELSE n END";
    assert_eq!(pair.written_by(&["t"], || pair.follows(&[rewrite], &["t"])), [[200, 400]]);
    assert_eq!(pair.target.value("SELECT count(*) FROM t WHERE own = id"), "500");
    assert_eq!(pair.written_by(&["t"], || pair.rig.ok(&["snapshot", "--table", "t"])), [NO_ROWS]);
}

#[test]
fn routine_work_writes_no_row_and_partitions_that_came_and_went_leave_none() {
    let plain = "CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1)";
    let pair = Pair::loaded(&format!("{MONTHS}; {plain}; {ALL_TABLES}"), &[]);
    let tables = ["hits", "plain"];
    let histories: [&[&str]; 4] = [
        &["VACUUM FULL hits, plain"],
        &["CREATE TABLE feb PARTITION OF hits FOR VALUES FROM (200) TO (300)"],
        &[
            "CREATE TABLE mar PARTITION OF hits FOR VALUES FROM (300) TO (400)",
            "INSERT INTO hits VALUES (301, 1)",
            "DROP TABLE mar",
        ],
        &[
            "CREATE TABLE apr (LIKE hits INCLUDING ALL)",
            "ALTER TABLE hits ATTACH PARTITION apr FOR VALUES FROM (400) TO (500)",
            "INSERT INTO hits VALUES (401, 1)",
            "ALTER TABLE hits DETACH PARTITION apr",
        ],
    ];
    for history in histories {
        let written = pair.written_by(&tables, || pair.follows(history, &tables));
        assert_eq!(written, [NO_ROWS; 2], "{history:?}");
    }
    pair.assert_equal(&["apr"]);
}

#[test]
fn a_running_copy_notices_that_a_table_whose_rows_a_column_holds_was_altered() {
    const ADDRESS: &str = "CREATE TABLE address (street text, town text)";
    let schema = format!(
        "{ADDRESS}; CREATE TABLE people (id int PRIMARY KEY, homes address[]);
         INSERT INTO people VALUES (1, ARRAY[('a', 'b')::address])"
    );
    let pair = Pair::new(&schema, &["people"]);
    pair.target.sql(ADDRESS);
    pair.catch_up();
    let run = pair.rig.start(&["run"]);
    pair.source.sql("INSERT INTO people VALUES (2)");
    pair.target.wait_until("SELECT count(*) = 2 FROM people");
    pair.source.sql("ALTER TABLE address DROP street, ADD country text");
    pair.target.wait_until("SELECT homes[1]::text = '(b,)' FROM people WHERE id = 1");
    run.stop();
}

#[test]
fn a_listed_table_follows_a_partition_that_came_and_went_and_an_altered_composite_type() {
    const SPOT: &str =
        "CREATE TYPE spot AS (x int, y int); CREATE TYPE stretch AS RANGE (subtype = spot)";
    let schema = format!(
        "{MONTHS}; CREATE TABLE views (LIKE hits INCLUDING ALL) PARTITION BY RANGE (id);
         {SPOT}; CREATE TABLE places (id int PRIMARY KEY, at spot);
         INSERT INTO places VALUES (1, (1, 2)), (2, NULL);
         CREATE TABLE walks (id int PRIMARY KEY, along stretch);
         INSERT INTO walks VALUES (1, stretch((1, 2), (3, 4)))"
    );
    let tables = ["hits", "views", "places", "walks"];
    let pair = Pair::new(&schema, &tables);
    pair.target.sql(SPOT);
    pair.catch_up();
    let history = [
        "CREATE TABLE feb PARTITION OF hits FOR VALUES FROM (200) TO (300);
         CREATE TABLE rest PARTITION OF views DEFAULT",
        "INSERT INTO hits VALUES (201, 1); INSERT INTO views VALUES (1, 1)",
        "DROP TABLE feb; ALTER TABLE views DETACH PARTITION rest",
        "ALTER TYPE spot DROP ATTRIBUTE y, ADD ATTRIBUTE y int",
    ];
    let written = pair.written_by(&tables, || pair.follows(&history, &tables));
    assert_eq!(written, [&NO_ROWS[..], &NO_ROWS, &[1], &[1]]);
}

#[test]
fn a_table_that_left_a_published_schema_for_a_while_is_mended_and_unpublished_values_go() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let schema = "CREATE SCHEMA shop; CREATE TABLE shop.t (id int PRIMARY KEY, secret text, n int);
        INSERT INTO shop.t VALUES (1, 'secret', 1), (2, 'secret', 2);
        CREATE PUBLICATION walstep FOR TABLES IN SCHEMA shop";
    let pair = Pair::of(source, Pg::start(), schema, &[]);
    pair.catch_up();
    let history = [
        "ALTER TABLE shop.t SET SCHEMA public",
        "UPDATE t SET n = 0 WHERE id = 2",
        "ALTER TABLE t SET SCHEMA shop",
    ];
    assert_eq!(pair.written_by(&["shop.t"], || pair.follows(&history, &["shop.t"])), [[2]]);

    pair.follows(&["ALTER PUBLICATION walstep SET TABLE shop.t (id, n)"], &[]);
    assert_eq!(pair.target.rows("TABLE shop.t ORDER BY id"), ["1||1", "2||0"]);
}

#[test]
fn own_columns_outlast_a_type_that_cannot_be_cast_and_a_new_key() {
    let schema = "CREATE TABLE made (id int PRIMARY KEY, price numeric(10, 2) NOT NULL);
        CREATE TABLE keyless (id int, n int); ALTER TABLE keyless REPLICA IDENTITY FULL;
        CREATE TABLE rekeyed (id int PRIMARY KEY); CREATE TABLE shared (id int PRIMARY KEY);
        CREATE TABLE people (id int, email text PRIMARY KEY)";
    let rows =
        "INSERT INTO made VALUES (1, 1.5), (2, 2.5); INSERT INTO keyless VALUES (1, 1), (2, 2);
        INSERT INTO rekeyed VALUES (1), (2); INSERT INTO shared VALUES (1), (2);
        INSERT INTO people VALUES (1, 'a'), (2, 'b')";
    let tables = ["made", "keyless", "rekeyed", "shared", "people"];
    let pair = Pair::new(&format!("{schema}; {rows}"), &tables);
    pair.target.sql(schema.split(';').next().unwrap());
    pair.catch_up();
    for table in tables {
        pair.target.sql(&format!("ALTER TABLE {table} ADD own int; UPDATE {table} SET own = id"));
    }
    let migrations = [
        "ALTER TABLE made ALTER price TYPE bigint USING price * 100",
        "ALTER TABLE keyless ALTER n TYPE numeric USING n / 100.0",
        "ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD key uuid PRIMARY KEY DEFAULT gen_random_uuid()",
        "ALTER TABLE shared ADD tenant int DEFAULT 1, DROP CONSTRAINT shared_pkey, ADD PRIMARY KEY (tenant, id)",
        "INSERT INTO shared VALUES (1, 2)",
        "ALTER TABLE people DROP CONSTRAINT people_pkey, ADD PRIMARY KEY (id)",
        "UPDATE people SET email = translate(email, 'ab', 'ba')",
    ];
    pair.follows(&migrations, &tables);
    for table in tables {
        let kept = format!("SELECT id, own FROM {table} WHERE own IS NOT NULL ORDER BY 1");
        assert_eq!(pair.target.rows(&kept), ["1|1", "2|2"], "{table}");
    }
    assert!(pair.target.session().try_rows("UPDATE made SET price = NULL").is_err());
}
