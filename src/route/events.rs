//! A destination that takes events: filters the route's events, and sends them to its sink.

use std::path::Path;
use std::sync::Arc;

use super::config::EventsConfig;
use super::continuity::Resume;
use super::delivery::{Delivered, Delivery};
use super::filter::Filter;
use super::limit::Limiter;
use super::opening::Opening;
use super::rejections::Rejections;
use super::sending::Sending;
use super::view::RouteView;
use crate::content::exclusions::Exclusions;
use crate::content::references::References;
use crate::error::Result;
use crate::format::lines::Encoding;
use crate::model::id::{Origin, Tag};
use crate::model::transaction::{Body, Transaction};
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::runtime::clock;
use crate::runtime::retry::Retry;
use crate::sink::{Sink, SinkPosition, Stream, Unit};
use crate::source::Source;
use crate::state::paths::RelativePaths;
use crate::state::position::Position;

pub struct EventsDestination {
    pub sink: Box<dyn Sink>,
    pub filter: Filter,
    rejections: Rejections,
    limiter: Limiter,
    references: References,
    paths: Arc<RelativePaths>,
    view: Arc<RouteView>,
    tag: Tag,
    /// The tables whose snapshot rows the route still needs. `None` until the first connect.
    pub wanted: Option<WantedTables>,
}

impl EventsDestination {
    pub fn new(config: EventsConfig, view: Arc<RouteView>, spill_folder: Arc<Path>) -> Self {
        let has_dead_letters = config.dead_letter.is_some();
        let with_keys = matches!(config.sink.unit(), Unit::Body(_));
        EventsDestination {
            sink: config.sink,
            filter: Filter {
                when: config.when,
                rows: config.rows,
                whole_rows: config.whole_rows,
                completes_key_changes: false,
                lookups: config.references.lookups.clone(),
                incomplete_rows: 0,
                outbox: config.outbox,
                message_numbers: config.message_numbers,
                encoding: Encoding { with_keys, ..Encoding::new(config.format, clock::now) },
                exclusions: Exclusions::new(config.references.lookups.rules.clone()),
                spill_folder,
                failed_last: false.into(),
            },
            limiter: Limiter { limit: config.limit, view: view.clone(), has_dead_letters },
            references: config.references,
            paths: config.paths,
            rejections: Rejections {
                view: view.clone(),
                file: config.dead_letter,
                on_rejection: config.on_rejection,
                is_single_transaction: false,
                will_be_split: false,
                skips_duplicate_check: false.into(),
            },
            view,
            tag: Tag(0),
            wanted: None,
        }
    }

    pub fn open(&mut self, stream: &Stream) -> Result<SinkPosition> {
        self.tag = stream.tag;
        self.filter.encoding.slot.clone_from(&stream.slot);
        self.filter.encoding.database.clone_from(&stream.origin.database);
        self.sink.open(stream)
    }

    pub fn resume(&mut self, opening: &Opening, resume: &Resume) -> Result<()> {
        self.wanted.get_or_insert_with(|| opening.requested.clone());
        self.prepare(&opening.source, &opening.history.origin, resume.from, resume.gap.is_some())?;
        // Save where relative paths lead. `walstep snapshot` may run in any directory, so it saves
        // them only for a route that has never run.
        if opening.goal.is_run() || self.view.position.lsns().recorded.is_none() {
            self.paths.remember()?;
        }
        Ok(())
    }

    /// Checks the tables and columns that the settings name, and tells the sink where to resume.
    pub fn prepare(
        &mut self,
        source: &Source,
        origin: &Origin,
        from: Lsn,
        after_gap: bool,
    ) -> Result<()> {
        self.references.check(source, origin)?;
        self.references.warnings.drain(..).for_each(|warning| log::warn!("{warning}"));
        self.references.remember()?;
        self.sink.own_position().map_or(Ok(()), |position| position.resume(from, after_gap))
    }

    pub fn deliver(&mut self, delivery: &Delivery, retry: &mut Retry) -> Result<Option<Delivered>> {
        self.rejections.will_be_split = self.splits_if_rejected(delivery);
        let EventsDestination { sink, filter, rejections, limiter, view, tag, .. } = self;
        // Empty deliveries come here too, so a digest is sent even if no event follows.
        limiter.send_digest_if_due(&mut **sink, *tag, clock::now(), retry)?;
        let batch = delivery.transactions();
        // Another attempt must find the same tables, even if one has been renamed by then.
        if let [Transaction { body: Body::Snapshot(snapshot), .. }] = batch {
            self.wanted = Some(WantedTables::of(&snapshot.tables));
        }
        rejections.is_single_transaction = batch.len() == 1;
        let filtered = retry.run_step(|| {
            filter
                .choose(batch, *tag, rejections)
                .map_err(|error| delivery.reopen_if_snapshot(error))
        })?;
        let chosen = filtered.as_deref().unwrap_or(batch);
        // The position record tracks only one partly handled transaction, so the position must move
        // past that transaction even if the filter has left nothing to send.
        let has_begun = |position: &Position| {
            position.begun.as_ref().is_some_and(|begun| begun.lsn <= delivery.through)
        };
        if chosen.is_empty() && !delivery.urgent && view.position.read(has_begun) != Some(true) {
            return Ok(None);
        }
        if let Some(own_position) = sink.own_position() {
            own_position.note_last_commit(view.position.last_commit());
        }
        let sink = &mut **sink;
        let sending =
            Sending { sink, filter, limiter, rejections, view, tag: *tag, delivery, chosen };
        let delivered = sending.run(retry)?;
        if let [Transaction { body: Body::Snapshot(snapshot), .. }] = batch {
            self.wanted = Some(snapshot.unfinished());
        }
        Ok(Some(delivered))
    }

    /// Whether this is a backfill's part whose rows the sink would reject together, although one of
    /// them could become a dead letter.
    pub fn splits_if_rejected(&self, delivery: &Delivery) -> bool {
        delivery.transactions().first().is_some_and(Transaction::is_backfill)
            && delivery.count() > 1
            && self.rejections.file.is_some()
            && !matches!(self.sink.unit(), Unit::Event | Unit::Entry)
    }

    /// Whether one call of the sink can carry several transactions, so that `--batch` saves calls.
    pub fn shares_calls(&self) -> bool {
        !matches!(self.sink.unit(), Unit::Event | Unit::Transaction)
    }

    pub fn close(&mut self) -> Result<()> {
        if let Some(held) = self.limiter.owed(clock::now(), true) {
            self.limiter.send_digest(&mut *self.sink, &held, self.tag)?;
        }
        self.sink.close()
    }
}
