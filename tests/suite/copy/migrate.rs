//! Migrations that the copy follows in place, and those that only look like one.

use super::{LOADED, Pair};
use crate::support::{Pg, Rig};

const T: &str =
    "CREATE TABLE t (id int PRIMARY KEY, a varchar(5) NOT NULL, b text, n numeric(4,1));
                 INSERT INTO t VALUES (1, 'a', 'b', 1), (2, 'c', 'd', 2)";

#[test]
fn a_backlog_of_many_migrations_with_rows_between_them_needs_no_resync() {
    let schema = format!(
        "{T}; CREATE TABLE log AS SELECT id, b FROM t; ALTER TABLE log REPLICA IDENTITY FULL;
         CREATE SCHEMA moved"
    );
    let pair = Pair::loaded(&schema, &["t", "log"]);
    let backlog = [
        "INSERT INTO t SELECT generate_series(3, 200), 'many'; INSERT INTO log VALUES (3, 'e')",
        r#"ALTER TABLE t ADD tax int NOT NULL DEFAULT 21, ADD tags text[] DEFAULT '{"it''s",NULL}',
               ADD at timestamptz DEFAULT now(), ADD doc jsonb DEFAULT '{"\\": 1}', ADD nothing date;
           ALTER TABLE t ALTER tax SET DEFAULT 9"#,
        "INSERT INTO t VALUES (201, 'new'); UPDATE t SET tax = 0 WHERE id = 2",
        "ALTER TABLE t ALTER a TYPE varchar(9), ALTER n TYPE numeric(8,1)",
        "UPDATE t SET a = 'very long', n = 1234567 WHERE id = 3",
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b",
        "UPDATE t SET a = 'swapped' WHERE id = 4",
        "ALTER TABLE t DROP n; DELETE FROM t WHERE id = 5",
        "UPDATE log SET b = 'f' WHERE id = 3; ALTER TABLE log DROP b, ADD b int DEFAULT 7;
         DELETE FROM log WHERE id = 1",
        "ALTER TABLE t RENAME id TO k; UPDATE t SET k = -k WHERE k = 6",
        "ALTER TABLE t RENAME TO x; ALTER TABLE log RENAME TO t; ALTER TABLE x SET SCHEMA moved",
        "INSERT INTO t VALUES (8, 8); UPDATE moved.x SET tax = 1 WHERE k = 7",
    ];
    pair.applies(&backlog, &["t", "moved.x"]);
    assert_eq!(pair.target.value("SELECT to_regclass('log')"), "");
    // The name of a dropped column may come back with another type.
    pair.applies(&["ALTER TABLE moved.x ADD n bool DEFAULT true"], &["moved.x"]);
    pair.rig.ok(&["verify"]).hides(&["needs a resync"]);
}

#[test]
fn a_row_that_fits_the_columns_in_two_ways_is_never_guessed_at() {
    let pair = Pair::loaded(&format!("{T}; ALTER TABLE t DROP n"), &["t"]);
    pair.source.each(&[
        "UPDATE t SET b = 'old' WHERE id = 1",
        "ALTER TABLE t DROP b, ADD b text",
        "UPDATE t SET b = 'new' WHERE id = 2",
    ]);
    pair.catch_up().says(&["public.t needs a resync: it is not sure which columns"]);
    pair.assert_equal(&["t"]);
}

#[test]
fn a_key_may_be_swapped_for_a_wider_column_and_a_generated_column_may_come_and_go() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE mine (id int PRIMARY KEY);
                  CREATE TABLE g (id int PRIMARY KEY, a int GENERATED ALWAYS AS (id * 2) STORED);
                  INSERT INTO t VALUES (1); INSERT INTO mine VALUES (1); INSERT INTO g VALUES (1)";
    let tables = ["t", "mine", "g"];
    let pair = Pair::new(schema, &tables);
    pair.target.sql("CREATE TABLE mine (id int PRIMARY KEY)");
    pair.catch_up();
    let on_both = |sql: &str| format!("{}; {}", sql.replace('@', "t"), sql.replace('@', "mine"));
    let widen = on_both("ALTER TABLE @ ADD id2 bigint; UPDATE @ SET id2 = id");
    let swap = on_both(
        "ALTER TABLE @ DROP id; ALTER TABLE @ RENAME id2 TO id; ALTER TABLE @ ADD PRIMARY KEY (id);
         UPDATE @ SET id = id + 5000000000",
    );
    let plain_for_a_while = "ALTER TABLE g ALTER a DROP EXPRESSION; INSERT INTO g VALUES (2, 77);
                             ALTER TABLE g DROP a, ADD n int";
    pair.follows(&[&widen, &swap, plain_for_a_while], &tables);
    // The same again, with a look between the two steps.
    pair.applies(&[&widen], &tables);
    pair.follows(&[&swap], &tables);
    pair.applies(&[&on_both("DELETE FROM @")], &tables);
}

#[test]
fn a_migration_whose_commit_others_cannot_see_yet_loses_no_value() {
    let pair = Pair::loaded(T, &["t"]);
    let mut running = pair.rig.start(&["run"]);
    pair.source.sql("UPDATE t SET n = 0");
    pair.target.wait_until("SELECT sum(n) = 0 FROM t");
    let standby = |name: &str| {
        let set = format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'");
        pair.source.each(&[&set, "SELECT pg_reload_conf()"]);
        pair.source
            .wait_until(&format!("SELECT current_setting('synchronous_standby_names') = '{name}'"));
    };
    standby("absent");
    // Its rows look like the old ones, and the catalog still shows the old column.
    let migration = "ALTER TABLE t DROP n, ADD n numeric(4,1); UPDATE t SET n = 5";
    std::thread::scope(|scope| {
        scope.spawn(|| pair.source.sql(migration));
        // From 16 on, the catalog cannot be listed until the commit is visible.
        running.wait_for("a look", |it| it.log().contains("resync") || it.log().contains("WARN"));
        standby("");
    });
    running.stop();
    pair.follows(&[], &["t"]);
}

#[test]
fn tables_of_the_users_own_follow_too_and_a_dropped_column_is_emptied() {
    let schema =
        "CREATE TABLE t (id int PRIMARY KEY, a varchar(5) NOT NULL, b text NOT NULL, c int)";
    let pair = Pair::with_own_schema(schema, "INSERT INTO t VALUES (1, 'a', 'b', 1)", &["t"]);
    pair.target.sql("CREATE INDEX mine ON t (b)");
    let migration = "ALTER TABLE t ALTER a DROP NOT NULL, DROP b, DROP c";
    pair.applies(&[migration, "INSERT INTO t VALUES (2, NULL)"], &["t"]);
    assert_eq!(pair.target.rows("SELECT id, b, c FROM t ORDER BY 1"), ["1||", "2||"]);
    assert_eq!(pair.target.value("SELECT to_regclass('mine')"), "mine");

    // The catalog shows no sign that the column ever took a null.
    pair.source.sql("ALTER TABLE t ADD d int NOT NULL DEFAULT 1");
    pair.applies(&[], &["t"]);
    pair.target.sql("ALTER TABLE t ALTER d SET NOT NULL");
    let there_and_back = [
        "ALTER TABLE t ALTER d DROP NOT NULL; UPDATE t SET d = NULL",
        "UPDATE t SET d = 2; ALTER TABLE t ALTER d SET NOT NULL",
    ];
    pair.follows(&there_and_back, &["t"]);
}

#[test]
fn a_new_partition_needs_a_resync_only_if_it_may_have_brought_rows() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id);
                  CREATE TABLE one PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1)";
    let pair = Pair::loaded(schema, &["t"]);
    let made = |name: &str| format!("CREATE TABLE {name} (LIKE t)");
    let created = "CREATE TABLE two PARTITION OF t FOR VALUES IN (2); INSERT INTO t VALUES (2)";
    pair.applies(&[created, "ALTER TABLE t ADD tax int DEFAULT 21"], &["t"]);
    pair.applies(
        &[&made("three"), "ALTER TABLE t ATTACH PARTITION three FOR VALUES IN (3)"],
        &["t"],
    );
    let filled =
        "INSERT INTO four VALUES (4); ALTER TABLE t ATTACH PARTITION four FOR VALUES IN (4)";
    pair.source.sql(&format!("{}; {filled}", made("four")));
    pair.catch_up().says(&["may have brought rows", LOADED]);
    pair.assert_equal(&["t"]);
}

#[test]
fn a_key_that_is_sent_in_part_finds_its_row_or_has_the_table_resynced() {
    let schema = "
        CREATE TABLE t (id int NOT NULL, month int, n int) PARTITION BY LIST (month);
        CREATE TABLE jan PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (1);
        CREATE TABLE feb PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (2);
        INSERT INTO t VALUES (1, 1), (2, 1), (3, 2), (9, 1), (9, 2);
        CREATE TABLE u (tenant int, mail text, folded text GENERATED ALWAYS AS (lower(mail)) STORED,
                        PRIMARY KEY (tenant, folded));
        INSERT INTO u VALUES (1, 'A'), (1, 'B'), (2, 'C');
        CREATE PUBLICATION walstep FOR TABLE t, u WITH (publish_via_partition_root)";
    let pair = Pair::loaded(schema, &[]);
    let changes = [
        "UPDATE t SET n = 1 WHERE id = 1",
        "UPDATE t SET id = 4 WHERE id = 2",
        "UPDATE t SET month = 2 WHERE id = 1",
        "DELETE FROM t WHERE id = 3",
    ];
    pair.applies(&changes, &["t"]);
    pair.source.sql("DELETE FROM feb WHERE id = 9");
    pair.catch_up().says(&["public.t needs a resync", "several rows match"]);
    pair.assert_equal(&["t"]);

    // From 18 on, Postgres refuses such changes itself.
    if pair.source.version() < 18 {
        pair.applies(&["UPDATE u SET mail = 'D' WHERE tenant = 2"], &[]);
        pair.follows(&["DELETE FROM u WHERE folded = 'b'"], &[]);
        assert_eq!(pair.target.rows("SELECT mail FROM u ORDER BY 1"), ["A", "D"]);
    }
}

#[test]
fn copies_that_would_feed_each_other_are_refused_however_long_the_ring() {
    const VISITS: &str =
        "CREATE TABLE visits (path text); ALTER TABLE visits REPLICA IDENTITY FULL";
    let cluster = Pg::start();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.create_database(name));
    [&a, &b, &c].iter().for_each(|db| db.sql(VISITS));
    let [first, second, third] =
        [(&a, &b, "ab"), (&b, &c, "bc"), (&c, &a, "ca")].map(|(from, to, slot)| {
            let rig =
                Rig::new(from).with_env("WALSTEP_SLOT", slot).with_env("WALSTEP_SINK", to.url());
            rig.ok(&["init", "--table", "visits"]);
            rig
        });
    first.ok(&["run", "--once"]);
    second.ok(&["run", "--once"]);
    third.run(&["run", "--once"]).exits(1).says(&["public.visits", "feed each other", "slot ab"]);
    assert_eq!(a.value("SELECT to_regnamespace('walstep')"), "");
    // Once the first stream has ended, the rows may flow the other way.
    first.ok(&["drop", "--yes"]);
    third.ok(&["run", "--once"]);
}

#[test]
fn a_new_partition_with_no_replica_identity_does_not_stop_the_updates_of_an_old_one() {
    let schema = "CREATE TABLE hits (day int, page text) PARTITION BY RANGE (day);
        CREATE TABLE hits_1 PARTITION OF hits FOR VALUES FROM (0) TO (10); INSERT INTO hits VALUES (1, 'a');
        ALTER TABLE hits REPLICA IDENTITY FULL; ALTER TABLE hits_1 REPLICA IDENTITY FULL";
    Pair::loaded(schema, &["hits"]).applies(
        &[
            "CREATE TABLE hits_2 PARTITION OF hits FOR VALUES FROM (10) TO (20)",
            "UPDATE hits_1 SET page = 'b'",
        ],
        &["hits"],
    );
}
