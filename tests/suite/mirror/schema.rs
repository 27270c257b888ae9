//! What a mirror brings at first, and how it follows the source's schema afterwards.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::Pair;
use crate::support::{Db, PgBouncer, wait_for};

const ALL: &str = "ALL TABLES";
const ROLES: &str = r#"CREATE ROLE app; CREATE ROLE "re; ports""#;

const STORE: &str = r#"
    CREATE EXTENSION citext;
    CREATE SCHEMA "odd; name";
    CREATE TYPE state AS ENUM ('open', 'paid');
    CREATE DOMAIN amount AS numeric CHECK (VALUE >= 0);
    CREATE TABLE buyers (id serial PRIMARY KEY, email citext NOT NULL UNIQUE, name varchar(20));
    CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        buyer int REFERENCES buyers ON DELETE CASCADE, state state DEFAULT 'open', net amount,
        gross numeric GENERATED ALWAYS AS (net * 2) STORED, touched int DEFAULT 0) WITH (fillfactor = 80);
    CREATE INDEX open_orders ON orders (buyer) WHERE state = 'open';
    CREATE TABLE "odd; name"."a ""log""" (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
    CREATE TABLE log_1 PARTITION OF "odd; name"."a ""log""" FOR VALUES FROM (0) TO (10);
    CREATE INDEX ON "odd; name"."a ""log""" (note);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
-- TOC entry 1 (class 1259 OID 1)
        BEGIN NEW.touched = NEW.touched + 1; RETURN NEW; END $$;
    CREATE TRIGGER touch BEFORE INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE VIEW names AS SELECT id, name FROM buyers GROUP BY id;
    CREATE MATERIALIZED VIEW takings AS SELECT sum(net) FROM orders;
    COMMENT ON COLUMN buyers.email IS 'it''s; unique';
    ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON orders TO app USING (buyer = 1);
    ALTER TABLE buyers OWNER TO app;
    GRANT SELECT, UPDATE (state) ON orders TO "re; ports";
    REVOKE ALL ON FUNCTION touch FROM PUBLIC;
    INSERT INTO buyers (email) VALUES ('a'), ('b');
    INSERT INTO orders (buyer, net) VALUES (1, 10), (2, 20);
    INSERT INTO log_1 VALUES (1, 'first')"#;

const ITEMS: &str =
    "CREATE TABLE items (id int PRIMARY KEY, name text NOT NULL, size int CHECK (size > 0));
    CREATE UNIQUE INDEX one_name ON items (name);
    INSERT INTO items VALUES (1, 'still', 1), (2, 'moving', 2)";

#[test]
fn a_mirror_gets_the_whole_schema_and_follows_migrations_in_place() {
    let pair = Pair::new(&format!("{ROLES}; {STORE}"), ALL);
    pair.target.sql(ROLES);
    pair.follows(&[]);
    pair.without_resync(&["buyers", "orders", "log_1"], || {
        pair.follows(&[
            "ALTER TABLE orders ADD note text NOT NULL DEFAULT '', ADD CHECK (net < 1000), RESET (fillfactor)",
            "CREATE TYPE tier AS ENUM ('gold'); ALTER TABLE buyers ADD tier tier, ALTER name SET DEFAULT 'x'",
            "CREATE TABLE refunds (id serial PRIMARY KEY, of bigint REFERENCES orders, why text UNIQUE)",
            "INSERT INTO orders (buyer, net) VALUES (2, 5); INSERT INTO refunds (of) VALUES (3)",
            r#"CREATE TABLE log_2 PARTITION OF "odd; name"."a ""log""" FOR VALUES FROM (10) TO (20)"#,
            "INSERT INTO log_2 VALUES (11, 'second'); ALTER INDEX open_orders RENAME TO unpaid",
            "DROP VIEW names; ALTER TABLE buyers ALTER name TYPE text; CREATE VIEW names AS SELECT name FROM buyers",
            r#"REVOKE SELECT ON orders FROM "re; ports"; GRANT SELECT ON refunds TO app"#,
        ]);
        pair.follows(&[
            "ALTER TABLE refunds RENAME TO returns; ALTER TABLE returns DROP CONSTRAINT refunds_why_key",
            "ALTER INDEX refunds_pkey RENAME TO returns_pkey; ALTER SEQUENCE refunds_id_seq RENAME TO returns_id_seq",
            "ALTER TABLE buyers DROP tier, ALTER email DROP NOT NULL; DROP TYPE tier",
            "ALTER TABLE orders ALTER buyer SET NOT NULL, ALTER state DROP DEFAULT; DROP POLICY own ON orders",
            "CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'",
            "COMMENT ON COLUMN buyers.email IS NULL; ALTER DOMAIN amount SET DEFAULT 1",
        ]);
        pair.follows(&["INSERT INTO returns (of) VALUES (1)", "DROP TABLE returns; DELETE FROM buyers WHERE id = 2"]);
    });
    assert_eq!(pair.target.value("SELECT count(*) FROM walstep.tables"), "3");
}

#[test]
fn no_rule_refuses_a_row_that_the_source_took() {
    let pair = Pair::new(ITEMS, ALL);
    pair.follows(&[]);
    pair.without_resync(&["items"], || {
        // The rules go and come back, so the catalog never shows them missing.
        pair.follows(&[
            "DROP INDEX one_name; ALTER TABLE items DROP CONSTRAINT items_size_check",
            "INSERT INTO items VALUES (3, 'still', -1)",
            "ALTER TABLE items ALTER name DROP NOT NULL; INSERT INTO items VALUES (4, NULL, NULL)",
            "DELETE FROM items WHERE id > 2",
            "CREATE UNIQUE INDEX one_name ON items (name)",
            "ALTER TABLE items ADD CHECK (size > 0), ALTER name SET NOT NULL",
        ]);
        // These rules are newer than rows that break them.
        pair.follows(&[
            "INSERT INTO items VALUES (5, 'five', NULL), (6, 'six', 2)",
            "UPDATE items SET size = id WHERE id > 2",
            "ALTER TABLE items ALTER size SET NOT NULL, ADD UNIQUE (size)",
        ]);
    });
}

#[ignore = "runs in make test-long"]
#[test]
fn a_table_that_cannot_be_altered_to_match_is_made_anew_and_resynced() {
    let schema = format!(
        "{ITEMS}; CREATE VIEW sizes AS SELECT size FROM items;
         CREATE TABLE notes (id int PRIMARY KEY, item int REFERENCES items); INSERT INTO notes VALUES (1, 1);
         CREATE TYPE pair AS (a int); CREATE TABLE pairs (id int PRIMARY KEY, value pair);
         INSERT INTO pairs VALUES (1, ROW(1));
         CREATE TABLE log (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (10);
         CREATE TABLE log_2 PARTITION OF log FOR VALUES FROM (10) TO (20); INSERT INTO log VALUES (1), (11)"
    );
    let pair = Pair::new(&schema, ALL);
    pair.follows(&[]);
    pair.without_resync(&["notes"], || {
        pair.follows(&[
            "ALTER TABLE items ADD twice int GENERATED ALWAYS AS (size * 2) STORED, ADD last text",
            "ALTER TYPE pair ADD ATTRIBUTE b text; INSERT INTO pairs VALUES (2, ROW(2, 'b'))",
            "ALTER TABLE log DETACH PARTITION log_1",
        ]);
        pair.follows(&[
            "ALTER TABLE log ATTACH PARTITION log_1 FOR VALUES FROM (0) TO (10); DROP TABLE log_2",
        ]);
    });
}

#[ignore = "runs in make test-long"]
#[test]
fn functions_that_rely_on_the_search_path_are_no_obstacle() {
    let schema = "CREATE FUNCTION helper(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower($1)';
        CREATE FUNCTION inlined(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT helper($1)';
        CREATE FUNCTION called(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN helper($1); END';
        CREATE TABLE t (id int PRIMARY KEY, a text CHECK (inlined(a) <> ''), class regclass,
            b text GENERATED ALWAYS AS (inlined(a)) STORED);
        INSERT INTO t VALUES (1, 'A', 't'); CREATE STATISTICS folded ON (inlined(a)) FROM t";
    let pair = Pair::new(schema, ALL);
    // From 17 on, Postgres itself builds an index under an empty path.
    if pair.source.version() < 17 {
        pair.source.sql("CREATE INDEX ON t (inlined(a)); CREATE INDEX ON t (called(a))");
    }
    for db in [&pair.source, &pair.target] {
        db.sql("ALTER DATABASE postgres SET search_path = public, other");
    }
    pair.rig.ok(&["doctor"]);
    pair.follows(&[]);
    pair.follows(&[
        "ALTER TABLE t ADD CHECK (called(a) <> ''); INSERT INTO t VALUES (2, 'B', 't')",
        "CREATE TABLE child (id int PRIMARY KEY REFERENCES t); INSERT INTO child VALUES (1)",
    ]);
    pair.rig.ok(&["snapshot", "--table", "t"]);
    pair.rig.ok(&["verify"]);
    pair.rig.ok(&["cutover"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn an_extension_that_moves_and_a_partitions_trigger_that_is_switched_are_followed() {
    let schema = "CREATE EXTENSION citext;
        CREATE TABLE t (id int PRIMARY KEY, email citext) PARTITION BY RANGE (id);
        CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'a');
        CREATE TRIGGER g BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()";
    let pair = Pair::new(schema, ALL);
    pair.follows(&[]);
    pair.follows(&["ALTER TABLE rest DISABLE TRIGGER g"]);
    pair.follows(&["ALTER TABLE rest ENABLE TRIGGER g"]);
    pair.follows(&[
        r#"CREATE SCHEMA "SCHEMA"; ALTER EXTENSION citext SET SCHEMA "SCHEMA""#,
        r#"CREATE TABLE later (email "SCHEMA".citext PRIMARY KEY); INSERT INTO later VALUES ('b')"#,
    ]);
    pair.follows(&[
        r#"ALTER SCHEMA "SCHEMA" RENAME TO extensions"#,
        "INSERT INTO t VALUES (2, 'c')",
    ]);
}

#[test]
fn a_running_mirror_follows_a_quiet_table_and_keeps_what_a_user_added() {
    let pair = Pair::new(ITEMS, ALL);
    let has = |name: &str| format!("SELECT to_regclass('{name}') IS NOT NULL");
    let run = pair.rig.start(&["run"]);
    pair.target.wait_until(&has("one_name"));
    pair.target.sql("CREATE INDEX mine ON items (size); CREATE TABLE my_own (id int)");
    pair.source.sql("DROP INDEX one_name; CREATE INDEX later ON items (size, name); CREATE TABLE empty (id int PRIMARY KEY)");
    pair.target.wait_until(&has("later"));
    pair.target.wait_until(&has("empty_pkey"));
    wait_for("the index goes", || pair.target.value(&has("one_name")) == "f");
    run.stop();
    pair.target.sql("DROP INDEX mine; DROP TABLE my_own");
    pair.assert_same_schema();
}

#[ignore = "runs in make test-long"]
#[test]
fn a_mirror_says_what_it_needs_and_logs_in_as_walstep_does() {
    let schema = format!(
        "CREATE EXTENSION file_fdw; CREATE ROLE app; {ITEMS}; GRANT SELECT ON items TO app"
    );
    let mut pair = Pair::new(&schema, ALL);

    pair.rig.set_env("PATH", pair.rig.path(""));
    pair.rig.run(&["run", "--once"]).exits(1).says(&["needs pg_dump on PATH", "Install"]);
    let old = pair.rig.write("pg_dump", "#!/bin/sh\necho 'pg_dump (PostgreSQL) 13.9'\n");
    fs::set_permissions(old, fs::Permissions::from_mode(0o755)).unwrap();
    pair.rig.run(&["doctor"]).exits(1).prints(&["PATH has pg_dump (PostgreSQL) 13.9"]);
    assert_eq!(pair.target.value("SELECT to_regclass('items') IS NULL"), "t");

    pair.rig = pair.rig.with_programs_of(&pair.source);
    if let Some(pooler) = PgBouncer::in_front_of(&pair.target, &[]) {
        let through_it = ["run", "--once", "--sink", &pooler.url("postgres")];
        pair.rig.run(&through_it).exits(1).says(&["behind a pooler", "own address"]);
    }

    // The role has a password and is no superuser, so the extension is beyond it.
    pair.target.each(&[
        "CREATE ROLE keeper LOGIN PASSWORD 'hunter2'",
        "CREATE DATABASE shop OWNER keeper",
    ]);
    pair.target.prepend_hba("host all keeper 127.0.0.1/32 scram-sha-256");
    let url = format!("postgres://keeper:hunter2@127.0.0.1:{}/shop", pair.target.port());
    pair.rig.set_env("WALSTEP_SINK", &url);
    pair.catch_up().says(&["cannot follow the extension file_fdw"]).hides(&["hunter2"]);
    pair.rig.ok(&["doctor"]).prints(&["cannot follow the extension file_fdw"]);
    pair.rig.run(&["status"]).exits(1).prints(&["cannot follow the extension file_fdw"]);
    assert_eq!(Db::at(url).digest("items"), pair.source.digest("items"));
    pair.rig
        .run(&["cutover"])
        .exits(1)
        .prints(&["lacks the extension file_fdw: permission denied"]);
    Db::at(pair.target.server.url("shop")).sql("CREATE EXTENSION file_fdw");
    pair.catch_up();
    pair.rig.ok(&["doctor"]).hides(&["file_fdw"]);
    pair.rig.run(&["status"]).exits(1).prints(&["cannot follow the role app"]);
    pair.rig.run(&["cutover"]).exits(1).prints(&["has no role app"]);
    pair.target.sql("CREATE ROLE app");
    pair.source.sql("CREATE ROLE keeper; GRANT SELECT ON items TO keeper");
    pair.catch_up();
    pair.rig.ok(&["status"]);
    pair.rig.ok(&["cutover"]);
}

#[test]
fn the_stored_records_of_a_mirror_and_of_a_cutover_are_read() {
    let schema = "CREATE TYPE mood AS ENUM ('old'); CREATE TABLE t (id int PRIMARY KEY, mood mood);
        INSERT INTO t VALUES (1, 'old')";
    let pair = Pair::new(schema, ALL);
    pair.catch_up();
    let stream = pair.target.value("SELECT stream FROM walstep.streams");
    let record = include_str!("../../fixtures/v2/mirror.sql")
        .replace("7000000000000000001/walstep/postgres", &stream)
        .replace("16386", &pair.source.value("SELECT oid FROM pg_enum"))
        .replace("16384", &pair.source.value("SELECT enumtypid FROM pg_enum"));
    pair.target.sql(&format!(
        "DROP TABLE walstep.types, walstep.objects, walstep.mirror; {record}
         CREATE INDEX former ON t (mood)"
    ));
    // With no record, the index would stay as the user's own, and the rename would cause a resync.
    pair.without_resync(&["t"], || {
        pair.follows(&["ALTER TYPE mood RENAME VALUE 'old' TO 'new'"]);
    });
    pair.target.sql(include_str!("../../fixtures/v2/cutover.sql"));
    pair.rig.run(&["run", "--once"]).exits(1).says(&["cutover` at 2026-01-02 03:04:05"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_name_may_pass_to_another_kind_of_object_and_values_that_name_objects_stay_right() {
    let schema = "CREATE MATERIALIZED VIEW m AS SELECT 1; CREATE VIEW v AS SELECT 1; CREATE TYPE s AS ENUM ();
        CREATE DOMAIN d AS text; CREATE TABLE n (id int PRIMARY KEY, d d); INSERT INTO n VALUES (1, 'a');
        CREATE TABLE u (id int PRIMARY KEY); CREATE FUNCTION g(u) RETURNS int RETURN 1;
        CREATE AGGREGATE tally(*) (sfunc = int8inc, stype = int8, initcond = '0');
        CREATE TEXT SEARCH CONFIGURATION words (COPY = english);
        CREATE TABLE texts (id int PRIMARY KEY, language regconfig); INSERT INTO texts VALUES (1, 'words');
        CREATE TYPE text_in AS (languages regconfig[]); CREATE TABLE nested (id int PRIMARY KEY, v text_in);
        INSERT INTO nested VALUES (1, ROW('{words}'));
        CREATE TYPE spot AS (x int, y int); CREATE TYPE stretch AS RANGE (subtype = spot);
        CREATE TABLE walks (id int PRIMARY KEY, along stretch_multirange);
        INSERT INTO walks VALUES (1, stretch_multirange(stretch((1, 2), (3, 4))));
        CREATE ROLE a; CREATE ROLE b; GRANT SELECT ON u TO a WITH GRANT OPTION; GRANT INSERT ON u TO b;
        SET ROLE a; GRANT SELECT ON u TO b; RESET ROLE";
    let pair = Pair::new(schema, ALL);
    pair.target.sql("CREATE ROLE a; CREATE ROLE b");
    pair.catch_up();
    pair.source.each(&[
        "DROP MATERIALIZED VIEW m; CREATE TABLE m (id int PRIMARY KEY); INSERT INTO m VALUES (1)",
        "DROP TYPE s; CREATE TABLE s (id int PRIMARY KEY); DROP AGGREGATE tally(*)",
        "ALTER DOMAIN d RENAME TO old; CREATE TYPE d AS ENUM ('a'); ALTER TABLE n ALTER d TYPE d USING d::text::d",
        "DROP DOMAIN old; DROP VIEW v; ALTER TABLE u RENAME TO u2; DROP FUNCTION g; CREATE TABLE v (id int PRIMARY KEY)",
        "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR word WITH simple",
        "ALTER TYPE spot DROP ATTRIBUTE y",
    ]);
    pair.catch_up();
    pair.assert_same_rows();
    pair.rig.ok(&["cutover"]);
}
