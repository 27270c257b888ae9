//! Reads the settings from this process's arguments and environment, at its start and for a reload.

use clap::ArgMatches;
use nix::unistd::{User, geteuid};

use crate::config::{Files, Settings};
use crate::runtime::env::Env;

/// No setting: a reload hands the stream over in it, as `PID:DESCRIPTOR`. The pid keeps a child process
/// from taking the variable as its own.
pub const HANDOVER_VARIABLE: &str = "WALSTEP_HANDOVER";

pub fn settings_of(matches: &ArgMatches, files: Files) -> Settings {
    let flags = |name: &str| Some(matches.get_many::<String>(name)?.cloned().collect());
    Settings::gather(flags, environment(), files)
}

/// The environment. As in libpq, a missing `USER` or `HOME` comes from the user's account.
pub fn environment() -> Env {
    let text = |name: std::ffi::OsString| name.to_string_lossy().into_owned();
    let variables = std::env::vars_os().filter(|(name, _)| name != HANDOVER_VARIABLE);
    let mut env: Env = variables.map(|(name, value)| (text(name), text(value))).collect();
    if let Ok(Some(account)) = User::from_uid(geteuid()) {
        env.set_default("USER", &account.name);
        env.set_default("HOME", &account.dir.to_string_lossy());
    }
    env
}
