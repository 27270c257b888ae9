//! One process to a stream.
//!
//! This is a POSIX record lock, which any kind of death releases. Unlike `flock`, it can be looked
//! at without being taken, so `status` never makes a starting `run` leave; and the kernel names its
//! holder, so `stop` never signals a stale pid. The holder must not open the file a second time,
//! since closing any handle releases the lock.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const FILE: &str = "lock";

pub struct Lock {
    _held: File,
}

/// What the holder writes in the lock file about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    pid: u32,
    pub command: String,
    pub source: String,
}

pub struct Holder {
    /// Not positive if the holder runs in another container.
    pub pid: libc::pid_t,
}

/// Gives `None` if another process has the lock.
pub fn try_take(folder: &Path, command: &str, source: &str) -> Result<Option<Lock>> {
    super::create_folder(folder)?;
    let path = folder.join(FILE);
    let failed = |error| Error::disk(format!("lock {}", path.display()), &error);
    let file =
        File::options().write(true).create(true).truncate(false).open(&path).map_err(failed)?;
    match control(&file, libc::F_SETLK) {
        Ok(_) => {}
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            return Ok(None);
        }
        Err(error) => return Err(failed(error)),
    }
    let note = Note { pid: std::process::id(), command: command.into(), source: source.into() };
    let note = serde_json::to_vec(&note).unwrap_or_default();
    // The lock works without its note, so a full disk need not stop us here.
    let _ = file.write_all_at(&note, 0).and_then(|()| file.set_len(note.len() as u64));
    Ok(Some(Lock { _held: file }))
}

pub fn holder(folder: &Path) -> Result<Option<Holder>> {
    let path = folder.join(FILE);
    match File::open(&path).and_then(|file| control(&file, libc::F_GETLK)) {
        Ok(found) if found.l_type == libc::F_UNLCK as libc::c_short => Ok(None),
        Ok(found) => Ok(Some(Holder { pid: found.l_pid })),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::disk(format!("read {}", path.display()), &error)),
    }
}

impl Holder {
    /// Waits a moment for it, as the holder may only just have taken the lock.
    pub fn note(&self, folder: &Path) -> Option<Note> {
        (0..20).find_map(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt));
            let note: Note = serde_json::from_slice(&fs::read(folder.join(FILE)).ok()?).ok()?;
            (note.pid as libc::pid_t == self.pid).then_some(note)
        })
    }

    /// Asks for a clean stop.
    pub fn terminate(&self) -> Result<()> {
        let refused = |cause: String| {
            Err(Error::fatal(format!("cannot signal the running walstep: {cause}"))
                .fix("Run this as the same user, on the same machine"))
        };
        if self.pid <= 0 {
            return refused("its process is not visible from here".to_owned());
        }
        // SAFETY: `kill` touches no memory, and a positive pid names a single process.
        let failure =
            (unsafe { libc::kill(self.pid, libc::SIGTERM) } != 0).then(io::Error::last_os_error);
        match failure {
            Some(error) if error.raw_os_error() != Some(libc::ESRCH) => refused(error.to_string()),
            _ => Ok(()),
        }
    }
}

/// Takes or asks about a write lock on the whole file.
fn control(file: &File, command: libc::c_int) -> io::Result<libc::flock> {
    // SAFETY: `flock` holds only integers, and zeros mean "from the start to the end".
    let mut request: libc::flock = unsafe { std::mem::zeroed() };
    request.l_type = libc::F_WRLCK as libc::c_short;
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(request),
    }
}
