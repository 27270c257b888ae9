//! A route's position: its record, and the store through which it moves.

mod lsns;
mod record;
mod store;

pub use record::{Begun, Choice, Position, Tally};
pub use store::PositionStore;
