//! Work on a source that runs beside walstep: steady writes, and DDL at the worst moment.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::{Db, Session};

/// Runs `statement` over and over, each time as a transaction, for as long as `work` takes.
pub fn while_writing<T>(db: &Db, statement: &str, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (stopped, mut session) = (AtomicBool::new(false), db.session());
    session.sql(statement);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stopped.load(SeqCst) {
                session.sql(statement);
                thread::sleep(Duration::from_millis(2));
            }
        });
        let _stop = Stop(&stopped);
        work()
    })
}

/// Commits `ddl` after the point of the snapshot that `start` sets off, and before its locks.
///
/// Creating a slot waits for the transactions that are open, then for those that opened
/// meanwhile, and for no third generation.
pub fn between_point_and_lock<T>(source: &Db, ddl: &str, start: impl FnOnce() -> T) -> T {
    let begin = |statement: &str| {
        let mut session = source.session();
        session.sql(&format!("BEGIN; SELECT pg_current_xact_id(); {statement}"));
        session
    };
    let blocks_someone = |session: &mut Session| {
        let pid = session.value("SELECT pg_backend_pid()");
        source.wait_until(&format!(
            "SELECT bool_or({pid} = ANY (pg_blocking_pids(pid))) FROM pg_stat_activity"
        ));
    };
    let mut open = begin("");
    let started = start();
    for statement in ["", ddl] {
        blocks_someone(&mut open);
        std::mem::replace(&mut open, begin(statement)).sql("COMMIT");
    }
    blocks_someone(&mut open);
    open.sql("COMMIT");
    started
}
