//! Keeps the copy's schema in step with the source's. Postgres sends no event for DDL, so a *turn* is:
//!
//! ```text
//! look = what the source's catalog shows now          look.rs, only if it may have changed
//! plan = plan(look, record, target, position)         plan/, pure
//! execute(plan), and plan again until nothing is left execute.rs
//! ```
//!
//! The catalog is ahead of the stream. So what rows need is made as soon as it is seen, and what could
//! refuse them waits until the stream has passed the look that found it. Nothing in memory here is
//! needed after a crash, since each turn starts from the catalogs and the record.

mod catalog;
mod execute;
mod look;
mod new_columns;
mod plan;
mod versions;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::background::Background;
use super::load::Loads;
use super::mirror::{self, Database, Fingerprint, Mirror};
use super::table::TargetTable;
use super::target::Target;
use crate::error::{Error, ErrorObject, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::transaction::Transaction;
use crate::model::wanted_tables::WantedTables;
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use catalog::TargetCatalog;
use execute::{Executor, ResyncHistory};
use look::Look;
use new_columns::NewColumns;
use plan::{Busy, Plan, PlanInput};
pub use plan::{Hints, RefusedRow};

const BETWEEN_LOOKS: Duration = Duration::from_secs(60);
/// A new table or index sends nothing into the stream, so a mirror asks for the source's fingerprint.
const BETWEEN_POLLS: Duration = Duration::from_secs(1);
/// On a large catalog, those polls get one part in this of the time, and so do the looks that follow
/// one load after another.
const SHARE_OF_TIME: u32 = 20;

pub struct SchemaFollower {
    hints: Hints,
    /// The tables that a comparison keeps still. A plan leaves them alone.
    pub held: Vec<Name>,
    /// See [`PlanInput::takes_over`].
    pub takes_over: Vec<Name>,
    pub new_columns: NewColumns,
    /// A connection to the source's catalog. Any failure ends it.
    pub source: Option<Client>,
    look: Look,
    looked_at: Instant,
    look_took: Duration,
    next_poll: Instant,
    catalog: TargetCatalog,
    mirror: Option<Mirror>,
    /// The scripts that the target has refused since the look.
    refused_scripts: HashMap<String, String>,
    resyncs: ResyncHistory,
    waits: Waits,
}

/// What the last plan has left for a later one.
struct Waits {
    planned_at: Instant,
    /// The tables that can take no rows, and since when there have been any.
    blocked: HashSet<Name>,
    blocked_since: Instant,
    /// The tables whose loads cannot start.
    due: Vec<Name>,
    /// The next plan is due when the stream has passed this.
    after: Option<Lsn>,
}

/// What a turn works with.
pub struct Turn<'a> {
    pub target: &'a mut Target,
    pub loads: &'a mut Loads,
    pub background: &'a Background,
    /// The stream has got this far.
    pub position: Lsn,
}

/// How a stream starts.
pub struct Start<'a> {
    pub timeline: u32,
    pub from: Lsn,
    /// Changes were lost while the stream had this name, and the user has accepted that.
    pub gap: Option<String>,
    /// Where each of the source's earlier timelines ended.
    pub forks: &'a [(u32, Lsn)],
    pub requested: &'a WantedTables,
}

impl SchemaFollower {
    pub fn new(hints: Hints) -> Self {
        let now = Instant::now();
        SchemaFollower {
            hints,
            held: Vec::new(),
            takes_over: Vec::new(),
            new_columns: NewColumns::default(),
            source: None,
            look: Look::default(),
            looked_at: now,
            look_took: Duration::ZERO,
            next_poll: now,
            catalog: TargetCatalog::default(),
            mirror: None,
            refused_scripts: HashMap::new(),
            resyncs: HashMap::new(),
            waits: Waits {
                planned_at: now,
                blocked: HashSet::new(),
                blocked_since: now,
                due: Vec::new(),
                after: None,
            },
        }
    }

    /// Fails where a first turn would, and writes nothing.
    pub fn rehearse(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        self.take_look(turn, &[])?;
        self.plan(turn, &WantedTables::Nothing, None).map(drop)
    }

    /// Those of the `wanted` tables that hold rows which walstep did not load. Fails if another stream
    /// feeds one. It writes nothing.
    pub fn with_foreign_rows(
        &mut self,
        turn: &mut Turn<'_>,
        wanted: impl Fn(&Name) -> bool,
    ) -> Result<Vec<Name>> {
        self.take_look(turn, &[])?;
        let names = self.look.tables.iter().map(|table| &table.name);
        // A running process may keep the others locked.
        let others = names.clone().filter(|name| !wanted(name)).cloned().collect();
        self.catalog.refresh(turn.target, &self.look, &others)?;
        let judge = |name: &Name| {
            let is_foreign =
                plan::tables::has_foreign_rows(&turn.target.record, &self.catalog, name);
            is_foreign.map(|is_foreign| is_foreign.then(|| name.clone())).transpose()
        };
        names.filter(|name| wanted(name)).filter_map(judge).collect()
    }

    /// The first turn on a link. It also puts the copy at its position.
    pub fn start(&mut self, turn: &mut Turn<'_>, start: &Start<'_>) -> Result<()> {
        self.new_columns.note_examined(start.from);
        self.take_look(turn, &[])?;
        let record = &mut turn.target.record;
        let timeline = record.position.map(|(timeline, _)| timeline);
        let fork =
            start.forks.iter().find(|(ended, _)| Some(*ended) == timeline).map(|(_, fork)| *fork);
        let is_intact = |lsn: &Lsn| start.gap.is_none() && fork.is_none_or(|fork| *lsn <= fork);
        let lsn = record.lsn().filter(is_intact).unwrap_or(start.from);
        let outdated = plan::tables::outdated_at_start(record, start.gap.as_deref(), fork);
        let becomes_mirror = turn.target.mirror && !record.is_mirror;
        if !outdated.is_empty() || !record.is_at(start.timeline, lsn) || becomes_mirror {
            // A database that is refused is not written to.
            record.assume(outdated.clone());
            self.plan(turn, start.requested, None)?;
            // What a gap has outdated is recorded in one step with the position that hides the gap.
            let Target { sql, record, .. } = turn.target;
            record.begin_at(sql, start.timeline, lsn)?;
            record.write_tables(sql, outdated)?;
            if becomes_mirror {
                mirror::record::create(sql)?;
                record.is_mirror = true;
            }
            sql.commit()?;
        }
        self.plan_and_execute(turn, start.requested, None).map(drop)
    }

    /// Takes a turn if there is a reason to. `batch` is about to be applied.
    pub fn take_turn(&mut self, turn: &mut Turn<'_>, batch: &[Transaction]) -> Result<()> {
        let mirror_needs_plan =
            self.mirror.as_ref().is_some_and(|it| it.needs_plan(self.waits.planned_at));
        let is_ahead = match &mut self.mirror {
            Some(mirror) if mirror_needs_plan => mirror.collect(&self.look.fingerprint)?,
            _ => false,
        };
        let needs_look = is_ahead
            || turn.target.needs_look
            || self.looked_at.elapsed() >= BETWEEN_LOOKS
            || self.has_source_changed(turn, batch)?;
        if needs_look {
            self.take_look(turn, batch)?;
        }
        if needs_look || mirror_needs_plan || self.needs_plan(turn.target, turn.position) {
            self.plan_and_execute(turn, &WantedTables::Nothing, None)?;
        }
        Ok(())
    }

    /// Whether the stream's own progress has made a plan due.
    pub fn needs_plan(&self, target: &Target, position: Lsn) -> bool {
        target.record.has_changed || self.waits.after.is_some_and(|after| position >= after)
    }

    /// Takes a turn for a row or a load that the copy has refused. Gives whether that is worth another try.
    pub fn answer_refusal(&mut self, turn: &mut Turn<'_>, mut row: RefusedRow) -> Result<bool> {
        self.take_look(turn, &[])?;
        // Someone may have changed the mirror itself.
        self.compare_again();
        if self.plan_and_execute(turn, &WantedTables::Nothing, None)?
            || self.waits.blocked.contains(&row.table)
        {
            return Ok(true);
        }
        let ErrorObject { schema, table, column, datatype, constraint, .. } = row.error.object();
        let query = include_str!("../../../sql/copy/schema/refusing_rule.sql");
        row.drop_rule =
            turn.target.sql.column(query, &[schema, table, column, datatype, constraint])?.pop();
        self.plan_and_execute(turn, &WantedTables::Nothing, Some(row))
    }

    fn has_source_changed(&mut self, turn: &Turn<'_>, batch: &[Transaction]) -> Result<bool> {
        let started = Instant::now();
        let polls = self.mirror.is_some() && started >= self.next_poll;
        if !polls && !self.look.may_be_outdated_by(batch) {
            return Ok(false);
        }
        let mut sql = self.source.take().map_or_else(|| turn.background.source.sql(), Ok)?;
        let mut has_changed = self.look.is_outdated_by(&mut sql, batch)?;
        if polls && !has_changed {
            has_changed = Fingerprint::read(&mut sql)? != self.look.fingerprint;
            self.next_poll = Instant::now() + BETWEEN_POLLS.max(started.elapsed() * SHARE_OF_TIME);
        }
        self.source = Some(sql);
        Ok(has_changed)
    }

    fn take_look(&mut self, turn: &mut Turn<'_>, batch: &[Transaction]) -> Result<()> {
        let started = Instant::now();
        let Background { source, connector, hiding, .. } = turn.background;
        if turn.target.mirror {
            hiding.refuse_mirror()?;
        }
        let mut sql = self.source.take().map_or_else(|| source.sql(), Ok)?;
        if turn.target.mirror && self.mirror.is_none() {
            let target = &mut Database::target(&mut turn.target.sql, connector);
            mirror::check(&mut Database::source(&mut sql, source), target)?;
            self.mirror = Some(Mirror::open(turn.target)?);
        }
        let mut look = self.look.next(&mut sql, &source.publication, batch, turn.target.mirror)?;
        hiding.hide_in_look(&mut look.tables)?;
        hiding.refuse_return(&turn.target.record, &look.tables)?;
        if hiding.is_active() {
            self.new_columns.note_look(&look.tables, look.flushed, batch);
        }
        self.look = look;
        self.source = Some(sql);
        turn.target.record.share_definitions(&self.look.tables);
        turn.target.needs_look = false;
        self.refused_scripts.clear();
        self.looked_at = Instant::now();
        self.look_took = started.elapsed();
        self.next_poll = self.next_poll.max(self.looked_at + BETWEEN_POLLS);
        Ok(())
    }

    /// Gives whether the target or the record has changed.
    fn plan_and_execute(
        &mut self,
        turn: &mut Turn<'_>,
        requested: &WantedTables,
        mut row: Option<RefusedRow>,
    ) -> Result<bool> {
        let mut has_changed = false;
        loop {
            let planned_at = Instant::now();
            let Plan { steps, blocked, due } = self.plan(turn, requested, row.as_ref())?;
            let mut source = self.source.take().map_or_else(|| turn.background.source.sql(), Ok)?;
            let executor = Executor {
                source: &mut source,
                target: turn.target,
                look: &self.look,
                catalog: &self.catalog,
                loads: turn.loads,
                mirror: self.mirror.as_mut(),
                background: turn.background,
                refused_scripts: &mut self.refused_scripts,
                resyncs: &mut self.resyncs,
                outcome: Default::default(),
            };
            let executed = executor.run(steps)?;
            self.source = Some(source);
            has_changed |= executed.has_changed;
            row.take_if(|_| executed.has_changed);
            let is_loading = |name: &Name| turn.loads.has(name);
            let is_outdated =
                self.mirror.as_mut().is_some_and(|it| it.outdate_if_loaded(is_loading));
            if !executed.needs_plan && !is_outdated {
                let locked = self.mirror.iter().flat_map(Mirror::locked_tables);
                let blocked = blocked.into_iter().chain(locked.cloned()).collect();
                let blocked_since = if self.waits.blocked.is_empty() {
                    planned_at
                } else {
                    self.waits.blocked_since
                };
                self.waits =
                    Waits { planned_at, blocked, blocked_since, due, after: executed.after };
                turn.target.record.has_changed = false;
                return Ok(has_changed);
            }
        }
    }

    fn plan(
        &mut self,
        turn: &mut Turn<'_>,
        requested: &WantedTables,
        refused_row: Option<&RefusedRow>,
    ) -> Result<Plan> {
        let busy = self.busy(turn);
        self.catalog.refresh(turn.target, &self.look, &busy.names)?;
        let mirror = self.mirror.as_ref();
        plan::plan(&PlanInput {
            look: &self.look,
            record: &turn.target.record,
            target: &self.catalog,
            position: turn.position,
            new_columns: &self.new_columns,
            busy: &busy,
            requested,
            takes_over: &self.takes_over,
            refused_scripts: &self.refused_scripts,
            refused_row,
            objects: mirror
                .map(|mirror| (mirror.knowledge(&self.look.fingerprint), mirror.refused())),
            hints: &self.hints,
        })
    }

    fn busy(&self, turn: &Turn<'_>) -> Busy {
        let (mut names, mut oids): (HashSet<_>, HashSet<_>) =
            turn.loads.tables().into_iter().unzip();
        for name in self.mirror.iter().flat_map(Mirror::locked_tables).chain(&self.held) {
            oids.extend(turn.target.record.following(name).map(|table| table.oid));
            names.insert(name.clone());
        }
        Busy { names, oids, is_any_hidden: turn.loads.has_hidden() }
    }

    /// The copy's tables, each under its name at the source.
    pub fn tables(&self) -> &HashMap<Name, TargetTable> {
        &self.catalog.tables
    }

    /// As of the latest look.
    pub fn published(&self) -> &[Arc<Definition>] {
        &self.look.tables
    }

    /// Whether all that decides the text of the table's rows is as the latest look has shown it.
    pub fn is_settled(&self, table: &Name) -> bool {
        self.waits.after.is_none() && !self.waits.blocked.contains(table)
    }

    /// The tables that can take no rows for now.
    pub fn blocked(&self) -> &HashSet<Name> {
        &self.waits.blocked
    }

    pub fn blocked_since(&self) -> Instant {
        self.waits.blocked_since
    }

    /// The tables whose loads cannot start until some work on the schema is done.
    pub fn due(&self) -> &[Name] {
        &self.waits.due
    }

    /// Makes a mirror compare the schemas again, although it knows of no change.
    pub fn compare_again(&mut self) {
        self.mirror.iter_mut().for_each(Mirror::note_alteration);
    }

    /// Whether nothing is left to do that the latest look has shown.
    pub fn is_concluded(&self) -> bool {
        self.waits.after.is_none() && self.mirror.as_ref().is_none_or(Mirror::is_concluded)
    }

    /// Whether work is under way, or a load has yet to be ordered.
    pub fn is_working(&self) -> bool {
        !self.waits.due.is_empty() || self.mirror.as_ref().is_some_and(Mirror::is_working)
    }

    pub fn mirror(&self) -> Option<&Mirror> {
        self.mirror.as_ref()
    }

    /// Whether the look that must follow the end of a load would be too soon after the last.
    pub fn has_just_looked(&self) -> bool {
        self.looked_at.elapsed() < self.look_took * SHARE_OF_TIME
    }

    /// Why a mirror's schema keeps tables waiting, if that has gone on for a while.
    pub fn obstacle(&self) -> Option<Error> {
        self.mirror.as_ref()?.obstacle().filter(|it| !it.is_brief()).map(|it| it.error)
    }

    /// See [`Look::version_for`].
    pub fn version_for(&self, table: Oid) -> u64 {
        self.look.version_for(table)
    }
}
