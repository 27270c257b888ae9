//! `verify`: says of each table whether the copy equals the source, and with `--repair`, makes it so.

use std::process::ExitCode;
use std::time::Duration;

use super::asking::Asker;
use super::guards;
use super::report::{exit_code, say};
use crate::config::Settings;
use crate::copy::{PgCopy, Survey};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::Comparison;
use crate::model::table::Name;
use crate::pipeline::StreamOptions;
use crate::runtime::retry::Retry;
use crate::runtime::shutdown;
use crate::runtime::units::count;
use crate::source::publication;
use crate::source::published::Published;
use crate::state::requests::{Answer, Ask, Verified, VerifyOrder};

pub struct Flags<'a> {
    pub route: Option<&'a str>,
    pub tables: Vec<String>,
    pub repair: bool,
    pub yes: bool,
}

pub fn run(settings: &Settings, flags: &Flags<'_>) -> Result<ExitCode> {
    let config = settings.config(true)?;
    let no_copy = Error::usage("verify compares a Postgres copy with its source")
        .fix("Name the copy with --sink postgres://…");
    let (route, copy) = guards::chosen_copy(&config, flags.route)?.ok_or(no_copy)?;
    let stream = &config.stream;
    let mut asker = Asker::new(settings, &config, "verify", &route.name)?;
    let mut order = retry(stream.retry_for, || order(stream, copy, flags))?;
    if flags.repair {
        order.takes_over = survey(stream, copy, |survey| survey.tables_to_take_over(&order))?;
        if !order.takes_over.is_empty() && !flags.yes {
            return Err(refuse_to_take_over(stream, copy, order)?);
        }
    }
    let verified = ask(&mut asker, &order);
    // Another table's load may last for hours, and the next `run` goes on with it.
    let ended = asker.finish(stream.source.stall_limit());
    let verified = match verified {
        Err(error) if error.kind() == Kind::Rejected && !flags.repair => {
            let tables = survey(stream, copy, |survey| survey.compare(&order))?;
            print(&Verified { tables, repaired: Vec::new() }, settings, flags);
            say(
                "The stream has stopped, so rows that have changed at the source since count as different.",
            );
            return Err(error);
        }
        verified => verified?,
    };
    print(&verified, settings, flags);
    ended?;
    let sql = &mut stream.source.sql()?;
    let published = Published::read(sql, &stream.source.publication)?;
    if flags.tables.is_empty() {
        published.check_all_arrive(sql, &stream.folder).into_iter().collect::<Result<()>>()?;
    }
    Ok(exit_code(verified.tables.iter().all(Comparison::is_equal)))
}

pub fn ask(asker: &mut Asker<'_>, order: &VerifyOrder) -> Result<Verified> {
    let request = asker.post(Ask::Verify(order.clone()))?;
    let Answer::Verified(verified) = asker.await_answer(&request, shutdown::check)? else {
        return Err(Error::fatal("the running process has answered another question"));
    };
    match order.tables.iter().find(|name| verified.tables.iter().all(|it| it.name != **name)) {
        Some(name) => Err(Error::temporary(format!("{name} was renamed or dropped meanwhile"))),
        None => Ok(verified),
    }
}

fn order(stream: &StreamOptions, copy: &PgCopy, flags: &Flags<'_>) -> Result<VerifyOrder> {
    let sql = &mut stream.source.sql()?;
    let except = copy.verify.except.clone();
    if flags.tables.is_empty() && except.is_empty() {
        return Ok(VerifyOrder { repair: flags.repair, ..VerifyOrder::default() });
    }
    let published = publication::tables(sql, &stream.source.publication)?;
    for exception in &except {
        let names = published.iter().flat_map(|table| {
            let columns = table.columns.iter().map(|column| Some(column.name.as_str()));
            columns.chain([None]).map(|column| (&table.name, column))
        });
        if !names.into_iter().any(|(table, column)| exception.names(table, column)) {
            log::warn!("--verify-except {exception} names no published table or column");
        }
    }
    let tables = publication::resolve_published(sql, &published, &flags.tables)?;
    Ok(VerifyOrder { tables, except, repair: flags.repair, takes_over: Vec::new() })
}

/// Also tries again after a migration has got in the way.
pub fn retry<T>(retry_for: Option<Duration>, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let temporary =
        |it: Error| if it.kind() == Kind::Busy { it.with_kind(Kind::Temporary) } else { it };
    Retry::new(retry_for).run(|| attempt().map_err(temporary))
}

fn survey<T>(
    stream: &StreamOptions,
    copy: &PgCopy,
    work: impl Fn(&mut Survey) -> Result<T>,
) -> Result<T> {
    retry(stream.retry_for, || work(&mut copy.survey(&stream.source, &stream.folder)?))
}

/// Prints what `--yes` would do, and gives the error that asks for it.
fn refuse_to_take_over(stream: &StreamOptions, copy: &PgCopy, order: VerifyOrder) -> Result<Error> {
    let order =
        VerifyOrder { tables: order.takes_over, except: order.except, ..VerifyOrder::default() };
    for table in survey(stream, copy, |survey| survey.compare(&order))? {
        let rows = count(table.copy_rows, "row");
        say(format!("{} holds {rows}. Taking it over means {}", table.name, table.writes()));
        for column in &table.lacking {
            say(format!(
                "  It lacks the column {column}, which would be added and filled in every row"
            ));
        }
    }
    let names = Vec::from_iter(order.tables.iter().take(3).map(Name::to_string)).join(", ");
    let more = if order.tables.len() > 3 { " and others" } else { "" };
    Ok(Error::usage(format!(
        "walstep did not load the rows of {names}{more}, so nothing was written"
    ))
    .fix("To make them equal to the source's, add --yes"))
}

fn print(Verified { tables, repaired }: &Verified, settings: &Settings, flags: &Flags<'_>) {
    for table in repaired {
        say(format!("{} was repaired: {}", table.name, table.writes()));
    }
    let (equal, differing): (Vec<_>, Vec<_>) = tables.iter().partition(|table| table.is_equal());
    for table in &differing {
        describe(table).into_iter().for_each(say);
        if flags.repair {
            say(
                "  It differs even after its repair. If a column's type or a trigger in the copy is meant \
                 to make it so, add --verify-except TABLE.COLUMN",
            );
        } else {
            advise(table, settings, flags.route).into_iter().for_each(say);
        }
    }
    let rows = count(equal.iter().map(|table| table.source_rows).sum(), "row");
    say(format!(
        "{} equal ({rows}), {} different",
        count(equal.len() as u64, "table"),
        differing.len()
    ));
}

/// The lines that say how a table differs.
pub fn describe(table: &Comparison) -> Vec<String> {
    let Comparison { name, source_rows, copy_rows, .. } = table;
    let mut lines = vec![format!(
        "{name} differs: {} in the source, {copy_rows} in the copy",
        count(*source_rows, "row")
    )];
    let kinds = [
        (&table.missing, "missing from the copy"),
        (&table.extra, "only in the copy"),
        (&table.changed, "with other values"),
    ];
    for (rows, kind) in kinds.into_iter().filter(|(rows, _)| rows.count > 0) {
        let more = if rows.count > rows.examples.len() as u64 { ", …" } else { "" };
        lines.push(format!(
            "  {} {kind}: ({}) = ({}){more}",
            count(rows.count, "row"),
            table.key.join(", "),
            rows.examples.join("), (")
        ));
    }
    for column in &table.lacking {
        lines.push(format!("  the copy lacks the column {column}"));
    }
    lines
}

/// The lines that say how to repair a table. `route` is the value of any `--route`.
pub fn advise(table: &Comparison, settings: &Settings, route: Option<&str>) -> Vec<String> {
    let route = route.map(|route| format!(" --route {route}")).unwrap_or_default();
    let command = format!("  to repair it: {}{route}", table.name.repair_command());
    [command]
        .into_iter()
        .chain(settings.reminder().map(|reminder| format!("  {reminder}.")))
        .collect()
}
