//! The Postgres copy. Tables are compared here by their text, without `walstep verify`.

mod apply;
mod background;
mod damage;
mod distance;
mod excluded;
mod keys;
mod loads;
mod locks;
mod mending_loads;
mod migrate;
mod outside;
mod position;
mod random;
mod random_damage;
mod random_migrations;
mod repair;
mod resync;
mod round_trips;
mod target;
mod verify;

use crate::support::samples::USUAL_SETTINGS;
use crate::support::{Db, Done, Pg, Rig};

/// What the log says of each table that is loaded.
const LOADED: &str = "INFO  read ";

/// A source, an empty cluster, and a rig whose sink is that cluster.
struct Pair {
    rig: Rig,
    source: Pg,
    target: Pg,
}

impl Pair {
    /// After `init`, and before the first `run`.
    #[track_caller]
    fn new(schema: &str, tables: &[&str]) -> Self {
        Self::of(Pg::start(), Pg::start(), schema, tables)
    }

    #[track_caller]
    fn of(source: Pg, target: Pg, schema: &str, tables: &[&str]) -> Self {
        let rig = Rig::follow(&source, schema, tables).with_env("WALSTEP_SINK", target.url());
        Self { rig: rig.with_programs_of(&source), source, target }
    }

    /// After the first load, into tables that walstep made.
    #[track_caller]
    fn loaded(schema: &str, tables: &[&str]) -> Self {
        let pair = Self::new(schema, tables);
        pair.catch_up().says(&[LOADED]);
        pair
    }

    /// After the first load of `rows`, into tables that the user made with the same `schema`.
    #[track_caller]
    fn with_own_schema(schema: &str, rows: &str, tables: &[&str]) -> Self {
        let pair = Self::new(&format!("{schema}; {rows}"), tables);
        pair.target.sql(schema);
        pair.catch_up();
        pair
    }

    #[track_caller]
    fn catch_up(&self) -> Done {
        self.rig.ok(&["run", "--once"])
    }

    /// Commits each statement, catches up, and compares the tables.
    #[track_caller]
    fn follows(&self, statements: &[&str], tables: &[&str]) {
        self.source.each(statements);
        self.catch_up();
        println!("after {statements:.300?}");
        self.assert_equal(tables);
    }

    /// As [`Self::follows`], and by applying the changes: a resync would hide a wrong result.
    #[track_caller]
    fn applies(&self, statements: &[&str], tables: &[&str]) {
        self.source.each(statements);
        let log = self.catch_up().stderr;
        assert!(!log.contains(LOADED), "{log}");
        self.assert_equal(tables);
    }

    /// Runs `work`, and gives the `id` of each row that it has written in each of the copy's tables.
    #[track_caller]
    fn written_by<T>(&self, tables: &[&str], work: impl FnOnce() -> T) -> Vec<Vec<i64>> {
        let before = self.target.number("SELECT pg_current_xact_id()");
        work();
        let written = |table| {
            let query =
                format!("SELECT id FROM {table} WHERE xmin::text::int8 > {before} ORDER BY 1");
            self.target.rows(&query).iter().map(|id| id.parse().unwrap()).collect()
        };
        tables.iter().map(written).collect()
    }

    #[track_caller]
    fn assert_equal(&self, tables: &[&str]) {
        assert_equal(&self.source, &self.target, tables);
    }
}

/// Compares the columns that the source has, since a copy keeps those that were dropped.
#[track_caller]
fn assert_equal(source: &Db, target: &Db, tables: &[&str]) {
    let mut sessions = [source, target].map(|db| db.session());
    sessions.iter_mut().for_each(|session| session.sql(USUAL_SETTINGS));
    for table in tables {
        let columns = sessions[0].value(&format!(
            "SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
             WHERE attrelid = $n${table}$n$::regclass AND attnum > 0 AND NOT attisdropped"
        ));
        let query = format!(r#"SELECT ROW({columns})::text COLLATE "C" FROM {table} ORDER BY 1"#);
        let [theirs, ours] = sessions.each_mut().map(|session| session.rows(&query));
        let same = theirs.iter().zip(&ours).take_while(|(a, b)| a == b).count();
        let [a, b] = [&theirs, &ours].map(|rows| (rows.len(), rows.get(same)));
        assert!(a == b, "{table}: count and first difference\nsource {a:.500?}\ncopy   {b:.500?}");
    }
}
