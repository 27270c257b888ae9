//! Jinja over the event: `--when`, and the templates of a notification.

use serde_json::json;

use super::fields::pick;
use crate::support::{self, Pg, Rig, row_ids};

#[test]
fn when_keeps_each_events_seq_and_moves_last() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy_many(1..=3, 4);
    let end = source.flushed_lsn();
    let events = rig.drain(&["--when", "after.id in [2, 3, 8]"]);
    assert_eq!(pick(&events, &["seq", "last"]), json!([[2, false], [3, true], [4, true]]));
    assert!(source.confirmed(&end), "a transaction with no event left is acknowledged too");
}

#[test]
fn when_compares_numbers_as_numbers_with_every_digit() {
    let source = Pg::start();
    let schema = r#"CREATE TABLE n (id int PRIMARY KEY, big bigint, price numeric, doc jsonb);
        INSERT INTO n VALUES (1, 9007199254740992, 9.50, '{"rate": 0.10}'),
                             (2, 9007199254740993, 19.90, '{"rate": 2}'),
                             (3, -1, 100.00, '{}'),
                             (4, NULL, NULL, NULL)"#;
    let rig = Rig::follow(&source, schema, &["n"]);
    let cases: [(&str, &[i64]); 13] = [
        ("after.big == 9007199254740993", &[2]),
        ("after.big > 9007199254740992", &[2]),
        ("after.price > 10", &[2, 3]),
        ("10 > after.price", &[1]),
        ("after.price <= 19.9", &[1, 2]),
        ("after.price == 19.9", &[2]),
        ("after.price != 100", &[1, 2, 4]),
        ("after.price in [100, 9.5]", &[1, 3]),
        ("after.price < after.big", &[1, 2]),
        ("after.price and after.price * 2 > 39", &[2, 3]),
        ("after.doc.rate < 1", &[1]),
        ("after.price is none", &[4]),
        ("before.price < 5 or after.nothing > 5", &[]),
    ];
    for (when, ids) in cases {
        source.sql("UPDATE n SET id = id");
        assert_eq!(row_ids(&rig.drain(&["--when", when])), ids, "{when}");
    }
}

#[test]
fn a_template_prints_numbers_as_postgres_does() {
    let Some(ntfy) = support::ntfy() else { return };
    let source = Pg::start();
    let schema = "CREATE TABLE n (id bigint PRIMARY KEY, price numeric, vast numeric,
                      list numeric[], doc jsonb, nothing int)";
    let rig = Rig::follow(&source, schema, &["n"]);
    source.sql(
        r#"INSERT INTO n VALUES (9223372036854775807, 19.90,
           1234567890123456789012345678901234567890123.000000001, '{1.0,2.50}', '{"a": 0.10}')"#,
    );
    let cases = [
        ("{{ after.id }}", "9223372036854775807"),
        ("{{ after.price }}", "19.90"),
        ("{{ '$' ~ after.price }}", "$19.90"),
        ("{{ after.vast }}", "1234567890123456789012345678901234567890123.000000001"),
        ("{{ after.list | join(' ') }}", "1.0 2.50"),
        ("{{ after.doc.a }}", "0.10"),
        ("{{ after.doc | tojson }}", r#"{"a":0.10}"#),
        ("{{ 'dear' if after.price > 9 else 'cheap' }}", "dear"),
        ("{{ (after.price * 2) | round | int }}", "40"),
        ("[{{ after.nothing }}{{ after.missing }}{{ before.price }}]", "[]"),
    ];
    let message = cases.map(|(template, _)| template).join("\n");
    rig.ok(&["run", "--once", "--sink", &ntfy.sink("sales"), "--message", &message]);
    let want = cases.map(|(_, text)| text).join("\n");
    assert_eq!(ntfy.read("sales").unwrap()[0]["message"], want);
}

#[test]
fn an_expression_that_cannot_work_is_refused_before_anything_is_consumed() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    rig.run(&["run", "--once", "--when", "after.id >"]).exits(2).says(&["--when"]);
    for (slip, fix) in [("quantity < 5", "after.quantity"), ("op == insert", "'insert'")] {
        rig.run(&["run", "--once", "--when", slip]).exits(2).says(&["--when", fix]);
    }
    assert_eq!(row_ids(&rig.drain(&["--when", "before == null and before is null"])), [1]);
}

#[test]
fn an_expression_that_would_run_for_hours_is_a_rejection() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    let ntfy = support::Receiver::ok();
    let message = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let run = ["run", "--once", "--sink", &ntfy.as_ntfy(), "--message", message];
    rig.run(&run).exits(1).says(&["--skip"]);
    assert_eq!(ntfy.count(), 0);
}
