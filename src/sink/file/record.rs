//! What a route has written to its event file, beyond what the lines themselves say.
//!
//! The record is kept twice, since either place may be restored from a backup. The copy in the
//! state folder shows that the file has lost events. The copy beside the file shows whose lines the
//! file holds and how far the file is complete, when the state folder is older or knows the route
//! by another name.
//!
//! Both copies are written after the file's sync and are not synced, so they may lag behind the
//! file and are never ahead of it.

use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::{Deserialize, Serialize};

use crate::model::id::{Id, Origin, Tag};
use crate::protocol::lsn::Lsn;
use crate::runtime::watchdog::watch_disk;
use crate::sink::contract::Stream;
use crate::state::if_accessible;
use crate::state::last_commit::LastCommit;
use crate::state::record::{self, Record};

const MOST_TAGS: usize = 8;
/// Bounds the read of the record beside the file, in a folder that others may write to.
const LARGEST_RECORD: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventFileRecord {
    /// The inode of the file that was last written to, which finds that file after a rotation.
    pub inode: u64,
    /// `None` in a record of format 1, which had only the inode.
    #[serde(default)]
    pub written: Option<Written>,
}

impl Record for EventFileRecord {
    const FILE: &'static str = "file";
    const FORMAT: u32 = 2;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    /// The event file's absolute path.
    pub path: String,
    pub origin: Origin,
    pub slot: String,
    /// The file's tags (id prefixes), oldest first. `--accept-gap` or a renamed route adds one.
    pub tags: Vec<Tag>,
    /// The last event of the last transaction that was written.
    pub last: Option<Id>,
    /// No transaction after `last` and up to this position had an event for the file.
    pub through: Lsn,
    /// The source's last commit, by which a source that was restored from a backup is recognised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<LastCommit>,
}

impl Written {
    /// Whether this record is the route's own, which it is if `tags` has the route's tag. A new
    /// route takes over any record of its database and slot: that is how a route is renamed.
    pub fn belongs_to(&self, stream: &Stream) -> bool {
        if stream.is_new_route {
            self.origin.is_same_database(&stream.origin) && self.slot == stream.slot
        } else {
            self.tags.contains(&stream.tag)
        }
    }

    /// Whether events after `event` were written, so that a file ending at `event` has lost some.
    pub fn goes_beyond(&self, event: Id) -> bool {
        let place = |id: Id| Some((self.tags.iter().position(|tag| *tag == id.tag)?, id.mark));
        place(event).zip(self.last.and_then(place)).is_some_and(|(event, last)| event < last)
    }
}

/// Gives the last `MOST_TAGS` distinct tags, ordered by where each last occurs in `mentions`.
pub fn latest_tags(mentions: impl Iterator<Item = Tag>) -> Vec<Tag> {
    let mut tags = Vec::new();
    for tag in mentions {
        tags.retain(|earlier| *earlier != tag);
        tags.push(tag);
    }
    tags.split_off(tags.len().saturating_sub(MOST_TAGS))
}

/// Gives `None` if there is no intact record.
pub fn read_beside(event_file: &Path) -> io::Result<Option<EventFileRecord>> {
    let _watch = watch_disk("reading the record beside the event file");
    let mut bytes = Vec::new();
    let file = open_beside(event_file, File::options().read(true));
    if_accessible(file.and_then(|file| file.take(LARGEST_RECORD).read_to_end(&mut bytes)))?;
    Ok(record::decode(&bytes).ok())
}

/// Overwrites the record in place and does not sync, so a crash may leave the record damaged.
pub fn write_beside(event_file: &Path, record: &EventFileRecord) -> io::Result<()> {
    let _watch = watch_disk("writing the record beside the event file");
    let file = open_beside(event_file, File::options().write(true).create(true).mode(0o600))?;
    record::set_content(&file, &record::encode(record))
}

/// The name is hidden, so that the patterns of logrotate and of a shell leave the record alone.
fn open_beside(event_file: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let mut name = OsString::from(".");
    name.push(event_file.file_name().unwrap_or_default());
    name.push(".walstep");
    // Another user may have put a link or a pipe there.
    options.custom_flags(O_NOFOLLOW | O_NONBLOCK).open(event_file.with_file_name(name))
}
