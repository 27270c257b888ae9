//! Splits a table into chunks, and writes the query for each. It serves the source and a copy alike.
//!
//! All chunks are read in one transaction, and so in one snapshot. But each runs in a savepoint that
//! is rolled back, which gives up its locks. A migration may therefore pass between two chunks, and
//! [`altered`] tells whether one has.

use std::collections::HashMap;
use std::time::Duration;

use postgres::types::Type;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::error::{Error, Kind, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::range::{Key, Range};
use crate::model::table::Name;
use crate::pg::client::{ByteWriter, Client};
use crate::pg::{quote, search_path};
use crate::protocol::pgoutput::Oid;

/// The most that a chunk is meant to hold.
pub const MOST_BYTES: u64 = 8 << 20;
/// A chunk may hold this many small tables.
pub const MOST_TABLES: usize = 250;
const MOST_ROWS: u64 = 1 << 16;

const BEGIN: &str = "SAVEPOINT chunk;";
const END: &str = "ROLLBACK TO chunk; RELEASE chunk;";

/// Runs queries, none of which keeps a lock.
pub trait Session {
    /// The one text that each query gives, or an empty text. They share their round trips.
    fn values(&mut self, queries: &[Query]) -> Result<Vec<String>>;

    /// Gives each row as a line of COPY text.
    fn lines(&mut self, query: &Query, consume: ByteWriter<'_>) -> Result<()>;

    fn value_of(&mut self, query: Query) -> Result<String> {
        Ok(self.values(&[query])?.pop().unwrap_or_default())
    }
}

pub struct Query {
    /// The table that is read, for errors.
    pub table: Option<Name>,
    settings: String,
    text: String,
    /// See [`Scan::empties_path_late`].
    empties_path_late: bool,
}

impl Query {
    /// A query that reads no table of the user's, and so runs with an empty `search_path`.
    pub fn of_catalog(text: String) -> Self {
        Query { table: None, settings: String::new(), text, empties_path_late: false }
    }

    /// Makes this query a part of another, whose text `outer` writes around this one's.
    pub fn within(self, outer: impl FnOnce(&str) -> String) -> Self {
        Query { text: outer(&self.text), ..self }
    }

    /// The script that gives this query's one value as one row.
    pub fn for_value(&self) -> String {
        format!("{BEGIN} {} SELECT coalesce(({}), ''); {END}", self.settings, self.text)
    }

    pub fn for_copy(&self, options: &str) -> String {
        format!("{BEGIN} {} COPY ({}) TO STDOUT{options}; {END}", self.settings, self.rows())
    }

    fn rows(&self) -> String {
        if self.empties_path_late {
            search_path::emptied_after(&self.text)
        } else {
            self.text.clone()
        }
    }
}

impl Session for Client {
    fn values(&mut self, queries: &[Query]) -> Result<Vec<String>> {
        self.texts(&queries.iter().map(Query::for_value).collect::<String>())
    }

    fn lines(&mut self, query: &Query, consume: ByteWriter<'_>) -> Result<()> {
        self.transaction(|sql| {
            sql.execute(&format!("{BEGIN} {}", query.settings))?;
            sql.copy_out(&query.rows(), consume)?;
            sql.execute(END)
        })
    }
}

/// The rows of one table on one server.
pub struct Scan {
    pub oid: Oid,
    pub name: Name,
    /// What follows FROM. There are several only if a query on the root would reach another database.
    members: Vec<String>,
    is_partitioned: bool,
    condition: String,
    /// A user's condition needs the role's `search_path`, and some column's text may depend on the path.
    empties_path_late: bool,
    pub key: Vec<String>,
    /// Known after [`measure`].
    pub layout: Layout,
}

/// See `sql/source/layout.sql`.
#[derive(Clone, Default, Deserialize)]
pub struct Layout {
    /// The table, or those of its partitions that hold rows, and the blocks in each.
    leaves: Vec<Oid>,
    blocks: Vec<u32>,
    files: String,
    /// With the values that are stored out of line.
    pub bytes: u64,
    /// An estimate.
    pub rows: u64,
    /// Whether a query may name `ctid` and `tableoid`.
    has_addresses: bool,
    /// The types of the key's columns, if an index can serve ranges of the key.
    pub key_types: Option<Vec<Oid>>,
}

impl Scan {
    pub fn new(oid: Oid, name: &Name, is_partitioned: bool, key: Vec<String>) -> Self {
        let only = if is_partitioned { "" } else { "ONLY " };
        Scan {
            oid,
            name: name.clone(),
            members: vec![format!("{only}{}", name.sql())],
            is_partitioned,
            condition: search_path::EMPTY_FOR_ROWS.to_owned(),
            empties_path_late: false,
            key,
            layout: Layout::default(),
        }
    }

    /// The rows that the stream would carry: within the row filter, and none of an inheritance child
    /// or a foreign partition. The functions in a user's `condition` need the role's `search_path`
    /// until the last row has been found.
    pub fn published(table: &Definition, condition: Option<&str>) -> Self {
        let mut scan = Scan::new(table.oid, &table.name, table.partitions.is_some(), table.key());
        let filter = table.row_filter.as_deref().unwrap_or("true");
        scan.condition = format!("({filter}) AND {}", condition.unwrap_or(&scan.condition));
        let mut columns = table.columns.iter();
        scan.empties_path_late = condition.is_some()
            && columns.any(|it| Type::from_oid(it.type_oid).is_none() || it.names_objects());
        if table.parts.iter().any(|part| part.is_foreign) {
            let local = table.parts.iter().filter(|it| it.file != 0).flat_map(|it| &it.name);
            let alias = quote::identifier(&table.name.table);
            let members = [&table.name].into_iter().chain(local);
            scan.members = members.map(|name| format!("ONLY {} {alias}", name.sql())).collect();
        }
        scan
    }

    /// `SELECT list` from the rows in `range`.
    pub fn select(&self, list: &str, range: &Range) -> Query {
        self.select_where(list, range, "true")
    }

    /// As [`Self::select`], in the order of the very operators that bound a range of keys.
    pub fn select_in_order(&self, list: &str, range: &Range) -> Query {
        let order = Vec::from_iter(self.key.iter().map(|it| quote::identifier(it) + " USING <"));
        self.select(list, range).within(|rows| format!("{rows} ORDER BY {}", order.join(", ")))
    }

    pub fn select_where(&self, list: &str, range: &Range, condition: &str) -> Query {
        // Even an old snapshot would see the rows of a table that has been attached since.
        let fence = if self.is_partitioned && self.layout.has_addresses {
            format!(" AND tableoid = ANY ({})", quote::array(&self.layout.leaves))
        } else {
            String::new()
        };
        let conditions =
            format!("{}{fence} AND {} AND {condition}", self.condition, range.condition(&self.key));
        let selects =
            self.members.iter().map(|it| format!("SELECT {list} FROM {it} WHERE {conditions}"));
        // With no statistics, the planner might read the whole table for each range.
        let by_index =
            if let Range::Keys { .. } = range { "SET LOCAL enable_seqscan = off;" } else { "" };
        Query {
            table: Some(self.name.clone()),
            settings: format!("{}{by_index}", search_path::OWN),
            text: Vec::from_iter(selects).join(" UNION ALL "),
            empties_path_late: self.empties_path_late,
        }
    }

    pub fn has_key_ranges(&self) -> bool {
        self.layout.key_types.is_some() && self.members.len() == 1
    }

    /// Whether the key's order depends on a collation, and so may be another on another server.
    pub fn has_text_key(&self) -> bool {
        const TEXT_TYPES: [Oid; 2] = [25, 1042];
        self.layout.key_types.iter().flatten().any(|kind| TEXT_TYPES.contains(kind))
    }

    /// The range of about `bytes` that follows `before`. Blocks are the quickest to read. With neither
    /// blocks nor keys to go by, the table is one chunk.
    pub fn next_range(
        &self,
        session: &mut dyn Session,
        before: Option<&Range>,
        bytes: u64,
    ) -> Result<Range> {
        match before {
            Some(Range::Blocks { end: Some(end), .. }) => Ok(self.next_blocks(*end, bytes)),
            Some(Range::Keys { through, .. }) => self.next_keys(session, through.clone(), bytes),
            _ if self.layout.bytes <= bytes => Ok(Range::All),
            _ if self.layout.has_addresses => Ok(self.next_blocks(0, bytes)),
            _ if self.has_key_ranges() => self.next_keys(session, None, bytes),
            _ => Ok(Range::All),
        }
    }

    pub fn all_ranges(&self, session: &mut dyn Session) -> Result<Vec<Range>> {
        let mut ranges = Vec::new();
        while !ranges.last().is_some_and(Range::is_last) {
            ranges.push(self.next_range(session, ranges.last(), MOST_BYTES)?);
        }
        Ok(ranges)
    }

    fn next_blocks(&self, start: u32, bytes: u64) -> Range {
        let Layout { blocks, bytes: all_bytes, .. } = &self.layout;
        let all_blocks: u64 = blocks.iter().copied().map(u64::from).sum();
        let partitions = blocks.iter().filter(|&&size| size > start).count().max(1) as u64;
        let count = (bytes * all_blocks / all_bytes.max(&1) / partitions).max(1);
        let end = u32::try_from(u64::from(start) + count).ok();
        Range::Blocks { start, end: end.filter(|end| blocks.iter().any(|size| size > end)) }
    }

    pub fn next_keys(
        &self,
        session: &mut dyn Session,
        after: Option<Key>,
        bytes: u64,
    ) -> Result<Range> {
        self.next_rows(session, after, self.rows_in(bytes))
    }

    /// About how many rows take up this much of the table's files.
    pub fn rows_in(&self, bytes: u64) -> u64 {
        (bytes * self.layout.rows / self.layout.bytes.max(1)).clamp(1, MOST_ROWS)
    }

    /// The range of the next `rows` keys.
    pub fn next_rows(
        &self,
        session: &mut dyn Session,
        after: Option<Key>,
        rows: u64,
    ) -> Result<Range> {
        let columns = quote::identifiers(&self.key);
        let rest = Range::Keys { after: after.clone(), through: None };
        let last_key = self.select_in_order(&columns, &rest).within(|rest| {
            let texts = self.key.iter().map(|name| quote::identifier(name) + "::pg_catalog.text");
            format!(
                "SELECT pg_catalog.to_json(ARRAY[{}])::pg_catalog.text \
                 FROM ({rest} OFFSET {} LIMIT 1) last_row",
                Vec::from_iter(texts).join(", "),
                rows - 1
            )
        });
        Ok(Range::Keys { after, through: parse(&session.value_of(last_key)?)? })
    }
}

/// How large the next chunk of a table is to be. Neither a file's size nor the statistics say how long
/// a chunk will take, or how much text it has.
pub struct Stride(pub u64);

impl Default for Stride {
    fn default() -> Self {
        Stride(MOST_BYTES / 16)
    }
}

impl Stride {
    /// The last chunk has taken this long, and has given this many bytes.
    pub fn adapt(&mut self, took: Duration, bytes: u64) {
        const LONGEST: Duration = Duration::from_millis(500);
        let fullness = took.div_duration_f64(LONGEST).max(bytes as f64 / MOST_BYTES as f64);
        self.0 = ((self.0 as f64 / fullness.max(0.25)) as u64).clamp(1 << 10, MOST_BYTES);
    }
}

/// Reads each table's layout.
pub fn measure<'a>(
    session: &mut dyn Session,
    scans: impl Iterator<Item = &'a mut Scan>,
) -> Result<()> {
    for some in Vec::from_iter(scans).chunks_mut(MOST_TABLES) {
        let tables = Vec::from_iter(some.iter().map(|it| json!({"oid": it.oid, "key": it.key})));
        let tables = quote::literal(&json!(tables).to_string());
        let query = format!(include_str!("../../sql/source/layout.sql"), tables = tables);
        let mut layouts: HashMap<Oid, Layout> =
            parse(&session.value_of(Query::of_catalog(query))?)?;
        for scan in some {
            scan.layout = layouts.remove(&scan.oid).ok_or_else(|| was_altered(&scan.name))?;
        }
    }
    Ok(())
}

/// For each table, whether what was read of it so far may be wrong. Only a new column or partition
/// leaves an old snapshot readable.
pub fn altered(session: &mut dyn Session, scans: &[&Scan]) -> Result<Vec<bool>> {
    let unfenced = scans.iter().filter(|scan| scan.is_partitioned && !scan.layout.has_addresses);
    let query = format!(
        include_str!("../../sql/source/present_files.sql"),
        tables = quote::array(scans.iter().map(|scan| scan.oid)),
        unfenced = quote::array(unfenced.map(|scan| scan.oid)),
    );
    let files: HashMap<Oid, String> = parse(&session.value_of(Query::of_catalog(query))?)?;
    Ok(scans.iter().map(|scan| files.get(&scan.oid) != Some(&scan.layout.files)).collect())
}

pub fn require_unaltered(session: &mut dyn Session, scans: &[&Scan]) -> Result<()> {
    let first = scans.iter().zip(altered(session, scans)?).find(|(_, is_altered)| *is_altered);
    first.map_or(Ok(()), |(scan, _)| Err(was_altered(&scan.name)))
}

/// Whether a query has failed as it would after a rename or a drop.
pub fn is_missing_name(error: &Error) -> bool {
    matches!(error.sqlstate(), Some(&SqlState::UNDEFINED_TABLE | &SqlState::UNDEFINED_COLUMN))
}

/// Makes the error `Busy` if a name that the catalog gave has gone since.
pub fn blame_migration(error: Error) -> Error {
    if is_missing_name(&error) { error.with_kind(Kind::Busy) } else { error }
}

pub fn was_altered(table: &Name) -> Error {
    Error::new(Kind::Busy, format!("{table} was altered while it was being read"))
}

fn parse<T: DeserializeOwned + Default>(json: &str) -> Result<T> {
    if json.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_str(json)
        .map_err(|error| Error::fatal(format!("cannot read an answer: {error}")))
}
