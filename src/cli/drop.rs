//! `drop`: removes what `init` and `run` made. The slot is removed before the positions, so that a
//! crash in between can never make the stream repeat itself.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use super::report::say;
use super::{instance, reload};
use crate::config::Settings;
use crate::copy::cutover::await_flush;
use crate::error::{Error, Result, SqlState};
use crate::health::owner;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::route::config::Target;
use crate::runtime::retry::Retry;
use crate::sink::file::EventFileRecord;
use crate::source::followed::Followed;
use crate::source::publication::{self, comment, readers};
use crate::source::{Source, later_writes, slot};
use crate::state::backfill::BackfillCursor;
use crate::state::columns::Columns;
use crate::state::columns::in_force::ExclusionsInForce;
use crate::state::columns::suspects::Suspects;
use crate::state::comparisons::Comparisons;
use crate::state::cutover::{self, Journal};
use crate::state::paths::Paths;
use crate::state::position::Position;
use crate::state::record::{self, Writer};
use crate::state::requests;
use crate::state::selection::Selections;
use crate::state::status::Status;
use crate::state::{health, lock, routes, snapshots};

pub fn run(
    settings: &Settings,
    route: Option<&str>,
    confirmed: bool,
    discards: bool,
) -> Result<ExitCode> {
    let source = settings.source()?;
    let folder = settings.folder()?;
    let mut journals = Journal::all(&folder)?;
    journals.retain(|journal| route.is_none_or(|route| route == journal.route));
    journals.iter().find_map(Journal::unfinished).map_or(Ok(()), Err)?;
    if confirmed && !discards {
        let noted = journals.first().map(|journal| (journal.route.clone(), journal.position));
        if let Some((route, position)) = noted.or_else(|| taken_over(settings, route)) {
            refuse_later_writes(&source, position, &cutover::drop_command(&folder, &route))?;
        }
    }
    if let Some(route) = route {
        return drop_route(settings, &source, &folder, route, confirmed);
    }
    if !confirmed {
        return Err(Error::usage(format!(
            "this removes the slot {} on {}, and with it all undelivered changes",
            source.slot, source.info
        ))
        .fix("To go ahead, add --yes"));
    }
    instance::take_over(&folder, "drop", &source)?;
    Retry::new(settings.retry_for(true)?).run(|| {
        let sql = &mut source.sql()?;
        owner::check_folder(sql, &source, &folder)?;
        if slot::find(sql, &source.slot)?.is_some() {
            let fix = "Stop whatever reads the slot, such as a walstep on another machine";
            slot::remove(sql, &source.slot)
                .map_err(|error| error.fix_if(SqlState::OBJECT_IN_USE, fix))?;
            say(format!("Dropped the slot {}.", source.slot));
        } else {
            say(format!("There is no slot {} on {}.", source.slot, source.info));
        }
        // `routes::known` omits a default route with no position, but its other files may exist.
        let named = routes::known(&folder)?.into_iter().filter(|route| route != routes::DEFAULT);
        named.chain([routes::DEFAULT.to_owned()]).try_for_each(|route| forget(&folder, &route))?;
        record::remove::<Status>(&folder)?;
        record::remove::<Columns>(&folder)?;
        health::remove(&folder)?;
        record::remove::<Followed>(&folder)?;
        record::remove::<Paths>(&folder)?;
        record::remove::<Selections>(&folder)?;
        say(format!("Cleared {}.", folder.display()));
        drop_publication(sql, &source)?;
        Ok(ExitCode::SUCCESS)
    })
}

/// For a cutover that was made from another state folder: a route whose mirror has taken over, and its
/// last position. A copy that cannot be asked does not keep a stream from being dropped.
fn taken_over(settings: &Settings, only: Option<&str>) -> Option<(String, Lsn)> {
    let config = settings.config(true).ok()?;
    config.routes.iter().filter(|it| only.is_none_or(|only| only == it.name)).find_map(|route| {
        let Target::Copy(copy) = &route.target else { return None };
        let (_, position) = copy.taken_over(&config.stream.source.slot).ok()??;
        (position > Lsn(0)).then(|| (route.name.clone(), position))
    })
}

fn refuse_later_writes(source: &Source, position: Lsn, drop: &str) -> Result<()> {
    let sql = &mut source.sql()?;
    sql.set_limit(source.stall_limit())?;
    if let Some(writer) = await_flush(sql, source.timeout)?.first() {
        return Err(Error::fatal(format!("on the old server, {writer}")).fix(format!(
            "End it and run this again, or give its changes up with `{drop} --discard`"
        )));
    }
    later_writes::require_none(sql, source, position, drop)
}

/// A slot cannot be read past the moment at which its publication was dropped, so the publication
/// stays while another slot may need it.
fn drop_publication(sql: &mut Client, source: &Source) -> Result<()> {
    let name = &source.publication;
    let Some(found) = publication::find(sql, name)? else { return Ok(()) };
    let readers = readers::other_slots(sql, &found, &source.slot)?;
    let statement = format!("DROP PUBLICATION {};", quote::identifier(name));
    if found.was_created_for(&source.slot) && readers.is_empty() {
        let fix = format!("As its owner: {statement}");
        sql.execute(&statement)
            .map_err(|error| error.fix_if(SqlState::INSUFFICIENT_PRIVILEGE, fix))?;
        say(format!("Dropped the publication {name}."));
        return Ok(());
    }
    comment::set(sql, &found, &comment::sink_prefix(&source.slot), None);
    if readers.is_empty() {
        comment::set(sql, &found, comment::FOLLOWED, None);
    }
    if found.was_created_for(&source.slot) {
        say(format!(
            "Kept the publication {name}, since the slot {} may be read with it. Once nothing \
             needs it: {statement}",
            readers.join(", ")
        ));
    } else {
        say(format!("Kept the publication {name}, which init did not make for this slot."));
    }
    Ok(())
}

/// Forgets one route, so that the slot keeps no more WAL for it. The route's file or copy stays.
fn drop_route(
    settings: &Settings,
    source: &Source,
    folder: &Path,
    route: &str,
    confirmed: bool,
) -> Result<ExitCode> {
    let known = routes::known(folder)?;
    if !known.iter().any(|name| name == route) {
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Error::usage(format!("this stream has no route {route}; it has {known}"))
            .fix("Check --route, --slot and --state-dir"));
    }
    if !confirmed {
        let cause = format!("the route {route} would never get the changes that it still lacks");
        return Err(Error::usage(cause).fix("To go ahead, add --yes"));
    }
    // A running process can forget the route by a reload, if its config lacks that route alone.
    let is_configured = |name: &str| settings.route_names().any(|it| it == name);
    let holder = lock::holder(folder)?.and_then(|holder| holder.note(folder));
    if let Some(holder) = holder.filter(|it| it.reloads == Some(true))
        && holder.has_config(settings.config_file_id.as_ref())
        && known.iter().all(|name| is_configured(name) == (name != route))
    {
        reload::ask(settings, folder, &holder, Some(route))?;
        say(format!(
            "Dropped the route {route}. Process {} has reloaded its settings.",
            holder.pid
        ));
        return Ok(ExitCode::SUCCESS);
    }
    instance::take_over(folder, "drop", source)?;
    owner::check_folder_if_reachable(source, folder)?;
    forget(folder, route)?;
    if let Ok(Some(mut status)) = record::read::<Status>(folder) {
        status.routes.remove(route);
        status.run_error = None;
        Writer::new(folder).write(&status)?;
    }
    say(format!(
        "Dropped the route {route}. If the config still has it, it starts anew at the slot."
    ));
    Ok(ExitCode::SUCCESS)
}

/// Removes a route's records from the state folder.
pub fn forget(folder: &Path, route: &str) -> Result<()> {
    Journal::forget(folder, route)?;
    requests::backfills(folder, route).iter().try_for_each(|(request, _)| request.remove())?;
    if route == routes::DEFAULT {
        record::remove::<Suspects>(folder)?;
        record::remove::<ExclusionsInForce>(folder)?;
        record::remove::<Comparisons>(folder)?;
        snapshots::forget(folder)?;
        record::remove::<BackfillCursor>(folder)?;
        record::remove::<Position>(folder)?;
        return record::remove::<EventFileRecord>(folder);
    }
    let folder = routes::folder(folder, route);
    fs::remove_dir_all(&folder)
        .map_err(|error| Error::disk(format!("remove {}", folder.display()), &error))
}
