//! What the watch over a stream remembers from one process to the next.
//!
//! Delivery depends on none of it. So it is never synced, a damaged record counts as none, and a
//! failure to write is no failure of the run. A crash may repeat one alert.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::record::{self, Record, Writer};
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaughtUp {
    /// Every route has all that was committed before this, or the stream first ran then.
    pub at: Option<i64>,
    /// A process is at work, or has died.
    #[serde(default)]
    pub running: bool,
}

impl Record for CaughtUp {
    const FILE: &'static str = "caught-up";
    const FORMAT: u32 = 1;
    const SIZE: usize = 512;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alerts {
    pub episode: Option<Episode>,
    /// How many dead letters need no more telling.
    pub dead_letters: Option<u64>,
    pub dead_letters_told_at: Option<i64>,
}

/// From the first problem until the stream has shown that it works again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Episode {
    pub since: i64,
    /// When a problem was last seen.
    pub seen_at: i64,
    pub told: BTreeSet<Reason>,
    pub told_at: Option<i64>,
}

/// Why a problem is worth an alert, from the least grave to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// It may pass by itself.
    Unhealthy,
    NeedsPerson,
    SlotAtRisk,
}

impl Record for Alerts {
    const FILE: &'static str = "alerts";
    const FORMAT: u32 = 1;
    const SIZE: usize = 512;
}

pub fn read<T: Record + Default>(folder: &Path) -> T {
    record::read(folder).ok().flatten().unwrap_or_default()
}

pub fn remove(folder: &Path) -> Result<()> {
    record::remove::<CaughtUp>(folder).and_then(|()| record::remove::<Alerts>(folder))
}

/// One of these records, in the hands of the lock's holder.
pub struct Kept<T> {
    pub current: T,
    written: T,
    writer: Writer,
}

impl<T: Record + Default + Clone + PartialEq> Kept<T> {
    pub fn open(folder: &Path) -> Self {
        let written: T = read(folder);
        Kept { current: written.clone(), written, writer: Writer::new(folder) }
    }

    /// Writes only if something differs from the file.
    pub fn save(&mut self) {
        if self.current == self.written {
            return;
        }
        match self.writer.write(&self.current) {
            Ok(()) => self.written = self.current.clone(),
            Err(error) => log::debug!("{error}"),
        }
    }
}
