//! Parses the settings of `walstep cutover`.

use std::time::Duration;

use super::Settings;
use super::routes::without_secrets;
use crate::error::{Error, Result};
use crate::runtime::env::Env;
use crate::state::cutover::Commands;

pub struct CutoverOptions {
    pub commands: Commands,
    /// The commands' environment.
    pub env: Env,
    pub max_pause: Duration,
    /// The bound on `--switch`, and on `--resume`.
    pub command_timeout: Duration,
    pub waived: Vec<String>,
}

impl Settings {
    pub fn cutover(&self) -> Result<CutoverOptions> {
        let values = &self.top;
        let [pause, switch, resume] =
            ["pause", "switch", "resume"].map(|name| values.text(name).map(str::to_owned));
        Ok(CutoverOptions {
            commands: Commands { pause, switch, resume },
            env: without_secrets(values),
            max_pause: values.timeout("max-pause")?.unwrap_or(Duration::from_secs(30)),
            command_timeout: values.timeout("sink-timeout")?.unwrap_or(Duration::from_secs(60)),
            waived: values
                .texts("waive")
                .map(|name| name.trim().to_owned())
                .filter(|it| !it.is_empty())
                .collect(),
        })
    }
}

impl CutoverOptions {
    pub fn check(&self) -> Result<()> {
        if self.commands.resume.is_none() || self.commands.switch.is_some() {
            return Ok(());
        }
        Err(Error::usage(
            "--resume would let the application go on at the old server after the cutover",
        )
        .fix("Add --switch, with the command that points the application at the target"))
    }
}
