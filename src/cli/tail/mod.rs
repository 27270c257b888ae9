//! `tail`: shows what each route would send, and delivers nothing.
//!
//! `tail` differs from `run` in three ways. The pipeline reads a temporary copy of the slot, which
//! the server drops with the connection. Positions move in memory only, so no lock is needed. And
//! each sink only renders: it is never opened, and nothing is sent to it.

mod gather;
mod item;
mod json;
mod screen;
mod terminal;

use std::process::ExitCode;
use std::sync::Arc;

use super::guards;
use crate::config::{Config, Settings};
use crate::error::Result;
use crate::pipeline::{Goal, Pipeline, Shared};
use crate::protocol::lsn::Lsn;
use crate::route::config::{RouteConfig, Target};
use crate::sink::{Inspect, Request, Sink, Unit};
use crate::source::slot::SlotLink;
use crate::state::position::Position;
use crate::state::{record, routes};
use item::{Events, Item, Outcome, RouteLabel};
use screen::Screen;

pub fn run(settings: &Settings, route: Option<&str>, goal: Goal) -> Result<ExitCode> {
    let config = settings.config_to_preview(goal != Goal::Follow)?;
    if route.is_some() {
        guards::chosen_route(&config, route)?;
    }
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let Config { stream, mut routes, .. } = config;
    let is_named = !matches!(&routes[..], [only] if only.name == routes::DEFAULT);
    routes.retain(|it| route.is_none_or(|name| name == it.name));
    let labels = routes.iter().map(|route| RouteLabel::of(route, is_named)).collect();
    let screen = Arc::new(Screen::new(settings.env(), labels));
    let routes = routes.into_iter().enumerate().map(|(index, route)| divert(route, index, &screen));
    let pipeline = Pipeline::new(stream, routes.collect(), None, goal)?;
    screen.follow(pipeline.shared.clone())?;
    let outcome = pipeline.pursue_goal("showing what would go", copy_slot);
    outcome.and(screen.show_due(None))?;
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

/// Shows all that a route would send or dead-letter. `index` is the route's place on the screen.
fn divert(route: RouteConfig, index: usize, screen: &Arc<Screen>) -> RouteConfig {
    let Target::Events(mut events) = route.target else { return route };
    let would_stop = events.dead_letter.is_none();
    events.sink = Box::new(Preview { sink: events.sink, route: index, screen: screen.clone() });
    events.message_numbers = screen.message_numbers(index);
    let screen = screen.clone();
    events.on_rejection = Some(Box::new(move |lines, error| {
        if would_stop {
            screen.count_stop();
        }
        screen.show(&Item {
            route: index,
            events: Events::Lines(lines),
            outcome: Outcome::Rejected(error.clone()),
        })
    }));
    // With one transaction at a time, the lines of all routes appear in commit order.
    RouteConfig { target: Target::Events(events), batch: 1, ..route }
}

/// Stands in for a sink, and shows each request as that sink renders it.
struct Preview {
    sink: Box<dyn Sink>,
    route: usize,
    screen: Arc<Screen>,
}

impl Sink for Preview {
    fn unit(&self) -> Unit {
        self.sink.unit()
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let rendered = self.render(request)?;
        self.screen.show(&Item {
            route: self.route,
            events: match (&request.lines[..], &request.subject) {
                ([], Some(subject)) => {
                    Events::Counted { first: request.first, count: request.count, subject }
                }
                (lines, _) => Events::Lines(lines),
            },
            outcome: rendered.map_or(Outcome::AsItIs, Outcome::Rendered),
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
