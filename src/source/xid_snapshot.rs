//! Which transactions a statement could see, from the text of `pg_current_snapshot()`.
//!
//! A standby lists no running transaction there, so only its snapshot's oldest id is reliable.

use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

/// The stream gives only the low 32 bits of a transaction's id, so that is all that is kept here.
#[derive(Default)]
pub struct XidSnapshot {
    oldest: u32,
    next: u32,
    running: Vec<u32>,
}

impl XidSnapshot {
    /// Whether the snapshot surely sees transaction `xid`, which must have committed.
    pub fn sees(&self, xid: u32) -> bool {
        let is_older = xid.wrapping_sub(self.oldest).cast_signed() < 0;
        is_older || (!self.running.is_empty() && self.may_see(xid))
    }

    pub fn may_see(&self, xid: u32) -> bool {
        xid.wrapping_sub(self.next).cast_signed() < 0 && !self.running.contains(&xid)
    }

    /// Whether `xid` is `first`, or was handed out between `first` and this snapshot.
    pub fn is_between(&self, first: u32, xid: u32) -> bool {
        (0..self.next.wrapping_sub(first).cast_signed())
            .contains(&xid.wrapping_sub(first).cast_signed())
    }
}

impl<'de> Deserialize<'de> for XidSnapshot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// From `oldest:next:running,running`.
impl FromStr for XidSnapshot {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let low_bits = |id: &str| id.parse::<u64>().map(|id| id as u32);
        let mut ids = text.split_terminator([':', ',']);
        let oldest = low_bits(ids.next().unwrap_or_default())?;
        let next = low_bits(ids.next().unwrap_or_default())?;
        Ok(XidSnapshot { oldest, next, running: ids.map(low_bits).collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sees_what_ended_before_it_also_where_ids_wrap_around() {
        let seen = |text: &str, xids: [u32; 4]| {
            xids.map(|it| text.parse::<XidSnapshot>().unwrap().sees(it))
        };
        assert_eq!(seen("10:10:", [3, 9, 10, 11]), [true, true, false, false]);
        assert_eq!(seen("10:20:10,14", [10, 13, 14, 20]), [false, true, false, false]);
        assert_eq!(seen("10:20:", [9, 10, 13, 20]), [true, false, false, false], "a standby");
        let wrapped = "4294967294:4294967301:4294967294";
        assert_eq!(seen(wrapped, [u32::MAX - 1, u32::MAX, 4, 5]), [false, true, true, false]);
        assert!("10".parse::<XidSnapshot>().is_err());
    }
}
