//! `doctor`: checks the settings, then runs each health check once. It changes nothing.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use super::report::{exit_code, say};
use crate::config::{Config, Settings};
use crate::error::{Error, Result};
use crate::health::check::Finding;
use crate::health::checks;
use crate::health::evidence::{Caller, Evidence};
use crate::pg::quote;
use crate::runtime::units;

#[derive(Default)]
struct Checklist {
    failures: u64,
    warnings: u64,
}

impl Checklist {
    fn finding(&mut self, prefix: &str, Finding { check, title, outcome }: Finding) {
        self.show(check.grade.fails_doctor(), &format!("{prefix}{title}"), outcome);
    }

    /// Prints a check's result. An error is a FAIL if `is_needed` is true, and otherwise a warning.
    fn show(&mut self, is_needed: bool, subject: &str, outcome: Result<()>) {
        let Err(error) = outcome else { return say(format!("ok    {subject}")) };
        let (level, count) =
            if is_needed { ("FAIL", &mut self.failures) } else { ("warn", &mut self.warnings) };
        *count += 1;
        say(format!("{level}  {subject}: {}", error.cause()));
        let fix = error.advice().unwrap_or("Fix the cause above, then run `walstep doctor` again");
        say(format!("      fix: {fix}"));
    }
}

pub fn run(settings: &Settings) -> Result<ExitCode> {
    let Config { stream, mut routes, health } = settings.config(false)?;
    let mut checklist = Checklist::default();
    if let Some(path) = &settings.file {
        checklist.show(false, "config file", check_private(path));
        checklist.show(false, "values in the config file", settings.check_comments());
    }
    for problem in &settings.ignored() {
        let error = Error::usage(problem).fix("Correct that setting, or remove it");
        checklist.show(false, "settings", Err(error));
    }
    if let Some(ping) = &health.ping {
        checklist.show(false, "ping URL", ping.probe());
    }
    if let Some(alert) = &health.alert {
        checklist.show(false, "alert address", alert.receiver.endpoint.probe());
    }

    let mut evidence =
        Evidence::read(Caller::Doctor, &stream.source, &stream.folder, health.limits)?;
    evidence.routes = &mut routes;
    evidence.pending_changes = super::reload::pending_changes(&stream.folder);
    checks::of_stream(&mut evidence).for_each(|finding| checklist.finding("", finding));
    let several = evidence.routes.len() > 1;
    for index in 0..evidence.routes.len() {
        let name = &evidence.routes[index].name;
        let prefix = if several { format!("route {name}: ") } else { String::new() };
        checks::of_route(&mut evidence, index)
            .for_each(|finding| checklist.finding(&prefix, finding));
    }

    say(format!(
        "{}, {}: `walstep run` {}.",
        units::count(checklist.failures, "failure"),
        units::count(checklist.warnings, "warning"),
        if checklist.failures == 0 { "can work" } else { "cannot work yet" }
    ));
    Ok(exit_code(checklist.failures == 0))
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
