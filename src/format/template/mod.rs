//! Jinja templates and conditions over an event.
//!
//! minijinja knows integers and floats, so by itself it would print `19.90` as `19.9`, round a long
//! number, and hold that null is less than 5. We keep decimals as exact objects ([`data`]) and
//! point each operator of the compiled template at our own version of it ([`operators`]).

mod data;
mod operators;

use std::sync::LazyLock;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Vm};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use super::json::{self, Encoder};
use crate::error::{Error, Result};
use crate::model::Event;

/// An event, as templates see it.
pub struct Context(Value);

impl Context {
    pub fn of(event: &Event<'_>) -> Self {
        let mut json = Vec::new();
        Encoder::default().write(event, &mut json);
        Context::from_json(&String::from_utf8_lossy(&json))
    }

    pub fn from_json(json: &str) -> Self {
        Context(data::from_json(json, 0))
    }
}

pub struct Template {
    /// The setting that it came from, such as `--message`.
    name: &'static str,
    instructions: Instructions<'static>,
}

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&data::to_text(value))?));
    // No loop over a user's data may hold up the stream for long.
    environment.set_fuel(Some(10_000_000));
    operators::install(&mut environment);
    environment
});

impl Template {
    /// Compiles text with `{{ … }}` in it. Templates are compiled once and live for the whole run.
    pub fn text(name: &'static str, source: &str) -> Result<Self> {
        let source = &*source.to_owned().leak();
        let mut generator = CodeGenerator::new(name, source);
        let tree = machinery::parse(source, name, Default::default(), Default::default());
        generator.compile_stmt(&tree.map_err(|error| invalid(name, &describe(&error)))?);
        let template = Template::finish(name, generator)?;
        template.check_names().unwrap_or_else(|error| log::warn!("{error}"));
        Ok(template)
    }

    /// Compiles a bare expression, which may also stand in `{{ … }}`.
    pub fn condition(name: &'static str, source: &str) -> Result<Self> {
        let bare = source.trim().strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        let source = &*bare.unwrap_or(source).to_owned().leak();
        let mut generator = CodeGenerator::new(name, source);
        let tree = machinery::parse_expr(source);
        generator.compile_expr(&tree.map_err(|error| invalid(name, &describe(&error)))?);
        let template = Template::finish(name, generator)?;
        // A condition on an unknown name never holds, and would drop every event in silence.
        template.check_names().map(|()| template)
    }

    fn finish(name: &'static str, generator: CodeGenerator<'static>) -> Result<Self> {
        let (mut instructions, _blocks) = generator.finish();
        let state = ENVIRONMENT.empty_state();
        for instruction in (0..).map_while(|index| instructions.get(index)) {
            // Without this, a misspelt filter would be found only by the first event to reach it.
            let (used, trial) = match instruction {
                Instruction::ApplyFilter(used, ..) => (used, state.apply_filter(used, &[]).err()),
                Instruction::PerformTest(used, ..) => (used, state.perform_test(used, &[]).err()),
                _ => continue,
            };
            if let Some(kind @ (ErrorKind::UnknownFilter | ErrorKind::UnknownTest)) =
                trial.map(|e| e.kind())
            {
                return Err(invalid(name, &format!("{kind} {used:?}")));
            }
        }
        operators::redirect(&mut instructions);
        Ok(Template { name, instructions })
    }

    fn check_names(&self) -> Result<()> {
        let all = || (0..).map_while(|index| self.instructions.get(index));
        let is_known = |name: &str| {
            json::FIELDS.split(' ').chain(["null", "loop", "caller"]).any(|known| known == name)
                || all().any(|it| matches!(it, Instruction::StoreLocal(local) if *local == name))
        };
        all().try_for_each(|instruction| match instruction {
            Instruction::Lookup(name) if !is_known(name) => {
                Err(Error::usage(format!("{} uses {name}, which no event has", self.name))
                    .fix(format!("A column is after.{name}, and a text is '{name}'")))
            }
            _ => Ok(()),
        })
    }

    pub fn render(&self, context: &Context) -> Result<String> {
        Ok(self.evaluate(context)?.0)
    }

    pub fn holds(&self, context: &Context) -> Result<bool> {
        Ok(self.evaluate(context)?.1.is_some_and(|value| value.is_true()))
    }

    fn evaluate(&self, context: &Context) -> Result<(String, Option<Value>)> {
        let (mut text, blocks) = (String::new(), Default::default());
        let out = &mut machinery::make_string_output(&mut text);
        let vm = Vm::new(&ENVIRONMENT);
        match vm.eval(&self.instructions, context.0.clone(), &blocks, out, AutoEscape::None) {
            Ok((value, _)) => Ok((text, value)),
            Err(error) => {
                Err(Error::rejected(format!("{} failed: {}", self.name, describe(&error))))
            }
        }
    }
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or(error.kind().to_string(), |detail| format!("{}: {detail}", error.kind()))
}

fn invalid(name: &str, cause: &str) -> Error {
    Error::usage(format!("{name} is not valid Jinja: {cause}"))
        .fix("A template looks like '{{ after.buyer }} paid', a condition like 'after.stock < 5'")
}
