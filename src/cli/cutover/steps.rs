//! The checks of a cutover, in their order. Each prints its lines, and says whether to go on.
//!
//! Once the pause has a limit, every step runs on a thread that can be abandoned. So no server that
//! hangs can keep the application paused, or make the watchdog end the process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::checklist::{show, show_failures};
use crate::cli::asking::Asker;
use crate::cli::verify;
use crate::config::Settings;
use crate::copy::PgCopy;
use crate::copy::cutover::{Cutover, Item, Marks, Mode, SourceAtRecord, Verdict, judge_writes};
use crate::error::{Error, Kind, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::units::{self, count};
use crate::runtime::{shutdown, watchdog};
use crate::state::requests::{Answer, Ask, CaughtUp, Depth, Posted, VerifyOrder};

/// With no pause of ours, writes count as stopped when the source has taken none for this long.
const QUIET: Duration = Duration::from_secs(2);
/// So much of the pause is kept back from the wait for open writes, in order to name them.
const TO_NAME_WRITERS: Duration = Duration::from_millis(300);

pub struct Steps<'a> {
    cutover: Arc<Mutex<Cutover>>,
    asker: Asker<'a>,
    /// Keeps the stream running and alert between two requests.
    stay: Option<Posted>,
    settings: &'a Settings,
    copy: &'a PgCopy,
    /// The value of any `--route`.
    route_flag: Option<&'a str>,
    retry_for: Option<Duration>,
    /// When the pause began, and how long it may last.
    pause: Option<(Instant, Duration)>,
}

/// How the source stood when its writes had stopped.
pub struct Stillness {
    marks: Marks,
    /// No published table has changed after this.
    since: Lsn,
}

impl<'a> Steps<'a> {
    pub fn new(
        cutover: Cutover,
        asker: Asker<'a>,
        settings: &'a Settings,
        copy: &'a PgCopy,
        route_flag: Option<&'a str>,
        retry_for: Option<Duration>,
    ) -> Self {
        let cutover = Arc::new(Mutex::new(cutover));
        Steps { cutover, asker, stay: None, settings, copy, route_flag, retry_for, pause: None }
    }

    /// All that is slow, for an application that has been stopped. Gives `None` if a check has failed.
    pub fn prepare_stopped(&mut self) -> Result<Option<Stillness>> {
        // This comes before the lock is taken, so that a cutover which comes too early stops no `run`.
        let open = self.with_cutover(|it| it.open_writes(QUIET))?;
        if !show_failures(&[judge_writes(open)]) {
            return Ok(None);
        }
        self.asker.take_over()?;
        self.stay = Some(self.asker.post(Ask::Stay)?);
        let marks = self.with_cutover(Cutover::marks)?;
        let stillness = Stillness { marks, since: self.settle_schema()?.last_change };
        shutdown::sleep(QUIET)?;
        let mut signs = self.signs_of_writes(&stillness, QUIET)?;
        let marks = stillness.marks.clone();
        signs.extend(self.with_cutover(move |it| it.changes_since(&marks))?);
        if !show([&judge_writes(signs)]) {
            return Ok(None);
        }
        let are_rows_equal = show(&self.compare_rows()?);
        let is_ready = show(&self.with_cutover(|it| it.judge(Mode::Stopped))?);
        Ok((are_rows_equal && is_ready).then_some(stillness))
    }

    /// All that is slow, under live writes. Afterwards the stream has no backlog.
    pub fn prepare_live(&mut self, mode: Mode) -> Result<bool> {
        self.stay = Some(self.asker.post(Ask::Stay)?);
        let mut is_ready = show(&self.with_cutover(Cutover::judge_source)?);
        let mut is_streaming = true;
        let rows = self.settle_schema().and_then(|_| self.compare_rows()).or_else(|error| {
            is_streaming = false;
            let is_an_obstacle = matches!(error.kind(), Kind::Rejected | Kind::Fatal);
            if is_an_obstacle {
                Ok(vec![Item::new("stream", Verdict::Bad, error.to_string())])
            } else {
                Err(error)
            }
        });
        is_ready &= show(&rows?);
        // A migration may come at any time. The mirror follows it, and the schemas are then judged anew.
        let items = verify::retry(self.retry_for, || self.judge_live(mode, is_streaming))?;
        Ok(show(&items) && is_ready)
    }

    /// Fails with `Busy` unless the schemas have stood still meanwhile.
    fn judge_live(&mut self, mode: Mode, is_streaming: bool) -> Result<Vec<Item>> {
        if !is_streaming {
            return self.with_cutover(|it| it.judge(Mode::Rehearsal));
        }
        let before = self.with_cutover(Cutover::marks)?;
        self.catch_up(Depth::Schema)?;
        let items = self.with_cutover(move |it| it.judge(mode))?;
        // The first of these may take long, and leave a new backlog.
        self.catch_up(Depth::Tables)?;
        let behind = self.catch_up(Depth::Rows)?.behind;
        let changed = self.with_cutover(move |it| {
            let now = it.marks()?;
            Ok(it.outdated(&before, mode)?.or(it.outdated(&now, mode)?))
        })?;
        let is_behind = behind.first().map(|table| format!("{table} is being loaded"));
        changed.or(is_behind).map_or(Ok(items), |cause| Err(Error::new(Kind::Busy, cause)))
    }

    fn settle_schema(&mut self) -> Result<CaughtUp> {
        self.with_cutover(Cutover::distrust_fingerprints)?;
        self.catch_up(Depth::Schema)
    }

    fn compare_rows(&mut self) -> Result<Vec<Item>> {
        let except = self.copy.verify.except.clone();
        let names = Vec::from_iter(except.iter().map(ToString::to_string)).join(", ");
        let tables =
            verify::ask(&mut self.asker, &VerifyOrder { except, ..VerifyOrder::default() })?.tables;
        let faults = tables.iter().filter(|table| !table.is_equal()).flat_map(|table| {
            verify::describe(table).into_iter().chain(verify::advise(
                table,
                self.settings,
                self.route_flag,
            ))
        });
        let rows = count(tables.iter().map(|table| table.source_rows).sum(), "row");
        let good = format!("{} equal ({rows})", count(tables.len() as u64, "table"));
        let excepted = format!("--verify-except leaves out {names}");
        let excepted = (!names.is_empty()).then(|| Item::new("rows", Verdict::Note, excepted));
        Ok([Item::judge("rows", faults.collect(), good, "not all tables are equal")]
            .into_iter()
            .chain(excepted)
            .collect())
    }

    /// The pause begins now.
    pub fn limit_to(&mut self, max_pause: Duration) {
        self.pause = Some((Instant::now(), max_pause));
    }

    /// In the pause: delivers the last changes, and checks again all that the stream does not carry.
    pub fn drain(&mut self) -> Result<Option<Stillness>> {
        let patience = self.time_left().saturating_sub(TO_NAME_WRITERS);
        let open = self.with_cutover(move |it| it.open_writes(patience))?;
        if !show_failures(&[judge_writes(open)]) {
            return Ok(None);
        }
        let since = self.with_cutover(Cutover::wal_end)?;
        let request = self.asker.post(Ask::CatchUp { through: since, depth: Depth::Tables })?;
        let (marks, mut items) = self.with_cutover(|it| {
            let marks = it.marks()?;
            let items = match it.outdated(&marks, Mode::Live)? {
                Some(change) => vec![Item::new("schema", Verdict::Bad, change)],
                None => it.judge_data(&marks, Mode::Live)?,
            };
            Ok((marks, items))
        })?;
        let behind = self.await_caught_up(&request)?.behind;
        let behind =
            behind.iter().map(|table| format!("{table} has to be loaded again, or to catch up"));
        items.push(Item::judge(
            "rows",
            behind.collect(),
            String::new(),
            "a table has fallen behind since it was compared",
        ));
        Ok(show_failures(&items).then_some(Stillness { marks, since }))
    }

    /// Writes the record without committing it, unless a write has arrived. Gives the mirror's position.
    pub fn begin_record(&mut self, stillness: &Stillness) -> Result<Option<(Lsn, SourceAtRecord)>> {
        let signs = self.signs_of_writes(stillness, Duration::ZERO)?;
        if !show_failures(&[judge_writes(signs)]) {
            return Ok(None);
        }
        let marks = stillness.marks.clone();
        // With the record's locks held, no later change can reach the mirror ahead of its sequence.
        let (begun, signs) = self.with_cutover(move |it| {
            let position = it.begin_record().inspect_err(|_| it.roll_back_record())?;
            let signs = it.changes_since(&marks).inspect_err(|_| it.roll_back_record())?;
            if !signs.is_empty() {
                it.roll_back_record();
            }
            Ok(((position, it.source_at_record()), signs))
        })?;
        let writes = [judge_writes(signs)];
        let is_still = if self.pause.is_some() { show(&writes) } else { show_failures(&writes) };
        Ok(is_still.then_some(begun))
    }

    /// After an error, the record may or may not have been committed.
    pub fn commit_record(&mut self) -> Result<()> {
        let cutover = self.cutover.clone();
        let limit = self.copy.timeout();
        let committed = watchdog::abandon_after(limit, move || cutover.lock().commit_record());
        committed.map_err(|error| error.context("the commit of the cutover's record"))
    }

    /// Lets the stream end, if it runs in this process. After a cutover, the mirror refuses it.
    pub fn end(mut self, patience: Duration) {
        self.stay = None;
        if let Err(error) = self.asker.finish(patience) {
            log::debug!("{error}");
        }
    }

    fn signs_of_writes(
        &mut self,
        stillness: &Stillness,
        patience: Duration,
    ) -> Result<Vec<String>> {
        let mut signs = self.with_cutover(move |it| it.open_writes(patience))?;
        let has_changed = self.catch_up(Depth::Rows)?.last_change > stillness.since;
        signs.extend(has_changed.then(|| "a published table was written to".to_owned()));
        Ok(signs)
    }

    /// Waits until the mirror has all that the source has committed so far.
    fn catch_up(&mut self, depth: Depth) -> Result<CaughtUp> {
        let through = self.with_cutover(Cutover::wal_end)?;
        let request = self.asker.post(Ask::CatchUp { through, depth })?;
        self.await_caught_up(&request)
    }

    fn await_caught_up(&mut self, request: &Posted) -> Result<CaughtUp> {
        let pause = self.pause;
        match self.asker.await_answer(request, || check_time(pause))? {
            Answer::CaughtUp(caught_up) => Ok(caught_up),
            _ => Err(Error::fatal("the running process has answered another question")),
        }
    }

    fn with_cutover<T: Send + 'static>(
        &mut self,
        step: impl FnOnce(&mut Cutover) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (cutover, pause) = (self.cutover.clone(), self.pause);
        if pause.is_none() {
            return step(&mut cutover.lock());
        }
        check_time(pause)?;
        watchdog::abandon_once(|| check_time(pause), move || step(&mut cutover.lock()))
    }

    fn time_left(&self) -> Duration {
        self.pause.map_or(Duration::ZERO, |(began, limit)| limit.saturating_sub(began.elapsed()))
    }
}

/// Fails at a signal, and once the pause has outlasted its limit.
fn check_time(pause: Option<(Instant, Duration)>) -> Result<()> {
    shutdown::check()?;
    match pause {
        Some((began, limit)) if began.elapsed() > limit => {
            let cause = format!(
                "the pause has outlasted --max-pause ({}), so nothing was recorded",
                units::duration(limit)
            );
            Err(Error::fatal(cause).fix("Check `walstep status`, and run this again"))
        }
        _ => Ok(()),
    }
}
