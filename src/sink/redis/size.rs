//! Finds the events that are too large for a Redis server.
//!
//! Over `proto-max-bulk-len` or `client-query-buffer-limit`, the server closes the connection,
//! which looks like an outage. Hosted servers refuse `CONFIG`, and a proxy may have limits of its
//! own. So the limit is probed: an argument of the event's size goes to a script that does nothing.

use super::client::Client;
use crate::error::{Error, Kind, Result};
use crate::runtime::{memory, units};

/// A size that every server accepts, since neither limit can be set below 1 MiB.
const ALWAYS_TAKEN: usize = 768 << 10;
/// The default of `proto-max-bulk-len`.
const LARGEST_EVENT: usize = 512 << 20;
/// A size limit is assumed after this many large probes fail while the small probes between pass.
const TRIALS: usize = 3;

#[derive(Default)]
pub struct SizeLimit {
    /// The largest argument that the server has taken since its last failure.
    taken: usize,
}

impl SizeLimit {
    /// Rejects an event that the server cannot take. `lines` are the entries of that event, and
    /// `key` leads to the right node of a cluster.
    pub fn check(&mut self, client: &mut Client, key: &str, lines: &[u8]) -> Result<()> {
        if lines.len() <= self.taken.max(ALWAYS_TAKEN) {
            return Ok(());
        }
        let size = lines.split(|&byte| byte == b'\n').map(<[u8]>::len).max().unwrap_or(0);
        if size <= self.taken {
            return Ok(());
        }
        for _ in 0..TRIALS {
            match try_size(client, key, size) {
                Ok(()) => {
                    self.taken = size;
                    return Ok(());
                }
                Err(_) if client.was_dropped => try_size(client, key, ALWAYS_TAKEN)?,
                Err(error) => return Err(error),
            }
        }
        let size = units::size(size as u64);
        let cause = format!("an event has {size}, and {client} closes the connection at that size");
        Err(Error::rejected(cause.clone()).with_redacted(cause).fix(
            "Raise the server's proto-max-bulk-len and client-query-buffer-limit, or leave the \
             large column out with --exclude-column",
        ))
    }

    /// Gives the error to report when checked events could not be stored. The limit may have been
    /// lowered since, or another server may have taken over. Then the error is `Reopen`, so that
    /// the batch is sent again and the event is rejected.
    pub fn explain<'a>(
        &mut self,
        error: Error,
        client: &mut Client,
        key: &str,
        events: impl Iterator<Item = &'a [u8]>,
    ) -> Error {
        self.taken = 0;
        let largest = events.max_by_key(|lines| lines.len()).filter(|_| client.was_dropped);
        match largest.map(|lines| self.check(client, key, lines)) {
            Some(Err(refusal)) if refusal.kind() == Kind::Rejected => {
                refusal.with_kind(Kind::Reopen)
            }
            _ => error,
        }
    }
}

fn try_size(client: &mut Client, key: &str, size: usize) -> Result<()> {
    client.call(redis::cmd("EVAL").arg("return 1").arg(1).arg(key).arg(vec![0_u8; size]))
}

/// Rejects an event that is too large for Redis's default limit or for memory. Asks no server.
pub fn check_room(size: usize) -> Result<()> {
    if size > LARGEST_EVENT {
        let [size, most] = [size, LARGEST_EVENT].map(|size| units::size(size as u64));
        return Err(Error::rejected(format!("an event has {size}, and Redis takes {most}"))
            .fix("Leave its large column out, with --exclude-column"));
    }
    // The event is copied three times: into the queue, into the command, and into the packed bytes.
    if size > memory::LARGE && !memory::has_room(2 * size, 3 * size) {
        return Err(memory::too_large("an event", size));
    }
    Ok(())
}
