//! Reads the config file, as TOML or `NAME=value` lines. Keeps the usable lines of a faulty file.

use std::path::Path;

use super::env_file::{self, Problem};
use super::faulty_file::{STREAM_SELECTORS, sound_lines};
use super::files::Files;
use super::gather::Settings;
use super::setting::{SETTINGS, Setting};
use super::toml_file;
use super::values::{SettingOrigin, Value, ValueMap};
use crate::error::{Error, Result};
use crate::runtime::digest::digest;
use crate::runtime::env::Env;
use crate::state::note::ConfigFile;

const LARGEST_FILE: u64 = 1 << 20;

impl Settings {
    /// Takes the settings of the file at `path`, or as many as a mistake in the file leaves usable.
    pub(super) fn read_file(&mut self, path: &Path) {
        let bytes = read(path, &mut self.files);
        self.config_file_id = config_file_id_of(path, bytes.as_deref().unwrap_or_default());
        self.mistake = bytes.clone().and_then(|bytes| self.take_values(path, &bytes)).err();
        if self.mistake.is_none() {
            return;
        }
        self.doubtful = STREAM_SELECTORS.map(|(name, _)| name).into();
        let Ok(bytes) = bytes else { return };
        let parses = |line: &str| Settings::default().take_values(path, line.as_bytes()).is_ok();
        let (sound, doubtful) = sound_lines(&bytes, parses);
        if self.take_values(path, sound.as_bytes()).is_ok() {
            self.doubtful = doubtful;
        }
    }

    fn take_values(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = path.display().to_string();
        let mistake = |(line, problem)| Error::usage(format!("{file}, line {line}: {problem}"));
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
            (self.top.all, self.routes) = toml_file::parse(bytes, &file).map_err(mistake)?;
        } else {
            self.top.all = from_env_file(bytes, &file, &mut self.top.env).map_err(mistake)?;
        }
        Ok(())
    }
}

/// The path and hash to record in the lock file. A deleted file still has a path; a pipe has none.
fn config_file_id_of(path: &Path, bytes: &[u8]) -> Option<ConfigFile> {
    if path.exists() && !path.is_file() {
        return None;
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
    Some(ConfigFile { path: path.to_string_lossy().into_owned(), digest: digest(bytes) })
}

/// Gives the file's settings, and adds each of the file's variables to `env` unless already set.
fn from_env_file(bytes: &[u8], file: &str, env: &mut Env) -> Result<ValueMap, Problem> {
    let entries = env_file::parse(bytes)?;
    let find = |setting: &Setting| {
        let variable = setting.variable();
        let lines = || entries.iter().filter(|it| it.key == variable && !it.value.is_empty());
        let place = format!("{variable} ({file}, line {})", lines().next()?.line);
        let texts = lines().map(|entry| entry.value.clone()).collect();
        Some((setting.name, Value::new(texts, place, SettingOrigin::EnvFile)))
    };
    entries.iter().for_each(|entry| env.set_default(&entry.key, &entry.value));
    Ok(SETTINGS.iter().filter_map(find).collect())
}

fn read(path: &Path, files: &mut Files) -> Result<Vec<u8>> {
    const FIX: &str = "Check the path in --config or WALSTEP_CONFIG";
    let name = path.display();
    let unreadable = |error| Error::usage(format!("cannot read the config file {name}: {error}"));
    let bytes = files.read(path, LARGEST_FILE + 1).map_err(|error| unreadable(error).fix(FIX))?;
    if bytes.len() as u64 > LARGEST_FILE {
        let cause = format!("{name} is too large to be a config file, whose limit is 1 MiB");
        return Err(Error::usage(cause).fix(FIX));
    }
    Ok(bytes)
}
