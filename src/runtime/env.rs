//! Environment variables as a value, so that a config file can add to them and tests can set them.

use std::collections::HashMap;
use std::path::PathBuf;

#[derive(Clone, Default)]
pub struct Env(HashMap<String, String>);

impl Env {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn set_default(&mut self, name: &str, value: &str) {
        if self.get(name).is_none() {
            self.0.insert(name.to_owned(), value.to_owned());
        }
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.get("HOME").map(PathBuf::from)
    }

    /// Expands a leading `~/` to the home folder, since the text may not have come through a shell.
    pub fn path(&self, text: &str) -> PathBuf {
        let in_home = text.strip_prefix("~/").zip(self.home());
        in_home.map_or_else(|| PathBuf::from(text), |(rest, home)| home.join(rest))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Env(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
