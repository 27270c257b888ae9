//! Carries out the steps of a plan. It decides nothing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::catalog::TargetCatalog;
use super::look::Look;
use super::plan::{Alteration, Note, Step, TableResync};
use crate::copy::background::Background;
use crate::copy::load::{Loads, Unit};
use crate::copy::mirror::Mirror;
use crate::copy::table;
use crate::copy::target::Target;
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::shutdown;

/// A table that needs this many resyncs in a row, for one reason and with no change at the source,
/// will need them for ever.
const MOST_RESYNCS: u32 = 5;
/// Resyncs that lie further apart than this are not in a row.
const IN_A_ROW: Duration = Duration::from_secs(3600);

/// Each table's latest resync.
pub type ResyncHistory = HashMap<Name, PastResync>;

pub struct PastResync {
    reason: String,
    /// See [`Look::version_for`].
    version: u64,
    at: Instant,
    in_a_row: u32,
}

pub struct Executor<'a> {
    pub source: &'a mut Client,
    pub target: &'a mut Target,
    pub look: &'a Look,
    pub catalog: &'a TargetCatalog,
    pub loads: &'a mut Loads,
    pub mirror: Option<&'a mut Mirror>,
    pub background: &'a Background,
    pub refused_scripts: &'a mut HashMap<String, String>,
    pub resyncs: &'a mut ResyncHistory,
    pub outcome: Executed,
}

#[derive(Default)]
pub struct Executed {
    /// The target or the record has changed.
    pub has_changed: bool,
    /// The next plan will differ from this one.
    pub needs_plan: bool,
    /// A plan is due when the stream has passed this.
    pub after: Option<Lsn>,
}

impl Executor<'_> {
    pub fn run(mut self, steps: Vec<Step>) -> Result<Executed> {
        for step in steps {
            shutdown::check()?;
            self.outcome.needs_plan |= !matches!(step, Step::After(_) | Step::Conclude { .. });
            match (step, &mut self.mirror) {
                (Step::Now(alterations), _) => self.alter(alterations)?,
                (Step::After(position), _) => {
                    self.outcome.after =
                        Some(self.outcome.after.map_or(position, |it| it.min(position)))
                }
                (Step::Resync(resyncs), _) => self.resync(resyncs)?,
                (Step::Load(units), _) => self.load(units)?,
                (Step::CompareObjects, Some(mirror)) => {
                    mirror.start_comparing(
                        self.background,
                        self.loads.names().into_iter().collect(),
                    )?;
                }
                (Step::CompareAgainOrFail(error), Some(mirror)) => {
                    if !mirror.has_target_changed(&mut self.target.sql)? {
                        return Err(error);
                    }
                    mirror.note_alteration();
                }
                (Step::ChangeObjects { changes, at_stake }, Some(mirror)) => {
                    mirror.start_writing(self.background, changes, at_stake)?
                }
                (Step::Conclude { problems, is_complete }, Some(mirror)) => {
                    mirror.conclude(self.target, problems, is_complete)?;
                }
                (
                    Step::CompareObjects
                    | Step::CompareAgainOrFail(_)
                    | Step::ChangeObjects { .. }
                    | Step::Conclude { .. },
                    None,
                ) => {}
            }
        }
        Ok(self.outcome)
    }

    fn alter(&mut self, alterations: Vec<Alteration>) -> Result<()> {
        let scripted =
            alterations.iter().filter(|it| !it.script.is_empty()).flat_map(|it| &it.notes);
        let tables = scripted.filter_map(|note| match note {
            Note::Table(name, _) => self.catalog.tables.get(name),
            Note::Position(..) | Note::Forget(_) | Note::Type(_) => None,
        });
        let limit = self.target.limit_for(tables)?;
        let Target { sql, record, .. } = self.target;
        record.begin(sql)?;
        let mut all_notes = Vec::new();
        for Alteration { script, notes, on_success, on_refusal } in alterations {
            if !script.is_empty() {
                let attempt =
                    |sql: &mut Client| sql.with_own_search_path(|sql| sql.attempt(&script));
                if let Err(error) = sql.with_limit(limit, attempt)? {
                    on_refusal
                        .into_iter()
                        .for_each(|(level, what)| log::log!(level, "{what}: {}", error.cause()));
                    self.refused_scripts.insert(script, error.cause().to_owned());
                    continue;
                }
                self.mirror.iter_mut().for_each(|mirror| mirror.note_alteration());
            }
            on_success.into_iter().for_each(|(level, what)| log::log!(level, "{what}"));
            self.outcome.has_changed = true;
            all_notes.extend(notes);
        }
        write_notes(self.target, all_notes)?;
        self.target.sql.commit()
    }

    fn resync(&mut self, resyncs: Vec<TableResync>) -> Result<()> {
        let mut notes = Vec::new();
        for TableResync { name, record, reason } in resyncs {
            self.count_resync(&name, record.definition.as_ref().map_or(0, |it| it.oid), &reason)?;
            log::info!("{name} needs a resync: {reason}");
            notes.push(Note::Table(name, record));
        }
        self.outcome.has_changed = true;
        self.target.record.begin(&mut self.target.sql)?;
        write_notes(self.target, notes)?;
        self.target.sql.commit()
    }

    fn count_resync(&mut self, name: &Name, oid: Oid, reason: &str) -> Result<()> {
        let version = self.look.version_for(oid);
        let is_repeat = |past: &PastResync| {
            past.reason == reason && past.version == version && past.at.elapsed() < IN_A_ROW
        };
        let in_a_row =
            self.resyncs.remove(name).filter(is_repeat).map_or(1, |past| past.in_a_row + 1);
        if in_a_row > MOST_RESYNCS {
            let cause = format!(
                "{name} has been resynced {MOST_RESYNCS} times for one reason, and would be again"
            );
            return Err(Error::fatal(cause).quoting(reason).fix(format!(
                "Remove that reason, or give the table up with `walstep init --remove-{}`",
                name.flag().trim_start_matches('-')
            )));
        }
        let past = PastResync { reason: reason.to_owned(), version, at: Instant::now(), in_a_row };
        self.resyncs.insert(name.clone(), past);
        Ok(())
    }

    fn load(&mut self, units: Vec<Unit>) -> Result<()> {
        let oids: Vec<_> = units.iter().flatten().map(|order| order.table.oid).collect();
        let sizes = table::sizes(self.source, &oids)?;
        self.loads.add(units, &sizes);
        self.mirror.iter_mut().for_each(|mirror| mirror.note_loads());
        Ok(())
    }
}

/// Runs in the caller's transaction. A name that is forgotten may be given to another table.
fn write_notes(target: &mut Target, notes: Vec<Note>) -> Result<()> {
    let Target { sql, record, .. } = target;
    let (mut forgotten, mut tables, mut positions) = (Vec::new(), Vec::new(), Vec::new());
    for note in notes {
        match note {
            Note::Forget(name) => forgotten.push(name),
            Note::Table(name, entry) => tables.push((name, entry)),
            Note::Position(name, lsn) => positions.push((name, lsn)),
            Note::Type(entry) => record.write_type(sql, entry)?,
        }
    }
    record.forget(sql, &forgotten)?;
    record.write_tables(sql, tables)?;
    positions.into_iter().try_for_each(|(name, lsn)| record.place(sql, &[name], lsn))
}
