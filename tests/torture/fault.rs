//! The faults, and the bounds within which walstep must get over them.

use std::thread::sleep;
use std::time::Duration;

use crate::backfill;
use crate::handler::{Handler, Mishap};
use crate::lane::Lane;
use crate::link::{Harm, Link, Toward, Trap};
use crate::migration::Migration;
use crate::sink::Sink;
use crate::stray;
use crate::support::{Pg, PostgresControl, Rng};
use crate::workload::LARGE;

/// `--timeout` and `wal_sender_timeout`, short so that a fault is soon over.
pub const TIMEOUT: Duration = Duration::from_millis(500);
pub const WAL_SENDER_TIMEOUT: Duration = Duration::from_secs(2);

/// What a loaded machine may add to any bound.
const SLACK: Duration = Duration::from_secs(10);

/// From the end of a fault until all before it is acknowledged. The longest back-off is 30 s,
/// and the attempt after it may meet a fault that has struck a server.
pub const RECOVERY: Duration = Duration::from_secs(75);

/// Before Postgres 18, a shutdown waits this long for a connection that was accepted during it and
/// has sent nothing, which is what a silent link makes of a login. The default is a minute.
pub const AUTHENTICATION_TIMEOUT: (&str, &str) = ("authentication_timeout", "8s");

/// The time that a fast shutdown may wait for walstep.
const SHUTDOWN: Duration = Duration::from_secs(10).saturating_add(SLACK);

/// A fault that strikes one walstep, or one of its sinks.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    KillAtStart,
    KillInLargeTransaction,
    Terminate,
    FullDisk,
    SourceLinkCut,
    SourceLinkSilent,
    SinkLinkCut,
    SinkUnreachable,
    SinkHangs,
    SinkAcceptsWithoutAnswer,
    SinkAcceptsLate,
    SinkFails,
    PipeFull,
    PipeClosed,
    FileRotated,
    RedisCrashes,
    PoolerCrashes,
    KillInLoad,
    StrayWrite,
    KillInRepair,
    KillInBackfill,
    Reload,
    /// Another host takes over, with no state folder, while the first is still alive.
    HostCutOff,
    HostFreezes,
    Handler(Mishap),
}

impl Fault {
    /// Each fault once, if it can strike any of these sinks.
    pub fn all_for(sinks: &[Sink]) -> Vec<Self> {
        use Fault::*;
        let mut faults = vec![Kill, KillAtStart, KillInLargeTransaction, Terminate, FullDisk];
        faults.extend([SourceLinkCut, SourceLinkSilent, SinkLinkCut, SinkUnreachable, SinkHangs]);
        faults.extend([SinkAcceptsWithoutAnswer, SinkAcceptsLate, SinkFails]);
        faults.extend([PipeFull, PipeClosed, FileRotated, RedisCrashes, PoolerCrashes]);
        faults.extend([KillInLoad, StrayWrite, KillInRepair, KillInBackfill, Reload]);
        // A file, a pipe and a handler belong to their host.
        if sinks.iter().all(|sink| sink.link().is_some()) {
            faults.extend([HostCutOff, HostFreezes]);
        }
        faults.extend([Mishap::Fails, Mishap::Hangs, Mishap::DiesAfterItsWork].map(Handler));
        faults.retain(|fault| sinks.iter().any(|sink| fault.can_strike(sink)));
        faults
    }

    fn can_strike(self, sink: &Sink) -> bool {
        use Fault::*;
        match self {
            Kill | KillAtStart | KillInLargeTransaction | Terminate | FullDisk => true,
            SourceLinkCut | SourceLinkSilent | HostCutOff | HostFreezes | Reload => true,
            KillInBackfill => !matches!(sink, Sink::Copy(..) | Sink::Ntfy(..)),
            SinkLinkCut | SinkUnreachable | SinkHangs => sink.link().is_some(),
            SinkAcceptsWithoutAnswer | SinkAcceptsLate => sink.link().is_some(),
            SinkFails => matches!(sink, Sink::Webhook(_) | Sink::Ntfy(..) | Sink::Redis(..)),
            PipeFull | PipeClosed => matches!(sink, Sink::Stdout(_)),
            FileRotated => matches!(sink, Sink::File(_)),
            RedisCrashes => matches!(sink, Sink::Redis(..)),
            PoolerCrashes => matches!(sink, Sink::Copy(.., Some(_))),
            KillInLoad | StrayWrite | KillInRepair => matches!(sink, Sink::Copy(..)),
            Handler(_) => matches!(sink, Sink::Handler(_)),
        }
    }

    /// Returns when the fault has struck, and its cause is gone.
    pub fn strike(self, lane: &mut Lane, rng: &mut Rng) {
        let exposed = (0..lane.sinks.len()).filter(|&at| self.can_strike(&lane.sinks[at]));
        let at = *rng.pick(&exposed.collect::<Vec<_>>());
        let source_link = Side::Source;
        let sink_link = Side::Sink(at);
        let moment = millis(rng, 40);
        let outage = millis(rng, 700);
        let cut = Harm::Cut(rng.below(100));
        let way = *rng.pick(&[Toward::Server, Toward::Client]);
        let spare = rng.below(8);
        let trap = |toward, harm| Trap { toward, spare, harm };
        match self {
            Self::Kill => {
                lane.end(libc::SIGKILL);
                sleep(outage);
            }
            Self::KillAtStart => {
                lane.end(libc::SIGKILL);
                sleep(outage / 2);
                lane.tend();
                sleep(moment * 2);
                lane.end(libc::SIGKILL);
            }
            Self::KillInLargeTransaction => {
                lane.await_burst(LARGE);
                sleep(moment);
                lane.end(libc::SIGKILL);
            }
            Self::Terminate => lane.end(libc::SIGTERM),
            Self::FullDisk => fill_disk(lane, rng, outage),
            Self::SourceLinkCut => spring(lane, source_link, trap(way, cut)),
            Self::SourceLinkSilent => spring(lane, source_link, trap(way, Harm::Silence)),
            Self::SinkLinkCut => spring(lane, sink_link, trap(way, cut)),
            Self::SinkHangs => spring(lane, sink_link, trap(Toward::Server, Harm::Silence)),
            Self::SinkAcceptsWithoutAnswer => {
                spring(lane, sink_link, trap(Toward::Client, Harm::Silence));
            }
            Self::SinkAcceptsLate => {
                spring(lane, sink_link, trap(Toward::Server, Harm::Delay(outage)));
            }
            Self::SinkUnreachable | Self::SinkFails | Self::PipeFull => {
                let status = *rng.pick(&[408, 429, 500, 502, 503]);
                // Long enough to fill a pipe, or for a route to be left behind.
                let is_long = matches!(self, Self::PipeFull) || lane.sinks.len() > 1;
                self.impair(&mut lane.sinks[at], Some(status));
                lane.pass(if is_long { outage * 5 } else { outage });
                self.impair(&mut lane.sinks[at], None);
            }
            Self::PipeClosed => {
                let Sink::Stdout(pipe) = &lane.sinks[at] else { unreachable!() };
                pipe.close();
                lane.await_good_exit();
            }
            Self::FileRotated => {
                // Before and after, no kill leaves half a transaction in a file out of reach.
                lane.recover();
                lane.wait("the file is there to rotate", RECOVERY, |lane| {
                    match &mut lane.sinks[at] {
                        Sink::File(files) => files.rotate(),
                        _ => unreachable!(),
                    }
                });
                lane.recover();
            }
            Self::RedisCrashes => {
                let Sink::Redis(_, redis) = &mut lane.sinks[at] else { unreachable!() };
                redis.server.restart().expect("Redis restarts");
            }
            Self::PoolerCrashes => {
                let pooler = lane.sinks[at].pooler().unwrap();
                pooler.bouncer.server.restart().expect("PgBouncer restarts");
            }
            Self::KillInLoad => {
                lane.wait("the table is rewritten", RECOVERY, |lane| {
                    Migration::RewriteTable.apply(&lane.source.db, rng)
                });
                // Most of what a load sends are the rows, of some twenty bytes each.
                lane.await_burst(10_000);
                sleep(moment);
                lane.end(libc::SIGKILL);
            }
            Self::StrayWrite => {
                stray::damage(lane, at, rng);
                stray::repair(lane, at);
            }
            Self::KillInRepair => {
                let changed = stray::damage(lane, at, rng);
                stray::kill_a_repair(lane, at, changed, rng);
            }
            Self::KillInBackfill => {
                let span = backfill::strike(lane, at, rng);
                lane.backfills[at].push(span);
            }
            Self::Reload => {
                lane.wait("the stream has run on this host", RECOVERY, |lane| lane.has_run_here());
                lane.command(None, &["reload"]);
            }
            Self::HostCutOff | Self::HostFreezes => {
                let mut former = lane.move_to_another_host();
                if matches!(self, Self::HostFreezes) {
                    former.walstep.signal(libc::SIGSTOP);
                    lane.pass(WAL_SENDER_TIMEOUT + outage * 2);
                }
                former.source_link.set_down(true);
                former.walstep.signal(libc::SIGCONT);
                lane.pass(outage);
                let log = former.walstep.kill().stderr;
                assert!(!log.contains("panicked"), "on its former host: {log}");
            }
            Self::Handler(mishap) => {
                handlers(lane).for_each(|handler| handler.ask_for(mishap));
                lane.wait("the handlers are called", RECOVERY, |lane| {
                    handlers(lane).all(|handler| handler.has_had(mishap))
                });
            }
        }
    }

    /// Puts a sink out of order, or with `None` in order again.
    fn impair(self, sink: &mut Sink, status: Option<u16>) {
        match (self, sink) {
            (Self::PipeFull, Sink::Stdout(pipe)) => pipe.stalled = status.is_some(),
            (Self::SinkFails, Sink::Webhook(endpoint) | Sink::Ntfy(endpoint, _)) => {
                endpoint.answer_with(status.unwrap_or(200));
            }
            (Self::SinkFails, Sink::Redis(_, redis)) => {
                redis.run(&format!("CONFIG SET maxmemory {}", u8::from(status.is_some())));
            }
            (_, sink) => sink.link().unwrap().set_down(status.is_some()),
        }
    }
}

fn handlers<'a>(lane: &'a Lane) -> impl Iterator<Item = &'a Handler> {
    lane.sinks.iter().filter_map(|sink| if let Sink::Handler(it) = sink { Some(it) } else { None })
}

#[derive(Clone, Copy)]
enum Side {
    Source,
    Sink(usize),
}

impl Side {
    /// A link, and for how long walstep may wait on it in silence.
    fn of<'a>(self, lane: &'a Lane) -> (&'a Link, Duration) {
        let Self::Sink(at) = self else {
            return (&lane.source_link, (4 * WAL_SENDER_TIMEOUT).max(12 * TIMEOUT));
        };
        let sink = &lane.sinks[at];
        (sink.link().unwrap(), if matches!(sink, Sink::Copy(..)) { 12 * TIMEOUT } else { TIMEOUT })
    }
}

/// A silent connection is never mended: walstep must give it up by itself. That of its health
/// checks it merely leaves open, which shows in a stream that goes on without it.
fn spring(lane: &mut Lane, side: Side, trap: Trap) {
    let (link, bound) = side.of(lane);
    link.lay(trap);
    lane.wait("the link carries traffic", RECOVERY, |lane| side.of(lane).0.has_sprung());
    let mut goal = None;
    lane.wait("a silent connection is given up", bound + SLACK, |lane| {
        goal = goal.or(lane.wal_end);
        let goes_on =
            matches!(side, Side::Source) && goal.is_some_and(|it| lane.was_seen_at(it + 1));
        goes_on || !side.of(lane).0.client_is_left_waiting()
    });
}

/// Leaves no room at all, or enough for the start of a line, or for part of a large transaction.
fn fill_disk(lane: &mut Lane, rng: &mut Rng, outage: Duration) {
    let size = |sink: &Sink| if let Sink::File(files) = sink { files.size() } else { 0 };
    let used: u64 = lane.sinks.iter().map(size).sum();
    let room = rng.below(LARGE as usize / 2) as u64;
    let (limit, awaits_large) =
        *rng.pick(&[(0, false), (used + room % 2000, false), (used + room, true)]);
    // A disk fills by whole sectors, while this limit would cut even an overwrite within one.
    lane.tend().limit_file_size(limit.next_multiple_of(512));
    if awaits_large {
        lane.await_burst(LARGE);
    }
    lane.pass(outage);
    lane.tend().limit_file_size(libc::RLIM_INFINITY);
}

/// A fault that strikes a server, and so each walstep that uses it.
#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Crash,
    Restart,
    Freeze,
}

impl Outage {
    pub fn strike(self, pg: &mut Pg, rng: &mut Rng) {
        match self {
            Self::Crash => pg.crash(),
            Self::Restart => shut_down(pg),
            Self::Freeze => {
                let _frozen = pg.freeze();
                return sleep(millis(rng, 3000));
            }
        }
        sleep(millis(rng, 300));
        pg.restart();
    }
}

/// A fast shutdown. If it is late, the failure names the server's processes that it waited for.
fn shut_down(pg: &mut Pg) {
    let postmaster = pg.server.pids().expect("the server runs")[0];
    let (stopping, stopped) = std::sync::mpsc::channel::<()>();
    let remaining = std::thread::spawn(move || {
        let _ended_or_late = stopped.recv_timeout(SHUTDOWN - Duration::from_secs(1));
        let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
        let children = read(format!("/proc/{postmaster}/task/{postmaster}/children"));
        let titles = children.split_whitespace().map(|pid| read(format!("/proc/{pid}/cmdline")));
        titles.map(|title| title.trim_matches([' ', '\0']).to_owned()).collect::<Vec<_>>()
    });
    let outcome = pg.server.stop_within(SHUTDOWN);
    drop(stopping);
    let remaining = remaining.join().unwrap();
    assert!(outcome.is_ok(), "a fast shutdown did not end: it waited for {remaining:#?}");
}

pub fn millis(rng: &mut Rng, most: usize) -> Duration {
    Duration::from_millis(rng.below(most) as u64)
}
