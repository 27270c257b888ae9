//! Child processes that cannot outlive this process, and bounded waits on them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

use crate::runtime::wait::poll_until;

/// The bound on starting or stopping a server. Generous, for a small and busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// A child in its own process group, which a Ctrl-C on our terminal does not reach.
pub struct Process {
    pub child: Child,
    last_signal: Signal,
    /// Kills the child if this process dies. Dropped at reaping, since the pid may then be reused.
    sweeper: Option<Sweeper>,
}

impl Process {
    /// `last_signal` is the signal that ends the child at once, and leaves nothing behind.
    pub fn spawn(command: &mut Command, last_signal: Signal) -> io::Result<Self> {
        let child = command.process_group(0).spawn().map_err(|error| {
            let program = command.get_program().display();
            io::Error::new(error.kind(), format!("cannot run {program}: {error}"))
        })?;
        let mut process = Self { child, last_signal, sweeper: None };
        let script = format!("kill -{} $1; kill -CONT $1", last_signal as i32);
        process.sweeper = Some(Sweeper::new(&script, process.pid().to_string().as_ref())?);
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        if status.is_some() {
            self.sweeper = None;
        }
        Ok(status)
    }

    /// Does nothing once the child has ended.
    pub fn signal(&mut self, which: Signal) -> io::Result<()> {
        match self.exit_status()? {
            Some(_) => Ok(()),
            None => signal(self.pid(), which),
        }
    }

    pub fn wait(&mut self, limit: Duration) -> io::Result<ExitStatus> {
        poll_until(limit, || self.exit_status())?.ok_or_else(|| {
            let problem = format!("process {} did not end within {limit:?}", self.pid());
            io::Error::new(io::ErrorKind::TimedOut, problem)
        })
    }

    /// Starts a server that writes to `log`, and waits until `ready` holds for its pid.
    pub fn serve(
        command: &mut Command,
        last_signal: Signal,
        log: &Path,
        ready: impl Fn(u32) -> bool,
    ) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let earlier = file.metadata()?.len() as usize;
        let mut server = Self::spawn(command.stdout(file.try_clone()?).stderr(file), last_signal)?;
        let up = poll_until(PATIENCE, || -> io::Result<_> {
            let ready = ready(server.pid());
            Ok(if server.exit_status()?.is_some() { Some(false) } else { ready.then_some(true) })
        })?;
        if up == Some(true) {
            return Ok(server);
        }
        let log = fs::read(log)?;
        let said = String::from_utf8_lossy(log.get(earlier..).unwrap_or_default());
        let taken = said.contains("ddress already in use");
        let kind = if taken { io::ErrorKind::AddrInUse } else { io::ErrorKind::Other };
        let program = command.get_program().display();
        Err(io::Error::new(kind, format!("{program} did not start: {}", said.trim())))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for which in [self.last_signal, Signal::SIGKILL] {
            // A frozen child acts on a signal only once it is continued.
            let _ = self.signal(which).and_then(|()| self.signal(Signal::SIGCONT));
            if self.wait(Duration::from_secs(15)).is_ok() {
                return;
            }
        }
    }
}

/// A shell that runs a cleanup script if this process dies (by `kill -9`, an abort or `exit`)
/// without dropping the `Sweeper`. The shell waits for EOF on a pipe that only this process holds.
pub(super) struct Sweeper(Child);

impl Sweeper {
    pub(super) fn new(script: &str, argument: &OsStr) -> io::Result<Self> {
        let mut shell = bare("/bin/sh");
        shell.arg("-c").arg(format!("read _; {script}")).arg("sweeper").arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.process_group(0).spawn().map(Self)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs a command to its end, and gives all that it printed. Failure is an error with that text.
pub fn output(mut command: Command) -> io::Result<String> {
    let program = command.get_program().display().to_string();
    let (mut reader, writer) = io::pipe()?;
    command.stdout(writer.try_clone()?).stderr(writer);
    let mut process = Process::spawn(&mut command, Signal::SIGTERM)?;
    drop(command); // It holds the pipe's writing end.

    let (send, printed) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        let _ = reader.read_to_end(&mut bytes);
        send.send(String::from_utf8_lossy(&bytes).trim().to_owned())
    })?;
    let text = printed.recv_timeout(PATIENCE).map_err(|_| {
        io::Error::new(io::ErrorKind::TimedOut, format!("{program} took over {PATIENCE:?}"))
    })?;
    match process.wait(PATIENCE)? {
        status if status.success() => Ok(text),
        status => Err(io::Error::other(format!("{program} failed ({status}): {text}"))),
    }
}

pub fn signal(pid: u32, which: Signal) -> io::Result<()> {
    // Zero and negative numbers would name whole groups of processes.
    let pid = i32::try_from(pid).ok().filter(|pid| *pid > 0).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(kill(Pid::from_raw(pid), which)?)
}

/// A command that inherits nothing from the user: no `PG*` or `NTFY_*` setting, and no locale.
pub(super) fn bare(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("LC_ALL", "C");
    command.current_dir("/").stdin(Stdio::null());
    command
}

/// A command with a bare environment, run as the user that owns the Postgres servers.
pub fn unprivileged(program: impl AsRef<OsStr>) -> Command {
    let mut command = bare(program);
    if let Some((uid, gid)) = server_user() {
        command.uid(uid).gid(gid);
    }
    command
}

/// Gives `nobody`'s uid and gid if this process is root's, since Postgres refuses to run as root.
pub(super) fn server_user() -> Option<(u32, u32)> {
    let nobody = if cfg!(target_os = "macos") { u32::MAX - 1 } else { 65534 };
    geteuid().is_root().then_some((nobody, nobody))
}
