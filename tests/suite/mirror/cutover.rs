//! `cutover`: what it does, what it will not pass, and that nothing writes afterwards.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::Pair;
use crate::support::left_out_before;

/// The check is one that Postgres prints in other words once it has been restored.
const SHOP: &str = "
    CREATE TABLE orders (id serial PRIMARY KEY, net int, state varchar(5) CHECK (state IN ('open', 'paid')));
    CREATE SEQUENCE countdown INCREMENT -1; CREATE SEQUENCE ahead; CREATE SEQUENCE unused START 7;
    CREATE MATERIALIZED VIEW z_takings AS SELECT sum(net) FROM orders;
    CREATE MATERIALIZED VIEW a_doubled AS SELECT sum * 2 AS sum FROM z_takings;
    ALTER TABLE orders ALTER net SET (n_distinct = 5); CREATE VIEW all_orders AS TABLE orders;
    INSERT INTO orders (net) VALUES (10)";

#[test]
fn after_a_cutover_the_application_can_move_and_walstep_writes_no_more() {
    let pair = Pair::new(SHOP, "ALL TABLES");
    pair.catch_up();
    pair.source.sql(
        "INSERT INTO orders (net) VALUES (5); SELECT setval('countdown', -3), setval('ahead', 3)",
    );
    pair.target.sql("SELECT setval('ahead', 100)");
    let mut connected = pair.target.session();
    let schema = pair.dump(&pair.source);

    pair.rig.ok(&["cutover"]).prints(&["4 sequences", "2 materialized views", "can move"]);
    let next =
        "SELECT nextval('countdown'), nextval('ahead'), nextval('unused'), sum FROM a_doubled";
    assert_eq!(pair.target.value(next), "-4|101|7|30");
    assert_eq!(pair.target.value("INSERT INTO orders (net) VALUES (1) RETURNING id"), "3");
    assert_eq!(pair.dump(&pair.source), schema);
    assert_eq!(pair.source.value("SELECT last_value, sum FROM ahead, z_takings"), "3|");
    assert_ne!(pair.dump(&pair.target), schema, "the check was to print differently");
    pair.rig.ok(&["cutover"]).prints(&["already"]);

    pair.source.sql("TRUNCATE orders");
    for command in [&["run"][..], &["run", "--once"], &["snapshot"], &["verify"]] {
        pair.rig.run(command).exits(1).says(&["walstep cutover", "walstep drop"]);
    }
    pair.rig.run(&["cutover"]).exits(1).prints(&["written to since"]);
    assert_eq!(pair.target.value("SELECT count(*), nextval('orders_id_seq') FROM orders"), "3|4");
    // So is an earlier release refused, and a process that was connected all along.
    assert!(pair.target.number("SELECT min(format) FROM walstep.streams") > 2);
    assert!(connected.try_rows("UPDATE walstep.streams SET lsn = lsn").is_err());
}

#[ignore = "runs in make test-long"]
#[test]
fn a_cutover_lists_what_stands_in_its_way_and_passes_once_that_is_mended() {
    let rest = "CREATE TABLE private (id int); CREATE UNLOGGED TABLE cache (id int)";
    let rows = "INSERT INTO private VALUES (1); INSERT INTO cache VALUES (2); SELECT lo_from_bytea(77, 'x')";
    let mut pair = Pair::new(&format!("{SHOP}; {rest}; {rows}"), "TABLE orders");
    pair.catch_up();

    let mut open = pair.source.session();
    open.sql("BEGIN; UPDATE orders SET net = 11");
    pair.rig.run(&["cutover"]).exits(1).prints(&["writes still arrive", "write transaction open"]);
    open.sql("COMMIT");
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stopped.load(Ordering::Relaxed) {
                open.sql("UPDATE orders SET net = net + 1");
                thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        let done = pair.rig.run(&["cutover"]);
        stopped.store(true, Ordering::Relaxed);
        done.exits(1).prints(&["writes still arrive"]);
    });

    pair.catch_up();
    pair.target.sql("UPDATE orders SET net = 0; CREATE INDEX mine ON orders (net)");
    let checklist = pair.rig.run(&["cutover"]).exits(1).prints(&[
        "walstep verify --repair --table public.orders",
        "public.private is not published: 1 row in the source, 0 in the mirror",
        "public.cache is unlogged",
        "large objects",
        "only the mirror has the index public.mine",
    ]);
    pair.rig.ok(&["verify", "--repair", "--table", "orders"]);
    pair.target.sql("DROP INDEX mine");
    for line in checklist.stdout.lines().filter(|line| line.trim().starts_with("to copy")) {
        let command = line.split_once(": ").unwrap().1;
        pair.rig.start_program("/bin/sh", &["-c", command], |_| {}).wait().exits(0);
    }
    let mistyped = pair.target.create_database("mistyped");
    pair.rig.run(&["cutover", "--sink", mistyped.url()]).exits(2).says(&["another sink"]);
    pair.rig.unset_env("WALSTEP_MIRROR");
    pair.rig.run(&["cutover", "--sink", mistyped.url()]).exits(2).says(&["--mirror"]);
    pair.rig.ok(&["cutover"]);
}

#[test]
fn a_cutover_finds_the_rows_and_columns_that_a_publication_leaves_out() {
    let schema = "CREATE TABLE few (id int PRIMARY KEY); INSERT INTO few VALUES (1), (2);
        CREATE TABLE narrow (id int PRIMARY KEY, secret text NOT NULL); INSERT INTO narrow VALUES (1, 's')";
    let pair = Pair::new(schema, "TABLE few");
    if left_out_before(15, &pair.source) {
        return;
    }
    pair.source.sql("ALTER PUBLICATION walstep SET TABLE few WHERE (id = 1), narrow (id)");
    pair.rig.run(&["cutover", "--check"]).exits(1).prints(&["cannot be compared under writes"]);
    pair.rig.run(&["cutover"]).exits(1).prints(&[
        "public.few has a row filter: 2 rows in the source, 1 in the mirror",
        "public.narrow has a column list: the values differ",
    ]);
}

#[ignore = "runs in make test-long"]
#[test]
fn what_a_mirror_computes_or_routes_by_itself_ends_as_on_the_source() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
        CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'a');
        CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN $1 * 2;
        CREATE TABLE g (id int PRIMARY KEY, note text, n int GENERATED ALWAYS AS (f(id)) STORED);
        CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.note = NEW.note || '!'; RETURN NEW; END $$;
        CREATE TRIGGER shout BEFORE INSERT ON g FOR EACH ROW EXECUTE FUNCTION shout();
        ALTER TABLE g ENABLE ALWAYS TRIGGER shout";
    let pair = Pair::new(schema, "ALL TABLES");
    pair.catch_up();
    pair.source.each(&[
        "DELETE FROM rest; CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (9); INSERT INTO t VALUES (1, 'b')",
        "INSERT INTO g VALUES (1, 'c')",
    ]);
    pair.catch_up();
    pair.assert_same_rows();
    pair.target.sql(
        "CREATE OR REPLACE FUNCTION f(int) RETURNS int IMMUTABLE RETURN 0; UPDATE g SET id = id",
    );
    pair.rig.run(&["cutover"]).exits(1).prints(&["verify --repair --table public.g"]);
    pair.rig.ok(&["verify", "--repair", "--table", "public.g"]);
    pair.rig.ok(&["cutover"]);
    pair.assert_same_schema();
}

#[test]
fn views_and_checks_get_the_applications_time_zone_and_row_security() {
    let zone = "CREATE ROLE app; ALTER DATABASE postgres SET timezone = 'America/New_York'";
    let schema = "SET timezone = 'America/New_York';
        CREATE TABLE t (id int PRIMARY KEY, at timestamptz, day date CHECK (at::date = day));
        INSERT INTO t SELECT n, '2024-01-01 23:30', '2024-01-01' FROM generate_series(1, 2) n;
        ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON t USING (id = 1); GRANT SELECT ON t TO app;
        CREATE MATERIALIZED VIEW daily AS SELECT at::date, count(*) FROM t GROUP BY 1;
        ALTER MATERIALIZED VIEW daily OWNER TO app";
    let pair = Pair::new(&format!("{zone}; {schema}"), "ALL TABLES");
    pair.target.sql(zone);
    pair.catch_up();
    pair.rig.ok(&["cutover"]).hides(&["note"]);
    assert_eq!(pair.target.value("TABLE daily"), "2024-01-01|1");
}

#[test]
fn no_event_trigger_fires_for_walsteps_own_statements() {
    let audit = "CREATE TABLE audit (id serial PRIMARY KEY);
        CREATE TABLE orders (id int PRIMARY KEY); CREATE MATERIALIZED VIEW ids AS TABLE orders;
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit DEFAULT VALUES; END';
        CREATE EVENT TRIGGER usual ON ddl_command_end EXECUTE FUNCTION note();
        CREATE EVENT TRIGGER always ON ddl_command_end EXECUTE FUNCTION note();
        ALTER EVENT TRIGGER always ENABLE ALWAYS";
    let pair = Pair::new(audit, "ALL TABLES");
    pair.catch_up();
    pair.source.sql("ALTER TABLE orders ADD note text");
    pair.catch_up();
    pair.rig.ok(&["cutover"]);
    pair.assert_same_rows();
    pair.assert_same_schema();
}
