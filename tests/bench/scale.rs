//! Redis against the file sink, and the CPU of Debezium's format against that of walstep's own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::time::Instant;

use crate::report::{Figure, Line, Target};
use crate::stage::{Backlog, Contender, Source, lifetime, seconds_until, take_turns};
use crate::support::{Redis, Usage};

pub fn redis(backlog: Backlog, target: f64) -> Vec<Line> {
    let Some(redis) = Redis::with("appendonly yes") else { return Vec::new() };
    let source = Source::shop(&[]);
    backlog.write(&source.pg);
    let seconds = take_turns(|turn| {
        let slot = turn.name();
        source.copy_slot(&slot);
        let sink = if turn.who == Contender::Walstep { redis.url() } else { "file:rows".into() };
        let run = ["run", "--once", "--slot", &slot, "--sink", &sink];
        let seconds = lifetime(|| source.rig.start(&run));
        let rows = match turn.who {
            Contender::Walstep => redis.length(&slot) as i64,
            Contender::Other => take_rows(&source),
        };
        assert_eq!(rows, backlog.rows(), "{slot}");
        redis.run("FLUSHALL");
        seconds
    });
    let work = format!("{backlog} to Redis, with `appendonly yes`");
    vec![Line::rates(work, (backlog.rows(), "rows/s"), seconds, "the file sink", Some(target))]
}

pub fn debezium(backlog: Backlog, target: f64) -> Vec<Line> {
    let source = Source::shop(&[]);
    backlog.write(&source.pg);
    let end = source.pg.flushed_lsn();
    let mut session = source.pg.session();
    let cpu = take_turns(|turn| {
        let slot = turn.name();
        source.copy_slot(&slot);
        let format = if turn.who == Contender::Walstep { "debezium" } else { "walstep" };
        let output = File::create(source.rig.path("rows")).unwrap();
        let run = ["run", "--slot", &slot, "--sink=stdout", "--batch=1000", "--format", format];
        let mut run = source.rig.start_with(&run, |command| _ = command.stdout(output));
        let done = format!(
            "SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots
             WHERE slot_name = '{slot}'"
        );
        seconds_until(Instant::now(), || !run.is_running() || session.value(&done) == "t");
        let cpu = Usage::of(run.pid()).expect("walstep runs").cpu;
        run.stop();
        assert_eq!(take_rows(&source), backlog.rows(), "{slot}");
        cpu.as_secs_f64() * 1e6 / backlog.rows() as f64
    });
    let [debezium, own] = cpu.map(|rounds| Figure::new("µs a row", rounds));
    vec![Line {
        work: format!("{backlog} to stdout as `--format debezium`, CPU"),
        walstep: debezium,
        against: Some(("its own format", own)),
        target: Some(Target::AtMost(target)),
    }]
}

/// Counts the lines of the file `rows`, and removes it.
fn take_rows(source: &Source) -> i64 {
    let path = source.rig.path("rows");
    let count = BufReader::new(File::open(&path).unwrap()).split(b'\n').count();
    fs::remove_file(path).unwrap();
    count as i64
}
