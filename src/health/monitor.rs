//! Threads for what must go on while the reader and the worker are busy or stuck.
//!
//! One touches nothing but memory and the state folder: the status file, the quickest checks and
//! the summary in the log. Another asks the source, and pings the dead man's switch.

use std::mem::replace;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::check::Pace;
use super::checks;
use super::evidence::Evidence;
use super::findings::Findings;
use super::options::{Limits, Options};
use crate::error::{Kind, Result};
use crate::pg::client::Client;
use crate::pipeline::{self, Goal, Shared};
use crate::route::config::RouteConfig;
use crate::state::status::Status;
use crate::{log_scope, shutdown, units, watchdog};

const TICK: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const AFTER_NO_ANSWER: Duration = Duration::from_secs(20);
const MINUTE: Duration = Duration::from_secs(60);
const BETWEEN_SUMMARIES: Duration = Duration::from_secs(600);

pub struct Monitor {
    shared: Arc<Shared>,
    options: Options,
    findings: Findings,
    finished: AtomicBool,
    /// The connection that the checks last used. Whoever holds it is looking at the source.
    sql: Mutex<Option<Client>>,
    /// How many of each route's transactions the log has told of.
    summarized: Mutex<Vec<u64>>,
}

/// Logs the risks in the routes' settings, before the pipeline takes those over.
pub fn warn_of_routes(stream: &pipeline::Options, routes: &mut [RouteConfig], limits: Limits) {
    let evidence = &mut Evidence::own(&stream.source, &stream.folder, limits, Status::default());
    let several = routes.len() > 1;
    for route in routes {
        let _scope = log_scope::enter(several.then(|| route.name.as_str().into()));
        let errors = checks::of_route(evidence, route).filter_map(|it| it.outcome.err());
        errors.filter(|it| it.kind() != Kind::Temporary).for_each(|error| log::warn!("{error}"));
    }
}

impl Monitor {
    pub fn start(shared: Arc<Shared>, options: Options) -> Result<Arc<Self>> {
        let monitor = Arc::new(Monitor {
            summarized: Mutex::new(vec![0; shared.routes.len()]),
            findings: Findings::default(),
            finished: AtomicBool::new(false),
            sql: Mutex::new(None),
            shared,
            options,
        });
        let watching = monitor.clone();
        watchdog::spawn("monitor", move || watching.watch_process())?;
        let watching = monitor.clone();
        watchdog::spawn("checks", move || watching.watch_source())?;
        Ok(monitor)
    }

    /// Gives the run's outcome back, unless it is that of a `--once` which has missed changes.
    pub fn finish<T>(self: &Arc<Self>, outcome: Result<T>) -> Result<T> {
        self.finished.store(true, Ordering::Relaxed);
        self.summarize();
        if self.shared.goal != Goal::CatchUp || outcome.is_err() {
            return outcome;
        }
        if self.look(Pace::Look) {
            self.look(Pace::Minute);
        }
        if let Some(loss) = self.findings.loss() {
            return Err(loss);
        }
        self.ping(false);
        outcome
    }

    /// Gives false once there is nothing more to watch.
    fn await_tick(&self) -> bool {
        shutdown::sleep(TICK).is_ok() && !self.finished.load(Ordering::Relaxed)
    }

    fn watch_process(&self) {
        let mut summary_due = Instant::now() + MINUTE;
        while self.await_tick() {
            self.findings.refresh(&mut self.evidence(), Pace::Tick);
            if Instant::now() >= summary_due {
                summary_due = Instant::now() + BETWEEN_SUMMARIES;
                self.summarize();
            }
        }
    }

    fn watch_source(self: &Arc<Self>) {
        let mut minute_ends = Instant::now() + MINUTE;
        let mut next_look = minute_ends;
        let mut ping_failed = false;
        let mut was_connected = false;
        while self.await_tick() {
            // The stream connects first, in case there is room for no more connections.
            let is_connected = self.shared.lease.is_held();
            let has_connected = !replace(&mut was_connected, is_connected) && is_connected;
            let now = Instant::now();
            let minute_has_ended = now >= minute_ends;
            if has_connected || minute_has_ended || now >= next_look {
                let has_answered = self.look(Pace::Look);
                if has_answered && (has_connected || minute_has_ended) {
                    self.look(Pace::Minute);
                }
                next_look = now + if has_answered { BETWEEN_LOOKS } else { AFTER_NO_ANSWER };
            }
            if minute_has_ended {
                minute_ends = now + MINUTE;
                if self.findings.problems().is_empty() {
                    ping_failed = !self.ping(ping_failed);
                }
            }
        }
    }

    /// This also brings the status file up to date.
    fn evidence(&self) -> Evidence<'_> {
        let pipeline::Options { source, folder, .. } = &self.shared.options;
        Evidence::own(source, folder, self.options.limits, self.shared.status.update(|_| ()))
    }

    /// Repeats the checks of a pace that asks the source, and gives whether that has answered. A
    /// source that hangs is the stream's to wait out, and must not end the process from here.
    fn look(self: &Arc<Self>, pace: Pace) -> bool {
        let mut kept = self.sql.lock().unwrap_or_else(PoisonError::into_inner);
        let sql = kept.take();
        let monitor = self.clone();
        let patience = self.shared.options.source.timeout * 2 + watchdog::GRACE;
        let looked = watchdog::abandon_after(patience, move || {
            let was_open = sql.is_some();
            let mut evidence = monitor.evidence().with_connection(sql.map(Ok));
            // The connection may have been closed since the last look.
            if was_open && evidence.slot().is_none() {
                evidence = monitor.evidence();
            }
            monitor.findings.refresh(&mut evidence, pace);
            Ok(evidence.into_connection())
        });
        *kept = looked.unwrap_or_else(|error| {
            self.findings.refresh(&mut self.evidence().with_connection(Some(Err(error))), pace);
            None
        });
        kept.is_some()
    }

    fn summarize(&self) {
        let mut summarized = self.summarized.lock().unwrap_or_else(PoisonError::into_inner);
        for (route, known) in self.shared.routes.iter().zip(summarized.iter_mut()) {
            let total = route.counts.transactions.get();
            let count = total - replace(known, total);
            if let Some(position) = route.position.get()
                && count > 0
                && !route.kind.logs_events
            {
                let _scope = route.log_scope();
                let count = units::count(count, "transaction");
                log::info!("delivered {count}, through {}", position.delivered);
            }
        }
    }

    /// Gives whether it worked.
    fn ping(&self, already_warned: bool) -> bool {
        let Some(Err(error)) = self.options.ping.as_ref().map(|endpoint| endpoint.get()) else {
            return true;
        };
        if !already_warned {
            log::warn!("cannot ping {}", error.cause());
        }
        false
    }
}
