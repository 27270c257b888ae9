//! The copy agrees with what surrounds it: a pooler, a role's settings, the user's own functions.

use super::Pair;
use crate::support::PgBouncer;

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'a')";

#[test]
fn no_setting_and_no_prepared_statement_is_left_in_a_pool() {
    const SESSION: &str = "SELECT name, setting FROM pg_settings WHERE source = 'session'
                             AND name <> 'application_name'
                           UNION ALL SELECT name, statement FROM pg_prepared_statements";
    let mut pair = Pair::new(T, &["t"]);
    let one_session = [("default_pool_size", "1")];
    let Some(pooler) = PgBouncer::in_front_of(&pair.target, &one_session) else { return };
    pair.rig.set_env("WALSTEP_SINK", pooler.url("postgres"));
    let mut neighbour = pooler.session("postgres");
    let before = neighbour.rows(SESSION);
    let backend = neighbour.value("SELECT pg_backend_pid()");

    let running = pair.rig.start(&["run"]);
    for id in 2..5 {
        pair.source.sql(&format!("INSERT INTO t VALUES ({id}); UPDATE t SET a = '{id}'"));
        pair.target.wait_until(&format!("SELECT bool_and(a = '{id}') FROM t"));
        assert_eq!(neighbour.rows(SESSION), before);
    }
    pair.source.sql("INSERT INTO t SELECT generate_series(10, 999)");
    pair.target.wait_until("SELECT count(*) > 900 FROM t");
    running.stop();
    pair.rig.ok(&["verify"]);
    pair.rig.ok(&["doctor"]);
    assert_eq!(neighbour.rows(SESSION), before);
    assert_eq!(neighbour.value("SELECT pg_backend_pid()"), backend, "the session was replaced");

    // A failure amid a transaction leaves nothing either.
    pair.target.sql("DELETE FROM t WHERE id = 1");
    pair.source.sql("UPDATE t SET a = 'x'");
    pair.rig.run(&["run", "--once"]).exits(1).says(&["not there"]);
    assert_eq!(neighbour.rows(SESSION), before);
}

#[test]
fn a_read_only_default_and_functions_that_rely_on_the_search_path_are_no_obstacle() {
    let pair = Pair::new(T, &["t"]);
    pair.target.sql(
        "CREATE SCHEMA app; CREATE TABLE app.seen (id int);
         CREATE FUNCTION app.helper(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT $1';
         CREATE FUNCTION app.fold(text) RETURNS text IMMUTABLE LANGUAGE plpgsql
             AS 'BEGIN RETURN helper($1); END';
         CREATE FUNCTION app.note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NULL; END';
         CREATE TABLE t (id int PRIMARY KEY, a text CHECK (app.fold(a) <> ''));
         CREATE INDEX ON t (app.fold(a));
         CREATE CONSTRAINT TRIGGER note AFTER INSERT ON t INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION app.note();
         ALTER TABLE t ENABLE REPLICA TRIGGER note;
         ALTER DATABASE postgres SET search_path = app, public",
    );
    let mut writer = pair.source.session();
    for db in [&pair.source, &pair.target] {
        db.sql("ALTER ROLE postgres SET default_transaction_read_only = on");
    }
    pair.follows(&[], &["t"]);
    writer.sql("INSERT INTO t VALUES (2, 'b'); UPDATE t SET a = 'c'");
    pair.applies(&[], &["t"]);
    assert_eq!(pair.target.rows("TABLE seen"), ["1", "2"]);
}

#[test]
fn a_key_may_be_a_domain_over_an_enum() {
    let schema = "CREATE TYPE size AS ENUM ('s', 'm', 'l'); CREATE DOMAIN stocked AS size;
                  CREATE DOMAIN sold AS stocked; CREATE TABLE t (id sold PRIMARY KEY, n int)";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES ('s', 0), ('m', 0)", &["t"]);
    let changes = ["UPDATE t SET n = 1", "UPDATE t SET id = 'l' WHERE id::size = 's'"];
    pair.applies(&changes, &["t"]);
    pair.applies(&["DELETE FROM t WHERE id::size = 'm'"], &["t"]);
}

#[test]
fn an_outage_behind_a_pooler_is_waited_out_and_its_refusal_needs_a_person() {
    let mut pair = Pair::loaded(T, &["t"]);
    let hasty = [("server_login_retry", "0.1"), ("query_wait_timeout", "0.2")];
    let Some(pooler) = PgBouncer::in_front_of(&pair.target, &hasty) else { return };
    pair.rig.set_env("WALSTEP_SINK", pooler.url("postgres"));
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; LOCK t IN SHARE MODE");
    pair.source.sql("INSERT INTO t VALUES (2)");
    let mut running = pair.rig.start(&["run"]);
    pair.target.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted");
    pair.target.crash();
    running.wait_for_log("SQLSTATE 08P01");
    running.stop();
    pair.rig.run(&["run", "--once", "--retry-for", "1s"]).exits(75);

    pair.target.restart();
    pair.applies(&[], &["t"]);
    let refused = pooler.url("postgres") + "?options=-cwork_mem%3D1MB";
    pair.rig.run(&["run", "--once", "--sink", &refused]).exits(1).says(&["startup parameter"]);
}
