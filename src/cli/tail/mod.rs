//! `tail`: shows what each route would send, and delivers nothing.
//!
//! `tail` differs from `run` in three ways. The pipeline reads a temporary copy of the slot, which
//! the server drops with the connection. Positions move in memory only, so no lock is needed. And
//! each sink only renders: it is never opened, and nothing is sent to it.

mod json;
mod terminal;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::guards;
use crate::config::{Config, Settings};
use crate::error::{Error, Result};
use crate::model::id::Id;
use crate::pipeline::{Goal, Pipeline, Shared};
use crate::protocol::lsn::Lsn;
use crate::route::config::{RouteConfig, Target};
use crate::runtime::env::Env;
use crate::runtime::units;
use crate::sink::{Inspect, Request, Sink, Subject, Unit};
use crate::source::slot::SlotLink;
use crate::state::position::Position;
use crate::state::{record, routes};
use terminal::Terminal;

pub fn run(settings: &Settings, route: Option<&str>, goal: Goal) -> Result<ExitCode> {
    let config = settings.config_to_preview(goal != Goal::Follow)?;
    if route.is_some() {
        guards::chosen_route(&config, route)?;
    }
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let Config { stream, routes, .. } = config;
    let screen = Arc::new(Screen::new(settings.env()));
    let is_named = !matches!(&routes[..], [only] if only.name == routes::DEFAULT);
    let chosen = routes.into_iter().filter(|it| route.is_none_or(|name| name == it.name));
    let routes = chosen.map(|route| divert(route, is_named, &screen)).collect();
    Pipeline::new(stream, routes, None, goal)?.pursue_goal("showing what would go", copy_slot)?;
    screen.finish().map(|()| ExitCode::SUCCESS)
}

/// Connects to a temporary copy of the slot. Advances each route's position to the copy's confirmed
/// LSN, since a running `run` may have consumed more.
fn copy_slot(shared: &Shared) -> Result<SlotLink> {
    let reading = SlotLink::to_a_copy(&shared.options.source)?;
    for route in &shared.routes {
        let _scope = route.log_scope();
        if (Lsn(1)..reading.confirmed).contains(&route.position.lsns().offered) {
            log::warn!("what `run` delivered while the link was down is not shown");
        }
        let folder = routes::folder(&shared.options.folder, &route.name);
        let saved = record::read_if_intact::<Position>(&folder)?;
        if saved.is_some_and(|saved| saved.delivered < reading.confirmed) {
            log::warn!("the slot is past the saved position: `run` will report a gap");
        }
        route.position.update(|position| {
            position.finish(reading.confirmed);
            // `tail` consumes nothing, so disable the checks for a restored source or a new sink.
            position.last_commit = None;
            position.change_sink(route.kind.name);
        })?;
    }
    Ok(reading)
}

/// Shows all that a route would send or dead-letter. With `is_named`, lines have the route's name.
fn divert(route: RouteConfig, is_named: bool, screen: &Arc<Screen>) -> RouteConfig {
    let Target::Events(mut events) = route.target else { return route };
    let name = is_named.then(|| route.name.clone());
    let would_stop = events.dead_letter.is_none();
    events.sink =
        Box::new(Preview { sink: events.sink, route: name.clone(), screen: screen.clone() });
    let screen = screen.clone();
    events.on_rejection = Some(Box::new(move |lines, error| {
        screen.stops.fetch_add(would_stop.into(), Ordering::Relaxed);
        screen.show(&Item {
            route: name.as_deref(),
            events: Events::Lines(lines),
            outcome: Outcome::Rejected(error),
        })
    }));
    // With one transaction at a time, the lines of all routes appear in commit order.
    RouteConfig { target: Target::Events(events), batch: 1, ..route }
}

/// Some events to show, and what `run` would do with them.
struct Item<'a> {
    /// `None` if the stream has only the default route.
    route: Option<&'a str>,
    events: Events<'a>,
    outcome: Outcome<'a>,
}

enum Events<'a> {
    /// JSON, each line with its newline.
    Lines(&'a [u8]),
    /// One notification for a whole transaction, or the digest of what `--limit` held back.
    Counted { first: Id, count: u64, subject: &'a Subject<'a> },
}

enum Outcome<'a> {
    /// The events would be sent unchanged, with no template.
    AsItIs,
    /// The JSON that the sink's templates give.
    Rendered(&'a [u8]),
    Rejected(&'a Error),
}

fn each_line(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines.split(|&byte| byte == b'\n').filter(|line| !line.is_empty())
}

/// Stands in for a sink, and shows each request as that sink renders it.
struct Preview {
    sink: Box<dyn Sink>,
    route: Option<String>,
    screen: Arc<Screen>,
}

impl Sink for Preview {
    fn unit(&self) -> Unit {
        self.sink.unit()
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let rendered = self.render(request)?;
        self.screen.show(&Item {
            route: self.route.as_deref(),
            events: match (&request.lines[..], &request.subject) {
                ([], Some(subject)) => {
                    Events::Counted { first: request.first, count: request.count, subject }
                }
                (lines, _) => Events::Lines(lines),
            },
            outcome: rendered.as_deref().map_or(Outcome::AsItIs, Outcome::Rendered),
        })
    }
}

impl Inspect for Preview {
    fn describe(&self) -> String {
        self.sink.describe()
    }

    fn render(&self, request: &Request) -> Result<Option<Vec<u8>>> {
        self.sink.render(request)
    }
}

/// Standard output, which all routes share.
struct Screen {
    terminal: Option<Mutex<Terminal>>,
    /// How many rejections would stop `run`, for lack of a dead-letter file.
    stops: AtomicU64,
    is_blank: AtomicBool,
}

impl Screen {
    fn new(env: &Env) -> Self {
        let color = env.get("NO_COLOR").is_none() && env.get("TERM") != Some("dumb");
        let terminal = io::stdout().is_terminal().then(|| Mutex::new(Terminal::new(color)));
        Screen { terminal, stops: AtomicU64::new(0), is_blank: AtomicBool::new(true) }
    }

    /// Gives the result of `tail --once`: an error if a rejection would stop `run --once`.
    fn finish(&self) -> Result<()> {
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

    fn show(&self, item: &Item<'_>) -> Result<()> {
        self.is_blank.store(false, Ordering::Relaxed);
        let mut text = Vec::new();
        match &self.terminal {
            Some(terminal) => text = terminal.lock().text(item).into(),
            None => json::write(item, &mut text),
        }
        io::stdout().write_all(&text).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::stopped(),
            _ => Error::fatal(format!("cannot write to stdout: {error}")),
        })
    }
}
