//! `tail` shows what `run` would send, and changes nothing anywhere.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{Pg, Receiver, Rig, SHOP, assert_mentions, json_lines, row_ids};

const SLOTS: &str = "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots";

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let of_entry = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let mut found = files(&path);
        found.insert(path.clone(), fs::read(&path).unwrap_or_default());
        found
    };
    fs::read_dir(folder).into_iter().flatten().flat_map(of_entry).collect()
}

fn of_route(lines: &[Value], route: &str) -> Vec<Value> {
    let mut lines = lines.to_vec();
    lines.retain_mut(|line| line.as_object_mut().unwrap().remove("route").unwrap() == route);
    lines
}

fn rendered(lines: &[Value]) -> Vec<Value> {
    lines.iter().map(|line| line["rendered"].clone()).collect()
}

/// What walstep writes to a terminal.
fn on_terminal(rig: &Rig, args: &[&str]) -> String {
    // Unlike `openpty`, this leaks neither end to the servers that other tests start meanwhile.
    let open =
        |path| File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    let mut master = open("/dev/ptmx").unwrap();
    // SAFETY: the descriptor is open, and no other thread uses `ptsname`'s buffer.
    let name = unsafe {
        assert_eq!(libc::grantpt(master.as_raw_fd()) | libc::unlockpt(master.as_raw_fd()), 0);
        CStr::from_ptr(libc::ptsname(master.as_raw_fd()))
    };
    let walstep = rig.start_with(args, |command| {
        command.stdout(open(name.to_str().unwrap()).unwrap());
    });
    let mut text = Vec::new();
    let _ends_in_an_error = master.read_to_end(&mut text);
    walstep.wait().exits(0);
    String::from_utf8(text).unwrap().replace("\r\n", "\n")
}

#[test]
fn tail_shows_exactly_what_each_route_then_sends_and_touches_nothing() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.toml");
    let [phone, chat] = [(); 2].map(|()| Receiver::ok());
    let config = format!(
        r#"
        lookup.twice = "SELECT $1::int * 2 AS n"
        [[route]]
        name = "phone"
        sink = "{}"
        when = "after.id > 1"
        message = "{{{{ twice(after.id).n }}}}"
        topic = "t{{{{ after.id }}}}"
        limit = "2/1h"
        [[route]]
        name = "chat"
        sink = "{}/secret"
        per = "transaction"
        body = '''{{
          "text": "{{{{ count }}}} lines"}}'''
        [[route]]
        name = "packer"
        sink = "exec:cat >> packed"
        exclude-column = ["purchases.buyer"]
        outbox = "shop"
        [[route]]
        name = "log"
        sink = "file:events"
        "#,
        phone.as_ntfy(),
        chat.url()
    );
    rig.write("walstep.toml", &config);
    source.buy(1..=2);
    source.sql(
        "INSERT INTO purchases (id, buyer) SELECT generate_series(3, 5), 'ann';
         SELECT pg_logical_emit_message(true, 'shop', 'packed')",
    );
    let untouched =
        || (files(&rig.path(".local")), source.rows(SLOTS), rig.path("events").exists());
    let before = untouched();

    let shown = rig.ok(&["tail", "--once"]).hides(&["secret"]).events();
    assert_eq!(untouched(), before);
    assert_eq!((phone.count(), chat.count(), rig.read("packed")), (0, 0, String::new()));
    let alone = rig.ok(&["tail", "--once", "--route", "chat"]).events();
    assert_eq!((of_route(&alone, "chat"), alone.len()), (of_route(&shown, "chat"), 3));
    rig.run(&["tail", "--route", "chap"]).exits(2).says(&["no route chap"]);

    rig.ok(&["run", "--once"]);
    assert_eq!(rig.ok(&["tail", "--once"]).says(&["nothing would be sent"]).stdout, "");
    assert_eq!((&alone[2]["op"], &alone[2]["count"]), (&json!("transaction"), &json!(3)));
    let bodies = |it: &Receiver| it.requests().iter().map(|it| it.json()).collect::<Vec<_>>();
    let mut notifications = bodies(&phone);
    notifications[2].as_object_mut().unwrap().remove("topic");
    assert_eq!(rendered(&of_route(&shown, "phone")), notifications);
    assert_eq!(rendered(&of_route(&shown, "chat")), bodies(&chat));
    for (route, file) in [("packer", "packed"), ("log", "events")] {
        assert_eq!(of_route(&shown, route), json_lines(&rig.read(file)));
    }

    // A route that is only being tried, a copy too, is not one that the stream knows afterwards.
    source.buy(6..=6);
    let copy = format!("postgres:///shop?host={}", rig.path("nowhere").display());
    rig.write("trial.toml", format!("[[route]]\nname = 'copy'\nsink = '{copy}'"));
    let before = untouched();
    assert_eq!(row_ids(&rig.ok(&["tail", "--once", "--config", "trial.toml"]).events()), [6]);
    assert_eq!(untouched(), before);
}

#[test]
fn tail_follows_beside_a_run_through_a_lost_link_and_leaves_no_slot_however_it_ends() {
    const COPIES: &str = "FROM pg_replication_slots WHERE temporary";
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    let [mut stopped, mut killed] = [(); 2].map(|()| rig.start(&["tail"]));
    stopped.wait_for_events(1);
    killed.wait_for_events(1);
    let mut run = rig.start(&["run"]);
    source.buy(2..=2);
    assert_eq!(stopped.wait_for_events(2), run.wait_for_events(2));
    killed.kill();
    source.wait_until(&format!("SELECT count(*) = 1 {COPIES}"));
    source
        .wait_until(&format!("SELECT confirmed_flush_lsn >= '{}' {COPIES}", source.flushed_lsn()));

    let lost = source.value(&format!("SELECT active_pid {COPIES}"));
    source.sql(&format!("SELECT pg_terminate_backend({lost})"));
    source.wait_until(&format!("SELECT count(*) = 1 {COPIES} AND active_pid <> {lost}"));
    source.buy(3..=3);
    assert_eq!(row_ids(&stopped.wait_for_events(3)), [1, 2, 3]);
    stopped.stop();
    assert_eq!(source.number(&format!("SELECT count(*) {COPIES}")), 0);
    assert_eq!(row_ids(&run.wait_for_events(3)), [1, 2, 3]);
    run.stop();

    source.buy(4..=4);
    let mut unread = rig.start_with(&["tail"], |command| {
        command.stdout(Stdio::piped());
    });
    drop(unread.take_pipe());
    unread.wait().exits(0);
    assert_eq!(row_ids(&rig.drain(&[])), [4]);
    rig.run(&["tail", "--slot", "other"]).exits(1).says(&["walstep init"]);
}

#[test]
fn tail_shows_each_rejection_goes_on_and_says_whether_a_run_would_stop() {
    let source = Pg::start();
    let receiver = Receiver::ok();
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.as_ntfy());
    source.buy(1..=13);
    let args = [
        "tail",
        "--once",
        "--when",
        "after.id > 1 or after.buyer + 1",
        "--priority",
        "{{ 'high' if after.id == 13 else 'loud' }}",
    ];
    let shown = rig.run(&args).exits(1).says(&["12 rejections", "--dead-letter"]).events();
    assert_eq!(row_ids(&shown), (1..=13).collect::<Vec<_>>());
    let error = |place: usize| shown[place]["error"].as_str().unwrap();
    assert!(error(0).starts_with("--when") && error(11).starts_with("--priority"), "{shown:?}");
    assert_eq!(shown[12]["rendered"]["priority"], json!(4));
    assert_eq!(rig.ok(&[&args[..], &["--dead-letter", "dead"]].concat()).events(), shown);
    assert!(!rig.path("dead").exists() && receiver.count() == 0);
}

#[test]
fn on_a_terminal_changed_columns_are_marked_and_no_row_can_steer_it() {
    let source = Pg::start();
    let schema = format!(
        "{SHOP}; CREATE TABLE stock (id int PRIMARY KEY, name text, n int);
         ALTER TABLE stock REPLICA IDENTITY FULL"
    );
    let rig = Rig::follow(&source, &schema, &["purchases", "stock"]);
    source.buy(1..=1);
    source.sql(
        r"INSERT INTO stock VALUES (1, E'tea\x1b[2J\npot', 5); UPDATE stock SET n = 4;
          UPDATE purchases SET quantity = 9; DELETE FROM purchases",
    );
    let receiver = Receiver::ok();
    let args = ["tail", "--once", "--sink", &receiver.as_ntfy(), "--message", "{{ after.name }}"];

    let coloured = on_terminal(&rig, &args);
    assert!(coloured.contains("\x1b[1;33mn=5 → 4\x1b[0m") && !coloured.contains("\x1b[2J"));
    let plain = on_terminal(&rig.with_env("NO_COLOR", "1"), &args);
    assert!(!plain.contains('\x1b'), "{plain:?}");
    assert_mentions(
        &plain,
        &[
            r#" update stock id=1 name="tea\u001b[2J\npot" n=5 → 4
         │ update public.stock
         │ tea\u{1b}[2J
         │ pot
"#,
            "Postgres logs no old values of public.purchases",
            " delete purchases id=1\n",
        ],
    );
}

#[test]
fn on_a_terminal_a_row_is_shown_once_with_each_routes_result_under_it() {
    let source = Pg::start();
    let schema = "CREATE TABLE stock (id int PRIMARY KEY, name text, n int)";
    let rig = Rig::follow(&source, schema, &["stock"]);
    let rig = rig.with_env("WALSTEP_CONFIG", "walstep.toml").with_env("NO_COLOR", "1");
    let receiver = Receiver::ok();
    // The packer's outbox shifts its ids, although its filter drops the first message.
    let config = format!(
        r#"
        [[route]]
        name = "packer"
        sink = "exec:cat"
        outbox = "shop"
        when = "op != 'message' or content == 'packed'"
        exclude-column = ["stock.name"]
        [[route]]
        name = "log"
        sink = "file:events"
        [[route]]
        name = "chat"
        sink = "{}"
        per = "transaction"
        body = '{{{{ count }}}}'
        [[route]]
        name = "phone"
        sink = "{}"
        rows = "row.n < 5"
        title = "{{{{ op }}}}"
        message = "{{{{ key.id }}}}"
        "#,
        receiver.url(),
        receiver.as_ntfy()
    );
    rig.write("walstep.toml", config);
    source.sql(
        "SELECT pg_logical_emit_message(true, 'shop', 'noise'); INSERT INTO stock VALUES (1, 'tea', 4);
         SELECT pg_logical_emit_message(true, 'shop', 'packed'); INSERT INTO stock VALUES (2, 'pot', 9)",
    );
    source.sql("UPDATE stock SET n = 7 WHERE id = 1");

    let shown = on_terminal(&rig, &["tail", "--once"]);
    let lines = shown.lines().filter(|it| !it.ends_with(" UTC") && !it.contains("no old values"));
    let expected = r#"insert stock id=1 name="tea" n=4
packer │ sent without name
log    │ sent
phone  │ insert
       │ 1
message shop packed
packer │ sent
log    │ not sent
phone  │ not sent
insert stock id=2 name="pot" n=9
packer │ sent without name
log    │ sent
phone  │ not sent
transaction stock: 2 inserts
chat   │ 2
update stock id=1 name="tea" n=7
packer │ sent without name
log    │ sent
phone  │ as delete stock id=1
       │ delete
       │ 1
transaction stock: 1 update
chat   │ 1"#;
    assert_eq!(lines.map(|line| &line[9..]).collect::<Vec<_>>().join("\n"), expected);
}
