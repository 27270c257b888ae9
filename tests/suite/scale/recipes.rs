//! Runs the recipes of `docs/guides/scaling.md` as they are printed there.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{
    self, PATIENCE, Pg, Program, Redis, Rig, Running, binary, json_lines, manual, row_ids,
};

/// The first block of code in `language` under a heading.
fn block(heading: &str, language: &str) -> String {
    manual::blocks("guides/scaling.md", heading, language).remove(0)
}

/// A user who has walstep and Python on the path. `None` if the calling test is left out.
fn user(source: &Pg) -> Option<Rig> {
    let path = std::env::var("PATH").unwrap_or_default();
    let path = format!("{}:/usr/bin:/bin:{path}", binary().parent().unwrap().display());
    if !path.split(':').any(|folder| Path::new(folder).join("python3").exists()) {
        support::left_out("there is no python3");
        return None;
    }
    source.sql(&block("Set up", "sql"));
    Some(Rig::new(source).with_env("PATH", path))
}

/// The script's last command takes the shell's place, so that it ends with the result.
fn start_script(rig: &Rig, script: &str) -> Running {
    let script = script.replace("\nwalstep run", "\nexec walstep run");
    rig.start_program("/bin/sh", &["-ec", &script], |_| {})
}

#[test]
fn three_workers_keep_each_keys_order_when_one_is_killed() {
    const HEADING: &str = "Three workers on Redis";
    let Some(redis) = Redis::start() else { return };
    let source = Pg::start();
    let Some(rig) = user(&source) else { return };
    let port = redis.server.port().to_string();
    rig.write("worker.py", block(HEADING, "python").replace("6379", &port));
    let mut walstep = start_script(&rig, &block(HEADING, "sh").replace("6379", &port));
    walstep.wait_for("the slot is read", |_| {
        source.value(
            "SELECT active FROM pg_stat_replication JOIN pg_replication_slots
                      ON pid = active_pid WHERE state = 'streaming'",
        ) == "t"
    });
    let start = |shard| rig.start_program("env", &["python3", "worker.py", shard], |_| {});
    let [mut doomed, second, third] = ["0", "1", "2"].map(start);
    let sell = |times| source.each(&vec!["UPDATE products SET stock = stock - 1"; times]);
    source.sql("INSERT INTO products SELECT id, 'tea', 20 FROM generate_series(1, 9) id");
    sell(9);
    doomed.wait_for("the first worker has caught up", |it| it.stdout().lines().count() == 30);
    doomed.wait_for("all workers wait", |_| {
        redis.ask::<String>("INFO clients").contains("blocked_clients:3")
    });

    // Redis hands it entries that it never gets to handle.
    doomed.signal(libc::SIGSTOP);
    sell(10);
    walstep.wait_for("entries are pending", |_| {
        !redis.ask::<Vec<redis::Value>>("XPENDING stock.0 workers - + 1").is_empty()
    });
    let before = doomed.kill().stdout;
    let mut workers = [(before, start("0")), (String::new(), second), (String::new(), third)];
    for (shard, (before, worker)) in (0..).zip(&mut workers) {
        let handled = |worker: &Running| json_lines(&(before.clone() + &worker.stdout()));
        worker.wait_for("all is handled", |it| {
            before.lines().count() + it.stdout().matches('\n').count() >= 60
        });
        let rows = handled(worker);
        for id in (1..=9).filter(|id| id % 3 == shard) {
            let own = rows.iter().filter(|row| row["id"] == id);
            let stocks: Vec<_> = own.map(|row| row["stock"].as_i64().unwrap()).collect();
            assert_eq!(stocks, (1..=20).rev().collect::<Vec<_>>(), "product {id}");
        }
    }
}

const NATS: Program =
    Program { name: "nats-server", arguments: &["--config"], ready: "Server is ready" };

/// One request to JetStream, on a connection of its own.
fn jetstream(port: u16, subject: &str, body: Value) -> Value {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let body = body.to_string();
    let publish = format!("PUB $JS.API.{subject} reply {}\r\n{body}\r\n", body.len());
    write!(socket, "CONNECT {{}}\r\nSUB reply 1\r\n{publish}").unwrap();
    let mut lines = BufReader::new(socket).lines().map(Result::unwrap);
    serde_json::from_str(&lines.find(|line| line.starts_with('{')).unwrap()).unwrap()
}

#[test]
fn the_nats_recipe_stores_each_event_once_and_waits_for_its_stream() {
    const HEADING: &str = "NATS, through a handler";
    let config = |port| format!("listen: 127.0.0.1:{port}\njetstream {{ store_dir: data }}\n");
    let Some(mut nats) = support::server(NATS, |_, port| Ok(config(port))) else { return };
    let source = Pg::start();
    let Some(rig) = user(&source) else { return };
    let port = nats.port();
    rig.write("to_nats.py", block(HEADING, "python").replace("4222", &port.to_string()));
    let mut walstep = start_script(&rig, &block(HEADING, "sh"));
    source.wait_until("SELECT confirmed_flush_lsn IS NOT NULL FROM pg_replication_slots");
    let add = |ids| source.sql(&format!("INSERT INTO products SELECT generate_series({ids})"));
    let is_acknowledged = || {
        let end = source.flushed_lsn();
        format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots")
    };

    add("1, 3");
    walstep.wait_for_log("no stream took");
    assert_eq!(source.value(&is_acknowledged()), "f");
    jetstream(port, "STREAM.CREATE.shop", json!({"name": "shop", "subjects": ["shop.>"]}));
    source.wait_until(&is_acknowledged());
    nats.restart().unwrap();
    add("4, 5");
    source.wait_until(&is_acknowledged());

    // What a crash before the acknowledgement would repeat is dropped by NATS.
    let stored = |seq: u64| {
        let reply = jetstream(port, "STREAM.MSG.GET.shop", json!({"seq": seq}));
        let data = BASE64_STANDARD.decode(reply["message"]["data"].as_str()?).unwrap();
        serde_json::from_slice::<Value>(&data).ok()
    };
    let request = rig.write("request", format!("{}\n", json!({"events": [stored(5)]})));
    let repeat = rig.start_program("env", &["python3", "to_nats.py"], |command| {
        command.stdin(std::fs::File::open(request).unwrap());
    });
    assert_eq!(repeat.wait().exits(0).stdout, "ok\n");
    assert_eq!(row_ids(&(1..).map_while(stored).collect::<Vec<_>>()), [1, 2, 3, 4, 5]);
}
