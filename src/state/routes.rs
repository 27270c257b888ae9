//! Where each route keeps its state, and so which routes a stream knows.
//!
//! The route `default` uses the stream's folder itself. Other routes have folders under `routes`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::if_present;
use super::position::Position;
use super::record::Record;
use crate::error::Result;

pub const DEFAULT: &str = "default";
pub const FOLDER: &str = "routes";

pub fn folder(stream: &Path, route: &str) -> PathBuf {
    if route == DEFAULT { stream.to_owned() } else { stream.join(FOLDER).join(route) }
}

/// What a command needs, after a space, in order to mean this route.
pub fn flag(route: &str) -> String {
    if route == DEFAULT { String::new() } else { format!(" --route {route}") }
}

/// Gives the sorted names of the routes that have a position.
pub fn known(stream: &Path) -> Result<Vec<String>> {
    let list = |folder| fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>();
    let entries = if_present(&stream.join(FOLDER), list)?.into_iter().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut known = BTreeSet::new();
    for name in names.chain([DEFAULT.to_owned()]) {
        if if_present(&folder(stream, &name).join(Position::FILE), fs::metadata)?.is_some() {
            known.insert(name);
        }
    }
    Ok(Vec::from_iter(known))
}
