//! What the rows of the benchmark share: servers, backlogs, slots, turns and the clock.

use std::fmt;
use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::report::grouped;
use crate::support::{Pg, Rig, Running, SHOP, sandbox, variable};

/// No contender takes this long.
const LIMIT: Duration = Duration::from_secs(900);

pub fn rounds() -> usize {
    variable("ROUNDS", 3)
}

pub fn scale() -> f64 {
    variable("SCALE", 1.0)
}

pub fn scaled(count: i64) -> i64 {
    (count as f64 * scale()).ceil() as i64
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Walstep,
    Other,
}

/// One contender in one round. Its name is that of its slot, and of its target database.
#[derive(Clone, Copy)]
pub struct Turn {
    pub who: Contender,
    round: usize,
}

impl Turn {
    /// The contenders swap places each round, so that neither always follows the other.
    pub fn all() -> impl Iterator<Item = Self> {
        use Contender::{Other, Walstep};
        let pairs = [[Walstep, Other], [Other, Walstep]].into_iter().cycle();
        (0..rounds()).zip(pairs).flat_map(|(round, pair)| pair.map(|who| Self { who, round }))
    }

    pub fn name(self) -> String {
        format!("{}_{}", ["walstep", "other"][self.who as usize], self.round)
    }
}

/// Takes every turn, and gives walstep's results and the other's.
pub fn take_turns<T>(mut run: impl FnMut(Turn) -> T) -> [Vec<T>; 2] {
    let mut results = [Vec::new(), Vec::new()];
    for turn in Turn::all() {
        results[turn.who as usize].push(run(turn));
    }
    results
}

/// Seconds from `started` until a condition holds. It is looked at too seldom to slow the work.
pub fn seconds_until(started: Instant, mut holds: impl FnMut() -> bool) -> f64 {
    while !holds() {
        assert!(started.elapsed() < LIMIT, "a contender has not finished in {LIMIT:?}");
        sleep(Duration::from_millis(5).max(started.elapsed() / 200));
    }
    started.elapsed().as_secs_f64()
}

/// Seconds from starting a process until its good exit.
pub fn lifetime(start: impl FnOnce() -> Running) -> f64 {
    let (started, mut process) = (Instant::now(), start());
    let seconds = seconds_until(started, || !process.is_running());
    process.wait().exits(0);
    seconds
}

/// The first and the last core that this process may use. In a container, core 0 may not be ours.
pub fn outer_cores() -> [String; 2] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let list =
        status.split_once("Cpus_allowed_list:").unwrap().1.split_whitespace().next().unwrap();
    let cores = Vec::from_iter(list.split(['-', ',']));
    [cores[0].to_owned(), cores[cores.len() - 1].to_owned()]
}

pub fn pin_thread(core: &str) {
    let thread = fs::read_link("/proc/thread-self").unwrap();
    let mut taskset = Command::new("taskset");
    taskset.args(["--pid", "--cpu-list", core]).arg(thread.file_name().unwrap());
    sandbox::output(taskset).unwrap();
}

/// A durable server that does no work of its own accord while a contender runs.
pub fn server(settings: &[(&str, &str)]) -> Pg {
    let usual = [
        ("fsync", "on"),
        ("shared_buffers", "256MB"),
        ("autovacuum", "off"),
        ("max_wal_size", "16GB"),
        ("checkpoint_timeout", "1h"),
        ("max_replication_slots", "100"),
        // By default a subscription's worker may wait 5 s for its start.
        ("wal_retrieve_retry_interval", "20ms"),
    ];
    Pg::with(&[&usual, settings].concat())
}

/// A source whose tables are in the publication `bench`, and a user to run contenders as.
pub struct Source {
    pub rig: Rig,
    pub pg: Pg,
}

impl Source {
    /// With the table `purchases`.
    pub fn shop(settings: &[(&str, &str)]) -> Self {
        let pg = server(settings);
        let rig = Rig::new(&pg).with_env("WALSTEP_PUBLICATION", "bench");
        pg.sql(SHOP);
        rig.ok(&["init", "--slot", "bench", "--table", "purchases"]);
        Self { rig, pg }
    }

    /// Makes the rows older than the slot, and sets their hint bits for all turns alike.
    pub fn start_afresh(&self) {
        self.pg.each(&["VACUUM FREEZE", "CHECKPOINT", "SELECT pg_drop_replication_slot('bench')"]);
        self.rig.ok(&["init", "--slot", "bench"]);
    }

    pub fn copy_slot(&self, name: &str) {
        self.pg.sql(&format!("SELECT pg_copy_logical_replication_slot('bench', '{name}')"));
    }

    /// Starts `pg_recvlogical` on a slot, with pgoutput and with no syncing of its output.
    pub fn recvlogical(&self, slot: &str, adjust: impl FnOnce(&mut Command)) -> Running {
        let program = self.pg.server.program("pg_recvlogical");
        let args = ["--start", "--no-loop", "--fsync-interval=0", "--file=-", "--slot", slot];
        self.rig.start_program(program, &args, |command| {
            command.args(["--option=proto_version=1", "--option=publication_names=bench"]);
            adjust(command.args(["--dbname", self.pg.url()]));
        })
    }
}

/// Purchases with the ids from 1 up, in transactions of equal size.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub transactions: i64,
    pub rows_each: i64,
}

impl Backlog {
    pub fn small(transactions: i64) -> Self {
        Self { transactions: scaled(transactions), rows_each: 1 }
    }

    pub fn large(transactions: i64) -> Self {
        Self { transactions: scaled(transactions), rows_each: 1000 }
    }

    pub fn huge(rows: i64) -> Self {
        Self { transactions: 1, rows_each: scaled(rows) }
    }

    pub fn rows(self) -> i64 {
        self.transactions * self.rows_each
    }

    pub fn write(self, source: &Pg) {
        source.sql("ALTER ROLE postgres SET synchronous_commit = off");
        source.buy_many(1..=self.transactions, self.rows_each);
        source.each(&["ALTER ROLE postgres RESET synchronous_commit", "CHECKPOINT"]);
    }
}

impl fmt::Display for Backlog {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (grouped(self.transactions), self.rows_each) {
            (count, 1) => write!(out, "{count} one-row transactions"),
            (_, rows) if self.transactions == 1 => {
                write!(out, "one transaction of {} rows", grouped(rows))
            }
            (count, rows) => write!(out, "{count} transactions of {} rows", grouped(rows)),
        }
    }
}
