//! The Redis sink: each event once, whatever fails, and a gap where Redis has lost some.

use std::thread;

use serde_json::json;

use crate::support::relay::{Fault, Relay};
use crate::support::{Pg, Redis, Rig, json_lines, row_ids, wait_for};

const POSITION: &str = "walstep:{walstep}:position:default";

fn ids(redis: &Redis, stream: &str) -> Vec<i64> {
    row_ids(&redis.events(stream))
}

fn up_to(last: i64) -> Vec<i64> {
    (1..=last).collect()
}

#[test]
fn redis_holds_each_event_once_across_kills_lost_replies_and_a_lost_state_folder() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let relay = Relay::to(redis.server.port());
    let sink = format!("redis://127.0.0.1:{}", relay.port());
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", sink);

    let mut run = rig.start(&["run"]);
    source.buy(1..=1);
    source.wait_for_ack(&source.flushed_lsn());
    relay.inflict(Some(Fault::AcceptThenDropAt(br#""op":"insert""#)));
    source.sql("INSERT INTO purchases (id) SELECT generate_series(2, 6000)");
    run.wait_for("a part is taken and its reply lost", |_| redis.length("walstep") > 1);
    wait_for("the reply is dropped", || relay.strikes() > 0);
    run.kill();
    let held = redis.events("walstep");
    assert!(held.len() < 6000 && held.last().unwrap()["last"] == false, "{}", held.len());

    // Only Redis knows where in the transaction it stands.
    std::fs::remove_file(rig.state("position")).unwrap();
    relay.inflict(None);
    let mut run = rig.start(&["run"]);
    source.wait_for_ack(&source.flushed_lsn());

    let strikes = relay.strikes();
    relay.inflict(Some(Fault::AcceptThenDrop));
    source.buy(6001..=6003);
    run.wait_for("a reply is lost", |_| relay.strikes() > strikes);
    relay.inflict(None);
    source.wait_for_ack(&source.flushed_lsn());
    run.stop();

    let events = redis.events("walstep");
    assert_eq!(row_ids(&events), up_to(6003));
    let ends: Vec<_> = events.into_iter().filter(|event| event["last"] == true).collect();
    assert_eq!(row_ids(&ends), [1, 6000, 6001, 6002, 6003]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_transaction_of_any_size_reaches_redis_in_flat_memory_and_streams_are_trimmed() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let run = rig.start(&["run", "--sink", &redis.url(), "--max-entries", "50"]);
    let mut peaks = Vec::new();
    for ids in ["1, 1000", "1001, 11000"] {
        source.sql(&format!(
            "INSERT INTO purchases (id, buyer) SELECT generate_series({ids}), repeat('x', 4000)"
        ));
        source.wait_for_ack(&source.flushed_lsn());
        peaks.push(run.peak_megabytes());
    }
    assert!(peaks[1] < peaks[0] + 8.0, "40 MB more took memory from {peaks:?}");
    let kept = ids(&redis, "walstep");
    assert!((50..200).contains(&kept.len()), "{}", kept.len());
    assert_eq!(kept.last(), Some(&11000));
}

#[test]
fn a_full_redis_is_trimmed_and_a_connection_that_it_has_closed_is_no_failure() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    source.sql(
        "INSERT INTO purchases (id, buyer) SELECT generate_series(1, 2000), repeat('x', 4000)",
    );
    rig.ok(&["run", "--once"]);
    redis.run("CONFIG SET maxmemory 5mb");
    source.buy(2001..=2001);
    rig.ok(&["run", "--once", "--max-entries", "10"]).says(&["OOM"]);

    let run = rig.start(&["run"]);
    for id in 2002..=2003 {
        source.buy(id..=id);
        source.wait_for_ack(&source.flushed_lsn());
        redis.run("CLIENT KILL TYPE normal");
    }
    run.stop().hides(&["retrying"]);
    assert!(ids(&redis, "walstep").ends_with(&[2000, 2001, 2002, 2003]));
}

#[test]
fn a_redis_that_is_full_read_only_or_loading_is_waited_for() {
    let config = "enable-debug-command yes\nrdbcompression no\n\
                  loading-process-events-interval-bytes 1024";
    let Some(redis) = Redis::with(config) else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let mut run = rig.start(&["run", "--sink", &redis.url()]);
    source.buy(1..=1);
    source.wait_for_ack(&source.flushed_lsn());

    // A primary that never answers, so that the data stays.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let demote = format!("REPLICAOF 127.0.0.1 {}", silent.local_addr().unwrap().port());
    let outages = [
        ("CONFIG SET maxmemory 1", "OOM", "CONFIG SET maxmemory 0"),
        (&demote, "READONLY", "REPLICAOF NO ONE"),
    ];
    for (id, (begin, code, end)) in (2..).zip(outages) {
        redis.run(begin);
        source.buy(id..=id);
        let committed = source.flushed_lsn();
        run.wait_for_log(code);
        assert_eq!(ids(&redis, "walstep"), up_to(id - 1));
        assert!(!source.confirmed(&committed));
        redis.run(end);
        source.wait_for_ack(&committed);
    }

    redis.run("DEBUG POPULATE 2000 filler 1100");
    redis.run("CONFIG SET key-load-delay 40000");
    thread::scope(|scope| {
        scope.spawn(|| redis.run("DEBUG RELOAD"));
        wait_for("Redis loads", || redis.ask::<String>("INFO persistence").contains("loading:1"));
        source.buy(4..=4);
        run.wait_for_log("LOADING");
        redis.run("CONFIG SET key-load-delay 0");
    });
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!(ids(&redis, "walstep"), up_to(4));
}

#[test]
fn a_stream_that_cannot_be_written_stops_the_run_and_no_other_gets_a_part() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    let run = ["run", "--once", "--stream", "{{ table }}.{{ key.id % 2 }}"];
    source.buy_many(1..=1, 4);

    redis.run("SET purchases.0 text");
    rig.run(&run).exits(1).says(&["purchases.0", "holds a string", "--stream"]);
    assert_eq!(redis.length("purchases.1"), 0);

    // This failure shows only once entries have been added to the other stream.
    redis.run("DEL purchases.0");
    redis.run(&format!("XADD purchases.0 {0}-{0} event 1", u64::MAX));
    rig.run(&run).exits(1).says(&["exhausted"]);
    assert_eq!(redis.length("purchases.1"), 0);

    redis.run("DEL purchases.0");
    rig.ok(&run);
    assert_eq!([ids(&redis, "purchases.0"), ids(&redis, "purchases.1")], [[2, 4], [1, 3]]);
}

#[test]
fn an_event_with_no_stream_is_dead_lettered_alone_and_once_and_the_rest_go_on() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    let odd_only = ["run", "--once", "--stream", "{{ 'odd' if key.id % 2 else '' }}"];
    let run = [&odd_only[..], &["--dead-letter", "dead", "--retry-for", "1ms"]].concat();
    rig.ok(&run);
    source.buy_many(1..=1, 30);
    rig.run(&odd_only).exits(1).says(&["empty name", "--skip"]);
    assert_eq!(redis.length("odd"), 0);

    // The dead letters are written, and the run ends before Redis has the rest.
    redis.run("CONFIG SET maxmemory 1");
    rig.run(&run).exits(75);
    redis.run("CONFIG SET maxmemory 0");
    rig.ok(&run);
    assert_eq!(ids(&redis, "odd"), (1..=30).step_by(2).collect::<Vec<_>>());
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), (2..=30).step_by(2).collect::<Vec<_>>());

    for bad in [["--stream", " "], ["--stream", "{{ table"], ["--max-entries", "0"]] {
        rig.run(&["run", "--once", bad[0], bad[1]]).exits(2).says(&[bad[0]]);
    }
}

#[test]
fn routes_share_a_redis_and_one_that_has_lost_its_position_stops_alone() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.toml");
    let route = |name| format!("[[route]]\nname = '{name}'\nstream = '{name}'\n");
    rig.write("walstep.toml", format!("sink = '{}'\n{}{}", redis.url(), route("a"), route("b")));
    let mut run = rig.start(&["run"]);
    source.buy(1..=1);
    source.wait_for_ack(&source.flushed_lsn());

    redis.run("DEL walstep:{walstep}:position:b");
    source.buy(2..=3);
    run.wait_for_log("--accept-gap");
    run.wait_for("the other route goes on", |_| ids(&redis, "a") == up_to(3));
    run.stop();
    assert_eq!(ids(&redis, "b"), [1]);

    let gap = format!("b:{}", source.slot("confirmed_flush_lsn"));
    rig.run(&["run", "--once"]).exits(1).says(&[&format!("--accept-gap {gap}")]);
    rig.ok(&["run", "--once", "--accept-gap", &gap]);
    assert_eq!([ids(&redis, "a"), ids(&redis, "b")], [up_to(3), up_to(3)]);
}

#[test]
fn a_redis_that_has_lost_acknowledged_entries_is_a_gap() {
    let Some(mut redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    let accept = || {
        let slot = source.slot("confirmed_flush_lsn");
        rig.run(&["run", "--once"])
            .exits(1)
            .says(&["may have been lost", &format!("--accept-gap {slot}")]);
        rig.ok(&["run", "--once", "--accept-gap", &slot]);
    };
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    redis.run("SAVE");
    source.buy(2..=2);
    rig.ok(&["run", "--once"]);

    redis.server.restart().unwrap();
    source.buy(3..=3);
    accept();
    assert_eq!(ids(&redis, "walstep"), [1, 3]);

    let run = rig.start(&["run"]);
    source.buy(4..=4);
    source.wait_for_ack(&source.flushed_lsn());
    redis.run("FLUSHALL");
    source.buy(5..=5);
    run.wait().exits(1).says(&["--accept-gap"]);
    assert_eq!(redis.length("walstep"), 0);
    accept();
    assert_eq!(ids(&redis, "walstep"), [5]);
}

#[test]
fn a_position_in_redis_is_read_as_it_was_stored_and_a_foreign_one_is_left_alone() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::with_system_id(7);
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    let start = source.slot("confirmed_flush_lsn");
    source.buy_many(1..=1, 3);
    let end = source.value(
        "SELECT max(lsn) FROM pg_logical_slot_peek_binary_changes('walstep', NULL, NULL,
             'proto_version', '1', 'publication_names', 'walstep') WHERE get_byte(data, 0) = 67",
    );
    for (foreign, words) in [("other", POSITION), (&json!({"format": 99}).to_string(), "newer")] {
        redis.run(&format!("SET {POSITION} {foreign}"));
        rig.run(&["run", "--once"]).exits(1).says(&[words]);
        assert_eq!(redis.ask::<String>(&format!("GET {POSITION}")), foreign);
    }
    let stored = include_str!("../../fixtures/v2/redis-position").trim();
    redis.run(&format!("SET {POSITION} {}", stored.replace("0/A", &start).replace("0/B", &end)));
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    rig.ok(&["run", "--once"]);
    assert_eq!(ids(&redis, "walstep"), [3]);

    // With its selection, a position is also found under the route's former name.
    source.wait_for_slot("NOT active");
    source.sql("SELECT pg_drop_replication_slot('walstep')");
    source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
    rig.ok(&["drop", "--route", "default", "--yes"]);
    let stored = include_str!("../../fixtures/v3/redis-position").trim();
    redis.run("FLUSHALL");
    redis.run(&format!("SET {POSITION} {}", stored.replace("0/A", &start).replace("0/B", &end)));
    redis.run("SET walstep:{walstep}:route:709e80c88487a241 default");
    rig.write("walstep.toml", "[[route]]\nname = 'queue'");
    rig.ok(&["run", "--once", "--config", "walstep.toml"]);
    assert_eq!(ids(&redis, "walstep"), [3]);
}
