//! One walstep with its slot and its sink. The lane is its cron, and its witness.
//!
//! Whatever a lane waits for, it keeps restarting a walstep that exits 75, and noting how far the
//! slot is confirmed against what the sink holds. Any exit that no fault asked for is a failure.

use std::os::unix::process::CommandExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::fault::{RECOVERY, TIMEOUT};
use crate::judge::{Evidence, Look};
use crate::link::Link;
use crate::sink::{Probe, Sink};
use crate::support::{Done, Pg, Rig, Running, lsn};
use crate::trial::Tally;

pub const TICK: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
pub struct Slot {
    pub confirmed: u64,
    pub wal_end: u64,
}

pub struct Lane<'a> {
    /// First, so that it stops before its folder goes.
    walstep: Option<Running>,
    pub sink: Sink,
    pub source_link: Link,
    /// The end of the source's WAL at the last look; `None` if it was away.
    wal_end: Option<u64>,
    /// Whether a fault has asked the present walstep to leave with exit 0.
    dismissed: bool,
    looks: Vec<Look>,
    source: Probe,
    rig: Rig,
    tally: &'a Tally,
}

impl<'a> Lane<'a> {
    pub fn new(source: &Pg, sink: Sink, tally: &'a Tally) -> Self {
        let mut rig = Rig::new(source).with_env("WALSTEP_SLOT", sink.name());
        rig.ok(&["init", "--table", "stock", "--table", "journal"]);
        let source_link = Link::to(source.port());
        let url = format!("postgres://postgres@127.0.0.1:{}/postgres", source_link.port());
        rig.set_env("WALSTEP_SOURCE", url);
        rig.set_env("WALSTEP_TIMEOUT", format!("{}ms", TIMEOUT.as_millis()));
        Self {
            walstep: None,
            sink,
            source_link,
            wal_end: None,
            dismissed: false,
            looks: Vec::new(),
            source: Probe::new(source),
            rig,
            tally,
        }
    }

    /// Sees to it that a walstep runs.
    pub fn tend(&mut self) -> &mut Running {
        if let Some(ended) = self.walstep.take_if(|it| !it.is_running()) {
            self.account_for(ended);
        }
        self.walstep.get_or_insert_with(|| {
            self.rig.start_with(&["run"], |command| {
                self.sink.attach(command);
                // SAFETY: `signal` may be called between fork and exec.
                unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGXFSZ, libc::SIG_IGN))) };
            })
        })
    }

    fn account_for(&mut self, ended: Running) {
        let Done { code, stderr, .. } = ended.wait();
        assert!(!stderr.contains("panicked"), "{}: walstep panicked", self.sink.name());
        match (code, std::mem::take(&mut self.dismissed)) {
            (Some(75), _) => self.tally.note_temporary_exit(),
            // A signal can come before its handler is in place.
            (Some(0) | None, true) => {}
            _ => panic!("{}: walstep ended with {code:?}", self.sink.name()),
        }
    }

    /// Sends a signal, and waits for the exit. The next walstep starts when the lane is tended.
    pub fn end(&mut self, signal: libc::c_int) {
        self.tend().signal(signal);
        self.await_good_exit();
    }

    pub fn await_good_exit(&mut self) {
        let mut walstep = self.walstep.take().expect("a walstep was started");
        let started = Instant::now();
        while walstep.is_running() {
            assert!(started.elapsed() < RECOVERY, "{}: walstep does not end", self.sink.name());
            self.drain_pipe();
            sleep(TICK / 6);
        }
        self.dismissed = true;
        self.account_for(walstep);
    }

    /// To walstep, a write that would take any file past this size fails as on a full disk.
    pub fn limit_file_size(&mut self, bytes: u64) {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        let pid = self.tend().pid() as libc::pid_t;
        // SAFETY: the new limit outlives the call, and the old one may be null.
        let result =
            unsafe { libc::prlimit(pid, libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) };
        assert_eq!(result, 0, "prlimit: {}", std::io::Error::last_os_error());
    }

    /// Waits until the source has sent this much more, which takes a large transaction. None may
    /// come for a while, or walstep may be in no state to read it, so this does not wait long.
    pub fn await_burst(&mut self, bytes: u64) {
        let (started, goal) = (Instant::now(), self.source_link.bytes_to_client() + bytes);
        self.wait("a large transaction is sent", Duration::MAX, |lane| {
            // Many glances to a tick, or the transaction would be delivered before we knew.
            (0..TICK.as_millis()).any(|_| {
                sleep(Duration::from_millis(1));
                lane.source_link.bytes_to_client() >= goal || started.elapsed().as_secs() >= 5
            })
        });
    }

    /// Waits until all that is committed by now has been acknowledged.
    pub fn recover(&mut self) {
        let (started, mut goal) = (Instant::now(), None);
        self.wait("delivery resumes", RECOVERY, |lane| {
            goal = goal.or(lane.wal_end);
            goal.is_some_and(|goal| lane.was_seen_at(goal))
        });
        self.tally.note_recovery(started.elapsed());
    }

    /// A copy is not seen before its first load, wherever its slot may be.
    fn was_seen_at(&self, position: u64) -> bool {
        self.looks.last().is_some_and(|look| look.confirmed >= position)
    }

    pub fn pass(&mut self, time: Duration) {
        let started = Instant::now();
        self.wait("time passes", Duration::MAX, |_| started.elapsed() >= time);
    }

    /// Fails if the wait outlives its bound. A walstep that is delivering a backlog is busy, not
    /// stuck, and gets a few bounds more. Returns at once if the run has failed elsewhere.
    pub fn wait(&mut self, what: &str, bound: Duration, mut holds: impl FnMut(&mut Self) -> bool) {
        let (started, mut mark, mut bounds) = (Instant::now(), self.sink.mark(), 1);
        while !self.tally.has_failed() {
            let tick = Instant::now();
            self.tend();
            self.drain_pipe();
            self.look();
            if holds(self) {
                return;
            }
            if started.elapsed() / bounds > bound {
                let earlier = std::mem::replace(&mut mark, self.sink.mark());
                let name = self.sink.name();
                assert!(mark != earlier && bounds < 5, "{name}: not within {bound:?}: {what}");
                bounds += 1;
            }
            sleep(TICK.saturating_sub(tick.elapsed()));
        }
    }

    fn drain_pipe(&mut self) {
        if let Sink::Stdout(pipe) = &mut self.sink {
            pipe.drain();
        }
    }

    /// Reads the slot first: the sink must already hold whatever that confirms.
    fn look(&mut self) {
        let row = self.source.ask(&format!(
            "SELECT confirmed_flush_lsn, pg_current_wal_flush_lsn()
             FROM pg_replication_slots WHERE slot_name = '{}'",
            self.sink.name()
        ));
        let row = row.as_ref().and_then(|row| row.split_once('|'));
        let slot = row.map(|(slot, end)| Slot { confirmed: lsn(slot), wal_end: lsn(end) });
        self.wal_end = slot.map(|slot| slot.wal_end);
        let Some(slot @ Slot { confirmed, .. }) = slot else { return };
        self.tally.note_slot(self.sink.name(), slot);
        if self.looks.last().is_none_or(|look| look.confirmed != confirmed) {
            self.looks.extend(self.sink.mark().map(|mark| Look { confirmed, mark }));
        }
    }

    /// Lets walstep deliver through `end`, stops it, and gives what was seen.
    pub fn finish(mut self, end: u64) -> Evidence {
        self.wait("the last transaction is acknowledged", RECOVERY, |lane| lane.was_seen_at(end));
        self.end(libc::SIGTERM);
        Evidence { sink: self.sink.name(), holdings: self.sink.holdings(), looks: self.looks }
    }
}
