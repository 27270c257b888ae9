//! An exact copy in another Postgres database, the *target*.
//!
//! Each batch is one transaction there, which also moves the copy's position. So a reader never
//! sees part of a transaction, and after any crash the copy itself says where to go on. A table
//! that is being loaded or altered is left behind at a position of its own, until it has caught up.
//!
//! Each module uses only those listed after it.

mod follower;

mod connection;
mod pg_copy;
mod survey;

pub mod cutover;
mod schema;
mod search;
mod verify;

mod apply;
mod load;
mod mirror;

mod compare;

mod background;

mod hiding;
mod target;

mod record;

mod table;

pub use follower::{Folders, Follower, Pending};
pub use hiding::{Purpose, exclusion_in_a_mirror};
pub use mirror::script;
pub use pg_copy::PgCopy;
pub use survey::Survey;
pub use verify::{Share, VerifyOptions};
