//! Decides which alert is due. The time is an argument, so tests need no clock.
//!
//! An *incident* begins with a problem. It ends only once the stream has caught up past the
//! time when a problem was last seen: a process that cron has just started has no problem yet, but
//! has not recovered either.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::state::health::{Alerts, Incident, Reason};

const BETWEEN_REMINDERS: Duration = Duration::from_secs(86_400);
const BETWEEN_DEAD_LETTER_ALERTS: Duration = Duration::from_secs(3600);

pub struct Observation {
    pub now: i64,
    /// Empty if the stream is healthy.
    pub reasons: BTreeSet<Reason>,
    pub caught_up_at: i64,
    /// The total of dead letters, if it is known.
    pub dead_letters: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alert {
    Problem(Reason),
    /// The incident is still open a day after its last alert. Holds its age, as `Recovery` does.
    Reminder(Duration),
    Recovery(Duration),
    /// The number of dead letters since the last alert about them.
    DeadLetters(u64),
}

/// Gives the next alert, which stays due until [`mark_sent`]. A problem that may pass by itself
/// is due only after `grace`.
pub fn due(alerts: &mut Alerts, seen: &Observation, grace: Duration) -> Option<Alert> {
    clamp_to_now(alerts, seen.now, grace);
    of_incident(&mut alerts.incident, seen, grace).or_else(|| of_dead_letters(alerts, seen))
}

/// After the clock has been set back, no alert may wait for the clock to reach a recorded time.
fn clamp_to_now(alerts: &mut Alerts, now: i64, grace: Duration) {
    alerts.dead_letters_told_at.take_if(|told_at| *told_at > now);
    let Some(incident) = &mut alerts.incident else { return };
    if incident.since > now {
        incident.since = now - grace.as_micros() as i64;
    }
    incident.seen_at = incident.seen_at.min(now);
    incident.told_at = incident.told_at.map(|told_at| told_at.min(now));
}

fn of_dead_letters(alerts: &mut Alerts, seen: &Observation) -> Option<Alert> {
    let total = seen.dead_letters?;
    // The total falls when a route is dropped.
    let known = *alerts.dead_letters.insert(alerts.dead_letters.unwrap_or(total).min(total));
    let is_recent = |at| seen.since(at) < BETWEEN_DEAD_LETTER_ALERTS;
    let is_due = total > known && !alerts.dead_letters_told_at.is_some_and(is_recent);
    is_due.then_some(Alert::DeadLetters(total - known))
}

fn of_incident(open: &mut Option<Incident>, seen: &Observation, grace: Duration) -> Option<Alert> {
    let now = seen.now;
    let Some(&gravest) = seen.reasons.last() else {
        let is_over = |incident: &Incident| seen.caught_up_at > incident.seen_at;
        open.take_if(|incident| is_over(incident) && incident.told.is_empty());
        let incident = open.as_ref().filter(|incident| is_over(incident))?;
        return Some(Alert::Recovery(seen.since(incident.since)));
    };
    let begin = || Incident { since: now, seen_at: now, told: BTreeSet::new(), told_at: None };
    let incident = open.get_or_insert_with(begin);
    incident.seen_at = now;
    let age = seen.since(incident.since);
    let untold = seen.reasons.difference(&incident.told).max();
    match (untold.filter(|&&reason| reason > Reason::Unhealthy), incident.told_at) {
        (Some(&reason), _) => Some(Alert::Problem(reason)),
        (None, None) => (age >= grace).then_some(Alert::Problem(gravest)),
        (None, Some(at)) => (seen.since(at) >= BETWEEN_REMINDERS).then_some(Alert::Reminder(age)),
    }
}

pub fn mark_sent(alerts: &mut Alerts, seen: &Observation, alert: Alert) {
    match (alert, &mut alerts.incident) {
        (Alert::DeadLetters(_), _) => {
            alerts.dead_letters = seen.dead_letters;
            alerts.dead_letters_told_at = Some(seen.now);
        }
        (Alert::Problem(_) | Alert::Reminder(_), Some(incident)) => {
            incident.told.extend(&seen.reasons);
            incident.told_at = Some(seen.now);
        }
        (Alert::Recovery(_), _) | (_, None) => alerts.incident = None,
    }
}

impl Observation {
    fn since(&self, time: i64) -> Duration {
        Duration::from_micros(self.now.saturating_sub(time).try_into().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::Reason::*;
    use super::*;

    /// A step is the time, the reasons, the time at which the stream was caught up, and the dead
    /// letters so far. Times are in seconds. Gives each alert with its time.
    fn alerts_of(steps: &[(i64, &[Reason], i64, u64)]) -> Vec<(i64, Alert)> {
        let mut alerts = Alerts::default();
        let step = |&(time, reasons, caught_up, dead_letters): &(i64, &[Reason], i64, u64)| {
            let seen = Observation {
                now: time * 1_000_000,
                reasons: reasons.iter().copied().collect(),
                caught_up_at: caught_up * 1_000_000,
                dead_letters: Some(dead_letters),
            };
            let alert = due(&mut alerts, &seen, Duration::from_secs(60))?;
            assert_eq!(due(&mut alerts, &seen, Duration::from_secs(60)), Some(alert), "unsent");
            mark_sent(&mut alerts, &seen, alert);
            Some((time, alert))
        };
        steps.iter().filter_map(step).collect()
    }

    #[test]
    fn a_problem_that_passes_within_the_grace_is_never_told() {
        let steps: &[(_, &[_], _, _)] = &[
            (0, &[Unhealthy], 0, 0),
            (59, &[Unhealthy], 0, 0),
            (61, &[], 60, 0),
            (70, &[Unhealthy], 69, 0),
            (129, &[Unhealthy], 69, 0),
        ];
        assert_eq!(alerts_of(steps), []);
    }

    #[test]
    fn an_incident_outlasts_restarts_is_recalled_daily_and_ends_once_caught_up() {
        let steps: &[(_, &[_], _, _)] = &[
            (1, &[Unhealthy], 0, 0),
            (55, &[], 0, 0),
            (61, &[Unhealthy], 0, 0),
            (120, &[], 0, 0),
            (86_460, &[Unhealthy], 0, 0),
            (86_461, &[Unhealthy], 0, 0),
            (86_470, &[], 86_400, 0),
            (86_501, &[], 86_500, 0),
            (86_502, &[], 86_501, 0),
        ];
        let expected = [
            (61, Alert::Problem(Unhealthy)),
            (86_461, Alert::Reminder(Duration::from_secs(86_460))),
            (86_501, Alert::Recovery(Duration::from_secs(86_500))),
        ];
        assert_eq!(alerts_of(steps), expected);
    }

    #[test]
    fn a_clock_that_is_set_back_holds_up_no_alert_and_no_recovery() {
        let steps: &[(_, &[_], _, _)] = &[
            (9000, &[], 9000, 0),
            (9001, &[Unhealthy], 9000, 1),
            (100, &[Unhealthy], 90, 1),
            (50, &[], 40, 2),
            (52, &[], 51, 2),
        ];
        let expected = [
            (9001, Alert::DeadLetters(1)),
            (100, Alert::Problem(Unhealthy)),
            (50, Alert::DeadLetters(1)),
            (52, Alert::Recovery(Duration::from_secs(12))),
        ];
        assert_eq!(alerts_of(steps), expected);
    }

    #[test]
    fn each_grave_reason_is_told_at_once_and_only_once() {
        let steps: &[(_, &[_], _, _)] = &[
            (1, &[NeedsPerson], 0, 0),
            (100, &[Unhealthy], 0, 0),
            (200, &[NeedsPerson, SlotAtRisk], 0, 0),
            (300, &[NeedsPerson, SlotAtRisk], 0, 0),
        ];
        let expected = [(1, Alert::Problem(NeedsPerson)), (200, Alert::Problem(SlotAtRisk))];
        assert_eq!(alerts_of(steps), expected);
    }

    #[test]
    fn new_dead_letters_are_told_at_most_once_an_hour_and_none_is_left_out() {
        let steps: &[(_, &[_], _, _)] =
            &[(0, &[], 0, 7), (1, &[], 1, 9), (2, &[], 2, 12), (3601, &[], 3601, 13)];
        assert_eq!(alerts_of(steps), [(1, Alert::DeadLetters(2)), (3601, Alert::DeadLetters(4))]);
    }
}
