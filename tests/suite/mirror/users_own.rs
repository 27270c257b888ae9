//! What a user has added to a mirror's tables.

use super::{PARTITIONED, Pair};

#[test]
fn an_index_or_a_constraint_outlasts_an_equal_one_of_the_sources() {
    let schema = format!(
        "{PARTITIONED}; ALTER TABLE p ADD a int; CREATE TABLE t (id int PRIMARY KEY, a int)"
    );
    let pair = Pair::new(&schema, "ALL TABLES");
    pair.catch_up();
    let keys = |owner: &str| {
        format!(
            "CREATE INDEX {owner}_t ON t (a); CREATE INDEX {owner}_p ON p (a);
             CREATE INDEX {owner}_p1 ON p1 (id, a);
             ALTER TABLE p ADD CONSTRAINT {owner}_key UNIQUE (a, id);
             ALTER TABLE t ADD CONSTRAINT {owner}_link FOREIGN KEY (id) REFERENCES p"
        )
    };
    pair.target.sql(&keys("mine"));
    let valid = |owner: &str| {
        pair.target.number(&format!(
            "SELECT (SELECT count(*) FROM pg_index WHERE indexrelid::regclass::text ~ '^{owner}' AND indisvalid)
                  + (SELECT count(*) FROM pg_constraint WHERE conname = '{owner}_link')"
        ))
    };
    for (change, theirs) in [
        ("CREATE INDEX leaf ON p1 (a)", 0),
        ("DROP INDEX leaf", 0),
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
        assert!(!log.contains("WARN"), "{change}: {log}");
        assert_eq!([valid("mine"), valid("theirs")], [5, theirs], "{change}");
    }
}

#[test]
fn a_plain_copys_primary_key_takes_the_sources_name() {
    let mut pair = Pair::new("CREATE TABLE t (id int CONSTRAINT named PRIMARY KEY)", "ALL TABLES");
    pair.rig.set_env("WALSTEP_MIRROR", "false");
    pair.catch_up();
    pair.rig.set_env("WALSTEP_MIRROR", "true");
    pair.follows(&["INSERT INTO t VALUES (1)"]);
}
