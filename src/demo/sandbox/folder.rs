//! A private temporary folder that is removed with its owner.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::process::Sweeper;
use super::random::random;

pub struct Folder {
    path: PathBuf,
    _sweeper: Sweeper,
}

impl Folder {
    pub fn new() -> io::Result<Self> {
        let path = parent().join(format!("walstep-{:012x}", random()? >> 80));
        // The pause lets a server in the folder stop first.
        let sweeper = Sweeper::new(r#"sleep 2; rm -rf -- "$1""#, path.as_os_str())?;
        DirBuilder::new().mode(0o700).create(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot create {}: {error}", path.display()))
        })?;
        Ok(Self { path, _sweeper: sweeper })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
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
