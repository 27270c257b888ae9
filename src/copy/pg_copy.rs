//! A copy as the settings name it, and the check that `doctor` makes of it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::background::Background;
use super::cutover::{self, Cutover};
use super::hiding::{Hiding, Purpose};
use super::load::Loads;
use super::mirror::Database;
use super::mirror::record::Problem;
use super::record::{CopyRecord, Lock};
use super::schema::{Hints, SchemaFollower, Turn};
use super::survey::Survey;
use super::target::Connector;
use super::verify::VerifyOptions;
use crate::content::exclusions::Rules;
use crate::error::{Error, Result};
use crate::model::id::{Origin, Tag};
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::protocol::lsn::Lsn;
use crate::sink::{SinkPosition, Stream};
use crate::source::Source;
use crate::source::link::Link;
use crate::state::Storage;
use crate::state::last_commit::LastCommit;

pub struct PgCopy {
    pub(super) connector: Connector,
    pub(super) hints: Hints,
    pub verify: VerifyOptions,
    pub rules: Rules,
    /// What the latest check found, and would not stop a run.
    warnings: Vec<Error>,
    /// The last commit that the latest check found in the copy.
    pub checked_last_commit: Option<LastCommit>,
}

impl PgCopy {
    pub fn new(info: ConnInfo, source_url: String, timeout: Duration, rules: Rules) -> Self {
        let hints = Hints { source_url, target_url: info.url(), role: info.user.clone() };
        PgCopy {
            connector: Connector::new(info, timeout),
            hints,
            verify: VerifyOptions::default(),
            rules,
            warnings: Vec::new(),
            checked_last_commit: None,
        }
    }

    pub fn mirrored(mut self, mirror: bool) -> Self {
        self.connector.mirror = mirror;
        self
    }

    pub fn describe(&self) -> String {
        format!("the copy at {}", self.address())
    }

    /// Finds what would stop a run, and writes nothing.
    pub fn check(
        &mut self,
        source: Option<(&Stream, &Source, &mut Client)>,
    ) -> Result<SinkPosition> {
        let Some((stream, source, sql)) = source else {
            return self.connector.log_in().map(|_| SinkPosition::Nothing);
        };
        let spill_folder = std::env::temp_dir().into();
        let mut background =
            self.background(source, stream.clone(), spill_folder, Purpose::Rehearsal)?;
        let target = &mut background.connect()?;
        let mut schema = SchemaFollower::new(self.hints.clone());
        let checked = target.read_record(Lock::Nothing).and_then(|()| {
            let loads = &mut Loads::default();
            schema.rehearse(&mut Turn {
                target,
                loads,
                background: &background,
                position: Lsn(0),
            })?;
            if let Some(mirror) = schema.mirror() {
                self.warnings = mirror.problems().iter().map(Problem::to_error).collect();
                let target = &mut Database::target(&mut target.sql, &self.connector);
                self.warnings.extend(cutover::foresee(&mut Database::source(sql, source), target)?);
            }
            let same_timeline = target.record.position.filter(|it| it.0 == stream.origin.timeline);
            self.checked_last_commit = same_timeline.and(target.record.last_commit);
            Ok(stored(&target.record, &stream.origin, None))
        });
        self.connector.conclude(checked)
    }

    /// The part of [`Self::check`] that needs only the source.
    pub fn check_exclusions(&self, source: &Source, origin: &Origin) -> Result<()> {
        Hiding::open(&self.rules, source, origin, Purpose::Rehearsal).map(drop)
    }

    /// `folder` is the stream's state folder.
    pub fn survey(&self, source: &Source, folder: &Path) -> Result<Survey> {
        let origin = Link::connect(&source.info, source.timeout)?.origin;
        let slot = source.slot.clone();
        let stream = Stream { origin, slot, tag: Tag(0), replay: false, is_new_route: false };
        let spill_folder = Storage::Memory.spill_folder(folder);
        let background = self.background(source, stream, spill_folder, Purpose::Survey)?;
        Ok(Survey { background, hints: self.hints.clone() })
    }

    /// For work that only reads, and so needs no lease.
    fn background(
        &self,
        source: &Source,
        stream: Stream,
        spill_folder: Arc<Path>,
        purpose: Purpose,
    ) -> Result<Background> {
        let hiding = Hiding::open(&self.rules, source, &stream.origin, purpose)?;
        let (source, connector) = (source.clone(), self.connector.clone());
        Ok(Background {
            source,
            connector,
            stream,
            hiding,
            spill_folder,
            lease: Arc::default(),
            retry_for: None,
            kept: Vec::new(),
        })
    }

    pub fn cutover(&self, source: &Source) -> Result<Cutover> {
        Cutover::connect(source, &self.connector, &self.verify.except)
    }

    /// See [`cutover::recorded`].
    pub fn taken_over(&self, slot: &str) -> Result<Option<(String, Lsn)>> {
        cutover::recorded(&self.connector, slot)
    }

    pub fn address(&self) -> String {
        self.connector.info.to_string()
    }

    pub fn timeout(&self) -> Duration {
        self.connector.timeout
    }

    pub fn warnings(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.warnings)
    }
}

/// The position from which the copy needs the WAL, if its loads need the WAL from `for_loads`.
pub fn stored(record: &CopyRecord, origin: &Origin, for_loads: Option<Lsn>) -> SinkPosition {
    let Some(((timeline, _), least)) = record.position.zip(record.least_lsn()) else {
        return SinkPosition::Nothing;
    };
    SinkPosition::Exactly(
        Origin { timeline, ..origin.clone() },
        for_loads.map_or(least, |it| it.min(least)),
    )
}
