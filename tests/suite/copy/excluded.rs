//! `--exclude-column` for a copy. Each excluded value has `hush` in it.

use std::path::Path;

use walstep::model::definition::Definition;
use walstep::state::columns::in_force::ExclusionsInForce;
use walstep::state::record;

use super::{LOADED, Pair};
use crate::support::{Db, Done, Pg, Rig, binary, manual, wait_for};

const EXCLUDE: &str = "WALSTEP_EXCLUDE_COLUMN";
const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, email text, name text)";
const ANN: &str = "INSERT INTO users VALUES (1, 'hush', 'Ann')";

fn columns(db: &Db, table: &str) -> String {
    db.value(&format!(
        "SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute
         WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
    ))
}

/// Whether the server has ever stored this text, in any table or catalog, and if only for a moment.
fn has_stored(db: &Db, text: &str) -> bool {
    db.sql("CHECKPOINT");
    let query = format!(
        "SELECT bool_or(position('{text}' IN pg_read_binary_file('pg_wal/' || name)) > 0)
         FROM pg_ls_waldir()"
    );
    db.value(&query) == "t"
}

impl Pair {
    /// Commits each statement, and catches up.
    #[track_caller]
    fn after(&self, statements: &[&str]) -> Done {
        self.source.each(statements);
        self.rig.run(&["run", "--once"]).hides(&["hush"])
    }

    #[track_caller]
    fn holds(&self, table: &str, rows: &[&str]) {
        assert_eq!(self.target.rows(&format!("SELECT t::text FROM {table} t ORDER BY 1")), rows);
    }
}

#[test]
fn no_excluded_value_reaches_a_copy_through_loads_repairs_or_migrations() {
    let mut pair = Pair::new(&format!("{USERS}; {ANN}"), &["users"]);
    pair.rig.run(&["run", "--once", "--exclude-column", "users.id"]).exits(2).says(&["key"]);
    pair.rig.run(&["run", "--once", "--exclude-column", "users.emial"]).exits(2);
    pair.rig.set_env(EXCLUDE, "users.email");
    pair.target.sql("CREATE TABLE users (id int PRIMARY KEY, email text NOT NULL, name text)");
    pair.rig.ok(&["doctor"]);
    pair.after(&[]).exits(0);
    pair.holds("users", &["(1,Ann)"]);

    let in_place = pair.after(&[
        "ALTER TABLE users RENAME email TO passing",
        "INSERT INTO users VALUES (2, 'hush', 'Bob')",
        "ALTER TABLE users RENAME passing TO email",
        "UPDATE users SET email = 'hush 2'",
        "ALTER TABLE users ADD age int DEFAULT 7",
    ]);
    in_place.exits(0).hides(&[LOADED]);
    pair.holds("users", &["(1,Ann,7)", "(2,Bob,7)"]);

    // Only the backlog shows that `second` and `contact` were once called `email`. The catalog alone
    // would have the first added in place with its default, and the other loaded.
    let with_default = pair.after(&[
        "ALTER TABLE users RENAME email TO first",
        "ALTER TABLE users ADD email text DEFAULT 'hush'",
        "UPDATE users SET age = 7",
        "ALTER TABLE users RENAME email TO second",
    ]);
    with_default.exits(0).hides(&[LOADED]);
    pair.after(&[
        "ALTER TABLE users DROP first, DROP second",
        "ALTER TABLE users ADD email text DEFAULT 'hush'",
        "INSERT INTO users VALUES (3, 'Cy', 8, 'hush 3')",
        "ALTER TABLE users RENAME email TO contact",
        "ALTER TABLE users ALTER age TYPE bigint",
    ])
    .exits(1)
    .says(&[LOADED, "--exclude-column public.users.contact"]);
    pair.rig.set_env(EXCLUDE, "users.email\nusers.contact");
    pair.holds("users", &["(1,Ann,7)", "(2,Bob,7)", "(3,Cy,8)"]);

    pair.target.sql("ALTER TABLE users ADD own text DEFAULT 'o'; UPDATE users SET name = 'x'");
    pair.rig.ok(&["verify", "--repair"]).hides(&["hush"]);
    pair.holds("users", &["(1,Ann,7,o)", "(2,Bob,7,o)", "(3,Cy,8,o)"]);
    pair.target.sql("ALTER TABLE users DROP own");

    let successor = "CREATE TABLE fresh AS TABLE users; ALTER TABLE fresh ADD PRIMARY KEY (id);
        DROP TABLE users; ALTER TABLE fresh RENAME TO users; ALTER PUBLICATION walstep ADD TABLE users";
    pair.after(&[successor, "DELETE FROM users WHERE id > 1"]).exits(0);
    pair.holds("users", &["(1,Ann,7)"]);

    pair.after(&["ALTER TABLE users DROP CONSTRAINT fresh_pkey, ADD PRIMARY KEY (id, contact)"])
        .exits(1)
        .says(&["another key"]);
    assert!(has_stored(&pair.target, "Ann") && !has_stored(&pair.target, "hush"));
}

#[test]
fn rows_that_differ_only_in_an_excluded_column_stay_apart_and_no_error_shows_it() {
    let schema =
        "CREATE TABLE visits (ip text, page text); ALTER TABLE visits REPLICA IDENTITY FULL;
        INSERT INTO visits SELECT 'hush ' || n, 'home' FROM generate_series(1, 3) n";
    let mut pair = Pair::new(schema, &["visits"]);
    pair.rig.set_env(EXCLUDE, "visits.ip");
    pair.rig.set_env("RUST_LOG", "trace");
    pair.after(&[]).exits(0);
    pair.after(&[
        "UPDATE visits SET page = 'cart' WHERE ip = 'hush 1'",
        "UPDATE visits SET ip = 'hush 4' WHERE ip = 'hush 2'",
        "DELETE FROM visits WHERE ip = 'hush 3'",
    ])
    .exits(0)
    .hides(&[LOADED]);
    pair.holds("visits", &["(cart)", "(home)"]);

    pair.target.sql("DELETE FROM visits");
    pair.after(&["DELETE FROM visits WHERE page = 'cart'"]).exits(1).says(&["(page)=(cart)"]);
    pair.rig.run(&["verify"]).exits(1).prints(&["home"]).hides(&["hush"]);
    pair.rig.ok(&["verify", "--repair"]).hides(&["hush"]);
    pair.holds("visits", &["(home)"]);
    assert!(!has_stored(&pair.target, "hush"));
}

#[test]
fn an_exclusion_takes_a_column_out_of_a_copy_and_only_run_brings_it_back() {
    let schema = format!("{USERS}; {ANN}; ALTER TABLE users ADD phone text DEFAULT 'hush'");
    let pair = Pair::loaded(&schema, &["users"]);
    pair.target.sql("CREATE INDEX ON users (phone); CREATE VIEW mails AS SELECT email FROM users");
    pair.source.sql("INSERT INTO users VALUES (2, 'hush', 'Bob')");
    let both = ["--exclude-column", "users.email", "--exclude-column", "users.phone"];
    let excluding = pair.rig.ok(&[&["run", "--once"], &both[..]].concat());
    excluding.says(&["was dropped", "was set to null", "mails", "VACUUM FULL"]).hides(&[LOADED]);
    pair.holds("users", &["(1,,Ann)", "(2,,Bob)"]);
    assert!(!pair.target.value("SELECT definition FROM walstep.tables").contains("hush"));

    pair.source.sql("INSERT INTO users VALUES (3, 'hush', 'Cy')");
    pair.rig.ok(&["verify", "--repair"]);
    pair.rig.ok(&["snapshot"]);
    pair.rig.run(&["cutover", "--mirror"]).exits(2);
    pair.rig.run(&["verify", "--mirror"]).exits(2).says(&["plain copy"]);
    std::fs::remove_file(pair.rig.state("exclusions")).unwrap();
    pair.rig.run(&["verify"]).exits(2).says(&["users.email", "would bring it back"]);
    pair.holds("users", &["(1,,Ann)", "(2,,Bob)", "(3,,Cy)"]);

    pair.catch_up();
    pair.assert_equal(&["users"]);
    pair.rig.ok(&["run", "--once", "--mirror"]);
    pair.rig.run(&[&["run", "--once"], &both[..]].concat()).exits(2).says(&["plain copy"]);
}

#[test]
fn a_copy_hides_partitions_suspects_and_logged_rows_as_events_do() {
    let schema = format!(
        "{USERS} PARTITION BY LIST (id); CREATE TABLE users_1 PARTITION OF users DEFAULT; {ANN};
         CREATE TABLE trail (id int PRIMARY KEY, early jsonb, late jsonb);
         INSERT INTO trail SELECT 1, to_jsonb(users), '{{}}' FROM users"
    );
    let mut pair = Pair::new(&schema, &["users", "trail"]);
    pair.rig.set_env(EXCLUDE, "users.email");
    let mut run = pair.rig.start(&["run"]);
    run.wait_for_log("level with the stream");
    pair.target.wait_until("SELECT to_regclass('trail') IS NOT NULL");
    assert_eq!(columns(&pair.target, "trail"), "id late");

    pair.source.each(&[
        "INSERT INTO trail SELECT 2, NULL, to_jsonb(users) FROM users",
        "ALTER TABLE users ADD email_kind text DEFAULT 'private'",
        "INSERT INTO users VALUES (2, 'hush', 'Bob', 'work')",
    ]);
    pair.rig.ok(&["verify"]);
    pair.holds("trail", &["(1)", "(2)"]);
    pair.holds("users", &["(1,Ann)", "(2,Bob)"]);
    let flags =
        ["public.trail.early", "public.trail.late", "--keep-column public.users.email_kind"];
    pair.rig.run(&["status"]).exits(1).prints(&flags);
    run.stop().hides(&["hush"]);

    pair.rig.set_env(EXCLUDE, "users.email\ntrail.early\ntrail.late");
    pair.rig.ok(&["run", "--once", "--keep-column", "users.email_kind"]);
    pair.rig.ok(&["verify"]);
    pair.holds("users", &["(1,Ann,private)", "(2,Bob,work)"]);
    assert!(!has_stored(&pair.target, "hush"));
}

#[test]
fn a_new_exclusion_takes_rows_that_were_logged_long_ago_out_of_a_copy() {
    const SEARCHING: &str = "searching the copied tables";
    let schema = format!(
        "{USERS}; {ANN}; CREATE TABLE trail (id int PRIMARY KEY, old_row jsonb, note text);
         INSERT INTO trail SELECT 1, to_jsonb(users), 'signed up' FROM users"
    );
    let mut pair = Pair::loaded(&schema, &["users", "trail"]);
    pair.rig.set_env(EXCLUDE, "users.email");
    pair.after(&[]).exits(1).says(&["--exclude-column public.trail.old_row"]);
    pair.holds("trail", &["(1,\"signed up\")"]);
    pair.after(&[]).exits(1).hides(&[SEARCHING]);

    pair.rig.ok(&["run", "--once", "--keep-column", "trail.old_row"]);
    assert_eq!(columns(&pair.target, "trail"), "id note old_row");
    // With no record of the suspect, only another search can tell what the column holds.
    std::fs::remove_file(pair.rig.state("suspects")).unwrap();

    // A locked index holds up only a query on its table, so the kill leaves the search owed.
    let mut migration = pair.source.session();
    migration.sql("BEGIN; REINDEX INDEX users_pkey");
    let mut run = pair.rig.start(&["run"]);
    run.wait_for_log(SEARCHING);
    run.kill();
    let mut run = pair.rig.start(&["run", "--timeout", "500ms"]);
    wait_for("status tells of the search", || {
        let status = pair.rig.run(&["status"]);
        status.code == Some(1)
            && status.stdout.contains("the search of public.users is being tried")
    });
    // The other table has been searched meanwhile.
    migration.sql("ALTER TABLE trail RENAME old_row TO row_data; COMMIT");
    run.wait_for_log("was dropped from the copy");
    run.stop().hides(&["hush"]);
    assert_eq!(columns(&pair.target, "trail"), "id note");
}

#[test]
fn what_a_copy_stores_of_its_exclusions_opens_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v3/content");
    let in_force: ExclusionsInForce = record::read(&folder).unwrap().unwrap();
    assert!(in_force.excluded == ["users.email"] && in_force.kept == ["users.email_kind"]);
    let searched = record::read(&folder.join("../searched")).unwrap();
    assert!(!in_force.is_searched);
    assert_eq!(searched, Some(ExclusionsInForce { is_searched: true, ..in_force }));
    let stored = std::fs::read_to_string(folder.join("definition.json")).unwrap();
    assert_eq!(serde_json::from_str::<Definition>(&stored).unwrap().hidden_numbers(), [2]);
}

#[test]
fn the_guide_to_a_copy_without_personal_data_works_as_printed() {
    let source = Pg::start();
    let target = source.create_database("reports");
    let rig = Rig::bare();
    std::os::unix::fs::symlink(binary(), rig.path("walstep")).unwrap();
    let rig = rig.with_programs_of(&source);
    let page = "guides/copy-without-personal-data.md";
    let mut printed = String::new();
    for (language, code) in manual::all_blocks(page, "A copy without personal data") {
        let code = code.replace("postgres://walstep@db/shop", source.url());
        let code = code.replace("postgres://keeper@reports/shop", target.url());
        match language.as_str() {
            "sql" => source.each(&Vec::from_iter(code.split_inclusive(";\n"))),
            "toml" => drop(rig.write("walstep.toml", code)),
            "sh" => {
                let script = format!("PATH=$PWD:$PATH:/usr/bin:/bin\n{code}");
                let done = rig.start_program("/bin/sh", &["-ec", &script], |_| {}).wait();
                printed = done.exits(0).stdout;
            }
            _ => assert!(printed.ends_with(&code), "{printed}"),
        }
    }
    assert_eq!(columns(&target, "customers"), "id country");
}
