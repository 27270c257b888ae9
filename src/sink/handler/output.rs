//! Logs what a handler prints, and keeps the last lines of its stderr for an error message.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use crate::error::Result;
use crate::runtime::{log_scope, watchdog};

/// A longer line is cut to this many bytes.
const LONGEST_LINE: usize = 2000;
const PIPE_CAPACITY: usize = 64 << 10;
const LAST_LINES: usize = 3;
/// How long to wait for the end of a pipe once the handler has exited. A child may hold it open.
pub const LINGER: Duration = Duration::from_millis(250);

/// Cuts what comes from a pipe into lines.
pub struct Lines {
    buffer: Vec<u8>,
    unfinished: Vec<u8>,
}

impl Default for Lines {
    fn default() -> Self {
        Lines { buffer: vec![0; PIPE_CAPACITY], unfinished: Vec::new() }
    }
}

impl Lines {
    /// Reads once, and gives `take` each line that this completes. Returns false at the pipe's end.
    pub fn read(&mut self, mut pipe: impl Read, mut take: impl FnMut(&str)) -> bool {
        let (bytes, goes_on) = match pipe.read(&mut self.buffer) {
            Ok(count @ 1..) => (&self.buffer[..count], true),
            Err(error) if error.kind() == ErrorKind::Interrupted => return true,
            Ok(0) | Err(_) => (&b"\n"[..], false),
        };
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = LONGEST_LINE - self.unfinished.len();
            self.unfinished.extend(piece.iter().take(room));
            if piece.ends_with(b"\n") {
                take(String::from_utf8_lossy(&self.unfinished).trim_end());
                self.unfinished.clear();
            }
        }
        goes_on
    }
}

pub fn log(line: &str) {
    if !line.is_empty() {
        log::info!("handler: {line}");
    }
}

/// The last lines of a pipe that is being logged.
pub struct LastLines {
    lines: Arc<Mutex<VecDeque<String>>>,
    ended: Receiver<()>,
}

impl LastLines {
    pub fn of(mut pipe: impl Read + Send + 'static) -> Result<Self> {
        let lines = Arc::new(Mutex::new(VecDeque::new()));
        let kept = lines.clone();
        let route = log_scope::current();
        let keep = move |line: &str| {
            log(line);
            let mut kept = kept.lock();
            kept.extend((!line.is_empty()).then(|| line.trim_start().to_owned()));
            if kept.len() > LAST_LINES {
                kept.pop_front();
            }
        };
        let ended = watchdog::spawn_for_answer("handler output", move || {
            let _scope = log_scope::enter(route);
            let mut lines = Lines::default();
            while lines.read(&mut pipe, &keep) {}
        })?;
        Ok(LastLines { lines, ended })
    }

    /// Gives the last lines of a handler that has exited, waiting up to `timeout` for more.
    pub fn wait(&self, timeout: Duration) -> Vec<String> {
        let _ended_or_kept_open_by_a_child = self.ended.recv_timeout(timeout);
        self.lines.lock().iter().cloned().collect()
    }
}
