//! What a handler prints. It goes to the log, and the end of its stderr into any error.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};

use crate::error::Result;
use crate::{log_scope, watchdog};

/// Of a longer line, only the start is kept.
const LONGEST_LINE: u64 = 2000;
const LAST_LINES: usize = 3;
/// How long to wait for the end of a pipe after the handler's own. A child may hold it open.
pub const LINGER: Duration = Duration::from_millis(250);

/// Gives each line to `take` on a thread of its own, until the pipe ends.
pub fn each_line(
    pipe: impl Read + Send + 'static,
    mut take: impl FnMut(&str) + Send + 'static,
) -> Result<()> {
    let route = log_scope::current();
    watchdog::spawn("handler output", move || {
        let _scope = log_scope::enter(route);
        let mut pipe = BufReader::new(pipe);
        let mut line = Vec::new();
        while let Ok(1..) = (&mut pipe).take(LONGEST_LINE).read_until(b'\n', &mut line) {
            take(String::from_utf8_lossy(&line).trim_end());
            if !line.ends_with(b"\n") && pipe.skip_until(b'\n').is_err() {
                return;
            }
            line.clear();
        }
    })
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
    pub fn of(pipe: impl Read + Send + 'static) -> Result<Self> {
        let lines = Arc::new(Mutex::new(VecDeque::new()));
        let (open, ended) = bounded(0);
        let kept = lines.clone();
        each_line(pipe, move |line| {
            let _until_the_pipe_ends = &open;
            log(line);
            let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
            kept.extend((!line.is_empty()).then(|| line.trim_start().to_owned()));
            if kept.len() > LAST_LINES {
                kept.pop_front();
            }
        })?;
        Ok(LastLines { lines, ended })
    }

    /// For when the handler has ended.
    pub fn wait(&self, patience: Duration) -> Vec<String> {
        let _ended_or_held_by_a_child = self.ended.recv_timeout(patience);
        self.lines.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }
}
