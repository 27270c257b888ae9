//! Loads and resyncs: rows that change with no event are noticed in the catalog.

use super::Pair;
use crate::support::left_out_before;
use crate::support::traffic::{between_point_and_lock, while_writing};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b text);
                 INSERT INTO t VALUES (1, 10, '1'), (2, 20, '2')";

const COLUMNS: &str = "SELECT attname, format_type(atttypid, atttypmod), attnotnull
                       FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 0
                         AND NOT attisdropped
                       ORDER BY attnum";

#[test]
fn a_table_is_created_with_its_columns_types_and_key_and_nothing_else() {
    let schema = "CREATE TABLE t (a varchar(5), id serial, price numeric(10,2) CHECK (price > 0),
                      tags text[] DEFAULT '{}', PRIMARY KEY (id, a));
                  CREATE INDEX ON t (price); INSERT INTO t (a) VALUES ('x')";
    let pair = Pair::loaded(schema, &["t"]);
    pair.assert_equal(&["t"]);
    assert_eq!(pair.target.rows(COLUMNS), pair.source.rows(COLUMNS));
    let indexes = pair.target.value("SELECT indexdef FROM pg_indexes WHERE tablename = 't'");
    assert!(indexes.lines().count() == 1 && indexes.ends_with("(id, a)"), "{indexes}");
    assert_eq!(
        pair.target.value("SELECT count(*) FROM pg_attrdef WHERE adrelid = 't'::regclass"),
        "0"
    );
}

#[test]
fn a_change_of_columns_is_followed_with_or_without_an_event() {
    let pair = Pair::loaded(T, &["t"]);
    let changes: [&[&str]; 9] = [
        &["ALTER TABLE t ADD tax int DEFAULT 21"],
        &["ALTER TABLE t ALTER b TYPE int USING b::int * 2", "INSERT INTO t VALUES (3, 30, 6)"],
        &["ALTER TABLE t ALTER b TYPE varchar(3)"],
        &["ALTER TABLE t ALTER b TYPE varchar(9)", "UPDATE t SET b = 'too long' WHERE id = 1"],
        &["ALTER TABLE t DROP tax, ADD tax int DEFAULT 7"],
        &["ALTER TABLE t RENAME b TO c", "UPDATE t SET c = 'renamed' WHERE id = 2"],
        &["ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME tax TO a; \
           ALTER TABLE t RENAME x TO tax"],
        &["ALTER TABLE t ALTER tax DROP NOT NULL", "UPDATE t SET tax = NULL"],
        &[
            "ALTER TABLE t ADD brief int",
            "UPDATE t SET brief = 1, a = 8",
            "ALTER TABLE t DROP brief",
        ],
    ];
    for statements in changes {
        pair.follows(statements, &["t"]);
    }
}

#[test]
fn a_rewrite_that_keeps_the_type_is_followed() {
    Pair::loaded(T, &["t"]).follows(&["ALTER TABLE t ALTER a TYPE int USING a * 100"], &["t"]);
}

#[test]
fn a_change_of_key_is_followed() {
    let pair = Pair::loaded(T, &["t"]);
    let changes: [&[&str]; 3] = [
        &["ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, a)", "UPDATE t SET id = 1"],
        &["ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL", "INSERT INTO t TABLE t"],
        &["ALTER TABLE t DROP id, ADD k serial PRIMARY KEY", "DELETE FROM t WHERE k = 3"],
    ];
    for statements in changes {
        pair.follows(statements, &["t"]);
    }
}

#[test]
fn a_dropped_column_only_loses_its_not_null_and_a_dropped_table_stays() {
    let pair = Pair::with_own_schema(T.split(';').next().unwrap(), "", &["t"]);
    pair.follows(&["ALTER TABLE t DROP a", "INSERT INTO t VALUES (3, '3')"], &["t"]);
    assert_eq!(pair.target.rows(COLUMNS), ["id|integer|t", "b|text|f", "a|integer|f"]);
    pair.follows(&["DROP TABLE t"], &[]);
    assert_eq!(pair.target.value("SELECT id FROM t"), "3");
}

#[test]
fn a_running_copy_notices_a_new_column_and_a_new_table_at_their_first_row() {
    let pair = Pair::loaded(T, &["t"]);
    let running = pair.rig.start(&["run"]);
    pair.source.sql("UPDATE t SET a = 11 WHERE id = 1");
    pair.target.wait_until("SELECT a = 11 FROM t WHERE id = 1");
    // The table has one shape, then another, in one transaction.
    pair.source.sql(
        "UPDATE t SET a = 12 WHERE id = 1; ALTER TABLE t ADD tax int DEFAULT 21;
         INSERT INTO t VALUES (3, 30)",
    );
    pair.target.wait_until("SELECT sum(tax) = 63 FROM t");
    pair.source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1), (2)");
    pair.rig.ok(&["init", "--table", "late"]);
    pair.source.sql("DELETE FROM late WHERE id = 1");
    pair.target.wait_until("SELECT array_agg(id) = '{2}' FROM late");
    running.stop();
    pair.assert_equal(&["t", "late"]);
}

#[test]
fn partitions_that_are_attached_detached_or_truncated_are_followed() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
                  CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
                  CREATE TABLE high (id int PRIMARY KEY);
                  INSERT INTO low VALUES (1); INSERT INTO high VALUES (11)";
    let pair = Pair::loaded(schema, &["t"]);
    let changes: [&[&str]; 5] = [
        &["ALTER TABLE t ATTACH PARTITION high DEFAULT", "UPDATE t SET id = 12 WHERE id = 11"],
        &["TRUNCATE low", "INSERT INTO t VALUES (1), (2)"],
        &[
            "ALTER TABLE t DETACH PARTITION high",
            "INSERT INTO high VALUES (13)",
            "ALTER TABLE t ATTACH PARTITION high DEFAULT",
        ],
        &["ALTER TABLE t DETACH PARTITION high"],
        &["DROP TABLE low"],
    ];
    for statements in changes {
        pair.follows(statements, &["t"]);
    }
}

#[test]
fn a_table_that_left_the_publication_and_came_back_is_resynced() {
    let pair = Pair::loaded(T, &["t"]);
    let [leave, come_back] =
        ["DROP", "ADD"].map(|it| format!("ALTER PUBLICATION walstep {it} TABLE t"));
    pair.follows(
        &[&leave, "INSERT INTO t VALUES (3, 30)", &come_back, "UPDATE t SET a = 0"],
        &["t"],
    );
    pair.follows(&[&leave, "DELETE FROM t WHERE id = 1"], &[]);
    pair.follows(&[&come_back], &["t"]);
}

#[test]
fn under_all_tables_one_that_was_renamed_swapped_or_made_anew_is_followed() {
    let schema = format!(
        "{T}; CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (7, 7);
                          CREATE PUBLICATION walstep FOR ALL TABLES"
    );
    let pair = Pair::loaded(&schema, &[]);
    let swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u";
    pair.follows(&["UPDATE t SET a = 0", swap, "UPDATE t SET a = 1"], &["t", "u"]);
    // Both are back under their names before the copy looks.
    pair.follows(&[swap, "INSERT INTO t VALUES (8, 8)", swap], &["t", "u"]);
    let (away, back) = ("ALTER TABLE t RENAME TO x", "ALTER TABLE x RENAME TO t");
    pair.follows(&[away, "INSERT INTO x VALUES (9, 9)", back], &["t", "u"]);
    // The new table has the old one's columns and sends no event, so only the catalog tells.
    let empty = T.split(';').next().unwrap();
    pair.follows(&["DROP TABLE t", empty], &["t", "u"]);
    pair.applies(&["INSERT INTO t VALUES (1, 11)"], &["t", "u"]);
    pair.follows(&["ALTER TABLE u RENAME TO v", "DELETE FROM v WHERE id = 1"], &["t", "v"]);
}

#[test]
fn a_table_made_anew_is_resynced_although_only_its_oid_differs() {
    let pair = Pair::loaded(&format!("{T}; CREATE PUBLICATION walstep FOR ALL TABLES"), &[]);
    // It sends no event that could give it away.
    pair.source.each(&["DROP TABLE t", T.split(';').next().unwrap()]);
    pair.catch_up().says(&["public.t needs a resync: another table has its name"]);
    assert_eq!(pair.target.value("SELECT count(*) FROM t"), "0");
    pair.applies(&["INSERT INTO t VALUES (1, 11)"], &["t"]);
}

#[test]
fn a_table_made_anew_outside_a_list_of_tables_is_resynced_once_it_is_added() {
    let pair = Pair::loaded(T, &["t"]);
    pair.source.each(&["DROP TABLE t", &T.replace("10", "11")]);
    pair.rig.ok(&["init", "--table", "t"]);
    assert_eq!(pair.target.value("SELECT sum(a) FROM t"), "30");
    pair.catch_up().says(&["public.t needs a resync: another table has its name"]);
    assert_eq!(pair.target.value("SELECT sum(a) FROM t"), "31");
    pair.applies(&["UPDATE t SET a = a + 1"], &["t"]);
}

#[test]
fn a_row_filter_and_a_column_list_are_copied_and_their_changes_followed() {
    let pair = Pair::loaded(T, &["t"]);
    let set = |clauses: &str| format!("ALTER PUBLICATION walstep SET TABLE t {clauses}");
    if left_out_before(15, &pair.source) {
        assert!(pair.source.session().try_rows(&set("WHERE (id > 1)")).is_err());
        return;
    }
    pair.follows(&[&set("(id, a) WHERE (id > 1)"), "UPDATE t SET id = 5 WHERE id = 1"], &[]);
    pair.applies(&["UPDATE t SET id = 0 WHERE id = 2", "INSERT INTO t VALUES (6, 60, 'x')"], &[]);
    assert_eq!(pair.target.rows("TABLE t ORDER BY id"), ["5|10|", "6|60|"]);
    pair.rig.ok(&["verify"]);
    pair.follows(&[&set("")], &["t"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn ddl_between_a_loads_point_and_its_lock_leaves_the_copy_exact() {
    let schema = format!(
        "{T}; CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1);
         CREATE TABLE two (id int PRIMARY KEY); INSERT INTO two VALUES (2)"
    );
    let pair = Pair::loaded(&schema, &["t", "p"]);
    for ddl in [
        "ALTER TABLE t ALTER a TYPE bigint",
        "ALTER TABLE t ADD tax int DEFAULT 21; INSERT INTO t VALUES (3, 30)",
        "ALTER TABLE t DROP b",
        "TRUNCATE t; INSERT INTO t VALUES (4, 40)",
        "LOCK p; ALTER TABLE p ATTACH PARTITION two DEFAULT",
        "ALTER TABLE p DETACH PARTITION one",
    ] {
        let start = || pair.rig.start(&["snapshot", "--table", "t", "--table", "p"]);
        between_point_and_lock(&pair.source, ddl, start).wait().exits(0);
        println!("during {ddl}");
        pair.follows(&[], &["t", "p"]);
    }
}

#[test]
fn a_load_that_was_killed_is_still_owed_although_its_cause_is_gone() {
    let schema = format!("{T}; CREATE TABLE other (n serial PRIMARY KEY)");
    let pair = Pair::loaded(&schema, &["t", "other"]);
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; LOCK t IN SHARE MODE");
    pair.source.each(&[
        "ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL",
        "UPDATE t SET a = 0",
    ]);
    while_writing(&pair.source, "INSERT INTO other DEFAULT VALUES", || {
        let running = pair.rig.start(&["run"]);
        pair.target.wait_until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted");
        running.kill();
    });
    blocker.sql("COMMIT");
    let as_it_was = "ALTER TABLE t ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT";
    pair.follows(&[as_it_was], &["t", "other"]);
}

#[test]
fn routine_work_on_the_source_causes_no_resync() {
    const WRITTEN: &str = "SELECT xmin FROM t WHERE id = 1";
    let pair = Pair::loaded(T, &["t"]);
    let written = pair.target.value(WRITTEN);
    // A new file alone is no sign of other rows, nor is an altered column alone. Nor is one after
    // the other, with a look in between.
    let routine: [&[&str]; 4] = [
        &["VACUUM ANALYZE t", "CREATE INDEX ON t (b)", "GRANT SELECT ON t TO PUBLIC"],
        &["ALTER TABLE t ALTER b SET DEFAULT 'x', ALTER a SET STATISTICS 10"],
        &["VACUUM FULL t", "CLUSTER t USING t_pkey", "REINDEX TABLE t"],
        &["GRANT SELECT (b) ON t TO PUBLIC", "COMMENT ON TABLE t IS 'x'"],
    ];
    for work in routine {
        pair.applies(&[work, &["UPDATE t SET a = a + 1 WHERE id = 2"]].concat(), &["t"]);
        assert_eq!(pair.target.value(WRITTEN), written, "a row was written anew after {work:?}");
    }
    pair.applies(&["TRUNCATE t", "INSERT INTO t VALUES (3, 30)"], &["t"]);
}

#[test]
fn a_table_that_was_seen_outside_a_publication_of_all_tables_is_resynced() {
    let pair = Pair::loaded(&format!("{T}; CREATE PUBLICATION walstep FOR ALL TABLES"), &[]);
    pair.follows(&["UPDATE t SET a = 0", "ALTER TABLE t SET UNLOGGED", "UPDATE t SET a = 1"], &[]);
    assert_eq!(pair.target.value("SELECT DISTINCT a FROM t"), "0");
    pair.follows(&["ALTER TABLE t SET LOGGED"], &["t"]);
}

#[test]
fn a_table_that_was_unlogged_between_two_looks_is_resynced_but_not_one_that_was_vacuumed() {
    const WRITTEN: &str = "SELECT xmin FROM t WHERE id = 1";
    let pair = Pair::loaded(&format!("{T}; CREATE PUBLICATION walstep FOR ALL TABLES"), &[]);
    let written = pair.target.value(WRITTEN);
    pair.applies(&["VACUUM FULL t", "UPDATE t SET a = 5 WHERE id = 2"], &["t"]);
    assert_eq!(pair.target.value(WRITTEN), written);
    let unseen = ["ALTER TABLE t SET UNLOGGED", "UPDATE t SET a = 1", "ALTER TABLE t SET LOGGED"];
    pair.follows(&unseen, &["t"]);
    pair.applies(&["TRUNCATE t", "INSERT INTO t VALUES (3, 30)"], &["t"]);
}

#[test]
fn a_row_that_enters_a_row_filter_brings_its_large_values() {
    let pair = Pair::loaded(&format!("{T}; ALTER TABLE t ALTER b SET STORAGE EXTERNAL"), &["t"]);
    if pair.source.version() >= 15 {
        pair.source.sql("ALTER PUBLICATION walstep SET TABLE t WHERE (id > 0)");
    }
    pair.follows(&["INSERT INTO t VALUES (-3, 30, repeat('x', 9000))"], &[]);
    // Postgres turns this update into an insert, and still leaves the large value out.
    pair.follows(&["UPDATE t SET id = 3 WHERE id = -3"], &["t"]);
}

#[test]
fn a_running_copy_applies_no_change_to_rows_that_a_rewrite_has_outdated() {
    let pair = Pair::loaded(T, &["t"]);
    let mut running = pair.rig.start(&["run"]);
    pair.source.sql("UPDATE t SET a = 0");
    pair.target.wait_until("SELECT sum(a) = 0 FROM t");
    pair.source.sql("ALTER TABLE t ALTER id TYPE int USING id + 100; UPDATE t SET a = id");
    running.wait_for("the resync", |_| pair.target.value("SELECT sum(a) FROM t") == "203");
    pair.assert_equal(&["t"]);
}
