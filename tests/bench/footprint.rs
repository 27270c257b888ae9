//! What walstep takes of the machine, with each sink: under one huge transaction, and when idle.

use std::fs::{self, File};
use std::process::Stdio;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::receiver::{Rows, Server};
use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{Backlog, Source, scale, seconds_until, server};
use crate::support::{Pg, Receiver, Running, Usage, free_port};

const SINKS: [&str; 5] = ["stdout", "file", "webhook", "ntfy", "copy"];

/// ntfy takes a request for each row, so it gets only one row in this many.
const NTFY_STEP: i64 = 1000;

/// In 20 s, as a busy Prometheus would.
const SCRAPES: u32 = 4;

/// One transaction of `rows`, and one of ten times as many.
pub fn memory(rows: i64) -> Vec<Line> {
    let [fewer, more] = [rows, rows * 10].map(|rows| {
        let stage = Stage::new();
        Backlog { transactions: 1, rows_each: rows }.write(&stage.source.pg);
        SINKS.map(|sink| stage.deliver(sink, rows))
    });
    let mut lines = Vec::new();
    for ((sink, fewer), more) in SINKS.iter().zip(fewer).zip(more) {
        let work = |rows| format!("one transaction of {} rows to {sink}", grouped(rows));
        lines.push(bounded(format!("{}, peak", work(rows)), "MB", fewer.megabytes, 10.0));
        lines.push(bounded(format!("{}, peak", work(rows * 10)), "MB", more.megabytes, 10.0));
        lines.push(Line {
            work: format!("{}, CPU", work(rows * 10)),
            walstep: Figure::new("s", [more.cpu.as_secs_f64()]),
            against: Some(("a tenth of the rows", Figure::new("s", [fewer.cpu.as_secs_f64()]))),
            target: Some(Target::AtMost(11.0)),
        });
    }
    lines
}

/// With all that watches a stream turned on.
pub fn idle() -> Vec<Line> {
    let stage = Stage::new();
    let watcher = Receiver::ok();
    let ports = SINKS.map(|_| free_port().unwrap());
    let all: [_; SINKS.len()] = std::array::from_fn(|at| {
        let port = ports[at].to_string();
        let url = watcher.url();
        let watch = ["--listen", &port, "--alert", &url, "--ping-url", &url, "--max-delay", "1m"];
        stage.start(SINKS[at], &[&["run"], &watch[..]].concat())
    });
    stage.source.pg.wait_until("SELECT count(*) = 5 FROM pg_replication_slots WHERE active");
    sleep(Duration::from_secs(1));
    let usage = || all.each_ref().map(|it| Usage::of(it.pid()).expect("walstep runs"));
    let (before, time) = (usage(), Duration::from_secs(20).mul_f64(scale()));
    for _ in 0..SCRAPES {
        for port in ports {
            let mut page = ureq::get(format!("http://127.0.0.1:{port}/metrics")).call().unwrap();
            assert!(page.body_mut().read_to_string().unwrap().contains("\nwalstep_healthy 1\n"));
        }
        sleep(time / SCRAPES);
    }
    let after = usage();

    let megabytes = after.iter().map(|it| it.peak_megabytes).fold(0.0, f64::max);
    let cpu = before.iter().zip(after).map(|(before, after)| after.cpu - before.cpu).max().unwrap();
    let work = |what| format!("idle and watched for {time:?}, {what} with the costliest sink");
    vec![
        bounded(work("peak memory"), "MB", megabytes, 10.0),
        bounded(work("CPU"), "ms", cpu.as_secs_f64() * 1e3, 40.0 * scale()),
    ]
}

fn bounded(work: String, unit: &'static str, value: f64, bound: f64) -> Line {
    let (walstep, target) = (Figure::new(unit, [value]), Some(Target::AtMost(bound)));
    Line { work, walstep, against: None, target }
}

struct Cost {
    megabytes: f64,
    cpu: Duration,
}

/// A source with a slot for each sink, named after it.
struct Stage {
    source: Source,
    target: Pg,
    receiver: Server,
}

impl Stage {
    fn new() -> Self {
        let (source, target, receiver) = (Source::shop(&[]), server(&[]), Server::start(false));
        let stage = Self { source, target, receiver };
        SINKS.iter().for_each(|sink| stage.source.copy_slot(sink));
        // With its first load behind it, the copy gets its rows from the stream.
        stage.start("copy", &["run", "--once"]).wait().exits(0);
        stage
    }

    fn start(&self, sink: &str, args: &[&str]) -> Running {
        self.source.rig.start_with(args, |command| {
            command.args(["--slot", sink, "--sink"]);
            match sink {
                "stdout" => command.arg("stdout").stdout(Stdio::piped()),
                "file" => command.arg("file:rows"),
                "webhook" => command.arg(self.receiver.url()),
                "ntfy" => command
                    .arg(format!("ntfy+{}", self.receiver.url()))
                    .args(["--message", "{{ after.buyer }}"])
                    .args(["--when", &format!("after.id % {NTFY_STEP} == 0")]),
                _ => command.arg(self.target.url()),
            };
        })
    }

    fn deliver(&self, sink: &str, rows: i64) -> Cost {
        let (started, mut walstep) = (Instant::now(), self.start(sink, &["run", "--once"]));
        let pipe = (sink == "stdout").then(|| walstep.take_pipe());
        let reader = pipe.map(|pipe| thread::spawn(|| Rows::read(pipe)));
        let mut usage = None;
        seconds_until(started, || {
            usage = Usage::of(walstep.pid()).or(usage);
            !walstep.is_running()
        });
        walstep.wait().exits(0);

        match sink {
            "stdout" => reader.unwrap().join().unwrap().expect(1..=rows),
            "file" => {
                let path = self.source.rig.path("rows");
                Rows::read(File::open(&path).unwrap()).expect(1..=rows);
                fs::remove_file(path).unwrap();
            }
            "webhook" => self.receiver.take().rows.expect(1..=rows),
            "ntfy" => {
                self.receiver.take().rows.expect((1..=rows / NTFY_STEP).map(|n| n * NTFY_STEP))
            }
            _ => assert_eq!(self.target.number("SELECT count(*) FROM purchases"), rows),
        }
        let Usage { peak_megabytes: megabytes, cpu, .. } = usage.expect("walstep has run");
        Cost { megabytes, cpu }
    }
}
