//! The position record: how far a route has delivered, and from which cluster and timeline.

use serde::{Deserialize, Serialize};

use crate::model::id::{Mark, Origin, Tag};
use crate::protocol::lsn::Lsn;
use crate::state::last_commit::LastCommit;
use crate::state::limit::Period;
use crate::state::record::Record;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub origin: Origin,
    pub tag: Tag,
    /// The kind of sink that the stream last went to.
    pub sink: String,
    /// The route has finished every transaction that ends at or before this LSN.
    pub delivered: Lsn,
    /// The last event that the sink took of the first transaction after `delivered`.
    pub partial: Option<Mark>,
    pub tally: Tally,
    /// The transaction that a sink or the dead letters have a part of. Format 1 lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub begun: Option<Begun>,
    /// What `run` last chose to deliver. Format 1 lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_run: Option<Choice>,
    /// A stored record of any format may lack this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<LastCommit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Begun {
    pub lsn: Lsn,
    /// The outbox prefix under which the transaction's events were numbered. The transaction must
    /// be finished under the same prefix.
    pub outbox: Option<String>,
    /// The `seq` of the last event that was dead-lettered because a filter failed on it.
    pub undecided: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// A hash of `--when`.
    pub when: Option<u64>,
    /// A hash of `--rows`. A stored record of any format may lack this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    pub outbox: Option<String>,
}

impl Choice {
    /// One hash of `--when` and `--rows`. Without `--rows`, it equals the hash of `--when`.
    pub fn filters(&self) -> Option<u64> {
        self.rows.map(|rows| self.when.unwrap_or(0) ^ u64::from(rows)).or(self.when)
    }
}

impl Position {
    pub fn new(origin: Origin, tag: Tag, sink: &str, delivered: Lsn) -> Self {
        Position {
            origin,
            tag,
            sink: sink.to_owned(),
            delivered,
            partial: None,
            tally: Tally::default(),
            begun: None,
            last_run: None,
            last_commit: None,
        }
    }

    /// Sets the kind of sink. A change forgets any partly sent transaction.
    pub fn change_sink(&mut self, sink: &str) {
        if self.sink != sink {
            (self.sink, self.partial, self.begun) = (sink.to_owned(), None, None);
        }
    }

    /// Notes that every transaction up to `through` is finished.
    pub fn finish(&mut self, through: Lsn) {
        self.delivered = self.delivered.max(through);
        self.partial = self.partial.filter(|partial| partial.lsn > through);
        self.begun.take_if(|begun| begun.lsn <= through);
    }

    /// Notes that a part of the transaction at `lsn` is finished, and gives the note on it.
    pub fn begin(&mut self, lsn: Lsn, outbox: Option<&str>) -> &mut Begun {
        self.begun.take_if(|begun| begun.lsn != lsn);
        let outbox = || outbox.map(str::to_owned);
        self.begun.get_or_insert_with(|| Begun { lsn, outbox: outbox(), undecided: 0 })
    }

    /// Whether this event went out before a restart or a failure.
    pub fn has_sent(&self, event: Mark) -> bool {
        event.lsn <= self.delivered
            || self.partial.is_some_and(|partial| partial.lsn == event.lsn && event <= partial)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub last_delivery_at: Option<i64>,
    pub dead_lettered: u64,
    pub rejections_in_a_row: u32,
    /// Only under `--limit`. Format 1 lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<Period>,
}

impl Record for Position {
    const FILE: &'static str = "position";
    const FORMAT: u32 = 2;
}
