//! Sends runs of changes to the copy, many statements to a round trip, and checks their counts.
//!
//! As a rule the server checks the counts, so that the last statements can travel with the COMMIT.
//! We check them where we look for the row to blame, and where a rule may rewrite the statement.
//!
//! Statements are prepared for one transaction, since the next may be in another session of a pool.
//! After an error the connection is closed amid the transaction, which makes a pooler discard it.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

use super::statement::{Form, Mapping};
use crate::copy::table::TargetTable;
use crate::copy::target::refusal;
use crate::error::{Error, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::copy_text;

/// What a COPY saves against an INSERT. It must win back its three round trips.
const SAVED_PER_ROW: Duration = Duration::from_micros(2);
const COPY_FROM_ROWS: usize = 64;
/// Near or far, this much is better not copied into a statement.
const COPY_FROM_BYTES: usize = 2 << 20;
/// What is sent together runs under one deadline, so its work is limited: in statements, and in the
/// bytes of tables that it may have to search.
const MOST_STATEMENTS: usize = 256;
const MOST_SEARCHED: u64 = 32 << 20;
const MOST_PREPARED: usize = 512;

/// Changes of one form, as lines of COPY text: first the lookup_columns, then the values.
pub struct Run {
    pub form: Form,
    pub text: Vec<u8>,
    pub rows: Vec<Range<usize>>,
    /// For updates, the place in `rows` of each key.
    pub places: HashMap<Vec<u8>, usize>,
}

pub struct Queue<'a> {
    sql: &'a mut Client,
    /// The statements that are prepared, each with its number.
    prepared: HashMap<String, usize>,
    text: String,
    /// For each statement, its table and the number of rows that we must see it touch.
    expected: Vec<(&'a Name, Option<u64>)>,
    searched: u64,
    seeks_blame: bool,
    last_table: Option<&'a Name>,
}

/// The statements that are left to go with the COMMIT.
pub struct Rest {
    script: String,
    last_table: Option<Name>,
}

impl Rest {
    pub fn commit(self, sql: &mut Client) -> Result<()> {
        sql.commit_after(&self.script).map_err(|error| match &self.last_table {
            Some(table) => refusal(error, table),
            None => error,
        })
    }
}

impl<'a> Queue<'a> {
    pub fn new(sql: &'a mut Client, seeks_blame: bool) -> Self {
        Queue {
            sql,
            prepared: HashMap::new(),
            text: String::new(),
            expected: Vec::new(),
            searched: 0,
            seeks_blame,
            last_table: None,
        }
    }

    pub fn add(&mut self, mapping: &Mapping<'a>, run: &Run) -> Result<()> {
        let name = &mapping.target.name;
        self.last_table = Some(name);
        let rows = run.rows.len();
        let is_worth_it =
            rows >= COPY_FROM_ROWS && SAVED_PER_ROW * rows as u32 > self.sql.round_trip * 3;
        if run.form == Form::Insert && (is_worth_it || run.text.len() >= COPY_FROM_BYTES) {
            self.send()?;
            let copied = self.sql.copy_in(&mapping.destination(), |write| write(&run.text));
            return copied.map(drop).map_err(|error| refusal(error, name));
        }
        // A trigger of the user's may well swallow an insert.
        let is_counted = run.form != Form::Insert;
        let we_check = self.seeks_blame || mapping.target.fires_on_replicas;
        let (statement, width) = mapping.statement(&run.form, is_counted && !we_check);
        let number = self.prepare(statement, name);
        let _cannot_fail = write!(self.text, "EXECUTE walstep_change_{number}");
        for (index, array) in arrays(run, width).iter().enumerate() {
            self.text.push(if index == 0 { '(' } else { ',' });
            quote::push_literal(&mut self.text, array);
        }
        self.text.push_str(if width == 0 { ";" } else { ");" });
        self.expected.push((name, (is_counted && we_check).then_some(rows as u64)));
        if is_counted && !mapping.keyed {
            self.searched += mapping.target.size.max(1 << 20);
        }
        let full = self.expected.len() >= MOST_STATEMENTS || self.searched >= MOST_SEARCHED;
        // A trigger can take any time, so its statement gets the deadline to itself.
        if full || mapping.target.fires_on_replicas { self.send() } else { Ok(()) }
    }

    /// Postgres refuses to truncate a table while checks on it are deferred, or without the tables
    /// that refer to it, which may not be ours. There, a DELETE does the same work.
    pub fn truncate(&mut self, tables: &[&'a TargetTable]) {
        let Some(first) = tables.first() else { return };
        let is_among = |oid: &u32| tables.iter().any(|target| target.oid == *oid);
        let allows =
            |target: &&TargetTable| !target.defers && target.referrers.iter().all(is_among);
        let rows = tables.iter().map(|target| target.rows());
        let statements: Vec<_> = match tables.iter().all(allows) {
            true => vec![format!("TRUNCATE {};", rows.collect::<Vec<_>>().join(", "))],
            false => rows.map(|rows| format!("DELETE FROM {rows};")).collect(),
        };
        self.expected.extend(statements.iter().map(|_| (&first.name, None)));
        self.text.extend(statements);
        self.last_table = Some(&first.name);
    }

    pub fn send(&mut self) -> Result<()> {
        let text = std::mem::take(&mut self.text);
        let expected = std::mem::take(&mut self.expected);
        let Some(&(last, _)) = expected.last() else { return Ok(()) };
        self.searched = 0;
        // To join the BEGIN, a large value would be copied once more.
        if text.len() > COPY_FROM_BYTES {
            self.sql.await_begin()?;
        }
        let counts = self.sql.counts(&text).map_err(|error| refusal(error, last))?;
        match expected
            .iter()
            .zip(counts)
            .find(|((_, rows), count)| rows.is_some_and(|rows| rows != *count))
        {
            Some(((_, rows), count)) if Some(count) > *rows => Err(Error::rejected(
                "several rows match what the source sends of the key; `walstep doctor` says how \
                 to tell them apart",
            )
            .with_sqlstate(SqlState::TOO_MANY_ROWS)),
            Some(((name, _), _)) => Err(Error::rejected("the row is not there")
                .fix(format!("To mend the table, run `{}`", name.repair_command()))),
            None => Ok(()),
        }
    }

    /// Sends the statements that must be answered before the COMMIT goes.
    pub fn finish(mut self) -> Result<Rest> {
        if self.seeks_blame {
            self.send()?;
        }
        let deallocations = self.deallocate();
        Ok(Rest { script: self.text + &deallocations, last_table: self.last_table.cloned() })
    }

    fn deallocate(&mut self) -> String {
        let numbers = self.prepared.drain().map(|(_, number)| number);
        numbers.map(|number| format!("DEALLOCATE walstep_change_{number};")).collect()
    }

    fn prepare(&mut self, statement: String, table: &'a Name) -> usize {
        if let Some(&number) = self.prepared.get(&statement) {
            return number;
        }
        if self.prepared.len() == MOST_PREPARED {
            let deallocations = self.deallocate();
            self.text.push_str(&deallocations);
            self.expected.extend([(table, None); MOST_PREPARED]);
        }
        let number = self.prepared.len();
        let _cannot_fail = write!(self.text, "PREPARE walstep_change_{number} AS {statement};");
        self.expected.push((table, None));
        self.prepared.insert(statement, number);
        number
    }
}

/// Turns the run's rows into the text of one array for each of its columns.
fn arrays(run: &Run, width: usize) -> Vec<Vec<u8>> {
    let mut arrays = vec![Vec::new(); width];
    let mut value = Vec::new();
    for (index, row) in run.rows.iter().enumerate() {
        for (array, field) in arrays.iter_mut().zip(copy_text::fields(&run.text[row.clone()])) {
            array.push(if index == 0 { b'{' } else { b',' });
            if field == b"\\N" {
                array.extend_from_slice(b"NULL");
                continue;
            }
            value.clear();
            copy_text::unescape(field, &mut value);
            array.push(b'"');
            for &byte in &value {
                if byte == b'"' || byte == b'\\' {
                    array.push(b'\\');
                }
                array.push(byte);
            }
            array.push(b'"');
        }
    }
    arrays.iter_mut().for_each(|array| array.push(b'}'));
    arrays
}
