//! JSON lines on standard output. "Delivered" means that the kernel has taken them.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use super::lines::Lines;
use super::{Courier, Sink};
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::model::transaction::Transaction;
use crate::watchdog;

pub struct Stdout {
    /// Not `io::Stdout`, whose buffer would copy each line again and search it for newlines.
    out: File,
    lines: Lines,
    timeout: Duration,
    /// A failed write left part of a line.
    torn: bool,
}

impl Stdout {
    pub fn new(timeout: Duration) -> Result<Self> {
        let out = io::stdout().as_fd().try_clone_to_owned().map_err(|error| failure(&error))?;
        Ok(Stdout { out: out.into(), lines: Lines::default(), timeout, torn: false })
    }
}

impl Sink for Stdout {
    fn describe(&self) -> String {
        "stdout".to_owned()
    }

    fn deliver(&mut self, batch: &[Transaction], _: Lsn, _: &mut dyn Courier) -> Result<()> {
        self.lines.write(batch, |chunk| {
            let _watch =
                watchdog::warn_after("writing to stdout, whose reader is slow,", self.timeout);
            let mend: &[u8] = if self.torn { b"\n" } else { b"" };
            for mut bytes in [mend, chunk] {
                while !bytes.is_empty() {
                    let (written, rest) = bytes.split_at(write(&mut self.out, bytes)?);
                    self.torn = written.last().map_or(self.torn, |&byte| byte != b'\n');
                    bytes = rest;
                }
            }
            Ok(())
        })
    }
}

fn write(out: &mut File, bytes: &[u8]) -> Result<usize> {
    match out.write(bytes) {
        Ok(0) => Err(failure(&io::ErrorKind::WriteZero.into())),
        Ok(count) => Ok(count),
        // Some parents hand down a pipe that does not block.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            std::thread::sleep(Duration::from_millis(1));
            Ok(0)
        }
        Err(error) => Err(failure(&error)),
    }
}

fn failure(error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::stopped(),
        _ => Error::disk("write to stdout", error),
    }
}
