//! The files that settings were read from, kept as they were read.
//!
//! A reload hands these bytes on, so the settings that it has checked are the ones that it takes,
//! whatever is edited meanwhile. They hold secrets, and are never written to the state folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files(BTreeMap<PathBuf, Content>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Content {
    bytes: Vec<u8>,
    is_pipe: bool,
}

impl Files {
    /// Gives up to `most` bytes from the start of the file, which is read only the first time.
    pub(super) fn read(&mut self, path: &Path, most: u64) -> io::Result<Vec<u8>> {
        if let Some(known) = self.0.get(path) {
            return Ok(known.bytes.clone());
        }
        let file = File::open(path)?;
        let is_pipe = !file.metadata()?.is_file();
        let mut bytes = Vec::new();
        file.take(most).read_to_end(&mut bytes)?;
        self.0.insert(path.to_owned(), Content { bytes: bytes.clone(), is_pipe });
        Ok(bytes)
    }

    /// The files that cannot be read a second time.
    pub fn pipes(&self) -> Files {
        let mut pipes = self.clone();
        pipes.0.retain(|_, content| content.is_pipe);
        pipes
    }

    pub fn can_change(&self) -> bool {
        self.0.values().any(|content| !content.is_pipe)
    }

    pub(super) fn content(&self, path: &Path) -> Option<&[u8]> {
        Some(&self.0.get(path)?.bytes)
    }
}
