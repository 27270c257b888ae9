//! Jinja's operators, for exact decimals and for null.
//!
//! Comparing, adding, subtracting and multiplying are exact. As in SQL, null is neither less nor
//! greater than anything. All else is left to minijinja, with decimals turned into floats.

use std::cmp::Ordering;
use std::sync::LazyLock;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, Value, context};

use super::data::{approximate, as_decimal, is_missing, number, to_json, to_text};

static STOCK: LazyLock<Environment<'static>> = LazyLock::new(Environment::new);

/// Each is a function named by its symbol, which no template can spell, and a test by its words.
const COMPARISONS: [(&str, &[&str]); 6] = [
    ("==", &["eq", "equalto"]),
    ("!=", &["ne"]),
    ("<", &["lt", "lessthan"]),
    ("<=", &["le"]),
    (">", &["gt", "greaterthan"]),
    (">=", &["ge"]),
];

/// `a < b < c` keeps `b` for the next comparison. minijinja names these by their `Debug` form only.
const CHAINED: [(&str, &str); 8] = [
    ("Eq", "=="),
    ("Ne", "!="),
    ("Lt", "<"),
    ("Lte", "<="),
    ("Gt", ">"),
    ("Gte", ">="),
    ("In", "in"),
    ("NotIn", "not in"),
];

/// Replaces each operator with a call of the function `(operator)`.
pub fn redirect(instructions: &mut Instructions<'static>) {
    use Instruction::*;
    let end = instructions.add(Jump(u32::MAX));
    for index in 0..end {
        let symbol = match instructions.get(index) {
            Some(Eq) => "==",
            Some(Ne) => "!=",
            Some(Lt) => "<",
            Some(Lte) => "<=",
            Some(Gt) => ">",
            Some(Gte) => ">=",
            Some(In) => "in",
            Some(Add) => "+",
            Some(Sub) => "-",
            Some(Mul) => "*",
            Some(Div) => "/",
            Some(IntDiv) => "//",
            Some(Rem) => "%",
            Some(Pow) => "**",
            Some(StringConcat) => "~",
            Some(Neg) => "negate",
            Some(CompareAndPreserve(kind)) => {
                let kind = format!("{kind:?}");
                CHAINED.iter().find(|(name, _)| *name == kind).map_or("==", |(_, symbol)| symbol)
            }
            _ => continue,
        };
        // One instruction becomes several, so they go behind the end, where no jump is disturbed.
        let call = CallFunction("(operator)", Some(3));
        let detour = match instructions.get(index) {
            Some(Neg) => vec![LoadConst((-1).into()), LoadConst("*".into()), call],
            Some(CompareAndPreserve(_)) => {
                vec![LoadConst(symbol.into()), CallFunction("(chained)", Some(3)), UnpackList(2)]
            }
            _ => vec![LoadConst(symbol.into()), call],
        };
        let steps = detour.into_iter().chain([Jump(index + 1)]);
        let start = steps.map(|step| instructions.add(step)).min();
        if let (Some(instruction), Some(start)) = (instructions.get_mut(index), start) {
            *instruction = Jump(start);
        }
    }
}

pub fn install(environment: &mut Environment<'static>) {
    environment.add_function("(operator)", apply);
    environment.add_function("(chained)", |a: &Value, b: &Value, symbol: &str| {
        Ok::<_, Error>(Value::from(vec![apply(a, b, symbol)?, b.clone()]))
    });
    for (symbol, words) in COMPARISONS {
        for &name in words.iter().chain([&symbol]) {
            environment.add_test(name, move |a: &Value, b: &Value| compare(a, b, symbol));
        }
    }
    environment.add_test("null", is_missing);
    environment.add_test("number", |value: &Value| as_decimal(value).is_some());
    environment.add_filter("tojson", |value: &Value| to_json(value));
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.add_filter("sum", |values: &Value| {
        values.try_iter()?.try_fold(Value::from(0), |sum, value| apply(&sum, &value, "+"))
    });
    for name in ["abs", "float", "format", "int", "round"] {
        environment.add_filter(name, move |arguments: Rest<Value>| {
            let arguments: Vec<_> = arguments.iter().map(approximate).collect();
            STOCK.empty_state().apply_filter(name, &arguments)
        });
    }
    // These would turn null into the word "None".
    for name in ["capitalize", "lower", "replace", "title", "trim", "upper"] {
        environment.add_filter(name, move |arguments: Rest<Value>| {
            let arguments: Vec<_> = arguments.iter().map(|value| to_text(value).into()).collect();
            STOCK.empty_state().apply_filter(name, &arguments)
        });
    }
}

fn apply(a: &Value, b: &Value, symbol: &str) -> Result<Value, Error> {
    let exact = match (symbol, as_decimal(a).zip(as_decimal(b))) {
        ("==" | "!=" | "<" | "<=" | ">" | ">=", _) => Some(compare(a, b, symbol).into()),
        ("~", _) => Some((to_text(a) + &to_text(b)).into()),
        ("not in", _) => Some((!apply(a, b, "in")?.is_true()).into()),
        ("in", _) if is_missing(b) => Some(false.into()),
        ("in", _) if b.kind() == ValueKind::Seq => {
            Some(b.try_iter()?.any(|item| compare(a, &item, "==")).into())
        }
        ("+", Some((a, b))) => a.plus(&b).map(number),
        ("-", Some((a, b))) => a.plus(&b.negated()).map(number),
        ("*", Some((a, b))) => a.times(&b).map(number),
        _ => None,
    };
    exact.map(Ok).unwrap_or_else(|| {
        let operands = context! { a => approximate(a), b => approximate(b) };
        STOCK.compile_expression_owned(format!("a {symbol} b"))?.eval(operands)
    })
}

fn compare(a: &Value, b: &Value, symbol: &str) -> bool {
    let order = match as_decimal(a).zip(as_decimal(b)) {
        Some((a, b)) => Some(a.compare(&b)),
        None if is_missing(a) || is_missing(b) => None,
        None if a.kind() == b.kind() => Some(approximate(a).cmp(&approximate(b))),
        None => None,
    };
    let equal = order == Some(Ordering::Equal) || (is_missing(a) && is_missing(b));
    match symbol {
        "==" => equal,
        "!=" => !equal,
        "<" => order.is_some_and(Ordering::is_lt),
        "<=" => order.is_some_and(Ordering::is_le),
        ">" => order.is_some_and(Ordering::is_gt),
        _ => order.is_some_and(Ordering::is_ge),
    }
}
