//! `docs/guides/kafka.md`, against librdkafka's mock cluster.

use std::process::Command;

use super::Reader;
use crate::support::{self, Pg, sandbox};

/// Prints the brokers' addresses, and serves until it is killed.
const CLUSTER: &str = r#"
import signal
from confluent_kafka import Producer
owner = Producer({"test.mock.num.brokers": 3})
print(",".join(f"{it.host}:{it.port}" for it in owner.list_topics(timeout=60).brokers.values()), flush=True)
signal.pause()
"#;

/// Prints a topic's records, partition by partition, as the guide shows them.
const CONSUMER: &str = r#"
import json, os, sys
from confluent_kafka import Consumer, TopicPartition
consumer = Consumer({"bootstrap.servers": os.environ["KAFKA_BROKERS"], "group.id": "test",
                     "enable.auto.commit": False, "fetch.wait.max.ms": 10})
topic = sys.argv[1]
parts = [TopicPartition(topic, it, 0) for it in consumer.list_topics(topic, 60).topics[topic].partitions]
count = sum(consumer.get_watermark_offsets(it, 60)[1] for it in parts)
consumer.assign(parts)
for record in sorted((consumer.poll(60) for _ in range(count)), key=lambda it: it.partition()):
    shown = "tombstone"
    if record.value() is not None:
        value = json.loads(record.value())
        shown = value["op"] + " " + json.dumps(value.get("after"), separators=(",", ":"), ensure_ascii=False)
    sys.stdout.buffer.write((record.key() or b"keyless") + f" {shown}\n".encode())
sys.stdout.flush()
os._exit(0)
"#;

/// A `PATH` whose `python3` has the client. If there is none, the test is named as left out.
fn path_with_client() -> Option<String> {
    let has_client = |python: &std::path::PathBuf| {
        let import = Command::new(python).args(["-c", "import confluent_kafka"]).output();
        import.is_ok_and(|it| it.status.success())
    };
    let Some(python) = sandbox::candidates("python3").find(has_client) else {
        support::left_out("no python3 has confluent-kafka. Install that with pip");
        return None;
    };
    Some(format!("{}:/usr/bin:/bin", python.parent()?.display()))
}

#[test]
fn kafka_gets_debeziums_topics_keys_and_tombstones_before_anything_is_acknowledged() {
    let Some(path) = path_with_client() else { return };
    let source = Pg::start();
    let mut reader = Reader::new(&source, "kafka.md", &path);
    let mut cluster = reader.rig.start_program("env", &["python3", "-c", CLUSTER], |_| {});
    cluster.wait_for("the brokers listen", |it| it.stdout().ends_with('\n'));
    reader.rig.set_env("KAFKA_BROKERS", cluster.stdout().trim());
    reader.rig.write("consumer.py", CONSUMER);
    let records = |topic| reader.shell(&format!("python3 consumer.py {topic}")).exits(0).stdout;

    reader.follow("Set it up", &["to_kafka.py"]);
    reader.follow("Try it", &[]);
    assert_eq!(records("shop.public.stock"), reader.block("Try it", "text"));

    source
        .sql(r#"CREATE TABLE "odd log" (line text); ALTER TABLE "odd log" REPLICA IDENTITY FULL"#);
    reader.rig.ok(&["init", "--slot", "shop", "--table", r#""odd log""#]);
    source.sql(
        r#"INSERT INTO "odd log" VALUES ('a'); DELETE FROM "odd log";
           SELECT pg_logical_emit_message(true, 'news', 'hello')"#,
    );
    let run = reader.block("Try it", "sh").trim_end().to_owned() + " --outbox news";

    // Brokers that hang get no `ok`. Only the handler's patience differs from the page.
    let handler = reader.rig.read("to_kafka.py");
    reader.rig.write("to_kafka.py", handler.replace("30000", "300"));
    let frozen = support::freeze([cluster.pid()]);
    reader.shell(&format!("{run} --retry-for 1ms")).exits(75).says(&["timed out"]);
    frozen.thaw();
    reader.rig.write("to_kafka.py", handler);

    source.sql(r#"INSERT INTO "odd log" VALUES (repeat('x', 1100000))"#);
    reader.shell(&format!("{run} --dead-letter dead")).exits(0).says(&["too large"]);
    assert_eq!(reader.rig.json_lines("dead").len(), 1);
    let log = records("shop.public.odd_log");
    let mut log: Vec<_> = log.lines().collect();
    log.sort_unstable();
    log.dedup();
    assert_eq!(log, [r#"keyless c {"line":"a"}"#, "keyless d null"]);
    assert!(records("shop.message").starts_with("{\"prefix\":\"news\"} m null\n"));
}
