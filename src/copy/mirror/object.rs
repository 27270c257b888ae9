//! One object of a schema, which can be made, dropped and compared on its own.
//!
//! pg_dump prints a table as one statement, but a table that holds rows has to change piece by
//! piece. So a table's or a domain's *details* (defaults, NOT NULL, checks, options) are objects too,
//! and the table itself is compared by what is left: its columns and its place among partitions.

use std::fmt;
use std::sync::Arc;

use super::script;
use crate::model::table::Name;

/// Built after a table's rows, by its load.
pub const KEYS: [&str; 3] = ["CONSTRAINT", "INDEX", "INDEX ATTACH"];
/// Built once every table has its rows.
pub const LATE: [&str; 5] = ["FK CONSTRAINT", "TRIGGER", "RULE", "STATISTICS", "EVENT TRIGGER"];
pub const COMMENTS: [&str; 2] = ["COMMENT", "SECURITY LABEL"];
pub const GRANTS: [&str; 2] = ["ACL", "DEFAULT ACL"];
pub const ROW_SECURITY: [&str; 2] = ["ROW SECURITY", "FORCED ROW SECURITY"];
/// What belongs to the database itself.
pub const DATABASE: [&str; 3] = ["SETTING", "DATABASE GRANT", "DATABASE REVOKE"];

/// Names the same object in two databases, whichever words their servers quote.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// As pg_dump calls it, such as `TABLE` or `FK CONSTRAINT`.
    pub kind: Arc<str>,
    pub identity: Arc<str>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Object {
    pub key: Key,
    pub schema: Option<Arc<str>>,
    /// Its own name, in quotes. Empty if it has none.
    pub name: Arc<str>,
    /// The table that it is or belongs to, and then the tables of which that table is a partition.
    pub tables: Arc<[Name]>,
    /// What a detail, an owner, a comment or a grant is about.
    pub parent: Option<Key>,
    /// What is compared.
    pub text: Arc<str>,
    /// `None` if it only comes with a new table, or is for a person to make.
    pub create: Option<Arc<str>>,
    pub drop: Option<Box<str>>,
    /// The statement that renames it, up to the new name.
    pub rename: Option<Box<str>>,
    extras: Option<Box<Extras>>,
}

/// What few objects have. It is kept apart, since a large schema has 100,000 objects.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    /// The path under which its statement finds the operators that it has here.
    pub search_path: Option<String>,
    /// The tables that a foreign key points to.
    pub refers_to: Vec<Name>,
    /// It is a view, a materialized view or a `SECURITY DEFINER` function.
    pub runs_as_owner: bool,
    /// It is a policy that shows rows, and not one that hides them.
    pub is_permissive: bool,
    /// The statement that takes it from every role but its owner, unless no other role has it.
    pub revoke: Option<String>,
    /// As [`Object::rename`], for a range's constructors and its multirange.
    pub renames_of_parts: Vec<String>,
    /// The partitioned index at the top, if it is a part of one. `None` for a primary key.
    pub root_index: Option<String>,
    /// This role may not read all of it.
    pub is_hidden: bool,
    /// What a person can do if the mirror cannot follow it.
    pub advice: Option<String>,
}

static NO_EXTRAS: Extras = Extras {
    search_path: None,
    refers_to: Vec::new(),
    runs_as_owner: false,
    is_permissive: false,
    revoke: None,
    renames_of_parts: Vec::new(),
    root_index: None,
    is_hidden: false,
    advice: None,
};

impl Key {
    pub fn new(kind: &str, identity: &str) -> Self {
        Key { kind: kind.into(), identity: script::unquoted(identity).into() }
    }
}

impl Object {
    pub fn new(key: Key) -> Self {
        Object { key, ..Object::default() }
    }

    pub fn is(&self, kinds: &[&str]) -> bool {
        kinds.contains(&&*self.key.kind)
    }

    /// If its table is a partition, the table at the top of that tree.
    pub fn root(&self) -> Option<&Name> {
        if let [_, .., root] = &*self.tables { Some(root) } else { None }
    }

    pub fn extras(&self) -> &Extras {
        self.extras.as_deref().unwrap_or(&NO_EXTRAS)
    }

    pub fn set_extras(&mut self, extras: Extras) {
        self.extras = (extras != NO_EXTRAS).then(|| Box::new(extras));
    }

    /// A fact about this object, such as its owner.
    pub fn child(&self, key: Key) -> Object {
        let (schema, tables) = (self.schema.clone(), self.tables.clone());
        Object { schema, tables, parent: Some(self.key.clone()), ..Object::new(key) }
    }

    /// Makes `statements` both what creates the object and what is compared.
    pub fn made_by(mut self, statements: &str) -> Object {
        self.text = statements.into();
        self.create = Some(self.text.clone());
        self
    }

    /// `script`, under the path that finds this object's operators.
    pub fn under_its_path(&self, script: &str) -> String {
        match &self.extras().search_path {
            Some(path) => {
                format!("SET LOCAL search_path TO {path};\n{script}\nSET LOCAL search_path TO '';")
            }
            None => script.to_owned(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match &*self.kind {
            "ACL" => "grants on".into(),
            "DEFAULT ACL" => "default privileges".into(),
            "DATABASE GRANT" => "database's grant of".into(),
            "DATABASE REVOKE" => "database's revocation of".into(),
            "EXTENSION TABLE" => "table".into(),
            "EXTENSION VERSION" => "version of the extension".into(),
            "FK CONSTRAINT" => "foreign key".into(),
            "NOT NULL" => "NOT NULL on".into(),
            "OWNER" => "owner of".into(),
            "COMMENT" => "comment on".into(),
            other => other.to_lowercase(),
        };
        write!(f, "{kind} {}", self.identity)
    }
}
