//! An event's id: `tag-lsn-seq`, in fixed widths, so that ids with one tag sort as text.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::protocol::lsn::Lsn;
use crate::runtime::digest::digest;

/// The server, database and timeline that an LSN belongs to. An LSN means nothing without them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub system_id: u64,
    pub database: String,
    pub timeline: u32,
}

impl Origin {
    pub fn is_same_database(&self, other: &Origin) -> bool {
        self.system_id == other.system_id && self.database == other.database
    }
}

/// An id's prefix, which names one unbroken run of events. Ids with different tags have no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag(pub u32);

impl Tag {
    pub fn of(system_id: u64, slot: &str) -> Self {
        Tag::hash(&format!("{system_id} {slot}"))
    }

    /// The new tag after a gap: changes were lost from the slot, and the user chose to go on.
    pub fn after_gap(self, system_id: u64, resumed_at: Lsn) -> Self {
        Tag::hash(&format!("{} {system_id} {resumed_at}", self.0))
    }

    /// A replay's tag, which stays the same while the file starts with the same event. Another
    /// filter (`when`) chooses other events, which must not be taken for repeats.
    pub fn of_replay(route: &str, when: Option<u64>, first_line: &[u8]) -> Self {
        Tag::hash(&format!("replay {route} {} {}", when.unwrap_or(0), digest(first_line)))
    }

    /// The tag for the rest of a replay, from the first line that differs from what was replayed
    /// under this tag before.
    pub fn after_difference(self, line_hash: u64) -> Self {
        Tag::hash(&format!("replay {} {line_hash}", self.0))
    }

    fn hash(text: &str) -> Self {
        Tag((digest(text) >> 32) as u32)
    }
}

/// An event's place in the stream: its transaction's end LSN, and its number in the transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    pub lsn: Lsn,
    pub seq: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    pub tag: Tag,
    pub mark: Mark,
}

impl Id {
    pub const WIDTH: usize = 36;

    pub fn text(self) -> [u8; Id::WIDTH] {
        let mut text = [b'-'; Id::WIDTH];
        digits::<16>(&mut text[..8], self.tag.0.into());
        digits::<16>(&mut text[9..25], self.mark.lsn.0);
        digits::<10>(&mut text[26..], self.mark.seq);
        text
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(text).ok()?.split('-');
        let tag = Tag(u32::from_str_radix(parts.next()?, 16).ok()?);
        let lsn = Lsn(u64::from_str_radix(parts.next()?, 16).ok()?);
        let id = Id { tag, mark: Mark { lsn, seq: parts.next()?.parse().ok()? } };
        (id.text() == text).then_some(id)
    }
}

fn digits<const BASE: u64>(field: &mut [u8], mut number: u64) {
    for digit in field.iter_mut().rev() {
        *digit = b"0123456789abcdef"[(number % BASE) as usize];
        number /= BASE;
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let id = Id::parse(String::deserialize(deserializer)?.as_bytes());
        id.ok_or_else(|| de::Error::custom("its id is not one of walstep's"))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.text()))
    }
}
