//! Tells whether two names lead to one file, also before that file exists.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::state::parent;

/// Linux follows at most this many symbolic links in one path.
const MOST_SYMLINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileId {
    Existing {
        device: u64,
        inode: u64,
    },
    /// Where the file would be created, with every symbolic link followed.
    Missing(PathBuf),
}

impl FileId {
    /// `None` for a pipe, a terminal or a device, which writers may share.
    pub fn of(metadata: &Metadata) -> Option<Self> {
        let id = FileId::Existing { device: metadata.dev(), inode: metadata.ino() };
        metadata.is_file().then_some(id)
    }

    pub fn at(path: &Path) -> Option<Self> {
        if let Ok(metadata) = fs::metadata(path) {
            return FileId::of(&metadata);
        }
        let mut path = path.to_owned();
        for _ in 0..MOST_SYMLINKS {
            let Ok(target) = fs::read_link(&path) else { break };
            path = parent(&path).join(target);
        }
        let folder = fs::canonicalize(parent(&path)).ok()?;
        Some(FileId::Missing(folder.join(path.file_name()?)))
    }
}
