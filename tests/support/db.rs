//! SQL for tests: statements in, Postgres's own text out.

use std::ops::RangeInclusive;

use postgres::{Client, NoTls, SimpleQueryMessage};

use super::{PATIENCE, wait_for};

/// The table that most tests publish.
pub const SHOP: &str = "CREATE TABLE purchases (id bigint PRIMARY KEY, product_id int, \
    quantity int, price numeric(10,2), buyer text, created_at timestamptz DEFAULT now())";

/// The number behind a position such as `0/153A7C8`.
#[track_caller]
pub fn lsn(text: &str) -> u64 {
    let (high, low) = text.split_once('/').unwrap_or_else(|| panic!("{text:?} is no LSN"));
    u64::from_str_radix(high, 16).unwrap() << 32 | u64::from_str_radix(low, 16).unwrap()
}

/// A database. Each call has a connection of its own, so a restart between calls does no harm.
#[derive(Clone)]
pub struct Db {
    url: String,
}

impl Db {
    pub fn at(url: impl Into<String>) -> Self {
        Self { url: url.into() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// A connection that stays open, for a transaction that spans calls.
    #[track_caller]
    pub fn session(&self) -> Session {
        self.try_session().unwrap_or_else(|error| panic!("{}: {error:?}", self.url))
    }

    pub fn try_session(&self) -> Result<Session, postgres::Error> {
        let mut config: postgres::Config = self.url.parse()?;
        config.connect_timeout(PATIENCE).options("-c statement_timeout=10min");
        config.connect(NoTls).map(Session)
    }

    /// Runs a script as one transaction, unless it says `BEGIN` and `COMMIT` itself.
    #[track_caller]
    pub fn sql(&self, script: &str) {
        self.session().sql(script);
    }

    /// Runs each statement as a transaction of its own.
    #[track_caller]
    pub fn each(&self, statements: &[&str]) {
        let mut session = self.session();
        for statement in statements {
            session.sql(statement);
        }
    }

    /// See [`Session::rows`].
    #[track_caller]
    pub fn rows(&self, query: &str) -> Vec<String> {
        self.session().rows(query)
    }

    /// See [`Session::value`].
    #[track_caller]
    pub fn value(&self, query: &str) -> String {
        self.session().value(query)
    }

    #[track_caller]
    pub fn number(&self, query: &str) -> i64 {
        let text = self.value(query);
        text.parse().unwrap_or_else(|_| panic!("{query} gave {text:?}"))
    }

    /// Waits until a query gives true. An error, such as a table not yet made, counts as false.
    #[track_caller]
    pub fn wait_until(&self, query: &str) {
        let mut session = None;
        wait_for(query, || {
            session = session.take().or_else(|| self.try_session().ok());
            let rows = session.as_mut().and_then(|session| session.try_rows(query).ok());
            if rows.is_none() {
                session = None;
            }
            rows.is_some_and(|rows| rows == ["t"])
        });
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        self.number("SHOW server_version_num") as u32 / 10_000
    }

    /// One transaction for each id, which inserts that purchase by `buyer <id>`.
    pub fn buy(&self, ids: RangeInclusive<i64>) {
        self.buy_many(ids, 1);
    }

    /// One transaction for each number `n`, of the `rows` purchases whose ids end at `n * rows`.
    pub fn buy_many(&self, numbers: RangeInclusive<i64>, rows: i64) {
        let (first, last) = numbers.into_inner();
        self.sql(&format!(
            "DO $$ BEGIN FOR n IN {first}..{last} LOOP
                 INSERT INTO purchases SELECT id, id % 50, 1 + id % 3, 19.90, 'buyer ' || id
                 FROM generate_series((n - 1) * {rows}::bigint + 1, n * {rows}::bigint) id;
                 COMMIT;
             END LOOP; END $$"
        ));
    }

    /// How far the WAL is flushed.
    pub fn flushed_lsn(&self) -> String {
        self.value("SELECT pg_current_wal_flush_lsn()")
    }

    /// An expression over the slot `walstep` in `pg_replication_slots`; empty with no such slot.
    #[track_caller]
    pub fn slot(&self, expression: &str) -> String {
        self.value(&slot_query(expression))
    }

    /// Waits until a condition holds for the slot `walstep`.
    #[track_caller]
    pub fn wait_for_slot(&self, condition: &str) {
        self.wait_until(&slot_query(condition));
    }

    /// Whether the slot `walstep` is acknowledged up to `lsn`.
    pub fn confirmed(&self, lsn: &str) -> bool {
        self.slot(&format!("confirmed_flush_lsn >= '{lsn}'")) == "t"
    }

    #[track_caller]
    pub fn wait_for_ack(&self, lsn: &str) {
        self.wait_for_slot(&format!("confirmed_flush_lsn >= '{lsn}'"));
    }

    /// The count and a hash of the rows of a table, or of a query in parentheses.
    #[track_caller]
    pub fn digest(&self, table: &str) -> String {
        self.value(&format!(
            "SELECT count(*), sum(('x' || left(md5(ROW(each.*)::text), 15))::bit(60)::bigint)
             FROM {table} each"
        ))
    }
}

fn slot_query(expression: &str) -> String {
    format!("SELECT {expression} FROM pg_replication_slots WHERE slot_name = 'walstep'")
}

pub struct Session(pub Client);

impl Session {
    #[track_caller]
    pub fn sql(&mut self, script: &str) {
        self.rows(script);
    }

    /// The rows as `psql -At` prints them: columns joined by `|`, and null as nothing.
    #[track_caller]
    pub fn rows(&mut self, query: &str) -> Vec<String> {
        match self.try_rows(query) {
            Ok(rows) => rows,
            Err(error) => panic!("{error:?}\nin: {query:.2000}"),
        }
    }

    /// The rows, one a line.
    #[track_caller]
    pub fn value(&mut self, query: &str) -> String {
        self.rows(query).join("\n")
    }

    pub fn try_rows(&mut self, query: &str) -> Result<Vec<String>, postgres::Error> {
        let messages = self.0.simple_query(query)?;
        let rows = messages.iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|n| row.get(n).unwrap_or("")).collect::<Vec<_>>().join("|"))
        });
        Ok(rows.collect())
    }
}
