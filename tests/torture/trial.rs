//! One run, from starting the servers to collecting the evidence.
//!
//! Each lane has a thread that strikes it, one more strikes the two servers, and another migrates a
//! table, so faults overlap. Each thread deals its faults from a deck that it shuffles, so that even
//! a short run has them all.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::event::{self, Event};
use crate::fault::{AUTHENTICATION_TIMEOUT, Fault, Outage, RECOVERY, WAL_SENDER_TIMEOUT, millis};
use crate::judge::Evidence;
use crate::lane::{Lane, ROUTES, Slot, TICK};
use crate::migration::{self, Migration};
use crate::sink::Sink;
use crate::stray;
use crate::support::{self, Pg, Rig, Rng, lsn};
use crate::workload::{self, Writer};

/// The writers wait for a lane that is this much WAL behind, some ten seconds of their work.
/// Otherwise a slow machine would see a backlog that only grows.
const LARGEST_LAG: u64 = 400 << 10;
/// A large transaction costs the lane with routes the most, so its writer waits for that sooner.
const LARGEST_LAG_OF_ROUTES: u64 = 60 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Plan {
    Faults {
        at_least: u64,
    },
    /// A few transactions, and no fault.
    Calm,
    /// The same to stdout alone, over a link that makes walstep's ACKs early.
    ForgedAcks,
    /// The same to a pooled copy and to Redis, where others then do what walstep must not.
    Meddling,
}

impl Plan {
    /// Those of each walstep.
    fn sinks(self, target: &Pg) -> Vec<Vec<Sink>> {
        let copy = || Sink::pooled(target, "pooled").unwrap_or_else(|| Sink::copy(target, "alone"));
        let mut alone = match self {
            Plan::ForgedAcks => return vec![vec![Sink::stdout()]],
            Plan::Meddling => vec![copy()],
            _ => vec![Sink::stdout(), Sink::file(), Sink::webhook(), copy(), Sink::mirror(target)],
        };
        alone.extend(Sink::redis());
        let mut lanes: Vec<_> = alone.into_iter().map(|sink| vec![sink]).collect();
        if self != Plan::Meddling {
            lanes.extend(support::has_ntfy().then(|| vec![Sink::ntfy()]));
            let mut routes = vec![Sink::file(), Sink::webhook(), Sink::copy(target, "routed")];
            routes.extend(["exec", "pipe"].map(Sink::handler));
            routes.extend(Sink::redis());
            lanes.push(routes);
        }
        lanes
    }
}

pub struct Outcome {
    pub truth: Vec<Event>,
    pub sinks: Vec<Evidence>,
    tally: Tally,
    took: Duration,
}

/// What the threads of a run know together.
#[derive(Default)]
pub struct Tally {
    faults: Mutex<BTreeMap<String, u64>>,
    /// Each lane's, when last seen.
    slots: Mutex<BTreeMap<&'static str, Slot>>,
    slowest_recovery: Mutex<Duration>,
    temporary_exits: AtomicU64,
    failed: AtomicBool,
}

impl Tally {
    pub fn has_failed(&self) -> bool {
        self.failed.load(SeqCst)
    }

    pub fn note_temporary_exit(&self) {
        self.temporary_exits.fetch_add(1, SeqCst);
    }

    pub fn note_recovery(&self, took: Duration) {
        let mut slowest = self.slowest_recovery.lock().unwrap();
        *slowest = took.max(*slowest);
    }

    pub fn note_slot(&self, lane: &'static str, slot: Slot) {
        self.slots.lock().unwrap().insert(lane, slot);
    }

    pub fn lags(&self) -> Vec<(&'static str, u64)> {
        let slots = self.slots.lock().unwrap();
        slots.iter().map(|(lane, it)| (*lane, it.wal_end.saturating_sub(it.confirmed))).collect()
    }

    fn any_slot(&self, holds: impl FnMut(&Slot) -> bool) -> bool {
        self.slots.lock().unwrap().values().any(holds)
    }

    fn is_behind(&self, lane: &str, bytes: u64) -> bool {
        self.slots.lock().unwrap().get(lane).is_some_and(|it| it.wal_end > it.confirmed + bytes)
    }

    fn struck(&self) -> u64 {
        self.faults.lock().unwrap().values().sum()
    }

    /// Strikes with the whole deck, and then on until enough have struck in all.
    fn deal<T: Copy>(
        &self,
        deck: &[T],
        at_least: u64,
        mut rng: Rng,
        mut strike: impl FnMut(T, &mut Rng) -> String,
    ) {
        let _guard = FailsTheRun(self);
        let mut hand = Vec::new();
        let mut dealt = 0;
        while !self.has_failed() && (dealt < deck.len() || self.struck() < at_least) {
            if hand.is_empty() {
                hand.extend(deck);
            }
            let name = strike(hand.swap_remove(rng.below(hand.len())), &mut rng);
            *self.faults.lock().unwrap().entry(name).or_default() += 1;
            dealt += 1;
            let struck = self.struck();
            if struck.is_multiple_of(100) {
                println!("{struck} faults so far");
            }
        }
    }
}

/// Tells the other threads if this one panics.
struct FailsTheRun<'a>(&'a Tally);

impl Drop for FailsTheRun<'_> {
    fn drop(&mut self) {
        self.0.failed.fetch_or(thread::panicking(), SeqCst);
    }
}

pub fn run(seed: u64, plan: Plan) -> Outcome {
    let started = Instant::now();
    let tally = Tally::default();
    let mut rng = Rng::new(seed);
    let mut source = Pg::with(&[
        ("wal_sender_timeout", &WAL_SENDER_TIMEOUT.as_millis().to_string()),
        AUTHENTICATION_TIMEOUT,
        ("deadlock_timeout", "50ms"),
        ("max_wal_senders", "30"),
        ("max_replication_slots", "30"),
    ]);
    let mut target = Pg::with(&[AUTHENTICATION_TIMEOUT]);
    source.sql(workload::SCHEMA);
    source.sql(migration::SCHEMA);
    source.sql(stray::SCHEMA);

    let lanes = plan.sinks(&target);
    let mut lanes: Vec<_> = lanes.into_iter().map(|it| Lane::new(&source, it, &tally)).collect();
    let twin = (plan == Plan::Meddling).then(|| Rig::new(&source).with_env("WALSTEP_SLOT", "twin"));
    twin.iter().for_each(|twin| _ = twin.ok(&["init", "--table", "stock"]));
    event::start_recording(&source);
    source.sql(workload::OPENING);

    let mut writer = || Writer::new(source.clone(), Rng::new(rng.next_u64()));
    let mut writers = [writer(), writer(), writer(), writer()];
    match plan {
        Plan::Faults { at_least } => {
            let servers = [&mut source, &mut target];
            with_writers(writers, &tally, || strike(&mut lanes, servers, at_least, rng, &tally));
        }
        Plan::Calm | Plan::ForgedAcks | Plan::Meddling => {
            if plan == Plan::ForgedAcks {
                lanes[0].source_link.forge_acks();
                lanes[0].wait("an ACK is forged", RECOVERY, |lane| lane.was_seen_at(1 << 32));
            }
            for _ in 0..30 {
                lanes.iter_mut().for_each(|lane| lane.pass(Duration::ZERO));
                writers[0].small_transaction();
            }
        }
    }

    let truth = event::truth(&source);
    let end = truth.last().expect("something was committed").lsn;
    lanes.iter_mut().for_each(|lane| lane.finish(end));
    if let Some(twin) = &twin {
        lanes.iter_mut().for_each(|lane| meddle(&mut lane.sinks[0], twin));
    }
    let sinks = lanes.into_iter().flat_map(|mut lane| lane.evidence()).collect();
    Outcome { truth, sinks, tally, took: started.elapsed() }
}

/// `twin` is a second host that does not go by the first one's slot.
fn meddle(sink: &mut Sink, twin: &Rig) {
    if let Some(pooler) = sink.pooler() {
        pooler.ask("SET synchronous_commit = off").expect("the pool is up");
        support::wait_for("the session comes round", || {
            pooler.look();
            !pooler.leaks.is_empty()
        });
    }
    match sink.target() {
        Some(target) => target.sql("UPDATE parts SET token = token - 1"),
        None => {
            let flags = sink.settings().into_iter().map(|(key, it)| format!("--{key}={it}"));
            let args: Vec<_> =
                ["run", "--once"].map(String::from).into_iter().chain(flags).collect();
            twin.ok(&args.iter().map(String::as_str).collect::<Vec<_>>());
        }
    }
}

fn with_writers(writers: [Writer; 4], tally: &Tally, meanwhile: impl FnOnce()) {
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _guard = FailsTheRun(tally);
        for (number, mut writer) in writers.into_iter().enumerate() {
            scope.spawn(move || {
                while !done.load(SeqCst) && !tally.has_failed() {
                    let swamped = tally.any_slot(|it| it.wal_end > it.confirmed + LARGEST_LAG);
                    match number {
                        _ if swamped => sleep(TICK),
                        0 if tally.is_behind(ROUTES, LARGEST_LAG_OF_ROUTES) => sleep(TICK),
                        0 => writer.large_transaction(),
                        _ => writer.small_transaction(),
                    }
                }
            });
        }
        meanwhile();
        done.store(true, SeqCst);
    });
}

fn strike(lanes: &mut [Lane], servers: [&mut Pg; 2], at_least: u64, mut rng: Rng, tally: &Tally) {
    let dealers = &AtomicU64::new(lanes.len() as u64 + 2);
    let source = servers[0].clone();
    thread::scope(|scope| {
        for lane in lanes {
            let rng = Rng::new(rng.next_u64());
            scope.spawn(move || {
                let _guard = FailsTheRun(tally);
                tally.deal(&Fault::all_for(&lane.sinks), at_least, rng, |fault, rng| {
                    lane.pass(millis(rng, 100));
                    fault.strike(lane, rng);
                    // Now and then the next fault falls on a walstep that is still recovering.
                    if !rng.one_in(4) {
                        lane.recover();
                    }
                    format!("{fault:?}")
                });
                dealers.fetch_sub(1, SeqCst);
                while dealers.load(SeqCst) > 0 && !tally.has_failed() {
                    lane.recover();
                }
            });
        }

        let migrations = Rng::new(rng.next_u64());
        scope.spawn(move || {
            tally.deal(&Migration::ALL, at_least, migrations, |migration, rng| {
                sleep(millis(rng, 4000));
                while !tally.has_failed() && !migration.apply(&source, rng) {
                    sleep(TICK);
                }
                format!("{migration:?}")
            });
            dealers.fetch_sub(1, SeqCst);
        });

        let outages = [Outage::Crash, Outage::Restart, Outage::Freeze];
        let deck: Vec<_> = outages.iter().flat_map(|outage| [(0, *outage), (1, *outage)]).collect();
        tally.deal(&deck, at_least, rng, |(server, outage), rng| {
            sleep(millis(rng, 1000));
            outage.strike(servers[server], rng);
            // Outages in close succession could keep a lane from ever recovering.
            let goal = lsn(&servers[0].flushed_lsn());
            while !tally.has_failed() && tally.any_slot(|it| it.confirmed < goal) {
                sleep(TICK);
            }
            format!("{}{outage:?}", ["Source", "Target"][server])
        });
        dealers.fetch_sub(1, SeqCst);
    });
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { truth, tally, took, .. } = self;
        for (name, count) in tally.faults.lock().unwrap().iter() {
            writeln!(out, "{count:6} {name}")?;
        }
        let transactions = truth.iter().filter(|event| event.last).count();
        writeln!(
            out,
            "{:6} faults in {took:.0?}, over {transactions} transactions",
            tally.struck()
        )?;
        let exits = &tally.temporary_exits;
        let slowest = tally.slowest_recovery.lock().unwrap();
        writeln!(out, "{exits:?} exits with 75; slowest recovery {slowest:.1?} of {RECOVERY:?}")
    }
}
