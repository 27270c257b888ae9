//! Draining a backlog to stdout against `pg_recvlogical`, and to a webhook against a bare client.

use std::fs::{self, File};
use std::process::Command;
use std::time::Instant;

use crate::receiver::{Rows, Server};
use crate::report::Line;
use crate::stage::{Backlog, Contender, Source, lifetime, take_turns};
use crate::support::{Running, binary};

/// Where walstep may run.
#[derive(Clone, Copy)]
pub enum Cores {
    All,
    One,
}

pub fn stdout(backlog: Backlog, batch: u32, cores: Cores, target: Option<f64>) -> Vec<Line> {
    let source = Source::shop(&[]);
    backlog.write(&source.pg);
    let (end, path) = (source.pg.flushed_lsn(), source.rig.path("rows"));
    let seconds = take_turns(|turn| {
        let (slot, output) = (turn.name(), File::create(&path).unwrap());
        source.copy_slot(&slot);
        let seconds = lifetime(|| match turn.who {
            Contender::Walstep => drain(&source, &slot, cores, |command| {
                command.args(["--sink=stdout", &format!("--batch={batch}")]).stdout(output);
            }),
            Contender::Other => source.recvlogical(&slot, |command| {
                command.args(["--endpos", &end]).stdout(output);
            }),
        });
        Rows::read(File::open(&path).unwrap()).expect(1..=backlog.rows());
        // Or its writing back to disk would fall in the next turn.
        fs::remove_file(&path).unwrap();
        seconds
    });
    let work = format!("{backlog} to stdout, `--batch {batch}`");
    vec![Line::rates(work, (backlog.rows(), "rows/s"), seconds, "`pg_recvlogical`", target)]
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
            server.replay(&requests);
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
        Cores::One => source.rig.start_program("taskset", &["-c", &first_core()], |command| {
            adjust(command.arg(binary()).args(args));
        }),
    }
}

/// In a container, core 0 may not be ours.
fn first_core() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let list = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
    list.chars().take_while(char::is_ascii_digit).collect()
}
