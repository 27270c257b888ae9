//! The last commit that a route was offered, by which a restored source is recognised.
//!
//! A source that was restored from a file copy has the same system id and timeline, and writes new
//! transactions at positions that were already delivered. Its slot is then behind the saved
//! position, as it also is after any crash. Only the WAL between the two tells which has happened.
//!
//! A [`LastCommit`] is stored in the position record, and with the position that a file, Redis or a
//! copy keeps.

use serde::{Deserialize, Serialize};

use crate::model::Commit;
use crate::protocol::lsn::Lsn;

type XidAndTime = (u32, i64);

/// Says that the stream had no commit with changes after `after` and up to `through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastCommit {
    /// The hash of the [`super::selection::Selection`] that the stream was read with: the
    /// publication's name and the `--outbox` prefixes, which decide which commits it has.
    pub selection: u32,
    pub after: Lsn,
    /// The xid and time of the commit that ends at `after`. `None` if the stream began there.
    pub commit: Option<XidAndTime>,
    pub through: Lsn,
    /// If the stream has had no commit since its selection changed at `after`: the `selection`,
    /// `after` and `commit` from before that change. What lies before an earlier change goes
    /// unchecked, since the WAL can be judged only under the selection that it was read with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<(u32, Lsn, Option<XidAndTime>)>,
}

impl LastCommit {
    /// For a stream that starts at `from`.
    pub fn none_since(from: Lsn, selection: u32) -> Self {
        LastCommit { selection, after: from, commit: None, through: from, former: None }
    }

    pub fn note_commit(&mut self, end_lsn: Lsn, commit: Commit) {
        self.after = end_lsn;
        self.commit = Some((commit.xid, commit.time));
        self.note_idle(end_lsn);
    }

    pub fn note_idle(&mut self, through: Lsn) {
        self.through = self.through.max(through);
    }

    /// Combines this saved value with `link`, which covers the WAL read since the last connect.
    pub fn extended_by(self, link: LastCommit) -> Self {
        if link.through < self.through {
            return self;
        }
        let LastCommit { selection, through, .. } = link;
        if link.commit.is_some() || link.after > self.through {
            link
        } else if selection == self.selection {
            LastCommit { selection, through, ..self }
        } else {
            let former = Some((self.selection, self.after, self.commit));
            LastCommit { after: self.through, former, ..link }
        }
    }

    /// One value for each selection, of which none has a `former`.
    pub fn by_selection(self) -> impl Iterator<Item = LastCommit> {
        let former = self.former.map(|(selection, after, commit)| LastCommit {
            selection,
            after,
            commit,
            through: self.after,
            former: None,
        });
        former.into_iter().chain([LastCommit { former: None, ..self }])
    }
}

/// Checks the WAL from the slot onwards against the routes' last commits.
pub struct Recheck {
    expected: Vec<Expected>,
    wal_end: Lsn,
}

struct Expected {
    last: LastCommit,
    /// The last commit lies after the slot, and has not been read again yet.
    is_missing: bool,
    has_extra_commit: bool,
}

impl Recheck {
    /// Gives `None` if the slot is behind no saved commit's `through`. `wal_end` is where the
    /// source's WAL ends.
    pub fn of(saved: impl Iterator<Item = LastCommit>, slot: Lsn, wal_end: Lsn) -> Option<Self> {
        let expect = |last: LastCommit| Expected {
            last,
            is_missing: last.commit.is_some() && last.after > slot,
            has_extra_commit: false,
        };
        let expected: Vec<_> = saved.filter(|last| last.through > slot).map(expect).collect();
        (!expected.is_empty()).then_some(Recheck { expected, wal_end })
    }

    /// Where the reading may start, if the slot is not further on. A publication cannot be read
    /// from before its creation, so no more is read than is needed.
    pub fn start(&self) -> Lsn {
        let start = |it: &Expected| if it.is_missing { Lsn(0) } else { it.last.after };
        self.expected.iter().map(start).min().unwrap_or(Lsn(0))
    }

    /// How far the WAL must be read.
    pub fn end(&self) -> Lsn {
        self.expected.iter().map(|it| it.last.through).max().unwrap_or(Lsn(0)).min(self.wal_end)
    }

    /// Takes a commit with changes, whose record starts at `commit_lsn`.
    pub fn note_commit(&mut self, commit_lsn: Lsn, end_lsn: Lsn, commit: Commit) {
        self.note_found(end_lsn, commit);
        for Expected { last, has_extra_commit, .. } in &mut self.expected {
            *has_extra_commit |= end_lsn > last.after && commit_lsn < last.through;
        }
    }

    /// Notes only that this commit is in the WAL, as the routes may not have been offered it.
    pub fn note_found(&mut self, end_lsn: Lsn, commit: Commit) {
        for Expected { last, is_missing, .. } in &mut self.expected {
            *is_missing &= (last.after, last.commit) != (end_lsn, Some((commit.xid, commit.time)));
        }
    }

    /// The last commits that the source's WAL contradicts, once it has been read to [`Self::end`].
    pub fn contradicted(&self) -> Vec<LastCommit> {
        let is_wrong = |expected: &&Expected| {
            expected.is_missing || expected.has_extra_commit || expected.last.through > self.wal_end
        };
        self.expected.iter().filter(is_wrong).map(|it| it.last).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each commit is its end and its xid, and its record takes five bytes.
    fn history(from: u64, commits: &[(u64, u32)], through: u64) -> LastCommit {
        let mut last = LastCommit::none_since(Lsn(from), 0);
        for &(end, xid) in commits {
            last.note_commit(Lsn(end), Commit { xid, time: 0 });
        }
        last.note_idle(Lsn(through));
        last
    }

    fn is_contradicted(last: LastCommit, slot: u64, commits: &[(u64, u32)]) -> bool {
        let Some(mut recheck) = Recheck::of([last].into_iter(), Lsn(slot), Lsn(100)) else {
            return false;
        };
        for &(end, xid) in commits {
            recheck.note_commit(Lsn(end - 5), Lsn(end), Commit { xid, time: 0 });
        }
        !recheck.contradicted().is_empty()
    }

    #[test]
    fn the_last_commit_must_come_again_and_no_other_before_the_saved_position() {
        let last = history(0, &[(10, 1), (20, 2)], 40);
        assert!(!is_contradicted(last, 0, &[(10, 1), (20, 2), (45, 3)]));
        assert!(!is_contradicted(last, 20, &[]), "the slot is past the commit");
        assert!(is_contradicted(last, 0, &[(10, 1)]));
        assert!(is_contradicted(last, 0, &[(10, 1), (20, 7)]));
        assert!(is_contradicted(last, 20, &[(30, 3)]));
        assert!(is_contradicted(last, 20, &[(42, 3)]), "the server would pass over it");
        assert!(is_contradicted(history(10, &[], 40), 10, &[(30, 1)]), "it had only been idle");
        assert!(is_contradicted(history(10, &[], 200), 10, &[]), "the WAL ends before");
    }

    #[test]
    fn a_link_extends_the_record_only_over_wal_that_it_has_read() {
        let saved = history(0, &[(20, 2)], 40);
        assert_eq!(saved.extended_by(history(40, &[], 60)), history(0, &[(20, 2)], 60));
        assert_eq!(saved.extended_by(history(0, &[(10, 1)], 10)), saved);
        assert_eq!(saved.extended_by(history(40, &[(50, 3)], 60)), history(0, &[(50, 3)], 60));
        assert_eq!(saved.extended_by(history(50, &[], 60)), history(50, &[], 60));

        let changed = LastCommit { selection: 1, ..history(40, &[], 60) };
        assert_eq!(Vec::from_iter(saved.extended_by(changed).by_selection()), [saved, changed]);
        let again = LastCommit { selection: 2, ..history(60, &[], 80) };
        let twice = saved.extended_by(changed).extended_by(again);
        assert_eq!(Vec::from_iter(twice.by_selection()), [changed, again]);
    }
}
