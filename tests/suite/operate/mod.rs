//! Running unattended: connections, the commands that watch over a stream, gaps and stored formats.

mod alerts;
mod certificates;
mod checklist;
mod config;
mod connections;
mod deploy;
mod doctor;
mod failover;
mod formats;
mod gaps;
mod health;
mod help;
mod identity;
mod reload;
mod shortages;
mod standbys;
mod supervisors;
mod tls;
mod unhealthy;
mod watch;

use serde_json::Value;

use crate::support::{self, Db, Done, Pg, Rig, SHOP, row_ids};

/// What follows `marker` in `text`, up to `end` or the end of the line.
#[track_caller]
fn after<'a>(text: &'a str, marker: &str, end: &[char]) -> &'a str {
    let (_, rest) = text.split_once(marker).unwrap_or_else(|| panic!("no {marker:?} in:\n{text}"));
    rest.lines().next().unwrap_or_default().split(end).next().unwrap()
}

/// `status --json`, whose exit code must agree with it.
#[track_caller]
fn status(rig: &Rig, args: &[&str]) -> Value {
    let done = rig.run(&[&["status", "--json"], args].concat());
    let [report] = &done.events()[..] else { panic!("{done:?}") };
    let healthy = report["problems"].as_array().unwrap().is_empty();
    assert_eq!((&report["healthy"], done.code), (&healthy.into(), Some((!healthy).into())));
    report.clone()
}

/// The problems of `status --json`, as one text.
#[track_caller]
fn problems(rig: &Rig, args: &[&str]) -> String {
    status(rig, args)["problems"].to_string()
}

#[track_caller]
fn assert_systemd_accepts(rig: &Rig, unit: String) {
    let Some(analyze) = support::program("systemd-analyze") else { return };
    rig.write("walstep.service", unit);
    // Every service needs it, and a machine that runs no systemd has none.
    rig.write("sysinit.target", "[Unit]\nDefaultDependencies=no\n");
    let args = ["verify", "--man=no", "./walstep.service"];
    let verified = rig.start_program(analyze, &args, |_| {}).wait().exits(0);
    assert!(!verified.stderr.contains("walstep.service"), "{}", verified.stderr);
}

/// The psql that came with the server, in the rig's home and with its variables.
fn psql(rig: &Rig, server: &Pg, args: &[&str]) -> Done {
    let args = [&["-XwAtq", "-v", "ON_ERROR_STOP=1"], args].concat();
    // psql 14 ignores HOME, and would read the files of whoever runs the tests.
    let rehome = |command: &mut std::process::Command| {
        for (name, file) in [
            ("PGPASSFILE", ".pgpass"),
            ("PGSSLROOTCERT", ".postgresql/root.crt"),
            ("PGSSLCRL", ".postgresql/root.crl"),
            ("PGSSLCERT", ".postgresql/postgresql.crt"),
            ("PGSSLKEY", ".postgresql/postgresql.key"),
        ] {
            if command.get_envs().all(|(set, _)| set != name) {
                command.env(name, rig.path(file));
            }
        }
    };
    rig.start_program(server.server.program("psql"), &args, rehome).wait()
}

/// Two streams of `purchases` from one source: events on the slot `walstep`, and a copy on `copy`.
struct Streams {
    events: Rig,
    copy: Rig,
    target: Pg,
}

impl Streams {
    /// Both have delivered purchase 1.
    fn of(source: &Db) -> Self {
        let (events, target) = (Rig::shop(source), Pg::start());
        let copy = Rig::new(source)
            .with_env("WALSTEP_SLOT", "copy")
            .with_env("WALSTEP_SINK", target.url());
        copy.ok(&["init", "--table", "purchases"]);
        let streams = Streams { events, copy, target };
        streams.go_on(source, 1, &[1]);
        streams
    }

    fn point_at(&mut self, source: &str) {
        self.events.set_env("WALSTEP_SOURCE", source);
        self.copy.set_env("WALSTEP_SOURCE", source);
    }

    fn init(&self) {
        self.events.ok(&["init", "--table", "purchases"]);
        self.copy.ok(&["init", "--table", "purchases"]);
    }

    /// Makes a purchase, and expects these events and an equal copy. Gives the ids' tag.
    #[track_caller]
    fn go_on(&self, source: &Db, purchase: i64, expected: &[i64]) -> String {
        source.buy(purchase..=purchase);
        let events = self.events.drain(&[]);
        assert_eq!(row_ids(&events), expected);
        self.copy.ok(&["run", "--once"]);
        assert_eq!(self.target.digest("purchases"), source.digest("purchases"));
        events[0]["id"].as_str().unwrap()[..8].to_owned()
    }

    /// Both refuse to run, for this cause, and deliver nothing.
    #[track_caller]
    fn refuse(&self, cause: &str) -> [String; 2] {
        let before = self.target.digest("purchases");
        let errors = [&self.events, &self.copy].map(|rig| {
            let done = rig.run(&["run", "--once"]).exits(1).says(&[cause]);
            assert_eq!(done.stdout, "");
            done.stderr
        });
        assert_eq!(self.target.digest("purchases"), before);
        errors
    }

    /// Both report a gap, and are given the position that they print, for good.
    #[track_caller]
    fn accept_gap(&mut self, cause: &str) {
        let errors = self.refuse(cause);
        for (rig, error) in [&mut self.events, &mut self.copy].into_iter().zip(errors) {
            rig.set_env("WALSTEP_ACCEPT_GAP", after(&error, "--accept-gap ", &[' ']));
        }
    }
}

/// A database whose `purchases` holds one row, with this id.
fn other_shop(db: &Db, id: i64) {
    db.sql(SHOP);
    db.buy(id..=id);
}
