//! The user's own program as a sink: `exec:` starts it for each batch, and `pipe:` once.
//!
//! This program is called the handler, and gets event data on stdin alone. Every pipe from the
//! handler has a thread that drains it, and no write to the handler blocks. So a handler cannot
//! deadlock walstep by writing much or reading nothing.

mod answers;
pub mod exec;
pub mod hook;
mod output;
pub mod pipe;
mod process;
pub mod program;
