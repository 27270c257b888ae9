//! What can be known of settings that may have a mistake: which stream they name, which columns
//! they exclude, and whether `run` would take them.

use std::path::Path;

use super::NAMED_BY_LIBPQ;
use super::gather::Settings;
use super::values::{SettingOrigin, Value};
use crate::content::exclusions::ColumnName;
use crate::error::{Error, Result};
use crate::health::checks::routes::refuse_missing_routes;
use crate::source::Source;
use crate::state::health::{self, HealthRecord, RunFlags};
use crate::state::lock;
use crate::state::note::ExcludedColumns;

impl Settings {
    /// Whether any setting or variable names a source, valid or not.
    pub fn names_a_source(&self) -> bool {
        let is_set = |name: &&str| self.env().get(name).is_some();
        self.top.origin("source").is_some()
            || self.is_source_in_doubt()
            || NAMED_BY_LIBPQ.iter().chain(&["DATABASE_URL"]).any(is_set)
    }

    /// Whether the config file alone decides which source is read.
    pub fn has_source_in_file(&self) -> bool {
        matches!(self.top.origin("source"), Some(SettingOrigin::EnvFile | SettingOrigin::Toml))
            || self.is_source_in_doubt()
    }

    /// The source, even if `--timeout` or `--publication` is wrong.
    pub fn source_despite_mistakes(&self) -> Result<Source> {
        let mut rest = self.clone();
        rest.top.all.retain(|name, _| !["timeout", "publication"].contains(name));
        self.source().or_else(|_| rest.source())
    }

    /// Whether an unusable line of the config file may have set the source.
    pub fn is_source_in_doubt(&self) -> bool {
        self.doubtful.contains(&"source")
    }

    /// Whether [`Self::folder`] is surely the right folder: no unusable line of the config file may
    /// have set `slot` or `state-dir`, or the folder's last process used the same config file. The
    /// lock's holder must not call this, since opening the lock file would release the lock.
    pub fn is_folder_certain(&self) -> bool {
        let Ok(folder) = self.folder() else { return false };
        self.doubtful.iter().all(|name| *name == "source")
            || lock::last_note(&folder)
                .is_some_and(|it| it.has_config(self.config_file_id.as_ref()))
    }

    /// Each route's excluded columns, in their normal spelling where they can be parsed.
    pub fn excluded_columns(&self) -> ExcludedColumns {
        let spelt =
            |text: &str| ColumnName::parse(text).map_or(text.to_owned(), |it| it.to_string());
        let of_route = |(name, own): &(String, _)| {
            let values = self.top.overlaid(own);
            let texts = values.texts("exclude-column").map(str::trim).filter(|it| !it.is_empty());
            (name.clone(), texts.map(spelt).collect())
        };
        self.routes.iter().map(of_route).collect()
    }

    /// The flags and variables that decide whether the config file is valid, saved for `status`. A
    /// lookup's query and `--body` may hold a secret, so each is replaced by a placeholder.
    pub(super) fn run_flags(&self) -> RunFlags {
        let of_setting = |name: &str| {
            let stand_in = |text: &String| match name {
                "lookup" => format!("{}=SELECT", text.split('=').next().unwrap_or_default()),
                "body" => "{}".to_owned(),
                _ => text.clone(),
            };
            let texts = self.given.get(name)?.texts.iter().filter(|text| !text.trim().is_empty());
            Some((name.to_owned(), texts.map(stand_in).collect()))
        };
        ["lookup", "body", "per", "format"].into_iter().filter_map(of_setting).collect()
    }

    /// Why `run` would refuse these settings, as far as `status` can tell. `run` may be able to
    /// read secrets that `status` cannot, and may be given a sink that `status` is not.
    pub fn mistake_for_run(&self, folder: &Path) -> Option<Error> {
        if self.mistake.is_some() {
            return self.mistake.clone();
        }
        let mut rest = self.clone();
        let run_flags = health::read::<HealthRecord>(folder).ok()?.run_flags.into_iter();
        let as_given = |(name, texts): (String, _)| {
            let setting = super::setting::find(&name)?;
            Some((setting.name, Value::new(texts, setting.flag(), SettingOrigin::Variable)))
        };
        rest.top = rest.top.overlaid(&run_flags.filter_map(as_given).collect());
        let places = rest.routes.iter_mut().map(|(_, own)| own).chain([&mut rest.top.all]);
        for place in places {
            if place.get("sink").is_some_and(|sink| sink.unreadable.is_some()) {
                return None;
            }
            place.retain(|_, value| value.unreadable.is_none());
            // `run` may have another working directory.
            let is_relative = |path: &String| self.env().path(path).is_relative();
            place.retain(|name, value| *name != "ca-file" || !value.texts.iter().any(is_relative));
        }
        let has_every_sink = rest.top.origin("sink").is_some()
            || rest.routes.iter().all(|(_, own)| own.contains_key("sink"));
        // `run` may have flags that `status` lacks, so a config file that `run` has started with is
        // not checked again. A lock file without `started` does not tell which file was read.
        let is_tried = lock::last_note(folder)
            .is_some_and(|note| note.started.is_none() || note.config == self.config_file_id);
        if !has_every_sink {
            return rest.health().err().filter(|_| !is_tried);
        }
        match rest.config(false) {
            Ok(config) => {
                self.file.as_ref().and(refuse_missing_routes(folder, &config.routes).err())
            }
            Err(mistake) => (!is_tried).then_some(mistake),
        }
    }
}
