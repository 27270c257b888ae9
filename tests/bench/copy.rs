//! The Postgres copy against a built-in subscription, each into a database of its own.

use std::time::Instant;

use crate::report::{Line, grouped};
use crate::stage::{Backlog, Contender, Source, Turn, scaled, seconds_until, server, take_turns};
use crate::support::{Db, Pg, SHOP};

const BANK: [&str; 4] =
    ["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"];

pub fn follow(backlog: Backlog, target: f64) -> Vec<Line> {
    let race = Race::new(Source::shop(&[]), |_, _| {});
    race.load_all();
    backlog.write(&race.source.pg);
    let seconds = race.run(backlog.rows(), &["purchases"]);
    vec![line(backlog.to_string(), (backlog.rows(), "rows/s"), seconds, target)]
}

pub fn first_load(rows: i64, target: f64) -> Vec<Line> {
    let source = Source::shop(&[]);
    Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
    // The rows are to be older than the slot, and to have their hint bits set for all turns alike.
    source.pg.each(&["VACUUM FREEZE", "CHECKPOINT", "SELECT pg_drop_replication_slot('bench')"]);
    source.rig.ok(&["init", "--slot", "bench"]);
    let seconds = Race::new(source, |_, _| {}).run(rows, &["purchases"]);
    vec![line(
        format!("the first load of {} rows", grouped(rows)),
        (rows, "rows/s"),
        seconds,
        target,
    )]
}

pub fn pgbench(transactions: i64, target: f64) -> Vec<Line> {
    const CLIENTS: i64 = 4;
    let (source, scale, each) = (Source::shop(&[]), scaled(5), (transactions / CLIENTS).max(1));
    let create = |source: &Source, db: &Db| {
        run_pgbench(source, db, &["--initialize", "--init-steps=dtp"]);
        db.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    };
    create(&source, &source.pg);
    run_pgbench(&source, &source.pg, &["-i", "--init-steps=Gv", &format!("--scale={scale}")]);
    source.pg.sql(&format!("ALTER PUBLICATION bench ADD TABLE {}", BANK.join(", ")));
    source.pg.each(&["CHECKPOINT", "SELECT pg_drop_replication_slot('bench')"]);
    source.rig.ok(&["init", "--slot", "bench"]);

    let race = Race::new(source, create);
    race.load_all();
    let Race { source, .. } = &race;
    run_pgbench(
        source,
        &source.pg,
        &["--no-vacuum", &format!("-c{CLIENTS}"), &format!("-t{each}")],
    );
    // One purchase marks the end.
    Backlog { transactions: 1, rows_each: 1 }.write(&source.pg);
    let seconds = race.run(1, &BANK);
    let work = format!("{} transactions of pgbench, at scale {scale}", grouped(each * CLIENTS));
    vec![line(work, (each * CLIENTS, "transactions/s"), seconds, target)]
}

fn run_pgbench(source: &Source, db: &Db, args: &[&str]) {
    let pgbench = source.rig.start_program(source.pg.server.program("pgbench"), args, |command| {
        command.arg(db.url()).env("PGOPTIONS", "-c synchronous_commit=off");
    });
    pgbench.wait().exits(0);
}

fn line(work: String, count: (i64, &'static str), seconds: [Vec<f64>; 2], target: f64) -> Line {
    Line::rates(work, count, seconds, "a subscription", Some(target))
}

struct Race {
    /// First, so that its subscriptions go before their source.
    target: Pg,
    source: Source,
}

impl Race {
    /// Gives each turn a slot, and a database with `purchases` and what `create` adds, all empty.
    fn new(source: Source, create: impl Fn(&Source, &Db)) -> Self {
        let target = server(&[]);
        for turn in Turn::all() {
            let (name, db) = (turn.name(), target.create_database(&turn.name()));
            source.copy_slot(&name);
            db.sql(SHOP);
            create(&source, &db);
            if turn.who == Contender::Other {
                db.sql(&format!(
                    "CREATE SUBSCRIPTION {name} CONNECTION '{}' PUBLICATION bench
                     WITH (create_slot = false, enabled = false)",
                    source.pg.url()
                ));
            }
        }
        Self { target, source }
    }

    fn database(&self, turn: Turn) -> Db {
        Db::at(self.target.server.url(&turn.name()))
    }

    /// Has each turn do its first load and stop, so that the race is over the backlog alone.
    fn load_all(&self) {
        for turn in Turn::all() {
            let (name, db) = (turn.name(), self.database(turn));
            if turn.who == Contender::Walstep {
                self.source.rig.ok(&["run", "--once", "--slot", &name, "--sink", db.url()]);
            } else {
                db.sql(&format!("ALTER SUBSCRIPTION {name} ENABLE"));
                self.finish_subscription(turn);
            }
        }
    }

    fn finish_subscription(&self, turn: Turn) {
        let db = self.database(turn);
        // A table's last step to "ready" waits for the next message from the source.
        db.wait_until("SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
        db.sql(&format!("ALTER SUBSCRIPTION {} DISABLE", turn.name()));
        db.wait_until("SELECT count(pid) = 0 FROM pg_stat_subscription");
    }

    /// Times each turn until the purchase `last_id` can be read, and then compares `tables`.
    fn run(&self, last_id: i64, tables: &[&str]) -> [Vec<f64>; 2] {
        let digests = |db: &Db| tables.iter().map(|table| db.digest(table)).collect::<Vec<_>>();
        let wanted = digests(&self.source.pg);
        take_turns(|turn| {
            let (name, db) = (turn.name(), self.database(turn));
            db.each(&["VACUUM", "CHECKPOINT"]);
            let mut watcher = db.session();
            watcher.sql("SET enable_seqscan = off");
            let look = format!("SELECT FROM purchases WHERE id = {last_id}");

            let started = Instant::now();
            let mut walstep = (turn.who == Contender::Walstep)
                .then(|| self.source.rig.start(&["run", "--slot", &name, "--sink", db.url()]));
            if walstep.is_none() {
                watcher.sql(&format!("ALTER SUBSCRIPTION {name} ENABLE"));
            }
            let seconds = seconds_until(started, || {
                assert!(walstep.as_mut().is_none_or(|it| it.is_running()), "walstep has ended");
                !watcher.rows(&look).is_empty()
            });

            match walstep {
                Some(walstep) => drop(walstep.stop()),
                None => self.finish_subscription(turn),
            }
            assert_eq!(digests(&db), wanted, "the tables of {name}");
            seconds
        })
    }
}
