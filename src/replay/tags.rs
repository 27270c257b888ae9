//! Gives each line of a replay a tag (the first part of an event's id), such that one id never
//! stands for two different events.
//!
//! For each tag, the state folder keeps a file of the hashes of its lines: eight bytes each,
//! big-endian, in order. A replay keeps a tag for as long as its lines match those hashes, and
//! appends the hashes of any further lines. The first line that differs starts a section under
//! another tag, which is compared likewise.
//!
//! The hashes are synced before anything is sent. A crash may leave a part of the last hash.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::model::id::Tag;
use crate::runtime::digest::digest;
use crate::runtime::watchdog::watch_disk;
use crate::state::{create_folder, sync_parent};

const FOLDER: &str = "replays";
const HASH_SIZE: usize = size_of::<u64>();

/// The lines that share a tag.
pub struct Section {
    /// The number of the section's first line, not counting blank lines. 0 for the first section.
    pub start: u64,
    pub tag: Tag,
    /// An earlier replay has left hashes under this tag.
    pub was_known: bool,
}

pub struct Tags {
    folder: PathBuf,
    sections: Vec<Section>,
    hashes: Hashes,
    /// Replays that only print hold no lock on the stream, so several may run at once.
    _locked_folder: File,
}

/// The hash file of the current section's tag. `unread` hashes are still to be compared.
struct Hashes {
    tag: Tag,
    path: PathBuf,
    reader: BufReader<File>,
    unread: u64,
    writer: BufWriter<File>,
}

impl Tags {
    pub fn open(state_folder: &Path, first: Tag) -> Result<Self> {
        let folder = state_folder.join(FOLDER);
        create_folder(&folder)?;
        let _locked_folder = File::open(&folder).map_err(|error| failed(&folder, &error))?;
        let watch = watch_disk("waiting for another replay");
        let _unless_the_file_system_has_no_locks = _locked_folder.lock();
        drop(watch);
        let hashes = Hashes::open(&folder, first).map_err(|error| failed(&folder, &error))?;
        Ok(Tags { folder, sections: vec![hashes.section_at(0)], hashes, _locked_folder })
    }

    /// Compares or records the next line to be sent. Starts a new section if the line differs.
    pub fn add(&mut self, place: u64, text: &[u8]) -> Result<()> {
        let _watch = watch_disk("noting the lines of a replay");
        let line = digest([place, digest(text)].map(u64::to_be_bytes).as_flattened());
        let failed = |error| failed(&self.folder, &error);
        while !self.hashes.match_or_append(line).map_err(failed)? {
            let tag = self.hashes.tag.after_difference(line);
            self.hashes = Hashes::open(&self.folder, tag).map_err(failed)?;
            self.sections.push(self.hashes.section_at(place));
        }
        Ok(())
    }

    /// Syncs the hashes, and gives the sections. Only the last section can have gained lines.
    pub fn finish(mut self) -> Result<Vec<Section>> {
        let _watch = watch_disk("noting the lines of a replay");
        let Hashes { path, writer, .. } = &mut self.hashes;
        let synced = writer.flush().and_then(|()| writer.get_ref().sync_data());
        let synced =
            synced.and_then(|()| sync_parent(path)).and_then(|()| sync_parent(&self.folder));
        synced.map_err(|error| failed(&self.folder, &error))?;
        Ok(self.sections)
    }
}

impl Hashes {
    fn open(folder: &Path, tag: Tag) -> io::Result<Self> {
        let path = folder.join(format!("{:08x}", tag.0));
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        let unread = file.metadata()?.len() / HASH_SIZE as u64;
        file.set_len(unread * HASH_SIZE as u64)?;
        let reader = BufReader::new(File::open(&path)?);
        Ok(Hashes { tag, path, reader, unread, writer: BufWriter::new(file) })
    }

    fn section_at(&self, start: u64) -> Section {
        Section { start, tag: self.tag, was_known: self.unread > 0 }
    }

    /// Whether `line` matches the next hash. Past the last hash, stores `line` and gives true.
    fn match_or_append(&mut self, line: u64) -> io::Result<bool> {
        if self.unread == 0 {
            return self.writer.write_all(&line.to_be_bytes()).map(|()| true);
        }
        let mut known = [0; HASH_SIZE];
        self.reader.read_exact(&mut known)?;
        self.unread -= 1;
        Ok(known == line.to_be_bytes())
    }
}

fn failed(folder: &Path, error: &io::Error) -> Error {
    Error::disk(format!("note the lines of this replay in {}", folder.display()), error)
}
