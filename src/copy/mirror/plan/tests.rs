//! Each case has the table `t` on both sides, and some differences. An object is written as its
//! kind, and a plan as the statements of its changes.

use super::*;
use crate::copy::mirror::object::Extras;
use crate::copy::mirror::schema::Schema;
use crate::error::{Error, SqlState};

fn name(table: &str) -> Name {
    Name { schema: "public".into(), table: table.into() }
}

/// An object that belongs to these tables.
fn object(kind: &str, tables: &[&str]) -> Object {
    let mut object =
        Object::new(Key::new(kind, tables.first().unwrap_or(&"x"))).made_by(&format!("+{kind}"));
    object.drop = Some(format!("-{kind}").into());
    object.tables = tables.iter().map(|table| name(table)).collect();
    if ["ACL", "ROW SECURITY", "CHECK"].contains(&kind) {
        object.parent = Some(Key::new("TABLE", tables[0]));
    }
    let revoke = (kind == "TABLE").then(|| "REVOKE".into());
    object.set_extras(Extras { revoke, ..Extras::default() });
    object
}

#[derive(Default)]
struct Case {
    theirs: Vec<Object>,
    ours: Vec<Object>,
    standings: Vec<(&'static str, Standing)>,
    refused: &'static [&'static str],
    has_caught_up: bool,
}

impl Case {
    fn lacking(kinds: &[&str], standing: Standing) -> Self {
        let theirs = kinds.iter().map(|kind| object(kind, &["t"])).collect();
        Case { theirs, standings: vec![("t", standing)], ..Case::default() }
    }

    fn plan(self) -> ObjectsPlan {
        let [source, target] = [self.theirs, self.ours].map(|objects| {
            let objects = [object("TABLE", &["t"])].into_iter().chain(objects);
            Schema { objects: objects.map(Arc::new).collect(), ..Schema::default() }
        });
        let error = Error::fatal("no").with_sqlstate(SqlState::UNDEFINED_OBJECT);
        let refused = source.objects.iter().filter(|object| object.is(self.refused));
        let refused = refused
            .map(|it| (it.key.clone(), ObjectChange::creating(it, None).refused(error.clone())));
        let input = ObjectsInput {
            differences: &Differences::between(&source, &target, |_, _| Ok(false)).unwrap(),
            dropped_at_source: &HashSet::new(),
            refused: &refused.collect(),
            record: &CopyRecord::default(),
            standings: &self.standings.iter().map(|(table, it)| (name(table), *it)).collect(),
            has_caught_up: self.has_caught_up,
        };
        plan(&input).unwrap()
    }

    fn changes(self) -> String {
        let changes = self.plan().changes;
        let first_lines = changes.iter().map(|it| it.scripts[0].lines().next().unwrap());
        first_lines.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn what_could_refuse_a_row_waits_for_the_stream_and_a_loads_keys_for_its_rows() {
    let kinds = ["CHECK", "INDEX", "FK CONSTRAINT", "TRIGGER", "ACL"];
    assert_eq!(Case::lacking(&kinds, Standing::Following).changes(), "+ACL");
    assert_eq!(Case::lacking(&kinds, Standing::Busy).changes(), "");
    assert_eq!(Case::lacking(&kinds, Standing::Due).plan().keys[&name("t")].len(), 1);
    assert_eq!(
        Case { has_caught_up: true, ..Case::lacking(&kinds, Standing::Following) }.changes(),
        "+CHECK +INDEX +FK CONSTRAINT +TRIGGER +ACL"
    );
}

#[test]
fn a_grant_waits_for_row_security_and_is_taken_back_if_that_is_refused() {
    let lacking = |kinds| Case::lacking(kinds, Standing::Following);
    assert_eq!(lacking(&["ROW SECURITY", "ACL"]).changes(), "+ROW SECURITY");
    assert_eq!(lacking(&["POLICY", "ACL"]).changes(), "+POLICY");
    assert_eq!(Case { refused: &["POLICY"], ..lacking(&["POLICY", "ACL"]) }.changes(), "REVOKE");
}

#[test]
fn a_users_own_object_stays_and_a_refused_one_is_a_problem() {
    let settled = |case| Case { has_caught_up: true, ..case };
    let own =
        Case { ours: vec![object("INDEX", &["t"])], ..Case::lacking(&[], Standing::Following) };
    assert_eq!(settled(own).changes(), "");
    let refused = Case { refused: &["INDEX"], ..Case::lacking(&["INDEX"], Standing::Following) };
    let plan = settled(refused).plan();
    assert!(plan.changes.is_empty() && plan.is_unfinished && plan.problems.len() == 1);
}

#[test]
fn a_partition_is_dropped_only_with_a_resync_of_its_table() {
    let mut partition = object("TABLE", &["p", "t"]);
    partition.text = "a partition".into();
    let case = Case {
        theirs: vec![object("TABLE", &["p"])],
        ours: vec![partition],
        standings: vec![("t", Standing::Following), ("p", Standing::Due)],
        ..Case::default()
    };
    assert!(case.plan().resyncs.contains_key(&name("t")));
}
