//! What it costs to compare a large table with its copy, and to mend one of its rows.

use std::thread;
use std::time::Instant;

use crate::migrate::{Stage, bounded};
use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{Contender, lifetime, rounds, take_turns};
use crate::support::Db;
use crate::support::Meter;

const BARE_SCAN: &str = r#"SET max_parallel_workers_per_gather = 0;
    SELECT count(*), sum(hashtextextended(
        ROW(id, product_id, quantity, price, buyer, created_at)::text COLLATE "C", 0))
    FROM purchases"#;

/// `megabits` limits walstep's link to each server. A bare scan sends next to nothing.
pub fn against_a_scan(rows: i64, megabits: Option<f64>, target: f64) -> Vec<Line> {
    let mut stage = vacuumed(rows);
    let mut work = format!("`verify` of {} rows", grouped(rows));
    if let Some(megabits) = megabits {
        let [source, sink] = [&stage.source.pg, &stage.target]
            .map(|pg| Meter::to(pg.port(), Some(megabits * 1e6)).url(pg.url()));
        stage.restart_through(&source, &sink);
        work += &format!(", over links of {megabits} Mbit/s");
    }
    let seconds = take_turns(|turn| match turn.who {
        Contender::Walstep => verify(&stage),
        Contender::Other => bare_scan([&stage.source.pg, &stage.target]),
    });
    vec![Line::rates(work, (rows, "rows/s"), seconds, "a bare scan", Some(target))]
}

pub fn mend_one_row(rows: i64) -> Vec<Line> {
    let stage = vacuumed(rows);
    let mut megabytes = Vec::new();
    let [mending, verifying] = take_turns(|turn| {
        if turn.who == Contender::Other {
            return verify(&stage);
        }
        damage(&stage, rows);
        // Each page that the repair touches is then logged whole.
        let before = stage.target.value("CHECKPOINT; SELECT pg_current_wal_insert_lsn()");
        let seconds = repair(&stage);
        let bytes =
            stage.target.number(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'"));
        megabytes.push(bytes as f64 / f64::from(1 << 20));
        seconds
    });
    assert_eq!(stage.target.digest("purchases"), stage.source.pg.digest("purchases"));
    let work = format!("mending one of {} rows", grouped(rows));
    let wal = bounded(format!("{work}, the target's WAL"), Figure::new("MB", megabytes), 1.0);
    let time = Line {
        work,
        walstep: Figure::new("s", mending),
        against: Some(("`verify`", Figure::new("s", verifying))),
        target: Some(Target::AtMost(1.5)),
    };
    vec![time, wal]
}

pub fn beside_the_stream(rows: i64) -> Vec<Line> {
    let mut stage = vacuumed(rows);
    let mut lines = Vec::new();
    for (what, mends) in [("`verify` of", false), ("mending one of", true)] {
        // A new process, whose peak is not that of the load.
        let [source, sink] = [stage.source.pg.url(), stage.target.url()].map(String::from);
        stage.restart_through(&source, &sink);
        let work = || if mends { repair(&stage) } else { verify(&stage) };
        let round = |_| {
            if mends {
                damage(&stage, rows);
            }
            stage.lags_during(work).0.percentile(99)
        };
        let lags = Figure::new("s", (0..rounds()).map(round));
        let peak = stage.walstep.peak_megabytes();
        let work = format!("{what} {} rows", grouped(rows));
        lines.push(bounded(format!("{work}, p99 lag of another table"), lags, 1.0));
        lines.push(bounded(format!("{work}, peak of `run`"), Figure::new("MB", [peak]), 32.0));
    }
    lines
}

/// `verify` and a repair of `rows`, against the same of a tenth of them.
pub fn growth(rows: i64, bound: f64) -> Vec<Line> {
    let [fewer, more] = [rows / 10, rows].map(|rows| {
        let stage = vacuumed(rows);
        let mend = |_| {
            damage(&stage, rows);
            repair(&stage)
        };
        let verifying = Figure::new("s", (0..rounds()).map(|_| verify(&stage)));
        [verifying, Figure::new("s", (0..rounds()).map(mend))]
    });
    let line = |((what, walstep), fewer)| Line {
        work: format!("{what} {} rows", grouped(rows)),
        walstep,
        against: Some(("a tenth of the rows", fewer)),
        target: Some(Target::AtMost(bound)),
    };
    ["`verify` of", "mending one of"].into_iter().zip(more).zip(fewer).map(line).collect()
}

/// A running copy whose hint bits are set, so that no turn pays for them.
fn vacuumed(rows: i64) -> Stage {
    let stage = Stage::new(rows, 0);
    stage.source.pg.sql("ANALYZE");
    stage.target.each(&["VACUUM FREEZE ANALYZE", "CHECKPOINT"]);
    stage
}

fn verify(stage: &Stage) -> f64 {
    lifetime(|| stage.source.rig.start(&["verify", "--table", "purchases"]))
}

fn repair(stage: &Stage) -> f64 {
    lifetime(|| stage.source.rig.start(&["verify", "--repair", "--table", "purchases"]))
}

fn damage(stage: &Stage, rows: i64) {
    stage.target.sql(&format!("UPDATE purchases SET buyer = 'stray' WHERE id = {}", rows / 2));
}

fn bare_scan(servers: [&Db; 2]) -> f64 {
    let started = Instant::now();
    let [theirs, ours] = thread::scope(|scope| {
        servers.map(|db| scope.spawn(|| db.value(BARE_SCAN))).map(|scan| scan.join().unwrap())
    });
    assert_eq!(theirs, ours);
    started.elapsed().as_secs_f64()
}
