//! A mirror's partitions that are published one by one.

use super::{PARTITIONED, Pair};

/// No record covers the tables above the leaves.
fn published_by_leaves(published: &str) -> Pair {
    let pair = Pair::new(PARTITIONED, published);
    pair.source.sql("ALTER PUBLICATION walstep SET (publish_via_partition_root = false)");
    pair.catch_up();
    pair
}

#[test]
fn a_partition_may_take_the_bounds_of_one_that_the_source_has_dropped_or_renamed() {
    let pair = published_by_leaves("ALL TABLES");
    for change in [
        "DROP TABLE p1; CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)",
        "ALTER TABLE p2 RENAME TO high",
        "CREATE SCHEMA s; ALTER TABLE high SET SCHEMA s;
         CREATE TABLE p22 PARTITION OF s.high FOR VALUES FROM (20) TO (30)",
        "DROP TABLE p22; ALTER TABLE p ADD note text",
        "DROP TABLE s.high; CREATE TABLE flat PARTITION OF p FOR VALUES FROM (10) TO (30)",
    ] {
        let done = pair.follows(&["DELETE FROM p", change, "INSERT INTO p VALUES (2), (12)"]);
        assert!(!done.stderr.contains("WARN"), "{change}: {}", done.stderr);
    }
}

#[test]
fn a_new_partitions_indexes_get_the_sources_names_in_whatever_order_they_were_made() {
    let pair = Pair::new(
        &format!(
            "{PARTITIONED}; CREATE INDEX c ON p (id DESC); CREATE INDEX b ON p (id DESC);
             CREATE INDEX a ON p (id) WHERE id > 5"
        ),
        "ALL TABLES",
    );
    pair.catch_up();
    pair.follows(&[
        "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (50) PARTITION BY RANGE (id);
                    CREATE TABLE p31 PARTITION OF p3 DEFAULT",
    ]);
}

#[test]
fn a_tree_follows_its_roots_new_name_and_a_detached_partition_leaves_it() {
    let pair = published_by_leaves("TABLE p");
    pair.follows(&["ALTER TABLE p RENAME TO q"]);
    pair.source.sql(
        "ALTER TABLE q DETACH PARTITION p1; CREATE TABLE low PARTITION OF q FOR VALUES FROM (0) TO (10);
         INSERT INTO q VALUES (2)",
    );
    pair.catch_up();
    pair.assert_same_schema();
    assert_eq!(pair.target.rows("SELECT id FROM q ORDER BY id"), ["2", "11"]);
    assert_eq!(pair.target.rows("SELECT id FROM p1"), ["1"]);
}

#[test]
fn a_detached_branch_gives_up_its_old_rows_when_it_returns_to_a_published_root() {
    let pair = published_by_leaves("TABLE p");
    pair.follows(&["ALTER TABLE p DETACH PARTITION p2"]);
    pair.follows(&[
        "UPDATE p2 SET id = 12; ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (30)",
        "ALTER PUBLICATION walstep SET (publish_via_partition_root)",
    ]);
}

#[test]
fn a_tree_is_not_made_anew_while_a_partition_that_is_not_published_holds_rows() {
    let pair = published_by_leaves("TABLE p2");
    pair.target.sql("INSERT INTO p1 VALUES (5)");
    pair.source.sql("ALTER TABLE p RENAME TO q");
    let log = pair.rig.run(&["run", "--once"]).stderr;
    assert!(log.contains("it holds rows that walstep does not follow, in public.p1"), "{log}");
    assert_eq!(pair.target.rows("SELECT id FROM p1"), ["5"]);
}

#[test]
fn a_tree_that_is_published_no_longer_keeps_its_rows_when_its_root_is_renamed() {
    let pair = published_by_leaves("TABLE p");
    pair.source.sql("CREATE TABLE u (id int PRIMARY KEY); ALTER PUBLICATION walstep SET TABLE u");
    pair.catch_up();
    pair.source.sql("ALTER TABLE p RENAME TO q");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT id FROM p ORDER BY id"), ["1", "11"]);
}
