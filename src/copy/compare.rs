//! Compares a table of the copy with a snapshot of the source, in flat memory and with no sorting.
//!
//! Rows fall into buckets by the hash of their key. The source adds each row's hash to its bucket
//! and the copy subtracts it, so equal tables leave all zeros. If some are not zero, a second
//! reading keeps the keys of those buckets alone, as many as fit, to say which rows differ.

use std::collections::HashMap;

use super::table::TargetTable;
use super::target::Target;
use crate::error::Result;
use crate::model::comparison::{Comparison, Rows};
use crate::model::definition::Definition;
use crate::model::table::Table;
use crate::model::transaction::Snapshot;
use crate::pg::quote;
use crate::pg::search_path::EMPTY_FOR_ROWS;
use crate::protocol::copy_text;
use crate::runtime::digest::digest;
use crate::runtime::shutdown;

const BUCKETS: usize = 1 << 16;
const MOST_KEYS: u64 = 20_000;
const LONGEST_KEY: usize = 60;
const EXAMPLES: usize = 5;

/// The source's rows less the copy's.
#[derive(Clone, Copy, Default, PartialEq)]
struct Balance {
    rows: i64,
    hashes: u64,
}

impl Balance {
    fn add(&mut self, sign: i64, row: &[u8]) {
        self.rows += sign;
        self.hashes = self.hashes.wrapping_add(digest(row).wrapping_mul(sign as u64));
    }
}

impl Target {
    pub(super) fn compare(
        &mut self,
        snapshot: &Snapshot,
        definition: &Definition,
        table: &Table,
        existing: &TargetTable,
    ) -> Result<Comparison> {
        let keyless = !table.columns.iter().any(|column| column.key);
        let key_columns = || table.columns.iter().map(|column| column.key || keyless);
        let key_of = |row: &[u8]| {
            let fields = copy_text::fields(row).zip(key_columns()).filter(|(_, is_key)| *is_key);
            fields.map(|(field, _)| field).collect::<Vec<_>>().join(&b'\t')
        };
        let bucket_of = |key: &[u8]| digest(key) as usize % BUCKETS;

        let mut buckets = vec![Balance::default(); BUCKETS];
        let mut sizes = vec![0_u32; BUCKETS];
        let mut source_rows = 0;
        let mut copy_rows = 0;
        self.read_both(snapshot, definition, existing, |sign, row| {
            let bucket = bucket_of(&key_of(row));
            buckets[bucket].add(sign, row);
            sizes[bucket] = sizes[bucket].saturating_add(1);
            *(if sign > 0 { &mut source_rows } else { &mut copy_rows }) += 1;
        })?;

        let mut chosen = vec![false; BUCKETS];
        let mut room = 2 * MOST_KEYS;
        let mut exhaustive = true;
        for bucket in (0..BUCKETS).filter(|&bucket| buckets[bucket] != Balance::default()) {
            chosen[bucket] = room > 0;
            exhaustive &= room > 0;
            room = room.saturating_sub(sizes[bucket].into());
        }
        drop((buckets, sizes));
        let equal = !chosen.contains(&true);
        let mut keys = HashMap::new();
        if !equal {
            self.read_both(snapshot, definition, existing, |sign, row| {
                let key = key_of(row);
                if chosen[bucket_of(&key)] {
                    keys.entry(digest(&key))
                        .or_insert_with(|| (Balance::default(), readable(&key)))
                        .0
                        .add(sign, row);
                }
            })?;
        }

        let mut differing: Vec<_> =
            keys.into_values().filter(|(balance, _)| *balance != Balance::default()).collect();
        differing.sort_by(|(_, a), (_, b)| (a.len(), a).cmp(&(b.len(), b)));
        let [mut missing, mut extra, mut changed] = [(); 3].map(|()| Rows::default());
        for (balance, key) in differing {
            let rows = match balance.rows {
                1.. => &mut missing,
                0 => &mut changed,
                _ => &mut extra,
            };
            rows.count += balance.rows.unsigned_abs().max(1);
            rows.examples.extend((rows.examples.len() < EXAMPLES).then_some(key));
        }
        let key = table
            .columns
            .iter()
            .filter(|column| column.key || keyless)
            .map(|column| column.name.clone());
        Ok(Comparison {
            name: table.name.clone(),
            source_rows,
            copy_rows,
            equal,
            key: key.collect(),
            missing,
            extra,
            changed,
            exhaustive,
        })
    }

    /// Visits the source's rows with +1, then the copy's with -1.
    fn read_both(
        &mut self,
        snapshot: &Snapshot,
        table: &Definition,
        existing: &TargetTable,
        mut visit: impl FnMut(i64, &[u8]),
    ) -> Result<()> {
        let columns = quote::identifiers(table.columns.iter().map(|column| &column.name));
        let query = format!("SELECT {columns} FROM {} WHERE {EMPTY_FOR_ROWS}", existing.rows());
        let mut side = |sign: i64, row: &[u8]| {
            visit(sign, row);
            shutdown::check()
        };
        snapshot.read(table, &mut |row| side(1, row))?;
        self.sql.with_own_search_path(|sql| {
            sql.without_statement_timeout(|sql| sql.copy_out(&query, &mut |row| side(-1, row)))
        })
    }
}

fn readable(key: &[u8]) -> String {
    let text = String::from_utf8_lossy(&key[..key.len().min(LONGEST_KEY)]);
    let fields = text.split('\t').map(|field| if field == "\\N" { "null" } else { field });
    fields.collect::<Vec<_>>().join(", ") + if key.len() > LONGEST_KEY { "…" } else { "" }
}
