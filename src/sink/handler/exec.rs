//! `exec:COMMAND`: starts the user's program (the handler) for each batch, and reads its exit code.
//!
//! The handler's stdin is a file that is already complete, so the end of its input always means the
//! end of a transaction, and never that walstep has died.

use std::fs::File;
use std::io::{self, Seek, Write};

use super::process::{Launcher, TICK};
use crate::error::{Error, Kind, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::watchdog;
use crate::sink::contract::{Inspect, Request, Sink, SinkPosition, Stream, Unit};
use crate::sink::options::SinkOptions;

/// The exit code by which a handler rejects its input: `EX_DATAERR` of sysexits.h.
const REJECTION: i32 = 65;

struct Exec {
    launcher: Launcher,
    /// What has been sent since the last commit. The file has no name.
    input: Option<File>,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    Ok(Box::new(Exec { launcher: Launcher::new(&options)?, input: None }))
}

impl Exec {
    fn run(&self, mut input: File) -> Result<()> {
        // The two handles share an offset, which shows how far the handler has read.
        let stdin = input.rewind().and_then(|()| input.try_clone());
        let mut process = self.launcher.start(stdin.map_err(|error| self.disk(error))?, None)?;
        let mut timer = self.launcher.stall_timer();
        loop {
            match process.wait(TICK) {
                None => timer.check(input.stream_position().unwrap_or(0))?,
                Some(status) if status.success() => return Ok(()),
                Some(status) if status.code() == Some(REJECTION) => {
                    return Err(process.failure(status).with_kind(Kind::Rejected));
                }
                Some(status) => return Err(process.failure(status)),
            }
        }
    }

    fn disk(&self, error: io::Error) -> Error {
        let folder = self.launcher.folder.display();
        Error::disk(format!("keep the handler's input in {folder}"), &error)
    }
}

impl Sink for Exec {
    fn unit(&self) -> Unit {
        Unit::HandOver
    }

    fn open(&mut self, stream: &Stream) -> Result<SinkPosition> {
        self.check(Some(stream))
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let _watch = watchdog::watch_disk("writing the handler's input");
        let input = self.input.take();
        let input = input.map_or_else(|| tempfile::tempfile_in(&self.launcher.folder), Ok);
        let input = input.and_then(|mut input| input.write_all(&request.lines).map(|()| input));
        self.input = Some(input.map_err(|error| self.disk(error))?);
        Ok(())
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        self.input.take().map_or(Ok(()), |input| self.run(input))?;
        Ok(through)
    }

    fn abort(&mut self) {
        self.input = None;
    }
}

impl Inspect for Exec {
    /// Leaves out the command, which may hold a secret.
    fn describe(&self) -> String {
        "the exec: handler".to_owned()
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<SinkPosition> {
        self.launcher.check_command().map(|()| SinkPosition::Nothing)
    }
}
