//! One ntfy notification for each event.
//!
//! It is published as JSON to the server's root, so that users' text never travels in a header.

use serde::Serialize;

use super::{Courier, Parcel, Sink, SourceTables, Stored, Stream};
use crate::error::{Error, Kind, Result};
use crate::format::json::Encoder;
use crate::format::template::{Context, Template};
use crate::id::Id;
use crate::lsn::Lsn;
use crate::model::transaction::Transaction;
use crate::net::http::address::Address;
use crate::net::http::{Endpoint, Options};
use crate::secret::Secret;
use crate::shutdown;

/// Topics may be public, so these show no column but the key.
const TITLE: &str = "{{ op }}{% if table %} {{ schema }}.{{ table }}{% endif %}";
const MESSAGE: &str = "{{ op }} {{ table or prefix }}{% if key %} {{ key }}{% endif %}";

/// ntfy's limits, in bytes. The one on the body counts JSON's escapes.
const LONGEST_BODY: usize = 8192;
const LONGEST_MESSAGE: usize = 4095;
const LONGEST_TITLE: usize = 250;
/// Ours, to leave the message its room.
const LONGEST_TAGS: usize = 250;
const LONGEST_CLICK: usize = 2000;

#[derive(Default)]
pub struct Texts<'a> {
    pub title: Option<&'a str>,
    pub message: Option<&'a str>,
    pub tags: Option<&'a str>,
    pub priority: Option<&'a str>,
    pub click: Option<&'a str>,
}

pub struct Ntfy {
    endpoint: Endpoint,
    topic: Secret,
    title: Template,
    message: Template,
    /// ntfy would show an empty message as "triggered".
    fallback: Template,
    tags: Template,
    priority: Template,
    click: Template,
}

#[derive(Serialize)]
struct Notification<'a> {
    topic: &'a str,
    sequence_id: String,
    message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    title: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tags: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u8>,
    #[serde(skip_serializing_if = "String::is_empty")]
    click: String,
}

impl Ntfy {
    pub fn new(
        mut address: Address,
        options: &Options<'_>,
        token: Option<&Secret>,
        texts: &Texts<'_>,
    ) -> Result<Self> {
        let path = address.path.expose().trim_end_matches('/').to_owned();
        let (root, topic) = path.rsplit_once('/').unwrap_or_default();
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=64).contains(&topic.len()) || !topic.bytes().all(allowed) {
            return Err(Error::usage("the ntfy URL does not end in a topic").fix(
                "Write ntfy+https://host/topic, with up to 64 letters, digits, - and _ in \
                 the topic",
            ));
        }
        address.path = Secret::new(format!("{root}/"));
        let mut endpoint = Endpoint::new(address, options)?;
        endpoint.hide(Secret::new(topic));
        if let Some(token) = token {
            let bearer = Secret::new(format!("Bearer {}", token.expose()));
            endpoint
                .add_header("authorization", &bearer)
                .map_err(|error| error.context("--token"))?;
        }
        if let Some(constant) = texts.priority.filter(|text| !text.contains('{')) {
            priority(constant).map_err(|error| error.with_kind(Kind::Usage))?;
        }
        Ok(Ntfy {
            endpoint,
            topic: Secret::new(topic),
            title: Template::text("--title", texts.title.unwrap_or(TITLE))?,
            message: Template::text("--message", texts.message.unwrap_or(MESSAGE))?,
            fallback: Template::text("--message", MESSAGE)?,
            tags: Template::text("--tags", texts.tags.unwrap_or_default())?,
            priority: Template::text("--priority", texts.priority.unwrap_or_default())?,
            click: Template::text("--click", texts.click.unwrap_or_default())?,
        })
    }

    fn body(&self, id: Id, event: &Context) -> Result<Vec<u8>> {
        let mut message = self.message.render(event)?;
        if message.trim().is_empty() {
            message = self.fallback.render(event)?;
        }
        let tags = cut(&self.tags.render(event)?, LONGEST_TAGS, 2 * LONGEST_TAGS);
        let mut notification = Notification {
            topic: self.topic.expose(),
            sequence_id: id.to_string(),
            message: String::new(),
            title: cut(&self.title.render(event)?, LONGEST_TITLE, LONGEST_BODY),
            tags: tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).collect(),
            priority: priority(&self.priority.render(event)?)?,
            click: cut(self.click.render(event)?.trim(), LONGEST_CLICK, LONGEST_CLICK),
        };
        let encode =
            |notification: &Notification<'_>| serde_json::to_vec(notification).unwrap_or_default();
        let room = (LONGEST_BODY - 1).saturating_sub(encode(&notification).len());
        notification.message = cut(&message, LONGEST_MESSAGE, room);
        Ok(encode(&notification))
    }
}

impl Sink for Ntfy {
    fn describe(&self) -> String {
        format!("ntfy at {}", self.endpoint.address)
    }

    fn deliver(&mut self, batch: &[Transaction], _: Lsn, courier: &mut dyn Courier) -> Result<()> {
        let mut encoder = Encoder::default();
        batch.iter().try_for_each(|transaction| {
            transaction.for_each(|event| {
                if courier.has_sent(event.id.mark) {
                    return Ok(());
                }
                shutdown::check()?;
                log::info!("processing {event}");
                let parcel = Parcel::of(&event, &mut encoder);
                let body = self
                    .body(event.id, &Context::from_json(&String::from_utf8_lossy(&parcel.lines)));
                courier.send(&parcel, &mut || {
                    self.endpoint.post_json(body.as_ref().map_err(Error::clone)?, &[])?;
                    log::info!("notified {event}");
                    Ok(())
                })
            })
        })
    }

    fn check(&mut self, _: Option<(&Stream, &SourceTables)>) -> Result<Stored> {
        self.endpoint.probe().map(|()| Stored::Nothing)
    }
}

fn priority(text: &str) -> Result<Option<u8>> {
    Ok(Some(match text.trim().to_ascii_lowercase().as_str() {
        "" => return Ok(None),
        "1" | "min" => 1,
        "2" | "low" => 2,
        "3" | "default" => 3,
        "4" | "high" => 4,
        "5" | "max" | "urgent" => 5,
        other => {
            return Err(Error::rejected(format!("--priority gave {:?}", cut(other, 40, 40)))
                .fix("It must give 1 to 5, min, low, default, high or max"));
        }
    }))
}

/// Cuts text, between characters, to so many bytes as it is and so many as JSON escapes it.
fn cut(text: &str, plain: usize, escaped: usize) -> String {
    const MARK: char = '…';
    let (mut size, mut with_mark) = (0, 0);
    for (at, letter) in text.char_indices() {
        if at + MARK.len_utf8() <= plain && size + MARK.len_utf8() <= escaped {
            with_mark = at;
        }
        size += match letter {
            '"' | '\\' | '\n' | '\r' | '\t' | '\x08' | '\x0c' => 2,
            ..' ' => 6,
            _ => letter.len_utf8(),
        };
        if at + letter.len_utf8() > plain || size > escaped {
            return format!("{}{MARK}", &text[..with_mark]);
        }
    }
    text.to_owned()
}
