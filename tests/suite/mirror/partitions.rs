//! A mirror's partitions that are published one by one, and the parts of partitioned indexes.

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
fn the_parts_of_indexes_follow_whatever_frees_or_takes_their_names() {
    let indexes =
        "ALTER TABLE p ADD v int; CREATE INDEX a ON p (v); CREATE INDEX b ON p (v) WHERE v > 0";
    let pair = Pair::new(&format!("{PARTITIONED}; {indexes}"), "ALL TABLES");
    pair.catch_up();
    for change in [
        "DROP INDEX a; CREATE INDEX c ON p (v) WHERE v > 5; CREATE INDEX a ON p (v)",
        "ALTER INDEX a RENAME TO z; ALTER INDEX p1_v_idx2 RENAME TO spare;
         ALTER INDEX p21_v_idx2 RENAME TO p1_v_idx2",
        "ALTER TABLE p1 RENAME TO old; ALTER INDEX p1_v_idx RENAME TO old_v_idx;
         ALTER INDEX p1_pkey RENAME TO old_pkey;
         CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (30) TO (40); INSERT INTO p VALUES (30)",
        "CREATE UNIQUE INDEX u ON p (v, id)",
        "CREATE TABLE p4 (id int PRIMARY KEY, v int, UNIQUE (v, id));
         ALTER TABLE p ATTACH PARTITION p4 FOR VALUES FROM (40) TO (50)",
        "CREATE INDEX leaf ON old (v)",
        "DROP INDEX z; CREATE INDEX z ON p (v)",
    ] {
        let done = pair.follows(&[change]);
        assert!(!done.stderr.contains("WARN"), "{change}: {}", done.stderr);
    }
}

#[test]
fn a_part_of_an_index_becomes_a_partitions_replica_identity_and_its_order() {
    let pair = Pair::new(&format!("{PARTITIONED}; CREATE UNIQUE INDEX u ON p (id)"), "ALL TABLES");
    pair.catch_up();
    pair.follows(&["CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40);
         ALTER TABLE p3 REPLICA IDENTITY USING INDEX p3_id_idx, CLUSTER ON p3_pkey"]);
    pair.follows(&["ALTER TABLE p3 REPLICA IDENTITY DEFAULT, SET WITHOUT CLUSTER"]);
}

#[test]
fn a_tree_follows_its_roots_new_name_and_a_detached_partition_leaves_it() {
    let pair = published_by_leaves("TABLE p");
    pair.follows(&["ALTER TABLE p RENAME TO q; CREATE INDEX ON q (id DESC)"]);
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
    pair.follows(&["CREATE INDEX ON p (id DESC); ALTER TABLE p ADD UNIQUE (id)"]);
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
