//! Builds a database's list of objects from pg_dump's entries and from the catalog.
//!
//! Every statement that creates an object is pg_dump's, but for details and for what pg_dump leaves
//! out. All names in them are quoted, since a word may be a keyword on the other server alone.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;

use super::object::{COMMENTS, Extras, GRANTS, KEYS, Key, LATE, Object};
use super::script::{self, Entry};
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;

/// The catalog is asked about this many entries at once, which bounds the memory for its answer.
const AT_ONCE: usize = 1000;

/// An object's catalog, and its OID there.
type ObjectId = (Oid, Oid);

#[derive(Default)]
pub struct Schema {
    /// In an order in which they can be made.
    pub objects: Vec<Arc<Object>>,
    /// The roles that the target cannot give what they have here, each with what a person must do.
    pub unusable_roles: BTreeMap<String, String>,
    /// The views of such roles. With another owner they would show what that owner may read.
    pub without_owner: HashSet<Key>,
    /// The statements that would make triggers and rules fire for our writes.
    pub replica_triggers: String,
}

/// What both schemas are read in terms of.
#[derive(Clone, PartialEq)]
pub struct TargetFacts {
    roles: HashMap<String, Role>,
    own_role: String,
    database: String,
    /// NOT NULL is a constraint with a name on both servers, as it is from Postgres 18 on.
    names_not_null: bool,
}

/// A role of the target.
#[derive(Clone, Copy, PartialEq)]
struct Role {
    is_superuser: bool,
    /// walstep's role is a member of it, and so may give it objects.
    is_member: bool,
}

/// What the catalog says of an object.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    kind: String,
    identity: String,
    id: Option<ObjectId>,
    schema: Option<String>,
    name: String,
    tables: Vec<Name>,
    parent: Option<Box<Described>>,
    text: Option<String>,
    create: Option<String>,
    drop: Option<Box<str>>,
    rename: Option<Box<str>>,
    renames_of_parts: Vec<String>,
    root_index: Option<String>,
    /// An extension's.
    version: Option<String>,
    /// A table's NOT NULL constraints, as items of its list of columns.
    named_not_nulls: Option<String>,
    refers_to: Vec<Name>,
    runs_as_owner: bool,
    is_permissive: bool,
    is_hidden: bool,
    advice: Option<String>,
}

impl TargetFacts {
    pub fn read(source: &Client, target: &mut Client) -> Result<Self> {
        let names_not_null = source.version.min(target.version) >= 180_000;
        target.transaction(|sql| {
            let rows = sql.query(include_str!("../../../sql/copy/mirror/roles.sql"), &[])?;
            let role = |row| {
                let role = Role {
                    is_superuser: field(row, "is_superuser")?,
                    is_member: field(row, "is_member")?,
                };
                Ok((field(row, "name")?, role))
            };
            let names = sql.row(
                "SELECT current_database()::text AS database, current_user::text AS role",
                &[],
            )?;
            Ok(TargetFacts {
                roles: rows.iter().map(role).collect::<Result<_>>()?,
                own_role: field(&names, "role")?,
                database: field(&names, "database")?,
                names_not_null,
            })
        })
    }
}

impl Schema {
    /// Reads the `entries` of the database behind `sql`. Unless they are `all` of its entries, they
    /// are tables whose details alone are wanted. Runs in the caller's transaction.
    ///
    /// An object that is just as in `like` shares that one's memory.
    pub fn read(
        sql: &mut Client,
        entries: &[Entry<'_>],
        all: bool,
        target: &TargetFacts,
        like: &Schema,
    ) -> Result<Self> {
        sql.execute("SET LOCAL quote_all_identifiers = on")?;
        let paths = include_str!("../../../sql/copy/mirror/operator_schemas.sql");
        let mut builder = Builder {
            schema: Schema::default(),
            objects: Vec::new(),
            like: like.objects.iter().map(|object| (&object.key, object)).collect(),
            target,
            search_paths: by_object(sql.query(paths, &[])?, "path")?,
            revokes: revokes(sql, false)?,
            texts: HashSet::new(),
            families: HashSet::new(),
            by_id: HashMap::new(),
            by_tag: HashMap::new(),
        };
        let mut details = Vec::new();
        for some in entries.chunks(AT_ONCE) {
            let (classes, oids): (Vec<_>, Vec<_>) =
                some.iter().map(|it| (it.class, it.oid)).unzip();
            let kinds: Vec<_> = some.iter().map(|entry| entry.kind).collect();
            let query = include_str!("../../../sql/copy/mirror/objects.sql");
            for (entry, described) in some
                .iter()
                .zip(sql.json_rows(query, &[&classes, &oids, &kinds, &target.names_not_null])?)
            {
                builder.add_entry(entry, described);
            }
            // An object that shares `like`'s memory has no use for its own names.
            builder.texts.retain(|text| Arc::strong_count(text) > 1);
            let query = include_str!("../../../sql/copy/mirror/details.sql");
            let described = sql.json_rows(query, &[&classes, &oids, &target.names_not_null])?;
            details.extend(described.into_iter().map(|it| builder.detail(it)));
        }
        if all {
            let query = include_str!("../../../sql/copy/mirror/undumped.sql");
            let described = sql.json_rows(query, &[&target.database])?;
            details.extend(described.into_iter().map(|it| builder.detail(it)));
        }
        let mut objects = builder.objects;
        objects.append(&mut details);
        // A view that pg_dump makes in two steps has two entries, and so has its details twice.
        let mut seen = HashSet::new();
        objects.retain(|object| {
            object.create.is_none() || seen.insert((object.key.clone(), object.text.clone()))
        });
        // This keeps pg_dump's order, and moves the details ahead of the keys.
        objects.sort_by_key(|it| (it.is(&GRANTS), it.is(&COMMENTS), it.is(&KEYS) || it.is(&LATE)));
        Ok(Schema { objects, ..builder.schema })
    }
}

/// For each object that a role besides its owner may use, the statement that ends that.
pub fn revokes(sql: &mut Client, only_new: bool) -> Result<HashMap<ObjectId, String>> {
    let query = include_str!("../../../sql/copy/mirror/open_objects.sql");
    by_object(sql.query(query, &[&only_new])?, "revoke")
}

fn by_object(rows: Vec<postgres::Row>, column: &str) -> Result<HashMap<ObjectId, String>> {
    let pair = |row| Ok(((field(row, "class")?, field(row, "oid")?), field(row, column)?));
    rows.iter().map(pair).collect()
}

struct Builder<'a> {
    schema: Schema,
    objects: Vec<Arc<Object>>,
    like: HashMap<&'a Key, &'a Arc<Object>>,
    target: &'a TargetFacts,
    search_paths: HashMap<ObjectId, String>,
    revokes: HashMap<ObjectId, String>,
    /// Texts and lists of tables that many objects share.
    texts: HashSet<Arc<str>>,
    families: HashSet<Arc<[Name]>>,
    /// Places in `objects`, by an entry's id.
    by_id: HashMap<u32, usize>,
    /// The places of relations, by their schema and name.
    by_tag: HashMap<(&'a str, &'a str), usize>,
}

impl<'a> Builder<'a> {
    fn finished(&self, object: Object) -> Arc<Object> {
        match self.like.get(&object.key) {
            Some(&same) if **same == object => same.clone(),
            _ => Arc::new(object),
        }
    }

    fn add(&mut self, object: Object) {
        self.objects.push(self.finished(object));
    }

    fn detail(&mut self, described: Described) -> Arc<Object> {
        let object = self.object(described);
        self.finished(object)
    }

    fn shared(&mut self, text: &str) -> Arc<str> {
        let known = self.texts.get(text).cloned().unwrap_or_else(|| text.into());
        self.texts.insert(known.clone());
        known
    }

    fn key(&mut self, kind: &str, identity: &str) -> Key {
        Key { kind: self.shared(kind), identity: self.shared(&script::unquoted(identity)) }
    }

    fn object(&mut self, described: Described) -> Object {
        let Described { id, refers_to, runs_as_owner, is_permissive, is_hidden, advice, .. } =
            described;
        let mut object = Object::new(self.key(&described.kind, &described.identity));
        object.schema = described.schema.map(|schema| self.shared(&schema));
        object.name = self.shared(&described.name);
        let family = self.families.get(&described.tables[..]).cloned();
        object.tables = family.unwrap_or_else(|| described.tables.into());
        self.families.insert(object.tables.clone());
        object.parent = described.parent.map(|parent| self.key(&parent.kind, &parent.identity));
        object.create = described.create.map(Arc::from);
        object.text = described.text.map(Arc::from).or(object.create.clone()).unwrap_or_default();
        (object.drop, object.rename) = (described.drop, described.rename);
        let search_path = id.and_then(|id| self.search_paths.get(&id).cloned());
        let revoke = id.and_then(|id| self.revokes.get(&id).cloned());
        object.set_extras(Extras {
            search_path,
            revoke,
            renames_of_parts: described.renames_of_parts,
            root_index: described.root_index,
            refers_to,
            runs_as_owner,
            is_permissive,
            is_hidden,
            advice,
        });
        object
    }

    fn add_entry(&mut self, entry: &Entry<'a>, described: Option<Described>) {
        match described {
            Some(described) => self.add_object(entry, described),
            None if entry.class == 0 => self.add_fact(entry),
            None => {}
        }
    }

    fn add_object(&mut self, entry: &Entry<'a>, mut described: Described) {
        let (version, named_not_nulls) =
            (described.version.take(), described.named_not_nulls.take());
        let has_own_text = described.text.is_some();
        let mut object = self.object(Described { id: Some((entry.class, entry.oid)), ..described });
        if object.is(&GRANTS) {
            return self.add_grants(entry, object);
        }
        let mut statements = Vec::new();
        let mut owner = None;
        for &statement in &entry.statements {
            match script::new_owner(statement) {
                Some(role) => owner = Some((role, statement)),
                None if script::enables_for_replicas(statement) => {
                    self.schema.replica_triggers += statement;
                }
                None => statements.extend(script::without_internal_options(statement)),
            }
        }
        let mut create = statements.join("\n");
        if owner.as_ref().is_some_and(|(role, _)| !self.may_stand_for(role))
            && object.extras().runs_as_owner
        {
            match script::as_invoker(&create) {
                Some(harmless) => create = harmless,
                None => drop(self.schema.without_owner.insert(object.key.clone())),
            }
        }
        let with_names =
            named_not_nulls.and_then(|items| script::with_first_items(&create, &items));
        let create: Arc<str> = with_names.unwrap_or(create).into();
        if !has_own_text {
            object.text = create.clone();
        }
        object.create = Some(match (entry.access_method, version) {
            (Some(setting), _) if object.is(&["TABLE", "MATERIALIZED VIEW"]) => {
                (setting.replacen("SET", "SET LOCAL", 1) + &create).into()
            }
            (_, Some(version)) => {
                format!("{} VERSION {};", create.trim_end_matches(';'), quote::literal(&version))
                    .into()
            }
            _ => create,
        });
        let mut owner = owner.and_then(|(role, statement)| self.owner(&object, &role, statement));
        // The schema `public` has an entry for its owner's sake, but is never created.
        if statements.is_empty() && object.is(&["SCHEMA"]) {
            owner.iter_mut().for_each(|owner| owner.parent = None);
        } else if !statements.is_empty() || object.is(&["TABLE"]) {
            let place = self.objects.len();
            self.by_id.insert(entry.id, place);
            if object.is(&["TABLE", "FOREIGN TABLE", "INDEX", "SEQUENCE"]) {
                self.by_tag.insert((entry.schema, entry.tag), place);
            } else if object.is(&["CONSTRAINT"])
                && let Some(table) = object.tables.first()
                && let Some(index) = entry.tag.get(table.table.len() + 1..)
            {
                self.by_tag.insert((entry.schema, index), place);
            }
            self.add(object);
        }
        owner.into_iter().for_each(|owner| self.add(owner));
    }

    /// The object that stands for `object`'s owner, unless the target cannot have that owner.
    fn owner(&mut self, object: &Object, role: &str, statement: &str) -> Option<Object> {
        self.target.roles.get(role).filter(|role| role.is_member)?;
        let mut owner = object.child(self.key("OWNER", &object.key.to_string()));
        owner.text = self.shared(role);
        owner.create = Some(statement.into());
        Some(owner)
    }

    /// Adds an entry that has no row in a catalog of its own, such as a comment.
    fn add_fact(&mut self, entry: &Entry<'a>) {
        let place = match entry.kind {
            "TABLE ATTACH" | "INDEX ATTACH" => self.by_tag.get(&(entry.schema, entry.tag)),
            _ => entry.about.and_then(|id| self.by_id.get(&id)),
        };
        let place = place.copied();
        let text = entry.statements.join("\n");
        let key = match entry.schema {
            "-" => self.key(entry.kind, entry.tag),
            schema => self.key(entry.kind, &format!("{} in {schema}", entry.tag)),
        };
        let mut fact = match (entry.kind, place.map(|place| &mut self.objects[place])) {
            // The catalog gives these two, and an extension's comment comes with its version.
            ("ROW SECURITY" | "USER MAPPING", _) => return,
            ("COMMENT", Some(parent)) if parent.is(&["EXTENSION"]) => return,
            ("TABLE ATTACH", Some(table)) if table.is(&["TABLE"]) => {
                let create = format!("{}{text}", table.create.as_deref().unwrap_or_default());
                return Arc::make_mut(table).create = Some(create.into());
            }
            (_, Some(parent)) => parent.child(key),
            (_, None) => Object::new(key),
        };
        let drop = match entry.kind {
            "ACL" => return self.add_grants(entry, fact),
            "TABLE ATTACH" => script::detach(&text),
            "SEQUENCE OWNED BY" => script::through(&text, "BY").map(|lead| format!("{lead} NONE;")),
            _ if fact.is(&COMMENTS) => {
                script::through(&text, "IS").map(|lead| format!("{lead} NULL;"))
            }
            _ => None,
        };
        fact.drop = drop.map(Box::from);
        self.add(fact.made_by(&text));
    }

    /// Keeps the statements whose roles the target has. All are made in the owner's name.
    fn add_grants(&mut self, entry: &Entry<'_>, mut object: Object) {
        let mut statements = Vec::new();
        let mut undoing = Vec::new();
        // Where walstep's role owns the object in its owner's place, neither one's grants can show.
        let is_replaced = object.is(&["ACL"])
            && !self.target.roles.get(entry.owner).is_some_and(|it| it.is_member);
        let is_an_owner =
            |role: &String| is_replaced && (role == entry.owner || *role == self.target.own_role);
        let shown = entry.statements.iter().filter(|it| !script::roles(it).iter().any(is_an_owner));
        for &statement in shown.collect::<Vec<_>>() {
            if let Some(undo) = script::undo_privilege(statement)
                && script::roles(statement).iter().all(|role| self.has_role(role))
            {
                statements.push(statement);
                undoing.insert(0, undo);
            }
        }
        if !statements.is_empty() {
            object.create = Some(statements.join("\n").into());
            object.text = script::privileges(&statements).into();
            object.drop = Some(undoing.concat().into());
            self.add(object);
        }
    }

    /// Also notes a role that the target lacks.
    fn has_role(&mut self, role: &str) -> bool {
        let exists = self.target.roles.contains_key(role);
        let advice = "the target lacks it. `pg_dumpall --roles-only` prints the source's roles";
        self.schema.unusable_roles.extend((!exists).then(|| (role.to_owned(), advice.to_owned())));
        exists
    }

    /// Whether an object of this role's will have no more rights in the target than here. Also notes
    /// the role if not. A superuser's object can only lose rights by having another owner.
    fn may_stand_for(&mut self, owner: &str) -> bool {
        let Some(role) = self.target.roles.get(owner) else { return self.has_role(owner) };
        if !role.is_member && !role.is_superuser {
            let [owner_sql, own] = [owner, &self.target.own_role].map(quote::identifier);
            let advice =
                format!("walstep's role may not give it objects. Run: GRANT {owner_sql} TO {own};");
            self.schema.unusable_roles.insert(owner.to_owned(), advice);
        }
        role.is_member || role.is_superuser
    }
}
