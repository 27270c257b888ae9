//! `verify`: says of each table whether the copy equals the source, and how to repair it.

use std::process::ExitCode;

use super::{delivery, exit_code, run, say};
use crate::config::values::Settings;
use crate::copy::verify::Comparison;
use crate::error::{Error, Kind, Result};
use crate::pipeline::Goal;
use crate::sink::SinkKind;
use crate::units::count;

pub fn run(settings: &Settings) -> Result<ExitCode> {
    if delivery::sink_kind(settings)? != SinkKind::Copy {
        return Err(Error::usage("verify compares a Postgres copy with its source")
            .fix("Name the copy with --sink postgres://…"));
    }
    let comparisons = match run::interrupt_for(settings, "verify", &Goal::Verify) {
        // Exit 0 would say that the tables are equal.
        Err(error) if error.kind() == Kind::Stopped => return Ok(Kind::GaveUp.exit_code().into()),
        outcome => outcome?,
    };
    let differing: Vec<_> = comparisons.iter().filter(|table| !table.equal).collect();
    differing.iter().for_each(|table| report(table, settings));
    let rows = comparisons.iter().filter(|table| table.equal).map(|table| table.source_rows).sum();
    let equal = count((comparisons.len() - differing.len()) as u64, "table");
    say(format!("{equal} equal ({}), {} different", count(rows, "row"), differing.len()));
    Ok(exit_code(differing.is_empty()))
}

fn report(table: &Comparison, settings: &Settings) {
    let Comparison { name, source_rows, copy_rows, .. } = table;
    say(format!(
        "{name} differs: {} in the source, {copy_rows} in the copy",
        count(*source_rows, "row")
    ));
    let kinds = [
        (&table.missing, "missing from the copy"),
        (&table.extra, "only in the copy"),
        (&table.changed, "with other values"),
    ];
    for (rows, kind) in kinds.into_iter().filter(|(rows, _)| rows.count > 0) {
        let bound = if table.exhaustive { "" } else { "at least " };
        let more = if rows.count > rows.examples.len() as u64 { ", …" } else { "" };
        say(format!(
            "  {bound}{} {kind}: ({}) = ({}){more}",
            count(rows.count, "row"),
            table.key.join(", "),
            rows.examples.join("), (")
        ));
    }
    say(format!("  to repair it: walstep snapshot {}", name.flag()));
    settings.reminder().into_iter().for_each(|reminder| say(format!("  {reminder}.")));
}
