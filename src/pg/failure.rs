//! Decides which failures of a Postgres connection may pass, and what to do about the others.

use std::error::Error as _;
use std::io;

use rustls::CertificateError;

use crate::error::{Error, Kind, SqlState};

/// An error that the server reported.
pub fn from_server(sqlstate: &str, message: &str, detail: Option<&str>) -> Error {
    let kind = match (sqlstate.get(..2), sqlstate) {
        // A protocol violation is also how a pooler refuses a login or a startup parameter.
        (_, "08P01") => Kind::Fatal,
        // Connections, rollbacks such as deadlock, resources, shutdown or cancel, the server's I/O.
        (Some("08" | "40" | "53" | "57"), _) | (_, "58030") => Kind::Temporary,
        // In use, lock timeout, idle or transaction timeout, a standby that may yet be promoted.
        (_, "55006" | "55P03" | "25P03" | "25P04" | "25006") => Kind::Temporary,
        _ => Kind::Fatal,
    };
    let cause = match detail {
        Some(detail) => {
            format!("{message} ({}; SQLSTATE {sqlstate})", detail.trim_end_matches('.'))
        }
        None => format!("{message} (SQLSTATE {sqlstate})"),
    };
    let error = Error::new(kind, cause).with_sqlstate(SqlState::from_code(sqlstate));
    match sqlstate {
        "28P01" => error.fix(PASSWORD),
        "28000" if message.contains("certificate") => {
            error.fix("Name this role's certificate and key with sslcert=FILE and sslkey=FILE")
        }
        "28000" => error.fix("Check the role's name, sslmode, and the server's pg_hba.conf"),
        "3D000" => error.fix("Check the database's name in the connection string"),
        "53200" => error.fix("If this lasts, raise the server's max_locks_per_transaction"),
        "42501" => error.fix("GRANT that privilege to walstep's role"),
        _ => error,
    }
}

pub const PASSWORD: &str =
    "Give the role's password in the connection string, in PGPASSWORD or in ~/.pgpass";

pub fn from_socket(error: &io::Error) -> Error {
    let inner = error.get_ref();
    if let Some(error) = inner.and_then(|inner| inner.downcast_ref::<postgres::Error>()) {
        return from_client(error);
    }
    match (inner.and_then(|inner| inner.downcast_ref::<rustls::Error>()), error.kind()) {
        (Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForName)), _) => {
            Error::fatal("the server's certificate is not for this host name")
                .fix("Connect by the name in the certificate, or use sslmode=verify-ca")
        }
        (Some(rustls::Error::InvalidCertificate(problem)), _) => {
            let (problem, fix) = match problem {
                CertificateError::Expired => ("has expired".into(), "Renew it on the server"),
                CertificateError::NotValidYet => {
                    ("is not valid yet".into(), "Check this machine's clock")
                }
                CertificateError::UnknownIssuer => (
                    "does not lead to a trusted root".into(),
                    "Name the CA that signed it with sslrootcert=FILE, and check that the CA \
                     is in date",
                ),
                other => (
                    format!("cannot be used ({other})"),
                    "Give the server a key of RSA with 2048 bits or more, P-256, P-384 or Ed25519",
                ),
            };
            Error::fatal(format!("the server's certificate {problem}")).fix(fix)
        }
        (
            Some(error @ (rustls::Error::AlertReceived(_) | rustls::Error::PeerIncompatible(_))),
            _,
        ) => Error::fatal(format!("the server refused TLS: {error}"))
            .fix("Check sslcert and sslkey, and that the server offers TLS 1.2 or later"),
        (_, io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) => Error::temporary("timed out"),
        (_, io::ErrorKind::UnexpectedEof) => closed(),
        _ => Error::temporary(error.to_string()),
    }
}

/// An error of the `postgres` crate, which tells some of its kinds apart only in their text.
pub fn from_client(error: &postgres::Error) -> Error {
    if let Some(report) = error.as_db_error() {
        return from_server(report.code().code(), report.message(), report.detail());
    }
    if let Some(error) = error.source().and_then(|source| source.downcast_ref::<io::Error>()) {
        return from_socket(error);
    }
    let cause = error.source().map_or(error.to_string(), |source| format!("{error}: {source}"));
    match () {
        () if error.is_closed() => closed(),
        () if cause.contains("password missing") => no_password(),
        () if cause.contains("does not support TLS") => no_tls(),
        () if cause.contains("channel binding") => no_channel_binding(),
        () => Error::fatal(cause),
    }
}

pub fn closed() -> Error {
    Error::temporary("the server closed the connection")
}

pub fn no_password() -> Error {
    Error::fatal("the server asks for a password, and none was given").fix(PASSWORD)
}

pub fn no_tls() -> Error {
    Error::fatal("the server does not support TLS, which sslmode demands")
        .fix("Turn on ssl in the server, or use sslmode=prefer on a network that you trust")
}

pub fn no_channel_binding() -> Error {
    Error::fatal("channel_binding=require, but this login does not bind the channel")
        .fix("Use TLS and a SCRAM password, or set channel_binding=prefer")
}

pub fn standby() -> Error {
    Error::temporary("the server is a standby, and target_session_attrs asks for a primary")
        .fix("Promote it, or name the primary too")
}
