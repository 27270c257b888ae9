//! One ntfy notification for each event.
//!
//! It is published as JSON to the server's root, so that users' text never travels in a header.

use serde::Serialize;

use super::contract::{Request, Sink, Stored, Stream, Subject, Unit};
use super::options::Options;
use crate::error::{Error, Kind, Result};
use crate::format::template::{Context, Template};
use crate::id::Id;
use crate::net::http::Endpoint;
use crate::net::http::address::Address;
use crate::secret::Secret;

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

struct Ntfy {
    endpoint: Endpoint,
    topic: Secret,
    title: Template,
    message: Template,
    /// ntfy would show an empty message as "triggered".
    fallback: Template,
    tags: Template,
    priority: Template,
    click: Template,
    /// The event that was last announced in the log.
    announced: Option<Id>,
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

pub fn make(options: Options) -> Result<Box<dyn Sink>> {
    let url = &options.address.expose()["ntfy+".len()..];
    let mut address = Address::parse(url).map_err(|error| error.about("sink"))?;
    let path = address.path.expose().trim_end_matches('/').to_owned();
    let (root, topic) = path.rsplit_once('/').unwrap_or_default();
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if !(1..=64).contains(&topic.len()) || !topic.bytes().all(allowed) {
        return Err(Error::usage("the ntfy URL does not end in a topic").about("sink").fix(
            "Write ntfy+https://host/topic, with up to 64 letters, digits, - and _ in the topic",
        ));
    }
    address.path = Secret::new(format!("{root}/"));
    let mut endpoint = Endpoint::new(address, &options.http())?;
    endpoint.hide(Secret::new(topic));
    if let Some(token) = &options.token {
        let bearer = Secret::new(format!("Bearer {}", token.expose()));
        endpoint.add_header("authorization", &bearer).map_err(|error| error.about("token"))?;
    }
    if let Some(constant) = options.priority.as_ref().and_then(Template::constant) {
        priority(&constant).map_err(|error| error.with_kind(Kind::Usage).about("priority"))?;
    }
    let or = |given: Option<Template>, name, default| {
        given.map_or_else(|| Template::text(name, default), Ok)
    };
    Ok(Box::new(Ntfy {
        endpoint,
        topic: Secret::new(topic),
        title: or(options.title, "--title", TITLE)?,
        message: or(options.message, "--message", MESSAGE)?,
        fallback: Template::text("--message", MESSAGE)?,
        tags: or(options.tags, "--tags", "")?,
        priority: or(options.priority, "--priority", "")?,
        click: or(options.click, "--click", "")?,
        announced: None,
    }))
}

impl Ntfy {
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

    fn unit(&self) -> Unit {
        Unit::Event
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let Some(Subject { label, context }) = &request.subject else { return Ok(()) };
        if self.announced.replace(request.first) != Some(request.first) {
            log::info!("processing {label}");
        }
        self.endpoint.post_json(&self.body(request.first, context)?, &[])?;
        log::info!("notified {label}");
        Ok(())
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<Stored> {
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
