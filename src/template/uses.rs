//! Which fields and columns of an event a template reads, found from its compiled instructions. A
//! run converts only these values, and their names are checked against the publication.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::machinery::Instruction::{self, *};

const ROWS: [&str; 4] = ["key", "before", "after", "row"];

/// The attributes that a template reads of a variable, or `None` if it uses the whole variable.
pub type Members = Option<Vec<&'static str>>;

#[derive(Clone, Default)]
pub struct Uses {
    pub(super) variables: BTreeMap<&'static str, Members>,
    /// `tables`, `schemas` and `operations` hold the string constants that the template compares
    /// with `table`, `schema` and `op`.
    pub tables: BTreeSet<String>,
    pub schemas: BTreeSet<String>,
    pub operations: BTreeSet<String>,
    /// Pairs of a row (`key`, `before`, `after` or `row`) and the name of a column.
    pub columns: BTreeSet<(&'static str, &'static str)>,
    /// The template may read columns of `after` that its text does not name.
    pub whole_after: bool,
}

impl Uses {
    /// Whether the template reads anything of a row or a message.
    pub fn has_values(&self) -> bool {
        let values = ["unchanged", "content", "content_base64"];
        ROWS.iter().chain(&values).any(|name| self.variables.contains_key(name))
    }

    /// Whether the template has anything that can be checked against the publication.
    pub fn concerns_the_source(&self) -> bool {
        let names = [&self.tables, &self.schemas, &self.operations];
        let reads_any_column = self.whole_after || self.variables.contains_key("row");
        reads_any_column || !self.columns.is_empty() || names.iter().any(|it| !it.is_empty())
    }

    pub fn may_read_after(&self, column: &str) -> bool {
        self.whole_after || self.columns.iter().any(|named| *named == ("after", column))
    }

    /// Whether `--rows` may read this column.
    pub fn may_read_row(&self, column: &str) -> bool {
        let has_column = |members: &Members| members.as_ref().is_none_or(|it| it.contains(&column));
        self.variables.get("row").is_some_and(has_column)
    }

    pub(super) fn of(code: &[&Instruction<'static>]) -> Self {
        let mut uses = Uses::default();
        for (at, instruction) in code.iter().enumerate() {
            let rest = &code[at + 1..];
            if let Lookup(name) = instruction {
                let members = uses.variables.entry(name).or_insert(Some(Vec::new()));
                match (member(rest), &mut *members) {
                    (Some(member), Some(members)) => members.push(member),
                    _ => *members = None,
                }
            }
            uses.whole_after |= passes_events_on(code, at);
            let Some(field) = field(code, at) else { continue };
            uses.whole_after |= field == "after" && member(rest).is_none();
            if ROWS.contains(&field) {
                uses.columns.extend(member(rest).map(|column| (field, column)));
            }
            let names = match field {
                "table" => &mut uses.tables,
                "schema" => &mut uses.schemas,
                "op" => &mut uses.operations,
                _ => continue,
            };
            names.extend(compared_with(&code[..at], rest));
        }
        uses
    }
}

/// The field of an event that this instruction reads: `after`, or `line.after` in a loop over the
/// `events` of a transaction.
fn field(code: &[&Instruction<'static>], at: usize) -> Option<&'static str> {
    let is_local = |name: &str| code.iter().any(|it| matches!(it, StoreLocal(it) if *it == name));
    match &code[..=at] {
        [.., Lookup(name)] if !is_local(name) => Some(name),
        [.., Lookup(event), GetAttr(name)] if is_event(code, event) => Some(name),
        [.., Lookup("events"), LoadConst(_), GetItem, GetAttr(name)] => Some(name),
        _ => None,
    }
}

/// Whether `name` is the variable of a loop over the `events` of a transaction.
fn is_event(code: &[&Instruction<'static>], name: &str) -> bool {
    code.windows(4).any(|four| {
        matches!(four, [Lookup("events"), PushLoop(_), Iterate(_), StoreLocal(it)] if *it == name)
    })
}

/// Whether this instruction uses a transaction's events in a way that [`field`] cannot follow.
fn passes_events_on(code: &[&Instruction<'static>], at: usize) -> bool {
    match &code[at..] {
        [Lookup("events"), PushLoop(1..) | ApplyFilter("length" | "count", ..), ..]
        | [Lookup("events"), LoadConst(_), GetItem, GetAttr(_), ..]
        | [Lookup(_), GetAttr(_), ..] => false,
        [Lookup(name), ..] => *name == "events" || is_event(code, name),
        _ => false,
    }
}

/// The name in `.name` or `['name']`, if `code` starts with such an access.
fn member(code: &[&Instruction<'static>]) -> Option<&'static str> {
    match code {
        [GetAttr(name), ..] => Some(name),
        // Templates live as long as the process, so the leak is bounded.
        [LoadConst(name), GetItem, ..] => Some(name.as_str()?.to_owned().leak()),
        _ => None,
    }
}

fn compared_with(before: &[&Instruction<'_>], after: &[&Instruction<'_>]) -> Vec<String> {
    let constants = match (before, after) {
        (_, [LoadConst(text), Eq | Ne, ..]) | ([.., LoadConst(text)], [Eq | Ne, ..]) => {
            vec![text.clone()]
        }
        (_, [LoadConst(list), In, ..]) if list.as_str().is_none() => {
            list.try_iter().into_iter().flatten().collect()
        }
        _ => Vec::new(),
    };
    constants.iter().filter_map(|it| it.as_str().map(str::to_owned)).collect()
}
