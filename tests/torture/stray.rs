//! Stray writes to a copy's table `shelf`, and their repair.
//!
//! The writers change only the table's first rows, and the stray writes only the others. No migration
//! resyncs it. So nothing but a repair can make a copy end with the source's rows.

use std::thread::sleep;

use crate::fault::{RECOVERY, millis};
use crate::lane::Lane;
use crate::support::{Db, Rng, Running, Session};

pub const SCHEMA: &str = "
    CREATE TABLE shelf (id int PRIMARY KEY, token bigint);
    INSERT INTO shelf SELECT id, id FROM generate_series(1, 300) id";

const LAST_WRITTEN: i64 = 20;

/// A statement for the source.
pub fn write(rng: &mut Rng) -> String {
    format!("UPDATE shelf SET token = token + 1 WHERE id = {}", rng.range(1..=LAST_WRITTEN))
}

pub fn contents(db: &Db) -> Vec<String> {
    let rows = db.session().try_rows("SELECT 'shelf', * FROM shelf ORDER BY id");
    rows.unwrap_or_else(|error| vec![format!("{error:?}")])
}

/// Deletes, changes and adds a row in the copy of the sink `at`. Gives the id of the changed row.
pub fn damage(lane: &mut Lane, at: usize, rng: &mut Rng) -> i64 {
    let [deleted, changed] = [LAST_WRITTEN + 1..=150, 151..=300].map(|ids| rng.range(ids));
    let token = rng.range(1000..=1 << 30);
    let script = format!(
        "SET lock_timeout = '1s'; DELETE FROM shelf WHERE id = {deleted};
         INSERT INTO shelf SELECT {token}, 0 FROM shelf LIMIT 1 ON CONFLICT DO NOTHING;
         UPDATE shelf SET token = {token} WHERE id = {changed} RETURNING id"
    );
    // A first load counts as finished once the stream has gone past it.
    lane.recover();
    lane.wait("the stray write is made", RECOVERY, |lane| {
        ask(lane, at, &script).is_some_and(|(_, rows)| rows.len() == 1)
    });
    changed
}

/// Kills a repair, or the walstep that works for it, or both, in or just after its transaction.
pub fn kill_a_repair(lane: &mut Lane, at: usize, changed: i64, rng: &mut Rng) {
    const IS_AWAITED: &str = "SELECT count(*) > 0 FROM pg_locks
        WHERE NOT granted AND transactionid = pg_current_xact_id()::xid";
    // The repair has to wait for this row.
    let lock = format!("BEGIN; SELECT 1 FROM shelf WHERE id = {changed} FOR UPDATE");
    let (mut blocker, mut repair): (Option<Session>, _) = (None, None);
    lane.wait("the repair writes", RECOVERY, |lane| {
        blocker = blocker.take().or_else(|| Some(ask(lane, at, &lock)?.0));
        let Some(session) = &mut blocker else { return false };
        // If the target has crashed, the lock was gone for a while.
        let has_missed = keep_repairing(lane, at, &mut repair);
        let is_awaited = session.try_rows(IS_AWAITED).map(|rows| rows == ["t"]);
        blocker.take_if(|_| is_awaited.is_err());
        has_missed || is_awaited.unwrap_or(false)
    });
    if rng.one_in(2) {
        blocker = None;
        sleep(millis(rng, 20));
    }
    let victims = rng.below(3);
    if victims != 0 {
        lane.end(libc::SIGKILL);
    }
    if victims != 1 {
        repair = None;
    }
    drop(blocker);
    finish(lane, at, repair);
}

pub fn repair(lane: &mut Lane, at: usize) {
    finish(lane, at, None);
}

fn finish(lane: &mut Lane, at: usize, mut repair: Option<Running>) {
    lane.wait("a repair succeeds", RECOVERY, |lane| keep_repairing(lane, at, &mut repair));
    lane.end_repairs();
}

/// Starts a repair, and again after each exit 75. Gives true once it has succeeded.
fn keep_repairing(lane: &mut Lane, at: usize, repair: &mut Option<Running>) -> bool {
    if repair.get_or_insert_with(|| lane.start_repair(at)).is_running() {
        return false;
    }
    let done = repair.take().unwrap().wait();
    assert!(matches!(done.code, Some(0 | 75)), "a repair has failed: {done:?}");
    done.code == Some(0)
}

/// `None` if the copy is away, or the script has failed.
fn ask(lane: &Lane, at: usize, script: &str) -> Option<(Session, Vec<String>)> {
    let mut session = lane.sinks[at].target()?.try_session().ok()?;
    let rows = session.try_rows(script).ok()?;
    Some((session, rows))
}
