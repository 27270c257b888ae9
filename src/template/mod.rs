//! Jinja templates and conditions over an event.
//!
//! minijinja knows integers and floats, so by itself it would print `19.90` as `19.9`, round a long
//! number, and hold that null is less than 5. It also has no limit on memory. So we keep decimals
//! as exact objects ([`number`]), and [`rewrite`] the compiled template so that each operator and
//! filter calls a version that is exact and stays within the size limits of [`budget`].
//!
//! Whatever an event holds, a template gives a result or a rejection, in bounded time and memory.

mod added_filters;
mod budget;
mod cell;
mod check;
mod context;
mod document;
mod errors;
mod filters;
mod lookups;
mod measure;
mod number;
mod operators;
mod partial;
mod print;
mod printf;
mod rewrite;
mod unchanged;
mod uses;

use std::error::Error as _;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Vm};
use minijinja::value::Rest;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value};
use serde::de::IgnoredAny;

use crate::error::{Error, Kind, Result};
use crate::format::json;
use crate::source::lookup::Argument;
pub use budget::HEADROOM;
pub use context::Context;
use context::NamedValues;
use errors::{describe, rejection};
pub use lookups::Lookups;
use unchanged::TemplateRun;
pub use unchanged::Unchanged;
use uses::Members;
pub use uses::Uses;

/// A lookup counts as reading this many bytes, which allows some 16,000 lookups for an event.
const COST_OF_A_LOOKUP: usize = 32 << 10;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment.set_formatter(print::emit);
    // No loop over a user's data may hold up the stream for long.
    environment.set_fuel(Some(10_000_000));
    operators::install(&mut environment);
    filters::install(&mut environment);
    added_filters::install(&mut environment);
    rewrite::install(&mut environment);
    environment
});

/// What a template is rendered for. A digest is a count and a summary of many events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TemplateSubject {
    #[default]
    Event,
    /// The new or the old row of an event, for `--rows`.
    Row,
    Transaction,
    Digest,
}

impl TemplateSubject {
    fn has(self, variable: &str) -> bool {
        let variables = match self {
            TemplateSubject::Event => json::FIELDS,
            TemplateSubject::Row => "row schema table",
            TemplateSubject::Transaction => "events count id lsn xid committed_at",
            TemplateSubject::Digest => "count summary",
        };
        variables.split(' ').any(|known| known == variable)
    }

    fn unknown_variable(self, setting: &str, variable: &str) -> Error {
        let (noun, fix) = match self {
            TemplateSubject::Event if TemplateSubject::Transaction.has(variable) => (
                "event",
                format!("A column is after.{variable}, and --per transaction gives {variable}"),
            ),
            TemplateSubject::Event => {
                ("event", format!("A column is after.{variable}, and a text is '{variable}'"))
            }
            TemplateSubject::Row => {
                ("row", "It sees row, schema and table: a column is row.NAME".into())
            }
            TemplateSubject::Transaction => (
                "transaction",
                "A transaction's events are in events, as in events[0].after".into(),
            ),
            TemplateSubject::Digest => ("digest", "A digest has count and summary".into()),
        };
        Error::usage(format!("{setting} uses {variable}, which no {noun} has")).fix(fix)
    }
}

/// The variables and functions that a template may use.
#[derive(Clone, Default)]
pub struct Scope {
    pub subject: TemplateSubject,
    pub lookups: Option<Arc<dyn Lookups>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TemplateKind {
    Text,
    Json,
    Condition,
}

impl Scope {
    /// Compiles text with `{{ … }}` in it. A template is compiled once, and is never freed.
    pub fn text(&self, name: &'static str, source: &str) -> Result<Template> {
        self.compile(name, source, TemplateKind::Text)
    }

    /// Compiles a template that must give JSON. Inserted values are escaped as inside a string.
    pub fn json(&self, name: &'static str, source: &str) -> Result<Template> {
        self.compile(name, source, TemplateKind::Json)
    }

    /// Compiles a bare expression, which may also stand in `{{ … }}`.
    pub fn condition(&self, name: &'static str, source: &str) -> Result<Template> {
        let bare = source.trim().strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        self.compile(name, bare.unwrap_or(source), TemplateKind::Condition)
    }

    /// Whether templates already use this name, so that `--lookup` may not define it.
    pub fn reserves(name: &str) -> bool {
        use TemplateSubject::*;
        [Event, Transaction, Digest].iter().any(|subject| subject.has(name))
            || check::defines(&[], name)
            || ENVIRONMENT.empty_state().lookup(name).is_some()
    }

    fn compile(&self, name: &'static str, source: &str, kind: TemplateKind) -> Result<Template> {
        let mut instructions =
            generate(name, source, kind).map_err(|error| invalid(name, &describe(&error)))?;
        let code: Vec<_> = (0..).map_while(|index| instructions.get(index)).collect();
        let is_lookup = |name: &str| self.lookups.as_ref().is_some_and(|it| it.has(name));
        if let Some(fault) = check::find_fault(&code, &ENVIRONMENT, is_lookup) {
            return Err(invalid(name, &fault));
        }
        let uses = Uses::of(&code);
        let is_known =
            |name: &str| name == "null" || self.subject.has(name) || check::defines(&code, name);
        if let Some(unknown) = uses.variables.keys().find(|variable| !is_known(variable)) {
            // A condition on an unknown name never holds, and would drop every event in silence.
            match self.subject.unknown_variable(name, unknown) {
                error if kind == TemplateKind::Condition => return Err(error),
                error => log::warn!("{error}"),
            }
        }
        let calls = code.iter().filter_map(|instruction| match instruction {
            Instruction::CallFunction(name, count) if is_lookup(name) => Some((*name, *count)),
            _ => None,
        });
        let calls = calls.collect();
        rewrite::redirect(&mut instructions);
        let malformed =
            (kind == TemplateKind::Json).then(|| check::find_malformed_json(source)).flatten();
        let lookups = self.lookups.clone();
        let misses = Arc::default();
        Ok(Template { name, kind, instructions, uses, calls, lookups, misses, malformed })
    }
}

pub struct Template {
    /// The setting that the template came from, such as `--message`.
    pub name: &'static str,
    kind: TemplateKind,
    instructions: Instructions<'static>,
    pub uses: Uses,
    /// Each call of a lookup, with its number of arguments unless they are spread from a list.
    pub calls: Vec<(&'static str, Option<u16>)>,
    lookups: Option<Arc<dyn Lookups>>,
    /// How often the template has asked for an unchanged TOAST value that the source no longer had.
    misses: Arc<AtomicU64>,
    /// For a JSON template, the fault in its own text that no inserted value can repair.
    malformed: Option<serde_json::Error>,
}

impl Template {
    pub fn is_constant(&self) -> bool {
        self.uses.variables.is_empty() && self.calls.is_empty()
    }

    /// The template's output, if that is the same for every event.
    pub fn constant(&self) -> Option<String> {
        self.is_constant().then(|| self.render(&Context::from_json("{}")).ok())?
    }

    /// Refuses a template that would fail on every event: a constant template (no variable, call or
    /// loop) that fails to render, or a JSON template whose own text is malformed.
    pub fn check(&self) -> Result<()> {
        let code: Vec<_> = (0..).map_while(|index| self.instructions.get(index)).collect();
        let loops_or_calls = |step: &&Instruction| {
            matches!(step, Instruction::PushLoop(_) | Instruction::CallFunction(..))
        };
        let is_plain = self.is_constant() && !code.iter().any(loops_or_calls);
        let outcome = match &self.malformed {
            Some(error) => Err(self.not_json(error)),
            None if is_plain => self.render(&Context::from_json("{}")).map(drop),
            None => Ok(()),
        };
        outcome
            .map_err(|error| if error.is_shortage() { error } else { error.with_kind(Kind::Usage) })
    }

    pub fn render(&self, context: &Context<'_>) -> Result<String> {
        let text = self.evaluate(context)?.0;
        if self.kind == TemplateKind::Json
            && let Err(error) = serde_json::from_str::<IgnoredAny>(&text)
        {
            return Err(self.not_json(&error));
        }
        Ok(text)
    }

    fn not_json(&self, error: &serde_json::Error) -> Error {
        Error::rejected(format!("{} does not give JSON: {error}", self.name))
            .fix("Put a text in quotes, as \"{{ after.name }}\", and all else through | tojson")
    }

    pub fn holds(&self, context: &Context<'_>) -> Result<bool> {
        Ok(self.evaluate(context)?.1.is_some_and(|value| value.is_true()))
    }

    fn evaluate(&self, context: &Context<'_>) -> Result<(String, Option<Value>)> {
        budget::reset(context.size());
        let escape =
            if self.kind == TemplateKind::Json { print::JSON_STRING } else { AutoEscape::None };
        let mut text = String::new();
        let out = &mut machinery::make_string_output(&mut text);
        let blocks = Default::default();
        let source = self.lookups.as_ref().filter(|_| context.lacks_values());
        let run = source.map(|source| TemplateRun {
            setting: self.name,
            source: source.clone(),
            misses: self.misses.clone(),
            largest_row: 0.into(),
            failure: Default::default(),
        });
        let run = run.map(Arc::new);
        let root = self.root(context, run.as_ref());
        let outcome = Vm::new(&ENVIRONMENT).eval(&self.instructions, root, &blocks, out, escape);
        if let Some(failure) = run.as_ref().and_then(|run| run.failure.get()) {
            return Err(failure.clone());
        }
        match outcome {
            Ok((value, _)) => Ok((text, value)),
            // Our own errors keep their kind: an unreachable source is no fault of this event.
            Err(error) => Err(match error.source().and_then(|it| it.downcast_ref::<Error>()) {
                Some(ours) => ours.clone(),
                None => rejection(self.name, &error),
            }),
        }
    }

    fn root(&self, context: &Context<'_>, run: Option<&Arc<TemplateRun>>) -> Value {
        let variable = |(name, members): (&&'static str, &Members)| {
            Some((*name, context.variable(name, members, run)?))
        };
        let mut named: Vec<_> = self.uses.variables.iter().filter_map(variable).collect();
        for ((name, _), lookups) in self.calls.iter().zip(self.lookups.iter().cycle()) {
            let xid = context.variable("xid", &None, None).and_then(|xid| xid.try_into().ok());
            named.push((name, as_function(lookups.clone(), name, xid)));
        }
        Value::from_object(NamedValues(named))
    }
}

fn generate(
    name: &'static str,
    source: &str,
    kind: TemplateKind,
) -> budget::Result<Instructions<'static>> {
    let source = &*rewrite::prepare_source(source, kind == TemplateKind::Condition).leak();
    let mut generator = CodeGenerator::new(name, source);
    if kind == TemplateKind::Condition {
        generator.compile_expr(&machinery::parse_expr(source)?);
    } else {
        let tree = machinery::parse(source, name, Default::default(), Default::default())?;
        generator.compile_stmt(&tree);
    }
    let (instructions, _blocks) = generator.finish();
    Ok(instructions)
}

fn as_function(lookups: Arc<dyn Lookups>, name: &'static str, xid: Option<u32>) -> Value {
    let argument = |value: &Value| -> budget::Result<_> {
        measure::read_value(value)?;
        Ok(match print::to_text(value)?.into_owned() {
            _ if print::is_missing(value) => Argument::Null,
            text if value.as_object().is_none() || number::is_number(value) => Argument::Text(text),
            json => Argument::Json(json),
        })
    };
    Value::from_function(move |values: Rest<Value>| -> budget::Result<Value> {
        budget::read(COST_OF_A_LOOKUP)?;
        let arguments = values.iter().map(argument).collect::<budget::Result<_>>()?;
        let row = lookups.call(name, arguments, xid);
        let row = row.map_err(|error| budget::failure("a lookup failed").with_source(error))?;
        budget::build(row.as_ref().map_or(0, String::len))?;
        Ok(row.map(document::parse).into())
    })
}

fn invalid(name: &str, cause: &str) -> Error {
    Error::usage(format!("{name} is not valid Jinja: {cause}"))
        .fix("A template looks like '{{ after.buyer }} paid', a condition like 'after.stock < 5'")
}
