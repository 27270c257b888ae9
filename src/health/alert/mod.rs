//! Sends one alert when a problem begins, and one when it ends.
//!
//! An alert counts as sent only when its receiver has accepted it, so a failed alert is tried
//! again, by this process or the next. Alerts quote redacted errors, and so hold no value of a row.

mod incident;
mod receiver;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::check::{Finding, Grade};
use super::checks::{self, SLOT_AT_RISK};
use crate::error::{Error, Kind, Result};
use crate::runtime::{clock, units, watchdog};
use crate::source::{Source, slot};
use crate::state::health::{AlertsFile, Reason};
use incident::{Alert, Observation};
pub use receiver::Receiver;

/// The grace period is how long a problem that may pass by itself must last to cause an alert.
const LONGEST_GRACE: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// These two limits keep an alert within one ntfy message.
const MOST_PROBLEMS: usize = 3;
const MOST_PROBLEM_BYTES: usize = 1000;

pub struct AlertOptions {
    pub receiver: Receiver,
    /// Such as "walstep on db:5432/shop".
    pub stream: String,
    /// The stream's own state folder.
    pub folder: PathBuf,
    pub max_delay: Option<Duration>,
    /// A sentence that names the flags with which a command finds this stream.
    pub reminder: Option<String>,
}

#[derive(Default)]
pub struct AlertInput {
    pub problems: Vec<Finding>,
    /// When the stream was last caught up. `None` until every check has run once.
    pub caught_up_at: Option<i64>,
    /// The process may end next, so the pause after a failed alert does not apply.
    pub is_last: bool,
    /// The next run may be far off, so a problem is sent without a grace period.
    pub overdue: bool,
    /// The total of dead letters. `None` if the routes could not be opened.
    pub dead_letters: Option<u64>,
    /// The bytes of WAL that the slot keeps.
    pub pinned: Option<u64>,
}

pub struct Alerter {
    options: AlertOptions,
    record: AlertsFile,
    /// When the last attempt failed, and how long to pause after it.
    failed: Option<(Instant, Duration)>,
}

/// Sends an alert that `run` could not start. No other process may hold the stream's lock.
pub fn send_refusal(options: AlertOptions, source: Option<Source>, error: &Error) {
    let read_slot = |source: Source| {
        let ask = move || slot::require(&mut source.sql()?, &source.slot);
        watchdog::abandon_after(watchdog::GRACE, ask).ok()
    };
    let Ok(mut alerter) = Alerter::new(options, None) else { return };
    alerter.send_due(&AlertInput {
        problems: vec![checks::process_failure(error.clone().context("walstep cannot start"))],
        pinned: source.and_then(read_slot).map(|slot| slot.retained_bytes),
        ..AlertInput::default()
    });
}

impl Alerter {
    /// The caller holds the lock. With no saved total, the `dead_letters` so far cause no alert.
    pub fn new(options: AlertOptions, dead_letters: Option<u64>) -> Result<Self> {
        let mut record = AlertsFile::open(&options.folder)?;
        record.current.dead_letters = record.current.dead_letters.or(dead_letters);
        Ok(Alerter { options, record, failed: None })
    }

    pub fn send_due(&mut self, input: &AlertInput) {
        if input.is_last {
            self.failed = self.failed.map(|(at, _)| (at, Duration::ZERO));
        }
        let seen = Observation {
            now: clock::now(),
            reasons: input.problems.iter().map(reason).collect(),
            caught_up_at: input.caught_up_at.unwrap_or(i64::MIN),
            dead_letters: input.dead_letters,
        };
        let grace = self.options.max_delay.map_or(LONGEST_GRACE, |it| it.min(LONGEST_GRACE));
        let grace = if input.overdue { Duration::ZERO } else { grace };
        while let Some(alert) = incident::due(&mut self.record.current, &seen, grace) {
            if !self.send(alert, input) {
                break;
            }
            incident::mark_sent(&mut self.record.current, &seen, alert);
            self.record.save();
        }
        self.record.save();
    }

    /// Gives whether the receiver accepted the alert.
    fn send(&mut self, alert: Alert, input: &AlertInput) -> bool {
        if self.failed.is_some_and(|(at, pause)| at.elapsed() < pause) {
            return false;
        }
        let (title, body) = self.compose(alert, input);
        let is_urgent = !matches!(alert, Alert::Recovery(_));
        let Err(error) = self.options.receiver.send(&title, &body, is_urgent) else {
            log::info!("sent the alert \"{title}\"");
            self.failed = None;
            return true;
        };
        if self.failed.is_none() {
            log::warn!("cannot send an alert to {}; it will be tried again", error.cause());
        }
        let pause = self.failed.map_or(FIRST_BACKOFF, |(_, pause)| LONGEST_BACKOFF.min(pause * 2));
        self.failed = Some((Instant::now(), pause.max(error.retry_after().unwrap_or_default())));
        false
    }

    /// Gives the title and the body.
    fn compose(&self, alert: Alert, input: &AlertInput) -> (String, String) {
        let AlertOptions { stream, reminder, .. } = &self.options;
        let problems = || sentences(&input.problems);
        let (state, mut lines) = match alert {
            Alert::Problem(Reason::Unhealthy) => ("is unhealthy", problems()),
            Alert::Problem(Reason::NeedsPerson) => ("needs a person", problems()),
            Alert::Problem(Reason::SlotAtRisk) => ("is about to lose its slot", problems()),
            Alert::Reminder(age) => {
                let age = format!("The problem has lasted {}", units::duration(age));
                ("is still unhealthy", [vec![age], problems()].concat())
            }
            Alert::DeadLetters(count) => {
                let count = units::count(count, "event");
                let line = format!(
                    "{count} could not be delivered, and went to the dead-letter file, which says \
                     why. Fix the cause, then send them with `walstep replay FILE`"
                );
                ("wrote dead letters", vec![line])
            }
            Alert::Recovery(age) => {
                let body = format!("The stream is healthy again, after {}.", units::duration(age));
                return (format!("{stream} has recovered"), body);
            }
        };
        let pins = |bytes| format!("The slot pins {} of WAL on the source", units::size(bytes));
        lines.extend(input.pinned.map(pins));
        let reminder = reminder.as_deref().map(|it| format!(". {it}")).unwrap_or_default();
        lines.push(format!("For the whole story, run `walstep status`{reminder}"));
        let lines: Vec<_> =
            lines.iter().map(|line| format!("{}.", line.trim_end_matches('.'))).collect();
        (format!("{stream} {state}"), lines.join("\n"))
    }
}

fn reason(problem: &Finding) -> Reason {
    let may_pass = problem.problem().is_some_and(|error| error.kind() == Kind::Temporary);
    match problem.check.grade {
        _ if problem.check.subject == SLOT_AT_RISK => Reason::SlotAtRisk,
        Grade::Vital | Grade::Loss if !may_pass => Reason::NeedsPerson,
        _ => Reason::Unhealthy,
    }
}

/// One line for each problem, the gravest first. A cause is given once, although a check may have
/// found the very error that ended the run.
fn sentences(problems: &[Finding]) -> Vec<String> {
    let mut problems: Vec<&Finding> = problems.iter().collect();
    problems.sort_by_key(|problem| std::cmp::Reverse(reason(problem)));
    let mut lines: Vec<String> = Vec::new();
    for problem in problems {
        let cause = problem.problem().map(|error| error.redacted().cause().to_owned());
        if cause.is_some_and(|cause| lines.iter().all(|line| !line.contains(&cause))) {
            lines.extend(problem.redacted());
        }
    }
    for line in &mut lines {
        line.truncate((0..=MOST_PROBLEM_BYTES).rfind(|&at| line.is_char_boundary(at)).unwrap_or(0));
    }
    if lines.len() > MOST_PROBLEMS {
        let rest = lines.split_off(MOST_PROBLEMS).len();
        lines.push(format!("And {}", units::count(rest as u64, "more problem")));
    }
    lines
}
