//! What a user has added to a mirror's tables.

use super::{PARTITIONED, Pair};

fn publishing(via_root: bool) -> String {
    format!("ALTER PUBLICATION walstep SET (publish_via_partition_root = {via_root})")
}

#[test]
fn an_index_or_a_constraint_outlasts_an_equal_one_of_the_sources() {
    let keys = |owner: &str| {
        format!(
            "CREATE UNIQUE INDEX {owner}_t ON t (a); CREATE INDEX {owner}_p ON p (a);
             CREATE INDEX {owner}_p1 ON p1 (id, a);
             ALTER TABLE p ADD CONSTRAINT {owner}_key UNIQUE (a, id);
             ALTER TABLE t ADD CONSTRAINT {owner}_link FOREIGN KEY (id) REFERENCES p"
        )
    };
    for via_root in [true, false] {
        let others = "ALTER TABLE p ADD a int; CREATE TABLE t (id int PRIMARY KEY, a int)";
        let pair = Pair::new(&format!("{PARTITIONED}; {others}"), "ALL TABLES");
        pair.source.sql(&publishing(via_root));
        pair.catch_up();
        pair.target.sql(&keys("mine"));
        pair.target.sql(
            "CREATE TABLE own (id int, a int CONSTRAINT mine_to_t REFERENCES t (a),
                               CONSTRAINT mine_to_p FOREIGN KEY (a, id) REFERENCES p (a, id))",
        );
        let valid = |owner: &str| {
            pair.target.number(&format!(
                "SELECT (SELECT count(*) FROM pg_index
                         WHERE indexrelid::regclass::text ~ '^{owner}' AND indisvalid)
                      + (SELECT count(*) FROM pg_constraint
                         WHERE conname ~ '^{owner}_(link|to_.)$' AND conparentid = 0)"
            ))
        };
        for (change, theirs) in [
            ("CREATE INDEX ON p1 (a)", 0),
            ("DROP INDEX p1_a_idx", 0),
            (&keys("theirs"), 5),
            ("CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40)", 5),
            (
                "DROP INDEX theirs_t, theirs_p, theirs_p1; ALTER TABLE p DROP CONSTRAINT theirs_key;
                 ALTER TABLE t DROP CONSTRAINT theirs_link",
                0,
            ),
        ] {
            pair.source.sql(change);
            let log = pair.catch_up().stderr;
            assert!(!log.contains("WARN"), "{via_root}, {change}: {log}");
            assert_eq!([valid("mine"), valid("theirs")], [7, theirs], "{via_root}, {change}");
        }
    }
}

#[test]
fn an_index_on_an_unpublished_table_outlasts_an_equal_one_of_the_sources() {
    let pair = Pair::new(&format!("{PARTITIONED}; CREATE TABLE u (a int)"), "TABLE p");
    pair.catch_up();
    pair.target.sql("CREATE INDEX mine ON u (a)");
    for change in ["CREATE INDEX theirs ON u (a)", "DROP INDEX theirs"] {
        pair.source.sql(change);
        pair.catch_up();
    }
    assert_eq!(
        pair.target.rows("SELECT indexname FROM pg_indexes WHERE tablename = 'u'"),
        ["mine"]
    );
}

#[test]
fn an_index_may_adopt_a_partitions_primary_key_and_outlasts_partitions_of_one_name() {
    let partition = |from: u32| {
        let bounds = format!("FOR VALUES FROM ({from}) TO ({})", from + 10);
        format!("CREATE TABLE new PARTITION OF p (PRIMARY KEY (id)) {bounds}")
    };
    let root = "CREATE TABLE p (id int NOT NULL, a int) PARTITION BY RANGE (id)";
    let pair = Pair::new(&format!("{root}; {}", partition(0)), "ALL TABLES");
    pair.catch_up();
    pair.target.sql("CREATE UNIQUE INDEX adopting ON p (id)");
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT to_regclass('new_pkey')"), "new_pkey");
    pair.target.sql("CREATE INDEX mine ON p (a)");
    for change in [
        "CREATE INDEX theirs ON p (a); CREATE INDEX twin ON p (a)",
        "ALTER TABLE new RENAME TO old; ALTER INDEX new_pkey RENAME TO old_pkey;
         ALTER INDEX new_a_idx RENAME TO first; ALTER INDEX new_a_idx1 RENAME TO second",
        &partition(10),
    ] {
        pair.source.sql(change);
        let log = pair.catch_up().stderr;
        assert!(!log.contains("cannot follow"), "{change}: {log}");
    }
    pair.target.sql("DROP INDEX mine");
    let parts = "SELECT inhrelid::regclass || ' ' || inhparent::regclass FROM pg_inherits
                 WHERE inhparent::regclass::text IN ('theirs', 'twin') ORDER BY 1";
    assert_eq!(pair.target.rows(parts), pair.source.rows(parts));
}

#[test]
fn a_rename_at_the_source_spares_namesakes_and_the_keys_that_point_at_it() {
    let pair = Pair::new(
        &format!(
            "{PARTITIONED}; ALTER TABLE p ADD a int; ALTER TABLE p1 ADD CONSTRAINT k UNIQUE (a, id)"
        ),
        "ALL TABLES",
    );
    pair.catch_up();
    pair.target.sql(
        "CREATE SCHEMA mine; CREATE TABLE mine.p1 (id int PRIMARY KEY);
         CREATE TABLE link (id int, a int, CONSTRAINT k FOREIGN KEY (a, id) REFERENCES p1 (a, id))",
    );
    pair.target.sql("CREATE TABLE own (id int CONSTRAINT wanted PRIMARY KEY)");
    pair.source.sql(
        "ALTER TABLE p1 RENAME TO low; ALTER TABLE low RENAME CONSTRAINT k TO renamed;
         ALTER TABLE low ADD CONSTRAINT wanted UNIQUE (id, a);
         ALTER TABLE p ADD UNIQUE (a, id)",
    );
    let log = pair.catch_up().stderr;
    assert!(!log.contains("WARN"), "{log}");
    assert_eq!(
        pair.target.number("SELECT count(*) FROM pg_index WHERE indrelid = 'own'::regclass"),
        1
    );
    let own = "SELECT conname FROM pg_constraint
               WHERE conrelid::regclass::text IN ('mine.p1', 'link') AND contype <> 'n' ORDER BY 1";
    assert_eq!(pair.target.rows(own), ["k", "p1_pkey"]);
}

#[test]
fn a_plain_copys_primary_key_takes_the_sources_name() {
    let mut pair = Pair::new("CREATE TABLE t (id int CONSTRAINT named PRIMARY KEY)", "ALL TABLES");
    pair.rig.set_env("WALSTEP_MIRROR", "false");
    pair.catch_up();
    pair.rig.set_env("WALSTEP_MIRROR", "true");
    pair.follows(&["INSERT INTO t VALUES (1)"]);
}

const OWN_BRANCH: &str = "CREATE TABLE own PARTITION OF p FOR VALUES FROM (100) TO (200)
        PARTITION BY RANGE (id);
    CREATE TABLE own_leaf PARTITION OF own DEFAULT; INSERT INTO own VALUES (100)";

#[test]
fn a_partition_is_detached_with_its_rows_whatever_the_source_does_to_its_table() {
    let pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.catch_up();
    for change in [
        "INSERT INTO p VALUES (2)",
        "ALTER TABLE p ADD drawn float DEFAULT random()",
        "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (150) TO (160); INSERT INTO p VALUES (150)",
        "DROP TABLE p3",
        &format!("{}; ALTER TABLE p ALTER drawn TYPE text USING 'a'", publishing(false)),
        "INSERT INTO p VALUES (3)",
        &publishing(true),
        "DROP TABLE p",
    ] {
        // Its bounds are taken while the source has p3.
        let end = if change == "DROP TABLE p3" { "(101)" } else { "(200)" };
        pair.target.sql(&OWN_BRANCH.replace("(200)", end));
        pair.source.sql(change);
        let log = pair.catch_up().stderr;
        assert!(log.contains("the mirror detaches the table public.own\n"), "{change}: {log}");
        assert_eq!(pair.target.rows("SELECT id FROM own"), ["100"], "{change}");
        pair.assert_same_rows();
        pair.target.sql("DROP TABLE own");
        pair.assert_same_schema();
    }
}

#[test]
fn a_partition_that_cannot_be_detached_keeps_its_rows_and_holds_up_nothing() {
    let pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.catch_up();
    pair.target.sql(&format!(
        "{OWN_BRANCH}; CREATE TABLE link (id int REFERENCES p); INSERT INTO link VALUES (100)"
    ));
    pair.source.sql(
        "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40); INSERT INTO p VALUES (2), (30)",
    );
    let log = pair.catch_up().stderr;
    assert!(log.contains("the mirror cannot follow the table public.own"), "{log}");
    assert_eq!(pair.target.rows("SELECT id FROM p ORDER BY id"), ["1", "2", "11", "30", "100"]);
    pair.catch_up();
    pair.target.sql("DROP TABLE link");
    pair.catch_up();
    pair.assert_same_rows();
    assert_eq!(pair.target.rows("SELECT id FROM own"), ["100"]);
}

#[test]
fn a_partition_that_is_renamed_and_dropped_between_two_comparisons_is_no_users() {
    let pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.target.sql("CREATE TABLE own ()");
    pair.catch_up();
    let mut holder = pair.target.session();
    holder.sql("BEGIN; LOCK own");
    pair.source.sql("ALTER TABLE p1 RENAME TO low");
    let mut running = pair.rig.start(&["run", "--once"]);
    running.wait_for_log("public.p1 is now public.low");
    drop(running);
    holder.sql("DROP TABLE own; COMMIT");
    pair.follows(&["DROP TABLE low"]);
}

#[test]
fn a_partitioned_table_keeps_its_own_partitions() {
    let pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.target.sql(
        "CREATE TABLE own (id int) PARTITION BY LIST (id);
         CREATE TABLE own_leaf PARTITION OF own DEFAULT; INSERT INTO own VALUES (100)",
    );
    pair.catch_up();
    pair.target.sql("ALTER TABLE own_leaf ALTER id SET DEFAULT 1");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT id FROM own"), ["100"]);
}

#[test]
fn a_plain_copy_that_is_partitioned_otherwise_has_all_its_rows_as_a_mirror() {
    let flat = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";
    let mut pair = Pair::new(&format!("{PARTITIONED}; {flat}"), "ALL TABLES");
    for table in ["p", "t"] {
        pair.target.sql(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY RANGE (id);
             CREATE TABLE own_{table} PARTITION OF {table} DEFAULT"
        ));
    }
    pair.rig.set_env("WALSTEP_MIRROR", "false");
    pair.catch_up();
    pair.rig.set_env("WALSTEP_MIRROR", "true");
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.catch_up();
    pair.assert_same_rows();
    assert_eq!(pair.target.rows("SELECT id FROM own_p ORDER BY id"), ["1", "11"]);
}

#[test]
fn a_plain_copys_partition_is_the_sources_under_a_former_name_or_else_the_users() {
    let mut pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.target.sql(&format!("{PARTITIONED}; TRUNCATE p"));
    pair.rig.set_env("WALSTEP_MIRROR", "false");
    pair.catch_up();
    pair.target.sql(OWN_BRANCH);
    pair.source.sql("ALTER TABLE p1 RENAME TO low; ALTER TABLE p2 RENAME TO high");
    pair.rig.set_env("WALSTEP_MIRROR", "true");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT id FROM own"), ["100"]);
    pair.target.sql("DROP TABLE own");
    pair.assert_same_schema();
    pair.assert_same_rows();
}

#[test]
fn an_inheritance_child_keeps_its_rows_when_its_parent_is_made_anew() {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t);
         INSERT INTO t VALUES (1); INSERT INTO child VALUES (2)",
        "ALL TABLES",
    );
    pair.catch_up();
    pair.target.sql("CREATE TABLE own () INHERITS (t, child); INSERT INTO own VALUES (100)");
    pair.source.sql("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (id * 2) STORED");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT id FROM own"), ["100"]);
    pair.target.sql("DROP TABLE own");
    pair.assert_same_schema();
    pair.assert_same_rows();
}
