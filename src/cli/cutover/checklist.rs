//! Prints the checklist.

use crate::cli::report::say;
use crate::copy::cutover::{Item, Verdict};

/// The debug log has all of an item's details.
const MOST_DETAILS: usize = 40;

/// Gives false if any of the items stands in the cutover's way.
pub fn show<'a>(items: impl IntoIterator<Item = &'a Item>) -> bool {
    let mut is_ready = true;
    for Item { topic, verdict, summary, details } in items {
        let word = match verdict {
            Verdict::Good => "ok",
            Verdict::Note => "note",
            Verdict::Bad => "FAIL",
        };
        say(format!("{word:<6}{topic:<12}{summary}"));
        let (shown, rest) = details.split_at(details.len().min(MOST_DETAILS));
        shown.iter().for_each(|detail| say(format!("      {detail}")));
        rest.iter().for_each(|detail| log::debug!("{detail}"));
        if !rest.is_empty() {
            say(format!("      … and {} more lines, which RUST_LOG=debug shows", rest.len()));
        }
        is_ready &= *verdict != Verdict::Bad;
    }
    is_ready
}

/// As [`show`], but for checks that were made before: only a failure is worth a line.
pub fn show_failures(items: &[Item]) -> bool {
    show(items.iter().filter(|item| item.verdict == Verdict::Bad))
}
