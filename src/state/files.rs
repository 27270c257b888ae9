//! What all files of the state folder have in common: they are private, and may be missing or deleted.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;

use crate::error::{Error, Result};

static RESTORATIONS: AtomicU32 = AtomicU32::new(0);

/// The folder is private, since large transactions spill there.
pub fn create_folder(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| {
        Error::disk(format!("create the state folder {}", folder.display()), &error)
            .fix("Choose a folder that this user can write with --state-dir")
    })
}

/// Reads a file or folder of the state folder. Gives `None` only if there is none.
pub fn if_present<'a, T>(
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
pub fn make_private(file: &File) {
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

/// How often the lock file was restored. A state file that was opened before the
/// latest restoration may have been deleted.
pub fn restorations() -> u32 {
    RESTORATIONS.load(Ordering::Relaxed)
}

pub fn count_restoration() {
    RESTORATIONS.fetch_add(1, Ordering::Relaxed);
}
