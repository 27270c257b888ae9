//! What the target computes from its rows: materialized views, and the planner's statistics.

use super::item::{Item, Verdict, refused};
use super::schema::SchemaReport;
use crate::copy::mirror::script;
use crate::error::Result;
use crate::pg::client::Client;
use crate::runtime::shutdown;
use crate::runtime::units::count;

/// So many tables share one ANALYZE, which keeps their locks until it ends.
const AT_ONCE: usize = 50;

/// Refreshes the views that are populated at the source. A `rehearsal` rolls that back.
pub fn refresh(
    source: &mut Client,
    target: &mut Client,
    report: &SchemaReport,
    rehearsal: bool,
) -> Result<Item> {
    let mut refresh_all = |target: &mut Client| {
        let mut refreshed = 0;
        let mut faults = Vec::new();
        for view in &report.materialized_views {
            let query = "SELECT relispopulated FROM pg_class WHERE oid = $1::text::regclass";
            if !source.value::<bool>(query, &[view])? {
                continue;
            }
            shutdown::check()?;
            // The view must see the foreign partitions, as it does at the source.
            let refresh =
                format!(include_str!("../../../sql/copy/cutover/refresh.sql"), view = view);
            let script = format!("{}{refresh};{}", report.attach, report.detach);
            match refused(
                target.transaction(|sql| sql.attempt(&script)).and_then(|outcome| outcome),
            )? {
                Ok(()) => refreshed += 1,
                Err(cause) => faults.push(format!("{}: {cause}", script::unquoted(view))),
            }
        }
        let good = format!(
            "{} {}refreshed",
            count(refreshed, "materialized view"),
            if rehearsal { "can be " } else { "" }
        );
        Ok(Item::judge("views", faults, good, "not all materialized views could be refreshed"))
    };
    if rehearsal { target.rolled_back(refresh_all) } else { refresh_all(target) }
}

/// Autovacuum analyzes neither a small table nor a partitioned one.
pub fn analyze(target: &mut Client) -> Result<Item> {
    let tables: Vec<String> =
        target.column(include_str!("../../../sql/copy/cutover/to_analyze.sql"), &[])?;
    let mut faults = Vec::new();
    for some in tables.chunks(AT_ONCE) {
        shutdown::check()?;
        let analyze = format!("ANALYZE {}", some.join(", "));
        log::debug!("{analyze}");
        faults.extend(refused(target.with_own_search_path(|sql| sql.execute(&analyze)))?.err());
    }
    Ok(match faults.first() {
        None => Item::new(
            "statistics",
            Verdict::Good,
            format!("{} analyzed", count(tables.len() as u64, "table")),
        ),
        Some(cause) => Item::new(
            "statistics",
            Verdict::Note,
            format!("run ANALYZE in the target, since ours failed: {cause}"),
        ),
    })
}
