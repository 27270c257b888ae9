//! Pauses, switches and resumes the application by the user's commands, and keeps the journal of that.
//!
//! Before the record, any failure resumes the application at the old server. After the record, it is
//! resumed only once it has been switched. Whatever is left undone stays in the journal.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::cli::report::say;
use crate::config::CutoverOptions;
use crate::copy::PgCopy;
use crate::copy::cutover::Mode;
use crate::error::{Error, Result};
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::runtime::env::Env;
use crate::runtime::{clock, shutdown, units};
use crate::sink::handler::hook::Hook;
use crate::state::cutover::{self, Commands, Journal, Stage};
use crate::state::{self, record, routes};

pub struct Application {
    /// The route's.
    folder: PathBuf,
    _lock: File,
    /// What this command would write. Its stage counts only once it has been written.
    journal: Journal,
    /// What an earlier command has left.
    earlier: Option<Journal>,
    env: Env,
    max_pause: Duration,
    command_timeout: Duration,
    paused_at: Option<Instant>,
    /// How long the pause has lasted, once this command has ended it.
    pause_took: Option<Duration>,
}

impl Application {
    pub fn open(
        folder: &Path,
        route: &str,
        copy: &PgCopy,
        options: &CutoverOptions,
    ) -> Result<Self> {
        let lock = cutover::take_lock(folder)?;
        let is_relevant = |it: &Journal| it.route == route || it.stage != Stage::Done;
        let earlier =
            Journal::all(folder)?.into_iter().filter(is_relevant).min_by_key(|it| it.stage);
        let mut application = Application {
            _lock: lock,
            earlier,
            folder: routes::folder(folder, route),
            journal: Journal {
                route: route.to_owned(),
                target: copy.address(),
                stage: Stage::Paused,
                since: 0,
                position: Lsn(0),
                commands: options.commands.clone(),
                is_switched: false,
            },
            env: options.env.clone(),
            max_pause: options.max_pause,
            command_timeout: options.command_timeout,
            paused_at: None,
            pause_took: None,
        };
        application.hooks().into_iter().flatten().try_for_each(|mut hook| hook.check())?;
        // `--finish` may be typed in another directory. Under sudo, this one may be closed to us.
        if let Ok(directory) = std::env::current_dir() {
            let Commands { switch, resume, .. } = &mut application.journal.commands;
            let directory = quote::shell_word(&directory.to_string_lossy());
            for command in [switch, resume].into_iter().flatten() {
                *command = format!("cd {directory} 2>/dev/null\n{command}");
            }
        }
        Ok(application)
    }

    pub fn route(&self) -> &str {
        &self.journal.route
    }

    /// Those of `--pause`, `--switch` and `--resume`.
    fn hooks(&self) -> [Option<Hook>; 3] {
        let Commands { pause, switch, resume } = &self.journal.commands;
        let commands = [
            ("pause", pause, self.max_pause),
            ("switch", switch, self.command_timeout),
            ("resume", resume, self.command_timeout),
        ];
        commands.map(|(flag, command, limit)| {
            Some(Hook::new(flag, command.as_ref()?, &self.env, self.folder.join("hooks"), limit))
        })
    }

    /// Does what an earlier cutover has left undone, if this one is `asked` to or is about to pause.
    /// Gives the mirror's last position if the earlier one had taken over.
    pub fn finish_earlier(
        &mut self,
        asked: bool,
        mode: Mode,
        settle: impl FnOnce() -> Result<Option<Lsn>>,
    ) -> Result<Option<Lsn>> {
        let Some((earlier, unfinished)) =
            self.earlier.clone().and_then(|it| it.unfinished().map(|error| (it, error)))
        else {
            if asked {
                say("No cutover is unfinished.");
            }
            return Ok(None);
        };
        let Commands { pause, switch, resume } = earlier.commands.clone();
        let has_commands = pause.is_some() || switch.is_some();
        if !asked && mode != Mode::Live && has_commands {
            return Err(unfinished);
        }
        if (&earlier.route, &earlier.target) != (&self.journal.route, &self.journal.target) {
            return Err(unfinished.fix(format!(
                "Run `walstep cutover --finish{}` with the --sink {}",
                routes::flag(&earlier.route),
                earlier.target
            )));
        }
        log::warn!("{}", unfinished.cause());
        let given = self.journal.commands.clone();
        let commands =
            Commands { pause, switch: given.switch.or(switch), resume: given.resume.or(resume) };
        let own = std::mem::replace(&mut self.journal, Journal { commands, ..earlier });
        let _held = shutdown::hold_signals();
        let position = match self.journal.stage {
            Stage::Paused => None,
            Stage::Recording => self.settle_doubt(settle)?,
            Stage::Recorded | Stage::Switched | Stage::Done => Some(self.journal.position),
        };
        match position {
            Some(position) => {
                self.journal.commands.check()?;
                self.go_on_at_new_server(position)?
            }
            None => {
                self.go_on_at_old_server(None)?;
                self.journal = own;
            }
        }
        Ok(position)
    }

    pub fn note(&mut self, stage: Stage, position: Lsn) -> Result<()> {
        if stage <= Stage::Recording || self.journal.since == 0 {
            self.journal.since = clock::now();
        }
        (self.journal.stage, self.journal.position) = (stage, position);
        state::create_folder(&self.folder)?;
        record::replace(&self.folder, &self.journal)
    }

    /// The mirror had taken over before this command. Fails if the application may have yet to be switched,
    /// since it may just as well have moved on.
    pub fn note_taken_over(&mut self, position: Lsn, mode: Mode) -> Result<()> {
        let commands = std::mem::take(&mut self.journal.commands);
        if self.earlier.is_none() {
            self.note(Stage::Done, position)?;
        }
        let is_switched = self.earlier.as_ref().is_some_and(|earlier| earlier.is_switched);
        if commands.switch.is_none() || is_switched || mode == Mode::Rehearsal {
            return Ok(());
        }
        Err(Error::fatal(
            "no command was run, and the application may still be paused at the old server",
        )
        .fix("If it is, run the --switch and --resume commands by hand"))
    }

    pub fn pause(&mut self) -> Result<()> {
        shutdown::check()?;
        self.note(Stage::Paused, Lsn(0))?;
        self.paused_at = Some(Instant::now());
        let [pause, ..] = self.hooks();
        pause.map_or(Ok(()), |hook| hook.run(shutdown::check))
    }

    /// Gives the mirror's last position if it has taken over. If the target does not say, the application
    /// stays as it is.
    pub fn settle_doubt(
        &mut self,
        settle: impl FnOnce() -> Result<Option<Lsn>>,
    ) -> Result<Option<Lsn>> {
        settle().map_err(|error| self.left_undone(&error))
    }

    /// The target is still a mirror. `why` is the error that has ended the cutover, if one has.
    pub fn go_on_at_old_server(&mut self, why: Option<&Error>) -> Result<()> {
        let [pause, _, resume] = self.hooks();
        if pause.is_some() && self.journal.since == 0 {
            return Ok(());
        }
        match (pause, resume) {
            (_, Some(resume)) => {
                self.journal.stage = Stage::Paused;
                if let Err(error) = resume.run(|| Ok(())) {
                    why.iter().for_each(|why| log::error!("{why}"));
                    self.note_if_possible(Stage::Paused);
                    return Err(self.left_undone(&error));
                }
                self.pause_took = self.paused_at.map(|at| at.elapsed());
                say("The application goes on at the old server.");
            }
            (Some(_), None) => {
                say("The application may still be paused. Let it go on at the old server.")
            }
            (None, None) => {}
        }
        record::remove::<Journal>(&self.folder)
    }

    /// The mirror has taken over at `position`.
    pub fn go_on_at_new_server(&mut self, position: Lsn) -> Result<()> {
        let [_, switch, resume] = self.hooks();
        self.journal.position = position;
        for (hook, stage) in [(switch, Stage::Recorded), (resume, Stage::Switched)] {
            if let Some(hook) = hook.filter(|_| self.journal.stage <= stage) {
                self.note_if_possible(stage);
                hook.run(|| Ok(())).map_err(|error| self.left_undone(&error))?;
            }
        }
        self.pause_took = self.paused_at.map(|at| at.elapsed());
        self.journal.is_switched = self.journal.commands.switch.is_some();
        let commands = std::mem::take(&mut self.journal.commands);
        let noted = self.note(Stage::Done, position);
        self.journal.commands = commands;
        noted
    }

    /// The application must not stay paused for the journal's sake. An older stage only repeats a step.
    fn note_if_possible(&mut self, stage: Stage) {
        if let Err(error) = self.note(stage, self.journal.position) {
            log::warn!("{error}");
        }
    }

    /// Adds to an error where things stand, and what to type.
    fn left_undone(&self, error: &Error) -> Error {
        let Some(unfinished) = self.journal.unfinished() else { return error.clone() };
        let fix = format!(
            "{}. To use another command there, add --switch or --resume; `true` will do for a step that is done",
            unfinished.advice().unwrap_or_default()
        );
        Error::fatal(format!("{}. So {}", error.cause(), unfinished.cause())).fix(fix)
    }

    /// After the record.
    pub fn say_where(&self) {
        let Journal { target, commands, .. } = &self.journal;
        let application = match commands {
            Commands { resume: Some(_), .. } => format!("The application has moved to {target}"),
            Commands { switch: Some(_), .. } => {
                format!("The application points at {target}, and may now go on")
            }
            Commands { pause: Some(_), .. } => {
                format!("The application is still paused, and can move to {target}")
            }
            Commands { .. } => format!("The application can move to {target}"),
        };
        say(format!("{application}. walstep will not write there again."));
    }

    pub fn say_pause(&self) {
        let Some(took) = self.pause_took else { return };
        let so_far = if self.journal.commands.resume.is_some() { "" } else { " so far" };
        let took = if took.as_secs() < 10 {
            format!("{} ms", took.as_millis())
        } else {
            units::duration(took)
        };
        say(format!("The pause has lasted {took}{so_far}."));
    }
}
