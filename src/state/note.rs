//! What the holder of a stream's lock writes about itself in the lock file.
//!
//! The note outlasts its process. Every field after `source` may be missing from a stored note.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::runtime::clock::Moment;

/// The values of `--exclude-column`, by route.
pub type ExcludedColumns = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Note {
    pub pid: u32,
    pub command: String,
    /// The source's address, as the holder spells it.
    pub source: String,
    /// The only route that the command reads the stream for.
    pub route: Option<String>,
    pub started: Option<Moment>,
    pub config: Option<ConfigFile>,
    pub excluded: Option<ExcludedColumns>,
    /// Where each route to a copy delivers, if the holder takes requests for it.
    #[serde(default)]
    pub copies: BTreeMap<String, String>,
    /// Whether the holder takes a `reload`. `None` for a release that has no such command.
    pub reloads: Option<bool>,
    /// The holder reloads, and has settings from files, which may have changed since.
    #[serde(default)]
    pub watches_files: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigFile {
    /// Absolute, with no links.
    pub path: String,
    /// A digest of the content that was read.
    pub digest: u64,
}

impl Note {
    pub fn new(command: &str, source: String) -> Self {
        Note {
            pid: std::process::id(),
            command: command.to_owned(),
            source,
            started: Some(Moment::now()),
            reloads: Some(false),
            ..Note::default()
        }
    }

    /// `copies` has the routes to copies, each with its destination.
    pub fn serving(self, mut copies: BTreeMap<String, String>) -> Self {
        copies.retain(|route, _| !self.holds_up(route));
        Note { copies, ..self }
    }

    /// Whether the holder takes requests for the copy that `asker` means by `route`.
    pub fn serves(&self, route: &str, asker: &Note) -> bool {
        self.copies.get(route).is_some_and(|copy| asker.copies.get(route) == Some(copy))
    }

    /// Whether `route` gets no events while the holder's command runs.
    pub fn holds_up(&self, route: &str) -> bool {
        self.command != "run" && self.route.as_deref() != Some(route)
    }

    /// Whether the holder read the config file at the path of `config`, whatever its content was.
    pub fn has_config(&self, config: Option<&ConfigFile>) -> bool {
        self.config.as_ref().zip(config).is_some_and(|(noted, given)| noted.path == given.path)
    }
}
