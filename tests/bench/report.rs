//! Figures, and how they are printed.

use std::fmt;
use std::process::Command;

use crate::stage::{rounds, scale};
use crate::support::sandbox;

/// One measure, taken once a round.
#[derive(Clone)]
pub struct Figure {
    sorted: Vec<f64>,
    unit: &'static str,
}

impl Figure {
    pub fn new(unit: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Self { sorted, unit }
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        self.sorted[(self.sorted.len() * percent / 100).min(self.sorted.len() - 1)]
    }

    fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [median, least, most] = [self.median(), self.percentile(0), self.percentile(100)]
            .map(|it| if it < 100.0 { format!("{it:.2}") } else { grouped(it as i64) });
        write!(out, "{median} {}", self.unit)?;
        if self.sorted.len() > 1 { write!(out, " ({least} to {most})") } else { Ok(()) }
    }
}

/// With commas between the thousands.
pub fn grouped(number: i64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// A bound on the ratio, or on walstep's own figure where it stands against nothing.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A line of the table.
pub struct Line {
    pub work: String,
    pub walstep: Figure,
    pub against: Option<(&'static str, Figure)>,
    pub target: Option<Target>,
}

impl Line {
    /// Compares the rates at which two contenders got through `count` things.
    pub fn rates(
        work: String,
        (count, unit): (i64, &'static str),
        seconds: [Vec<f64>; 2],
        other: &'static str,
        target: Option<f64>,
    ) -> Self {
        let [walstep, theirs] =
            seconds.map(|all| Figure::new(unit, all.iter().map(|it| count as f64 / it)));
        Self { work, walstep, against: Some((other, theirs)), target: target.map(Target::AtLeast) }
    }

    /// Says so if the line is outside its bound.
    pub fn miss(&self) -> Option<String> {
        let value = self.walstep.median() / self.against.as_ref().map_or(1.0, |it| it.1.median());
        let (side, bound) = match self.target? {
            Target::AtLeast(bound) if value < bound => ("below", bound),
            Target::AtMost(bound) if value > bound => ("above", bound),
            _ => return None,
        };
        Some(format!("{}: {value:.2} is {side} {bound}", self.work))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { work, walstep, against, .. } = self;
        write!(out, "{work} | {walstep} | ")?;
        let Some((name, theirs)) = against else { return write!(out, "|") };
        write!(out, "{name}: {theirs} | {:.2}×", walstep.median() / theirs.median())
    }
}

/// The hardware, the versions and the size of this run.
pub fn setting() -> String {
    let field = |file, name| {
        let text = std::fs::read_to_string(file).unwrap_or_default();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_once(':'));
        value.map(|(_, value)| value.trim().to_owned())
    };
    let output = |program: std::path::PathBuf, flag| {
        let mut command = Command::new(program);
        command.arg(flag);
        sandbox::output(command).unwrap()
    };
    let kilobytes = field("/proc/meminfo", "MemTotal").expect("the benchmark needs Linux");
    format!(
        "{} cores of {}, {:.0} GB, {}; {}; {}. ROUNDS={} SCALE={}.",
        std::thread::available_parallelism().unwrap(),
        field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into()),
        kilobytes.trim_end_matches(" kB").parse::<f64>().unwrap() / f64::from(1 << 20),
        output("uname".into(), "-sr"),
        output(sandbox::find_postgres().unwrap().join("postgres"), "--version"),
        output(crate::support::binary(), "--version"),
        rounds(),
        scale(),
    )
}
