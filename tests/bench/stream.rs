//! Draining a backlog to stdout against other readers, and to a webhook against a bare client.

use std::fs::{self, File};
use std::process::Command;
use std::thread;
use std::time::Instant;

use crate::peers;
use crate::receiver::{Rows, Server};
use crate::report::Line;
use crate::stage::{
    Backlog, Contender, Source, lifetime, outer_cores, pin_thread, rounds, take_turns,
};
use crate::support::{Running, binary};

/// Where walstep may run.
#[derive(Clone, Copy)]
pub enum Cores {
    All,
    One,
}

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Walstep,
    Recvlogical,
    Ceiling,
    Library,
}

/// `target` is on the ratio to `pg_recvlogical`.
pub fn stdout(backlog: Backlog, batch: u32, cores: Cores, target: Option<f64>) -> Vec<Line> {
    let mut others = vec![(Reader::Recvlogical, "`pg_recvlogical`", target)];
    if let Cores::All = cores {
        peers::install_library();
        others.push((Reader::Ceiling, "the ceiling", None));
        others.push((Reader::Library, "pg-logical-replication", None));
    }
    let source = Source::shop(&[]);
    backlog.write(&source.pg);
    let (end, path) = (source.pg.flushed_lsn(), source.rig.path("rows"));
    let time = |reader: Reader, slot: &str| {
        source.copy_slot(slot);
        if reader == Reader::Ceiling {
            let started = Instant::now();
            peers::count(&source, slot, backlog.rows());
            return started.elapsed().as_secs_f64();
        }
        let output = File::create(&path).unwrap();
        let seconds = lifetime(|| match reader {
            Reader::Recvlogical => source.recvlogical(slot, |command| {
                command.args(["--endpos", &end]).stdout(output);
            }),
            Reader::Library => peers::start_library(&source, slot, backlog.rows(), output),
            _ => drain(&source, slot, cores, |command| {
                command.args(["--sink=stdout", &format!("--batch={batch}")]).stdout(output);
            }),
        });
        Rows::read(File::open(&path).unwrap()).expect(1..=backlog.rows());
        // Or its writing back to disk would fall in the next turn.
        fs::remove_file(&path).unwrap();
        seconds
    };
    let mut readers = Vec::from_iter(others.iter().map(|it| it.0).chain([Reader::Walstep]));
    let mut seconds: [Vec<f64>; 4] = Default::default();
    for round in 0..rounds() {
        readers.reverse();
        for &reader in &readers {
            seconds[reader as usize].push(time(reader, &format!("s{}_{round}", reader as usize)));
        }
    }
    let work = format!("{backlog} to stdout, `--batch {batch}`");
    let line = |(reader, name, target): (Reader, _, _)| {
        let pair = [Reader::Walstep, reader].map(|it| seconds[it as usize].clone());
        Line::rates(work.clone(), (backlog.rows(), "rows/s"), pair, name, target)
    };
    others.into_iter().map(line).collect()
}

pub fn webhook(backlog: Backlog, cores: Cores, target: Option<f64>) -> Vec<Line> {
    let (source, server) = (Source::shop(&[]), Server::start(true));
    backlog.write(&source.pg);
    let mut requests = Vec::new();
    let seconds = take_turns(|turn| {
        let seconds = if turn.who == Contender::Walstep {
            source.copy_slot(&turn.name());
            let sink = |command: &mut Command| _ = command.args(["--sink", &server.url()]);
            lifetime(|| drain(&source, &turn.name(), cores, sink))
        } else {
            let started = Instant::now();
            thread::scope(|scope| {
                scope.spawn(|| {
                    pin_thread(&outer_cores()[0]);
                    server.replay(&requests);
                });
            });
            started.elapsed().as_secs_f64()
        };
        let received = server.take();
        received.rows.expect(1..=backlog.rows());
        requests = received.requests;
        assert_eq!(requests.len() as i64, backlog.transactions, "one request a transaction");
        seconds
    });
    let (work, count) = (format!("{backlog}, one POST each"), backlog.transactions);
    vec![Line::rates(work, (count, "POSTs/s"), seconds, "a bare keep-alive client", target)]
}

fn drain(source: &Source, slot: &str, cores: Cores, adjust: impl FnOnce(&mut Command)) -> Running {
    let args = ["run", "--once", "--slot", slot];
    match cores {
        Cores::All => source.rig.start_with(&args, adjust),
        Cores::One => source.rig.start_program("taskset", &["-c", &outer_cores()[0]], |command| {
            adjust(command.arg(binary()).args(args));
        }),
    }
}
