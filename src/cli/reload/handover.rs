//! Executes this program again in the same process, and passes on what the new start needs.
//!
//! The handover is a file with no name, whose descriptor a variable gives. On Linux that file is in
//! memory, and the program is the running binary, even if its file has been replaced: settings
//! are taken by the release that has checked them.

use std::env;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use serde::{Deserialize, Serialize};

use crate::cli::settings::HANDOVER_VARIABLE;
use crate::config::Files;
use crate::error::{Error, Result};
use crate::runtime::shutdown;
use crate::state::lock::{self, Descriptors};

/// A reload whose settings have passed their trial.
#[derive(Serialize, Deserialize)]
pub struct AcceptedReload {
    pub files: Files,
    /// The request, which is answered once the settings are in force.
    pub request: PathBuf,
    pub warnings: Vec<String>,
    pub dropped_route: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub accepted: AcceptedReload,
    pub lock: Descriptors,
    process_name: Option<CString>,
}

pub fn program() -> Result<PathBuf> {
    let running = PathBuf::from("/proc/self/exe");
    let program = if running.exists() { Ok(running) } else { env::current_exe() };
    program.and_then(|path| path.metadata().map(|_| path)).map_err(failed)
}

/// Returns only after a failure, or if a signal has asked for a stop.
pub fn exec(accepted: AcceptedReload) -> Error {
    let prepare = || {
        let handover = Handover { accepted, lock: lock::pass_on()?, process_name: process_name() };
        let mut file = unnamed_file()?;
        file.write_all(&serde_json::to_vec(&handover)?)?;
        file.rewind()?;
        fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(file)
    };
    let exec = || {
        let file = prepare().map_err(failed)?;
        let mut arguments = env::args_os();
        let mut command = Command::new(program()?);
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command.env(HANDOVER_VARIABLE, format!("{}:{}", process::id(), file.as_raw_fd()));
        shutdown::stop_catching_signals()?;
        Ok(failed(command.exec()))
    };
    exec().unwrap_or_else(|error: Error| error)
}

/// Gives the handover if this start is a reload. Call once, before any child process is started.
pub fn receive() -> Result<Option<Handover>> {
    let descriptor = env::var(HANDOVER_VARIABLE)
        .ok()
        .and_then(|text| text.strip_prefix(&format!("{}:", process::id()))?.parse::<RawFd>().ok());
    let Some(descriptor) = descriptor else { return Ok(None) };
    // SAFETY: this process has left the descriptor open for this call, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    let handover: Handover =
        serde_json::from_reader(BufReader::new(file)).map_err(|error| failed(error.into()))?;
    if let Some(name) = &handover.process_name {
        set_process_name(name);
    }
    // The threads that waited for the earlier child processes are gone.
    while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|it| it != WaitStatus::StillAlive) {}
    Ok(Some(handover))
}

fn failed(error: io::Error) -> Error {
    Error::temporary(format!("cannot execute walstep again: {error}"))
        .fix("A new `walstep run` reads the settings anew")
}

#[cfg(target_os = "linux")]
fn unnamed_file() -> io::Result<File> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create(c"walstep", MFdFlags::MFD_CLOEXEC)?.into())
}

#[cfg(not(target_os = "linux"))]
fn unnamed_file() -> io::Result<File> {
    tempfile::tempfile()
}

/// Linux would otherwise call the process `exe`, and `pgrep walstep` would miss it.
fn process_name() -> Option<CString> {
    #[cfg(target_os = "linux")]
    return nix::sys::prctl::get_name().ok();
    #[cfg(not(target_os = "linux"))]
    None
}

fn set_process_name(_name: &CString) {
    #[cfg(target_os = "linux")]
    let _only_a_label = nix::sys::prctl::set_name(_name);
}
