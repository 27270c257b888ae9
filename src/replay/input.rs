//! The file that `replay` reads, line by line, and the check that every line is an event.
//!
//! Only what has been checked is ever read for sending, however the file grows meanwhile.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::format::decode::{Decoder, Line};
use crate::model::{Change, Commit};
use crate::pg::quote;
use crate::runtime::watchdog::{self, watch_disk};
use crate::runtime::{memory, shutdown, units};
use crate::state;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The limit exists because a change stores its old and new rows under one 32-bit length.
const LONGEST_LINE: usize = 2 << 30;
/// A line is in memory several times: as read, as a parsed change, and as sent.
const COPIES_OF_A_LINE: usize = 4;

pub struct Input {
    /// The path, or `stdin`, for messages.
    pub name: String,
    file: File,
    /// How many bytes at the start are known to hold only events.
    checked: Option<u64>,
}

/// One event of the file.
pub struct InputEvent<'a> {
    /// The number of the event's line, from 1.
    pub number: u64,
    /// The number of the event's line if blank lines are not counted.
    pub place: u64,
    pub text: &'a [u8],
    pub line: &'a Line<'a>,
    pub commit: Option<Commit>,
    pub change: Change<'a>,
}

impl Input {
    /// `-` is stdin. A pipe can be read only once, so it is first copied to an unlinked file.
    pub fn open(path: &Path, state_folder: &Path) -> Result<Self> {
        let (name, file) = if path.as_os_str() == "-" {
            ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
        } else {
            (path.display().to_string(), File::open(path))
        };
        let unreadable = |error| {
            Error::usage(format!("cannot read {name}: {error}"))
                .fix("Name a file of events or dead letters, or - for stdin")
        };
        let mut file = file.map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if metadata.is_dir() {
            return Err(unreadable(io::ErrorKind::IsADirectory.into()));
        }
        if !metadata.is_file() {
            file = spool(file, state_folder, &name)?;
        }
        Ok(Input { name, file, checked: None })
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.file.metadata().map_err(|error| unreadable(&self.name, &error))
    }

    /// Checks and visits every event, unless the file was already checked at its present length.
    pub fn check(&mut self, visit: impl FnMut(&InputEvent<'_>) -> Result<()>) -> Result<()> {
        let length = self.metadata()?.len();
        if self.checked != Some(length) {
            self.read(length, visit)?;
            self.checked = Some(length);
        }
        Ok(())
    }

    /// Visits the events that were checked.
    pub fn for_each(&self, visit: impl FnMut(&InputEvent<'_>) -> Result<()>) -> Result<()> {
        self.read(self.checked.unwrap_or(0), visit)
    }

    fn read(
        &self,
        length: u64,
        mut visit: impl FnMut(&InputEvent<'_>) -> Result<()>,
    ) -> Result<()> {
        (&self.file).rewind().map_err(|error| unreadable(&self.name, &error))?;
        let mut reader = BufReader::with_capacity(64 << 10, (&self.file).take(length));
        let mut decoder = Decoder::default();
        let mut buffer = Vec::new();
        let mut place = 0;
        for number in 1.. {
            shutdown::check()?;
            let at_line = |error: Error| error.context(format!("{}, line {number}", self.name));
            self.read_line(&mut reader, &mut buffer).map_err(at_line)?;
            let text = content(&buffer);
            if buffer.is_empty() {
                break;
            }
            if text.is_empty() {
                continue;
            }
            place += 1;
            let damaged = |error: Error| at_line(explain(error, text));
            let is_torn = !buffer.ends_with(b"\n") && text.starts_with(b"{\"") && place > 1;
            let line = &Line::parse(text).map_err(damaged).map_err(|error| {
                if is_torn { error.fix(self.how_to_stop_before(number)) } else { error }
            })?;
            let commit = line.commit().map_err(damaged)?;
            let change = decoder.change(line).map_err(damaged)?;
            visit(&InputEvent { number, place, text, line, commit, change })?;
        }
        match reader.into_inner().limit() {
            0 => Ok(()),
            _ => Err(Error::fatal(format!("{} was cut short while it was being read", self.name))
                .fix("Replay a copy that nothing else changes")),
        }
    }

    fn how_to_stop_before(&self, number: u64) -> String {
        format!(
            "Nothing was sent. If a crash has torn the file's end, send the lines before it with \
             `head -n {} {} | walstep replay -`",
            number - 1,
            quote::shell_word(&self.name)
        )
    }

    /// Reads one line into `line`, but only the start of a long line that cannot be an event.
    fn read_line(&self, reader: &mut impl BufRead, line: &mut Vec<u8>) -> Result<()> {
        line.clear();
        line.shrink_to(memory::LARGE);
        loop {
            let _watch = watch_disk("reading the file to replay");
            let read = reader.take(memory::LARGE as u64).read_until(b'\n', line);
            let read = read.map_err(|error| unreadable(&self.name, &error))?;
            if read < memory::LARGE || line.ends_with(b"\n") || !content(line).starts_with(b"{") {
                return Ok(());
            }
            if line.len() >= LONGEST_LINE {
                let limit = units::size(LONGEST_LINE as u64);
                return Err(Error::fatal(format!("the line is longer than the limit of {limit}")));
            }
            if !memory::has_room(line.len(), line.len() * COPIES_OF_A_LINE) {
                return Err(memory::too_large("the start of the line alone", line.len()));
            }
        }
    }
}

/// The line without white space or a byte order mark, which joined files may have on any line.
fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii()
}

/// The error for a line that is not an event. Recognises gzip, UTF-16, arrays and indented JSON.
fn explain(error: Error, text: &[u8]) -> Error {
    let (cause, fix) = match text {
        [0x1f, 0x8b, ..] => ("it is compressed", "Use `gunzip -c FILE | walstep replay -`"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, b'"', 0, ..] | [0, b'{', ..] => {
            ("it is UTF-16", "Save the file as UTF-8")
        }
        b"{" => ("it is spread over several lines", "Put each event on one line, as `jq -c` does"),
        [b'[', ..] => ("it is an array", "Put each event on one line, as `jq -c '.[]'` does"),
        _ => (error.cause(), "Fix or remove that line. Nothing was sent"),
    };
    Error::fatal(format!("this is not an event: {cause}")).fix(fix)
}

/// Copies a pipe to an unlinked file in `folder`.
fn spool(mut pipe: File, folder: &Path, name: &str) -> Result<File> {
    let failed = |error| Error::disk(format!("copy {name} to {}", folder.display()), &error);
    state::create_folder(folder)?;
    let mut file = tempfile::tempfile_in(folder).map_err(failed)?;
    // The writer may be slow or a terminal, so only a request to stop ends the wait.
    let copy = move || io::copy(&mut pipe, &mut file).map(|_| file);
    let answered = watchdog::spawn_for_answer("spool", copy)?;
    loop {
        shutdown::check()?;
        if let Ok(copied) = answered.recv_timeout(Duration::from_millis(100)) {
            return copied.map_err(failed);
        }
    }
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    Error::fatal(format!("cannot read {name}: {error}"))
}
