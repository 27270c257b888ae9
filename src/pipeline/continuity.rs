//! No silent gap: before each stream, proves that the slot continues exactly where we left off.
//!
//! The server will not say. Asked to start before the slot's position, it starts later without a
//! word, and it cannot know that our position comes from another history.

use crate::error::{Error, Result};
use crate::id::Origin;
use crate::id::Tag;
use crate::lsn::Lsn;
use crate::sink::Stored;
use crate::source::link::Link;
use crate::state::position::Position;

/// Where a stream goes on.
#[derive(Debug)]
pub struct Resume {
    pub from: Lsn,
    pub tag: Tag,
    /// The history in which changes were lost, if the user has accepted that.
    pub gap: Option<Origin>,
}

/// What the server says of itself.
pub struct Facts<'a> {
    pub origin: &'a Origin,
    pub flushed: Lsn,
    pub slot: Lsn,
}

/// `tag` is the one that the sink was opened with.
pub fn resume(
    link: &mut Link,
    slot: Lsn,
    tag: Tag,
    saved: Option<&Position>,
    held: &Stored,
    accepted: Option<Lsn>,
) -> Result<Resume> {
    let origin = link.origin.clone();
    let facts = Facts { origin: &origin, flushed: link.flushed, slot };
    let saved = saved.map(|saved| ("the saved position", &saved.origin, saved.delivered));
    let (own, from) = match held {
        Stored::Nothing => (None, saved.map_or(slot, |(.., lsn)| lsn)),
        Stored::AtLeast(lsn) => {
            let from = saved.map_or(slot, |(.., lsn)| lsn).max(*lsn);
            (Some(("the file's last transaction", &origin, from)), from)
        }
        Stored::Exactly(origin, lsn) => (Some(("the copy's position", origin, *lsn)), *lsn),
    };
    for (whose, known, lsn) in saved.into_iter().chain(own) {
        let comparable = known.system_id == origin.system_id;
        let fork = if comparable { link.end_of_timeline(known.timeline)? } else { None };
        let Some(cause) = find_gap(&facts, known, lsn, fork) else { continue };
        let cause = format!("changes may have been lost: {whose} is {lsn}, and {cause}");
        if accepted != Some(slot) {
            return Err(Error::fatal(cause).fix(format!(
                "Check --source and --slot. To go on from the slot regardless, and to reload \
                 a copy, add --accept-gap {slot}"
            )));
        }
        log::warn!("{cause}; going on from the slot, as --accept-gap says");
        return Ok(Resume {
            from: slot,
            tag: tag.after_gap(origin.system_id, slot),
            gap: Some(known.clone()),
        });
    }
    Ok(Resume { from, tag, gap: None })
}

/// `fork` is where the timeline of `known` ended in the server's history, if it is an ancestor.
pub fn find_gap(
    server: &Facts<'_>,
    known: &Origin,
    position: Lsn,
    fork: Option<Lsn>,
) -> Option<String> {
    let Facts { origin, flushed, slot } = server;
    let (then, now) = (known.timeline, origin.timeline);
    Some(match fork {
        _ if known.system_id != origin.system_id => {
            format!(
                "it belongs to another cluster (system id {}, not {})",
                known.system_id, origin.system_id
            )
        }
        _ if known.database != origin.database => {
            format!("it belongs to the database {:?}, not {:?}", known.database, origin.database)
        }
        None if then != now => {
            format!("its timeline {then} is no ancestor of the source's timeline {now}")
        }
        Some(fork) if fork < position => {
            format!("the source's timeline {now} forked before that, at {fork}")
        }
        _ if *flushed < position => {
            format!(
                "the source's WAL ends before that, at {flushed}, as after a restore from a backup"
            )
        }
        _ if *slot > position => {
            format!(
                "the slot is ahead of that, at {slot}: it was recreated, or something else \
                 has read it"
            )
        }
        _ => return None,
    })
}
