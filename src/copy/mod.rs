//! An exact copy in another Postgres database.
//!
//! Each batch is one transaction there, which also moves the copy's position. So a reader never
//! sees part of a transaction, and after any crash the copy itself says where to go on.
//!
//! Each module uses only those listed after it.

mod pg_copy;

pub mod cutover;

mod apply;
mod load;
pub mod verify;

mod reconcile;

mod diff;
pub mod mirror;
mod queue;

mod statement;
mod target;
pub mod types;

pub mod source_tables;
mod state;
mod target_table;

mod cutover_record;

pub use pg_copy::PgCopy;
