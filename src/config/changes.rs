//! How two readings of the settings differ. Values are compared, so a comment or the order of keys
//! makes no difference. A difference is named by its setting, never by its value.

use std::collections::BTreeSet;
use std::time::Duration;

use super::gather::Settings;
use super::setting::{Group, SETTINGS, Setting};
use super::values::{SettingOrigin, Values};
use crate::runtime::digest::digest;
use crate::sink::kinds::{KINDS, SinkKind};
use crate::state::requests::GivenSetting;

/// Far more than a system's whole bundle of root certificates.
const LARGEST_CA_FILE: u64 = 4 << 20;

impl Settings {
    /// Reads each `--ca-file` into [`Self::files`], so that a renewed file counts as a change.
    pub fn with_ca_files(mut self) -> Self {
        let all =
            self.routes.iter().map(|(_, own)| self.top.overlaid(own)).chain([self.top.clone()]);
        let paths = BTreeSet::from_iter(all.filter_map(|values| values.path("ca-file")));
        for path in paths.iter().filter(|path| path.is_file()) {
            let _reported_when_it_is_parsed = self.files.read(path, LARGEST_CA_FILE);
        }
        self
    }

    /// Names all that differs from `earlier`, such as "when of the route audit".
    pub fn changes_since(&self, earlier: &Settings) -> Vec<String> {
        let of_stream = differing((self, &self.top), (earlier, &earlier.top));
        let mut changes = Vec::from_iter(of_stream.iter().map(|name| name.to_string()));
        for route in BTreeSet::from_iter(self.route_names().chain(earlier.route_names())) {
            let Some(mut own) = self.changes_of_route(earlier, route) else {
                changes.push(format!("the route {route}"));
                continue;
            };
            own.retain(|name| !of_stream.contains(name));
            changes.extend(own.iter().map(|name| format!("{name} of the route {route}")));
        }
        // A `NAME=value` file may also set variables, such as PGPASSWORD.
        let variables = self.env().iter().chain(earlier.env().iter()).map(|(name, _)| name);
        let mut variables = BTreeSet::from_iter(variables);
        variables.retain(|name| {
            !name.starts_with("WALSTEP_") && self.env().get(name) != earlier.env().get(name)
        });
        changes.extend(variables.into_iter().map(str::to_owned));
        changes.extend(self.overridden_edits(earlier).map(|(name, _)| name.to_owned()));
        changes
    }

    /// The edits since `earlier` that have no effect: each setting, with the flag or the variable that
    /// overrides it.
    pub fn overridden_edits(&self, earlier: &Settings) -> impl Iterator<Item = (&str, &str)> {
        of_run().filter_map(|Setting { name, .. }| {
            let texts = &self.overridden.get(name)?.texts;
            let is_edited = earlier.overridden.get(name).is_none_or(|old| old.texts != *texts);
            is_edited.then(|| (*name, self.top.all[name].place.as_str()))
        })
    }

    /// What the flags and variables set, other than how to find the stream and how long to wait.
    pub fn given(&self) -> Vec<GivenSetting> {
        let compared = of_run().filter(|it| it.group != Group::Stream || it.name == "source");
        let given = compared.filter_map(|Setting { name, .. }| {
            let value = self.given.get(name)?;
            let digests = value.texts.iter().map(digest).collect();
            Some(GivenSetting { name: (*name).to_owned(), place: value.place.clone(), digests })
        });
        given.collect()
    }

    /// Whether these settings would be the same with another command's flag or variable.
    pub fn already_has(&self, GivenSetting { name, place, digests }: &GivenSetting) -> bool {
        let Some(setting) = super::setting::find(name) else { return true };
        let is_outranked = self.top.origin(name) == Some(SettingOrigin::Flag)
            && !place.starts_with("--")
            && !setting.adds_up();
        let has = |wanted: &u64| self.top.texts(name).any(|text| digest(text) == *wanted);
        is_outranked || digests.iter().all(has)
    }

    /// The settings that differ for this route. `None` unless both readings have the route.
    pub fn changes_of_route(&self, earlier: &Settings, route: &str) -> Option<Vec<&'static str>> {
        Some(differing((self, &self.of_route(route)?), (earlier, &earlier.of_route(route)?)))
    }

    /// The longest that any route waits for a call which makes no progress.
    pub fn longest_call(&self) -> Duration {
        let of_route = |name| {
            let values = self.of_route(name)?;
            let kind = values.text("sink").map_or(KINDS.first(), SinkKind::of)?;
            values.timeout("sink-timeout").ok()?.or(kind.timeout)
        };
        self.route_names().filter_map(of_route).chain(self.timeout()).max().unwrap_or_default()
    }

    fn of_route(&self, route: &str) -> Option<Values> {
        let (_, own) = self.routes.iter().find(|(name, _)| name == route)?;
        Some(self.top.overlaid(own))
    }
}

fn differing(one: (&Settings, &Values), other: (&Settings, &Values)) -> Vec<&'static str> {
    fn certificates<'a>((settings, values): (&'a Settings, &Values)) -> Option<&'a [u8]> {
        settings.files.content(&values.path("ca-file")?)
    }
    let differs = |name: &&str| {
        !one.1.texts(name).eq(other.1.texts(name))
            || (*name == "ca-file" && certificates(one) != certificates(other))
    };
    of_run().map(|setting| setting.name).filter(differs).collect()
}

/// `run` takes none of the settings of `init` and `cutover`.
fn of_run() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().filter(|it| !matches!(it.group, Group::Setup | Group::Cutover))
}
