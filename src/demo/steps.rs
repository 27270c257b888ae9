//! The demo's first five steps. Each changes the example database `shop`, shows walstep's output, and
//! checks the outcome at the destination.

use std::collections::HashSet;
use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::servers::{SHOP, Servers, Session, TOPIC, Walstep, cannot_go_on};
use crate::demo::sandbox;
use crate::error::Result;

const MESSAGE: &str = "{{ after.product }} sold";
const COPY: &str = "shop_copy";
const ROUTES: &str = r#"slot = "routes"
[[route]]
name = "audit"
sink = "file:audit.jsonl"
[[route]]
name = "warehouse"
sink = "exec:test -e open && cat >>packed.jsonl"
"#;

/// Sets walstep up on the table `purchases`, and leaves it running.
pub fn follow_the_shop(servers: &Servers) -> Result<Walstep> {
    let mut shop = servers.connect(SHOP)?;
    let port = servers.postgres.port();
    let version = shop.query("SHOW server_version")?;
    let version = version.split(' ').next().unwrap_or_default();
    servers.screen.say(&format!("Postgres {version} has a small shop on port {port}."))?;

    let mut stream = follow_purchases(servers, &[])?;
    let streaming = "SELECT active FROM pg_replication_slots WHERE slot_name = 'walstep'";
    stream.until("walstep connects", |_| Ok(shop.query(streaming)? == "t"))?;
    Ok(stream)
}

/// `flags` go to both `init` and `run`.
pub fn follow_purchases(servers: &Servers, flags: &[&str]) -> Result<Walstep> {
    let start = |arguments: &[&str]| servers.start(&[arguments, flags].concat(), None);
    start(&["init", "--table", "purchases"])?.finish()?;
    match &servers.ntfy {
        Some(ntfy) => start(&["run", "--sink", &ntfy.sink(TOPIC), "--message", MESSAGE]),
        None => start(&["run"]),
    }
}

pub fn purchases_in_a_row(servers: &Servers, stream: &mut Walstep) -> Result<()> {
    let products = ["teapot", "mug", "kettle", "spoon", "tray"];
    begin(servers, stream, "1. Five purchases in a row")?;
    let mut shop = servers.connect(SHOP)?;
    for product in products {
        show(servers, &mut shop, "", &buy(product))?;
    }
    let arrived = arrivals(servers, stream, products.len())?;

    if servers.ntfy.is_some() {
        let ids = logged(&stream.lines, "notified");
        let expected = ids.iter().flat_map(|id| [("processing", *id), ("notified", *id)]);
        let alternates = expected.eq(stream.lines.iter().filter_map(|line| verb_and_id(line)));
        let claim = "each was notified before the next was begun, in WAL order";
        servers.screen.check(alternates && ids.is_sorted(), claim)?;
    }
    servers.screen.check(arrived == products, "they arrived in the order of their commits")
}

pub fn overlap_and_rollback(servers: &Servers, stream: &mut Walstep) -> Result<()> {
    begin(servers, stream, "2. Transactions overlap, and one rolls back")?;
    let mut sessions = [servers.connect(SHOP)?, servers.connect(SHOP)?, servers.connect(SHOP)?];
    let start = |product| format!("BEGIN; {}", buy(product));
    for (n, sql) in [
        (0, start("kettle").as_str()),
        (1, &start("mug")),
        (2, &start("tray")),
        (2, "ROLLBACK;"),
        (1, "COMMIT;"),
        (0, "COMMIT;"),
    ] {
        show(servers, &mut sessions[n], ["A: ", "B: ", "C: "][n], sql)?;
    }
    let arrived = arrivals(servers, stream, 2)?;
    let claim = "B committed first, so it arrived first, and C never arrived";
    servers.screen.check(arrived == ["mug", "kettle"], claim)
}

pub fn ntfy_hangs(servers: &Servers, stream: &mut Walstep) -> Result<()> {
    let screen = servers.screen;
    begin(servers, stream, "3. ntfy hangs")?;
    let Some(ntfy) = servers.ntfy.as_ref().and_then(|it| Some(it.process.as_ref()?.pid())) else {
        return screen.say("Left out: this step needs ntfy.");
    };
    let mut shop = servers.connect(SHOP)?;
    screen.say("Freezing the ntfy process. A call to it is given 5 seconds.")?;
    sandbox::signal(ntfy, Signal::SIGSTOP).map_err(cannot_go_on)?;
    show(servers, &mut shop, "", &buy("spoon"))?;
    show(servers, &mut shop, "", &buy("teapot"))?;

    let warned = |lines: &[String]| Ok(lines.iter().any(|line| line.contains(" WARN ")));
    stream.until("the call times out", warned)?;
    let begun = logged(&stream.lines, "processing");
    let first = begun.first().copied().unwrap_or_default();
    let is_stuck = begun.iter().all(|id| *id == first) && !acknowledged(&mut shop, first)?;
    screen.check(is_stuck, "the call timed out, and nothing was acknowledged to Postgres")?;

    screen.say("Thawing it.")?;
    sandbox::signal(ntfy, Signal::SIGCONT).map_err(cannot_go_on)?;
    let arrived = arrivals(servers, stream, 2)?;
    stream.until("both are acknowledged", |lines| {
        acknowledged(&mut shop, logged(lines, "notified").last().unwrap_or(&""))
    })?;
    screen.check(arrived == ["spoon", "teapot"], "both arrived in order, and are acknowledged now")
}

pub fn a_copy(servers: &Servers) -> Result<()> {
    let screen = servers.screen;
    screen.step("4. A copy of the stock, in an empty database")?;
    servers.connect(SHOP)?.query(&format!("CREATE DATABASE {COPY}"))?;
    servers.start(&["init", "--slot", "copy", "--table", "products"], None)?.finish()?;
    let catch_up = || servers.start(&["run", "--slot", "copy", "--once"], Some(COPY))?.finish();
    let stock = || servers.connect(COPY)?.query("SELECT stock FROM products WHERE name = 'teapot'");

    catch_up()?;
    screen.check(stock()? == "6", "the table is created and loaded: the copy has 6 teapots")?;
    set_stock(servers, &[5, 4])?;
    catch_up()?;
    screen.check(stock()? == "4", "stock went 5, then 4, in the source, and the copy ends at 4")
}

pub fn two_routes(servers: &Servers) -> Result<()> {
    let screen = servers.screen;
    screen.step("5. Two routes on one slot, and one of them is down")?;
    fs::write(servers.folder.join("walstep.toml"), ROUTES).map_err(cannot_go_on)?;
    screen.command("cat walstep.toml")?;
    ROUTES.lines().try_for_each(|line| screen.say(&format!("    {line}")))?;
    servers.start(&["init", "--config", "walstep.toml", "--table", "products"], None)?.finish()?;
    let mut stream = servers.start(&["run", "--config", "walstep.toml"], None)?;
    let stocks = |file: &str| -> Vec<i64> {
        let text = fs::read_to_string(servers.folder.join(file)).unwrap_or_default();
        let events = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter_map(|event| event["after"]["stock"].as_i64()).collect()
    };

    set_stock(servers, &[3, 2, 1])?;
    let left_behind =
        |lines: &[String]| lines.iter().any(|line| line.contains("leaving it behind"));
    stream.until("the audit file gets three changes", |lines| {
        Ok(left_behind(lines) && stocks("audit.jsonl").len() >= 3)
    })?;
    let claim = "the audit file has all three, while the warehouse's handler keeps failing";
    screen.check(stocks("packed.jsonl").is_empty(), claim)?;

    screen.command("touch open")?;
    fs::write(servers.folder.join("open"), "").map_err(cannot_go_on)?;
    stream.until("the warehouse gets them", |_| Ok(stocks("packed.jsonl").len() >= 3))?;
    stream.show_output()?;
    let once_each = stocks("packed.jsonl") == [3, 2, 1] && stocks("audit.jsonl") == [3, 2, 1];
    screen.check(once_each, "the warehouse has caught up in order, and the file got no repeat")
}

fn begin(servers: &Servers, stream: &mut Walstep, title: &str) -> Result<()> {
    stream.show_output()?;
    stream.lines.clear();
    servers.screen.step(title)
}

fn set_stock(servers: &Servers, stocks: &[u32]) -> Result<()> {
    let mut shop = servers.connect(SHOP)?;
    let sale = |left| format!("UPDATE products SET stock = {left} WHERE name = 'teapot';");
    stocks.iter().try_for_each(|left| show(servers, &mut shop, "", &sale(left)))
}

fn buy(product: &str) -> String {
    format!("INSERT INTO purchases (product) VALUES ('{product}');")
}

fn show(servers: &Servers, session: &mut Session, name: &str, sql: &str) -> Result<()> {
    servers.screen.sql(&format!("{name}{sql}"))?;
    session.query(sql).map(drop)
}

/// Waits for this step's `count` deliveries, and gives their products as the destination has them.
fn arrivals(servers: &Servers, stream: &mut Walstep, count: usize) -> Result<Vec<String>> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let what = format!("{count} purchases are delivered");
    let Some(ntfy) = &servers.ntfy else {
        let events = |lines: &[String]| -> Vec<Value> {
            lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
        };
        stream.until(&what, |lines| Ok(events(lines).len() >= count))?;
        return Ok(events(&stream.lines).iter().map(|it| text(&it["after"]["product"])).collect());
    };
    stream.until(&what, |lines| Ok(logged(lines, "notified").len() >= count))?;

    // Ids sort in delivery order, so the step's notifications are those from its first id on.
    let first = logged(&stream.lines, "processing").first().copied().unwrap_or_default();
    let mut notes = ntfy.read(TOPIC).map_err(cannot_go_on)?;
    notes.retain(|note| note["sequence_id"].as_str().is_some_and(|id| id >= first));
    let messages: Vec<_> = notes.iter().map(|note| text(&note["message"])).collect();
    servers.screen.say(&format!("Read back from ntfy: {}", messages.join(", ")))?;

    let mut seen = HashSet::new();
    notes.retain(|note| seen.insert(text(&note["sequence_id"])));
    if notes.len() < messages.len() {
        servers
            .screen
            .say("The call that timed out got through late. Its repeat has the same id.")?;
    }
    Ok(notes.iter().map(|note| text(&note["message"]).replace(" sold", "")).collect())
}

/// The verb and the event's id, in a log line such as `<time> INFO notified <id> …`.
fn verb_and_id(line: &str) -> Option<(&str, &str)> {
    let mut words = line.split_whitespace().skip(2);
    words.next().filter(|verb| ["processing", "notified"].contains(verb)).zip(words.next())
}

/// The ids of the events that the log has with this verb.
fn logged<'a>(lines: &'a [String], verb: &str) -> Vec<&'a str> {
    let entries = lines.iter().filter_map(|line| verb_and_id(line));
    entries.filter(|(logged, _)| *logged == verb).map(|(_, id)| id).collect()
}

/// Whether the slot has confirmed the event's LSN, which is the middle part of its id, in hex.
fn acknowledged(shop: &mut Session, id: &str) -> Result<bool> {
    let position = id.split('-').nth(1).and_then(|hex| u64::from_str_radix(hex, 16).ok());
    let confirmed = shop.query(include_str!("../../sql/demo/confirmed.sql"))?;
    Ok(confirmed.parse::<u64>().ok() >= position)
}
