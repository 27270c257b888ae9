//! What a backfill and a reload cost a stream that is in production.

use crate::migrate::{Stage, bounded};
use crate::report::{Figure, Line, grouped};
use crate::stage::{Backlog, Contender, Source, lifetime, rounds, take_turns};

pub fn backfill_rate(rows: i64, target: f64) -> Vec<Line> {
    let source = Source::shop(&[]);
    Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
    source.start_afresh();
    let seconds = take_turns(|turn| {
        let slot = turn.name();
        source.copy_slot(&slot);
        let command: &[&str] = match turn.who {
            Contender::Walstep => &["backfill", "--wait"],
            Contender::Other => &["snapshot"],
        };
        let flags = ["--slot", &slot, "--sink", &format!("file:{slot}")];
        let seconds = lifetime(|| source.rig.start(&[command, &flags].concat()));
        assert_eq!(source.rig.read(&slot).lines().count() as i64, rows);
        std::fs::remove_file(source.rig.path(&slot)).unwrap();
        seconds
    });
    let work = format!("a backfill of {} rows to a file", grouped(rows));
    vec![Line::rates(work, (rows, "rows/s"), seconds, "`snapshot`", Some(target))]
}

pub fn backfill_beside_a_copy(rows: i64) -> Vec<Line> {
    let stage = with_a_file_route(rows);
    let backfill = || lifetime(|| stage.source.rig.start(&["backfill", "--route=file", "--wait"]));
    let lags =
        Figure::new("s", (0..rounds()).map(|_| stage.lags_during(backfill).0.percentile(99)));
    let peak = Figure::new("MB", [stage.walstep.peak_megabytes()]);
    let work = format!("a backfill of {} rows", grouped(rows));
    vec![
        bounded(format!("{work}, p99 lag of another route"), lags, 1.0),
        bounded(format!("{work}, peak of `run`"), peak, 16.0),
    ]
}

pub fn reload() -> Vec<Line> {
    let stage = with_a_file_route(100);
    let round = |round| {
        let rig = &stage.source.rig;
        rig.write("routes.toml", config(&stage, &format!("when = 'seq > -{round}'")));
        stage.lags_during(|| lifetime(|| rig.start(&["reload"]))).0.percentile(100)
    };
    let lags = Figure::new("s", (0..rounds()).map(round));
    vec![bounded("a `reload` of two routes, the longest lag".to_owned(), lags, 1.0)]
}

fn with_a_file_route(rows: i64) -> Stage {
    let mut stage = Stage::new(rows, 0);
    let path = stage.source.rig.write("routes.toml", config(&stage, ""));
    stage.source.rig.ok(&["stop"]);
    stage.source.rig.unset_env("WALSTEP_SINK");
    stage.source.rig.set_env("WALSTEP_CONFIG", path);
    stage.walstep = stage.source.rig.start(&["run"]);
    stage.walstep.wait_for_log("delivering");
    stage
}

/// `more` is a further line of the file's route.
fn config(stage: &Stage, more: &str) -> String {
    let copy = stage.target.url();
    format!(
        "[[route]]\nname = 'default'\nsink = '{copy}'\n\
         [[route]]\nname = 'file'\nsink = 'file:events'\n{more}\n"
    )
}
