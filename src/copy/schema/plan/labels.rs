//! Decides how an enum of the copy follows the source's labels. Nothing here talks to a server.

use crate::copy::record::types::Label;
use crate::pg::quote;

#[derive(Debug, PartialEq)]
pub struct LabelChanges {
    /// Each follows `ALTER TYPE name`.
    pub actions: Vec<String>,
    /// The source's labels, with the texts that they have in the copy afterwards.
    pub result: Vec<Label>,
    /// One text may have stood for two labels.
    pub unsure: bool,
}

/// `held` are the labels in the copy, and `recorded` the source's when we last followed them.
pub fn compare(
    recorded: Option<&[Label]>,
    now: &[Label],
    held: &[String],
    rename: bool,
) -> LabelChanges {
    let has = |labels: &[Label], text: &str| labels.iter().any(|label| label.text == text);
    let before = |label: &Label| recorded?.iter().find(|old| old.oid == label.oid);
    let touched: Vec<_> =
        now.iter().filter_map(|new| Some((before(new).filter(|old| *old != new)?, new))).collect();
    let unsure = match recorded {
        Some(recorded) => touched.iter().any(|(old, new)| {
            (held.contains(&old.text) && held.contains(&new.text))
                || has(now, &old.text)
                || has(recorded, &new.text)
                || new.version != touched[0].1.version
        }),
        // With no record, a label that has gone and one that has come may be the same.
        None => {
            held.iter().any(|text| !has(now, text)) && now.iter().any(|it| !held.contains(&it.text))
        }
    };
    let mut held = held.to_vec();
    let mut actions = Vec::new();
    let mut result = now.to_vec();
    let mut rename_label = |from: &str, to: &str| {
        if !held.iter().any(|text| text == to)
            && let Some(text) = held.iter_mut().find(|text| *text == from)
        {
            to.clone_into(text);
            actions.push(format!(
                "RENAME VALUE {} TO {}",
                quote::literal(from),
                quote::literal(to)
            ));
        }
    };
    if unsure {
        // Labels may have swapped their texts, so each takes a detour.
        let detour = |label: &Label| format!("walstep {}", label.oid);
        touched.iter().for_each(|(old, _)| rename_label(&old.text, &detour(old)));
        touched.iter().for_each(|(_, new)| rename_label(&detour(new), &new.text));
    } else if rename {
        touched.iter().for_each(|(old, new)| rename_label(&old.text, &new.text));
    } else {
        // One that a person has renamed in the copy waits no longer.
        for label in &mut result {
            if let Some(old) = before(label).filter(|old| held.contains(&old.text)) {
                label.clone_from(old);
            }
        }
    }
    for (place, label) in result.iter().enumerate().filter(|(_, it)| !held.contains(&it.text)) {
        let next = result[place..].iter().find(|next| held.contains(&next.text));
        let position =
            next.map_or(String::new(), |it| format!(" BEFORE {}", quote::literal(&it.text)));
        actions.push(format!("ADD VALUE {}{position}", quote::literal(&label.text)));
    }
    LabelChanges { actions, result, unsure }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::pgoutput::Oid;

    /// Each is an OID, a text and a version.
    fn labels(list: &[(Oid, &str, &str)]) -> Vec<Label> {
        let label = |&(oid, text, version): &(Oid, &str, &str)| Label {
            oid,
            text: text.into(),
            version: version.into(),
        };
        list.iter().map(label).collect()
    }

    fn changes(now: &[(Oid, &str, &str)], rename: bool) -> LabelChanges {
        let recorded = labels(&[(1, "a", "1"), (2, "b", "1")]);
        compare(Some(&recorded), &labels(now), &["a".into(), "b".into()], rename)
    }

    #[test]
    fn a_rename_waits_for_its_turn_and_an_addition_does_not() {
        let now = [(3, "first", "2"), (1, "c", "3"), (2, "b", "1"), (4, "last", "4")];
        let early = changes(&now, false);
        assert_eq!(early.actions, ["ADD VALUE 'first' BEFORE 'a'", "ADD VALUE 'last'"]);
        assert_eq!(early.result[1].text, "a");
        let late = changes(&now, true);
        assert_eq!(late.actions[..2], ["RENAME VALUE 'a' TO 'c'", "ADD VALUE 'first' BEFORE 'c'"]);
        assert!(late.result == labels(&now) && !late.unsure && !early.unsure);
    }

    #[test]
    fn a_text_that_may_have_stood_for_two_labels_is_not_trusted() {
        let swapped = [(1, "b", "2"), (2, "a", "2")];
        let reused = [(1, "c", "2"), (2, "b", "1"), (3, "a", "3")];
        let there_and_back = [(1, "a", "2"), (2, "b", "1")];
        let one_after_the_other = [(1, "c", "3"), (2, "d", "2")];
        for now in [&swapped[..], &reused, &there_and_back, &one_after_the_other] {
            let found = changes(now, false);
            assert!(found.unsure && found.result == labels(now), "{now:?}");
        }
        let with_leftover = ["a".into(), "b".into()];
        let [before, after] = [(1, "a", "1"), (1, "b", "2")].map(|label| labels(&[label]));
        assert!(compare(Some(&before), &after, &with_leftover, true).unsure);
        assert_eq!(changes(&reused, false).actions.last().unwrap(), "ADD VALUE 'a'");
    }
}
