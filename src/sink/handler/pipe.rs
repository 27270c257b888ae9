//! `pipe:COMMAND`, started once. It gets a line for each request, and answers each with a line.
//!
//! Answers carry no id, so one answer too many would acknowledge each later request before it is
//! handled. An answer therefore counts only once the handler has read its whole request. Any other
//! answer stops the route.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::answers::{Answer, Answers};
use super::output::LINGER;
use super::process::{Launcher, Process, StallTimer, TICK};
use crate::error::{Error, Result};
use crate::format::lines::Format;
use crate::protocol::lsn::Lsn;
use crate::runtime::{shutdown, unread};
use crate::sink::contract::{Inspect, Request, Sink, SinkPosition, Stream, Unit};
use crate::sink::options::SinkOptions;

/// How long a handler gets to exit at a reload, while every route waits.
const EXIT_AT_RELOAD: Duration = Duration::from_millis(500);

struct Pipe {
    launcher: Launcher,
    /// What `--max-body` leaves of a line for its events and keys.
    room: usize,
    has_warned_of_keys: bool,
    /// `None` before the first request, and after any failure that was not an answer.
    handler: Option<Handler>,
}

struct Handler {
    stdin: PipeWriter,
    answers: Arc<Answers>,
    process: Process,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let launcher = Launcher::new(&options)?;
    let envelope = match options.format {
        Format::Walstep => Request::ENVELOPE,
        Format::Debezium(_) => Request::ENVELOPE + Request::KEYS_ENVELOPE,
    };
    let room = (options.max_body as usize).saturating_sub(envelope);
    Ok(Box::new(Pipe { launcher, room, has_warned_of_keys: false, handler: None }))
}

fn unasked_answer() -> Error {
    Error::fatal("the handler gave an answer that nothing had asked for").fix(
        "Have the handler read a whole line, and then print exactly one of ok, reject WHY or \
         retry WHY",
    )
}

impl Handler {
    fn start(launcher: &Launcher) -> Result<Self> {
        let failed =
            |error| Error::temporary(format!("cannot make a pipe to the handler: {error}"));
        let (child_stdin, stdin) = io::pipe().map_err(failed)?;
        let (stdout, child_stdout) = io::pipe().map_err(failed)?;
        fcntl(&stdin, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .map_err(|errno| failed(errno.into()))?;
        let answers = Answers::of(stdout)?;
        Ok(Handler { stdin, answers, process: launcher.start(child_stdin, Some(child_stdout))? })
    }

    fn unread(&self) -> usize {
        unread::in_pipe(self.stdin.as_fd()) as usize
    }

    /// Sends a request, and gives the handler's answer. An outer `Err` leaves the handler unusable.
    fn ask(&mut self, line: &[u8], mut timer: StallTimer) -> Result<Answer> {
        let mut written = 0;
        loop {
            written += self.write(&line[written..]);
            let wait = if written < line.len() { Duration::ZERO } else { TICK };
            let mut answer = self.answers.next(wait);
            if answer.is_none() {
                let wait = if self.answers.have_ended() { TICK } else { Duration::ZERO };
                let Some(status) = self.process.wait(wait) else {
                    timer.check(written.saturating_sub(self.unread()) as u64)?;
                    continue;
                };
                // The handler has exited, but its last line may still be in the pipe.
                answer = self.answers.next(LINGER);
                if answer.is_none() {
                    return Err(self.process.failure(status));
                }
            }
            // A handler that parses JSON may answer before it reads the final newline, hence the 1.
            let has_read_request = written.saturating_sub(self.unread()) + 1 >= line.len();
            return answer.filter(|_| has_read_request).ok_or_else(unasked_answer);
        }
    }

    /// Waits at most `TICK` for room in the pipe, and gives how many bytes were written.
    fn write(&mut self, bytes: &[u8]) -> usize {
        if bytes.is_empty() {
            return 0;
        }
        self.stdin.write(bytes).unwrap_or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                let mut room = [PollFd::new(self.stdin.as_fd(), PollFlags::POLLOUT)];
                let _asked_again = poll(&mut room, PollTimeout::from(TICK.as_millis() as u16));
            } else {
                self.process.wait(TICK);
            }
            0
        })
    }
}

impl Pipe {
    /// Between requests: notices a handler that has answered unasked, or has ended.
    fn check_idle_handler(&mut self) -> Result<()> {
        let Some(mut handler) = self.handler.take() else { return Ok(()) };
        if handler.answers.next(Duration::ZERO).is_some() {
            return Err(unasked_answer());
        }
        match handler.process.wait(Duration::ZERO) {
            None => self.handler = Some(handler),
            Some(status) => {
                let failure = handler.process.failure(status);
                log::warn!(
                    "{}; the handler is started again for the next request",
                    failure.cause()
                );
            }
        }
        Ok(())
    }
}

impl Sink for Pipe {
    fn unit(&self) -> Unit {
        Unit::Body(self.room)
    }

    fn open(&mut self, stream: &Stream) -> Result<SinkPosition> {
        self.check(Some(stream))
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        self.check_idle_handler()?;
        let mut handler = self.handler.take().map_or_else(|| Handler::start(&self.launcher), Ok)?;
        if request.has_unknown_key() && !std::mem::replace(&mut self.has_warned_of_keys, true) {
            log::warn!(
                "the file does not have each record's key, so the handler gets lines without \
                 `keys`. If the handler needs them, send the rows as they are now, with \
                 `walstep backfill --table T --where SQL`"
            );
        }
        let mut line = request.enveloped();
        line.push(b'\n');
        let answer = handler.ask(&line, self.launcher.stall_timer())?;
        self.handler = Some(handler);
        answer
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        self.check_idle_handler().map(|()| through)
    }

    /// Closes the handler's stdin, which lets the handler finish in its own way.
    fn close(&mut self) -> Result<()> {
        let Some(Handler { stdin, answers, mut process }) = self.handler.take() else {
            return Ok(());
        };
        drop(stdin);
        let mut timer = self.launcher.stall_timer();
        let closed_at = Instant::now();
        while process.wait(TICK).is_none() {
            let delays_reload = shutdown::is_for_reload() && closed_at.elapsed() > EXIT_AT_RELOAD;
            if delays_reload || timer.check(0).is_err() {
                log::warn!("killing the handler, which did not exit at the end of its input");
                break;
            }
        }
        drop(process);
        if answers.next(LINGER).is_some() { Err(unasked_answer()) } else { Ok(()) }
    }
}

impl Inspect for Pipe {
    /// Leaves out the command, which may hold a secret.
    fn describe(&self) -> String {
        "the pipe: handler".to_owned()
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<SinkPosition> {
        self.launcher.check_command().map(|()| SinkPosition::Nothing)
    }
}

/// At a stop, an idle handler is not killed at once: its stdin is closed, so that it can exit.
impl Drop for Pipe {
    fn drop(&mut self) {
        let _nothing_is_acknowledged_any_more = self.close();
    }
}
