//! minijinja's own filters, wrapped to keep numbers exact, to print null as nothing, and to count
//! their work against the size limits in [`budget`]. The other filters take constant time.

use std::borrow::Cow;

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, State, Value, filters, functions};

use super::budget::{self, ITEM_SIZE, Result, failure};
use super::measure;
use super::number::{approximate, as_decimal, from_decimal};
use super::operators::{PLAIN_JINJA, calculate, order};
use super::print::{is_missing, to_json, to_text};
use super::printf;
use crate::format::decimal::Decimal;

/// Rust's formatting panics on a precision of more than 16 bits.
const LARGEST_PRECISION: usize = 16_383;

const TEXT_FILTERS: [&str; 14] = [
    "capitalize",
    "e",
    "escape",
    "format",
    "indent",
    "lines",
    "lower",
    "replace",
    "safe",
    "split",
    "title",
    "trim",
    "upper",
    "string",
];

pub fn install(environment: &mut Environment<'static>) {
    for name in TEXT_FILTERS {
        environment.add_filter(name, move |value: &Value, rest: Rest<Value>| {
            filter_text(name, value, &rest)
        });
    }
    let on_lists = [
        ("batch", Value::from_function(filters::batch)),
        ("chain", Value::from_function(filters::chain)),
        ("groupby", Value::from_function(filters::groupby)),
        ("list", Value::from_function(filters::list)),
        ("map", Value::from_function(filters::map)),
        ("reject", Value::from_function(filters::reject)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("reverse", Value::from_function(filters::reverse)),
        ("select", Value::from_function(filters::select)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("slice", Value::from_function(filters::slice)),
        ("unique", Value::from_function(filters::unique)),
        ("zip", Value::from_function(filters::zip)),
    ];
    for (name, builtin) in on_lists {
        environment.add_filter(name, move |state: &State<'_, '_>, arguments: Rest<Value>| {
            account_for_list(name, &arguments)?;
            account_for_result(builtin.call(state, &arguments)?)
        });
    }
    let on_maps = [
        ("dict", Value::from_function(functions::dict)),
        ("namespace", Value::from_function(functions::namespace)),
    ];
    for (name, builtin) in on_maps {
        environment.add_function(name, move |state: &State<'_, '_>, arguments: Rest<Value>| {
            arguments.iter().try_for_each(measure::build_list_of)?;
            builtin.call(state, &arguments)
        });
    }
    for name in ["endingwith", "lower", "startingwith", "upper"] {
        environment.add_test(name, move |arguments: Rest<Value>| {
            arguments.iter().try_for_each(measure::read_value)?;
            PLAIN_JINJA.empty_state().perform_test(name, &arguments)
        });
    }
    for name in ["abs", "float", "int", "round"] {
        environment.add_filter(name, move |arguments: Rest<Value>| filter_number(name, &arguments));
    }
    for name in ["count", "length"] {
        environment.add_filter(name, |value: &Value| {
            budget::read(value.as_str().map_or(0, str::len))?;
            filters::length(value)
        });
    }
    environment.add_filter("tojson", |value: &Value| to_json(value).map(Value::from_safe_string));
    environment.add_filter("pprint", |value: &Value| {
        measure::size_of(value)?;
        budget::text(|out| write!(out, "{value:#?}"))
    });
    environment.add_filter("join", join);
    environment.add_filter("sum", |values: &Value| {
        measure::items(values)?.try_fold(Value::from(0), |sum, item| calculate(&sum, &item?, "+"))
    });
    environment.add_filter("min", |values: &Value| extreme(values, std::cmp::Ordering::Less));
    environment.add_filter("max", |values: &Value| extreme(values, std::cmp::Ordering::Greater));
    environment.add_filter("sort", sort);
    environment.add_filter("dictsort", dictsort);
    // `debug` would print every variable, with no bound.
    environment.remove_global("debug");
}

fn filter_text(name: &str, value: &Value, rest: &[Value]) -> Result<Value> {
    let as_text = |value: &Value| -> Result<Value> {
        let is_plain_text = value.as_str().is_some() && !value.is_safe();
        Ok(if is_plain_text { value.clone() } else { Value::from(&*to_text(value)?) })
    };
    let mut arguments = vec![as_text(value)?];
    for argument in rest {
        let is_text = matches!(name, "replace" | "trim");
        arguments.push(if is_text { as_text(argument)? } else { approximate(argument) });
    }
    arguments.iter().try_for_each(measure::read_value)?;
    budget::allow(size_of_result(name, &arguments)?)?;
    if name == "format" {
        let (format, left) = printf::print_decimals(&to_text(value)?, rest)?;
        arguments = [Value::from(format)].into_iter().chain(left).collect();
    }
    account_for_result(PLAIN_JINJA.empty_state().apply_filter(name, &arguments)?)
}

/// About the most bytes that the filter can give. Some give much more than they get.
fn size_of_result(name: &str, arguments: &[Value]) -> Result<usize> {
    let text_at = |place: usize| arguments.get(place).and_then(Value::as_str);
    let text = text_at(0).unwrap_or_default();
    let (count, each) = match name {
        "e" | "escape" => (text.matches(['<', '>', '&', '"', '\'', '/']).count(), 5),
        "format" => (1, size_of_fields(text, &arguments[1..])?),
        "indent" => {
            let width =
                |it: &Value| it.as_usize().or_else(|| it.get_attr("width").ok()?.as_usize());
            (text.matches('\n').count() + 1, arguments.get(1).and_then(width).unwrap_or(4))
        }
        "lines" => (text.lines().count(), ITEM_SIZE),
        "replace" => {
            let from = text_at(1).unwrap_or_default();
            (text.matches(from).count(), text_at(2).map_or(0, str::len).saturating_sub(from.len()))
        }
        "split" => {
            let most = arguments.get(2).and_then(Value::as_usize).unwrap_or(usize::MAX);
            let cuts = text_at(1)
                .map_or_else(|| text.split_whitespace().count(), |at| text.matches(at).count());
            (cuts.min(most), ITEM_SIZE)
        }
        "trim" => {
            // Each letter of the text may be compared with each letter that is to be trimmed.
            budget::read(text.len().saturating_mul(text_at(1).map_or(0, str::len)) / ITEM_SIZE)?;
            (0, 0)
        }
        _ => (0, 0),
    };
    Ok(count.saturating_mul(each).saturating_add(text.len()))
}

/// The sum of a printf format's widths and precisions, and of the values that fill its fields.
fn size_of_fields(format: &str, values: &[Value]) -> Result<usize> {
    let mut size: usize = 0;
    for value in values {
        // A field such as `%(name)s` can use a value again.
        let uses = format.matches("%(").count() + 1;
        size = size.saturating_add(measure::size_of(value)?.saturating_mul(uses));
    }
    for field in format.split('%').skip(1) {
        // The name in `%(name)5s` may itself hold `%`, so the width may follow a `)` in any piece.
        for numbers in [field, field.split_once(')').map_or("", |(_, rest)| rest)] {
            let numbers = numbers.trim_start_matches(['#', '-', '+', ' ', '0']);
            let numbers = numbers.split(|it: char| !it.is_ascii_digit() && it != '.').next();
            let mut numbers = numbers.unwrap_or_default().split('.').map(|digits| match digits {
                "" => 0,
                _ => digits.parse().unwrap_or(usize::MAX),
            });
            let width = numbers.next().unwrap_or(0);
            let precision = numbers.next().unwrap_or(0);
            if precision > LARGEST_PRECISION {
                return Err(failure(format!("format takes at most {LARGEST_PRECISION} places")));
            }
            size = size.saturating_add(width).saturating_add(precision);
        }
    }
    Ok(size)
}

fn account_for_list(name: &str, arguments: &[Value]) -> Result<()> {
    let Some((list, rest)) = arguments.split_first() else { return Ok(()) };
    match name {
        "reverse" if list.as_str().is_some() => return measure::read_value(list),
        "chain" | "zip" => rest.iter().try_for_each(measure::build_list_of)?,
        "groupby" | "unique" => measure::read_value(list)?,
        "batch" | "slice" => {
            let count = rest.first().and_then(Value::as_usize).unwrap_or(0);
            budget::build(count.saturating_mul(4 * ITEM_SIZE))?;
        }
        _ => {}
    }
    measure::build_list_of(list)
}

/// Counts a filter's result against the budget. Text loses any mark as safe from escaping. A lazy
/// list or map is collected, since a loop could nest lazy values until the stack overflows.
fn account_for_result(result: Value) -> Result<Value> {
    if let Some(text) = result.as_str() {
        budget::build(text.len())?;
        return Ok(if result.is_safe() { Value::from(text) } else { result });
    }
    measure::size_of(&result)?;
    let pairs = result.as_object().and_then(|object| object.try_iter_pairs());
    Ok(match (result.kind(), pairs) {
        (ValueKind::Map, Some(pairs)) => pairs.collect(),
        (_, Some(pairs)) => pairs.map(|(_, item)| item).collect(),
        (_, None) => result,
    })
}

fn filter_number(name: &str, arguments: &[Value]) -> Result<Value> {
    arguments.iter().try_for_each(measure::read_value)?;
    let exact = match (name, arguments) {
        ("abs", [value]) => value.downcast_object_ref().map(Decimal::abs),
        ("int", [value]) => match value.as_str() {
            Some(text) => Decimal::parse(text).as_ref().map(Decimal::truncated),
            None => value.downcast_object_ref().map(Decimal::truncated),
        },
        ("round", [value]) => round(value, &Value::from(0)),
        ("round", [value, places]) => round(value, places),
        _ => None,
    };
    if let Some(exact) = exact {
        return Ok(from_decimal(exact));
    }
    let arguments: Vec<_> = arguments.iter().map(approximate).collect();
    PLAIN_JINJA.empty_state().apply_filter(name, &arguments)
}

/// As in Jinja, an integer stays an integer, and a decimal keeps its point but no trailing zeros.
fn round(value: &Value, places: &Value) -> Option<Decimal> {
    let number = as_decimal(value)?;
    let places = i16::try_from(places.clone()).ok()?;
    let scale = i16::try_from(number.scale()).unwrap_or(i16::MAX);
    let rounded = number.rounded(places.min(scale));
    Some(if scale == 0 { rounded } else { rounded.shortest_with_point() })
}

fn join(values: &Value, separator: Option<Value>) -> Result<String> {
    let separator = separator.as_ref().map_or(Ok(Cow::from("")), to_text)?;
    let mut joined = String::new();
    for (place, item) in measure::items(values)?.enumerate() {
        for piece in [if place == 0 { "" } else { &separator }, &to_text(&item?)?] {
            budget::allow(joined.len() + piece.len())?;
            joined += piece;
        }
    }
    budget::build(joined.len()).map(|()| joined)
}

/// The least or the greatest value. As in SQL, null is passed over.
fn extreme(values: &Value, wanted: std::cmp::Ordering) -> Result<Value> {
    measure::items(values)?.try_fold(Value::UNDEFINED, |best, item| {
        let item = item?;
        measure::read_value(&item)?;
        let wins = !is_missing(&item) && (best.is_undefined() || order(&item, &best) == wanted);
        Ok(if wins { item } else { best })
    })
}

fn sort(values: &Value, options: Kwargs) -> Result<Value> {
    let paths = options.get::<Option<&str>>("attribute")?;
    sort_by(measure::collect(values)?, &options, |item| match paths {
        Some(paths) => paths.split(',').map(|path| follow(item, path.trim())).collect(),
        None => vec![item.clone()],
    })
}

fn dictsort(map: &Value, options: Kwargs) -> Result<Value> {
    let place = usize::from(options.get::<Option<&str>>("by")? == Some("value"));
    let pairs = measure::collect(&filters::items(map)?)?;
    sort_by(pairs, &options, |pair| vec![pair.get_item_by_index(place).unwrap_or_default()])
}

fn sort_by(
    items: Vec<Value>,
    options: &Kwargs,
    keys: impl Fn(&Value) -> Vec<Value>,
) -> Result<Value> {
    let case_sensitive = options.get::<Option<bool>>("case_sensitive")?.unwrap_or(false);
    let reverse = options.get::<Option<bool>>("reverse")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut keyed = Vec::new();
    for item in items {
        let folded = |key: Value| match key.as_str() {
            Some(text) if !case_sensitive => text.to_ascii_lowercase().into(),
            _ => key,
        };
        let key: Value = keys(&item).into_iter().map(folded).collect();
        budget::build(measure::size_of(&key)? + 2 * ITEM_SIZE)?;
        keyed.push((key, item));
    }
    keyed.sort_by(|(a, _), (b, _)| if reverse { order(b, a) } else { order(a, b) });
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

/// Gives the value at a path such as `after.lines.0`.
fn follow(value: &Value, path: &str) -> Value {
    path.split('.').fold(value.clone(), |value, step| {
        let step = step.parse::<usize>().map_or_else(|_| Value::from(step), Value::from);
        value.get_item(&step).unwrap_or_default()
    })
}
