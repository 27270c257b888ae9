//! `cron` and `systemd`: print what has a supervisor keep `run` going. They install nothing.
//!
//! A supervisor starts `run` without this shell's variables, so the config file must say all. A
//! path stays one word whatever it holds, or is refused if the supervisor could not take it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nix::unistd::{User, geteuid};

use super::report::say;
use crate::config::setting::SETTINGS;
use crate::config::{Files, Settings};
use crate::error::{Error, Result};
use crate::pg::conninfo;
use crate::pg::quote::shell_word;
use crate::runtime::env::Env;

const USUAL_CONFIGS: [&str; 2] = ["walstep.env", "walstep.toml"];

/// Where and how `run` is to be started.
struct Launch {
    folder: String,
    program: String,
    config: String,
}

/// With `through_make`, the line runs `make run`, which first builds a checkout that has changed.
pub fn cron(config: Option<&str>, through_make: bool, env: &Env) -> Result<ExitCode> {
    let launch = Launch::find(config, env)?;
    say(launch.crontab_line(through_make));
    warn_of_surprises(&launch.config, "add that line", env);
    Ok(ExitCode::SUCCESS)
}

pub fn systemd(config: Option<&str>, env: &Env) -> Result<ExitCode> {
    let launch = Launch::find(config, env)?;
    let user = User::from_uid(geteuid()).ok().flatten();
    let user = user.map_or_else(|| geteuid().to_string(), |user| user.name);
    launch.unit(&user)?.lines().for_each(say);
    if geteuid().is_root() && env.get("SUDO_USER").is_some() {
        log::warn!("that unit runs walstep as root. To run it as yourself, print it without sudo");
    }
    warn_of_surprises(&launch.config, "start that unit", env);
    Ok(ExitCode::SUCCESS)
}

impl Launch {
    fn find(config: Option<&str>, env: &Env) -> Result<Self> {
        let usual = || USUAL_CONFIGS.into_iter().find(|name| Path::new(name).exists());
        let config = config.or(env.get("WALSTEP_CONFIG")).or_else(usual);
        let config = config.unwrap_or(USUAL_CONFIGS[0]);
        let not_a_flag = if config.starts_with('-') { "./" } else { "" };
        let folder = env::current_dir().map_err(|error| {
            Error::fatal(format!("cannot find the working directory: {error}"))
                .fix("Go to the folder that walstep is to run in")
        })?;
        let folder = as_typed(folder, env.get("PWD").map(PathBuf::from));
        let program = env::current_exe()
            .map_err(|error| Error::fatal(format!("cannot find this program's path: {error}")))?;
        let typed = PathBuf::from(env::args_os().next().unwrap_or_default());
        let on_path = env::split_paths(env.get("PATH").unwrap_or_default());
        let places = on_path.filter(|_| typed.components().count() == 1).chain([PathBuf::new()]);
        let program = as_typed(program, places.map(|place| folder.join(place).join(&typed)));
        Ok(Launch {
            folder: printable(&folder)?,
            program: printable(&program)?,
            config: printable(Path::new(&format!("{not_a_flag}{config}")))?,
        })
    }

    fn crontab_line(&self, through_make: bool) -> String {
        let Launch { folder, program, config } = self;
        let command = if through_make {
            format!("make -s run CONFIG={}", cron_word(&config.replace('$', "$$")))
        } else {
            format!("{} run --config {}", cron_word(program), cron_word(config))
        };
        format!("* * * * * cd {} && {command} 2>&1 | logger -t walstep", cron_word(folder))
    }

    /// systemd reads `%` anywhere, `\` and `"` in a command, and `$` in the command's arguments.
    fn unit(&self, user: &str) -> Result<String> {
        let Launch { folder, program, config } = self;
        if program.contains(['\\', '"', '\'']) {
            let cause =
                format!("systemd runs no program with a quote or \\ in its path: {program}");
            return Err(Error::usage(cause).fix("Install walstep in another folder"));
        }
        let name = config.rsplit('/').next().unwrap_or_default();
        // At the end of a line, a space would be dropped, and a backslash would join the next line.
        let end = if folder.ends_with([' ', '\\']) { "/" } else { "" };
        let config = config.replace('\\', r"\\").replace('"', "\\\"").replace('$', "$$");
        let unit = format!(
            r#"[Unit]
Description=walstep, as {name} says
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User={user}
WorkingDirectory={folder}{end}
ExecStart="{program}" run --config "{config}"
ExecReload="{program}" reload --config "{config}"
Restart=always
RestartSec=30
# A stop goes to walstep alone, which lets a handler finish its call.
KillMode=mixed

[Install]
WantedBy=multi-user.target"#
        );
        Ok(unit.replace('%', "%%"))
    }
}

/// Quotes a word for the shell. cron reads `%` as a line end, and some crons read `\\` as `\`.
fn cron_word(word: &str) -> String {
    word.split_inclusive('\\').map(shell_word).collect::<String>().replace('%', r"'\%'")
}

/// Prefers a path that leads to `real` through a symbolic link, since an upgrade may move the link.
fn as_typed(real: PathBuf, typed: impl IntoIterator<Item = PathBuf>) -> PathBuf {
    let Ok(canonical) = real.canonicalize() else { return real };
    let leads_there =
        |path: &PathBuf| path.is_absolute() && path.canonicalize().is_ok_and(|it| it == canonical);
    typed.into_iter().find(leads_there).map_or(real, |path| path.components().collect())
}

fn printable(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    text.map(str::to_owned).ok_or_else(|| {
        Error::usage(format!("{path:?} has a control character, or is not UTF-8"))
            .fix("Rename it, since a crontab or a unit cannot hold that path")
    })
}

/// Warns of what would make the supervisor's `run` fail, or differ from a `run` in this shell.
fn warn_of_surprises(config: &str, next_step: &str, env: &Env) {
    if !Path::new(config).is_file() {
        return log::warn!("write {config} before you {next_step}");
    }
    let bare = env.iter().filter(|(name, _)| ["HOME", "USER"].contains(name)).collect();
    let flags = |name: &str| (name == "config").then(|| vec![config.to_owned()]);
    let settings = Settings::gather(flags, bare, Files::default());
    if let Some(mistake) = &settings.mistake {
        return log::warn!("{mistake}");
    }
    if !settings.names_a_source() {
        log::warn!("{config} names no source. Add one before you {next_step}");
    }
    let variables = SETTINGS.iter().map(|setting| setting.variable());
    let others = conninfo::variables().chain(["XDG_STATE_HOME"]).map(String::from);
    let mut lost = Vec::from_iter(variables.chain(others));
    lost.retain(|name| env.get(name).is_some_and(|value| settings.env().get(name) != Some(value)));
    if !lost.is_empty() {
        log::warn!(
            "`run` will not get this shell's {}. See that {config} says the same before you \
             {next_step}",
            lost.join(", ")
        );
    }
}
