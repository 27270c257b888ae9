//! A mirror shows no role more than the source does, writes to no other database, and drops nothing
//! that the source has.

use super::Pair;
use crate::support::{Db, wait_for};

const ALL: &str = "ALL TABLES";

/// What `anon` gets for a query: its rows, or nothing if it is refused.
fn as_anon(db: &Db, query: &str) -> Vec<String> {
    db.session().try_rows(&format!("SET ROLE anon; {query}")).unwrap_or_default()
}

#[test]
fn at_no_commit_can_a_role_read_more_in_the_mirror_or_gain_walsteps_rights() {
    let defaults = "CREATE ROLE anon; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon";
    let schema = format!(
        "{defaults}; CREATE ROLE lowly;
         CREATE TABLE users (id int PRIMARY KEY); ALTER TABLE users ENABLE ROW LEVEL SECURITY;
         CREATE POLICY few ON users USING (id < 9); CREATE POLICY fewer ON users AS RESTRICTIVE USING (id = 1);
         CREATE TABLE ledger (id int PRIMARY KEY); REVOKE ALL ON ledger FROM anon;
         CREATE TABLE later (id int PRIMARY KEY);
         INSERT INTO users VALUES (1), (2); INSERT INTO ledger VALUES (2);
         CREATE VIEW everyone AS TABLE users; ALTER VIEW everyone OWNER TO lowly;
         CREATE FUNCTION who() RETURNS name SECURITY DEFINER RETURN current_user; ALTER FUNCTION who OWNER TO lowly"
    );
    let pair = Pair::new(&schema, ALL);
    pair.target.sql(defaults);
    pair.target.sql(
        "CREATE SCHEMA watch; CREATE TABLE watch.leaks (name text);
         CREATE FUNCTION watch.look() RETURNS trigger LANGUAGE plpgsql AS $$
         DECLARE name text; shown bool;
         BEGIN
             FOREACH name IN ARRAY '{users,ledger,later,everyone}'::text[] LOOP
                 BEGIN
                     SET LOCAL ROLE anon; SET LOCAL row_security = on;
                     EXECUTE format('SELECT bool_or(id = 2) FROM public.%I', name) INTO shown;
                     RAISE 'undo the settings';
                 EXCEPTION WHEN raise_exception THEN INSERT INTO watch.leaks SELECT name WHERE shown;
                           WHEN insufficient_privilege OR undefined_table THEN NULL;
                 END;
             END LOOP;
             RETURN NULL;
         END $$",
    );
    let mut lock = pair.source.session();
    // No load can start while this is open, so the record exists before any row does.
    lock.sql("BEGIN; SELECT pg_current_xact_id()");
    let first = pair.rig.start(&["run", "--once"]);
    pair.target.wait_until("SELECT to_regclass('walstep.mirror') IS NOT NULL");
    // Each transaction that brings rows also updates one of these, and so looks as `anon` at its commit.
    for table in ["walstep.streams", "walstep.tables"] {
        pair.target.sql(&format!(
            "CREATE CONSTRAINT TRIGGER look AFTER UPDATE ON {table} INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION watch.look(); ALTER TABLE {table} ENABLE ALWAYS TRIGGER look"
        ));
    }
    lock.sql("COMMIT");
    first.wait().exits(0);
    pair.source.sql("REVOKE ALL ON later FROM anon; INSERT INTO later VALUES (2)");
    pair.catch_up();
    assert_eq!(pair.target.value("TABLE watch.leaks"), "");
    assert_eq!(as_anon(&pair.target, "TABLE users"), ["1"]);
    assert_eq!(as_anon(&pair.target, "SELECT who(), to_regclass('everyone')"), ["anon|"]);

    pair.target.sql("CREATE ROLE lowly");
    pair.catch_up();
    assert_eq!(as_anon(&pair.target, "SELECT who()"), ["lowly"]);
    pair.target.sql("GRANT SELECT ON ledger TO anon; UPDATE walstep.streams SET lsn = lsn");
    assert_eq!(pair.target.value("TABLE watch.leaks"), "ledger", "the watch is blind");
}

#[ignore = "runs in make test-long"]
#[test]
fn nothing_is_read_or_written_through_a_foreign_partition_until_the_cutover_attaches_it() {
    let mut pair = Pair::new("CREATE TABLE sales (id int, note text) PARTITION BY RANGE (id)", ALL);
    let archive = pair.source.create_database("archive");
    archive.sql("CREATE TABLE old (id int, note text); INSERT INTO old VALUES (1, 'kept')");
    let written = archive.value("SELECT xmin FROM old");
    pair.source.sql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER cold FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', dbname 'archive');
         CREATE USER MAPPING FOR postgres SERVER cold OPTIONS (user 'postgres');
         ALTER TABLE sales REPLICA IDENTITY FULL, ADD CHECK (id > 0);
         CREATE TABLE recent PARTITION OF sales FOR VALUES FROM (100) TO (200); ALTER TABLE recent REPLICA IDENTITY FULL;
         CREATE FOREIGN TABLE old PARTITION OF sales FOR VALUES FROM (0) TO (100) SERVER cold;
         INSERT INTO sales VALUES (100, 'a'); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM sales",
        pair.source.port()
    ));
    pair.catch_up();
    pair.source.each(&[
        "INSERT INTO sales VALUES (101); TRUNCATE recent",
        "INSERT INTO sales VALUES (102), (103)",
    ]);
    pair.catch_up();
    pair.source.sql("DELETE FROM recent WHERE id = 103");
    pair.rig.ok(&["cutover"]);
    assert_eq!(pair.target.value("SELECT id FROM sales ORDER BY 1; TABLE total"), "1\n102\n2");
    assert_eq!(archive.value("SELECT xmin FROM old"), written);

    // A plain copy refuses a table of the user's own that has such a partition.
    pair.target.sql("DROP SCHEMA walstep CASCADE; TRUNCATE recent");
    pair.rig.unset_env("WALSTEP_MIRROR");
    pair.rig
        .run(&["run", "--once"])
        .exits(1)
        .says(&["ALTER TABLE public.sales DETACH PARTITION public.old"]);
}

#[test]
fn a_dump_that_is_cut_short_drops_nothing_and_no_dump_outlives_walstep() {
    let mut pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY); CREATE VIEW v AS TABLE t", ALL);
    pair.catch_up();
    let objects = "SELECT 't'::regclass::oid, 'v'::regclass::oid";
    let before = pair.target.value(objects);
    pair.source.sql("CREATE TABLE later (id int PRIMARY KEY)");

    let on_source = format!("[ \"$PGPORT\" = {} ] &&", pair.source.port());
    pair.wrap_pg_dump(&format!("{on_source} \"$real\" \"$@\" | head -c 500 && exit"));
    let mut run = pair.rig.start(&["run"]);
    run.wait_for_log("pg_dump's output is cut short");
    run.stop();

    if cfg!(target_os = "linux") {
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'";
        pair.source.each(&[
            "ALTER SYSTEM SET client_connection_check_interval = 50",
            "SELECT pg_reload_conf()",
        ]);
        pair.wrap_pg_dump(&format!(
            "{on_source} exec \"${{real%/*}}/psql\" -c 'SELECT pg_sleep(600)'"
        ));
        let run = pair.rig.start(&["run"]);
        pair.source.wait_until(&format!("SELECT ({waiting}) = 1"));
        wait_for("status lists the table that waits for the dump", || {
            pair.rig.run(&["status"]).stdout.contains("public.later: waiting for its load to start")
        });
        run.kill();
        pair.source.wait_until(&format!("SELECT ({waiting}) = 0"));
        // With no `run`, this takes the stream, and does not stay for the other table.
        pair.rig.ok(&["verify", "--table", "t", "--timeout", "500ms"]).prints(&["1 table equal"]);
    }

    // To pg_dump, the disk is full. A helper keeps its output open for as long as walstep runs.
    pair.wrap_pg_dump("trap '' XFSZ; ulimit -f 0; while kill -0 $PPID 2>&-; do sleep 1; done &");
    pair.follows(&[]);
    assert_eq!(pair.target.value(objects), before);
}

#[test]
fn a_plain_copy_takes_no_foreign_table_or_view_for_its_table() {
    let mut pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", ALL);
    pair.rig.unset_env("WALSTEP_MIRROR");
    pair.target.sql("CREATE TABLE mine AS SELECT 7 AS id; CREATE VIEW t AS TABLE mine");
    pair.rig.run(&["snapshot", "--table", "t"]).exits(1).says(&["public.t is a view there"]);
    assert_eq!(pair.target.value("TABLE mine"), "7");
}
