//! Finds each setting's value: a flag first, then a variable, then the config file.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::files::Files;
use super::setting::{SETTINGS, Setting};
use super::values::{SettingOrigin, Value, ValueMap, Values};
use super::{indirect, spelling};
use crate::error::{Error, Result};
use crate::runtime::env::Env;
use crate::state::note::ConfigFile;
use crate::state::routes;

#[derive(Clone, Default)]
pub struct Settings {
    /// The settings outside any `[[route]]`: the stream's own, and the defaults for its routes.
    pub(super) top: Values,
    /// The part of `top` that comes from flags and variables.
    pub(super) given: ValueMap,
    /// The config file's values that `given` replaces with others.
    pub(super) overridden: ValueMap,
    /// Each route's name and its own settings. With no `[[route]]`, only the default route is here.
    pub(super) routes: Vec<(String, ValueMap)>,
    pub file: Option<PathBuf>,
    /// The config file's path and hash, to record in the lock file. `None` for a pipe.
    pub config_file_id: Option<ConfigFile>,
    /// What was read of the config file, and of the files that settings name.
    pub files: Files,
    /// The error in the config file, if there is one. Only the file's usable lines then apply.
    pub mistake: Option<Error>,
    /// Which of `slot`, `state-dir` and `source` an unusable line of the file may have set.
    pub(super) doubtful: Vec<&'static str>,
}

impl Settings {
    /// `flags` gives a setting's values on the command line. An error in the config file is stored
    /// in [`Self::mistake`], and the file's usable lines still apply. `files` are not read again.
    pub fn gather(flags: impl Fn(&str) -> Option<Vec<String>>, env: Env, files: Files) -> Self {
        let named = flags("config").and_then(|mut names| names.pop());
        let file = named.as_deref().or(env.get("WALSTEP_CONFIG")).map(PathBuf::from);
        let given = |setting: &Setting| {
            let flag = |texts| Value::new(texts, setting.flag(), SettingOrigin::Flag);
            let value = match (flags(setting.name).map(flag), from_variable(setting, &env)) {
                (Some(mut flag), Some(variable)) if setting.adds_up() => {
                    flag.texts.splice(..0, variable.texts);
                    flag
                }
                (flag, variable) => flag.or(variable)?,
            };
            Some((setting.name, value))
        };
        let given = SETTINGS.iter().filter_map(given).collect();
        let top = Values { all: ValueMap::new(), env };
        let mut settings =
            Settings { top, given, file: file.clone(), files, ..Settings::default() };
        if let Some(path) = &file {
            settings.read_file(path);
        }
        let Settings { top, given, overridden, routes, doubtful, files, .. } = &mut settings;
        let places = [&mut top.all, given].into_iter().chain(routes.iter_mut().map(|it| &mut it.1));
        places.for_each(|place| indirect::resolve(place, &top.env, files));
        doubtful.retain(|name| !given.contains_key(name));
        overridden.clone_from(&top.all);
        overlay(&mut top.all, given.clone());
        overridden.retain(|name, value| !top.all[name].texts.starts_with(&value.texts));
        if routes.is_empty() {
            routes.push((routes::DEFAULT.to_owned(), ValueMap::new()));
        }
        settings
    }

    /// For `tail` and `replay`: lets flags override the keys inside this route, or inside every
    /// route. For other commands, a flag is only the routes' default.
    pub fn let_flags_win(&mut self, route: Option<&str>) {
        let top = &self.top;
        for (_, own) in self.routes.iter_mut().filter(|it| route.is_none_or(|name| name == it.0)) {
            own.retain(|name, _| !is_replacing_flag(top, name));
        }
    }

    /// One sentence for each `WALSTEP_` variable or flag that has no effect.
    pub fn ignored(&self) -> Vec<String> {
        let is_overridden = |setting: &&Setting| {
            is_replacing_flag(&self.top, setting.name)
                && self.routes.iter().all(|(_, own)| own.contains_key(setting.name))
        };
        let flags = SETTINGS.iter().filter(is_overridden).map(|setting| {
            format!("{} does nothing, since each route has its own", setting.flag())
        });
        let ours = |name: &&str| name.starts_with("WALSTEP_") && *name != "WALSTEP_CONFIG";
        let ours: BTreeSet<_> = self.env().iter().map(|(name, _)| name).filter(ours).collect();
        ours.into_iter().filter_map(|it| spelling::check_variable(it).err()).chain(flags).collect()
    }

    /// Refuses a misspelt `WALSTEP_EXCLUDE_COLUMN`, since a mere warning would let the column leak.
    pub(super) fn refuse_misspelt_exclusion(&self) -> Result<()> {
        let is_meant = |name: &&str| {
            name.starts_with("WALSTEP_") && (name.contains("EXCL") || name.contains("COLUMN"))
        };
        let mut names = self.env().iter().map(|(name, _)| name).filter(is_meant);
        names.try_for_each(spelling::check_variable).map_err(Error::usage)
    }

    pub fn env(&self) -> &Env {
        &self.top.env
    }

    pub fn route_names(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().map(|(name, _)| name.as_str())
    }

    /// Appends [`Self::reminder`] if the error's fix suggests a `walstep` command.
    pub fn add_reminder(&self, error: Error) -> Error {
        match (error.advice(), self.reminder()) {
            (Some(advice), Some(reminder)) if advice.contains("`walstep ") => {
                let fix = format!("{advice}. {reminder}");
                error.fix(fix)
            }
            _ => error,
        }
    }

    /// A sentence that says which flags a suggested command must repeat to find this stream.
    pub fn reminder(&self) -> Option<String> {
        let given = ["source", "slot", "publication", "state-dir", "sink"];
        let given = given.into_iter().filter_map(|name| self.top.all.get(name));
        let given = given.filter(|it| it.origin == SettingOrigin::Flag).map(|it| it.place.as_str());
        let flags = self.file.iter().map(|_| "--config").chain(given);
        let flags = flags.collect::<Vec<_>>().join(", ");
        (!flags.is_empty()).then(|| format!("Give that command the same {flags}"))
    }

    /// Fails if a value seems to end in a `# comment`, which a path or prefix would silently keep.
    pub fn check_comments(&self) -> Result<()> {
        let has_comment = |setting: &&Setting| {
            self.top.all.get(setting.name).is_some_and(Value::seems_to_have_a_comment)
        };
        match SETTINGS.iter().filter(|setting| setting.value_name != "TEXT").find(has_comment) {
            Some(it) => {
                Err(self.top.blame(it.name, Error::usage("the value seems to end in a comment")))
            }
            None => Ok(()),
        }
    }
}

impl Values {
    /// A route's effective settings: these defaults, overridden by the route's `own`.
    pub(super) fn overlaid(&self, own: &ValueMap) -> Values {
        let mut values = self.clone();
        overlay(&mut values.all, own.clone());
        values
    }
}

/// Overrides `values` with `stronger`. An additive setting keeps the values of both.
fn overlay(values: &mut ValueMap, stronger: ValueMap) {
    for (name, mut value) in stronger {
        let adds_up = super::setting::find(name).is_some_and(Setting::adds_up);
        if let Some(weaker) = values.remove(name).filter(|_| adds_up) {
            value.texts.splice(..0, weaker.texts);
        }
        values.insert(name, value);
    }
}

/// Whether the setting is given as a flag that a route's own key would replace. A route's key never
/// replaces `--skip`, `--accept-gap` or an additive setting.
fn is_replacing_flag(top: &Values, name: &str) -> bool {
    top.origin(name) == Some(SettingOrigin::Flag)
        && !["skip", "accept-gap"].contains(&name)
        && !super::setting::find(name).is_some_and(Setting::adds_up)
}

fn from_variable(setting: &Setting, env: &Env) -> Option<Value> {
    let place = setting.variable();
    let text = env.get(&place)?;
    let texts = if setting.repeats() {
        text.lines().map(str::to_owned).collect()
    } else {
        vec![text.to_owned()]
    };
    Some(Value::new(texts, place, SettingOrigin::Variable))
}
