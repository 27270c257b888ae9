//! `cutover`: takes a mirror through its last steps, and prints each as a line of a checklist.

use std::process::ExitCode;

use super::asking::Asker;
use super::report::{exit_code, say};
use super::{guards, run, verify};
use crate::config::Settings;
use crate::copy::cutover::{Cutover, Item, Verdict};
use crate::error::{Error, Result};
use crate::model::comparison::Comparison;
use crate::pipeline::Goal;
use crate::route::config::Target;
use crate::runtime::units::count;
use crate::state::position::Position;
use crate::state::record;
use crate::state::requests::VerifyOrder;

pub fn run(settings: &Settings, route: Option<&str>) -> Result<ExitCode> {
    let config = settings.config(true)?;
    let chosen = guards::chosen_route(&config, route)?;
    let no_mirror = Error::usage("cutover makes a mirror ready to replace its source")
        .fix("Name the mirror with --sink postgres://… and --mirror");
    let Target::Copy(copy) = &chosen.target else { return Err(no_mirror) };
    let mut cutover = copy.cutover(&config.stream.source)?;
    if !cutover.is_a_mirror()? {
        return Err(no_mirror);
    }
    let mirror = cutover.target().to_string();
    if let Some(time) = cutover.recorded()? {
        say(format!("{mirror} has already taken over, at {time}. Nothing was written."));
        let stranded = cutover.has_later_writes()?;
        if stranded {
            say("The source has been written to since, and those changes are not in the mirror.");
        }
        return Ok(exit_code(!stranded));
    }
    // A mistyped `--sink` would consume changes that the real mirror then never gets.
    if record::read::<Position>(&chosen.folder)?.is_some() && !cutover.is_a_copy()? {
        return Err(Error::usage(format!("this stream has gone to another sink, not to {mirror}"))
            .fix("Check --sink and --slot. A new mirror is started by `walstep run`"));
    }
    // Check before taking the lock, so that a cutover which comes too early stops no `run`.
    let mut asker = Asker::new(settings, &config, "cutover", &chosen.name)?;
    let ready = match cutover.open_writes()? {
        Some(writes) => show(&writes),
        None => {
            asker.take_over()?;
            run_steps(&mut cutover, &mut asker, settings, &chosen.name, route)?
        }
    };
    say(if ready {
        format!("The application can move to {mirror}. walstep will not write there again.")
    } else {
        format!("Not ready: {mirror} is still a mirror. Fix each FAIL above, and run this again.")
    });
    Ok(exit_code(ready))
}

/// True if every step passed and the cutover is recorded. `flag` is the value of any `--route`.
fn run_steps(
    cutover: &mut Cutover,
    asker: &mut Asker<'_>,
    settings: &Settings,
    route: &str,
    flag: Option<&str>,
) -> Result<bool> {
    let marks = cutover.marks()?;
    cutover.distrust_fingerprints()?;
    run::start(settings, settings.config(true)?, Some(route), Goal::Serve)?()?;
    let writes = cutover.await_quiet(&marks)?;
    if !show(&writes) {
        return Ok(false);
    }
    let verified = verify::ask(asker, &VerifyOrder::default());
    asker.finish()?;
    let mut ready = show(&rows(&verified?.tables, settings, flag));
    for item in cutover.finish(&marks)? {
        ready &= show(&item);
    }
    let writes = cutover.check_quiet(&marks)?;
    if writes.verdict == Verdict::Bad {
        return Ok(show(&writes));
    }
    if ready {
        cutover.record()?;
    }
    Ok(ready)
}

fn rows(tables: &[Comparison], settings: &Settings, route: Option<&str>) -> Item {
    let differing = tables.iter().filter(|table| !table.is_equal());
    let faults = differing
        .flat_map(|table| {
            [verify::describe(table), verify::advise(table, settings, route)].concat()
        })
        .collect();
    let rows = count(tables.iter().map(|table| table.source_rows).sum(), "row");
    let good = format!("{} equal ({rows})", count(tables.len() as u64, "table"));
    Item::judge("rows", faults, good, "not all tables are equal")
}

/// Prints an item of the checklist. Gives false if the item stands in the cutover's way.
fn show(item: &Item) -> bool {
    let verdict = match item.verdict {
        Verdict::Good => "ok",
        Verdict::Note => "note",
        Verdict::Bad => "FAIL",
    };
    say(format!("{verdict:<6}{:<12}{}", item.topic, item.summary));
    item.details.iter().for_each(|detail| say(format!("      {detail}")));
    item.verdict != Verdict::Bad
}
