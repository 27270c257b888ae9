//! `doctor`: each finding is provoked, and its fix is typed as it was printed.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::thread;

use super::{after, psql};
use crate::support::{Db, Pg, PostgresOptions, Receiver, Rig, SHOP, free_port, row_ids, wait_for};

/// The fix for the finding that starts with `heading`, such as `FAIL  wal_level`.
#[track_caller]
fn fix_for(rig: &Rig, heading: &str) -> String {
    let done = rig.run(&["doctor"]).exits(heading.starts_with("FAIL").into()).prints(&[heading]);
    after(done.stdout.split_once(heading).unwrap().1, "fix: ", &[]).to_owned()
}

/// Runs the SQL statements that stand in a fix.
#[track_caller]
fn type_sql(db: &Db, fix: &str) {
    let statements: Vec<_> = fix
        .split_inclusive(';')
        .filter(|part| part.ends_with(';'))
        .map(|part| {
            let start = ["ALTER ", "GRANT ", "SELECT "].iter().filter_map(|it| part.find(it)).min();
            &part[start.unwrap_or_else(|| panic!("no SQL in {part:?}"))..]
        })
        .collect();
    assert!(!statements.is_empty(), "no SQL in {fix:?}");
    db.each(&statements);
}

/// Waits, since a resync takes a moment.
#[track_caller]
fn passes(rig: &Rig, subject: &str) {
    wait_for(subject, || {
        rig.run(&["doctor", "--verbose"]).stdout.contains(&format!("ok    {subject}"))
    });
}

#[test]
fn a_sound_set_up_has_no_finding_and_is_left_untouched() {
    let (source, receiver) = (Pg::with(&[("max_slot_wal_keep_size", "1GB")]), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_PING_URL", receiver.url());
    std::fs::remove_dir_all(rig.path(".local")).unwrap();
    let target = source.create_database("copy");
    source.buy(1..=1);
    let confirmed = source.slot("confirmed_flush_lsn");
    for sink in ["stdout", "file:events", &receiver.url(), &receiver.as_ntfy(), target.url()] {
        rig.ok(&["doctor", "--sink", sink]).prints(&["0 failures, 0 warnings"]);
    }
    let asked = receiver.requests().into_iter().map(|it| format!("{} {}", it.method, it.path));
    assert_eq!(asked.collect::<Vec<_>>(), ["GET /v1/health"], "whether it is ntfy, and no more");
    assert_eq!(source.slot("confirmed_flush_lsn"), confirmed);
    assert!(!rig.path("events").exists() && !rig.path(".local").exists());
    assert_eq!(target.value("SELECT to_regnamespace('walstep'), to_regclass('purchases')"), "|");

    let mut running = rig.start(&["run"]);
    running.wait_for_events(1);
    rig.ok(&["doctor"]).prints(&["0 failures, 0 warnings"]);
    let elsewhere = rig.run(&["doctor", "--state-dir", "elsewhere"]);
    elsewhere.exits(1).prints(&["FAIL  no other reader", "--slot"]);
    running.stop();
}

#[test]
fn its_fixes_turn_a_stock_server_into_a_source() {
    let mut source = Pg::with(&[
        ("wal_level", "replica"),
        ("max_replication_slots", "0"),
        ("max_wal_senders", "0"),
    ]);
    source.sql(SHOP);
    let rig = Rig::new(&source);
    let report = rig.run(&["doctor"]).exits(1).stdout;
    for heading in ["FAIL  wal_level", "warn  free slots", "warn  max_slot_wal_keep_size"] {
        let (_, finding) = report.split_once(heading).unwrap_or_else(|| panic!("{report}"));
        type_sql(&source, after(finding, "fix: ", &[]));
    }
    source.restart();

    let command =
        after(&fix_for(&rig, "FAIL  slot"), "`walstep ", &['`']).replace("NAME", "purchases");
    rig.ok(&command.split(' ').collect::<Vec<_>>());
    rig.ok(&["doctor"]).prints(&["0 failures, 0 warnings"]);
    source.buy(1..=1);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn its_fixes_grant_what_a_role_lacks() {
    let source = Pg::start();
    let schema = r#"CREATE SCHEMA "Shop"; CREATE TABLE "Shop".notes (id int PRIMARY KEY);
        INSERT INTO "Shop".notes VALUES (1); ALTER TABLE "Shop".notes ENABLE ROW LEVEL SECURITY;
        CREATE ROLE "Cdc" LOGIN"#;
    let rig = Rig::follow(&source, schema, &[r#""Shop".notes"#])
        .with_env("WALSTEP_SOURCE", source.url().replacen("//postgres", "//Cdc", 1));
    type_sql(&source, &fix_for(&rig, "FAIL  replication login"));
    for privilege in ["GRANT SELECT", "BYPASSRLS"] {
        let fix = fix_for(&rig, "warn  reading the tables");
        assert!(fix.contains(privilege), "{fix}");
        type_sql(&source, &fix);
    }
    passes(&rig, "reading the tables");
    source.sql(r#"ALTER ROLE "Cdc" NOBYPASSRLS; GRANT INSERT ON "Shop".notes TO "Cdc""#);
    let for_the_applications_role = fix_for(&rig, "warn  reading the tables");
    assert!(!for_the_applications_role.contains("ALTER ROLE"), "{for_the_applications_role}");
    source.sql(r#"ALTER ROLE "Cdc" BYPASSRLS"#);
    assert_eq!(row_ids(&rig.ok(&["snapshot"]).events()), [1]);
}

#[test]
fn its_fix_lets_the_application_update_a_published_table_again() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("ALTER TABLE purchases DROP CONSTRAINT purchases_pkey");
    let update = "UPDATE purchases SET quantity = 1";
    assert!(source.session().try_rows(update).is_err());
    type_sql(&source, &fix_for(&rig, "warn  replica identities"));
    source.sql(update);
    passes(&rig, "replica identities");
}

#[test]
fn its_fix_keeps_walstep_from_becoming_a_synchronous_standby_and_blocks_no_commit() {
    const SUBJECT: &str = "synchronous_standby_names";
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    let set = |names: &str| {
        source
            .each(&[&format!("ALTER SYSTEM SET {SUBJECT} = '{names}'"), "SELECT pg_reload_conf()"]);
        source.wait_until(&format!("SELECT current_setting('{SUBJECT}') = '{names}'"));
    };
    set("*");
    type_sql(&source, &fix_for(&rig, &format!("warn  {SUBJECT}")));
    passes(&rig, SUBJECT);
    source.buy(1..=1);

    let _standby =
        source.base_backup(&["-R"], PostgresOptions::default().set("cluster_name", "Spare 1"));
    source.wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    set("ANY 1 (*)");
    type_sql(&source, &fix_for(&rig, &format!("warn  {SUBJECT}")));
    passes(&rig, SUBJECT);
    assert_eq!(source.value(&format!("SHOW {SUBJECT}")), r#"ANY 1 ("Spare 1")"#);
    source.buy(2..=2);

    set(r#""Spare 1", WALSTEP"#);
    assert!(fix_for(&rig, &format!("warn  {SUBJECT}")).contains("application_name"));
    rig.set_env("WALSTEP_SOURCE", format!("{}?application_name=cdc", source.url()));
    passes(&rig, SUBJECT);
}

#[test]
fn a_providers_own_setting_is_named_where_the_server_has_it() {
    let source = Pg::with(&[("wal_level", "replica")]);
    source.sql("CREATE ROLE cdc LOGIN");
    let rig =
        Rig::bare().with_env("WALSTEP_SOURCE", source.url().replacen("//postgres", "//cdc", 1));
    for setting in ["cloudsql.logical_decoding", "rds.logical_replication"] {
        source.sql(&format!("ALTER ROLE cdc RESET ALL; ALTER ROLE cdc SET {setting} = off"));
        assert!(fix_for(&rig, "FAIL  wal_level").contains(setting));
    }
    assert_eq!(fix_for(&rig, "FAIL  replication login"), r#"GRANT rds_replication TO "cdc";"#);
}

/// Passes connections on, as a pooler does: without the startup parameter `replication`.
fn pooler(port: u16) -> u16 {
    const FLAG: &[u8] = b"replication\0database\0";
    let pass_on = move |mut client: TcpStream| -> io::Result<()> {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut startup = vec![0; u32::from_be_bytes(length) as usize - 4];
        client.read_exact(&mut startup)?;
        if let Some(at) = startup.windows(FLAG.len()).position(|bytes| bytes == FLAG) {
            startup.drain(at..at + FLAG.len());
        }
        let mut server = TcpStream::connect(("127.0.0.1", port))?;
        server.write_all(&[&(startup.len() as u32 + 4).to_be_bytes(), &startup[..]].concat())?;
        let (mut answers, mut back) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut answers, &mut back).and(back.shutdown(Shutdown::Both)));
        io::copy(&mut client, &mut server).and(server.shutdown(Shutdown::Both))
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || pass_on(client));
        }
    });
    own_port
}

#[test]
fn a_pooler_in_the_way_is_named() {
    let source = Pg::start();
    let pooled =
        format!("host=127.0.0.1 port={} user=postgres sslmode=disable", pooler(source.port()));
    let rig = Rig::shop(&source).with_env("WALSTEP_SOURCE", pooled);
    assert!(fix_for(&rig, "FAIL  replication login").contains("Connect directly"));
    rig.run(&["run", "--once"]).exits(1).says(&["pooler"]);
}

#[test]
fn a_sink_or_a_state_folder_that_cannot_be_used_is_a_failure() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let dead = format!("127.0.0.1:{}", free_port().unwrap());
    rig.write("plain", "");
    for (flag, value, cause) in [
        ("--sink", format!("http://{dead}/hook"), "refused"),
        ("--sink", format!("ntfy+http://{dead}/topic"), "refused"),
        ("--sink", format!("postgres://u@{dead}/copy"), "refused"),
        ("--sink", source.url().into(), "the source itself"),
        ("--sink", "file:missing/events".into(), "missing/events"),
        ("--dead-letter", "missing/dead".into(), "missing/dead"),
        ("--state-dir", "plain/state".into(), "plain is not a folder"),
        ("--source", format!("postgres://u@{dead}/shop"), "Check the host"),
        ("--publication", "other".into(), "walstep init"),
    ] {
        rig.run(&["doctor", flag, &value]).exits(1).prints(&[cause, "fix: ", "1 failure,"]);
    }
}

#[test]
fn a_config_file_that_others_can_read_or_whose_value_has_a_comment_gets_a_warning() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "my shop.env");
    let file = rig.write("my shop.env", "PGPASSWORD=hunter2");
    fs::set_permissions(file, fs::Permissions::from_mode(0o644)).unwrap();
    let fix = fix_for(&rig, "warn  config file");
    rig.start_program("sh", &["-c", &fix], |_| {}).wait().exits(0);
    passes(&rig, "config file");

    rig.write("my shop.env", "WALSTEP_TITLE=Order #1\nWALSTEP_DEAD_LETTER=dead # ours");
    rig.ok(&["doctor"]).prints(&["WALSTEP_DEAD_LETTER (my shop.env, line 2)", "a line of its own"]);
}

#[test]
fn the_least_privileged_role_can_stream_and_take_snapshots_and_touch_nothing() {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/least_privilege.sql");
    let source = Pg::with(&[("max_slot_wal_keep_size", "1GB")]);
    source.sql(&format!(
        r#"{SHOP}; REVOKE ALL ON DATABASE postgres FROM PUBLIC; CREATE TABLE keyless (id int);
           CREATE SCHEMA "Shop"; CREATE TABLE "Shop".notes (id int PRIMARY KEY) PARTITION BY LIST (id);
           CREATE TABLE rest PARTITION OF "Shop".notes DEFAULT; INSERT INTO rest VALUES (7)"#
    ));
    let role = Db::at(source.url().replacen("//postgres", "//walstep", 1));
    let rig = Rig::new(&role);
    let script =
        |variable: &str| psql(&rig, &source, &["-d", source.url(), "-v", variable, "-f", SCRIPT]);
    script("role=walstep").exits(3).says(&["-v tables="]);
    script("tables=purchases, keyless").exits(3).says(&["keyless", "REPLICA IDENTITY"]);
    script(r#"tables=purchases, "Shop".notes"#).exits(0);

    rig.ok(&["init"]);
    rig.ok(&["doctor"]).prints(&["0 failures, 0 warnings"]);
    let second = ["-v", "publication=second", "-v", "tables=purchases", "-f", SCRIPT];
    psql(&rig, &source, &[&["-d", source.url()], &second[..]].concat()).exits(0);
    source.sql("CREATE TABLE later (id int PRIMARY KEY)");
    let refusal = rig.run(&["init", "--table", "later"]).exits(1).stderr;
    source.sql(refusal.split_once("owner of both: ").expect(&refusal).1);
    rig.ok(&["doctor"]).prints(&["3 published tables", "0 failures, 0 warnings"]);
    source.buy(1..=1);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
    assert_eq!(row_ids(&rig.ok(&["snapshot", "--table", r#""Shop".notes"#]).events()), [7]);
    rig.drain(&[]);
    rig.ok(&["status"]);
    let target = Pg::start();
    rig.ok(&["run", "--once", "--sink", target.url()]);
    rig.ok(&["verify", "--sink", target.url()]);
    assert_eq!(target.digest("purchases"), source.digest("purchases"));
    for forbidden in ["DELETE FROM purchases", "TABLE keyless", "DROP PUBLICATION walstep"] {
        assert!(role.session().try_rows(forbidden).is_err(), "{forbidden}");
    }
    rig.ok(&["drop", "--yes"]).prints(&["Dropped the slot", "Kept the publication"]);
}

#[test]
fn the_least_privileged_role_reads_only_the_columns_of_a_column_list() {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/least_privilege.sql");
    let source = Pg::start();
    if crate::support::left_out_before(15, &source) {
        return;
    }
    source.sql(
        "CREATE TABLE users (id int PRIMARY KEY, name text, email text);
         INSERT INTO users VALUES (1, 'Ann', '@')",
    );
    let role = Db::at(source.url().replacen("//postgres", "//walstep", 1));
    let rig = Rig::new(&role);
    let tables = "tables=users (id, name) WHERE (id > 0)";
    psql(&rig, &source, &["-d", source.url(), "-v", tables, "-f", SCRIPT]).exits(0);
    rig.ok(&["init"]);
    rig.ok(&["doctor", "--verbose"]).prints(&["ok    reading the tables"]);
    assert_eq!(
        rig.ok(&["snapshot"]).events()[0]["after"],
        serde_json::json!({"id": 1, "name": "Ann"})
    );
    let copy = source.create_database("copy");
    rig.ok(&["run", "--once", "--sink", copy.url()]);
    rig.ok(&["verify", "--sink", copy.url()]);
    assert!(role.session().try_rows("SELECT email FROM users").is_err());
}

#[test]
fn a_partition_whose_changes_skip_the_wal_is_unhealthy_until_it_is_logged_or_let_go() {
    let source = Pg::start();
    source.sql(
        "CREATE TABLE t (id int) PARTITION BY LIST (id);
         CREATE UNLOGGED TABLE rest PARTITION OF t DEFAULT;
         CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER cold FOREIGN DATA WRAPPER nowhere;
         CREATE FOREIGN TABLE archive PARTITION OF t FOR VALUES IN (0) SERVER cold",
    );
    let rig = Rig::new(&source);
    let findings = ["public.rest is UNLOGGED", "public.archive is a foreign table"];
    rig.ok(&["init", "--table", "t"]).says(&findings);
    rig.drain(&[]);
    rig.run(&["status"]).exits(1).prints(&findings);
    type_sql(&source, &fix_for(&rig, "warn  unlogged and foreign tables"));
    source.sql("INSERT INTO t VALUES (1); UPDATE rest SET id = 2");
    assert_eq!(row_ids(&rig.drain(&[])), [1, 2]);
    rig.ok(&["init", "--remove-table", "archive"]);
    rig.ok(&["status"]);
}
