//! The two pieces of work that a mirror does on a thread of their own, since either may take long:
//! finding how the schemas differ, and changing the target's.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::compare::Differences;
use super::object::Key;
use super::plan::ObjectChange;
use super::read::{Database, Fingerprint};
use super::record::{self, Agreement};
use super::schema::{Schema, TargetFacts};
use super::trial;
use super::write::{Writer, Written};
use crate::copy::background::{Background, check_wanted};
use crate::copy::record::LoadedAs;
use crate::copy::target::{BYTES_PER_SECOND, Target};
use crate::error::Result;
use crate::pg::client::Client;
use crate::runtime::digest::digest;
use crate::runtime::watchdog::LONG;

/// A fingerprint may miss a change, so both schemas are read whole at least this often.
const TRUSTED_FOR: Duration = Duration::from_secs(24 * 3600);

/// What one comparison can save the next.
#[derive(Default)]
pub struct Cache {
    /// The source's whole schema, while the target is being changed to match it.
    pub source: Option<(Fingerprint, TargetFacts, Schema)>,
    /// The digests of pairs of texts that the target has found to mean the same.
    same: HashSet<u64>,
}

pub struct Comparison {
    pub differences: Differences,
    /// Those of the target's extra objects that came from the source.
    pub dropped_at_source: HashSet<Key>,
    /// What to record, if no difference needs any work.
    pub agreement: Agreement,
    /// That is recorded already.
    pub is_recorded: bool,
    /// It covers the whole schema, and not only some tables.
    pub is_whole: bool,
}

/// Reads no more than has changed since the schemas last agreed: nothing, some tables' details, or all.
pub fn compare(
    background: &mut Background,
    cache: &Mutex<Cache>,
    cancelled: &AtomicBool,
) -> Result<Comparison> {
    check_wanted(cancelled)?;
    let cache = &mut *cache.lock();
    let Target { sql: ref mut ours, record: copy, .. } = background.connect()?;
    let theirs = &mut background.source.sql()?;
    theirs.set_limit(background.source.stall_limit())?;
    let mut source = Database::source(theirs, &background.source);
    let mut target = Database::target(ours, &background.connector);

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut agreement = Agreement {
        source: Fingerprint::read(source.sql)?,
        target: Fingerprint::read(target.sql)?,
        read_whole_at: now,
    };
    let former = record::agreement(target.sql, &copy.stream)?.filter(|former| {
        former.source.objects == agreement.source.objects
            && former.target.objects == agreement.target.objects
            && now.abs_diff(former.read_whole_at) < TRUSTED_FOR.as_secs()
    });
    let mut only = None;
    if let Some(former) = former {
        agreement.read_whole_at = former.read_whole_at;
        if former.source == agreement.source && former.target == agreement.target {
            let (differences, dropped_at_source) = Default::default();
            return Ok(Comparison {
                differences,
                dropped_at_source,
                agreement,
                is_recorded: true,
                is_whole: false,
            });
        }
        let mut tables = former.source.tables_changed_since(source.sql)?;
        tables.extend(former.target.tables_changed_since(target.sql)?);
        only = Some(tables);
    }

    let facts = TargetFacts::read(source.sql, target.sql)?;
    let cached = cache.source.take().filter(|(of, for_target, _)| {
        *of == agreement.source && *for_target == facts && only.is_none()
    });
    let wanted = match cached {
        Some((.., schema)) => schema,
        None => {
            let schema = source.schema(only.as_deref(), &facts, &Schema::default());
            source.require_unchanged(&agreement.source)?;
            schema?
        }
    };
    let found = target.schema(only.as_deref(), &facts, &wanted).and_then(|held| {
        let differences = Differences::between(&wanted, &held, |theirs, ours| {
            let pair = digest(format!("{}\0{}", theirs.text, ours.text));
            let is_same =
                cache.same.contains(&pair) || trial::mean_the_same(target.sql, theirs, ours)?;
            cache.same.extend(is_same.then_some(pair));
            check_wanted(cancelled).map(|()| is_same)
        })?;
        let dropped_at_source = if only.is_none() {
            record::update(target.sql, &wanted, &held)?
        } else {
            HashSet::new()
        };
        Ok((differences, dropped_at_source))
    });
    cache.source = only.is_none().then(|| (agreement.source.clone(), facts, wanted));
    let (differences, dropped_at_source) = found?;
    Ok(Comparison {
        differences,
        dropped_at_source,
        agreement,
        is_recorded: false,
        is_whole: only.is_none(),
    })
}

/// Adds to `written` as it goes, so that an error leaves what was done until then.
pub fn write(
    background: &mut Background,
    changes: &[ObjectChange],
    at_stake: &LoadedAs,
    cancelled: &Arc<AtomicBool>,
    written: &mut Written,
) -> Result<()> {
    let limit = limit(&mut background.source.sql()?, background.source.timeout)?;
    let Target { ref mut sql, ref record, .. } = background.connect()?;
    sql.set_limit(limit)?;
    // Otherwise an index would go on being built after a kill, and keep its table locked.
    sql.try_setting("SET LOCAL client_connection_check_interval = 1000;")?;
    let may_go_on = &|| background.await_lease(cancelled);
    Writer { sql, record, at_stake, may_go_on, written }.run(changes)
}

/// The limit on a statement that may have to read all that the source holds.
pub fn limit(source: &mut Client, timeout: Duration) -> Result<Duration> {
    let bytes: i64 = source.value("SELECT pg_database_size(current_database())", &[])?;
    Ok(timeout * LONG + Duration::from_secs(bytes.unsigned_abs() / BYTES_PER_SECOND))
}
