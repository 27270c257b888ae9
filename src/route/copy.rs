//! Delivers to a Postgres copy, and reports the progress of its loads (copying a table's rows).

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::continuity::Resume;
use super::delivery::{Delivered, Delivery};
use super::opening::{Goal, Opening};
use super::trace;
use super::view::RouteView;
use crate::copy::{Follower, Pending, Purpose, Share};
use crate::error::Result;
use crate::model::transaction::Transaction;
use crate::model::wanted_tables::WantedTables;
use crate::runtime::log_scope::LIVE;
use crate::runtime::retry::lease::Lease;
use crate::runtime::units::{self, count};
use crate::state::cutover::Journal;
use crate::state::status::{Load, Stage, StatusFile};

const BETWEEN_REPORTS: Duration = Duration::from_millis(200);
/// `status` lists this many loads of a route, and the loads that are under way come first.
const MOST_LISTED: usize = 100;

pub struct CopyDestination {
    pub follower: Follower,
    view: Arc<RouteView>,
    lease: Arc<Lease>,
    status: Arc<StatusFile>,
    /// When loads were last reported. `None` while the copy has no work of its own.
    reported_at: Option<Instant>,
    was_loading: bool,
    /// The last report to `status` of what `--mirror` cannot follow. Outer `None`: no report yet.
    unfollowed: Option<Option<String>>,
    /// The copy has recorded the tables that `walstep snapshot` asks for, so do not ask again.
    request_noted: bool,
}

impl CopyDestination {
    pub fn new(
        follower: Follower,
        view: Arc<RouteView>,
        lease: Arc<Lease>,
        status: Arc<StatusFile>,
    ) -> Self {
        CopyDestination {
            follower,
            view,
            lease,
            status,
            reported_at: None,
            was_loading: false,
            unfollowed: None,
            request_noted: false,
        }
    }

    fn report_loads(&mut self) {
        let is_busy = self.follower.pending() != Pending::Nothing;
        if self.reported_at.map_or(!is_busy, |at| is_busy && at.elapsed() < BETWEEN_REPORTS) {
            return;
        }
        let mut loads = self.follower.loads(&self.view.name);
        loads.sort_by_cached_key(|it| (it.error.is_none(), it.rows == 0, it.table.clone()));
        self.reported_at = is_busy.then(Instant::now);
        if std::mem::replace(&mut self.was_loading, !loads.is_empty()) && loads.is_empty() {
            log::info!("all tables are loaded, and level with the stream");
        }
        if let Some(line) = progress_bar(&loads) {
            log::info!(target: LIVE, "{line}");
        }
        loads.truncate(MOST_LISTED);
        self.status.update(|status| {
            status.loads.retain(|load| *load.route != *self.view.name);
            status.loads.append(&mut loads);
        });
    }

    fn report_unfollowed(&mut self) {
        let text = self.follower.unfollowed().map(|error| self.view.name_in(error).to_string());
        if self.unfollowed.replace(text.clone()).as_ref() != Some(&text) {
            let route = self.view.name.to_string();
            self.status.update(|status| match text {
                Some(text) => drop(status.unfollowed.insert(route, text)),
                None => drop(status.unfollowed.remove(&route)),
            });
        }
    }

    pub fn settle(&mut self) -> Result<()> {
        self.follower.settle().map(|()| self.report_unfollowed())
    }

    pub fn resume(&mut self, opening: &Opening, resume: &Resume) -> Result<()> {
        let Opening { source, history, requested, goal } = opening;
        self.follower.open_schedule(match goal {
            Goal::Follow => Share::Steady,
            Goal::CatchUp => Share::Saved,
            Goal::Snapshot { .. } | Goal::Serve => Share::None,
        })?;
        let resync = if self.request_noted { WantedTables::Nothing } else { requested.clone() };
        self.follower.resume(
            source,
            resume.from,
            resume.gap.as_ref(),
            &history.ancestors,
            resync,
            if goal.is_run() { Purpose::Run } else { Purpose::StandIn },
        )?;
        self.request_noted = true;
        // The copy has let us in, so the record of any cutover has been removed.
        Journal::forget(self.follower.folder(), &self.view.name)
    }

    pub fn deliver(&mut self, delivery: &Delivery) -> Result<Option<Delivered>> {
        let batch = delivery.transactions();
        self.lease.check()?;
        self.follower.note_last_commit(self.view.position.last_commit());
        let before = self.follower.position();
        let through = self.follower.deliver(batch, delivery.through, delivery.urgent)?;
        self.report_loads();
        self.report_unfollowed();
        *self.view.verified_at.lock() = self.follower.verified_at();
        let has_moved = Some(through) > self.view.position.lsns().recorded;
        if batch.is_empty() && !delivery.urgent && !has_moved {
            return Ok(None);
        }
        // Transactions that are read again, for a table that was loaded, have been counted before.
        let (had, new) = batch.split_at(batch.partition_point(|it| Some(it.lsn) <= before));
        trace::transactions(had, "passed over, but for any table that is catching up");
        trace::transactions(new, "delivered");
        let changes = new.iter().filter_map(Transaction::changes);
        self.view.counts.events.add(changes.map(|changes| changes.count()).sum());
        let transactions = new.len() as u64;
        Ok(Some(Delivered { through, transactions, accepted: transactions > 0 }))
    }
}

/// One line for all the tables that have yet to be read or indexed. It names the first table.
fn progress_bar(loads: &[Load]) -> Option<String> {
    let loads: Vec<_> = loads
        .iter()
        .filter(|load| !matches!(load.stage, Stage::CatchingUp | Stage::Searching))
        .collect();
    let first = &loads.first()?.table;
    let rows: u64 = loads.iter().map(|load| load.rows).sum();
    let expected = |load: &&Load| match load.stage {
        Stage::Indexing => load.rows,
        _ => load.estimated_rows.max(load.rows),
    };
    let bar = units::bar(rows as f64 / loads.iter().map(expected).sum::<u64>().max(1) as f64);
    let others = match loads.len() - 1 {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    Some(format!("{bar}, {} of {first}{others}", count(rows, "row")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_adds_up_the_tables_and_survives_a_wrong_estimate() {
        let load = |stage, rows, estimated_rows| Load {
            table: "t".into(),
            stage,
            rows,
            estimated_rows,
            ..Load::default()
        };
        let bar = |loads: &[Load]| progress_bar(loads).unwrap_or_default();
        assert_eq!(
            bar(&[load(Stage::Reading, 50, 100), load(Stage::Waiting, 0, 100)]),
            "[#####...............]  25%, 50 rows of t and 1 more"
        );
        assert_eq!(bar(&[load(Stage::Reading, 7, 0)]), "[####################] 100%, 7 rows of t");
        assert_eq!(bar(&[load(Stage::Waiting, 0, 0)]), "[....................]   0%, 0 rows of t");
        assert_eq!(bar(&[load(Stage::CatchingUp, 0, 0)]), "");
    }
}
