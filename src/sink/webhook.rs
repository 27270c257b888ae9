//! `POST {"events":[…]}`, with the headers of Standard Webhooks.

use std::mem::take;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{Courier, Parcel, Sink, SourceTables, Stored, Stream};
use crate::clock;
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::format::json::Encoder;
use crate::lsn::Lsn;
use crate::model::transaction::Transaction;
use crate::net::http::Endpoint;
use crate::secret::Secret;

const OPENING: &[u8] = br#"{"events":["#;
const CLOSING: &[u8] = b"]}";

pub struct Webhook {
    endpoint: Endpoint,
    signer: Option<Hmac<Sha256>>,
    /// How many bytes of lines fit in a body. The last line's newline is not sent.
    room: usize,
}

impl Webhook {
    pub fn new(
        mut endpoint: Endpoint,
        headers: &[Secret],
        secret: Option<&Secret>,
        max_body: u64,
    ) -> Result<Self> {
        for header in headers {
            let (name, value) = header.expose().split_once(':').ok_or_else(|| {
                Error::usage("a --header has no colon").fix("Write it as --header 'Name: value'")
            })?;
            let name = name.trim().to_ascii_lowercase();
            if name.starts_with("webhook-")
                || name == "content-length"
                || name == "transfer-encoding"
            {
                return Err(Error::usage(format!("walstep sets the header {name} itself"))
                    .fix("Leave it out"));
            }
            let added = endpoint.add_header(&name, &Secret::new(value.trim()));
            added.map_err(|error| error.context("--header"))?;
        }
        let room = (max_body as usize).saturating_sub(OPENING.len() + CLOSING.len() - 1);
        Ok(Webhook { endpoint, signer: secret.map(signer).transpose()?, room })
    }

    fn send(&self, parcel: Parcel, courier: &mut dyn Courier) -> Result<()> {
        let Some((first, last)) = parcel.span else { return Ok(()) };
        let mut body = Vec::with_capacity(OPENING.len() + parcel.lines.len() + CLOSING.len());
        body.extend_from_slice(OPENING);
        let events = &parcel.lines[..parcel.lines.len() - 1];
        body.extend(events.iter().map(|&byte| if byte == b'\n' { b',' } else { byte }));
        body.extend_from_slice(CLOSING);
        let id = format!("{first}_{:016x}", digest(format!("{last} {}", parcel.count)));

        courier.send(&parcel, &mut || {
            // Signed anew for each attempt, since receivers refuse an old timestamp.
            let timestamp = (clock::now() / 1_000_000).to_string();
            let signature = self.signer.clone().map(|signer| {
                let signer = signer.chain_update(format!("{id}.{timestamp}.")).chain_update(&body);
                format!("v1,{}", STANDARD.encode(signer.finalize().into_bytes()))
            });
            let mut headers = vec![("webhook-id", id.clone()), ("webhook-timestamp", timestamp)];
            headers.extend(signature.map(|signature| ("webhook-signature", signature)));
            self.endpoint.post_json(&body, &headers)
        })
    }
}

impl Sink for Webhook {
    fn describe(&self) -> String {
        format!("the webhook at {}", self.endpoint.address)
    }

    /// Transactions share a request only whole. One is split only if it is too large by itself.
    fn deliver(&mut self, batch: &[Transaction], _: Lsn, courier: &mut dyn Courier) -> Result<()> {
        let (mut whole, mut partial, mut encoder) =
            (Parcel::default(), Parcel::default(), Encoder::default());
        for transaction in batch {
            transaction.for_each(|event| {
                if courier.has_sent(event.id.mark) {
                    return Ok(());
                }
                let next = Parcel::of(&event, &mut encoder);
                if whole.lines.len() + partial.lines.len() + next.lines.len() > self.room {
                    self.send(take(&mut whole), courier)?;
                }
                if partial.lines.len() + next.lines.len() > self.room {
                    self.send(take(&mut partial), courier)?;
                }
                partial.append(next);
                Ok(())
            })?;
            whole.append(take(&mut partial));
        }
        self.send(whole, courier)
    }

    fn check(&mut self, _: Option<(&Stream, &SourceTables)>) -> Result<Stored> {
        self.endpoint.probe().map(|()| Stored::Nothing)
    }
}

fn signer(secret: &Secret) -> Result<Hmac<Sha256>> {
    let encoded = secret.expose().strip_prefix("whsec_").unwrap_or_default();
    let key =
        STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok().filter(|key| !key.is_empty());
    key.and_then(|key| Hmac::new_from_slice(&key).ok()).ok_or_else(|| {
        Error::usage("--secret is not whsec_ followed by base64")
            .fix("Make one with: echo whsec_$(openssl rand -base64 32)")
    })
}
