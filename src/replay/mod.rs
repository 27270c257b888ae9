//! Delivers a file of events to one route, in place of the slot's changes.
//!
//! Consecutive lines of one transaction become one transaction again. Its position (`Lsn`) is its
//! first line's number, not counting blank lines. An event's id holds that position and a tag
//! (prefix) derived from the file's first event, so ids rise with the lines and survive the file's
//! growth. From the first line that differs from an earlier replay's, the ids have another tag.
//!
//! A replay saves no position. An interrupted replay is run again, and repeats its ids.

mod input;
mod tags;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::format::decode;
use crate::format::lines::Format;
use crate::model::Commit;
use crate::model::id::{Id, Mark, Tag};
use crate::model::transaction::{Body, Changes, Original, Transaction};
use crate::pipeline::StreamOptions;
use crate::pipeline::batch::Batch;
use crate::pipeline::connection::await_without_link;
use crate::protocol::lsn::Lsn;
use crate::route::config::{RouteConfig, Target};
use crate::route::delivery::Delivery;
use crate::route::{Route, RouteContext};
use crate::runtime::retry::lease::Lease;
use crate::runtime::units::count;
use crate::runtime::watchdog;
use crate::sink::Stream;
use crate::state::routes;
pub use input::Input;
use input::InputEvent;
use tags::{Section, Tags};

pub struct Replay {
    input: Input,
    route: String,
    has_several_routes: bool,
    /// A hash of `--when`.
    when: Option<u64>,
    format: Format,
    contents: Contents,
}

/// What the file has for the route.
#[derive(Default)]
struct Contents {
    /// `None` if the file has no event for this route.
    tag: Option<Tag>,
    events: u64,
    /// The last event is not its transaction's last. Dead letters do not count, as they often are not.
    ends_within_transaction: bool,
    /// How many dead letters each other route has.
    others: BTreeMap<String, u64>,
}

impl Replay {
    /// Fails unless every line is an event.
    pub fn new(
        input: Input,
        route: &RouteConfig,
        has_several_routes: bool,
        format: Format,
    ) -> Result<Self> {
        let (route, when, contents) =
            (route.name.clone(), route.choice.filters(), Contents::default());
        let mut replay = Replay { input, route, has_several_routes, when, format, contents };
        replay.check()?;
        if let (None, Some(other)) = (replay.contents.tag, replay.contents.others.keys().next()) {
            let Replay { input, route, .. } = &replay;
            let cause = format!("{} has no dead letter of the route {route}", input.name);
            return Err(Error::usage(cause).fix(format!(
                "Use --route {other}. To send them to {route} anyway, remove the field \
                 \"route\" from each line"
            )));
        }
        Ok(replay)
    }

    pub fn is_empty(&self) -> bool {
        self.contents.tag.is_none()
    }

    /// The caller holds the stream's lock, unless the sink only prints.
    ///
    /// Delivers on another thread, so that a stop need not wait for, say, a write to a full pipe.
    pub fn run(self, options: &StreamOptions, config: RouteConfig) -> Result<()> {
        let timeout = options.source.timeout;
        let options = options.clone();
        let answered =
            watchdog::spawn_for_answer("worker", move || self.deliver(&options, config))?;
        await_without_link(&answered, timeout)?
    }

    fn deliver(mut self, options: &StreamOptions, mut config: RouteConfig) -> Result<()> {
        // Check again: the walstep process that this command stopped may have appended to the file.
        self.check()?;
        let Some(tag) = self.contents.tag else { return Ok(()) };
        let skip = config.skip.take();
        if let Target::Events(events) = &mut config.target {
            // The tables and columns of a replayed file may be gone, so they are not checked.
            events.references.skip_tables();
        }
        let context = RouteContext::new(options, Lease::unlimited(), self.has_several_routes);
        let mut route = Route::new(config, &context)?;
        let view = route.view.clone();
        let _scope = view.log_scope();
        for (other, events) in &self.contents.others {
            log::info!("leaving out {} of the route {other}", count(*events, "dead letter"));
        }
        let events = count(self.contents.events, "event");
        log::info!("replaying {events} from {} to {}", self.input.name, view.destination);
        if self.contents.ends_within_transaction {
            let name = &self.input.name;
            log::warn!("{name} ends within a transaction, of which only that much is sent");
        }

        let sections = self.sections(tag, &options.folder, skip)?;
        let stream = route.open_for_replay(&options.source, tag);
        let sent =
            stream.and_then(|stream| self.send(&mut route, &stream, &sections, options, skip));
        sent.and_then(|()| route.close()).map_err(|error| view.name_in(error))?;

        let passed_over = view.counts.passed_over.get();
        if passed_over > 0 && !sections.iter().any(|section| section.was_known) {
            log::warn!(
                "the state folder has no record of the earlier replay, so the events that were \
                 passed over could not be compared. If that replay was of another file with the \
                 same first line, replay this file without its first line"
            );
        }
        let sent = view.counts.events.get();
        log::info!("{}", outcome(self.contents.events, sent, passed_over, view.dead_letters()));
        Ok(())
    }

    /// Splits the file into runs of lines that share a tag. Events that `--skip` names are not
    /// recorded, so that a later replay can send them.
    fn sections(&self, first: Tag, folder: &Path, skip: Option<Lsn>) -> Result<Vec<Section>> {
        let mut tags = Tags::open(folder, first)?;
        self.input.for_each(|event| {
            let is_skipped = Some(event.line.first_id().mark.lsn) == skip;
            if is_skipped || other_route(event, &self.route, self.has_several_routes).is_some() {
                return Ok(());
            }
            tags.add(event.place, event.text)
        })?;
        tags.finish()
    }

    fn check(&mut self) -> Result<()> {
        let Replay { input, route, has_several_routes, when, format, .. } = self;
        let name = input.name.clone();
        let mut found = None;
        input.check(|event| {
            let found = found.get_or_insert_with(Contents::default);
            match other_route(event, route, *has_several_routes) {
                Some(other) => *found.others.entry(other.clone()).or_default() += 1,
                None => {
                    check_format(event, *format).map_err(|error| error.context(&name))?;
                    found.tag.get_or_insert_with(|| Tag::of_replay(route, *when, event.text));
                    found.events += 1;
                    found.ends_within_transaction = !event.line.last && event.line.route.is_none();
                }
            }
            Ok(())
        })?;
        self.contents = found.unwrap_or(std::mem::take(&mut self.contents));
        Ok(())
    }

    fn send(
        &self,
        route: &mut Route,
        stream: &Stream,
        sections: &[Section],
        options: &StreamOptions,
        skip: Option<Lsn>,
    ) -> Result<()> {
        let mut batch = Batch::of_at_most(route.batch);
        let deliver = |route: &mut Route, batch: Vec<Transaction>| {
            let Some(through) = batch.last().map(|last| last.lsn) else { return Ok(()) };
            route.deliver(&Delivery::new(batch, through, false), None)
        };
        let section_at = |place| sections.iter().rfind(|section| section.start == place);
        let starts_section = |place| section_at(place).is_some();
        self.for_each_transaction(&options.folder, starts_section, |transaction| {
            if let Some(section) = section_at(transaction.lsn.0) {
                deliver(route, batch.take())?;
                route.retag(stream, section.tag)?;
            }
            if Some(transaction.source_lsn()) == skip {
                log::warn!("passing over {transaction}, as --skip says");
                return Ok(());
            }
            let size = transaction.changes().map_or(0, Changes::size);
            batch.push(transaction, size);
            if batch.is_full() { deliver(route, batch.take()) } else { Ok(()) }
        })?;
        deliver(route, batch.take())
    }

    fn for_each_transaction(
        &self,
        spill_folder: &Arc<Path>,
        starts_section: impl Fn(u64) -> bool,
        mut visit: impl FnMut(Transaction) -> Result<()>,
    ) -> Result<()> {
        let mut open: Option<PartialTransaction> = None;
        self.input.for_each(|event| {
            if other_route(event, &self.route, self.has_several_routes).is_some() {
                return Ok(());
            }
            let is_over = |open: &mut PartialTransaction| {
                starts_section(event.place) || !open.continues_with(event)
            };
            if let Some(whole) = open.take_if(is_over) {
                visit(whole.finish())?;
            }
            open.get_or_insert_with(|| PartialTransaction::begin(event, spill_folder)).push(event)
        })?;
        open.map_or(Ok(()), |whole| visit(whole.finish()))
    }
}

/// The lines of one transaction, so far.
struct PartialTransaction {
    place: u64,
    commit: Option<Commit>,
    changes: Changes,
    /// The `seq` that the next line must exceed. `None` after the transaction's last event.
    seq: Option<u64>,
}

impl PartialTransaction {
    fn begin(event: &InputEvent<'_>, spill_folder: &Arc<Path>) -> Self {
        let mut changes = Changes::new(spill_folder.clone());
        let Id { tag, mark: Mark { lsn, .. } } = event.line.first_id();
        changes.replay_of = Some(Original { tag, lsn, line: event.number });
        PartialTransaction { place: event.place, commit: event.commit, changes, seq: None }
    }

    /// Whether the event continues this transaction. A duplicate line starts a new transaction, so
    /// the event is sent twice, each time with an id of its own.
    fn continues_with(&self, event: &InputEvent<'_>) -> bool {
        let id = event.line.first_id();
        self.changes.replay_of.is_some_and(|original| original.id(id.mark.seq) == id)
            && self.seq.is_some_and(|seq| seq < event.line.id.mark.seq)
    }

    fn push(&mut self, event: &InputEvent<'_>) -> Result<()> {
        let seq = event.line.id.mark.seq;
        self.seq = (!event.line.last).then_some(seq);
        self.changes.push_as(seq, event.line.wal_record(), event.change)
    }

    fn finish(self) -> Transaction {
        let PartialTransaction { place, commit, changes, .. } = self;
        Transaction { lsn: Lsn(place), commit, body: Body::Changes(changes) }
    }
}

/// The name in a dead letter's `route` field, if that is not `ours`. With no named routes in the
/// settings, always `None`, since the default route takes every dead letter.
fn other_route<'a>(
    event: &'a InputEvent<'_>,
    ours: &str,
    has_several_routes: bool,
) -> Option<&'a String> {
    let takes_any = !has_several_routes && ours == routes::DEFAULT;
    event.line.route.as_ref().filter(|route| *route != ours && !takes_any)
}

/// Neither format says enough of the columns' types to be turned into the other.
fn check_format(event: &InputEvent<'_>, format: Format) -> Result<()> {
    let (kind, flag) = match (decode::is_debezium_record(event.text), format) {
        (true, Format::Walstep) => ("a Debezium record", "debezium"),
        (false, Format::Debezium(_)) => ("in walstep's own format", "walstep"),
        _ => return Ok(()),
    };
    Err(Error::usage(format!("line {} is {kind}, and cannot be converted", event.number))
        .fix(format!("Replay the file with --format {flag}")))
}

/// The closing log line, which accounts for every event.
fn outcome(events: u64, sent: u64, passed_over: u64, rejected: u64) -> String {
    let mut text = format!("replayed {}", count(sent, "event"));
    if passed_over > 0 {
        text += &format!("; {passed_over} passed over, which an earlier replay has sent");
    }
    if rejected > 0 {
        text += &format!("; {rejected} dead-lettered again");
    }
    match events.saturating_sub(sent + passed_over + rejected) {
        0 => text,
        rest => format!("{text}; {rest} left out by --when, --limit or --skip"),
    }
}
