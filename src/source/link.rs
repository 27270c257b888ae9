//! The replication connection: its commands, and then the stream.
//!
//! The link decides nothing: the reader chooses what to acknowledge, and how long silence may last.

use std::time::Duration;

use postgres_protocol::message::{backend, frontend};

use crate::error::{Error, Kind, Result, SqlState};
use crate::model::id::Origin;
use crate::pg::client::Client;
use crate::pg::connection::{Connection, Conversion, prepare_to_decode};
use crate::pg::conninfo::{ConnInfo, Server};
use crate::pg::login::Mode;
use crate::pg::{failure, quote};
use crate::protocol::frame::{Frame, Report};
use crate::protocol::lsn::Lsn;
use crate::protocol::replication::{self, Replication};
use crate::protocol::{malformed, unexpected};
use crate::runtime::{clock, memory, watchdog};

/// `postgres-protocol` has no name for this message, which starts the stream.
const COPY_BOTH_RESPONSE_TAG: u8 = b'W';

pub struct Link {
    connection: Connection,
    conversion: Conversion,
    /// The latest message in UTF-8, if we convert text ourselves.
    decoded: Vec<u8>,
    pub server: Server,
    pub origin: Origin,
    /// The end of the server's durable WAL when we connected.
    pub flushed: Lsn,
    /// The server is a standby, whose WAL ends where its replay is, and may yet grow further.
    pub standby: bool,
    /// The walsender's process id.
    pub pid: i32,
    /// `wal_sender_timeout`, unless that is off.
    pub sender_timeout: Option<Duration>,
}

impl Link {
    pub fn connect(info: &ConnInfo, timeout: Duration) -> Result<Self> {
        const FACTS: &str = include_str!("../../sql/source/prepare_link.sql");
        // This comes last, or a standby that is promoted meanwhile would give its old timeline.
        const IDENTIFY: &str = "IDENTIFY_SYSTEM";
        let connected = info.connect(|server, demand| {
            let next = &[FACTS, IDENTIFY];
            let mut connection =
                Connection::open(info, server, demand, timeout, Mode::Replication, next)?;
            let [version, pid, sender_timeout, standby] = connection.ask(FACTS)?;
            if parse::<u32>(&version)? < 140_000 {
                return Err(Error::fatal("the server is too old").fix("Use PostgreSQL 14 or later"));
            }
            let [system_id, timeline, flushed, database] = connection.ask(IDENTIFY)?;
            // A standby counts WAL that it has received, but decodes only what it has replayed.
            let [flushed] = match standby.as_str() {
                "t" => connection.ask("SELECT pg_last_wal_replay_lsn()")?,
                _ => [flushed],
            };
            let sender_timeout = Duration::from_millis(parse(&sender_timeout)?);
            Ok(Link {
                connection,
                conversion: Conversion::Server,
                decoded: Vec::new(),
                server: server.clone(),
                origin: Origin {
                    system_id: parse(&system_id)?,
                    database,
                    timeline: parse(&timeline)?,
                },
                flushed: parse(&flushed)?,
                standby: standby == "t",
                pid: parse(&pid)?,
                sender_timeout: Some(sender_timeout).filter(|span| !span.is_zero()),
            })
        });
        connected.map_err(|error| advise_on_login(error, &info.user))
    }

    /// The earlier timelines in this server's history, and where each ended.
    pub fn ancestors(&mut self) -> Result<Vec<(u32, Lsn)>> {
        if self.origin.timeline == 1 {
            return Ok(Vec::new());
        }
        let [_, history] =
            self.connection.ask(&format!("TIMELINE_HISTORY {}", self.origin.timeline))?;
        Ok(replication::ancestors(&history))
    }

    /// On a standby: how far the server has replayed, and a timeline that has all of that WAL.
    pub fn replay_position(&mut self) -> Result<(Lsn, u32)> {
        let [replayed] = self.connection.ask("SELECT pg_last_wal_replay_lsn()")?;
        let [_, timeline] = self.connection.ask("IDENTIFY_SYSTEM")?;
        Ok((parse(&replayed)?, parse(&timeline)?))
    }

    /// Commits an empty transaction if `flushed` may lie inside a record. The server flushes idle
    /// WAL by whole pages, and the stream would not reach such a position until the next commit. A
    /// standby cannot commit, and a failure only means a longer wait.
    pub fn complete_last_record(&self, sql: &mut Client) {
        const PAGE: u64 = 8192;
        if self.flushed.0.is_multiple_of(PAGE) {
            let _ = sql.execute("SELECT pg_current_xact_id() WHERE NOT pg_is_in_recovery()");
        }
    }

    /// Runs a command and gives its last row. Calls `waiting` at each `tick` until the answer
    /// comes; an error from `waiting` ends the wait.
    pub fn run(
        &mut self,
        command: &str,
        tick: Duration,
        mut waiting: impl FnMut() -> Result<()>,
    ) -> Result<Vec<String>> {
        self.connection.send(command.as_bytes())?;
        while !self.connection.wire.await_frame(tick)? {
            waiting()?;
        }
        self.connection.answer()
    }

    /// Runs a command that must be answered within `timeout`, and gives its last row.
    pub fn run_within(&mut self, command: &str, timeout: Duration) -> Result<Vec<String>> {
        self.run(command, timeout, || Err(watchdog::timed_out(timeout)))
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
        self.conversion = self.connection.conversion()?;
        if !matches!(self.conversion, Conversion::Server) {
            let [] = self.connection.ask("SET client_encoding = 'SQL_ASCII'")?;
        }
        let encoded = match &self.conversion {
            Conversion::Client(charset) => charset.encode(&command),
            Conversion::Server | Conversion::Nobody => None,
        };
        self.connection.send(encoded.as_deref().unwrap_or(command.as_bytes()))?;
        let deadline = self.connection.wire.deadline();
        loop {
            let frame = self.connection.wire.receive(deadline)?;
            match frame.tag {
                COPY_BOTH_RESPONSE_TAG => return Ok(()),
                backend::ERROR_RESPONSE_TAG => {
                    return Err(refer_to_doctor(failure::from_frame(frame.body)));
                }
                tag => handle_non_data(tag, frame.body)?,
            }
        }
    }

    /// The next message that has been read already. Never touches the socket.
    pub fn pop(&mut self) -> Result<Option<Replication<'_>>> {
        let frames = &mut self.connection.wire.frames;
        while frames.next_tag()?.is_some_and(|tag| tag != backend::COPY_DATA_TAG) {
            frames.pop()?.map_or(Ok(()), |frame| handle_non_data(frame.tag, frame.body))?;
        }
        let Some(Frame { body, dropped, .. }) = frames.pop()? else { return Ok(None) };
        match (Replication::parse(body)?, &self.conversion) {
            (Replication::Data { payload, .. }, _) if dropped > 0 => {
                Ok(Some(Replication::TooLarge { start: payload, size: payload.len() + dropped }))
            }
            (Replication::Data { lsn, sent_at, payload }, Conversion::Client(charset)) => {
                if prepare_to_decode(payload, &mut self.decoded).is_none() {
                    return Ok(Some(Replication::TooLarge { start: payload, size: payload.len() }));
                }
                charset.decode_message(payload, &mut self.decoded)?;
                Ok(Some(Replication::Data { lsn, sent_at, payload: &self.decoded }))
            }
            (message, _) => Ok(Some(message)),
        }
    }

    /// Reads the socket, waiting up to `max_wait`. Gives the number of bytes.
    pub fn fill(&mut self, max_wait: Duration) -> Result<usize> {
        self.connection.wire.fill(max_wait)
    }

    pub fn release_memory(&mut self) {
        self.connection.wire.frames.release();
        self.decoded.clear();
        self.decoded.shrink_to(memory::LARGE);
    }

    pub fn report(&mut self, confirmed: Lsn, reply_requested: bool) -> Result<()> {
        let update = replication::status_update(confirmed, clock::now(), reply_requested);
        let wire = &mut self.connection.wire;
        wire.send_message(|out| frontend::CopyData::new(&update[..]).map(|data| data.write(out)))
    }

    /// Asks the walsender to exit once it has read all that we sent before.
    pub fn say_goodbye(&mut self) -> Result<()> {
        self.connection.wire.send_message(|out| {
            frontend::terminate(out);
            Ok(())
        })
    }
}

fn handle_non_data(tag: u8, body: &[u8]) -> Result<()> {
    match tag {
        // Once the stream has started, only the publication is looked up by name.
        backend::ERROR_RESPONSE_TAG => Err(refer_to_doctor(failure::from_frame(body))
            .fix_if(SqlState::UNDEFINED_OBJECT, MISSING_PUBLICATION)),
        backend::NOTICE_RESPONSE_TAG => handle_warning(&Report::parse(body)?),
        backend::PARAMETER_STATUS_TAG => Ok(()),
        backend::COPY_DONE_TAG | backend::COMMAND_COMPLETE_TAG => {
            Err(Error::temporary("the server ended the stream; it may be shutting down"))
        }
        _ => Err(unexpected("the stream", tag)),
    }
}

/// Logs a warning of the server, or fails on the two warnings which mean that changes do not
/// arrive. These two share a SQLSTATE, so the source file that raised them tells them apart.
fn handle_warning(report: &Report) -> Result<()> {
    let error = failure::from_report(report);
    let of_slots = report.file.as_deref() == Some("slot.c");
    match error.sqlstate() {
        Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE | &SqlState::INVALID_PARAMETER_VALUE)
            if of_slots =>
        {
            Err(Error::temporary(format!("the source waits for a standby: {}", report.message))
                .fix(AWAITED_STANDBY))
        }
        // From 18 on, a missing publication is only a warning, and the change is dropped.
        Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => Err(error.fix(MISSING_PUBLICATION)),
        _ => {
            log::warn!("the source warns: {}", error.cause());
            Ok(())
        }
    }
}

pub(super) const AWAITED_STANDBY: &str = "Nothing is lost. Start that standby, or take its slot \
    out of synchronized_standby_slots and reload the server";

const MISSING_PUBLICATION: &str = "A slot cannot decode changes from a time when its publication \
    did not exist. To give up all that the slot still holds, give its name to SELECT \
    pg_drop_replication_slot('NAME'), then run `walstep init`";

/// Whether the stream has ended at a change from a time when its publication did not exist.
pub fn lacks_publication(error: &Error) -> bool {
    error.advice() == Some(MISSING_PUBLICATION)
}

fn refer_to_doctor(error: Error) -> Error {
    if error.kind() == Kind::Fatal { error.fix("Run `walstep doctor`") } else { error }
}

pub(super) fn parse<T: std::str::FromStr>(field: &str) -> Result<T> {
    field.parse().map_err(|_| malformed(format!("{field:?} in place of a number")))
}

fn advise_on_login(error: Error, user: &str) -> Error {
    let pooler = "A pooler seems to be in the way, and replication cannot pass one. Connect \
                  directly to the database's own host and port";
    let grant = format!(
        "If only walstep logs in with this role, let it read all changes of the server. As a \
         superuser: ALTER ROLE {} REPLICATION;",
        quote::identifier(user)
    );
    let raise = "If this lasts, raise max_wal_senders or max_connections";
    error
        .fix_if(SqlState::SYNTAX_ERROR, pooler)
        .fix_if(SqlState::PROTOCOL_VIOLATION, pooler)
        .fix_if(SqlState::INSUFFICIENT_PRIVILEGE, grant)
        .fix_if(SqlState::TOO_MANY_CONNECTIONS, raise)
}
