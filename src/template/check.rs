//! Finds, before any event is consumed, the parts of a template that would fail whenever they run.

use std::error::Error as _;

use minijinja::machinery::Instruction::{self, *};
use minijinja::machinery::{self, ast::Stmt};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::de::IgnoredAny;

use super::added_filters::BadArgument;
use super::budget;

/// The variables that minijinja defines in each loop and macro.
const BUILT_IN_VARIABLES: [&str; 2] = ["loop", "caller"];

/// The methods of `loop`. No other value has methods.
const METHODS: [&str; 2] = ["cycle", "changed"];

/// Whether the template itself gives this name a value, or minijinja does in a loop or a macro.
pub fn defines(code: &[&Instruction<'_>], name: &str) -> bool {
    BUILT_IN_VARIABLES.contains(&name)
        || code.iter().any(|it| matches!(it, StoreLocal(it) | SetAttr(it) if *it == name))
}

/// Describes the first step that cannot work. `is_lookup` says whether `--lookup` defines a name.
pub fn find_fault(
    code: &[&Instruction<'static>],
    environment: &Environment<'static>,
    is_lookup: impl Fn(&str) -> bool,
) -> Option<String> {
    budget::reset(0);
    let state = environment.empty_state();
    let is_function = |name| state.lookup(name).is_some() || defines(code, name) || is_lookup(name);
    code.iter().enumerate().find_map(|(at, instruction)| match instruction {
        ApplyFilter(name, count, _) => {
            trial(name, constants(&code[..at], *count), |it| state.apply_filter(name, it).err())
        }
        PerformTest(name, count, _) => {
            trial(name, constants(&code[..at], *count), |it| state.perform_test(name, it).err())
        }
        CallFunction(name, _) if !is_function(name) => {
            Some(format!("unknown function {name:?}; --lookup {name}=SQL would define it"))
        }
        CallMethod(name, _) if !METHODS.contains(name) && !defines(code, name) => {
            Some(format!("unknown method {name:?}; use a filter or a test, as in text | upper"))
        }
        CallBlock(_) | LoadBlocks | Include(_) | FastSuper => {
            Some("there are no other templates to include or extend".to_owned())
        }
        _ => None,
    })
}

/// Why a JSON template's own text is malformed, whatever is inserted. With any `{% … %}` in it,
/// only a run can tell.
pub fn find_malformed_json(source: &str) -> Option<serde_json::Error> {
    let tree = machinery::parse(source, "", Default::default(), Default::default()).ok()?;
    let Stmt::Template(template) = &tree else { return None };
    let filled_with = |value: &str| {
        let mut json = String::new();
        for statement in &template.children {
            match statement {
                Stmt::EmitRaw(text) => json.push_str(text.raw),
                Stmt::EmitExpr(_) if ends_inside_a_string(&json) => {}
                Stmt::EmitExpr(_) => json.push_str(value),
                _ => return None,
            }
        }
        serde_json::from_str::<IgnoredAny>(&json).err()
    };
    // The text is malformed only if it fails with each stand-in for `{{ … }}`: a string (valid as a
    // key too), nothing (which is how null prints), and a digit (valid inside a number too).
    filled_with("\"\"").and(filled_with("")).and(filled_with("1"))
}

fn ends_inside_a_string(json: &str) -> bool {
    json.replace("\\\\", "").replace("\\\"", "").matches('"').count() % 2 == 1
}

/// The arguments for a trial run of a filter: null, then its own arguments if all are constants.
fn constants(before: &[&Instruction<'_>], count: Option<u16>) -> Option<Vec<Value>> {
    let arguments = &before[before.len().checked_sub(usize::from(count?).checked_sub(1)?)?..];
    let constant = |instruction: &&Instruction<'_>| match instruction {
        LoadConst(value) => Some(value.clone()),
        _ => None,
    };
    [Some(Value::from(()))].into_iter().chain(arguments.iter().map(constant)).collect()
}

/// Tries a filter or test once. Describes the error if any other value would cause it too.
fn trial(
    name: &str,
    arguments: Option<Vec<Value>>,
    apply: impl Fn(&[Value]) -> Option<Error>,
) -> Option<String> {
    let error = apply(arguments.as_deref().unwrap_or_default())?;
    match error.kind() {
        kind @ (ErrorKind::UnknownFilter | ErrorKind::UnknownTest) => {
            // A filter such as `map` names another in its arguments.
            let is_own = apply(&[]).is_some_and(|error| error.kind() == kind);
            Some(format!("{kind} {}{name:?}", if is_own { "" } else { "in " }))
        }
        _ if arguments.is_none() => None,
        kind @ (ErrorKind::TooManyArguments | ErrorKind::MissingArgument) => {
            Some(format!("{name}: {}", error.detail().map_or(kind.to_string(), str::to_owned)))
        }
        _ if error.source().is_some_and(|source| source.is::<BadArgument>()) => {
            error.detail().map(str::to_owned)
        }
        _ => None,
    }
}
