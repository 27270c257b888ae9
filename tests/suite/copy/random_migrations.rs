//! A seeded run of random migrations and writes, while walstep runs, is stopped or is killed.
//!
//! Names and types are few, so that one column often looks like another. A round is short, and ends
//! in a comparison, so that a later resync seldom hides a wrong result. `ROUNDS` makes a longer run.

use std::time::Duration;

use super::{LOADED, Pair};
use crate::support::{Rng, Running, Session, variable};

const SCHEMA: &str = "
    CREATE TABLE t0 (id int PRIMARY KEY, c0 int, c1 varchar(8), c2 text);
    CREATE TABLE t1 (LIKE t0 INCLUDING ALL);
    CREATE TABLE t2 (LIKE t0); ALTER TABLE t2 REPLICA IDENTITY FULL;
    CREATE TABLE t3 (LIKE t0 INCLUDING ALL) PARTITION BY RANGE (id);
    CREATE TABLE p0 PARTITION OF t3 FOR VALUES FROM (0) TO (10);
    CREATE PUBLICATION walstep FOR ALL TABLES WITH (publish_via_partition_root)";

const TYPES: [&str; 5] = ["int", "text", "varchar(8)", "varchar(20)", "numeric(9,1)"];

fn tables(source: &mut Session) -> Vec<String> {
    source.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1")
}

/// Each but `id`.
fn columns(source: &mut Session, table: &str) -> Vec<String> {
    source.rows(&format!(
        "SELECT attname FROM pg_attribute
         WHERE attrelid = '{table}'::regclass AND attnum > 1 AND NOT attisdropped ORDER BY attnum"
    ))
}

/// Each value is another, so that one in the wrong column shows.
fn write(rng: &mut Rng, table: &str, columns: &[String]) -> String {
    let id = rng.below(16);
    let some = format!("WHERE id BETWEEN {id} AND {}", id + rng.below(3));
    let values: String = columns.iter().map(|_| format!(", '{}'", rng.below(99_999))).collect();
    match rng.below(10) {
        0..5 => format!("INSERT INTO {table} VALUES ({id}{values})"),
        5..8 if !columns.is_empty() => {
            format!("UPDATE {table} SET {} = '{}' {some}", rng.pick(columns), rng.below(99_999))
        }
        5..9 => format!("UPDATE {table} SET id = {} WHERE id = {id}", rng.below(16)),
        _ => format!("DELETE FROM {table} {some}"),
    }
}

fn migration(rng: &mut Rng, table: &str, columns: &[String]) -> String {
    let any = format!("c{}", rng.below(7));
    let column = if columns.is_empty() { &any } else { rng.pick(columns) };
    let kind = rng.pick(&TYPES);
    let other = format!("t{}", rng.below(6));
    let from = rng.below(8) + 10;
    let bounds = format!("FOR VALUES FROM ({from}) TO ({})", from + 1);
    let action = match rng.below(40) {
        0..4 => format!("ADD {any} {kind}"),
        4..12 => format!("ADD {any} {kind} NOT NULL DEFAULT '{}'", rng.below(999)),
        12..17 => format!("DROP {column}"),
        17..19 => format!("DROP {column}, ADD {column} {kind} DEFAULT '{}'", rng.below(999)),
        19..24 => format!("RENAME {column} TO {any}"),
        24..26 => format!("ALTER {column} TYPE {}", rng.pick(&["text", "varchar(20)"])),
        26 => format!("ALTER {column} TYPE {kind} USING id + 1"),
        27 => format!("ALTER {column} DROP NOT NULL; UPDATE {table} SET {column} = NULL"),
        28 => format!("ALTER {column} SET DEFAULT '{}'", rng.below(999)),
        29 => format!("ADD {any} int DEFAULT (random() * 99)::int"),
        30..32 => format!("RENAME TO {other}"),
        32 => format!(
            "RENAME TO x; ALTER TABLE {other} RENAME TO {table}; ALTER TABLE x RENAME TO {other}"
        ),
        33 => return format!("TRUNCATE {table}"),
        34 => return format!("CREATE TABLE {other} (id int PRIMARY KEY, c0 text)"),
        35 => {
            let anew = format!("CREATE TABLE {table} (id int PRIMARY KEY, c0 int)");
            return format!("DROP TABLE {table}; {anew}");
        }
        36..39 => return format!("CREATE TABLE p{from} PARTITION OF {table} {bounds}"),
        _ => {
            let row = format!("INSERT INTO p{from} (id) VALUES ({from})");
            let attach = format!("ALTER TABLE {table} ATTACH PARTITION p{from} {bounds}");
            return format!(
                "CREATE TABLE p{from} (LIKE {table} INCLUDING DEFAULTS); {row}; {attach}"
            );
        }
    };
    format!("ALTER TABLE {table} {action}")
}

/// Gives the migrations that worked. A statement may fail, and its savepoint is then undone.
fn transaction(rng: &mut Rng, source: &mut Session) -> usize {
    let mut migrations = 0;
    source.sql("BEGIN");
    for _ in 0..rng.range(1..=6) {
        let table = rng.pick(&tables(source)).clone();
        let columns = columns(source, &table);
        let is_migration = rng.one_in(5);
        let statement = if is_migration { migration } else { write }(rng, &table, &columns);
        match source.try_rows(&format!("SAVEPOINT s; {statement}")) {
            Ok(_) => {
                println!("{statement};");
                migrations += usize::from(is_migration);
            }
            Err(_) => source.sql("ROLLBACK TO s"),
        }
    }
    source.sql("COMMIT");
    migrations
}

#[ignore = "runs in make test-long"]
#[test]
fn random_migrations_writes_stops_and_kills_end_with_equal_tables() {
    let mut rng = Rng::from_env(14);
    let pair = Pair::loaded(SCHEMA, &[]);
    let mut source = pair.source.session();
    let mut migrations = 0;
    let mut log = String::new();
    for round in 0..variable("ROUNDS", 24) {
        println!("round {round}");
        let run = ["run", "--batch", *rng.pick(&["1", "3", "1000"])];
        let mut running = None;
        for _ in 0..rng.range(4..=12) {
            migrations += transaction(&mut rng, &mut source);
            // Every third round is a backlog. The pauses only vary where the end falls.
            if round % 3 > 0 {
                std::thread::sleep(Duration::from_millis(rng.range(0..=40) as u64));
                running = match running {
                    None => Some(pair.rig.start(&run)),
                    Some(running) if rng.one_in(4) => {
                        log += &end(running, rng.one_in(2));
                        None
                    }
                    running => running,
                };
            }
        }
        log.extend(running.map(|running| end(running, rng.one_in(2))));
        log += &pair.catch_up().stderr;
        pair.assert_equal(&tables(&mut source).iter().map(String::as_str).collect::<Vec<_>>());
    }
    let resyncs = log.matches("needs a resync").count();
    let in_place = log.matches("altered in place").count();
    println!("{migrations} migrations, {in_place} in place, {resyncs} resyncs");
    assert!(resyncs > 0 && log.contains(LOADED), "nothing needed a resync");
    assert!(in_place > resyncs, "{in_place} in place, and {resyncs} resyncs");
}

fn end(mut running: Running, kill: bool) -> String {
    if kill {
        let done = running.kill();
        assert_eq!(done.code, None, "{}", done.stderr);
        return done.stderr;
    }
    running.wait_for("a start", |it| !it.log().is_empty());
    running.stop().stderr
}
