//! The example config and the manual's handlers, run as they are printed.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::ids_in;
use crate::support::{self, Pg, Receiver, Rig, SHOP, manual};

#[test]
fn the_example_runs_a_whole_shop_on_one_slot() {
    let Some(ntfy) = support::ntfy() else { return };
    let (source, accounts, search) = (Pg::start(), Receiver::ok(), Receiver::ok());
    let reports = source.create_database("reports");
    let example = include_str!("../../../docs/walstep.toml.example")
        .replace("postgres://walstep@localhost:5432/shop", source.url())
        .replace("postgres://walstep@localhost:5432/reports", reports.url())
        .replace("https://ntfy.example.com/", &ntfy.url(""))
        .replace("https://accounts.example.com/hook", &accounts.url())
        .replace("https://search.example.com/hook", &search.url());
    let rig = Rig::bare().with_env("WALSTEP_CONFIG", "walstep.toml");
    rig.write("walstep.toml", example);
    let script = rig.write("pack.sh", "#!/bin/sh\ncat >>packed\n");
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    source.sql(&format!(
        "{SHOP}; CREATE TABLE products (id int PRIMARY KEY, name text, stock int);
         INSERT INTO products VALUES (7, 'Teapot', 12)"
    ));
    rig.ok(&["init", "--table", "purchases", "--table", "products"]);
    rig.ok(&["doctor"]);

    source.each(&[
        "INSERT INTO purchases (id, buyer, quantity) VALUES (1, 'A café', 2)",
        "INSERT INTO purchases (id, buyer, quantity) VALUES (2, 'A hotel', 10);
         UPDATE products SET stock = 0",
    ]);
    rig.ok(&["run", "--once"]);
    let phone = |topic| -> Vec<_> {
        ntfy.read(topic).unwrap().iter().map(|note| note["message"].clone()).collect()
    };
    assert_eq!(phone("sales"), ["A café bought 2", "A hotel bought 10"]);
    assert_eq!(phone("large-orders"), ["A hotel wants 10"]);
    assert_eq!(phone("stock"), ["Teapot is sold out"]);
    assert_eq!((accounts.row_ids(), search.row_ids()), (vec![1, 2], vec![7]));
    let credentials = |receiver: &Receiver| {
        ["webhook-signature", "authorization"].map(|it| receiver.requests()[0].header(it).is_some())
    };
    assert_eq!((credentials(&accounts), credentials(&search)), ([true, false], [false, true]));
    assert_eq!((ids_in(&rig, "audit.jsonl"), ids_in(&rig, "packed")), (vec![1, 2, 7], vec![1, 2]));
    for table in ["purchases", "products"] {
        assert_eq!(reports.digest(table), source.digest(table));
    }
    assert_eq!(source.number("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary"), 1);
}

#[test]
fn the_manuals_handlers_work_as_printed() {
    let Some(path) = support::path_with(&["python3", "node"]) else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("PATH", path);
    let run = |heading, language| {
        let code = &manual::blocks("guides/webhooks.md", heading, language)[0];
        assert!(code.lines().count() < 15, "{heading}");
        let command = &manual::blocks("guides/webhooks.md", heading, "sh")[0];
        let sink = command.split('\'').nth(1).unwrap();
        rig.write(sink.rsplit(' ').next().unwrap(), code);
        rig.ok(&["run", "--once", "--sink", sink, "--dead-letter", "dead"]);
    };

    source.buy(1..=2);
    source.sql("INSERT INTO purchases (id, quantity) VALUES (0, 0)");
    run("A handler in Python", "python");
    assert_eq!(rig.read("totals.txt"), "1 39.80\n2 59.70\n");
    assert_eq!(ids_in(&rig, "dead"), [0]);

    source.buy(3..=4);
    run("A handler in Node", "js");
    assert_eq!(rig.read("buyers.txt"), "buyer 3\nbuyer 4\n");

    source.buy_many(3..=4, 2);
    run("A handler in shell", "shell");
    let files = fs::read_dir(rig.path("outgoing")).unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = files.map(|name| format!("outgoing/{}", name.display())).collect();
    names.sort();
    assert_eq!(names.iter().map(|name| ids_in(&rig, name)).collect::<Vec<_>>(), [[5, 6], [7, 8]]);
}
