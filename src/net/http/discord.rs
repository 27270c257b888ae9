//! Adapts requests to Discord's webhooks, which are known by their path: `/api/webhooks/ID/TOKEN`.
//!
//! According to Discord's API reference ("Execute Webhook"), the text goes in `content` and has up
//! to 2,000 characters, `allowed_mentions` decides who is pinged, and without `wait=true` a message
//! that is not saved gives no error. The endpoint `/slack` takes Slack's `text`, and no
//! `allowed_mentions`.

use std::collections::BTreeMap;

use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

/// Discord's limit in characters. Counting UTF-16 code units, as here, never undercounts.
const LONGEST_TEXT: usize = 2000;
/// The fewest digits in a real webhook id. An id's upper 42 bits are the milliseconds since the
/// start of 2015, so every id made after January 2015 has at least 17 digits.
const FEWEST_ID_DIGITS: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discord {
    Native,
    SlackCompatible,
}

impl Discord {
    /// The Discord endpoint at this path and query, if any. Another service may have such a path too, so
    /// the id must be as long as a real Discord id. On localhost any number will do, which allows
    /// for test servers.
    pub fn at(path: &str, is_local: bool) -> Option<Self> {
        let path = path.split('?').next()?;
        let mut parts: Vec<&str> = path.trim_matches('/').split('/').collect();
        if parts.get(1).and_then(|part| part.strip_prefix('v')).is_some_and(is_number) {
            parts.remove(1);
        }
        let (id, endpoint) = match parts[..] {
            ["api", "webhooks", id, _token] => (id, Discord::Native),
            ["api", "webhooks", id, _token, "slack"] => (id, Discord::SlackCompatible),
            _ => return None,
        };
        (is_number(id) && (id.len() >= FEWEST_ID_DIGITS || is_local)).then_some(endpoint)
    }

    /// Adds `wait=true` to a path and query, so that a 2xx means that the message is saved.
    pub fn with_wait(path: &str) -> String {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let others = query.split('&').filter(|pair| !pair.is_empty() && !pair.starts_with("wait="));
        format!("{path}?{}", others.chain(["wait=true"]).collect::<Vec<_>>().join("&"))
    }

    /// Gives the body as Discord takes it, or `None` if it is not a JSON object. Other fields stay.
    pub fn adapt(self, body: &str) -> Option<String> {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(body).ok()?;
        let key = match self {
            Discord::SlackCompatible => "text",
            Discord::Native => {
                if !fields.contains_key("content") {
                    let text = fields.remove("text");
                    fields.extend(text.map(|text| ("content".to_owned(), text)));
                }
                let nobody = to_raw_value(&json!({ "parse": [] })).ok()?;
                fields.entry("allowed_mentions".to_owned()).or_insert(nobody);
                "content"
            }
        };
        if let Some(field) = fields.get_mut(key)
            && let Ok(text) = serde_json::from_str::<String>(field.get())
        {
            let text = if self == Discord::SlackCompatible { without_mentions(text) } else { text };
            *field = to_raw_value(&shortened(text)).ok()?;
        }
        serde_json::to_string(&fields).ok()
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Disarms mentions such as `@everyone`, with a zero-width space after their first character.
fn without_mentions(text: String) -> String {
    ["@everyone", "@here", "<@", "<!"].into_iter().fold(text, |text, mention| {
        text.replace(mention, &format!("{}\u{200b}{}", &mention[..1], &mention[1..]))
    })
}

fn shortened(text: String) -> String {
    if text.encode_utf16().count() <= LONGEST_TEXT {
        return text;
    }
    let mut length = 0;
    let leaves_room = |letter: &char| {
        length += letter.len_utf16();
        length < LONGEST_TEXT
    };
    text.chars().take_while(leaves_room).chain(['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_path_of_a_discord_webhook_is_taken_for_one() {
        let at = |path: &str| Discord::at(path, false);
        let id = "223704706495545344";
        assert_eq!(at(&format!("/api/webhooks/{id}/t?thread_id=1")), Some(Discord::Native));
        assert_eq!(at(&format!("/api/v10/webhooks/{id}/t/slack")), Some(Discord::SlackCompatible));
        for other in ["/", "/api/webhooks/42/orders", &format!("/api/webhooks/{id}/t/github")] {
            assert_eq!(at(other), None, "{other}");
        }
    }
}
