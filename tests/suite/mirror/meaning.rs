//! A mirror means on its server what the source means on its own, or the cutover says why not.

use super::Pair;
use crate::support::oldest_and_newest;

const ALL: &str = "ALL TABLES";

#[test]
fn names_operators_constants_and_settings_keep_their_meaning_on_the_newest_postgres() {
    let Some([old, new]) = oldest_and_newest() else { return };
    let schema = "CREATE EXTENSION citext VERSION '1.5'; CREATE ROLE app;
        CREATE TABLE system_user (id serial PRIMARY KEY, system_user text, json_value json NOT NULL);
        INSERT INTO system_user VALUES (DEFAULT, NULL, '1'), (DEFAULT, 'backup', '2');
        ALTER TABLE system_user ENABLE ROW LEVEL SECURITY; GRANT SELECT ON system_user TO app;
        CREATE POLICY people ON system_user USING (system_user IS NULL);
        CREATE FUNCTION f(json) RETURNS int RETURN 1; REVOKE ALL ON FUNCTION f FROM PUBLIC;
        CREATE TABLE a (email citext PRIMARY KEY, state varchar CHECK (state IN ('x', 'y')));
        CREATE TABLE b (email citext PRIMARY KEY CHECK (email IS DISTINCT FROM 'ROOT'));
        INSERT INTO a VALUES ('Ann'); INSERT INTO b VALUES ('ann');
        CREATE VIEW both_ AS SELECT count(*) FROM a JOIN b USING (email);
        ALTER SEQUENCE system_user_id_seq MINVALUE -9 RESTART -9;
        ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo';
        ALTER DATABASE postgres SET search_path = 'odd, name', public;
        ALTER ROLE app IN DATABASE postgres SET work_mem = '1024MB';
        REVOKE CONNECT ON DATABASE postgres FROM PUBLIC; GRANT CONNECT ON DATABASE postgres TO app";
    let pair = Pair::of(old, new, schema, ALL);
    pair.target.sql("CREATE ROLE app");
    pair.catch_up();
    // Only the target can tell that this is not the source's view in other words.
    pair.target.sql("SET search_path = ''; CREATE OR REPLACE VIEW public.both_ AS SELECT count(*) FROM public.a JOIN public.b USING (email)");
    pair.source.sql("ALTER DATABASE postgres SET default_transaction_read_only = on");
    pair.rig.ok(&["cutover"]).hides(&["note"]);
    for query in [
        "SET ROLE app; SELECT id FROM \"system_user\"",
        "SELECT has_function_privilege('app', 'f(json)', 'EXECUTE'), has_database_privilege('public', 'postgres', 'CONNECT')",
        "TABLE both_; SHOW TimeZone; SHOW search_path",
        "SELECT setconfig FROM pg_db_role_setting WHERE setrole <> 0",
        "SELECT extversion FROM pg_extension WHERE extname = 'citext'",
    ] {
        assert_eq!(pair.target.rows(query), pair.source.rows(query), "{query}");
    }
    assert_eq!(
        pair.target.value("INSERT INTO \"system_user\" VALUES (DEFAULT, 'x', '3') RETURNING id"),
        "-9"
    );
    assert!(pair.target.session().try_rows("INSERT INTO b VALUES ('root')").is_err());
}

#[ignore = "runs in make test-long"]
#[test]
fn a_cutover_fails_with_the_statement_for_each_role_or_setting_that_would_behave_otherwise() {
    let schema = "CREATE ROLE app; CREATE ROLE web LOGIN IN ROLE app; ALTER ROLE web SET app.key = 'hunter2';
        CREATE TABLE t (id int PRIMARY KEY); GRANT SELECT ON t TO app; ALTER DATABASE postgres OWNER TO app;
        CREATE SCHEMA cron; CREATE TABLE cron.job (jobid int PRIMARY KEY, active bool); INSERT INTO cron.job VALUES (1, true);
        CREATE ROLE mover LOGIN REPLICATION IN ROLE pg_read_all_data;
        CREATE FOREIGN DATA WRAPPER elsewhere; CREATE SERVER crm FOREIGN DATA WRAPPER elsewhere;
        CREATE USER MAPPING FOR app SERVER crm OPTIONS (password 'hunter2')";
    let pair = Pair::new(schema, ALL);
    pair.target.each(&[
        "CREATE ROLE app BYPASSRLS; CREATE ROLE web LOGIN IN ROLE pg_read_all_data",
        "ALTER ROLE postgres SET TimeZone = 'UTC'",
        "ALTER DATABASE postgres SET DateStyle = 'German'",
        "ALTER DATABASE postgres SET default_transaction_read_only = on",
    ]);
    pair.rig.ok(&["doctor"]).prints(&["pg_cron jobs", "NOBYPASSRLS"]);
    let blind = pair.source.url().replace("postgres@", "mover@");
    let checklist =
        pair.rig.run(&["cutover", "--source", &blind]).exits(1).hides(&["hunter2"]).prints(&[
            "lacks the user mapping FOR app SERVER crm",
            "DateStyle is ISO, MDY at the source",
            "defaults to read-only",
            "hides the target's TimeZone",
            r#"ALTER DATABASE "postgres" OWNER TO "app";"#,
            r#"REVOKE "pg_read_all_data" FROM "web";"#,
            r#"GRANT "app" TO "web"; ALTER ROLE "web" SET app.key TO …;"#,
        ]);
    let mut target = pair.target.session();
    target.sql("SET default_transaction_read_only = off");
    for (_, statements) in checklist.stdout.lines().filter_map(|line| line.split_once(", run: ")) {
        target.sql(&statements.replace('…', "'hunter2'"));
    }
    pair.rig.ok(&["cutover"]).prints(&["1 pg_cron job"]);
    assert_eq!(pair.target.value("SELECT umoptions FROM pg_user_mappings"), "{password=hunter2}");
}

#[ignore = "runs in make test-long"]
#[test]
fn a_setting_of_walsteps_role_stands_in_the_way_only_if_another_role_gets_the_servers_value() {
    let zone = "ALTER ROLE postgres SET TimeZone = 'Asia/Tokyo'";
    let schema = format!("{zone}; CREATE ROLE web LOGIN; CREATE TABLE t (id int PRIMARY KEY)");
    let pair = Pair::new(&format!("{schema}; GRANT SELECT ON t TO web"), ALL);
    pair.target.each(&[zone, "CREATE ROLE web LOGIN"]);
    pair.rig.run(&["cutover"]).exits(1).prints(&["sets TimeZone at the source"]);
    pair.source.sql("REVOKE SELECT ON t FROM web");
    pair.rig.ok(&["cutover"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_granted_membership_is_noticed_and_a_drop_spares_the_users_own_namesake() {
    let schema = "CREATE ROLE app; CREATE FUNCTION g(int) RETURNS int RETURN 1;
        CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t OWNER TO app";
    let mut pair = Pair::new(schema, ALL);
    pair.target.sql(
        "CREATE ROLE app; CREATE ROLE mover LOGIN; ALTER DATABASE postgres OWNER TO mover;
         GRANT CREATE ON SCHEMA public TO app; SET ROLE mover; CREATE FUNCTION g(text) RETURNS int RETURN 2",
    );
    pair.rig.set_env("WALSTEP_SINK", pair.target.url().replace("postgres@", "mover@"));
    pair.catch_up();
    pair.target.sql("GRANT app TO mover");
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT tableowner FROM pg_tables WHERE tablename = 't'"), "app");

    for migration in ["DROP FUNCTION g", "CREATE INDEX ON t (id)"] {
        pair.source.sql(migration);
        pair.catch_up();
    }
    let left = "SELECT oid::regprocedure FROM pg_proc WHERE proname = 'g'";
    assert_eq!(pair.target.rows(left), ["g(text)"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_mirror_needs_no_flag_and_no_fingerprint_and_names_a_table_that_pg_dump_leaves_out() {
    let schema = "CREATE EXTENSION tcn; CREATE TABLE t (id int PRIMARY KEY, v int, note text);
        CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE p_now PARTITION OF p FOR VALUES FROM (0) TO (9); INSERT INTO p VALUES (1), (2)";
    let mut pair = Pair::new(schema, ALL);
    pair.catch_up();
    pair.rig.unset_env("WALSTEP_MIRROR");
    pair.without_resync(&["p"], || {
        pair.follows(&[
            "ALTER TABLE t DROP v; ALTER TABLE t SET (toast.autovacuum_enabled = false)",
            "ALTER TABLE p_now RENAME TO p_old; CREATE TABLE p_now (id int PRIMARY KEY); INSERT INTO p_now VALUES (7)",
        ]);
    });
    pair.follows(&["ALTER TABLE p DETACH PARTITION p_old"]);
    let queue = "CREATE TABLE queue (id int PRIMARY KEY); ALTER EXTENSION tcn ADD TABLE queue";
    pair.source.each(&[queue, "INSERT INTO queue VALUES (1)"]);
    pair.rig.run(&["run", "--once"]).exits(1).says(&["public.queue belongs to an extension"]);
    pair.target.sql(queue);
    pair.follows(&[]);
    pair.source.sql("CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int)");
    pair.catch_up();
    // No fingerprint covers this catalog, which stands for whatever else one may miss.
    pair.source.sql("UPDATE pg_aggregate SET agginitval = '5' WHERE aggfnoid = 'total'::regproc");
    pair.rig.ok(&["cutover"]);
    pair.assert_same_schema();
}
