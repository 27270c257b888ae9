//! Parses a config file of `NAME=value` lines, with any line endings. Does no I/O.
//!
//! A value is literal: `$` and `#` are text, and only one pair of quotes around all of it is
//! removed. No error quotes a value, since many are secret.

use super::setting::SETTINGS;
use super::spelling;

pub const NOT_TEXT: [char; 2] = ['\u{fffd}', '\0'];
pub const LINE_ENDS: [char; 4] = ['\n', '\u{85}', '\u{2028}', '\u{2029}'];
pub const SAVE_AS_UTF8: &str = "this line is not UTF-8 text. Save the file as UTF-8";

#[derive(Debug, PartialEq, Eq)]
pub struct Assignment {
    pub line: usize,
    pub key: String,
    pub value: String,
}

/// A line's number, and what is wrong with that line.
pub type Problem = (usize, String);

pub fn parse(bytes: &[u8]) -> Result<Vec<Assignment>, Problem> {
    let text = decode(bytes);
    let mut entries: Vec<Assignment> = Vec::new();
    for (text, line) in text.split(LINE_ENDS).zip(1..) {
        let Some((key, value)) = parse_line(text).map_err(|problem| (line, problem))? else {
            continue;
        };
        let repeats = SETTINGS.iter().any(|setting| setting.repeats() && setting.variable() == key);
        match entries.iter().find(|earlier| earlier.key == key && !repeats) {
            Some(earlier) if earlier.value != value => {
                let problem = format!("{key} is already set on line {}", earlier.line);
                return Err((line, format!("{problem}. Remove one of the two")));
            }
            Some(_) => {}
            None => entries.push(Assignment { line, key: key.to_owned(), value: value.to_owned() }),
        }
    }
    Ok(entries)
}

/// Decodes UTF-8, or the encoding that a byte order mark names, and ends each line with `\n`. Bytes
/// that are not text become one of [`NOT_TEXT`].
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

fn parse_line(line: &str) -> Result<Option<(&str, &str)>, String> {
    // Byte order marks, zero-width spaces and DOS's end-of-file mark are invisible in an editor.
    let blank =
        |letter: char| letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\x1a');
    let line = line.trim_matches(blank);
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    if line.contains(NOT_TEXT) {
        return Err(SAVE_AS_UTF8.to_owned());
    }
    let line = line.strip_prefix("export").filter(|rest| rest.starts_with(blank)).unwrap_or(line);
    let pair = line
        .split_once('=')
        .map(|(key, value)| (key.trim_matches(blank), value.trim_matches(blank)));
    let is_name = |key: &str| {
        !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    let Some((key, value)) = pair.filter(|(key, _)| is_name(key)) else {
        let form = "NAME=value, such as WALSTEP_SLOT=shop, or a comment that starts with #";
        return Err(format!("expected {form}"));
    };
    spelling::check_variable(key)?;
    Ok(Some((key, unquote(value)?)))
}

fn unquote(value: &str) -> Result<&str, String> {
    const TYPOGRAPHIC: [char; 5] = ['“', '”', '‘', '’', '„'];
    if value.starts_with(TYPOGRAPHIC) && value.ends_with(TYPOGRAPHIC) {
        let fix = "Use \" or ', around it all if it should keep them";
        return Err(format!("the value stands in typographic quotes. {fix}"));
    }
    let Some(quote @ ('"' | '\'')) = value.chars().next() else { return Ok(value) };
    match (value[1..].strip_suffix(quote), value[1..].split_once(quote)) {
        (Some(inner), _) => Ok(inner),
        (None, None) => Err(format!("the value lacks its closing {quote}")),
        (None, Some((_, rest))) if rest.trim_start().starts_with('#') => {
            Err("a comment follows the value. Give it a line of its own".to_owned())
        }
        // The quotes enclose only a part of the value, and so stay: "Order" {{ after.id }}
        (None, Some(_)) => Ok(value),
    }
}
