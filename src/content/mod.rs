//! What a route's settings ask of the source: excluded columns, lookups, and checks of names.

pub mod exclusions;
mod large_values;
pub mod lookups;
pub mod matching_rows;
pub mod queries;
pub mod references;
mod template_names;
pub mod whole_rows;
