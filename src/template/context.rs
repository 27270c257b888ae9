//! A template's input: an event, a transaction, or a digest (a count and summary of many events).
//!
//! An event is borrowed, not copied. Each run converts only the fields and columns that the
//! template names, so a condition costs the same however large the rest of the row is.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use minijinja::Value;
use minijinja::value::Object;

use super::cell::of_text;
use super::document;
use super::unchanged::{LazyRow, TemplateRun, Unchanged};
use super::uses::Members;
use crate::format::row::{self, Row};
use crate::model::table::ValueType;
use crate::model::{Change, Event};
use crate::runtime::clock;

pub enum Context<'a> {
    Event(Event<'a>, Option<Arc<Unchanged>>),
    /// For `--rows`: the event's new row is `row`.
    Row(Event<'a>),
    Json {
        fields: Value,
        size: usize,
    },
    Transaction {
        events: Value,
        unchanged: Vec<Option<Arc<Unchanged>>>,
        count: u64,
        size: usize,
    },
}

impl<'a> Context<'a> {
    pub fn of(event: &Event<'a>) -> Self {
        Context::Event(*event, Unchanged::of(event))
    }

    /// The members of a JSON object are the variables.
    pub fn from_json(json: &str) -> Self {
        let fields = document::parse(json.trim_ascii_start().to_owned());
        Context::Json { fields, size: json.len() }
    }

    /// `lines` is the JSON of the transaction's first events, and `count` counts all its events.
    /// `unchanged` has, for each line, the unchanged TOAST values that Postgres left out.
    pub fn of_transaction(
        mut lines: Vec<u8>,
        unchanged: Vec<Option<Arc<Unchanged>>>,
        count: u64,
    ) -> Self {
        lines.pop();
        lines.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b',');
        let list = format!("[{}]", String::from_utf8_lossy(&lines));
        let size = list.len();
        Context::Transaction { events: document::parse(list), unchanged, count, size }
    }

    pub fn of_digest(count: u64, summary: &str) -> Self {
        Context::from_json(&serde_json::json!({ "count": count, "summary": summary }).to_string())
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Context::Json { size, .. } | Context::Transaction { size, .. } => *size,
            Context::Event(Event { change: Change::Message { content, .. }, .. }, _) => {
                content.len()
            }
            Context::Event(event, _) | Context::Row(event) => {
                let (old, new) = event.change.rows();
                old.map(|old| old.tuple).iter().chain(&new).map(|row| row.encoded().1.len()).sum()
            }
        }
    }

    /// Whether Postgres has left an unchanged TOAST value out of any row.
    pub(super) fn lacks_values(&self) -> bool {
        match self {
            Context::Event(_, unchanged) => unchanged.is_some(),
            Context::Row(_) | Context::Json { .. } => false,
            Context::Transaction { unchanged, .. } => unchanged.iter().any(Option::is_some),
        }
    }

    /// Gives a variable's value. With a `run`, `after` fetches unchanged TOAST values on demand.
    pub(super) fn variable(
        &self,
        name: &str,
        members: &Members,
        run: Option<&Arc<TemplateRun>>,
    ) -> Option<Value> {
        match self {
            Context::Event(event, unchanged) => {
                let value = field(event, name, members)?;
                Some(match (name, unchanged, run) {
                    ("after", Some(unchanged), Some(run)) => LazyRow::value(value, unchanged, run),
                    _ => value,
                })
            }
            Context::Row(event) => {
                field(event, if name == "row" { "after" } else { name }, members)
            }
            Context::Json { fields, .. } => {
                fields.get_attr(name).ok().filter(|it| !it.is_undefined())
            }
            Context::Transaction { events, unchanged, count, .. } => match name {
                "events" => match run {
                    Some(run) => with_lazy_rows(events, unchanged, run),
                    None => Some(events.clone()),
                },
                "count" => Some(Value::from(*count)),
                "id" | "lsn" | "xid" | "committed_at" => {
                    events.get_item_by_index(0).ok()?.get_attr(name).ok()
                }
                _ => None,
            },
        }
    }
}

fn with_lazy_rows(
    events: &Value,
    unchanged: &[Option<Arc<Unchanged>>],
    run: &Arc<TemplateRun>,
) -> Option<Value> {
    let event = |(event, unchanged): (Value, &Option<Arc<Unchanged>>)| {
        let Some(unchanged) = unchanged else { return Some(event) };
        let fields =
            event.as_object()?.try_iter_pairs()?.map(|(name, value)| match name.as_str() {
                Some("after") => (name, LazyRow::value(value, unchanged, run)),
                _ => (name, value),
            });
        Some(fields.collect())
    };
    events.try_iter().ok()?.zip(unchanged).map(event).collect()
}

/// A few named values, which can be asked for but not listed.
#[derive(Debug)]
pub struct NamedValues(pub Vec<(&'static str, Value)>);

impl Object for NamedValues {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone())
    }
}

/// The value of the field `name`, as in the event's JSON. A row gets only the wanted `columns`.
fn field(event: &Event<'_>, name: &str, columns: &Members) -> Option<Value> {
    let change = event.change;
    let table = change.table().map(|table| &table.name);
    Some(match (name, change) {
        ("id", _) => event.id.to_string().into(),
        ("op", _) => change.op().into(),
        ("schema", _) => table.map(|name| name.schema.as_str()).into(),
        ("table", _) => table.map(|name| name.table.as_str()).into(),
        ("key", _) => row::key(change).map(|row| of_row(row, columns)).into(),
        ("before", _) => row::before(change).map(|row| of_row(row, columns)).into(),
        ("after", _) => row::after(change).map(|row| of_row(row, columns)).into(),
        ("unchanged", _) => row::unchanged(change)?.iter().map(|it| it.name.as_str()).collect(),
        ("prefix", Change::Message { prefix, .. }) => of_text(&ValueType::Text, prefix),
        ("content", Change::Message { content, .. }) => str::from_utf8(content).ok()?.into(),
        ("content_base64", Change::Message { content, .. }) => {
            str::from_utf8(content).err().map(|_| STANDARD.encode(content))?.into()
        }
        ("replay_of", _) => event.replay_of?.to_string().into(),
        ("lsn", _) => event.lsn().to_string().into(),
        ("xid", _) => event.commit.map(|commit| commit.xid).into(),
        ("committed_at", _) => {
            event.commit.map(|commit| format!("{:.6}", clock::display(commit.time))).into()
        }
        ("seq", _) => event.id.mark.seq.into(),
        ("last", _) => event.last.into(),
        _ => return None,
    })
}

fn of_row<'a>(row: impl Row<'a>, wanted: &Members) -> Value {
    let of_cell = |format, text: Option<&[u8]>| Value::from(text.map(|it| of_text(format, it)));
    let Some(wanted) = wanted else {
        return row.map(|(column, text)| (&*column.name, of_cell(&column.format, text))).collect();
    };
    let cells = row.filter_map(|(column, text)| {
        let name = wanted.iter().find(|name| **name == column.name)?;
        Some((*name, of_cell(&column.format, text)))
    });
    Value::from_object(NamedValues(cells.collect()))
}
