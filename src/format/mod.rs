//! The formats in which events are written and read back. No sockets, files, threads or clock.

mod array;
pub mod debezium;
pub mod decimal;
pub mod decode;
pub mod json;
pub mod lines;
pub mod row;
pub mod value;
