//! The TOML file, defaults for routes, and routes that come and go.

use super::{configure, ids_in};
use crate::support::{Pg, Receiver, Reply, Rig, row_ids};

#[test]
fn a_mistake_in_the_file_is_exit_2_with_its_line_and_no_secret() {
    let rig = Rig::bare().with_env("WALSTEP_SOURCE", "host=/nowhere");
    let two = |top: &str| {
        format!(
            "{top}\n[[route]]\nname = 'a'\nsink = 'https://a.example.com'\n\
             [[route]]\nname = 'b'\nsink = 'https://b.example.com'\n"
        )
    };
    let many: String = (0..101).map(|n| format!("[[route]]\nname = 'r{n}'\n")).collect();
    let cases: [(&str, &[&str]); 17] = [
        ("[[route]]\nname = 'a'\nsnik = 'hunter2'", &["line 3", "snik", "sink?"]),
        ("\nbatch = 'hunter2'", &["line 2", "whole number"]),
        ("\n\ntoken = hunter2", &["line 3", "quotes"]),
        ("token = “hunter2”", &["line 1", "straight quotes"]),
        ("[[route]]\nname = 'a'\n[[route]]\nname = 'A'", &["line 4", "taken, on line 2"]),
        ("[[route]]\nname = '../a'", &["line 2", "letters"]),
        ("\n[[route]]\nsink = 'stdout'", &["line 2", "no name"]),
        ("[route]\nname = 'a'", &["line 1", "[[route]]"]),
        ("[[route]]\nname = 'a'\nslot = 'b'", &["line 3", "above the first"]),
        ("[[route]]\nname = 'a'\nwhen = 'op =='", &["line 3", "when"]),
        ("[[route]]\nname = 'a'\ntitle = 'x'", &["line 3", "does nothing"]),
        (&two("header = 'Authorization: hunter2'"), &["line 1", "a.example.com, b.example.com"]),
        (&two("skip = '0/1'"), &["line 1", "NAME:LSN"]),
        (&two("skip = 'c:0/1'"), &["line 1", "route's name"]),
        ("sink = 'file:x'\n[[route]]\nname = 'a'\n[[route]]\nname = 'b'", &["route a delivers"]),
        ("[[route]]\nname = 'a'\nsink = 'file:x'\n[[route]]\nname = 'b'", &["b has no sink"]),
        (&many, &["line 201", "100 routes"]),
    ];
    for (text, parts) in cases {
        rig.write("walstep.toml", text);
        rig.run(&["run", "--config", "walstep.toml"]).exits(2).says(parts).hides(&["hunter2"]);
    }
}

#[test]
fn a_file_as_editors_save_it_means_the_same() {
    let rig = Rig::bare();
    let text = "# Café\nslot = 'saved'\n[[route]]\nname = \"a\"\nwhen = '''\ntrue'''\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = text.chars().map(|letter| letter as u8).collect();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
    for bytes in [utf16, latin1, windows, text.trim_end().into()] {
        rig.write("Shop.TOML", bytes);
        rig.ok(&["stop", "--config", "Shop.TOML"]).prints(&["walstep/saved"]);
    }
}

#[test]
fn a_default_reaches_the_routes_that_can_use_it_and_each_numbers_its_own_events() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    let routes = [("odd", "file:odd", ""), ("all", "file:all", "when = 'true'\noutbox = 'shop'")];
    configure(&mut rig, &routes);
    source.sql(
        "SELECT pg_logical_emit_message(true, 'shop', 'opened');
         INSERT INTO purchases (id) VALUES (1), (2)",
    );
    rig.ok(&["run", "--once", "--when", "after.id % 2 == 1"]);
    let (odd, all) = (rig.json_lines("odd"), rig.json_lines("all"));
    assert!(odd.len() == 1 && odd[0]["seq"] == 1 && odd[0]["last"] == true, "{odd:?}");
    assert!(all.len() == 3 && all[0]["op"] == "message" && all[1]["seq"] == 2, "{all:?}");
    assert_ne!(odd[0]["id"], all[0]["id"]);
}

#[test]
fn a_stream_moves_to_toml_in_mid_transaction_and_a_route_leaves_only_by_drop() {
    let source = Pg::start();
    let hook = Receiver::replies([Reply::OK, Reply::Status(401)]);
    let mut rig = Rig::shop(&source);
    source.buy_many(1..=1, 3);
    rig.run(&["run", "--once", "--sink", &hook.url(), "--max-body", "1"]).exits(1);

    configure(&mut rig, &[("hook", &hook.url(), "")]);
    rig.run(&["run", "--once"]).exits(2).says(&["call one [[route]] \"default\""]);
    configure(&mut rig, &[("default", &hook.url(), ""), ("audit", "file:audit", "")]);
    rig.ok(&["run", "--once"]);
    assert_eq!((hook.row_ids(), ids_in(&rig, "audit")), (vec![1, 2, 3], vec![1, 2, 3]));

    source.buy(4..=4);
    configure(&mut rig, &[("default", &hook.url(), "")]);
    rig.run(&["run", "--once"]).exits(2).says(&["walstep drop --route audit --yes"]);
    rig.run(&["drop", "--route", "audit"]).exits(2).says(&["--yes"]);
    rig.run(&["drop", "--route", "../..", "--yes"]).exits(2).says(&["audit, default"]);
    rig.ok(&["drop", "--route", "audit", "--yes"]);
    let end = source.flushed_lsn();
    rig.ok(&["run", "--once"]);
    assert!(source.confirmed(&end));
    assert_eq!((hook.row_ids(), ids_in(&rig, "audit")), (vec![1, 2, 3, 4], vec![1, 2, 3]));
}

#[test]
fn a_flag_beats_a_routes_key_in_tail_and_replay_and_elsewhere_is_named_if_it_does_nothing() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("first", "file:first", "when = 'after.id < 3'")]);
    source.buy(1..=3);
    assert_eq!(row_ids(&rig.ok(&["tail", "--once", "--when", "after.id == 3"]).events()), [3]);
    rig.ok(&["run", "--once", "--when", "false"]).says(&["--when does nothing"]);
    rig.ok(&["replay", "first", "--sink", "file:again", "--when", "after.id == 2"]);
    assert_eq!((ids_in(&rig, "first"), ids_in(&rig, "again")), (vec![1, 2], vec![2]));
}

#[test]
fn a_replay_takes_each_selection_and_no_dead_letter_of_a_route_that_has_gone() {
    let (source, refusing) = (Pg::start(), Receiver::start(|_| Reply::Status(422)));
    let mut rig = Rig::shop(&source).with_env("WALSTEP_DEAD_LETTER", "dead");
    let url = refusing.url();
    configure(&mut rig, &[("kept", &url, "when = 'key.id < 3'"), ("gone", &url, "when = 'true'")]);
    source.buy(1..=3);
    rig.ok(&["run", "--once"]);
    rig.ok(&["drop", "--route", "gone", "--yes"]);
    rig.unset_env("WALSTEP_DEAD_LETTER");
    configure(&mut rig, &[("kept", "file:again", "")]);
    for when in ["key.id > 1", "key.id == 1"] {
        rig.ok(&["replay", "dead", "--when", when]).says(&["3 dead letters of the route gone"]);
    }
    assert_eq!(ids_in(&rig, "again"), [2, 1]);
}
