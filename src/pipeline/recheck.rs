//! Reads again the WAL between the slot and the routes' positions, to see that the source still has
//! the very WAL that was delivered. Nothing is delivered or acknowledged here.
//!
//! Each route has saved the source's last commit. That commit is looked for under the selection
//! (publication and outbox prefixes) that it was read with, on one connection per selection. If the
//! state folder lacks that selection, the present one is used, and a difference counts as lost
//! changes, since nothing shows otherwise.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use super::connection::lost;
use super::liveness::Liveness;
use crate::error::Result;
use crate::model::Commit;
use crate::model::table::Name;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::{Message, MessageSubject, Oid};
use crate::protocol::replication::Replication;
use crate::route::continuity::History;
use crate::runtime::shutdown;
use crate::runtime::wait::wait_until;
use crate::source::Source;
use crate::source::followed::Followed;
use crate::source::link::{self, Link};
use crate::source::slot::{self, SlotLink};
use crate::state::last_commit::{LastCommit, Recheck};
use crate::state::position::Position;
use crate::state::selection::Selection;

const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Rechecks {
    /// The hashes of the selections that need no further check.
    done: Vec<u32>,
    pub contradicted: Vec<LastCommit>,
    /// How many rechecks were given up because the source was silent for too long.
    silences: u32,
}

impl Rechecks {
    /// Forgets the results, since the source may have been restored meanwhile.
    pub fn reset(&mut self) {
        *self = Rechecks { silences: self.silences, ..Rechecks::default() };
    }

    /// Gives the next check that the positions need, with the selection to read it under.
    pub fn next(
        &mut self,
        saved: &[Position],
        history: &History,
        present: &Selection,
        folder: &Path,
    ) -> Result<Option<(Recheck, Selection)>> {
        let mut due = Vec::new();
        for Position { origin, last_commit, .. } in saved {
            for last in last_commit.iter().flat_map(|last| last.by_selection()) {
                let is_due = last.through > history.slot && !self.done.contains(&last.selection);
                if is_due && history.descends_from(origin, last.through) {
                    history.check_replayed(origin, last.through)?;
                    due.push(last);
                }
            }
        }
        // From the last check on, this process writes the last commits itself.
        let hash = due.first().map_or(present.hash(), |last| last.selection);
        if !self.done.contains(&hash) {
            self.done.push(hash);
        }
        let due = due.into_iter().filter(|last| last.selection == hash);
        let Some(recheck) = Recheck::of(due, history.slot, history.flushed) else {
            return Ok(None);
        };
        Ok(Some((recheck, Selection::find(folder, hash)?.unwrap_or_else(|| present.clone()))))
    }

    /// Makes one check, which closes the connection, and waits until the slot is free again.
    pub fn run(
        &mut self,
        (mut recheck, selection): (Recheck, Selection),
        source: &Source,
        folder: &Path,
        mut reading: SlotLink,
    ) -> Result<()> {
        let from = recheck.start().max(reading.confirmed);
        log::debug!("checking that the WAL from {from} to {} is the same", recheck.end());
        let followed = Followed::stored_or_empty(&mut reading.sql, &source.publication, folder)?;
        reading.start(&selection, from)?;
        let SlotLink { mut link, mut sql, slot, .. } = reading;
        let liveness =
            Liveness::new(link.sender_timeout, source.timeout, self.silences, Instant::now());
        let patience = liveness.silence_limit;
        match self.read(&mut link, liveness, &selection, &followed, &mut recheck) {
            // A former publication may have been dropped since. All earlier commits were read.
            Err(error)
                if link::lacks_publication(&error)
                    && selection.publication != source.publication => {}
            read => read?,
        }
        self.contradicted.extend(recheck.contradicted());
        let pid = link.pid;
        let _may_be_gone_already = link.say_goodbye();
        drop(link);
        let is_free = || {
            shutdown::check()?;
            Ok(slot::find(&mut sql, &slot)?.is_none_or(|slot| slot.active_pid != Some(pid)))
        };
        wait_until(patience, is_free).map(drop)
    }

    fn read(
        &mut self,
        link: &mut Link,
        mut liveness: Liveness,
        selection: &Selection,
        followed: &Followed,
        recheck: &mut Recheck,
    ) -> Result<()> {
        // The commit's LSN and the xid of the transaction that is arriving.
        let mut open: Option<(Lsn, u32)> = None;
        let mut has_changes = false;
        // The tables whose changes the restriction guard may have withheld, and up to where.
        let mut doubtful = HashMap::new();
        loop {
            let (lsn, payload) = match link.pop().map_err(lost)? {
                Some(Replication::Data { lsn, payload, .. }) => (lsn, payload),
                Some(Replication::TooLarge { start, .. }) => {
                    has_changes |= match MessageSubject::parse(start)? {
                        MessageSubject::Row { relation } => !doubtful.contains_key(&relation),
                        MessageSubject::Emitted { transactional, prefix } => {
                            transactional && selection.wants(prefix)
                        }
                    };
                    continue;
                }
                Some(Replication::Keepalive { wal_end, .. })
                    if open.is_none() && wal_end >= recheck.end() =>
                {
                    return Ok(());
                }
                Some(Replication::Keepalive { .. }) => continue,
                None => {
                    self.await_messages(link, &mut liveness)?;
                    continue;
                }
            };
            let is_sent = |oid: Oid| doubtful.get(&oid).is_none_or(|&until| lsn.0 >= until);
            match Message::parse(payload)? {
                Message::Begin { commit_lsn, .. } if commit_lsn >= recheck.end() => return Ok(()),
                Message::Begin { commit_lsn, xid, .. } => open = Some((commit_lsn, xid)),
                Message::Commit { end_lsn, committed_at: time } => {
                    match (open.take(), std::mem::take(&mut has_changes)) {
                        (Some((lsn, xid)), true) => {
                            recheck.note_commit(lsn, end_lsn, Commit { xid, time })
                        }
                        (Some((_, xid)), false) => {
                            recheck.note_found(end_lsn, Commit { xid, time })
                        }
                        (None, _) => {}
                    }
                }
                Message::Emitted { transactional, prefix, .. } => {
                    has_changes |= transactional && selection.wants(prefix)
                }
                Message::Insert { relation, .. }
                | Message::Update { relation, .. }
                | Message::Delete { relation, .. } => has_changes |= is_sent(relation),
                Message::Truncate { relations } => {
                    has_changes |= relations.into_iter().any(is_sent)
                }
                Message::Relation(relation) => {
                    let name = Name { schema: relation.schema, table: relation.name };
                    if let Some((_, until)) = followed.escaped_restriction(relation.oid, &name) {
                        doubtful.insert(relation.oid, until.unwrap_or(u64::MAX));
                    }
                }
                Message::Origin { .. } | Message::Type { .. } => {}
            }
        }
    }

    /// Reads the socket once. The reports acknowledge nothing, and ask how far the server has got.
    fn await_messages(&mut self, link: &mut Link, liveness: &mut Liveness) -> Result<()> {
        shutdown::check()?;
        let read = link.fill(TICK).map_err(lost)?;
        let now = Instant::now();
        if read > 0 {
            liveness.heard(now);
        }
        if liveness.report_in(Lsn(0), now).is_zero() {
            link.report(Lsn(0), true).map_err(lost)?;
            liveness.reported(Lsn(0), Duration::ZERO, now);
        }
        liveness.check_silence(now).inspect_err(|_| self.silences += 1)
    }
}

/// For `doctor`: gives `history` with what the WAL contradicts of `saved`. Reads temporary copies
/// of the slot, and so does not block a running walstep.
pub fn without_the_slot(
    source: &Source,
    folder: &Path,
    present: &Selection,
    history: &History,
    saved: &[Position],
) -> Result<History> {
    let mut rechecks = Rechecks::default();
    while let Some(check) = rechecks.next(saved, history, present, folder)? {
        let confirmed = history.slot;
        rechecks.run(
            check,
            source,
            folder,
            SlotLink { confirmed, ..SlotLink::to_a_copy(source)? },
        )?;
    }
    Ok(History { contradicted: rechecks.contradicted, ..history.clone() })
}
