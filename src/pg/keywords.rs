//! Reads a libpq connection string, either a URL or `key=value` pairs, into keywords and values.
//!
//! `postgres::Config` cannot serve here: it refuses `sslrootcert` and `sslmode=verify-full`.
//!
//! No error here quotes the input: a mistyped password can end up in any part of it.

use percent_encoding::percent_decode_str;

use crate::error::Error;

pub type Keywords = Vec<(String, String)>;

pub fn parse(text: &str) -> Result<Keywords, &'static str> {
    let text = unwrap_pasted(text);
    let keywords = match text.split_once("://") {
        Some(("postgres" | "postgresql", rest)) => url(rest, false)?,
        Some(("jdbc:postgres" | "jdbc:postgresql", rest)) => url(rest, true)?,
        _ if text.is_empty() => Vec::new(),
        _ if text.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter)) => {
            vec![("dbname".to_owned(), text.to_owned())]
        }
        _ => pairs(text)?,
    };
    if keywords.iter().any(|(_, value)| value.contains('\0')) {
        return Err("it contains a NUL");
    }
    Ok(keywords)
}

/// Strips the wrapping of `psql 'postgresql://…'`, which is what providers' consoles hand out.
fn unwrap_pasted(text: &str) -> &str {
    let text = text.trim();
    let text = text.strip_prefix("psql ").map_or(text, str::trim_start);
    let unquoted = ['\'', '"'].iter().find_map(|&q| text.strip_prefix(q)?.strip_suffix(q));
    unquoted.unwrap_or(text)
}

const UNESCAPED: &str =
    "the URL is malformed; in a password, write / as %2F, @ as %40, ? as %3F and % as %25";

/// JDBC and libpq differ in what `ssl=true` means.
fn url(rest: &str, is_jdbc: bool) -> Result<Keywords, &'static str> {
    let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
    let (login, rest) =
        authority.rfind('@').map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    if dbname.contains('@') {
        return Err(UNESCAPED);
    }
    let (hosts, ports): (Vec<_>, Vec<_>) =
        servers.split(',').map(host_and_port).collect::<Result<_, _>>()?;
    let host = hosts.join(",");
    let port = ports.join(",");

    let mut encoded = vec![("user", user), ("password", password), ("dbname", dbname)];
    encoded.extend([("host", host.as_str()), ("port", port.as_str())]);
    encoded.retain(|(_, value)| !value.is_empty());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=').ok_or(UNESCAPED)? {
            // Inserted first, so that an `sslmode` anywhere in the URL overrides it, as in JDBC.
            ("ssl", "true") if is_jdbc => encoded.insert(0, ("sslmode", "verify-full")),
            ("ssl", "true") => encoded.push(("sslmode", "require")),
            pair => encoded.push(pair),
        }
    }
    encoded.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn host_and_port(server: &str) -> Result<(&str, &str), &'static str> {
    let (host, port) = match server.strip_prefix('[') {
        Some(rest) => {
            let (host, port) = rest.split_once(']').ok_or("an IPv6 address lacks its ]")?;
            (host, port.strip_prefix(':').unwrap_or(port))
        }
        None => server.split_once(':').unwrap_or((server, "")),
    };
    if port.bytes().all(|byte| byte.is_ascii_digit()) { Ok((host, port)) } else { Err(UNESCAPED) }
}

fn decode(text: &str) -> Result<String, &'static str> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(text).decode_utf8().ok();
    decoded.filter(|_| text.split('%').skip(1).all(is_escape)).map(String::from).ok_or(UNESCAPED)
}

fn pairs(mut text: &str) -> Result<Keywords, &'static str> {
    const NEITHER: &str = "it is neither a URL nor key=value pairs. Write it as \
         postgres://user:password@host:5432/database";
    let mut keywords = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=').ok_or(NEITHER)?;
        let key = key.trim_end();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_') {
            return Err(NEITHER);
        }
        let (value, rest) = value(rest.trim_start())?;
        keywords.push((key.to_owned(), value));
        text = rest.trim_start();
    }
    Ok(keywords)
}

fn value(text: &str) -> Result<(String, &str), &'static str> {
    let quoted = text.starts_with('\'');
    let mut letters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match letters.next() {
            Some('\\') => value.extend(letters.next()),
            Some('\'') if quoted => break,
            Some(letter) if quoted || !letter.is_whitespace() => value.push(letter),
            None if quoted => return Err("a quoted value lacks its closing quote"),
            Some(_) | None => break,
        }
    }
    Ok((value, letters.as_str()))
}

pub fn one_of(key: &str, choices: &str) -> Error {
    Error::usage(format!("{key} must be {choices}"))
}
