//! Wall-clock times, as microseconds since the Unix epoch. Deadlines use `Instant` instead.
//!
//! The wall clock can be set back. So health checks also measure ages by the machine's uptime,
//! which only moves forward and, unlike an `Instant`, can be passed to another process.

use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;
use nix::libc;
use serde::{Deserialize, Serialize};

/// Two readings that differ by less than this, in microseconds, are taken to agree.
pub const SLACK: i64 = 2_000_000;

pub fn now() -> i64 {
    Timestamp::now().as_microsecond()
}

/// Microseconds since the machine started, including any time for which it was suspended.
pub fn uptime() -> i64 {
    #[cfg(target_os = "linux")]
    const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the call, which cannot fail for these clocks.
    unsafe { libc::clock_gettime(CLOCK, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_micros() as i64
}

/// Identifies this boot of this machine. Uptimes of different boots cannot be compared.
pub fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

/// Gives the time that has passed since `time`, or zero if `time` is in the future.
pub fn since(time: i64) -> Duration {
    Duration::from_micros(now().saturating_sub(time).try_into().unwrap_or(0))
}

/// Whether `time` is in the future. For a recorded time, that shows that the clock was set back.
pub fn is_future(time: i64) -> bool {
    time > now() + SLACK
}

/// Prints as RFC 3339, in UTC. The format's precision chooses the digits of the fraction.
pub fn display(time: i64) -> impl Display {
    Timestamp::from_microsecond(time).unwrap_or(Timestamp::UNIX_EPOCH)
}

/// One point in time, by both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub wall: i64,
    pub uptime: i64,
}

impl Moment {
    pub fn now() -> Self {
        Moment { wall: now(), uptime: uptime() }
    }

    pub fn earlier_by(self, micros: i64) -> Self {
        Moment {
            wall: self.wall.saturating_sub(micros),
            uptime: self.uptime.saturating_sub(micros),
        }
    }

    /// Gives the age in microseconds, by whichever clock makes it greater. A lower uptime means a
    /// reboot in between.
    pub fn age_at(self, now: Moment) -> i64 {
        let has_rebooted = now.uptime < self.uptime;
        let by_uptime =
            if has_rebooted { now.uptime } else { now.uptime.saturating_sub(self.uptime) };
        by_uptime.max(now.wall.saturating_sub(self.wall))
    }

    /// This moment as the present minus its age, which corrects for a clock that was set back.
    pub fn corrected(self) -> Self {
        let now = Moment::now();
        now.earlier_by(self.age_at(now))
    }

    /// Whether either clock puts this moment within `span` of the present. So a step of the wall
    /// clock never makes a recent moment seem old.
    pub fn is_within(self, span: Duration) -> bool {
        let now = Moment::now();
        let distance = now.wall.abs_diff(self.wall).min(now.uptime.abs_diff(self.uptime));
        Duration::from_micros(distance) <= span
    }
}

#[cfg(test)]
mod tests {
    use super::Moment;

    #[test]
    fn no_step_of_the_clock_and_no_reboot_makes_a_moment_younger() {
        let then = Moment { wall: 5000, uptime: 100 };
        let age = |wall, uptime| then.age_at(Moment { wall, uptime });
        assert_eq!(age(5030, 130), 30);
        assert_eq!(age(1030, 130), 30, "set back");
        assert_eq!(age(5010, 130), 30, "set back by less than the age");
        assert_eq!(age(5300, 20), 300, "rebooted");
        assert_eq!(age(0, 20), 20, "rebooted with no clock");
    }
}
