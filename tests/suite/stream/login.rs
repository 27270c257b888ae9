//! Each way to log in, over TCP and a Unix socket, on both of walstep's kinds of connection.

use crate::support::{Pg, Rig, SHOP, row_ids};

/// Needs escaping in a URL, and SASLprep turns its no-break space into a plain one.
const PASSWORD: &str = "p@ss:w/ö\u{a0}rd";
const IN_URL: &str = "p%40ss%3Aw%2F%C3%B6%C2%A0rd";

/// A source with a role for each method, named after it.
fn guarded_source() -> Pg {
    let mut source = Pg::start();
    source.sql(SHOP);
    let mut rules = String::new();
    for (role, method, stored) in [
        ("by_trust", "trust", "scram-sha-256"),
        ("by_password", "password", "scram-sha-256"),
        ("by_md5", "md5", "md5"),
        ("by_scram", "scram-sha-256", "scram-sha-256"),
    ] {
        source.sql(&format!(
            "SET password_encryption = '{stored}';
             CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{PASSWORD}'"
        ));
        rules += &format!("local all {role} {method}\nhost all {role} 127.0.0.1/32 {method}\n");
    }
    source.prepend_hba(&rules);
    source
}

#[test]
fn trust_password_md5_and_scram_work_over_tcp_and_a_unix_socket() {
    let source = guarded_source();
    let (rig, port, folder) = (Rig::bare(), source.port(), source.server.folder().display());
    let urls = ["by_trust", "by_password", "by_md5", "by_scram"].into_iter().flat_map(|role| {
        let password = if role == "by_trust" { "" } else { PASSWORD };
        [
            format!("postgres://{role}:{IN_URL}@127.0.0.1:{port}/postgres"),
            format!("host={folder} port={port} dbname=postgres user={role} password='{password}'"),
        ]
    });
    for (url, id) in urls.zip(1..) {
        rig.ok(&["init", "--source", &url, "--table", "purchases"]).hides(&[PASSWORD, IN_URL]);
        source.buy(id..=id);
        assert_eq!(row_ids(&rig.drain(&["--source", &url])), [id], "{url}");
    }
}

#[test]
fn a_wrong_or_missing_password_is_exit_1_and_is_not_shown() {
    let source = guarded_source();
    let rig = Rig::follow(&source, "", &["purchases"]).with_env("RUST_LOG", "trace");
    for role in ["by_password", "by_md5", "by_scram"] {
        for password in [":mistaken", ""] {
            let url = format!("postgres://{role}{password}@127.0.0.1:{}/postgres", source.port());
            rig.run(&["run", "--source", &url]).exits(1).says(&["password"]).hides(&["mistaken"]);
        }
    }
}

#[test]
fn a_login_that_can_never_work_is_exit_1_with_its_cause() {
    let mut source = Pg::start();
    let rig = Rig::shop(&source);
    source.sql("CREATE ROLE plain LOGIN; CREATE ROLE barred LOGIN REPLICATION");
    source.prepend_hba("host all barred 127.0.0.1/32 reject");
    for (role, rest, cause) in [
        ("plain", "postgres", "REPLICATION"),
        ("barred", "postgres", "pg_hba.conf"),
        ("stranger", "postgres", "stranger"),
        ("postgres", "absent", "absent"),
        ("postgres", "postgres?sslmode=require", "TLS"),
    ] {
        let url = format!("postgres://{role}@127.0.0.1:{}/{rest}", source.port());
        rig.run(&["run", "--source", &url]).exits(1).says(&[cause]);
    }
}
