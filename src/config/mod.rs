//! Flags, variables and the config file become typed settings, so lower layers parse no string.
//!
//! [`setting`] lists the settings, [`Settings`] finds each value and where it was set, and the
//! methods here parse the values. A command parses only the settings that it uses, so that one file
//! serves all commands, and a mistake in a template does not keep `stop` from working.

mod changes;
mod content;
mod cutover;
pub mod env_file;
pub mod faulty_file;
mod file;
mod files;
mod gather;
mod indirect;
mod mistakes;
mod monitoring;
mod routes;
pub mod setting;
mod spelling;
pub mod toml_file;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::pg::conninfo::ConnInfo;
use crate::route::config::RouteConfig;
use crate::runtime::units;
use crate::source::Source;
use crate::state::{self, Storage};
use crate::{health, pipeline};
pub use cutover::CutoverOptions;
pub use files::Files;
pub use gather::Settings;
use values::SettingOrigin;

const NAMED_BY_LIBPQ: [&str; 6] =
    ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE"];

/// The parsed settings of a command that delivers changes.
pub struct Config {
    pub stream: pipeline::StreamOptions,
    pub routes: Vec<RouteConfig>,
    pub health: health::monitor::MonitorOptions,
}

impl Config {
    /// The routes to copies, each with its destination.
    pub fn copies(&self) -> BTreeMap<String, String> {
        let copies = self.routes.iter().filter(|route| !route.kind.takes_events());
        copies.map(|route| (route.name.clone(), route.target.describe())).collect()
    }
}

impl Settings {
    /// Parses all settings, and contacts nothing. `command_ends` is true for a command that ends by
    /// itself, such as `run --once`. Its retries then have a time limit by default.
    pub fn config(&self, command_ends: bool) -> Result<Config> {
        self.parse(command_ends, Storage::Disk, false)
    }

    /// For `replay`, which keeps its positions in memory and leaves the saved ones as they are.
    pub fn config_to_replay(&self) -> Result<Config> {
        self.parse(true, Storage::Memory, false)
    }

    /// For `tail`. A route to a Postgres copy shows its changes as events, and never connects.
    pub fn config_to_preview(&self, command_ends: bool) -> Result<Config> {
        self.parse(command_ends, Storage::Memory, true)
    }

    fn parse(&self, command_ends: bool, storage: Storage, preview: bool) -> Result<Config> {
        let stream = pipeline::StreamOptions {
            source: self.source()?,
            folder: self.folder()?.into(),
            retry_for: self.retry_for(command_ends)?,
            storage,
            preview,
        };
        let routes = routes::parse(self, &stream)?;
        Ok(Config { stream, routes, health: self.health()? })
    }

    pub fn timeout(&self) -> Result<Duration> {
        Ok(self.top.timeout("timeout")?.unwrap_or(Duration::from_secs(5)))
    }

    /// How long to keep retrying a failure. `None` is forever.
    pub fn retry_for(&self, command_ends: bool) -> Result<Option<Duration>> {
        let parse = |text: &str| match text {
            "forever" => Ok(None),
            _ => units::parse_duration(text).map(Some).map_err(|why| format!("{why}, or forever")),
        };
        let usual = command_ends.then_some(Duration::from_secs(30));
        Ok(self.top.parse("retry-for", parse)?.unwrap_or(usual))
    }

    pub fn failover(&self) -> Result<bool> {
        self.top.switch("failover")
    }

    pub fn source(&self) -> Result<Source> {
        self.top.check_file_readable("source")?;
        let env = &self.top.env;
        let info = match (self.top.text("source"), env.get("DATABASE_URL")) {
            (Some(text), _) => {
                ConnInfo::parse(text, env).map_err(|error| self.top.blame("source", error))?
            }
            (None, Some(text)) => {
                ConnInfo::parse(text, env).map_err(|error| error.context("DATABASE_URL"))?
            }
            (None, None) if NAMED_BY_LIBPQ.iter().any(|name| env.get(name).is_some()) => {
                ConnInfo::parse("", env).map_err(|error| error.context("the PG* variables"))?
            }
            (None, None) => {
                return Err(Error::usage("no database is named").fix(
                    "Give --source postgres://user@host/database or --config FILE, or try \
                     `walstep demo`",
                ));
            }
        };
        let publication = self.top.parse("publication", |name| match name.len() {
            1..=63 => Ok(name.to_owned()),
            _ => Err("expected a name of up to 63 bytes"),
        })?;
        let slot = self.slot()?;
        let publication = publication.unwrap_or_else(|| slot.clone());
        Ok(Source { info, publication, slot, timeout: self.timeout()? })
    }

    /// The stream's own folder, inside the state folder.
    pub fn folder(&self) -> Result<PathBuf> {
        let folder = self.state_dir()?.join(self.slot()?);
        Ok(self.beside_config(&folder).unwrap_or(folder))
    }

    /// A relative `state-dir` in the config file starts at the working directory. If `folder` is
    /// missing there, looks beside the config file, since a crontab may `cd` there before `run`.
    fn beside_config(&self, folder: &Path) -> Option<PathBuf> {
        let is_in_file =
            matches!(self.top.origin("state-dir")?, SettingOrigin::EnvFile | SettingOrigin::Toml);
        let file = self.file.as_ref().filter(|_| is_in_file && !folder.exists())?;
        Some(state::parent(file).canonicalize().ok()?.join(folder)).filter(|path| path.is_dir())
    }

    fn state_dir(&self) -> Result<PathBuf> {
        let env = &self.top.env;
        let shared = env.get("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let usual = shared.or_else(|| Some(env.home()?.join(".local/state")));
        let base = self.top.path("state-dir").or(usual.map(|path| path.join("walstep")));
        base.ok_or_else(|| {
            Error::usage("there is no home folder to keep state in").fix("Give --state-dir")
        })
    }

    pub fn slot(&self) -> Result<String> {
        let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let name = self.top.parse("slot", |name| {
            let is_valid = (1..=63).contains(&name.len()) && name.bytes().all(allowed);
            let expected = "expected up to 63 lower-case letters, digits and underscores";
            is_valid.then(|| name.to_owned()).ok_or(expected)
        })?;
        Ok(name.unwrap_or_else(|| "walstep".to_owned()))
    }
}
