//! A record of `--format debezium`, read back.
//!
//! The values stay in Debezium's form, so the resulting `Line` can only be written as a Debezium
//! record again. A record does not say which columns are the key, unless it is a handler's dead letter.

use serde::{Deserialize, Deserializer};

use super::{JsonRow, Line, Op};
use crate::error::{Error, Result};
use crate::format::debezium;
use crate::model::ReplicationOrigin;
use crate::model::id::{Id, Mark};
use crate::protocol::lsn::Lsn;
use crate::runtime::clock;

#[derive(Deserialize)]
struct ParsedRecord<'a> {
    source: SourceFields,
    #[serde(borrow)]
    before: Option<JsonRow<'a>>,
    #[serde(borrow)]
    after: Option<JsonRow<'a>>,
    message: Option<Message>,
    op: char,
    ts_ns: u64,
    route: Option<String>,
    /// `None` if the field is absent, and `Some(None)` for a row that has no key.
    #[serde(borrow, default, deserialize_with = "present")]
    key: Option<Option<JsonRow<'a>>>,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

#[derive(Deserialize)]
struct SourceFields {
    ts_us: i64,
    #[serde(rename = "txId")]
    xid: Option<u32>,
    lsn: u64,
    origin: Option<String>,
    origin_lsn: Option<u64>,
    schema: String,
    table: String,
}

#[derive(Deserialize)]
struct Message {
    prefix: String,
    content: String,
}

pub fn is_debezium_record(text: &[u8]) -> bool {
    text.starts_with(debezium::START)
}

pub fn parse(text: &[u8]) -> Result<Line<'_>> {
    let ParsedRecord { source, before, after, message, op, ts_ns, route, key } =
        super::from_json(text)?;
    let head = text.strip_prefix(debezium::START).and_then(debezium::parse_head);
    let (id, original_commit) =
        head.ok_or_else(|| Error::fatal("its version and sequence are not walstep's"))?;
    // Finds the end LSN of the commit. Release 0.1 wrote replayed records with a file position in
    // `source.sequence` and the commit's LSN in `source.lsn`. In other records `source.lsn` is the
    // smaller of the two, since a change precedes its commit.
    let commit_end = original_commit.unwrap_or(id.mark.lsn.max(Lsn(source.lsn)));
    let origin = source.origin.zip(source.origin_lsn);
    let op = match op {
        'c' => Op::Insert,
        'u' => Op::Update,
        'd' => Op::Delete,
        't' => Op::Truncate,
        'r' => Op::Read,
        'm' => Op::Message,
        _ => return Err(Error::fatal("its op is not one of Debezium's")),
    };
    let (prefix, content_base64) = message.map(|it| (it.prefix, it.content)).unzip();
    Ok(Line {
        id: Id { mark: Mark { lsn: commit_end, ..id.mark }, ..id },
        replay_of: None,
        op,
        schema: Some(source.schema),
        table: Some(source.table),
        is_key_unknown: key.is_none(),
        key: key.flatten(),
        before,
        after,
        unchanged: Vec::new(),
        prefix,
        content: None,
        content_base64,
        xid: source.xid,
        committed_at: source.xid.map(|_| clock::display(source.ts_us).to_string()),
        last: ts_ns % 10 == 1,
        route,
        change_lsn: source.lsn,
        origin: origin.map(|(name, lsn)| ReplicationOrigin { name, commit_lsn: Lsn(lsn) }),
    })
}
