//! Prints decimals exactly for the `format` filter. minijinja would turn them into floats first.

use minijinja::Value;

use super::budget::{Result, failure};
use super::number::{approximate, as_decimal};

/// Replaces each `%f`, `%d` and `%s` whose argument is a decimal by the printed number. Gives the
/// new format string, and the arguments that are left for minijinja. No field keeps its name, since
/// minijinja panics at a name that is not ASCII.
pub fn print_decimals(format: &str, arguments: &[Value]) -> Result<(String, Vec<Value>)> {
    let mut printed = String::new();
    let mut left = Vec::new();
    let mut positional = arguments.iter();
    let mut rest = format;
    while let Some((before, text)) = rest.split_once('%') {
        let (field, later) = Field::parse(text).ok_or_else(|| {
            failure("format has a % that starts no whole field; write %% for a %")
        })?;
        let value = match field.name {
            Some(name) => Some(named(arguments, name)?),
            None if field.conversion == '%' => None,
            None => positional.next().cloned(),
        };
        printed += before;
        match value.as_ref().and_then(|value| field.print(value)) {
            Some(number) => printed += &number,
            None => {
                let after_name = field.name.map_or(0, |name| name.len() + "()".len());
                printed.extend(["%", &text[after_name..text.len() - later.len()]]);
                left.extend(value.as_ref().map(approximate));
            }
        }
        rest = later;
    }
    Ok((printed + rest, left))
}

fn named(arguments: &[Value], name: &str) -> Result<Value> {
    let value = arguments.first().and_then(|map| map.get_attr(name).ok());
    value.filter(|value| !value.is_undefined()).ok_or_else(|| {
        failure(format!("format needs a mapping with a value for %({name:.40}) as its argument"))
    })
}

/// One field of a format, such as `%(name)-08.2f`.
struct Field<'a> {
    name: Option<&'a str>,
    flags: &'a str,
    width: usize,
    precision: Option<i16>,
    conversion: char,
}

impl<'a> Field<'a> {
    /// Reads what follows a `%`, and gives the text after the field too.
    fn parse(text: &'a str) -> Option<(Self, &'a str)> {
        let take = |text: &'a str, letters: &str| {
            text.split_at(text.find(|letter| !letters.contains(letter)).unwrap_or(text.len()))
        };
        let (name, text) = match text.strip_prefix('(') {
            Some(text) => text.split_once(')').map(|(name, text)| (Some(name), text))?,
            None => (None, text),
        };
        let (flags, text) = take(text, "#0- +");
        let (numbers, text) = take(text, "0123456789.");
        let (width, precision) = numbers.split_once('.').unwrap_or((numbers, ""));
        let mut letters = text.strip_prefix(['h', 'l', 'L']).unwrap_or(text).chars();
        let is_conversion = |it: &char| it.is_ascii_alphabetic() || (*it == '%' && name.is_none());
        let field = Field {
            name,
            flags,
            width: if width.is_empty() { 0 } else { width.parse().ok()? },
            precision: if precision.is_empty() { None } else { Some(precision.parse().ok()?) },
            conversion: letters.next().filter(is_conversion)?,
        };
        Some((field, letters.as_str()))
    }

    /// `None` leaves the field to minijinja, if the value is no decimal or must print as a float.
    fn print(&self, value: &Value) -> Option<String> {
        let number = as_decimal(value).filter(|_| !value.is_integer())?;
        let text = match (self.conversion, self.precision) {
            ('f' | 'F', Some(0)) if self.flags.contains('#') => format!("{}.", number.rounded(0)),
            ('f' | 'F', places) => number.rounded(places.unwrap_or(6)).to_string(),
            ('d' | 'i', _) => number.truncated().to_string(),
            ('s', _) => number.to_string(),
            _ => return None,
        };
        let (sign, digits) = match text.strip_prefix('-') {
            Some(digits) => ("-", digits),
            None if self.conversion == 's' => ("", &*text),
            None => {
                (["+", " "].into_iter().find(|it| self.flags.contains(it)).unwrap_or(""), &*text)
            }
        };
        let padding = self.width.saturating_sub(sign.len() + digits.len());
        Some(if self.flags.contains('-') {
            [sign, digits, &" ".repeat(padding)].concat()
        } else if self.flags.contains('0') {
            [sign, &"0".repeat(padding), digits].concat()
        } else {
            [&" ".repeat(padding), sign, digits].concat()
        })
    }
}
