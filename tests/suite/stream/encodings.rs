//! Databases whose encoding has bytes that mean nothing in Unicode.

use serde_json::{Value, json};

use crate::support::{Db, Pg, Rig};

fn database(server: &Pg, name: &str, encoding: &str) -> Db {
    server.sql(&format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"));
    Db::at(server.server.url(name))
}

fn stored(hex: &str) -> String {
    format!(r"convert_from('\x{hex}', getdatabaseencoding())")
}

#[test]
fn a_byte_with_no_unicode_meaning_is_replaced_in_the_stream_and_in_a_snapshot() {
    let server = Pg::start();
    for (encoding, word, bytes, text) in [
        ("WIN1252", "año€", "61e98162", "aé\u{fffd}b"),
        ("WIN1253", "έτος", "e1aa09e2", "α\u{fffd}\tβ"),
        ("EUC_JP", "年ｱ丂", "a4a2f5a18fb0a1", "あ\u{fffd}\u{fffd}丂"),
    ] {
        let slot = encoding.to_lowercase();
        let source = database(&server, &slot, encoding);
        source.sql(&format!(
            "CREATE TYPE {word}_kind AS ENUM ('{word}');
             CREATE TABLE {word} ({word} text PRIMARY KEY, kind {word}_kind, list text[])"
        ));
        let rig = Rig::new(&source)
            .with_env("WALSTEP_SLOT", &slot)
            .with_env("WALSTEP_PUBLICATION", word)
            .with_env("WALSTEP_OUTBOX", word);
        rig.ok(&["init", "--table", word]);
        let value = stored(bytes);
        source.sql(&format!(
            "INSERT INTO {word} VALUES ('{word}', '{word}', ARRAY[{value}]);
             UPDATE {word} SET {word} = {value};
             SELECT pg_logical_emit_message(true, '{word}', 'sent')"
        ));
        let events = rig.ok(&["snapshot"]).events();
        let row = |key: &str| json!({word: key, "kind": word, "list": [text]});
        let pick = |event: &Value| json!([event["table"], event["before"], event["after"]]);
        let expected = [
            json!([word, null, row(word)]),
            json!([word, {word: word}, row(text)]),
            json!([null, null, null]),
            json!([word, null, row(text)]),
        ];
        assert_eq!(events.iter().map(pick).collect::<Vec<_>>(), expected, "{encoding}");
        assert_eq!(events[2]["prefix"], word);
    }
}

#[test]
fn without_plpgsql_the_server_converts_the_text() {
    let server = Pg::start();
    let source = database(&server, "plain", "WIN1252");
    let schema = "DROP EXTENSION plpgsql; CREATE TABLE words (word text PRIMARY KEY)";
    let rig = Rig::follow(&source, schema, &["words"]);
    source.sql("INSERT INTO words VALUES ('año€')");
    let events = rig.ok(&["snapshot"]).events();
    assert_eq!(Vec::from_iter(events.iter().map(|event| &event["after"]["word"])), ["año€"; 2]);
}
