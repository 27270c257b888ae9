//! A stream's state folder: its lock, and the records of its position, status and health.

pub mod backfill;
pub mod columns;
pub mod comparisons;
pub mod cutover;
pub mod health;
pub mod last_commit;
pub mod limit;
pub mod lock;
pub mod note;
pub mod paths;
pub mod position;
pub mod record;
pub mod requests;
pub mod routes;
pub mod selection;
pub mod snapshots;
pub mod status;

use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;

use crate::error::{Error, Result};
use record::{Record, Writer};

/// Where a command writes its records. Either way, the command first reads the state folder's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// In the state folder. The command must hold the stream's lock.
    Disk,
    /// In memory only. So `tail` and `replay` drive the real routes, and change no record.
    Memory,
}

impl Storage {
    pub fn writer(self, folder: &Path) -> Option<Writer> {
        (self == Storage::Disk).then(|| Writer::new(folder))
    }

    /// Opens the record's file for this one write, and so suits a record that seldom changes.
    pub fn write<T: Record>(self, folder: &Path, record: &T) -> Result<()> {
        self.writer(folder).map_or(Ok(()), |mut writer| writer.write(record))
    }

    /// Where large transactions spill. `tail` may run before any command has made the state folder.
    pub fn spill_folder(self, folder: &Path) -> Arc<Path> {
        let is_missing = self == Storage::Memory && !folder.is_dir();
        if is_missing { std::env::temp_dir().into() } else { folder.into() }
    }
}

/// The folder is private, since large transactions spill there.
pub fn create_folder(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| {
        Error::disk(format!("create the state folder {}", folder.display()), &error)
            .fix("Choose a folder that this user can write with --state-dir")
    })
}

/// Reads a file or folder of the state folder. Gives `None` only if there is none.
fn if_present<'a, T>(
    path: &'a Path,
    read: impl Fn(&'a Path) -> io::Result<T>,
) -> Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match read(path) {
        Ok(found) => Ok(Some(found)),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        Err(error) => Err(Error::disk(format!("read {}", path.display()), &error)),
    }
}

/// For a read in a folder that others use too. Gives `None` if the file is missing, closed to this
/// user, or no regular file. Any other failure, such as a lack of descriptors, stays an error.
pub fn if_accessible<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    use Errno::{EACCES, EAGAIN, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENXIO, EPERM, EROFS};
    match read.as_ref().err().and_then(io::Error::raw_os_error).map(Errno::from_raw) {
        Some(ENOENT | ENAMETOOLONG | EACCES | EPERM | EROFS | ELOOP | EISDIR | ENXIO | EAGAIN) => {
            Ok(None)
        }
        _ => read.map(Some),
    }
}

/// Closes an existing file to other users. A failure is ignored: only the file's owner may do this.
fn make_private(file: &File) {
    let _ = file.set_permissions(Permissions::from_mode(0o600));
}

/// The folder that holds a file. For a bare name, that is the working directory.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a file's name survive a power cut.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}
