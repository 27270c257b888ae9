//! Works out when the stream was last caught up. The time is an argument, so tests need no clock.
//!
//! A *sample* says that all commits before some time end at or before some LSN. Once every route
//! has reached that LSN, the stream is caught up to that time. Each poll of the source gives a
//! sample. So does the WAL reader, at no cost: by the commit it has reached, or by being idle. But
//! a dead connection and a busy walsender also leave the reader idle, so idleness counts only as
//! far as the source's own samples support it.
//!
//! All times are the machine's uptime, so that a step of the wall clock changes nothing.

use crate::protocol::lsn::Lsn;
use crate::runtime::clock::SLACK;

const WAL_PAGE: u64 = 8192;
/// Bytes allowed for a WAL record that is flushed in part: more than most records take.
const UNFINISHED_RECORD: u64 = 8 * WAL_PAGE;

#[derive(Clone, Copy)]
struct Sample {
    time: i64,
    lsn: Lsn,
}

pub struct StreamProgress {
    pub now: i64,
    /// When the oldest transaction that is being delivered was committed.
    pub waiting_since: Option<i64>,
    /// The positions of the route that is furthest behind, and of the one that leads.
    pub least: Lsn,
    pub furthest: Lsn,
}

#[derive(Default)]
pub struct Delay {
    /// The oldest and the newest of the source's samples that are yet to be reached.
    of_source: Vec<Sample>,
    of_reader: Option<Sample>,
    /// One of the source's samples has been reached, so this replication connection works.
    is_link_proven: bool,
}

impl Delay {
    /// Notes that the source's WAL ended at `end` when the source was asked, at `time`.
    pub fn note_wal_end(&mut self, time: i64, end: Lsn) {
        // The server flushes whole pages ahead of a commit, and sends no part of a record.
        let unsent = if end.0.is_multiple_of(WAL_PAGE) { UNFINISHED_RECORD } else { 0 };
        self.of_source.truncate(1);
        self.of_source.push(Sample { time, lsn: Lsn(end.0.saturating_sub(unsent)) });
    }

    /// Forgets all samples, because the replication connection is gone or a poll got no answer.
    pub fn interrupt(&mut self) {
        *self = Delay::default();
    }

    /// Gives a time up to which the stream is caught up, if its progress shows any.
    pub fn advance(&mut self, progress: &StreamProgress) -> Option<i64> {
        let is_reached = |sample: &mut Sample| sample.lsn <= progress.least;
        let by_source = self.of_source.extract_if(.., is_reached).map(|sample| sample.time).max();
        self.is_link_proven |= by_source.is_some();
        let by_reader = self.of_reader.take_if(is_reached).map(|sample| sample.time);
        let idle_until = self.of_source.first().map_or(progress.now, |sample| sample.time);
        let time = progress.waiting_since.or(self.is_link_proven.then_some(idle_until));
        // A commit from the future shows a wrong clock, and not that the stream is caught up.
        let time = time.filter(|&time| time <= progress.now + SLACK);
        let sample =
            time.map(|time| Sample { time: time.min(progress.now), lsn: progress.furthest });
        if progress.least >= progress.furthest {
            return by_source.max(by_reader).max(sample.map(|sample| sample.time));
        }
        self.of_reader = self.of_reader.or(sample);
        by_source.max(by_reader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn progress(now: i64, waiting_since: Option<i64>, least: u64, furthest: u64) -> StreamProgress {
        StreamProgress { now, waiting_since, least: Lsn(least), furthest: Lsn(furthest) }
    }

    fn caught_up() -> Delay {
        let mut delay = Delay::default();
        delay.note_wal_end(10, Lsn(100));
        assert_eq!(delay.advance(&progress(11, None, 100, 100)), Some(11));
        delay
    }

    #[test]
    fn an_idle_reader_counts_only_as_far_as_the_source_bears_it_out() {
        assert_eq!(Delay::default().advance(&progress(9, None, 100, 100)), None);
        let mut delay = caught_up();
        assert_eq!(delay.advance(&progress(12, None, 100, 100)), Some(12));
        for time in [15, 20, 25] {
            delay.note_wal_end(time, Lsn(100 + time as u64));
            assert_eq!(delay.advance(&progress(time + 1, None, 100, 100)), Some(15));
        }
        assert_eq!(delay.advance(&progress(27, None, 120, 120)), Some(25));
        delay.interrupt();
        assert_eq!(delay.advance(&progress(28, None, 125, 125)), None);
    }

    #[test]
    fn a_backlog_counts_from_the_commit_that_waits_and_never_from_the_future() {
        let mut delay = Delay::default();
        assert_eq!(delay.advance(&progress(50, Some(7), 100, 100)), Some(7));
        assert_eq!(delay.advance(&progress(51, Some(99), 110, 110)), Some(51));
        assert_eq!(caught_up().advance(&progress(52, Some(99 + SLACK), 110, 110)), None);
    }

    #[test]
    fn a_route_that_is_left_behind_holds_the_time_until_it_has_caught_up() {
        let mut delay = caught_up();
        assert_eq!(delay.advance(&progress(12, None, 100, 200)), None);
        assert_eq!(delay.advance(&progress(13, Some(13), 150, 300)), None);
        assert_eq!(delay.advance(&progress(14, None, 250, 400)), Some(12));
        assert_eq!(delay.advance(&progress(15, None, 400, 400)), Some(15));
    }

    #[test]
    fn a_record_that_is_flushed_in_part_is_no_delay() {
        let mut delay = caught_up();
        delay.note_wal_end(12, Lsn(20 * WAL_PAGE));
        let sent = 20 * WAL_PAGE - 50;
        assert_eq!(delay.advance(&progress(30, None, sent, sent)), Some(30));
    }
}
