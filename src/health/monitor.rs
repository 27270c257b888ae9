//! The threads that watch a stream's health, even while the reader and the worker are stuck.
//!
//! So that no thread delays another, one waits for the state folder, one for the source and the
//! ping, one for the alerts' receiver, and one for the clients of `--listen`.

use std::mem::replace;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::alert::{self, AlertInput, Alerter};
use super::check::Frequency;
use super::evidence::Limits;
use super::inspector::{Inspector, PendingChanges};
use super::{checks, listen, metrics};
use crate::error::{Error, Kind, Result};
use crate::net::http::Endpoint;
use crate::pipeline::{Goal, Shared};
use crate::runtime::{clock, shutdown, units, watchdog};
use crate::state::health::RunFlags;

const SHORTEST_TICK: Duration = Duration::from_millis(100);
const LONGEST_TICK: Duration = Duration::from_secs(1);
const TICKS_BETWEEN_POLLS: u32 = 5;
const FAILED_POLL_PAUSE: Duration = Duration::from_secs(20);
const MINUTE: Duration = Duration::from_secs(60);
/// If a `--once` fails this long after the stream was caught up, the next run may be far off.
const ALERT_AT_ONCE_AFTER: Duration = Duration::from_secs(300);
const BETWEEN_SUMMARIES: Duration = Duration::from_secs(600);

pub struct MonitorOptions {
    pub limits: Limits,
    pub ping: Option<Endpoint>,
    pub alert: Option<alert::AlertOptions>,
    pub listen: Option<SocketAddr>,
    pub flags: RunFlags,
    pub pending_changes: PendingChanges,
}

pub struct Monitor {
    inspector: Arc<Inspector>,
    ping: Option<Endpoint>,
    alerter: Option<Mutex<Alerter>>,
    tick: Duration,
    /// The machine's uptime when the monitor started.
    started_at: i64,
    finished: AtomicBool,
    /// How many of each route's transactions the log's summaries have counted.
    summarized: Mutex<Vec<u64>>,
}

impl Monitor {
    /// Only `run` sends alerts, and only `run` without `--once` listens.
    pub fn start(shared: Arc<Shared>, options: MonitorOptions) -> Result<Arc<Self>> {
        let MonitorOptions { limits, ping, alert, listen, flags, pending_changes } = options;
        let alert = alert.filter(|_| shared.goal.is_run());
        let listen = listen.filter(|_| shared.goal == Goal::Follow);
        let summarized = Mutex::new(vec![0; shared.routes.len()]);
        let inspector = Arc::new(Inspector::new(shared, limits, flags, pending_changes)?);
        let alerter =
            alert.map(|it| Alerter::new(it, Some(dead_letters(&inspector)))).transpose()?;
        if let Some(address) = &listen {
            inspector.tick();
            let inspector = inspector.clone();
            listen::serve(address, move |path| metrics::page(&inspector, path))?;
        }
        let last_run_has_died = inspector.note_running(true);
        let tick = limits.max_delay.map_or(LONGEST_TICK, |delay| delay / 10);
        let monitor = Arc::new(Monitor {
            alerter: alerter.map(Mutex::new),
            tick: tick.clamp(SHORTEST_TICK, LONGEST_TICK),
            started_at: clock::uptime(),
            finished: AtomicBool::new(false),
            inspector,
            ping,
            summarized,
        });
        let watching = monitor.clone();
        watchdog::spawn("monitor", move || watching.watch_process())?;
        let watching = monitor.clone();
        watchdog::spawn("checks", move || watching.watch_source(listen.is_some()))?;
        if monitor.alerter.is_some() {
            let watching = monitor.clone();
            watchdog::spawn("alerts", move || {
                if last_run_has_died {
                    let fix = "Look for the watchdog in walstep's log, and for a lack of memory in \
                               the system's log";
                    watching.alert_of_abnormal_end(Error::temporary("The last run died").fix(fix));
                }
                while watching.await_tick() {
                    watching.alert(|input| input.is_last = false);
                }
            })?;
        }
        Ok(monitor)
    }

    /// Sends the last alerts and ping. Gives `outcome`, or an error if a `--once` lost changes.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        self.finished.store(true, Ordering::Relaxed);
        self.summarize();
        let inspector = &self.inspector;
        inspector.note_running(false);
        match outcome.as_ref().map_err(|error| error.kind()) {
            Ok(_) if inspector.shared.goal == Goal::CatchUp => {
                inspector.poll(Frequency::Minute);
                if inspector.shared.is_a_whole_once() {
                    inspector.note_completed(self.started_at);
                }
                inspector.last_tick();
                self.alert(|input| input.caught_up_at = Some(i64::MAX));
                inspector.findings.loss().map_or(Ok(()), Err)?;
                if inspector.findings.problems().is_empty() {
                    self.ping(false);
                }
            }
            Err(Kind::Stopped) if !shutdown::requested() => self.alert_of_abnormal_end(
                Error::temporary("walstep's stdout was closed")
                    .fix("Fix the program that reads it"),
            ),
            Ok(_) | Err(Kind::Stopped) => {}
            Err(_) => {
                if self.alerter.is_some() {
                    inspector.poll(Frequency::Poll);
                }
                inspector.last_tick();
                let overdue = inspector.shared.goal == Goal::CatchUp
                    && clock::since(inspector.caught_up_at()) > ALERT_AT_ONCE_AFTER;
                self.alert(|input| input.overdue = overdue);
            }
        }
        outcome
    }

    /// Sleeps for one tick. Gives false once the run has finished or is asked to stop.
    fn await_tick(&self) -> bool {
        shutdown::sleep(self.tick).is_ok() && !self.finished.load(Ordering::Relaxed)
    }

    fn watch_process(&self) {
        let mut summary_due = Instant::now() + MINUTE;
        while self.await_tick() {
            self.inspector.tick();
            if Instant::now() >= summary_due {
                summary_due = Instant::now() + BETWEEN_SUMMARIES;
                self.summarize();
            }
        }
    }

    /// Polls the source, and pings. The first poll waits for the stream to connect, in case the
    /// source has room for no more connections, unless `--listen` needs the poll `at_once`.
    fn watch_source(&self, at_once: bool) {
        let between_polls = self.tick * TICKS_BETWEEN_POLLS;
        if at_once {
            self.inspector.poll(Frequency::Minute);
        }
        let mut minute_ends = Instant::now() + MINUTE;
        let mut next_poll = Instant::now() + LONGEST_TICK * TICKS_BETWEEN_POLLS;
        let mut ping_failed = false;
        let mut was_connected = false;
        while self.await_tick() {
            let is_connected = self.inspector.shared.lease.is_held();
            let has_connected = !replace(&mut was_connected, is_connected) && is_connected;
            let now = Instant::now();
            let minute_has_ended = now >= minute_ends;
            let slowest =
                if has_connected || minute_has_ended { Frequency::Minute } else { Frequency::Poll };
            if slowest == Frequency::Minute || now >= next_poll {
                let has_answered = self.inspector.poll(slowest);
                next_poll = now + if has_answered { between_polls } else { FAILED_POLL_PAUSE };
            }
            if minute_has_ended {
                minute_ends = now + MINUTE;
                if self.inspector.findings.problems().is_empty() {
                    ping_failed = !self.ping(ping_failed);
                }
            }
        }
    }

    /// Sends the alerts that are due, once `adjust` has added what only the caller knows.
    fn alert(&self, adjust: impl FnOnce(&mut AlertInput)) {
        let Some(alerter) = &self.alerter else { return };
        let mut alerter = alerter.lock();
        let mut input = AlertInput {
            caught_up_at: self.inspector.has_checked_all().then(|| self.inspector.caught_up_at()),
            problems: self.inspector.findings.problems(),
            is_last: true,
            overdue: false,
            dead_letters: Some(dead_letters(&self.inspector)),
            pinned: self.inspector.slot().map(|slot| slot.retained_bytes),
        };
        adjust(&mut input);
        alerter.send_due(&input);
    }

    /// Counts `end` as a problem. An alert follows only if that repeats while the stream is stuck.
    fn alert_of_abnormal_end(&self, end: Error) {
        self.alert(|input| input.problems.push(checks::process_failure(end)));
    }

    /// Logs how many transactions each route has delivered since the last summary.
    fn summarize(&self) {
        let mut summarized = self.summarized.lock();
        for (route, known) in self.inspector.shared.routes.iter().zip(summarized.iter_mut()) {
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

    /// Requests `--ping-url`, if one is set. Gives false if the request failed.
    fn ping(&self, already_warned: bool) -> bool {
        let Some(Err(error)) = self.ping.as_ref().map(|endpoint| endpoint.get()) else {
            return true;
        };
        if !already_warned {
            log::warn!("cannot ping {}", error.cause());
        }
        false
    }
}

fn dead_letters(inspector: &Inspector) -> u64 {
    inspector.shared.routes.iter().map(|route| route.dead_letters()).sum()
}
