//! One ntfy notification for each event or transaction.
//!
//! A notification is posted as JSON to the server's root, so that no user's text is in a header.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::contract::{Inspect, Request, Sink, SinkPosition, Stream, Subject, Unit};
use super::options::{Digest, SinkOptions};
use crate::error::{Error, Kind, Result};
use crate::format::json::escape_controls;
use crate::model::id::Id;
use crate::net::http::address::Address;
use crate::net::http::{self, Endpoint, HttpResponse};
use crate::runtime::secret::Secret;
use crate::template::{self, Scope, Template};

/// Topics may be public, so the default templates show no column but the key.
const TITLE: &str = "{{ op }}{% if table %} {{ schema }}.{{ table }}{% endif %}";
const MESSAGE: &str = "{{ op }} {{ table or prefix }}{% if key %} {{ key }}{% endif %}";
const TITLE_OF_A_TRANSACTION: &str = "{{ count }} change{{ 's' if count > 1 }}";

/// ntfy's limits, in bytes. The limit on the body counts JSON's escapes.
const LONGEST_BODY: usize = 8192;
const LONGEST_MESSAGE: usize = 4095;
const LONGEST_TITLE: usize = 250;
const LONGEST_TOPIC: usize = 64;
/// walstep's own limits, which leave room in the body for the message.
const LONGEST_TAGS: usize = 250;
const LONGEST_CLICK: usize = 2000;

/// ntfy's error codes. Each starts with the HTTP status, and is more specific than the status.
const BAD_PRIORITY: u64 = 40007;
const DISALLOWED_TOPIC: u64 = 40010;
const FORBIDDEN: u64 = 40301;
const DAILY_QUOTA: u64 = 42908;

/// ntfy sends no `Retry-After`. By default it allows one more request in this time, and a sender
/// that keeps asking sooner may be banned.
const REFILL: Duration = Duration::from_secs(5);
const QUOTA_PAUSE: Duration = Duration::from_secs(600);

struct Ntfy {
    endpoint: Endpoint,
    /// The topic in the URL.
    own_topic: Secret,
    per: Unit,
    topic: Option<Template>,
    title: Template,
    message: Template,
    /// Stands in for an empty message, which ntfy would show as "triggered".
    fallback: Template,
    tags: Template,
    priority: Template,
    click: Template,
    digest: Template,
    /// The event last logged as "processing", so that a retry does not log it again.
    announced: Option<Id>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notification {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    pub sequence_id: String,
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub title: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u8>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub click: String,
}

impl Notification {
    fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

/// Gives the root of the server in `ntfy+https://host/topic`, and the topic.
pub fn endpoint(url: &str, options: &http::HttpOptions<'_>) -> Result<(Endpoint, Secret)> {
    let mut address =
        Address::parse(&url["ntfy+".len()..]).map_err(|error| error.with_setting("sink"))?;
    let path = address.path.expose().trim_end_matches('/').to_owned();
    let (root, topic) = path.rsplit_once('/').unwrap_or_default();
    if !is_topic(topic) {
        return Err(Error::usage("the ntfy URL does not end in a topic").with_setting("sink").fix(
            "Write ntfy+https://host/topic, with up to 64 letters, digits, - and _ in the topic",
        ));
    }
    address.path = Secret::new(format!("{root}/"));
    let mut endpoint = Endpoint::new(address, options)?;
    endpoint.secrets.push(Secret::new(topic));
    Ok((endpoint, Secret::new(topic)))
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let (mut endpoint, own_topic) = endpoint(options.address.expose(), &options.http())?;
    if let Some(token) = &options.token {
        let bearer = Secret::new(format!("Bearer {}", token.expose()));
        endpoint
            .add_header("authorization", &bearer)
            .map_err(|error| error.with_setting("token"))?;
    }
    if let Some(constant) = options.priority.as_ref().and_then(Template::constant) {
        priority(&constant)
            .map_err(|error| error.with_kind(Kind::Usage).with_setting("priority"))?;
    }
    if let Some(constant) = options.topic.as_ref().and_then(Template::constant) {
        topic(constant).map_err(|error| error.with_kind(Kind::Usage).with_setting("topic"))?;
    }
    let (subject, title, message) = match options.per {
        Unit::Transaction => (template::TemplateSubject::Transaction, TITLE_OF_A_TRANSACTION, ""),
        _ => (template::TemplateSubject::Event, TITLE, MESSAGE),
    };
    let scope = Scope { subject, lookups: None };
    let or = |given: Option<Template>, name, default| {
        given.map_or_else(|| scope.text(name, default), Ok)
    };
    let (Digest::Text(digest) | Digest::Body(digest)) = options.digest;
    Ok(Box::new(Ntfy {
        endpoint,
        own_topic,
        per: options.per,
        topic: options.topic,
        title: or(options.title, "--title", title)?,
        message: or(options.message, "--message", message)?,
        fallback: scope.text("--message", message)?,
        tags: or(options.tags, "--tags", "")?,
        priority: or(options.priority, "--priority", "")?,
        click: or(options.click, "--click", "")?,
        digest,
        announced: None,
    }))
}

impl Ntfy {
    fn notification(&self, id: Id, subject: &Subject<'_>) -> Result<Notification> {
        let render = |template: &Template| template.render(&subject.context);
        let mut notification = Notification { sequence_id: id.to_string(), ..Default::default() };
        let mut message = render(if subject.is_digest { &self.digest } else { &self.message })?;
        if message.trim().is_empty() {
            message = match self.per {
                Unit::Event if !subject.is_digest => render(&self.fallback)?,
                _ => subject.summary.to_string(),
            };
        }
        if !subject.is_digest {
            let tags = truncate(&render(&self.tags)?, LONGEST_TAGS, 2 * LONGEST_TAGS);
            let tags = tags.split(',').map(str::trim).filter(|tag| !tag.is_empty());
            notification = Notification {
                topic: self.topic.as_ref().map(|name| topic(render(name)?)).transpose()?,
                title: truncate(&render(&self.title)?, LONGEST_TITLE, LONGEST_BODY),
                tags: tags.map(str::to_owned).collect(),
                priority: priority(&render(&self.priority)?)?,
                click: truncate(render(&self.click)?.trim(), LONGEST_CLICK, LONGEST_CLICK),
                ..notification
            };
        }
        let own_topic = r#""topic":"","#.len() + self.own_topic.expose().len();
        let room = (LONGEST_BODY - 1).saturating_sub(own_topic + notification.encode().len());
        notification.message = truncate(&message, LONGEST_MESSAGE, room);
        Ok(notification)
    }

    /// Turns a refusal into an error. `topic_varies`: another event might name another topic.
    fn check_answer(&self, answer: &HttpResponse, topic_varies: bool) -> Result<()> {
        let Err(error) = self.endpoint.check_status(answer) else { return Ok(()) };
        let pause = error.retry_after();
        Err(match (answer.status.as_u16(), code(answer)) {
            (_, Some(DAILY_QUOTA)) => error
                .context("the daily quota of messages is used up")
                .fix(
                    "The quota is renewed each day. Send fewer messages with --when, --per or \
                     --limit, or raise the quota",
                )
                .with_retry_after(pause.or(Some(QUOTA_PAUSE))),
            (429, _) => error.with_retry_after(pause.or(Some(REFILL))),
            (_, Some(DISALLOWED_TOPIC)) if !topic_varies => {
                error.with_kind(Kind::Fatal).fix("Choose another topic")
            }
            // Only this event is at fault if the login may write to the URL's topic.
            (_, Some(FORBIDDEN)) if topic_varies && self.check_access().is_ok() => error
                .with_kind(Kind::Rejected)
                .context("--topic gave a topic that this login may not write to")
                .fix("Give the login write access to that topic, or change --topic"),
            _ => error,
        })
    }

    /// Checks write access to the topic, for which ntfy has no request. ntfy checks access before
    /// the priority, so a message with an invalid priority tests access and publishes nothing.
    fn check_access(&self) -> Result<()> {
        let constant = self.topic.as_ref().and_then(Template::constant);
        let topic = constant.as_deref().unwrap_or(self.own_topic.expose());
        let refusable = json!({ "topic": topic, "priority": 99 });
        match self.endpoint.answer_to_post(refusable.to_string().as_bytes(), &[])? {
            answer if code(&answer) == Some(BAD_PRIORITY) => Ok(()),
            answer => self.check_answer(&answer, false),
        }
    }
}

impl Sink for Ntfy {
    fn unit(&self) -> Unit {
        self.per
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let Some(subject @ Subject { label, .. }) = &request.subject else { return Ok(()) };
        if self.announced.replace(request.first) != Some(request.first) {
            log::info!("processing {label}");
        }
        let mut notification = self.notification(request.first, subject)?;
        notification.topic.get_or_insert_with(|| self.own_topic.expose().to_owned());
        let answer = self.endpoint.answer_to_post(&notification.encode(), &[])?;
        let topic_varies = self.topic.as_ref().is_some_and(|topic| !topic.is_constant());
        self.check_answer(&answer, topic_varies && !subject.is_digest)?;
        log::info!("notified {label}");
        Ok(())
    }
}

impl Inspect for Ntfy {
    fn describe(&self) -> String {
        format!("ntfy at {}", self.endpoint.address)
    }

    fn render(&self, request: &Request) -> Result<Option<Vec<u8>>> {
        let Some(subject) = &request.subject else { return Ok(None) };
        let mut json = self.notification(request.first, subject)?.encode();
        escape_controls(&mut json, 0);
        Ok(Some(json))
    }

    fn check(&mut self, _: Option<&Stream>) -> Result<SinkPosition> {
        self.endpoint.probe()?;
        let answer = self.endpoint.answer_to_get("v1/health")?;
        // Only ntfy answers "healthy". Another server might publish the probe of `check_access`.
        if field(&answer, "healthy").is_some() {
            self.check_access()?;
        } else if matches!(answer.status.as_u16(), 300..=399 | 401 | 403 | 407) {
            self.endpoint.check_status(&answer)?;
        }
        Ok(SinkPosition::Nothing)
    }
}

fn field(answer: &HttpResponse, name: &str) -> Option<Value> {
    Some(serde_json::from_slice::<Value>(&answer.body).ok()?.get_mut(name)?.take())
}

fn code(answer: &HttpResponse) -> Option<u64> {
    field(answer, "code")?.as_u64()
}

fn is_topic(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=LONGEST_TOPIC).contains(&text.len()) && text.bytes().all(allowed)
}

/// Checks a topic. The error does not quote the topic, which is as good as a password.
fn topic(text: String) -> Result<String> {
    if is_topic(&text) {
        return Ok(text);
    }
    let fault = match text.len() {
        0 => "is empty",
        1..=LONGEST_TOPIC => "has a character that ntfy does not allow",
        _ => "is too long",
    };
    Err(Error::rejected(format!("--topic gave a topic that {fault}"))
        .fix("--topic must give 1 to 64 letters, digits, - and _"))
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
            return Err(Error::rejected(format!("--priority gave {:?}", truncate(other, 40, 40)))
                .fix("--priority must give 1 to 5, min, low, default, high or max"));
        }
    }))
}

/// Shortens text to at most `plain` bytes, and at most `escaped` bytes when escaped as JSON.
fn truncate(text: &str, plain: usize, escaped: usize) -> String {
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
