//! The start of a session on our own socket: trust, certificate, password, md5 or SCRAM.

use std::io;
use std::time::{Duration, Instant};

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ChannelBinding, ScramSha256};
use postgres_protocol::message::{backend, frontend};

use super::conninfo::{ConnInfo, Requirement, Server};
use super::failure::{self, PASSWORD_ADVICE};
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::protocol::{Cursor, malformed, unexpected};

/// This and the next five are the codes of the server's Authentication messages.
const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Sql,
    Replication,
}

/// Returns once the server has accepted the login.
pub fn log_in(
    info: &ConnInfo,
    server: &Server,
    demand: Requirement,
    timeout: Duration,
    mode: Mode,
) -> Result<Wire> {
    let mut wire = Wire::connect(server, demand, &info.tls, timeout)?;
    let deadline = wire.deadline();
    let mut parameters = vec![
        ("user", info.user.as_str()),
        ("database", &info.dbname),
        ("application_name", &info.application_name),
        ("client_encoding", "UTF8"),
    ];
    parameters.extend((mode == Mode::Replication).then_some(("replication", "database")));
    parameters.extend(info.options.as_deref().map(|options| ("options", options)));
    wire.send_message(|out| frontend::startup_message(parameters, out))?;

    let no_password = || Error::fatal("the server asks for a password, and none was given");
    let password = || info.password(server)?.ok_or_else(|| no_password().fix(PASSWORD_ADVICE));
    let (method, data) = read_request(&mut wire, deadline)?;
    match method {
        SASL => scram(&mut wire, deadline, &data, password()?.expose(), info.channel_binding)?,
        _ if info.channel_binding == Requirement::Require => return Err(no_channel_binding()),
        OK => return Ok(wire),
        CLEARTEXT => {
            let password = password()?;
            wire.send_message(|out| frontend::password_message(password.expose().as_bytes(), out))?;
        }
        MD5 => {
            let salt = Cursor(&data).u32()?.to_be_bytes();
            let hash = md5_hash(info.user.as_bytes(), password()?.expose().as_bytes(), salt);
            wire.send_message(|out| frontend::password_message(hash.as_bytes(), out))?;
        }
        _ => return Err(unsupported()),
    }
    expect(&mut wire, deadline, OK)?;
    Ok(wire)
}

fn scram(
    wire: &mut Wire,
    deadline: Instant,
    offer: &[u8],
    password: &str,
    demand: Requirement,
) -> Result<()> {
    let offered = |name: &str| offer.split(|&byte| byte == 0).any(|offer| offer == name.as_bytes());
    let (mechanism, binding) =
        match wire.channel_binding.clone().filter(|_| demand != Requirement::Disable) {
            Some(hash) if offered(sasl::SCRAM_SHA_256_PLUS) => {
                (sasl::SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            _ if demand == Requirement::Require => return Err(no_channel_binding()),
            _ if !offered(sasl::SCRAM_SHA_256) => return Err(unsupported()),
            Some(_) => (sasl::SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (sasl::SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
    let unverified =
        |error: io::Error| malformed(format!("a SCRAM answer that fails verification ({error})"));
    let mut exchange = ScramSha256::new(password.as_bytes(), binding);
    wire.send_message(|out| frontend::sasl_initial_response(mechanism, exchange.message(), out))?;
    exchange.update(&expect(wire, deadline, SASL_CONTINUE)?).map_err(unverified)?;
    wire.send_message(|out| frontend::sasl_response(exchange.message(), out))?;
    exchange.finish(&expect(wire, deadline, SASL_FINAL)?).map_err(unverified)
}

fn read_request(wire: &mut Wire, deadline: Instant) -> Result<(u32, Vec<u8>)> {
    let frame = wire.receive(deadline)?;
    let mut cursor = Cursor(frame.body);
    match frame.tag {
        backend::AUTHENTICATION_TAG => Ok((cursor.u32()?, cursor.0.to_vec())),
        backend::ERROR_RESPONSE_TAG => Err(failure::from_frame(frame.body)),
        tag => Err(unexpected("the login", tag)),
    }
}

fn expect(wire: &mut Wire, deadline: Instant, step: u32) -> Result<Vec<u8>> {
    let (found, data) = read_request(wire, deadline)?;
    if found == step { Ok(data) } else { Err(malformed("the steps of the login out of order")) }
}

fn no_channel_binding() -> Error {
    Error::fatal("channel_binding=require, but this login does not bind the channel")
        .fix("Use TLS and a SCRAM password, or set channel_binding=prefer")
}

fn unsupported() -> Error {
    Error::fatal("the server asks for a kind of login that walstep does not support")
        .fix("Give this role scram-sha-256 or cert in pg_hba.conf")
}
