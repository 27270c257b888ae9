//! Runs the `pg_dump` on PATH, for a database's schema alone.
//!
//! It logs in as we do, through libpq's variables, so no password shows in its arguments.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::script;
use crate::error::{Error, Result};
use crate::pg::conninfo::ConnInfo;
use crate::runtime::{shutdown, units, watchdog};

/// Less than `deadlock_timeout`, so that in a deadlock with a migration it is we who give way.
pub const LOCK_WAIT_MILLIS: u32 = 500;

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
    let printed = run(Command::new("pg_dump").arg("--version"), timeout)
        .map_err(|error| error.fix(&advice))?;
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
    let dump = run(command.envs(info.libpq_variables()), timeout)?;
    // Before 16, pg_dump succeeds even if it cannot write its last bytes. The objects in those
    // would seem to have been dropped.
    if !script::is_whole(&dump) {
        let folder = std::env::temp_dir();
        return Err(Error::temporary("pg_dump's output is cut short")
            .fix(format!("Free some space in {}", folder.display())));
    }
    Ok(dump)
}

fn run(command: &mut Command, timeout: Duration) -> Result<String> {
    let disk = |error: io::Error| Error::disk("keep pg_dump's output in a temporary file", &error);
    let stdout = tempfile::tempfile().map_err(disk)?;
    let stderr = tempfile::tempfile().map_err(disk)?;
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"WALSTEP_") {
            command.env_remove(name);
        }
    }
    command.env("LC_ALL", "C").stdin(Stdio::null());
    command.stdout(stdout.try_clone().map_err(disk)?).stderr(stderr.try_clone().map_err(disk)?);
    #[cfg(target_os = "linux")]
    end_with_this_thread(command);
    let mut child = command.spawn().map_err(|error| {
        Error::cannot_start("pg_dump", &error).context("--mirror needs pg_dump on PATH")
    })?;
    let succeeded = wait(&mut child, [&stdout, &stderr], timeout * watchdog::LONG);
    if succeeded.is_err() {
        let _ = child.kill().and_then(|()| child.wait());
    }
    if succeeded? {
        return text(stdout).map_err(disk);
    }
    shutdown::check()?;
    // Its exit code does not tell a lock or a restart from a lasting failure, so all are retried.
    let log = text(stderr).map_err(disk)?;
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

/// Whether the child succeeded. It may take any time, so long as its output grows.
fn wait(child: &mut Child, outputs: [&File; 2], limit: Duration) -> Result<bool> {
    let mut sizes = [0; 2];
    let mut progressed = Instant::now();
    loop {
        let status = child.try_wait();
        match status.map_err(|error| Error::temporary(format!("lost pg_dump: {error}")))? {
            Some(status) => return Ok(status.success()),
            None => shutdown::sleep(Duration::from_millis(5))?,
        }
        let now = outputs.map(|file| file.metadata().map_or(0, |facts| facts.len()));
        if now != sizes {
            sizes = now;
            progressed = Instant::now();
        } else if progressed.elapsed() > limit {
            let cause = format!("pg_dump made no progress for {}", units::duration(limit));
            return Err(Error::temporary(cause));
        }
    }
}

fn text(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into_owned()))
}
