//! The pages of `--listen`. They are made from memory alone, and hold no value of a row.
//!
//! No label needs escaping, since a route's name is only letters, digits, `_` and `-`.

use std::fmt::Display;
use std::time::Duration;

use ureq::http::StatusCode;

use super::inspector::Inspector;
use super::listen::{PLAIN, Page};
use crate::route::view::{Histogram, RouteView};
use crate::runtime::clock;
use crate::runtime::wait::poll_until;
use crate::source::slot::Slot;

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
const WAIT_FOR_FIRST_CHECKS: Duration = Duration::from_secs(1);

pub fn page(inspector: &Inspector, path: &str) -> Page {
    match path {
        "/metrics" => {
            let mut text = Text::default();
            of_stream(inspector, &mut text);
            of_routes(inspector, &mut text);
            (StatusCode::OK, PROMETHEUS, text.0)
        }
        "/healthz" => match problems(inspector).as_slice() {
            [] => (StatusCode::OK, PLAIN, "healthy\n".into()),
            problems => (StatusCode::SERVICE_UNAVAILABLE, PLAIN, problems.join("\n") + "\n"),
        },
        _ => (StatusCode::NOT_FOUND, PLAIN, "Try /metrics or /healthz.\n".into()),
    }
}

/// A stream is not healthy before every check has run.
fn problems(inspector: &Inspector) -> Vec<String> {
    let known = poll_until(WAIT_FOR_FIRST_CHECKS, || {
        let has_checked_all = inspector.has_checked_all();
        let problems = inspector.findings.problems();
        let lines: Vec<_> = problems.iter().filter_map(|problem| problem.redacted()).collect();
        Ok::<_, ()>((has_checked_all || !lines.is_empty()).then_some(lines))
    });
    known.ok().flatten().unwrap_or(vec!["The first health checks have not ended yet".to_owned()])
}

fn of_stream(inspector: &Inspector, text: &mut Text) {
    let healthy = problems(inspector).is_empty();
    text.gauge("healthy", "1 if no health check finds a problem.", u8::from(healthy));
    let connected = inspector.shared.lease.is_held();
    text.gauge("connected", "1 while this process holds the slot.", u8::from(connected));
    let behind = clock::since(inspector.caught_up_at()).as_secs();
    text.gauge("behind_seconds", "Time since every route was last caught up.", behind);

    let slot = inspector.slot();
    let bytes = |read: fn(&Slot) -> Option<u64>| or_nan(slot.as_deref().and_then(read));
    text.gauge("lag_bytes", "WAL that is not yet acknowledged.", bytes(|it| Some(it.lag_bytes)));
    let retained = bytes(|it| Some(it.retained_bytes));
    text.gauge("retained_bytes", "WAL that the slot keeps on the source's disk.", retained);
    let safe = bytes(|it| it.safe_bytes);
    text.gauge("safe_wal_bytes", "WAL that may be written before the slot is given up.", safe);

    text.heading("build_info", "gauge", "Always 1.");
    text.line("build_info", concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1);
}

fn of_routes(inspector: &Inspector, text: &mut Text) {
    let routes = &inspector.shared.routes;
    let failing = inspector.shared.status.failing_routes();
    let wal_end = inspector.slot().and_then(|slot| slot.wal_end());
    let mut each = |name, kind, help, value: &dyn Fn(&RouteView) -> Option<u64>| {
        text.heading(name, kind, help);
        for route in routes {
            text.line(name, &format!("{{route=\"{}\"}}", route.name), or_nan(value(route)));
        }
    };
    each("route_failing", "gauge", "1 while the route is retried or needs a person.", &|it| {
        Some(failing.iter().any(|name| **name == *it.name).into())
    });
    each("route_lag_bytes", "gauge", "WAL that the route has yet to get through.", &|it| {
        Some(wal_end?.0.saturating_sub(it.position.lsns().reached.0))
    });
    each("events_total", "counter", "Events delivered.", &|it| Some(it.counts.events.get()));
    each("transactions_total", "counter", "Transactions delivered.", &|it| {
        Some(it.counts.transactions.get())
    });
    each("failures_total", "counter", "Attempts that failed or were rejected.", &|it| {
        Some(it.counts.failures.get())
    });
    each("dead_letters_total", "counter", "Events dead-lettered, by any process.", &|it| {
        Some(it.dead_letters())
    });
    each(
        "verified_age_seconds",
        "gauge",
        "Time within which each table of a copy was compared.",
        &|it| it.verified_at.lock().map(|time| clock::since(time).as_secs()),
    );

    text.heading("delivery_seconds", "histogram", "Time from a commit to its delivery.");
    for route in routes {
        text.histogram("delivery_seconds", &route.name, &route.counts.delays);
    }
}

fn or_nan(value: Option<u64>) -> String {
    value.map_or("NaN".to_owned(), |value| value.to_string())
}

#[derive(Default)]
struct Text(String);

impl Text {
    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.heading(name, "gauge", help);
        self.line(name, "", value);
    }

    fn histogram(&mut self, name: &str, route: &str, histogram: &Histogram) {
        let bucket = format!("{name}_bucket");
        let mut count = 0;
        for (bound, within) in histogram.buckets() {
            count += within;
            let bound = bound.map_or("+Inf".to_owned(), |bound| bound.as_secs_f64().to_string());
            self.line(&bucket, &format!("{{route=\"{route}\",le=\"{bound}\"}}"), count);
        }
        let labels = format!("{{route=\"{route}\"}}");
        self.line(&format!("{name}_sum"), &labels, histogram.sum().as_secs_f64());
        self.line(&format!("{name}_count"), &labels, count);
    }

    fn heading(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP walstep_{name} {help}\n# TYPE walstep_{name} {kind}\n");
    }

    fn line(&mut self, name: &str, labels: &str, value: impl Display) {
        self.0 += &format!("walstep_{name}{labels} {value}\n");
    }
}
