//! When to try again, when to give up, and when an outage deserves another line in the log.
//!
//! The caller gives the time and a random number, so the tests need no clock.

use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// A lasting outage is logged at these ages, and from then on at each multiple of the last age.
const REMINDERS: [Duration; 3] =
    [Duration::from_secs(60), Duration::from_secs(600), Duration::from_secs(3600)];
const MOST_LOGGED_CAUSES: usize = 3;

#[derive(Debug, Default)]
pub struct Backoff {
    pub failures: u32,
    causes: Vec<String>,
    logged_at: Duration,
}

impl Backoff {
    /// How long to wait after a failure at this `age` of the outage, or `None` to give up.
    /// `jitter` lies in 0..1.
    pub fn next_delay(
        &mut self,
        age: Duration,
        limit: Option<Duration>,
        retry_after: Option<Duration>,
        jitter: f64,
    ) -> Option<Duration> {
        let doubled = FIRST_DELAY * (1 << self.failures.min(10));
        self.failures = self.failures.saturating_add(1);
        let delay = doubled.mul_f64(1.0 + jitter / 4.0).min(LONGEST_DELAY);
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(age));
        let demanded = retry_after.unwrap_or_default();
        // The last attempt falls on the limit itself, unless the server has asked for longer.
        (!left.is_zero() && demanded <= left).then(|| delay.min(left).max(demanded))
    }

    /// Whether to log this failure as a warning: for the first few causes, and at the `REMINDERS`.
    pub fn is_news(&mut self, age: Duration, cause: &str) -> bool {
        let new_cause = self.causes.len() < MOST_LOGGED_CAUSES
            && !self.causes.iter().any(|known| known == cause);
        if new_cause {
            self.causes.push(cause.to_owned());
        }
        let [.., period] = REMINDERS;
        let reminder = REMINDERS.iter().any(|&at| self.logged_at < at && at <= age)
            || age.as_secs() / period.as_secs() > self.logged_at.as_secs() / period.as_secs();
        if new_cause || reminder {
            self.logged_at = age;
        }
        new_cause || reminder
    }
}
