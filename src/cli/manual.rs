//! `completions` and `man`, both generated from the same definitions as `--help`.

use std::process::ExitCode;

use clap_complete::Shell;
use clap_mangen::Man;

use super::{args, report};
use crate::error::{Error, Result};

pub fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::command(), "walstep", &mut script);
    report::print(&script).map(|()| ExitCode::SUCCESS)
}

/// Prints the man page of one command, or the page that lists the commands.
pub fn page(name: Option<&str>) -> Result<ExitCode> {
    let mut walstep = args::command().disable_help_subcommand(true);
    walstep.build();
    let unknown = || Error::usage("there is no such command").fix("`walstep --help` lists them");
    let command =
        name.map_or(Some(&walstep), |it| walstep.find_subcommand(it)).ok_or_else(unknown)?;
    let mut page = Vec::new();
    let source = concat!("walstep ", env!("CARGO_PKG_VERSION"));
    let _cannot_fail = Man::new(command.clone()).source(source).render(&mut page);
    report::print(&page).map(|()| ExitCode::SUCCESS)
}
