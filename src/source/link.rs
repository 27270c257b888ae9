//! The replication connection: its commands, and then the stream.
//!
//! It decides nothing. What to acknowledge, and how long silence may last, is the reader's matter.

use std::time::Duration;

use postgres_protocol::message::frontend;

use super::login::{self, server_error};
use super::wire::Wire;
use crate::clock;
use crate::error::{Error, Kind, Result, SqlState};
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::pg::client::{Client, PIN_SETTINGS};
use crate::pg::conninfo::{ConnInfo, Server};
use crate::pg::{failure, quote};
use crate::protocol::frame::{self, Report};
use crate::protocol::replication::{self, Replication};
use crate::protocol::{malformed, unexpected};

pub struct Link {
    wire: Wire,
    pub server: Server,
    pub origin: Origin,
    /// The end of the server's durable WAL when we connected.
    pub flushed: Lsn,
    /// The walsender's process id.
    pub pid: i32,
    /// `wal_sender_timeout`, unless that is off.
    pub sender_timeout: Option<Duration>,
}

impl Link {
    pub fn connect(info: &ConnInfo, timeout: Duration) -> Result<Self> {
        let connected = info.connect(|server, demand| {
            let mut wire = Wire::connect(server, demand, &info.tls, timeout)?;
            login::log_in(&mut wire, info, server)?;
            answer(&mut wire)?;
            let [_] = ask(&mut wire, PIN_SETTINGS)?;
            let [version, pid, sender_timeout, standby, _] =
                ask(&mut wire, include_str!("../../sql/prepare_link.sql"))?;
            if parse::<u32>(&version)? < 140_000 {
                return Err(Error::fatal("the server is too old").fix("Use PostgreSQL 14 or later"));
            }
            if info.primary_only && standby == "t" {
                return Err(failure::standby());
            }
            // Only now: asked earlier, a standby that is then promoted would give its old timeline.
            let [system_id, timeline, flushed, database] = ask(&mut wire, "IDENTIFY_SYSTEM")?;
            let sender_timeout = Duration::from_millis(parse(&sender_timeout)?);
            Ok(Link {
                wire,
                server: server.clone(),
                origin: Origin {
                    system_id: parse(&system_id)?,
                    database,
                    timeline: parse(&timeline)?,
                },
                flushed: parse(&flushed)?,
                pid: parse(&pid)?,
                sender_timeout: Some(sender_timeout).filter(|span| !span.is_zero()),
            })
        });
        connected.map_err(|error| advise_on_login(error, &info.user))
    }

    /// Where an earlier timeline ended in this server's history, if it is part of that history.
    pub fn end_of_timeline(&mut self, timeline: u32) -> Result<Option<Lsn>> {
        if timeline >= self.origin.timeline {
            return Ok(None);
        }
        let [_, history] =
            ask(&mut self.wire, &format!("TIMELINE_HISTORY {}", self.origin.timeline))?;
        Ok(replication::end_of_timeline(&history, timeline))
    }

    /// The server flushes idle WAL by whole pages, so `flushed` may lie inside a record, and the
    /// stream would not reach it until the next commit. So we make one. A standby cannot, and a
    /// failure only means a longer wait.
    pub fn complete_last_record(&self, sql: &mut Client) {
        const PAGE: u64 = 8192;
        if self.flushed.0.is_multiple_of(PAGE) {
            let _ = sql.execute("SELECT pg_current_xact_id() WHERE NOT pg_is_in_recovery()");
        }
    }

    /// Runs a command, calling `waiting` at each `tick` until it is answered or that fails.
    pub fn run(
        &mut self,
        command: &str,
        tick: Duration,
        mut waiting: impl FnMut() -> Result<()>,
    ) -> Result<Vec<String>> {
        login::send(&mut self.wire, |out| frontend::query(command, out))?;
        while !self.wire.await_frame(tick)? {
            waiting()?;
        }
        answer(&mut self.wire)
    }

    /// Starts the stream. Transactions that committed before `from` are not sent.
    pub fn start(
        &mut self,
        slot: &str,
        publication: &str,
        from: Lsn,
        messages: bool,
    ) -> Result<()> {
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {from} (proto_version '1', publication_names {}, \
             messages '{messages}')",
            quote::identifier(slot),
            quote::literal(&quote::identifier(publication)),
        );
        login::send(&mut self.wire, |out| frontend::query(&command, out))?;
        let deadline = self.wire.deadline();
        loop {
            let frame = self.wire.receive(deadline)?;
            match frame.tag {
                b'W' => return Ok(()),
                tag => aside(tag, frame.body)?,
            }
        }
    }

    /// The next message among those already read. Never touches the socket.
    pub fn pop(&mut self) -> Result<Option<Replication<'_>>> {
        while let Some(tag) = self.wire.frames.next_tag()? {
            if tag == b'd' {
                break;
            }
            self.wire.frames.pop()?.map_or(Ok(()), |frame| aside(frame.tag, frame.body))?;
        }
        self.wire.frames.pop()?.map(|frame| Replication::parse(frame.body)).transpose()
    }

    /// Reads the socket, waiting up to `patience`. Gives the number of bytes.
    pub fn fill(&mut self, patience: Duration) -> Result<usize> {
        self.wire.fill(patience)
    }

    pub fn release_memory(&mut self) {
        self.wire.frames.release();
    }

    pub fn report(&mut self, confirmed: Lsn, reply_requested: bool) -> Result<()> {
        self.wire.send(&replication::status_update(confirmed, clock::now(), reply_requested))
    }

    /// Asks the walsender to exit once it has read all that we sent before.
    pub fn say_goodbye(&mut self) -> Result<()> {
        self.wire.send(b"X\0\0\0\x04")
    }
}

/// A frame of the stream that carries no data.
fn aside(tag: u8, body: &[u8]) -> Result<()> {
    const RECREATE: &str = "A slot cannot decode changes from a time when its publication did not \
        exist. Drop the slot with SELECT pg_drop_replication_slot(…), then run `walstep init`";
    match tag {
        b'E' => Err(match server_error(body) {
            error
                if error.sqlstate() == Some(&SqlState::UNDEFINED_OBJECT)
                    && error.cause().contains("publication") =>
            {
                error.fix(RECREATE)
            }
            error if error.kind() == Kind::Fatal => error.fix("Run `walstep doctor`"),
            error => error,
        }),
        b'N' => match Report::parse(body)? {
            // From 18 on, a missing publication is only a warning, and the change is dropped.
            report if report.sqlstate == "55000" => Err(server_error(body).fix(RECREATE)),
            report => {
                log::warn!("the source warns: {}", report.message);
                Ok(())
            }
        },
        b'S' => Ok(()),
        b'c' | b'C' => {
            Err(Error::temporary("the server ended the stream; it may be shutting down"))
        }
        _ => Err(unexpected("the stream", tag)),
    }
}

/// The first `N` fields of a command's one row.
fn ask<const N: usize>(wire: &mut Wire, command: &str) -> Result<[String; N]> {
    login::send(wire, |out| frontend::query(command, out))?;
    answer(wire)?.first_chunk().cloned().ok_or_else(|| malformed("an answer with too few fields"))
}

/// Reads until the server is ready for a command. Gives the last row.
fn answer(wire: &mut Wire) -> Result<Vec<String>> {
    let (deadline, mut row) = (wire.deadline(), Vec::new());
    loop {
        let frame = wire.receive(deadline)?;
        match frame.tag {
            b'Z' => return Ok(row),
            b'D' => row = frame::data_row(frame.body)?,
            b'E' => return Err(server_error(frame.body)),
            b'T' | b'C' | b'S' | b'K' | b'N' => {}
            tag => return Err(unexpected("the answer to a command", tag)),
        }
    }
}

pub(super) fn parse<T: std::str::FromStr>(field: &str) -> Result<T> {
    field.parse().map_err(|_| malformed(format!("{field:?} in place of a number")))
}

fn advise_on_login(error: Error, user: &str) -> Error {
    match error.sqlstate() {
        Some(&SqlState::SYNTAX_ERROR) | Some(&SqlState::PROTOCOL_VIOLATION) => error.fix(
            "A pooler seems to be in the way, and replication cannot pass one. Connect directly to \
             the database's own host and port",
        ),
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error
            .fix(format!("As a superuser: ALTER ROLE {} REPLICATION;", quote::identifier(user))),
        Some(&SqlState::TOO_MANY_CONNECTIONS) => {
            error.fix("If this lasts, raise max_wal_senders or max_connections")
        }
        _ => error,
    }
}
