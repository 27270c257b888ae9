//! Where alerts go: an ntfy topic, a webhook that takes `{"text":…}`, or Discord.

use serde_json::json;

use crate::error::{Error, Result};
use crate::net::http::address::Address;
use crate::net::http::{self, Endpoint};
use crate::runtime::secret::Secret;
use crate::sink::kinds::SinkKind;
use crate::sink::ntfy;

/// ntfy's `high` and `default`.
const URGENT_PRIORITY: u8 = 4;
const USUAL_PRIORITY: u8 = 3;

pub struct Receiver {
    pub endpoint: Endpoint,
    topic: Option<Secret>,
}

impl Receiver {
    pub fn new(address: &str, options: &http::HttpOptions<'_>) -> Result<Self> {
        let (endpoint, topic) = match SinkKind::of(address).map(|kind| kind.name) {
            Some("ntfy") => ntfy::endpoint(address, options).map(|it| (it.0, Some(it.1)))?,
            Some("webhook") => (Endpoint::new(Address::parse(address)?, options)?, None),
            _ => {
                return Err(Error::usage("alerts go to ntfy or to a webhook")
                    .fix("Write ntfy+https://host/topic or https://host/path"));
            }
        };
        Ok(Receiver { endpoint, topic })
    }

    pub fn send(&self, title: &str, body: &str, is_urgent: bool) -> Result<()> {
        let request = match &self.topic {
            Some(topic) => json!({
                "topic": topic.expose(),
                "title": title,
                "message": body,
                "priority": if is_urgent { URGENT_PRIORITY } else { USUAL_PRIORITY },
            }),
            None => json!({ "text": format!("{title}\n{body}") }),
        };
        self.endpoint.post_json(self.endpoint.adapt_message(request.to_string()).as_bytes(), &[])
    }
}
