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

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Appends a literal for text in any encoding. Bytes that are not UTF-8 travel as escapes, which a
/// SQL_ASCII database takes as they are, and any other database validates.
pub fn push_literal(sql: &mut String, text: &[u8]) {
    match std::str::from_utf8(text) {
        Ok(text) if !text.contains('\'') => sql.extend(["'", text, "'"]),
        Ok(text) => sql.push_str(&literal(text)),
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
