//! JSON as template values, read only as far as a template looks.
//!
//! A tree of values would take some forty times the size of its text. So an array or an object
//! stays a span of the text, and gets an index (four bytes for each member) when it is first used.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::number;

/// JSON that nests deeper stays text, which bounds the recursion of any code that walks a value.
const DEEPEST: u8 = 48;

/// A member of at least this many bytes is cached, since a loop may ask for it again and again.
const SMALLEST_CACHED: usize = 512;

/// An array or an object.
#[derive(Debug)]
pub struct Document {
    text: Arc<String>,
    span: Range<usize>,
    depth: u8,
    /// Where each element of an array starts, or each key of an object, sorted by key.
    starts: OnceLock<Box<[u32]>>,
    cache: Mutex<BTreeMap<usize, Value>>,
}

/// `json` is one valid value, with no space before it. A value that cannot be read stays text.
pub fn parse(json: String) -> Value {
    let span = 0..json.len();
    read(&Arc::new(json), span, 0)
}

fn read(text: &Arc<String>, span: Range<usize>, depth: u8) -> Value {
    let json = text[span.clone()].trim_ascii_end();
    let value = match json.as_bytes().first() {
        Some(b'{' | b'[') if depth > DEEPEST || u32::try_from(span.end).is_err() => None,
        Some(b'{' | b'[') => Some(Value::from_object(Document {
            text: text.clone(),
            span,
            depth,
            starts: OnceLock::new(),
            cache: Mutex::default(),
        })),
        Some(b'-' | b'0'..=b'9') => number::parse(json),
        _ => serde_json::from_str(json).ok(),
    };
    value.unwrap_or_else(|| Value::from(json))
}

impl Document {
    pub fn size(&self) -> usize {
        self.span.len()
    }

    fn is_object(&self) -> bool {
        self.text.as_bytes()[self.span.start] == b'{'
    }

    fn starts(&self) -> &[u32] {
        self.starts.get_or_init(|| {
            let mut starts = Vec::new();
            let mut at = self.skip_separator(self.span.start + 1);
            while let Some(end) = self.end_of_member(at) {
                starts.push(at as u32);
                at = self.skip_separator(end);
            }
            if self.is_object() {
                // Of several members with one key, the last counts.
                starts.sort_unstable_by_key(|&start| (self.key(start), u32::MAX - start));
                starts.dedup_by_key(|start| self.key(*start));
            }
            starts.into()
        })
    }

    fn skip_separator(&self, at: usize) -> usize {
        let rest = self.text[at..].trim_start_matches([',', ':', ' ', '\t', '\n', '\r']);
        self.text.len() - rest.len()
    }

    fn end_of_value(&self, start: usize) -> Option<usize> {
        let rest = self.text.get(start..self.span.end).filter(|it| !it.starts_with([']', '}']))?;
        let mut values = Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok().map(|_| start + values.byte_offset())
    }

    fn end_of_member(&self, start: usize) -> Option<usize> {
        self.end_of_value(self.start_of_value(start)?)
    }

    fn start_of_value(&self, member: usize) -> Option<usize> {
        if !self.is_object() {
            return Some(member);
        }
        self.end_of_value(member).map(|end_of_key| self.skip_separator(end_of_key))
    }

    fn key(&self, start: u32) -> Cow<'_, str> {
        let reader = || Deserializer::from_str(&self.text[start as usize..]);
        <&str>::deserialize(&mut reader())
            .map(Cow::Borrowed)
            .unwrap_or_else(|_| String::deserialize(&mut reader()).unwrap_or_default().into())
    }

    fn member(&self, place: usize) -> Option<Value> {
        let mut cache = self.cache.lock();
        if let Some(value) = cache.get(&place) {
            return Some(value.clone());
        }
        let start = self.start_of_value(*self.starts().get(place)? as usize)?;
        let span = start..self.end_of_value(start)?;
        let value = read(&self.text, span.clone(), self.depth + 1);
        if span.len() >= SMALLEST_CACHED {
            cache.insert(place, value.clone());
        }
        Some(value)
    }
}

impl Object for Document {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.is_object() { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        if !self.is_object() {
            return self.member(key.as_usize()?);
        }
        let key = key.as_str()?;
        self.member(self.starts().binary_search_by(|&start| (*self.key(start)).cmp(key)).ok()?)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let count = self.starts().len();
        if !self.is_object() {
            return Enumerator::Seq(count);
        }
        let object = self.clone();
        Enumerator::KeyValueIter(Box::new((0..count).map(move |place| {
            let key = Value::from(&*object.key(object.starts()[place]));
            (key, object.member(place).unwrap_or_default())
        })))
    }
}
