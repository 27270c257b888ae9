//! The list of settings. Flags, variables, the config file's keys and `--help` all come from it.

use crate::sink::kinds::SinkKind;

pub struct Setting {
    /// The flag, without its dashes.
    pub name: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    pub group: Group,
    pub value_kind: ValueKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueKind {
    Text,
    Number,
    TextOrNumber,
    /// True or false. The flag needs no value.
    Switch,
    /// May repeat. Flags replace a variable's values, which replace the file's.
    List,
    /// May repeat. The values of flags, the variable and the file add up.
    Additive,
    /// Like `Additive`, with each value as `NAME=TEXT`.
    Table,
}

/// Decides which routes take a setting, and under which commands `--help` shows it. Every command
/// accepts every setting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Stream,
    Setup,
    Delivery,
    Events,
    Json,
    /// How notifications are grouped and limited: `--per`, `--limit` and `--digest`.
    Shape,
    Notification,
    Request,
    Redis,
    Postgres,
    Cutover,
    Health,
}

impl Group {
    pub fn heading(self) -> &'static str {
        match self {
            Group::Stream => "Stream",
            Group::Setup => "Options",
            Group::Delivery => "Delivery",
            Group::Events => "Events (for every sink but a copy)",
            Group::Json => "JSON (for every sink but ntfy and a copy)",
            Group::Shape => "ntfy, and a webhook with --body",
            Group::Notification => "ntfy (all but the token are Jinja templates over the event)",
            Group::Request => "Webhook",
            Group::Redis => "Redis",
            Group::Postgres => "Postgres copy",
            Group::Cutover => "Cutover",
            Group::Health => "Health",
        }
    }
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("WALSTEP_{}", self.name.to_uppercase().replace('-', "_"))
    }

    pub fn flag(&self) -> String {
        format!("--{}", self.name)
    }

    pub fn repeats(&self) -> bool {
        self.value_kind == ValueKind::List || self.adds_up()
    }

    pub fn adds_up(&self) -> bool {
        matches!(self.value_kind, ValueKind::Additive | ValueKind::Table)
    }

    /// Whether the setting may stand inside a `[[route]]`.
    pub fn is_per_route(&self) -> bool {
        !matches!(self.group, Group::Stream | Group::Setup | Group::Cutover | Group::Health)
    }

    /// Whether the setting applies to this kind of sink.
    pub fn suits(&self, kind: &SinkKind) -> bool {
        match self.group {
            Group::Stream | Group::Setup | Group::Cutover | Group::Health | Group::Delivery => true,
            Group::Events => kind.takes_events(),
            Group::Json => kind.takes_json,
            _ => kind.settings.contains(&self.name),
        }
    }

    const fn of(self, value_kind: ValueKind) -> Self {
        Setting { value_kind, ..self }
    }
}

pub fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

const fn setting(
    group: Group,
    name: &'static str,
    value_name: &'static str,
    help: &'static str,
) -> Setting {
    Setting { name, value_name, help, group, value_kind: ValueKind::Text }
}

#[rustfmt::skip]
pub static SETTINGS: &[Setting] = {
    use Group::*;
    &[
        setting(Stream, "source", "URL", "The database, as psql takes it [default: DATABASE_URL, then PG*]"),
        setting(Stream, "source-file", "FILE", "Read --source from this file"),
        setting(Stream, "slot", "NAME", "The replication slot [default: walstep]"),
        setting(Stream, "publication", "NAME", "The publication [default: the slot's name]"),
        setting(Stream, "state-dir", "DIR", "Holds a folder for each slot [default: ~/.local/state/walstep]"),
        setting(Stream, "timeout", "TIME", "Bound on one connect, request or short query [default: 5s]"),
        setting(Stream, "retry-for", "TIME", "Exit 75 after failing this long [default: 30s; run with no --once: forever]"),
        setting(Setup, "failover", "BOOL", "Keep the slot on standbys too (PostgreSQL 17 and later)").of(ValueKind::Switch),
        setting(Delivery, "sink", "SINK", "stdout, file:PATH, https://…, ntfy+https://host/topic, exec:COMMAND, pipe:COMMAND, redis://… or postgres://… [default: stdout]"),
        setting(Delivery, "sink-file", "FILE", "Read --sink from this file"),
        setting(Delivery, "batch", "N", "Waiting transactions to deliver at once [default: 1; file, Redis: 1000; copy: 5000]").of(ValueKind::Number),
        setting(Delivery, "skip", "LSN", "Pass over the transaction with this lsn; with several routes, NAME:LSN").of(ValueKind::List),
        setting(Delivery, "accept-gap", "LSN", "Go on although changes were lost; the error prints the LSN").of(ValueKind::List),
        setting(Delivery, "sink-timeout", "TIME", "How long the sink may make no progress [default: --timeout; a handler: 60s]"),
        setting(Delivery, "exclude-column", "TABLE.COLUMN", "Keep this column out of every event, and out of a copy; may repeat").of(ValueKind::Additive),
        setting(Delivery, "keep-column", "TABLE.COLUMN", "Send this column, although it may hold an excluded one's values; may repeat").of(ValueKind::Additive),
        setting(Delivery, "ca-file", "FILE", "Extra root certificates for HTTPS and Redis"),
        setting(Events, "when", "EXPR", "Deliver only events for which this Jinja expression holds"),
        setting(Events, "rows", "EXPR", "Keep the receiver in step with the rows for which this holds, as in row.published"),
        setting(Events, "whole-rows", "BOOL", "Read the large values that an update left unchanged, so that after has every column").of(ValueKind::Switch),
        setting(Events, "outbox", "PREFIX", "Also deliver pg_logical_emit_message messages with this prefix"),
        setting(Events, "dead-letter", "FILE", "Append rejected events to this file, and go on"),
        setting(Events, "lookup", "NAME=SQL", "Give templates and --when a function that reads the source; may repeat").of(ValueKind::Table),
        setting(Json, "format", "FORMAT", "walstep or debezium [default: walstep]"),
        setting(Json, "decimals", "MODE", "Debezium's decimal.handling.mode: precise, string or double [default: precise]"),
        setting(Shape, "per", "UNIT", "What one notification stands for: event or transaction [default: event]"),
        setting(Shape, "limit", "N/TIME", "Send at most so many, as in 20/1h, and then one digest of the rest"),
        setting(Shape, "digest", "TEXT", "The digest, as a template over count and summary"),
        setting(Notification, "title", "TEXT", "[default: the operation and the table]"),
        setting(Notification, "message", "TEXT", "[default: the operation, the table and the key]"),
        setting(Notification, "tags", "TEXT", "Separated by commas"),
        setting(Notification, "priority", "TEXT", "1 to 5, or min, low, default, high, max").of(ValueKind::TextOrNumber),
        setting(Notification, "click", "TEXT", "The URL that a tap opens"),
        setting(Notification, "topic", "TEXT", "[default: the one in the URL]"),
        setting(Notification, "token", "TOKEN", "An access token"),
        setting(Notification, "token-file", "FILE", "Read --token from this file"),
        setting(Request, "body", "TEXT", "Send this JSON template for each event, in place of the events"),
        setting(Request, "header", "'NAME: VALUE'", "Send this header too; may repeat").of(ValueKind::List),
        setting(Request, "secret", "SECRET", "Sign requests as Standard Webhooks does, with this whsec_… key, or two with a space between"),
        setting(Request, "secret-file", "FILE", "Read --secret from this file"),
        setting(Request, "max-body", "SIZE", "Split a larger transaction over several requests [default: 96KiB]").of(ValueKind::TextOrNumber),
        setting(Redis, "stream", "TEXT", "The stream's name, as a Jinja template over the event [default: the slot's name]"),
        setting(Redis, "max-entries", "N", "Trim each stream to about this many entries [default: no trimming]").of(ValueKind::Number),
        setting(Postgres, "mirror", "BOOL", "Keep the whole schema too, so that the copy can replace its source").of(ValueKind::Switch),
        setting(Postgres, "verify-every", "TIME", "Compare every table with its source this often, in the background, or off [default: 1d]"),
        setting(Postgres, "verify-except", "TABLE[.COLUMN]", "Leave this out of comparisons, since it differs on purpose; may repeat").of(ValueKind::Additive),
        setting(Cutover, "pause", "COMMAND", "Stops the application's writes. All that is slow is done before it"),
        setting(Cutover, "switch", "COMMAND", "Points the application at the target, once that has taken over"),
        setting(Cutover, "resume", "COMMAND", "Lets the application go on, at whichever server is right; needs --switch"),
        setting(Cutover, "max-pause", "TIME", "Give up, and resume at the old server, after a pause this long [default: 30s]"),
        setting(Cutover, "waive", "NAME", "Accept this difference, named as the checklist prints it; may repeat").of(ValueKind::Additive),
        setting(Health, "alert", "SINK", "Tell this ntfy topic or webhook of a problem, and of its end"),
        setting(Health, "alert-file", "FILE", "Read --alert from this file"),
        setting(Health, "max-delay", "TIME", "Unhealthy if the stream was last caught up longer ago [default: no limit]"),
        setting(Health, "listen", "ADDRESS", "Serve /metrics and /healthz at HOST:PORT; not with --once"),
        setting(Health, "ping-url", "URL", "GET this after each healthy minute, and after a good --once"),
        setting(Health, "max-lag", "SIZE", "Unhealthy above this much unacknowledged WAL [default: 1GB]").of(ValueKind::TextOrNumber),
    ]
};
