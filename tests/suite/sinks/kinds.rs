//! What every kind of sink promises. A new row in the table of kinds fails here until it has a
//! [`FarEnd`].

use std::fs::File;
use std::thread;

use serde_json::Value;
use walstep::sink::kinds::{KINDS, Place, SinkKind};

use crate::support::{self, Pg, Receiver, Redis, Rig, Running, first_sightings, row_ids};

/// The purchases that have reached a sink, in the order of their arrival.
type Held = Box<dyn Fn(&Rig) -> Vec<i64>>;

struct FarEnd {
    address: String,
    held: Held,
}

fn far_end(kind: &SinkKind, source: &Pg) -> Option<FarEnd> {
    let of_file = |address: &str, file: &'static str| FarEnd {
        address: address.to_owned(),
        held: Box::new(move |rig| row_ids(&rig.json_lines(file))),
    };
    Some(match kind.name {
        "stdout" => of_file("stdout", "stdout"),
        "file" => of_file("file:events", "events"),
        "exec" => of_file("exec:cat >>events", "events"),
        "pipe" => FarEnd {
            address: r#"pipe:while read -r l; do printf '%s\n' "$l" >>lines; echo ok; done"#.into(),
            held: Box::new(|rig| {
                let lines = rig.json_lines("lines");
                lines.iter().flat_map(|it| row_ids(it["events"].as_array().unwrap())).collect()
            }),
        },
        "webhook" => {
            let receiver = Receiver::ok();
            FarEnd { address: receiver.url(), held: Box::new(move |_| receiver.row_ids()) }
        }
        "ntfy" => {
            let ntfy = support::ntfy()?;
            let address = ntfy.sink("sales");
            let id = |note: &Value| note["message"].as_str().unwrap().parse::<i64>().unwrap();
            let held = move |_: &Rig| ntfy.read("sales").unwrap().iter().map(id).collect();
            FarEnd { address, held: Box::new(held) }
        }
        "redis" => {
            let redis = Redis::start()?;
            let address = redis.url();
            FarEnd { address, held: Box::new(move |_| row_ids(&redis.events("walstep"))) }
        }
        "postgres" => {
            let copy = source.create_database("copy");
            // With no key here, a purchase that is applied twice is two rows.
            copy.sql(&support::SHOP.replace("PRIMARY KEY", ""));
            let address = copy.url().to_owned();
            let held = move |_: &Rig| {
                let ids = copy.rows("SELECT id FROM purchases ORDER BY id");
                ids.iter().map(|id| id.parse().unwrap()).collect()
            };
            FarEnd { address, held: Box::new(held) }
        }
        other => panic!("the sink {other} needs a far end here"),
    })
}

fn keeps_its_promises(kind: &SinkKind) {
    let source = Pg::start();
    let Some(FarEnd { address, held }) = far_end(kind, &source) else { return };
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", address);
    let rig = rig.with_env("WALSTEP_MESSAGE", "{{ key.id }}").with_env("WALSTEP_BATCH", "1");
    let start = |args: &[&str]| -> Running {
        let stdout = File::options().append(true).create(true).open(rig.path("stdout")).unwrap();
        rig.start_with(args, |command| _ = command.stdout(stdout))
    };
    start(&["run", "--once"]).wait().exits(0);

    // Commit order, nothing that was rolled back, and nothing from `doctor` or a second run.
    let mut late = source.session();
    late.sql("BEGIN; INSERT INTO purchases (id) VALUES (2)");
    source.sql("BEGIN; INSERT INTO purchases (id) VALUES (99); ROLLBACK");
    source.buy(1..=1);
    late.sql("COMMIT");
    let end = source.flushed_lsn();
    rig.ok(&["doctor"]);
    assert!(held(&rig).is_empty());
    for _ in 0..2 {
        start(&["run", "--once"]).wait().exits(0);
        assert_eq!(held(&rig), [1, 2]);
    }
    assert!(source.confirmed(&end));
    assert_eq!(rig.ok(&["status", "--json"]).events()[0]["sink"], kind.name);

    // A kill loses nothing, and repeats at most the call in flight.
    source.buy(3..=60);
    let end = source.flushed_lsn();
    for count in [3, 20, 40] {
        let mut walstep = start(&["run"]);
        walstep.wait_for("some are delivered", |_| held(&rig).len() >= count);
        walstep.kill();
    }
    let mut walstep = start(&["run"]);
    walstep.wait_for("all are acknowledged", |_| source.confirmed(&end));
    let all = held(&rig);
    assert_eq!(first_sightings(&all), Vec::from_iter(1..=60));
    let repeats = if kind.position == Place::WithTheData { 0 } else { 3 };
    assert!(all.len() <= 60 + repeats, "{all:?}");
}

#[test]
fn every_kind_of_sink_gets_each_commit_in_order_across_restarts_and_kills() {
    for some in KINDS.chunks(3) {
        thread::scope(|scope| {
            for kind in some {
                let named = thread::Builder::new().name(format!("the sink {}", kind.name));
                named.spawn_scoped(scope, || keeps_its_promises(kind)).unwrap();
            }
        });
    }
}
