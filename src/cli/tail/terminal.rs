//! `tail` on a terminal: a line for each row, and below it each route's result.
//!
//! All text goes through [`Terminal::put`], which escapes a row's control characters.

use std::collections::HashSet;

use super::gather::{Entry, Gathered, RouteResult};
use super::item::{Outcome, RouteLabel, each_line};
use crate::cli::logging::one_line;
use crate::format::decode::{JsonRow, Line, Op, is_debezium_record};
use crate::model::table::Name;
use crate::sink::ntfy::Notification;

const PLAIN: &str = "";
const BOLD: &str = "1";
const DIM: &str = "2";
const RED: &str = "31";
const GREEN: &str = "32";
const YELLOW: &str = "33";
const CYAN: &str = "36";
const CHANGED: &str = "1;33";

/// The most characters that are shown of one value. Output to a pipe is not shortened.
const LONGEST_VALUE: usize = 80;
/// As wide as the time at the start of a line.
const MARGIN: &str = "         ";

#[derive(Default)]
pub struct Terminal {
    color: bool,
    out: String,
    /// The date of the latest event.
    day: String,
    /// The tables for which the hint about old values has been shown.
    explained: HashSet<Name>,
    has_explained_repeats: bool,
    /// Hints to print after the current entry.
    hints: Vec<String>,
    /// What starts the next line of a result: a route's name, and after that as many spaces.
    label: String,
}

impl Terminal {
    pub fn new(color: bool) -> Self {
        Terminal { color, ..Terminal::default() }
    }

    pub(super) fn text(&mut self, gathered: Gathered, routes: &[RouteLabel]) -> String {
        let is_partial = gathered.is_partial && routes.len() > 1;
        for entry in gathered.entries() {
            match entry {
                Entry::Change(results) => self.change(&results, routes, is_partial),
                Entry::Summary { kind, text, results } => {
                    self.put(CYAN, &format!("{MARGIN}{kind} "));
                    self.put_line(PLAIN, &text);
                    for result in results {
                        self.label = label(routes, result.route);
                        self.outcome(&result.outcome);
                    }
                }
            }
            for hint in std::mem::take(&mut self.hints) {
                self.put_line(DIM, &format!("{MARGIN}{hint}"));
            }
        }
        std::mem::take(&mut self.out)
    }

    /// Shows the fullest row that any route has, and under it what each route makes of the row.
    fn change(&mut self, results: &[RouteResult], routes: &[RouteLabel], is_partial: bool) {
        let events = results.iter().filter_map(|result| {
            let line = each_line(&result.lines).next()?;
            Some((!is_debezium_record(line), Line::parse(line).ok()?))
        });
        // Debezium's values may be encoded, and `--rows` may have made a delete of an update.
        let fullest = events.rev().max_by_key(|(is_plain, event)| {
            (*is_plain, event.op != Op::Delete, columns(&event.after), columns(&event.before))
        });
        let Some((_, shown)) = fullest else { return };
        self.heading(&shown);
        for (index, route) in routes.iter().enumerate() {
            self.label = label(routes, index);
            match results.iter().find(|result| result.route == index) {
                Some(result) => self.result(result, &shown, route.name.is_some()),
                None if is_partial || route.is_per_transaction => {}
                None => self.block(DIM, "not sent"),
            }
        }
        if is_partial && !std::mem::replace(&mut self.has_explained_repeats, true) {
            let hint = "A route is late, or the transaction is huge, so rows may be shown again \
                        for other routes";
            self.hints.push(hint.to_owned());
        }
    }

    fn result(&mut self, result: &RouteResult, shown: &Line<'_>, is_named: bool) {
        let is_sent = matches!(result.outcome, Outcome::AsItIs);
        for line in each_line(&result.lines) {
            let (false, Ok(event)) = (is_debezium_record(line), Line::parse(line)) else {
                // A line that is not in walstep's format is shown as it is.
                self.block(PLAIN, &String::from_utf8_lossy(line));
                continue;
            };
            let lacking = lacking(shown, &event);
            if event.op != shown.op || !self::lacking(&event, shown).is_empty() {
                self.start_result();
                self.put(PLAIN, "as ");
                self.row(&event);
            } else if is_sent && !lacking.is_empty() {
                self.block(PLAIN, &format!("sent without {}", lacking.join(", ")));
            } else if is_sent && is_named {
                self.block(PLAIN, "sent");
            }
        }
        self.outcome(&result.outcome);
    }

    fn outcome(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::AsItIs => {}
            Outcome::Rendered(json) => match serde_json::from_slice::<Notification>(json) {
                Ok(it) if !it.sequence_id.is_empty() => self.notification(&it),
                _ => self.block(PLAIN, &String::from_utf8_lossy(json)),
            },
            Outcome::Rejected(error) => self.block(RED, &format!("rejected: {error}")),
        }
    }

    /// A row after its time of day, below the date if that has changed.
    fn heading(&mut self, event: &Line<'_>) {
        match event.committed_at.as_deref().and_then(|it| Some((it.get(..10)?, it.get(11..19)?))) {
            Some((day, time)) => {
                if self.day != day {
                    self.day = day.to_owned();
                    self.put_line(DIM, &format!("{day} UTC"));
                }
                self.put(DIM, &format!("{time} "));
            }
            None => self.put(PLAIN, MARGIN),
        }
        self.row(event);
    }

    fn row(&mut self, event: &Line<'_>) {
        let name = event.schema.clone().zip(event.table.clone().filter(|table| !table.is_empty()));
        let name = name.map(|(schema, table)| Name { schema, table });
        let (style, op) = match event.op {
            Op::Insert => (GREEN, "insert "),
            Op::Update => (YELLOW, "update "),
            Op::Delete => (RED, "delete "),
            Op::Truncate => (RED, "truncate "),
            Op::Read => (CYAN, "read "),
            Op::Message => (CYAN, "message "),
        };
        self.put(style, op);
        match &name {
            Some(name) if name.schema == "public" => self.put(BOLD, &name.table),
            Some(name) => self.put(BOLD, &name.to_string()),
            None => self.put(BOLD, event.prefix.as_deref().unwrap_or_default()),
        }
        self.values(event);
        self.out.push('\n');
        if let (Op::Update, None, Some(name)) = (event.op, &event.before, name)
            && self.explained.insert(name.clone())
        {
            self.hints.push(format!(
                "Postgres logs no old values of {name}. `walstep doctor --when before.COLUMN`, \
                 with one of its columns, says how to get them safely"
            ));
        }
    }

    fn values(&mut self, event: &Line<'_>) {
        for (name, value) in event.after.iter().chain(&event.before).take(1).flat_map(|row| &row.0)
        {
            let old = event.before.as_ref().and_then(|before| before.get(name));
            self.put(PLAIN, " ");
            match old.filter(|&old| old != value.get()) {
                Some(old) => {
                    self.put(CHANGED, &format!("{name}={} → {}", short(old), short(value.get())));
                }
                None => {
                    self.put(DIM, &format!("{name}="));
                    self.put(PLAIN, &short(value.get()));
                }
            }
        }
        for name in &event.unchanged {
            self.put(DIM, &format!(" {name}=(unchanged)"));
        }
        if let Some(content) = event.content.as_ref().or(event.content_base64.as_ref()) {
            self.put(PLAIN, &format!(" {}", short(content)));
        }
    }

    fn notification(&mut self, notification: &Notification) {
        let Notification { topic, title, message, tags, priority, click, .. } = notification;
        self.block(BOLD, title);
        self.block(PLAIN, message);
        let priority = priority.map(|it| it.to_string()).unwrap_or_default();
        let (topic, tags) = (topic.clone().unwrap_or_default(), tags.join(","));
        let details =
            [("topic", &topic), ("priority", &priority), ("tags", &tags), ("click", click)];
        let given = details.iter().filter(|(_, value)| !value.is_empty());
        let given: Vec<_> = given.map(|(name, value)| format!("{name}: {value}")).collect();
        self.block(DIM, &given.join("  "));
    }

    fn start_result(&mut self) {
        let blank = " ".repeat(self.label.len());
        let label = std::mem::replace(&mut self.label, blank);
        self.put(CYAN, &label);
        self.put(DIM, "│ ");
    }

    fn block(&mut self, style: &str, text: &str) {
        for line in text.lines() {
            self.start_result();
            self.put_line(style, line);
        }
    }

    fn put_line(&mut self, style: &str, text: &str) {
        self.put(style, text);
        self.out.push('\n');
    }

    fn put(&mut self, style: &str, text: &str) {
        let text = one_line(text);
        if self.color && style != PLAIN {
            self.out += &format!("\x1b[{style}m{text}\x1b[0m");
        } else {
            self.out += &text;
        }
    }
}

/// The margin and the route's name, padded to the width of the longest name.
fn label(routes: &[RouteLabel], index: usize) -> String {
    let width = routes.iter().flat_map(|route| &route.name).map(String::len).max().unwrap_or(0);
    routes[index].name.as_ref().map_or(MARGIN.to_owned(), |name| format!("{MARGIN}{name:width$} "))
}

fn columns(row: &Option<JsonRow<'_>>) -> usize {
    row.as_ref().map_or(0, |row| row.0.len())
}

/// The values that `whole` has and `part` lacks. An old value counts only if the new one is there.
fn lacking(whole: &Line<'_>, part: &Line<'_>) -> Vec<String> {
    let missing = |whole: &Option<JsonRow<'_>>, part: &Option<JsonRow<'_>>| -> Vec<String> {
        let names = whole.iter().flat_map(|row| &row.0).map(|(name, _)| name.to_string());
        names.filter(|name| part.as_ref().is_none_or(|row| row.get(name).is_none())).collect()
    };
    let new = missing(&whole.after, &part.after);
    let old = missing(&whole.before, &part.before).into_iter().filter(|name| !new.contains(name));
    let old = Vec::from_iter(old.map(|name| format!("the old {name}")));
    [new, old].concat()
}

fn short(value: &str) -> String {
    match value.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => format!("{}…", &value[..end]),
        None => value.to_owned(),
    }
}
