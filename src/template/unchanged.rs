//! Postgres leaves out of an update's new row (`after`) each TOAST value that did not change. Such
//! a value is fetched from the source when a template first asks for it.
//!
//! In minijinja, reading an attribute cannot fail. So an error is kept until the template has run,
//! and then replaces the template's result.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use parking_lot::Mutex;

use super::lookups::Lookups;
use super::{budget, cell, errors};
use crate::error::{Error, Result};
use crate::model::Event;
use crate::model::unchanged::{IncompleteRow, PresentValue};
use crate::runtime::units;

/// One event's unchanged values, shared by all templates of a request and all attempts to send it.
pub struct Unchanged {
    row: IncompleteRow,
    /// The event, for logs.
    label: String,
    /// Keyed by the column's index in the table.
    fetched: Mutex<BTreeMap<usize, FetchedValue>>,
}

enum FetchedValue {
    Known { value: Value, size: usize },
    Unknown { cause: &'static str, logged_for: Vec<&'static str> },
}

impl Unchanged {
    pub fn of(event: &Event<'_>) -> Option<Arc<Self>> {
        let row = IncompleteRow::of(event)?;
        Some(Arc::new(Unchanged { row, label: event.to_string(), fetched: Mutex::default() }))
    }

    fn name(&self, index: usize) -> &str {
        &self.row.table.columns[index].name
    }
}

impl From<PresentValue> for FetchedValue {
    fn from(present: PresentValue) -> Self {
        match present {
            PresentValue::Null => FetchedValue::Known { value: Value::from(()), size: 0 },
            PresentValue::Text(format, text) => {
                FetchedValue::Known { value: cell::of_text(&format, &text), size: text.len() }
            }
            PresentValue::Unknown(cause) => FetchedValue::Unknown { cause, logged_for: Vec::new() },
        }
    }
}

/// One run of one template.
pub struct TemplateRun {
    pub setting: &'static str,
    pub source: Arc<dyn Lookups>,
    /// How often the template has asked for a value that the source no longer had, in all its runs.
    pub misses: Arc<AtomicU64>,
    /// The most bytes that were fetched for one row. The budget counts them as part of the event.
    pub largest_row: AtomicUsize,
    pub failure: OnceLock<Error>,
}

/// An event's `after`, which fetches its unchanged TOAST values on demand.
pub struct LazyRow {
    /// The columns that Postgres did send.
    pub sent: Value,
    unchanged: Arc<Unchanged>,
    run: Arc<TemplateRun>,
    /// The indexes of the columns already counted against this run's budget, and their total bytes.
    counted: Mutex<(BTreeSet<usize>, usize)>,
}

impl LazyRow {
    pub fn value(sent: Value, unchanged: &Arc<Unchanged>, run: &Arc<TemplateRun>) -> Value {
        let unchanged = unchanged.clone();
        Value::from_object(LazyRow { sent, unchanged, run: run.clone(), counted: Mutex::default() })
    }

    /// The name and value of each column in `indexes` that the source still has.
    fn columns(&self, indexes: &[usize]) -> Vec<(Value, Value)> {
        if self.run.failure.get().is_some() {
            return Vec::new();
        }
        self.read(indexes).map_err(|error| self.run.failure.set(error)).unwrap_or_default()
    }

    fn read(&self, indexes: &[usize]) -> Result<Vec<(Value, Value)>> {
        let Unchanged { row, label, fetched } = &*self.unchanged;
        let TemplateRun { setting, source, misses, .. } = &*self.run;
        let mut fetched = fetched.lock();
        let unread = Vec::from_iter(indexes.iter().copied().filter(|at| !fetched.contains_key(at)));
        if let Some(&first) = unread.first() {
            let values = source.read_unchanged(row, &unread).map_err(|error| {
                let column = self.unchanged.name(first);
                let table = &row.table.name;
                error.context(format!("{setting} reads the unchanged after.{column} of {table}"))
            })?;
            fetched.extend(unread.into_iter().zip(values.into_iter().map(FetchedValue::from)));
        }
        let mut known = Vec::new();
        for (&index, cell) in fetched.iter_mut().filter(|(index, _)| indexes.contains(index)) {
            let column = self.unchanged.name(index);
            match cell {
                FetchedValue::Known { value, size } => {
                    self.count(index, *size)?;
                    known.push((Value::from(column), value.clone()));
                }
                FetchedValue::Unknown { logged_for, .. } if logged_for.contains(setting) => {}
                FetchedValue::Unknown { cause, logged_for } => {
                    logged_for.push(setting);
                    log::warn!(
                        "{setting} got no value for the unchanged after.{column} of {label}: \
                         {cause} ({} so far)",
                        units::count(misses.fetch_add(1, Relaxed) + 1, "such read")
                    );
                }
            }
        }
        Ok(known)
    }

    fn count(&self, index: usize, size: usize) -> Result<()> {
        let (indexes, row_size) = &mut *self.counted.lock();
        if !indexes.insert(index) {
            return Ok(());
        }
        *row_size += size;
        budget::grow(row_size.saturating_sub(self.run.largest_row.fetch_max(*row_size, Relaxed)));
        budget::build(size).map_err(|error| errors::rejection(self.run.setting, &error))
    }
}

impl Object for LazyRow {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let mut indexes = self.unchanged.row.unchanged.iter();
        match indexes.find(|&&index| Some(self.unchanged.name(index)) == key.as_str()) {
            Some(&index) => self.columns(&[index]).pop().map(|(_, value)| value),
            None => self.sent.get_item(key).ok().filter(|value| !value.is_undefined()),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let sent = self.sent.as_object().and_then(|sent| sent.try_iter_pairs());
        let mut columns: BTreeMap<_, _> = sent.into_iter().flatten().collect();
        columns.extend(self.columns(&self.unchanged.row.unchanged));
        Enumerator::KeyValueIter(Box::new(columns.into_iter()))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

impl fmt::Debug for LazyRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sent.fmt(f)
    }
}
