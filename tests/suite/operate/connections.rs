//! Connection strings, variables and password files. psql is the judge: walstep must get in where
//! it does and be refused where it is, as a source and as a copy.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use super::psql;
use crate::support::{
    self, Pg, PgBouncer, PostgresControl, PostgresOptions, Receiver, Rig, free_port, row_ids,
    wait_for,
};

pub const PASSWORD: &str = "p@:/#%? ñ'\\";
pub const ENCODED: &str = "p%40%3A%2F%23%25%3F%20%C3%B1%27%5C";

/// A server whose superuser `cdc` gets in by the given rules alone, to `postgres` and `copy`.
pub struct Door {
    pub rig: Rig,
    pub server: Pg,
    /// A source that lets anyone in, for when the copy's connection is the one on trial.
    open: String,
}

impl Door {
    pub fn new(options: PostgresOptions, rule: &str) -> Self {
        let server = Pg::with_options(options);
        let mut rig = Rig::shop(&server);
        rig.unset_env("WALSTEP_SOURCE");
        server.create_database("copy");
        server.sql(&format!("CREATE ROLE cdc LOGIN SUPERUSER PASSWORD $${PASSWORD}$$"));
        let open = format!(
            "host=127.0.0.1 hostaddr=127.0.0.1 port={} user=postgres dbname=postgres \
             sslmode=disable sslrootcert=none channel_binding=disable",
            server.port()
        );
        let door = Door { rig, server, open };
        door.admit(rule);
        door
    }

    pub fn admit(&self, rule: &str) {
        let rules = format!("host all,replication postgres all trust\n{rule}\n");
        self.server.server.write("pg_hba.conf", rules).unwrap();
        self.resync();
    }

    /// Returns once new connections meet the files as they are now.
    pub fn resync(&self) {
        let loaded = || self.server.value("SELECT pg_conf_load_time()");
        let before = loaded();
        self.server.sql("SELECT pg_reload_conf()");
        wait_for("a reload", || loaded() != before);
    }

    /// `cdc`'s URL, with its password.
    pub fn url(&self, host: &str, query: &str) -> String {
        format!("postgresql://cdc:{ENCODED}@{host}:{}/postgres?{query}", self.server.port())
    }

    pub fn write_private(&self, name: &str, content: &str) {
        fs::create_dir_all(self.rig.path(name).parent().unwrap()).unwrap();
        fs::set_permissions(self.rig.write(name, content), Permissions::from_mode(0o600)).unwrap();
    }

    #[track_caller]
    pub fn opens(&self, text: &str) {
        self.ask_psql(text, true);
        self.opens_for_walstep(text);
    }

    /// `doctor` logs in on the replication socket, for SQL and, if given a URL, on the copy.
    #[track_caller]
    pub fn opens_for_walstep(&self, text: &str) {
        let sink = as_copy(text).unwrap_or("stdout".into());
        let done = self.rig.ok(&["doctor", "--verbose", "--source", text, "--sink", &sink]);
        done.prints(&["ok    source", "ok    replication login"]);
    }

    #[track_caller]
    pub fn refuses(&self, text: &str, cause: &str) {
        self.ask_psql(text, false);
        self.refuses_walstep(text, cause);
    }

    /// `run` starts with the replication socket, and `status` uses only SQL.
    #[track_caller]
    pub fn refuses_walstep(&self, text: &str, cause: &str) {
        let secrets = [PASSWORD, ENCODED, "hunter2"];
        self.rig.run(&["run", "--once", "--source", text]).exits(1).says(&[cause]).hides(&secrets);
        self.rig.run(&["status", "--source", text]).exits(1).prints(&[cause]).hides(&secrets);
        if let Some(sink) = as_copy(text) {
            let done = self.rig.run(&["run", "--once", "--source", &self.open, "--sink", &sink]);
            done.exits(1).says(&["the copy", cause]).hides(&secrets);
        }
    }

    #[track_caller]
    fn ask_psql(&self, text: &str, expected: bool) {
        let done = psql(&self.rig, &self.server, &["-d", text, "-c", "SELECT"]);
        assert_eq!(done.code == Some(0), expected, "psql with {text}: {}", done.stderr);
    }
}

fn as_copy(text: &str) -> Option<String> {
    let (server, query) = text.split_once("/postgres?").filter(|_| text.starts_with("postgres"))?;
    Some(format!("{server}/copy?{query}"))
}

fn with_passwords(options: PostgresOptions) -> Door {
    Door::new(options, "host all cdc all scram-sha-256\nlocal all cdc scram-sha-256")
}

#[test]
fn both_spellings_of_a_connection_string_work_as_in_psql() {
    let door = with_passwords(PostgresOptions::default());
    let (port, folder) = (door.server.port(), door.server.server.folder().display().to_string());
    let quoted = PASSWORD.replace('\\', r"\\").replace('\'', r"\'");
    for text in [
        door.url("127.0.0.1", ""),
        door.url(&folder.replace('/', "%2F"), "sslmode=verify-full"),
        door.url("localhost", "application_name=shop&connect_timeout=3&keepalives=1"),
        door.url("unknown.invalid", "hostaddr=127.0.0.1&options=-c%20work_mem%3D5MB"),
        format!("postgres:///postgres?host={folder}&port={port}&user=cdc&password={ENCODED}"),
        format!("host = localhost\tport={port} user='cdc' dbname=postgres password='{quoted}'"),
    ] {
        door.opens(&text);
    }
    door.refuses(&door.url("localhost", "password=hunter2"), "password authentication failed");
    door.refuses(&door.url("localhost", "dbname=shoop"), "Check the database's name");
    door.refuses(&door.url("localhost", "user=nobody"), "pg_hba.conf");
    door.refuses(&door.url("localhost", "sslmode=require"), "does not support TLS");
}

#[test]
fn a_string_works_as_a_console_or_another_driver_prints_it() {
    let door = with_passwords(PostgresOptions::default());
    let port = door.server.port();
    for text in [
        format!("psql '{}'", door.url("localhost", "sslmode=prefer&channel_binding=prefer")),
        format!(" \"{}\"\n", door.url("localhost", "")),
        format!("jdbc:postgresql://localhost:{port}/postgres?user=cdc&password={ENCODED}"),
        door.url("localhost", "schema=public&connection_limit=1&pgbouncer=true&supa=base"),
    ] {
        door.opens_for_walstep(&text);
    }
    door.server.sql("ALTER ROLE cdc PASSWORD 'a@b:c#d?e'");
    door.opens_for_walstep(&format!("postgres://cdc:a@b:c#d?e@localhost:{port}/postgres?"));
}

#[test]
fn a_string_that_cannot_be_honoured_is_refused_without_showing_its_password() {
    let bystander = Receiver::ok();
    let rig = Rig::bare()
        .with_env("PGHOST", "127.0.0.1")
        .with_env("PGPORT", bystander.port().to_string());
    for (text, cause) in [
        ("postgres://u:hunter2/x@localhost/db", "%2F"),
        ("postgres://u:hunter2%@localhost/db", "%25"),
        ("postgres://u:hunter2@[::1/db", "lacks its ]"),
        ("postgres://u:hunter2@localhost:99999/db", "port must be"),
        ("postgres://u:hunter2@localhost/db?sslmode=required", "verify-full"),
        ("postgres://u:hunter2@localhost/db?sslmod=require", "sslmod"),
        ("postgres://u:hunter2@localhost/db?sslrootcert=system&sslmode=require", "verify-full"),
        ("postgres://u:hunter2@localhost/db?ssl_min_protocol_version=1.3", "TLSv1.3"),
        ("postgres://u:hunter2@localhost/db?sslcrl=revoked.pem", "does not support sslcrl"),
        ("service=shop password=hunter2", "does not support service"),
        ("host=localhost password='hunter2", "closing quote"),
        ("host=localhost,localhost hostaddr=127.0.0.1 password=hunter2", "one for each host"),
        ("PGPASSWORD=hunter2 psql -h localhost", "postgres://user:password@host"),
        ("mysql://u:hunter2@localhost/db", "postgres://user:password@host"),
    ] {
        let done = rig.run(&["status", "--source", text]);
        done.exits(2).says(&["--source", cause]).hides(&["hunter2"]);
    }
}

#[test]
fn libpqs_variables_fill_in_what_the_string_leaves_out() {
    let mut door = with_passwords(PostgresOptions::default());
    let port = door.server.port().to_string();
    let variables = [("PGHOST", "localhost"), ("PGPORT", &port), ("PGDATABASE", "postgres")];
    for (name, value) in variables.into_iter().chain([("PGUSER", "cdc"), ("PGPASSWORD", PASSWORD)])
    {
        door.rig.set_env(name, value);
    }
    door.server.buy(1..=1);
    assert_eq!(row_ids(&door.rig.drain(&[])), [1]);
    door.opens("postgres");
    door.opens("postgres:///postgres?");
    door.refuses("password=hunter2", "password authentication failed");

    door.rig.set_env("PGSSLMODE", "require");
    door.refuses("postgres:///postgres?", "does not support TLS");
    door.opens("postgres:///postgres?sslmode=disable");
    door.rig.set_env("DATABASE_URL", "postgres:///elsewhere?sslmode=disable");
    door.rig.run(&["run", "--once"]).exits(1).says(&["elsewhere"]);
}

#[test]
fn the_password_file_is_read_as_psql_reads_it() {
    let mut door = with_passwords(PostgresOptions::default());
    let port = door.server.port();
    let url = format!("postgres://cdc@localhost:{port}/postgres?");
    let escaped = PASSWORD.replace('\\', r"\\").replace(':', r"\:");
    door.refuses(&url, ".pgpass");

    let lines =
        format!("# shop\n*:1:*:*:hunter2\nlocalhost:{port}:*:cdc:{escaped}\r\n*:*:*:*:hunter2");
    door.write_private(".pgpass", &lines);
    door.opens(&url);
    door.refuses(&url.replace("localhost", "127.0.0.1"), "password authentication failed");

    fs::set_permissions(door.rig.path(".pgpass"), Permissions::from_mode(0o644)).unwrap();
    door.refuses(&url, "none was given");
    door.rig.run(&["status", "--source", &url]).says(&["chmod 600"]);

    door.write_private("other", &lines);
    door.opens(&format!("{url}passfile=other"));
    door.rig.set_env("PGPASSFILE", "other");
    door.opens(&url);
}

#[test]
fn an_ipv6_address_works() {
    if TcpListener::bind("[::1]:0").is_err() {
        return support::left_out("this machine has no IPv6 loopback");
    }
    let door = with_passwords(PostgresOptions::default().set("listen_addresses", "127.0.0.1,::1"));
    door.admit("host all cdc ::1/128 scram-sha-256");
    door.opens(&door.url("[::1]", ""));
    door.opens(&door.url("localhost", "hostaddr=::1"));
    door.refuses(&door.url("127.0.0.1", ""), "pg_hba.conf");
}

#[test]
fn several_hosts_are_tried_in_turn_and_a_standby_can_be_passed_over() {
    let door = with_passwords(PostgresOptions::default());
    let standby = door.server.base_backup(&["-R"], PostgresOptions::default());
    let dead = format!("127.0.0.1:{}", free_port().unwrap());
    door.opens(&door.url(&format!("{dead},127.0.0.1"), ""));
    let hosts = format!("127.0.0.1:{},{dead},127.0.0.1", standby.port());
    for wish in ["primary", "read-write"] {
        door.opens(&door.url(&hosts, &format!("target_session_attrs={wish}")));
    }

    let no_primary = format!(
        "postgres://postgres@127.0.0.1:{},{dead}/postgres?target_session_attrs=primary",
        standby.port()
    );
    let done = door.rig.run(&["run", "--once", "--retry-for", "0", "--source", &no_primary]);
    done.exits(75).says(&["is a standby", &dead, "refused", "Check the host"]);
}

#[test]
fn read_write_passes_over_a_server_that_defaults_to_read_only_and_primary_does_not() {
    let [retired, present] = [Pg::start(), Pg::start()];
    let rig = Rig::shop(&present);
    present.buy(1..=1);
    let copies = [&retired, &present].map(|server| server.create_database("copy"));
    retired.sql("ALTER ROLE postgres SET default_transaction_read_only = on");
    let url = |first_port: u16, database: &str, wish: &str| {
        let hosts = format!("127.0.0.1:{first_port},127.0.0.1:{}", present.port());
        format!("postgres://postgres@{hosts}/{database}?target_session_attrs={wish}")
    };
    let port_of_psql = |url: &str| -> u16 {
        psql(&rig, &present, &["-d", url, "-c", "SHOW port"]).stdout.trim().parse().unwrap()
    };

    // Only `present` has the slot. `run` finds its server by the link, and `doctor` by SQL.
    let source = url(retired.port(), "postgres", "read-write");
    assert_eq!(port_of_psql(&source), present.port());
    assert_eq!(row_ids(&rig.drain(&["--source", &source])), [1]);
    rig.ok(&["doctor", "--source", &source]);
    let source = url(retired.port(), "postgres", "primary");
    assert_eq!(port_of_psql(&source), retired.port());
    rig.run(&["run", "--once", "--source", &source]).exits(1).says(&["does not exist"]);
    rig.run(&["status", "--source", &source]).exits(1).prints(&["is of another source"]);

    let only_retired = format!("{}?target_session_attrs=read-write", retired.url());
    let done = rig.run(&["run", "--once", "--retry-for", "0", "--source", &only_retired]);
    done.exits(75).says(&["default_transaction_read_only", "target_session_attrs=primary"]);

    let pooler = PgBouncer::in_front_of(&retired, &[]);
    let pooler_port = pooler.as_ref().map(|pooler| pooler.server.port());
    for port in [retired.port()].into_iter().chain(pooler_port) {
        let sink = url(port, "copy", "read-write");
        assert_eq!(port_of_psql(&sink), present.port());
        rig.ok(&["run", "--once", "--sink", &sink]);
        let tables =
            copies.each_ref().map(|it| it.value("SELECT to_regclass('purchases') IS NULL"));
        assert_eq!(tables, ["t", "f"], "whether the table is missing");
    }
}

#[test]
fn a_url_in_a_printed_command_keeps_the_choice_of_server_and_its_checks_but_no_password() {
    let checks = "hostaddr=127.0.0.1&target_session_attrs=read-write&sslmode=verify-full";
    let text = format!("postgres://u:hunter2@db/shop?{checks}&sslrootcert=/my%20ca");
    let info = walstep::pg::conninfo::ConnInfo::parse(&text, &Default::default()).unwrap();
    assert_eq!(info.url(), format!("postgres://u@db:5432/shop?{checks}&sslrootcert=%2Fmy%20ca"));
}
