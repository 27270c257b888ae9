//! What a process uses, as Linux's `/proc` tells it.

use std::fs;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Now, and at most so far, in units of 2^20 bytes.
    pub megabytes: f64,
    pub peak_megabytes: f64,
    pub threads: f64,
    pub descriptors: f64,
    /// The time on a CPU of all its threads, also those that have ended.
    pub cpu: Duration,
}

impl Usage {
    /// `None` once the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| Some(first_number(status.split_once(name)?.1)? as f64);
        Some(Self {
            megabytes: field("VmRSS:")? / 1024.0,
            peak_megabytes: field("VmHWM:")? / 1024.0,
            threads: field("Threads:")?,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as f64,
            cpu: cpu_time(pid)?,
        })
    }
}

#[cfg(target_os = "linux")]
fn cpu_time(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the variable that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &mut clock) != 0
            || libc::clock_gettime(clock, &mut time) != 0
    };
    (!failed).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[cfg(not(target_os = "linux"))]
fn cpu_time(_pid: u32) -> Option<Duration> {
    None
}
