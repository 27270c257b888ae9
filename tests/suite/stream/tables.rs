//! What the user asked to follow is followed, or walstep says so.

use std::path::Path;

use serde_json::{Value, json};
use walstep::runtime::digest::digest;
use walstep::source::followed::Followed;

use crate::support::{Db, Done, Pg, Rig, SHOP, left_out_before, row_ids};

const STOCK: &str = "CREATE TABLE stock (id int PRIMARY KEY)";
const SWAP: &str = "CREATE TABLE fresh (LIKE stock INCLUDING ALL);
    ALTER TABLE stock RENAME TO old; ALTER TABLE fresh RENAME TO stock";

fn shop_with_stock(source: &Db) -> Rig {
    Rig::follow(source, &format!("{SHOP}; {STOCK}"), &["purchases", "stock"])
}

/// Runs the first command in backticks that starts with these words.
#[track_caller]
pub fn obey(rig: &Rig, text: &str, start: &str) -> Done {
    let command = text.split('`').find(|part| part.starts_with(start));
    let command = command.unwrap_or_else(|| panic!("no `{start}` in: {text}"));
    rig.ok(&command.split(' ').skip(1).collect::<Vec<_>>())
}

fn olds(events: &[Value]) -> Value {
    events.iter().map(|event| json!([event["key"], event["before"]])).collect()
}

#[test]
fn a_table_that_is_swapped_or_made_anew_is_named_while_the_others_go_on() {
    let source = Pg::start();
    let copy = source.create_database("copy");
    let rig = shop_with_stock(&source);
    source.sql(SWAP);
    source.buy(1..=1);
    let before_any_run = rig.run(&["run", "--once"]).exits(1).says(&["public.stock was swapped"]);
    assert_eq!(row_ids(&before_any_run.events()), [1]);
    rig.run(&["status"]).exits(1).prints(&["public.stock was swapped", "walstep init --table"]);
    rig.run(&["doctor"]).prints(&["public.stock was swapped", "walstep init --table"]);
    obey(&rig, &before_any_run.stderr, "walstep init --table");
    source.sql("INSERT INTO stock VALUES (2)");
    assert_eq!(row_ids(&rig.drain(&[])), [2]);
    rig.ok(&["status"]);

    source.sql("DROP TABLE old, stock");
    rig.ok(&["run", "--once", "--sink", copy.url()]);
    rig.ok(&["status"]);
    let mut running = rig.start(&["run", "--sink", copy.url()]);
    source.wait_for_slot("active");
    source.sql(STOCK);
    running.wait_for_log("public.stock was swapped");
    source.buy(2..=2);
    copy.wait_until("SELECT count(*) = 2 FROM purchases");
    let verified = rig.run(&["verify", "--sink", copy.url()]).exits(1).says(&["public.stock"]);
    obey(&rig, &verified.stderr, "walstep init --remove-table");
    rig.ok(&["verify", "--sink", copy.url()]);
}

#[test]
fn a_table_that_is_let_go_on_purpose_is_no_alarm() {
    let source = Pg::start();
    let rig = shop_with_stock(&source);
    let remake = || source.sql(&format!("DROP TABLE IF EXISTS stock; {STOCK}"));
    source.sql("ALTER PUBLICATION walstep DROP TABLE stock");
    rig.drain(&[]);
    remake();
    rig.drain(&[]);

    rig.ok(&["init", "--table", "stock"]);
    rig.ok(&["init", "--remove-table", "stock"]).prints(&["Removed public.stock"]);
    rig.ok(&["init", "--remove-table", "stock"]);
    source.sql("INSERT INTO stock VALUES (1)");
    remake();
    assert!(rig.drain(&[]).is_empty());

    rig.ok(&["init", "--table", "stock"]);
    source.sql("DROP TABLE stock");
    rig.ok(&["init", "--remove-table", "stock"]);
    rig.run(&["init", "--remove-table", "stokc"]).exits(1).says(&["no table stokc"]);
    remake();
    rig.drain(&[]);

    rig.ok(&["init", "--table", "stock"]);
    rig.ok(&["drop", "--yes"]);
    remake();
    rig.ok(&["init", "--table", "purchases"]);
    rig.drain(&[]);
}

#[test]
fn an_inheritance_child_is_named_with_the_command_that_adds_it() {
    let source = Pg::start();
    source.sql(&format!("{STOCK}; CREATE TABLE child (PRIMARY KEY (id)) INHERITS (stock)"));
    let rig = Rig::new(&source);
    rig.ok(&["init", "--table", "stock"]).says(&["public.child inherits"]);
    source.sql("CREATE TABLE grandchild (PRIMARY KEY (id)) INHERITS (child)");
    rig.ok(&["doctor"]).prints(&["public.child, public.grandchild inherits"]);
    let warning = rig.ok(&["run", "--once"]).says(&["WARN  public.child, public.grandchild"]);
    rig.run(&["status"]).exits(1).prints(&["public.child, public.grandchild inherits"]);
    obey(&rig, &warning.stderr, "walstep init").hides(&["inherits"]);
    source.sql("INSERT INTO child VALUES (1); INSERT INTO grandchild VALUES (2)");
    assert_eq!(row_ids(&rig.ok(&["run", "--once"]).hides(&["inherits"]).events()), [1, 2]);
}

#[test]
fn an_old_row_holds_what_its_partition_logged_and_no_invented_null() {
    let source = Pg::start();
    let schema = "CREATE TABLE p (id int PRIMARY KEY, note text, rest text) PARTITION BY LIST (id);
        CREATE TABLE whole PARTITION OF p FOR VALUES IN (1, 2);
        ALTER TABLE p REPLICA IDENTITY FULL; ALTER TABLE whole REPLICA IDENTITY FULL";
    let rig = Rig::follow(&source, schema, &["p"]);
    source.each(&[
        "CREATE TABLE later PARTITION OF p DEFAULT",
        "INSERT INTO p VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, 'd')",
    ]);
    let alter = "ALTER TABLE public.later REPLICA IDENTITY FULL;";
    rig.ok(&["run", "--once"]).says(&[alter]);
    rig.ok(&["doctor"]).prints(&[alter]);

    // By the time that these are read, the catalog shows only partitions that log whole rows.
    let delete = |id| format!("DELETE FROM p WHERE id = {id}");
    source.each(&[&delete(1), &delete(3), &delete(2), alter, &delete(4)]);
    let whole = |id, note| json!([{"id": id}, {"id": id, "note": note, "rest": null}]);
    let key_alone = json!([{"id": 3}, {"id": 3}]);
    assert_eq!(
        olds(&rig.drain(&[])),
        json!([whole(1, "a"), key_alone, whole(2, "b"), whole(4, "d")])
    );
}

#[test]
fn part_of_a_key_is_never_given_as_the_key() {
    let source = Pg::start();
    source.sql(
        "CREATE TABLE users (tenant int, email text,
             folded text GENERATED ALWAYS AS (lower(email)) STORED, PRIMARY KEY (tenant, folded))",
    );
    let rig = Rig::new(&source);
    let init = rig.run(&["init", "--table", "users"]).says(&["public.users (folded)"]);
    if source.version() >= 18 {
        init.exits(1);
        return;
    }
    init.exits(0);
    source.sql("INSERT INTO users VALUES (1, 'A'), (1, 'B'); DELETE FROM users WHERE email = 'B'");
    let events = rig.ok(&["snapshot"]).events();
    let keyless = json!([null, null]);
    assert_eq!(olds(&events), json!([keyless, keyless, [null, {"tenant": 1}], keyless]));
}

#[test]
fn doctor_finds_exactly_the_lists_and_filters_that_make_an_update_fail() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    if left_out_before(15, &source) {
        rig.ok(&["doctor"]).hides(&["UPDATE and DELETE fail"]);
        return;
    }
    for (identity, published, finding) in [
        ("FULL", "(id, quantity)", Some("both REPLICA IDENTITY FULL and a column list")),
        ("FULL", "WHERE (quantity > 1)", None),
        ("DEFAULT", "(id, quantity) WHERE (id > 1)", None),
        ("DEFAULT", "(quantity)", Some("a column list that leaves out")),
        ("DEFAULT", "WHERE (quantity > id)", Some("a row filter on a column outside")),
    ] {
        source.sql(&format!(
            "ALTER TABLE purchases REPLICA IDENTITY {identity};
             ALTER PUBLICATION walstep SET TABLE purchases {published}"
        ));
        let fails = source.session().try_rows("DELETE FROM purchases").is_err();
        assert_eq!(fails, finding.is_some(), "{identity} {published}");
        match finding {
            Some(finding) => rig.run(&["doctor"]).prints(&["public.purchases has", finding]),
            None => rig.ok(&["doctor"]).hides(&["UPDATE and DELETE fail"]),
        };
    }
}

#[test]
fn a_shell_with_no_state_and_no_sink_is_refused_by_a_note_on_the_source() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let comment = || source.value("SELECT obj_description(oid) FROM pg_publication");
    let signature = comment();
    let to_file = ["run", "--once", "--sink", "file:events"];
    rig.ok(&to_file);
    source.buy(1..=1);
    for command in [&["run", "--once"][..], &["run"], &["snapshot"]] {
        let refusal = Rig::new(&source).run(command).exits(2).says(&["file sink", "--sink stdout"]);
        assert_eq!(refusal.stdout, "");
    }
    Rig::new(&source).run(&["doctor"]).exits(1).prints(&["FAIL  sink", "file sink"]);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    assert_eq!(comment(), signature);

    let second = ["--slot", "second", "--publication", "walstep"];
    rig.ok(&to_file);
    rig.ok(&[&["init"][..], &second].concat());
    rig.ok(&[&["run", "--once"][..], &second].concat());
    rig.ok(&[&["run", "--once", "--sink", "file:others"][..], &second].concat());
    rig.ok(&[&["drop", "--yes"][..], &second].concat()).prints(&["Kept the publication"]);
    assert_eq!(comment(), format!("{signature}\nwalstep delivers slot walstep to: file"));
    rig.ok(&["drop", "--yes"]).prints(&["Dropped the publication"]);
}

#[test]
fn the_stored_names_and_the_stored_note_stay_readable() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v2/followed");
    let names: Vec<_> = Followed::read(&fixtures).unwrap().names().map(|it| it.sql()).collect();
    assert_eq!(names, [r#""public"."purchases""#, r#""Shop"."Odd Name""#]);

    let source = Pg::start();
    source.sql(SHOP);
    source.sql(&std::fs::read_to_string(fixtures.join("publication.sql")).unwrap());
    let rig = Rig::new(&source);
    rig.ok(&["init"]);
    rig.run(&["run"]).exits(2).says(&["webhook sink"]);

    // The released record, as of this server's publication.
    let stored = std::fs::read_to_string(fixtures.join("tables")).unwrap();
    let json = stored[16..].replace("16391", &source.value("SELECT oid FROM pg_publication"));
    rig.write(".local/state/walstep/walstep/tables", format!("{:016x}{json}", digest(&json)));
    source.sql(r#"CREATE SCHEMA "Shop"; CREATE TABLE "Shop"."Odd Name" ()"#);
    rig.run(&["status"]).exits(1).prints(&[r#""Shop"."Odd Name" was swapped"#]);
    rig.ok(&["drop", "--yes"]).prints(&["Dropped the publication"]);
}
