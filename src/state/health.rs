//! What the health checks and the alerts remember from one process to the next.
//!
//! Delivery does not depend on these records. So they are never synced, a damaged record counts as
//! missing, and a failed write does not fail the run. A crash may repeat one alert.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::record::{self, Record, Writer};
use crate::error::Result;
use crate::runtime::clock::{self, Moment};
use crate::runtime::digest::digest;

/// A subfolder, with a folder for each other database that was given this state folder by mistake.
pub const OTHER_SOURCES: &str = "other-sources";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthRecord {
    /// Every route has all that was committed before this time. It starts as the first run's time.
    pub at: Option<i64>,
    /// A process is running, or has died without clearing this flag.
    #[serde(default)]
    pub running: bool,
    /// The machine's uptime at `at`. A stored record may lack this field and those below.
    pub uptime: Option<i64>,
    /// The boot that `uptime` belongs to. A state folder may be moved, or shared between machines.
    pub boot_id: Option<String>,
    /// When a process last wrote this record, which it does each second.
    pub heartbeat: Option<Moment>,
    /// The usual pause between two runs of `--once`, in microseconds.
    pub pause: Option<i64>,
    /// The address at which a process last read the slot.
    pub source: Option<String>,
    /// When the source's server had started, which tells a server from its clone.
    pub server_started_at: Option<i64>,
    #[serde(default)]
    pub run_flags: RunFlags,
}

/// The settings that `run` last had besides its config file, as far as they decide whether that
/// file is valid. No secret is among the values.
pub type RunFlags = BTreeMap<String, Vec<String>>;

impl HealthRecord {
    pub fn moment(&self) -> Option<Moment> {
        Some(self.by_both_clocks(self.at?, self.uptime))
    }

    /// Microseconds since a process last ran.
    pub fn idle_for(&self) -> Option<i64> {
        let heartbeat = self.heartbeat.map(|it| self.by_both_clocks(it.wall, Some(it.uptime)));
        Some(heartbeat.or(self.moment())?.age_at(Moment::now()))
    }

    /// With no uptime of this boot, the age of a time in the future is unknown, and its distance
    /// from the present counts as its age.
    fn by_both_clocks(&self, wall: i64, uptime: Option<i64>) -> Moment {
        match uptime.filter(|_| self.boot_id == clock::boot_id()) {
            Some(uptime) => Moment { wall, uptime }.corrected(),
            None => Moment::now().earlier_by(clock::now().saturating_sub(wall).saturating_abs()),
        }
    }
}

impl Record for HealthRecord {
    const FILE: &'static str = "caught-up";
    const FORMAT: u32 = 1;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alerts {
    #[serde(rename = "episode")]
    pub incident: Option<Incident>,
    /// How many dead letters need no further alert.
    pub dead_letters: Option<u64>,
    pub dead_letters_told_at: Option<i64>,
}

/// Lasts from a first problem until the stream has shown that it works again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    pub since: i64,
    /// When a problem was last seen.
    pub seen_at: i64,
    /// The reasons that alerts have given, and when the last alert was sent.
    pub told: BTreeSet<Reason>,
    pub told_at: Option<i64>,
}

/// Why a problem is worth an alert, from the least grave to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The problem may pass by itself.
    Unhealthy,
    NeedsPerson,
    SlotAtRisk,
}

impl Record for Alerts {
    const FILE: &'static str = "alerts";
    const FORMAT: u32 = 1;
}

/// A read that may work later is an error, since the caller would overwrite a sound record.
pub fn read<T: Record + Default>(folder: &Path) -> Result<T> {
    Ok(record::read_if_intact(folder)?.unwrap_or_default())
}

pub fn remove(folder: &Path) -> Result<()> {
    remove_spare(folder);
    let _may_be_absent = fs::remove_dir_all(folder.join(OTHER_SOURCES));
    record::remove::<HealthRecord>(folder).and_then(|()| record::remove::<Alerts>(folder))
}

/// The alerts' record. While the state folder cannot be written, which is itself worth an alert,
/// a spare folder in memory keeps the record, so that cron's restarts still repeat no alert.
pub struct AlertsFile {
    pub current: Alerts,
    written: Alerts,
    folder: PathBuf,
}

impl AlertsFile {
    pub fn open(folder: &Path) -> Result<Self> {
        let spare = spare_folder(folder);
        let written: Alerts = read(if is_private(&spare) { &spare } else { folder })?;
        Ok(AlertsFile { current: written.clone(), written, folder: folder.to_owned() })
    }

    pub fn save(&mut self) {
        if self.current == self.written {
            return;
        }
        let write = |folder: &Path| Writer::new(folder).write(&self.current);
        let saved = write(&self.folder).inspect(|()| remove_spare(&self.folder)).or_else(|error| {
            let spare = spare_folder(&self.folder);
            let _may_exist = DirBuilder::new().mode(0o700).create(&spare);
            if is_private(&spare) { write(&spare) } else { Err(error) }
        });
        match saved {
            Ok(()) => self.written = self.current.clone(),
            Err(error) => log::debug!("{error}"),
        }
    }
}

/// Prefers `/dev/shm`, since the temporary folder is often on the state folder's disk.
fn spare_folder(folder: &Path) -> PathBuf {
    let base = Some(PathBuf::from("/dev/shm")).filter(|path| path.is_dir());
    let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
    let name =
        format!("walstep-{}-{:016x}", geteuid(), digest(folder.to_string_lossy().as_bytes()));
    base.unwrap_or_else(std::env::temp_dir).join(name)
}

/// Whether `spare` is a folder of this user's alone. Anyone could have made a link of that name.
fn is_private(spare: &Path) -> bool {
    fs::symlink_metadata(spare).is_ok_and(|found| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0
    })
}

fn remove_spare(folder: &Path) {
    let spare = spare_folder(folder);
    if is_private(&spare) {
        let _ = fs::remove_dir_all(spare);
    }
}
