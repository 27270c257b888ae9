//! One walstep with its slot, and its sink or its routes. The lane is its cron, and its witness.
//!
//! Whatever a lane waits for, it keeps restarting a walstep that exits 75, and noting how far the
//! slot is confirmed against what each sink holds. Any exit that no fault asked for is a failure.

use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use walstep::state::routes;

use crate::fault::{RECOVERY, TIMEOUT};
use crate::judge::{Evidence, Look};
use crate::link::Link;
use crate::migration;
use crate::sink::{Probe, Sink};
use crate::stray;
use crate::support::{Db, Done, Pg, Rig, Running, lsn, sandbox};
use crate::trial::Tally;

pub const TICK: Duration = Duration::from_millis(30);
/// The name of the lane that has several sinks.
pub const ROUTES: &str = "routes";
const CONFIG: &str = "routes.toml";
const OLD_TRANSACTIONS: &str = "
    SELECT string_agg(concat_ws(', ', application_name, state, wait_event, left(query, 80)), '; ')
    FROM pg_stat_activity WHERE xact_start < now() - interval '30 s'";

#[derive(Clone, Copy)]
pub struct Slot {
    pub confirmed: u64,
    pub wal_end: u64,
}

pub struct Lane<'a> {
    /// First, so that it stops before its folder goes.
    walstep: Option<Running>,
    name: &'static str,
    pub sinks: Vec<Sink>,
    pub source_link: Link,
    /// The end of the source's WAL at the last look; `None` if it was away.
    pub wal_end: Option<u64>,
    /// Whether a fault has asked the present walstep to leave with exit 0.
    dismissed: bool,
    /// A repair that finds no `run` takes the stream, and a `run` then leaves with exit 0.
    is_repairing: bool,
    /// Those at each sink.
    looks: Vec<Vec<Look>>,
    pub backfills: Vec<Vec<RangeInclusive<u64>>>,
    pub source: Probe,
    source_port: u16,
    rig: Rig,
    tally: &'a Tally,
}

/// A host that has lost its stream to another.
pub struct FormerHost {
    pub walstep: Running,
    pub source_link: Link,
    _rig: Rig,
}

impl<'a> Lane<'a> {
    pub fn new(source: &Pg, sinks: Vec<Sink>, tally: &'a Tally) -> Self {
        let name = if let [only] = &sinks[..] { only.name() } else { ROUTES };
        let has_copy = sinks.iter().any(|sink| sink.target().is_some());
        let tables = ["--table=stock", "--table=journal", "--table=parts", "--table=shelf"];
        let init = [&["init", "--slot", name], &tables[..if has_copy { 4 } else { 2 }]].concat();
        Rig::new(source).ok(&init);
        let (rig, source_link) = host(name, source.port());
        rig.write(CONFIG, sinks.iter().map(route).collect::<String>());
        Self {
            walstep: None,
            name,
            looks: vec![Vec::new(); sinks.len()],
            backfills: vec![Vec::new(); sinks.len()],
            sinks,
            source_link,
            wal_end: None,
            dismissed: false,
            is_repairing: false,
            source: Probe::new(source),
            source_port: source.port(),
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
                command.args(flags(&self.sinks));
                if let [Sink::Stdout(pipe)] = &mut self.sinks[..] {
                    command.stdout(pipe.renew());
                }
                // SAFETY: `signal` may be called between fork and exec.
                unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGXFSZ, libc::SIG_IGN))) };
            })
        })
    }

    /// Starts `verify --repair` for the table `shelf` of the sink `at`.
    pub fn start_repair(&mut self, at: usize) -> Running {
        self.is_repairing = true;
        self.start_for(Some(at), &["verify", "--repair", "--table=shelf"])
    }

    fn start_for(&self, sink: Option<usize>, args: &[&str]) -> Running {
        let route = sink.filter(|_| self.sinks.len() > 1).map(|at| self.sinks[at].name());
        self.rig.start_with(args, |command| {
            command.args(flags(&self.sinks)).args(route.map(|name| format!("--route={name}")));
        })
    }

    /// Runs a command beside the stream, for one sink or for all, and again while it exits 75.
    pub fn command(&mut self, sink: Option<usize>, args: &[&str]) {
        let mut running = None;
        self.wait(args[0], RECOVERY, |lane| {
            running.get_or_insert_with(|| lane.start_for(sink, args));
            let ended = running.take_if(|it| !it.is_running()).map(Running::wait);
            ended.filter(|done| done.code != Some(75)).map(|done| done.exits(0)).is_some()
        });
    }

    fn state_folder(&self) -> PathBuf {
        self.rig.path(&format!(".local/state/walstep/{}", self.name))
    }

    pub fn has_run_here(&self) -> bool {
        routes::known(&self.state_folder()).is_ok_and(|routes| !routes.is_empty())
    }

    pub fn has_requests(&self) -> bool {
        self.state_folder()
            .join("requests")
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_some())
    }

    pub fn await_wal_end(&mut self) -> u64 {
        self.wait("the source is up", RECOVERY, |lane| lane.wal_end.is_some());
        self.wal_end.unwrap_or_default()
    }

    /// The last repair has ended. Waits for a `run` that cannot have found it holding the stream.
    pub fn end_repairs(&mut self) {
        self.wait("a run has the stream", RECOVERY, |lane| !lane.tend().log().is_empty());
        self.is_repairing = false;
    }

    /// The next walstep starts with an empty state folder, beside the one that runs now.
    pub fn move_to_another_host(&mut self) -> FormerHost {
        self.tend();
        let (rig, source_link) = host(self.name, self.source_port);
        FormerHost {
            walstep: self.walstep.take().unwrap(),
            source_link: std::mem::replace(&mut self.source_link, source_link),
            _rig: std::mem::replace(&mut self.rig, rig),
        }
    }

    fn account_for(&mut self, ended: Running) {
        let Done { code, stderr, .. } = ended.wait();
        assert!(!stderr.contains("panicked"), "{}: walstep panicked: {stderr}", self.name);
        match (code, std::mem::take(&mut self.dismissed)) {
            (Some(75), _) => self.tally.note_temporary_exit(),
            // A signal can come before its handler is in place.
            (Some(0) | None, true) => {}
            (Some(0), false) if self.is_repairing && stderr.is_empty() => {}
            _ => panic!("{}: walstep ended with {code:?}: {stderr}", self.name),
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
            if self.tally.has_failed() {
                return;
            }
            assert!(started.elapsed() < RECOVERY, "{}: walstep does not end", self.name);
            self.drain_pipe();
            sleep(TICK / 6);
            // Only a write meets a closed pipe, and the writers wait while this lane seems behind.
            if started.elapsed() > TICK {
                self.look();
            }
        }
        self.dismissed = true;
        self.account_for(walstep);
    }

    /// Waits until the source has sent this much more, which takes a large transaction. None may
    /// come for a while, or walstep may be in no state to read it, so this does not wait long.
    pub fn await_burst(&mut self, bytes: u64) {
        let started = Instant::now();
        let goal = self.source_link.bytes_to_client() + bytes;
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
        let started = Instant::now();
        let mut goal = None;
        self.wait("delivery resumes", RECOVERY, |lane| {
            goal = goal.or(lane.wal_end);
            goal.is_some_and(|goal| lane.was_seen_at(goal))
        });
        self.tally.note_recovery(started.elapsed());
    }

    /// A copy is not seen before its first load, wherever its slot may be.
    pub fn was_seen_at(&self, position: u64) -> bool {
        self.looks.iter().all(|looks| looks.last().is_some_and(|look| look.confirmed >= position))
    }

    pub fn pass(&mut self, time: Duration) {
        let started = Instant::now();
        self.wait("time passes", Duration::MAX, |_| started.elapsed() >= time);
    }

    /// Fails if the wait outlives its bound. A walstep that is delivering a backlog is busy, not
    /// stuck, and gets a few bounds more. Returns at once if the run has failed elsewhere.
    pub fn wait(&mut self, what: &str, bound: Duration, mut holds: impl FnMut(&mut Self) -> bool) {
        let started = Instant::now();
        let mut marks = self.marks();
        let mut bounds = 1;
        while !self.tally.has_failed() {
            let tick = Instant::now();
            self.tend();
            self.drain_pipe();
            self.look();
            if holds(self) {
                return;
            }
            if started.elapsed() / bounds > bound {
                let earlier = std::mem::replace(&mut marks, self.marks());
                let name = self.name;
                assert!(
                    marks != earlier && bounds < 5,
                    "{name}: not within {bound:?}: {what}\nbytes behind: {:?}\nold transactions: {:?}",
                    self.tally.lags(),
                    self.source.ask(OLD_TRANSACTIONS)
                );
                bounds += 1;
            }
            sleep(TICK.saturating_sub(tick.elapsed()));
        }
    }

    fn marks(&mut self) -> Vec<Option<u64>> {
        self.sinks.iter_mut().map(Sink::mark).collect()
    }

    fn drain_pipe(&mut self) {
        if let [Sink::Stdout(pipe)] = &mut self.sinks[..] {
            pipe.drain();
        }
    }

    /// Reads the slot first: each sink must already hold whatever that confirms.
    fn look(&mut self) {
        let row = self.source.ask(&format!(
            "SELECT confirmed_flush_lsn, pg_current_wal_flush_lsn()
             FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        ));
        let row = row.as_ref().and_then(|row| row.split_once('|'));
        let slot = row.map(|(slot, end)| Slot { confirmed: lsn(slot), wal_end: lsn(end) });
        self.wal_end = slot.map(|slot| slot.wal_end);
        let Some(slot @ Slot { confirmed, .. }) = slot else { return };
        self.tally.note_slot(self.name, slot);
        for (sink, looks) in self.sinks.iter_mut().zip(&mut self.looks) {
            if looks.last().is_none_or(|look| look.confirmed != confirmed) {
                looks.extend(sink.mark().map(|mark| Look { confirmed, mark }));
            }
        }
    }

    /// Lets walstep deliver through `end` and finish its loads, and stops it.
    pub fn finish(&mut self, end: u64) {
        self.wait("the last transaction is acknowledged", RECOVERY, |lane| lane.was_seen_at(end));
        // If a copy never comes to agree, the judge says how it differs.
        let started = Instant::now();
        self.wait("the copies agree", Duration::MAX, |lane| {
            let mut copies = lane.sinks.iter().filter_map(|sink| migrated(sink, &lane.source.db));
            copies.all(|[source, copy]| source == copy) || started.elapsed() > RECOVERY
        });
        self.end(libc::SIGTERM);
    }

    pub fn evidence(&mut self) -> Vec<Evidence> {
        let prefix = if self.sinks.len() > 1 { "the route " } else { "" };
        let evidence = |((sink, looks), backfills): ((&mut Sink, &Vec<Look>), &Vec<_>)| Evidence {
            backfills: backfills.clone(),
            sink: format!("{prefix}{}", sink.name()),
            holdings: sink.holdings(),
            looks: looks.clone(),
            migrated: migrated(sink, &self.source.db),
            leaks: sink.pooler().map_or(Vec::new(), |it| it.leaks.iter().cloned().collect()),
        };
        self.sinks.iter_mut().zip(&self.looks).zip(&self.backfills).map(evidence).collect()
    }
}

/// A machine with a state folder and a link to the source of its own.
fn host(slot: &str, source_port: u16) -> (Rig, Link) {
    let link = Link::to(source_port);
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", link.port());
    let rig = Rig::bare().with_env("WALSTEP_SOURCE", url).with_env("WALSTEP_SLOT", slot);
    let programs = sandbox::find_postgres().unwrap();
    let rig = rig.with_env("PATH", format!("{}:/usr/bin:/bin", programs.display()));
    (rig.with_env("WALSTEP_TIMEOUT", format!("{}ms", TIMEOUT.as_millis())), link)
}

fn flags(sinks: &[Sink]) -> Vec<String> {
    match sinks {
        [only] => only.settings().iter().map(|(key, it)| format!("--{key}={it}")).collect(),
        _ => vec![format!("--config={CONFIG}")],
    }
}

fn migrated(sink: &Sink, source: &Db) -> Option<[Vec<String>; 2]> {
    Some(
        [source, sink.target()?]
            .map(|db| [migration::contents(db, source), stray::contents(db)].concat()),
    )
}

/// Batches keep a handler that is started for each hand-over from setting a crawling pace.
fn route(sink: &Sink) -> String {
    let when =
        sink.target().is_none().then(|| ("when", "table != 'parts' and table != 'shelf'".into()));
    let lines =
        sink.settings().into_iter().chain(when).map(|(key, value)| format!("{key} = {value:?}\n"));
    format!("[[route]]\nname = {:?}\nbatch = 100\n{}", sink.name(), lines.collect::<String>())
}
