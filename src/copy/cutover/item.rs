//! What the checklist is made of.

use crate::error::{Kind, Result};
use crate::pg::quote;

/// In what circumstances a cutover is judged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The application has been stopped.
    Stopped,
    /// It is writing, and will be paused.
    Live,
    /// As `Live`, but nothing is to be changed.
    Rehearsal,
}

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
    pub fn new(topic: &'static str, verdict: Verdict, summary: impl Into<String>) -> Self {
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

/// The differences that `--waive` accepts.
#[derive(Default)]
pub struct Waivers(Vec<(String, bool)>);

impl Waivers {
    pub fn new(names: Vec<String>) -> Self {
        Waivers(names.into_iter().map(|name| (name, false)).collect())
    }

    /// Whether the difference with this name is waived. If so, the waiver counts as used.
    pub(super) fn accept(&mut self, name: &str) -> bool {
        let matching = self.0.iter_mut().filter(|(waived, _)| waived == name);
        matching.map(|(_, is_used)| *is_used = true).count() > 0
    }

    /// The line that says how to waive a difference.
    pub(super) fn advice(name: &str) -> String {
        format!("  to accept that: --waive {}", quote::shell_word(name))
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = Item> {
        self.0.iter().map(|(name, is_used)| {
            let summary = if *is_used {
                name.clone()
            } else {
                format!("{name}, but no difference has that name")
            };
            Item::new("waived", Verdict::Note, summary)
        })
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
