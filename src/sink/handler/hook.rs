//! A command of the user's that walstep runs once, as it would an `exec:` handler, but with no input.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::process::{Launcher, TICK};
use crate::error::{Error, Kind, Result};
use crate::runtime::env::Env;
use crate::runtime::units;

pub struct Hook {
    /// The flag that gave the command.
    flag: &'static str,
    launcher: Launcher,
    limit: Duration,
}

impl Hook {
    /// No two hooks with the same `folder` ever run at once, even across a crash.
    pub fn new(
        flag: &'static str,
        command: &str,
        env: &Env,
        folder: PathBuf,
        limit: Duration,
    ) -> Self {
        Hook { flag, launcher: Launcher::of(command, env.clone(), folder, limit, limit), limit }
    }

    /// Finds a syntax error or a missing program, and runs nothing.
    pub fn check(&mut self) -> Result<()> {
        self.launcher.check_command().map_err(|error| self.blame(error).with_kind(Kind::Usage))
    }

    /// Fails unless the command exits 0. It is killed at its limit, or once `may_go_on` fails.
    pub fn run(&self, may_go_on: impl Fn() -> Result<()>) -> Result<()> {
        let mut process =
            self.launcher.start(Stdio::null(), None).map_err(|error| self.blame(error))?;
        let started = Instant::now();
        loop {
            match process.wait(TICK) {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(self.blame(process.failure(status))),
                None if started.elapsed() > self.limit => {
                    let cause = format!(
                        "it did not end within {}, and was killed",
                        units::duration(self.limit)
                    );
                    return Err(self.blame(Error::fatal(cause)));
                }
                None => may_go_on()?,
            }
        }
    }

    /// A handler's advice would name `--sink`.
    fn blame(&self, error: Error) -> Error {
        Error::fatal(error.cause()).context(format!("the {} command", self.flag))
    }
}
