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
    /// The time on a CPU of the threads that still live.
    pub cpu: Duration,
}

impl Usage {
    /// `None` once the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| Some(first_number(status.split_once(name)?.1)? as f64);
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
        let schedules = tasks.flat_map(|task| fs::read_to_string(task.path().join("schedstat")));
        Some(Self {
            megabytes: field("VmRSS:")? / 1024.0,
            peak_megabytes: field("VmHWM:")? / 1024.0,
            threads: field("Threads:")?,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as f64,
            cpu: Duration::from_nanos(
                schedules.filter_map(|it| first_number(&it)).reduce(|a, b| a + b)?,
            ),
        })
    }
}
