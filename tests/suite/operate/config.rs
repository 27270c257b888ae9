//! The config file, as people and their editors save it, and the example that they start from.

use std::collections::BTreeSet;

use walstep::config::setting::SETTINGS;

use crate::support::{Pg, Receiver, Rig, json_lines, row_ids};

const EXAMPLE: &str = include_str!("../../../docs/walstep.env.example");

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let mut rig = Rig::shop(&source);
    rig.unset_env("WALSTEP_SOURCE");
    let pairs = [
        ("WALSTEP_SOURCE", source.url().to_owned()),
        ("WALSTEP_SINK", receiver.as_ntfy()),
        ("WALSTEP_MESSAGE", r"Café #{{ after.id }} = $HOME \n 🛒".to_owned()),
    ];
    let lines = |shape: &str| -> String {
        pairs.iter().map(|(key, value)| shape.replace("{k}", key).replace("{v}", value)).collect()
    };
    let windows = lines("{k}={v}\r\n");
    let files = [
        lines("{k}={v}\n").into_bytes(),
        lines("{k}={v}\r").into_bytes(),
        lines("{k}={v}\r\r\n").into_bytes(),
        lines("{k}={v}\u{2028}").into_bytes(),
        format!("\u{feff}{}", windows.trim_end()).into_bytes(),
        utf16(&format!("\u{feff}{windows}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{windows}"), u16::to_be_bytes),
        lines("\n  # a = comment\n\t{k} \t= {v}\u{a0} \n").into_bytes(),
        lines("export {k}=\"{v}\"\n").into_bytes(),
        lines("export  {k} = '{v}' \nOTHER_PROGRAM=1\n").into_bytes(),
        [b"# caf\xe9\n", windows.repeat(2).as_bytes()].concat(),
    ];
    for (file, id) in files.iter().zip(1..) {
        rig.write("shop.env", file);
        source.buy(id..=id);
        rig.ok(&["run", "--once", "--config", "shop.env"]);
        assert_eq!(receiver.messages().pop().unwrap(), format!(r"Café #{id} = $HOME \n 🛒"));
    }
}

#[test]
fn utf16_without_its_mark_is_not_guessed_at() {
    let rig = Rig::bare();
    for (name, unit) in [("a.env", u16::to_le_bytes as fn(_) -> _), ("a.toml", u16::to_be_bytes)] {
        rig.write(name, utf16("WALSTEP_SLOT=shop\n", unit));
        rig.run(&["run", "--config", name]).exits(2).says(&["line 1", "Save the file as UTF-8"]);
    }
}

#[test]
fn a_line_that_cannot_be_read_is_named_with_its_cause_and_without_its_value() {
    let rig = Rig::bare();
    for (line, cause) in [
        (&b"WALSTEP_SINC=s3cr3t"[..], "Did you mean WALSTEP_SINK?"),
        (b"walstep_token=s3cr3t", "Did you mean WALSTEP_TOKEN?"),
        (b"--retry-for=s3cr3t", "Did you mean WALSTEP_RETRY_FOR?"),
        (b"WALSTEP_TABLE=s3cr3t", "as a flag"),
        (b"WALSTEP_TOKEN: s3cr3t", "NAME=value"),
        (b"postgres://u:s3cr3t@localhost/shop?sslmode=require", "NAME=value"),
        (b"WALSTEP_TOKEN=\"s3cr3t", "closing \""),
        (b"WALSTEP_TOKEN='s3cr3t' # ours", "a line of its own"),
        ("WALSTEP_TOKEN=“s3cr3t”".as_bytes(), "typographic"),
        (b"WALSTEP_TOKEN=s3cr3t\xe9", "UTF-8"),
        (b"WALSTEP_SOURCE=s3cr3t", "already set on line 2"),
        (b"WALSTEP_SINK=htps://localhost/s3cr3t", "ntfy+https://"),
        (b"WALSTEP_TIMEOUT=5s # short", "a line of its own"),
        (b"WALSTEP_TIMEOUT=5", "such as 500ms"),
        (b"WALSTEP_MAX_LAG=1,5GB", "such as 96KiB"),
        (b"WALSTEP_SLOT=Shop", "lower-case"),
    ] {
        rig.write("shop.env", [b"# shop\r\nWALSTEP_SOURCE=host=/nowhere\r\n", line].concat());
        let done = rig.run(&["run", "--once", "--config", "shop.env"]);
        done.exits(2).says(&["shop.env, line 3", cause]).hides(&["s3cr3t"]);
    }
    rig.run(&["run", "--config", "missing.env"]).exits(2).says(&["missing.env", "--config"]);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let mut rig = Rig::bare().with_env("WALSTEP_CONFIG", "shop.env");
    rig.write("shop.env", "WALSTEP_SLOT=file\nWALSTEP_STATE_DIR=~/state\nWALSTEP_BATCH=unused");
    rig.ok(&["stop"]).prints(&[rig.path("state/file").to_str().unwrap()]);
    rig.set_env("WALSTEP_SLOT", "variable");
    rig.ok(&["stop"]).prints(&["state/variable"]);
    rig.ok(&["stop", "--slot", "flag"]).prints(&["state/flag"]);
}

#[test]
fn the_example_and_the_manual_name_every_setting() {
    let lines = EXAMPLE.lines().filter_map(|line| line.trim_start_matches('#').split_once('='));
    let named: BTreeSet<_> =
        lines.map(|(key, _)| key.to_owned()).filter(|key| key.starts_with("WALSTEP_")).collect();
    assert_eq!(named, SETTINGS.iter().map(|setting| setting.variable()).collect());
    for setting in SETTINGS {
        let manual = include_str!("../../../docs/reference/settings.md");
        assert!(manual.contains(&format!("`--{}", setting.name)), "{}", setting.name);
    }
}

#[test]
fn the_example_works_as_it_stands_and_with_every_setting_turned_on() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = Rig::shop(&source).with_env("WALSTEP_CONFIG", "walstep.env");
    rig.write("walstep.env", EXAMPLE);
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    assert_eq!(row_ids(&json_lines(&rig.read("events.jsonl"))), [1]);

    source.sql("ALTER TABLE purchases ADD card_number text");
    rig.write("walstep.env", EXAMPLE.replace("\n#WALSTEP_", "\nWALSTEP_"));
    let root = super::certificates::authority("root").self_signed();
    let rig = rig
        .with_env("WALSTEP_ALERT", receiver.url())
        .with_env("WALSTEP_PING_URL", receiver.url())
        .with_env("WALSTEP_CA_FILE", "ca.pem");
    rig.write("ca.pem", root.certificate);
    rig.ok(&["run", "--once", "--sink", &receiver.url()]);
    source.buy(2..=2);
    rig.ok(&["run", "--once", "--sink", &receiver.as_ntfy(), "--when", "true"]);
    let posts = receiver.requests().into_iter().filter(|it| it.method == "POST");
    assert_eq!(posts.map(|it| it.message()).collect::<Vec<_>>(), ["buyer 2 bought 3 for $19.90"]);
}

#[test]
fn an_error_names_the_line_of_its_setting_and_the_flags_that_its_fix_needs() {
    let source = Pg::start();
    let rig = Rig::new(&source);
    rig.write("shop.env", "\nWALSTEP_WHEN=after.id >");
    rig.run(&["run", "--config", "shop.env"]).exits(2).says(&["WALSTEP_WHEN (shop.env, line 2)"]);
    rig.run(&["run", "--slot", "other"]).exits(1).says(&["`walstep init", "the same --slot"]);
}

#[test]
fn a_slip_that_would_leak_a_column_or_drop_the_outbox_is_refused() {
    let rig = Rig::bare().with_env("WALSTEP_SOURCE", "host=/nowhere");
    rig.write("walstep.env", "WALSTEP_OUTBOX=orders # for the warehouse");
    let once = ["run", "--once", "--retry-for", "0"];
    rig.run(&[&once[..], &["--config", "walstep.env"]].concat())
        .exits(2)
        .says(&["line of its own"]);
    let rig = rig.with_env("WALSTEP_EXCLUDE_COLUMNS", "users.pw");
    rig.run(&once).exits(2).says(&["Did you mean WALSTEP_EXCLUDE_COLUMN?"]);
}
