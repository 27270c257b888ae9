//! Following one change through the debug log.

use crate::support::{Pg, Receiver, Reply, Rig, assert_mentions};

#[test]
fn the_debug_log_follows_a_change_through_every_route_by_its_lsn_and_shows_no_value() {
    let source = Pg::start();
    let copy = source.create_database("copy");
    let rig = Rig::follow(&source, "CREATE TABLE t (id int PRIMARY KEY, name text)", &["t"]);
    let (hook, picky) = (Receiver::ok(), Receiver::start(|_| Reply::Status(422)));
    let routes = [
        ("file", "file:out", ""),
        ("hook", &hook.url(), "batch = 10"),
        ("copy", copy.url(), ""),
        ("when", "file:when", "when = 'after.id > 9'"),
        ("rows", "file:rows", "rows = 'row.id > 9'"),
        ("limited", &hook.url(), "body = '{}'\nlimit = '1/1h'"),
        ("picky", &picky.url(), "dead-letter = 'dead'"),
    ];
    let route =
        |(name, sink, more)| format!("[[route]]\nname = '{name}'\nsink = '{sink}'\n{more}\n");
    rig.write("walstep.toml", routes.map(route).concat());
    let rig = rig.with_env("WALSTEP_CONFIG", "walstep.toml");
    rig.ok(&["run", "--once"]);
    source.each(
        &[1, 2, 3]
            .map(|id| format!("INSERT INTO t VALUES ({id}, 'SECRET')"))
            .each_ref()
            .map(String::as_str),
    );

    let rig = rig.with_env("RUST_LOG", "debug");
    // A snapshot takes one route ahead of the others.
    let ahead = rig.ok(&["snapshot", "--route", "file"]).hides(&["SECRET"]);
    let others = rig.ok(&["run", "--once"]).hides(&["SECRET"]);
    // The second of three is neither the first nor the last of a batch.
    let lsn = rig.json_lines("out")[1]["lsn"].as_str().unwrap().to_owned();
    let trace = |log: &str, route: &str| {
        let prefix = format!("{route}the transaction {lsn}: ");
        Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once(&prefix)?.1))).join("\n")
    };
    assert_mentions(&trace(&ahead.stderr, ""), &["received", "1 change", "delivered"]);
    for (route, outcome) in [
        ("file", "passed over"),
        ("hook", "delivered"),
        ("copy", "delivered"),
        ("when", "filtered out by --when"),
        ("rows", "filtered out by --rows"),
        ("limited", "held back by --limit"),
        ("picky", "dead-lettered"),
    ] {
        let lines = trace(&others.stderr, &format!("route {route}: "));
        assert_mentions(&lines, &[outcome]);
        assert_eq!(lines.contains("delivered"), outcome == "delivered", "{route}: {lines}");
    }
}
