//! The list of settings. Flags, variables, the config file's keys and `--help` all come from it.

use crate::sink::SinkKind::{self, Copy, File, Ntfy, Stdout, Webhook};

pub struct Setting {
    /// The flag, without its dashes.
    pub name: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    pub group: Group,
    /// The sinks that use it.
    pub sinks: &'static [SinkKind],
}

/// Decides under which commands `--help` shows a setting. Every command accepts them all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Stream,
    Setup,
    Delivery,
    Events,
    Notification,
    Request,
    Health,
}

impl Group {
    pub fn heading(self) -> &'static str {
        match self {
            Group::Stream => "Stream",
            Group::Setup => "Options",
            Group::Delivery => "Delivery",
            Group::Events => "Events (for every sink but a copy)",
            Group::Notification => "ntfy (all but the token are Jinja templates over the event)",
            Group::Request => "Webhook",
            Group::Health => "Health",
        }
    }
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("WALSTEP_{}", self.name.to_uppercase().replace('-', "_"))
    }

    pub fn repeats(&self) -> bool {
        self.name == "header"
    }
}

const fn setting(
    group: Group,
    name: &'static str,
    value_name: &'static str,
    help: &'static str,
) -> Setting {
    let sinks: &[SinkKind] = match group {
        Group::Notification => &[Ntfy],
        Group::Request => &[Webhook],
        Group::Events => &[Stdout, File, Ntfy, Webhook],
        _ => &[Stdout, File, Ntfy, Webhook, Copy],
    };
    Setting { name, value_name, help, group, sinks }
}

#[rustfmt::skip]
pub const SETTINGS: [Setting; 26] = {
    use Group::*;
    [
        setting(Stream, "source", "URL", "The database, as psql takes it [default: DATABASE_URL, then PG*]"),
        setting(Stream, "slot", "NAME", "The replication slot [default: walstep]"),
        setting(Stream, "publication", "NAME", "The publication [default: the slot's name]"),
        setting(Stream, "state-dir", "DIR", "Holds a folder for each slot [default: ~/.local/state/walstep]"),
        setting(Stream, "timeout", "TIME", "Bound on one connect, request or short query [default: 5s]"),
        setting(Stream, "retry-for", "TIME", "Exit 75 after failing this long [default: 30s; run with no --once: forever]"),
        setting(Setup, "failover", "BOOL", "Keep the slot on standbys too (PostgreSQL 17 and later)"),
        setting(Delivery, "sink", "SINK", "stdout, file:PATH, https://…, ntfy+https://host/topic or postgres://… [default: stdout]"),
        setting(Delivery, "batch", "N", "Waiting transactions to deliver at once [default: 1; file, copy: 1000]"),
        setting(Delivery, "skip", "LSN", "Pass over the transaction with this lsn"),
        setting(Delivery, "accept-gap", "LSN", "Go on although changes were lost; the error prints the LSN"),
        setting(Delivery, "ca-file", "FILE", "Extra root certificates for HTTPS"),
        setting(Events, "when", "EXPR", "Deliver only events for which this Jinja expression holds"),
        setting(Events, "outbox", "PREFIX", "Also deliver pg_logical_emit_message messages with this prefix"),
        setting(Events, "dead-letter", "FILE", "Append rejected events to this file, and go on"),
        setting(Notification, "title", "TEXT", "[default: the operation and the table]"),
        setting(Notification, "message", "TEXT", "[default: the operation, the table and the key]"),
        setting(Notification, "tags", "TEXT", "Separated by commas"),
        setting(Notification, "priority", "TEXT", "1 to 5, or min, low, default, high, max"),
        setting(Notification, "click", "TEXT", "The URL that a tap opens"),
        setting(Notification, "token", "TOKEN", "An access token"),
        setting(Request, "header", "'NAME: VALUE'", "Send this header too; may repeat"),
        setting(Request, "secret", "SECRET", "Sign requests as Standard Webhooks does, with this whsec_… key"),
        setting(Request, "max-body", "SIZE", "Split a larger transaction over several requests [default: 96KiB]"),
        setting(Health, "ping-url", "URL", "GET this after each healthy minute, and after a good --once"),
        setting(Health, "max-lag", "SIZE", "Unhealthy above this much unacknowledged WAL [default: 1GB]"),
    ]
};
