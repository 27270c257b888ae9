//! `doctor`: checks the settings, then runs each health check once. It changes nothing.

mod checklist;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use super::report::{exit_code, say};
use crate::config::{Config, Settings};
use crate::error::{Error, Result};
use crate::health::checks;
use crate::health::evidence::{Caller, Evidence};
use crate::pg::quote;
use checklist::Checklist;

pub fn run(settings: &Settings, verbose: bool) -> Result<ExitCode> {
    let Config { stream, mut routes, health } = settings.config(false)?;
    let mut checklist = Checklist::new(routes.iter().map(|route| route.name.clone()).collect());
    if let Some(path) = &settings.file {
        checklist.advise("config file", check_private(path));
        checklist.advise("values in the config file", settings.check_comments());
    }
    for problem in &settings.ignored() {
        let error = Error::usage(problem).fix("Correct that setting, or remove it");
        checklist.advise("settings", Err(error));
    }
    if let Some(ping) = &health.ping {
        checklist.advise("ping URL", ping.probe());
    }
    if let Some(alert) = &health.alert {
        checklist.advise("alert address", alert.receiver.endpoint.probe());
    }

    let mut evidence =
        Evidence::read(Caller::Doctor, &stream.source, &stream.folder, health.limits)?;
    evidence.routes = &mut routes;
    evidence.pending_changes = super::reload::pending_changes(&stream.folder);
    checks::of_stream(&mut evidence).for_each(|finding| checklist.add(None, finding));
    for index in 0..evidence.routes.len() {
        checks::of_route(&mut evidence, index)
            .for_each(|finding| checklist.add(Some(index), finding));
    }
    checklist.lines(verbose).into_iter().for_each(say);
    Ok(exit_code(checklist.can_work()))
}

fn check_private(path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(metadata) if metadata.permissions().mode() & 0o044 != 0 => Err(Error::fatal(format!(
            "other users can read {}, and any password in it",
            path.display()
        ))
        .fix(format!("chmod 600 {}", quote::shell_word(&path.to_string_lossy())))),
        _ => Ok(()),
    }
}
