//! Flags, variables and the config file.

pub mod env_file;
pub mod setting;
pub mod values;
