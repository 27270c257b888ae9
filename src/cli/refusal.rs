//! Reports a `run` that cannot start. Under cron nobody reads the error, so it is recorded for
//! `status` and sent as an alert. At a terminal the user sees it, and nothing is recorded or sent.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::ArgMatches;
use clap::error::{ContextKind, ErrorKind};

use super::{args, instance};
use crate::config::Settings;
use crate::config::faulty_file::naming_setting;
use crate::error::{Error, Kind};
use crate::health::{alert, owner};
use crate::state::lock;
use crate::state::status::StatusFile;

/// Takes the lock and reports the error. Reports nothing if another process holds the lock.
pub fn report(settings: &Settings, error: &Error) {
    let folder = settings.folder_despite_mistakes().ok().filter(|_| is_unseen(error));
    let Some(folder) = folder else { return };
    let guest = settings.source().ok().and_then(|source| owner::guest_folder(&source, &folder));
    let folder = guest.unwrap_or(folder);
    let mut note = instance::note(settings, "run", None);
    let is_certain = settings.is_folder_certain();
    if !is_certain {
        note.config = None;
    }
    match lock::try_take(&folder, &note) {
        Ok(None) => {}
        Ok(Some(_lock)) if is_certain => report_under_lock(settings, folder, error),
        _lock => send_alert(settings, folder, error),
    }
}

pub fn report_under_lock(settings: &Settings, folder: PathBuf, error: &Error) {
    if is_unseen(error) {
        StatusFile::record_refusal(&folder, error);
        send_alert(settings, folder, error);
    }
}

/// Whether this is a real failure that nobody sees, because stderr is not a terminal.
fn is_unseen(error: &Error) -> bool {
    error.kind() != Kind::Stopped && !io::stderr().is_terminal()
}

fn send_alert(settings: &Settings, folder: PathBuf, error: &Error) {
    if let Some(options) = settings.alert_despite_mistakes() {
        alert::send_refusal(
            alert::AlertOptions { folder, ..options },
            settings.source().ok(),
            error,
        );
    }
}

/// Parses `run`'s arguments without the unknown ones. Gives `None` if an unknown flag may be a
/// misspelt `--config`, `--slot`, `--state-dir` or `--source`, since the stream is then uncertain.
pub fn known_flags_of_run() -> Option<ArgMatches> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    loop {
        let complaint = match args::command().try_get_matches_from(&arguments) {
            Ok(matches) => return matches.subcommand_matches("run").cloned(),
            Err(complaint) if complaint.kind() == ErrorKind::UnknownArgument => complaint,
            Err(_) => return None,
        };
        let unknown = complaint.get(ContextKind::InvalidArg)?.to_string();
        let may_be_config = strsim::damerau_levenshtein(&unknown, "--config") <= 3;
        if unknown.starts_with('-') && (may_be_config || naming_setting(&unknown).is_some()) {
            return None;
        }
        let is_unknown = |argument: &OsString| {
            let argument = argument.to_string_lossy();
            argument == unknown || argument.starts_with(&format!("{unknown}="))
        };
        arguments.remove(arguments.iter().rposition(is_unknown)?);
    }
}
