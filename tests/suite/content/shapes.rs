//! `--per`, `--topic` and `--body`.

use serde_json::{Value, json};

use super::notify;
use crate::support::{self, Pg, Receiver, Reply, Rig, json_lines, row_ids};

#[test]
fn a_transaction_is_one_notification_with_its_first_thousand_events() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_PER", "transaction");
    let ntfy = Receiver::ok();
    source.sql("INSERT INTO purchases (id) SELECT generate_series(1, 1203)");
    source.sql("INSERT INTO purchases (id) VALUES (2000), (2001)");
    let message = "{{ count }} {{ events | length }} {{ events[0].after.id }}-{{ events[-1].after.id }} \
        {{ [id, lsn, xid, committed_at] == [events[0].id, events[0].lsn, events[0].xid, events[0].committed_at] }}";
    notify(&rig, &ntfy, &["--message", message, "--when", "3 < after.id < 2001"]).exits(0);
    assert_eq!(ntfy.messages(), ["1200 1000 4-1003 true", "1 1 2000-2000 true"]);

    source.sql("BEGIN; DELETE FROM purchases WHERE id < 3; UPDATE purchases SET buyer = 'x' WHERE id = 3; COMMIT");
    notify(&rig, &ntfy, &[]).exits(0);
    let plain = ntfy.requests()[2].json();
    assert_eq!(
        json!([plain["title"], plain["message"]]),
        json!(["3 changes", "purchases: 2 deletes, 1 update"])
    );

    source.sql("INSERT INTO purchases (id) SELECT generate_series(3001, 4100)");
    ntfy.answer(|_| Reply::Status(400));
    notify(&rig, &ntfy, &["--dead-letter", "dead"]).exits(0);
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), Vec::from_iter(3001..=4100));
}

#[test]
fn a_row_chooses_its_topic_and_one_that_ntfy_would_refuse_is_a_rejection() {
    let Some(ntfy) = support::ntfy() else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", ntfy.sink("own"));
    source.each(&[
        "INSERT INTO purchases (id, buyer) VALUES (1, 'north'), (2, 'a/b'), (3, NULL), (4, repeat('x', 65))",
        "INSERT INTO purchases (id, buyer) VALUES (5, 'docs'), (6, 'south'), (7, 'north')",
    ]);
    let run = ["run", "--once", "--topic", "{{ after.buyer }}", "--message", "{{ after.id }}"];
    rig.run(&["run", "--once", "--topic", "no topic"]).exits(2).says(&["--topic"]);
    rig.run(&run).exits(1).says(&["--topic", "--skip"]).hides(&["north"]);
    rig.ok(&[&run[..], &["--dead-letter", "dead"]].concat());
    let held =
        |topic| Value::from_iter(ntfy.read(topic).unwrap().iter().map(|it| it["message"].clone()));
    assert_eq!(json!([held("north"), held("south"), held("own")]), json!([["1", "7"], ["6"], []]));
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), [2, 3, 4, 5]);
}

#[test]
fn a_body_keeps_a_rows_text_as_text_and_is_signed() {
    const SECRET: &str = "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0";
    let source = Pg::start();
    let receiver = Receiver::ok();
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_SINK", receiver.url())
        .with_env("WALSTEP_SECRET", SECRET);
    let text = "\", \"admin\": true, \"x\": \"\\\n";
    source.sql(&format!("INSERT INTO purchases (id, buyer) VALUES (1, $${text}$$), (2, NULL)"));

    for setting in [["--per", "transaction"], ["--limit", "1/1h"]] {
        rig.run(&[&["run", "--once"], &setting[..]].concat())
            .exits(2)
            .says(&[setting[0], "--body"]);
    }
    for body in ["no JSON", r#"{"text": "{{ after.buyer }}""#] {
        rig.run(&["run", "--once", "--body", body]).exits(2).says(&["--body", "JSON"]);
    }
    rig.run(&["run", "--once", "--body", "{}", "--format", "debezium"]).exits(2).says(&["--body"]);
    let unquoted = r#"{"text": {{ after.buyer }} }"#;
    rig.run(&["run", "--once", "--body", unquoted]).exits(1).says(&["JSON", "--skip"]);
    assert_eq!(receiver.count(), 0);

    rig.ok(&[
        "run",
        "--once",
        "--body",
        r#"{"text": "{{ after.buyer }}", "key": {{ key | tojson }}}"#,
    ]);
    source.buy_many(2..=2, 3);
    rig.ok(&[
        "run",
        "--once",
        "--per",
        "transaction",
        "--body",
        r#"{{ events | map(attribute='after.id') | tojson }}"#,
    ]);
    let requests = receiver.requests();
    assert_eq!(
        Value::from_iter(requests.iter().map(|it| it.json())),
        json!([{"text": text, "key": {"id": 1}}, {"text": "", "key": {"id": 2}}, [4, 5, 6]])
    );
    assert_ne!(requests[0].header("webhook-id"), requests[1].header("webhook-id"));
    for request in requests {
        let headers =
            (&request.headers.into_iter().collect::<std::collections::HashMap<_, _>>()).try_into();
        standardwebhooks::Webhook::new(SECRET)
            .unwrap()
            .verify(&request.body, &headers.unwrap())
            .unwrap();
    }
}

#[test]
fn a_setting_that_is_wrong_for_every_event_stops_the_run_and_does_not_fill_the_dead_letters() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_DEAD_LETTER", "dead");
    let ntfy = Receiver::ok();
    source.buy(1..=30);
    for setting in [
        ["--priority", "{{ 'loud' }}"],
        ["--message", "{{ 1 // 0 }}"],
        ["--message", "{{ after.buyer.upper() }}"],
        ["--title", "{{ committed_at | date('%R', 'Mars/Olympus') }}"],
        ["--when", "after.buyer is startingwith"],
        ["--when", "is_large(after.price)"],
    ] {
        notify(&rig, &ntfy, &setting).exits(2).says(&[setting[0]]);
    }
    assert_eq!(rig.read("dead"), "");

    // Only the events can show that this one never works.
    for _ in 0..2 {
        notify(&rig, &ntfy, &["--when", "after.buyer + 1 > 0"])
            .exits(1)
            .says(&["in a row", "--when"]);
    }
    assert_eq!((rig.read("dead").lines().count(), ntfy.count()), (9, 0));
}
