//! Asks the target whether two definitions mean the same.
//!
//! Postgres prints a restored definition in other words than it was given, and each version has its
//! own words. So where two texts differ, the target makes each on an empty stand-in and prints it,
//! in a transaction that is rolled back. That builds no index, and changes no real table.

use super::object::Object;
use super::script;
use super::write::{is_refusal, needs_usual_settings, usual_settings};
use crate::error::{Error, Kind, Result};
use crate::pg::client::Client;

const SCHEMA: &str = "walstep_trial";

/// The kinds of object that hold an expression or a query. Any other prints as it was given.
const REWORDED: [&str; 15] = [
    "CHECK",
    "CONSTRAINT",
    "DEFAULT",
    "FOREIGN TABLE",
    "FUNCTION",
    "GENERATED COLUMN",
    "INDEX",
    "MATERIALIZED VIEW",
    "PARTITION KEY",
    "POLICY",
    "PROCEDURE",
    "RULE",
    "STATISTICS",
    "TRIGGER",
    "VIEW",
];

/// Gives false when in doubt.
pub fn mean_the_same(target: &mut Client, theirs: &Object, ours: &Object) -> Result<bool> {
    let (their_definition, their_rest) = script::split_definition(&theirs.text);
    let (our_definition, our_rest) = script::split_definition(&ours.text);
    if !theirs.is(&REWORDED) || script::unquoted(their_rest) != script::unquoted(our_rest) {
        return Ok(false);
    }
    let Some(printed) = print(target, theirs, their_definition)? else { return Ok(false) };
    Ok(print(target, ours, our_definition)? == Some(printed))
}

/// Gives `None` if the target refuses the definition.
fn print(sql: &mut Client, object: &Object, definition: &str) -> Result<Option<String>> {
    let Some(script) = script::on_a_stand_in(definition, SCHEMA) else { return Ok(None) };
    let script = format!(
        "CREATE SCHEMA {SCHEMA}; SET LOCAL check_function_bodies = off;\n{}\n\
         SET LOCAL search_path TO ''; SET LOCAL TimeZone TO 'UTC';",
        object.under_its_path(&script)
    );
    let mut attempt = |script: &str| {
        let query = include_str!("../../../sql/copy/mirror/trial_definitions.sql");
        sql.rolled_back(|sql| sql.execute(script).and_then(|()| sql.value(query, &[])))
    };
    let printed = match attempt(&script) {
        Err(error) if needs_usual_settings(&error) => attempt(&(usual_settings() + &script)),
        printed => printed,
    };
    match printed {
        Err(error) if is_refusal(&error) && error.kind() == Kind::Temporary => {
            Err(Error::new(Kind::Busy, format!("the {}: {}", object.key, error.cause())))
        }
        Err(error) if is_refusal(&error) => {
            log::debug!("cannot try the {}: {}", object.key, error.cause());
            Ok(None)
        }
        printed => printed,
    }
}
