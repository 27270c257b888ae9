//! Parses the settings of `walstep cutover`.

use std::time::Duration;

use super::Settings;
use super::routes::without_secrets;
use crate::error::Result;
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
        let command =
            |name| values.text(name).filter(|it| !it.trim().is_empty()).map(str::to_owned);
        let [pause, switch, resume] = ["pause", "switch", "resume"].map(command);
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
