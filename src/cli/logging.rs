//! The log: one line for each record, on stderr. Control characters are escaped.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use log::LevelFilter;
use parking_lot::Mutex;

use crate::runtime::log_scope::LIVE;
use crate::runtime::{clock, log_scope, watchdog};

const BETWEEN_PROGRESS_LINES: Duration = Duration::from_secs(10);
const ERASE_LINE: &str = "\r\x1b[K";

/// These crates would log URLs and statements, with the secrets and values in them.
const SILENCED: [&str; 5] = ["ureq", "ureq_proto", "rustls", "postgres", "tokio_postgres"];

/// `filter` is `RUST_LOG`.
pub fn start(filter: Option<&str>) {
    let terminal = io::stderr().is_terminal();
    let last_progress = Mutex::new(Instant::now());
    let mut builder = env_logger::Builder::new();
    builder.filter_level(LevelFilter::Info).parse_filters(filter.unwrap_or_default());
    for module in SILENCED {
        builder.filter_module(module, LevelFilter::Off);
    }
    builder.target(env_logger::Target::Pipe(Box::new(WatchedStderr))).format(move |out, record| {
        let text = one_line(&match log_scope::current() {
            Some(route) => format!("route {route}: {}", record.args()),
            None => record.args().to_string(),
        });
        if record.target() == LIVE {
            if terminal {
                return write!(out, "{ERASE_LINE}{text}");
            }
            let mut last_progress = last_progress.lock();
            if last_progress.elapsed() < BETWEEN_PROGRESS_LINES {
                return Ok(());
            }
            *last_progress = Instant::now();
        }
        let erase = if terminal { ERASE_LINE } else { "" };
        writeln!(out, "{erase}{:.0} {:<5} {text}", clock::display(clock::now()), record.level())
    });
    let _already_started = builder.try_init();
}

/// Escapes what would start a new line or steer a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { line.extend(letter.escape_default()) } else { line.push(letter) }
    }
    line
}

/// Stderr whose writes the watchdog times, so that a full pipe cannot silently stall the stream.
struct WatchedStderr;

impl Write for WatchedStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _watch = watchdog::watch_disk("writing to stderr");
        io::stderr().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
