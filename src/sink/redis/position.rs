//! A route's position, as it is stored in Redis beside the entries.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::model::id::{Mark, Origin};
use crate::protocol::lsn::Lsn;
use crate::state::last_commit::LastCommit;

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct RedisPosition {
    format: u32,
    pub origin: Origin,
    /// Every transaction that ends at or before this is stored.
    pub delivered: Lsn,
    /// The last stored event of the first transaction after `delivered`.
    partial: Option<Mark>,
    /// A hash of the route's stream, filter and format. Stored positions may lack it.
    #[serde(rename = "selection", default, skip_serializing_if = "Option::is_none")]
    pub settings_hash: Option<String>,
    /// The source's last commit, by which a source that was restored from a backup is recognised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<LastCommit>,
}

impl RedisPosition {
    pub fn start(origin: Origin) -> Self {
        RedisPosition {
            format: FORMAT,
            origin,
            delivered: Lsn(0),
            partial: None,
            settings_hash: None,
            last_commit: None,
        }
    }

    /// Reads the value of `key`, which is empty if there is no such key.
    pub fn parse(key: &str, text: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        if text.is_empty() {
            return Ok(None);
        }
        if serde_json::from_slice(text).is_ok_and(|Versioned { format }| format > FORMAT) {
            return Err(Error::fatal(format!("a newer walstep has written the key {key}"))
                .fix("Upgrade this walstep"));
        }
        serde_json::from_slice(text).map(Some).map_err(|_| {
            Error::fatal(format!("the key {key} holds something other than a position"))
                .fix("Rename that key, or use another database of that Redis")
        })
    }

    pub fn text(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn has(&self, event: Mark) -> bool {
        event.lsn <= self.delivered
            || self.partial.is_some_and(|partial| partial.lsn == event.lsn && event <= partial)
    }

    /// Every event up to this mark is stored.
    pub fn mark(&self) -> Mark {
        self.partial.unwrap_or(Mark { lsn: self.delivered, seq: u64::MAX })
    }

    pub fn is_behind(&self, other: &RedisPosition) -> bool {
        (self.delivered, self.partial) < (other.delivered, other.partial)
    }

    /// Moves past a new event. `last` says that the event ends its transaction.
    pub fn pass(&mut self, event: Mark, last: bool) {
        if last { self.finish(event.lsn) } else { self.partial = Some(event) }
    }

    /// Moves past `event` without marking its transaction finished: a later replay may add events.
    pub fn stop_inside(&mut self, event: Mark) {
        self.finish(Lsn(event.lsn.0.saturating_sub(1)));
        self.partial = Some(event);
    }

    pub fn finish(&mut self, through: Lsn) {
        self.delivered = self.delivered.max(through);
        self.partial.take_if(|partial| partial.lsn <= through);
    }
}
