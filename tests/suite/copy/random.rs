//! Seeded runs: pgbench while walstep is killed, and random changes of rows and columns.

use std::time::Duration;

use super::Pair;
use crate::support::{Db, Pg, Rng};

const BANK: [&str; 4] =
    ["pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history"];

/// Whether the copy has its rows. If so, one snapshot of it must show the four totals equal.
#[track_caller]
fn books_balance(copy: &Db) -> bool {
    // A statement's snapshot precedes its wait for a table's lock, so the locks come first.
    let totals = copy.session().try_rows(&format!(
        "BEGIN; LOCK {} IN ACCESS SHARE MODE;
         SELECT (SELECT sum(abalance) FROM pgbench_accounts),
                (SELECT sum(tbalance) FROM pgbench_tellers),
                (SELECT sum(bbalance) FROM pgbench_branches),
                (SELECT sum(delta) FROM pgbench_history)",
        BANK.join(", ")
    ));
    let Ok([totals]) = totals.as_deref() else { return false };
    let all: Vec<_> = totals.split('|').collect();
    assert!(
        all.iter().all(|total| *total == all[0]),
        "accounts|tellers|branches|history: {totals}"
    );
    !all[0].is_empty()
}

#[ignore = "runs in make test-long"]
#[test]
fn pgbench_balances_at_every_look_while_walstep_is_killed_from_the_first_load_on() {
    let (source, mut rng) = (Pg::start(), Rng::from_env(5));
    let pgbench = source.server.program("pgbench");
    let mut set_up = source.server.command("pgbench");
    set_up.args(["-i", "-I", "dtGp", source.url()]);
    crate::support::sandbox::output(set_up).unwrap();
    let pair =
        Pair::of(source, Pg::start(), "ALTER TABLE pgbench_history REPLICA IDENTITY FULL", &BANK);
    let workload = ["-n", "-c", "2", "-R", "300", "-T", "600", pair.source.url()];
    let mut traffic = pair.rig.start_program(pgbench, &workload, |_| {});
    pair.source.wait_until("SELECT count(*) > 0 FROM pgbench_history");

    let loading = "SELECT count(*) > 0 FROM pg_stat_progress_copy WHERE tuples_processed > 0";
    let (mut kills_before, mut kills_after) = (0, 0);
    while kills_after < 12 {
        let mut running = pair.rig.start(&["run"]);
        let mut is_loaded = books_balance(&pair.target);
        match kills_before {
            // The first kills fall anywhere, the next amid the rows, and then the load may end.
            _ if is_loaded => {}
            0..3 => std::thread::sleep(Duration::from_millis(rng.range(0..=150) as u64)),
            3..6 => running.wait_for("rows on their way", |_| {
                pair.target.value(loading) == "t" || books_balance(&pair.target)
            }),
            _ => running.wait_for("the first load", |_| books_balance(&pair.target)),
        }
        for _ in 0..if is_loaded { rng.range(1..=6) } else { 0 } {
            std::thread::sleep(Duration::from_millis(rng.range(0..=60) as u64));
            assert!(books_balance(&pair.target), "the rows are gone again");
        }
        assert_eq!(running.kill().code, None);
        is_loaded = books_balance(&pair.target);
        *if is_loaded { &mut kills_after } else { &mut kills_before } += 1;
    }
    assert!(kills_before > 0 && traffic.is_running());
    traffic.kill();
    pair.source
        .wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
    pair.follows(&[], &BANK);
}

const TABLES: [&str; 3] = ["keyed", "keyless", "parted"];

const SCHEMA: &str = "
    CREATE TABLE keyed (id int PRIMARY KEY, n int, big text);
    ALTER TABLE keyed ALTER big SET STORAGE EXTERNAL;
    CREATE TABLE keyless (LIKE keyed INCLUDING STORAGE); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE parted (LIKE keyed INCLUDING ALL) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (20);
    CREATE TABLE high PARTITION OF parted DEFAULT";

/// Keys are few, so that changes meet. A statement may fail, and its savepoint is then undone.
fn row_change(rng: &mut Rng) -> String {
    let (table, id, other) = (rng.pick(&TABLES), rng.below(40), rng.below(40));
    let some = format!("WHERE id BETWEEN {id} AND {}", id + rng.below(8));
    match rng.below(100) {
        0..35 => format!(
            "INSERT INTO {table} (id, n, big) \
             SELECT id, nullif(id % 3, 0), repeat('x', id % 2 * 3000)
             FROM generate_series({id}, {id} + {other} / 4) id ON CONFLICT DO NOTHING"
        ),
        35..55 => format!("UPDATE {table} SET n = coalesce(n, 0) + 1 {some}"),
        55..62 => format!("UPDATE {table} SET big = repeat('{other}', {other} * 100) {some}"),
        62..80 => format!("UPDATE {table} SET id = {other} WHERE id = {id}"),
        80..90 => format!("DELETE FROM {table} {some}"),
        90..99 => format!("DELETE FROM {table} WHERE ctid = (SELECT min(ctid) FROM {table})"),
        _ => format!("TRUNCATE {table}"),
    }
}

fn column_change(rng: &mut Rng) -> String {
    let (table, column, other) = (rng.pick(&TABLES), rng.below(3), rng.below(3));
    let action = match rng.below(6) {
        0 | 1 => format!("ADD c{column} int NOT NULL DEFAULT {}", rng.below(100)),
        2 => format!("DROP c{column}"),
        3 => format!("RENAME c{column} TO c{other}"),
        4 => format!("ALTER c{column} TYPE {}", rng.pick(&["text", "bigint", "numeric(9,2)"])),
        _ => format!("ALTER n TYPE {} USING n + 1", rng.pick(&["int", "bigint"])),
    };
    format!("ALTER TABLE {table} {action}")
}

/// Rounds take turns: rows only, so that no resync can hide a wrong result, and columns too.
/// Every other pair of rounds is written while walstep runs, and the rest is a backlog.
fn random_changes_end_equal(seed: u64, batch: Option<&str>) {
    let (mut pair, mut rng) = (Pair::loaded(SCHEMA, &TABLES), Rng::from_env(seed));
    if let Some(batch) = batch {
        pair.rig.set_env("WALSTEP_BATCH", batch);
    }
    let (mut session, mut done) = (pair.source.session(), 0);
    for round in 0..8 {
        let running = (round % 4 >= 2).then(|| pair.rig.start(&["run"]));
        for _ in 0..60 {
            session.sql("BEGIN");
            for _ in 0..rng.range(1..=6) {
                let is_ddl = round % 2 == 1 && rng.one_in(12);
                let change = if is_ddl { column_change(&mut rng) } else { row_change(&mut rng) };
                match session.try_rows(&format!("SAVEPOINT s; {change}")) {
                    Ok(_) => done += 1,
                    Err(_) => session.sql("ROLLBACK TO s"),
                }
            }
            session.sql(if rng.one_in(10) { "ROLLBACK" } else { "COMMIT" });
        }
        if let Some(mut running) = running {
            running.wait_for("a start", |it| !it.log().is_empty());
            running.stop();
        }
        println!("round {round}");
        pair.follows(&[], &TABLES);
    }
    assert!(done > 1000, "only {done} statements worked");
}

#[ignore = "runs in make test-long"]
#[test]
fn random_changes_end_with_equal_tables_one_transaction_at_a_time() {
    random_changes_end_equal(6, Some("1"));
}

#[ignore = "runs in make test-long"]
#[test]
fn random_changes_end_with_equal_tables_in_batches() {
    random_changes_end_equal(7, None);
}
