//! How the demo looks: prose, commands, SQL, walstep's own lines and verdicts, each in its style.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::runtime::shutdown;

const PLAIN: &str = "0";
const BOLD: &str = "1";
const DIM: &str = "2";
const GREEN: &str = "32";
const YELLOW: &str = "33";
const CYAN: &str = "36";

#[derive(Clone, Copy)]
pub struct Screen {
    pub is_terminal: bool,
    color: bool,
}

impl Screen {
    pub fn new() -> Self {
        let is_terminal = io::stdout().is_terminal();
        let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let dumb = std::env::var_os("TERM").is_none_or(|name| name == "dumb");
        Self { is_terminal, color: is_terminal && !declined && !dumb }
    }

    pub fn title(self, text: &str) -> Result<()> {
        self.print(BOLD, &format!("\n{text}"))
    }

    /// Prints a step's title. On a terminal, pauses first so that the previous step can be read.
    pub fn step(self, text: &str) -> Result<()> {
        if self.is_terminal {
            shutdown::sleep(Duration::from_millis(1500))?;
        }
        self.title(text)
    }

    pub fn say(self, text: &str) -> Result<()> {
        self.print(PLAIN, &format!("  {text}"))
    }

    pub fn command(self, text: &str) -> Result<()> {
        self.print(CYAN, &format!("  $ {text}"))
    }

    pub fn sql(self, text: &str) -> Result<()> {
        self.print(CYAN, &format!("  > {text}"))
    }

    /// Shows a line that walstep printed. A log line loses its date, to fit the screen.
    pub fn log(self, line: &str) -> Result<()> {
        let dated = line.starts_with(|first: char| first.is_ascii_digit());
        let line = line.split_once('T').filter(|_| dated).map_or(line, |(_, rest)| rest);
        let trouble = line.contains(" WARN ") || line.contains(" ERROR ");
        self.print(if trouble { YELLOW } else { DIM }, &format!("    {line}"))
    }

    /// Prints a claim if it holds, and otherwise ends the demo with an error.
    pub fn check(self, holds: bool, claim: &str) -> Result<()> {
        if !holds {
            return Err(Error::fatal(format!("the demo expected, and did not find: {claim}"))
                .fix("That is a bug in walstep: please report it with the lines above"));
        }
        self.print(GREEN, &format!("  ✓ {claim}"))
    }

    /// A closed pipe or terminal ends the demo quietly.
    fn print(self, style: &str, text: &str) -> Result<()> {
        let printed = if self.color {
            writeln!(io::stdout(), "\x1b[{style}m{text}\x1b[0m")
        } else {
            writeln!(io::stdout(), "{text}")
        };
        printed.map_err(|_| Error::stopped())
    }
}
