//! Jinja over the event: `--when`, and the templates of a notification.

use std::time::Duration;

use serde_json::json;

use super::fields::pick;
use crate::support::{self, Done, Pg, Receiver, Rig, row_ids};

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

#[test]
fn a_template_sees_each_field_as_the_json_has_it() {
    let source = Pg::start();
    let schema = r#"CREATE TABLE t (id int PRIMARY KEY, "Unit Price" numeric, ok bool, at timestamptz,
                        list text[], doc json, ratio float8, large text);
        ALTER TABLE t ALTER large SET STORAGE EXTERNAL"#;
    let rig = Rig::follow(&source, schema, &["t"]);
    source.sql(
        r#"INSERT INTO t VALUES (1, 1.50, true, now(), '{a,NULL}', '{"b": [1, {}]}', 'NaN', repeat('x', 2500));
        UPDATE t SET id = 2, ratio = 1e-7; DELETE FROM t; TRUNCATE t;
        SELECT pg_logical_emit_message(true, 'out', 'hi'), pg_logical_emit_message(true, 'out', '\xff'::bytea)"#,
    );
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'second')");
    let fields = walstep::format::json::FIELDS.split(' ');
    let members: String = fields
        .map(|it| {
            format!("{{% if {it} is defined %}}\"{it}\": {{{{ {it} | tojson }}}}, {{% endif %}}")
        })
        .collect();
    let message = format!("{{ {members} \"end\": 0 }}");
    let title = "{{ after['Unit Price'] }}|{{ after.doc.b[0] }}|{{ before.id }}|{{ key.id }}";
    let ntfy = Receiver::ok();
    let sink = ["--sink", &ntfy.as_ntfy(), "--message", &message, "--title", title];
    rig.ok(&[&["run", "--once", "--outbox", "out"], &sink[..]].concat());

    let events = rig.drain(&["--outbox", "out", "--slot", "second", "--publication", "walstep"]);
    assert_eq!((events.len(), ntfy.count()), (6, 6));
    for (mut event, message) in events.into_iter().zip(ntfy.messages()) {
        let seen: serde_json::Value = serde_json::from_str(&message).unwrap();
        // The two slots differ in the tag at the start of an id.
        assert_eq!(seen["id"].as_str().unwrap()[8..], event["id"].as_str().unwrap()[8..]);
        event["id"] = seen["id"].clone();
        event["end"] = 0.into();
        assert_eq!(seen, event);
    }
    let titles: Vec<_> = ntfy.requests().iter().map(|it| it.json()["title"].take()).collect();
    assert_eq!(titles[..4], ["1.50|1||1", "1.50|1|1|2", "||2|2", "|||"]);
}

/// Runs to the end, with a cap on the memory that walstep may ask for and on its time.
fn capped(rig: &Rig, megabytes: u32, args: &[&str]) -> Done {
    rig.start_capped(megabytes, &[&["run", "--once"], args].concat())
        .wait_within(Duration::from_secs(60))
}

#[ignore = "runs in make test-long"]
#[test]
fn data_that_would_blow_a_template_up_is_a_rejection_that_names_the_limit() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql(r"INSERT INTO purchases (id, quantity, buyer) VALUES (1, 2000000000, repeat(E'a\n', 500000))");
    let ntfy = Receiver::ok();
    let run = |message: &str| capped(&rig, 160, &["--sink", &ntfy.as_ntfy(), "--message", message]);
    let carried = |step: &str| {
        format!(
            "{{% set n = namespace(it=[1]) %}}{{% for _ in range(99999) %}}{{% set n.it = {step} %}}{{% endfor %}}"
        )
    };
    let too_large = [
        "{{ after.buyer | indent(after.quantity) }}",
        "{{ after.buyer | indent(width=100) }}",
        "{{ '*' * after.quantity }}",
        "{{ [1] * after.quantity }}",
        "{{ after.buyer | replace('a', after.buyer) }}",
        "{{ after.buyer | join(after.buyer) }}",
        "{{ ('%' ~ after.quantity ~ 's') | format('a') }}",
        "{{ [1] | batch(after.quantity, 0) }}",
        "{{ [1] | slice(after.quantity) }}",
        "{{ (after.buyer * 9) | split('') }}",
        "{{ (after.buyer * 9) | list }}",
        "{% for _ in range(999) %}{{ after.buyer }}{% endfor %}",
        &format!(
            "{{% set it %}}{{% for _ in after.buyer %}}{}{{% endfor %}}{{% endset %}}",
            "x".repeat(999)
        ),
        &carried("n.it ~ n.it"),
        &carried("[n.it, n.it, after.buyer]"),
    ];
    for message in too_large {
        run(message).exits(1).says(&["16 MiB", "--skip"]);
    }
    let others = [
        (&*carried("[n.it]"), "deep"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for _ in after.buyer %}{{ 'b' in after.buyer }}{% endfor %}", "too many times"),
        ("{{ after.id | fixed(after.quantity) }}", "places"),
        ("{{ after.id is divisibleby(after.id - 1) }}", "1 % 0"),
    ];
    for (message, cause) in others {
        run(message).exits(1).says(&[cause, "--skip"]);
    }
    assert_eq!(ntfy.count(), 0);
    run("{{ (after.buyer * 16) | length }}").exits(0);
    assert_eq!(ntfy.messages(), ["16000000"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_template_reads_a_large_document_in_a_few_times_its_size() {
    let source = Pg::start();
    let rig = Rig::follow(&source, "CREATE TABLE t (id int PRIMARY KEY, doc json)", &["t"]);
    source.sql(
        r#"INSERT INTO t VALUES (1, ('{"name": "x", "rows": [' || repeat('{"a":[1]},', 600000) || '7]}')::json)"#,
    );
    let ntfy = Receiver::ok();
    let message = "{{ after.doc.name }} {{ after.doc.rows | length }} {{ after.doc.rows[-1] }}";
    let when = "after.doc.rows[9].a == [1]";
    capped(&rig, 80, &["--sink", &ntfy.as_ntfy(), "--message", message, "--when", when]).exits(0);
    assert_eq!(ntfy.messages(), ["x 600001 7"]);
}

#[test]
fn no_control_character_of_a_row_reaches_stdout() {
    let source = Pg::start();
    let schema = "CREATE TABLE t (id int PRIMARY KEY, \"a\u{9b}\" text, doc jsonb, list text[])";
    let rig = Rig::follow(&source, schema, &["t"]);
    let text = "\u{1b}[2J\u{7f}\u{80}\u{9b}2J\u{a0}\u{7f}é";
    source.sql(&format!(
        "INSERT INTO t VALUES (1, '{text}', to_jsonb('{text}'::text), ARRAY['{text}'])"
    ));
    let done = rig.ok(&["run", "--once"]);
    assert!(!done.stdout.trim_end().contains(char::is_control), "{:?}", done.stdout);
    assert_eq!(
        done.events()[0]["after"],
        json!({"id": 1, "a\u{9b}": text, "doc": text, "list": [text]})
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_time_zone_that_cannot_be_read_for_lack_of_descriptors_is_retried() {
    let source = Pg::start();
    let rig = Rig::follow(&source, "CREATE TABLE t (id int PRIMARY KEY, zone text)", &["t"]);
    let mut running = rig.start(&["run", "--when", "0 | date('%H', after.zone) != '23'"]);
    source.sql("INSERT INTO t VALUES (1, 'UTC')");
    running.wait_for_events(1);
    running.limit_descriptors(3);
    source.sql("INSERT INTO t VALUES (2, 'Europe/Berlin')");
    running.wait_for_log("cannot read a time zone");
    running.limit_descriptors(200);
    assert_eq!(row_ids(&running.wait_for_events(2)), [1, 2]);
    running.stop().exits(0);
}
