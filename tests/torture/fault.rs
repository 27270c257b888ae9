//! The faults, and the bounds within which walstep must get over them.

use std::thread::sleep;
use std::time::Duration;

use crate::lane::Lane;
use crate::link::{Harm, Link, Toward, Trap};
use crate::sink::Sink;
use crate::support::{Pg, Rng};
use crate::workload::LARGE;

/// `--timeout` and `wal_sender_timeout`, short so that a fault is soon over.
pub const TIMEOUT: Duration = Duration::from_millis(500);
pub const WAL_SENDER_TIMEOUT: Duration = Duration::from_secs(2);

/// What a loaded machine may add to any bound.
const SLACK: Duration = Duration::from_secs(10);

/// From the end of a fault until all before it is acknowledged. The longest back-off is 30 s,
/// and the attempt after it may meet a fault that has struck a server.
pub const RECOVERY: Duration = Duration::from_secs(75);

/// The time that a fast shutdown may wait for walstep, which holds a hand-over's link for 10 s.
const SHUTDOWN: Duration = Duration::from_secs(10).saturating_add(SLACK);

/// A fault that strikes one walstep, or its sink.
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
}

impl Fault {
    pub fn all_for(sink: &Sink) -> Vec<Self> {
        use Fault::*;
        let mut faults = vec![Kill, KillAtStart, KillInLargeTransaction, Terminate, FullDisk];
        faults.extend([SourceLinkCut, SourceLinkSilent]);
        if sink.link().is_some() {
            faults.extend([SinkLinkCut, SinkUnreachable, SinkHangs]);
            faults.extend([SinkAcceptsWithoutAnswer, SinkAcceptsLate]);
        }
        match sink {
            Sink::Stdout(_) => faults.extend([PipeFull, PipeClosed]),
            Sink::File(_) => faults.push(FileRotated),
            Sink::Webhook(_) | Sink::Ntfy(..) => faults.push(SinkFails),
            Sink::Copy(..) => {}
        }
        faults
    }

    /// Returns when the fault has struck, and its cause is gone.
    pub fn strike(self, lane: &mut Lane, rng: &mut Rng) {
        let (moment, outage) = (millis(rng, 40), millis(rng, 700));
        let (cut, way) = (Harm::Cut(rng.below(100)), *rng.pick(&[Toward::Server, Toward::Client]));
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
                self.impair(&mut lane.sink, Some(status));
                lane.pass(if matches!(self, Self::PipeFull) { outage * 5 } else { outage });
                self.impair(&mut lane.sink, None);
            }
            Self::PipeClosed => {
                let Sink::Stdout(pipe) = &lane.sink else { unreachable!() };
                pipe.close();
                lane.await_good_exit();
            }
            Self::FileRotated => {
                // Before and after, no kill leaves half a transaction in a file out of reach.
                lane.recover();
                lane.wait("the file is there to rotate", RECOVERY, |lane| match &mut lane.sink {
                    Sink::File(files) => files.rotate(),
                    _ => unreachable!(),
                });
                lane.recover();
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
            (_, sink) => sink.link().unwrap().set_down(status.is_some()),
        }
    }
}

/// A link, and for how long walstep may wait on it in silence.
type Side = for<'a> fn(&'a Lane) -> (&'a Link, Duration);

fn source_link<'a>(lane: &'a Lane) -> (&'a Link, Duration) {
    (&lane.source_link, (4 * WAL_SENDER_TIMEOUT).max(12 * TIMEOUT))
}

fn sink_link<'a>(lane: &'a Lane) -> (&'a Link, Duration) {
    let bound = if matches!(lane.sink, Sink::Copy(..)) { 12 * TIMEOUT } else { TIMEOUT };
    (lane.sink.link().unwrap(), bound)
}

/// A silent connection is never mended: walstep must give it up by itself.
fn spring(lane: &mut Lane, side: Side, trap: Trap) {
    let (link, bound) = side(lane);
    link.lay(trap);
    lane.wait("the link carries traffic", RECOVERY, |lane| side(lane).0.has_sprung());
    lane.wait("a silent connection is given up", bound + SLACK, |lane| {
        !side(lane).0.client_is_left_waiting()
    });
}

/// Leaves no room at all, or enough for the start of a line, or for part of a large transaction.
fn fill_disk(lane: &mut Lane, rng: &mut Rng, outage: Duration) {
    let used = if let Sink::File(files) = &lane.sink { files.size() } else { 0 };
    let room = rng.below(LARGE as usize / 2) as u64;
    let (limit, awaits_large) =
        *rng.pick(&[(0, false), (used + room % 2000, false), (used + room, true)]);
    lane.limit_file_size(limit);
    if awaits_large {
        lane.await_burst(LARGE);
    }
    lane.pass(outage);
    lane.limit_file_size(libc::RLIM_INFINITY);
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
            Self::Restart => pg.server.stop_within(SHUTDOWN).expect("a fast shutdown ends"),
            Self::Freeze => {
                let _frozen = pg.freeze();
                return sleep(millis(rng, 3000));
            }
        }
        sleep(millis(rng, 300));
        pg.restart();
    }
}

pub fn millis(rng: &mut Rng, most: usize) -> Duration {
    Duration::from_millis(rng.below(most) as u64)
}
