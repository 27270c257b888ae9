//! A session on our own socket, with simple queries and `COPY TO`.
//!
//! The `postgres` crate cannot serve here: it lacks replication, and it aborts the process on a row
//! that memory cannot hold.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postgres_protocol::message::backend::{
    BACKEND_KEY_DATA_TAG, COMMAND_COMPLETE_TAG, COPY_DATA_TAG, COPY_DONE_TAG,
    COPY_OUT_RESPONSE_TAG, DATA_ROW_TAG, ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG,
    PARAMETER_STATUS_TAG, READY_FOR_QUERY_TAG, ROW_DESCRIPTION_TAG,
};

use super::conninfo::{ConnInfo, Requirement, Server};
use super::failure;
use super::login::{self, Mode};
use super::session_attrs::SessionAttrs;
use super::wire::Wire;
use crate::error::{Error, Result, SqlState};
use crate::protocol::charset::Charset;
use crate::protocol::frame::{self, Frame};
use crate::protocol::{Cursor, malformed, unexpected};
use crate::runtime::watchdog::timed_out;
use crate::runtime::{memory, shutdown};

/// Fixes the session settings that walstep relies on, such as those that decide how values print.
pub const PIN_SETTINGS: &str = concat!(
    "SELECT pg_catalog.count(pg_catalog.set_config(name, value, false)) FROM (",
    include_str!("../../sql/pg/pin_settings.sql"),
    ") pinned;"
);
pub const SERVER_FACTS: &str = include_str!("../../sql/pg/server_facts.sql");

/// How soon a wait notices a request to stop.
const TICK: Duration = Duration::from_millis(250);
/// The most bytes of commands that are pipelined. They must fit in the sockets' buffers, since a
/// server does not read while it answers.
const MOST_AHEAD: usize = 32 << 10;

pub struct Connection {
    pub wire: Wire,
    /// The database's encoding, as `server_encoding` names it.
    encoding: String,
    /// The commands that the caller has promised to send next. See [`Self::announce`].
    announced: VecDeque<String>,
    /// How many of the announced commands have been sent already.
    sent_ahead: usize,
}

/// Who turns the database's text into UTF-8.
#[derive(Clone)]
pub enum Conversion {
    Server,
    /// The bytes are taken as they are stored.
    Nobody,
    Client(Arc<Charset>),
}

impl Connection {
    /// Opens an SQL session on the first server that answers.
    pub fn connect(info: &ConnInfo, timeout: Duration) -> Result<Self> {
        info.connect(|server, demand| {
            Connection::open(info, server, demand, timeout, Mode::Sql, &[])
        })
    }

    /// The caller must send the commands in `next` first. See [`Self::announce`].
    pub fn open(
        info: &ConnInfo,
        server: &Server,
        demand: Requirement,
        timeout: Duration,
        mode: Mode,
        next: &[&str],
    ) -> Result<Self> {
        let mut connection =
            Connection::ready(login::log_in(info, server, demand, timeout, mode)?)?;
        if info.target_session_attrs != SessionAttrs::Any {
            let [standby, read_only] = connection.ask(SERVER_FACTS)?.map(|field| field == "t");
            info.target_session_attrs.check(standby, read_only)?;
        }
        connection.announce([PIN_SETTINGS].iter().chain(next).map(|command| command.to_string()));
        let [_] = connection.ask(PIN_SETTINGS)?;
        Ok(connection)
    }

    /// Tests a login with `SELECT 1`. Changes no setting, since the session may be a pooler's.
    pub fn probe(
        info: &ConnInfo,
        server: &Server,
        demand: Requirement,
        timeout: Duration,
    ) -> Result<()> {
        let wire = login::log_in(info, server, demand, timeout, Mode::Sql)?;
        Connection::ready(wire)?.ask::<1>("SELECT 1").map(drop)
    }

    /// Waits until a server that has accepted the login is ready.
    fn ready(wire: Wire) -> Result<Self> {
        let mut connection =
            Connection { wire, encoding: String::new(), announced: VecDeque::new(), sent_ahead: 0 };
        connection.answer()?;
        Ok(connection)
    }

    /// The first `N` fields of a command's last row.
    pub fn ask<const N: usize>(&mut self, command: &str) -> Result<[String; N]> {
        self.send(command.as_bytes())?;
        self.first_fields()
    }

    /// As [`Self::ask`], for a command that may take up to `limit`. A request to stop ends the wait.
    pub fn ask_within<const N: usize>(
        &mut self,
        command: &str,
        limit: Duration,
    ) -> Result<[String; N]> {
        self.send(command.as_bytes())?;
        // The server sends nothing of a short answer until the command has ended.
        if self.wire.frames.next_tag()?.is_none() {
            self.await_bytes(limit)?;
        }
        self.first_fields()
    }

    fn first_fields<const N: usize>(&mut self) -> Result<[String; N]> {
        let row = self.answer()?;
        row.first_chunk().cloned().ok_or_else(|| malformed("an answer with too few fields"))
    }

    /// Sends a command, which is in the session's `client_encoding`.
    pub fn send(&mut self, command: &[u8]) -> Result<()> {
        if self.announced.pop_front().is_some_and(|next| next.as_bytes() != command) {
            return Err(Error::fatal("a command is not the one that was announced"));
        }
        if self.sent_ahead > 0 {
            self.sent_ahead -= 1;
            return Ok(());
        }
        let mut frames = query_frame(command)?;
        for next in &self.announced {
            if frames.len() + next.len() > MOST_AHEAD {
                break;
            }
            frames.extend(query_frame(next.as_bytes())?);
            self.sent_ahead += 1;
        }
        self.wire.send(&frames)
    }

    /// Names the next commands, so that many can share a round trip. They must then be sent in this
    /// order. Each still has its own answer and its own deadline.
    pub fn announce(&mut self, commands: impl IntoIterator<Item = String>) {
        self.announced.extend(commands);
    }

    /// Reads until the server is ready for a command. Gives the last row.
    pub fn answer(&mut self) -> Result<Vec<String>> {
        let deadline = self.wire.deadline();
        let mut outcome = Ok(Vec::new());
        loop {
            let frame = match self.wire.receive(deadline) {
                Ok(frame) => frame,
                // A server that ends the session says why first.
                Err(error) => return outcome.and(Err(error)),
            };
            match frame.tag {
                READY_FOR_QUERY_TAG => return outcome,
                DATA_ROW_TAG => outcome = frame::data_row(frame.body),
                ERROR_RESPONSE_TAG => outcome = Err(failure::from_frame(frame.body)),
                PARAMETER_STATUS_TAG => {
                    let mut parameter = Cursor(frame.body);
                    if parameter.terminated()? == b"server_encoding" {
                        self.encoding = parameter.string()?;
                    }
                }
                ROW_DESCRIPTION_TAG | COMMAND_COMPLETE_TAG | BACKEND_KEY_DATA_TAG
                | NOTICE_RESPONSE_TAG => {}
                tag => return Err(unexpected("the answer to a command", tag)),
            }
        }
    }

    /// Chooses who converts text: the server, unless the encoding has bytes on which the server
    /// would fail. Call this outside any transaction.
    pub fn conversion(&mut self) -> Result<Conversion> {
        const NO_PLPGSQL: [SqlState; 2] =
            [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::UNDEFINED_OBJECT];
        static KNOWN: Mutex<BTreeMap<String, Conversion>> = Mutex::new(BTreeMap::new());
        match (self.encoding.as_str(), KNOWN.lock().get(&self.encoding)) {
            ("UTF8", _) => return Ok(Conversion::Server),
            ("SQL_ASCII", _) => return Ok(Conversion::Nobody),
            (_, Some(conversion)) => return Ok(conversion.clone()),
            (_, None) => {}
        }
        let charset = match self.ask(include_str!("../../sql/pg/charset.sql")) {
            Ok([pairs]) => Charset::parse(&pairs)?,
            // This role may not use PL/pgSQL. The server can still convert all ordinary text.
            Err(error) if error.sqlstate().is_some_and(|it| NO_PLPGSQL.contains(it)) => {
                return Ok(Conversion::Server);
            }
            Err(error) => return Err(error),
        };
        let conversion = if charset.is_complete() {
            Conversion::Server
        } else {
            Conversion::Client(Arc::new(charset))
        };
        KNOWN.lock().insert(self.encoding.clone(), conversion.clone());
        Ok(conversion)
    }

    /// Gives each row of a `COPY … TO STDOUT` to `consume`, whose own time is not counted against
    /// `max_silence`. After an error the connection cannot be used again.
    pub fn copy_out(
        &mut self,
        command: &str,
        conversion: &Conversion,
        max_silence: Duration,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.send(command.as_bytes())?;
        let mut decoded = Vec::new();
        loop {
            let Some(Frame { tag, body, dropped }) = self.wire.frames.pop()? else {
                self.await_bytes(max_silence)?;
                continue;
            };
            let too_large = || memory::too_large("a row", body.len() + dropped);
            let mut consume = |line: &[u8]| {
                if memory::can_deliver(line, memory::AS_TEXT) {
                    consume(line)
                } else {
                    Err(too_large())
                }
            };
            match tag {
                COPY_DATA_TAG if dropped > 0 => return Err(too_large()),
                COPY_DATA_TAG => match conversion {
                    Conversion::Client(charset) => {
                        prepare_to_decode(body, &mut decoded).ok_or_else(too_large)?;
                        charset.decode(body, &mut decoded);
                        consume(&decoded)?;
                    }
                    Conversion::Server | Conversion::Nobody => consume(body)?,
                },
                COPY_DONE_TAG => return self.answer().map(drop),
                ERROR_RESPONSE_TAG => return Err(failure::from_frame(body)),
                COPY_OUT_RESPONSE_TAG | COMMAND_COMPLETE_TAG => {}
                NOTICE_RESPONSE_TAG | PARAMETER_STATUS_TAG => {}
                _ => return Err(unexpected("the rows of a table", tag)),
            }
        }
    }

    fn await_bytes(&mut self, max_silence: Duration) -> Result<()> {
        let started = Instant::now();
        self.wire.frames.release();
        while self.wire.fill(TICK)? == 0 {
            shutdown::check()?;
            if started.elapsed() > max_silence {
                return Err(timed_out(max_silence));
            }
        }
        Ok(())
    }
}

/// `frontend::query` takes only UTF-8, and a command may be in the database's own encoding.
fn query_frame(command: &[u8]) -> Result<Vec<u8>> {
    if command.contains(&0) {
        return Err(Error::usage("cannot send a NUL to Postgres"));
    }
    let length = (command.len() as u32 + 5).to_be_bytes();
    Ok([b"Q", &length[..], command, b"\0"].concat())
}

/// Empties `decoded` and makes room in it for `text`, if memory allows.
pub fn prepare_to_decode(text: &[u8], decoded: &mut Vec<u8>) -> Option<()> {
    memory::prepare(decoded, Charset::decoded_size(text)).then_some(())
}
