//! `walstep demo`, and the `make run` that leads to it or to a real stream.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::{self, BINARY, Pg, Rig, row_ids, sandbox, wait_for};

/// A user whose temporary folder is `tmp`, who has Postgres, and who has set `PGHOST` and the like.
fn visitor() -> Rig {
    let rig = Rig::bare();
    fs::create_dir(rig.path("tmp")).unwrap();
    for folder in ["", "tmp"] {
        fs::set_permissions(rig.path(folder), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let tmp = rig.path("tmp");
    rig.with_env("TMPDIR", tmp)
        .with_env("PG_BIN", sandbox::find_postgres().unwrap())
        .with_env("PGHOST", "/nonexistent")
        .with_env("PGOPTIONS", "-c no_such_setting=1")
        .with_env("WALSTEP_SLOT", "the_users_own")
        .with_env("WALSTEP_SINK", "file:the_users_own")
}

fn leftovers(rig: &Rig) -> usize {
    fs::read_dir(rig.path("tmp")).unwrap().count()
}

#[test]
fn the_demo_shows_its_six_steps_and_leaves_nothing_behind() {
    if !support::has_ntfy() {
        return;
    }
    let rig = visitor().with_env("NTFY_BIN", sandbox::find_ntfy().unwrap());
    let shown = rig.ok(&["demo"]).prints(&[
        "Read back from ntfy: teapot sold, mug sold, kettle sold, spoon sold, tray sold\n",
        "Read back from ntfy: mug sold, kettle sold\n",
        "timed out",
        "the copy ends at 4",
        "route warehouse: leaving it behind",
        "the warehouse has caught up",
        "The pause has lasted",
        "no order failed or was lost",
    ]);
    assert_eq!(shown.stdout.matches(" notified ").count(), 9 + 1, "nine events and one claim");
    assert_eq!((leftovers(&rig), shown.stderr.as_str()), (0, ""));
    assert!(!rig.path("the_users_own").exists() && !rig.path(".local").exists());
}

#[ignore = "runs in make test-long"]
#[test]
fn with_an_unrelated_program_for_ntfy_the_demo_says_so_and_uses_stdout() {
    let rig = visitor().with_env("NTFY_BIN", "/bin/echo");
    let shown = rig.ok(&["demo"]).prints(&["instead of ntfy", "needs ntfy", "the copy ends at 4"]);
    assert_eq!(shown.stdout.matches(r#""op":"insert""#).count(), 7);
}

#[ignore = "runs in make test-long"]
#[test]
fn the_demo_cleans_up_after_an_interrupt_and_even_after_kill_nine() {
    let rig = visitor();
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let mut demo = rig.start(&["demo"]);
        demo.wait_for("the first step", |demo| demo.stdout().contains("1. Five"));
        let shown = demo.stdout();
        let port = shown.split("on port ").nth(1).and_then(|rest| rest.split('.').next()).unwrap();
        demo.signal(signal);
        assert_eq!(demo.wait().code, (signal == libc::SIGINT).then_some(0));
        let listening = || std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok();
        wait_for("nothing is left", || leftovers(&rig) == 0 && !listening());
    }
}

#[test]
fn a_demo_that_cannot_find_its_programs_says_which_setting_is_wrong() {
    let rig = visitor().with_env("PG_BIN", "/nonexistent");
    rig.run(&["demo"]).exits(1).says(&["PG_BIN", "initdb"]);
    assert_eq!(leftovers(&rig), 0);
}

/// Makes the rig's folder a checkout whose binary is built, and where cargo is not to be had.
fn checkout(rig: &Rig) {
    let makefile = Path::new(env!("CARGO_MANIFEST_DIR")).join("Makefile");
    fs::copy(makefile, rig.path("Makefile")).unwrap();
    for folder in ["src", "sql", "target/release"] {
        fs::create_dir_all(rig.path(folder)).unwrap();
    }
    for source in ["Cargo.toml", "Cargo.lock", "src/main.rs"] {
        fs::File::create(rig.path(source)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    std::os::unix::fs::symlink(BINARY, rig.path("target/release/walstep")).unwrap();
}

fn make(rig: &Rig, arguments: &[&str]) -> support::Running {
    rig.start_program("make", arguments, |make: &mut Command| _ = make.env("CARGO", "false"))
}

#[test]
fn make_run_uses_the_config_echoes_nothing_and_builds_only_what_is_stale() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    rig.unset_env("WALSTEP_SOURCE");
    checkout(&rig);
    make(&rig, &["run", "CONFIG=walstep.env"]).wait().exits(2).says(&["walstep.env"]);

    rig.write("walstep.env", format!("WALSTEP_SOURCE={}\n", source.url()));
    source.buy(1..=1);
    let mut first = make(&rig, &["run"]);
    assert_eq!(row_ids(&first.wait_for_events(1)), [1]);
    let second = make(&rig, &["run", "CONFIG=walstep.env"]).wait().exits(0);
    assert_eq!(second.stdout + &second.stderr, "");
    rig.ok(&["stop", "--config", "walstep.env"]);
    first.wait().exits(0);

    fs::remove_file(rig.path("walstep.env")).unwrap();
    rig.write("walstep.toml", format!("source = '{}'\n", source.url()));
    make(&rig, &["cron"]).wait().exits(0).prints(&["run CONFIG=walstep.toml "]);
    source.buy(2..=2);
    let mut from_toml = make(&rig, &["run"]);
    assert_eq!(row_ids(&from_toml.wait_for_events(1)), [2]);
    rig.ok(&["stop", "--config", "walstep.toml"]);
    from_toml.wait().exits(0);

    rig.write("src/main.rs", "newer than the binary");
    make(&rig, &["run"]).wait().exits(2).says(&["Rust"]);
}
