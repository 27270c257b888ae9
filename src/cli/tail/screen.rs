//! Standard output, which all of `tail`'s routes share: JSON in a pipe, and text on a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::gather::Gatherer;
use super::item::{Item, RouteLabel};
use super::json;
use super::terminal::Terminal;
use crate::error::{Error, Result};
use crate::pipeline::Shared;
use crate::protocol::lsn::Lsn;
use crate::route::message_numbers::MessageNumbers;
use crate::runtime::env::Env;
use crate::runtime::{units, watchdog};

const TICK: Duration = Duration::from_millis(50);

pub(super) struct Screen {
    routes: Vec<RouteLabel>,
    terminal: Option<Mutex<(Gatherer, Terminal)>>,
    /// Set if rows must wait for several routes.
    pipeline: OnceLock<Arc<Shared>>,
    /// How many rejections would stop `run`, for lack of a dead-letter file.
    stops: AtomicU64,
    is_blank: AtomicBool,
}

impl Screen {
    pub fn new(env: &Env, routes: Vec<RouteLabel>) -> Self {
        let color = env.get("NO_COLOR").is_none() && env.get("TERM") != Some("dumb");
        let terminal = || Mutex::new((Gatherer::default(), Terminal::new(color)));
        Screen {
            routes,
            terminal: io::stdout().is_terminal().then(terminal),
            pipeline: OnceLock::new(),
            stops: AtomicU64::new(0),
            is_blank: AtomicBool::new(true),
        }
    }

    /// Watches the routes' positions, since a route that filters a transaction out makes no call.
    pub fn follow(self: &Arc<Self>, pipeline: Arc<Shared>) -> Result<()> {
        if self.terminal.is_none() || self.routes.len() == 1 {
            return Ok(());
        }
        self.pipeline.get_or_init(|| pipeline);
        let screen = self.clone();
        watchdog::spawn("screen", move || {
            // After a failed write, the next item meets the same failure, which ends `tail`.
            while screen.show_due(Some(Instant::now())).is_ok() {
                thread::sleep(TICK);
            }
        })
    }

    /// `None` unless the route's events must be matched with those of other routes.
    pub fn message_numbers(&self, route: usize) -> Option<Arc<MessageNumbers>> {
        let terminal = self.terminal.as_ref().filter(|_| self.routes.len() > 1)?;
        Some(terminal.lock().0.message_numbers(route))
    }

    pub fn count_stop(&self) {
        self.stops.fetch_add(1, Ordering::Relaxed);
    }

    pub fn show(&self, item: &Item<'_>) -> Result<()> {
        self.is_blank.store(false, Ordering::Relaxed);
        let Some(terminal) = &self.terminal else {
            let mut text = Vec::new();
            json::write(self.routes[item.route].name.as_deref(), item, &mut text);
            return print(&text);
        };
        terminal.lock().0.add(item, Instant::now());
        self.show_due(Some(Instant::now()))
    }

    /// Prints the rows that wait no longer. With no `now`, `tail` is ending, and none waits.
    pub fn show_due(&self, now: Option<Instant>) -> Result<()> {
        let Some(terminal) = &self.terminal else { return Ok(()) };
        let routes = self.pipeline.get().into_iter().flat_map(|pipeline| &pipeline.routes);
        let offered = routes.map(|route| route.position.lsns().offered).min();
        let (gatherer, terminal) = &mut *terminal.lock();
        while let Some(gathered) = gatherer.take_due(offered.unwrap_or(Lsn(u64::MAX)), now) {
            print(terminal.text(gathered, &self.routes).as_bytes())?;
        }
        Ok(())
    }

    /// Gives the result of `tail --once`: an error if a rejection would stop `run --once`.
    pub fn finish(&self) -> Result<()> {
        if self.is_blank.load(Ordering::Relaxed) {
            log::info!(
                "nothing would be sent: no change is waiting, or none passes --when or --rows"
            );
        }
        match self.stops.load(Ordering::Relaxed) {
            0 => Ok(()),
            stops => {
                Err(Error::fatal(format!("`run` would stop: {}", units::count(stops, "rejection")))
                    .fix("Fix the cause, which is shown with the event, or add --dead-letter"))
            }
        }
    }
}

fn print(text: &[u8]) -> Result<()> {
    io::stdout().write_all(text).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::stopped(),
        _ => Error::fatal(format!("cannot write to stdout: {error}")),
    })
}
