//! Names a route's Redis keys, and finds the route's position after a rename.
//!
//! A position's key has the route's name in it. A second key, named after the route's stream,
//! filter and format, holds the route's name. A new route with the same settings takes over the
//! position, unless a route of the old name still exists. Any other new route starts at the slot.

use super::client::Client;
use super::position::RedisPosition;
use crate::error::Result;
use crate::sink::contract::Stream;

pub struct Keys {
    pub route: String,
    /// The names of all routes of the stream.
    pub routes: Vec<String>,
    /// A hash of the route's stream, filter and format, in hexadecimal.
    pub settings_hash: String,
}

impl Keys {
    pub fn position(&self, stream: &Stream) -> String {
        if stream.replay {
            key(&stream.slot, "replay", &format!("{:08x}", stream.tag.0))
        } else {
            key(&stream.slot, "position", &self.route)
        }
    }

    pub fn position_under_former_name(
        &self,
        client: &mut Client,
        stream: &Stream,
    ) -> Result<Option<RedisPosition>> {
        if !stream.is_new_route {
            return Ok(None);
        }
        let name = self.noted_name(client, &stream.slot)?;
        let Some(name) = name.filter(|name| !self.routes.contains(name)) else { return Ok(None) };
        let key = key(&stream.slot, "position", &name);
        let text: Option<Vec<u8>> = client.call(redis::cmd("GET").arg(&key))?;
        Ok(RedisPosition::parse(&key, &text.unwrap_or_default())?.filter(|position| {
            position.settings_hash.as_ref() == Some(&self.settings_hash)
                && position.origin.is_same_database(&stream.origin)
        }))
    }

    /// Stores the route's name, once its position is stored. Reads the name first, since a full
    /// server would refuse even a write that changes nothing.
    pub fn note_name(&self, client: &mut Client, slot: &str) -> Result<()> {
        if self.noted_name(client, slot)?.as_ref() == Some(&self.route) {
            return Ok(());
        }
        client.call(redis::cmd("SET").arg(key(slot, "route", &self.settings_hash)).arg(&self.route))
    }

    fn noted_name(&self, client: &mut Client, slot: &str) -> Result<Option<String>> {
        client.call(redis::cmd("GET").arg(key(slot, "route", &self.settings_hash)))
    }
}

/// The braces are a cluster hash tag: the key lands on the node of the stream named `slot`.
fn key(slot: &str, kind: &str, name: &str) -> String {
    format!("walstep:{{{slot}}}:{kind}:{name}")
}
