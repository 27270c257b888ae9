//! The pause of a cutover, as an application behind PgBouncer sees it.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::report::{Figure, Line, Target, grouped};
use crate::stage::{lifetime, rounds, seconds_until, server};
use crate::support::{Db, Distance, Pg, PgBouncer, Rig};

/// Transactions a second.
const RATE: i64 = 200;

/// `rows` are spread over the `tables`, each of which has a sequence.
pub fn pause(rows: i64, tables: i64, round_trip: Duration, bound: f64) -> Vec<Line> {
    vec![Stage::new(rows, tables, round_trip).line(bound)]
}

pub fn against_restore(rows: i64, bound: f64, times_shorter: f64) -> Vec<Line> {
    let stage = Stage::new(rows, 1, Duration::ZERO);
    let restores = Figure::new("s", (0..rounds()).map(|round| stage.dump_and_restore(round)));
    let alone = stage.line(bound);
    let compared = Line {
        work: alone.work.clone(),
        walstep: alone.walstep.clone(),
        against: Some(("`pg_dump` piped into `psql`", restores)),
        target: Some(Target::AtMost(1.0 / times_shorter)),
    };
    vec![alone, compared]
}

struct Stage {
    rig: Rig,
    pooler: PgBouncer,
    source: Pg,
    target: Pg,
    rows: i64,
    tables: i64,
    /// From walstep to either server.
    round_trip: Duration,
}

impl Stage {
    fn new(rows: i64, tables: i64, round_trip: Duration) -> Self {
        let (source, target) = (server(&[]), server(&[]));
        let each = rows / tables;
        source.sql(&format!(
            "DO $$ BEGIN FOR n IN 1..{tables} LOOP
                 EXECUTE format('CREATE TABLE t%s (id bigserial PRIMARY KEY, quantity int, price numeric(10,2),
                                                   buyer text, created_at timestamptz DEFAULT now());
                                 INSERT INTO t%1$s (quantity, price, buyer)
                                 SELECT 1, 19.90, md5(n::text) FROM generate_series(1, {each}) n;
                                 CREATE INDEX ON t%1$s (buyer)', n);
                 IF n % 100 = 0 THEN COMMIT; END IF;
             END LOOP; END $$"
        ));
        source.each(&["VACUUM (FREEZE, ANALYZE)", "CHECKPOINT"]);
        let pooler = PgBouncer::in_front_of(&source, &[]).expect("these rows need PgBouncer");
        let rig = Rig::bare().with_programs_of(&target).with_env("WALSTEP_MIRROR", "true");
        Stage { rig, pooler, source, target, rows, tables, round_trip }
    }

    fn line(mut self, bound: f64) -> Line {
        let mut work = format!("the pause, at {} rows", grouped(self.rows));
        if self.tables > 1 {
            work += &format!(" in {} tables with their sequences", grouped(self.tables));
        }
        if !self.round_trip.is_zero() {
            work += &format!(", {:?} away", self.round_trip);
        }
        let walstep = Figure::new("s", (0..rounds()).map(|round| self.cut_over(round)));
        Line { work, walstep, against: None, target: Some(Target::AtMost(bound)) }
    }

    fn dump_and_restore(&self, round: usize) -> f64 {
        let db = self.target.create_database(&format!("restored{round}"));
        let script = format!("pg_dump {} | psql -q {}", self.source.url(), db.url());
        let seconds = lifetime(|| self.rig.start_program("sh", &["-c", &script], |_| {}));
        assert_eq!(self.count(&db), self.count(&self.source));
        seconds
    }

    /// Moves the source to a new database, and gives the longest time between two commits.
    fn cut_over(&mut self, round: usize) -> f64 {
        let name = format!("round{round}");
        let db = self.target.create_database(&name);
        for (variable, pg, url) in [
            ("WALSTEP_SOURCE", &self.source, self.source.url()),
            ("WALSTEP_SINK", &self.target, db.url()),
        ] {
            let far =
                (!self.round_trip.is_zero()).then(|| Distance::to(pg.port(), self.round_trip));
            self.rig.set_env(variable, far.map_or(url.to_owned(), |it| it.url(url)));
        }
        self.rig.ok(&["init", "--all-tables"]);
        lifetime(|| self.rig.start(&["run", "--once"]));
        self.target.sql("CHECKPOINT");
        let _stream = self.rig.start(&["run"]);

        let [pause, switch, resume] = self.add_pool(&name);
        let cutover = ["cutover", "--pause", &pause, "--switch", &switch, "--resume", &resume];
        let before = self.count(&self.source);
        let (longest, written) = self.while_writing(&name, || {
            lifetime(|| self.rig.start(&cutover));
        });
        assert_eq!(self.count(&db), before + written, "the application's rows");
        self.rig.ok(&["drop", "--yes"]);
        longest.as_secs_f64()
    }

    /// Adds a pool that leads to the source. Gives the commands that pause, switch and resume it.
    fn add_pool(&self, name: &str) -> [String; 3] {
        let config = self.pooler.server.folder().join("config");
        let text = fs::read_to_string(&config).unwrap();
        let (_, settings) = text.split_once("[pgbouncer]").unwrap();
        let leading_to = |pg: &Pg, database: &str| {
            let pool = format!("{name} = host=127.0.0.1 port={} dbname={database}", pg.port());
            format!("[databases]\n{pool}\n[pgbouncer]{settings}")
        };
        fs::write(&config, leading_to(&self.source, "postgres")).unwrap();
        self.pooler.session("pgbouncer").sql("RELOAD");
        self.rig.write("switched", leading_to(&self.target, name));
        let admin = |command: &str| format!("psql {} -c '{command}'", self.pooler.url("pgbouncer"));
        let switch = format!("cat switched >{} && {}", config.display(), admin("RELOAD"));
        [admin(&format!("PAUSE {name}")), switch, admin(&format!("RESUME {name}"))]
    }

    /// Writes to the tables in turn, from a second before `work` until a second after it. Gives the
    /// longest time between two commits, and their number.
    fn while_writing(&self, pool: &str, work: impl FnOnce()) -> (Duration, i64) {
        let (done, written) = (AtomicBool::new(false), AtomicI64::new(0));
        let write = || {
            let mut session = self.pooler.session(pool);
            let (started, mut last, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
            while !done.load(SeqCst) {
                let number = written.load(SeqCst);
                let due = started + Duration::from_secs_f64(number as f64 / RATE as f64);
                sleep(due.saturating_duration_since(Instant::now()));
                let table = 1 + number % self.tables;
                session.sql(&format!(
                    "INSERT INTO t{table} (quantity, price, buyer) VALUES (1, 19.90, md5('{number}'));
                     UPDATE t{table} SET quantity = quantity + 1 WHERE id = 1"
                ));
                longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
                written.fetch_add(1, SeqCst);
            }
            longest
        };
        let longest = thread::scope(|scope| {
            let application = scope.spawn(write);
            let await_writes = || {
                let enough = written.load(SeqCst) + RATE;
                seconds_until(Instant::now(), || {
                    written.load(SeqCst) >= enough || application.is_finished()
                });
            };
            let stop = Stop(&done);
            await_writes();
            work();
            await_writes();
            drop(stop);
            application.join().unwrap()
        });
        (longest, written.into_inner())
    }

    fn count(&self, db: &Db) -> i64 {
        let counts = (1..=self.tables).map(|table| format!("SELECT count(*) FROM t{table};"));
        db.rows(&counts.collect::<String>()).iter().map(|it| it.parse::<i64>().unwrap()).sum()
    }
}

/// Ends the application, after a panic too.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
