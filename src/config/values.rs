//! Unparsed settings, each with the place where it was set, and the methods that parse them.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use super::setting::{Setting, find};
use crate::error::{Error, Result};
use crate::runtime::env::Env;
use crate::runtime::units;
use crate::template::Template;

const NO_COMMENTS: &str = "A # is part of the value, so give a comment a line of its own";

#[derive(Clone)]
pub struct Value {
    pub texts: Vec<String>,
    /// Where the value was set, such as "--slot" or "WALSTEP_SLOT (walstep.env, line 3)".
    pub place: String,
    pub origin: SettingOrigin,
    /// The error, if the text was to come from a `-file` setting whose file cannot be read.
    pub unreadable: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SettingOrigin {
    Flag,
    Variable,
    EnvFile,
    Toml,
    /// Inside a `[[route]]`.
    Route,
}

impl Value {
    pub fn new(texts: Vec<String>, place: String, origin: SettingOrigin) -> Self {
        Value { texts, place, origin, unreadable: None }
    }

    /// In an env file, a `#` after a blank is part of the value, which the user may not intend.
    pub fn seems_to_have_a_comment(&self) -> bool {
        self.origin == SettingOrigin::EnvFile
            && self.texts.iter().any(|text| text.contains(" #") || text.contains("\t#"))
    }
}

pub type ValueMap = HashMap<&'static str, Value>;

#[derive(Clone, Default)]
pub struct Values {
    pub all: ValueMap,
    /// The process's variables, and any further variables that a `NAME=value` config file sets.
    pub env: Env,
}

impl Values {
    pub fn texts(&self, name: &str) -> impl Iterator<Item = &str> {
        debug_assert!(find(name).is_some());
        self.all.get(name).into_iter().flat_map(|value| &value.texts).map(String::as_str)
    }

    /// The setting's last text. An empty text counts as unset.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.texts(name).last().filter(|text| !text.is_empty())
    }

    /// Fails if the setting's `-file` form names an unreadable file. Call before using the value.
    pub fn check_file_readable(&self, name: &str) -> Result<()> {
        let unreadable = self.all.get(name).and_then(|value| value.unreadable.clone());
        unreadable.map_or(Ok(()), |error| Err(self.blame(name, error)))
    }

    pub fn origin(&self, name: &str) -> Option<SettingOrigin> {
        self.all.get(name).map(|value| value.origin)
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(|text| self.env.path(text))
    }

    /// Parses the setting's last text. Not for secrets, since the error quotes the value.
    pub fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        self.text(name).map(|text| self.parse_text(name, text, parse)).transpose()
    }

    /// Parses one of the texts of a setting that repeats.
    pub fn parse_text<T, E: Display>(
        &self,
        name: &str,
        text: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T> {
        parse(text.trim())
            .map_err(|cause| self.blame(name, Error::usage(format!("{cause}, not {text:?}"))))
    }

    pub fn switch(&self, name: &str) -> Result<bool> {
        let on = self.parse(name, |text| match text.to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err("expected true or false"),
        })?;
        Ok(on.unwrap_or(false))
    }

    pub fn timeout(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, |text| match units::parse_duration(text)? {
            Duration::ZERO => Err("expected a duration above zero, as every wait has a bound"),
            timeout => Ok(timeout),
        })
    }

    /// Compiles a template. An error names the flag, and any variable or line that set the value.
    pub fn compile(
        &self,
        name: &str,
        compile: impl Fn(&'static str, &str) -> Result<Template>,
    ) -> Result<Option<Template>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let flag = find(name).map(Setting::flag).unwrap_or_default().leak();
        compile(flag, text).map(Some).map_err(|error| match self.origin(name) {
            Some(SettingOrigin::Flag) => error,
            _ => self.blame(name, error),
        })
    }

    /// Prefixes the error with the flag, variable or config line that set `name`.
    pub fn blame(&self, name: &str, error: Error) -> Error {
        let Some(value) = self.all.get(name) else { return error.context(format!("--{name}")) };
        let error = error.context(&value.place);
        if value.seems_to_have_a_comment() { error.fix(NO_COMMENTS) } else { error }
    }
}
