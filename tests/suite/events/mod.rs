//! What an event holds, from the stream and from a snapshot, and what templates make of it.

mod fields;
mod rows;
mod snapshot;
mod templates;
mod trace;
mod unchanged;
mod values;
