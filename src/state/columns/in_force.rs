//! The exclusions that a copy was last run with. `verify` and `snapshot` also write to the copy, and
//! may be typed with fewer settings than `run` has.
//!
//! The record is in the route's folder, and is written before the copy is.

use serde::{Deserialize, Serialize};

use crate::state::record::Record;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExclusionsInForce {
    /// The values of `--exclude-column`.
    pub excluded: Vec<String>,
    /// The values of `--keep-column`.
    pub kept: Vec<String>,
    /// The tables that the copy held have been searched for whole rows, under these very values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_searched: bool,
}

impl Record for ExclusionsInForce {
    const FILE: &'static str = "exclusions";
    const FORMAT: u32 = 1;
    const SIZE: usize = 1;
}
