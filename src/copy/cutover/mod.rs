//! Makes a mirror that has caught up ready to take writes, and records that it has.
//!
//! Nothing here changes the source. Every step can be repeated, and only the last one, the record,
//! cannot be taken back: from then on the copy refuses to be opened.
//!
//! [`Cutover::judge`] is slow, and may run under live writes. All else is for the pause: it reads no
//! published table, and takes few round trips.

mod derived;
mod item;
mod jobs;
mod left_behind;
mod marks;
mod rows;
mod schema;
mod sequences;
mod sessions;
mod writes;

use std::time::Duration;

use super::mirror::{self, Database, Fingerprint};
use super::record::cutover;
use super::target::{AS_REPLICA, Connector};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::Exception;
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::protocol::lsn::Lsn;
use crate::source::Source;
pub use item::{Item, Mode, Verdict, Waivers};
pub use marks::{Marks, SourceAtRecord};
use rows::{Digest, OtherData};
pub use writes::{await_flush, judge as judge_writes};

pub struct Cutover {
    source: Source,
    connector: Connector,
    theirs: Client,
    ours: Client,
    except: Vec<Exception>,
    pub waivers: Waivers,
    /// The source, and the mirror's schema, as they were judged.
    judged: (Marks, Fingerprint),
    other_data: Vec<Digest>,
    /// The scripts that set the sequences, just before the record.
    set_sequences: Vec<String>,
    /// What the mirror's schema gains together with the record.
    withheld: String,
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

/// When the mirror took over, if it has, with its last position in the stream that ended at this slot.
/// It waits for a commit of the record that is still in flight.
pub(super) fn recorded(connector: &Connector, slot: &str) -> Result<Option<(String, Lsn)>> {
    let read = |sql: &mut Client| {
        if sql.value("SELECT to_regclass('walstep.streams') IS NULL", &[])? {
            return Ok(None);
        }
        let position = cutover::position(sql, slot)?;
        Ok(cutover::read(sql)?.map(|time| (time, position)))
    };
    connector
        .log_in()
        .and_then(|mut sql| sql.transaction(read))
        .map_err(|error| error.context("the copy"))
}

impl Cutover {
    pub(super) fn connect(
        source: &Source,
        connector: &Connector,
        except: &[Exception],
    ) -> Result<Self> {
        // Several steps read a whole table in one statement.
        let mut theirs = source.sql()?;
        let limit = mirror::limit(&mut theirs, source.timeout)?;
        theirs.set_limit(limit)?;
        Ok(Cutover {
            source: source.clone(),
            connector: connector.clone(),
            ours: log_in(connector, limit)?,
            theirs,
            except: except.to_vec(),
            waivers: Waivers::default(),
            judged: Default::default(),
            other_data: Vec::new(),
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

    /// Whether any stream has ever been delivered there.
    pub fn is_a_copy(&mut self) -> Result<bool> {
        self.ours.value("SELECT to_regclass('walstep.streams') IS NOT NULL", &[])
    }

    /// A standby knows nothing of the transactions that are open on its primary.
    pub fn judge_source(&mut self) -> Result<Option<Item>> {
        let is_standby: bool = self.theirs.value("SELECT pg_is_in_recovery()", &[])?;
        let bad = "the source is a standby, which cannot tell when writes have stopped. Stop the \
                   application, wait for the standby, and run `walstep cutover` with no --pause";
        Ok(is_standby.then(|| Item::new("writes", Verdict::Bad, bad)))
    }

    pub fn marks(&mut self) -> Result<Marks> {
        Marks::read(&mut self.theirs)
    }

    /// See [`writes::wal_end`].
    pub fn wal_end(&mut self) -> Result<Lsn> {
        writes::wal_end(&mut self.theirs)
    }

    /// See [`writes::open`].
    pub fn open_writes(&mut self, patience: Duration) -> Result<Vec<String>> {
        writes::open(&mut self.theirs, patience)
    }

    /// What has changed at the source since `before`, with no event.
    pub fn changes_since(&mut self, before: &Marks) -> Result<Vec<String>> {
        let now = self.marks()?;
        let has_moved = (now.sequences != before.sequences).then_some("a sequence has moved");
        Ok(now
            .changes_since(before, false)
            .into_iter()
            .chain(has_moved)
            .map(str::to_owned)
            .collect())
    }

    /// All that is to be done or checked once the published tables are verified. Fails with `Busy` if a
    /// migration is in the way.
    pub fn judge(&mut self, mode: Mode) -> Result<Vec<Item>> {
        // A new session has the database's settings as the mirror has just brought them.
        self.ours = log_in(&self.connector, self.theirs.limit())?;
        let marks = self.marks()?;
        let Cutover { source, connector, theirs, ours, waivers, .. } = self;
        let (theirs_db, ours_db) =
            (&mut Database::source(theirs, source), &mut Database::target(ours, connector));
        let report = schema::judge(theirs_db, ours_db, waivers)?;
        let mut items = self.judge_data(&marks, mode)?;

        let Cutover { source, theirs, ours, .. } = self;
        items.push(derived::refresh(theirs, ours, &report, mode == Mode::Rehearsal)?);
        items.extend([report.item, sessions::judge(theirs, ours)?]);
        if mode != Mode::Rehearsal && items.iter().all(|item| item.verdict != Verdict::Bad) {
            items.push(derived::analyze(ours)?);
        }
        let query = include_str!("../../../sql/copy/cutover/database.sql");
        let held: Vec<String> = ours.column(query, &[])?;
        let lacking =
            theirs.column::<String>(query, &[])?.into_iter().filter(|fact| !held.contains(fact));
        let lacking = lacking.map(|fact| format!("only the source's database has {fact}"));
        let notes = report.notes.into_iter().chain(lacking);
        items.extend(notes.map(|note| Item::new("schema", Verdict::Note, note)));
        let jobs = jobs::note(ours)?;
        let wake = if jobs.is_some() { jobs::WAKE_SCHEDULER } else { "" };
        items.extend(jobs.map(|note| Item::new("jobs", Verdict::Note, note)));
        items.extend(left_behind::notes(theirs, source)?);
        items.extend(self.waivers.notes());

        self.withheld = format!("{}{}{wake}", report.attach, report.replica_triggers);
        self.judged = (marks, Fingerprint::read(&mut self.ours)?);
        Ok(items)
    }

    /// The data that the stream does not carry: other rows, and the sequences as `marks` has them.
    pub fn judge_data(&mut self, marks: &Marks, mode: Mode) -> Result<Vec<Item>> {
        let Cutover { source, connector, theirs, ours, except, waivers, .. } = self;
        let urls = [source.info.url(), connector.info.url()];
        self.other_data.clear();
        let (publication, digests) = (&source.publication, &mut self.other_data);
        let other_data = OtherData { publication, urls, except, waivers, mode, digests };
        let other_data = other_data.compare(theirs, ours)?;
        let (sequences, set_sequences) =
            ours.transaction(|sql| sequences::plan(sql, &marks.sequences))?;
        self.set_sequences = set_sequences;
        Ok(vec![other_data, sequences])
    }

    /// What is no longer as it was judged, if anything. `marks` show the source as it is now.
    pub fn outdated(&mut self, marks: &Marks, mode: Mode) -> Result<Option<String>> {
        let (theirs, ours) = &self.judged;
        let mut changes = marks.changes_since(theirs, mode == Mode::Rehearsal);
        if changes.is_empty() && Fingerprint::read(&mut self.ours)? != *ours {
            changes.push("the mirror's schema has changed");
        }
        Ok(changes.first().map(|change| format!("since the checks, {change}")))
    }

    pub fn source_at_record(&self) -> SourceAtRecord {
        SourceAtRecord { marks: self.judged.0.clone(), other_data: self.other_data.clone() }
    }

    /// Sets the sequences and writes the record, but does not commit it. From here on no stream can
    /// write to the mirror. Gives the mirror's last position.
    pub fn begin_record(&mut self) -> Result<Lsn> {
        let last = self.set_sequences.pop().unwrap_or_default();
        self.set_sequences.iter().try_for_each(|script| self.ours.execute(script))?;
        self.ours.begin()?;
        self.ours.execute(&format!("{} {last} {}", cutover::script(), self.withheld))?;
        cutover::position(&mut self.ours, &self.source.slot)
    }

    pub fn commit_record(&mut self) -> Result<()> {
        self.ours.commit()
    }

    pub fn roll_back_record(&mut self) {
        self.ours.roll_back();
    }
}

fn log_in(connector: &Connector, limit: Duration) -> Result<Client> {
    let mut sql = connector.log_in().map_err(|error| error.context("the copy"))?;
    sql.set_limit(limit)?;
    sql.try_setting(AS_REPLICA)?;
    Ok(sql)
}
