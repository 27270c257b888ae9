//! One round: some tables are compared at one point, on a thread that the route's thread meets there.
//!
//! ```text
//!             asks for a point        the server gives it       the copy stands at it
//! Connecting ─────────────────▶ Asking ─────────────────▶ Reaching ─────────────────▶ Comparing
//! ```
//!
//! The stream could pass the point before the server has named it. So while `Asking`, a change to one
//! of the tables waits for a moment. If it passes all the same, that table is left for the next round.
//!
//! At the point, the copy's side is fixed by a snapshot, and the stream goes on. A table that is to be
//! mended is *frozen* instead: it is left behind at the point, like one that has just been loaded. So is
//! a table whose rounds keep getting nowhere, and that one is left behind while `Asking` too.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::work::{Shared, Table, Task, Work};
use crate::copy::background::{Background, check_wanted};
use crate::copy::table::TargetTable;
use crate::copy::target::{Connector, Target};
use crate::error::{Error, Result};
use crate::model::comparison::Exception;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::runtime::{memory, units};
use crate::source::snapshot::{self, Exported, Step};

const TICK: Duration = Duration::from_millis(100);
/// After this many rounds in a row that got nowhere, the compared tables are left behind meanwhile.
pub const MOST_SETBACKS: u32 = 3;

/// How the copy's tables stand when a round is ordered.
pub struct Standing<'a> {
    pub published: &'a [Arc<Definition>],
    /// Whether the table is level with the stream, and awaits no other work.
    pub is_ready: &'a dyn Fn(&Name) -> bool,
    pub has_loads: bool,
}

#[derive(Default)]
pub struct RoundOrder {
    pub tasks: Vec<Task>,
    pub except: Vec<Exception>,
    pub mends: bool,
    /// The tables are left behind while the point is asked for, and frozen at it.
    pub leaves_behind: bool,
    pub workers: usize,
    /// For the background check: how long it compares, and how long it waits for its point.
    pub lasts: Option<Duration>,
    pub patience: Option<Duration>,
}

/// The route's end. Dropping it cancels the round.
pub struct Round {
    pub tables: Vec<Name>,
    pub stage: Stage,
    pub leaves_behind: bool,
    pub freezes: bool,
    pub shared: Arc<Shared>,
    news: Receiver<News>,
    ended: Option<Ended>,
}

pub enum Stage {
    Connecting,
    Asking { since: Instant },
    Reaching(Box<Reaching>),
    Comparing { frozen: Vec<Name> },
}

pub struct Reaching {
    pub point: Lsn,
    /// The round's own connection, on which the route's thread opens the snapshot.
    pub copy: Target,
    pub reply: Sender<Result<(Target, Vec<Fixed>)>>,
}

/// A table of the copy that stands at the point.
pub struct Fixed {
    /// The source's table that it was made to match.
    pub definition: Arc<Definition>,
    pub copy: TargetTable,
    pub frozen_at: Option<Lsn>,
}

pub struct Ended {
    pub tasks: Vec<Task>,
    pub outcome: Result<()>,
    /// The time that the round took, without its wait for the stream.
    pub worked: Duration,
    /// How many of the source's rows it has read.
    pub rows: u64,
    pub has_yielded: bool,
    pub connector: Option<Connector>,
}

enum News {
    Stage(Stage),
    Ended(Box<Ended>),
}

impl Round {
    pub fn start(background: &Background, mut order: RoundOrder) -> Result<Self> {
        let (tell, news) = unbounded();
        let round = Round {
            tables: order.tasks.iter().map(|task| task.name.clone()).collect(),
            stage: Stage::Connecting,
            leaves_behind: order.leaves_behind,
            freezes: order.leaves_behind || order.mends,
            shared: Arc::default(),
            news,
            ended: None,
        };
        let shared = round.shared.clone();
        background.spawn("verify", move |mut background| {
            let (started, mut waited) = (Instant::now(), Duration::ZERO);
            let outcome = run(&mut background, &mut order, &shared, &tell, &mut waited);
            memory::return_freed();
            drop(tell.send(News::Ended(Box::new(Ended {
                tasks: order.tasks,
                outcome,
                worked: started.elapsed() - waited,
                rows: shared.rows.load(SeqCst),
                has_yielded: shared.has_yielded.load(SeqCst),
                connector: Some(background.connector),
            }))));
        })?;
        Ok(round)
    }

    /// Gives the round's end, once it has come.
    pub fn poll(&mut self) -> Option<Ended> {
        while self.hear(Instant::now()) {}
        self.ended.take()
    }

    /// Takes in the thread's next news. Gives false if there is none by the deadline.
    pub fn hear(&mut self, deadline: Instant) -> bool {
        match self.news.recv_deadline(deadline) {
            Ok(News::Stage(stage)) => self.stage = stage,
            Ok(News::Ended(ended)) => {
                self.stage = Stage::Comparing { frozen: Vec::new() };
                self.ended = Some(*ended);
            }
            Err(_) => return false,
        }
        true
    }

    /// The tables that must take no changes for now.
    pub fn held(&self) -> &[Name] {
        match &self.stage {
            Stage::Asking { .. } if self.leaves_behind => &self.tables,
            Stage::Comparing { frozen } => frozen,
            Stage::Connecting | Stage::Asking { .. } | Stage::Reaching(_) => &[],
        }
    }

    /// What the point is waiting for.
    pub fn blockers(&self) -> Option<String> {
        self.shared.blockers.lock().clone()
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        self.shared.cancelled.store(true, SeqCst);
    }
}

/// Sets `waited` to the time that the stream took to reach the point.
fn run(
    background: &mut Background,
    order: &mut RoundOrder,
    shared: &Shared,
    tell: &Sender<News>,
    waited: &mut Duration,
) -> Result<()> {
    let (reply, replied) = bounded(1);
    let Exported { tables: mut definitions, mut rows, .. } =
        take_point(background, order, shared, tell, reply)?;
    let reached_by = order.patience.map(|_| Instant::now() + background.source.stall_limit());
    let started = Instant::now();
    let (mut copy, fixed) = loop {
        let answer = replied.recv_timeout(TICK);
        *waited = started.elapsed();
        match answer {
            Ok(answer) => break background.connector.conclude(answer)?,
            Err(_) if reached_by.is_some_and(|deadline| Instant::now() > deadline) => {
                return Err(Error::temporary("the copy is too far behind its source"));
            }
            Err(_) => check_wanted(&shared.cancelled)?,
        }
    };
    definitions.retain(|table| fixed.iter().any(|fixed| fixed.definition.oid == table.oid));
    // The background check's rounds are too short to scan whole tables, and `run` has searched them.
    if order.lasts.is_some() {
        background.hiding.hide(&mut definitions)?;
    } else {
        let may_go_on =
            &mut || check_wanted(&shared.cancelled).and_then(|()| copy.sql.keep_alive());
        background.hiding.search_and_hide(&mut definitions, &mut rows, may_go_on)?;
    }
    let mut tables = Vec::new();
    for task in &mut order.tasks {
        let definition = definitions.iter().find(|table| table.oid == task.oid);
        let fixed = fixed.iter().find(|fixed| fixed.definition.oid == task.oid);
        match definition.zip(fixed) {
            Some((definition, fixed)) if fixed.definition.is_level_with(definition) => {
                tables.push(Table {
                    task,
                    definition,
                    copy: &fixed.copy,
                    frozen_at: fixed.frozen_at,
                });
            }
            _ => {}
        }
    }
    let until = order.lasts.map(|lasts| Instant::now() + lasts);
    let work = Work { background, except: &order.except, shared, until };
    let outcome = match order.mends {
        true => work.mend(&mut rows, &mut copy.sql, tables),
        false => work.compare(&mut rows, &mut copy.sql, tables, order.workers),
    };
    copy.sql.roll_back();
    background.connector.conclude(outcome)
}

/// Hands the route's thread the point, and with it a connection to the copy.
fn take_point(
    background: &mut Background,
    order: &RoundOrder,
    shared: &Shared,
    tell: &Sender<News>,
    reply: Sender<Result<(Target, Vec<Fixed>)>>,
) -> Result<Exported> {
    let mut lent = Some((background.connect()?, reply));
    let started = Instant::now();
    let observe = |step: Step<'_>| {
        check_wanted(&shared.cancelled)?;
        let stage = match step {
            Step::Asking => Stage::Asking { since: Instant::now() },
            Step::Waiting(blockers)
                if order.patience.is_some_and(|limit| started.elapsed() > limit) =>
            {
                let waited = units::duration(started.elapsed());
                return Err(Error::temporary(format!(
                    "creating a slot waited {waited} for {blockers}"
                )));
            }
            Step::Waiting(blockers) => {
                *shared.blockers.lock() = Some(blockers.to_owned());
                return Ok(());
            }
            Step::Fixed(origin, point) => {
                background.check_origin(origin)?;
                *shared.blockers.lock() = None;
                let (copy, reply) = lent.take().ok_or_else(Error::stopped)?;
                Stage::Reaching(Box::new(Reaching { point, copy, reply }))
            }
        };
        tell.send(News::Stage(stage)).map_err(|_| Error::stopped())
    };
    let oids = Vec::from_iter(order.tasks.iter().map(|task| task.oid));
    let Background { source, spill_folder, .. } = &*background;
    Ok(snapshot::export(source, spill_folder.clone(), Some(&oids), &WantedTables::All, observe)?.0)
}
