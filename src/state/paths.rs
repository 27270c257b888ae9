//! Where the relative paths of a stream's event and dead-letter files lead.
//!
//! A relative path starts at the working directory of the first run that uses it. The state folder
//! remembers the absolute path, so a command from another folder goes on in the same file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::record::{self, Record};
use super::{Storage, parent};
use crate::error::Result;

/// Enough for both files of every route, while names with a date in them do not pile up.
const MOST_FILES: usize = 256;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    /// Where this record was written. A state folder that was moved or copied with the project
    /// around it must not lead back to the files of the original.
    pub state_folder: PathBuf,
    /// The most recently added file comes last.
    pub files: Vec<Resolved>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolved {
    pub relative: PathBuf,
    pub absolute: PathBuf,
}

impl Record for Paths {
    const FILE: &'static str = "paths";
    const FORMAT: u32 = 1;
}

pub struct RelativePaths {
    state_folder: PathBuf,
    storage: Storage,
    config_file: Option<PathBuf>,
    /// The paths that were resolved, until `remember` has written them.
    pending: Mutex<Vec<Resolved>>,
}

impl RelativePaths {
    pub fn new(state_folder: &Path, storage: Storage, config_file: Option<&Path>) -> Self {
        RelativePaths {
            state_folder: state_folder.to_owned(),
            storage,
            config_file: config_file.map(Path::to_owned),
            pending: Mutex::default(),
        }
    }

    /// Gives the path to open for `typed`. `last_inode` is the inode of the file that the route
    /// last wrote to. If the path is not remembered yet, the inode can identify the file beside the
    /// config file, where a crontab's `cd` usually leads.
    pub fn resolve(&self, typed: PathBuf, last_inode: Option<u64>) -> Result<PathBuf> {
        if typed.is_absolute() {
            return Ok(typed);
        }
        let Ok(here) = path::absolute(&typed) else { return Ok(typed) };
        let relative = typed.strip_prefix(".").unwrap_or(&typed).to_owned();
        let remembered = self.remembered()?.into_iter().find(|file| file.relative == relative);
        let remembered = remembered.map(|file| file.absolute).filter(|path| parent(path).is_dir());
        let beside_config = || {
            let path = fs::canonicalize(parent(self.config_file.as_ref()?)).ok()?.join(&relative);
            (fs::metadata(&path).ok()?.ino() == last_inode?).then_some(path)
        };
        let absolute = remembered.or_else(beside_config).unwrap_or_else(|| here.clone());
        self.pending.lock().push(Resolved { relative, absolute: absolute.clone() });
        Ok(if absolute == here { typed } else { absolute })
    }

    /// Writes the resolved paths to the state folder. The caller must hold the stream's lock.
    pub fn remember(&self) -> Result<()> {
        let mut pending = self.pending.lock();
        let mut files = self.remembered()?;
        if pending.iter().all(|file| files.contains(file)) {
            return Ok(());
        }
        for file in pending.iter() {
            files.retain(|earlier| earlier.relative != file.relative);
            files.push(file.clone());
        }
        let files = files.split_off(files.len().saturating_sub(MOST_FILES));
        self.storage.write(&self.state_folder, &Paths { state_folder: self.location(), files })?;
        pending.clear();
        Ok(())
    }

    fn remembered(&self) -> Result<Vec<Resolved>> {
        let paths = record::read_if_intact::<Paths>(&self.state_folder)?;
        let paths = paths.filter(|paths| paths.state_folder == self.location());
        Ok(paths.map(|paths| paths.files).unwrap_or_default())
    }

    fn location(&self) -> PathBuf {
        fs::canonicalize(&self.state_folder).unwrap_or_else(|_| self.state_folder.clone())
    }
}
