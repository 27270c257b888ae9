//! Work on a mirror's schema holds up no other table, reads no more than it must, and never spins.

use super::Pair;

const ALL: &str = "ALL TABLES";
const TWO: &str = "CREATE TABLE slow (id int PRIMARY KEY); CREATE TABLE quick (id int PRIMARY KEY);
    INSERT INTO slow VALUES (1)";

#[test]
fn a_table_whose_index_is_being_built_is_left_behind_and_the_others_go_on() {
    // An index on this function is built only while nobody holds the advisory lock.
    let gate = "CREATE FUNCTION gate(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1; END'";
    let pair = Pair::new(&format!("{TWO}; {gate}"), ALL);
    pair.catch_up();
    let mut holder = pair.target.session();
    holder.sql("SELECT pg_advisory_lock(1)");
    let run = pair.rig.start(&["run", "--sink-timeout", "60s"]);
    pair.source.sql("CREATE INDEX gated ON slow (gate(id))");
    pair.target.wait_until(
        "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted",
    );
    pair.source.each(&[
        "INSERT INTO slow VALUES (2); INSERT INTO quick VALUES (2)",
        "INSERT INTO quick VALUES (3)",
    ]);
    pair.target.wait_until("SELECT count(*) = 2 FROM quick");
    assert_eq!(pair.target.value("SELECT to_regclass('gated'), count(*) FROM slow"), "|1");
    drop(holder);
    pair.target.wait_until("SELECT count(*) = 2 AND to_regclass('gated') IS NOT NULL FROM slow");
    run.stop().hides(&["needs a resync", "WARN"]);
}

#[test]
fn a_new_column_costs_no_dump_and_no_read_of_another_table() {
    let mut pair = Pair::new(TWO, ALL);
    pair.catch_up();
    pair.wrap_pg_dump(r#"echo "$1" >>"$HOME/dumps""#);
    let run = pair.rig.start(&["run"]);
    pair.source.sql("INSERT INTO quick VALUES (1)");
    pair.target.wait_until("SELECT count(*) = 1 FROM quick");
    // From 16 on, Postgres itself locks every table to list a publication's.
    let mut holder = pair.source.session();
    if pair.source.version() < 16 {
        holder.sql("BEGIN; LOCK quick");
    }
    pair.source.sql("ALTER TABLE slow ADD note text NOT NULL DEFAULT 'x' CHECK (note <> '')");
    pair.target
        .wait_until("SELECT count(*) = 1 FROM pg_constraint WHERE conname = 'slow_note_check'");
    drop(holder);
    run.stop();
    pair.follows(&[]);
    assert!(!pair.rig.read("dumps").contains("--schema-only"), "{}", pair.rig.read("dumps"));
}

#[ignore = "runs in make test-long"]
#[test]
fn a_table_that_needs_a_resync_after_each_resync_is_a_stop_that_names_it() {
    let pair = Pair::new(TWO, ALL);
    pair.catch_up();
    pair.target.sql(
        "ALTER TABLE slow ADD mine int; CREATE SCHEMA meddler;
         CREATE FUNCTION meddler.add() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN ALTER TABLE public.slow ADD IF NOT EXISTS mine int; RETURN NULL; END';
         CREATE TRIGGER meddle AFTER UPDATE ON walstep.tables FOR EACH ROW WHEN (NEW.state = 'loaded')
             EXECUTE FUNCTION meddler.add();
         ALTER TABLE walstep.tables ENABLE ALWAYS TRIGGER meddle",
    );
    let fix = "walstep init --remove-table public.slow";
    pair.rig.run(&["run", "--once"]).exits(1).says(&["public.slow has been resynced 5 times", fix]);
}

#[test]
fn doctor_says_before_the_first_load_that_the_role_may_not_turn_triggers_off() {
    let pair =
        Pair::new(&format!("{TWO}; ALTER TABLE quick ADD FOREIGN KEY (id) REFERENCES slow"), ALL);
    pair.target.each(&["CREATE ROLE keeper LOGIN", "CREATE DATABASE shop OWNER keeper"]);
    let url = pair.target.server.url("shop").replace("postgres@", "keeper@");
    pair.rig.run(&["doctor", "--sink", &url]).exits(1).prints(&["session_replication_role"]);
}
