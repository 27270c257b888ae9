//! Applying changes: the result is that of the source, whatever the keys, types and constraints.

use super::Pair;
use crate::support::samples::{ODD_SETTINGS, Samples};
use crate::support::{Db, Pg, Rig, Rng, SHOP};

#[test]
fn stock_that_goes_5_then_4_ends_at_4() {
    let schema = "CREATE TABLE products (id int PRIMARY KEY, stock int);
                  INSERT INTO products VALUES (1, 6)";
    let pair = Pair::loaded(schema, &["products"]);
    assert_eq!(pair.target.value("TABLE products"), "1|6");
    pair.applies(&["UPDATE products SET stock = 5", "UPDATE products SET stock = 4"], &[]);
    assert_eq!(pair.target.value("TABLE products"), "1|4");
}

#[ignore = "runs in make test-long"]
#[test]
fn every_type_is_loaded_matched_and_applied_whatever_the_two_servers_settings() {
    let (source, target) = (Pg::with(&ODD_SETTINGS), Pg::with(&ODD_SETTINGS));
    let (samples, mut rng) = (Samples::for_server(&source), Rng::from_env(4));
    samples.create_types(&source);
    samples.create_types(&target);
    samples.create_tables(&source);
    samples.insert(&source, &mut rng, 7);
    let pair = Pair::of(source, target, "CREATE PUBLICATION walstep FOR ALL TABLES", &[]);
    let tables: Vec<_> = samples.tables().map(|(table, _)| table).collect();
    let tables: Vec<_> = tables.iter().map(String::as_str).collect();
    pair.follows(&[], &tables);
    // Many small tables are loaded by INSERT, and a few by COPY, unless they hold rows.
    pair.target.sql(&format!("TRUNCATE {}", tables.join(", ")));
    for few in tables.chunks(10) {
        let flags = few.iter().flat_map(|table| ["--table", table]);
        pair.rig.ok(&Vec::from_iter(["snapshot"].into_iter().chain(flags)));
    }
    pair.assert_equal(&tables);

    samples.insert(&pair.source, &mut rng, 7);
    let change = |t| format!("UPDATE {t} SET n = n + 1; DELETE FROM {t} WHERE n % 3 = 0;");
    pair.applies(&[&tables.iter().map(change).collect::<String>()], &tables);
    pair.rig.ok(&["verify"]);
}

#[test]
fn changes_to_one_key_take_effect_in_their_order() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, seat int UNIQUE)";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES (1, 1), (2, 2)", &["t"]);
    pair.applies(
        &[
            "UPDATE t SET id = 0 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2;
             UPDATE t SET id = 2 WHERE id = 0",
            "UPDATE t SET seat = 0 WHERE seat = 1; UPDATE t SET seat = 1 WHERE seat = 2;
             UPDATE t SET seat = 2 WHERE seat = 0",
            "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 1); DELETE FROM t WHERE id = 1",
            "INSERT INTO t SELECT n, n FROM generate_series(10, 500) n",
            // Each row takes the seat, or the key, that the one before it has just left.
            "DO $$ BEGIN FOR n IN REVERSE 500..10 LOOP
                 UPDATE t SET seat = n + 1 WHERE id = n; END LOOP; END $$",
            "DO $$ BEGIN FOR n IN REVERSE 500..10 LOOP
                 UPDATE t SET id = n + 1 WHERE id = n; END LOOP; END $$",
        ],
        &["t"],
    );
}

#[test]
fn keys_that_are_equal_but_written_differently_are_one_row() {
    let schema = "CREATE TABLE t (id numeric PRIMARY KEY, n int); INSERT INTO t VALUES (1.0, 0)";
    let pair = Pair::loaded(schema, &["t"]);
    let changes = ["UPDATE t SET n = 1", "UPDATE t SET id = 1.00, n = 2", "UPDATE t SET n = 3"];
    pair.applies(&changes, &["t"]);
}

#[test]
fn a_key_whose_equality_comes_from_an_extension_is_matched() {
    let schema = "CREATE EXTENSION ltree; CREATE EXTENSION citext;
                  CREATE TABLE t (path ltree, name citext, n int, PRIMARY KEY (path, name))";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES ('a.b', 'Ab', 0)", &["t"]);
    pair.applies(&["UPDATE t SET n = 1", "UPDATE t SET name = 'AB'"], &["t"]);
    pair.applies(&["DELETE FROM t"], &["t"]);
}

#[test]
fn a_large_value_that_was_not_resent_is_kept() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n int, a text, b text);
                  ALTER TABLE t ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL;
                  CREATE TABLE whole (LIKE t INCLUDING STORAGE);
                  ALTER TABLE whole REPLICA IDENTITY FULL";
    let pair = Pair::loaded(schema, &["t", "whole"]);
    for table in ["t", "whole"] {
        let changes = [
            "INSERT INTO @ SELECT n, 0, repeat('a', 9000), repeat('b', 9000)
             FROM generate_series(1, 3) n",
            "UPDATE @ SET n = 1",
            "UPDATE @ SET a = repeat('c', 9000) WHERE id < 3",
            "UPDATE @ SET b = NULL WHERE id = 2",
            "UPDATE @ SET id = id + 10",
            "UPDATE @ SET n = 2",
        ];
        let changes = changes.map(|change| change.replace('@', table));
        pair.applies(&changes.each_ref().map(String::as_str), &[table]);
    }
}

#[test]
fn with_no_key_exactly_one_row_with_exactly_those_values_is_touched() {
    // In each column, the values are equal by `=` or by `IS NULL`, and yet differ.
    let schema = "CREATE TYPE pair AS (a int, b int);
        CREATE TABLE t (n numeric, f float8, i interval, b box, p pair, c bpchar, j json);
        ALTER TABLE t REPLICA IDENTITY FULL";
    let rows = "INSERT INTO t (n) VALUES (1.0), (1.00), (NULL), (NULL), (NULL);
        INSERT INTO t (f) VALUES ('0'), ('-0'); INSERT INTO t (i) VALUES ('1 day'), ('24 hours');
        INSERT INTO t (b) VALUES ('0,0,1,1'), ('5,5,6,6'); INSERT INTO t (p) VALUES ('(,)');
        INSERT INTO t (c) VALUES ('a'), ('a '); INSERT INTO t (j) VALUES ('{}'), ('{}'), ('{ }')";
    let pair = Pair::with_own_schema(schema, rows, &["t"]);
    pair.applies(
        &[
            "DELETE FROM t WHERE n::text = '1.00' OR f::text = '-0' OR i::text = '24:00:00'
                 OR b ~= '5,5,6,6' OR p::text = '(,)' OR octet_length(c) = 2",
            "UPDATE t SET n = 7 WHERE ctid = (SELECT min(ctid) FROM t WHERE j::text = '{}')",
            "DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t WHERE t::text = '(,,,,,,)')",
        ],
        &["t"],
    );
}

#[test]
fn with_no_key_a_row_of_another_partition_is_not_touched() {
    let schema = "CREATE TABLE t (n int) PARTITION BY LIST (n);
                  CREATE TABLE one PARTITION OF t FOR VALUES IN (1);
                  CREATE TABLE rest PARTITION OF t DEFAULT;
                  ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE one REPLICA IDENTITY FULL;
                  ALTER TABLE rest REPLICA IDENTITY FULL";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES (1), (1), (2), (3)", &["t"]);
    pair.applies(&["DELETE FROM t WHERE n = 2", "UPDATE t SET n = 4 WHERE n = 3"], &["t"]);
    pair.applies(&["UPDATE t SET n = 1 WHERE n = 4"], &["t", "one"]);
    pair.follows(&["TRUNCATE t", "INSERT INTO t VALUES (5)"], &["t"]);
}

#[test]
fn a_change_to_a_parent_does_not_reach_its_children() {
    let schema = "CREATE TABLE parent (id int PRIMARY KEY, n int);
                  CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)";
    let rows = "INSERT INTO parent VALUES (1, 0), (2, 0); INSERT INTO child TABLE parent";
    let pair = Pair::with_own_schema(schema, rows, &["parent", "child"]);
    let tables = ["parent", "child"];
    pair.applies(
        &["UPDATE ONLY parent SET n = 1", "DELETE FROM ONLY parent WHERE id = 2"],
        &tables,
    );
    pair.rig.ok(&["snapshot", "--table", "parent"]);
    pair.rig.ok(&["verify"]);
    pair.follows(&["TRUNCATE ONLY parent"], &tables);
}

#[test]
fn identity_and_generated_columns_follow_and_sequences_do_not() {
    let schema = "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, a int,
                      twice int GENERATED ALWAYS AS (a * 2) STORED);
                  CREATE TABLE bare (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY)";
    let rows = "INSERT INTO t (a) VALUES (1), (2); INSERT INTO bare DEFAULT VALUES";
    let pair = Pair::with_own_schema(schema, rows, &["t", "bare"]);
    pair.applies(&["INSERT INTO t (a) VALUES (3)", "UPDATE t SET a = a + 10"], &["t"]);
    let renumber = ["UPDATE t SET id = DEFAULT WHERE id = 1", "UPDATE bare SET id = DEFAULT"];
    pair.applies(&renumber, &["t", "bare"]);
    assert_eq!(pair.target.value("SELECT is_called FROM t_id_seq"), "f");
    pair.follows(&["ALTER TABLE t ALTER twice DROP EXPRESSION", "UPDATE t SET twice = 0"], &["t"]);
}

#[test]
fn triggers_and_cascades_do_not_fire_a_second_time() {
    let schema = "CREATE TABLE parent (id int PRIMARY KEY);
        CREATE TABLE child (id int PRIMARY KEY,
            parent int REFERENCES parent ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE TABLE audit (op text); ALTER TABLE audit REPLICA IDENTITY FULL;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.audit VALUES (TG_OP); RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON child
            FOR EACH ROW EXECUTE FUNCTION note()";
    let rows = "INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1, 1), (2, 2)";
    let tables = ["audit", "child", "parent"];
    let pair = Pair::with_own_schema(schema, rows, &tables);
    pair.applies(
        &["UPDATE parent SET id = 3 WHERE id = 2", "DELETE FROM parent WHERE id = 1"],
        &tables,
    );
    // Resyncing a table that another refers to neither fails nor empties the other.
    pair.rig.ok(&["snapshot", "--table", "parent"]);
    pair.assert_equal(&tables);
    pair.follows(&["TRUNCATE parent CASCADE", "INSERT INTO parent VALUES (9)"], &tables);
}

#[test]
fn a_truncate_is_not_stopped_by_a_foreign_key_from_a_table_that_is_not_copied() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE private (id int REFERENCES t)";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES (1)", &["t"]);
    pair.target.sql("INSERT INTO private VALUES (1)");
    pair.applies(&["TRUNCATE t CASCADE", "INSERT INTO t VALUES (2)"], &["t"]);
    assert_eq!(pair.target.value("TABLE private"), "1");
}

#[test]
fn a_deferred_constraint_stays_deferred() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, seat int UNIQUE DEFERRABLE)";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES (1, 1), (2, 2)", &["t"]);
    pair.applies(&["UPDATE t SET seat = 3 - seat"], &["t"]);
}

#[test]
fn a_deferrable_primary_key_may_be_taken_twice_within_a_transaction() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, note text);
                  ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a'), (2, 'b')";
    Pair::loaded(schema, &["t"]).applies(&["UPDATE t SET id = id + 1"], &["t"]);
}

#[test]
fn an_identity_index_finds_the_row_where_the_primary_key_changes() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE);
                  ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key;
                  INSERT INTO t VALUES (1, 'a'), (2, 'b')";
    let changes = ["UPDATE t SET id = id + 10", "UPDATE t SET code = 'c' WHERE id = 11"];
    let pair = Pair::loaded(schema, &["t"]);
    pair.applies(&changes, &["t"]);
    pair.applies(&["DELETE FROM t WHERE id = 12"], &["t"]);
}

#[test]
fn odd_names_and_a_table_with_no_columns_are_copied() {
    let odd = r#""My ""Shop"""."it's $1 %s \""#;
    let schema = format!(
        r#"CREATE SCHEMA "My ""Shop"""; CREATE TABLE {odd} ("select" int PRIMARY KEY, "a""$2" text);
           CREATE TABLE vacant (); ALTER TABLE vacant REPLICA IDENTITY FULL;
           INSERT INTO {odd} VALUES (1, '\.'); INSERT INTO vacant SELECT FROM generate_series(1, 2)"#
    );
    let pair = Pair::loaded(&schema, &[odd, "vacant"]);
    let changes = format!(
        r#"INSERT INTO {odd} VALUES (2, '\N'), (3, ''); UPDATE {odd} SET "select" = -"select";
           DELETE FROM {odd} WHERE "select" = -3;
           INSERT INTO vacant SELECT FROM generate_series(1, 50);
           DELETE FROM vacant WHERE ctid = '(0,1)'"#
    );
    pair.applies(&[&changes], &[odd, "vacant"]);
    pair.rig.ok(&["verify"]);
}

#[test]
fn text_is_converted_between_encodings_and_raw_bytes_are_kept() {
    let server = Pg::start();
    let database = |name: &str, encoding: &str| {
        server.sql(&format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"));
        Db::at(server.server.url(name))
    };
    let cases = [("a", "LATIN1", "UTF8", "c3b1"), ("b", "SQL_ASCII", "SQL_ASCII", "f1")];
    for (slot, from, to, stored) in cases {
        let (source, target) = (database(slot, from), database(&format!("{slot}_copy"), to));
        let text = format!(r"convert_from('\xf1', '{from}')");
        source.sql(&format!(
            "CREATE TABLE t (id int, note text, PRIMARY KEY (id, note));
             INSERT INTO t VALUES (1, {text})"
        ));
        let rig = Rig::new(&source).with_env("WALSTEP_SLOT", slot);
        rig.ok(&["init", "--table", "t"]);
        rig.ok(&["run", "--once", "--sink", target.url()]);
        source.sql(&format!("INSERT INTO t VALUES (2, {text}); UPDATE t SET id = -id"));
        rig.ok(&["verify", "--sink", target.url()]);
        let rows = format!("SELECT id, encode(convert_to(note, '{to}'), 'hex') FROM t ORDER BY 1");
        assert_eq!(target.rows(&rows), [format!("-2|{stored}"), format!("-1|{stored}")]);
    }
}

#[test]
fn a_reader_of_the_copy_never_sees_part_of_a_large_transaction() {
    let pair = Pair::loaded(SHOP, &["purchases"]);
    pair.source.sql(
        "INSERT INTO purchases (id, quantity) SELECT n, 0 FROM generate_series(1, 40000) n;
         UPDATE purchases SET quantity = 1 WHERE id % 4 = 0",
    );
    let (mut running, mut reader) = (pair.rig.start(&["run"]), pair.target.session());
    running.wait_for("the transaction", |_| {
        let seen = reader.value("SELECT count(*), sum(quantity) FROM purchases");
        assert!(seen == "0|" || seen == "40000|10000", "{seen}");
        seen != "0|"
    });
}

#[test]
fn a_missing_row_or_a_taken_key_stops_the_run_with_the_repair() {
    let pair =
        Pair::loaded(&format!("{SHOP}; INSERT INTO purchases VALUES (4711)"), &["purchases"]);
    let cases = [
        ("DELETE FROM purchases WHERE id = 4711", "UPDATE purchases SET quantity = 1", "4711"),
        ("INSERT INTO purchases VALUES (4712)", "INSERT INTO purchases VALUES (4712)", "4712"),
        ("DELETE FROM purchases WHERE id = 4712", "DELETE FROM purchases", "4712"),
    ];
    for (drift, change, key) in cases {
        pair.target.sql(drift);
        let before = pair.target.digest("purchases");
        pair.source.sql(change);
        let repair = "`walstep verify --repair --table public.purchases`";
        pair.rig.run(&["run"]).exits(1).says(&["purchases", key, repair]);
        assert_eq!(pair.target.digest("purchases"), before, "a part of the transaction is there");
        pair.rig.ok(&["verify", "--repair", "--table", "public.purchases"]);
        pair.follows(&[], &["purchases"]);
    }
}

#[test]
fn with_no_key_a_row_is_searched_for_once_and_by_any_index() {
    let schema = "CREATE TABLE t (tenant int, id int); ALTER TABLE t REPLICA IDENTITY FULL";
    let rows = "INSERT INTO t SELECT 1, generate_series(1, 3000)";
    let pair = Pair::with_own_schema(schema, rows, &["t"]);
    // A trigger sees what our own transaction has read, with no wait for the statistics.
    pair.target.sql(
        "CREATE TABLE reads (n bigint);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO public.reads SELECT seq_tup_read + coalesce(idx_tup_fetch, 0)
             FROM pg_stat_xact_user_tables WHERE relname = 't';
             RETURN NULL; END $$;
         CREATE TRIGGER note AFTER UPDATE OR DELETE ON t EXECUTE FUNCTION note();
         ALTER TABLE t ENABLE ALWAYS TRIGGER note",
    );
    let most_read = || pair.target.number("DELETE FROM reads RETURNING n");
    pair.applies(&["UPDATE t SET id = 0 WHERE id = 3000"], &["t"]);
    assert!(most_read() < 3010);
    pair.target.sql("CREATE INDEX ON t (tenant, id); ANALYZE t");
    pair.applies(&["DELETE FROM t WHERE id = 2999"], &["t"]);
    assert!(most_read() < 10);
}

#[test]
fn a_key_with_no_equality_is_searched_for() {
    let (source, target) = (Pg::start(), Pg::start());
    // Before 18, the nearest thing is a key that no index backs on the copy.
    let key = if source.version() >= 18 { "id, span WITHOUT OVERLAPS" } else { "id, span" };
    let schema =
        format!("CREATE TABLE t (id int4range, span int4range, n int, PRIMARY KEY ({key}))");
    target.sql(&schema);
    if source.version() < 18 {
        target.sql("ALTER TABLE t DROP CONSTRAINT t_pkey");
    }
    let pair = Pair::of(source, target, &schema, &["t"]);
    pair.follows(&["INSERT INTO t VALUES ('[1,2)', '[1,5)', 0), ('[1,2)', '[5,9)', 0)"], &["t"]);
    pair.applies(&["UPDATE t SET n = 1 WHERE span @> 6", "DELETE FROM t WHERE n = 0"], &["t"]);
}
