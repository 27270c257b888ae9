//! Reading what walstep delivers.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use serde_json::value::RawValue;

/// One value for each line. Numbers pass through `f64` here; [`Exact`] keeps their digits.
#[track_caller]
pub fn json_lines(text: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {line:.500}"));
    text.lines().map(parse).collect()
}

/// `after.id` of each event.
#[track_caller]
pub fn row_ids(events: &[Value]) -> Vec<i64> {
    let id = |event: &Value| event["after"]["id"].as_i64().unwrap_or_else(|| panic!("{event}"));
    events.iter().map(id).collect()
}

/// The items in order, without repeats: what a receiver that ignores repeats would apply.
pub fn first_sightings<T: Clone + Eq + std::hash::Hash>(items: &[T]) -> Vec<T> {
    let mut seen = HashSet::new();
    items.iter().filter(|item| seen.insert(*item)).cloned().collect()
}

/// JSON whose numbers are the text that was written, so that `19.90` differs from `19.9`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exact {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    Array(Vec<Exact>),
    Object(BTreeMap<String, Exact>),
}

impl Exact {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        Self::read(text).unwrap_or_else(|error| panic!("{error}: {text:.500}"))
    }

    fn read(text: &str) -> serde_json::Result<Self> {
        let text = serde_json::from_str::<&RawValue>(text)?.get();
        Ok(match text.as_bytes()[0] {
            b'n' => Self::Null,
            b't' | b'f' => Self::Bool(text == "true"),
            b'"' => Self::String(serde_json::from_str(text)?),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                Self::Array(items.iter().map(|it| Self::read(it.get())).collect::<Result<_, _>>()?)
            }
            b'{' => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
                let fields = fields.into_iter().map(|(key, it)| Ok((key, Self::read(it.get())?)));
                Self::Object(fields.collect::<serde_json::Result<_>>()?)
            }
            _ => Self::Number(text.into()),
        })
    }
}

impl std::ops::Index<&str> for Exact {
    type Output = Exact;

    #[track_caller]
    fn index(&self, key: &str) -> &Exact {
        match self {
            Self::Object(fields) if fields.contains_key(key) => &fields[key],
            _ => panic!("no {key:?} in {self:?}"),
        }
    }
}
