//! What a health check is, and which commands act on its failure.

use super::evidence::{Caller, Evidence};
use crate::error::{Error, Result};

/// What a check has found. `None` if the check does not apply, or lacks evidence for a reason that
/// another check reports.
pub type Outcomes = Option<Vec<Result<()>>>;

type Test = fn(&mut Evidence<'_>) -> Outcomes;

/// For a check that either passes or fails.
pub fn outcome<T>(result: Result<T>) -> Outcomes {
    Some(vec![result.map(drop)])
}

/// For a check that reports each fault, and is silent if it finds none.
pub fn failures(errors: impl IntoIterator<Item = Error>) -> Outcomes {
    Some(errors.into_iter().map(Err).collect())
}

/// What it means when a check fails. "Unaided": `run` meets the fault itself, without the check.
///
/// | grade     | `doctor` | unhealthy | `run`                       |
/// |-----------|----------|-----------|-----------------------------|
/// | `Needed`  | FAIL     |           | fails on it unaided         |
/// | `Vital`   | FAIL     | yes       | fails on it unaided         |
/// | `Loss`    | FAIL     | yes       | warns, and `--once` exits 1 |
/// | `Trouble` | warn     | yes       | warns                       |
/// | `Risk`    | warn     |           | warns                       |
/// | `Advice`  | warn     |           |                             |
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grade {
    /// `run` cannot work.
    Needed,
    /// `run` cannot work, and `status` reports that too.
    Vital,
    /// `run` goes on, but changes that the user asked for do not arrive.
    Loss,
    /// The stream will fail if this lasts.
    Trouble,
    /// The user may intend this, but should know of it.
    Risk,
    /// A risk that is not worth a line in the log.
    Advice,
}

impl Grade {
    pub fn fails_doctor(self) -> bool {
        matches!(self, Grade::Needed | Grade::Vital | Grade::Loss)
    }

    fn is_unhealthy(self) -> bool {
        matches!(self, Grade::Vital | Grade::Loss | Grade::Trouble)
    }

    pub fn is_logged(self) -> bool {
        matches!(self, Grade::Loss | Grade::Trouble | Grade::Risk)
    }
}

/// How often a running instance repeats a check of the stream.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Frequency {
    /// Each second. The check reads only memory.
    Tick,
    /// Every few seconds. The check asks the source little, and waits for no lock.
    Poll,
    Minute,
}

#[derive(Clone, Copy)]
pub struct Check {
    pub grade: Grade,
    /// What the check is about, in a few words.
    pub subject: &'static str,
    pub frequency: Frequency,
    pub is_per_route: bool,
    test: Test,
    title: Option<fn(&Evidence<'_>) -> String>,
    sentence: fn(&Error) -> String,
}

/// One outcome of a check.
#[derive(Clone)]
pub struct Finding {
    pub check: &'static Check,
    /// The subject with its details, such as the slot's name.
    pub title: String,
    pub outcome: Result<()>,
}

impl Check {
    pub const fn stream(grade: Grade, subject: &'static str, test: Test) -> Self {
        Check {
            grade,
            subject,
            frequency: Frequency::Minute,
            is_per_route: false,
            test,
            title: None,
            sentence: Error::to_string,
        }
    }

    /// A check of [`Evidence::route`]. Only `doctor` has the routes' settings and sinks, so the
    /// grade must be one that `status` and `run` ignore.
    pub const fn route(grade: Grade, subject: &'static str, test: Test) -> Self {
        assert!(matches!(grade, Grade::Needed | Grade::Advice));
        Check { is_per_route: true, ..Check::stream(grade, subject, test) }
    }

    pub const fn every(self, frequency: Frequency) -> Self {
        Check { frequency, ..self }
    }

    /// Gives `doctor` more to show than the subject.
    pub const fn titled(self, title: fn(&Evidence<'_>) -> String) -> Self {
        Check { title: Some(title), ..self }
    }

    /// Sets how a problem is worded, for an error that is unclear without its subject.
    pub const fn worded_by(self, sentence: fn(&Error) -> String) -> Self {
        Check { sentence, ..self }
    }

    pub fn concerns(&self, caller: Caller) -> bool {
        match caller {
            Caller::Doctor => true,
            Caller::Status => self.grade.is_unhealthy(),
            Caller::Run => self.grade.is_unhealthy() || self.grade.is_logged(),
        }
    }

    pub fn run(&'static self, evidence: &mut Evidence<'_>) -> Vec<Finding> {
        let outcomes = (self.test)(evidence).unwrap_or_default();
        let title = || self.title.map_or(self.subject.to_owned(), |title| title(evidence));
        let finding = |outcome| Finding { check: self, title: title(), outcome };
        outcomes.into_iter().map(finding).collect()
    }
}

impl Finding {
    /// The finding's error, if that makes the stream unhealthy.
    pub fn problem(&self) -> Option<&Error> {
        self.outcome.as_ref().err().filter(|_| self.check.grade.is_unhealthy())
    }

    /// The problem as one of the `problems` of `status`.
    pub fn sentence(&self) -> Option<String> {
        self.problem().map(self.check.sentence)
    }

    /// [`Self::sentence`] without any value of a row.
    pub fn redacted(&self) -> Option<String> {
        self.problem().map(|error| (self.check.sentence)(&error.redacted()))
    }
}
