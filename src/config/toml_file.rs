//! Reads a TOML config file, whose keys are the flags' names. Nothing here touches the disk.
//!
//! No error quotes a value, since many are secret.

use std::collections::HashMap;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::env_file::{self, NOT_TEXT, Problem};
use super::setting::ValueKind::*;
use super::setting::{Setting, find};
use super::spelling;
use super::values::{SettingOrigin, Value, ValueMap};

const MOST_ROUTES: usize = 100;
const ROUTE_HEADER: &str = "each route starts with the line [[route]]";

/// A route's name and its own settings.
type Route = (String, ValueMap);

/// Gives the top-level settings and the routes. `name` is the file's name, for error messages.
pub fn parse(bytes: &[u8], name: &str) -> Result<(ValueMap, Vec<Route>), Problem> {
    let text = env_file::decode(bytes);
    let file = File { name, text: &text };
    let mut lines = text.lines().zip(1..);
    let is_unreadable = |line: &str| line.contains(NOT_TEXT) && !line.trim_start().starts_with('#');
    if let Some((_, line)) = lines.find(|(line, _)| is_unreadable(line)) {
        return Err((line, env_file::SAVE_AS_UTF8.to_owned()));
    }
    let table = DeTable::parse(&text).map_err(|error| {
        let line = file.line(error.span().unwrap_or_default().start);
        (line, format!("this is not TOML: {}. A text stands in straight quotes", error.message()))
    })?;
    let mut top = ValueMap::new();
    let mut routes = Vec::new();
    for (key, value) in table.get_ref() {
        let line = file.line(key.span().start);
        match (key.get_ref().as_ref(), value.get_ref()) {
            ("route", DeValue::Array(tables)) => routes = file.routes(tables)?,
            ("route" | "routes", _) => return Err((line, ROUTE_HEADER.to_owned())),
            (key, value) => {
                let (setting, texts) = entry(line, key, value)?;
                top.insert(setting.name, file.value(key, line, texts, SettingOrigin::Toml));
            }
        }
    }
    Ok((top, routes))
}

struct File<'a> {
    name: &'a str,
    text: &'a str,
}

impl File<'_> {
    fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn value(&self, key: &str, line: usize, texts: Vec<String>, origin: SettingOrigin) -> Value {
        Value::new(texts, format!("{key} ({}, line {line})", self.name), origin)
    }

    fn routes(&self, tables: &[Spanned<DeValue<'_>>]) -> Result<Vec<Route>, Problem> {
        let mut routes = Vec::new();
        // A route's name is also a folder's name, and some file systems ignore case.
        let mut lines_by_name = HashMap::new();
        for table in tables {
            let start = self.line(table.span().start);
            if routes.len() == MOST_ROUTES {
                return Err((start, format!("a stream has at most {MOST_ROUTES} routes")));
            }
            let table = table.get_ref().as_table().ok_or((start, ROUTE_HEADER.to_owned()))?;
            let values = self.route_values(table)?;
            let no_name = "this route has no name. Add one: name = \"sales\"";
            let value = table.get("name").ok_or((start, no_name.to_owned()))?;
            let line = self.line(value.span().start);
            let name = name(line, value.get_ref())?;
            if let Some(earlier) = lines_by_name.insert(name.to_lowercase(), line) {
                let problem = format!("the name {name} is taken, on line {earlier}");
                return Err((line, format!("{problem}. Give each route its own name")));
            }
            routes.push((name, values));
        }
        Ok(routes)
    }

    fn route_values(&self, table: &DeTable<'_>) -> Result<ValueMap, Problem> {
        let mut values = ValueMap::new();
        for (key, value) in table.iter().filter(|(key, _)| key.get_ref() != "name") {
            let line = self.line(key.span().start);
            let (setting, texts) = entry(line, key.get_ref(), value.get_ref())?;
            if !setting.is_per_route() {
                let problem = format!("{key} is a setting of the whole stream");
                return Err((line, format!("{problem}. Put it above the first [[route]]")));
            }
            values
                .insert(setting.name, self.value(setting.name, line, texts, SettingOrigin::Route));
        }
        Ok(values)
    }
}

fn name(line: usize, value: &DeValue<'_>) -> Result<String, Problem> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let name =
        value.as_str().filter(|name| (1..=63).contains(&name.len()) && !name.starts_with('-'));
    name.filter(|name| name.bytes().all(allowed)).map(str::to_owned).ok_or_else(|| {
        (line, "a route's name is up to 63 letters, digits, _ and -, in quotes".to_owned())
    })
}

fn entry(
    line: usize,
    key: &str,
    value: &DeValue<'_>,
) -> Result<(&'static Setting, Vec<String>), Problem> {
    let Some(setting) = find(key) else {
        let hint = match spelling::nearest(key) {
            _ if key == "name" => "A route's name stands below its [[route]]".to_owned(),
            (setting, 0..=3) => format!("Did you mean {}?", setting.name),
            _ => "The keys are the flags that `walstep run --help` lists".to_owned(),
        };
        return Err((line, format!("{key} is not a setting. {hint}")));
    };
    let text = |value: &Spanned<DeValue<'_>>| value.get_ref().as_str().map(str::to_owned);
    let one_text = || Some(vec![value.as_str()?.to_owned()]);
    let number = || {
        let number = value.as_integer()?;
        Some(vec![i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()])
    };
    let list = || value.as_array()?.iter().map(text).collect();
    let pair = |(key, value)| Some(format!("{key}={}", text(value)?));
    let (texts, expected) = match setting.value_kind {
        Text => (one_text(), "a text in quotes"),
        Number => (number(), "a whole number, with no quotes"),
        TextOrNumber => (one_text().or_else(number), "a whole number, or a text in quotes"),
        Switch => (value.as_bool().map(|on| vec![on.to_string()]), "true or false, with no quotes"),
        List | Additive => (one_text().or_else(list), "a text in quotes, or a list of them"),
        Table => {
            let pairs = value.as_table().and_then(|pairs| pairs.iter().map(pair).collect());
            (pairs, "a table whose values are texts in quotes")
        }
    };
    Ok((setting, texts.ok_or_else(|| (line, format!("{key} takes {expected}")))?))
}
