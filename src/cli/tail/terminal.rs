//! `tail` on a terminal: a line for each event, and below it the rendered output or the rejection.
//!
//! All text goes through [`Terminal::put`], which escapes a row's control characters.

use std::collections::HashSet;

use super::{Events, Item, Outcome, each_line};
use crate::cli::logging::one_line;
use crate::format::decode::{Line, Op, is_debezium_record};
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
    /// Hints to print after the current item.
    hints: Vec<String>,
}

impl Terminal {
    pub fn new(color: bool) -> Self {
        Terminal { color, ..Terminal::default() }
    }

    pub(super) fn text(&mut self, item: &Item<'_>) -> String {
        match item.events {
            Events::Lines(lines) => each_line(lines).for_each(|line| self.line(item.route, line)),
            Events::Counted { subject, .. } => {
                self.start(item.route, None);
                self.put(CYAN, if subject.is_digest { "digest " } else { "transaction " });
                self.put_line(PLAIN, &subject.summary.to_string());
            }
        }
        match item.outcome {
            Outcome::AsItIs => {}
            Outcome::Rendered(json) => match serde_json::from_slice::<Notification>(json) {
                Ok(it) if !it.sequence_id.is_empty() => self.notification(&it),
                _ => self.block(PLAIN, &String::from_utf8_lossy(json)),
            },
            Outcome::Rejected(error) => self.block(RED, &format!("rejected: {error}")),
        }
        for hint in std::mem::take(&mut self.hints) {
            self.put_line(DIM, &format!("{MARGIN}{hint}"));
        }
        std::mem::take(&mut self.out)
    }

    fn line(&mut self, route: Option<&str>, text: &[u8]) {
        let (false, Ok(event)) = (is_debezium_record(text), Line::parse(text)) else {
            // A line that is not in walstep's format is shown as it is.
            self.start(route, None);
            return self.put_line(PLAIN, &String::from_utf8_lossy(text));
        };
        let name = event.schema.clone().zip(event.table.clone());
        let name = name.map(|(schema, table)| Name { schema, table });
        self.start(route, event.committed_at.as_deref());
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
        self.columns(&event);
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

    fn columns(&mut self, event: &Line<'_>) {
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

    /// Starts a line with the time of day and the route, below the date if that has changed.
    fn start(&mut self, route: Option<&str>, committed_at: Option<&str>) {
        match committed_at.and_then(|it| Some((it.get(..10)?, it.get(11..19)?))) {
            Some((day, time)) => {
                if self.day != day {
                    self.day = day.to_owned();
                    self.put_line(DIM, &format!("{day} UTC"));
                }
                self.put(DIM, &format!("{time} "));
            }
            None => self.put(PLAIN, MARGIN),
        }
        if let Some(route) = route {
            self.put(CYAN, &format!("[{route}] "));
        }
    }

    fn block(&mut self, style: &str, text: &str) {
        for line in text.lines() {
            self.put(DIM, &format!("{MARGIN}│ "));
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

fn short(value: &str) -> String {
    match value.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => format!("{}…", &value[..end]),
        None => value.to_owned(),
    }
}
