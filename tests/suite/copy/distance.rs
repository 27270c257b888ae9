//! Across a real network, round trips decide everything. These tests count them, and time nothing.

use std::time::Duration;

use super::Pair;
use crate::support::{Distance, Pg, Rig};

const FEW: usize = 20;
const MANY: usize = 120;

fn names(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("t{number}")).collect()
}

fn for_each(count: usize, statement: &str) -> Vec<String> {
    names(count).iter().map(|name| statement.replace("@", name)).collect()
}

/// Those of one `run --once`, to the source and the copy together.
fn round_trips(pair: &Pair, flags: &[&str]) -> usize {
    let [source, target] =
        [&pair.source, &pair.target].map(|pg| Distance::to(pg.port(), Duration::from_millis(2)));
    let urls = [source.url(pair.source.url()), target.url(pair.target.url())];
    pair.rig.ok(&[&["run", "--once", "--source", &urls[0], "--sink", &urls[1]], flags].concat());
    source.take_round_trips() + target.take_round_trips()
}

#[track_caller]
fn assert_less_than(each: usize, what: &str, [few, many]: [usize; 2]) {
    assert!(many < few + each * (MANY - FEW), "{what}: {few} round trips, and then {many}");
}

#[ignore = "runs in make test-long"]
#[test]
fn loading_and_following_more_small_tables_takes_less_than_a_round_trip_for_each() {
    let create = "CREATE TABLE @ (id int PRIMARY KEY, note text);";
    for (makes_tables, flags) in [(false, &[][..]), (true, &[]), (false, &["--mirror"])] {
        let counts = [FEW, MANY].map(|count| {
            let schema = for_each(count, create).concat();
            let rows = for_each(count, r"INSERT INTO @ VALUES (1, E'it''s\t\\N\n'), (2, NULL);");
            let all = "CREATE PUBLICATION walstep FOR ALL TABLES";
            let pair = Pair::new(&format!("{schema} {} {all}", rows.concat()), &[]);
            if makes_tables {
                pair.target.sql(&schema);
            }
            let load = round_trips(&pair, flags);
            let changes = for_each(count, "UPDATE @ SET id = 3 WHERE id = 2");
            pair.source.each(&Vec::from_iter(changes.iter().map(String::as_str)));
            let stream = round_trips(&pair, flags);
            pair.assert_equal(&Vec::from_iter(names(count).iter().map(String::as_str)));
            let keys = "SELECT count(*) FROM pg_constraint WHERE conname ~ '^t[0-9]+_pkey'";
            assert_eq!(pair.target.number(keys), count as i64);
            (load, stream)
        });
        // Before 16, each run of pg_dump locks the tables one by one.
        let each = if flags.is_empty() { 1 } else { 6 };
        assert_less_than(each, &format!("a load with {flags:?}"), counts.map(|it| it.0));
        assert_less_than(1, &format!("the stream with {flags:?}"), counts.map(|it| it.1));
    }
}

#[test]
fn one_of_many_small_tables_that_is_refused_is_named_and_a_large_value_is_not_in_the_way() {
    let schema = for_each(FEW, "CREATE TABLE @ (id int PRIMARY KEY, note text);").concat();
    let rows = "INSERT INTO t7 VALUES (1, 'no');
                INSERT INTO t9 VALUES (1, 'a'), (2, repeat('b', 2000000)), (3, 'c');";
    let pair =
        Pair::new(&format!("{schema} {rows} CREATE PUBLICATION walstep FOR ALL TABLES"), &[]);
    pair.target.sql(&format!("{schema} ALTER TABLE t7 ADD CONSTRAINT picky CHECK (note <> 'no')"));
    pair.rig.run(&["run", "--once"]).exits(1).says(&["cannot load public.t7", "picky"]);
    pair.target.sql("ALTER TABLE t7 DROP CONSTRAINT picky");
    pair.follows(&[], &["t7", "t9"]);
}

#[test]
fn what_was_read_of_a_neighbouring_table_does_not_outlive_its_migration() {
    let source = Pg::start();
    let create = "CREATE TABLE @ (a int PRIMARY KEY, b int); ALTER TABLE @ REPLICA IDENTITY FULL;";
    let rig = Rig::follow(&source, &for_each(3, create).concat(), &["t1", "t2", "t3"]);
    // This one has begun before the catalog is read, and commits after it.
    let mut migration = source.session();
    migration.sql("BEGIN; ALTER TABLE t3 DROP CONSTRAINT t3_pkey, ADD PRIMARY KEY (b)");
    source.sql("INSERT INTO t1 VALUES (1, 2); INSERT INTO t2 VALUES (1, 2)");
    let mut running = rig.start(&["run"]);
    running.wait_for_events(2);
    migration.sql("INSERT INTO t3 VALUES (1, 2); COMMIT");
    assert_eq!(running.wait_for_events(3)[2]["key"], serde_json::json!({"b": 2}));
}

#[test]
fn finding_one_rejected_row_in_a_backlog_reads_no_table_again_for_each_transaction() {
    let schema = for_each(FEW, "CREATE TABLE @ (id int PRIMARY KEY, note text);").concat();
    let pair = Pair::loaded(&format!("{schema} CREATE PUBLICATION walstep FOR ALL TABLES"), &[]);
    let [clean, rejected] = [0, 1].map(|exit| {
        let inserts = for_each(FEW, &format!("INSERT INTO @ VALUES ({exit})"));
        pair.source.each(&Vec::from_iter(inserts.iter().map(String::as_str)));
        pair.target.sql(&format!("DELETE FROM t1 WHERE {exit} = 1"));
        pair.source.sql("UPDATE t1 SET note = 'x' WHERE id = 0");
        let source = Distance::to(pair.source.port(), Duration::from_millis(2));
        pair.rig.run(&["run", "--once", "--source", &source.url(pair.source.url())]).exits(exit);
        source.take_round_trips()
    });
    assert!(rejected < clean + 2 * FEW, "{clean} round trips, and with the rejection {rejected}");
}
