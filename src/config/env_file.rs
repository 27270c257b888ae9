//! Reads a config file, as editors and people save it. Nothing here touches the disk.
//!
//! A value is literal: `$` and `#` are text, and only one pair of quotes around all of it is
//! removed. No error quotes a value, since many are secret.

use super::setting::SETTINGS;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub line: usize,
    pub key: String,
    pub value: String,
}

/// The line, and what is wrong with it.
pub type Problem = (usize, String);

pub fn parse(bytes: &[u8]) -> Result<Vec<Entry>, Problem> {
    let text = decode(bytes).replace("\r\r\n", "\n").replace("\r\n", "\n");
    let mut entries: Vec<Entry> = Vec::new();
    for (text, line) in text.split(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']).zip(1..) {
        let Some((key, value)) = parse_line(text).map_err(|problem| (line, problem))? else {
            continue;
        };
        let repeats = SETTINGS.iter().any(|setting| setting.repeats() && setting.variable() == key);
        match entries.iter().find(|earlier| earlier.key == key && !repeats) {
            Some(earlier) if earlier.value != value => {
                return Err((
                    line,
                    format!("{key} is already set on line {}. Remove one of the two", earlier.line),
                ));
            }
            Some(_) => {}
            None => entries.push(Entry { line, key: key.to_owned(), value: value.to_owned() }),
        }
    }
    Ok(entries)
}

/// UTF-8, or UTF-16 in either order, with or without its mark. What is neither becomes U+FFFD.
fn decode(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let (pairs, odd) = bytes.as_chunks();
    let units: Vec<u16> =
        pairs.iter().copied().map(unit).chain(odd.first().map(|_| 0xfffd)).collect();
    String::from_utf16_lossy(&units)
}

fn parse_line(line: &str) -> Result<Option<(&str, &str)>, String> {
    // Byte order marks, zero-width spaces and DOS's end-of-file mark are invisible in an editor.
    let blank =
        |letter: char| letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\x1a');
    let line = line.trim_matches(blank);
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    if line.contains(['\u{fffd}', '\0']) {
        return Err("this line is not UTF-8 text. Save the file as UTF-8".to_owned());
    }
    let line = line.strip_prefix("export").filter(|rest| rest.starts_with(blank)).unwrap_or(line);
    let pair = line
        .split_once('=')
        .map(|(key, value)| (key.trim_matches(blank), value.trim_matches(blank)));
    let is_name = |key: &str| {
        !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    let Some((key, value)) = pair.filter(|(key, _)| is_name(key)) else {
        return Err(
            "expected NAME=value, such as WALSTEP_SLOT=shop, or a comment that starts with #"
                .to_owned(),
        );
    };
    check_key(key)?;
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
        // Such as: "Order" {{ after.id }}
        (None, Some(_)) => Ok(value),
    }
}

/// Other programs' variables may share the file, but not one that is surely meant for us.
fn check_key(key: &str) -> Result<(), String> {
    let known: Vec<String> = SETTINGS.iter().map(|setting| setting.variable()).collect();
    let plain = key.to_uppercase().replace('-', "_");
    let bare = format!("WALSTEP_{}", plain.trim_start_matches('_'));
    let nearest =
        known.iter().map(|name| (distance(name, &plain).min(distance(name, &bare)), name)).min();
    match nearest {
        _ if known.iter().any(|name| name == key) => Ok(()),
        _ if ["TABLE", "INSERT_ONLY", "ONCE", "YES", "JSON", "CONFIG"]
            .iter()
            .any(|flag| plain == format!("WALSTEP_{flag}")) =>
        {
            Err(format!("{key} cannot be set in a file. Give it as a flag"))
        }
        Some((steps, name))
            if plain.starts_with("WALSTEP") || steps == 0 || distance(name, &plain) <= 2 =>
        {
            Err(format!("{key} is not a setting. Did you mean {name}?"))
        }
        _ => Ok(()),
    }
}

/// The number of letters to add, remove or replace to turn one word into the other.
fn distance(a: &str, b: &str) -> usize {
    let mut row: Vec<usize> = (0..=a.len()).collect();
    for (done, theirs) in b.bytes().take(100).enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (at, mine) in a.bytes().enumerate() {
            let best =
                (diagonal + usize::from(mine != theirs)).min(row[at] + 1).min(row[at + 1] + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[a.len()]
}
