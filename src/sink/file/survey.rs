//! Finds the route's position from its event file's tail and its two saved records. Read-only.
//!
//! | the file | is taken for |
//! |---|---|
//! | ends with the recorded event, or a later one | intact |
//! | is missing, or has no event of the stream | rotated |
//! | ends with an earlier event | put back from a backup |

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::record::{self, EventFileRecord, Written};
use super::tail::Tail;
use crate::model::id::{Id, Tag};
use crate::protocol::lsn::Lsn;
use crate::sink::contract::{SinkPosition, Stream};
use crate::state::{if_accessible, parent};

pub struct Survey {
    pub stored: SinkPosition,
    /// The record for the sink to keep. Its `through` is a placeholder until the route resumes.
    pub record: EventFileRecord,
    pub tail: Tail,
    /// The file that was last written to, if a rotation has renamed it within the folder.
    pub rotated: Option<(PathBuf, Tail)>,
}

impl Survey {
    /// `file` is the open file at `path`, and `saved` the record in the state folder.
    /// `earlier_tags` are the tags (id prefixes) under which this process has written events.
    pub fn take(
        path: &Path,
        file: &File,
        saved: Option<EventFileRecord>,
        stream: &Stream,
        earlier_tags: &[Tag],
    ) -> io::Result<Self> {
        let absolute = std::path::absolute(path)?.to_string_lossy().into_owned();
        let (saved_inode, saved) = inode_and_written(saved, stream);
        let saved = saved.filter(|saved| saved.path == absolute);
        let (beside_inode, beside) = inode_and_written(record::read_beside(path)?, stream);
        let recorded_tags = saved.iter().chain(&beside).flat_map(|written| &written.tags);
        let tags = recorded_tags.chain(earlier_tags).copied().chain([stream.tag]);
        let tags = record::latest_tags(tags);

        let inode = file.metadata()?.ino();
        let tail = Tail::read(file, &tags)?;
        let inodes = [saved_inode, beside_inode].into_iter().flatten();
        let mut rotated = Vec::new();
        for former in inodes.filter(|former| *former != inode && tail.whole.is_none()) {
            let found = if_accessible(read_rotated(path, former, &tags))?.flatten();
            rotated.extend(found.map(|found| (former, found)));
        }
        let rotated = rotated.into_iter().max_by_key(|(_, (_, tail))| tail.whole.map(|id| id.mark));
        let last = tail.whole.or(rotated.as_ref().and_then(|(_, (_, tail))| tail.whole));

        let newest = tail.whole.or(tail.unfinished);
        let is_rewound =
            saved.as_ref().zip(newest).is_some_and(|(saved, id)| saved.goes_beyond(id));
        // The record beside the file may outlive a stream whose files were all removed. So believe
        // it only if it matches the last event, or if a rotation explains why there is no event.
        let is_rotated_away = !stream.is_new_route && beside_inode != Some(inode);
        let is_supported = |beside: &Written| match last {
            Some(_) => beside.last == last,
            None => is_rotated_away && newest.is_none(),
        };
        let stored = match (&beside, last) {
            _ if is_rewound => {
                let whole = tail.whole.filter(|id| id.tag == stream.tag);
                SinkPosition::Rewound(whole.map_or(Lsn(0), |id| id.mark.lsn))
            }
            (Some(beside), _) if is_supported(beside) => {
                SinkPosition::AtLeast(beside.origin.clone(), beside.through)
            }
            (Some(beside), Some(Id { tag, mark })) if beside.tags.last() == Some(&tag) => {
                SinkPosition::AtLeast(beside.origin.clone(), mark.lsn)
            }
            (_, Some(Id { tag, mark })) if tag == stream.tag => {
                SinkPosition::AtLeast(stream.origin.clone(), mark.lsn)
            }
            _ => SinkPosition::Nothing,
        };

        let written = Written {
            path: absolute,
            origin: stream.origin.clone(),
            slot: stream.slot.clone(),
            tags,
            last: last.or(saved.and_then(|saved| saved.last)),
            through: Lsn(0),
            last_commit: beside
                .and_then(|beside| beside.last_commit.filter(|_| beside.origin == stream.origin)),
        };
        let inode = match (&rotated, last) {
            (Some((former, _)), _) => *former,
            (None, Some(_)) => inode,
            (None, None) => beside_inode.or(saved_inode).unwrap_or(inode),
        };
        let record = EventFileRecord { inode, written: Some(written) };
        Ok(Survey { stored, record, tail, rotated: rotated.map(|(_, found)| found) })
    }
}

fn inode_and_written(
    record: Option<EventFileRecord>,
    stream: &Stream,
) -> (Option<u64>, Option<Written>) {
    let Some(EventFileRecord { inode, written }) = record else { return (None, None) };
    (Some(inode), written.filter(|written| !stream.replay && written.belongs_to(stream)))
}

/// Finds the rotated file that has `inode`, and reads its tail. Gives `None` for a file with none
/// of our events, since an unrelated file may have reused the inode.
fn read_rotated(path: &Path, inode: u64, tags: &[Tag]) -> io::Result<Option<(PathBuf, Tail)>> {
    let mut entries = fs::read_dir(parent(&fs::canonicalize(path)?))?.flatten();
    let found = entries.find(|entry| entry.ino() == inode && entry.path().is_file());
    let Some(path) = found.map(|entry| entry.path()) else { return Ok(None) };
    let file = File::open(&path)?;
    let mut start = [0];
    file.read_at(&mut start, 0)?;
    // An event file starts with `{`. This avoids scanning a compressed file that reused the inode.
    if start != *b"{" {
        return Ok(None);
    }
    let tail = Tail::read(&file, tags)?;
    Ok(tail.whole.or(tail.unfinished).map(|_| (path, tail)))
}
