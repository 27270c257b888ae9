//! Checks of the publication and its tables.

use crate::error::Error;
use crate::health::check::Verdict;
use crate::health::evidence::Evidence;
use crate::source::{publication, snapshot};

pub fn publication(evidence: &mut Evidence<'_>) -> Verdict {
    Some(evidence.try_published()?.map(drop))
}

pub fn any(evidence: &mut Evidence<'_>) -> Verdict {
    let published = evidence.published()?;
    let has_outbox = evidence.routes.iter().any(|route| route.choice.outbox.is_some());
    if has_outbox || !published.names.is_empty() {
        return Some(Ok(()));
    }
    let fix = "Add one with `walstep init --table NAME`";
    Some(Err(Error::fatal("the publication has none").fix(fix)))
}

pub fn partitions(evidence: &mut Evidence<'_>) -> Verdict {
    let published = evidence.published()?;
    Some(publication::check_partitions(evidence.sql()?, &published.names))
}

pub fn identities(evidence: &mut Evidence<'_>) -> Verdict {
    let published = evidence.published().filter(|it| it.publication.needs_identity)?;
    let name = &evidence.source.publication;
    Some(publication::check_identities(evidence.sql()?, name, &published.names))
}

pub fn readable_for_snapshots(evidence: &mut Evidence<'_>) -> Verdict {
    if has_a_copy(evidence) { None } else { readable(evidence) }
}

pub fn readable_for_a_copy(evidence: &mut Evidence<'_>) -> Verdict {
    if has_a_copy(evidence) { readable(evidence) } else { None }
}

fn has_a_copy(evidence: &Evidence<'_>) -> bool {
    evidence.routes.iter().any(|route| !route.kind.takes_events())
}

fn readable(evidence: &mut Evidence<'_>) -> Verdict {
    let source = evidence.source;
    let tables = evidence.definitions()?;
    let sql = evidence.sql()?;
    Some(tables.and_then(|all| all.iter().try_for_each(|it| snapshot::lock(source, sql, it))))
}
