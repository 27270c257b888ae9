//! What can still be used of a config file that has a mistake. Nothing here touches the disk.
//!
//! `stop`, `status` and the alert need only a few settings. But the faulty line may have set the
//! slot, state folder or source, and a default in its place would select another stream.

use std::collections::HashSet;

use super::{env_file, spelling};

/// The settings that select a stream, each with words by which a mistyped key may refer to it.
pub const STREAM_SELECTORS: [(&str, &[&str]); 3] = [
    ("slot", &["slot"]),
    ("state-dir", &["state", "home"]),
    ("source", &["source", "database", "pghost", "pgport", "pguser", "pgservice"]),
];

/// Gives the usable lines: each stands above the first TOML table, parses alone, and is the first
/// to set its key. Also gives the settings of [`STREAM_SELECTORS`] that an unusable line may have set.
pub fn sound_lines(bytes: &[u8], parses: impl Fn(&str) -> bool) -> (String, Vec<&'static str>) {
    let text = env_file::decode(bytes);
    let mut keys = HashSet::new();
    let mut sound = Vec::new();
    let mut doubtful = Vec::new();
    let mut is_in_a_table = false;
    for line in text.split(env_file::LINE_ENDS).filter(|it| !it.trim_start().starts_with('#')) {
        is_in_a_table |= line.trim_start().starts_with('[');
        if parses(line) && !is_in_a_table && keys.insert(key(line)) {
            sound.push(line);
        } else {
            doubtful.extend(naming_setting(&key(line)));
        }
    }
    (sound.join("\n"), doubtful)
}

/// Whatever stands where the key belongs, even in a line that has no `=`.
fn key(line: &str) -> String {
    let key = line.split(['=', ':']).next().unwrap_or_default().trim();
    let is_of_a_name = |letter: &char| letter.is_ascii_alphanumeric() || "_-".contains(*letter);
    key.strip_prefix("export ").unwrap_or(key).chars().filter(is_of_a_name).collect()
}

/// The setting of [`STREAM_SELECTORS`] that this key may have been meant for.
pub fn naming_setting(key: &str) -> Option<&'static str> {
    let (nearest, distance) = spelling::nearest(key);
    let key = key.to_lowercase();
    let is_meant = |(name, words): &(&str, &[&str])| {
        (distance <= 2 && nearest.name.starts_with(name)) || words.iter().any(|it| key.contains(it))
    };
    STREAM_SELECTORS.into_iter().find(is_meant).map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use crate::config::{env_file, toml_file};

    #[test]
    fn a_wrong_line_puts_the_stream_in_doubt_only_if_it_may_have_named_the_stream() {
        for (text, is_toml, doubtful) in [
            ("slot = 'a'\nmesage = 'x'\n[[route]]\nname = 'b'\nsink = 'stdout", true, &[][..]),
            ("WALSTEP_SLOT=a\nWALSTEP_SINC=x\n# the slot\n", false, &[]),
            ("slto = 'a'", true, &["slot"]),
            ("slot = a", true, &["slot"]),
            ("[[route]]\nname = 'b'\nstate-dir = 'c'", true, &["state-dir"]),
            ("WALSTEP_SLOT=a\nexport WALSTEP_SLOT=b", false, &["slot"]),
            ("WALSTEP_SLOT a\nWALSTEP_SORCE=b", false, &["slot", "source"]),
        ] {
            let parses = |line: &str| {
                let line = line.as_bytes();
                if is_toml {
                    toml_file::parse(line, "").is_ok()
                } else {
                    env_file::parse(line).is_ok()
                }
            };
            assert_eq!(super::sound_lines(text.as_bytes(), parses).1, doubtful, "{text}");
        }
    }
}
