//! Jinja's operators, redone to keep decimals exact, handle null, and obey [`budget`]'s limits.
//!
//! Comparisons and arithmetic work on decimals. As in SQL, null is neither less nor greater than
//! anything. An operation with no decimal result, such as a root, is left to minijinja's floats.
//! Each operator is a filter named by its symbol. [`super::rewrite`] makes templates call them.

use std::cmp::Ordering;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Value, context};

use super::budget::{self, ITEM_SIZE, Result, failure};
use super::measure::{self, is_list};
use super::number::{approximate, as_decimal, from_decimal, is_number};
use super::print::{is_missing, to_text};
use crate::format::decimal::Decimal;

/// minijinja with none of our changes.
pub static PLAIN_JINJA: LazyLock<Environment<'static>> = LazyLock::new(Environment::new);

/// Each comparison is also a Jinja test, under its symbol and under these names.
const COMPARISONS: [(&str, &[&str]); 6] = [
    ("==", &["eq", "equalto"]),
    ("!=", &["ne"]),
    ("<", &["lt", "lessthan"]),
    ("<=", &["le"]),
    (">", &["gt", "greaterthan"]),
    (">=", &["ge"]),
];

pub fn install(environment: &mut Environment<'static>) {
    for (symbol, words) in COMPARISONS {
        environment.add_filter(symbol, move |a: &Value, b: &Value| compare(a, b, symbol));
        for &name in words.iter().chain([&symbol]) {
            environment.add_test(name, move |a: &Value, b: &Value| compare(a, b, symbol));
        }
    }
    for symbol in ["+", "-", "*", "/", "//", "%", "**"] {
        environment.add_filter(symbol, move |a: &Value, b: &Value| calculate(a, b, symbol));
    }
    environment.add_filter("(negate)", |a: &Value| calculate(a, &Value::from(-1), "*"));
    environment.add_filter("~", |a: &Value, b: &Value| concatenate(&to_text(a)?, &to_text(b)?));
    environment.add_filter("(in)", is_in);
    environment.add_filter("(slice)", slice);
    // `a < b < c` keeps `b` for the next comparison.
    environment.add_filter("(chained)", |a: &Value, b: &Value, symbol: &str| -> Result<_> {
        let holds = match symbol {
            "in" => is_in(a, b)?,
            "not in" => !is_in(a, b)?,
            _ => compare(a, b, symbol)?,
        };
        Ok(vec![Value::from(holds), b.clone()])
    });
    environment.add_test("in", is_in);
    environment.add_test("null", is_missing);
    environment.add_test("number", |value: &Value| as_decimal(value).is_some());
    environment.add_test("float", |value: &Value| is_number(value) && !value.is_integer());
    environment.add_test("divisibleby", |a: &Value, b: &Value| -> Result<_> {
        Ok(is_number(a) && is_number(b) && !calculate(a, b, "%")?.is_true())
    });
}

pub fn calculate(a: &Value, b: &Value, symbol: &str) -> Result<Value> {
    match (symbol, a.as_str(), b.as_str()) {
        ("+", Some(a), Some(b)) => return concatenate(a, b),
        ("+", ..) if is_list(a) && is_list(b) => {
            let mut items = measure::collect(a)?;
            items.extend(measure::collect(b)?);
            return Ok(items.into());
        }
        ("*", text, _) if text.is_some() || is_list(a) => return repeat(a, b),
        ("*", _, text) if text.is_some() || is_list(b) => return repeat(b, a),
        _ => {}
    }
    measure::read_value(a)?;
    measure::read_value(b)?;
    if let Some((a, b)) = as_decimal(a).zip(as_decimal(b))
        && let Some(exact) = calculate_exactly(&a, &b, symbol)?
    {
        return Ok(from_decimal(exact));
    }
    // Compiling the expression takes about as long as reading this many bytes.
    budget::read(512)?;
    let operands = context! { a => approximate(a), b => approximate(b) };
    PLAIN_JINJA.compile_expression_owned(format!("a {symbol} b"))?.eval(operands)
}

fn calculate_exactly(a: &Decimal, b: &Decimal, symbol: &str) -> Result<Option<Decimal>> {
    // The time grows with the square of the number of digits.
    let account_for = |digits: usize| budget::read(digits.saturating_mul(digits) / 64);
    account_for(a.size() + b.size())?;
    Ok(match symbol {
        "+" => a.plus(b),
        "-" => a.plus(&b.negated()),
        "*" => a.times(b),
        "/" => a.divided_by(b),
        "//" => a.euclid(b).map(|(quotient, _)| quotient),
        "%" => a.euclid(b).map(|(_, remainder)| remainder),
        _ => {
            let power = a.power(&b.abs());
            account_for(power.as_ref().map_or(0, Decimal::size))?;
            if b.compare(&b.abs()).is_eq() {
                power
            } else {
                power.and_then(|power| Decimal::parse("1")?.divided_by(&power))
            }
        }
    })
}

fn concatenate(a: &str, b: &str) -> Result<Value> {
    budget::build(a.len() + b.len())?;
    Ok([a, b].concat().into())
}

fn repeat(value: &Value, times: &Value) -> Result<Value> {
    let times = approximate(times).as_usize();
    let times = times.ok_or_else(|| failure("a text or a list repeats a whole number of times"))?;
    budget::build(measure::size_of(value)?.saturating_mul(times))?;
    if let Some(text) = value.as_str() {
        return Ok(text.repeat(times).into());
    }
    let items = measure::collect(value)?;
    let count = items.len().saturating_mul(times);
    budget::allow(count.saturating_mul(ITEM_SIZE))?;
    Ok(items.iter().cycle().take(count).cloned().collect())
}

fn is_in(item: &Value, container: &Value) -> Result<bool> {
    if let Some(text) = container.as_str() {
        budget::read(text.len())?;
        return Ok(!is_missing(item) && text.contains(&*to_text(item)?));
    }
    if container.kind() == ValueKind::Map {
        measure::read_value(item)?;
        return Ok(!container.get_item(item)?.is_undefined());
    }
    for candidate in measure::items(container)? {
        if compare(item, &candidate?, "==")? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `value[start:stop:step]`, as in Python. minijinja's version panics on reversing an empty value.
fn slice(value: &Value, start: Option<i64>, stop: Option<i64>, step: Option<i64>) -> Result<Value> {
    let step = step.unwrap_or(1);
    let stride = usize::try_from(step.unsigned_abs()).ok().filter(|&stride| stride > 0);
    let stride = stride.ok_or_else(|| failure("cannot slice by a step of 0"))?;
    // How many items to pass over and how many to take, counted from the end if we go backwards.
    let window = |length: usize| {
        let place = |index: i64| {
            let index = if index < 0 { index + length as i64 } else { index };
            let place = if step < 0 { (length as i64 - 1).saturating_sub(index) } else { index };
            place.clamp(0, length as i64) as usize
        };
        let skipped = start.map_or(0, place);
        (skipped, stop.map_or(length, place).saturating_sub(skipped))
    };
    if let Some(text) = value.as_str() {
        budget::read(text.len())?;
        let (skipped, taken) = window(text.chars().count());
        let part: String = match step {
            ..0 => text.chars().rev().skip(skipped).take(taken).step_by(stride).collect(),
            _ => text.chars().skip(skipped).take(taken).step_by(stride).collect(),
        };
        return budget::build(part.len()).map(|()| part.into());
    }
    let list = match value.kind() {
        ValueKind::Seq => value.clone(),
        ValueKind::Iterable | ValueKind::None | ValueKind::Undefined => {
            measure::collect(value)?.into()
        }
        kind => return Err(failure(format!("a {kind} cannot be sliced"))),
    };
    let length = list.len().unwrap_or(0);
    let (skipped, taken) = window(length);
    let places = (skipped..skipped + taken).step_by(stride);
    let places = places.map(move |place| if step < 0 { length - 1 - place } else { place });
    let part = Value::make_iterable(move || {
        let list = list.clone();
        places.clone().map(move |place| list.get_item_by_index(place).unwrap_or_default())
    });
    measure::collect(&part).map(Value::from)
}

fn compare(a: &Value, b: &Value, symbol: &str) -> Result<bool> {
    let comparable = rank(a) == rank(b) && !is_missing(a);
    if comparable {
        measure::read_value(a)?;
    }
    let order = comparable.then(|| order(a, b));
    let equal = order == Some(Ordering::Equal) || (is_missing(a) && is_missing(b));
    Ok(match symbol {
        "==" => equal,
        "!=" => !equal,
        "<" => order.is_some_and(Ordering::is_lt),
        "<=" => order.is_some_and(Ordering::is_le),
        ">" => order.is_some_and(Ordering::is_gt),
        _ => order.is_some_and(Ordering::is_ge),
    })
}

/// The kind by which a value is sorted first. Values of different ranks are never equal.
fn rank(value: &Value) -> ValueKind {
    match value.kind() {
        ValueKind::Undefined => ValueKind::None,
        ValueKind::Iterable => ValueKind::Seq,
        _ if is_number(value) => ValueKind::Number,
        kind => kind,
    }
}

/// A total order that compares numbers by their exact value, inside lists and maps too.
pub fn order(a: &Value, b: &Value) -> Ordering {
    let pairs = |value: &Value| value.as_object()?.try_iter_pairs();
    rank(a).cmp(&rank(b)).then_with(|| match rank(a) {
        ValueKind::None => Ordering::Equal,
        ValueKind::Number if a.is_integer() && b.is_integer() => a.cmp(b),
        ValueKind::Number => match as_decimal(a).zip(as_decimal(b)) {
            Some((a, b)) => a.compare(&b),
            // Compared with a float that is not finite, every finite number sorts as zero does.
            None => {
                let extreme = |it: &Value| as_decimal(it).map_or(it.clone(), |_| Value::from(0));
                extreme(a).cmp(&extreme(b))
            }
        },
        ValueKind::Seq | ValueKind::Map => {
            let mut theirs = pairs(b).into_iter().flatten();
            let first_difference = pairs(a).into_iter().flatten().find_map(|(key, item)| {
                let Some(other) = theirs.next() else { return Some(Ordering::Greater) };
                Some(order(&key, &other.0).then_with(|| order(&item, &other.1)))
                    .filter(|it| it.is_ne())
            });
            first_difference
                .unwrap_or_else(|| theirs.next().map_or(Ordering::Equal, |_| Ordering::Less))
        }
        _ => a.cmp(b),
    })
}
