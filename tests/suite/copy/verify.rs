//! `verify` compares the copy with the source at one point.

use super::Pair;
use super::damage::reported;
use crate::support::Meter;
use crate::support::traffic::while_writing;
use crate::support::{Done, Pg, PgBouncer, Rig, assert_mentions, row_ids};

const SCHEMA: &str = "CREATE TABLE stock (id int PRIMARY KEY, n numeric, note text);
    INSERT INTO stock SELECT id, 1.0, '' FROM generate_series(1001, 6000) id;
    CREATE TABLE ledger (n int); ALTER TABLE ledger REPLICA IDENTITY FULL;
    INSERT INTO ledger VALUES (1), (1), (2)";

fn report(done: Done) -> String {
    done.stdout + &done.stderr
}

const WRITE: &str = "UPDATE stock SET n = n + 1 WHERE id = 1001; INSERT INTO ledger VALUES (3)";

#[test]
fn verify_is_exact_under_live_writes_beside_a_run_and_without_one() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    while_writing(&pair.source, WRITE, || {
        let mut running = pair.rig.start(&["run"]);
        pair.target.wait_until("SELECT count(*) > 5 FROM ledger");
        let walsender = pair.source.slot("active_pid");
        for _ in 0..3 {
            pair.rig.ok(&["verify"]).prints(&["2 tables equal"]);
        }
        assert!(running.is_running());
        assert_eq!(pair.source.slot("active_pid"), walsender, "the stream was interrupted");
        running.stop();
        pair.rig.ok(&["verify"]).prints(&["2 tables equal"]);
    });
    pair.applies(&[], &["stock", "ledger"]);
}

#[test]
fn verify_and_a_repair_share_a_pool_of_one_with_the_stream() {
    let mut pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    let Some(pool) = PgBouncer::in_front_of(&pair.target, &[("default_pool_size", "1")]) else {
        return;
    };
    pair.rig.set_env("WALSTEP_SINK", pool.url("postgres"));
    pair.target.sql("DELETE FROM stock WHERE id = 4711");
    while_writing(&pair.source, WRITE, || {
        let running = pair.rig.start(&["run"]);
        pair.target.wait_until("SELECT count(*) > 5 FROM ledger");
        assert_eq!(reported(&pair.rig.run(&["verify"]).exits(1)), [("stock".into(), [1, 0, 0])]);
        pair.rig.ok(&["verify", "--repair"]).prints(&["1 added, 0 changed and 0 deleted"]);
        running.stop();
    });
    pair.applies(&[], &["stock", "ledger"]);
}

#[test]
fn equal_rows_do_not_cross_the_network() {
    const ROW_BYTES: u64 = 3_000_000;
    let schema = "CREATE TABLE keyed (id int PRIMARY KEY, pad text);
        INSERT INTO keyed SELECT id, rpad('', 500, md5(id::text)) FROM generate_series(1, 3000) id;
        CREATE TABLE keyless AS TABLE keyed; ALTER TABLE keyless REPLICA IDENTITY FULL; ANALYZE";
    let tables = ["keyed", "keyless"];
    let mut pair = Pair::new(schema, &tables);
    let meters = [&pair.source, &pair.target].map(|pg| Meter::to(pg.port(), None));
    pair.rig.set_env("WALSTEP_SOURCE", meters[0].url(pair.source.url()));
    pair.rig.set_env("WALSTEP_SINK", meters[1].url(pair.target.url()));
    pair.catch_up();
    assert!(meters.iter().all(|meter| meter.take_bytes() > ROW_BYTES));
    pair.target.sql("UPDATE keyed SET pad = '' WHERE id = 7; DELETE FROM keyless WHERE id = 7");
    for (command, code) in [(&["verify"][..], 1), (&["verify", "--repair"], 0), (&["verify"], 0)] {
        pair.rig.run(command).exits(code);
        let bytes = meters.each_ref().map(Meter::take_bytes);
        assert!(bytes.iter().all(|&it| it < ROW_BYTES / 6), "{command:?}: {bytes:?}");
    }
    pair.assert_equal(&tables);
}

#[test]
fn a_verify_that_waits_for_a_writer_holds_up_no_row_and_its_ctrl_c_leaves_the_run_alone() {
    const TEMPORARY: &str = "FROM pg_replication_slots WHERE temporary";
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    let delivers = |id: i64| {
        pair.source.sql(&format!("INSERT INTO stock VALUES ({id})"));
        pair.target.wait_until(&format!("SELECT count(*) = 1 FROM stock WHERE id = {id}"));
    };
    let mut running = pair.rig.start(&["run"]);
    delivers(1);
    let mut writer = pair.source.session();
    writer.sql("BEGIN; INSERT INTO ledger VALUES (9)");
    let mut verifying = pair.rig.start(&["verify"]);
    pair.source.wait_until(&format!("SELECT count(*) = 1 {TEMPORARY}"));
    delivers(2);
    assert!(verifying.is_running());
    verifying.signal(libc::SIGINT);
    verifying.wait().exits(75).hides(&["equal"]);
    pair.source.wait_until(&format!("SELECT count(*) = 0 {TEMPORARY}"));
    delivers(3);

    let verifying = pair.rig.start(&["verify"]);
    pair.source.wait_until(&format!("SELECT count(*) = 1 {TEMPORARY}"));
    delivers(4);
    writer.sql("COMMIT");
    verifying.wait().exits(0).prints(&["2 tables equal"]);
    assert!(running.is_running());
}

#[test]
fn an_excepted_table_or_column_is_neither_compared_nor_mended() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    pair.target.sql("UPDATE stock SET note = 'ours'; DELETE FROM ledger");
    let except = ["verify", "--verify-except", "stock.note", "--verify-except", "public.ledger"];
    pair.rig.ok(&except).prints(&["1 table equal"]);
    pair.target.sql("UPDATE stock SET n = 2 WHERE id = 2000");
    assert_eq!(reported(&pair.rig.run(&except).exits(1)), [("stock".into(), [0, 0, 1])]);
    let repair = || pair.rig.ok(&[&except[..], &["--repair"]].concat());
    assert_eq!(pair.written_by(&["stock"], repair), [[2000]]);
    assert_eq!(pair.target.rows("SELECT DISTINCT n, note FROM stock"), ["1.0|ours"]);
    assert_eq!(pair.target.value("SELECT count(*) FROM ledger"), "0");
    let misspelt = ["verify", "--verify-except", "stock.notes", "--table", "stock"];
    let done = pair.rig.run(&misspelt).exits(1).says(&["stock.notes names no published"]);
    assert_eq!(reported(&done), [("stock".into(), [0, 0, 5000])]);
}

#[test]
fn verify_names_the_table_its_counts_some_keys_and_the_repair() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    pair.target.sql(
        "UPDATE stock SET n = 2 WHERE id = 4711; DELETE FROM stock WHERE id IN (1234, 5678);
         INSERT INTO stock VALUES (9999)",
    );
    let drifted = pair.target.digest("stock");
    let report = report(pair.rig.run(&["verify"]).exits(1)).replace(',', "");
    assert_mentions(&report, &["stock", "5000", "4999", "4711", "1234", "9999"]);
    assert_eq!(pair.target.digest("stock"), drifted);

    let (_, repair) = report.split_once("to repair it: walstep ").expect("the repair");
    let repair = repair.lines().next().unwrap().trim_end_matches(['`', '.']);
    assert!(!repair.contains("ledger"), "{repair}");
    let repair = || pair.rig.ok(&Vec::from_iter(repair.split_whitespace()));
    assert_eq!(pair.written_by(&["stock"], repair), [[1234, 4711, 5678]]);
    pair.assert_equal(&["stock"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn verify_sees_the_smallest_differences() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    for (table, drift) in [
        ("stock", "UPDATE stock SET n = 1.00 WHERE id = 2000"),
        ("stock", "UPDATE stock SET note = NULL WHERE id = 2000"),
        ("ledger", "INSERT INTO ledger VALUES (7), (7)"),
        ("ledger", "UPDATE ledger SET n = 2 WHERE n = 1"),
        ("ledger", "TRUNCATE ledger"),
    ] {
        pair.target.sql(drift);
        assert_mentions(&report(pair.rig.run(&["verify"]).exits(1)), &[table]);
        pair.rig.ok(&["verify", "--repair", "--table", table]);
        pair.assert_equal(&[table]);
    }
}

#[test]
fn verify_ignores_the_order_of_rows_and_the_copys_own_columns() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    pair.target.sql("UPDATE stock SET n = n WHERE id % 2 = 0; ALTER TABLE stock ADD own serial");
    pair.rig.ok(&["verify"]);
    pair.rig.run(&["verify", "--sink", "stdout"]).exits(2);
}

#[test]
fn verify_consumes_no_stream_that_goes_to_another_sink() {
    let (source, target) = (Pg::start(), Pg::start());
    let rig = Rig::shop(&source);
    rig.drain(&[]);
    source.buy(1..=1);
    rig.run(&["verify", "--sink", target.url()]).exits(2).says(&["another sink"]);
    assert_eq!(target.value("SELECT to_regclass('purchases') IS NULL"), "t");
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    rig.ok(&["run", "--once", "--sink", target.url()]).says(&["WARN", "last went to a stdout"]);
}

#[test]
fn a_verify_that_is_stopped_gives_no_all_clear() {
    let pair = Pair::loaded(SCHEMA, &["stock"]);
    let mut writer = pair.source.session();
    writer.sql("BEGIN; DELETE FROM stock");
    let verifying = pair.rig.start(&["verify"]);
    pair.source.wait_until("SELECT count(*) = 1 FROM pg_replication_slots WHERE temporary");
    pair.rig.ok(&["stop"]);
    verifying.wait().exits(75).says(&["before it had finished"]);
}
