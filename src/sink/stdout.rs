//! JSON lines on standard output.
//!
//! In a file or a terminal, a line is delivered once it is written. In a pipe, it is delivered
//! once the other end has read it: writes run ahead, and the position trails. So a reader that dies
//! loses nothing that it had not read, and a run that ends leaves unread lines unacknowledged.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock, WriteZero};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::contract::{Inspect, Request, Sink, SinkPosition, Stream, Unit};
use super::file_id::FileId;
use super::options::SinkOptions;
use crate::error::{Error, Kind, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::wait::poll_until;
use crate::runtime::{shutdown, units, unread, watchdog};

/// Keeps routes on different threads from interleaving lines, since a pipe splits a large write.
static WRITING: Mutex<()> = Mutex::new(());
/// The bytes that all routes have written.
static WRITTEN: AtomicU64 = AtomicU64::new(0);

/// What a pipe holds on Linux, and the least that its reader can make room for.
const PIPE_CAPACITY: usize = 64 << 10;
const PAGE: usize = 4 << 10;

/// Changes whenever the reader takes something. The unread bytes alone may not, as a write refills them.
pub fn bytes_read() -> u64 {
    WRITTEN.load(Relaxed).wrapping_sub(bytes_unread())
}

pub fn bytes_unread() -> u64 {
    let out = io::stdout();
    unread::in_pipe(out.as_fd()).max(unread::in_socket(out.as_fd())).into()
}

struct Stdout {
    /// Not `io::Stdout`, whose buffer would copy each line again and search it for newlines.
    out: File,
    target: Target,
    timeout: Duration,
    written: u64,
    /// Commits that the reader has yet to read: the byte count `written` at each, and its position.
    commits: VecDeque<(u64, Lsn)>,
    delivered: Lsn,
    /// A failed write left part of a line.
    torn: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    Pipe,
    /// Node.js gives a child process a socket as stdout, where other parents give a pipe.
    Socket,
    /// A socket whose reader has gone, and whose unread bytes the kernel has discarded.
    Reset,
    Other,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let out: File = io::stdout().as_fd().try_clone_to_owned().map_err(|e| failure(&e))?.into();
    let target = match out.metadata().map(|metadata| metadata.file_type()) {
        Ok(kind) if kind.is_fifo() => Target::Pipe,
        Ok(kind) if kind.is_socket() => Target::Socket,
        _ => Target::Other,
    };
    Ok(Box::new(Stdout {
        out,
        target,
        timeout: options.timeout,
        written: 0,
        commits: VecDeque::new(),
        delivered: Lsn(0),
        torn: false,
    }))
}

impl Stdout {
    /// The bytes that nobody has read yet, or `None` if that can no longer be known.
    fn unread(&self) -> Option<u64> {
        let bytes = match self.target {
            Target::Pipe => unread::in_pipe(self.out.as_fd()),
            Target::Socket => unread::in_socket(self.out.as_fd()),
            Target::Reset => return None,
            Target::Other => return Some(0),
        };
        let is_reset =
            self.target == Target::Socket && self.poll_flags().contains(PollFlags::POLLERR);
        (!is_reset).then_some(bytes.into())
    }

    /// Whether the reader has gone and has left bytes unread.
    fn is_abandoned(&mut self) -> Result<bool> {
        let is_closed = self.poll_flags().intersects(PollFlags::POLLERR | PollFlags::POLLHUP);
        Ok(is_closed && self.note_what_was_read()? > 0)
    }

    fn poll_flags(&self) -> PollFlags {
        let mut request = [PollFd::new(self.out.as_fd(), PollFlags::empty())];
        let _none_if_interrupted = poll(&mut request, PollTimeout::ZERO);
        request[0].revents().unwrap_or(PollFlags::empty())
    }

    /// Moves `delivered` up to what has been read, and gives the number of unread bytes.
    fn note_what_was_read(&mut self) -> Result<u64> {
        let unread = self.unread().ok_or_else(reader_gone)?;
        let read = self.written.saturating_sub(unread);
        while let Some(&(_, lsn)) = self.commits.front().filter(|(bytes, _)| *bytes <= read) {
            self.delivered = lsn;
            self.commits.pop_front();
        }
        Ok(unread)
    }

    /// Writes little to a full pipe, so that a slow reader's progress shows.
    fn write(&mut self, mut bytes: &[u8]) -> Result<usize> {
        if bytes.len() > PAGE
            && self.target != Target::Other
            && let Some(unread) = self.unread()
        {
            let room = PIPE_CAPACITY.saturating_sub(unread as usize).max(PAGE);
            bytes = &bytes[..bytes.len().min(room)];
        }
        match self.out.write(bytes) {
            Ok(0) => Err(failure(&WriteZero.into())),
            Ok(count) => {
                WRITTEN.fetch_add(count as u64, Relaxed);
                shutdown::note_progress();
                Ok(count)
            }
            // Some parent processes pass a non-blocking pipe.
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                std::thread::sleep(Duration::from_millis(1));
                Ok(0)
            }
            Err(error) => {
                if error.kind() == ConnectionReset {
                    self.target = Target::Reset;
                }
                Err(failure(&error))
            }
        }
    }
}

impl Sink for Stdout {
    fn unit(&self) -> Unit {
        Unit::HandOver
    }

    fn may_stall(&self) -> bool {
        self.target != Target::Other
    }

    /// Refuses a closed stdout, which `main` has replaced by a read-only file.
    fn open(&mut self, _: &Stream) -> Result<SinkPosition> {
        let flags = fcntl(&self.out, FcntlArg::F_GETFL).map_err(|errno| failure(&errno.into()))?;
        if OFlag::from_bits_truncate(flags) & OFlag::O_ACCMODE == OFlag::O_RDONLY {
            return Err(Error::fatal("stdout is closed, so nobody would get the events")
                .fix("Name another --sink, or to discard the events, add >/dev/null"));
        }
        Ok(SinkPosition::Nothing)
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let _watch = watchdog::warn_after("writing to stdout, whose reader is slow,", self.timeout);
        let _writing = WRITING.lock();
        let newline: &[u8] = if self.torn { b"\n" } else { b"" };
        for mut bytes in [newline, &request.lines] {
            while !bytes.is_empty() {
                let (written, rest) = bytes.split_at(self.write(bytes)?);
                self.written += written.len() as u64;
                self.torn = written.last().map_or(self.torn, |&byte| byte != b'\n');
                bytes = rest;
            }
        }
        Ok(())
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        if self.commits.back().is_some_and(|(bytes, _)| *bytes == self.written) {
            self.commits.pop_back();
        }
        self.commits.push_back((self.written, through));
        // If the reader has gone, first report what it did read. The next commit then fails.
        let reported = self.delivered;
        if self.note_what_was_read()? > 0 && self.is_abandoned()? && self.delivered == reported {
            return Err(reader_gone());
        }
        Ok(self.delivered)
    }

    /// Waits for the reader to take the rest, for as long as the reader makes progress.
    fn close(&mut self) -> Result<()> {
        let mut left = self.note_what_was_read()?;
        while left > 0 {
            let fewer = poll_until(self.timeout, || {
                shutdown::check_signal()?;
                if self.is_abandoned()? {
                    return Err(reader_gone());
                }
                Ok(Some(self.note_what_was_read()?).filter(|&unread| unread < left))
            })?;
            left = fewer.ok_or_else(|| reader_stalled(self.timeout))?;
            shutdown::note_progress();
        }
        Ok(())
    }
}

impl Inspect for Stdout {
    fn describe(&self) -> String {
        "stdout".to_owned()
    }

    fn file(&self) -> Option<FileId> {
        FileId::of(&self.out.metadata().ok()?)
    }
}

/// A normal end for a `walstep run` that follows the stream. Any other command is left unfinished.
fn reader_gone() -> Error {
    Error::new(Kind::Stopped, "the reader of stdout has gone before the end")
}

fn reader_stalled(timeout: Duration) -> Error {
    let timeout = units::duration(timeout);
    let cause =
        format!("the reader of stdout has taken nothing for {timeout}, and has left events unread");
    Error::new(Kind::GaveUp, cause).fix(
        "The next run sends them again. Read the pipe while walstep runs, or raise --sink-timeout",
    )
}

fn failure(error: &io::Error) -> Error {
    match error.kind() {
        BrokenPipe | ConnectionReset => reader_gone(),
        _ => Error::disk("write to stdout", error),
    }
}
