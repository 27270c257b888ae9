//! Finds each setting's value: a flag first, then a variable, then the config file.
//!
//! A value is parsed only when a command asks for it, so one file serves all commands and sinks.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ArgMatches;

use super::env_file::{self, Entry};
use super::setting::{SETTINGS, Setting};
use crate::env::Env;
use crate::error::{Error, Result};
use crate::pg::conninfo::ConnInfo;
use crate::secret::Secret;
use crate::source::Source;
use crate::units;

const LARGEST_FILE: u64 = 1 << 20;
const NO_COMMENTS: &str = "A # is part of the value, so give a comment a line of its own";

pub struct Settings {
    values: HashMap<&'static str, Value>,
    /// The process's variables, and behind them those of the file.
    pub env: Env,
    pub config: Option<PathBuf>,
}

struct Value {
    texts: Vec<String>,
    /// Such as "--slot" or "WALSTEP_SLOT (walstep.env, line 3)".
    origin: String,
    /// It comes from the file, and has a `#` after a blank.
    has_comment: bool,
}

impl Settings {
    pub fn gather(matches: &ArgMatches, mut env: Env) -> Result<Self> {
        let config = matches
            .get_one::<String>("config")
            .map(String::as_str)
            .or(env.get("WALSTEP_CONFIG"))
            .map(PathBuf::from);
        let entries = config.as_deref().map_or(Ok(Vec::new()), read_file)?;
        let find = |setting: &Setting| {
            let variable = setting.variable();
            if let Some(flags) = matches.get_many::<String>(setting.name) {
                return Some(Value {
                    texts: flags.cloned().collect(),
                    origin: format!("--{}", setting.name),
                    has_comment: false,
                });
            }
            if let Some(text) = env.get(&variable) {
                let texts = if setting.repeats() {
                    text.lines().map(str::to_owned).collect()
                } else {
                    vec![text.to_owned()]
                };
                return Some(Value { texts, origin: variable, has_comment: false });
            }
            let lines: Vec<_> = entries
                .iter()
                .filter(|entry| entry.key == variable && !entry.value.is_empty())
                .collect();
            let origin = format!(
                "{variable} ({}, line {})",
                config.as_ref()?.display(),
                lines.first()?.line
            );
            let texts: Vec<_> = lines.iter().map(|entry| entry.value.clone()).collect();
            let has_comment = texts.iter().any(|text| text.contains(" #") || text.contains("\t#"));
            Some(Value { texts, origin, has_comment })
        };
        let values =
            SETTINGS.iter().filter_map(|setting| Some((setting.name, find(setting)?))).collect();
        entries.iter().for_each(|entry| env.set_default(&entry.key, &entry.value));
        Ok(Settings { values, env, config })
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        debug_assert!(SETTINGS.iter().any(|setting| setting.name == name));
        self.values.get(name)?.texts.last().map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn secrets(&self, name: &str) -> Vec<Secret> {
        self.values.get(name).iter().flat_map(|value| &value.texts).map(Secret::new).collect()
    }

    pub fn is_flag(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| value.origin.starts_with("--"))
    }

    /// Says in an error which setting it is about, and where that was set.
    pub fn blame(&self, name: &str, error: Error) -> Error {
        let Some(value) = self.values.get(name) else { return error.context(format!("--{name}")) };
        let error = error.context(&value.origin);
        if value.has_comment { error.fix(NO_COMMENTS) } else { error }
    }

    /// Completes an error from below, which knows neither where a setting was made nor which flags
    /// a command that it suggests needs.
    pub fn explain(&self, error: Error) -> Error {
        let is_subject = |name: &&&str| error.cause().starts_with(&format!("--{name} "));
        let error = match self.values.keys().find(is_subject) {
            Some(name) if !self.is_flag(name) => self.blame(name, error),
            _ => error,
        };
        match (error.advice(), self.reminder()) {
            (Some(advice), Some(reminder)) if advice.contains("`walstep ") => {
                let fix = format!("{advice}. {reminder}");
                error.fix(fix)
            }
            _ => error,
        }
    }

    /// Without these flags, a suggested command would act on another stream.
    pub fn reminder(&self) -> Option<String> {
        let given = ["source", "slot", "publication", "state-dir", "sink"];
        let given = given.into_iter().filter(|name| self.is_flag(name));
        let flags = self.config.iter().map(|_| "config").chain(given);
        let flags = flags.map(|name| format!("--{name}")).collect::<Vec<_>>().join(", ");
        (!flags.is_empty()).then(|| format!("Give that command the same {flags}"))
    }

    /// For `doctor`, since a path or a prefix takes in a comment without any error.
    pub fn check_comments(&self) -> Result<()> {
        let mut plain = SETTINGS.iter().filter(|setting| setting.value_name != "TEXT");
        match plain.find(|it| self.values.get(it.name).is_some_and(|value| value.has_comment)) {
            Some(it) => Err(self.blame(it.name, Error::usage("it seems to end in a comment"))),
            None => Ok(()),
        }
    }

    /// Not for secrets: its error quotes the value.
    pub fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let parse = |text: &str| {
            parse(text.trim()).map_err(|cause| Error::usage(format!("{cause}, not {text:?}")))
        };
        self.text(name).map(parse).transpose().map_err(|error| self.blame(name, error))
    }

    /// `~/` is the home folder, as no shell has been there to expand it.
    pub fn path(&self, text: &str) -> PathBuf {
        let in_home = text.strip_prefix("~/").zip(self.env.home());
        in_home.map_or_else(|| PathBuf::from(text), |(rest, home)| home.join(rest))
    }

    pub fn slot(&self) -> Result<String> {
        let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let name = self.parse("slot", |name| {
            match (1..=63).contains(&name.len()) && name.bytes().all(allowed) {
                true => Ok(name.to_owned()),
                false => Err("expected up to 63 lower-case letters, digits and underscores"),
            }
        })?;
        Ok(name.unwrap_or_else(|| "walstep".to_owned()))
    }

    pub fn timeout(&self) -> Result<Duration> {
        let timeout = self.parse("timeout", |text| match units::parse_duration(text)? {
            Duration::ZERO => Err("expected a duration above zero, as every wait has a bound"),
            timeout => Ok(timeout),
        })?;
        Ok(timeout.unwrap_or(Duration::from_secs(5)))
    }

    /// `None` is forever.
    pub fn retry_for(&self, command_ends: bool) -> Result<Option<Duration>> {
        let parse = |text: &str| match text {
            "forever" => Ok(None),
            _ => units::parse_duration(text).map(Some).map_err(|why| format!("{why}, or forever")),
        };
        Ok(self
            .parse("retry-for", parse)?
            .unwrap_or(command_ends.then_some(Duration::from_secs(30))))
    }

    pub fn max_lag(&self) -> Result<u64> {
        Ok(self.parse("max-lag", units::parse_size)?.unwrap_or(1_000_000_000))
    }

    pub fn failover(&self) -> Result<bool> {
        let failover = self.parse("failover", |text| match text.to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err("expected true or false"),
        })?;
        Ok(failover.unwrap_or(false))
    }

    pub fn source(&self) -> Result<Source> {
        let named_by_libpq =
            ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE"];
        let info = match (self.text("source"), self.env.get("DATABASE_URL")) {
            (Some(text), _) => {
                ConnInfo::parse(text, &self.env).map_err(|error| self.blame("source", error))?
            }
            (None, Some(text)) => {
                ConnInfo::parse(text, &self.env).map_err(|error| error.context("DATABASE_URL"))?
            }
            (None, None) if named_by_libpq.iter().any(|name| self.env.get(name).is_some()) => {
                ConnInfo::parse("", &self.env)
                    .map_err(|error| error.context("the PG* variables"))?
            }
            (None, None) => {
                return Err(Error::usage("no database is named").fix(
                    "Give --source postgres://user@host/database or --config FILE, or try \
                     `walstep demo`",
                ));
            }
        };
        let publication = self.parse("publication", |name| match name.len() {
            1..=63 => Ok(name.to_owned()),
            _ => Err("expected a name of up to 63 bytes"),
        })?;
        let slot = self.slot()?;
        Ok(Source {
            info,
            publication: publication.unwrap_or_else(|| slot.clone()),
            slot,
            timeout: self.timeout()?,
        })
    }

    /// The stream's own folder, inside the state folder.
    pub fn folder(&self) -> Result<PathBuf> {
        let shared =
            self.env.get("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let usual = shared
            .or_else(|| Some(self.env.home()?.join(".local/state")))
            .map(|path| path.join("walstep"));
        let base = self.text("state-dir").map(|text| self.path(text)).or(usual);
        let base = base.ok_or_else(|| {
            Error::usage("there is no home folder to keep state in").fix("Give --state-dir")
        })?;
        Ok(base.join(self.slot()?))
    }
}

fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)).map_err(
        |error| {
            Error::usage(format!("cannot read the config file {}: {error}", path.display()))
                .fix("Check the path in --config or WALSTEP_CONFIG")
        },
    )?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(Error::usage(format!("{} is too large to be a config file", path.display()))
            .fix("Check the path in --config or WALSTEP_CONFIG"));
    }
    env_file::parse(&bytes).map_err(|(line, problem)| {
        Error::usage(format!("{}, line {line}: {problem}", path.display()))
    })
}
