//! The way to a webhook and to ntfy: certificates, slow links, and the proxy variables.
//!
//! Proxy tests name the receiver `0.0.0.0`, which reaches this machine without being a loopback
//! address or needing DNS.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::relay::Relay;
use crate::support::{self, Pg, Receiver, Reply, Rig};

/// A certificate for `host` and its key. The root that signed it is written to `ca.pem`.
fn certificate(rig: &Rig, host: &str) -> (rcgen::Certificate, KeyPair) {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name.push(rcgen::DnType::CommonName, "test root");
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    rig.write("ca.pem", root.pem());
    let key = KeyPair::generate().unwrap();
    (CertificateParams::new([host.into()]).unwrap().signed_by(&key, &root).unwrap(), key)
}

fn https_receiver(rig: &Rig, host: &str) -> Receiver {
    let (certificate, key) = certificate(rig, host);
    receiver_with(certificate, &key, |tcp| tcp)
}

fn receiver_with<S: Read + Write + Send + 'static>(
    certificate: rcgen::Certificate,
    key: &KeyPair,
    link: fn(TcpStream) -> S,
) -> Receiver {
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    #[allow(deprecated, reason = "rustls would rather we took aws-lc, which is slow to build")]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![certificate.into()], key.into()).unwrap());
    let wrap =
        move |tcp| StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), link(tcp));
    Receiver::start_on(0, wrap, |_| Reply::OK)
}

#[test]
fn a_webhook_over_https_needs_a_trusted_root_and_the_right_name() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    let receiver = https_receiver(&rig, "localhost");
    let [right, wrong] = ["localhost", "127.0.0.1"]
        .map(|host| format!("https://{host}:{}/private-path", receiver.port()));
    source.buy(1..=2);

    let untrusted = rig.run(&["run", "--once", "--sink", &right, "--dead-letter", "dead"]);
    untrusted.exits(1).says(&["certificate", "--ca-file"]).hides(&["private-path"]);
    let misnamed = rig.run(&["run", "--once", "--sink", &wrong, "--ca-file", "ca.pem"]);
    misnamed.exits(1).says(&["certificate"]);
    rig.write("empty.pem", "no certificate here");
    for file in ["missing.pem", "empty.pem"] {
        rig.run(&["run", "--once", "--sink", &right, "--ca-file", file]).exits(2).says(&[file]);
    }
    assert_eq!((receiver.count(), rig.read("dead")), (0, String::new()));

    rig.ok(&["run", "--once", "--sink", &right, "--ca-file", "ca.pem"]);
    assert!(
        receiver.requests().iter().all(|it| it.connection == receiver.requests()[0].connection)
    );

    // The system's roots count, and --ca-file adds to them.
    std::fs::rename(rig.path("ca.pem"), rig.path("system.pem")).unwrap();
    rig.set_env("SSL_CERT_FILE", rig.path("system.pem"));
    certificate(&rig, "unrelated");
    source.buy(3..=3);
    rig.ok(&["run", "--once", "--sink", &right, "--ca-file", "ca.pem"]);
    assert_eq!(receiver.row_ids(), [1, 2, 3]);
}

#[test]
fn a_self_signed_certificate_counts_when_it_is_in_the_ca_file_and_names_the_host() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    // The first is what `openssl req -x509 -subj /CN=localhost` makes.
    let as_openssl = |year| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "localhost");
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        params
    };
    let serve = |params: CertificateParams| {
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        rig.write("own.pem", certificate.pem());
        receiver_with(certificate, &key, |tcp| tcp)
    };
    let run = |host: &str, receiver: &Receiver, file: &str| {
        let sink = format!("https://{host}:{}", receiver.port());
        rig.run(&["run", "--once", "--sink", &sink, "--ca-file", file])
    };
    rig.write(
        "other.pem",
        as_openssl(2999).self_signed(&KeyPair::generate().unwrap()).unwrap().pem(),
    );
    let kinds = [as_openssl(2999), CertificateParams::new(["localhost".into()]).unwrap()];
    for (id, params) in (1..).zip(kinds) {
        let receiver = serve(params);
        source.buy(id..=id);
        run("localhost", &receiver, "other.pem").exits(1).says(&["certificate", "--ca-file"]);
        run("127.0.0.1", &receiver, "own.pem").exits(1).says(&["certificate"]);
        run("localhost", &receiver, "own.pem").exits(0);
        assert_eq!(receiver.row_ids(), [id]);
    }
    source.buy(3..=3);
    run("localhost", &serve(as_openssl(2001)), "own.pem").exits(1).says(&["certificate", "xpired"]);
}

/// The receiving end of a link that carries at most 2 MB a second.
struct Slow(TcpStream);

impl Read for Slow {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = buffer.len().min(20_000);
        let count = self.0.read(&mut buffer[..room])?;
        std::thread::sleep(Duration::from_micros(count as u64 / 2));
        Ok(count)
    }
}

impl Write for Slow {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[ignore = "runs in make test-long"]
#[test]
fn a_large_event_passes_a_slow_link_and_a_peer_that_takes_nothing_is_given_up() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_TIMEOUT", "1500ms");
    source.sql("INSERT INTO purchases (id, buyer) VALUES (1, repeat('x', 9000000))");

    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let sink = format!("http://{}", deaf.local_addr().unwrap());
    rig.run(&["run", "--once", "--sink", &sink, "--retry-for", "0"])
        .exits(75)
        .says(&[&sink, "timed out"]);

    let (certificate, key) = certificate(&rig, "localhost");
    let receiver = receiver_with(certificate, &key, Slow);
    let sink = format!("https://localhost:{}", receiver.port());
    rig.ok(&["run", "--once", "--sink", &sink, "--ca-file", "ca.pem"]);
    assert_eq!((receiver.count(), receiver.row_ids()), (1, vec![1]));
}

#[test]
fn ntfy_over_https_needs_a_trusted_root() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let (certificate, key) = certificate(&rig, "127.0.0.1");
    let files = [("server.pem", certificate.pem()), ("server.key", key.serialize_pem())];
    let [certificate, key] = files.map(|(name, pem)| rig.write(name, pem).display().to_string());
    let address = format!("127.0.0.1:{}", support::free_port().unwrap());
    let settings = [("listen-https", &*address), ("cert-file", &certificate), ("key-file", &key)];
    let Some(ntfy) = support::ntfy_with(&settings) else { return };
    source.buy(1..=1);

    let run = ["run", "--once", "--sink", &format!("ntfy+https://{address}/private-topic")];
    rig.run(&run).exits(1).says(&["certificate", "--ca-file"]).hides(&["private-topic"]);
    rig.ok(&[&run[..], &["--ca-file", "ca.pem"]].concat());
    assert_eq!(ntfy.read("private-topic").unwrap().len(), 1);
}

#[test]
fn the_proxy_variables_are_read_as_curl_reads_them_and_loopback_goes_direct() {
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_CA_FILE", "ca.pem");
    let (plain, secure) = (Receiver::ok(), https_receiver(&rig, "0.0.0.0"));
    let cases = [
        ("https://0.0.0.0", "HTTPS_PROXY", "", true),
        ("https://0.0.0.0", "https_proxy", "other.invalid", true),
        ("https://0.0.0.0", "ALL_PROXY", "", true),
        ("http://0.0.0.0", "http_proxy", "", true),
        ("ntfy+https://0.0.0.0", "HTTPS_PROXY", "", true),
        ("http://0.0.0.0", "HTTPS_PROXY", "", false),
        ("https://0.0.0.0", "http_proxy", "", false),
        ("https://0.0.0.0", "HTTPS_PROXY", "other.invalid, 0.0.0.0", false),
        ("https://0.0.0.0", "HTTPS_PROXY", "*", false),
        ("http://127.0.0.1", "http_proxy", "", false),
        ("http://localhost", "ALL_PROXY", "", false),
    ];
    for (id, case @ (origin, variable, no_proxy, is_proxied)) in (1..).zip(cases) {
        let receiver = if origin.contains("https") { &secure } else { &plain };
        let proxy = Relay::proxy_to(receiver.port());
        let before = receiver.count();
        source.buy(id..=id);
        let sink = format!("{origin}:{}/sales", receiver.port());
        let run = rig.start_with(&["run", "--once", "--sink", &sink], |command| {
            command.env(variable, format!("http://clerk:hush@127.0.0.1:{}", proxy.port()));
            command.env("NO_PROXY", no_proxy);
        });
        run.wait().exits(0).hides(&["hush"]);
        assert_eq!(receiver.count(), before + 1, "{case:?}");
        assert_eq!(proxy.tunnels().len(), usize::from(is_proxied), "{case:?}");
        for head in proxy.tunnels() {
            let connect = format!("CONNECT 0.0.0.0:{} ", receiver.port());
            support::assert_mentions(&head, &[&connect, "Basic Y2xlcms6aHVzaA=="]);
        }
    }
}
