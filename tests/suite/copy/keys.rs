//! A comparison is right for any key, and between servers that differ.

use super::Pair;
use super::damage::{self, Damage, ROWS, SCHEMA, TABLES, reported};
use crate::support::{Db, Pg, PostgresOptions, Rig, left_out, left_out_before, oldest_and_newest};

/// `difference` runs on the copy's empty tables.
fn every_key_is_compared_and_mended(source: Pg, target: Pg, difference: &str) {
    let pair = Pair::of(source, target, &format!("{SCHEMA}; {}", damage::rows()), &TABLES);
    pair.target.sql(&format!("{SCHEMA}; {difference}"));
    pair.catch_up();
    pair.rig.ok(&["verify"]).prints(&["7 tables equal"]);
    // The first and last rows, those around a chunk's end, and those beyond either end.
    pair.finds_and_mends(&TABLES.map(|table| Damage {
        table,
        missing: vec![1, 64, 151, 203],
        extra: if table == "keyless" { vec![0, 9, 9] } else { vec![0, ROWS + 41] },
        changed: vec![65, 149, ROWS],
    }));
}

#[test]
fn every_key_is_compared_and_mended_from_the_oldest_postgres_to_another_collation_in_the_newest() {
    let Some([source, target]) = oldest_and_newest() else { return };
    if target.value("SELECT to_regcollation('\"und-x-icu\"')").is_empty() {
        return left_out("this Postgres was built without ICU");
    }
    let linguistic = r#"ALTER TABLE by_name ALTER name TYPE text COLLATE "und-x-icu";
                        ALTER TABLE by_label ALTER label TYPE text COLLATE "und-x-icu""#;
    every_key_is_compared_and_mended(source, target, linguistic);
}

#[ignore = "runs in make test-long"]
#[test]
fn every_key_is_compared_and_mended_between_two_encodings() {
    let initdb = vec!["--encoding=LATIN1".into()];
    let source = Pg::with_options(PostgresOptions { initdb, ..PostgresOptions::default() });
    assert_eq!(source.value("SHOW server_encoding"), "LATIN1");
    every_key_is_compared_and_mended(source, Pg::start(), "");
}

#[test]
fn only_published_rows_and_columns_are_compared_by_a_role_that_may_read_no_more() {
    let (source, target) = (Pg::start(), Pg::start());
    if left_out_before(15, &source) {
        return;
    }
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, pad text, secret text) WITH (fillfactor = 10);
         INSERT INTO t SELECT id, rpad('', 500, 'x'), 'secret' FROM generate_series(1, 400) id;
         ANALYZE t; CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT (id, pad) ON t TO reader;
         CREATE PUBLICATION walstep FOR TABLE t (id, pad) WHERE (id % 2 = 0)",
    );
    let reader = Db::at(source.url().replace("//postgres", "//reader"));
    assert!(reader.session().try_rows("SELECT ctid FROM t").is_err());
    let pair =
        Pair { rig: Rig::new(&reader).with_env("WALSTEP_SINK", target.url()), source, target };
    pair.rig.ok(&["init"]);
    pair.catch_up();
    pair.rig.ok(&["verify"]).prints(&["1 table equal (200 rows)"]);
    pair.target.sql(
        "DELETE FROM t WHERE id = 2; UPDATE t SET pad = '' WHERE id = 400;
         INSERT INTO t VALUES (3, rpad('', 500, 'x'))",
    );
    assert_eq!(reported(&pair.rig.run(&["verify"]).exits(1)), [("t".into(), [1, 1, 1])]);
    assert_eq!(pair.written_by(&["t"], || pair.rig.ok(&["verify", "--repair"])), [[2, 400]]);
    let published = "(SELECT id, pad FROM t WHERE id % 2 = 0)";
    assert_eq!(pair.target.digest("t"), pair.source.digest(published));
}
