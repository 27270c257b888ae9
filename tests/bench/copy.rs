//! The Postgres copy against a built-in subscription, each into a database of its own.

use std::time::{Duration, Instant};

use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{
    Backlog, Contender, Source, Turn, lifetime, rounds, scaled, seconds_until, server, take_turns,
};
use crate::support::{Db, Distance, Pg, Running, SHOP};

/// The round trip from walstep to either server, and from a subscription to its source.
pub const NEAR: Duration = Duration::ZERO;
pub const FAR: Duration = Duration::from_millis(30);

const BANK: [&str; 4] =
    ["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"];

pub fn follow(backlog: Backlog, target: f64) -> Vec<Line> {
    let race = Race::new(Source::shop(&[]), NEAR, |_, _| {});
    race.load_all();
    backlog.write(&race.source.pg);
    let seconds = race.run(&purchase(backlog.rows()), &["purchases"]);
    vec![line(backlog.to_string(), (backlog.rows(), "rows/s"), seconds, target)]
}

pub fn first_load(rows: i64, target: f64) -> Vec<Line> {
    let source = Source::shop(&[]);
    Backlog { transactions: 1, rows_each: rows }.write(&source.pg);
    source.start_afresh();
    let race = Race::new(source, NEAR, |_, _| {});
    let seconds = race.run(&purchase(rows), &["purchases"]);
    let work = format!("the first load of {} rows", grouped(rows));
    vec![line(work, (rows, "rows/s"), seconds, target)]
}

/// A subscription needs its tables made for it, so walstep gets the same.
pub fn small_tables(count: i64, target: f64) -> Vec<Line> {
    let source = with_small_tables(count);
    let race = Race::new(source, FAR, |_, db| create_small_tables(db, count));
    let names = Vec::from_iter((1..=count).map(|number| format!("small{number}")));
    let filled = names.iter().map(|name| format!("EXISTS (TABLE {name})")).collect::<Vec<_>>();
    let look = format!("SELECT WHERE {}", filled.join(" AND "));
    let seconds = race.run(&look, &Vec::from_iter(names.iter().map(String::as_str)));
    let work = format!("the first load of {count} tables of 100 rows, {FAR:?} away");
    vec![line(work, (count, "tables/s"), seconds, target)]
}

/// A first load of `count` tables, and one of ten times as many.
pub fn many_tables(count: i64, bound: f64) -> Vec<Line> {
    let [fewer, more] = [count, count * 10].map(|count| {
        let (source, target) = (with_small_tables(count), server(&[]));
        let round = |round| {
            let name = format!("round{round}");
            let db = target.create_database(&name);
            source.copy_slot(&name);
            let run = ["run", "--once", "--slot", &name, "--sink", db.url()];
            let seconds = lifetime(|| source.rig.start(&run));
            let tables = "SELECT count(*) FROM pg_tables WHERE tablename ~ '^small'";
            assert_eq!(db.number(tables), count);
            let last = format!("small{count}");
            assert_eq!(db.digest(&last), source.pg.digest(&last));
            seconds
        };
        Figure::new("s", (0..rounds()).map(round))
    });
    vec![Line {
        work: format!("the first load of {} tables of 100 rows", grouped(count * 10)),
        walstep: more,
        against: Some(("a tenth of the tables", fewer)),
        target: Some(Target::AtMost(bound)),
    }]
}

fn with_small_tables(count: i64) -> Source {
    let source = Source::shop(&[]);
    create_small_tables(&source.pg, count);
    for_each_small_table(
        &source.pg,
        count,
        "INSERT INTO %1$s SELECT n, md5(n::text) FROM generate_series(1, 100) n;
         ALTER PUBLICATION bench ADD TABLE %1$s",
    );
    source.start_afresh();
    source
}

fn create_small_tables(db: &Db, count: i64) {
    for_each_small_table(db, count, "CREATE TABLE %1$s (id int PRIMARY KEY, note text)");
}

fn for_each_small_table(db: &Db, count: i64, script: &str) {
    db.each(&[&format!(
        "DO $$ BEGIN FOR number IN 1..{count} LOOP
             EXECUTE format('{script}', 'small' || number);
             IF number % 100 = 0 THEN COMMIT; END IF;
         END LOOP; END $$"
    )]);
}

fn purchase(id: i64) -> String {
    format!("SELECT FROM purchases WHERE id = {id}")
}

/// `target` is on the backlog if the servers are near, and else on the pace beside pgbench.
pub fn pgbench(transactions: i64, round_trip: Duration, target: f64) -> Vec<Line> {
    const CLIENTS: i64 = 4;
    let (source, scale, each) = (Source::shop(&[]), scaled(5), (transactions / CLIENTS).max(1));
    let create = |source: &Source, db: &Db| {
        run_pgbench(source, db, &["--initialize", "--init-steps=dtp"]);
        db.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    };
    create(&source, &source.pg);
    run_pgbench(&source, &source.pg, &["-i", "--init-steps=Gv", &format!("--scale={scale}")]);
    source.pg.sql(&format!("ALTER PUBLICATION bench ADD TABLE {}", BANK.join(", ")));
    source.start_afresh();

    let race = Race::new(source, round_trip, create);
    race.load_all();
    let Race { source, .. } = &race;
    // A purchase marks the end.
    let write = |mark: i64| {
        let args = ["--no-vacuum", &format!("-c{CLIENTS}"), &format!("-t{each}")];
        run_pgbench(source, &source.pg, &args);
        source.pg.buy(mark..=mark);
    };
    let count = (each * CLIENTS, "transactions/s");
    let work = format!("{} transactions of pgbench, at scale {scale}", grouped(count.0));
    write(1);
    source.pg.sql("CHECKPOINT");
    let seconds = race.run(&purchase(1), &BANK);
    if round_trip == NEAR {
        return vec![line(format!("a backlog of {work}"), count, seconds, target)];
    }
    let work = format!("{work}, {round_trip:?} away");
    let backlog =
        Line { target: None, ..line(format!("a backlog of {work}"), count, seconds, target) };
    let mut mark = 1;
    let seconds = take_turns(|turn| {
        let walstep = race.start(turn);
        let db = race.database(turn);
        db.wait_until(&format!("SELECT EXISTS ({})", purchase(mark)));
        mark += 1;
        let (started, mut watcher) = (Instant::now(), db.session());
        write(mark);
        let seconds = seconds_until(started, || !watcher.rows(&purchase(mark)).is_empty());
        race.finish(turn, walstep, &BANK);
        seconds
    });
    vec![line(format!("keeping up with {work}"), count, seconds, target), backlog]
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
    /// The ways to the source and to the target, unless they are near.
    distances: Option<[Distance; 2]>,
}

impl Race {
    /// Gives each turn a slot, and a database with `purchases` and what `create` adds, all empty.
    fn new(mut source: Source, round_trip: Duration, create: impl Fn(&Source, &Db)) -> Self {
        let target = server(&[]);
        let distances = (round_trip != NEAR)
            .then(|| [&source.pg, &target].map(|pg| Distance::to(pg.port(), round_trip)));
        let direct = source.pg.url();
        let source_url = distances.as_ref().map_or(direct.to_owned(), |[it, _]| it.url(direct));
        source.rig.set_env("WALSTEP_SOURCE", &source_url);
        for turn in Turn::all() {
            let (name, db) = (turn.name(), target.create_database(&turn.name()));
            source.copy_slot(&name);
            db.sql(SHOP);
            create(&source, &db);
            if turn.who == Contender::Other {
                db.sql(&format!(
                    "CREATE SUBSCRIPTION {name} CONNECTION '{source_url}' PUBLICATION bench
                     WITH (create_slot = false, enabled = false)"
                ));
            }
        }
        Self { target, source, distances }
    }

    fn sink(&self, db: &Db) -> String {
        self.distances.as_ref().map_or(db.url().to_owned(), |[_, it]| it.url(db.url()))
    }

    fn database(&self, turn: Turn) -> Db {
        Db::at(self.target.server.url(&turn.name()))
    }

    /// Has each turn do its first load and stop, so that the race is over the backlog alone.
    fn load_all(&self) {
        for turn in Turn::all() {
            let (name, db) = (turn.name(), self.database(turn));
            if turn.who == Contender::Walstep {
                self.source.rig.ok(&["run", "--once", "--slot", &name, "--sink", &self.sink(&db)]);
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

    /// Gives the process, if it is walstep's turn.
    fn start(&self, turn: Turn) -> Option<Running> {
        let (name, db) = (turn.name(), self.database(turn));
        if turn.who == Contender::Other {
            db.sql(&format!("ALTER SUBSCRIPTION {name} ENABLE"));
            return None;
        }
        Some(self.source.rig.start(&["run", "--slot", &name, "--sink", &self.sink(&db)]))
    }

    fn finish(&self, turn: Turn, walstep: Option<Running>, tables: &[&str]) {
        match walstep {
            Some(walstep) => drop(walstep.stop()),
            None => self.finish_subscription(turn),
        }
        let digests = |db: &Db| tables.iter().map(|table| db.digest(table)).collect::<Vec<_>>();
        assert_eq!(digests(&self.database(turn)), digests(&self.source.pg), "{}", turn.name());
    }

    /// Times each turn until `look` finds a row, and then compares `tables`.
    fn run(&self, look: &str, tables: &[&str]) -> [Vec<f64>; 2] {
        take_turns(|turn| {
            let db = self.database(turn);
            db.each(&["VACUUM", "CHECKPOINT"]);
            let mut watcher = db.session();
            watcher.sql("SET enable_seqscan = off; SET jit = off");
            let (started, mut walstep) = (Instant::now(), self.start(turn));
            let seconds = seconds_until(started, || {
                assert!(walstep.as_mut().is_none_or(|it| it.is_running()), "walstep has ended");
                !watcher.rows(look).is_empty()
            });
            self.finish(turn, walstep, tables);
            seconds
        })
    }
}
