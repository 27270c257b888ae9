//! Tables with every kind of key, the damage that tests do to their copies, and what `verify` says of it.
//!
//! A block holds one row, so a few hundred rows make several chunks.

use super::Pair;
use crate::support::{Db, Done};

/// In the order of `verify`'s report.
pub const TABLES: [&str; 7] =
    ["by_enum", "by_label", "by_name", "by_number", "by_two", "keyless", "parted"];

/// The ids are 1 to this. `keyless` holds each row three times, which makes two chunks of blocks.
pub const ROWS: i64 = 360;

/// Under a linguistic collation, the names are in quite another order than under "C". Of the labels,
/// only a few move.
pub const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');
    CREATE TABLE shape (id int NOT NULL, name text NOT NULL, label text NOT NULL, mood mood NOT NULL,
                        shelf int2 NOT NULL, code uuid NOT NULL, n int, pad text);
    CREATE FUNCTION row_of(id int) RETURNS shape LANGUAGE sql AS $$ SELECT id,
        (ARRAY['a', 'Y', 'Z', 'é'])[abs(id) % 4 + 1] || id,
        CASE WHEN id % 50 = 1 THEN 'Z' ELSE 'k' END || lpad(id::text, 6, '0'),
        (enum_range(NULL::mood))[abs(id) % 3 + 1], (id % 7)::int2, md5(id::text)::uuid, 0,
        rpad('', 400, md5(id::text)) $$;
    CREATE TABLE by_enum (LIKE shape, PRIMARY KEY (mood, id)) WITH (fillfactor = 10);
    CREATE TABLE by_label (LIKE shape, PRIMARY KEY (label)) WITH (fillfactor = 10);
    CREATE TABLE by_name (LIKE shape, PRIMARY KEY (name)) WITH (fillfactor = 10);
    CREATE TABLE by_number (LIKE shape, PRIMARY KEY (id)) WITH (fillfactor = 10);
    CREATE TABLE by_two (LIKE shape, PRIMARY KEY (shelf, code)) WITH (fillfactor = 10);
    CREATE TABLE keyless (LIKE shape) WITH (fillfactor = 10);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE parted (LIKE shape, PRIMARY KEY (id)) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (150) WITH (fillfactor = 10);
    CREATE TABLE high PARTITION OF parted FOR VALUES FROM (150) TO (1000000) WITH (fillfactor = 10)";

/// The statements that give the source's tables their rows.
pub fn rows() -> String {
    let fill = |table: &&str| {
        let copies = if *table == "keyless" { 3 } else { 1 };
        format!(
            "INSERT INTO {table} SELECT made.*
             FROM generate_series(1, {copies}) copy, generate_series(1, {ROWS}) i, row_of(i) made;"
        )
    };
    TABLES.iter().map(fill).collect::<String>() + "ANALYZE"
}

/// A table's name, and its counts of missing, extra and changed rows.
pub type Finding = (String, [usize; 3]);

/// What `verify` has printed of the tables that differ.
pub fn reported(done: &Done) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for line in done.stdout.lines() {
        if let Some((table, _)) = line.split_once(" differs: ") {
            findings.push((table.trim_start_matches("public.").into(), [0; 3]));
        }
        let kinds = [" missing from the copy: ", " only in the copy: ", " with other values: "];
        if let Some(kind) = kinds.iter().position(|kind| line.contains(kind)) {
            let count = line.split_whitespace().next().unwrap().replace(',', "");
            findings.last_mut().unwrap().1[kind] = count.parse().unwrap();
        }
    }
    findings
}

/// The ids of one table's damaged rows. No id is in two lists.
#[derive(Debug, Default)]
pub struct Damage {
    pub table: &'static str,
    pub missing: Vec<i64>,
    /// In `keyless`, these may also be rows that exist.
    pub extra: Vec<i64>,
    pub changed: Vec<i64>,
}

impl Damage {
    /// Of equal rows, only one is touched.
    pub fn inflict(&self, copy: &Db) {
        let Self { table, missing, extra, changed } = self;
        let one_of_each = |ids: &[i64]| {
            format!(
                "(id, ctid) IN (SELECT id, min(ctid) FROM {table}
                                WHERE id = ANY (ARRAY{ids:?}::int[]) GROUP BY id)"
            )
        };
        copy.sql(&format!(
            "DELETE FROM {table} WHERE {}; UPDATE {table} SET n = -1 WHERE {};
             INSERT INTO {table} SELECT made.* FROM unnest(ARRAY{extra:?}::int[]) i, row_of(i) made",
            one_of_each(missing),
            one_of_each(changed)
        ));
    }

    /// With no key, a changed row is one that is missing and one that is extra.
    pub fn finding(&self) -> Option<Finding> {
        let [missing, extra, changed] = [&self.missing, &self.extra, &self.changed].map(Vec::len);
        let counts = match self.table {
            "keyless" => [missing + changed, extra + changed, 0],
            _ => [missing, extra, changed],
        };
        (counts != [0; 3]).then(|| (self.table.into(), counts))
    }

    /// The rows that a repair has to write.
    pub fn to_write(&self) -> Vec<i64> {
        let mut ids = [&self.missing[..], &self.changed].concat();
        ids.sort_unstable();
        ids
    }
}

impl Pair {
    /// `verify` must find exactly this damage, and a repair must write exactly its rows.
    #[track_caller]
    pub(super) fn finds_and_mends(&self, damages: &[Damage]) {
        damages.iter().for_each(|damage| damage.inflict(&self.target));
        let findings = Vec::from_iter(damages.iter().filter_map(Damage::finding));
        assert_eq!(reported(&self.rig.run(&["verify"]).exits(1)), findings);
        let tables = Vec::from_iter(damages.iter().map(|damage| damage.table));
        let written = self.written_by(&tables, || self.rig.ok(&["verify", "--repair"]));
        assert_eq!(written, Vec::from_iter(damages.iter().map(Damage::to_write)));
        self.assert_equal(&tables);
    }
}
