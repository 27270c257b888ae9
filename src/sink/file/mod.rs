//! JSON lines in a file, each exactly once.
//!
//! A batch is appended and synced before it counts as delivered. A failed write is cut off at once,
//! and a crash leaves a tail that the next start cuts. The file's last line then gives the route's
//! position. A [`record`] helps if the file was rotated or restored, or its id prefix changed.

mod record;
mod survey;
pub mod tail;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::contract::{Inspect, OwnPosition, Request, Sink, SinkPosition, Stream, Unit};
use super::file_id::FileId;
use super::options::SinkOptions;
use crate::error::{Error, Result};
use crate::model::id::{Id, Mark, Tag};
use crate::protocol::lsn::Lsn;
use crate::runtime::watchdog::watch_disk;
use crate::state::last_commit::LastCommit;
use crate::state::record::Writer;
use crate::state::{self, parent, sync_parent};
pub use record::EventFileRecord;
use record::Written;
use survey::Survey;
use tail::Tail;

/// Syncing after this many bytes bounds the time of any one sync.
const SYNC_EVERY: u64 = 64 << 20;

struct FileSink {
    path: PathBuf,
    state_folder: PathBuf,
    writer: Writer,
    open: Option<File>,
    /// The open file's length after our last write. Any other length means that others changed it.
    length: Option<u64>,
    /// The write in progress, until it is synced or undone.
    append: Option<Append>,
    /// A batch is being written. Until its commit, the sink does not follow a rotation.
    writing: bool,
    /// `None` before `open` and in a replay, which records nothing.
    record: Option<EventFileRecord>,
    /// In a replay: the last replayed event that the file already holds.
    replayed: Option<Mark>,
    /// The file lacks events that were written to it, and the route has been told.
    is_rewound: bool,
}

struct Append {
    /// The file's length before the write, which undoing the write restores.
    start: u64,
    bytes: u64,
    unsynced: u64,
    last: Option<Id>,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let text = options.after_scheme();
    let typed = options.env.path(text.strip_prefix("//").unwrap_or(text));
    let last_file = state::record::read_if_intact::<EventFileRecord>(&options.folder)?;
    Ok(Box::new(FileSink {
        path: options.paths.resolve(typed, last_file.map(|file| file.inode))?,
        writer: Writer::new(&options.folder),
        state_folder: options.folder,
        open: None,
        length: None,
        append: None,
        writing: false,
        record: None,
        replayed: None,
        is_rewound: false,
    }))
}

impl FileSink {
    fn failed(&self, error: io::Error) -> Error {
        failed(&self.path, &error)
    }

    fn written(&mut self) -> Option<&mut Written> {
        self.record.as_mut()?.written.as_mut()
    }

    fn survey(&self, file: &File, stream: &Stream, earlier_tags: &[Tag]) -> Result<Survey> {
        let saved = state::record::read_if_intact(&self.state_folder)?;
        Survey::take(&self.path, file, saved, stream, earlier_tags).map_err(|it| self.failed(it))
    }

    /// Gives the file that is at `path`. The file that was open may have been renamed or removed.
    fn follow_rotation(&mut self) -> Result<File> {
        let _watch = watch_disk("opening the event file");
        let is_named = |file: &File| {
            file.metadata().is_ok_and(|metadata| FileId::of(&metadata) == FileId::at(&self.path))
        };
        if let Some(file) = self.open.take().filter(is_named) {
            return Ok(file);
        }
        self.length = None;
        let file = open_locked(&self.path, true)?;
        sync_parent(&self.path).map_err(|error| self.failed(error))?;
        Ok(file)
    }

    /// Writes the record to the state folder, and beside the event file if that folder allows it.
    fn save_record(&mut self) -> Result<()> {
        let Some(record) = &self.record else { return Ok(()) };
        if let Err(error) = record::write_beside(&self.path, record) {
            log::debug!("cannot write the record beside {}: {error}", self.path.display());
        }
        self.writer.write(record)
    }

    fn undo_failed_write(&mut self) -> Result<()> {
        if let (Some(file), Some(append)) = (&self.open, &self.append) {
            let _watch = watch_disk("cutting the event file");
            let length = file.metadata().map_err(|error| self.failed(error))?.len();
            let was_emptied = length < append.start + append.bytes && length <= append.bytes;
            let keep = if was_emptied { 0 } else { append.start.min(length) };
            file.set_len(keep).map_err(|error| self.failed(error))?;
        }
        self.append = None;
        Ok(())
    }

    /// Fails if `file` lacks events that were written: a backup may replace it while walstep runs.
    fn refuse_rewound(&mut self, file: &File) -> Result<()> {
        let Some(written) = self.written().cloned() else { return Ok(()) };
        let tail = Tail::read(file, &written.tags).map_err(|error| self.failed(error))?;
        if !tail.whole.or(tail.unfinished).is_some_and(|newest| written.goes_beyond(newest)) {
            return Ok(());
        }
        let cause = format!("{} has lost events that were written to it", self.path.display());
        Err(super::contract::lost(cause, &mut self.is_rewound))
    }

    fn begin_append(&mut self) -> Result<()> {
        self.undo_failed_write()?;
        let file = self.follow_rotation()?;
        let metadata = file.metadata().map_err(|error| self.failed(error))?;
        if self.length != Some(metadata.len()) {
            self.refuse_rewound(&file)?;
        }
        if let Some(record) = self.record.as_ref().filter(|record| record.inode != metadata.ino()) {
            // Recovery from a crash in mid-write needs the inode on record. So if saving fails, the
            // former record is put back, and the next attempt saves again.
            let former =
                self.record.replace(EventFileRecord { inode: metadata.ino(), ..record.clone() });
            self.save_record().inspect_err(|_| self.record = former)?;
        }
        let start = tail::ensure_final_newline(self.open.insert(file))
            .map_err(|error| self.failed(error))?;
        self.append = Some(Append { start, bytes: 0, unsynced: 0, last: None });
        self.writing = true;
        Ok(())
    }

    /// Syncs the batch. Fails if a rotation has removed or emptied the file during the write.
    fn finish_append(&mut self) -> Result<()> {
        let (Some(file), Some(append)) = (&self.open, &self.append) else { return Ok(()) };
        let metadata = sync(file).and_then(|()| file.metadata());
        let metadata = metadata.map_err(|error| self.failed(error))?;
        let Append { start, bytes, last, .. } = *append;
        if metadata.nlink() == 0 || metadata.len() < start + bytes {
            let path = self.path.display();
            return Err(Error::temporary(format!("{path} was removed or emptied during a write")));
        }
        self.append = None;
        self.length = Some(start + bytes);
        self.is_rewound = false;
        if let Some(written) = self.written() {
            written.last = last;
        }
        Ok(())
    }
}

impl Sink for FileSink {
    fn unit(&self) -> Unit {
        Unit::HandOver
    }

    fn open(&mut self, stream: &Stream) -> Result<SinkPosition> {
        self.undo_failed_write()?;
        let file = self.follow_rotation()?;
        let tags = self.written().filter(|_| !stream.replay).map(|written| written.tags.clone());
        let Survey { stored, record, tail, rotated } =
            self.survey(&file, stream, &tags.unwrap_or_default())?;
        if let Some((path, tail)) = &rotated {
            match open_locked(path, false) {
                Ok(file) => tail.cut(&file).map_err(|error| failed(path, &error))?,
                Err(error) if error.kind().is_transient() => return Err(error),
                Err(_is_no_longer_ours) => {}
            }
        }
        self.is_rewound = matches!(stored, SinkPosition::Rewound(_));
        // Don't cut a restored backup that has no whole transaction: it would then look rotated.
        if !self.is_rewound || tail.whole.is_some() {
            tail.cut(&file).map_err(|error| self.failed(error))?;
        }
        self.open = Some(file);
        self.length = None;
        if stream.replay {
            let kept = tail.kept.or(rotated.and_then(|(_, tail)| tail.kept));
            self.replayed = kept.map(|id| id.mark);
            self.record = None;
            return Ok(SinkPosition::Nothing);
        }
        self.record = Some(record);
        Ok(stored)
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        if !self.writing {
            self.begin_append()?;
        }
        let (Some(mut file), Some(append)) = (self.open.as_ref(), &mut self.append) else {
            return Err(Error::temporary("the event file is not open"));
        };
        for piece in request.lines.chunks(SYNC_EVERY as usize) {
            let _watch = watch_disk("writing the event file");
            file.write_all(piece).map_err(|error| failed(&self.path, &error))?;
            append.bytes += piece.len() as u64;
            append.unsynced += piece.len() as u64;
            if append.unsynced >= SYNC_EVERY {
                append.unsynced = 0;
                sync(file).map_err(|error| failed(&self.path, &error))?;
            }
        }
        append.last = Some(request.last);
        Ok(())
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        if std::mem::take(&mut self.writing) {
            self.finish_append()?;
        }
        self.undo_failed_write()?;
        if let Some(written) = self.written() {
            written.through = through;
        }
        // The events are safe in the file, and the record may lag behind them.
        if let Err(error) = self.save_record() {
            log::debug!("{error}");
        }
        Ok(through)
    }

    /// If the write cannot be undone now, `begin_append` tries again before the next write.
    fn abort(&mut self) {
        self.writing = false;
        drop(self.undo_failed_write());
    }

    fn own_position(&mut self) -> Option<&mut dyn OwnPosition> {
        Some(self)
    }
}

impl OwnPosition for FileSink {
    fn resume(&mut self, from: Lsn, after_gap: bool) -> Result<()> {
        if let Some(written) = self.written() {
            written.last_commit.take_if(|_| after_gap);
            written.through = from;
        }
        // After a rewind, keep the old record: it proves the loss until the position moves back.
        if std::mem::take(&mut self.is_rewound) { Ok(()) } else { self.save_record() }
    }

    fn last_stored(&self) -> Option<Mark> {
        self.replayed
    }

    fn last_commit(&self) -> Option<LastCommit> {
        self.record.as_ref()?.written.as_ref()?.last_commit
    }

    fn note_last_commit(&mut self, last_commit: Option<LastCommit>) {
        if let Some(written) = self.written() {
            written.last_commit = last_commit;
        }
    }
}

impl Inspect for FileSink {
    fn describe(&self) -> String {
        format!("the file {}", self.path.display())
    }

    fn file(&self) -> Option<FileId> {
        FileId::at(&self.path)
    }

    fn check(&mut self, stream: Option<&Stream>) -> Result<SinkPosition> {
        refuse_special(&self.path)?;
        check_writable(&self.path)?;
        let file = state::if_accessible(File::open(&self.path)).map_err(|it| self.failed(it))?;
        let Some((stream, file)) = stream.zip(file) else { return Ok(SinkPosition::Nothing) };
        let Survey { stored, record, .. } = self.survey(&file, stream, &[])?;
        self.record = Some(record);
        Ok(stored)
    }
}

fn sync(file: &File) -> io::Result<()> {
    let _watch = watch_disk("syncing the event file");
    file.sync_data()
}

fn open_locked(path: &Path, create: bool) -> Result<File> {
    refuse_special(path)?;
    let file = File::options().read(true).append(true).create(create).open(path);
    let file = file.map_err(|error| failed(path, &error))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(Error::fatal(format!("another process has locked {}", path.display()))
                .fix("Give each stream a file of its own"))
        }
        // A file system without locks is no reason to stop.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

fn refuse_special(path: &Path) -> Result<()> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::fatal(format!("{} is not a regular file", path.display()))
            .fix("Name a file, or use --sink stdout for a pipe or a device"));
    }
    Ok(())
}

/// Whether this user could write to the file, or create it.
pub fn check_writable(path: &Path) -> Result<()> {
    let subject = if path.exists() { path } else { parent(path) };
    access(subject, AccessFlags::W_OK).map_err(|error| failed(path, &error.into()))
}

fn failed(path: &Path, error: &io::Error) -> Error {
    Error::disk(format!("write {}", path.display()), error)
}
