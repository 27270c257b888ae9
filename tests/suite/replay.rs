//! `replay` sends a file's events again, as the route would, and leaves the stream as it is.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::{Value, json};

use crate::support::samples::Samples;
use crate::support::{
    Done, Pg, Receiver, Redis, Reply, Rig, Rng, binary, json_lines, manual, row_ids,
};

/// As the first release wrote them. A crash has torn the fifth event.
const CRASHED: &str = include_str!("../fixtures/v1/events.jsonl");
static EVENTS: LazyLock<&str> = LazyLock::new(|| &CRASHED[..=CRASHED.rfind('\n').unwrap()]);
const DEAD_LETTER: &str = include_str!("../fixtures/v1/dead-letters.jsonl");

/// Its source is a socket that is not there, since a replay needs none.
fn offline() -> Rig {
    let rig = Rig::bare();
    let source = format!("host={} dbname=shop", rig.path("nowhere").display());
    rig.write("events", *EVENTS);
    rig.with_env("WALSTEP_SOURCE", source)
}

fn replay(rig: &Rig, content: impl AsRef<[u8]>) -> Done {
    rig.write("input", content);
    rig.run(&["replay", "input"])
}

fn shell(rig: &Rig, script: &str) -> Done {
    let script = format!("walstep() {{ '{}' \"$@\"; }}\n{script}", binary().display());
    rig.start_program("/bin/sh", &["-ec", &script], |_| {}).wait()
}

fn ids(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["id"].as_str().unwrap()).collect()
}

/// The text of replayed events, with each old id put back in place of the new one.
fn restored(replayed: &str) -> String {
    let restore = |line: &str| {
        let (head, rest) = line.rsplit_once(r#","replay_of":""#).unwrap();
        format!("{{\"id\":\"{}{}{}\n", &rest[..36], &head[43..], &rest[37..])
    };
    replayed.lines().map(restore).collect()
}

#[test]
fn every_kind_of_event_and_value_is_replayed_as_it_was_but_for_its_id() {
    let source = Pg::start();
    let samples = Samples::for_server(&source);
    samples.create_types(&source);
    samples.create_tables(&source);
    let schema = r#"CREATE TABLE "t""" (big text, id int PRIMARY KEY, "n\" json);
        ALTER TABLE "t""" ALTER big SET STORAGE EXTERNAL; CREATE PUBLICATION walstep FOR ALL TABLES"#;
    let rig = Rig::follow(&source, schema, &[]).with_env("WALSTEP_OUTBOX", "shop");
    samples.insert(&source, &mut Rng::from_env(1), 6);
    let updates = samples.tables().map(|(table, _)| format!("UPDATE {table} SET n = n;"));
    source.sql(&updates.collect::<String>());
    source.sql(
        r#"INSERT INTO "t""" VALUES (repeat('x', 9000), 1, '{"a": "\ud800", "a": 1.10}');
           UPDATE "t""" SET "n\" = 'null'; UPDATE "t""" SET id = 2; DELETE FROM "t"""; TRUNCATE "t""";
           SELECT pg_logical_emit_message(true, 'shop', 'text'),
                  pg_logical_emit_message(true, 'shop', '\xff00'::bytea)"#,
    );
    let original =
        rig.ok(&["snapshot"]).prints(&["unchanged", "content_base64", "\"read\""]).stdout;
    let position = fs::read(rig.state("position")).unwrap();

    rig.write("events", &original);
    let replayed = rig.ok(&["replay", "events", "--outbox", ""]).stdout;
    assert_eq!(replayed.lines().count(), original.lines().count());
    for (restored, original) in restored(&replayed).lines().zip(original.lines()) {
        assert_eq!(restored, original);
    }
    let ids: Vec<_> = replayed.lines().map(|line| &line[7..43]).collect();
    assert!(ids.is_sorted_by(|a, b| a < b && a[..8] == b[..8]) && ids[0][..8] != original[7..15]);
    assert_eq!(restored(&replay(&rig, &replayed).exits(0).stdout), original);
    assert_eq!(fs::read(rig.state("position")).unwrap(), position);
}

#[test]
fn ids_follow_the_lines_whatever_their_endings_and_stay_when_the_file_grows() {
    let rig = offline();
    let whole = replay(&rig, *EVENTS).exits(0);
    assert_eq!(
        restored(&whole.stdout),
        EVENTS.trim_end().strip_suffix("false}").unwrap().to_owned() + "true}\n"
    );
    let whole = whole.events();
    let lines: Vec<_> = EVENTS.lines().collect();
    let start = replay(&rig, lines[..2].join("\n")).exits(0).events();
    assert_eq!((ids(&start), &start[1]["last"]), (ids(&whole[..2]), &json!(true)));
    let saved_by_hand = format!("\u{feff}\r\n{} \r\n\r\n", lines.join("\r\n\r\n"));
    assert_eq!(replay(&rig, saved_by_hand).exits(0).events(), whole);
    assert_eq!(shell(&rig, "cat events | walstep replay -").exits(0).events(), whole);

    let twice = replay(&rig, DEAD_LETTER.repeat(2)).exits(0).events();
    assert_eq!(twice[0]["replay_of"], json_lines(DEAD_LETTER)[0]["id"]);
    assert!(twice[0].get("error").is_none() && ids(&twice)[0] < ids(&twice)[1], "{twice:?}");
    assert_ne!(ids(&twice)[0][..8], ids(&whole)[0][..8]);
    assert_eq!(replay(&rig, "\n").exits(0).says(&["no events"]).stdout, "");
}

#[test]
fn a_damaged_line_is_named_by_its_number_before_anything_is_sent() {
    let rig = offline();
    let good = DEAD_LETTER.trim_end();
    let changed = |from, to| good.replacen(from, to, 1).into_bytes();
    let utf16: Vec<u8> = good.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let wide: String = (0..2000).map(|number| format!("\"c{number}\":1,")).collect();
    for (line, cause) in [
        (good[..90].into(), "ends too soon"),
        (good.repeat(2).into(), "trailing"),
        (b"{}".to_vec(), "missing field"),
        (b"{".to_vec(), "jq -c"),
        (format!("[{good}]").into(), "an array"),
        (vec![0; 3 << 20], "no JSON object"),
        (vec![0x1f, 0x8b, 8, 0], "compressed"),
        (utf16, "UTF-16"),
        (changed("190c5c40", "mine"), "its id"),
        (changed("0000000001", "0000000000"), "its id"),
        (changed("insert", "upsert"), "upsert"),
        (changed("insert", "delete"), "do not fit"),
        (changed("\"public\"", "null"), "no schema"),
        (changed("\"id\":1}", "\"code\":1}"), "column code"),
        (changed("911258Z", "x"), "committed_at"),
        (good.replace("\"buyer\":", &format!("{wide}\"buyer\":")).into(), "1600 columns"),
        (
            changed("buyer 1", "\u{e9}").into_iter().filter(|&byte| byte != 0xc3).collect(),
            "unicode",
        ),
    ] {
        let done = replay(&rig, [good.as_bytes(), b"\n\n", &line, b"\n", good.as_bytes()].concat());
        assert_eq!(done.exits(1).says(&["input, line 3", cause]).stdout, "");
    }
    replay(&rig, CRASHED).exits(1).says(&["line 5", "`head -n 4 input | walstep replay -`"]);
    rig.run(&["replay", "missing"]).exits(2).says(&["cannot read missing"]);
    rig.run(&["replay", "."]).exits(2).says(&["directory"]);
}

#[test]
fn a_replay_refuses_a_copy_and_its_own_input_under_any_name() {
    let rig = offline();
    fs::hard_link(rig.path("events"), rig.path("twin")).unwrap();
    rig.run(&["replay", "events", "--sink", "postgres:///copy"]).exits(2).says(&["a copy"]);
    rig.run(&["replay", "events", "--sink", "file:twin"]).exits(2).says(&["also the sink"]);
    rig.write("twin.1", "older dead letters");
    rig.run(&["replay", "events", "--dead-letter", "twin"]).exits(2).says(&["`mv twin twin.2`"]);
    let appending = File::options().append(true).open(rig.path("events")).unwrap();
    let walstep = rig.start_with(&["replay", "events"], |command| {
        command.stdout(appending);
    });
    walstep.wait().exits(2).says(&["also the sink"]);
    assert_eq!(rig.read("events"), *EVENTS);
}

#[test]
fn a_replay_is_filtered_rendered_retried_and_dead_lettered_as_in_a_run() {
    let rig = offline();
    let receiver = Receiver::replies([Reply::Status(503)]);
    let message = "{{ after.price * 2 }} {{ lsn }} {{ seq }} {{ replay_of[:8] }}";
    let when = "after.id in [1, 3]";
    rig.ok(&[
        "replay",
        "events",
        "--sink",
        &receiver.as_ntfy(),
        "--message",
        message,
        "--when",
        when,
    ])
    .says(&["replayed 2 events; 2 left out"]);
    assert_eq!(receiver.messages(), ["39.80 0/502B158 1 b7228e8f", "39.80 0/502B2C8 2 b7228e8f"]);

    let picky = Receiver::start(|request| {
        Reply::Status(if row_ids(&request.events()).contains(&2) { 422 } else { 200 })
    });
    let rig = rig.with_env("WALSTEP_SINK", picky.url());
    rig.run(&["replay", "events"]).exits(1).says(&["at line 2", "--skip 0/502B2C8"]);
    rig.ok(&["replay", "events", "--skip", "0/502B2C8"]);
    rig.ok(&["replay", "events", "--dead-letter", "dead"]).says(&["2 dead-lettered again"]);
    assert_eq!(picky.row_ids(), [1, 1, 4, 1, 4]);
    let again = rig.ok(&["replay", "dead", "--sink", "stdout"]).stdout;
    assert!(restored(&again).lines().eq(EVENTS.lines().skip(1).take(2)), "{again}");
}

#[test]
fn a_replay_honours_lookups_exclusions_bodies_and_the_limit() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_EXCLUDE_COLUMN", "purchases.buyer");
    rig.write("events", *EVENTS);
    rig.drain(&[]);
    source.sql("ALTER TABLE purchases RENAME buyer TO customer");
    rig.ok(&["replay", "events"]).prints(&["created_at"]).hides(&["buyer 1"]);
    rig.run(&["replay", "events", "--exclude-column", "purchases.prise"]).exits(2);

    let receiver = Receiver::ok();
    let body = r#"{"text": "{{ lsn }}{% for e in events %} {{ twice(e.key.id).n }}{% endfor %}"}"#;
    let rig = rig.with_env("WALSTEP_LOOKUP", "twice=SELECT $1::int * 2 AS n");
    let shape = ["--per", "transaction", "--body", body, "--limit", "2/1h"];
    rig.ok(&[&["replay", "events", "--sink", &receiver.url()], &shape[..]].concat());
    let texts: Vec<_> = receiver.requests().iter().map(|it| it.json()["text"].take()).collect();
    assert_eq!(texts[..2], ["0/502B158 2", "0/502B2C8 4 6"]);
    assert!(texts.len() == 3 && texts[2].to_string().contains("1 insert"), "{texts:?}");
}

#[test]
fn debezium_records_are_replayed_as_they_are_and_never_converted() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_FORMAT", "debezium");
    source.buy(1..=1);
    source.sql(
        "UPDATE purchases SET id = 2; UPDATE purchases SET price = 1; TRUNCATE purchases;
         SELECT pg_logical_emit_message(true, 'shop', 'text')",
    );
    let original = rig.ok(&["run", "--once", "--outbox", "shop"]);
    let replayed = replay(&rig, &original.stdout).exits(0).events();
    assert_ne!(replayed[0]["source"]["version"], original.events()[0]["source"]["version"]);
    let [original, replayed] = [original.events(), replayed].map(|mut records| {
        for place in ["/source/version", "/source/sequence", "/ts_ms", "/ts_us", "/ts_ns"] {
            records.iter_mut().for_each(|it| drop(it.pointer_mut(place).unwrap().take()));
        }
        records
    });
    assert_eq!((replayed.len(), replayed), (6, original));

    assert_eq!(rig.ok(&["replay", "input", "--when", "op == 'delete'"]).events().len(), 1);
    rig.run(&["replay", "input", "--when", "after.price > 1"]).exits(2).says(&["--when"]);
    rig.run(&["replay", "input", "--format", "walstep"]).exits(2).says(&["--format debezium"]);
    replay(&rig, *EVENTS).exits(2).says(&["line 1", "--format walstep"]);
}

#[test]
fn redis_gets_each_replayed_event_once_and_keeps_the_position_of_the_stream() {
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", redis.url());
    source.buy(8..=8);
    rig.ok(&["run", "--once"]);
    source.buy(9..=9);
    let lines: Vec<_> = EVENTS.lines().collect();
    for count in [2, 2, 4, 4] {
        replay(&rig, lines[..count].join("\n")).exits(0);
    }
    replay(&rig, *EVENTS).exits(0).says(&["earlier replay", "DEL walstep:{walstep}:replay:"]);
    rig.ok(&["run", "--once"]);
    assert_eq!(row_ids(&redis.events("walstep")), [8, 1, 2, 3, 4, 9]);
}

#[test]
fn files_that_start_alike_lose_no_event_and_repeat_none() {
    let Some(redis) = Redis::start() else { return };
    let lines: Vec<_> = EVENTS.lines().collect();
    for sink in ["file:out".to_owned(), redis.url()] {
        let rig = offline().with_env("WALSTEP_SINK", &sink);
        for (chosen, outcome) in [
            (&[0, 1, 3][..], "replayed 3 events"),
            (&[0, 2], "replayed 1 event; 1 passed over"),
            (&[0, 1, 3], "replayed 0 events; 3 passed over"),
            (&[0, 2], "replayed 0 events; 2 passed over"),
        ] {
            let input: Vec<_> = chosen.iter().map(|&index| lines[index]).collect();
            replay(&rig, input.join("\n"))
                .exits(0)
                .says(&[outcome])
                .hides(&["no record of the earlier replay"]);
        }
        let held = if sink == "file:out" { rig.json_lines("out") } else { redis.events("walstep") };
        assert_eq!(row_ids(&held), [1, 2, 4, 3]);
    }
}

#[test]
fn a_line_that_differs_from_the_stored_digests_or_was_skipped_gets_another_tag() {
    let rig = offline();
    fs::create_dir_all(rig.state("replays")).unwrap();
    fs::write(rig.state("replays/230ae409"), include_bytes!("../fixtures/v3/replays/230ae409"))
        .unwrap();
    let mended = replay(&rig, EVENTS.replace("buyer 3", "buyer three")).exits(0).events();
    let tags: Vec<_> = ids(&mended).iter().map(|id| &id[..8]).collect();
    assert!(tags[..2] == ["230ae409"; 2] && tags[2] != tags[1] && tags[3] == tags[2], "{tags:?}");

    let rig = offline().with_env("WALSTEP_SINK", "file:out");
    rig.ok(&["replay", "events", "--skip", "0/502B2C8"]);
    rig.ok(&["replay", "events"]);
    assert_eq!(row_ids(&rig.json_lines("out"))[..4], [1, 4, 2, 3]);
}

#[test]
fn a_file_that_ends_within_a_transaction_is_said_to() {
    const WARNING: &str = "ends within a transaction";
    let rig = offline();
    let first = EVENTS.lines().next().unwrap();
    replay(&rig, first.replace(r#""last":true"#, r#""last":false"#)).exits(0).says(&[WARNING]);
    replay(&rig, first.replace(r#""last":false"#, r#""last":true"#)).exits(0).hides(&[WARNING]);
}

#[test]
fn a_killed_replay_leaves_no_torn_line_and_repeats_nothing_after_a_run() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", "file:out");
    rig.write("events", *EVENTS);
    rig.ok(&["replay", "events"]);
    let whole = rig.read("out");
    let two_lines: usize = whole.split_inclusive('\n').take(2).map(str::len).sum();
    rig.write("out", &whole[..two_lines + 60]);
    source.buy(9..=9);
    rig.ok(&["run", "--once"]);
    rig.ok(&["replay", "events"]).says(&["replayed 2 events; 2 passed over"]);
    assert_eq!(row_ids(&rig.json_lines("out")), [1, 2, 9, 3, 4]);
}

#[test]
fn a_route_is_sent_only_its_own_dead_letters_in_place_of_the_running_instance() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.toml");
    let [a, b] = [(); 2].map(|()| Receiver::start(|_| Reply::Status(422)));
    let route =
        |name, sink, when| format!("[[route]]\nname='{name}'\nsink='{sink}'\nwhen='{when}'\n");
    let routes = [
        route("a", a.url(), "after.id < 3"),
        route("b", b.url(), "after.id > 1"),
        route("c", "file:events".into(), "true"),
    ];
    rig.write("walstep.toml", format!("dead-letter = 'dead'\n{}", routes.concat()));
    let running = rig.start(&["run"]);
    source.buy(1..=3);
    source.wait_for_ack(&source.flushed_lsn());
    fs::rename(rig.path("dead"), rig.path("old")).unwrap();
    [&a, &b].iter().for_each(|receiver| receiver.answer(|_| Reply::OK));

    rig.run(&["replay", "old"]).exits(2).says(&["--route"]);
    rig.run(&["replay", "old", "--route", "c"]).exits(2).says(&["no dead letter of the route c"]);
    assert!(!running.log().contains("stopped"));
    rig.ok(&["replay", "old", "--route", "b"]).says(&["leaving out 2 dead letters of the route a"]);
    running.wait().exits(0);
    assert_eq!((a.row_ids(), b.row_ids()), (vec![], vec![2, 3]));

    // A file gets each event once, beside the stream's own, and loses what a crash left unfinished.
    let events = rig.read("events");
    rig.write("events", format!("{events}{}", &events[..60]));
    let lines: Vec<_> = EVENTS.lines().collect();
    for count in [2, 2, 4, 4] {
        rig.write("input", lines[..count].join("\n"));
        rig.ok(&["replay", "input", "--route", "c"]);
    }
    source.buy(9..=9);
    rig.ok(&["run", "--once"]);
    assert_eq!(row_ids(&json_lines(&rig.read("events"))), [1, 2, 3, 1, 2, 3, 4, 9]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_long_file_adds_no_memory_and_a_replay_that_is_stopped_says_so() {
    let rig = offline();
    let line = EVENTS.lines().nth(1).unwrap().replace("buyer 2", &"x".repeat(2000));
    let peak_after = |count: usize| {
        let numbered = |seq| line.replace("0000000001", &format!("{seq:010}")) + "\n";
        rig.write("input", (1..=count).map(numbered).collect::<String>());
        let mut walstep = rig.start_with(&["replay", "input"], |command| {
            command.stdout(Stdio::piped());
        });
        let mut lines = BufReader::new(walstep.take_pipe()).lines();
        assert_eq!(lines.by_ref().take(count - 500).count(), count - 500);
        let peak = walstep.peak_megabytes();
        walstep.signal(libc::SIGTERM);
        drop(lines);
        walstep.wait().exits(75).says(&["Run it again"]);
        peak
    };
    let growth = peak_after(10_000) - peak_after(1000);
    assert!(growth < 6.0, "{growth:.1} MB more for a transaction of 23 MB");
}

#[test]
fn a_signal_stops_a_replay_whose_pipe_is_full() {
    let rig = offline().with_env("WALSTEP_TIMEOUT", "1s");
    let line = EVENTS.lines().nth(1).unwrap().replace("buyer 2", &"x".repeat(2000));
    rig.write("input", (line + "\n").repeat(1000));
    let mut walstep = rig.start_with(&["replay", "input"], |command| {
        command.stdout(Stdio::piped());
    });
    let _open_and_unread = walstep.take_pipe();
    walstep.wait_for_log("whose reader is slow");
    walstep.signal(libc::SIGTERM);
    walstep.wait().exits(75).says(&["Run it again"]);
}

#[test]
fn the_recipe_mends_a_receiver_and_replays_its_dead_letters() {
    let heading = "Fixing a receiver and replaying its dead letters";
    let blocks = manual::blocks("guides/webhooks.md", heading, "sh");
    let [run, replay] = &blocks[..] else { panic!("two steps") };

    let mended = Arc::new(AtomicBool::new(false));
    let applied = Arc::new(Mutex::new((HashMap::<String, String>::new(), Vec::new())));
    let receiver = Receiver::start({
        let mended = mended.clone();
        let applied = applied.clone();
        move |request| {
            let (highest, rows) = &mut *applied.lock().unwrap();
            for event in request.events() {
                if event["after"]["buyer"].is_null() && !mended.load(Ordering::SeqCst) {
                    return Reply::Status(422);
                }
                let id = event["id"].as_str().unwrap();
                let highest = highest.entry(id[..8].into()).or_default();
                if id > highest.as_str() {
                    *highest = id.into();
                    rows.extend(row_ids(&[event]));
                }
            }
            Reply::OK
        }
    });
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let step =
        |script: &str| shell(&rig, &script.replace("http://127.0.0.1:8000/", &receiver.url()));

    source.sql("INSERT INTO purchases (id, buyer) VALUES (1, NULL)");
    source.buy(2..=2);
    step(run).exits(0);
    assert_eq!(applied.lock().unwrap().1, [2]);
    mended.store(true, Ordering::SeqCst);
    step(replay).exits(0).says(&["replayed 1 event"]);
    step(replay.split_once('\n').unwrap().1).exits(0);
    assert_eq!((&applied.lock().unwrap().1, receiver.count()), (&vec![2, 1], 4));
}
