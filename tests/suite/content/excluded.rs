//! `--exclude-column`.

use serde_json::{Value, json};

use crate::support::{Pg, Receiver, Reply, Rig, json_lines};

const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, name text, hash text, note text);
    ALTER TABLE users ALTER hash SET STORAGE EXTERNAL";

fn field(events: &[Value], name: &str) -> Value {
    events.iter().map(|event| event[name].clone()).collect()
}

#[test]
fn an_excluded_column_is_in_no_event_template_log_or_dead_letter() {
    let source = Pg::start();
    let rig = Rig::follow(&source, USERS, &["users"]);
    source.each(&[
        "INSERT INTO users VALUES (1, 'a', repeat('hush', 900), 'n')",
        "UPDATE users SET name = 'b'",
        "ALTER TABLE users REPLICA IDENTITY FULL",
        "UPDATE users SET hash = 'hush'",
    ]);
    for (column, cause) in
        [("users.hsh", "users.hsh"), ("users.id", "key"), ("hash", "TABLE.COLUMN")]
    {
        rig.run(&["run", "--once", "--exclude-column", column]).exits(2).says(&[cause]);
    }
    let copy = ["run", "--once", "--sink", "postgres://127.0.0.1:1/copy", "--mirror"];
    let rig =
        rig.with_env("WALSTEP_EXCLUDE_COLUMN", "public.users.hash").with_env("RUST_LOG", "trace");
    rig.run(&copy).exits(2).says(&["plain copy"]);

    let events =
        rig.ok(&["snapshot", "--when", "after.hash is undefined"]).hides(&["hush"]).events();
    let row = |name| json!({"id": 1, "name": name, "note": "n"});
    assert_eq!(field(&events, "after"), json!([row("a"), row("b"), row("b"), row("b")]));
    assert_eq!(field(&events, "before"), json!([null, null, row("b"), null]));
    assert_eq!(field(&events, "unchanged"), json!([null, null, null, null]));

    source.sql("DELETE FROM users");
    let receiver = Receiver::start(|_| Reply::Status(400));
    let run = [
        "run",
        "--once",
        "--sink",
        &receiver.url(),
        "--dead-letter",
        "dead",
        "--body",
        "{{ before | tojson }}",
    ];
    rig.ok(&run).hides(&["hush"]);
    assert_eq!(receiver.requests()[0].json(), row("b"));
    assert_eq!(field(&json_lines(&rig.read("dead")), "before"), json!([row("b")]));
}

#[test]
fn an_excluded_column_stays_hidden_through_renames_and_in_the_backlog_after_a_drop() {
    let source = Pg::start();
    let rig =
        Rig::follow(&source, USERS, &["users"]).with_env("WALSTEP_EXCLUDE_COLUMN", "users.hash");
    let drain = |statements: &[&str]| {
        source.each(statements);
        field(&rig.ok(&["run", "--once"]).hides(&["hush"]).events(), "after")
    };
    let row = |id| json!({"id": id, "name": "a", "note": "n"});
    drain(&[]);
    let rows = drain(&[
        "INSERT INTO users VALUES (1, 'a', 'hush', 'n')",
        "ALTER TABLE users RENAME hash TO passing",
        "INSERT INTO users VALUES (2, 'a', 'hush', 'n')",
        "ALTER TABLE users RENAME passing TO secret",
        "ALTER TABLE users RENAME TO people",
        "INSERT INTO people VALUES (3, 'a', 'hush', 'n')",
    ]);
    assert_eq!(rows, json!([row(1), row(2), row(3)]));
    let rows = drain(&[
        "INSERT INTO people VALUES (4, 'a', 'hush', 'n')",
        "ALTER TABLE people RENAME secret TO doomed",
        "INSERT INTO people VALUES (5, 'a', 'hush', 'n')",
        "ALTER TABLE people DROP doomed",
        "INSERT INTO people VALUES (6, 'a', 'n')",
    ]);
    assert_eq!(rows, json!([row(4), row(5), row(6)]));

    let mut running = rig.start(&["run"]);
    running.wait_for("the slot is taken", |_| {
        source.rows("SELECT active FROM pg_replication_slots") == ["t"]
    });
    source.each(&[
        "ALTER TABLE people ADD hash text",
        "INSERT INTO people VALUES (7, 'a', 'n', 'hush')",
    ]);
    assert_eq!(field(&running.wait_for_events(1), "after"), json!([row(7)]));
    running.stop();

    // Only the backlog knows this column when it is first named. The flag adds to the variable.
    source.each(&["INSERT INTO people VALUES (8, 'hush', 'n')", "ALTER TABLE people DROP name"]);
    let run = |column| rig.run(&["run", "--once", "--exclude-column", column]);
    run("people.nme").exits(2).says(&["no such column"]);
    let events = run("people.name").exits(0).events();
    assert_eq!(field(&events, "after"), json!([{"id": 8, "note": "n"}]));
}

#[test]
fn a_routes_exclusions_and_lookups_add_to_the_defaults_and_partitions_are_covered() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE users (id int PRIMARY KEY, name text, hash text) PARTITION BY RANGE (id);
        CREATE TABLE few PARTITION OF users FOR VALUES FROM (0) TO (9);
        CREATE PUBLICATION walstep FOR TABLE users";
    let rig = Rig::follow(&source, schema, &[]);
    rig.write(
        "walstep.toml",
        r#"exclude-column = ["users.hash"]
        [lookup]
        wanted = "SELECT false AS it"
        [[route]]
        name = "all"
        sink = "file:all"
        [[route]]
        name = "less"
        sink = "file:less"
        exclude-column = ["users.name"]
        when = "wanted().it"
        lookup = { wanted = "SELECT true AS it" }"#,
    );
    source.sql("INSERT INTO users VALUES (1, 'a', 'hush')");
    rig.ok(&["run", "--once", "--config", "walstep.toml"]);
    let rows = ["all", "less"].map(|file| field(&json_lines(&rig.read(file)), "after"));
    assert_eq!(rows, [json!([{"id": 1, "name": "a"}]), json!([{"id": 1}])]);

    // No run has seen this partition, and the catalog no longer shows it.
    source.each(&[
        "CREATE TABLE brief PARTITION OF users FOR VALUES FROM (10) TO (19)",
        "INSERT INTO users VALUES (10, 'b', 'hush')",
        "DROP TABLE brief",
    ]);
    rig.ok(&["run", "--once", "--config", "walstep.toml"]);
    assert_eq!(json_lines(&rig.read("all"))[1]["after"], json!({"id": 10, "name": "b"}));
}

#[test]
fn a_column_can_be_excluded_before_its_table_is_published_or_attached() {
    let source = Pg::start();
    let schema = format!(
        "{USERS}; CREATE TABLE late (LIKE users INCLUDING ALL);
        CREATE TABLE parts (LIKE users INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF parts FOR VALUES FROM (0) TO (9)"
    );
    let rig = Rig::follow(&source, &schema, &["parts"])
        .with_env("WALSTEP_EXCLUDE_COLUMN", "users.hash\nlate.note");
    for (column, cause) in [
        ("usres.hash", "no such table"),
        ("users.hsh", "no such column"),
        ("users.id", "key"),
        ("part.hash", "Exclude public.parts.hash"),
    ] {
        rig.run(&["run", "--once", "--exclude-column", column]).exits(2).says(&[cause]);
    }
    rig.drain(&[]);
    rig.ok(&["init", "--table", "users"]);
    source.each(&[
        "INSERT INTO users VALUES (1, 'a', 'hush', 'n')",
        "ALTER TABLE parts ATTACH PARTITION late FOR VALUES FROM (10) TO (19)",
        "INSERT INTO late VALUES (10, 'a', 'h', 'hush')",
    ]);
    let expected =
        json!([{"id": 1, "name": "a", "note": "n"}, {"id": 10, "name": "a", "hash": "h"}]);
    assert_eq!(field(&rig.drain(&[]), "after"), expected);
}
