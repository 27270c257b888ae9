//! What a condition gives when only some fields of an event are known.
//!
//! The condition is run on the known fields. Its result holds for every such event, unless it has
//! asked for another field or called a lookup. So an answer of "never" is certain.

use std::sync::Arc;

use minijinja::machinery::{self, Vm};
use minijinja::value::Object;
use minijinja::{AutoEscape, Value};
use parking_lot::Mutex;

use super::{ENVIRONMENT, Template, TemplateSubject, budget};
use crate::model::table::Name;

/// The known fields, and every name that the condition has asked for.
#[derive(Debug)]
struct Probe {
    known: Vec<(&'static str, Value)>,
    asked: Mutex<Vec<String>>,
}

impl Object for Probe {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let name = key.as_str()?;
        self.asked.lock().push(name.to_owned());
        self.known.iter().find(|(known, _)| *known == name).map(|(_, value)| value.clone())
    }
}

impl Template {
    /// Whether this `--when` drops every event of the table, whatever the event holds.
    pub fn never_holds_for_table(&self, name: &Name) -> bool {
        let known = vec![("schema", (&*name.schema).into()), ("table", (&*name.table).into())];
        self.fails_given(known).is_some()
    }

    /// Whether this `--when` reads `after` in such a way that it drops every delete. It is tried
    /// with each table and schema that it names, and with one that it does not name.
    pub fn never_holds_for_a_delete(&self) -> bool {
        let mut reads_after = false;
        for schema in self.uses.schemas.iter().map(String::as_str).chain([""]) {
            for table in self.uses.tables.iter().map(String::as_str).chain([""]) {
                let known = vec![
                    ("op", "delete".into()),
                    ("after", ().into()),
                    ("schema", schema.into()),
                    ("table", table.into()),
                ];
                let Some(asked) = self.fails_given(known) else { return false };
                reads_after |= asked.iter().any(|name| name == "after");
            }
        }
        reads_after
    }

    /// If the `known` fields alone keep the condition from holding, the names that it asked for.
    fn fails_given(&self, known: Vec<(&'static str, Value)>) -> Option<Vec<String>> {
        budget::reset(0);
        let probe = Arc::new(Probe { known, asked: Mutex::default() });
        let mut text = String::new();
        let out = &mut machinery::make_string_output(&mut text);
        let root = Value::from_dyn_object(probe.clone());
        let blocks = Default::default();
        let outcome =
            Vm::new(&ENVIRONMENT).eval(&self.instructions, root, &blocks, out, AutoEscape::None);
        let holds = outcome.is_ok_and(|(value, _)| value.is_some_and(|value| value.is_true()));
        let asked = std::mem::take(&mut *probe.asked.lock());
        let is_unknown = |name: &String| {
            let is_lookup = self.calls.iter().any(|(lookup, _)| lookup == name);
            let is_known = probe.known.iter().any(|(known, _)| known == name);
            is_lookup || (TemplateSubject::Event.has(name) && !is_known)
        };
        (!holds && !asked.iter().any(is_unknown)).then_some(asked)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Scope;
    use super::*;

    fn when(source: &str) -> Template {
        Scope::default().condition("--when", source).unwrap()
    }

    #[test]
    fn a_condition_on_after_is_known_to_drop_deletes_only_if_it_drops_them_all() {
        for source in
            ["after.published", "table == 'posts' and after.stock < 5", "after and key.id"]
        {
            assert!(when(source).never_holds_for_a_delete(), "{source}");
        }
        for source in [
            "op == 'delete' or after.published",
            "after.published or before.published",
            "not after.hidden",
            "table == 'tags' or after.published",
            "table != 'posts' or after.published",
            "op == 'insert'",
        ] {
            assert!(!when(source).never_holds_for_a_delete(), "{source}");
        }
    }

    #[test]
    fn a_table_is_ruled_out_only_by_its_name() {
        let logs = Name { schema: "public".into(), table: "logs".into() };
        for source in ["table != 'logs'", "table in ['a', 'b'] and after.x", "schema == 'shop'"] {
            assert!(when(source).never_holds_for_table(&logs), "{source}");
        }
        for source in ["table == 'logs'", "after.x", "table == 'a' or op == 'delete'"] {
            assert!(!when(source).never_holds_for_table(&logs), "{source}");
        }
    }
}
