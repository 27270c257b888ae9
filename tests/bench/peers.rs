//! The other readers of a slot: the Node library pg-logical-replication, and the server itself.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use crate::stage::Source;
use crate::support::{Running, sandbox};

const PACKAGE: &str = "pg-logical-replication@2.5.0";
const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");

pub fn install_library() {
    let mut npm = Command::new("npm");
    npm.args(["install", "--prefer-offline", "--ignore-scripts", "--prefix", FOLDER, PACKAGE]);
    sandbox::output(npm).expect("the benchmark needs Node and npm");
}

pub fn start_library(source: &Source, slot: &str, rows: i64, output: File) -> Running {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/peer.js");
    let args = [script, source.pg.url(), slot, &rows.to_string()];
    source.rig.start_program("node", &args, |command| {
        command.env("NODE_PATH", Path::new(FOLDER).join("node_modules")).stdout(output);
    })
}

/// The ceiling for any reader: the server decodes the slot for itself, and sends nothing.
pub fn count(source: &Source, slot: &str, rows: i64) {
    let inserts = source.pg.number(&format!(
        "SET work_mem = '1GB';
         SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
             '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', 'bench')
         WHERE get_byte(data, 0) = ascii('I')"
    ));
    assert_eq!(inserts, rows);
}
