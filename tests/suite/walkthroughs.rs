//! Runs the guides to webhooks and to a reporting copy. Only their addresses are replaced.

use crate::support::{self, Done, Pg, Rig, binary, free_port, manual};

/// A `PATH` with walstep and the server's own psql, before `rest`.
fn path(source: &Pg, rest: &str) -> String {
    let programs = [binary(), source.server.program("psql")];
    let [walstep, psql] = programs.each_ref().map(|it| it.parent().unwrap().display());
    format!("{walstep}:{psql}:{rest}")
}

#[track_caller]
fn shell(rig: &Rig, script: &str) -> Done {
    rig.start_program("/bin/sh", &["-ec", script], |_| {}).wait().exits(0)
}

#[test]
fn the_guides_receiver_and_outbox_work_as_printed() {
    let Some(python) = support::path_with(&["python3"]) else { return };
    let source = Pg::start();
    let rig = Rig::new(&source).with_env("PATH", path(&source, &python));
    let port = free_port().unwrap().to_string();
    let block = |heading: &str, language: &str| {
        manual::blocks("guides/webhooks.md", heading, language)[0].replace("8000", &port)
    };

    shell(&rig, &block("Set up", "sh"));
    rig.write("receiver.py", block("A webhook", "python"));
    // The receiver ends with the shell that has started it.
    let script = block("A webhook", "sh").replace(" &\n", " &\ntrap 'kill $!' EXIT\n");
    assert_eq!(shell(&rig, &script).stdout, block("A webhook", "text"));

    shell(&rig, &block("An outbox", "sh")).prints(&[r#""op":"message""#, "restocked"]);
}

#[test]
fn the_reporting_copy_loads_follows_a_migration_and_is_repaired_as_printed() {
    let source = Pg::start();
    let reports = source.create_database("reports");
    let rig = Rig::bare().with_env("PATH", path(&source, "/usr/bin:/bin"));
    let mut exports = String::new();
    for heading in ["Start the copy", "Add indexes, and migrate as usual", "Check and repair"] {
        let block = |language: &str| {
            manual::blocks("guides/reporting-copy.md", heading, language).remove(0)
        };
        let script = block("sh")
            .replace("postgres://app@db/shop", source.url())
            .replace("postgres://keeper@reports/shop", reports.url());
        let printed = shell(&rig, &format!("{exports}{script}")).stdout;
        assert!(printed.ends_with(&format!("\n{}", block("text"))), "{heading}: {printed}");
        exports.extend(script.split_inclusive('\n').filter(|line| line.starts_with("export ")));
    }
    assert_eq!(reports.digest("orders"), source.digest("orders"));
}
