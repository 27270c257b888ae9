//! Arguments, settings and the commands. Only this layer prints.

mod args;
mod asking;
mod backfill;
mod cutover;
mod doctor;
mod drop;
mod exclusions;
mod guards;
mod init;
mod instance;
mod logging;
mod manual;
mod refusal;
mod reload;
mod replay;
mod report;
mod run;
mod settings;
mod snapshot;
mod status;
mod supervisor;
mod tail;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::ArgMatches;

use crate::config::{Files, Settings};
use crate::error::{Error, Kind, Result};
use crate::pipeline::Goal;
use crate::runtime::{shutdown, watchdog};
use crate::{demo, state};
use reload::handover;
use settings::{environment, settings_of};

pub fn main() -> ExitCode {
    let matches = match args::command().try_get_matches() {
        Ok(matches) => matches,
        Err(complaint) => return usage(&complaint),
    };
    let Some((command, matches)) = matches.subcommand() else { return ExitCode::SUCCESS };
    let only_reports = matches!(command, "cron" | "systemd" | "status" | "doctor" | "verify");
    let outcome = dispatch(command, matches).and_then(|code| {
        if only_reports { report::require_printed().map(|()| code) } else { Ok(code) }
    });
    outcome.unwrap_or_else(|error| {
        // The settings may have failed before the log could start.
        logging::start(None);
        if error.kind() != Kind::Stopped {
            log::error!("{error}");
        }
        error.kind().exit_code().into()
    })
}

fn dispatch(command: &str, matches: &ArgMatches) -> Result<ExitCode> {
    shutdown::handle_signals()?;
    watchdog::start()?;
    let text = |name| matches.try_get_one::<String>(name).ok().flatten().map(String::as_str);
    match (command, matches.try_get_one("shell").ok().flatten()) {
        ("demo", _) => {
            logging::start(None);
            return demo::run().map(|()| ExitCode::SUCCESS);
        }
        ("completions", Some(&shell)) => return manual::completions(shell),
        ("cron", _) => {
            logging::start(None);
            return supervisor::cron(text("config"), matches.get_flag("make"), &environment());
        }
        ("systemd", _) => {
            logging::start(None);
            return supervisor::systemd(text("config"), &environment());
        }
        ("man", _) => return manual::page(text("command")),
        _ => {}
    }
    if let Some(handover) = handover::receive()? {
        let settings = gather(matches, handover.accepted.files.clone());
        let outcome = run::resume(&settings, matches, handover);
        return outcome.map_err(|error| settings.add_reminder(error));
    }
    let mut settings = gather(matches, Files::default());
    // The other commands report this in their own way.
    if !matches!(command, "cutover" | "drop" | "status" | "doctor")
        && let Ok(Some(error)) = settings.folder().and_then(|it| state::cutover::abandoned(&it))
    {
        log::warn!("{}", settings.add_reminder(error));
    }
    // These matter most when something is wrong, and handle a mistake themselves.
    if let Some(mistake) =
        settings.mistake.clone().filter(|_| !matches!(command, "status" | "reload" | "stop"))
    {
        if command == "run" {
            refusal::report(&settings, &mistake);
        }
        return Err(mistake);
    }
    let route = text("route");
    if matches!(command, "tail" | "replay") {
        settings.let_flags_win(route);
    }
    let settings = &settings;
    let tables =
        || matches.get_many::<String>("table").into_iter().flatten().cloned().collect::<Vec<_>>();
    let goal = || if matches.get_flag("once") { Goal::CatchUp } else { Goal::Follow };
    let work = || match command {
        "init" => {
            let only_removes = matches.contains_id("remove-table")
                && !matches.contains_id("table")
                && !matches.contains_id("schema");
            if !only_removes {
                exclusions::check_in_force(settings)?;
            }
            init::run(settings, &init::request(matches))
        }
        "run" => run::run(settings, matches, goal()),
        "tail" => tail::run(settings, route, goal()),
        "snapshot" if matches.get_flag("cancel") => snapshot::cancel(settings, route),
        "snapshot" => snapshot::run(settings, route, tables(), text("where")),
        "backfill" if matches.get_flag("cancel") => backfill::cancel(settings, route),
        "backfill" => {
            let (condition, wait) = (text("where"), matches.get_flag("wait"));
            backfill::run(settings, &backfill::Flags { route, tables: tables(), condition, wait })
        }
        "replay" => replay::run(settings, route, text("file").unwrap_or_default()),
        "verify" => {
            let (repair, yes) = (matches.get_flag("repair"), matches.get_flag("yes"));
            verify::run(settings, &verify::Flags { route, tables: tables(), repair, yes })
        }
        "cutover" => {
            let (check, finish) = (matches.get_flag("check"), matches.get_flag("finish"));
            cutover::run(settings, &cutover::Flags { route, check, finish })
        }
        "status" => status::run(settings, matches.get_flag("json")),
        "reload" => reload::run(settings),
        "doctor" => doctor::run(settings, matches.get_flag("verbose")),
        "stop" => instance::stop(settings),
        _ => drop::run(settings, route, matches.get_flag("yes"), matches.get_flag("discard")),
    };
    // A signal is the normal end of `run` and `tail`. Any other interrupted command fails.
    let outcome = match command {
        "run" | "tail" => work(),
        _ => shutdown::must_finish(command, work),
    };
    outcome.map_err(|error| settings.add_reminder(error))
}

/// Gathers the settings and starts the log, whose level the config file may set.
fn gather(matches: &ArgMatches, files: Files) -> Settings {
    let settings = settings_of(matches, files);
    logging::start(settings.env().get("RUST_LOG"));
    settings
}

/// Prints clap's help or error. clap quotes an unexpected argument, which may be a URL with a
/// password, so any argument but a plain word is hidden.
fn usage(complaint: &clap::Error) -> ExitCode {
    let mut text = complaint.render().to_string();
    if !complaint.use_stderr() {
        let _ = io::stdout().write_all(text.as_bytes());
        return ExitCode::SUCCESS;
    }
    let is_word = |argument: &str| {
        let joins = |letter| letter == '-' || (letter == '_' && argument.starts_with("--"));
        argument.chars().all(|letter| letter.is_ascii_alphabetic() || joins(letter))
    };
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        if !is_word(&argument) {
            text = text.replace(&format!("'{argument}'"), "(not shown)");
        }
    }
    let _ = io::stderr().write_all(text.as_bytes());
    if let Some(matches) = refusal::known_flags_of_run() {
        let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        let error = Error::usage(cause).context("the command line of `walstep run`");
        refusal::report(
            &gather(&matches, Files::default()),
            &error.fix("`walstep run --help` lists its flags"),
        );
    }
    Kind::Usage.exit_code().into()
}
