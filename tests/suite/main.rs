//! The black-box tests: the walstep binary against real servers. One binary, so one link.

#[path = "../support/mod.rs"]
mod support;

mod backfill;
mod content;
mod copy;
mod events;
mod guides;
mod manual;
mod mirror;
mod operate;
mod replay;
mod routes;
mod sandbox;
mod scale;
mod sinks;
mod stream;
mod tail;
mod walkthroughs;
