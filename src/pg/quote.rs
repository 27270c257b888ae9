//! Quotes names and values for SQL and shells. Every session has `standard_conforming_strings` on.

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", identifier(schema), identifier(name))
}

pub fn identifiers<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    names.into_iter().map(|name| identifier(name.as_ref())).collect::<Vec<_>>().join(", ")
}

/// Reads `a.b."C"` by SQL's rules for case and double quotes. Gives `None` unless it is one name.
pub fn split_dotted(text: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut is_quoted = false;
    let mut letters = text.chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            '"' if is_quoted && letters.next_if_eq(&'"').is_some() => {
                names.last_mut()?.push(letter)
            }
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => names.last_mut()?.push(letter),
            '.' => names.push(String::new()),
            ',' | ' ' => return None,
            _ => names.last_mut()?.push(letter.to_ascii_lowercase()),
        }
    }
    (!is_quoted && !names.iter().any(String::is_empty)).then_some(names)
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A literal that does not depend on `standard_conforming_strings`. A script that begins a pooled
/// transaction needs that, since the server parses all of it before our settings take effect.
pub fn escape_literal(text: &str) -> String {
    format!("E{}", literal(&text.replace('\\', r"\\")))
}

/// The literal for an array of numbers, or of other values that need no quotes.
pub fn array<T: std::fmt::Display>(values: impl IntoIterator<Item = T>) -> String {
    let values = Vec::from_iter(values.into_iter().map(|value| value.to_string()));
    format!("'{{{}}}'", values.join(","))
}

/// Appends an [`escape_literal`] for text in any encoding. Bytes that are not UTF-8 travel as
/// escapes, which a SQL_ASCII database takes as they are, and any other database validates.
pub fn push_literal(sql: &mut String, text: &[u8]) {
    match std::str::from_utf8(text) {
        Ok(text) if !text.contains('\'') && !text.contains('\\') => sql.extend(["'", text, "'"]),
        Ok(text) => sql.push_str(&escape_literal(text)),
        Err(_) => sql.extend(["E'", &text.escape_ascii().to_string().replace("\\'", "''"), "'"]),
    }
}

/// Quotes one word, if needed, of a command that we print for a person to paste into a shell.
pub fn shell_word(word: &str) -> String {
    let plain = |letter: char| letter.is_alphanumeric() || "_-+./:@".contains(letter);
    if word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
