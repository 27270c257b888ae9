//! Asks the stream for work on a copy, and waits for the answer.
//!
//! A running process does the work beside its stream. If none runs, or it ends first, this process takes
//! the lock and runs the stream on a thread, for that one route and until no request is left.

use std::path::Path;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::{guards, instance, run};
use crate::config::{Config, Settings};
use crate::error::{Error, Kind, Result};
use crate::pipeline::{Goal, StreamOptions};
use crate::runtime::log_scope::LIVE;
use crate::runtime::wait::poll_until;
use crate::runtime::watchdog;
use crate::state::health::{self, HealthRecord};
use crate::state::lock::Note;
use crate::state::requests::{Answer, Ask, Posted};
use crate::state::status;

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);
/// A process writes a heartbeat each second.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

pub struct Asker<'a> {
    settings: &'a Settings,
    stream: StreamOptions,
    route: String,
    /// What this process would write in the lock.
    note: Note,
    has_lock: bool,
    /// Gives the end of the stream that runs in this process.
    own_stream: Option<Receiver<Result<()>>>,
}

impl<'a> Asker<'a> {
    pub fn new(
        settings: &'a Settings,
        config: &Config,
        command: &str,
        route: &str,
    ) -> Result<Self> {
        guards::check(config, Some(route), &Goal::Serve)?;
        guards::refuse_other_database(config)?;
        Ok(Asker {
            settings,
            stream: config.stream.clone(),
            route: route.to_owned(),
            note: instance::note(settings, command, Some(route)).serving(config.copies()),
            has_lock: false,
            own_stream: None,
        })
    }

    /// Stops any `run`, so that the work is done in this process.
    pub fn take_over(&mut self) -> Result<()> {
        instance::take_over_as(&self.stream.folder, &self.note, &self.stream.source)?;
        self.has_lock = true;
        Ok(())
    }

    pub fn post(&self, ask: Ask) -> Result<Posted> {
        Posted::new(&self.stream.folder, &self.route, ask)
    }

    /// Gives the final answer. The wait ends if `may_wait` fails, or once the work has been in trouble
    /// for `--retry-for`.
    pub fn await_answer(
        &mut self,
        request: &Posted,
        may_wait: impl Fn() -> Result<()>,
    ) -> Result<Answer> {
        let mut next_look = Instant::now();
        let mut patience = Patience::new(self.stream.retry_for);
        let answer = poll_until(Duration::MAX, || {
            let (progress, trouble) = match request.answer()? {
                None => (None, None),
                Some(Answer::Awaited { progress, trouble }) => (progress, trouble),
                Some(Answer::Failed(failure)) => return Err(failure.into()),
                answer => return Ok(answer),
            };
            may_wait()?;
            if Instant::now() < next_look {
                return Ok(None);
            }
            next_look = Instant::now() + BETWEEN_LOOKS;
            progress.iter().for_each(|progress| log::info!(target: LIVE, "{progress}"));
            patience.note(self.have_served()?.or(trouble)).map(|()| None)
        })?;
        answer.ok_or_else(Error::stopped)
    }

    /// Sees to it that a process reads the requests. Gives what is wrong with that process, if it is
    /// another.
    fn have_served(&mut self) -> Result<Option<String>> {
        if let Some(ended) = &self.own_stream {
            let Ok(outcome) = ended.try_recv() else { return Ok(None) };
            self.own_stream = None;
            return outcome.map(|()| None);
        }
        let StreamOptions { folder, source, .. } = &self.stream;
        if !self.has_lock {
            let holder = instance::lock_or_holder(folder, &self.note, source)?;
            match holder.map(|holder| holder.note(folder)) {
                Some(Some(note)) if note.serves(&self.route, &self.note) => {
                    return trouble(folder, &self.route, &note);
                }
                Some(Some(note)) if note.reloads == Some(true) => {
                    return Err(self.delivers_elsewhere(&note));
                }
                // It ends by itself, or is from a release that takes no requests.
                Some(_) => instance::take_over_as(folder, &self.note, source)?,
                None => {}
            }
            self.has_lock = true;
        }
        let run =
            run::start(self.settings, self.settings.config(true)?, Some(&self.route), Goal::Serve)?;
        self.own_stream = Some(watchdog::spawn_for_answer("stream", run)?);
        Ok(None)
    }

    fn delivers_elsewhere(&self, holder: &Note) -> Error {
        let Asker { route, note, .. } = self;
        let copy = note.copies.get(route).map_or("this copy", String::as_str);
        let pid = holder.pid;
        Error::usage(format!("process {pid} runs the stream, and has no route {route} to {copy}")).fix(
            "Spell --sink as that process does. If the config has changed, run `walstep reload` first",
        )
    }

    /// Waits for the stream that runs in this process, which ends once all requests are withdrawn.
    pub fn finish(&mut self, patience: Duration) -> Result<()> {
        let ended = self.own_stream.take().and_then(|ended| ended.recv_timeout(patience).ok());
        ended.unwrap_or(Ok(()))
    }
}

/// Ends a wait once the work has been in trouble for `--retry-for` without a break.
pub struct Patience {
    limit: Option<Duration>,
    troubled_since: Option<Instant>,
}

impl Patience {
    pub fn new(retry_for: Option<Duration>) -> Self {
        // An error on record may be one that the process is just getting over.
        let limit = retry_for.map(|limit| limit.max(BETWEEN_LOOKS * 5));
        Patience { limit, troubled_since: None }
    }

    /// Call at each look, with what is wrong now.
    pub fn note(&mut self, trouble: Option<String>) -> Result<()> {
        let Some(cause) = trouble else {
            self.troubled_since = None;
            return Ok(());
        };
        let since = self.troubled_since.get_or_insert_with(Instant::now);
        if self.limit.is_some_and(|limit| since.elapsed() >= limit) {
            return Err(Error::new(Kind::GaveUp, cause));
        }
        Ok(())
    }
}

/// What keeps the process that holds the stream from working for this route.
pub fn trouble(folder: &Path, route: &str, holder: &Note) -> Result<Option<String>> {
    let signs = health::read::<HealthRecord>(folder)?.heartbeat.into_iter().chain(holder.started);
    if !signs.into_iter().any(|sign| sign.is_within(LONGEST_SILENCE)) {
        return Ok(Some(format!(
            "process {} holds the stream, and seems to be frozen",
            holder.pid
        )));
    }
    let mut status = status::stored(folder);
    let of_route = status.routes.remove(route).map(|stored| stored.error);
    let of_load = status.loads.into_iter().filter(|it| it.route == route).find_map(|it| it.error);
    let trouble = status.run_error.or(of_route).or(of_load);
    Ok(trouble.map(|error| format!("the running process is failing: {error}")))
}
