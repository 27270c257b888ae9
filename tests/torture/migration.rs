//! Migrations of the table `parts`, which only the copies follow.
//!
//! Its columns come and go, so it is no part of the judge's log of changes. Instead each copy must
//! end with the source's columns, types and rows.

use crate::support::{Db, Rng};

pub const SCHEMA: &str = "
    CREATE TABLE parts (id int PRIMARY KEY, token bigint);
    INSERT INTO parts SELECT id, id FROM generate_series(1, 500) id";

#[derive(Clone, Copy, Debug)]
pub enum Migration {
    AddColumn,
    RenameColumn,
    WidenColumn,
    DropColumn,
    /// These two change every row and send no event, so the copy must load the table again.
    AddVolatileColumn,
    RewriteTable,
}

impl Migration {
    pub const ALL: [Self; 6] = [
        Self::AddColumn,
        Self::RenameColumn,
        Self::WidenColumn,
        Self::DropColumn,
        Self::AddVolatileColumn,
        Self::RewriteTable,
    ];

    /// Commits it between two writes of the same transaction. Gives false if the source was away.
    pub fn apply(self, source: &Db, rng: &mut Rng) -> bool {
        let Ok(mut session) = source.try_session() else { return false };
        let added = format!("SELECT attname {ATTRIBUTES} AND attnum > 2");
        let Ok(added) = session.try_rows(&added) else { return false };
        let token = rng.range(1..=0xFFFF_FFFF);
        let new = format!("c{token}");
        let old = (!added.is_empty()).then(|| rng.pick(&added));
        let action = match (self, old) {
            (Self::RewriteTable, _) => "ALTER token TYPE bigint USING token + 1".into(),
            (Self::RenameColumn, Some(old)) => format!("RENAME {old} TO {new}"),
            (Self::WidenColumn, Some(old)) => format!("ALTER {old} TYPE text"),
            (Self::DropColumn, Some(old)) => format!("DROP {old}"),
            (Self::AddVolatileColumn, _) => format!("ADD {new} varchar(30) DEFAULT random()"),
            _ => format!("ADD {new} varchar(30) DEFAULT '{token}'"),
        };
        // Without this, a long run would end with more columns than a row can hold.
        let surplus = added.iter().filter(|it| Some(*it) != old).skip(5);
        let drops: String = surplus.map(|name| format!("ALTER TABLE parts DROP {name};")).collect();
        let fill = old.map_or(String::new(), |old| format!(", {old} = 'before {token}'"));
        let script = format!(
            "UPDATE parts SET token = {token}{fill} WHERE id = {};
             {drops} ALTER TABLE parts {action}; {}",
            rng.range(1..=500),
            write(rng)
        );
        session.try_rows(&script).is_ok()
    }
}

/// A statement that works whatever columns there are.
pub fn write(rng: &mut Rng) -> String {
    let id = rng.range(1..=520);
    let token = rng.range(1..=0xFFFF_FFFF);
    match rng.below(8) {
        0 => format!("DELETE FROM parts WHERE id = {id}"),
        _ => format!(
            "INSERT INTO parts (id, token) VALUES ({id}, {token})
             ON CONFLICT (id) DO UPDATE SET token = excluded.token"
        ),
    }
}

const ATTRIBUTES: &str =
    "FROM pg_attribute WHERE attrelid = 'parts'::regclass AND NOT attisdropped";

/// The types of the columns that `source` has, and then the rows in those columns, as `db` has
/// them. A copy keeps dropped columns, so its others do not count.
pub fn contents(db: &Db, source: &Db) -> Vec<String> {
    let columns = source.rows(&format!("SELECT attname {ATTRIBUTES} AND attnum > 0")).join(",");
    let types = format!(
        "SELECT attname, format_type(atttypid, atttypmod) {ATTRIBUTES}
         AND attname = ANY ('{{{columns}}}') ORDER BY 1"
    );
    let rows = format!("SELECT ROW({columns}) FROM parts ORDER BY id");
    let mut session = db.session();
    let ask = |query: String| session.try_rows(&query).unwrap_or_else(|it| vec![format!("{it:?}")]);
    [types, rows].into_iter().flat_map(ask).collect()
}
