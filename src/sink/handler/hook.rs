//! A command of the user's that walstep runs once, as it would an `exec:` handler, but with no input.
//!
//! Its output goes to a file, and is logged afterwards. It may start the application, which a pipe
//! would kill once walstep has gone. The application may be waiting for it, so it runs even if the
//! state folder can take no file.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::process::{Launcher, TICK};
use crate::error::{Error, Kind, Result};
use crate::runtime::env::Env;
use crate::runtime::units;
use crate::state::{self, lock};

pub struct Hook {
    launcher: Launcher,
    output: PathBuf,
    limit: Duration,
}

impl Hook {
    /// No two hooks with the same `folder` ever run at once, even across a crash.
    pub fn new(flag: &str, command: &str, env: &Env, folder: PathBuf, limit: Duration) -> Self {
        let output = folder.join(format!("{flag}.log"));
        let title = format!("the --{flag} command");
        Hook {
            launcher: Launcher::of(title, command, env.clone(), folder, limit, limit),
            output,
            limit,
        }
    }

    /// Finds a syntax error or a missing program, and runs nothing.
    pub fn check(&mut self) -> Result<()> {
        self.launcher.check_command().map_err(|error| without_advice(error).with_kind(Kind::Usage))
    }

    /// Fails unless the command exits 0. It is killed at its limit, or once `may_go_on` fails.
    pub fn run(&self, may_go_on: impl Fn() -> Result<()>) -> Result<()> {
        let title = &self.launcher.title;
        let output = self.open_output();
        let output = output
            .inspect_err(|it| log::warn!("the output of {title} is lost: {}", it.cause()))
            .ok();
        let has_output = output.is_some();
        let mut process = self.launcher.start_writing_to(output).map_err(without_advice)?;
        let started = Instant::now();
        let mut status = None;
        while status.is_none() && started.elapsed() <= self.limit {
            may_go_on()?;
            status = process.wait(TICK);
        }
        if has_output && let Ok(output) = File::open(&self.output) {
            let length = output.metadata().map_or(0, |it| it.len());
            process.log_output(output.take(length));
        }
        match status {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(without_advice(process.failure(status))),
            None => {
                let limit = units::duration(self.limit);
                Err(Error::fatal(format!("{title} did not end within {limit}, and was killed")))
            }
        }
    }

    fn open_output(&self) -> Result<File> {
        state::create_folder(&self.launcher.folder)?;
        let emptied = lock::open(&self.output).and_then(|file| file.set_len(0).map(|()| file));
        emptied.map_err(|error| Error::disk(format!("write {}", self.output.display()), &error))
    }
}

/// A handler's advice would name `--sink`.
fn without_advice(error: Error) -> Error {
    Error::fatal(error.cause())
}
