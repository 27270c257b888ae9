//! The lock that lets only one process at a time work on a stream.
//!
//! This is a POSIX record lock, which the kernel releases however its process ends. Unlike `flock`,
//! it can be tested without being taken, so `status` never makes a starting `run` exit; and the
//! kernel names its holder, so `stop` never signals a stale pid. The holder must not open the file
//! a second time, since closing any handle releases the lock.
//!
//! Once the lock file is deleted, its lock keeps nobody out. So the holder also binds an abstract
//! socket, whose name is in no folder and turns newcomers away, and it soon puts the file back.
//!
//! A reload executes the program again. Both descriptors stay open, so the lock is never free.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{F_UNLCK, F_WRLCK, flock};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use super::note::Note;
use super::{files, record};
use crate::error::{Error, Kind, Result};
use crate::runtime::wait::{poll_until, wait_until};
use crate::runtime::{shutdown, watchdog};

pub const FILE: &str = "lock";
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

static KEPT: OnceLock<Lock> = OnceLock::new();

pub struct Lock {
    file: Arc<Mutex<File>>,
    socket: Option<UnixDatagram>,
}

/// A lock on its way through an `exec`.
#[derive(Serialize, Deserialize)]
pub struct Descriptors {
    file: RawFd,
    socket: Option<RawFd>,
}

pub struct Holder {
    /// Not positive if the holder runs in another container.
    pub pid: i32,
}

/// Gives `None` if another process has the lock.
pub fn try_take(folder: &Path, note: &Note) -> Result<Option<Lock>> {
    let mut name = None;
    let is_decided = wait_until::<Error>(CHECK_INTERVAL * 20, || {
        match bind_socket(folder, &note.source) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                shutdown::check()?;
                Ok(holder(folder)?.is_some())
            }
            // On a system without abstract sockets, the lock file alone has to do.
            taken => {
                name = Some(taken.ok());
                Ok(true)
            }
        }
    })?;
    if !is_decided {
        let cause = format!("{} was deleted, and its walstep still runs", folder.display());
        return Err(Error::temporary(cause).fix("End that walstep process"));
    }
    let Some(name) = name else { return Ok(None) };
    let Some(file) = take_file(folder)? else { return Ok(None) };
    let file = Arc::new(Mutex::new(file));
    keep_in_place(&file, folder.to_owned(), note.clone())?;
    Ok(Some(Lock { file, socket: name }))
}

impl Lock {
    /// Holds the lock until the process exits, since the worker thread may outlive a stop.
    pub fn keep(self) {
        // A second lock would be on the same file, and closing that would release the first.
        std::mem::forget(KEPT.set(self));
    }
}

/// Lets the kept lock outlast an `exec`. From now on, a deleted lock file is not restored.
pub fn pass_on() -> io::Result<Descriptors> {
    let Lock { file, socket } = KEPT.get().ok_or(io::ErrorKind::NotFound)?;
    let file = parking_lot::MutexGuard::leak(file.lock());
    set_flags(file, socket.as_ref(), FdFlag::empty())?;
    Ok(Descriptors { file: file.as_raw_fd(), socket: socket.as_ref().map(AsRawFd::as_raw_fd) })
}

/// Keeps the lock that this process had before its `exec`, under a new note.
pub fn inherit(folder: &Path, note: &Note, descriptors: Descriptors) -> Result<()> {
    // SAFETY: `pass_on` has left these open, and `Descriptors` is their only owner.
    let (file, socket) = unsafe {
        let socket = descriptors.socket.map(|socket| UnixDatagram::from_raw_fd(socket));
        (File::from_raw_fd(descriptors.file), socket)
    };
    // An old Linux drops a record lock at the `exec` of a process that has threads. The socket has
    // then turned newcomers away.
    let kept = set_flags(&file, socket.as_ref(), FdFlag::FD_CLOEXEC).and(take_whole(&file));
    kept.map_err(|error| Error::disk(format!("lock {}", folder.display()), &error.into()))?;
    // The socket is named for the source's address, which may be spelt anew.
    let socket = bind_socket(folder, &note.source).ok().or(socket);
    let file = Arc::new(Mutex::new(file));
    keep_in_place(&file, folder.to_owned(), note.clone())?;
    Lock { file, socket }.keep();
    Ok(())
}

fn set_flags(file: &File, socket: Option<&UnixDatagram>, flags: FdFlag) -> nix::Result<()> {
    socket.map(|socket| fcntl(socket, FcntlArg::F_SETFD(flags))).transpose()?;
    fcntl(file, FcntlArg::F_SETFD(flags)).map(drop)
}

pub fn holder(folder: &Path) -> Result<Option<Holder>> {
    let look = |path| holder_of(&File::open(path)?);
    Ok(files::if_present(&folder.join(FILE), look)?.flatten())
}

/// Gives the note of the present holder, or else of the last. The holder itself must not call this,
/// since closing the file would release its lock.
pub fn last_note(folder: &Path) -> Option<Note> {
    serde_json::from_slice(&fs::read(folder.join(FILE)).ok()?).ok()
}

pub fn holder_of(file: &File) -> io::Result<Option<Holder>> {
    let mut found = whole_file();
    fcntl(file, FcntlArg::F_GETLK(&mut found))?;
    Ok((found.l_type != F_UNLCK as i16).then_some(Holder { pid: found.l_pid }))
}

/// Locks the whole file, or fails at once if another process has the lock.
pub fn take_whole(file: &File) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&whole_file())).map(drop)
}

/// Opens a file to be locked, and creates the file if it is missing.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn take_file(folder: &Path) -> Result<Option<File>> {
    files::create_folder(folder)?;
    let path = folder.join(FILE);
    let failed = |error| Error::disk(format!("lock {}", path.display()), &error);
    let file = open(&path).map_err(failed)?;
    match take_whole(&file) {
        Ok(()) => {}
        Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
        Err(error) => return Err(failed(error.into())),
    }
    files::make_private(&file);
    Ok(Some(file))
}

/// Gives whether the note was written. The lock works without it, so a full disk need not stop us.
fn write_note(file: &File, note: &Note) -> bool {
    record::set_content(file, &serde_json::to_vec(note).unwrap_or_default()).is_ok()
}

/// Binds an abstract socket that is named for the stream. The name ends with this process.
#[cfg(target_os = "linux")]
fn bind_socket(folder: &Path, source: &str) -> io::Result<UnixDatagram> {
    use std::os::linux::net::SocketAddrExt;
    let stream = format!("{} {source}", std::path::absolute(folder)?.display());
    let name = format!("walstep-{:016x}", crate::runtime::digest::digest(stream.as_bytes()));
    UnixDatagram::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name(name)?)
}

#[cfg(not(target_os = "linux"))]
fn bind_socket(_folder: &Path, _source: &str) -> io::Result<UnixDatagram> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Writes the note. Starts a thread that takes the lock again whenever its file is deleted or replaced,
/// and that writes a note for which the disk had no room.
fn keep_in_place(file: &Arc<Mutex<File>>, folder: PathBuf, note: Note) -> Result<()> {
    let mut has_note = write_note(&file.lock(), &note);
    let weak = Arc::downgrade(file);
    watchdog::spawn("lock", move || {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            let Some(file) = weak.upgrade() else { return };
            let mut file = file.lock();
            has_note = has_note || write_note(&file, &note);
            if !is_deleted_or_replaced(&file, &folder.join(FILE)) {
                continue;
            }
            match take_file(&folder) {
                Ok(Some(restored)) => {
                    has_note = write_note(&restored, &note);
                    *file = restored;
                    files::count_restoration();
                    log::warn!("the lock in {} was deleted; restored the lock", folder.display());
                }
                Ok(None) => {
                    log::error!("another process has taken over {}; exiting", folder.display());
                    shutdown::exit_now(Kind::GaveUp.exit_code());
                }
                Err(error) => log::debug!("{error}"),
            }
        }
    })
}

fn is_deleted_or_replaced(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::metadata(path)) {
        (Ok(open), Ok(named)) => (open.dev(), open.ino()) != (named.dev(), named.ino()),
        (_, Err(error)) => error.kind() == io::ErrorKind::NotFound,
        (Err(_), Ok(_)) => true,
    }
}

fn whole_file() -> flock {
    flock { l_type: F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Holder {
    /// Waits a moment for the holder's note, as the holder may only just have taken the lock.
    pub fn note(&self, folder: &Path) -> Option<Note> {
        let own_note = || last_note(folder).filter(|note| note.pid as i32 == self.pid);
        poll_until(Duration::from_millis(200), || Ok::<_, ()>(own_note())).ok()?
    }

    /// Sends the holder SIGTERM, which asks for a clean stop.
    pub fn terminate(&self) -> Result<()> {
        let refused = |cause: String| {
            Err(Error::fatal(format!("cannot signal the running walstep: {cause}"))
                .fix("Run this command as the user of that walstep, on the same machine"))
        };
        if self.pid <= 0 {
            return refused("its process is not visible from here".to_owned());
        }
        match kill(Pid::from_raw(self.pid), Signal::SIGTERM) {
            Ok(()) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => refused(error.desc().to_owned()),
        }
    }
}
