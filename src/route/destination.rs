//! A route's destination: a sink that takes events, or a Postgres copy that takes rows.

use super::continuity::Resume;
use super::copy::CopyDestination;
use super::delivery::{Delivered, Delivery};
use super::events::EventsDestination;
use super::opening::Opening;
use crate::error::Result;
use crate::runtime::retry::Retry;
use crate::sink::{SinkPosition, Stream};
use crate::source::Source;
use crate::state::last_commit::LastCommit;

pub enum Destination {
    Events(Box<EventsDestination>),
    Copy(Box<CopyDestination>),
}

impl Destination {
    /// Makes one attempt, which is safe to repeat.
    pub fn open(&mut self, stream: &Stream, source: &Source) -> Result<SinkPosition> {
        match self {
            Destination::Events(events) => events.open(stream),
            Destination::Copy(copy) => copy.follower.open(stream, source),
        }
    }

    /// Called after `open`, with the position at which the route resumes. Makes one attempt.
    pub fn resume(&mut self, opening: &Opening, resume: &Resume) -> Result<()> {
        match self {
            Destination::Events(events) => events.resume(opening, resume),
            Destination::Copy(copy) => copy.resume(opening, resume),
        }
    }

    /// The source's last commit, as stored with the destination's position in order to recognise a
    /// restored source. Call after `resume`.
    pub fn last_commit(&mut self) -> Option<LastCommit> {
        match self {
            Destination::Events(events) => events.sink.own_position()?.last_commit(),
            Destination::Copy(copy) => copy.follower.stored_last_commit(),
        }
    }

    /// The destination retries each of its own steps, so the caller must not retry this call.
    /// Gives `None` if there was nothing to deliver and the position has not moved.
    pub fn deliver(&mut self, delivery: &Delivery, retry: &mut Retry) -> Result<Option<Delivered>> {
        match self {
            Destination::Events(events) => events.deliver(delivery, retry),
            Destination::Copy(copy) => {
                retry.run(|| copy.deliver(delivery).map_err(|error| delivery.name_in(error)))
            }
        }
    }

    /// Ends a successful run. Afterwards, every transaction given to `deliver` is delivered.
    pub fn close(&mut self) -> Result<()> {
        match self {
            Destination::Events(events) => events.close(),
            Destination::Copy(_) => Ok(()),
        }
    }
}
