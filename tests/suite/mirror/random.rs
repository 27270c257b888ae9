//! Seeded runs of random DDL and writes, while a mirror's walstep runs, is stopped or is killed.
//!
//! The judge shares no code with walstep. It compares each table's rows by their digest, and the
//! mirror's schema with what a plain restore of the source's gives on the same server. Names are
//! few, so that one object often takes the place of another. `SEED` is the first seed, and `SEEDS`
//! how many to run.

use std::process::Command;
use std::time::Duration;

use super::dump;
use crate::support::{Db, Pg, Rig, Rng, Running, Session, oldest_and_newest, sandbox, variable};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('m0', 'm1');
    CREATE TABLE t0 (id int PRIMARY KEY, c0 int, c1 varchar(8), c2 mood);
    CREATE TABLE t1 (id serial PRIMARY KEY, c0 int REFERENCES t0 ON DELETE SET NULL, c1 text);
    CREATE TABLE t2 (id int, c0 text); ALTER TABLE t2 REPLICA IDENTITY FULL;
    CREATE TABLE t3 (id int PRIMARY KEY, c0 int) PARTITION BY RANGE (id);
    CREATE TABLE t4 PARTITION OF t3 FOR VALUES FROM (0) TO (6);
    CREATE TABLE t5 PARTITION OF t3 FOR VALUES FROM (6) TO (12);
    CREATE VIEW v0 AS SELECT id FROM t0;
    INSERT INTO t0 SELECT n, n, n, 'm0' FROM generate_series(0, 7) n;
    INSERT INTO t3 SELECT n, n FROM generate_series(3, 8) n;
    CREATE PUBLICATION walstep FOR ALL TABLES WITH (publish_via_partition_root)";

const TYPES: [&str; 6] = ["int", "bigint", "text", "varchar(8)", "varchar(20)", "mood"];
const TABLES: &str = "SELECT relname FROM pg_class
    WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace ORDER BY 1";

/// A table that exists, with each of its columns but `id`, and that column's type.
struct Table {
    name: String,
    columns: Vec<(String, String)>,
}

impl Table {
    fn pick(rng: &mut Rng, source: &mut Session) -> Self {
        let name = rng.pick(&source.rows(TABLES)).clone();
        let columns = source.rows(&format!(
            "SELECT attname, atttypid::regtype FROM pg_attribute WHERE attrelid = '{name}'::regclass
             AND attnum > 0 AND attname <> 'id' AND attgenerated = '' AND NOT attisdropped ORDER BY attnum"
        ));
        let split = |row: &String| row.split_once('|').map(|(a, b)| (a.to_owned(), b.to_owned()));
        Table { name, columns: columns.iter().filter_map(split).collect() }
    }
}

/// Most values are new, so that one in the wrong place shows.
fn value(rng: &mut Rng, kind: &str) -> String {
    match kind {
        _ if rng.one_in(8) => "NULL".into(),
        "mood" => format!("(enum_range(NULL::mood))[{}]", rng.range(1..=3)),
        _ => {
            let limit = *rng.pick(&[12, 99_999]);
            format!("'{}'", rng.below(limit))
        }
    }
}

fn write(rng: &mut Rng, Table { name, columns }: &Table) -> String {
    let id = rng.below(18);
    let some = format!("WHERE id BETWEEN {id} AND {}", id + rng.below(3));
    match rng.below(10) {
        0..5 => {
            let names: String = columns.iter().map(|(name, _)| format!(", {name}")).collect();
            let values: String =
                columns.iter().map(|(_, it)| format!(", {}", value(rng, it))).collect();
            format!("INSERT INTO {name} (id{names}) VALUES ({id}{values})")
        }
        5..8 if !columns.is_empty() => {
            let (column, kind) = rng.pick(columns);
            format!("UPDATE {name} SET {column} = {} {some}", value(rng, kind))
        }
        5..9 => format!("UPDATE {name} SET id = {} WHERE id = {id}", rng.below(18)),
        _ => format!("DELETE FROM {name} {some}"),
    }
}

fn migration(rng: &mut Rng, Table { name: table, columns }: &Table) -> String {
    let any = format!("c{}", rng.below(5));
    let column = if columns.is_empty() { &any } else { &rng.pick(columns).0 };
    let kind = rng.pick(&TYPES);
    let other = format!("t{}", rng.below(9));
    let [rule, view, label, new_label] =
        ["r", "v", "m", "m"].map(|it| format!("{it}{}", rng.below(4)));
    let from = rng.below(3) * 6;
    let bounds = format!("FOR VALUES FROM ({from}) TO ({})", from + 6);
    let alter = |action: String| format!("ALTER TABLE {table} {action}");
    match rng.below(44) {
        0..2 => alter(format!("ADD {any} {kind}")),
        2..4 => alter(format!("ADD {any} int NOT NULL DEFAULT {}", rng.below(999))),
        4 => alter(format!("ADD {any} int GENERATED ALWAYS AS (id * 2) STORED")),
        5..7 => alter(format!("DROP {column} CASCADE")),
        7..9 => alter(format!("RENAME {column} TO {any}")),
        9 => alter(format!("ALTER {column} TYPE text")),
        10 => alter(format!("ALTER {column} TYPE bigint USING id + 1")),
        11 => alter(format!("ALTER {column} {} NOT NULL", rng.pick(&["SET", "DROP"]))),
        12 => alter(format!("ALTER {column} SET DEFAULT '{}'", rng.below(999))),
        13 => alter(format!("ADD CONSTRAINT {rule} CHECK ({column}::varchar NOT IN ('1', '2'))")),
        14 => alter(format!("ADD CONSTRAINT {rule} UNIQUE (id, {column})")),
        15 => alter(format!("ADD CONSTRAINT {rule} FOREIGN KEY ({column}) REFERENCES {other}")),
        16..18 => alter(format!("DROP CONSTRAINT {rule}")),
        18..20 => {
            format!("CREATE {} INDEX i{rule} ON {table} ({column})", rng.pick(&["", "UNIQUE"]))
        }
        20 => format!("DROP INDEX i{rule}"),
        21 => format!("ALTER INDEX i{rule} RENAME TO ir{}", rng.below(4)),
        22..24 => format!(
            "DROP VIEW IF EXISTS {view} CASCADE; CREATE VIEW {view} AS SELECT id, {column} FROM {table}"
        ),
        24 => format!("CREATE VIEW {view} AS TABLE v{}", rng.below(4)),
        25 => format!("ALTER TYPE mood ADD VALUE '{label}'"),
        26 => format!("ALTER TYPE mood RENAME VALUE '{label}' TO '{new_label}'"),
        27 => alter(format!("{} ROW LEVEL SECURITY", rng.pick(&["ENABLE", "ENABLE", "DISABLE"]))),
        28..30 => format!(
            "DROP POLICY IF EXISTS {rule} ON {table}; CREATE POLICY {rule} ON {table} AS {} USING ({column} IS NULL)",
            rng.pick(&["PERMISSIVE", "RESTRICTIVE"])
        ),
        30 => format!("GRANT SELECT {} ON {table} TO reader", rng.pick(&["", "(id)"])),
        31 => format!("REVOKE ALL ON {table} FROM reader; COMMENT ON TABLE {table} IS '{rule}'"),
        32..34 => alter(format!("RENAME TO {other}")),
        34 => alter(format!(
            "RENAME TO x; ALTER TABLE {other} RENAME TO {table}; ALTER TABLE x RENAME TO {other}"
        )),
        35 => {
            alter(format!("RENAME TO {other}; CREATE TABLE {table} (id int PRIMARY KEY, c0 int)"))
        }
        36 => format!("TRUNCATE {table} CASCADE"),
        37 => format!(
            "DROP TABLE {table} CASCADE; CREATE TABLE IF NOT EXISTS t0 (id int PRIMARY KEY)"
        ),
        38 => format!("CREATE TABLE {other} (id serial PRIMARY KEY, c0 {kind})"),
        39 => format!("CREATE TABLE {other} (id int PRIMARY KEY, c0 int) PARTITION BY RANGE (id)"),
        40 => format!("CREATE TABLE {other} PARTITION OF {table} {bounds}"),
        41 => format!("ALTER TABLE {other} ATTACH PARTITION {table} {bounds}"),
        _ => format!("ALTER TABLE {other} DETACH PARTITION {table}"),
    }
}

/// A statement that fails is undone, and a migration that fails gives way to another.
fn transaction(rng: &mut Rng, source: &mut Session) {
    source.sql("BEGIN");
    for _ in 0..rng.range(1..=5) {
        let is_migration = rng.one_in(3);
        for _ in 0..3 {
            let table = Table::pick(rng, source);
            let statement = if is_migration { migration } else { write }(rng, &table);
            if source.try_rows(&format!("SAVEPOINT s; {statement}; RELEASE s")).is_ok() {
                println!("{statement};");
                break;
            }
            source.sql("ROLLBACK TO s");
        }
    }
    source.sql("COMMIT");
    println!("COMMIT;");
}

fn end(mut running: Running, kill: bool) {
    running.wait_for("a start", |it| !it.log().is_empty());
    let done = if kill { running.kill() } else { running.stop() };
    assert!(!kill || done.code.is_none(), "{}", done.stderr);
    println!("{}-- {}", done.stderr, if kill { "killed" } else { "stopped" });
}

fn run_seed(seed: u64, old: &Pg, new: &Pg) {
    println!("SEED={seed}");
    let rng = &mut Rng::new(seed);
    let [source, mirror] = [old, new].map(|pg| pg.create_database(&format!("seed_{seed}")));
    source.sql(SCHEMA);
    let rig = Rig::new(&source)
        .with_env("WALSTEP_SINK", mirror.url())
        .with_env("WALSTEP_MIRROR", "true")
        .with_programs_of(new);
    rig.ok(&["init"]);
    // Every other run has its first load amid the migrations.
    if rng.one_in(2) {
        rig.ok(&["run", "--once"]);
    }
    let session = &mut source.session();
    for _round in 0..2 {
        let run = ["run", "--batch", *rng.pick(&["1", "3", "1000"])];
        let is_backlog = rng.one_in(3);
        let mut running = None;
        for _ in 0..rng.range(6..=14) {
            transaction(rng, session);
            if is_backlog {
                continue;
            }
            // The pauses only vary where the end falls.
            std::thread::sleep(Duration::from_millis(rng.range(0..=300) as u64));
            match running.take() {
                None => running = Some(rig.start(&run)),
                Some(walstep) if rng.one_in(5) => end(walstep, rng.one_in(2)),
                walstep => running = walstep,
            }
        }
        running.into_iter().for_each(|walstep| end(walstep, rng.one_in(2)));
        println!("{}-- caught up", rig.ok(&["run", "--once"]).stderr);
        judge(&source, &mirror, new);
    }
    rig.ok(&["drop", "--yes"]);
    for pg in [old, new] {
        pg.sql(&format!("DROP DATABASE seed_{seed} WITH (FORCE)"));
    }
}

fn judge(source: &Db, mirror: &Db, new: &Pg) {
    for table in source.rows(TABLES) {
        assert_eq!(mirror.digest(&table), source.digest(&table), "the rows of {table}");
    }
    let restored = new.create_database("restored");
    let mut restore = Command::new("sh");
    let script = "\"$0\" -s --quote-all-identifiers --no-publications \"$2\" | \"$1\" -qX -v ON_ERROR_STOP=1 \"$3\"";
    restore.args(["-c", script]).args(["pg_dump", "psql"].map(|it| new.server.program(it)));
    restore.args([source.url(), restored.url()]);
    sandbox::output(restore).unwrap();
    let mut dumps = [&restored, mirror].map(|db| dump(new, db));
    // Before 18 a NOT NULL has no name, so whichever one the target has chosen is right.
    if source.version() < 18 {
        dumps.iter_mut().flatten().for_each(remove_name_of_not_null);
    }
    let [wanted, held] = dumps;
    let lacking: Vec<_> = wanted.iter().filter(|line| !held.contains(line)).collect();
    let extra: Vec<_> = held.iter().filter(|line| !wanted.contains(line)).collect();
    assert!(wanted == held, "the mirror lacks {lacking:#?}\nand has {extra:#?}");
    new.sql("DROP DATABASE restored");
}

fn remove_name_of_not_null(line: &mut String) {
    if let (Some(start), Some(end)) = (line.find(" CONSTRAINT "), line.find(" NOT NULL"))
        && line.get(start..end).is_some_and(|named| named.split(' ').count() == 3)
    {
        line.replace_range(start..end, "");
    }
}

fn run_seeds(old: &Pg, new: &Pg, first: u64) {
    [old, new].into_iter().for_each(|pg| pg.sql("CREATE ROLE reader"));
    let first = variable("SEED", first);
    (first..first + variable("SEEDS", 2)).for_each(|seed| run_seed(seed, old, new));
}

#[ignore = "runs in make test-long"]
#[test]
fn random_ddl_writes_stops_and_kills_end_with_the_sources_rows_and_schema() {
    run_seeds(&Pg::start(), &Pg::start(), 1);
}

#[ignore = "runs in make test-long"]
#[test]
fn random_ddl_ends_the_same_from_the_oldest_postgres_to_the_newest() {
    let Some([old, new]) = oldest_and_newest() else { return };
    run_seeds(&old, &new, 3);
}
