//! Settings whose value is in a file of its own, as Docker and systemd pass secrets.
//!
//! `--token-file` becomes `--token`, with the precedence of the flag, variable or key that set it.
//! An unreadable file is an error only for a command that needs the value.

use std::path::Path;

use super::env_file::{self, NOT_TEXT};
use super::files::Files;
use super::setting::{SETTINGS, Setting, find};
use super::values::{SettingOrigin, Value, ValueMap};
use crate::error::{Error, Result};
use crate::runtime::env::Env;

const LARGEST_FILE: u64 = 64 << 10;

/// Replaces each `NAME-file` setting in `values` by `NAME`, with the file's content as its value.
pub fn resolve(values: &mut ValueMap, env: &Env, files: &mut Files) {
    for Setting { name: indirect, .. } in SETTINGS {
        let Some(name) = indirect.strip_suffix("-file").filter(|it| find(it).is_some()) else {
            continue;
        };
        let Some(Value { texts, place, origin, .. }) = values.remove(indirect) else { continue };
        let Some(path) = texts.last().filter(|path| !path.is_empty()) else { continue };
        let content = match values.get(name) {
            Some(direct) if direct.origin == origin => {
                Err(Error::usage(format!("{} is set too", direct.place)).fix("Leave one out"))
            }
            Some(direct) if direct.origin == SettingOrigin::Flag => continue,
            _ => read(&env.path(path), files),
        };
        let unreadable = content.as_ref().err().cloned();
        let texts = content.into_iter().collect();
        values.insert(name, Value { texts, place, origin, unreadable });
    }
}

/// No error quotes the path, which may be the secret itself, given to the wrong setting.
fn read(path: &Path, files: &mut Files) -> Result<String> {
    let refuse = |cause: String| {
        Error::usage(cause).fix("Name a file that this user may read, with the value on one line")
    };
    let bytes = files
        .read(path, LARGEST_FILE + 1)
        .map_err(|error| refuse(format!("cannot read the file: {error}")))?;
    let text = env_file::decode(&bytes);
    let fault = match text.trim() {
        _ if bytes.len() as u64 > LARGEST_FILE => "is over the limit of 64 KiB",
        "" => "is empty",
        text if text.contains(NOT_TEXT) => "is not UTF-8 text",
        text => return Ok(text.to_owned()),
    };
    Err(refuse(format!("the file {fault}")))
}
