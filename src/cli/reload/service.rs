//! The thread of `run` that watches the settings' files, and answers the requests about them.
//!
//! It is no part of the pipeline, so it answers while every route is stuck. Until a reload has passed
//! its trial, nothing about the stream changes.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use clap::ArgMatches;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::handover::{self, AcceptedReload};
use super::trial;
pub use super::trial::SettingsInForce;
use crate::config::Settings;
use crate::error::{Error, Kind, Result};
use crate::health::inspector::PendingChanges;
use crate::runtime::wait::wait_until;
use crate::runtime::{retry, shutdown, units, watchdog};
use crate::sink::stdout;
use crate::state::cutover;
use crate::state::requests::{self, Answer, Ask, Inbox, ReloadOrder, Request, WHOLE_STREAM};

const TICK: Duration = Duration::from_millis(100);
const BETWEEN_COMPARISONS: Duration = Duration::from_secs(1);
const KEEPS_FLAGS: &str = "A reload reads only files, and keeps the flags and variables of `run`. To \
                           change those, run `walstep stop`, and start it anew";

pub struct Service {
    in_force: SettingsInForce,
    /// The arguments of `run`.
    arguments: ArgMatches,
    pending_changes: PendingChanges,
    /// The reload that has asked the stream to stop.
    accepted: Mutex<Option<AcceptedReload>>,
    /// The reload that has led to this start, until it is answered.
    unanswered: Mutex<Option<AcceptedReload>>,
}

impl Service {
    pub fn start(
        in_force: SettingsInForce,
        arguments: ArgMatches,
        pending_changes: PendingChanges,
        reload: Option<AcceptedReload>,
    ) -> Result<Arc<Self>> {
        let (accepted, unanswered) = (Mutex::default(), Mutex::new(reload));
        let service =
            Arc::new(Service { in_force, arguments, pending_changes, accepted, unanswered });
        let serving = service.clone();
        watchdog::spawn("reload", move || serving.serve())?;
        Ok(service)
    }

    /// Call once the stream has ended with `error`. Does not return if it has ended for a reload.
    pub fn finish(&self, error: Error) -> Error {
        let folder = &self.in_force.shared.options.folder;
        if let Some(reload) = self.unanswered.lock().take() {
            report_end(folder, &reload, &error);
        }
        // Whatever else has ended the old stream meanwhile, the new settings may mend it.
        match self.accepted.lock().take().filter(|_| shutdown::is_for_reload()) {
            Some(accepted) => handover::exec(accepted),
            None => error,
        }
    }

    fn serve(self: Arc<Self>) {
        let mut inbox =
            Inbox::new(self.in_force.shared.options.folder.clone(), WHOLE_STREAM.into());
        let started = Instant::now();
        let mut compared_at = started;
        let mut reloading: Option<(Request, Receiver<Result<()>>)> = None;
        loop {
            inbox.refresh(true);
            let requests = inbox.requests().to_vec();
            let is_asked = requests.iter().any(|it| matches!(it.ask, Ask::CompareSettings));
            if is_asked || compared_at.elapsed() >= BETWEEN_COMPARISONS {
                *self.pending_changes.lock() = self.compare().err();
                compared_at = Instant::now();
            }
            let is_settled = self.answer_if_in_force(started);
            for request in requests {
                match &request.ask {
                    Ask::CompareSettings => {
                        let changes = self.pending_changes.lock().as_ref().map(Answer::failed);
                        inbox.answer(
                            &request,
                            changes.unwrap_or(Answer::InForce { warnings: vec![] }),
                        );
                    }
                    Ask::Reload(order) => {
                        inbox.report(&request, Some("reloading".into()), None);
                        if is_settled && reloading.is_none() && !shutdown::requested() {
                            reloading = self.begin(&request, order);
                        }
                    }
                    _ => {}
                }
            }
            if let Some((request, ended)) = &reloading
                && let Ok(outcome) = ended.try_recv()
            {
                if let Err(error) = outcome {
                    log::warn!("not reloading: {error}");
                    inbox.answer(request, Answer::failed(&error));
                }
                reloading = None;
            }
            thread::sleep(TICK);
        }
    }

    /// Answers the reload that has led to this start, once the stream runs, or has been failing for
    /// a timeout in a way that it retries. Gives true if there was nothing left to answer.
    fn answer_if_in_force(&self, started: Instant) -> bool {
        let shared = &self.in_force.shared;
        let mut unanswered = self.unanswered.lock();
        let Some(reload) = unanswered.as_mut() else { return true };
        if !shared.lease.is_held() {
            if started.elapsed() < shared.options.source.timeout {
                return false;
            }
            reload.warnings.push("nothing is delivered yet; `walstep status` says why".into());
        }
        log::info!("the new settings are in force");
        let warnings = std::mem::take(&mut reload.warnings);
        answer(&shared.options.folder, reload, Answer::InForce { warnings });
        *unanswered = None;
        false
    }

    /// The settings that this process's flags and variables give with the files as they are now.
    fn read_again(&self) -> Settings {
        let pipes = self.in_force.settings.files.pipes();
        crate::cli::settings::settings_of(&self.arguments, pipes).with_ca_files()
    }

    fn compare(&self) -> Result<()> {
        let in_force = &self.in_force.settings;
        if !in_force.files.can_change() {
            return Ok(());
        }
        let present = self.read_again();
        let cause = match (&present.mistake, present.changes_since(in_force)) {
            (Some(_), _) => "the config file has changed, and has a mistake".to_owned(),
            (None, changes) if changes.is_empty() => return Ok(()),
            (None, changes) => {
                format!("the files differ from the settings in force, in {}", changes.join(", "))
            }
        };
        Err(Error::fatal(cause).fix("Run `walstep reload`, or undo the change"))
    }

    /// Reloads on another thread, since a trial may wait for a server.
    fn begin(
        self: &Arc<Self>,
        request: &Request,
        order: &ReloadOrder,
    ) -> Option<(Request, Receiver<Result<()>>)> {
        let (service, asked, order) = (self.clone(), request.clone(), order.clone());
        let ended = watchdog::spawn_for_answer("trial", move || service.reload(&asked, order));
        let ended = ended.inspect_err(|error| request.answer(Answer::failed(error))).ok()?;
        Some((request.clone(), ended))
    }

    /// Tries the new settings, and if they pass, asks the stream to stop.
    fn reload(&self, request: &Request, order: ReloadOrder) -> Result<()> {
        let settings = self.read_again();
        refuse_other_file(&settings, &order)?;
        let mut warnings = refuse_ineffective(&settings, &self.in_force.settings, &order)?;
        let ReloadOrder { dropped_route, .. } = order;
        warnings.extend(trial::run(&settings, Some(&self.in_force), dropped_route.as_deref())?);
        handover::program()?;
        self.await_reader_of_stdout()?;
        // The other routes go on while a failing route ends its call, which may take a timeout.
        let longest_call = self.in_force.settings.longest_call();
        let _no_retry_starts = retry::hold_retries(longest_call + watchdog::GRACE);
        // A cutover that starts after this is far from its pause, and waits for the new start.
        if cutover::is_at_work(&self.in_force.shared.options.folder) {
            return Err(Error::temporary(
                "`walstep cutover` is at work, and needs the stream as it is",
            )
            .fix("Run `walstep reload` again when that has ended"));
        }
        log::info!("reloading");
        let request = request.path.clone();
        *self.accepted.lock() =
            Some(AcceptedReload { files: settings.files, request, warnings, dropped_route });
        shutdown::request_reload(longest_call);
        Ok(())
    }

    /// Events that lie unread in a pipe are not acknowledged, so a new start would repeat them. The
    /// stop waits for a reader that makes progress. Any other reader rules out a reload.
    fn await_reader_of_stdout(&self) -> Result<()> {
        let shared = &self.in_force.shared;
        if !shared.routes.iter().any(|route| route.kind.only_prints) {
            return Ok(());
        }
        let read_before = stdout::bytes_read();
        let timeout = shared.options.source.timeout;
        let is_reading = wait_until::<Error>(timeout, || {
            Ok(stdout::bytes_unread() == 0 || stdout::bytes_read() != read_before)
        })?;
        if is_reading {
            return Ok(());
        }
        let waited = units::duration(timeout);
        Err(Error::temporary(format!(
            "the reader of stdout has taken nothing for {waited}, and would get its unread events twice"
        ))
        .fix("Run `walstep reload` again once it reads"))
    }
}

/// Tells the asker that the start for its reload has failed, which ends the process.
pub fn report_end(folder: &Path, reload: &AcceptedReload, error: &Error) {
    let error = match error.kind() {
        Kind::Stopped => Error::temporary("the process was stopped while it reloaded"),
        _ => error.clone().context("the process has ended with the new settings"),
    };
    answer(folder, reload, Answer::failed(&error));
}

fn answer(folder: &Path, reload: &AcceptedReload, answer: Answer) {
    let pending = requests::pending(folder, WHOLE_STREAM);
    if let Some(request) = pending.iter().find(|request| request.path == reload.request) {
        request.answer(answer);
    }
}

/// An asker that names another config file would take exit 0 to mean that its file is in force.
fn refuse_other_file(settings: &Settings, order: &ReloadOrder) -> Result<()> {
    let Some(named) = &order.config else { return Ok(()) };
    let reads = match &settings.config_file_id {
        Some(own) if own.path == named.path || own.digest == named.digest => return Ok(()),
        Some(own) => &own.path,
        None => "no config file",
    };
    Err(Error::usage(format!("the running process reads {reads}, and not {}", named.path))
        .fix(KEEPS_FLAGS))
}

/// Exit 0 must not suggest that a new flag or variable is in force, or an edit that a flag or variable
/// overrides.
/// Gives a warning for another `--source`, since the asker may reach the same server in its own way.
fn refuse_ineffective(new: &Settings, old: &Settings, order: &ReloadOrder) -> Result<Vec<String>> {
    new.mistake.clone().map_or(Ok(()), Err)?;
    if let Some((name, place)) = new.overridden_edits(old).next() {
        let cause = format!("the file's {name} has changed, but {place} of `run` overrides it");
        return Err(Error::usage(cause).fix(KEEPS_FLAGS));
    }
    let mut warnings = Vec::new();
    // A shell may still have the variables of the file as it was.
    for given in order.given.iter().filter(|it| !new.already_has(it) && !old.already_has(it)) {
        let cause = format!("the running process cannot take this command's {}", given.place);
        let error = Error::usage(cause).fix(KEEPS_FLAGS);
        if given.name != "source" {
            return Err(error);
        }
        warnings.push(error.to_string());
    }
    Ok(warnings)
}
