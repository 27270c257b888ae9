//! What the test targets share: real servers, the walstep binary, and a receiver with faults.
//!
//! ```ignore
//! let source = Pg::start();
//! let rig = Rig::shop(&source);
//! source.buy(1..=5);
//! assert_eq!(row_ids(&rig.drain(&[])), [1, 2, 3, 4, 5]);
//! ```
//!
//! Everything here panics on failure, ends what it started when dropped, and prints its logs if
//! the test is failing.

// Each target uses its own part.
#![allow(dead_code, unused_imports)]

mod cluster;
mod control;
mod db;
mod distance;
mod json;
pub mod manual;
mod meter;
mod pgbouncer;
mod receiver;
mod redis;
pub mod relay;
mod rig;
mod rng;
pub mod samples;
mod server;
mod topics;
pub mod traffic;
mod usage;

use std::io::Write;
use std::time::Duration;

pub use self::redis::Redis;
use nix::sys::signal::Signal;

pub use cluster::Pg;
pub use control::{NtfyControl, PostgresControl};
pub use db::{Db, SHOP, Session, lsn};
pub use distance::Distance;
pub use json::{Exact, first_sightings, json_lines, row_ids};
pub use meter::Meter;
pub use pgbouncer::PgBouncer;
pub use receiver::{Receiver, Reply, Request};
pub use rig::{BINARY, Done, Rig, Running, binary};
pub use rng::Rng;
pub use server::{Program, Server, find_server};
pub use topics::Topics;
pub use usage::Usage;
pub use walstep::demo::sandbox::{self, Folder, Ntfy, PostgresOptions, free_port};

/// How long a test waits for anything. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn holds_within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    walstep::runtime::wait::wait_until(limit, || Ok::<_, ()>(holds())) == Ok(true)
}

#[track_caller]
pub fn wait_for(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, holds), "not within {PATIENCE:?}: {what}");
}

/// A setting of a run, from the environment.
pub fn variable<T: std::str::FromStr>(name: &str, default: T) -> T {
    let Some(text) = std::env::var(name).ok().filter(|it| !it.is_empty()) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}"))
}

/// Asserts that `text` contains each of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// A real ntfy server, for `let Some(ntfy) = support::ntfy() else { return };`.
pub fn ntfy() -> Option<Ntfy> {
    ntfy_with(&[])
}

/// As [`ntfy`], with settings of `server.yml`.
pub fn ntfy_with(settings: &[(&str, &str)]) -> Option<Ntfy> {
    has_ntfy().then(|| Ntfy::start_with(settings).expect("ntfy starts"))
}

/// Whether ntfy is installed. If not, the calling test is named as [`left_out`].
pub fn has_ntfy() -> bool {
    sandbox::find_ntfy().map_err(|error| left_out(&error.to_string())).is_ok()
}

/// A real server of `program`. If that is not installed, the calling test is named as [`left_out`].
pub fn server(
    program: Program,
    configure: impl Fn(&std::path::Path, u16) -> std::io::Result<String>,
) -> Option<Server> {
    self::program(program.name)?;
    Some(Server::start(program, configure).unwrap_or_else(|error| panic!("{error}")))
}

/// A `PATH` that has `programs`. If one is not installed, the calling test is named as [`left_out`].
pub fn path_with(programs: &[&str]) -> Option<String> {
    let folder = |name: &&str| Some(format!("{}:", program(name)?.parent()?.display()));
    Some(programs.iter().map(folder).collect::<Option<String>>()? + "/usr/bin:/bin")
}

/// The path of a program. If that is not installed, the calling test is named as [`left_out`].
pub fn program(name: &str) -> Option<std::path::PathBuf> {
    find_server(name).map_err(|error| left_out(&error.to_string())).ok()
}

/// Names the calling test as one that this machine cannot run. With `CI=true` that is a failure.
pub fn left_out(why: &str) {
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "CI must run every test, but {why}");
    say_left_out(why);
}

/// Whether the server is older than `major`. If so, the rest of the calling test is named as left
/// out. Unlike a missing server, that is no failure in CI, which may run any supported Postgres.
pub fn left_out_before(major: u32, server: &Db) -> bool {
    let version = server.version();
    if version < major {
        say_left_out(&format!("it needs Postgres {major} to finish, not {version}"));
    }
    version < major
}

/// A server of the oldest supported Postgres, and one of the newest. `make test` installs them. If
/// either is missing, the calling test is named as [`left_out`].
pub fn oldest_and_newest() -> Option<[Pg; 2]> {
    let start = |variable: &str| {
        let Some(bin) = std::env::var_os(variable).filter(|folder| !folder.is_empty()) else {
            left_out(&format!("{variable} names no folder of Postgres's programs"));
            return None;
        };
        Some(Pg::with_options(PostgresOptions { bin: Some(bin.into()), ..Default::default() }))
    };
    Some([start("OLDEST_PG_BIN")?, start("NEWEST_PG_BIN")?])
}

fn say_left_out(why: &str) {
    let line = format!("LEFT OUT {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    // Unlike `eprintln!`, this is not captured by the test harness.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Stops processes, as a hung machine would, until the result is dropped.
#[must_use = "dropping it thaws the processes"]
pub fn freeze(pids: impl IntoIterator<Item = u32>) -> Frozen {
    let stopped = |pid: &u32| sandbox::signal(*pid, Signal::SIGSTOP).is_ok();
    Frozen(pids.into_iter().filter(stopped).collect())
}

pub struct Frozen(Vec<u32>);

impl Frozen {
    pub fn thaw(self) {}
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for pid in &self.0 {
            let _ = sandbox::signal(*pid, Signal::SIGCONT);
        }
    }
}

/// The most memory that a running process has had resident, in units of 2^20 bytes.
///
/// Without `/proc`, it is what the process has resident now.
pub fn peak_megabytes(pid: u32) -> f64 {
    let kilobytes = match std::fs::read_to_string(format!("/proc/{pid}/status")) {
        Ok(status) => status.split_once("VmHWM:").expect("the process is running").1.to_owned(),
        Err(_) => {
            let mut ps = std::process::Command::new("ps");
            ps.args(["-o", "rss=", "-p", &pid.to_string()]);
            sandbox::output(ps).expect("the process is running")
        }
    };
    kilobytes.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// What a running process has resident of its mapped files. Without `/proc`, that is unknown, and 0.
fn code_megabytes(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let Some((_, kilobytes)) = status.split_once("RssFile:") else { return 0.0 };
    kilobytes.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Prints the end of a log, if the test is failing.
fn show_on_failure(title: &str, log: impl FnOnce() -> String) {
    if std::thread::panicking() {
        let log = log();
        let lines: Vec<_> = log.lines().collect();
        eprintln!("---- {title} ----");
        for line in &lines[lines.len().saturating_sub(40)..] {
            eprintln!("{}", line.chars().take(600).collect::<String>());
        }
    }
}
