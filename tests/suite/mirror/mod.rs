//! `--mirror` and `cutover`, and the types that any copy needs. Schemas are compared here by the
//! text of pg_dump, and rows by their digest, so neither rests on walstep's own comparison.

mod cutover;
mod harm;
mod meaning;
mod moving;
mod others;
mod pace;
mod partitions;
mod pause;
mod random;
mod schema;
mod types;
mod users_own;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{Db, Done, Pg, Rig, sandbox};

const PARTITIONED: &str = "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (30) PARTITION BY RANGE (id);
    CREATE TABLE p21 PARTITION OF p2 DEFAULT; INSERT INTO p VALUES (1), (11)";

/// A source, an empty cluster, and a rig that mirrors the one into the other.
struct Pair {
    rig: Rig,
    source: Pg,
    target: Pg,
}

impl Pair {
    /// After `init` for a publication of these tables, and before the first `run`.
    #[track_caller]
    fn new(schema: &str, published: &str) -> Self {
        Self::of(Pg::start(), Pg::start(), schema, published)
    }

    #[track_caller]
    fn of(source: Pg, target: Pg, schema: &str, published: &str) -> Self {
        source.sql(schema);
        let rig = Rig::new(&source)
            .with_env("WALSTEP_SINK", target.url())
            .with_env("WALSTEP_MIRROR", "true")
            .with_programs_of(&target);
        source.sql(&format!(
            "CREATE PUBLICATION walstep FOR {published} WITH (publish_via_partition_root)"
        ));
        rig.ok(&["init"]);
        Pair { rig, source, target }
    }

    #[track_caller]
    fn catch_up(&self) -> Done {
        self.rig.ok(&["run", "--once"])
    }

    /// Commits each statement, catches up, and compares the schemas and every table's rows.
    #[track_caller]
    fn follows(&self, statements: &[&str]) -> Done {
        self.source.each(statements);
        let done = self.catch_up();
        println!("after {statements:.200?}:\n{}", done.stderr);
        self.assert_same_schema();
        self.assert_same_rows();
        done
    }

    /// From now on, walstep's pg_dump runs this script first, in which `$real` is the program itself.
    fn wrap_pg_dump(&mut self, script: &str) {
        let real = self.target.server.program("pg_dump");
        let script =
            format!("#!/bin/sh\nreal={}\n{script}\nexec \"$real\" \"$@\"\n", real.display());
        let path = self.rig.write("pg_dump", script);
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        self.rig.set_env("PATH", format!("{}:/usr/bin:/bin", self.rig.path("").display()));
    }

    /// Runs `work`, and asserts that it did not write the first row of any of `tables` anew.
    #[track_caller]
    fn without_resync(&self, tables: &[&str], work: impl FnOnce()) {
        let written = || {
            let query = |table| format!("SELECT xmin FROM {table} WHERE id = 1");
            tables.iter().map(|table| self.target.number(&query(table))).collect::<Vec<_>>()
        };
        let before = written();
        work();
        assert_eq!(written(), before, "one of {tables:?} was resynced");
    }

    #[track_caller]
    fn assert_same_schema(&self) {
        let theirs = self.dump(&self.source);
        let ours = self.dump(&self.target);
        let lacking: Vec<_> = theirs.iter().filter(|line| !ours.contains(line)).collect();
        let extra: Vec<_> = ours.iter().filter(|line| !theirs.contains(line)).collect();
        assert!(theirs == ours, "the mirror lacks {lacking:#?}\nand has {extra:#?}");
    }

    #[track_caller]
    fn assert_same_rows(&self) {
        let tables =
            "SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'p') AND oid >= 16384";
        for table in self.source.rows(tables) {
            assert_eq!(self.target.digest(&table), self.source.digest(&table), "{table}");
        }
    }

    fn dump(&self, db: &Db) -> Vec<String> {
        dump(&self.target, db)
    }
}

/// The lines of a schema that matter, as the pg_dump of `programs` prints them.
fn dump(programs: &Pg, db: &Db) -> Vec<String> {
    let mut command = Command::new(programs.server.program("pg_dump"));
    command.args(["--schema-only", "--no-publications", "--exclude-schema=walstep", db.url()]);
    let text = sandbox::output(command).unwrap();
    let matters = |line: &&str| !line.starts_with("--") && !line.starts_with('\\');
    text.lines().filter(matters).filter(|line| !line.is_empty()).map(str::to_owned).collect()
}
