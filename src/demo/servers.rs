//! The demo's servers, and walstep as a child process.
//!
//! A child gets none of the user's environment, so no setting can lead it to a real database.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};
use nix::sys::signal::Signal;
use postgres::{Client, SimpleQueryMessage};

use super::screen::Screen;
use crate::demo::sandbox::{self, Folder, Ntfy, Postgres, PostgresOptions, Process};
use crate::error::{Error, Result};
use crate::pg::quote::shell_word;
use crate::runtime::shutdown;
use crate::runtime::wait::{poll_until, wait_until};

pub const SHOP: &str = "shop";
pub const TOPIC: &str = "sales";

/// The bound on each of the demo's waits.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Servers {
    pub screen: Screen,
    pub postgres: Postgres,
    pub ntfy: Option<Ntfy>,
    /// The folder in which walstep runs.
    pub folder: Folder,
    /// The database that the shop is in now.
    pub shop: &'static str,
}

impl Servers {
    /// Starts the servers, and creates the example database `shop`.
    pub fn set_up(screen: Screen) -> Result<Self> {
        // The socket is in a private folder, so psql needs no password there.
        let options = PostgresOptions {
            initdb: vec!["--auth-local=trust".into()],
            ..PostgresOptions::default()
        };
        let postgres =
            options.set("max_slot_wal_keep_size", "1GB").start().map_err(cannot_go_on)?;
        shutdown::check()?;
        let ntfy = match sandbox::find_ntfy() {
            Err(error) => {
                screen.say(&format!("Showing the events on stdout instead of ntfy: {error}."))?;
                None
            }
            Ok(_) => Some(Ntfy::start_with(&[]).map_err(cannot_go_on)?),
        };
        let folder = Folder::new().map_err(cannot_go_on)?;
        let servers = Self { screen, postgres, ntfy, folder, shop: SHOP };
        servers.connect("postgres")?.query(&format!("CREATE DATABASE {SHOP}"))?;
        servers.connect(SHOP)?.query(include_str!("../../sql/demo/shop.sql"))?;
        Ok(servers)
    }

    pub fn connect(&self, database: &str) -> Result<Session> {
        self.postgres.connect(database).map(Session).map_err(cannot_go_on)
    }

    pub fn psql_line(&self) -> String {
        let psql = shell_word(&self.postgres.program("psql").to_string_lossy());
        let folder = shell_word(&self.postgres.folder().to_string_lossy());
        format!("{psql} -h {folder} -p {} -U postgres {}", self.postgres.port(), self.shop)
    }

    /// Shows a walstep command and starts it on the shop. `copy` names a database to be its sink.
    pub fn start(&self, arguments: &[&str], copy: Option<&str>) -> Result<Walstep> {
        let words: Vec<_> = arguments.iter().map(|word| shell_word(word)).collect();
        let sink = copy.map(|name| format!(" --sink postgres://…/{name}")).unwrap_or_default();
        self.screen.command(&format!("walstep {}{sink}", words.join(" ")))?;

        let mut command = Command::new(std::env::current_exe().map_err(cannot_go_on)?);
        // The URLs hold a password, and other users can read arguments but not variables.
        command.args(arguments).env_clear().env("WALSTEP_SOURCE", self.postgres.url(self.shop));
        command.envs(copy.map(|name| ("WALSTEP_SINK", self.postgres.url(name))));
        command.env("HOME", self.folder.path()).env("WALSTEP_STATE_DIR", self.folder.path());
        // A mirror needs the pg_dump that belongs to this server.
        command.env("PATH", format!("{}:/usr/bin:/bin", self.postgres.program("").display()));
        command.current_dir(self.folder.path());
        Walstep::spawn(command, self.screen).map_err(cannot_go_on)
    }
}

pub struct Session(Client);

impl Session {
    /// Runs SQL, and gives the first value of its answer, if it has one.
    pub fn query(&mut self, sql: &str) -> Result<String> {
        let answer = self.0.simple_query(sql).map_err(|error| {
            let cause = error.as_db_error().map_or(error.to_string(), ToString::to_string);
            Error::fatal(format!("the demo's Postgres failed: {cause}"))
        })?;
        let value = answer.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        Ok(value.unwrap_or_default().to_owned())
    }
}

/// A running walstep, whose stdout and stderr are shown as they are read.
pub struct Walstep {
    process: Process,
    output: Receiver<String>,
    screen: Screen,
    /// The lines that were shown since the present step began.
    pub lines: Vec<String>,
}

impl Walstep {
    fn spawn(mut command: Command, screen: Screen) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let process = Process::spawn(&mut command, Signal::SIGKILL)?;
        let (send, output) = crossbeam_channel::bounded(10_000);
        let mut lines = BufReader::new(reader).lines().map_while(io::Result::ok);
        std::thread::Builder::new().spawn(move || lines.try_for_each(|line| send.send(line)))?;
        Ok(Self { process, output, screen, lines: Vec::new() })
    }

    /// Shows what walstep has printed since the last call. Gives false once walstep has ended.
    pub fn show_output(&mut self) -> Result<bool> {
        loop {
            shutdown::check()?;
            match self.output.try_recv() {
                Ok(line) => {
                    self.screen.log(&line)?;
                    self.lines.push(line);
                }
                Err(reason) => return Ok(reason == TryRecvError::Empty),
            }
        }
    }

    /// Shows walstep's output until `holds` is true of the lines so far.
    pub fn until(
        &mut self,
        what: &str,
        mut holds: impl FnMut(&[String]) -> Result<bool>,
    ) -> Result<()> {
        let is_met = poll_until(PATIENCE, || -> Result<_> {
            let is_running = self.show_output()?;
            let is_met = holds(&self.lines)?;
            Ok((is_met || !is_running).then_some(is_met))
        })?;
        if is_met == Some(true) { Ok(()) } else { self.screen.check(false, what) }
    }

    /// Shows walstep's output to the end, and expects exit 0.
    pub fn finish(mut self) -> Result<()> {
        wait_until(PATIENCE, || self.show_output().map(|is_running| !is_running))?;
        match self.process.wait(Duration::from_secs(5)).map_err(cannot_go_on)? {
            status if status.success() => Ok(()),
            status => self.screen.check(false, &format!("exit 0 from that command ({status})")),
        }
    }
}

pub fn cannot_go_on(error: io::Error) -> Error {
    Error::fatal(format!("the demo cannot go on: {error}"))
}
