//! A `pipe:` handler's stdout: its answers, and other lines, which go to the log.
//!
//! The thread that waits for an answer reads the pipe itself, which saves a thread switch. A
//! background thread reads between requests, so that a handler that prints much never blocks.

use std::collections::VecDeque;
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::output::{self, Lines};
use crate::error::{Error, Result};
use crate::runtime::{log_scope, watchdog};

/// This pause keeps the background thread out of the way while requests follow each other closely.
const PAUSE: Duration = Duration::from_millis(5);
/// Keeping two answers is enough to notice that the handler has given too many.
const MOST_KEPT: usize = 2;

/// The handler's verdict on a request: `ok`, `reject` or `retry`.
pub type Answer = Result<()>;

pub struct Answers {
    pipe: PipeReader,
    received: Mutex<Received>,
}

#[derive(Default)]
struct Received {
    lines: Lines,
    answers: VecDeque<Answer>,
    has_ended: bool,
}

/// Gives `None` for a line that is no answer.
fn parse(line: &str) -> Option<Answer> {
    let (word, why) = line.split_once(' ').unwrap_or((line, "no reason was given"));
    match word {
        "ok" if line == word => Some(Ok(())),
        "reject" => Some(Err(Error::rejected("the handler rejected the request").quoting(why))),
        "retry" => Some(Err(Error::temporary("the handler asked for a retry").quoting(why))),
        _ => None,
    }
}

impl Answers {
    pub fn of(pipe: PipeReader) -> Result<Arc<Self>> {
        let answers = Arc::new(Answers { pipe, received: Mutex::default() });
        let shared = answers.clone();
        let route = log_scope::current();
        watchdog::spawn("handler output", move || {
            let _scope = log_scope::enter(route);
            while !shared.have_ended() {
                shared.is_readable(PollTimeout::NONE);
                shared.read(&mut shared.received.lock(), Duration::ZERO);
                thread::sleep(PAUSE);
            }
        })?;
        Ok(answers)
    }

    /// Gives `None` after `timeout`, or at once if the handler has closed its stdout.
    pub fn next(&self, timeout: Duration) -> Option<Answer> {
        let deadline = Instant::now() + timeout;
        let mut received = self.received.lock();
        while received.answers.is_empty() && !received.has_ended {
            self.read(&mut received, deadline.saturating_duration_since(Instant::now()));
            if Instant::now() >= deadline {
                break;
            }
        }
        received.answers.pop_front()
    }

    pub fn have_ended(&self) -> bool {
        self.received.lock().has_ended
    }

    fn read(&self, Received { lines, answers, has_ended }: &mut Received, timeout: Duration) {
        let timeout = PollTimeout::try_from(timeout.as_micros().div_ceil(1000));
        if self.is_readable(timeout.unwrap_or(PollTimeout::MAX)) {
            *has_ended = !lines.read(&self.pipe, |line| match parse(line) {
                Some(answer) => answers.extend((answers.len() < MOST_KEPT).then_some(answer)),
                None => output::log(line),
            });
        }
    }

    fn is_readable(&self, timeout: PollTimeout) -> bool {
        poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }
}
