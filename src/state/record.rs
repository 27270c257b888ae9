//! Reads and writes records. A record is a small file that is overwritten in place: a checksum, a
//! space, JSON, padding and a newline.
//!
//! One write replaces the whole record, so `kill -9` leaves the old record or the new one. That
//! write needs no free space, so it works on a full disk. The first write, and any write that
//! changes the size, goes by way of a rename, so a record that exists is never empty.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files::{self, if_present};
use crate::error::{Error, Result};
use crate::pg::quote;
use crate::runtime::digest::digest;
use crate::runtime::watchdog::watch_disk;

const CHECKSUM_LEN: usize = 16;

pub trait Record: Serialize + DeserializeOwned {
    /// The file's name in the folder of its stream or route.
    const FILE: &'static str;
    const FORMAT: u32;
    /// The file is padded to a multiple of this. A disk writes 512 bytes whole or not at all.
    const SIZE: usize = 512;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    /// Written by a later release, in this format.
    Newer(u32),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub fn encode<T: Record>(record: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(T::SIZE);
    bytes.resize(CHECKSUM_LEN + 1, b' ');
    let _cannot_fail = serde_json::to_writer(&mut bytes, &Versioned { format: T::FORMAT, record });
    bytes.resize((bytes.len() + 1).next_multiple_of(T::SIZE) - 1, b' ');
    bytes.push(b'\n');
    let checksum = checksum(&bytes[CHECKSUM_LEN..]);
    bytes[..CHECKSUM_LEN].copy_from_slice(checksum.as_bytes());
    bytes
}

pub fn decode<T: Record>(bytes: &[u8]) -> Result<T, Unreadable> {
    let (stored, json) = bytes.split_at_checked(CHECKSUM_LEN).ok_or(Unreadable::Damaged)?;
    if stored != checksum(json).as_bytes() {
        return Err(Unreadable::Damaged);
    }
    match serde_json::from_slice::<Versioned<()>>(json) {
        Ok(Versioned { format, .. }) if format > T::FORMAT => Err(Unreadable::Newer(format)),
        _ => serde_json::from_slice(json).map_err(|_| Unreadable::Damaged),
    }
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", digest(bytes))
}

/// Gives `None` if there is no such record.
pub fn read<T: Record>(folder: &Path) -> Result<Option<T>> {
    let path = quote::shell_word(&folder.join(T::FILE).to_string_lossy());
    read_and_decode(folder)?.transpose().map_err(|unreadable| match unreadable {
        Unreadable::Damaged => Error::fatal(format!("{path} is damaged")).fix(format!(
            "Remove it with `rm {path}`; walstep then goes on from the slot, and may repeat what \
             it delivered last"
        )),
        Unreadable::Newer(format) => {
            Error::fatal(format!("{path} has format {format}, from a later walstep"))
                .fix("Run the walstep that wrote the file, or a later release")
        }
    })
}

/// Gives `None` if the record is missing, damaged or too new. A failed read is an error.
pub fn read_if_intact<T: Record>(folder: &Path) -> Result<Option<T>> {
    Ok(read_and_decode(folder)?.and_then(|decoded| decoded.ok()))
}

fn read_and_decode<T: Record>(folder: &Path) -> Result<Option<Result<T, Unreadable>>> {
    let _watch = watch_disk("reading the state folder");
    let path = folder.join(T::FILE);
    let read = || Ok(if_present(&path, fs::read)?.map(|bytes| decode(&bytes)));
    // A read that overlaps the running instance's write may mix old and new bytes.
    for _ in 0..4 {
        match read()? {
            Some(Err(Unreadable::Damaged)) => std::thread::yield_now(),
            decoded => return Ok(decoded),
        }
    }
    read()
}

/// Replaces the content of an open file in place.
pub fn set_content(file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

/// Writes a record by way of a rename, whatever its size, so that even a power cut leaves it whole.
pub fn replace<T: Record>(folder: &Path, record: &T) -> Result<()> {
    let _watch = watch_disk("writing to the state folder");
    let path = folder.join(T::FILE);
    let written = Writer::new(folder).replace(&path, &encode(record));
    written.map_err(|error| Error::disk(format!("write {}", path.display()), &error))
}

pub fn remove<T: Record>(folder: &Path) -> Result<()> {
    remove_file(&folder.join(T::FILE))
}

pub fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::disk(format!("remove {}", path.display()), &error))
        }
        _ => Ok(()),
    }
}

/// Writes one kind of record. Only the holder of the stream's lock may have one.
pub struct Writer {
    folder: PathBuf,
    /// The open file, and its size.
    file: Option<(Arc<File>, u64)>,
    /// The value of [`files::restorations`] when `file` was opened.
    restorations: u32,
}

impl Writer {
    pub fn new(folder: &Path) -> Self {
        Writer { folder: folder.to_owned(), file: None, restorations: 0 }
    }

    /// Does not sync.
    pub fn write<T: Record>(&mut self, record: &T) -> Result<()> {
        let _watch = watch_disk("writing to the state folder");
        self.overwrite(T::FILE, &encode(record)).map_err(|error| {
            Error::disk(format!("write {}", self.folder.join(T::FILE).display()), &error)
        })
    }

    /// Gives a handle on the record's file, so that another thread can sync without blocking
    /// writes.
    pub fn file(&self) -> Option<Arc<File>> {
        self.file.as_ref().map(|(file, _)| file.clone())
    }

    fn overwrite(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let restorations = files::restorations();
        if std::mem::replace(&mut self.restorations, restorations) != restorations {
            self.file = None;
        }
        if self.file.is_none()
            && let Ok(file) = File::options().write(true).open(self.folder.join(name))
        {
            files::make_private(&file);
            let size = file.metadata()?.len();
            self.file = Some((Arc::new(file), size));
        }
        match &self.file {
            Some((file, size)) if *size == bytes.len() as u64 => file.write_all_at(bytes, 0),
            _ => self.replace(&self.folder.join(name), bytes),
        }
    }

    fn replace(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let draft = path.with_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        self.file = Some((Arc::new(file), bytes.len() as u64));
        files::sync_parent(path)
    }
}
