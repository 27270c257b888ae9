//! What routes save the source and cost walstep, and a `pipe:` handler against a webhook.

use std::fs::{self, File};
use std::time::Instant;

use crate::receiver::{Rows, Server};
use crate::report::{Figure, Line, Target};
use crate::stage::{Backlog, Contender, Source, lifetime, seconds_until, take_turns};
use crate::support::{Running, Usage};

/// Keeps each line, so that the rows can be counted, and answers it.
const HANDLER: &str =
    r#"pipe:perl -e 'open F, ">rows"; $| = 1; while (<>) { print F; print "ok\n" }'"#;

/// Each of `count` routes gets its share of the rows.
fn filter(index: i64, count: i64) -> String {
    format!("(after.id - 1) % {count} == {index}")
}

fn start_routes(source: &Source, slot: &str, sinks: &[String]) -> Running {
    let route = |(sink, index): (&String, i64)| {
        let when = filter(index, sinks.len() as i64);
        format!("[[route]]\nname = 'r{index}'\nsink = '{sink}'\nwhen = '{when}'\n")
    };
    source.rig.write("walstep.toml", sinks.iter().zip(0..).map(route).collect::<String>());
    source.copy_slot(slot);
    source.rig.start(&["run", "--slot", slot, "--config", "walstep.toml"])
}

/// Waits until the slots whose names start so have reached `end`.
fn await_slots(source: &Source, prefix: &str, end: &str) {
    let mut session = source.pg.session();
    let query = format!(
        "SELECT bool_and(confirmed_flush_lsn >= '{end}') FROM pg_replication_slots
         WHERE starts_with(slot_name, '{prefix}')"
    );
    seconds_until(Instant::now(), || session.value(&query) == "t");
}

pub fn source_cpu(backlog: Backlog) -> Vec<Line> {
    const COUNT: i64 = 8;
    let source = Source::shop(&[("max_wal_senders", "20")]);
    backlog.write(&source.pg);
    let end = source.pg.flushed_lsn();
    let files: Vec<_> = (0..COUNT).map(|index| format!("file:rows{index}")).collect();
    let seconds = take_turns(|turn| {
        let running: Vec<Running> = match turn.who {
            Contender::Walstep => vec![start_routes(&source, &turn.name(), &files)],
            Contender::Other => Vec::from_iter(files.iter().zip(0..).map(|(file, index)| {
                let slot = format!("{}_{index}", turn.name());
                source.copy_slot(&slot);
                let when = filter(index, COUNT);
                source.rig.start(&["run", "--slot", &slot, "--sink", file, "--when", &when])
            })),
        };
        await_slots(&source, &turn.name(), &end);
        let senders = source.pg.rows("SELECT active_pid FROM pg_replication_slots WHERE active");
        assert_eq!(senders.len(), running.len());
        let cpu = |pid: &String| Usage::of(pid.parse().unwrap()).unwrap().cpu.as_secs_f64();
        let seconds: f64 = senders.iter().map(cpu).sum();
        running.into_iter().for_each(|walstep| drop(walstep.stop()));
        for index in 0..COUNT {
            let path = source.rig.path(&format!("rows{index}"));
            let share = (index + 1..=backlog.rows()).step_by(COUNT as usize);
            Rows::read(File::open(&path).unwrap()).expect(share);
            fs::remove_file(path).unwrap();
        }
        seconds
    });
    let [routes, slots] = seconds.map(|all| Figure::new("s", all));
    vec![Line {
        work: format!("the source's CPU for {backlog}, to {COUNT} filtered routes"),
        walstep: routes,
        against: Some(("a slot for each", slots)),
        target: Some(Target::AtMost(0.25)),
    }]
}

pub fn memory(backlog: Backlog) -> Vec<Line> {
    const COUNT: usize = 20;
    let (source, server) = (Source::shop(&[]), Server::start(false));
    backlog.write(&source.pg);
    let end = source.pg.flushed_lsn();
    let sink = |index: usize| match index % 2 {
        0 => format!("file:rows{index}"),
        _ => server.url(),
    };
    let walstep = start_routes(&source, "routes", &Vec::from_iter((0..COUNT).map(sink)));
    await_slots(&source, "routes", &end);
    let share = (1..=backlog.rows()).step_by(COUNT);
    Rows::read(File::open(source.rig.path("rows0")).unwrap()).expect(share);
    vec![Line {
        work: format!("{backlog} to {COUNT} filtered routes, files and webhooks, peak"),
        walstep: Figure::new("MB", [walstep.peak_megabytes()]),
        against: None,
        target: Some(Target::AtMost(20.0)),
    }]
}

pub fn pipe(backlog: Backlog) -> Vec<Line> {
    let (source, server) = (Source::shop(&[]), Server::start(false));
    backlog.write(&source.pg);
    let seconds = take_turns(|turn| {
        let slot = turn.name();
        source.copy_slot(&slot);
        let drain = |sink: &str| {
            lifetime(|| source.rig.start(&["run", "--once", "--slot", &slot, "--sink", sink]))
        };
        let (seconds, rows) = match turn.who {
            Contender::Walstep => {
                (drain(HANDLER), Rows::read(File::open(source.rig.path("rows")).unwrap()))
            }
            Contender::Other => (drain(&server.url()), server.take().rows),
        };
        rows.expect(1..=backlog.rows());
        seconds
    });
    let work = format!("{backlog} to a `pipe:` handler that writes them to a file");
    let count = (backlog.transactions, "transactions/s");
    vec![Line::rates(work, count, seconds, "the webhook", Some(1.0))]
}
