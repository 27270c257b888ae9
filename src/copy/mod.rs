//! An exact copy in another Postgres database.
//!
//! Each batch is one transaction there, which also moves the copy's position. So a reader never
//! sees part of a transaction, and after any crash the copy itself says where to go on. Tables are
//! loaded beside the stream, and each has a position of its own until it is level with the others.
//!
//! Each module uses only those listed after it.

mod follower;

mod pg_copy;

pub mod cutover;
mod loads;

mod apply;
mod fill;
mod hidden;
mod load;
mod order;
mod reconcile;
pub mod verify;

mod schema;

mod diff;
mod mirror;
mod queue;

mod ddl;
mod missed;
mod statement;
mod takers;
mod target;
mod types;

pub mod source_tables;
mod state;

mod cutover_record;
mod entry;
mod history;
mod target_table;

pub use follower::{Follower, Pending};
pub use pg_copy::PgCopy;
