//! What the copy asks of its target, and what it refuses before it writes anything.

use super::Pair;
use crate::support::{Pg, Rig, SHOP};

const STOCKED: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";

fn as_role(pair: &mut Pair, role: &str) {
    pair.rig.set_env("WALSTEP_SINK", pair.target.url().replace("postgres@", &format!("{role}@")));
}

#[test]
fn a_role_that_only_owns_the_database_can_keep_a_copy() {
    let mut pair = Pair::new(STOCKED, &["t"]);
    pair.target.sql("CREATE ROLE keeper LOGIN; ALTER DATABASE postgres OWNER TO keeper");
    as_role(&mut pair, "keeper");
    pair.follows(&[], &["t"]);
    pair.applies(&["INSERT INTO t VALUES (2)", "UPDATE t SET id = -id"], &["t"]);
    pair.follows(&["TRUNCATE t", "INSERT INTO t VALUES (3)", "ALTER TABLE t ADD n int"], &["t"]);
    pair.rig.ok(&["verify"]);
}

#[test]
fn a_role_that_cannot_create_is_told_the_grant() {
    let mut pair = Pair::new(STOCKED, &["t"]);
    pair.target.sql("CREATE ROLE keeper LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    as_role(&mut pair, "keeper");
    let grants = "GRANT CREATE ON DATABASE postgres TO keeper; \
                  GRANT USAGE, CREATE ON SCHEMA public TO keeper;";
    pair.rig.run(&["doctor"]).exits(1).prints(&[grants]);
    pair.rig.run(&["run", "--once"]).exits(1).says(&[grants]).hides(&["--skip"]);
    pair.target.sql(grants);
    pair.rig.ok(&["doctor"]).prints(&["warn  the last run", "may not create"]);
    pair.follows(&[], &["t"]);
}

#[test]
fn foreign_keys_need_a_grant_which_is_named_before_anything_is_written() {
    let schema = "CREATE TABLE parent (id int PRIMARY KEY);
                  CREATE TABLE child (id int PRIMARY KEY REFERENCES parent ON DELETE CASCADE)";
    let rows = "INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1), (2)";
    let mut pair = Pair::new(&format!("{schema}; {rows}"), &["parent", "child"]);
    pair.target.sql("CREATE ROLE keeper LOGIN; ALTER DATABASE postgres OWNER TO keeper");
    pair.target.sql(&format!("SET ROLE keeper; {schema}"));
    as_role(&mut pair, "keeper");

    let refused = pair.rig.run(&["run", "--once"]).exits(1).says(&["session_replication_role"]);
    assert_eq!(pair.target.value("SELECT count(*) FROM parent"), "0");
    let grant = match pair.target.version() {
        ..15 => "ALTER ROLE keeper SUPERUSER",
        _ => "GRANT SET ON PARAMETER session_replication_role TO keeper",
    };
    assert!(refused.stderr.replace('"', "").contains(grant), "{}", refused.stderr);
    pair.target.sql(grant);
    pair.catch_up();
    pair.applies(&["DELETE FROM parent WHERE id = 1"], &["parent", "child"]);
}

#[test]
fn a_target_that_is_the_source_under_another_name_is_refused() {
    let source = Pg::start();
    let rig = Rig::follow(&source, STOCKED, &["t"]);
    let sink = source.url().replace("127.0.0.1", "localhost");
    for command in [&["run", "--once"][..], &["snapshot", "--table", "t"], &["verify"]] {
        rig.run(&[command, &["--sink", &sink]].concat()).exits(1).says(&["source"]);
    }
    assert_eq!(source.value("SELECT id, to_regnamespace('walstep') FROM t"), "1|");
}

#[test]
fn a_clone_of_the_source_is_not_the_source() {
    let source = Pg::start();
    source.sql(STOCKED);
    let clone = source.base_backup(&[], Default::default());
    let pair = Pair::of(source, clone, "", &["t"]);
    pair.rig.ok(&["snapshot", "--table", "t"]);
    pair.applies(&["INSERT INTO t VALUES (2)"], &["t"]);
}

#[test]
fn a_publication_that_lacks_an_operation_is_refused() {
    let pair = Pair::loaded(STOCKED, &["t"]);
    let all = ["insert", "update", "delete", "truncate"];
    for lacking in all {
        let others = all.into_iter().filter(|it| *it != lacking).collect::<Vec<_>>().join(", ");
        pair.source.sql(&format!("ALTER PUBLICATION walstep SET (publish = '{others}')"));
        pair.rig.run(&["run", "--once"]).exits(1).says(&["publication", lacking]);
    }
}

#[test]
fn rows_that_it_did_not_load_are_replaced_only_where_snapshot_names_their_table() {
    let pair = Pair::new(STOCKED, &["t"]);
    pair.target.sql(&STOCKED.replace("(1)", "(99)"));
    for command in [&["run", "--once"][..], &["snapshot"], &["verify"], &["run", "--once"]] {
        pair.rig.run(command).exits(1).says(&["did not load", "`walstep verify --repair`"]);
        assert_eq!(pair.target.value("TABLE t"), "99", "{command:?}");
    }
    pair.rig.ok(&["snapshot", "--table", "t"]);
    pair.applies(&["INSERT INTO t VALUES (2)"], &["t"]);
}

#[test]
fn an_empty_table_is_filled_as_it_stands() {
    let pair = Pair::new(&format!("{SHOP}; INSERT INTO purchases VALUES (1, 2)"), &["purchases"]);
    let columns = "seen text NOT NULL DEFAULT 'here', created_at timestamptz, buyer text,
                   price numeric, quantity bigint, product_id text, id bigint PRIMARY KEY";
    pair.target.sql(&format!("CREATE TABLE purchases ({columns})"));
    pair.catch_up();
    pair.applies(&["INSERT INTO purchases VALUES (2, 3)", "UPDATE purchases SET id = -id"], &[]);
    assert_eq!(
        pair.target
            .rows("SELECT seen, id, product_id, pg_typeof(product_id) FROM purchases ORDER BY 2"),
        ["here|-2|3|text", "here|-1|2|text"]
    );
}

#[test]
fn a_type_that_the_target_lacks_gets_the_pg_dump_line() {
    let kind = "CREATE TYPE mood AS (how text)";
    let schema = format!("{kind}; CREATE TABLE t (id int PRIMARY KEY, m mood)");
    let pair = Pair::new(&schema, &["t"]);
    pair.rig.run(&["run", "--once"]).exits(1).says(&["mood", "pg_dump --schema-only"]);
    pair.target.sql(kind);
    pair.follows(&["INSERT INTO t VALUES (1, '(ok)')"], &["t"]);

    let new_part = "ALTER TYPE mood ADD ATTRIBUTE why text";
    pair.source.each(&[new_part, "UPDATE t SET m = '(glad,sun)'"]);
    pair.rig.run(&["run", "--once"]).exits(1).says(&["glad"]);
    pair.target.sql(new_part);
    pair.follows(&[], &["t"]);
    pair.applies(&["UPDATE t SET m = '(sad,rain)'"], &["t"]);
}

#[test]
fn a_table_that_was_dropped_from_the_copy_is_loaded_again() {
    let pair = Pair::loaded(STOCKED, &["t"]);
    pair.target.sql("DROP TABLE t");
    pair.follows(&["INSERT INTO t VALUES (2)"], &["t"]);
    pair.target.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY)");
    pair.follows(&["INSERT INTO t VALUES (3)"], &["t"]);
}

#[test]
fn settings_that_would_leave_rows_out_are_refused() {
    let pair = Pair::new(STOCKED, &["t"]);
    for [flag, value] in [["--when", "true"], ["--dead-letter", "dead"]] {
        pair.rig.run(&["run", "--once", flag, value]).exits(2).says(&[flag]);
    }
    assert_eq!(pair.target.value("SELECT to_regclass('t')"), "");
}

#[test]
fn a_truncate_neither_trips_over_deferred_checks_nor_hastens_them() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED);
                  ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2);
                  CREATE TABLE other (id int PRIMARY KEY)";
    let mut pair = Pair::new(schema, &["t", "other"]);
    pair.target.sql("CREATE ROLE keeper LOGIN; ALTER DATABASE postgres OWNER TO keeper");
    as_role(&mut pair, "keeper");
    pair.catch_up();
    let changes = [
        "UPDATE t SET id = id + 1",
        "TRUNCATE t",
        "INSERT INTO t VALUES (1), (1); TRUNCATE other; DELETE FROM t WHERE ctid = '(0,1)'",
    ];
    pair.applies(&changes, &["t"]);
}

#[test]
fn a_table_that_is_dropped_on_both_sides_holds_up_no_backlog() {
    let pair = Pair::loaded(&format!("{STOCKED}; CREATE TABLE old (LIKE t)"), &["t"]);
    pair.source.sql("ALTER PUBLICATION walstep ADD TABLE old");
    pair.catch_up();
    pair.target.sql("DROP TABLE old");
    pair.applies(&["INSERT INTO old VALUES (1); UPDATE t SET id = 2", "DROP TABLE old"], &["t"]);
}

#[test]
fn an_empty_partitioned_table_may_be_analyzed() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id);
                  CREATE TABLE rest PARTITION OF t DEFAULT";
    let pair = Pair::with_own_schema(schema, "", &["t"]);
    pair.target.sql("ANALYZE t");
    pair.applies(&["INSERT INTO t VALUES (1)"], &["t"]);
}

#[ignore = "runs in make test-long"]
#[test]
fn slow_triggers_do_not_add_up_to_a_hang() {
    let pair = Pair::loaded(STOCKED, &["t"]);
    pair.target.sql(
        "CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN PERFORM pg_sleep(0.04); RETURN NEW; END $$;
         CREATE TRIGGER nap BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION nap();
         ALTER TABLE t ENABLE REPLICA TRIGGER nap",
    );
    pair.source.sql("INSERT INTO t SELECT generate_series(2, 200)");
    pair.rig.ok(&["run", "--once", "--timeout", "400ms"]);
    pair.assert_equal(&["t"]);
}

#[test]
fn many_tables_are_loaded_in_several_transactions() {
    let pair = Pair::new(STOCKED, &["t"]);
    pair.source.sql(
        "DO $$ BEGIN FOR n IN 1..300 LOOP
             EXECUTE format('CREATE TABLE t%s AS TABLE t', n);
             EXECUTE format('ALTER PUBLICATION walstep ADD TABLE t%s', n);
         END LOOP; END $$",
    );
    pair.follows(&[], &["t", "t1", "t99", "t300"]);
    assert_eq!(pair.target.value("SELECT count(DISTINCT xmin::text) FROM walstep.tables"), "2");
}

#[test]
fn a_repair_makes_an_unlogged_table_only_for_a_role_that_may_not_make_a_temporary_one() {
    let mut pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)",
        &["t"],
    );
    pair.target.sql("CREATE ROLE keeper LOGIN; GRANT CREATE ON DATABASE postgres TO keeper; GRANT ALL ON SCHEMA public TO keeper");
    as_role(&mut pair, "keeper");
    pair.catch_up();
    pair.target.sql(
        "ALTER TABLE t ADD own text; UPDATE t SET own = 'kept';
         CREATE TABLE made (persistence text); GRANT ALL ON made TO keeper;
         CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO public.made SELECT relpersistence FROM pg_class WHERE relname ~ '^(old|new)_rows_';
         END $$;
         CREATE EVENT TRIGGER note ON ddl_command_end EXECUTE FUNCTION note()",
    );
    for (rights, persistence) in
        [("", "t"), ("REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC", "u")]
    {
        pair.target.sql(&format!("TRUNCATE made; UPDATE t SET n = 0; {rights}"));
        pair.rig.ok(&["verify", "--repair"]);
        assert_eq!(pair.target.value("SELECT n || own FROM t"), "1kept");
        assert_eq!(pair.target.rows("SELECT DISTINCT persistence FROM made"), [persistence]);
    }
}
