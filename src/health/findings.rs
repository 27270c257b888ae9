//! The latest findings of a running instance, and which of them it has logged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::check::{Check, Finding, Frequency, Grade};
use super::checks::CHECKS;
use super::evidence::{Caller, Evidence};
use crate::error::{Error, Kind};

const BETWEEN_WARNINGS: Duration = Duration::from_secs(3600);

/// Each check's latest findings, by the check's index in `CHECKS`.
#[derive(Default)]
pub struct Findings(Mutex<BTreeMap<usize, Latest>>);

#[derive(Default)]
struct Latest {
    findings: Vec<Finding>,
    /// When a fault that is still there was last logged.
    warned_at: Option<Instant>,
}

impl Findings {
    /// Runs the checks of one frequency, and logs what has changed.
    pub fn refresh(&self, evidence: &mut Evidence<'_>, frequency: Frequency) {
        let is_due = |check: &Check| check.concerns(Caller::Run) && check.frequency == frequency;
        for (index, check) in CHECKS.iter().enumerate().filter(|(_, check)| is_due(check)) {
            let findings = check.run(evidence);
            // If the source did not answer, the earlier findings stand.
            let is_unanswered = || match findings.as_slice() {
                [] => evidence.has_source_failed(),
                _ => errors(&findings).any(|error| error.kind() == Kind::Temporary),
            };
            if matches!(check.grade, Grade::Loss | Grade::Risk) && is_unanswered() {
                continue;
            }
            // Logging may block, so it happens after the mutex is released.
            let lines = self.0.lock().entry(index).or_default().replace(check, findings);
            lines.into_iter().for_each(|(level, line)| log::log!(level, "{line}"));
        }
    }

    /// The findings that make the stream unhealthy.
    pub fn problems(&self) -> Vec<Finding> {
        let all = self.0.lock();
        let findings = all.values().flat_map(|latest| &latest.findings);
        findings.filter(|finding| finding.problem().is_some()).cloned().collect()
    }

    pub fn loss(&self) -> Option<Error> {
        let loss = self.problems().into_iter().find(|it| it.check.grade == Grade::Loss);
        loss?.outcome.err()
    }
}

impl Latest {
    /// Stores a check's new findings, and gives the lines to log.
    fn replace(&mut self, check: &Check, findings: Vec<Finding>) -> Vec<(log::Level, String)> {
        let earlier = std::mem::replace(&mut self.findings, findings);
        if !check.grade.is_logged() || self.findings.is_empty() {
            return Vec::new();
        }
        if errors(&self.findings).next().is_none() {
            let recovered = |_| (log::Level::Info, format!("{}: in order again", check.subject));
            return self.warned_at.take().map(recovered).into_iter().collect();
        }
        // The errors of `Grade::Trouble` hold figures, which differ each time.
        let has_changed = check.grade != Grade::Trouble
            && !errors(&self.findings).map(Error::cause).eq(errors(&earlier).map(Error::cause));
        if !has_changed && self.warned_at.is_some_and(|at| at.elapsed() < BETWEEN_WARNINGS) {
            return Vec::new();
        }
        self.warned_at = Some(Instant::now());
        errors(&self.findings).map(|error| (log::Level::Warn, error.to_string())).collect()
    }
}

fn errors(findings: &[Finding]) -> impl Iterator<Item = &Error> {
    findings.iter().filter_map(|finding| finding.outcome.as_ref().err())
}
