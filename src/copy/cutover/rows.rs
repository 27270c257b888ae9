//! Finds the rows that the stream never carried: those of unpublished and unlogged tables, those
//! behind a row filter or a column list, and large objects.
//!
//! They are compared, not merely listed, so that a cutover passes once they were copied by hand.

use postgres::Row;

use super::item::{Item, Mode, Waivers, refused};
use crate::copy::record::is_own_table;
use crate::error::Result;
use crate::model::comparison::Exception;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::{quote, search_path};
use crate::runtime::shutdown;
use crate::runtime::units::count;

const LARGE_OBJECTS: &str = "pg_largeobject_metadata";
const WAIVED_OBJECTS: &str = "large objects";
const NO_TRIGGERS: &str = "SET session_replication_role = replica;";

pub struct OtherData<'a> {
    pub publication: &'a str,
    /// The source's and the target's, for the commands that are printed.
    pub urls: [String; 2],
    pub except: &'a [Exception],
    pub waivers: &'a mut Waivers,
    pub mode: Mode,
    /// Gains the source's digest of all that is compared.
    pub digests: &'a mut Vec<Digest>,
}

#[derive(Clone)]
pub struct Digest {
    /// What it is of, for a message.
    subject: String,
    query: String,
    value: Result<(u64, String), String>,
}

impl OtherData<'_> {
    pub fn compare(mut self, source: &mut Client, target: &mut Client) -> Result<Item> {
        let mut faults = Vec::new();
        let query = include_str!("../../../sql/copy/cutover/unpublished.sql");
        for row in source.query(query, &[&self.publication])? {
            faults.extend(self.compare_table(source, target, &row)?);
        }
        if !self.waivers.accept(WAIVED_OBJECTS) {
            faults.extend(self.compare_large_objects(source, target)?);
        }
        Ok(Item::judge("other data", faults, "none is missing".into(), "some was never copied"))
    }

    fn compare_table(
        &mut self,
        source: &mut Client,
        target: &mut Client,
        row: &Row,
    ) -> Result<Vec<String>> {
        let name = Name { schema: field(row, "schema")?, table: field(row, "name")? };
        let root = Name { schema: field(row, "root_schema")?, table: field(row, "root_name")? };
        let is_excepted = |column| {
            self.except.iter().any(|it| it.names(&name, column) || it.names(&root, column))
        };
        if is_own_table(&name) || is_excepted(None) {
            return Ok(Vec::new());
        }
        let why: String = field(row, "why")?;
        let is_published: bool = field(row, "published")?;
        let columns: Vec<String> = field(row, "columns")?;
        let columns =
            quote::identifiers(columns.iter().filter(|column| !is_excepted(Some(column))));
        let rows = format!("ONLY {}", name.sql());
        let difference = if is_published && self.mode != Mode::Stopped {
            Some("what that leaves out cannot be compared under writes".to_owned())
        } else {
            self.difference(
                Digest::read(source, name.to_string(), &columns, &rows)?,
                target,
                "row",
            )?
        };
        let Some(difference) = difference else {
            log::debug!("{name} {why}, and is the same on both sides");
            return Ok(Vec::new());
        };
        let table = quote::shell_word(&name.to_string());
        let fix = if is_published {
            "  to mend it: publish all its rows and columns, which resyncs it, and which sends them \
             to every other reader of the publication too".into()
        } else {
            let empty = format!("{NO_TRIGGERS} DELETE FROM {rows}");
            format!("  to copy it: {}", self.pipe(target, &format!("--table {table}"), &empty)?)
        };
        Ok(vec![
            format!("{name} {why}: {difference}"),
            fix,
            format!("  to do without: --verify-except {table}"),
        ])
    }

    fn compare_large_objects(
        &mut self,
        source: &mut Client,
        target: &mut Client,
    ) -> Result<Vec<String>> {
        // Their contents are read only if there are as many on both sides.
        for columns in ["oid", "oid, sha256(lo_get(oid))"] {
            let digest = Digest::read(source, "a large object".into(), columns, LARGE_OBJECTS)?;
            let is_empty = matches!(digest.value, Ok((0, _)));
            if let Some(difference) = self.difference(digest, target, "object")? {
                let unlink = format!("SELECT count(lo_unlink(oid)) FROM {LARGE_OBJECTS}");
                return Ok(vec![
                    format!("large objects are not streamed: {difference}"),
                    format!(
                        "  to copy them: {}",
                        self.pipe(target, "--blobs --exclude-table '*.*'", &unlink)?
                    ),
                    Waivers::advice(WAIVED_OBJECTS),
                ]);
            }
            if is_empty {
                break;
            }
        }
        Ok(Vec::new())
    }

    /// The command that runs `first` in the target, and then restores `what` there.
    fn pipe(&self, target: &mut Client, what: &str, first: &str) -> Result<String> {
        let [from, to, first] = [&self.urls[0], &self.urls[1], first].map(quote::shell_word);
        // pg_dump sets this since Postgres 17, and an older server refuses it.
        let is_older =
            target.value("SELECT current_setting('transaction_timeout', true) IS NULL", &[])?;
        let filter = if is_older { " | sed '1,20{/^SET transaction_timeout/d;}'" } else { "" };
        Ok(format!(
            "pg_dump --data-only {what} {from}{filter} | psql -1 -v ON_ERROR_STOP=1 -c {first} -f - {to}"
        ))
    }

    fn difference(
        &mut self,
        source: Digest,
        target: &mut Client,
        noun: &str,
    ) -> Result<Option<String>> {
        let difference = match (&source.value, &evaluate(target, &source.query)?) {
            (Ok(in_source), Ok(in_mirror)) if in_source == in_mirror => None,
            (Ok((source_rows, _)), Ok((mirror_rows, _))) if source_rows == mirror_rows => {
                Some("the values differ".into())
            }
            (Ok((source_rows, _)), Ok((mirror_rows, _))) => Some(format!(
                "{} in the source, {mirror_rows} in the mirror",
                count(*source_rows, noun)
            )),
            (Err(cause), _) => Some(format!("in the source, {cause}")),
            (_, Err(cause)) => Some(format!("in the mirror, {cause}")),
        };
        self.digests.push(source);
        Ok(difference)
    }
}

impl Digest {
    fn read(source: &mut Client, subject: String, columns: &str, rows: &str) -> Result<Self> {
        shutdown::check()?;
        let query = format!(
            include_str!("../../../sql/copy/cutover/rows_digest.sql"),
            columns = columns,
            rows = rows,
            empty_path = search_path::EMPTY_FOR_ROWS
        );
        Ok(Digest { value: evaluate(source, &query)?, subject, query })
    }

    /// Says so if the source no longer gives this digest.
    pub fn change(&self, source: &mut Client) -> Result<Option<String>> {
        let now = evaluate(source, &self.query)?;
        Ok((now.is_ok() && now != self.value).then(|| format!("{} was written to", self.subject)))
    }
}

/// Gives the number of rows and their hash, or why the server refuses to.
fn evaluate(sql: &mut Client, query: &str) -> Result<Result<(u64, String), String>> {
    refused(sql.with_own_search_path(|sql| sql.row(query, &[])).and_then(|row| {
        Ok((field::<i64>(&row, "rows")?.unsigned_abs(), field::<String>(&row, "hash")?))
    }))
}
