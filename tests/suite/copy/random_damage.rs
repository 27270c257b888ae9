//! Damages a copy at random, under writes, DDL and kills. `verify` must find exactly the damage, and a
//! repair must write exactly its rows.
//!
//! `SEED` is the first seed, and `SEEDS` how many to run. A seed repeats the choices, but not their timing.

use std::thread::sleep;
use std::time::Duration;

use super::Pair;
use super::damage::{self, Damage, Finding, ROWS, SCHEMA, TABLES, reported};
use crate::support::traffic::while_writing;
use crate::support::{Done, Rng, Running, variable};

/// The source writes only the rows whose id is a multiple of this, and no such row is damaged.
const BUSY: i64 = 10;

#[test]
fn verify_finds_exactly_the_damage_and_a_repair_writes_exactly_its_rows() {
    let first = variable("SEED", 1);
    for seed in first..first + variable("SEEDS", 1) {
        println!("SEED={seed}");
        let pair = Pair::with_own_schema(SCHEMA, &damage::rows(), &TABLES);
        let mut trial = Trial { pair: &pair, rng: Rng::new(seed), running: None, names: 0 };
        while_writing(&pair.source, &writes(), || (0..2).for_each(|_| trial.round()));
        drop(trial);
        pair.follows(&[], &TABLES);
    }
}

/// One transaction, in one of the tables.
fn writes() -> String {
    format!(
        "DO $$ DECLARE
             busy int := {BUSY} * ceil(random() * {ROWS} / {BUSY});
             name text := ('{{{}}}'::text[])[ceil(random() * {})];
         BEGIN
             EXECUTE format(CASE WHEN random() < 0.7 THEN 'UPDATE %I SET n = n + 1 WHERE id = %s'
                 ELSE 'DELETE FROM %I WHERE id = %s; INSERT INTO %1$I SELECT (row_of(%2$s)).*' END,
                 name, busy);
             PERFORM pg_sleep(0.01);
         END $$",
        TABLES.join(","),
        TABLES.len()
    )
}

struct Trial<'a> {
    pair: &'a Pair,
    rng: Rng,
    running: Option<Running>,
    /// How many columns and partitions have been made.
    names: i64,
}

impl Trial<'_> {
    fn round(&mut self) {
        let pair = self.pair;
        let damages = TABLES.map(|table| self.damage(table));
        println!("{damages:?}");
        damages.iter().for_each(|damage| damage.inflict(&pair.target));
        let findings = Vec::from_iter(damages.iter().filter_map(Damage::finding));
        // Two migrations of one table could together call for a resync, which mends unasked.
        let mut unmigrated = TABLES.to_vec();
        let mut written = pair.written_by(&TABLES, || {
            assert_eq!(self.verify(&mut unmigrated), findings);

            let repair = self.start_disturbed(&["verify", "--repair"], &mut unmigrated);
            self.pause();
            if self.rng.one_in(2) {
                self.running = None;
            }
            repair.kill();
            let left = self.verify(&mut unmigrated);
            assert!(left.iter().all(|it| findings.contains(it)), "a killed repair left {left:?}");

            self.start_disturbed(&["verify", "--repair"], &mut unmigrated).wait().exits(0);
        });
        written.iter_mut().for_each(|ids| ids.retain(|id| id % BUSY != 0));
        assert_eq!(written, damages.each_ref().map(Damage::to_write));
        for table in TABLES {
            let quiet = format!("(SELECT id, n FROM {table} WHERE id % {BUSY} <> 0)");
            assert_eq!(pair.target.digest(&quiet), pair.source.digest(&quiet), "{table}");
        }
        // The stream now looks at the last migration, before the next round brings another.
        pair.rig.ok(&["verify"]);
    }

    fn verify(&mut self, unmigrated: &mut Vec<&str>) -> Vec<Finding> {
        let done: Done = self.start_disturbed(&["verify"], unmigrated).wait();
        let findings = reported(&done);
        done.exits(i32::from(!findings.is_empty()));
        findings
    }

    /// Starts a command, mostly beside a `run`. Then it migrates a table, and may kill the `run`.
    fn start_disturbed(&mut self, args: &[&str], unmigrated: &mut Vec<&str>) -> Running {
        if self.running.is_none() && !self.rng.one_in(4) {
            let running = self.running.insert(self.pair.rig.start(&["run"]));
            running.wait_for("a start", |it| !it.log().is_empty());
        }
        let command = self.pair.rig.start(args);
        self.pause();
        let table = unmigrated.swap_remove(self.rng.below(unmigrated.len()));
        let migration = self.migration(table);
        println!("{args:?}, beside a run: {}; {migration}", self.running.is_some());
        self.pair.source.sql(&migration);
        if self.rng.one_in(3) {
            self.pause();
            self.running = None;
        }
        command
    }

    fn pause(&mut self) {
        sleep(Duration::from_millis(self.rng.below(300) as u64));
    }

    /// One that the copy follows with no resync.
    fn migration(&mut self, table: &str) -> String {
        self.names += 1;
        let number = self.names;
        match self.rng.below(4) {
            0 => format!("ALTER TABLE {table} ADD c{number} int DEFAULT {number}"),
            1 => format!("CREATE INDEX ON {table} (shelf)"),
            _ if table == "parted" => format!(
                "CREATE TABLE part{number} PARTITION OF parted
                 FOR VALUES FROM ({number}000000) TO ({number}999999)"
            ),
            _ => format!("VACUUM FULL {table}"),
        }
    }

    /// No rows, a few, or most of the table.
    fn damage(&mut self, table: &'static str) -> Damage {
        let mut damage = Damage { table, ..Damage::default() };
        let one_in = *self.rng.pick(&[usize::MAX, 200, 200, 30, 1]);
        for id in (-20..=ROWS + 20).filter(|id| id % BUSY != 0) {
            if !self.rng.one_in(one_in) {
                continue;
            }
            match self.rng.below(3) {
                _ if !(1..=ROWS).contains(&id) => damage.extra.push(id),
                0 if table == "keyless" => damage.extra.push(id),
                1 => damage.missing.push(id),
                _ => damage.changed.push(id),
            }
        }
        damage
    }
}
