//! The text of `doctor`: a summary of what is fine, the warnings, the failures, and a verdict.
//!
//! A fault is told once, however many routes and checks have met it, and keeps each of its fixes.

use crate::error::{Error, Result};
use crate::health::check::Finding;
use crate::health::checks::LAST_RUN;
use crate::runtime::units;

const SUMMARY_WIDTH: usize = 94;
const USUAL_FIX: &str = "Fix the cause above, then run `walstep doctor` again";

#[derive(Default)]
pub struct Checklist {
    route_names: Vec<String>,
    passes: Vec<Pass>,
    faults: Vec<Fault>,
}

struct Pass {
    route: Option<usize>,
    title: String,
    /// The title names what was checked, such as the slot, so that a wrong one catches the eye.
    has_details: bool,
}

struct Fault {
    is_failure: bool,
    routes: Vec<usize>,
    title: String,
    cause: String,
    fixes: Vec<String>,
}

impl Checklist {
    pub fn new(route_names: Vec<String>) -> Self {
        Checklist { route_names, ..Checklist::default() }
    }

    /// Adds a check of the settings, whose error is a warning.
    pub fn advise(&mut self, subject: &str, outcome: Result<()>) {
        let title = subject.to_owned();
        match outcome {
            Ok(()) => self.passes.push(Pass { route: None, title, has_details: false }),
            Err(error) => self.add_fault(None, false, [subject, subject], &error),
        }
    }

    /// `route` is an index of the routes' names, or `None` for a check of the stream.
    pub fn add(&mut self, route: Option<usize>, Finding { check, title, outcome }: Finding) {
        match outcome {
            Ok(()) => self.passes.push(Pass { route, has_details: title != check.subject, title }),
            Err(error) => {
                self.add_fault(route, check.grade.fails_doctor(), [check.subject, &title], &error);
            }
        }
    }

    fn add_fault(
        &mut self,
        route: Option<usize>,
        is_failure: bool,
        [subject, title]: [&str; 2],
        error: &Error,
    ) {
        let (named_route, cause) = self.without_route(error.cause());
        let route = route.or(named_route);
        let fix = error.advice().unwrap_or(USUAL_FIX).to_owned();
        // A recorded error comes with no fix of its own, so it is kept apart from fresh findings.
        let is_same = |known: &&mut Fault| {
            known.cause == cause && (known.title == LAST_RUN) == (subject == LAST_RUN)
        };
        let Some(known) = self.faults.iter_mut().find(is_same) else {
            let (title, cause) = (title.to_owned(), cause.to_owned());
            let routes = Vec::from_iter(route);
            return self.faults.push(Fault { is_failure, routes, title, cause, fixes: vec![fix] });
        };
        known.is_failure |= is_failure;
        if let Some(route) = route.filter(|route| !known.routes.contains(route)) {
            known.routes.push(route);
            if known.title != title {
                known.title = subject.to_owned();
            }
        }
        if !known.fixes.contains(&fix) {
            known.fixes.push(fix);
        }
    }

    /// A check of the stream names a route at the start of its cause.
    fn without_route<'a>(&self, cause: &'a str) -> (Option<usize>, &'a str) {
        let named = self.route_names.iter().enumerate().find_map(|(index, name)| {
            Some((Some(index), cause.strip_prefix(&format!("route {name}: "))?))
        });
        named.unwrap_or((None, cause))
    }

    pub fn can_work(&self) -> bool {
        self.faults.iter().all(|fault| !fault.is_failure)
    }

    /// With `verbose`, each check that has passed gets a line.
    pub fn lines(&self, verbose: bool) -> Vec<String> {
        let each = |pass: &Pass| self.about(pass.route.as_slice(), &pass.title);
        let fine = if verbose { self.passes.iter().map(each).collect() } else { self.summary() };
        let mut lines: Vec<_> = fine.into_iter().map(|line| format!("ok    {line}")).collect();

        let news = self.faults.iter().filter(|fault| !self.was_found_again(fault));
        let (failures, warnings): (Vec<_>, Vec<_>) = news.partition(|fault| fault.is_failure);
        for (level, faults) in [("warn", &warnings), ("FAIL", &failures)] {
            let share_fixes = |one: &&Fault, next: &&Fault| {
                one.fixes == next.fixes && (one.title == next.title || one.fixes != [USUAL_FIX])
            };
            for alike in faults.chunk_by(share_fixes) {
                lines.extend(alike.iter().map(|fault| {
                    format!("{level}  {}: {}", self.about(&fault.routes, &fault.title), fault.cause)
                }));
                lines.extend(alike[0].fixes.iter().map(|fix| format!("      fix: {fix}")));
            }
        }
        lines.push(format!(
            "{}, {}: `walstep run` {}.",
            units::count(failures.len() as u64, "failure"),
            units::count(warnings.len() as u64, "warning"),
            if self.can_work() { "can work" } else { "cannot work yet" }
        ));
        lines
    }

    /// Whether this is an error of the last run whose cause a check has found to be still there.
    fn was_found_again(&self, recorded: &Fault) -> bool {
        let is_its_cause = |fresh: &Fault| {
            fresh.title != LAST_RUN
                && recorded.cause.contains(fresh.cause.trim_end_matches('.'))
                && (fresh.routes.is_empty()
                    || recorded.routes.iter().all(|route| fresh.routes.contains(route)))
        };
        recorded.title == LAST_RUN && self.faults.iter().any(is_its_cause)
    }

    /// Names the things that were found in order, and counts the other checks, in few lines.
    fn summary(&self) -> Vec<String> {
        let is_sound = |route: usize| self.faults.iter().all(|it| !it.routes.contains(&route));
        let is_named = |pass: &&Pass| pass.has_details && pass.route.is_none_or(is_sound);
        let named: Vec<_> = self.passes.iter().filter(is_named).collect();
        let others = (self.passes.len() - named.len()) as u64;
        let item = |pass: &&Pass| match (pass.route, &self.route_names[..]) {
            (None, _) => pass.title.clone(),
            (Some(_), [_]) => format!("delivery to {}", pass.title),
            (Some(route), names) => format!("route {}", names[route]),
        };
        let others = (others > 0).then(|| units::count(others, "other check"));
        let mut lines: Vec<String> = Vec::new();
        for item in named.iter().map(item).chain(others) {
            match lines.last_mut().filter(|line| line.len() + 2 + item.len() <= SUMMARY_WIDTH) {
                Some(line) => *line += &format!(", {item}"),
                None => lines.push(item),
            }
        }
        lines
    }

    /// The title, after the names of its routes if the stream has several.
    fn about(&self, routes: &[usize], title: &str) -> String {
        let names: Vec<_> = routes.iter().map(|&route| self.route_names[route].as_str()).collect();
        match names[..] {
            _ if self.route_names.len() == 1 => title.to_owned(),
            [] => title.to_owned(),
            [name] => format!("route {name}: {title}"),
            _ => format!("routes {}: {title}", names.join(", ")),
        }
    }
}
