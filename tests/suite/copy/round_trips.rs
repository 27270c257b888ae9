//! A batch goes to the copy in one round trip, so the server must judge it before its COMMIT.

use std::time::Duration;

use super::Pair;
use crate::support::Distance;

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t VALUES (0, '')";

#[test]
fn a_run_takes_few_round_trips_to_the_copy_and_one_more_for_each_batch() {
    /// To log in, to read the record and the catalog, and to read the catalog again at the end.
    const FOR_A_RUN: usize = 22;
    /// An idle position moves by the clock.
    const IDLE_MOVES: usize = 3;
    const BATCHES: usize = 30;
    let pair = Pair::loaded(SCHEMA, &["t"]);
    // The server parses a batch under its own settings.
    pair.target.sql("ALTER ROLE CURRENT_USER SET standard_conforming_strings = off");
    for id in 1..=BATCHES {
        pair.source.sql(&format!(
            r#"INSERT INTO t VALUES ({id}, 'a\b"'), (-{id}, '\''); --');
               UPDATE t SET note = note || '\' WHERE id = 0;
               INSERT INTO t VALUES ({id} + 100); DELETE FROM t WHERE id = {id} + 100"#
        ));
    }
    let target = Distance::to(pair.target.port(), Duration::from_millis(2));
    pair.rig.ok(&["run", "--once", "--batch", "1", "--sink", &target.url(pair.target.url())]);
    pair.assert_equal(&["t"]);
    let count = target.take_round_trips();
    assert!((BATCHES..=FOR_A_RUN + IDLE_MOVES + BATCHES).contains(&count), "{count} round trips");
}

#[test]
fn a_batch_that_finds_its_position_moved_or_a_row_missing_commits_nothing() {
    let pair = Pair::loaded(SCHEMA, &["t"]);
    let running = pair.rig.start(&["run"]);
    pair.source.sql("INSERT INTO t VALUES (1, '')");
    pair.target.wait_until("SELECT count(*) = 2 FROM t");
    pair.target.sql("UPDATE walstep.streams SET lsn = lsn + 1");
    pair.source.sql("INSERT INTO t VALUES (2, '')");
    running.wait().says(&["another connection moved its position", "not where we left it"]);
    assert_eq!(pair.target.number("SELECT count(*) FROM t"), 2);

    pair.target.sql("UPDATE walstep.streams SET lsn = lsn - 1; DELETE FROM t WHERE id = 1");
    pair.source.sql("INSERT INTO t VALUES (3, ''); UPDATE t SET note = 'x' WHERE id < 2");
    let refused = pair.rig.run(&["run", "--once"]).exits(1);
    refused.says(&["cannot update public.t (id)=(1)", "the row is not there"]);
    assert_eq!(pair.target.rows("SELECT id || note FROM t ORDER BY id"), ["0", "2"]);
}
