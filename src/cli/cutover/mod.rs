//! `cutover`: takes a mirror through its last steps, and prints each as a line of a checklist.
//!
//! ```text
//!  under live writes            in the pause
//! rows ─▶ schema, views ─▶ --pause ─▶ the last changes ─▶ record ─▶ --switch ─▶ --resume
//! ```
//!
//! `--check` ends before the pause. With no `--pause`, the application has been stopped all along.

mod application;
mod checklist;
mod steps;

use std::process::ExitCode;
use std::time::Duration;

use super::asking::Asker;
use super::guards;
use super::report::{exit_code, say};
use crate::config::Settings;
use crate::copy::PgCopy;
use crate::copy::cutover::{Mode, SourceAtRecord, Waivers, await_flush};
use crate::error::{Error, Result};
use crate::pipeline::StreamOptions;
use crate::protocol::lsn::Lsn;
use crate::runtime::retry::Retry;
use crate::runtime::shutdown;
use crate::source::later_writes;
use crate::state::cutover::{Stage, drop_command};
use crate::state::position::Position;
use crate::state::record;
use application::Application;
use steps::Steps;

pub struct Flags<'a> {
    pub route: Option<&'a str>,
    pub check: bool,
    pub finish: bool,
}

pub fn run(settings: &Settings, flags: &Flags<'_>) -> Result<ExitCode> {
    let (config, options) = (settings.config(true)?, settings.cutover()?);
    let no_mirror = Error::usage("cutover makes a mirror ready to replace its source")
        .fix("Name the mirror with --sink postgres://… and --mirror");
    let (route, copy) = guards::chosen_copy(&config, flags.route)?.ok_or(no_mirror.clone())?;
    let stream = &config.stream;
    if !flags.finish {
        options.commands.check()?;
    }
    let mode = match (flags.check, &options.commands.pause) {
        (true, _) => Mode::Rehearsal,
        (false, Some(_)) => Mode::Live,
        (false, None) => Mode::Stopped,
    };
    let mut application = Application::open(&stream.folder, &route.name, copy, &options)?;
    if let Some(position) =
        application.finish_earlier(flags.finish, mode, || settle(stream, copy))?
    {
        return conclude(stream, &application, position, None);
    }
    if flags.finish {
        return Ok(ExitCode::SUCCESS);
    }

    let mut cutover = copy.cutover(&stream.source)?;
    if !cutover.is_a_mirror()? {
        return Err(no_mirror);
    }
    let mirror = cutover.target().to_string();
    if let Some((time, position)) = copy.taken_over(&stream.source.slot)? {
        say(format!("{mirror} has already taken over, at {time}. Nothing was written."));
        let code = check_old_server(stream, &route.name, position, None)?;
        return application.note_taken_over(position, mode).map(|()| code);
    }
    // A mistyped `--sink` would consume changes that the real mirror then never gets.
    if record::read::<Position>(&route.folder)?.is_some() && !cutover.is_a_copy()? {
        return Err(Error::usage(format!("this stream has gone to another sink, not to {mirror}"))
            .fix("Check --sink and --slot. A new mirror is started by `walstep run`"));
    }
    cutover.waivers = Waivers::new(options.waived.clone());
    let asker = Asker::new(settings, &config, "cutover", &route.name)?;
    let mut steps = Steps::new(cutover, asker, settings, copy, flags.route, stream.retry_for);
    let outcome =
        take_steps(&mut steps, &mut application, mode, options.max_pause, || settle(stream, copy));
    steps.end(stream.source.timeout);
    match outcome? {
        Outcome::TakenOver(position, source_at_record) => {
            return conclude(stream, &application, position, Some(&source_at_record));
        }
        Outcome::Ready => {
            say(format!("Ready: only the pause is missing for {mirror} to take over."))
        }
        Outcome::NotReady => {
            say(format!(
                "Not ready: {mirror} is still a mirror. Fix each FAIL above, and run this again."
            ));
            application.say_pause();
            return Ok(exit_code(false));
        }
    }
    Ok(ExitCode::SUCCESS)
}

enum Outcome {
    NotReady,
    /// A rehearsal has passed.
    Ready,
    /// With the mirror's last position.
    TakenOver(Lsn, SourceAtRecord),
}

/// `settle` asks the target whether it has taken over.
fn take_steps(
    steps: &mut Steps<'_>,
    application: &mut Application,
    mode: Mode,
    max_pause: Duration,
    settle: impl FnOnce() -> Result<Option<Lsn>>,
) -> Result<Outcome> {
    // With no `--pause`, the application was stopped before this command began.
    let prepared = match mode {
        Mode::Stopped => steps.prepare_stopped(),
        Mode::Live | Mode::Rehearsal => match steps.prepare_live(mode)? {
            false => return Ok(Outcome::NotReady),
            true if mode == Mode::Rehearsal => return Ok(Outcome::Ready),
            true => Ok(None),
        },
    };
    let _held = shutdown::hold_signals();
    let begun = prepared.and_then(|stillness| match (mode, stillness) {
        (Mode::Stopped, None) => Ok(None),
        (Mode::Stopped, Some(stillness)) => steps.begin_record(&stillness),
        (Mode::Live | Mode::Rehearsal, _) => {
            steps.limit_to(max_pause);
            application.pause()?;
            steps.drain()?.map_or(Ok(None), |stillness| steps.begin_record(&stillness))
        }
    });
    let begun = begun.and_then(|begun| {
        if let Some((position, _)) = &begun {
            application.note(Stage::Recording, *position)?;
        }
        Ok(begun)
    });
    let (position, source_at_record) = match begun {
        Ok(Some(begun)) => begun,
        not_recorded => {
            application.go_on_at_old_server(not_recorded.as_ref().err())?;
            return not_recorded.map(|_| Outcome::NotReady);
        }
    };
    if let Err(error) = steps.commit_record() {
        log::warn!("{error}; asking the target whether it has taken over");
        if application.settle_doubt(settle)?.is_none() {
            application.go_on_at_old_server(Some(&error))?;
            return Err(error);
        }
    }
    application
        .go_on_at_new_server(position)
        .map(|()| Outcome::TakenOver(position, source_at_record))
}

/// The mirror's last position, if it has taken over. The application may be waiting, so this gives up soon.
fn settle(stream: &StreamOptions, copy: &PgCopy) -> Result<Option<Lsn>> {
    let ask = || Ok(copy.taken_over(&stream.source.slot)?.map(|(_, position)| position));
    Retry::new(Some(stream.source.timeout)).run(ask)
}

fn conclude(
    stream: &StreamOptions,
    application: &Application,
    position: Lsn,
    source_at_record: Option<&SourceAtRecord>,
) -> Result<ExitCode> {
    application.say_where();
    let code = check_old_server(stream, application.route(), position, source_at_record);
    application.say_pause();
    code
}

/// Gives exit 1 if the old server has taken a write that the new one lacks, or is about to.
fn check_old_server(
    stream: &StreamOptions,
    route: &str,
    position: Lsn,
    source_at_record: Option<&SourceAtRecord>,
) -> Result<ExitCode> {
    let source = &stream.source;
    let look = || {
        let sql = &mut source.sql()?;
        sql.set_limit(source.stall_limit())?;
        let mut writes = await_flush(sql, source.timeout)?;
        writes.extend(
            source_at_record.map(|it| it.later_writes(sql)).transpose()?.unwrap_or_default(),
        );
        Ok((
            writes,
            later_writes::require_none(sql, source, position, &drop_command(&stream.folder, route))
                .err(),
        ))
    };
    let (writes, published) = look().map_err(|error: Error| {
        let unknown = "the cutover is done, but the old server cannot be asked for later writes";
        Error::fatal(error.cause())
            .context(unknown)
            .fix("If it is to be up, `walstep status` asks again")
    })?;
    if source_at_record.is_none() {
        say(
            "note  Of the old server's later writes, only those to published tables can still be seen.",
        );
    }
    for write in &writes {
        say(format!("FAIL  On the old server, {write}. The new one lacks those changes."));
    }
    published.iter().for_each(|error| say(format!("FAIL  {error}")));
    Ok(exit_code(writes.is_empty() && published.is_none()))
}
