//! The error type: a cause, advice for the user, and a [`Kind`] that tells callers how to react.

mod shortage;

use std::io::ErrorKind::*;
use std::time::Duration;
use std::{fmt, io};

pub use postgres::error::SqlState;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One kind for each way that a caller reacts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The failure may pass by itself: retry the call.
    Temporary,
    /// The failure is temporary, but this process is done trying.
    GaveUp,
    /// This process may have lost the slot. The work must wait for a new replication connection.
    LinkLost,
    /// Repeating the failed call would be wrong or useless. The work must start over.
    Reopen,
    /// A lock, a migration or the stream is in the way of work beside the stream. Do it later.
    Busy,
    /// The sink will never accept these events, though it may accept other events.
    Rejected,
    /// No retry can help: a person must fix the cause.
    #[default]
    Fatal,
    /// Bad arguments or settings.
    Usage,
    /// No failure: a signal or a closed pipe ends the run.
    Stopped,
}

impl Kind {
    pub fn exit_code(self) -> u8 {
        match self {
            Kind::Stopped => 0,
            Kind::Rejected | Kind::Fatal => 1,
            Kind::Usage => 2,
            Kind::Temporary | Kind::GaveUp | Kind::LinkLost | Kind::Reopen | Kind::Busy => 75,
        }
    }

    /// Whether this process may still get the work done.
    pub fn is_transient(self) -> bool {
        matches!(self, Kind::Temporary | Kind::LinkLost | Kind::Reopen | Kind::Busy)
    }
}

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Default)]
struct Details {
    kind: Kind,
    cause: String,
    /// The cause without any value of a row. `None` if the cause holds no such value.
    redacted: Option<String>,
    fix: Option<String>,
    /// The system has run out of file descriptors, threads or memory.
    is_shortage: bool,
    sqlstate: Option<SqlState>,
    retry_after: Option<Duration>,
    setting: Option<&'static str>,
    object: ErrorObject,
}

/// What a server's error is about, as far as the server names it.
#[derive(Clone, Debug, Default)]
pub struct ErrorObject {
    pub schema: Option<String>,
    pub table: Option<String>,
    pub column: Option<String>,
    pub datatype: Option<String>,
    pub constraint: Option<String>,
    /// The file of the server's source code that raised the error, which no locale changes.
    pub file: Option<String>,
}

impl Error {
    /// A cause that ends in the system's "too many open files" is marked as a shortage, and a fatal
    /// `kind` turns temporary. `Rejected` is exempt, since its cause may end in a row's text.
    pub fn new(kind: Kind, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        let shortage = shortage::fix_for_descriptors(&cause).filter(|_| kind != Kind::Rejected);
        // A rejection may quote its row, so its cause is redacted by default.
        let redacted = (kind == Kind::Rejected).then(|| "the log says why".to_owned());
        let error = Error(Box::new(Details { kind, cause, redacted, ..Details::default() }));
        if let Some(fix) = shortage { error.into_shortage(fix) } else { error }
    }

    /// A failure to start a thread or a program. Only a lack of resources is temporary.
    pub fn cannot_start(what: impl fmt::Display, error: &io::Error) -> Self {
        let failure = Error::fatal(format!("cannot start {what}: {error}"));
        match error.kind() {
            WouldBlock | OutOfMemory => failure.into_shortage(shortage::FIX_FOR_THREADS),
            _ => failure,
        }
    }

    fn into_shortage(mut self, fix: &str) -> Self {
        self.0.is_shortage = true;
        self.0.fix = Some(fix.to_owned());
        if self.0.kind != Kind::GaveUp && !self.0.kind.is_transient() {
            self.0.kind = Kind::Temporary;
        }
        self
    }

    pub fn is_shortage(&self) -> bool {
        self.0.is_shortage
    }

    pub fn temporary(cause: impl Into<String>) -> Self {
        Error::new(Kind::Temporary, cause)
    }

    pub fn rejected(cause: impl Into<String>) -> Self {
        Error::new(Kind::Rejected, cause)
    }

    pub fn fatal(cause: impl Into<String>) -> Self {
        Error::new(Kind::Fatal, cause)
    }

    pub fn usage(cause: impl Into<String>) -> Self {
        Error::new(Kind::Usage, cause)
    }

    pub fn stopped() -> Self {
        Error::new(Kind::Stopped, "stopped")
    }

    /// A failure of a local file. A full disk is temporary, and a wrong path or mode is fatal.
    pub fn disk(what: impl fmt::Display, error: &io::Error) -> Self {
        let cause = format!("cannot {what}: {error}");
        match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => {
                Error::temporary(cause).fix("Free some space there")
            }
            NotFound | PermissionDenied | IsADirectory | NotADirectory | AlreadyExists
            | ReadOnlyFilesystem | InvalidFilename | InvalidInput => {
                Error::fatal(cause).fix("Check the path, and that this user may write there")
            }
            _ => Error::temporary(cause),
        }
    }

    /// Says what to do next. Replaces any earlier advice, except a shortage's.
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        if !self.is_shortage() {
            self.0.fix = Some(fix.into());
        }
        self
    }

    /// As [`Self::fix`], if the server has answered with `sqlstate`.
    pub fn fix_if(self, sqlstate: SqlState, fix: impl Into<String>) -> Self {
        if self.0.sqlstate == Some(sqlstate) { self.fix(fix) } else { self }
    }

    /// Prefixes the cause with `context`, which says where the failure happened.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.cause = format!("{context}: {}", self.0.cause);
        self.0.redacted = self.0.redacted.map(|redacted| format!("{context}: {redacted}"));
        self
    }

    /// Sets the text that [`Self::redacted`] shows in place of a cause that may hold row values.
    pub fn with_redacted(mut self, redacted: impl Into<String>) -> Self {
        self.0.redacted = Some(redacted.into());
        self
    }

    /// Appends outside text to the cause. It may hold row values, so [`Self::redacted`] omits it.
    pub fn quoting(mut self, quote: &str) -> Self {
        let plain = self.0.cause.clone();
        if !quote.is_empty() {
            self.0.cause = format!("{plain}: {quote}");
        }
        self.with_redacted(plain)
    }

    /// The same error without any row values, for use outside this machine's log.
    pub fn redacted(&self) -> Error {
        let mut error = self.clone();
        if let Some(redacted) = error.0.redacted.take() {
            error.0.cause = redacted;
        }
        error
    }

    /// Names the setting at fault, so that the message can say where that setting was given.
    pub fn with_setting(mut self, setting: &'static str) -> Self {
        self.0.setting = Some(setting);
        self
    }

    pub fn setting(&self) -> Option<&'static str> {
        self.0.setting
    }

    pub fn with_kind(mut self, kind: Kind) -> Self {
        self.0.kind = kind;
        self
    }

    pub fn with_sqlstate(mut self, sqlstate: SqlState) -> Self {
        self.0.sqlstate = Some(sqlstate);
        self
    }

    pub fn with_object(mut self, object: ErrorObject) -> Self {
        self.0.object = object;
        self
    }

    pub fn object(&self) -> &ErrorObject {
        &self.0.object
    }

    pub fn with_retry_after(mut self, delay: Option<Duration>) -> Self {
        self.0.retry_after = delay;
        self
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    pub fn advice(&self) -> Option<&str> {
        self.0.fix.as_deref()
    }

    /// The server's error code, if this came from Postgres.
    pub fn sqlstate(&self) -> Option<&SqlState> {
        self.0.sqlstate.as_ref()
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.fix {
            Some(fix) => write!(f, "{}. {fix}", self.0.cause.trim_end_matches('.')),
            None => f.write_str(&self.0.cause),
        }
    }
}

impl std::error::Error for Error {}
