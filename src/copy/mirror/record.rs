//! What a mirror remembers (`sql/copy/mirror/schema.sql`): which objects came from the source, what
//! the target refused, and when the two schemas last agreed.
//!
//! None of it says that two objects are equal. Losing a row costs no data: its object is left
//! standing for `cutover` to list. A row too many would let a user's object be dropped.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::object::{Key, Object};
use super::read::Fingerprint;
use super::schema::Schema;
use super::script::unquoted;
use crate::error::{Error, Result};
use crate::pg::client::{Client, field};
use crate::pg::quote;

/// The two catalogs when they last agreed. It is stored, as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Agreement {
    pub source: Fingerprint,
    pub target: Fingerprint,
    /// When both were last read whole, in seconds since 1970.
    pub read_whole_at: u64,
}

/// An object that the mirror cannot follow, and why.
#[derive(Clone, PartialEq)]
pub struct Problem {
    pub key: Key,
    pub cause: String,
}

impl Problem {
    pub fn to_error(&self) -> Error {
        Error::fatal(format!("the mirror cannot follow the {}: {}", self.key, self.cause))
            .fix("Fix that in the target. walstep tries again, and `cutover` needs it")
    }
}

pub fn create(sql: &mut Client) -> Result<()> {
    sql.execute(include_str!("../../../sql/copy/mirror/schema.sql"))
}

pub fn agreement(sql: &mut Client, stream: &str) -> Result<Option<Agreement>> {
    let query = "SELECT fingerprints FROM walstep.mirror WHERE stream = $1";
    let stored = sql.column::<String>(query, &[&stream])?.pop();
    Ok(stored.and_then(|json| serde_json::from_str(&json).ok()))
}

pub fn write_agreement(sql: &mut Client, stream: &str, agreement: &Agreement) -> Result<()> {
    let query = include_str!("../../../sql/copy/mirror/record.sql");
    sql.query(query, &[&stream, &json!(agreement).to_string()]).map(drop)
}

/// Makes the next comparison read both schemas whole.
pub fn forget_agreement(sql: &mut Client) -> Result<()> {
    sql.execute("DELETE FROM walstep.mirror")
}

pub fn problems(sql: &mut Client) -> Result<Vec<Problem>> {
    let query = "SELECT * FROM walstep.objects WHERE problem IS NOT NULL ORDER BY kind, identity";
    let problem = |row| Ok(Problem { key: key_in(row)?, cause: field(row, "problem")? });
    sql.query(query, &[])?.iter().map(problem).collect()
}

pub fn write_problems(sql: &mut Client, problems: &[Problem]) -> Result<()> {
    let (kinds, identities) = columns(problems.iter().map(|problem| &problem.key));
    let causes: Vec<_> = problems.iter().map(|problem| &problem.cause).collect();
    let query = include_str!("../../../sql/copy/mirror/note_problems.sql");
    sql.query(query, &[&kinds, &identities, &causes]).map(drop)
}

/// The statement that records an object as made by walstep.
pub fn made(object: &Object) -> String {
    let [kind, identity, name] =
        [&*object.key.kind, &object.key.identity, &unquoted(&object.name)].map(quote::literal);
    format!(
        include_str!("../../../sql/copy/mirror/note_made.sql"),
        kind = kind,
        identity = identity,
        name = name
    )
}

/// The statement that forgets a dropped object, so that no namesake is later taken for it.
pub fn dropped(object: &Object) -> String {
    let [kind, identity] = [&*object.key.kind, &object.key.identity].map(quote::literal);
    format!("\nDELETE FROM walstep.objects WHERE (kind, identity) = ({kind}, {identity});")
}

/// Brings the record up to date with two whole schemas. Gives the objects that came from the source,
/// and that only the target still has.
pub fn update(sql: &mut Client, source: &Schema, target: &Schema) -> Result<HashSet<Key>> {
    let theirs: HashSet<_> = source.objects.iter().map(|object| &object.key).collect();
    let ours: HashMap<_, _> = target.objects.iter().map(|object| (&object.key, object)).collect();
    let mut recorded = HashSet::new();
    // An object's key changes when its table, or the type of one of its arguments, is renamed.
    let mut former_names = HashSet::new();
    // An earlier release wrote keys as its servers quoted them.
    let mut requoted: HashMap<Key, Option<i64>> = HashMap::new();
    let mut outdated = Vec::new();
    let rows = sql.query("SELECT * FROM walstep.objects", &[])?;
    let is_first_comparison = rows.is_empty();
    for row in rows {
        let stored = key_in(&row)?;
        let key = Key::new(&stored.kind, &stored.identity);
        let (name, made_from): (String, Option<i64>) =
            (field(&row, "name")?, field(&row, "made_from")?);
        if let Some(object) = ours.get(&stored) {
            // A row that was added for a problem has no name, and does not say whose the object is.
            let is_for_a_problem =
                name.is_empty() && !object.name.is_empty() && made_from.is_none();
            recorded.extend((!is_for_a_problem).then_some(&object.key));
        } else if field::<Option<String>>(&row, "problem")?.is_none() || key != stored {
            former_names.insert((key.kind.clone(), unquoted(&name)));
            former_names.extend(name_before_arguments(&key).map(|name| (key.kind.clone(), name)));
            requoted.insert(key, made_from);
            outdated.push(stored);
        }
    }
    let their_tables: HashSet<_> = source.objects.iter().flat_map(|it| it.tables.first()).collect();
    let had_its_name = |object: &Object| {
        let name = match object.tables.first().filter(|_| !object.name.is_empty()) {
            Some(table) => their_tables.contains(table).then(|| unquoted(&object.name)),
            None => name_before_arguments(&object.key),
        };
        name.is_some_and(|name| former_names.contains(&(object.key.kind.clone(), name)))
    };
    // A plain copy or a restored dump may have a partition under a former name. Its text has its bounds.
    let lacking =
        source.objects.iter().filter(|it| is_first_comparison && !ours.contains_key(&it.key));
    let partitions = lacking.filter(|it| it.is(&["TABLE"]) && it.root().is_some());
    let lacking_partitions: HashSet<_> = partitions.map(|it| &it.text).collect();
    // A detail goes with its parent, and needs no row.
    let unrecorded =
        target.objects.iter().filter(|it| it.parent.is_none() && !recorded.contains(&it.key));
    let news: Vec<_> = unrecorded
        .filter(|it| {
            theirs.contains(&it.key)
                || requoted.contains_key(&it.key)
                || had_its_name(it)
                || lacking_partitions.contains(&it.text)
        })
        .collect();
    if !news.is_empty() || !outdated.is_empty() {
        sql.transaction(|sql| {
            let (kinds, identities) = columns(outdated.iter());
            let forget = include_str!("../../../sql/copy/mirror/forget_objects.sql");
            sql.query(forget, &[&kinds, &identities])?;
            let (kinds, identities) = columns(news.iter().map(|object| &object.key));
            let names: Vec<_> = news.iter().map(|object| unquoted(&object.name)).collect();
            let made: Vec<_> =
                news.iter().map(|it| *requoted.get(&it.key).unwrap_or(&None)).collect();
            let note = include_str!("../../../sql/copy/mirror/note_objects.sql");
            sql.query(note, &[&kinds, &identities, &names, &made]).map(drop)
        })?;
    }
    let known = recorded.into_iter().chain(news.iter().map(|object| &object.key));
    Ok(known.filter(|key| !theirs.contains(key)).cloned().collect())
}

/// The qualified name of a function or the like.
fn name_before_arguments(key: &Key) -> Option<String> {
    let (name, _) = key.identity.split_once('(').filter(|(name, _)| !name.is_empty())?;
    Some(name.to_owned())
}

fn key_in(row: &postgres::Row) -> Result<Key> {
    let [kind, identity] = ["kind", "identity"].map(|name| field::<String>(row, name));
    Ok(Key { kind: kind?.into(), identity: identity?.into() })
}

fn columns<'a>(keys: impl Iterator<Item = &'a Key>) -> (Vec<&'a str>, Vec<&'a str>) {
    keys.map(|key| (&*key.kind, &*key.identity)).unzip()
}
