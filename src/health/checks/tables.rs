//! Checks of the publication and its tables.

use std::path::Path;

use crate::error::Error;
use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::Evidence;
use crate::source::followed::Followed;
use crate::source::{publication, rows, table_checks};

pub fn not_empty(evidence: &mut Evidence<'_>) -> Outcomes {
    let published = evidence.published()?;
    let has_outbox = evidence.routes.iter().any(|route| route.choice.outbox.is_some());
    if has_outbox || !published.names.is_empty() {
        return outcome(Ok(()));
    }
    let fix = "Add one with `walstep init --table NAME`";
    failures([Error::fatal("the publication has no table").fix(fix)])
}

pub fn followed(evidence: &mut Evidence<'_>) -> Outcomes {
    let _reported_by_its_own_check = evidence.save_followed_tables();
    let folder = evidence.folder;
    outcome(evidence.published()?.check_replaced(evidence.sql()?, folder))
}

pub fn asked_for(evidence: &mut Evidence<'_>) -> Outcomes {
    if evidence.has_ended() {
        return None;
    }
    let folder = readable_folder(evidence)?;
    outcome(evidence.published()?.check_unpublished(evidence.sql()?, folder))
}

pub fn logged(evidence: &mut Evidence<'_>) -> Outcomes {
    if evidence.has_ended() {
        return None;
    }
    let folder = readable_folder(evidence)?;
    outcome(evidence.published()?.check_logged(evidence.sql()?, folder))
}

/// The state folder, unless its record of followed tables is unreadable: [`followed`] reports that.
fn readable_folder<'a>(evidence: &Evidence<'a>) -> Option<&'a Path> {
    Followed::read(evidence.folder).ok().map(|_| evidence.folder)
}

pub fn old_rows(evidence: &mut Evidence<'_>) -> Outcomes {
    let published = evidence.published()?;
    outcome(table_checks::check_old_rows(evidence.sql()?, &published.names))
}

pub fn keys(evidence: &mut Evidence<'_>) -> Outcomes {
    let published = evidence.published()?;
    let name = &published.publication.name;
    outcome(table_checks::check_keys(evidence.sql()?, name, &published.names))
}

pub fn identities(evidence: &mut Evidence<'_>) -> Outcomes {
    let published = evidence.published().filter(|it| it.publication.needs_identity)?;
    outcome(published.check_identities(evidence.sql()?))
}

/// Checks the role's right to read the tables. Runs only if the stream has a Postgres copy and
/// `for_a_copy` is true, or has none and it is false.
pub fn readable(evidence: &mut Evidence<'_>, for_a_copy: bool) -> Outcomes {
    if evidence.routes.iter().any(|route| !route.kind.takes_events()) != for_a_copy {
        return None;
    }
    evidence.published()?;
    let source = evidence.source;
    let sql = evidence.sql()?;
    let tables = publication::tables(sql, &source.publication);
    outcome(tables.and_then(|all| rows::check_readable(source, sql, &all)))
}
