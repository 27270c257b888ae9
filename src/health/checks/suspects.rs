//! The check for *suspects*: columns that a route hides as they may hold an excluded one's values.

use crate::content::exclusions::question;
use crate::error::{Error, Result};
use crate::health::check::{Outcomes, failures};
use crate::health::evidence::Evidence;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::route::config::{RouteConfig, Target};
use crate::state::columns::suspects::{Suspect, Suspects};
use crate::state::routes;

/// Reports each suspect until its column is gone, or the route has run with a flag that settles it.
pub fn unanswered(evidence: &mut Evidence<'_>) -> Outcomes {
    let mut errors = Vec::new();
    for route in routes::known(evidence.folder).map_err(|it| errors.push(it)).unwrap_or_default() {
        let found = of_route(evidence, &route).unwrap_or_else(|error| vec![error]);
        errors.extend(found.into_iter().map(|error| match route.as_str() {
            routes::DEFAULT => error,
            _ => error.context(format!("route {route}")),
        }));
    }
    failures(errors)
}

fn of_route(evidence: &mut Evidence<'_>, route: &str) -> Result<Vec<Error>> {
    let mut suspects = Suspects::read(&routes::folder(evidence.folder, route))?;
    // Another check reports a source that does not answer.
    if suspects.all.is_empty() || evidence.sql().is_none() {
        return Ok(Vec::new());
    }
    // `doctor` applies the settings that it was given, which may be newer than the record.
    if let Some(RouteConfig { target, .. }) = evidence.routes.iter().find(|it| it.name == route) {
        let rules = match target {
            Target::Events(events) => &events.references.lookups.rules,
            Target::Copy(copy) => &copy.rules,
        };
        suspects = rules.answer(&suspects)?;
    }
    suspects.all.retain(|suspect| !suspect.is_answered);
    let existing = still_there(evidence.connection()?, &suspects.all)?;
    Ok(existing.iter().map(question).collect())
}

/// Gives the suspects whose columns exist, each once, under its table's current name.
fn still_there(sql: &mut Client, suspects: &[Suspect]) -> Result<Vec<Suspect>> {
    if suspects.is_empty() {
        return Ok(Vec::new());
    }
    let (oids, columns): (Vec<_>, Vec<_>) = suspects.iter().map(|it| (it.oid, &it.column)).unzip();
    let query = include_str!("../../../sql/health/existing_columns.sql");
    let rows: Vec<(usize, Name)> = sql.json_rows(query, &[&oids, &columns])?;
    let renamed = |(index, table)| Some(Suspect { table, ..Suspect::clone(suspects.get(index)?) });
    Ok(rows.into_iter().filter_map(renamed).collect())
}
