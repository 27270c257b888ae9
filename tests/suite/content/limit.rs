//! `--limit`, and its digest.

use serde_json::{Value, json};

use super::notify;
use crate::support::{Pg, Receiver, Reply, Rig, wait_for};

#[test]
fn a_limit_and_its_counts_survive_kill_nine_and_cron_gets_one_digest_in_a_period() {
    let source = Pg::start();
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_MESSAGE", "{{ key.id }}")
        .with_env("WALSTEP_LIMIT", "3/1h");
    let ntfy = Receiver::ok();
    let start = || rig.start(&["run", "--sink", &ntfy.as_ntfy(), "--topic", "other"]);
    source.buy(1..=5);
    let running = start();
    source.wait_for_ack(&source.flushed_lsn());
    running.kill();

    // This kill falls somewhere in a large transaction, or just after it.
    source.sql("INSERT INTO purchases (id) SELECT generate_series(6, 5005); DELETE FROM purchases WHERE id = 1");
    let counted = || std::fs::read(rig.state("position")).unwrap();
    let is_counting =
        |position: Vec<u8>| !String::from_utf8_lossy(&position).contains(r#""count":2,"#);
    let running = start();
    wait_for("the counting goes on", || is_counting(counted()));
    running.kill();
    assert_eq!(ntfy.messages(), ["1", "2", "3"]);

    notify(&rig, &ntfy, &["--topic", "other"]).exits(0);
    let digest = ntfy.requests().pop().unwrap().json();
    let text = "5003 more held back by the limit. purchases: 1 delete, 5002 inserts";
    assert_eq!(json!([digest["topic"], digest["message"]]), json!(["sales", text]));

    source.buy(6000..=6001);
    notify(&rig, &ntfy, &[]).exits(0);
    assert_eq!(ntfy.count(), 4, "this period has had its digest");

    // Under this limit the period is long over.
    source.buy(6002..=6002);
    notify(&rig, &ntfy, &["--limit", "3/1ms", "--digest", "{{ count }}: {{ summary }}"]).exits(0);
    assert_eq!(ntfy.messages()[4..], ["2: purchases: 2 inserts", "6002"]);
}

#[test]
fn the_digest_comes_by_itself_when_the_time_is_up_and_is_retried() {
    let source = Pg::start();
    let receiver = Receiver::replies([200, 503].map(Reply::Status));
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    let rig = rig
        .with_env("WALSTEP_BODY", r#"{"n": {{ count }} }"#)
        .with_env("WALSTEP_PER", "transaction");
    source.buy_many(1..=3, 2);
    let running = rig.start(&["run", "--limit", "1/3s"]);
    receiver.wait_for_accepted(2);
    running.stop();
    let bodies =
        |from: usize| Value::from_iter(receiver.accepted()[from..].iter().map(|it| it.json()));
    let text = "2 more held back by the limit. purchases: 4 inserts";
    assert_eq!(bodies(0), json!([{"n": 2}, {"text": text}]));
    let ids: Vec<_> =
        receiver.requests().iter().map(|it| it.header("webhook-id").unwrap().to_owned()).collect();
    assert!(ids[0] != ids[1] && ids[1] == ids[2], "{ids:?}");

    source.buy_many(4..=5, 2);
    let run = |digest| rig.run(&["run", "--once", "--limit", "0/1h", "--digest", digest]);
    run(r#"{"content": {{ summary }} }"#).exits(2).says(&["--digest"]);
    run(r#"{"content": "{{ count }} more"}"#).exits(0);
    assert_eq!(bodies(2), json!([{"content": "2 more"}]));

    // A receiver that takes no such digest stops the run, and the counts wait for a mended one.
    source.buy_many(6..=6, 2);
    rig.ok(&["run", "--once", "--limit", "0/1h"]);
    receiver.answer(|it| Reply::Status(if it.json()["text"].is_string() { 400 } else { 200 }));
    rig.run(&["run", "--once"]).exits(1).says(&["digest", "--digest"]);
    rig.ok(&["run", "--once", "--digest", r#"{{ {"content": summary} | tojson }}"#]);
    assert_eq!(bodies(3), json!([{"content": "purchases: 2 inserts"}]));
}

#[test]
fn a_digest_that_cannot_be_sent_keeps_no_other_route_from_sending_its_own() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let down = Receiver::start(|_| Reply::Status(503));
    let up = Receiver::ok();
    let route = |name, sink| format!("[[route]]\nname = '{name}'\nsink = '{sink}'\n");
    let routes = route("down", down.as_ntfy()) + &route("up", up.as_ntfy());
    let routes = routes + &route("plain", "file:events".into());
    rig.write("walstep.toml", format!("limit = '0/1h'\ndigest = '{{{{ count }}}}'\n{routes}"));
    source.buy(1..=2);
    let run = ["run", "--once", "--config", "walstep.toml", "--retry-for", "700ms"];
    rig.run(&run).exits(75).says(&["route down", "digest"]);
    assert_eq!((up.messages(), rig.read("events").lines().count()), (vec!["2".into()], 2));
    down.answer(|_| Reply::OK);
    rig.ok(&run);
    assert_eq!([down.messages(), up.messages()], [["2"], ["2"]]);
}
