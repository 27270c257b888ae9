//! Under random writes, migrations and kills, a receiver that starts empty ends equal to the table, and
//! no row that is read disagrees with the changes around it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value};

use super::assert_ids_rise;
use crate::support::{Db, Pg, Rig, Rng, variable};

const ROWS: i64 = 4000;
const PACE: Duration = Duration::from_millis(10);
const LARGE: &str =
    "(SELECT string_agg(md5(random()::text || g), '') FROM generate_series(1, 80) g)";

fn write(source: &Db, seed: u64, is_over: &AtomicBool) {
    let (rng, session) = (&mut Rng::new(seed), &mut source.session());
    while !is_over.load(SeqCst) {
        let (id, other) = (rng.range(1..=ROWS), rng.range(-ROWS..=2 * ROWS));
        let some = format!("id BETWEEN {id} AND {id} + 10");
        let statement = match rng.below(200) {
            0 => "ALTER TABLE t ADD spare int".to_owned(),
            1 => "ALTER TABLE t DROP spare".to_owned(),
            2 if rng.one_in(3) => rng
                .pick(&[
                    "VACUUM FULL t",
                    "ALTER TABLE t ALTER id TYPE int8",
                    "ALTER TABLE t ALTER id TYPE int4",
                ])
                .to_string(),
            2..30 => format!("INSERT INTO t VALUES ({other}, 0, {LARGE})"),
            30..50 => format!("DELETE FROM t WHERE id = {id}"),
            // Every tenth row has a large value.
            50..110 => format!(
                "UPDATE t SET id = {other}, version = version + 1 WHERE id = {id} / 10 * 10"
            ),
            110..130 => {
                format!("UPDATE t SET body = {LARGE}, version = version + 1 WHERE id = {id}")
            }
            130..140 => {
                format!("UPDATE t SET version = version + 1 WHERE {some}; SELECT pg_sleep(0.01)")
            }
            _ => format!("UPDATE t SET version = version + 1 WHERE {some}"),
        };
        let _a_key_may_be_taken_or_a_column_missing = session.try_rows(&statement);
        // A stream that cannot keep up leaves no room for a backfill.
        thread::sleep(PACE);
    }
}

/// What a receiver holds that applies the events in order, and keeps what an event leaves out.
fn apply(events: &[Value]) -> BTreeMap<i64, Map<String, Value>> {
    let mut rows = BTreeMap::<i64, Map<String, Value>>::new();
    for event in events {
        let old_id = event["before"]["id"].as_i64().or(event["key"]["id"].as_i64()).unwrap();
        let known = rows.remove(&old_id);
        let Some(after) = event["after"].as_object() else { continue };
        if let Some(known) = &known {
            let step = i64::from(event["op"] == "update");
            let version = known["version"].as_i64().unwrap();
            assert_eq!(after["version"], version + step, "{:.400}", event.to_string());
        }
        let mut row = known.unwrap_or_default();
        row.extend(after.clone());
        rows.insert(after["id"].as_i64().unwrap(), row);
    }
    rows
}

#[test]
fn a_backfill_under_writes_migrations_and_kills_ends_equal_to_the_table() {
    let source = Pg::start();
    let schema = "CREATE TABLE t(id int PRIMARY KEY, version int, body text);
                  ALTER TABLE t ALTER body SET STORAGE EXTERNAL";
    let rig = Rig::follow(&source, schema, &["t"]).with_env("WALSTEP_SINK", "file:events");
    let rng = &mut Rng::from_env(1);
    for _ in 0..variable("ROUNDS", 1) {
        source.sql(&format!(
            "TRUNCATE t;
             INSERT INTO t SELECT id, 0, CASE WHEN id % 10 = 0 THEN {LARGE} || id END
             FROM generate_series(1, {ROWS}) id"
        ));
        rig.ok(&["run", "--once"]);
        let earlier = rig.json_lines("events").len();
        rig.ok(&["backfill"]);
        let is_over = &AtomicBool::new(false);
        thread::scope(|scope| {
            for seed in [rng.next_u64(), rng.next_u64()] {
                let source = &source;
                scope.spawn(move || write(source, seed, is_over));
            }
            let _writers_end_even_after_a_failure = SetOnDrop(is_over);
            let cursor = || std::fs::read(rig.state("backfill")).unwrap_or_default();
            let is_complete = || rig.state("requests").read_dir().unwrap().next().is_none();
            for _ in 0..4 {
                let mut running = rig.start(&["run"]);
                for _ in 0..rng.range(1..=3) {
                    let before = cursor();
                    running.wait_for("a part", |_| cursor() != before || is_complete());
                }
                running.kill();
            }
            rig.start(&["run"]).wait_for("the end of the backfill", |_| is_complete());
        });
        rig.ok(&["run", "--once"]);

        let events = &rig.json_lines("events")[earlier..];
        assert_ids_rise(events);
        let held = apply(events).into_iter().map(|(id, row)| {
            let body = row.get("body").map_or("missing", |body| body.as_str().unwrap_or_default());
            format!("{id}|{}|{body}", row["version"])
        });
        let (held, table) =
            (Vec::from_iter(held), source.rows("SELECT id, version, body FROM t ORDER BY id"));
        assert_eq!(held.iter().zip(&table).find(|(held, row)| held != row), None);
        assert_eq!(held.len(), table.len());
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
