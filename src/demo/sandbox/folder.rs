//! A private temporary folder that is removed when its value is dropped.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::process::Sweeper;

pub struct Folder {
    folder: TempDir,
    _sweeper: Sweeper,
}

impl Folder {
    pub fn new() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("walstep-").rand_bytes(12).permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir_in(parent())?;
        // A shell removes the folder if this process dies. Its pause lets a server stop first.
        let sweeper = Sweeper::new(r#"sleep 2; rm -rf -- "$1""#, folder.path().as_os_str())?;
        Ok(Self { folder, _sweeper: sweeper })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }
}

/// `TMPDIR`, unless a server run as another user could not enter it, or the name of a Unix socket
/// in it would be too long.
fn parent() -> PathBuf {
    let folder = std::env::temp_dir();
    let open = |path: &Path| fs::metadata(path).is_ok_and(|it| it.permissions().mode() & 1 != 0);
    let reachable = super::process::server_user().is_none() || folder.ancestors().all(open);
    let fits = folder.is_absolute() && folder.as_os_str().len() <= 60;
    if reachable && fits { folder } else { "/tmp".into() }
}
