//! What the threads of a pipeline have in common.

use std::path::PathBuf;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::model::wanted_tables::WantedTables;
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::route::config::StreamOptions;
use crate::route::opening::Goal;
use crate::route::view::RouteView;
use crate::runtime::retry::lease::Lease;
use crate::source::published::Published;
use crate::source::sink_note::Sinks;
use crate::state::status::StatusFile;
use crate::state::{Storage, routes, snapshots};

pub struct Shared {
    pub options: StreamOptions,
    pub goal: Goal,
    pub status: Arc<StatusFile>,
    pub routes: Vec<Arc<RouteView>>,
    pub lease: Arc<Lease>,
    pub sinks: Sinks,
}

impl Shared {
    /// Tells `status` why the stream is restarting or has ended. `None` says that the stream runs.
    pub fn show(&self, error: Option<&Error>) {
        self.status.update(|status| status.set_run_error(error));
    }

    /// Whether the goal is to catch every route up, and then to end.
    pub fn is_a_whole_once(&self) -> bool {
        self.goal == Goal::CatchUp && (self.routes.len() == 1 || self.status.only_route().is_none())
    }

    /// Records a snapshot's start. Call before its first row, after any check that may refuse it.
    pub fn begin_snapshot(&self, requested: &WantedTables, sql: &mut Client) -> Result<()> {
        let (Goal::Snapshot { condition, .. }, Some(folder)) = (&self.goal, self.snapshot_folder())
        else {
            return Ok(());
        };
        let tables = match requested {
            WantedTables::Named(tables) => tables.clone(),
            WantedTables::All | WantedTables::Nothing | WantedTables::Rest(_) => Vec::new(),
        };
        let members = Published::read(sql, &self.options.source.publication)?.members;
        let published = Vec::from_iter(members.into_iter().map(|it| (it.oid, it.name)));
        snapshots::begin(&folder, tables, condition.clone(), &published)
    }

    /// Notes that the routes lack a change of `table`, from the commit that ends at `lsn`.
    pub fn require_snapshot(&self, table: &Name, lsn: Lsn) -> Result<()> {
        for route in self.routes.iter().filter(|_| self.options.storage == Storage::Disk) {
            if route.kind.takes_events() && route.position.lsns().reached < lsn {
                snapshots::require(&routes::folder(&self.options.folder, &route.name), table)?;
            }
        }
        Ok(())
    }

    pub fn finish_snapshot(&self) -> Result<()> {
        self.snapshot_folder().map_or(Ok(()), |folder| snapshots::finish(&folder))
    }

    /// The state folder of the route that gets a snapshot as events. A copy keeps its own record of
    /// the tables to load, and the next `run` finishes those loads.
    fn snapshot_folder(&self) -> Option<PathBuf> {
        let Goal::Snapshot { .. } = self.goal else { return None };
        let name = self.status.only_route()?;
        let route = self.routes.iter().find(|route| *route.name == name)?;
        route.kind.takes_events().then(|| routes::folder(&self.options.folder, &name))
    }

    /// Call before each ACK: after a power cut, a slot ahead of a record would look like data loss.
    pub fn sync_positions(&self) -> Result<()> {
        self.routes.iter().try_for_each(|route| route.position.sync())
    }
}
