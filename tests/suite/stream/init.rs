//! `walstep init`, and what `run` does with a slot or a publication that is not as `init` left it.

use super::tap::{Meddler, Tap};
use crate::support::{Db, Pg, Rig, SHOP, left_out_before, row_ids};

fn published(source: &Db) -> Vec<String> {
    source.rows("SELECT schemaname || '.' || tablename FROM pg_publication_tables ORDER BY 1")
}

#[track_caller]
fn assert_nothing_was_made(source: &Db) {
    let made = "SELECT (SELECT count(*) FROM pg_publication) + count(*) FROM pg_replication_slots";
    assert_eq!(source.number(made), 0);
}

#[test]
fn init_is_safe_to_repeat_and_adds_missing_tables() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    assert_eq!(source.slot("plugin, database, temporary"), "pgoutput|postgres|f");
    source.buy(1..=1);
    source.sql("CREATE TABLE refunds (id int PRIMARY KEY)");
    rig.ok(&["init", "--table", "purchases"]);
    rig.ok(&["init", "--table", "refunds", "--table", "public.refunds"]);
    rig.ok(&["init"]);
    assert_eq!(published(&source), ["public.purchases", "public.refunds"]);
    source.sql("INSERT INTO refunds VALUES (2)");
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2]);
}

#[test]
fn with_no_table_init_uses_an_existing_publication_as_it_is() {
    let source = Pg::start();
    source.sql(SHOP);
    let rig = Rig::new(&source).with_env("WALSTEP_PUBLICATION", r#"Shop's "own", really"#);
    let refusal = rig.run(&["init"]).says(&["--table"]);
    assert!(matches!(refusal.code, Some(1 | 2)));
    assert_nothing_was_made(&source);

    source.sql(
        r#"CREATE PUBLICATION "Shop's ""own"", really" FOR ALL TABLES WITH (publish = 'insert')"#,
    );
    rig.ok(&["init"]);
    source.each(&["INSERT INTO purchases VALUES (1)", "DELETE FROM purchases"]);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn a_tables_name_is_read_as_sql_reads_it() {
    let source = Pg::start();
    let schema = r#"CREATE SCHEMA shop; CREATE TABLE shop.orders (id int PRIMARY KEY);
        CREATE TABLE "Odd Name" (id int PRIMARY KEY); CREATE TABLE "a.b""; --" (id int PRIMARY KEY);
        CREATE TABLE shop.on_path (id int PRIMARY KEY);
        ALTER ROLE postgres SET search_path = public, shop"#;
    Rig::follow(&source, schema, &["Shop.Orders", r#""Odd Name""#, r#""a.b""; --""#, "on_path"]);
    assert_eq!(
        published(&source),
        ["public.Odd Name", r#"public.a.b"; --"#, "shop.on_path", "shop.orders"]
    );
}

#[test]
fn what_is_no_publishable_table_is_refused_by_name() {
    let source = Pg::start();
    source.sql(SHOP);
    source.sql("CREATE VIEW seen AS SELECT 1; CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)");
    let rig = Rig::new(&source);
    for name in ["absent", "nowhere.absent", "seen", "scratch", "two words", "\"open"] {
        rig.run(&["init", "--table", "purchases", "--table", name]).exits(1).says(&[name]);
    }
    assert_nothing_was_made(&source);
}

#[test]
fn a_table_whose_updates_would_start_to_fail_is_refused_with_a_fix_that_works() {
    let source = Pg::start();
    source.sql(
        "CREATE TABLE keyless (id int);
         CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
         CREATE TABLE declined (id int PRIMARY KEY); ALTER TABLE declined REPLICA IDENTITY NOTHING;
         CREATE TABLE unindexed (id int NOT NULL); CREATE UNIQUE INDEX gone ON unindexed (id);
         ALTER TABLE unindexed REPLICA IDENTITY USING INDEX gone; DROP INDEX gone;
         CREATE TABLE parted (id int) PARTITION BY LIST (id);
         CREATE TABLE part PARTITION OF parted DEFAULT; ALTER TABLE parted REPLICA IDENTITY FULL",
    );
    let rig = Rig::new(&source);
    let tables = ["keyless", "deferred", "declined", "unindexed", "parted"];
    let refusals = tables.map(|table| rig.run(&["init", "--table", table]).exits(1).stderr);
    assert_nothing_was_made(&source);

    for (table, refusal) in tables.iter().zip(refusals) {
        let fix = &refusal[refusal.find("ALTER TABLE").unwrap()..=refusal.rfind(';').unwrap()];
        source.sql(fix);
        rig.ok(&["init", "--table", table]);
        source.sql(&format!("INSERT INTO {table} VALUES (1); UPDATE {table} SET id = 2"));
    }
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2].repeat(5));
}

#[test]
fn insert_only_accepts_a_keyless_table_and_never_changes_a_publications_mode() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("CREATE TABLE log (id int)");
    let refusal = rig.run(&["init", "--table", "log", "--insert-only"]);
    assert!(matches!(refusal.code, Some(1 | 2)), "{refusal:?}");
    assert_eq!(published(&source), ["public.purchases"]);
    assert_eq!(source.value("SELECT pubupdate AND pubdelete FROM pg_publication"), "t");

    rig.ok(&["init", "--slot", "log", "--table", "log", "--insert-only"]);
    rig.ok(&["init", "--slot", "log", "--table", "log"]);
    source.each(&["INSERT INTO log VALUES (1)", "UPDATE log SET id = 2", "DELETE FROM log"]);
    assert_eq!(row_ids(&rig.drain(&["--slot", "log"])), [1]);
}

#[test]
fn partitions_are_published_under_their_roots_name() {
    let source = Pg::start();
    let schema = "CREATE TABLE sales (id int PRIMARY KEY) PARTITION BY RANGE (id);
                  CREATE TABLE early PARTITION OF sales FOR VALUES FROM (0) TO (10)";
    let rig = Rig::follow(&source, schema, &["sales"]);
    source.sql("CREATE TABLE late PARTITION OF sales DEFAULT; INSERT INTO sales VALUES (1), (11)");
    let tables: Vec<_> = rig.drain(&[]).iter().map(|event| event["table"].clone()).collect();
    assert_eq!(tables, ["sales", "sales"]);
}

#[test]
fn a_keyless_child_of_a_published_parent_can_still_be_updated() {
    let source = Pg::start();
    let schema =
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent)";
    Rig::follow(&source, schema, &["parent"]);
    source.sql("INSERT INTO child VALUES (1); UPDATE child SET id = 2");
}

#[test]
fn init_warns_if_the_slot_may_pin_wal_without_limit() {
    let source = Pg::start();
    source.sql(SHOP);
    Rig::new(&source)
        .ok(&["init", "--table", "purchases"])
        .says(&[" WARN ", "max_slot_wal_keep_size"]);
}

#[test]
fn a_lost_slot_stops_run_and_init_replaces_it() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "1MB")]);
    source.sql(SHOP);
    let rig = Rig::new(&source);
    rig.ok(&["init", "--table", "purchases"]).hides(&["max_slot_wal_keep_size"]);
    for id in 1..=2 {
        source.buy(id..=id);
        source.each(&["SELECT pg_switch_wal()", "CHECKPOINT"]);
    }
    source.wait_for_slot("wal_status = 'lost'");
    let refusal = rig.run(&["run"]).exits(1).says(&["lost", "walstep init"]);
    assert_eq!(refusal.stderr.contains("invalidation_reason wal_removed"), source.version() >= 17);
    rig.ok(&["init"]);
    assert_eq!(source.slot("wal_status"), "reserved");
}

#[test]
fn a_server_without_logical_wal_is_refused_with_the_setting() {
    let source = Pg::with(&[("wal_level", "replica")]);
    source.sql(SHOP);
    Rig::new(&source)
        .run(&["init", "--table", "purchases"])
        .exits(1)
        .says(&["wal_level", "logical"]);
    assert_nothing_was_made(&source);
}

#[test]
fn run_never_creates_its_slot_or_its_publication() {
    let source = Pg::start();
    let rig = Rig::new(&source);
    rig.run(&["run"]).exits(1).says(&["walstep init"]);
    assert_nothing_was_made(&source);
    source.sql("SELECT pg_create_logical_replication_slot('walstep', 'pgoutput')");
    rig.run(&["run"]).exits(1).says(&["publication"]);
}

#[test]
fn a_slot_of_another_database_or_kind_is_left_alone() {
    let source = Pg::start();
    source.sql(SHOP);
    source
        .create_database("other")
        .sql("SELECT pg_create_logical_replication_slot('theirs', 'pgoutput')");
    source.sql("SELECT pg_create_logical_replication_slot('decoded', 'test_decoding')");
    source.sql("SELECT pg_create_physical_replication_slot('standby')");
    let rig = Rig::new(&source);
    for (slot, owner) in
        [("theirs", "other"), ("decoded", "test_decoding"), ("standby", "physical")]
    {
        rig.run(&["init", "--slot", slot, "--table", "purchases"]).exits(1).says(&[owner]);
        rig.run(&["run", "--slot", slot]).exits(1).says(&[owner]);
    }
    assert_eq!(source.number("SELECT count(*) FROM pg_replication_slots"), 3);
    assert!(published(&source).is_empty());
}

#[test]
fn a_change_made_while_the_publication_did_not_exist_is_never_dropped_in_silence() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("DROP PUBLICATION walstep");
    source.buy(1..=1);
    let unpublished = source.flushed_lsn();
    source.sql("CREATE PUBLICATION walstep FOR TABLE purchases");
    source.buy(2..=2);
    assert_eq!(rig.run(&["run", "--once"]).exits(1).says(&["publication"]).stdout, "");
    assert!(!source.confirmed(&unpublished));
}

#[test]
fn init_under_live_writes_makes_a_slot_that_can_be_read() {
    let source = Pg::start();
    source.sql(SHOP);
    let rig = Rig::new(&source);
    let (mut init, mut writer, mut last) =
        (rig.start(&["init", "--table", "purchases"]), source.session(), 0);
    while init.is_running() && last < 100_000 {
        last += 1;
        writer.sql(&format!("INSERT INTO purchases VALUES ({last})"));
    }
    init.wait().exits(0);
    source.buy(last + 1..=last + 1);
    let ids = row_ids(&rig.drain(&[]));
    assert_eq!(ids, Vec::from_iter(ids[0]..=last + 1));
}

#[test]
fn a_pooler_that_drops_the_replication_flag_is_named() {
    struct Pooler;
    impl Meddler for Pooler {
        fn startup(&self, parameters: String) -> String {
            parameters.replace("replication\0database\0", "")
        }
    }
    let source = Pg::start();
    let tap = Tap::on(&source, Pooler);
    tap.before(Rig::shop(&source)).run(&["run"]).exits(1).says(&["pooler", "directly"]);
}

#[test]
fn all_tables_takes_in_later_ones_and_status_names_one_that_cannot_be_updated() {
    let source = Pg::start();
    source.sql(&format!(
        "{SHOP}; CREATE TABLE visits (id int) PARTITION BY LIST (id);
         CREATE TABLE part PARTITION OF visits DEFAULT; CREATE UNLOGGED TABLE scratch (id int)"
    ));
    let rig = Rig::new(&source);
    rig.run(&["init", "--all-tables"]).exits(1).says(&["public.part", "--identity-full"]);
    assert_nothing_was_made(&source);
    let init = ["init", "--all-tables", "--identity-full"];
    rig.ok(&init).says(&["public.scratch is UNLOGGED", "made later", "refuses UPDATE and DELETE"]);
    rig.ok(&init).prints(&["Kept the publication"]);
    let full = "SELECT relname FROM pg_class WHERE relreplident = 'f' ORDER BY 1";
    assert_eq!(source.rows(full), ["part", "visits"]);
    rig.run(&["init", "--remove-table", "visits"]).exits(1).says(&["takes in all tables"]);
    rig.run(&["init", "--remove-table", "part"]).exits(1).says(&["partition"]);
    rig.ok(&["init", "--remove-table", "scratch"]);

    source.sql("CREATE TABLE later (id int); INSERT INTO later VALUES (1)");
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    rig.run(&["status"]).exits(1).prints(&["public.later", "UPDATE and DELETE fail"]);
    rig.ok(&["init", "--identity-full"]).prints(&["public.later"]);
    source.sql("UPDATE later SET id = 2");
    assert_eq!(row_ids(&rig.drain(&[])), [2]);
    rig.ok(&["status"]);
    source.sql("ALTER TABLE later SET UNLOGGED");
    rig.ok(&["run", "--once"]).says(&["public.later is UNLOGGED"]).hides(&["scratch"]);
    rig.run(&["status"]).exits(1).prints(&["public.later is UNLOGGED"]);
}

#[test]
fn a_schemas_later_tables_are_published_where_postgres_allows_and_init_says_if_not() {
    let source = Pg::start();
    source.sql(
        r#"CREATE ROLE app LOGIN REPLICATION; GRANT CREATE ON DATABASE postgres TO app; SET ROLE app;
           CREATE SCHEMA "Shop"; CREATE TABLE "Shop".first (id int PRIMARY KEY);
           CREATE SCHEMA other; CREATE TABLE other.first (id int PRIMARY KEY)"#,
    );
    let tables = |publication: &str| {
        source.rows(&format!(
            "SELECT schemaname || '.' || tablename FROM pg_publication_tables
             WHERE pubname = '{publication}' ORDER BY 1"
        ))
    };
    let superuser = Rig::new(&source);
    let owner = Rig::new(&Db::at(source.url().replace("//postgres", "//app")));
    superuser.run(&["init", "--schema", "shop"]).exits(1).says(&["no schema shop"]);
    let init = superuser.ok(&["init", "--schema", r#""Shop""#]);
    owner.ok(&["init", "--slot", "one", "--schema", r#""Shop""#]).says(&["only today's tables"]);
    let all = ["init", "--slot", "all_of_them", "--all-tables"];
    owner.ok(&all).says(&["only today's tables", "superuser"]);

    source.sql(r#"SET ROLE app; CREATE TABLE "Shop".later (id int PRIMARY KEY)"#);
    assert_eq!(tables("one"), ["Shop.first"]);
    owner.ok(&all).prints(&[r#"Added "Shop".later"#]);
    assert_eq!(tables("all_of_them"), ["Shop.first", "Shop.later", "other.first"]);
    if left_out_before(15, &source) {
        init.says(&["only today's tables", "PostgreSQL 14"]);
        return assert_eq!(tables("walstep"), ["Shop.first"]);
    }
    init.says(&["refuses UPDATE and DELETE"]);
    superuser.ok(&["init", "--schema", "other"]).prints(&["Added all tables of the schema other"]);
    superuser.ok(&["init", "--schema", "other"]).prints(&["Kept the publication"]);
    assert_eq!(tables("walstep"), ["Shop.first", "Shop.later", "other.first"]);
    superuser.run(&["init", "--remove-table", "other.first"]).exits(1).says(&["schema other"]);

    source
        .sql("ALTER SCHEMA other RENAME TO old; CREATE SCHEMA other; CREATE TABLE other.first ()");
    superuser.run(&["run", "--once"]).exits(1).says(&["other.first was swapped"]);
}
