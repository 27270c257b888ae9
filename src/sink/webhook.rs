//! `POST {"events":[…]}` or the user's own `--body`, with the headers of Standard Webhooks.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::contract::{Inspect, Request, Sink, SinkPosition, Stream, Unit};
use super::options::{Digest, SinkOptions};
use crate::error::{Error, Result};
use crate::format::lines::Format;
use crate::net::http::Endpoint;
use crate::net::http::address::Address;
use crate::runtime::clock;
use crate::runtime::digest::digest;
use crate::runtime::secret::Secret;
use crate::template::Template;

struct Webhook {
    endpoint: Endpoint,
    /// One signer for each secret. There are two while a secret is being replaced.
    signers: Vec<Hmac<Sha256>>,
    unit: Unit,
    body: Option<Template>,
    digest: Digest,
    format: Format,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let address =
        Address::parse(options.address.expose()).map_err(|error| error.with_setting("sink"))?;
    let mut endpoint = Endpoint::new(address, &options.http())?;
    for header in &options.headers {
        add_header(&mut endpoint, header).map_err(|error| error.with_setting("header"))?;
    }
    let signers = options.secret.as_ref().map(signers).transpose()?.unwrap_or_default();
    let unit = match (&options.body, options.format) {
        (Some(_), _) => options.per,
        (None, Format::Debezium(_)) => Unit::Event,
        (None, Format::Walstep) => {
            Unit::Body((options.max_body as usize).saturating_sub(Request::ENVELOPE))
        }
    };
    let SinkOptions { body, digest, format, .. } = options;
    Ok(Box::new(Webhook { endpoint, signers, unit, body, digest, format }))
}

impl Webhook {
    /// Each attempt is signed anew, since receivers refuse an old timestamp.
    fn post(&mut self, id: String, body: &[u8]) -> Result<()> {
        let timestamp = (clock::now() / 1_000_000).to_string();
        let signatures = self.signers.iter().cloned().map(|signer| {
            let signer = signer.chain_update(format!("{id}.{timestamp}.")).chain_update(body);
            format!("v1,{}", STANDARD.encode(signer.finalize().into_bytes()))
        });
        let signature = signatures.reduce(|first, second| format!("{first} {second}"));
        let mut headers = vec![("webhook-id", id), ("webhook-timestamp", timestamp)];
        headers.extend(signature.map(|signature| ("webhook-signature", signature)));
        self.endpoint.post_json(body, &headers)
    }
}

impl Sink for Webhook {
    fn unit(&self) -> Unit {
        self.unit
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let Request { first, last, count, .. } = request;
        let id = format!("{first}_{:016x}", digest(format!("{last} {count}")));
        if self.format == Format::Walstep {
            let body = self.render(request)?.unwrap_or_else(|| request.enveloped());
            return self.post(id, &body);
        }
        // Each Debezium record is a request of its own, and an update of a key has two records.
        let mut records = request.lines.trim_ascii_end().split(|&byte| byte == b'\n').zip(1..);
        records.try_for_each(|(record, number)| self.post(format!("{id}_{number}"), record))
    }
}

impl Inspect for Webhook {
    fn describe(&self) -> String {
        format!("the webhook at {}", self.endpoint.address)
    }

    fn render(&self, request: &Request) -> Result<Option<Vec<u8>>> {
        let (Some(body), Some(subject)) = (&self.body, &request.subject) else { return Ok(None) };
        let json = match &self.digest {
            _ if !subject.is_digest => body.render(&subject.context)?,
            Digest::Body(body) => body.render(&subject.context)?,
            Digest::Text(text) => {
                serde_json::json!({ "text": text.render(&subject.context)? }).to_string()
            }
        };
        Ok(Some(self.endpoint.adapt_message(json).into_bytes()))
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<SinkPosition> {
        self.endpoint.probe().map(|()| SinkPosition::Nothing)
    }

    fn warnings(&mut self) -> Vec<Error> {
        if self.body.is_some() || !self.endpoint.is_discord() {
            return Vec::new();
        }
        let fix =
            r#"Make each event a message, as in --body '{"content": "{{ op }} in {{ table }}"}'"#;
        vec![Error::usage("Discord rejects events in their plain form").fix(fix)]
    }
}

fn add_header(endpoint: &mut Endpoint, header: &Secret) -> Result<()> {
    let (name, value) = header.expose().split_once(':').ok_or_else(|| {
        Error::usage("a header has no colon").fix("Write it as --header 'Name: value'")
    })?;
    let name = name.trim().to_ascii_lowercase();
    if name.starts_with("webhook-") || name == "content-length" || name == "transfer-encoding" {
        return Err(Error::usage(format!("walstep sets the header {name} itself"))
            .fix("Remove that --header"));
    }
    endpoint.add_header(&name, &Secret::new(value.trim()))
}

fn signers(secrets: &Secret) -> Result<Vec<Hmac<Sha256>>> {
    match secrets.expose().split_whitespace().collect::<Vec<_>>().as_slice() {
        [] => Ok(vec![signer("")?]),
        all @ ([_] | [_, _]) => all.iter().copied().map(signer).collect(),
        _ => Err(Error::usage("more than two secrets are given")
            .with_setting("secret")
            .fix("Give one secret, or the old and the new secret with a space between them")),
    }
}

fn signer(secret: &str) -> Result<Hmac<Sha256>> {
    let encoded = secret.strip_prefix("whsec_").unwrap_or_default();
    let key =
        STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok().filter(|key| !key.is_empty());
    key.and_then(|key| Hmac::new_from_slice(&key).ok()).ok_or_else(|| {
        Error::usage("the secret is not whsec_ followed by base64")
            .with_setting("secret")
            .fix("Make one with: echo whsec_$(openssl rand -base64 32)")
    })
}
