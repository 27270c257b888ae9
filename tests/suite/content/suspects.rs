//! `--exclude-column` beyond the column that it names: successors, shadows, twins and logs of rows.

use serde_json::{Value, json};

use crate::support::{Done, Pg, Rig};

const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, pass_hash text, pass_hash_kind text)";

/// Publishes every table, and has run once with the exclusion.
fn following_all(source: &Pg, schema: &str) -> Rig {
    source.sql(schema);
    let rig = Rig::new(source).with_env("WALSTEP_EXCLUDE_COLUMN", "users.pass_hash");
    rig.ok(&["init", "--all-tables"]);
    rig.drain(&[]);
    rig
}

/// Each event's table, and the names of the columns that its new row has, in alphabetical order.
#[track_caller]
fn columns(done: Done) -> Vec<String> {
    let describe = |event: &Value| {
        let mut names: Vec<_> = event["after"].as_object().unwrap().keys().cloned().collect();
        names.sort();
        format!("{}: {}", event["table"].as_str().unwrap(), names.join(" "))
    };
    done.hides(&["hush"]).events().iter().map(describe).collect()
}

/// Each `flag` that the output tells the reader to type, with its value.
fn advised(done: &Done, flag: &str) -> Vec<String> {
    let output = format!("{}{}", done.stdout, done.stderr);
    let commands = output.split('`').filter(|text| text.starts_with(flag));
    commands.flat_map(|command| command.split(' ')).map(str::to_owned).collect()
}

fn run_once(rig: &Rig, flags: &[String]) -> Done {
    let flags = flags.iter().map(String::as_str);
    rig.run(&["run", "--once"].into_iter().chain(flags).collect::<Vec<_>>())
}

#[test]
fn an_exclusion_holds_under_a_later_name_in_children_shadows_and_successors() {
    let source = Pg::start();
    let rig =
        following_all(&source, &format!("{USERS}; CREATE TABLE older (LIKE users INCLUDING ALL)"));
    source.sql("ALTER TABLE users RENAME pass_hash TO digest");
    rig.drain(&[]);
    source.each(&[
        "CREATE TABLE child (age int) INHERITS (users); INSERT INTO child VALUES (1, 'hush', 'k')",
        "DROP TABLE child",
        "CREATE TABLE shadow (LIKE users INCLUDING ALL); INSERT INTO shadow VALUES (2, 'hush', 'k')",
        "CREATE TABLE users_new AS SELECT id, digest, pass_hash_kind AS kind FROM shadow",
        "CREATE TABLE users_files AS SELECT 'shown' AS digest",
        "ALTER TABLE users ADD town text",
        "ALTER TABLE shadow RENAME digest TO secret",
        "DROP TABLE users; ALTER TABLE shadow RENAME TO users",
        "INSERT INTO users VALUES (3, 'hush', 'k')",
        "INSERT INTO older VALUES (4, 'shown', 'k')",
        "CREATE TABLE files (id int, digest text, path text, size int)",
        "INSERT INTO files VALUES (5, 'shown')",
    ]);
    let expected = [
        "child: age id pass_hash_kind",
        "shadow: id pass_hash_kind",
        "users_new: id kind",
        "users_files: digest",
        "users: id pass_hash_kind",
        "older: id pass_hash pass_hash_kind",
        "files: digest id path size",
    ];
    assert_eq!(columns(rig.ok(&["tail", "--once"])).len(), expected.len());
    assert_eq!(columns(rig.ok(&["run", "--once"])), expected);

    source.each(&[
        "DROP TABLE users_new, users_files",
        "DROP TABLE users, older, files; CREATE TABLE users (id int PRIMARY KEY, secret text)",
        "INSERT INTO users VALUES (6, 'hush')",
    ]);
    assert_eq!(columns(rig.ok(&["snapshot"])), ["users: id", "users: id"]);
}

#[test]
fn a_twin_is_hidden_and_unhealthy_until_each_route_excludes_or_keeps_it_or_it_goes() {
    let source = Pg::start();
    source.sql(USERS);
    let rig = Rig::new(&source);
    rig.ok(&["init", "--all-tables"]);
    let configure = |of_first: &str, of_second: &str| {
        let routes = format!(
            "[[route]]\nname = 'first'\nsink = 'file:first'\n{of_first}\n\
             [[route]]\nname = 'second'\nsink = 'file:second'\n{of_second}\n"
        );
        rig.write("walstep.toml", format!("exclude-column = ['users.pass_hash']\n{routes}"));
        rig.run(&["run", "--once", "--config", "walstep.toml"])
    };
    let last_row = |file| rig.json_lines(file).pop().unwrap()["after"].take();
    configure("", "").exits(0);
    source.each(&[
        "ALTER TABLE users ADD _pgroll_new_pass_hash text, ADD pass_hash_age int, ADD pass text",
        "INSERT INTO users VALUES (1, 'hush', 'k', 'hush', 7, 'p')",
    ]);
    configure("", "").exits(1).hides(&["hush"]);
    assert_eq!(last_row("first"), json!({"id": 1, "pass_hash_kind": "k", "pass": "p"}));
    rig.run(&["status"]).exits(1).prints(&[
        "route second",
        "`--exclude-column public.users._pgroll_new_pass_hash`",
        "`--keep-column public.users.pass_hash_age`",
    ]);

    source.each(&[
        "ALTER TABLE users DROP pass_hash; ALTER TABLE users RENAME _pgroll_new_pass_hash TO pass_hash",
        "INSERT INTO users VALUES (2, 'k', 'hush', 7, 'p')",
    ]);
    let keep = "keep-column = ['users.pass_hash_age', 'users.pass_hash']";
    configure(keep, "").exits(1);
    assert_eq!(last_row("first")["pass_hash_age"], 7);
    assert_eq!(last_row("second"), json!({"id": 2, "pass_hash_kind": "k", "pass": "p"}));
    rig.run(&["status"]).exits(1).prints(&["route second"]).hides(&["route first", "pgroll"]);
    configure(keep, "exclude-column = ['public.users.pass_hash_age']").exits(0);
    rig.ok(&["status"]);
    assert!(!(rig.read("first") + &rig.read("second")).contains("hush"));

    // An answer that is taken back leaves the question open again.
    configure(keep, "").exits(1);
    source.sql("ALTER TABLE users DROP pass_hash_age");
    configure(keep, "").exits(0);
}

#[test]
fn a_column_that_holds_whole_rows_is_hidden_even_after_its_type_has_gone() {
    let source = Pg::start();
    let rig = following_all(
        &source,
        &format!("{USERS}; CREATE TABLE towns (id int PRIMARY KEY, name text)"),
    );
    let elsewhere = Rig::new(&source).with_env("WALSTEP_SLOT", "unfiltered");
    elsewhere.ok(&["init", "--all-tables"]);
    let types = "CREATE SCHEMA repack;
        CREATE TYPE repack.pk AS (id int); CREATE TYPE repack.mood AS ENUM ('calm');
        CREATE DOMAIN repack.many AS users[]; CREATE DOMAIN repack.words AS text;
        CREATE TYPE repack.nested AS (number int, inside repack.many)";
    let log = "CREATE TABLE repack.log (id int PRIMARY KEY, pk repack.pk, row users, list users[],
            many repack.many, nested repack.nested, mood repack.mood, words repack.words, town towns);
        INSERT INTO repack.log SELECT 1, ROW(1)::repack.pk, it, ARRAY[NULL, it], ARRAY[it],
            ROW(1, ARRAY[it])::repack.nested, 'calm', '(a,b,c)', ROW(1, 'Cork')::towns
        FROM (SELECT ROW(1, 'hush', 'k')::users) AS one (it);
        CREATE TABLE repack.copy AS SELECT (row).* FROM repack.log";
    let expected = ["log: id mood pk town words", "copy: id pass_hash_kind"];

    source.each(&[types, log]);
    assert_eq!(columns(rig.run(&["run", "--once"]).exits(1)), expected);
    rig.run(&["status"]).exits(1).prints(&["--exclude-column repack.log.nested", "whole rows"]);
    let mut snapshot = columns(rig.run(&["snapshot"]));
    snapshot.sort_by(|first, second| second.cmp(first));
    assert_eq!(snapshot, expected);
    rig.write("events", elsewhere.ok(&["run", "--once"]).prints(&["hush"]).stdout);
    assert_eq!(columns(rig.ok(&["replay", "events"])), expected);

    source.each(&["DROP SCHEMA repack CASCADE", types, log, "DROP SCHEMA repack CASCADE"]);
    source.sql("DROP TABLE users");
    assert_eq!(columns(rig.ok(&["run", "--once"])), expected);
    rig.ok(&["status"]);
    // A file has no types, so a text that looks like a row is in doubt too.
    assert_eq!(columns(rig.ok(&["replay", "events"])), ["log: id mood pk town", expected[1]]);
}

#[test]
fn a_suspect_in_a_key_stops_the_route_and_either_answer_gets_it_going() {
    let source = Pg::start();
    let rig = following_all(&source, USERS);
    source.each(&[
        "CREATE TABLE shadow (LIKE users, new_pass_hash text PRIMARY KEY)",
        "INSERT INTO shadow VALUES (1, 'hush', 'k', 'hush')",
        "DROP TABLE shadow",
    ]);
    let stopped = rig.run(&["run", "--once"]).exits(1).says(&["key"]).hides(&["hush"]);
    rig.run(&["status"]).exits(1).prints(&["--keep-column public.shadow.new_pass_hash"]);
    let excluding = advised(&stopped, "--exclude-column");
    assert_eq!(columns(run_once(&rig, &excluding).exits(0)), ["shadow: id pass_hash_kind"]);

    source.each(&[
        "CREATE TABLE kinds (LIKE users, PRIMARY KEY (pass_hash))",
        "INSERT INTO kinds VALUES (1, 'shown', 'k')",
    ]);
    let keeping = advised(&rig.run(&["run", "--once"]).exits(1), "--keep-column");
    assert_eq!(run_once(&rig, &keeping).exits(0).events()[0]["key"], json!({"pass_hash": "shown"}));
}

#[test]
fn an_excluded_column_cannot_pass_under_the_name_of_another() {
    let source = Pg::start();
    let rig =
        following_all(&source, "CREATE TABLE users (id int PRIMARY KEY, old text, pass_hash text)");
    let mut running = rig.start(&["run"]);
    source.sql("INSERT INTO users VALUES (1, 'shown', 'hush')");
    running.wait_for_events(1);
    // The stream describes the table exactly as before.
    source.each(&[
        "ALTER TABLE users DROP old; ALTER TABLE users RENAME pass_hash TO old;
         ALTER TABLE users ADD pass_hash text",
        "INSERT INTO users VALUES (2, 'hush', 'hush')",
    ]);
    running.wait_for_events(2);
    assert_eq!(columns(running.stop()), ["users: id old", "users: id"]);

    source.each(&[
        "ALTER TABLE users RENAME pass_hash TO town",
        "INSERT INTO users VALUES (3, 'hush', 'hush')",
        "ALTER TABLE users DROP town, ADD town text",
    ]);
    let done = rig.run(&["run", "--once"]).exits(1).says(&["--keep-column public.users.town"]);
    assert_eq!(columns(done), ["users: id"]);
}

#[test]
fn copies_that_are_older_than_the_exclusion_or_lack_a_column_are_hidden() {
    let source = Pg::start();
    let schema = format!(
        "{USERS}; CREATE TABLE users_new (LIKE users INCLUDING ALL);
        CREATE SCHEMA repack; CREATE TABLE repack.table_1 (LIKE users INCLUDING ALL);
        ALTER TABLE users ADD _pgroll_new_pass_hash text, ADD pass_hash_tmp text"
    );
    let rig = following_all(&source, &schema);
    source.each(&[
        "INSERT INTO users VALUES (1, 'hush', 'k', 'hush', 'hush')",
        "INSERT INTO users_new VALUES (1, 'hush', 'k'); INSERT INTO repack.table_1 TABLE users_new",
        "CREATE TABLE people AS SELECT id, pass_hash FROM users",
    ]);
    let done = rig.run(&["run", "--once"]).exits(1);
    let keeping = advised(&done, "--keep-column");
    assert!(keeping.contains(&"public.people.pass_hash".to_owned()), "{keeping:?}");
    let whole = ["users", "users_new", "table_1"].map(|it| format!("{it}: id pass_hash_kind"));
    assert_eq!(columns(done), [&whole[..], &["people: id".to_owned()]].concat());

    source.sql("INSERT INTO people VALUES (2, 'shown')");
    assert_eq!(columns(run_once(&rig, &keeping).exits(0)), ["people: id pass_hash"]);
}

#[test]
fn a_migration_that_began_before_a_row_cannot_pass_the_excluded_column_off_as_another() {
    let source = Pg::start();
    let rig = following_all(&source, "CREATE TABLE users (id int PRIMARY KEY, pass_hash text)");
    let mut migration = source.session();
    migration.sql("BEGIN; SELECT pg_current_xact_id()");
    source.each(&[
        "ALTER TABLE users RENAME pass_hash TO town",
        "INSERT INTO users VALUES (1, 'hush')",
    ]);
    migration.sql("ALTER TABLE users DROP town, ADD town text; COMMIT");
    assert_eq!(columns(rig.run(&["run", "--once"]).exits(1)), ["users: id"]);
}

#[test]
fn an_audit_triggers_rows_are_hidden_and_other_documents_are_not() {
    let source = Pg::start();
    let schema = format!(
        "{USERS}; CREATE EXTENSION hstore; CREATE TABLE audit (id int PRIMARY KEY, about text,
            whole jsonb, changed hstore, printed text, stripped jsonb, unrelated json)"
    );
    let rig = following_all(&source, &schema);
    let elsewhere = Rig::new(&source).with_env("WALSTEP_SLOT", "unfiltered");
    elsewhere.ok(&["init", "--all-tables"]);
    let user = "FROM (SELECT 1 AS id, 'hush' AS pass_hash, 'k' AS pass_hash_kind) it";
    source.each(&[
        &format!(
            r#"INSERT INTO audit SELECT 1, NULL, to_jsonb(it), NULL, '(a,b,c)',
                to_jsonb(it) - 'pass_hash', '{{"pass_hash": "shown"}}' {user}"#
        ),
        &format!(
            "INSERT INTO audit SELECT 2, 'users', NULL, hstore('pass_hash', 'hush'), it::text {user}"
        ),
    ]);
    let expected = [
        "audit: about changed id printed stripped unrelated",
        "audit: about id stripped unrelated",
    ];
    rig.write("events", elsewhere.ok(&["run", "--once"]).stdout);
    assert_eq!(columns(rig.ok(&["replay", "events"])), expected);
    let first_snapshot = elsewhere.run(&["snapshot", "--exclude-column", "users.pass_hash"]);
    assert_eq!(columns(first_snapshot), expected);
    let done = rig.run(&["run", "--once"]).exits(1).says(&["--keep-column public.audit.whole"]);
    assert_eq!(columns(done), expected);

    source.sql("INSERT INTO audit VALUES (3)");
    assert_eq!(columns(rig.run(&["run", "--once"]).exits(1)), expected[1..]);
}

#[test]
fn common_columns_make_no_copy_but_a_namesake_may_hold_rows() {
    let source = Pg::start();
    let rig = following_all(
        &source,
        "CREATE TABLE users (id int PRIMARY KEY, pass_hash text, name text, created_at date);
         CREATE TABLE users_invites (id int PRIMARY KEY, pass_hash text, created_at date);
         CREATE TABLE users_archive (LIKE users INCLUDING ALL);
         CREATE TABLE hooks (body jsonb PRIMARY KEY);
         CREATE TABLE users_audit (id int PRIMARY KEY, changes jsonb, old_row text)",
    );
    source.sql(
        r#"CREATE TABLE contacts (id int, pass_hash text, message text, created_at date);
        CREATE TABLE guests (pass_hash text PRIMARY KEY, created_at date);
        INSERT INTO users_invites VALUES (1); INSERT INTO contacts VALUES (1);
        INSERT INTO guests VALUES ('shown');
        INSERT INTO hooks VALUES ('{"id": 7, "name": "n", "uses": {"pass_hash": true}}')"#,
    );
    let whole = [
        "users_invites: created_at id pass_hash",
        "contacts: created_at id message pass_hash",
        "guests: created_at pass_hash",
        "hooks: body",
    ];
    assert_eq!(columns(rig.ok(&["run", "--once"])), whole);

    source.sql(
        r#"INSERT INTO users_archive VALUES (1, 'hush');
        INSERT INTO users_audit VALUES (1, '{"pass_hash": ["hush", "hush"]}', '(1,hush,Ann,)')"#,
    );
    let done = rig.run(&["run", "--once"]).exits(1).says(&["public.users_archive.pass_hash"]);
    assert_eq!(columns(done), ["users_archive: created_at id name", "users_audit: id"]);
}

#[test]
fn timestamps_do_not_disguise_an_archive_or_a_log_of_changed_columns() {
    let source = Pg::start();
    let rig = following_all(
        &source,
        "CREATE TABLE users (id int PRIMARY KEY, pass_hash text, name text, created_at date, updated_at date);
         CREATE TABLE users_archive (id int PRIMARY KEY, pass_hash text, name text, archived_at date);
         CREATE TABLE audit (id int PRIMARY KEY, changes jsonb)",
    );
    source.sql(
        r#"CREATE TABLE users_invites (token text, pass_hash text, name text, role text, inviter int);
        INSERT INTO users_archive VALUES (1, 'hush'); INSERT INTO users_invites VALUES ('t', 'hush');
        INSERT INTO audit VALUES (1, '{"id": 1, "pass_hash": "hush", "updated_at": "2026-01-01"}')"#,
    );
    let suspects = ["users_archive.pass_hash", "users_invites.pass_hash", "audit.changes"];
    rig.run(&["run", "--once"]).exits(1).says(&suspects).hides(&["hush"]);
}
