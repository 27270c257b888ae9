//! Each case starts from a table `t (id int, a text)` that is loaded, and changes something.

use serde_json::json;

use super::*;

struct Case {
    source: Definition,
    entry: Option<Entry>,
    target: Option<TargetTable>,
    occupied: bool,
    gap: Option<&'static str>,
    reload: Reload,
}

impl Case {
    fn loaded() -> Self {
        let column = |number: i16, name: &str, type_oid: u32, type_name: &str| {
            json!({
                "number": number, "name": name, "version": "1", "type_oid": type_oid,
                "type_modifier": -1, "type_name": type_name, "bare_type": type_name,
                "not_null": false, "generated": false, "always_identity": false,
            })
        };
        // It has the fields of both catalogs.
        let table = json!({
            "oid": 7, "schema": "public", "table": "t", "file": 7, "membership": "1",
            "columns": [column(1, "id", 23, "integer"), column(2, "a", 25, "text")],
            "primary_key": ["id"], "primary_key_deferrable": false,
            "identity": ["id"], "identity_full": false,
            "partitioned": false, "size": 0, "keys": [], "referrers": [],
            "defers": false, "fires_usually": false, "fires_on_replicas": false,
        });
        let source: Definition = serde_json::from_value(table.clone()).unwrap();
        let entry = Entry {
            state: State::Loaded,
            copy_oid: Some(7),
            definition: Some(source.clone()),
            ..Entry::new("ours")
        };
        Case {
            source,
            entry: Some(entry),
            target: serde_json::from_value(table).ok(),
            occupied: true,
            gap: None,
            reload: Reload::Nothing,
        }
    }

    fn entry(&mut self) -> &mut Entry {
        self.entry.as_mut().unwrap()
    }

    fn target(&mut self) -> &mut TargetTable {
        self.target.as_mut().unwrap()
    }

    fn outcome(self) -> String {
        let name = Case::loaded().source.name;
        let changes = compare(&Catalogs {
            stream: "ours",
            gap: self.gap,
            reload: &self.reload,
            published: &[&self.source],
            entries: &self.entry.map(|entry| (name.clone(), entry)).into_iter().collect(),
            target: &self.target.map(|table| (name.clone(), table)).into_iter().collect(),
            occupied: &self.occupied.then(|| name.clone()).into_iter().collect(),
        });
        match changes {
            Ok(changes) => changes.get(&name).map_or("".into(), |it| format!("{:?}", it.state)),
            Err(error) => error.cause().to_owned(),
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
fn a_table_is_reloaded_when_its_rows_may_have_changed_with_no_event() {
    assert_outcomes(&[
        ("nothing", |_| {}, ""),
        ("VACUUM FULL", |it| it.source.file = 8, ""),
        ("SET DEFAULT", |it| it.source.columns[1].version = "2".into(), ""),
        (
            "ALTER TYPE USING",
            |it| {
                it.source.file = 8;
                it.source.columns[1].version = "2".into();
            },
            "Stale",
        ),
        ("made anew", |it| it.source.oid = 8, "Stale"),
        ("another key", |it| it.source.primary_key = vec!["a".into()], "Stale"),
        ("a row filter", |it| it.source.row_filter = Some("id > 0".into()), "Stale"),
        ("published again", |it| it.source.membership = "2".into(), "Stale"),
        ("a gap", |it| it.gap = Some("former"), "Stale"),
        ("snapshot", |it| it.reload = Reload::All, "Stale"),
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
                it.reload = Reload::Named(vec![it.source.name.clone()]);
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
