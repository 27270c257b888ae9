//! A PgBouncer in front of a copy, and another client of its pool who looks for walstep's traces.

use std::collections::BTreeSet;

use postgres::NoTls;

use crate::support::{PATIENCE, Pg, PgBouncer, Session};

/// PgBouncer itself sets the five that are left out, for each client.
const TRACES: &str = "
    SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
        ('application_name', 'client_encoding', 'DateStyle', 'standard_conforming_strings', 'TimeZone')
    UNION ALL SELECT 'the statement ' || statement FROM pg_prepared_statements
    UNION ALL SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";

pub struct Pooler {
    pub bouncer: PgBouncer,
    database: String,
    bystander: Option<Session>,
    pub leaks: BTreeSet<String>,
}

impl Pooler {
    /// Each transaction gets another of the server's sessions. `None` if there is no PgBouncer.
    pub fn in_front_of(target: &Pg, database: &str) -> Option<Self> {
        let settings =
            [("server_round_robin", "1"), ("min_pool_size", "3"), ("server_login_retry", "0.2")];
        let bouncer = PgBouncer::in_front_of(target, &settings)?;
        Some(Self { bouncer, database: database.into(), bystander: None, leaks: BTreeSet::new() })
    }

    /// Notes what the next session of the pool has been left with, if the server is up.
    pub fn look(&mut self) {
        let leaks = self.ask(TRACES);
        self.leaks.extend(leaks.unwrap_or_default());
    }

    pub fn ask(&mut self, query: &str) -> Option<Vec<String>> {
        let connect = || {
            let mut config: postgres::Config = self.bouncer.url(&self.database).parse().unwrap();
            config.connect_timeout(PATIENCE).connect(NoTls).ok().map(Session)
        };
        let mut session = self.bystander.take().or_else(connect)?;
        let rows = session.try_rows(query).ok()?;
        self.bystander = Some(session);
        Some(rows)
    }
}
