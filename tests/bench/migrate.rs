//! What a migration or a load of a large table costs the copy's other tables.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{Backlog, Source, rounds, seconds_until, server};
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

pub fn reload(rows: i64) -> Vec<Line> {
    let stage = Stage::new(rows, 0);
    let mut marks = 0..;
    let line = |(what, cause)| {
        let round = |mark| stage.lags_during(|| stage.await_effect(cause, mark)).0.percentile(99);
        let work = format!("{what} of {} rows, p99 lag of another table", grouped(rows));
        bounded(work, Figure::new("s", marks.by_ref().take(rounds()).map(round)), 2.0)
    };
    [("a reload", REPUBLISH), ("a rewrite and then a reload", REWRITE)].map(line).into()
}

pub fn memory(rows: i64) -> Vec<Line> {
    let stage = Stage::new(rows, 3);
    let work = format!("four loads of {} rows at once, peak", grouped(rows));
    vec![bounded(work, Figure::new("MB", [stage.walstep.peak_megabytes()]), 32.0)]
}

fn bounded(work: String, walstep: Figure, bound: f64) -> Line {
    Line { work, walstep, against: None, target: Some(Target::AtMost(bound)) }
}

struct Stage {
    walstep: Running,
    target: Pg,
    source: Source,
}

impl Stage {
    /// A running copy of `purchases`, of as many further `clones` of it, and of `beats`.
    fn new(rows: i64, clones: usize) -> Self {
        let source = Source::shop(&[]);
        Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
        source.pg.sql(&format!("{BEATS}; ALTER PUBLICATION bench ADD TABLE beats"));
        for clone in 0..clones {
            source.pg.sql(&format!(
                "CREATE TABLE clone{clone} AS TABLE purchases; ALTER PUBLICATION bench ADD TABLE clone{clone}"
            ));
        }
        source.start_afresh();
        let target = server(&[]);
        let walstep = source.rig.start(&["run", "--slot", "bench", "--sink", target.url()]);
        await_row(&target, "SELECT FROM pg_class WHERE relname = 'beats'");
        // The copy's own column says when each beat arrived.
        target.sql("ALTER TABLE beats ADD arrived timestamptz DEFAULT clock_timestamp()");
        Stage { walstep, target, source }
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
    fn lags_during(&self, work: impl FnOnce() -> f64) -> (Figure, f64) {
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
        let lags = self.target.rows("SELECT extract(epoch FROM arrived - at) FROM beats");
        (Figure::new("s", lags.iter().map(|lag| lag.parse().unwrap())), result)
    }
}

fn await_row(db: &Db, query: &str) -> f64 {
    let mut session = db.session();
    seconds_until(Instant::now(), || !session.rows(query).is_empty())
}
