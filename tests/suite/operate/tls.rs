//! TLS to Postgres, with psql as the judge of each certificate and each `sslmode`.

use rcgen::{BasicConstraints, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, NameConstraints};

use super::certificates::{Identity, authority, named};
use super::connections::Door;
use crate::support::{self, PostgresControl, PostgresOptions, row_ids};

const ONLY_TLS: &str = "hostssl all cdc all scram-sha-256";
const FULL: &str = "sslmode=verify-full&sslrootcert=ca.pem";
const CA_ONLY: &str = "sslmode=verify-ca&sslrootcert=ca.pem";
const UNTRUSTED: &str = "does not lead to a trusted root";
const MISNAMED: &str = "not for this host name";

impl Door {
    /// With a certificate for `localhost`, whose root is in `ca.pem`.
    fn with_tls() -> (Self, Identity) {
        let (door, root) =
            (Door::new(PostgresOptions::default(), ONLY_TLS), authority("root").self_signed());
        door.present(&named("db", &["localhost"]).signed_by(&root), &root);
        (door, root)
    }

    fn present(&self, identity: &Identity, trusted: &Identity) {
        self.rig.write("ca.pem", &trusted.certificate);
        self.present_pem(&identity.chain, &identity.key());
    }

    fn present_pem(&self, chain: &str, key: &str) {
        self.server.server.write("server.crt", chain).unwrap();
        self.server.server.write("server.key", key).unwrap();
        self.set(&[("ssl", "on")]);
    }

    fn set(&self, settings: &[(&str, &str)]) {
        self.server.server.configure(settings.iter().copied()).unwrap();
        self.resync();
    }

    fn local(&self, query: &str) -> String {
        self.url("localhost", query)
    }
}

#[test]
fn each_sslmode_encrypts_or_not_as_in_psql() {
    let (door, _) = Door::with_tls();
    let mode = |mode: &str| door.local(&format!("sslmode={mode}"));
    for text in [door.local(""), mode("allow"), mode("prefer"), mode("require")] {
        door.opens(&text);
    }
    door.refuses(&mode("disable"), "pg_hba.conf");
    for verifying in ["verify-ca", "verify-full"] {
        door.refuses(&mode(verifying), "root.crt does not exist");
    }

    door.opens(&door.local("ssl=true"));
    let jdbc = |query: &str| format!("jdbc:{}", door.local(query));
    door.refuses_walstep(&jdbc("ssl=true"), "root.crt does not exist");
    door.opens_for_walstep(&jdbc("ssl=true&sslrootcert=ca.pem"));
    door.opens_for_walstep(&jdbc("sslmode=require&ssl=true"));
    let by_address = format!("jdbc:{}", door.url("127.0.0.1", "ssl=true&sslrootcert=ca.pem"));
    door.refuses_walstep(&by_address, "not for this host name");

    door.admit("hostnossl all cdc all scram-sha-256");
    for text in [mode("disable"), mode("allow"), mode("prefer")] {
        door.opens(&text);
    }
    door.refuses(&mode("require"), "pg_hba.conf");

    door.set(&[("ssl", "off")]);
    door.opens(&mode("prefer"));
    for text in [mode("require"), door.local("ssl=true"), door.local(FULL)] {
        door.refuses(&text, "does not support TLS");
    }
}

#[test]
fn roots_come_from_sslrootcert_the_home_folder_or_the_system() {
    let (mut door, root) = Door::with_tls();
    let stranger = authority("stranger").self_signed();
    door.rig.write("stranger.pem", &stranger.certificate);
    door.rig.write("bundle.pem", format!("{}# ours\n{}", stranger.certificate, root.certificate));
    door.opens(&door.local("sslmode=verify-full&sslrootcert=bundle.pem"));
    for mode in ["require", "verify-ca", "verify-full"] {
        door.refuses(&door.local(&format!("sslmode={mode}&sslrootcert=stranger.pem")), UNTRUSTED);
    }
    door.rig.write("empty.pem", "nothing");
    door.refuses(&door.local("sslmode=require&sslrootcert=empty.pem"), "empty.pem");

    // psql knows `system` only from 16 on.
    door.rig.set_env("SSL_CERT_FILE", "stranger.pem");
    door.refuses_walstep(&door.local("sslrootcert=system"), UNTRUSTED);
    door.rig.set_env("SSL_CERT_FILE", "bundle.pem");
    door.opens_for_walstep(&door.local("sslrootcert=system"));
    door.refuses_walstep(&door.url("127.0.0.1", "sslrootcert=system"), MISNAMED);

    door.write_private(".postgresql/root.crt", &stranger.certificate);
    door.refuses(&door.local("sslmode=require"), UNTRUSTED);
    door.write_private(".postgresql/root.crt", &root.certificate);
    door.opens(&door.local("sslmode=verify-full"));
    door.write_private(".postgresql/root.crl", "");
    door.refuses_walstep(&door.local("sslmode=verify-full"), "root.crl");
}

#[test]
fn the_host_is_matched_as_psql_matches_it() {
    let (door, root) = Door::with_tls();
    let at = |host: &str, query: &str| door.url(host, &format!("hostaddr=127.0.0.1&{query}"));
    door.present(&named("cn.test", &["*.db.test", "Other.Test"]).signed_by(&root), &root);
    for host in ["a.db.test", "other.test"] {
        door.opens(&at(host, FULL));
    }
    for host in ["a.b.db.test", "db.test", "cn.test", "127.0.0.1"] {
        door.refuses(&at(host, FULL), MISNAMED);
    }
    door.opens(&at("db.test", CA_ONLY));

    // psql reads addresses among the alternative names only from 15 on.
    door.present(&named("cn.test", &["127.0.0.1"]).signed_by(&root), &root);
    door.opens(&at("cn.test", FULL));
    door.opens_for_walstep(&at("127.0.0.1", FULL));
    door.refuses(&at("127.0.0.2", FULL), MISNAMED);
}

#[test]
fn certificates_that_the_web_would_refuse_are_accepted_as_by_psql() {
    let (door, root) = Door::with_tls();
    let old = || named("localhost", &[]).version_1();
    let (own_ca, own_old) = (authority("localhost").self_signed(), old().self_signed());
    let old_root = named("old root", &[]).version_1().self_signed();
    let intermediate = authority("intermediate").signed_by(&root);
    for (identity, trusted) in [
        (&own_ca, &own_ca),
        (&own_old, &own_old),
        (&old().signed_by(&root), &root),
        (&old().signed_by(&old_root), &old_root),
        (&old().signed_by(&intermediate), &root),
        (&authority("localhost").signed_by(&root), &root),
    ] {
        door.present(identity, trusted);
        door.opens(&door.local(FULL));
    }
}

#[test]
fn a_certificate_that_psql_distrusts_is_refused_unless_nothing_is_verified() {
    let (door, root) = Door::with_tls();
    let refused = |identity: &Identity, trusted: &Identity, cause: &str| {
        door.present(identity, trusted);
        door.refuses(&door.local(FULL), cause);
    };
    let (new, old) = (|| named("db", &["localhost"]), || named("localhost", &[]).version_1());
    let expired_root = authority("expired").expired().self_signed();
    let short_root = authority("short")
        .with(|it| it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)))
        .signed_by(&root);
    let unfit_issuers = [
        authority("root").self_signed(),
        authority("expired").expired().signed_by(&root),
        named("no CA", &["other.test"]).signed_by(&root),
        named("no CA", &[]).version_1().signed_by(&root),
        authority("too deep").signed_by(&short_root),
    ];
    for draft in [&new as &dyn Fn() -> _, &old] {
        refused(&draft().expired().signed_by(&root), &root, "has expired");
        refused(&draft().signed_by(&expired_root), &expired_root, UNTRUSTED);
        refused(&draft().self_signed(), &root, UNTRUSTED);
        for issuer in &unfit_issuers {
            refused(&draft().signed_by(issuer), &root, UNTRUSTED);
        }
    }
    let early = new().with(|it| it.not_before = rcgen::date_time_ymd(3000, 1, 1));
    refused(&early.signed_by(&root), &root, "not valid yet");
    let for_clients =
        new().with(|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]);
    refused(&for_clients.signed_by(&root), &root, UNTRUSTED);
    let expired_own = authority("localhost").expired().self_signed();
    refused(&expired_own, &expired_own, "has expired");
    door.opens(&door.local("sslmode=require"));
}

#[test]
fn a_ca_vouches_only_for_the_names_that_it_is_limited_to() {
    let (door, root) = Door::with_tls();
    let permitted_subtrees = vec![GeneralSubtree::DnsName("db.test".into())];
    let limits = NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() };
    let limited =
        authority("limited").with(|it| it.name_constraints = Some(limits)).signed_by(&root);
    let at = |host: &str| door.url(host, &format!("hostaddr=127.0.0.1&{FULL}"));
    door.present(&named("db", &["a.db.test"]).signed_by(&limited), &root);
    door.opens(&at("a.db.test"));
    let by_common_name = named("other.test", &[]).with(|it| it.is_ca = IsCa::ExplicitNoCa);
    for draft in [named("db", &["other.test"]), by_common_name] {
        door.present(&draft.signed_by(&limited), &root);
        door.refuses(&at("other.test"), "the server's certificate");
    }
}

#[test]
fn rows_flow_over_both_versions_of_tls_with_an_rsa_certificate_from_openssl() {
    let (door, _) = Door::with_tls();
    let make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout rsa.key -out rsa.pem";
    let mut openssl = std::process::Command::new("openssl");
    openssl.args(make.split(' ')).current_dir(door.rig.path(""));
    if let Err(error) = support::sandbox::output(openssl) {
        return support::left_out(&format!("openssl makes no certificate: {error}"));
    }
    let query = "sslmode=verify-full&sslrootcert=rsa.pem&channel_binding=require";
    let source = door.local(query);
    door.present_pem(&door.rig.read("rsa.pem"), &door.rig.read("rsa.key"));
    for (number, version) in [(1, "TLSv1.3"), (2, "TLSv1.2")] {
        door.set(&[("ssl_min_protocol_version", version), ("ssl_max_protocol_version", version)]);
        door.opens(&source);
        door.server.buy_many(number..=number, 2000);
        let expected: Vec<_> = (number * 2000 - 1999..=number * 2000).collect();
        assert_eq!(row_ids(&door.rig.drain(&["--source", &source])), expected);
    }
    let modern = door.local("sslmode=require&ssl_min_protocol_version=tlsv1.3");
    door.refuses(&modern, "the server refused TLS");

    let sink = source.replace("/postgres?", "/copy?");
    door.rig.ok(&["run", "--once", "--source", &source, "--sink", &sink]);
    door.rig.ok(&["verify", "--source", &source, "--sink", &sink]);
    let copy = support::Db::at(door.server.server.url("copy"));
    assert_eq!(copy.digest("purchases"), door.server.digest("purchases"));

    let elliptic = named("localhost", &[]).version_1().self_signed();
    door.present(&elliptic, &elliptic);
    door.opens(&door.local(FULL));
}

#[test]
fn channel_binding_require_takes_nothing_but_scram_over_tls() {
    let (door, _) = Door::with_tls();
    let require = door.local("channel_binding=require");
    door.opens(&require);
    door.opens(&door.local("channel_binding=disable"));
    for rule in ["hostssl all cdc all password", "hostssl all cdc all trust"] {
        door.admit(rule);
        door.refuses(&require, "does not bind the channel");
    }
    door.admit("host all cdc all scram-sha-256");
    door.refuses(&format!("{require}&sslmode=disable"), "does not bind the channel");
}

#[test]
fn a_client_certificate_logs_in() {
    let (door, root) = Door::with_tls();
    door.server.server.write("clients.crt", &root.certificate).unwrap();
    door.set(&[("ssl_ca_file", "clients.crt")]);
    door.admit("hostssl all cdc all cert");
    let hold = |name: &str, identity: &Identity| {
        door.write_private(&format!("{name}.crt"), &identity.chain);
        door.write_private(&format!("{name}.key"), &identity.key());
        door.local(&format!("sslmode=require&sslcert={name}.crt&sslkey={name}.key"))
    };
    door.refuses(&door.local("sslmode=require"), "sslcert=FILE");
    door.opens(&hold("ours", &named("cdc", &[]).signed_by(&authority("team").signed_by(&root))));
    door.refuses(&hold("theirs", &named("other", &[]).signed_by(&root)), "certificate auth");
    door.refuses(&door.local("sslmode=require&sslcert=ours.crt&sslkey=none.key"), "none.key");
    door.refuses(&door.local("sslmode=require&sslcert=ours.crt&sslkey=theirs.key"), "sslkey");

    hold(".postgresql/postgresql", &named("cdc", &[]).version_1().signed_by(&root));
    door.opens(&door.local(FULL));
}
