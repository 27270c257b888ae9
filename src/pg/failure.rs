//! Turns the failures of a Postgres connection into errors: temporary or fatal, each with its fix.

use std::error::Error as _;
use std::io;

use rustls::CertificateError;
use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};

use crate::error::{Error, ErrorObject, Kind, SqlState};
use crate::protocol::frame::Report;

/// The SQLSTATE classes whose messages quote no value of a row: connections, transactions, logins,
/// names, resources and the server's own state.
const SAFE_CLASSES: [&str; 11] = ["08", "25", "28", "3D", "3F", "40", "42", "53", "55", "57", "58"];

/// Converts an error that the server reported. The server's hint goes in the cause, since as advice
/// the hint would be overwritten by a later [`Error::fix`].
pub fn from_report(report: &Report) -> Error {
    let Report { sqlstate: code, message, detail, hint, .. } = report;
    let sentence = |text: &str| format!("{}; ", text.trim_end_matches('.'));
    let detail = detail.as_deref().map(sentence).unwrap_or_default();
    let hint = hint.as_deref().map(|hint| format!("hint: {}", sentence(hint))).unwrap_or_default();
    let cause = format!("{message} ({detail}{hint}SQLSTATE {code})");
    let sqlstate = SqlState::from_code(code);
    let kind = if is_pooler_outage(report) { Kind::Temporary } else { kind(&sqlstate) };
    let error = Error::new(kind, cause).with_sqlstate(sqlstate);
    let error = match code.get(..2) {
        Some(class) if SAFE_CLASSES.contains(&class) => {
            error.with_redacted(format!("{message} (SQLSTATE {code})"))
        }
        _ => may_quote_a_row(error),
    };
    let login = "Check the role's name, sslmode, and the server's pg_hba.conf. If pg_hba.conf asks \
                 for a client certificate, give sslcert=FILE and sslkey=FILE";
    let database = "Check the database's name in the connection string";
    let locks = "If this lasts, raise the server's max_locks_per_transaction";
    error
        .fix_if(SqlState::INVALID_PASSWORD, PASSWORD_ADVICE)
        .fix_if(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, login)
        .fix_if(SqlState::INVALID_CATALOG_NAME, database)
        .fix_if(SqlState::OUT_OF_MEMORY, locks)
        .fix_if(SqlState::INSUFFICIENT_PRIVILEGE, "GRANT that privilege to walstep's role")
}

/// Marks a server's error as possibly quoting a row: its redacted form shows only the SQLSTATE.
pub fn may_quote_a_row(error: Error) -> Error {
    match error.sqlstate().map(|it| format!("Postgres answered with SQLSTATE {}", it.code())) {
        Some(redacted) => error.with_redacted(redacted),
        None => error,
    }
}

/// The error in the body of an ErrorResponse.
pub fn from_frame(body: &[u8]) -> Error {
    Report::parse(body).map_or_else(|error| error, |report| from_report(&report))
}

/// Whether PgBouncer reports that its server is down. PgBouncer uses SQLSTATE 08P01 for a refused
/// login too, so only the message, which is never translated, tells the two apart. Unlike
/// Postgres's errors, PgBouncer's errors name no source file.
fn is_pooler_outage(report: &Report) -> bool {
    const REFUSALS: [&str; 6] =
        ["authentication", "no such", "not allowed", "rejected", "required", "unsupported"];
    report.sqlstate == SqlState::PROTOCOL_VIOLATION.code()
        && report.file.is_none()
        && !REFUSALS.iter().any(|words| report.message.contains(words))
}

fn kind(sqlstate: &SqlState) -> Kind {
    /// Each code here stands for its whole class: all SQLSTATEs with the same first two characters.
    const TEMPORARY_CLASSES: [SqlState; 4] = [
        SqlState::CONNECTION_EXCEPTION,
        SqlState::TRANSACTION_ROLLBACK,
        SqlState::INSUFFICIENT_RESOURCES,
        SqlState::OPERATOR_INTERVENTION,
    ];
    /// From Postgres 17 on. The `postgres` crate has no name for this code.
    const TRANSACTION_TIMEOUT: &str = "25P04";
    let in_class = |class: &SqlState| class.code().get(..2) == sqlstate.code().get(..2);
    match *sqlstate {
        SqlState::PROTOCOL_VIOLATION => Kind::Fatal,
        SqlState::IO_ERROR
        | SqlState::OBJECT_IN_USE
        | SqlState::LOCK_NOT_AVAILABLE
        | SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT
        // A standby may yet be promoted.
        | SqlState::READ_ONLY_SQL_TRANSACTION => Kind::Temporary,
        _ if sqlstate.code() == TRANSACTION_TIMEOUT => Kind::Temporary,
        _ if TEMPORARY_CLASSES.iter().any(in_class) => Kind::Temporary,
        _ => Kind::Fatal,
    }
}

pub const PASSWORD_ADVICE: &str =
    "Give the role's password in the connection string, in PGPASSWORD or in ~/.pgpass";

pub fn from_socket(error: &io::Error) -> Error {
    let inner = error.get_ref();
    if let Some(error) = inner.and_then(|inner| inner.downcast_ref::<postgres::Error>()) {
        return from_client(error);
    }
    match (inner.and_then(|inner| inner.downcast_ref::<rustls::Error>()), error.kind()) {
        (Some(InvalidCertificate(CertificateError::NotValidForName)), _) => {
            Error::fatal("the server's certificate is not for this host name")
                .fix("Connect by the name in the certificate, or use sslmode=verify-ca")
        }
        (Some(InvalidCertificate(problem)), _) => {
            let (problem, fix) = match problem {
                CertificateError::Expired => {
                    ("has expired".into(), "Renew the server's certificate")
                }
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
        (Some(error @ (AlertReceived(_) | PeerIncompatible(_))), _) => {
            Error::fatal(format!("the server refused TLS: {error}"))
                .fix("Check sslcert and sslkey, and that the server offers TLS 1.2 or later")
        }
        (_, io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) => Error::temporary("timed out"),
        (_, io::ErrorKind::UnexpectedEof) => closed(),
        _ => Error::temporary(error.to_string()),
    }
}

pub fn from_client(error: &postgres::Error) -> Error {
    if let Some(report) = error.as_db_error() {
        let error = from_report(&Report {
            sqlstate: report.code().code().to_owned(),
            message: report.message().to_owned(),
            detail: report.detail().map(str::to_owned),
            hint: report.hint().map(str::to_owned),
            file: report.file().map(str::to_owned),
        });
        return error.with_object(ErrorObject {
            schema: report.schema().map(str::to_owned),
            table: report.table().map(str::to_owned),
            column: report.column().map(str::to_owned),
            datatype: report.datatype().map(str::to_owned),
            constraint: report.constraint().map(str::to_owned),
            file: report.file().map(str::to_owned),
        });
    }
    match error.source() {
        _ if error.is_closed() => closed(),
        Some(source) => match source.downcast_ref::<io::Error>() {
            Some(error) => from_socket(error),
            None => Error::fatal(format!("{error}: {source}")),
        },
        None => Error::fatal(error.to_string()),
    }
}

pub fn closed() -> Error {
    Error::temporary("the server closed the connection")
}
