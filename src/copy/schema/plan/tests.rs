//! Each case starts from a table `t (id int, a text)` that is loaded, and changes something.

use serde_json::json;

use super::*;
use crate::copy::record::TableState;
use crate::copy::table::TargetTable;
use crate::error::{Error, SqlState};
use crate::model::definition::{ColumnDefinition, Partition};

struct Case {
    source: Definition,
    entry: Option<TableRecord>,
    target: Option<TargetTable>,
    occupied: bool,
    gap: Option<&'static str>,
    fork: Option<Lsn>,
    unseen: Vec<Oid>,
    resync: WantedTables,
    /// The target refuses every script.
    refuses: bool,
    refused_row: Option<RefusedRow>,
}

impl Case {
    fn loaded() -> Self {
        let column = |number: i16, name: &str, type_oid: u32, type_name: &str| {
            json!({
                "number": number, "name": name, "version": "1", "type_oid": type_oid,
                "type_modifier": -1, "type_name": type_name, "bare_type": type_name,
                "not_null": false, "generated": false, "always_identity": false,
                "has_default": false, "has_dependents": false,
            })
        };
        // It has the fields of both catalogs.
        let table = json!({
            "oid": 7, "schema": "public", "table": "t", "file": 7, "membership": "1",
            "columns": [column(1, "id", 23, "integer"), column(2, "a", 25, "text")],
            "primary_key": ["id"], "primary_key_deferrable": false,
            "identity": ["id"], "identity_full": false,
            "last_number": 2, "inherits": false, "partitioned": false, "size": 0, "keys": [], "referrers": [],
            "defers": false, "fires_usually": false, "fires_on_replicas": false,
        });
        let source: Definition = serde_json::from_value(table.clone()).unwrap();
        let entry = TableRecord {
            state: TableState::Loaded,
            copy_oid: Some(7),
            definition: Some(Arc::new(source.clone())),
            ..TableRecord::new("ours")
        };
        Case {
            source,
            entry: Some(entry),
            target: serde_json::from_value(table).ok(),
            occupied: true,
            gap: None,
            fork: None,
            unseen: Vec::new(),
            resync: WantedTables::Nothing,
            refuses: false,
            refused_row: None,
        }
    }

    fn entry(&mut self) -> &mut TableRecord {
        self.entry.as_mut().unwrap()
    }

    fn loaded_definition(&mut self) -> &mut Definition {
        Arc::make_mut(self.entry().definition.as_mut().unwrap())
    }

    fn target(&mut self) -> &mut TargetTable {
        self.target.as_mut().unwrap()
    }

    fn add(&mut self, name: &str, missing: Option<&str>) -> &mut ColumnDefinition {
        self.source.last_number += 1;
        self.source.columns.push(ColumnDefinition {
            number: self.source.last_number,
            name: name.into(),
            type_oid: 23,
            type_name: "integer".into(),
            has_missing: missing.is_some(),
            missing: missing.map(str::to_owned),
            ..ColumnDefinition::default()
        });
        self.source.columns.last_mut().unwrap()
    }

    /// Changes the column `a`, as any ALTER does.
    fn altered(&mut self) -> &mut ColumnDefinition {
        self.source.columns[1].version = "2".into();
        &mut self.source.columns[1]
    }

    /// Gives the table a partition that it had when it was loaded, and one that it had not.
    fn partitioned(&mut self) -> &mut Vec<Partition> {
        let part = |oid| Partition {
            oid,
            name: None,
            file: oid,
            is_foreign: false,
            attachment: "1".into(),
            never_attached: true,
            blank: false,
        };
        let loaded = self.loaded_definition();
        loaded.partitions = Some("one".into());
        loaded.parts = vec![part(20)];
        self.source.partitions = Some("two".into());
        self.source.parts = vec![part(20), part(21)];
        &mut self.source.parts
    }

    fn refuse_row(&mut self, sqlstate: SqlState, drop_rule: Option<&str>) {
        self.refused_row = Some(RefusedRow {
            table: self.source.name.clone(),
            error: Error::rejected("no").with_sqlstate(sqlstate),
            amid_migration: false,
            drop_rule: drop_rule.map(str::to_owned),
        });
    }

    /// What the first step does: the script that it runs, or else the table's new state.
    fn outcome(self) -> String {
        let name = Case::loaded().source.name;
        let mut record = CopyRecord::unread("ours".into());
        record.position = Some((1, Lsn(100)));
        record.tables.extend(self.entry.map(|entry| (name.clone(), entry)));
        let outdated = tables::outdated_at_start(&record, self.gap, self.fork);
        if let [(_, entry)] = &outdated[..] {
            return format!("{:?}", entry.state);
        }
        let tables = vec![Arc::new(self.source)];
        let look = Look { tables, seen_at: Lsn(200), unseen: self.unseen, ..Look::default() };
        let mut target = TargetCatalog::default();
        target.tables.extend(self.target.map(|table| (name.clone(), table)));
        target.facts.occupied.extend(self.occupied.then_some(name));
        target.facts.schemas.insert("public".into());
        let mut refused_scripts = HashMap::new();
        loop {
            let planned = plan(&PlanInput {
                look: &look,
                record: &record,
                target: &target,
                position: Lsn(100),
                new_columns: &NewColumns::default(),
                busy: &Busy::default(),
                requested: &self.resync,
                takes_over: &[],
                refused_scripts: &refused_scripts,
                refused_row: self.refused_row.as_ref(),
                objects: None,
                hints: &Hints::default(),
            });
            return match planned.as_ref().map(|plan| &plan.steps[..]) {
                Ok([]) => String::new(),
                Ok([Step::Resync(resyncs), ..]) => format!("{:?}", resyncs[0].record.state),
                Ok([Step::Now(alterations), ..]) => match &alterations[0] {
                    Alteration { script, notes, .. } if script.is_empty() => match &notes[0] {
                        Note::Table(_, entry) => format!("{:?}", entry.state),
                        _ => panic!("no table's record changes"),
                    },
                    Alteration { script, .. } if self.refuses => {
                        refused_scripts.insert(script.clone(), "no".into());
                        continue;
                    }
                    Alteration { script, .. } => script
                        .replace('"', "")
                        .replace("ALTER TABLE public.t ", "")
                        .replace(" COLUMN", ""),
                },
                Ok([Step::Load(_), ..]) => "Load".into(),
                Ok(_) => panic!("a mirror's step"),
                Err(error) => error.cause().to_owned(),
            };
        }
    }
}

/// What is changed, how, and the outcome.
type Row = (&'static str, fn(&mut Case), &'static str);

fn assert_outcomes(rows: &[Row]) {
    for (what, change, outcome) in rows {
        let mut case = Case::loaded();
        change(&mut case);
        assert_eq!(case.outcome(), *outcome, "{what}");
    }
}

#[test]
fn a_table_is_resynced_when_its_rows_may_have_changed_with_no_event() {
    assert_outcomes(&[
        ("nothing", |_| {}, ""),
        ("VACUUM FULL", |it| it.source.file = 8, "Loaded"),
        ("SET DEFAULT", |it| it.source.columns[1].version = "2".into(), "Loaded"),
        (
            "ALTER TYPE USING",
            |it| {
                it.source.file = 8;
                it.source.columns[1].version = "2".into();
            },
            "Stale",
        ),
        (
            "VACUUM FULL, or else SET UNLOGGED",
            |it| {
                it.source.file = 8;
                it.source.unlisted = Some(String::new());
            },
            "Stale",
        ),
        ("a commit that is not visible", |it| it.unseen = vec![7], "Stale"),
        ("a fork before its position", |it| it.fork = Some(Lsn(99)), "Stale"),
        ("a fork at its position", |it| it.fork = Some(Lsn(100)), ""),
        ("made anew", |it| it.source.oid = 8, "Stale"),
        ("another key", |it| it.source.primary_key = vec!["a".into()], "Stale"),
        ("a row filter", |it| it.source.row_filter = Some("id > 0".into()), "Stale"),
        ("published again", |it| it.source.membership = "2".into(), "Stale"),
        ("a gap", |it| it.gap = Some("former"), "Stale"),
        ("snapshot", |it| it.resync = WantedTables::All, "Stale"),
    ]);
}

#[test]
fn only_rows_of_our_own_are_replaced_unless_the_table_is_named() {
    assert_outcomes(&[
        ("never loaded", |it| it.entry = None, "public.t holds rows that walstep did not load"),
        (
            "never loaded, empty",
            |it| {
                it.entry = None;
                it.occupied = false;
            },
            "New",
        ),
        (
            "never loaded, named",
            |it| {
                it.entry = None;
                it.resync = WantedTables::Named(vec![it.source.name.clone()]);
            },
            "Stale",
        ),
        ("theirs", |it| it.entry().stream = "x".into(), "public.t is fed by another stream, x"),
        (
            "ours before a gap",
            |it| {
                it.entry().stream = "former".into();
                it.gap = Some("former");
            },
            "Stale",
        ),
        ("dropped from the copy", |it| it.target = None, "New"),
        ("restored from a dump", |it| it.target().oid = 9, "Loaded"),
        (
            "made anew in the copy",
            |it| {
                it.target().oid = 9;
                it.occupied = false;
            },
            "Stale",
        ),
        ("a column dropped from the copy", |it| it.target().columns.truncate(1), "Stale"),
    ]);
}

#[test]
fn a_change_of_columns_is_followed_in_place_where_the_catalog_tells_every_value() {
    assert_outcomes(&[
        ("added", |it| _ = it.add("b", None), "ADD b integer DEFAULT NULL;ALTER b DROP DEFAULT;"),
        (
            "a default",
            |it| _ = it.add("b", Some("7")),
            "ADD b integer DEFAULT '7';ALTER b DROP DEFAULT;",
        ),
        ("a default that cannot be read", |it| it.add("b", None).has_missing = true, "Stale"),
        (
            "added, then rewritten",
            |it| {
                it.add("b", None);
                it.source.file = 8;
            },
            "Stale",
        ),
        (
            "added to a table of format 1",
            |it| {
                it.add("b", None);
                it.loaded_definition().last_number = 0;
            },
            "Stale",
        ),
        (
            "renamed",
            |it| it.altered().name = "b".into(),
            "RENAME a TO walstep_renaming_2;RENAME walstep_renaming_2 TO b;",
        ),
        (
            "dropped",
            |it| it.source.columns.truncate(1),
            "DROP a;ADD a text DEFAULT NULL;ALTER a DROP DEFAULT;",
        ),
        (
            "dropped, under an index",
            |it| {
                it.source.columns.truncate(1);
                it.target().columns[1].has_dependents = true;
            },
            "ALTER a DROP IDENTITY IF EXISTS;ALTER a DROP DEFAULT;ALTER a DROP NOT NULL;\
             UPDATE ONLY public.t SET a = NULL;",
        ),
        (
            "its name is given to another",
            |it| {
                it.source.columns.truncate(1);
                it.add("a", Some("7"));
            },
            "DROP a;ADD a integer DEFAULT '7';ALTER a DROP DEFAULT;",
        ),
        (
            "widened",
            |it| {
                it.altered().type_oid = 1043;
                it.altered().type_name = "character varying".into();
            },
            "ALTER a TYPE character varying;",
        ),
        ("another type with the same bytes", |it| it.altered().type_oid = 142, "Stale"),
    ]);
}

#[test]
fn only_a_partition_that_cannot_have_brought_rows_needs_no_resync() {
    assert_outcomes(&[
        ("created", |it| _ = it.partitioned(), "Loaded"),
        ("attached", |it| it.partitioned()[1].never_attached = false, "Stale"),
        (
            "attached, with no page",
            |it| {
                let part = &mut it.partitioned()[1];
                part.never_attached = false;
                part.blank = true;
            },
            "Loaded",
        ),
        ("created and truncated", |it| it.partitioned()[1].file = 30, "Stale"),
        ("one detached", |it| _ = it.partitioned().remove(0), "Stale"),
        ("one attached again", |it| it.partitioned()[0].attachment = "2".into(), "Stale"),
    ]);
}

#[test]
fn what_the_target_refuses_is_an_input_to_the_next_plan() {
    assert_outcomes(&[
        (
            "a migration",
            |it| {
                it.add("b", None);
                it.refuses = true;
            },
            "Stale",
        ),
        ("a row that matches several", |it| it.refuse_row(SqlState::TOO_MANY_ROWS, None), "Stale"),
        ("a key that someone else took", |it| it.refuse_row(SqlState::UNIQUE_VIOLATION, None), ""),
        ("a user's own check", |it| it.refuse_row(SqlState::CHECK_VIOLATION, Some("DROP")), ""),
    ]);
}

#[test]
fn a_table_is_renamed_before_all_else_and_loaded_last() {
    assert_outcomes(&[
        (
            "renamed and altered",
            |it| {
                it.source.name.table = "u".into();
                it.add("b", None);
            },
            "RENAME TO walstep_renaming_0;ALTER TABLE public.walstep_renaming_0 RENAME TO u;",
        ),
        ("stale", |it| it.entry().state = TableState::Stale, "Load"),
        (
            "with a foreign partition",
            |it| it.target().foreign_partition = Some(String::new()),
            "public.t has a foreign partition, through which walstep would write to another database",
        ),
    ]);
}
