//! What stops a copy until a person has acted, each with what to type.

use std::collections::HashSet;

use super::PlanInput;
use crate::copy::record::parse_stream_name;
use crate::copy::table::TargetTable;
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::quote::{identifier, shell_word};

pub fn check_source(input: &PlanInput<'_>) -> Result<()> {
    if !input.look.all_operations {
        let cause = "the publication leaves out some of insert, update, delete and truncate";
        return Err(Error::fatal(cause).fix(
            "Make the copy from a stream of its own: `walstep init` with another --slot and \
             --publication publishes all four, and refuses a table whose UPDATE and DELETE would \
             then fail",
        ));
    }
    // Each row would go round for ever.
    for table in &input.look.tables {
        let own = table.fed_by.iter().find(|it| input.target.facts.own_streams.contains(*it));
        let Some((_, slot, _)) = own.and_then(|stream| parse_stream_name(stream)) else { continue };
        let name = &table.name;
        return Err(Error::fatal(format!(
            "the source gets {name} from this very database, through its slot {slot}, so the copies \
             would feed each other"
        ))
        .fix(format!(
            "Take {name} out of one of the publications, or end the other stream with `walstep drop`"
        )));
    }
    Ok(())
}

/// `coming` are the types that this plan creates.
pub fn check_target(input: &PlanInput<'_>, coming: &HashSet<String>) -> Result<()> {
    let facts = &input.target.facts;
    // Each of two mirrors would drop what the other has made.
    if let Some((name, entry)) =
        facts.of_another_stream.as_ref().and_then(|it| input.record.tables.get_key_value(it))
    {
        return Err(Error::fatal(format!("{name} is fed by another stream, {}", entry.stream))
            .fix("A mirror needs a database of its own. If that stream is over, drop its tables there"));
    }
    if !facts.missing_grants.is_empty() {
        return Err(Error::fatal("this role may not create its tables")
            .fix(format!("As the database's owner: {}", facts.missing_grants.join(" "))));
    }
    check_triggers(input)?;
    if facts.is_mirror {
        return Ok(());
    }
    if let Some(what) = &facts.not_a_table {
        return Err(
            Error::fatal(format!("{what}, and not a table")).fix("Drop or rename it in the copy")
        );
    }
    input.published().try_for_each(|table| check_partitions(input, &table.name))?;
    check_types(input, coming)
}

/// A statement on a partitioned table reaches its foreign partitions, and so another database.
pub fn check_partitions(input: &PlanInput<'_>, name: &Name) -> Result<()> {
    match input.target.tables.get(name).and_then(|table| table.foreign_partition.as_ref()) {
        Some(detach) => Err(Error::fatal(format!(
            "{name} has a foreign partition, through which walstep would write to another database"
        ))
        .fix(format!("Detach it in the copy: {detach}"))),
        None => Ok(()),
    }
}

/// The source's triggers and cascades have fired already, and their effects are in the stream.
fn check_triggers(input: &PlanInput<'_>) -> Result<()> {
    let PlanInput { look, target, hints, .. } = input;
    let fires = |name: &&Name| target.tables.get(name).is_some_and(|table| table.fires_usually);
    let in_target = || look.tables.iter().map(|table| &table.name).find(fires).map(Name::to_string);
    let with_triggers =
        (!target.facts.replica_role).then(|| in_target().or(look.with_triggers.clone()));
    let Some(name) = with_triggers.flatten() else { return Ok(()) };
    let role = identifier(&hints.role);
    let grant = match target.facts.version {
        150_000.. => format!("GRANT SET ON PARAMETER session_replication_role TO {role};"),
        _ => {
            format!("ALTER ROLE {role} SUPERUSER; (before PostgreSQL 15, no lesser grant will do)")
        }
    };
    Err(Error::fatal(format!(
        "{name} has triggers or foreign keys, which would fire a second time, and this role may \
         not turn them off with session_replication_role"
    ))
    .fix(format!("As a superuser there: {grant}")))
}

fn check_types(input: &PlanInput<'_>, coming: &HashSet<String>) -> Result<()> {
    let PlanInput { record, target, hints, .. } = input;
    let is_missing = |kind: &String| {
        target.facts.missing_types.contains(kind) && !coming.contains(kind.trim_end_matches("[]"))
    };
    for table in input.published().filter(|table| record.following(&table.name).is_none()) {
        let loaded = record.own(&table.name).and_then(|entry| entry.definition.as_deref());
        let mut columns =
            TargetTable::outdated_columns(target.tables.get(&table.name), table, loaded);
        if let Some(column) = columns.find(|column| is_missing(&column.type_name)) {
            let cause =
                format!("it lacks the type {}, which {} needs", column.type_name, table.name);
            return Err(Error::fatal(cause).fix(format!(
                "Create it there, or bring the whole schema over: pg_dump --schema-only --no-owner \
                 --no-privileges --no-publications {} | psql {}",
                shell_word(&hints.source_url),
                shell_word(&hints.target_url),
            )));
        }
    }
    Ok(())
}
