//! Runs the `pg_dump` on PATH, for a database's schema alone.
//!
//! It logs in as we do, through libpq's variables, so no password shows in its arguments. It prints
//! into pipes: before 16, it succeeds even if a full disk has swallowed the end of its output.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::script;
use crate::error::{Error, Result};
use crate::pg::conninfo::ConnInfo;
use crate::runtime::wait::poll_until;
use crate::runtime::{shutdown, units, watchdog};

/// Less than `deadlock_timeout`, so that in a deadlock with a migration it is we who give way.
pub const LOCK_WAIT_MILLIS: u32 = 500;

const TICK_MILLIS: u8 = 50;
/// A script's filter may still be passing on output for a moment.
const SILENCE_AFTER_EXIT: Duration = Duration::from_secs(1);

const ARGUMENTS: [&str; 9] = [
    "--schema-only",
    // This adds each object's catalog and OID to its header, and reports progress on stderr.
    "--verbose",
    "--no-password",
    // A name that is plain on one server may be a keyword on the other.
    "--quote-all-identifiers",
    "--encoding=UTF8",
    "--no-publications",
    "--no-subscriptions",
    "--no-tablespaces",
    "--exclude-schema=walstep",
];

/// The settings that change how a constant prints, and that pg_dump leaves alone. Its statements
/// are run in our sessions, which have these values.
const SETTINGS: &str = " -c standard_conforming_strings=on -c lc_monetary=C -c bytea_output=hex \
                        -c TimeZone=UTC";
/// If our machine vanishes, the server lets go of pg_dump's locks within a minute.
const KEEPALIVES: &str =
    " -c tcp_keepalives_idle=30 -c tcp_keepalives_interval=10 -c tcp_keepalives_count=3";

/// Fails unless pg_dump is there and can read a server of this version.
pub fn check(server_version: i32, timeout: Duration) -> Result<()> {
    let needed = server_version / 10_000;
    let advice = format!(
        "Install PostgreSQL's client programs, version {needed} or later, and put their folder \
         first on PATH, in the crontab too"
    );
    let mut command = Command::new("pg_dump");
    command.arg("--version");
    let printed = run(command, timeout).map_err(|error| error.fix(&advice))?;
    // Such as "pg_dump (PostgreSQL) 15.18 (Debian 15.18-1)" or "pg_dump (PostgreSQL) 19beta1".
    let mut numbers = printed.split(|sign: char| !sign.is_ascii_digit());
    match numbers.find_map(|number| number.parse::<i32>().ok()) {
        Some(major) if major >= needed => Ok(()),
        _ => Err(Error::fatal(format!(
            "--mirror needs pg_dump {needed} or later, and PATH has {}",
            printed.trim()
        ))
        .fix(advice)),
    }
}

pub fn schema(info: &ConnInfo, timeout: Duration) -> Result<String> {
    let mut info = info.clone();
    info.options.get_or_insert_default().extend([SETTINGS, KEEPALIVES]);
    let mut command = Command::new("pg_dump");
    command.args(ARGUMENTS).arg(format!("--lock-wait-timeout={LOCK_WAIT_MILLIS}"));
    command.env("PGCONNECT_TIMEOUT", timeout.as_secs().max(2).to_string());
    command.envs(info.libpq_variables());
    let dump = run(command, timeout)?;
    // The objects that a script lacks would seem to have been dropped.
    if !script::is_whole(&dump) {
        return Err(Error::temporary("pg_dump's output is cut short")
            .fix("If the pg_dump on PATH is a script, see that it passes on all output"));
    }
    Ok(dump)
}

fn run(mut command: Command, timeout: Duration) -> Result<String> {
    let cannot_start = |error| Error::cannot_start("pg_dump", &error);
    let (stdout, stdout_end) = io::pipe().map_err(cannot_start)?;
    let (stderr, stderr_end) = io::pipe().map_err(cannot_start)?;
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"WALSTEP_") {
            command.env_remove(name);
        }
    }
    command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(stdout_end).stderr(stderr_end);
    #[cfg(target_os = "linux")]
    end_with_this_thread(&mut command);
    let mut child = command
        .spawn()
        .map_err(|error| cannot_start(error).context("--mirror needs pg_dump on PATH"))?;
    // The pipes end only once our own copies of their writing ends are closed.
    drop(command);
    let limit = timeout * watchdog::LONG;
    let ended = read_to_end(&mut child, [stdout, stderr], limit).and_then(|printed| {
        let status = poll_until(limit, || child.try_wait().map_err(lost))?;
        Ok((status.ok_or_else(|| stalled(limit))?, printed))
    });
    let (status, [script, log]) =
        ended.inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
    if status.success() {
        return Ok(script);
    }
    shutdown::check()?;
    // Its exit code does not tell a lock or a restart from a lasting failure, so all are retried.
    let errors = log.find("pg_dump: error: ").map(|at| &log[at..]).or(log.lines().last());
    let cause: String = errors.unwrap_or("pg_dump failed").trim().chars().take(400).collect();
    Err(Error::temporary(cause.replace('\n', " ")))
}

/// pg_dump has no timeout of its own. Left behind by a `kill -9`, it could keep every table locked.
#[cfg(target_os = "linux")]
fn end_with_this_thread(command: &mut Command) {
    use nix::sys::{prctl::set_pdeathsig, signal::Signal};
    use std::os::unix::process::CommandExt;
    // SAFETY: between fork and exec, this only calls `prctl`.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
}

/// This may take any time, so long as either pipe brings something within each `limit`.
fn read_to_end(child: &mut Child, pipes: [PipeReader; 2], limit: Duration) -> Result<[String; 2]> {
    let mut printed = [Vec::new(), Vec::new()];
    let mut open = Vec::from_iter(pipes.iter().zip(&mut printed));
    let mut buffer = [0; 16 << 10];
    let mut progressed = Instant::now();
    while !open.is_empty() {
        shutdown::check()?;
        let has_exited = child.try_wait().map_err(lost)?.is_some();
        let requests = open.iter().map(|(pipe, _)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
        let mut requests = Vec::from_iter(requests);
        let _none_if_interrupted = poll(&mut requests, TICK_MILLIS);
        let Some(ready) = requests.iter().position(|it| it.any() == Some(true)) else {
            // A script may leave a helper behind, such as a tunnel, that keeps the pipes open.
            if has_exited && progressed.elapsed() > SILENCE_AFTER_EXIT {
                break;
            }
            if progressed.elapsed() > limit {
                return Err(stalled(limit));
            }
            continue;
        };
        let (pipe, bytes) = &mut open[ready];
        match pipe.read(&mut buffer).map_err(lost)? {
            0 => drop(open.remove(ready)),
            count => bytes.extend_from_slice(&buffer[..count]),
        }
        progressed = Instant::now();
    }
    Ok(printed.map(|bytes| {
        String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
    }))
}

fn stalled(limit: Duration) -> Error {
    Error::temporary(format!("pg_dump made no progress for {}", units::duration(limit)))
}

fn lost(error: io::Error) -> Error {
    Error::temporary(format!("lost pg_dump: {error}"))
}
