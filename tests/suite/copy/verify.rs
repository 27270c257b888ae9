//! `verify` compares the copy with the source at one point.

use super::Pair;
use crate::support::traffic::while_writing;
use crate::support::{Done, Pg, Rig, assert_mentions, row_ids};

const SCHEMA: &str = "CREATE TABLE stock (id int PRIMARY KEY, n numeric, note text);
    INSERT INTO stock SELECT id, 1.0, '' FROM generate_series(1001, 6000) id;
    CREATE TABLE ledger (n int); ALTER TABLE ledger REPLICA IDENTITY FULL;
    INSERT INTO ledger VALUES (1), (1), (2)";

fn report(done: Done) -> String {
    done.stdout + &done.stderr
}

#[test]
fn verify_is_exact_under_live_writes_and_takes_over_from_a_run() {
    let pair = Pair::loaded(SCHEMA, &["stock", "ledger"]);
    let write = "UPDATE stock SET n = n + 1 WHERE id = 1001; INSERT INTO ledger VALUES (3)";
    while_writing(&pair.source, write, || {
        let running = pair.rig.start(&["run"]);
        pair.target.wait_until("SELECT count(*) > 5 FROM ledger");
        for _ in 0..3 {
            pair.rig.ok(&["verify"]);
        }
        running.wait().exits(0);
    });
    pair.applies(&[], &["stock", "ledger"]);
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

    let (_, repair) = report.split_once("walstep snapshot").expect("the repair");
    let repair = repair.lines().next().unwrap().trim_end_matches(['`', '.']);
    assert!(!repair.contains("ledger"), "{repair}");
    pair.rig.ok(&["snapshot"].into_iter().chain(repair.split_whitespace()).collect::<Vec<_>>());
    pair.rig.ok(&["verify"]);
}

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
        pair.rig.ok(&["snapshot", "--table", table]);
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
