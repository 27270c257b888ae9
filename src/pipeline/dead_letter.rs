//! Appends rejected events to a file: each as it is, with an `error` field added at its end.
//!
//! The file is opened anew each time, so it may be moved or emptied whenever its owner likes.
//! A crash between the sync and the position's update writes the same events again.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::error::{Error, Result};
use crate::format::value::write_string;
use crate::sink::{Parcel, file_tail};
use crate::state::sync_parent;
use crate::watchdog::watch_disk;

pub fn append(path: &Path, parcel: &Parcel, error: &Error) -> Result<()> {
    let mut letters = Vec::new();
    for event in
        parcel.lines.split(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"}"))
    {
        letters.extend_from_slice(event);
        letters.extend_from_slice(br#","error":"#);
        write_string(error.cause().as_bytes(), &mut letters);
        letters.extend_from_slice(b"}\n");
    }
    write(path, &letters).map_err(|error| Error::disk(format!("write {}", path.display()), &error))
}

fn write(path: &Path, letters: &[u8]) -> io::Result<()> {
    let _watch = watch_disk("writing dead letters");
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let length = file_tail::end_line(&file)?;
    let written =
        file.write_all(letters).and_then(|()| file.sync_data()).and_then(|()| sync_parent(path));
    written.inspect_err(|_| drop(file.set_len(length)))
}
