//! `walstep cron` and `walstep systemd`, from an installed binary and from a checkout.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use super::assert_systemd_accepts;
use crate::support::{Done, Pg, Rig, assert_mentions, binary, row_ids};

const FOLDER: &str = r"it's 100% \\ $HOME";
const CONFIG: &str = r#"my "shop" $x %d.env"#;

/// Runs a command in [`FOLDER`], with walstep installed in `~/bin` as a symbolic link.
fn shell(rig: &Rig, command: &str) -> Done {
    let in_folder = |it: &mut Command| _ = it.current_dir(rig.path(FOLDER));
    rig.start_program("sh", &["-c", command, "sh", CONFIG], in_folder).wait()
}

fn install(rig: Rig) -> Rig {
    for folder in ["bin", FOLDER] {
        fs::create_dir(rig.path(folder)).unwrap();
    }
    symlink(binary(), rig.path("bin/walstep")).unwrap();
    let logger = rig.write("bin/logger", "#!/bin/sh\ncat");
    fs::set_permissions(logger, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", rig.path("bin").display());
    rig.with_env("PATH", path)
}

/// What cron gives the shell: the command up to its first bare `%`, without cron's own escapes.
fn as_cron_reads(line: &str) -> String {
    let command = line.strip_prefix("* * * * * ").unwrap().replace(r"\\", r"\");
    command.replace(r"\%", "\0").split('%').next().unwrap().replace('\0', "%")
}

#[test]
fn the_crontab_line_starts_the_stream_whatever_its_paths_hold() {
    let source = Pg::start();
    let mut rig = install(Rig::shop(&source));
    let config = format!("{FOLDER}/{CONFIG}");
    let print = r#"walstep cron --config "$1""#;
    shell(&rig, print).exits(0).says(&["write", "before you add that line"]);
    rig.write(&config, "WALSTEP_SINK=file:events");
    shell(&rig, print).exits(0).says(&["names no source", "WALSTEP_SOURCE"]).hides(&["postgres:"]);
    rig.write(&config, format!("WALSTEP_SINK=file:events\nWALSTEP_SOURCE={}", source.url()));
    let installed = shell(&rig, print).exits(0).prints(&["/bin/walstep run"]);
    assert_eq!(installed.stderr, "");
    shell(&rig, &format!("PGSSLMODE=require {print}")).exits(0).says(&["this shell's PGSSLMODE"]);
    if cfg!(target_os = "linux") {
        shell(&rig, &format!("{print} >/dev/full")).exits(75).says(&["cannot write to stdout"]);
    }
    rig.unset_env("WALSTEP_SOURCE");

    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/Makefile"), rig.path(FOLDER).join("Makefile"))
        .unwrap();
    let binary = binary().display().to_string();
    // Under `-e`, a variable replaces the Makefile's own.
    let rig = rig.with_env("MAKEFLAGS", "-e").with_env("SOURCES", " ").with_env("BINARY", binary);
    let of_checkout = shell(&rig, r#"make cron CONFIG='my "shop" $$x %d.env'"#).exits(0);
    let of_checkout = of_checkout.prints(&["make -s run CONFIG="]);

    for (id, line) in [(1, installed.stdout), (2, of_checkout.stdout)] {
        source.buy(id..=id);
        let mut job = rig.start_program("sh", &["-c", &as_cron_reads(&line)], |_| {});
        let delivered = || row_ids(&rig.json_lines(&format!("{FOLDER}/events")));
        job.wait_for("the row", |_| delivered().last() == Some(&id));
        shell(&rig, r#"walstep stop --config "$1""#).exits(0);
        job.wait().exits(0);
    }
}

#[test]
fn the_unit_names_the_installed_binary_and_refuses_a_path_that_would_add_a_line() {
    let rig = install(Rig::bare());
    let unit = shell(&rig, r#"walstep systemd --config "$1""#).exits(0).stdout;
    let command = r#"/bin/walstep" reload --config "my \"shop\" $$x %%d.env""#;
    assert_mentions(&unit, &[command, r"/it's 100%% \\ $HOME", "\nUser="]);
    for command in ["cron", "systemd"] {
        let refusal = rig.run(&[command, "--config", "a\nUser=root"]).exits(2);
        assert_eq!(refusal.says(&["control character"]).stdout, "");
    }
    rig.write("walstep.toml", "sorce = 'x'");
    rig.ok(&["systemd"]).prints(&["--config \"walstep.toml\""]).says(&["line 1"]);

    assert_systemd_accepts(&rig, unit);
}
