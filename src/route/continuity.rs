//! Checks on each connect that there is no gap: that the slot has every change that a route lacks.
//!
//! The server reports no gap. Asked to start before the slot's position, it silently starts later,
//! and it cannot know that our position comes from another history. So the gap is found here, from
//! the facts in a [`History`].

use crate::error::{Error, Kind, Result};
use crate::model::id::{Origin, Tag};
use crate::protocol::lsn::Lsn;
use crate::sink::SinkPosition;
use crate::source::link::Link;
use crate::state::last_commit::LastCommit;
use crate::state::position::Position;

/// What the server says of itself and of the slot.
#[derive(Clone)]
pub struct History {
    pub origin: Origin,
    pub flushed: Lsn,
    pub standby: bool,
    /// The slot's position, from which the server can still send changes.
    pub slot: Lsn,
    /// The earlier timelines, and where each ended.
    pub ancestors: Vec<(u32, Lsn)>,
    /// The routes' records of the source's last commit that its WAL lacks, as after a restore.
    pub contradicted: Vec<LastCommit>,
}

impl History {
    pub fn read(link: &mut Link, slot: Lsn) -> Result<Self> {
        let ancestors = link.ancestors()?;
        let Link { flushed, standby, .. } = *link;
        let origin = link.origin.clone();
        Ok(History { origin, flushed, standby, slot, ancestors, contradicted: Vec::new() })
    }

    /// Whether the server has `known`'s WAL up to `lsn`, going by cluster, database and timeline.
    pub fn descends_from(&self, known: &Origin, lsn: Lsn) -> bool {
        let has_all = |&(timeline, end): &(u32, Lsn)| timeline == known.timeline && end >= lsn;
        (known.system_id, &known.database) == (self.origin.system_id, &self.origin.database)
            && (known.timeline == self.origin.timeline || self.ancestors.iter().any(has_all))
    }

    pub fn contradicts(&self, saved: &Position) -> bool {
        let mut last_commits = saved.last_commit.into_iter().flat_map(LastCommit::by_selection);
        last_commits.any(|last| self.contradicted.contains(&last))
    }

    /// Fails with a temporary error if the server is a standby that has yet to replay `position`.
    pub fn check_replayed(&self, known: &Origin, position: Lsn) -> Result<()> {
        let History { origin, flushed, standby, ancestors, .. } = self;
        let forked = ancestors.iter().any(|it| it.0 == known.timeline && it.1 < position);
        if !standby || known.system_id != origin.system_id || forked || *flushed >= position {
            return Ok(());
        }
        Err(Error::temporary(format!(
            "the source is a standby that is still replaying: it is at {flushed}, and the stream \
             at {position}"
        ))
        .fix("If this lasts, see that it receives WAL and that its replay is not paused"))
    }
}

/// The positions that `--accept-gap` names.
#[derive(Clone, Default)]
pub struct AcceptedGaps {
    /// Accepts a gap in the slot or the source, which affects every route.
    pub stream: Option<Lsn>,
    /// Accepts a gap in the slot or the source, and also a gap in this route's own destination.
    pub route: Option<Lsn>,
    /// The `NAME:` in this route's `--accept-gap NAME:LSN`. Empty if the stream has only one route.
    pub prefix: String,
}

/// The position at which a route resumes, and the tag (prefix) for its event ids.
#[derive(Debug)]
pub struct Resume {
    pub from: Lsn,
    pub tag: Tag,
    /// The origin whose changes were lost, if the user has accepted a gap.
    pub gap: Option<Origin>,
}

/// Gives where a route resumes, or fails at an unaccepted gap. The sink was opened with `tag`.
pub fn resume(
    server: &History,
    tag: Tag,
    saved: Option<&Position>,
    stored: &SinkPosition,
    accepted: &AcceptedGaps,
) -> Result<Resume> {
    let History { origin, slot, .. } = server;
    let delivered = saved.map_or(*slot, |saved| saved.delivered);
    let (own, from) = match stored {
        SinkPosition::Nothing | SinkPosition::Volatile { position: None, .. } => (None, delivered),
        SinkPosition::AtLeast(_, lsn) if *lsn < delivered => (None, delivered),
        SinkPosition::AtLeast(origin, lsn) => (Some(("the sink's own position", origin)), *lsn),
        SinkPosition::Rewound(lsn) => (None, *lsn),
        SinkPosition::Exactly(origin, lsn) => (Some(("the copy's position", origin)), *lsn),
        SinkPosition::Volatile { position: Some((origin, lsn)), .. } => {
            (Some(("the position stored with the entries", origin)), *lsn)
        }
    };
    // `GaveUp`, not a retry in place: only a new connection would show the standby's progress.
    let saved_at = saved.map(|saved| (&saved.origin, saved.delivered));
    for (known, position) in saved_at.into_iter().chain(own.map(|(_, known)| (known, from))) {
        server.check_replayed(known, position).map_err(|error| error.with_kind(Kind::GaveUp))?;
    }
    let describe = |server: &History, whose: &str, known: &Origin, lsn: Lsn| {
        let cause = find_gap(server, known, lsn)?;
        Some((format!("changes may have been lost: {whose} is {lsn}, and {cause}"), known.clone()))
    };
    let of_own = own.and_then(|(whose, known)| describe(server, whose, known, from));
    let lacks_nothing = own.is_some() && of_own.is_none();
    let of_stream = saved.and_then(|saved| {
        // If the sink lacks nothing, a slot that is ahead of the saved position shows only that the
        // state folder is old.
        let slot = if lacks_nothing { saved.delivered.min(*slot) } else { *slot };
        let server = History { slot, ..server.clone() };
        describe(&server, "the saved position", &saved.origin, saved.delivered)
    });
    let of_stream = of_stream.or_else(|| {
        let saved = saved.filter(|saved| server.contradicts(saved))?;
        let cause = format!(
            "changes may have been lost: the source's WAL up to the saved position {delivered} is \
             not the WAL that was delivered, as after a restore from a copy of its files"
        );
        Some((cause, saved.origin.clone()))
    });
    let of_route = match (stored, saved) {
        (SinkPosition::Volatile { sink, position: None }, Some(saved)) if saved.sink == *sink => {
            let cause = format!(
                "changes may have been lost: {sink} had them up to {delivered}, and now has no \
                 position: it was emptied, or this is another server"
            );
            Some((cause, saved.origin.clone()))
        }
        (SinkPosition::Rewound(end), _) if end < slot => {
            let cause = format!(
                "changes may have been lost: the file had them up to {delivered}, and now ends with \
                 an earlier event: it was put back from a backup, or cut. If you have the later \
                 file, put that in its place"
            );
            Some((cause, origin.clone()))
        }
        _ => of_own,
    };
    let ((cause, known), excuses, prefix) = match (of_stream, of_route) {
        (Some(gap), _) => (gap, [accepted.route, accepted.stream], ""),
        (None, Some(gap)) => (gap, [accepted.route, None], accepted.prefix.as_str()),
        (None, None) => return Ok(Resume { from, tag, gap: None }),
    };
    if !excuses.contains(&Some(*slot)) {
        let second = if known.is_same_database(origin) {
            ""
        } else {
            " A second stream needs a --slot or --state-dir of its own."
        };
        return Err(Error::fatal(cause).fix(format!(
            "Check --source and --slot.{second} To go on from the slot regardless, and to resync a copy, \
             add --accept-gap {prefix}{slot}"
        )));
    }
    log::warn!("{cause}; going on from the slot, as --accept-gap says");
    Ok(Resume { from: *slot, tag: tag.after_gap(origin.system_id, *slot), gap: Some(known) })
}

fn find_gap(server: &History, known: &Origin, position: Lsn) -> Option<String> {
    let History { origin, flushed, slot, ancestors, .. } = server;
    let then = known.timeline;
    let now = origin.timeline;
    let fork = ancestors.iter().find(|(timeline, _)| *timeline == then).map(|(_, end)| *end);
    Some(match fork {
        _ if known.system_id != origin.system_id => format!(
            "it belongs to another cluster (system id {}, not {})",
            known.system_id, origin.system_id
        ),
        _ if known.database != origin.database => {
            format!("it belongs to the database {:?}, not {:?}", known.database, origin.database)
        }
        None if then != now => {
            format!("its timeline {then} is no ancestor of the source's timeline {now}")
        }
        Some(fork) if fork < position => {
            format!("the source's timeline {now} forked before that, at {fork}")
        }
        _ if *flushed < position => format!(
            "the source's WAL ends before that, at {flushed}, as after a restore from a backup"
        ),
        _ if *slot > position => format!(
            "the slot is ahead of that, at {slot}: it was recreated, or something else has read it"
        ),
        _ => return None,
    })
}
