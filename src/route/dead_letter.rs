//! Appends rejected events to the dead-letter file. Each is written as its JSON line, with two
//! fields added: `route` and `error`.
//!
//! The file is opened anew each time, so it may be moved or emptied whenever its owner likes.
//!
//! After a crash between the append and the write of the position, the next run meets the same
//! rejection. So a new process first checks which dead letters the file already has.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::format::json;
use crate::model::id::Id;
use crate::pg::client::ByteWriter;
use crate::runtime::watchdog::watch_disk;
use crate::sink::file::tail;
use crate::state::sync_parent;

/// Allows one append at a time. Routes may share a file, and two can write at once, because a route
/// that is left behind runs on its own thread.
static ONE_WRITER: Mutex<()> = Mutex::new(());

/// Appends all the JSON lines that `produce` gives, or none. If `unless_written` holds the first
/// event's id, skips the events that the file already has. Gives whether any event was skipped.
pub fn append(
    path: &Path,
    route: &str,
    error: &Error,
    unless_written: Option<Id>,
    produce: impl FnOnce(ByteWriter<'_>) -> Result<()>,
) -> Result<bool> {
    let ending = json::ending(Some(route), None, Some(error.cause()));
    let _turn = ONE_WRITER.lock();
    let watch = watch_disk("writing dead letters");
    let failed = |error: io::Error| Error::disk(format!("write {}", path.display()), &error);
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path);
    let mut file = file.map_err(failed)?;
    // A `replay` may be appending beside a running stream.
    let _unless_the_file_system_has_no_locks = file.lock();
    let length = tail::ensure_final_newline(&file).map_err(failed)?;
    let earlier = unless_written.map(|first| tail::seqs_in_transaction(&file, first));
    let mut earlier = earlier.transpose().map_err(failed)?.unwrap_or_default();
    let mut has_left_out = false;
    let mut is_new = |event: &&[u8]| {
        let Some(id) = earlier.last().and_then(|_| tail::id_of(event)) else { return true };
        while earlier.pop_if(|seq| *seq < id.mark.seq).is_some() {}
        let was_written = earlier.pop_if(|seq| *seq == id.mark.seq).is_some();
        has_left_out |= was_written;
        !was_written
    };
    let written = produce(&mut |lines| {
        watch.progress();
        let events = lines.split(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"}"));
        let letters: Vec<&[u8]> =
            events.filter(&mut is_new).flat_map(|event| [event, &ending]).collect();
        file.write_all(&letters.concat()).map_err(failed)
    });
    written
        .and_then(|()| file.sync_data().and_then(|()| sync_parent(path)).map_err(failed))
        .inspect_err(|_| drop(file.set_len(length)))?;
    Ok(has_left_out)
}
