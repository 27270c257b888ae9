//! Makes a mirror that has caught up ready to take writes, and records that it has.
//!
//! Nothing here writes to the source. Every step can be repeated, and only the last one, the record,
//! cannot be taken back: from then on the copy refuses to be opened.

mod item;
mod jobs;
mod rows;
mod schema;
mod sequences;
mod sessions;

use std::time::Duration;

use super::mirror::{self, Database, Fingerprint};
use super::record::cutover;
use super::target::{AS_REPLICA, Connector};
use crate::error::{Error, Kind, Result, SqlState};
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::runtime::shutdown;
use crate::runtime::units::count;
use crate::runtime::wait::poll_until;
use crate::source::Source;
use item::refused;
pub use item::{Item, Verdict};
use schema::SchemaReport;

/// Writes count as stopped when the source has taken none for this long.
const QUIET: Duration = Duration::from_secs(2);

pub struct Cutover {
    source: Source,
    connector: Connector,
    theirs: Client,
    ours: Client,
    /// The scripts that set the sequences, just before the record.
    set_sequences: Vec<String>,
    /// What the mirror's schema gains together with the record.
    withheld: String,
}

/// What can change on the source with no event.
#[derive(PartialEq)]
pub struct Marks {
    schema: Fingerprint,
    sequences: Vec<sequences::Sequence>,
}

/// For `doctor`: what is known already to stand in a cutover's way, or to need care before it.
/// Fails if pg_dump cannot read both databases.
pub fn foresee(source: &mut Database<'_>, target: &mut Database<'_>) -> Result<Vec<Error>> {
    match schema::read_both(source, target) {
        Err(error) if error.kind() != Kind::Busy => return Err(error),
        _ => {}
    }
    let roles = sessions::role_faults(source.sql, target.sql)?.into_iter().map(Error::fatal);
    Ok(roles.chain(jobs::check_held_back(source.sql, target.sql)?.err()).collect())
}

impl Cutover {
    pub(super) fn connect(source: &Source, connector: &Connector) -> Result<Self> {
        // Several steps read a whole table in one statement.
        let mut theirs = source.sql()?;
        let limit = mirror::limit(&mut theirs, source.timeout)?;
        theirs.set_limit(limit)?;
        Ok(Cutover {
            source: source.clone(),
            connector: connector.clone(),
            ours: log_in(connector, limit)?,
            theirs,
            set_sequences: Vec::new(),
            withheld: String::new(),
        })
    }

    pub fn target(&self) -> &ConnInfo {
        &self.connector.info
    }

    /// Whether the settings ask for a mirror, or the target is one already.
    pub fn is_a_mirror(&mut self) -> Result<bool> {
        Ok(self.connector.mirror || self.has_mirror_record()?)
    }

    fn has_mirror_record(&mut self) -> Result<bool> {
        self.ours.value("SELECT to_regclass('walstep.mirror') IS NOT NULL", &[])
    }

    /// Makes the mirror compare both schemas whole once more, whatever their fingerprints say.
    pub fn distrust_fingerprints(&mut self) -> Result<()> {
        if self.has_mirror_record()? {
            mirror::record::forget_agreement(&mut self.ours)
        } else {
            Ok(())
        }
    }

    /// When the cutover was recorded, if it was.
    pub fn recorded(&mut self) -> Result<Option<String>> {
        cutover::read(&mut self.ours)
    }

    /// Whether any stream has ever been delivered there.
    pub fn is_a_copy(&mut self) -> Result<bool> {
        self.ours.value("SELECT to_regclass('walstep.streams') IS NOT NULL", &[])
    }

    pub fn marks(&mut self) -> Result<Marks> {
        let schema = Fingerprint::read(&mut self.theirs)?;
        Ok(Marks { schema, sequences: sequences::read(&mut self.theirs)? })
    }

    /// An open write would hold up the snapshot, and then be missing from it. A short one may pass.
    pub fn open_writes(&mut self) -> Result<Option<Item>> {
        let mut open = Vec::new();
        poll_until(QUIET, || {
            open = self
                .theirs
                .column(include_str!("../../../sql/copy/cutover/open_writes.sql"), &[])?;
            shutdown::check().map(|()| open.is_empty().then_some(()))
        })?;
        Ok((!open.is_empty()).then(|| writes(open)))
    }

    /// Watches the source for a moment. The stream must have been delivered just before.
    pub fn await_quiet(&mut self, before: &Marks) -> Result<Item> {
        shutdown::sleep(QUIET)?;
        self.check_quiet(before)
    }

    /// Whether the source is as it was at the mirror's position, and at `before`.
    pub fn check_quiet(&mut self, before: &Marks) -> Result<Item> {
        if let Some(item) = self.open_writes()? {
            return Ok(item);
        }
        let now = self.marks()?;
        let signs = [
            (self.has_later_writes()?, "a published table was written to"),
            (now.schema != before.schema, "the schema was changed"),
            (now.sequences != before.sequences, "a sequence has moved"),
        ];
        Ok(writes(signs.iter().filter(|(seen, _)| *seen).map(|(_, sign)| (*sign).into()).collect()))
    }

    /// Whether the slot holds changes that the mirror lacks. If it is gone, it holds none.
    pub fn has_later_writes(&mut self) -> Result<bool> {
        let Source { slot, publication, .. } = &self.source;
        let query = include_str!("../../../sql/copy/cutover/stream.sql");
        let Some(stream) = self.theirs.column::<String>(query, &[slot])?.pop() else {
            return Ok(false);
        };
        let query = "SELECT lsn::text FROM walstep.streams WHERE stream = $1";
        let position = self.ours.column::<String>(query, &[&stream])?.pop();
        let position = position.unwrap_or_else(|| "0/0".into());
        // The walsender of our last run may need a moment to let go of the slot.
        let query = include_str!("../../../sql/copy/cutover/later_writes.sql");
        let peek = || match self.theirs.value(query, &[slot, publication, &position]) {
            Err(error) if error.sqlstate() == Some(&SqlState::OBJECT_IN_USE) => {
                shutdown::check().map(|()| None)
            }
            outcome => outcome.map(Some),
        };
        poll_until(self.source.timeout, peek)?
            .ok_or_else(|| Error::temporary(format!("another process is reading the slot {slot}")))
    }

    /// All that is to be done or checked once the published tables are verified.
    pub fn finish(&mut self, marks: &Marks) -> Result<Vec<Item>> {
        // A new session has the database's settings as the mirror has just brought them.
        let Cutover { source, connector, theirs, ours, .. } = self;
        *ours = log_in(connector, mirror::limit(theirs, source.timeout)?)?;
        let report = schema::judge(
            &mut Database::source(theirs, source),
            &mut Database::target(ours, connector),
        )?;
        let urls = [source.info.url(), connector.info.url()];
        let other_data = rows::compare_the_rest(theirs, ours, &source.publication, &urls)?;
        let (sequences, set_sequences) = sequences::plan(ours, &marks.sequences)?;
        let sessions = sessions::judge(theirs, ours)?;

        let query = include_str!("../../../sql/copy/cutover/database.sql");
        let held: Vec<String> = ours.column(query, &[])?;
        let lacking =
            theirs.column::<String>(query, &[])?.into_iter().filter(|fact| !held.contains(fact));
        let lacking = lacking.map(|fact| format!("only the source's database has {fact}"));
        let jobs = jobs::note(ours)?;
        let wake = if jobs.is_some() { jobs::WAKE_SCHEDULER } else { "" };
        self.withheld = format!("{}{}{wake}", report.attach, report.replica_triggers);
        self.set_sequences = set_sequences;

        let mut items = vec![other_data, sequences, self.refresh(&report)?, report.item, sessions];
        let notes = report.notes.into_iter().chain(lacking);
        items.extend(notes.map(|note| Item::new("schema", Verdict::Note, note)));
        items.extend(jobs.map(|note| Item::new("jobs", Verdict::Note, note)));
        Ok(items)
    }

    fn refresh(&mut self, report: &SchemaReport) -> Result<Item> {
        let mut refreshed = 0;
        let mut faults = Vec::new();
        for view in &report.materialized_views {
            let query = "SELECT relispopulated FROM pg_class WHERE oid = $1::text::regclass";
            if !self.theirs.value::<bool>(query, &[view])? {
                continue;
            }
            shutdown::check()?;
            // The view must see the foreign partitions, as it does at the source.
            let refresh =
                format!(include_str!("../../../sql/copy/cutover/refresh.sql"), view = view);
            match refused(
                self.ours.execute(&format!("{}{refresh};{}", report.attach, report.detach)),
            )? {
                Ok(()) => refreshed += 1,
                Err(cause) => faults.push(format!("{}: {cause}", mirror::script::unquoted(view))),
            }
        }
        let good = format!("{} refreshed", count(refreshed, "materialized view"));
        Ok(Item::judge("views", faults, good, "not all materialized views could be refreshed"))
    }

    pub fn record(&mut self) -> Result<()> {
        self.set_sequences.iter().try_for_each(|script| self.ours.execute(script))?;
        self.ours.transaction(|sql| cutover::write(sql).and_then(|()| sql.execute(&self.withheld)))
    }
}

fn log_in(connector: &Connector, limit: Duration) -> Result<Client> {
    let mut sql = connector.log_in().map_err(|error| error.context("the copy"))?;
    sql.set_limit(limit)?;
    sql.try_setting(AS_REPLICA)?;
    Ok(sql)
}

fn writes(signs: Vec<String>) -> Item {
    let bad = "writes still arrive at the source. Stop the application, and run this again";
    Item::judge("writes", signs, "none arrive at the source".into(), bad)
}
