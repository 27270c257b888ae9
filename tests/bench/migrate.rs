//! What a migration or a load of a large table costs the copy's other tables.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{Backlog, Source, lifetime, rounds, seconds_until, server};
use crate::support::{Db, Pg, Running};

const PACE: Duration = Duration::from_millis(10);
const BEATS: &str =
    "CREATE TABLE beats (id serial PRIMARY KEY, at timestamptz DEFAULT clock_timestamp())";
const REPUBLISH: &str =
    "ALTER PUBLICATION bench DROP TABLE purchases; ALTER PUBLICATION bench ADD TABLE purchases";
/// The server decodes each row that this writes, although it sends none of them.
const REWRITE: &str = "ALTER TABLE purchases ALTER product_id TYPE int USING product_id + 1";

/// The longest that a change of either table waits while a column with a default is added.
pub fn add_column(rows: i64) -> Vec<Line> {
    let stage = Stage::new(rows, 0);
    let round = |round| {
        let lags = stage.lags_during(|| {
            stage.await_effect(
                &format!("ALTER TABLE purchases ADD c{round} int NOT NULL DEFAULT 7"),
                round,
            )
        });
        lags.0.percentile(100).max(lags.1)
    };
    let work =
        format!("`ADD COLUMN … DEFAULT` on {} rows, the longest lag of any table", grouped(rows));
    vec![bounded(work, Figure::new("s", (0..rounds()).map(round)), 1.0)]
}

pub fn resync(rows: i64) -> Vec<Line> {
    let stage = Stage::new(rows, 0);
    let mut marks = 0..;
    let line = |(what, cause)| {
        let round = |mark| stage.lags_during(|| stage.await_effect(cause, mark)).0.percentile(99);
        let work = format!("{what} of {} rows, p99 lag of another table", grouped(rows));
        bounded(work, Figure::new("s", marks.by_ref().take(rounds()).map(round)), 2.0)
    };
    [("a resync", REPUBLISH), ("a rewrite and then a resync", REWRITE)].map(line).into()
}

pub fn memory(rows: i64) -> Vec<Line> {
    let stage = Stage::new(rows, 3);
    let work = format!("four loads of {} rows at once, peak", grouped(rows));
    vec![bounded(work, Figure::new("MB", [stage.walstep.peak_megabytes()]), 32.0)]
}

/// What a mirror's work on its schema costs the rows, in a database of many tables.
pub fn mirror_tables(tables: i64) -> Vec<Line> {
    let stage = Stage::mirror(100, tables);
    let Stage { source, .. } = &stage;
    let round = |round| {
        let migration = format!(
            "CREATE INDEX ON t1 (buyer); ALTER TABLE t2 ADD c{round} int NOT NULL DEFAULT 7;
             CREATE TABLE hits_{round} PARTITION OF hits FOR VALUES IN ({round}); INSERT INTO hits VALUES ({round});
             CREATE TABLE new_{round} (id int PRIMARY KEY)"
        );
        stage.lags_during(|| stage.await_agreement(|| source.pg.sql(&migration))).0.percentile(100)
    };
    let lags = Figure::new("s", (0..rounds()).map(round));
    let pg_dump = source.pg.server.program("pg_dump");
    let dump = |_| {
        lifetime(|| source.rig.start_program(&pg_dump, &["--schema-only", source.pg.url()], |_| {}))
    };
    vec![Line {
        work: format!(
            "migrations in a mirror of {} tables, the longest lag of another table",
            grouped(tables)
        ),
        walstep: lags,
        against: Some(("one schema dump", Figure::new("s", (0..rounds()).map(dump)))),
        target: Some(Target::AtMost(1.0)),
    }]
}

pub fn mirror_index(rows: i64) -> Vec<Line> {
    let stage = Stage::mirror(rows, 0);
    let index = || {
        stage.source.pg.sql("CREATE INDEX ON purchases (md5(buyer))");
        // Its own table is written to while the mirror builds it.
        for _ in 0..10 {
            stage.source.pg.sql("UPDATE purchases SET quantity = quantity + 1 WHERE id = 1");
            sleep(PACE * 20);
        }
    };
    let round = |_| stage.lags_during(|| stage.await_agreement(index)).0.percentile(99);
    let work = format!("a mirror's index on {} rows, p99 lag of another table", grouped(rows));
    vec![bounded(work, Figure::new("s", (0..rounds()).map(round)), 2.0)]
}

pub fn mirror_memory(tables: i64) -> Vec<Line> {
    let stage = Stage::mirror(100, tables);
    stage.await_agreement(|| stage.source.pg.sql("CREATE INDEX ON t1 (buyer)"));
    let work =
        format!("a mirror of {} tables through its load and a migration, peak", grouped(tables));
    vec![bounded(work, Figure::new("MB", [stage.walstep.peak_megabytes()]), 100.0)]
}

pub fn bounded(work: String, walstep: Figure, bound: f64) -> Line {
    Line { work, walstep, against: None, target: Some(Target::AtMost(bound)) }
}

pub struct Stage {
    pub walstep: Running,
    pub target: Pg,
    pub source: Source,
}

impl Stage {
    /// A running copy of `purchases`, of as many further `clones` of it, and of `beats`.
    pub fn new(rows: i64, clones: usize) -> Self {
        let source = Source::shop(&[]);
        Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
        source.pg.sql(&format!("{BEATS}; ALTER PUBLICATION bench ADD TABLE beats"));
        for clone in 0..clones {
            source.pg.sql(&format!(
                "CREATE TABLE clone{clone} AS TABLE purchases; ALTER PUBLICATION bench ADD TABLE clone{clone}"
            ));
        }
        source.start_afresh();
        Stage::start(source, &[], "SELECT FROM pg_class WHERE relname = 'beats'")
    }

    /// A running mirror of `purchases`, of `beats`, and of as many small `tables`.
    fn mirror(rows: i64, tables: i64) -> Self {
        let mut source = Source::shop(&[]);
        Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
        source.pg.sql(&format!(
            "{BEATS}; DROP PUBLICATION bench;
             CREATE PUBLICATION bench FOR ALL TABLES WITH (publish_via_partition_root);
             CREATE TABLE hits (id int PRIMARY KEY) PARTITION BY LIST (id)"
        ));
        source.pg.sql(&format!(
            "DO $$ BEGIN FOR n IN 1..{tables} LOOP
                 EXECUTE format('CREATE TABLE t%s (LIKE purchases INCLUDING ALL);
                                 INSERT INTO t%1$s SELECT * FROM purchases LIMIT 10', n);
                 COMMIT;
             END LOOP; END $$"
        ));
        source.start_afresh();
        source.rig = source.rig.with_programs_of(&source.pg);
        let stage =
            Stage::start(source, &["--mirror"], "SELECT FROM pg_class WHERE relname = 'beats'");
        stage.await_agreement(|| {});
        stage
    }

    /// Starts walstep, and waits until `look` finds a row in the copy.
    fn start(mut source: Source, flags: &[&str], look: &str) -> Self {
        let target = server(&[("track_commit_timestamp", "on")]);
        source.rig.set_env("WALSTEP_SLOT", "bench");
        source.rig.set_env("WALSTEP_SINK", target.url());
        let walstep = source.rig.start(&[&["run"], flags].concat());
        await_row(&target, look);
        Stage { walstep, target, source }
    }

    /// Replaces a plain copy's process with one that reaches the servers by these URLs.
    pub fn restart_through(&mut self, source: &str, sink: &str) {
        let rig = &mut self.source.rig;
        rig.ok(&["stop"]);
        rig.set_env("WALSTEP_SOURCE", source);
        rig.set_env("WALSTEP_SINK", sink);
        self.walstep = rig.start(&["run"]);
        let beat = self.source.pg.value("INSERT INTO beats DEFAULT VALUES RETURNING id");
        await_row(&self.target, &format!("SELECT FROM beats WHERE id = {beat}"));
    }

    /// Runs `work`, and gives the seconds until the mirror has found its schema equal to the source's.
    fn await_agreement(&self, work: impl FnOnce()) -> f64 {
        let before = self.target.value("SELECT xmin FROM walstep.mirror");
        work();
        await_row(
            &self.target,
            &format!("SELECT FROM walstep.mirror WHERE xmin::text <> '{before}'"),
        )
    }

    /// Commits a migration and then a mark, and gives the seconds until the copy shows the mark.
    fn await_effect(&self, migration: &str, round: usize) -> f64 {
        self.source.pg.sql(migration);
        self.source.pg.sql(&format!("UPDATE purchases SET buyer = 'mark {round}' WHERE id = 1"));
        await_row(
            &self.target,
            &format!("SELECT FROM purchases WHERE id = 1 AND buyer = 'mark {round}'"),
        )
    }

    /// Writes beats during `work` and for a second after it. Gives their lags, and its result.
    pub fn lags_during(&self, work: impl FnOnce() -> f64) -> (Figure, f64) {
        self.source.pg.sql("DELETE FROM beats");
        let done = AtomicBool::new(false);
        let result = thread::scope(|scope| {
            scope.spawn(|| {
                let mut session = self.source.pg.session();
                while !done.load(SeqCst) {
                    session.sql("INSERT INTO beats DEFAULT VALUES");
                    sleep(PACE);
                }
            });
            let result = work();
            sleep(Duration::from_secs(1));
            done.store(true, SeqCst);
            result
        });
        let last = self.source.pg.value("SELECT max(id) FROM beats");
        await_row(&self.target, &format!("SELECT FROM beats WHERE id = {last}"));
        let lags = self
            .target
            .rows("SELECT extract(epoch FROM pg_xact_commit_timestamp(xmin) - at) FROM beats");
        (Figure::new("s", lags.iter().map(|lag| lag.parse().unwrap())), result)
    }
}

fn await_row(db: &Db, query: &str) -> f64 {
    let mut session = db.session();
    seconds_until(Instant::now(), || !session.rows(query).is_empty())
}
