//! What a machine is set up with: secrets in files, the systemd unit, completions and man pages.

use std::fs;

use standardwebhooks::Webhook;
use ureq::http::{HeaderMap, HeaderName};

use super::assert_systemd_accepts;
use crate::support::{Done, Pg, Receiver, Rig, assert_mentions, binary};

const OLD: &str = "whsec_b2xkIG9sZCBvbGQgb2xkIG9sZCBvbGQgb2xkIG9sZCA=";
const NEW: &str = "whsec_bmV3IG5ldyBuZXcgbmV3IG5ldyBuZXcgbmV3IG5ldyA=";

#[test]
fn secrets_come_from_files_as_people_save_them_and_two_of_them_both_sign() {
    let source = Pg::start();
    let (hook, phone) = (Receiver::ok(), Receiver::ok());
    let rig = Rig::shop(&source)
        .with_env("WALSTEP_SOURCE", "")
        .with_env("WALSTEP_SOURCE_FILE", "~/source")
        .with_env("WALSTEP_CONFIG", "walstep.toml");
    rig.write("source", format!("\u{feff}{}\r\n", source.url()));
    rig.write("hook", hook.url() + "\n");
    rig.write("secrets", format!("{OLD} {NEW}\n"));
    rig.write("token", "tk_own\n");
    rig.write(
        "walstep.toml",
        format!(
            "source = 'postgres://weaker.invalid'\ntoken = 'tk_default'\n\
             [[route]]\nname = 'hook'\nsink-file = 'hook'\nsecret-file = 'secrets'\n\
             [[route]]\nname = 'phone'\nsink = '{}'\ntoken-file = 'token'",
            phone.as_ntfy()
        ),
    );
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    assert_eq!(phone.accepted()[0].header("authorization"), Some("Bearer tk_own"));
    let request = &hook.accepted()[0];
    let parse = |(name, value): (&String, &String)| {
        (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
    };
    let headers: HeaderMap = request.headers.iter().map(parse).collect();
    for secret in [OLD, NEW] {
        Webhook::new(secret).unwrap().verify(&request.body, &headers).unwrap();
    }

    let place = "secret-file (walstep.toml, line 6)";
    for (content, cause) in [
        (b"\n".to_vec(), "is empty"),
        (vec![0xff; 9], "not UTF-8"),
        (vec![b'a'; 70_000], "64 KiB"),
        (format!("{OLD} {NEW} {NEW}").into(), "more than two"),
        (format!("{OLD} s3cr3t").into(), "not whsec_"),
    ] {
        rig.write("secrets", content);
        rig.run(&["run", "--once"]).exits(2).says(&[place, cause]).hides(&[OLD, "s3cr3t"]);
    }
    // systemd shows a credential to the service alone, and other commands do not need it.
    fs::remove_file(rig.path("secrets")).unwrap();
    rig.run(&["run", "--once"]).exits(2).says(&[place, "cannot read"]);
    rig.write("secrets", OLD);
    rig.ok(&["run", "--once"]);
    fs::remove_file(rig.path("secrets")).unwrap();
    rig.write("walstep.toml", rig.read("walstep.toml") + "\n# changed since the last run");
    rig.ok(&["status"]);
    rig.ok(&["status", "--source-file", "source"]);
    let both = ["status", "--source", source.url(), "--source-file", "source"];
    rig.run(&both).exits(2).says(&["--source-file: --source is set too"]);
    rig.run(&["status", "--source-file", "s3cr3t"]).exits(2).hides(&["s3cr3t"]);
    rig.write("alert", "file:alerts");
    rig.write("secrets", OLD);
    rig.run(&["doctor", "--alert-file", "alert"]).exits(2).says(&["--alert-file", "ntfy"]);
}

/// Runs a target with the binary under test, which it is told not to build.
fn make(rig: &Rig, args: &[&str]) -> Done {
    let binary = binary().display().to_string();
    let given = ["-s", "-o", &binary, &format!("BINARY={binary}")];
    let in_checkout =
        |it: &mut std::process::Command| _ = it.current_dir(env!("CARGO_MANIFEST_DIR"));
    rig.start_program("make", &[&given, args].concat(), in_checkout).wait().exits(0)
}

#[test]
fn systemd_accepts_the_unit_that_make_prints() {
    let rig = Rig::bare();
    let config = rig.write(r#"my "shop" 100%.toml"#, "");
    let unit = make(&rig, &["systemd", &format!("CONFIG={}", config.display())]).stdout;
    assert_mentions(
        &unit,
        &[r#"/my \"shop\" 100%%.toml""#, "\nRestart=always\n", "\" reload --config "],
    );
    assert_systemd_accepts(&rig, unit);
}

#[test]
fn make_install_brings_man_pages_and_completions_that_know_the_settings() {
    let rig = Rig::bare();
    make(&rig, &["install", "PREFIX=~/local"]);
    assert_mentions(
        &rig.read("local/share/man/man1/walstep.1"),
        &[".TH walstep 1", r"walstep\-run(1)"],
    );
    let page = rig.read("local/share/man/man1/walstep-run.1");
    assert_mentions(&page, &[".TH walstep-run 1", r"\-\-max\-delay"]);
    for script in ["zsh/site-functions/_walstep", "fish/vendor_completions.d/walstep.fish"] {
        assert_mentions(&rig.read(&format!("local/share/{script}")), &["max-delay"]);
    }
    let complete = "source local/share/bash-completion/completions/walstep
        COMP_WORDS=(walstep run --max-d) COMP_CWORD=2; _walstep walstep --max-d run
        echo ${COMPREPLY[@]}";
    let done = rig.start_program("bash", &["-c", complete], |_| {}).wait().exits(0);
    assert_eq!(done.stdout, "--max-delay\n");
    rig.run(&["completions", "csh"]).exits(2).says(&["bash"]);
    rig.run(&["man", "walk"]).exits(2).says(&["no such command"]);
}
