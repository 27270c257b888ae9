//! The pages of `docs/guides/`, run as they are printed.

mod audit_trail;
mod kafka;
mod search_index;

use crate::support::{Done, Pg, Rig, binary, manual};

/// A reader of one guide, who has walstep on the path.
struct Reader<'a> {
    source: &'a Pg,
    rig: Rig,
    page: String,
}

impl<'a> Reader<'a> {
    fn new(source: &'a Pg, page: &str, path: &str) -> Self {
        let rig = Rig::new(source);
        std::os::unix::fs::symlink(binary(), rig.path("walstep")).unwrap();
        let path = format!("{}:{path}", rig.path("").display());
        Reader { source, rig: rig.with_env("PATH", path), page: format!("guides/{page}") }
    }

    /// The first block of code in `language` under a heading.
    #[track_caller]
    fn block(&self, heading: &str, language: &str) -> String {
        manual::blocks(&self.page, heading, language).remove(0)
    }

    /// Does what a section says, in order: runs its SQL and commands, and saves its program and its
    /// settings as `files`. Gives what the commands printed.
    #[track_caller]
    fn follow(&self, heading: &str, files: &[&str]) -> String {
        let mut files = files.iter();
        let mut printed = String::new();
        for (language, code) in manual::all_blocks(&self.page, heading) {
            match language.as_str() {
                "sql" => self.source.sql(&code),
                "sh" => printed += &self.shell(&code).exits(0).stdout,
                "python" | "toml" => drop(self.rig.write(files.next().unwrap(), code)),
                _ => {}
            }
        }
        printed
    }

    #[track_caller]
    fn shell(&self, script: &str) -> Done {
        self.rig.start_program("/bin/sh", &["-ec", script], |_| {}).wait()
    }
}
