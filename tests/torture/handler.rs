//! An `exec:` or a `pipe:` handler: a shell script that logs what it gets, and fails on demand.

use std::fs;

use serde_json::Value;

use crate::support::Folder;

/// A file named for a mishap asks for it once. A handler that is killed may leave half a line, so
/// each call starts a new one.
const SCRIPT: &str = r#"
cd "${0%/*}"
is_due() { [ -e "$1" ] && rm "$1"; }
take() {
    if is_due Fails; then return 1; fi
    if is_due Hangs; then sleep 120; fi
    { echo; cat; } >>log || exit 1
    if is_due DiesAfterItsWork; then kill -9 $$; fi
}
if [ "$1" = exec ]; then take; exit; fi
# Only one line is ever on its way, so `head` cannot read past it.
while head -n 1 >request && [ -s request ]; do
    if take <request; then echo ok; else echo retry as asked; fi
done
"#;

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Fails,
    Hangs,
    DiesAfterItsWork,
}

pub struct Handler {
    /// `exec` or `pipe`.
    pub kind: &'static str,
    folder: Folder,
}

impl Handler {
    pub fn new(kind: &'static str) -> Self {
        let folder = Folder::new().unwrap();
        fs::write(folder.join("handler"), SCRIPT).unwrap();
        Self { kind, folder }
    }

    /// The value of `--sink`.
    pub fn sink(&self) -> String {
        format!("{0}:sh {1} {0}", self.kind, self.folder.join("handler").display())
    }

    pub fn ask_for(&self, mishap: Mishap) {
        fs::write(self.folder.join(format!("{mishap:?}")), "").unwrap();
    }

    pub fn has_had(&self, mishap: Mishap) -> bool {
        !self.folder.join(format!("{mishap:?}")).exists()
    }

    pub fn log_size(&self) -> u64 {
        fs::metadata(self.folder.join("log")).map_or(0, |it| it.len())
    }

    /// Each event of each whole line, with the log's size at the end of that line.
    pub fn events(&self) -> Vec<(u64, Value)> {
        let log = fs::read(self.folder.join("log")).unwrap_or_default();
        let mut end = 0;
        let mut events = Vec::new();
        for line in log.split_inclusive(|byte| *byte == b'\n') {
            end += line.len() as u64;
            let Ok(mut json) = serde_json::from_slice::<Value>(line) else { continue };
            match json.get_mut("events").map(Value::take) {
                Some(Value::Array(all)) => events.extend(all.into_iter().map(|it| (end, it))),
                _ => events.push((end, json)),
            }
        }
        events
    }
}
