//! JSON lines in a file, each exactly once.
//!
//! A batch is appended and synced before it counts as delivered. A failed write is cut off at once,
//! and a crash leaves a tail that the next start cuts. The file itself then tells how far it got.
//! Since it may have been rotated while we were dead, the state folder remembers its inode.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::contract::{Request, Sink, Stored, Stream, Unit};
use super::file_tail;
use super::options::Options;
use crate::error::{Error, Result};
use crate::id::{Mark, Tag};
use crate::lsn::Lsn;
use crate::state::record::{self, Record, Writer};
use crate::state::{parent, sync_parent};
use crate::watchdog::watch_disk;

/// Bounds the time of any one sync.
const SYNC_EVERY: usize = 64 << 20;

/// The file that we last wrote to.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastFile {
    pub inode: u64,
}

impl Record for LastFile {
    const FILE: &'static str = "file";
    const FORMAT: u32 = 1;
    const SIZE: usize = 512;
}

struct FileSink {
    path: PathBuf,
    state_folder: PathBuf,
    open: Option<File>,
    /// The length to go back to, from the start of a write until its sync or its undoing.
    undo: Option<u64>,
    /// The tag whose tail has been mended. From then on, our own position is the better one.
    mended: Option<Tag>,
    /// The last event that the file had then.
    held: Option<Mark>,
    /// A hand-over has begun, so the file must not change until its commit.
    writing: bool,
    unsynced: usize,
}

pub fn make(options: Options) -> Result<Box<dyn Sink>> {
    let path = options.after_scheme();
    Ok(Box::new(FileSink {
        path: options.env.path(path.strip_prefix("//").unwrap_or(path)),
        state_folder: options.folder,
        open: None,
        undo: None,
        mended: None,
        held: None,
        writing: false,
        unsynced: 0,
    }))
}

impl FileSink {
    /// The file that has our name now. The old one may have been renamed or removed.
    fn follow_rotation(&mut self) -> Result<File> {
        let _watch = watch_disk("opening the event file");
        let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
        let named = fs::metadata(&self.path).map(identity).ok();
        match self.open.take() {
            Some(file) if named.is_some() && named == file.metadata().map(identity).ok() => {
                Ok(file)
            }
            rotated => {
                drop(rotated);
                let file = open_locked(&self.path, true)?;
                let inode = file
                    .metadata()
                    .and_then(|metadata| sync_parent(&self.path).map(|()| metadata.ino()));
                let inode = inode.map_err(|error| failed(&self.path, &error))?;
                Writer::new(&self.state_folder).write(&LastFile { inode })?;
                Ok(file)
            }
        }
    }

    /// The file that we last wrote to, if it now has another name in the same folder.
    fn rotated_file(&self) -> Option<PathBuf> {
        let LastFile { inode } = record::read(&self.state_folder).ok()??;
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let mut entries = fs::read_dir(parent(&path)).ok()?.flatten();
        let entry = entries.find(|entry| entry.ino() == inode && entry.path().is_file())?;
        (Some(entry.file_name().as_os_str()) != path.file_name()).then(|| entry.path())
    }

    fn undo_failed_write(&mut self) -> Result<()> {
        if let (Some(file), Some(length)) = (&self.open, self.undo) {
            let _watch = watch_disk("cutting the event file");
            let cut = file.metadata().and_then(|now| file.set_len(length.min(now.len())));
            cut.map_err(|error| failed(&self.path, &error))?;
        }
        self.undo = None;
        Ok(())
    }

    fn begin(&mut self) -> Result<()> {
        self.undo_failed_write()?;
        let file = self.follow_rotation()?;
        let length = file_tail::end_line(self.open.insert(file));
        self.undo = Some(length.map_err(|error| failed(&self.path, &error))?);
        self.writing = true;
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        let _watch = watch_disk("syncing the event file");
        self.unsynced = 0;
        self.open.iter().try_for_each(File::sync_data).map_err(|error| failed(&self.path, &error))
    }
}

impl Sink for FileSink {
    fn describe(&self) -> String {
        format!("the file {}", self.path.display())
    }

    fn unit(&self) -> Unit {
        Unit::HandOver
    }

    fn file(&self) -> Option<Metadata> {
        fs::metadata(&self.path).ok()
    }

    fn open(&mut self, stream: &Stream) -> Result<Stored> {
        if self.mended != Some(stream.tag) {
            self.undo_failed_write()?;
            self.held = match self.rotated_file() {
                Some(path) if self.mended.is_none() => {
                    // Failing to open it is no obstacle: it may be anyone's file by now.
                    let mend = |file| {
                        file_tail::mend(&file, stream.tag).map_err(|error| failed(&path, &error))
                    };
                    open_locked(&path, false).map_or(Ok(None), mend)?
                }
                _ => None,
            };
            let file = self.follow_rotation()?;
            let held = file_tail::mend(self.open.insert(file), stream.tag);
            self.held = self.held.max(held.map_err(|error| failed(&self.path, &error))?);
            self.mended = Some(stream.tag);
        }
        let held = self.held.filter(|_| !stream.replay);
        Ok(held.map_or(Stored::Nothing, |held| Stored::AtLeast(held.lsn)))
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        if !self.writing {
            self.begin()?;
        }
        let lines = match self.held {
            Some(held) if request.first.mark <= held => file_tail::after(held, &request.lines),
            _ => &request.lines,
        };
        for piece in lines.chunks(SYNC_EVERY) {
            let _watch = watch_disk("writing the event file");
            let written = self.open.iter_mut().try_for_each(|file| file.write_all(piece));
            written.map_err(|error| failed(&self.path, &error))?;
            self.unsynced += piece.len();
            if self.unsynced >= SYNC_EVERY {
                self.sync()?;
            }
        }
        Ok(())
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        if std::mem::take(&mut self.writing) {
            self.sync()?;
            self.undo = None;
        }
        self.undo_failed_write().map(|()| through)
    }

    /// If the undoing fails as well, the next hand-over starts with it.
    fn abort(&mut self) {
        self.writing = false;
        drop(self.undo_failed_write());
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<Stored> {
        refuse_special(&self.path)?;
        check_writable(&self.path).map(|()| Stored::Nothing)
    }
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
