//! `docs/guides/audit-trail.md`.

use super::Reader;
use crate::support::{self, Pg};

/// Each line without its time.
fn timeless(trail: &str) -> Vec<&str> {
    trail.lines().map(|line| line.split_once(' ').unwrap().1).collect()
}

#[test]
fn the_audit_trail_has_old_and_new_values_and_who_made_each_change() {
    let Some(path) = support::path_with(&["python3"]) else { return };
    let source = Pg::start();
    let reader = Reader::new(&source, "audit-trail.md", &path);
    reader.follow("Set it up", &[]);
    let trail = reader.follow("Try it", &["trail.py"]);
    assert_eq!(timeless(&trail), timeless(&reader.block("Try it", "text")));
    let events = reader.rig.json_lines("audit.jsonl");
    let ops: Vec<_> = events.iter().map(|event| event["op"].as_str().unwrap()).collect();
    assert_eq!(ops, ["message", "insert", "update", "message", "delete"]);

    // One session, as a pooler would share it. The first message is rolled back with its savepoint.
    let mut session = source.session();
    for script in [
        r#"BEGIN; SET LOCAL "app.user" = 'first'; SAVEPOINT s; INSERT INTO accounts VALUES (9);
           ROLLBACK TO s; INSERT INTO accounts VALUES (2);
           SET LOCAL "app.user" = 'a"b'; INSERT INTO accounts VALUES (3); COMMIT"#,
        "INSERT INTO accounts VALUES (4)",
        "INSERT INTO accounts VALUES (5)",
        "SET LOCAL session_replication_role = replica; INSERT INTO accounts VALUES (6)",
        "TRUNCATE accounts",
    ] {
        session.sql(script);
    }
    let trail = reader.shell(&reader.block("Try it", "sh")).exits(0).stdout;
    let who = |line: &&str| line.split(' ').take(2).collect::<Vec<_>>().join(" ");
    let console = r#"null "postgres""#;
    assert_eq!(
        timeless(&trail)[3..].iter().map(who).collect::<Vec<_>>(),
        [r#""first" "postgres""#, r#""a\"b" "postgres""#, console, console, "null null", console]
    );

    source.each(&[
        "ALTER TABLE accounts ADD flags jsonb",
        r#"INSERT INTO accounts (id, flags) VALUES (7, '{"vip": 1}')"#,
        r#"UPDATE accounts SET flags = '{"vip": true}'"#,
    ]);
    let changed = r#"{"flags": [{"vip": 1}, {"vip": true}]}"#;
    reader.shell(&reader.block("Try it", "sh")).exits(0).prints(&[changed]);
}
