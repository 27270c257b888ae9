//! Neither `init`, `drop` nor a printed fix exposes what a publication keeps out, or breaks the
//! application or another stream.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use walstep::source::followed::Followed;

use super::tables::obey;
use crate::support::{Db, Pg, Rig, SHOP, left_out_before, row_ids};

const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, name text, email text)";
const REMAKE: &str = "CREATE TABLE fresh (LIKE users INCLUDING ALL); DROP TABLE users;
    ALTER TABLE fresh RENAME TO users";

/// Runs the statements of a fix, from `start` to the last semicolon of that line.
#[track_caller]
fn type_sql(db: &Db, text: &str, start: &str) {
    let from = text.find(start).unwrap_or_else(|| panic!("no {start} in: {text}"));
    let line = text[from..].lines().next().unwrap();
    db.sql(&line[..=line.rfind(';').unwrap()]);
}

fn rows(rig: &Rig) -> Value {
    rig.drain(&[]).iter().map(|event| event["after"].clone()).collect()
}

#[test]
fn a_column_list_and_a_row_filter_hold_for_a_tables_successors_children_and_twins() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let publication = "CREATE PUBLICATION walstep FOR TABLE users (id, name) WHERE (id > 0)";
    let rig = Rig::follow(&source, &format!("{USERS}; {publication}"), &[]);
    let keeps_both = |table: &str| {
        source.sql(&format!("INSERT INTO {table} VALUES (-1, 'no', '@'), (1, 'Ann', '@')"));
        assert_eq!(rows(&rig), json!([{"id": 1, "name": "Ann"}]), "{table}");
    };
    let mut migration = source.session();
    migration.sql("BEGIN; LOCK users");
    rig.ok(&["doctor", "--timeout", "1s", "--verbose"]).prints(&["ok    followed tables"]);
    migration.sql("COMMIT");

    for repair in [&["--table", "users"][..], &["--all-tables"], &["--schema", "public"]] {
        source.sql(REMAKE);
        let other_host = Rig::new(&source);
        other_host.run(&["status"]).exits(1).prints(&["public.users was swapped"]);
        other_host.ok(&[&["init"], repair].concat());
        keeps_both("users");
    }

    source.sql("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (users)");
    obey(&rig, &rig.run(&["status"]).exits(1).stdout, "walstep init --table");
    keeps_both("child");
    source.sql("DROP TABLE child; CREATE TABLE shadow (LIKE users INCLUDING ALL)");
    let twin = rig.run(&["init", "--all-tables"]).exits(1).says(&["looks like a copy of"]);
    type_sql(&source, &twin.stderr, "ALTER PUBLICATION");
    keeps_both("shadow");
    source.sql(
        "CREATE TABLE users_new AS SELECT id, email FROM users;
         CREATE TABLE tags (id int PRIMARY KEY); CREATE TABLE tags2 (LIKE tags, tag text);
         CREATE TABLE notes (id int PRIMARY KEY, body text, day date);
         CREATE TABLE notes_new (id int PRIMARY KEY, body text, at timestamptz);
         CREATE TABLE memos AS SELECT id, body FROM notes; CREATE TABLE people AS TABLE users_new;
         CREATE TABLE notes_files (id int PRIMARY KEY, day date, path text, size int);
         ALTER PUBLICATION walstep ADD TABLE tags WHERE (id > 0), notes WHERE (id > 0)",
    );
    for shadow in ["users_new", "people", "tags2", "notes_new", "memos"] {
        rig.run(&["init", "--table", shadow]).exits(1).says(&["looks like a copy of"]);
    }
    rig.ok(&["init", "--table", "notes_files"]);
    source.sql("DROP TABLE users_new, people, tags, tags2, notes, notes_new, memos, notes_files");

    source.sql(&format!("DROP TABLE shadow, users; {}", USERS.replace("PRIMARY KEY", "")));
    let refusal = rig.run(&["init", "--table", "users", "--identity-full"]).exits(1);
    refusal.says(&["would then fail", "--remove-table"]).hides(&["ALTER PUBLICATION"]);
    source.sql("ALTER TABLE users ADD PRIMARY KEY (id)");
    rig.ok(&["init", "--table", "users"]);
    source.sql("ALTER TABLE users DROP name CASCADE");
    rig.run(&["status"]).exits(1).prints(&["public.users lost a column"]);
    let refusal = rig.run(&["init", "--table", "users"]).exits(1).says(&["no column name"]);
    type_sql(&source, &refusal.stderr, "ALTER PUBLICATION");
    assert_eq!(rows(&rig), json!([]));

    source.sql("DROP PUBLICATION walstep");
    rig.ok(&["init", "--all-tables"]);
    let published = "SELECT attnames, rowfilter FROM pg_publication_tables";
    assert_eq!(source.value(published), "{id}|(id > 0)");

    source.sql("CREATE ROLE reader LOGIN REPLICATION");
    let reader = Db::at(source.url().replacen("//postgres", "//reader", 1));
    type_sql(&source, &Rig::new(&reader).run(&["doctor"]).stdout, "GRANT USAGE");
    Rig::new(&reader).run(&["doctor", "--verbose"]).prints(&["ok    reading the tables"]);
    assert!(reader.session().try_rows("SELECT email FROM users").is_err());
}

#[test]
fn no_advice_on_replica_identities_makes_an_update_fail_through_any_publication() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let schema = "CREATE TABLE hits (id int PRIMARY KEY, ip text) PARTITION BY LIST (id);
        CREATE TABLE rest PARTITION OF hits DEFAULT; ALTER TABLE hits REPLICA IDENTITY FULL;
        CREATE PUBLICATION analysts FOR TABLE hits (id) WITH (publish_via_partition_root)";
    let rig = Rig::follow(&source, schema, &["hits"]);
    let obstacle = "the publication analysts has a column list on public.rest";
    rig.ok(&["doctor"]).prints(&[obstacle]).hides(&["ALTER TABLE"]);

    source.sql("ALTER TABLE rest REPLICA IDENTITY NOTHING");
    let refusal = rig.run(&["init", "--identity-full"]).exits(1);
    type_sql(&source, &refusal.stderr, "ALTER TABLE");
    source.sql("UPDATE hits SET ip = ''");
    source.sql("ALTER TABLE hits DROP CONSTRAINT hits_pkey");
    rig.run(&["init", "--identity-full"])
        .exits(1)
        .says(&["analysts the index must lie within (id)"]);
    source.sql("ALTER PUBLICATION analysts SET (publish = 'insert')");
    rig.ok(&["init", "--identity-full"]);
    source.sql("UPDATE hits SET ip = ''");

    source.sql(&format!(
        "{USERS}; ALTER TABLE users REPLICA IDENTITY FULL;
         ALTER PUBLICATION walstep ADD TABLE users (id, name)"
    ));
    type_sql(&source, &rig.ok(&["doctor"]).stdout, "ALTER TABLE public.users");
    source.sql("INSERT INTO users VALUES (1, 'Ann', '@'); UPDATE users SET name = 'Bo'");
    assert_eq!(rows(&rig), json!([{"id": 1, "name": "Ann"}, {"id": 1, "name": "Bo"}]));

    if source.version() >= 18 {
        source.sql(
            "CREATE TABLE sums (n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
             CREATE PUBLICATION others FOR TABLE sums;
             ALTER PUBLICATION walstep SET (publish_generated_columns = stored)",
        );
        let refusal = rig.run(&["init", "--table", "sums", "--identity-full"]).exits(1);
        refusal.says(&["others the index must leave out the generated (twice)"]);
    }
}

#[test]
fn a_table_that_was_asked_for_is_unhealthy_until_it_is_added_or_let_go() {
    let source = Pg::start();
    source.sql(&format!(
        "CREATE ROLE app LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO app;
         SET ROLE app; {SHOP}"
    ));
    let app = Db::at(source.url().replacen("//postgres", "//app", 1));
    let copy = source.create_database("copy");
    let rig = Rig::new(&app).with_env("WALSTEP_SINK", copy.url());
    Rig::new(&app).ok(&["init", "--all-tables"]);
    app.sql("CREATE TABLE refunds (id int PRIMARY KEY); CREATE TABLE private (id int)");
    let named = ["public.private, public.refunds was asked for"];
    rig.ok(&["run", "--once"]).says(&named);
    rig.run(&["status"]).exits(1).prints(&named);
    rig.run(&["verify"]).exits(1).says(&named);
    Rig::new(&app).ok(&["init", "--remove-table", "private"]);
    app.sql("ALTER TABLE private RENAME TO hidden");
    rig.ok(&["init", "--all-tables"]).prints(&["Added public.refunds", "Left out public.hidden"]);
    rig.ok(&["verify"]);

    app.sql("CREATE UNLOGGED TABLE cache (id int)");
    type_sql(&app, &rig.run(&["status"]).exits(1).stdout, "ALTER TABLE");
    obey(&rig, &rig.run(&["status"]).exits(1).stdout, "walstep init --table");
    app.sql("DELETE FROM cache");

    // A role that cannot write the comment keeps its choice in the state folder.
    app.sql("CREATE UNLOGGED TABLE scratch (id int)");
    source.sql("ALTER PUBLICATION walstep OWNER TO postgres");
    obey(&rig, &rig.run(&["status"]).exits(1).stdout, "walstep init --remove-table");
    rig.ok(&["run", "--once"]).hides(&["scratch"]);
    rig.ok(&["status"]);
}

/// Another extension stands in for pg_repack, and the test runs the statements on which it fails.
#[test]
fn where_pg_repack_is_installed_all_tables_comes_with_a_fix_that_loses_nothing() {
    let source = Pg::start();
    source.sql(&format!(
        "{SHOP}; CREATE EXTENSION citext; CREATE SCHEMA repack;
         UPDATE pg_extension SET extname = 'pg_repack' WHERE extname = 'citext'"
    ));
    let rig = Rig::new(&source);
    rig.ok(&["init", "--all-tables"]).says(&["pg_repack"]);
    let repack = "CREATE TABLE repack.table_1 AS TABLE purchases; UPDATE repack.table_1 SET id = 0";
    assert!(source.session().try_rows(repack).is_err());
    source.buy(1..=1);
    type_sql(&source, &rig.ok(&["doctor"]).stdout, "BEGIN;");
    source.sql(repack);
    source.buy(2..=2);
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2]);
    rig.ok(&["doctor"]).hides(&["repack"]);

    source.sql("CREATE SCHEMA later; CREATE TABLE later.notes (id int PRIMARY KEY)");
    rig.run(&["status"]).exits(1).prints(&["later.notes was asked for"]);
    rig.ok(&["drop", "--yes"]).prints(&["Dropped the publication"]);
}

#[test]
fn drop_keeps_a_publication_that_another_slot_may_be_read_with() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let sharing = ["--slot", "sharing", "--publication", "walstep"];
    rig.ok(&[&["init"][..], &sharing].concat());
    rig.ok(&["init", "--slot", "apart", "--table", "purchases"]);
    source.sql("CREATE PUBLICATION walstep_2 FOR TABLE purchases");
    source.sql("SELECT pg_create_logical_replication_slot('connected', 'pgoutput')");
    let mut connected = rig.start(&["run", "--slot", "connected", "--publication", "walstep_2"]);
    source.buy(1..=1);
    connected.wait_for_events(1);

    rig.ok(&["drop", "--yes"])
        .prints(&["Kept the publication walstep, since the slot sharing may"]);
    source.buy(2..=2);
    assert_eq!(row_ids(&rig.drain(&sharing)), [1, 2]);
    rig.ok(&[&["drop", "--yes"][..], &sharing].concat());
    rig.ok(&["drop", "--yes"]).prints(&["Dropped the publication"]);
}

#[test]
fn the_stored_lists_filters_and_choices_hold_from_the_comment_and_from_the_folder() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3/followed");
    let names: Vec<_> = Followed::read(&fixtures).unwrap().names().map(|it| it.sql()).collect();
    assert_eq!(names, [r#""public"."private""#, r#""public"."users""#]);
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    source.sql(&format!("{USERS}; CREATE TABLE private (id int PRIMARY KEY)"));
    source.sql(&fs::read_to_string(fixtures.join("publication.sql")).unwrap());
    source.sql(REMAKE);
    let published = "SELECT tablename, attnames, rowfilter FROM pg_publication_tables";
    let rig = Rig::new(&source);
    rig.ok(&["init", "--all-tables"]).prints(&["Left out public.private"]);
    assert_eq!(source.value(published), "users|{id,name}|(id > 0)");

    source.sql("DROP PUBLICATION walstep");
    fs::copy(fixtures.join("tables"), rig.state("tables")).unwrap();
    rig.ok(&["init", "--table", "users"]);
    assert_eq!(source.value(published), "users|{id,name}|(id > 0)");
}

#[test]
fn a_swapped_table_that_a_migration_publishes_whole_stops_the_stream_before_any_of_its_rows() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let publication = "CREATE PUBLICATION walstep FOR TABLE users (id, name) WHERE (id > 0)";
    let rig = Rig::follow(&source, &format!("{USERS}; {publication}"), &[]);
    let migrate = format!(
        "{REMAKE}; ALTER PUBLICATION walstep ADD TABLE users;
         INSERT INTO users VALUES (-1, 'no', 'hush'), (1, 'Ann', 'hush')"
    );
    let mut running = rig.start(&["run"]);
    source.sql("INSERT INTO users VALUES (1, 'Ann', 'hush')");
    running.wait_for_events(1);
    source.sql(&migrate);
    let stopped = running.wait().exits(1).hides(&["hush"]);
    rig.run(&["snapshot"]).exits(1).hides(&["hush"]);
    rig.ok(&["snapshot", "--cancel"]);
    rig.run(&["status"]).exits(1).prints(&["without the column list"]);
    obey(&rig, &stopped.stderr, "walstep init --table");
    source.sql("INSERT INTO users VALUES (-2, 'no', 'hush'), (2, 'Bo', 'hush')");
    assert_eq!(rows(&rig), json!([{"id": 2, "name": "Bo"}]));
    let lacking = rig.run(&["status"]).exits(1);
    obey(&rig, &lacking.stdout, "walstep snapshot --table");
    rig.drain(&[]);
    rig.ok(&["status"]);

    // The slot falls back, as in a crash, to before a withheld commit.
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    source.sql(&migrate);
    rig.ok(&["init", "--table", "users"]);
    rig.ok(&["run", "--once"]).says(&["withheld"]).hides(&["hush"]);
    rig.ok(&["snapshot", "--cancel"]);
    source.sql("SELECT pg_drop_replication_slot('walstep')");
    source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
    assert_eq!(rows(&rig), json!([]));
    rig.ok(&["status"]);

    source.sql(&migrate);
    Rig::new(&source).run(&["run", "--once"]).exits(1).says(&["WHERE (true)"]).hides(&["hush"]);
    source.sql(
        "ALTER PUBLICATION walstep DROP TABLE users;
         ALTER PUBLICATION walstep ADD TABLE users WHERE (true)",
    );
    assert_eq!(row_ids(&rig.drain(&[])), [-1, 1]);
}

#[test]
fn a_running_copy_does_not_load_a_swapped_table_that_a_migration_publishes_whole() {
    let (source, target) = (Pg::start(), Pg::start());
    if left_out_before(15, &source) {
        return;
    }
    let publication = "CREATE PUBLICATION walstep FOR TABLE users (id, name), other";
    let rig = Rig::follow(
        &source,
        &format!("{USERS}; CREATE TABLE other (id int PRIMARY KEY); {publication}"),
        &[],
    );
    let rig = rig.with_programs_of(&source);
    let run = rig.start(&["run", "--mirror", "--sink", target.url()]);
    target.wait_until("SELECT count(*) = 1 FROM walstep.mirror");
    source.sql(&format!("{REMAKE}; INSERT INTO users VALUES (1, 'Ann', 'hush')"));
    source.sql("ALTER PUBLICATION walstep ADD TABLE users; CREATE INDEX ON other (id)");
    run.wait().exits(1).says(&["without the column list"]);
    assert_eq!(target.value("SELECT count(*) FROM users"), "0");
}

#[test]
fn changes_that_escaped_a_column_list_are_cut_to_it() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let publication = "CREATE PUBLICATION walstep FOR TABLE users (id, name)";
    let rig = Rig::follow(&source, &format!("{USERS}; {publication}"), &[]);
    let add = "ALTER PUBLICATION walstep ADD TABLE users; INSERT INTO users VALUES (1, 'Ann', '@')";
    let ann = json!({"id": 1, "name": "Ann"});
    source.sql(&format!("{REMAKE}; {add}; UPDATE users SET id = 2; DELETE FROM users"));
    rig.ok(&["init", "--table", "users"]);
    assert_eq!(rows(&rig), json!([ann, {"id": 2, "name": "Ann"}, null]));
    rig.ok(&["status"]);

    // A swap that is taken back before walstep looks.
    source.sql(&format!("ALTER TABLE users RENAME TO former; {USERS}; {add}"));
    source.sql("DROP TABLE users; ALTER TABLE former RENAME TO users");
    assert_eq!(rows(&rig), json!([ann]));

    // The new table renames a listed column, which the old table's backlog keeps.
    source.sql("INSERT INTO users VALUES (1, 'Ann', '@')");
    source.sql(&format!("{REMAKE}; ALTER TABLE users RENAME name TO nick; {add}"));
    type_sql(&source, &rig.run(&["init", "--table", "users"]).exits(1).stderr, "BEGIN;");
    assert_eq!(rows(&rig), json!([ann, {"id": 1}]));
    rig.ok(&["status"]);

    // The listed column had another name when the row was written, so the cut takes too much.
    source.sql(&format!("{REMAKE}; {add}; ALTER TABLE users RENAME nick TO alias"));
    source.sql("ALTER PUBLICATION walstep SET TABLE users (id, alias)");
    assert_eq!(rows(&rig), json!([{"id": 1}]));
    rig.run(&["status"]).exits(1).prints(&["walstep snapshot --table"]);
}

#[test]
fn the_backlog_of_two_sound_swaps_that_were_seen_arrives_whole() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let table = "TABLE users (id, name) WHERE (id > 0)";
    let rig =
        Rig::follow(&source, &format!("{USERS}; CREATE PUBLICATION walstep FOR {table}"), &[]);
    for id in [1, 2] {
        source.sql(&format!("{REMAKE}; ALTER PUBLICATION walstep ADD {table}"));
        source.sql(&format!("INSERT INTO users VALUES ({id}, 'Ann')"));
        rig.ok(&["init"]);
    }
    assert_eq!(rows(&rig), json!([{"id": 1, "name": "Ann"}, {"id": 2, "name": "Ann"}]));
    rig.ok(&["status"]);
}

#[test]
fn rows_that_escaped_a_row_filter_are_withheld_even_if_their_table_is_gone() {
    let source = Pg::start();
    if left_out_before(15, &source) {
        return;
    }
    let publication = "CREATE PUBLICATION walstep FOR TABLE users WHERE (id > 0)";
    let rig = Rig::follow(&source, &format!("{USERS}; {publication}"), &[]);
    source.sql(&format!("ALTER TABLE users RENAME TO former; {USERS}"));
    source.sql("ALTER PUBLICATION walstep ADD TABLE users; INSERT INTO users VALUES (-1)");
    source.sql("DROP TABLE users; ALTER TABLE former RENAME TO users");
    assert_eq!(rows(&rig), json!([]));
    rig.run(&["status"]).exits(1).prints(&["walstep snapshot --table"]);
}
