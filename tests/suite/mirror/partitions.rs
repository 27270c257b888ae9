//! A mirror of partitions that are published one by one, so that no record covers their parents.

use super::{PARTITIONED, Pair};

#[test]
fn a_partition_may_take_the_bounds_of_one_that_the_source_has_dropped_or_renamed() {
    let pair = Pair::new(PARTITIONED, "ALL TABLES");
    pair.source.sql("ALTER PUBLICATION walstep SET (publish_via_partition_root = false)");
    pair.catch_up();
    for change in [
        "DROP TABLE p1; CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)",
        "ALTER TABLE p2 RENAME TO high",
        "CREATE SCHEMA s; ALTER TABLE high SET SCHEMA s",
        "DROP TABLE s.high; CREATE TABLE flat PARTITION OF p FOR VALUES FROM (10) TO (30)",
    ] {
        let done = pair.follows(&["DELETE FROM p", change, "INSERT INTO p VALUES (2), (12)"]);
        assert!(!done.stderr.contains("WARN"), "{change}: {}", done.stderr);
    }
}
