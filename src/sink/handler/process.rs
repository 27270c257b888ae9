//! Starts a handler (the user's program), limits the wait for it, and kills it with its children.
//!
//! Two handlers of one route never run at once. Each runs under a shell that leads its session and
//! holds a lock in the route's folder. The lock outlives a `kill -9` of walstep, and ends when the
//! handler exits, even if the handler's children go on. The next start waits for the lock's holder.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid, getsid, setsid};

use super::output::{LINGER, LastLines};
use super::program;
use crate::error::{Error, Kind, Result};
use crate::runtime::env::Env;
use crate::runtime::wait::wait_until;
use crate::runtime::{shutdown, units, watchdog};
use crate::sink::options::SinkOptions;
use crate::state::{self, lock};

pub const TICK: Duration = Duration::from_millis(50);
const SHELL: &str = "/bin/sh";
/// The `exit` keeps the outer shell from being replaced by a program that might close the lock.
const UNDER_A_SHELL: &str = r#"/bin/sh -c "$1"; exit $?"#;
/// Exits as the shell would if it could not start `$1`, and runs nothing.
const FIND_PROGRAM: &str = r#"case $1 in
    */*) [ -e "$1" ] || exit 127; [ -f "$1" ] && [ -x "$1" ] || exit 126 ;;
    *) command -v -- "$1" || exit 127 ;;
esac"#;
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;
const LOCK: &str = "handler";

pub struct Launcher {
    /// What messages call the command.
    pub title: String,
    command: String,
    pub folder: PathBuf,
    env: Env,
    timeout: Duration,
    stop_within: Duration,
    is_checked: bool,
}

impl Launcher {
    pub fn new(options: &SinkOptions) -> Result<Self> {
        let command = options.after_scheme();
        if command.trim().is_empty() {
            let error =
                Error::usage("the sink names no command").fix("Write it as exec:./handle.py");
            return Err(error.with_setting("sink"));
        }
        let SinkOptions { env, folder, timeout, stop_within, .. } = options;
        Ok(Launcher::of(
            "the handler".into(),
            command,
            env.clone(),
            folder.clone(),
            *timeout,
            *stop_within,
        ))
    }

    pub fn of(
        title: String,
        command: &str,
        env: Env,
        folder: PathBuf,
        timeout: Duration,
        stop_within: Duration,
    ) -> Self {
        Launcher {
            title,
            command: command.to_owned(),
            folder,
            env,
            timeout,
            stop_within,
            is_checked: false,
        }
    }

    /// Finds a syntax error or a missing program at the start, and not only at the first event.
    pub fn check_command(&mut self) -> Result<()> {
        if !self.is_checked {
            self.check_syntax()?;
            self.check_program()?;
            self.is_checked = true;
        }
        Ok(())
    }

    fn check_program(&self) -> Result<()> {
        let Some(word) = program::of(&self.command) else { return Ok(()) };
        let mut shell = Command::new(SHELL);
        shell.arg("-c").arg(format!("set -- {word}\n{FIND_PROGRAM}"));
        shell.env_clear().envs(self.env.iter()).stdin(Stdio::null());
        let code = shell.output().map_err(cannot_start)?.status.code();
        let state = match code {
            Some(NOT_EXECUTABLE) => "cannot be run (exit 126)",
            Some(NOT_FOUND) => "is not found (exit 127)",
            _ => return Ok(()),
        };
        Err(exit_error(code, format!("{}'s program {word} {state}", self.title)))
    }

    /// A syntax error makes the shell exit 2, which at delivery would be retried for ever.
    fn check_syntax(&self) -> Result<()> {
        let mut shell = Command::new(SHELL);
        shell.args(["-n", "-c", &self.command]).stdin(Stdio::null());
        let output = shell.output().map_err(cannot_start)?;
        if output.status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.lines().next().unwrap_or_default();
        Err(Error::fatal(format!("{} cannot be parsed: {complaint}", self.title))
            .fix("Check the quotes in --sink"))
    }

    /// With no `stdout`, the handler's stdout is logged together with its stderr.
    pub fn start(&self, stdin: impl Into<Stdio>, stdout: Option<PipeWriter>) -> Result<Process> {
        let (log, stderr) = io::pipe().map_err(cannot_start)?;
        let stdout = stdout.map_or_else(|| stderr.try_clone(), Ok).map_err(cannot_start)?;
        let last_lines = LastLines::of(log)?;
        let lock = self.await_predecessor(self.open_lock()?)?;
        self.spawn([stdin.into(), stdout.into(), stderr.into()], last_lines, Some(lock))
    }

    /// Nothing is logged until [`Process::log_output`]. If the lock file cannot be made, the command
    /// runs without the lock.
    pub fn start_writing_to(&self, output: Option<File>) -> Result<Process> {
        let stdout = output.as_ref().map(File::try_clone).transpose().map_err(cannot_start)?;
        let [stdout, stderr] =
            [stdout, output].map(|file| file.map_or_else(Stdio::null, Stdio::from));
        let warn =
            |error: &Error| log::warn!("{} runs without its lock: {}", self.title, error.cause());
        let lock = self.open_lock().inspect_err(warn).ok();
        let lock = lock.map(|file| self.await_predecessor(file)).transpose()?;
        self.spawn([Stdio::null(), stdout, stderr], LastLines::of(io::empty())?, lock)
    }

    fn spawn(
        &self,
        [stdin, stdout, stderr]: [Stdio; 3],
        last_lines: LastLines,
        lock: Option<File>,
    ) -> Result<Process> {
        let mut shell = Command::new(SHELL);
        shell.args(["-c", UNDER_A_SHELL, "sh", &self.command]).env_clear().envs(self.env.iter());
        shell.stdin(stdin).stdout(stdout).stderr(stderr);
        let take_lock = move || {
            setsid()?;
            let Some(lock) = &lock else { return Ok(()) };
            fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
            Ok(lock::take_whole(lock)?)
        };
        // SAFETY: between fork and exec, this only calls `setsid` and `fcntl`, and never allocates.
        let mut child = unsafe { shell.pre_exec(take_lock) }.spawn().map_err(cannot_start)?;
        let leader = Pid::from_raw(child.id() as i32);
        let exited = watchdog::spawn_for_answer("handler", move || child.wait().ok());
        let exited = exited.inspect_err(|_| kill_session(leader))?;
        Ok(Process { title: self.title.clone(), leader, exited, status: None, last_lines })
    }

    pub fn stall_timer(&self) -> StallTimer {
        let Launcher { timeout, stop_within, .. } = *self;
        StallTimer { timeout, stop_within, furthest: 0, since: Instant::now() }
    }

    fn open_lock(&self) -> Result<File> {
        state::create_folder(&self.folder)?;
        lock::open(&self.folder.join(LOCK)).map_err(|error| self.cannot_lock(&error))
    }

    fn cannot_lock(&self, error: &io::Error) -> Error {
        Error::disk(format!("lock {}", self.folder.join(LOCK).display()), error)
    }

    /// Gives the lock file back, once no earlier handler has the lock.
    fn await_predecessor(&self, file: File) -> Result<File> {
        let holder = || lock::holder_of(&file).map_err(|error| self.cannot_lock(&error));
        let Some(lock::Holder { pid }) = holder()? else { return Ok(file) };
        log::info!("waiting for an earlier handler, which still runs as process {pid}");
        let started = Instant::now();
        let has_ended = wait_until(self.timeout + watchdog::GRACE, || {
            shutdown::check()?;
            let Some(lock::Holder { pid }) = holder()? else { return Ok::<_, Error>(true) };
            if started.elapsed() > self.timeout && pid > 0 {
                log::warn!("killing the earlier handler, which has outlasted --sink-timeout");
                kill_session(Pid::from_raw(pid));
            }
            Ok(false)
        })?;
        if !has_ended {
            let cause = format!("an earlier handler still runs, as process {pid}");
            return Err(Error::temporary(cause).fix("End that process"));
        }
        Ok(file)
    }
}

/// Kills every process group of a session. Programs such as `timeout` start a group of their own,
/// which only `/proc` can show.
fn kill_session(leader: Pid) {
    let _may_be_gone = killpg(leader, Signal::SIGKILL);
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
    for member in pids.filter(|&pid| getsid(Some(pid)) == Ok(leader)) {
        let _may_be_gone = getpgid(Some(member)).and_then(|group| killpg(group, Signal::SIGKILL));
    }
}

fn exit_error(code: Option<i32>, cause: String) -> Error {
    match code {
        Some(NOT_EXECUTABLE) => {
            Error::fatal(cause).fix("Make the program executable, with chmod +x")
        }
        Some(NOT_FOUND) => Error::fatal(cause)
            .fix("Check the command in --sink. Cron's PATH is short, so give the full path"),
        _ => Error::temporary(cause),
    }
}

fn cannot_start(error: io::Error) -> Error {
    Error::cannot_start("the handler", &error).with_kind(Kind::Temporary)
}

/// The timeout of one call to a handler. It starts again whenever the handler makes progress.
pub struct StallTimer {
    timeout: Duration,
    stop_within: Duration,
    furthest: u64,
    since: Instant,
}

impl StallTimer {
    /// Fails once the time is up. `read` is how much of its input the handler has taken. Output is
    /// no progress, since a handler that is stuck in a loop may print for ever.
    pub fn check(&mut self, read: u64) -> Result<()> {
        if read > self.furthest {
            self.furthest = read;
            self.since = Instant::now();
            shutdown::note_progress();
        }
        if shutdown::overdue(self.stop_within) {
            return Err(Error::stopped());
        }
        if self.since.elapsed() <= self.timeout {
            return Ok(());
        }
        let timeout = units::duration(self.timeout);
        Err(Error::temporary(format!("the handler made no progress for {timeout}, and was killed"))
            .fix("If the handler needs longer, raise --sink-timeout"))
    }
}

/// A handler that was started. Unless it has exited 0, dropping this kills it and its children.
pub struct Process {
    title: String,
    leader: Pid,
    exited: Receiver<Option<ExitStatus>>,
    status: Option<ExitStatus>,
    last_lines: LastLines,
}

impl Process {
    /// Gives `None` if the handler still runs after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        if self.status.is_none() {
            self.status = self.exited.recv_timeout(timeout).ok().flatten();
            // A failed handler's children must not work beside the next attempt. They are killed at
            // once, since the session's id might be reused later.
            if self.status.is_some_and(|status| !status.success()) {
                kill_session(self.leader);
            }
        }
        self.status
    }

    pub fn log_output(&mut self, output: impl Read + Send + 'static) {
        match LastLines::of(output) {
            Ok(last_lines) => self.last_lines = last_lines,
            Err(error) => log::debug!("{error}"),
        }
    }

    /// Gives the error for an unwanted exit, with the last lines of the handler's stderr.
    pub fn failure(&self, status: ExitStatus) -> Error {
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let signal = signal.and_then(|number| Signal::try_from(number).ok());
        let title = &self.title;
        let cause = match (status.code(), signal) {
            (Some(code), Some(signal)) => format!("{title} exited with {code} ({signal})"),
            (Some(code), None) => format!("{title} exited with {code}"),
            (None, Some(signal)) => format!("{title} was ended by {signal}"),
            (None, None) => format!("{title} was ended by a signal"),
        };
        let last_lines = self.last_lines.wait(LINGER);
        exit_error(status.code(), cause).quoting(&last_lines.join(" | "))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.wait(Duration::ZERO).is_none() {
            kill_session(self.leader);
            self.wait(watchdog::GRACE / 4);
        }
        // Lets the handler's last lines reach the log first, unless a child keeps the pipe open.
        self.last_lines.wait(TICK / 10);
    }
}
