//! What the checklist is made of.

use crate::error::{Kind, Result};

/// One line of the checklist.
pub struct Item {
    pub topic: &'static str,
    pub verdict: Verdict,
    pub summary: String,
    pub details: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Good,
    /// Worth knowing, and no obstacle.
    Note,
    Bad,
}

impl Item {
    pub(super) fn new(topic: &'static str, verdict: Verdict, summary: impl Into<String>) -> Self {
        Item { topic, verdict, summary: summary.into(), details: Vec::new() }
    }

    /// Good if there are no faults.
    pub fn judge(topic: &'static str, faults: Vec<String>, good: String, bad: &str) -> Self {
        match faults.is_empty() {
            true => Item::new(topic, Verdict::Good, good),
            false => Item { details: faults, ..Item::new(topic, Verdict::Bad, bad) },
        }
    }
}

/// Turns a statement that the server refuses for good into a line for the checklist.
pub fn refused<T>(outcome: Result<T>) -> Result<std::result::Result<T, String>> {
    match outcome {
        Err(error) if error.kind() == Kind::Fatal && error.sqlstate().is_some() => {
            Ok(Err(error.cause().to_owned()))
        }
        outcome => outcome.map(Ok),
    }
}
