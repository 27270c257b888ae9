//! Checks of the state folder, and of what its records say about delivery.

use std::path::Path;

use nix::sys::statvfs::{Statvfs, statvfs};

use crate::error::{Error, Result};
use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::{Caller, Evidence};
use crate::pg::quote;
use crate::runtime::{clock, units};
use crate::sink::file::check_writable;
use crate::state::comparisons::{Compared, Comparisons, PutOff};
use crate::state::health::HealthRecord;
use crate::state::position::Position;
use crate::state::record::Record;
use crate::state::snapshots::{self, SnapshotRequest};
use crate::state::status::{Load, Stage, Status};
use crate::state::{lock, record, routes};

/// A `run` that cannot write to the folder cannot record that fault, so `status` tests the folder.
pub fn check_folder(folder: &Path) -> Result<()> {
    const LEAST_FREE_BYTES: u128 = 1 << 20;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let or_move = |fix: &str| format!("{fix}, or choose another folder with --state-dir");
    if !nearest.is_dir() {
        let cause = format!("{} is not a folder", nearest.display());
        return Err(Error::fatal(cause).fix(or_move("Move that file away")));
    }
    let mut paths = vec![nearest.to_owned()];
    paths.extend([lock::FILE, Status::FILE, HealthRecord::FILE].map(|name| folder.join(name)));
    for route in routes::known(folder)? {
        let folder = routes::folder(folder, &route);
        paths.extend([folder.join(Position::FILE), folder]);
    }
    for path in paths.iter().filter(|path| path.exists()) {
        check_writable(path).map_err(|error| error.fix(or_move("Let this user write there")))?;
    }
    let free =
        |disk: Statvfs| u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
    if statvfs(nearest).is_ok_and(|disk| free(disk) < LEAST_FREE_BYTES) {
        let cause = format!("the disk of {} is full", folder.display());
        return Err(Error::fatal(cause).fix("Free some space there"));
    }
    Ok(())
}

/// Checks that the lock and each route's position can be read.
pub fn readable(evidence: &mut Evidence<'_>) -> Outcomes {
    let folder = evidence.folder;
    let lock = match evidence.caller {
        Caller::Status => evidence.holder.clone().err(),
        // An unreadable lock cannot be written either, which `check_folder` reports.
        Caller::Doctor => None,
        // `run` has read both, and a second read could overlap its own writes.
        Caller::Run => return None,
    };
    let damage = |name: String| record::read::<Position>(&routes::folder(folder, &name)).err();
    let of_routes = routes::known(folder)
        .map_or_else(|error| vec![error], |known| known.into_iter().filter_map(damage).collect());
    failures(lock.into_iter().chain(of_routes))
}

/// Reports a stream that is failing or stopped. `doctor` asks only whether the stream could run.
pub fn delivery(evidence: &mut Evidence<'_>) -> Outcomes {
    let Evidence { caller, status, .. } = &*evidence;
    let errors = status.errors();
    match (evidence.is_running(), status.last_error()) {
        _ if *caller == Caller::Doctor || evidence.has_ended() => None,
        (true, _) => failures(errors.map(|error| error.context("Delivery is failing"))),
        (false, Some(_)) => {
            failures(errors.map(|error| error.context("walstep is not running. Its last error")))
        }
        (false, None) if status.completed => None,
        (false, None) => {
            failures([Error::fatal("walstep is not running").fix("Start it with `walstep run`")])
        }
    }
}

/// Reports the recorded errors, since some faults show only in a delivery, such as a refused row.
pub fn last_errors(evidence: &mut Evidence<'_>) -> Outcomes {
    let fix = "If the cause of this error remains, fix it. Then start `walstep run` again";
    failures(evidence.status.errors().map(|error| error.fix(fix)))
}

/// Reports a copy's failing table loads. Other tables go on meanwhile, so no route shows the error.
pub fn loads(evidence: &mut Evidence<'_>) -> Outcomes {
    let failure = |load: &Load| {
        let work = if load.stage == Stage::Searching { "search" } else { "load" };
        let cause = format!("the {work} of {} is being tried again", load.table);
        Some(Error::temporary(cause).quoting(load.error.as_deref()?))
    };
    failures(evidence.status.loads.iter().filter(|_| evidence.is_running()).filter_map(failure))
}

/// Reports the source's schema objects that a mirror cannot reproduce.
pub fn unfollowed_objects(evidence: &mut Evidence<'_>) -> Outcomes {
    failures(evidence.status.unfollowed.values().map(Error::fatal))
}

/// Reports the tables of a copy that differ from their source's, and a check that is long overdue.
pub fn comparisons(evidence: &mut Evidence<'_>) -> Outcomes {
    let mut errors = Vec::new();
    let replaced = Vec::from_iter(evidence.taken_over().into_iter().map(|journal| journal.route));
    for route in
        routes::known(evidence.folder).ok()?.into_iter().filter(|it| !replaced.contains(it))
    {
        match Comparisons::read(&routes::folder(evidence.folder, &route)) {
            Ok(record) => {
                errors.extend(differences(&route, &record).into_iter().chain(overdue(record)))
            }
            Err(error) => errors.push(error),
        }
    }
    failures(errors)
}

fn differences(route: &str, record: &Comparisons) -> Option<Error> {
    let mut differing = record.tables.iter().filter(|table| table.differing_rows > 0);
    let Compared { name, differing_rows, .. } = differing.next()?;
    let (others, table) = match differing.count() as u64 {
        0 => (String::new(), format!(" {}", name.flag())),
        more => {
            (format!(", and so does that of {}", units::count(more, "other table")), String::new())
        }
    };
    let rows = units::count(*differing_rows, "row");
    Some(Error::fatal(format!("the copy of {name} differs from its source in at least {rows}{others}")).fix(format!(
        "If the source is right, run `walstep verify --repair{table}{}`. If the difference is meant, \
         add --verify-except",
        routes::flag(route)
    )))
}

fn overdue(record: Comparisons) -> Option<Error> {
    let PutOff { since, cause, .. } = record.put_off.filter(|it| it.overdue_at < clock::now())?;
    let lasted = units::duration(clock::since(since));
    Some(
        Error::fatal(format!(
            "the background check of the copy has been put off for {lasted}: {cause}"
        ))
        .fix("Fix that, or do without the check with --verify-every off"),
    )
}

pub fn unfinished_snapshots(evidence: &mut Evidence<'_>) -> Outcomes {
    let mut errors = Vec::new();
    for route in routes::known(evidence.folder).map_err(|it| errors.push(it)).unwrap_or_default() {
        if evidence.snapshot_route.as_ref() == Some(&route) {
            continue;
        }
        match snapshots::unfinished(&routes::folder(evidence.folder, &route)) {
            Ok(requests) => errors.extend(requests.into_iter().map(|mut request| {
                let published = evidence.published();
                let members = published.iter().flat_map(|published| &published.members);
                request
                    .follow_renames(&Vec::from_iter(members.map(|it| (it.oid, it.name.clone()))));
                unfinished(&route, &request)
            })),
            Err(error) => errors.push(error),
        }
    }
    failures(errors)
}

/// `--where` may hold values of a row, so the redacted error leaves the command out.
fn unfinished(route: &str, SnapshotRequest { tables, condition, .. }: &SnapshotRequest) -> Error {
    const CAUSE: &str = "a snapshot was not finished, so its receiver lacks rows";
    let route = routes::flag(route);
    let tables: String = tables.iter().map(|table| format!(" {}", table.flag())).collect();
    let condition = condition.as_deref().map(|sql| format!(" --where={}", quote::shell_word(sql)));
    let command = format!("walstep snapshot{route}{tables}{}", condition.unwrap_or_default());
    Error::fatal(format!("{CAUSE}. `{command}` sends them all"))
        .with_redacted(CAUSE)
        .fix(format!("To do without them, run `walstep snapshot{route} --cancel`"))
}

pub fn delay(evidence: &mut Evidence<'_>) -> Outcomes {
    let caught_up_at = evidence.caught_up_at.filter(|_| !evidence.has_ended())?;
    if clock::is_future(caught_up_at) {
        let cause = format!(
            "the clock has been set back: the stream was last caught up at {:.0}, which is still \
             to come",
            clock::display(caught_up_at)
        );
        let fix = "Check this machine's clock, and that something starts `walstep run`";
        return failures([Error::fatal(cause).fix(fix)]);
    }
    let limit = evidence.limits.max_delay?;
    let behind = clock::since(caught_up_at);
    if behind <= limit {
        return outcome(Ok(()));
    }
    let cause = format!(
        "the stream was last caught up {} ago, more than --max-delay ({})",
        units::duration(behind),
        units::duration(limit)
    );
    let fix = if evidence.is_running() {
        "Fix any other problem first. Without one, the sink is too slow or the process is frozen"
    } else {
        "Check that something starts `walstep run`"
    };
    failures([Error::fatal(cause).fix(fix)])
}
