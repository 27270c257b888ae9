//! Builds the sink and the pipeline's options from the settings. Nothing is contacted yet.

use std::path::PathBuf;
use std::time::Duration;

use crate::config::setting::SETTINGS;
use crate::config::values::Settings;
use crate::copy::PgCopy;
use crate::error::{Error, Kind, Result};
use crate::format::template::Template;
use crate::net::http::address::Address;
use crate::net::http::{self, Endpoint};
use crate::pg::conninfo::ConnInfo;
use crate::pipeline::Options;
use crate::sink::file::FileSink;
use crate::sink::ntfy::{Ntfy, Texts};
use crate::sink::stdout::Stdout;
use crate::sink::webhook::Webhook;
use crate::sink::{Sink, SinkKind};
use crate::source::Source;
use crate::state::position::Position;
use crate::units;

pub fn build(settings: &Settings, retry_for: Option<Duration>) -> Result<(Options, Box<dyn Sink>)> {
    let (source, kind) = (settings.source()?, sink_kind(settings)?);
    if settings.text("when").is_some() && kind == SinkKind::Copy {
        let error = Error::usage("a copy must receive every change")
            .fix("Use a row filter in the publication instead");
        return Err(settings.blame("when", error));
    }
    if let Some(stray) = SETTINGS
        .iter()
        .find(|setting| settings.is_flag(setting.name) && !setting.sinks.contains(&kind))
    {
        return Err(Error::usage(format!(
            "--{} does nothing for the {} sink",
            stray.name,
            kind.name()
        ))
        .fix("Check --sink, or leave it out"));
    }
    let for_events = |name| settings.text(name).filter(|_| kind != SinkKind::Copy);
    let ca_file = settings.text("ca-file").map(|text| settings.path(text));
    let http =
        http::Options { timeout: source.timeout, ca_file: ca_file.as_deref(), env: &settings.env };
    let ping = |url| Endpoint::new(Address::parse(url)?, &http);
    let sink =
        sink(settings, kind, &source, &http).map_err(|error| error.with_kind(Kind::Usage))?;
    let options = Options {
        folder: settings.folder()?.into(),
        sink: kind,
        batch: batch(settings, kind)?,
        when: settings.text("when").map(|text| Template::condition("--when", text)).transpose()?,
        outbox: for_events("outbox").map(str::to_owned),
        skip: settings.parse("skip", str::parse)?,
        accept_gap: settings.parse("accept-gap", str::parse)?,
        dead_letter: for_events("dead-letter").map(|text| settings.path(text)),
        retry_for,
        ping: settings
            .text("ping-url")
            .map(ping)
            .transpose()
            .map_err(|error| settings.blame("ping-url", error))?,
        max_lag: settings.max_lag()?,
        source,
    };
    Ok((options, sink))
}

/// A forgotten `--config` must not pour real events into a terminal.
pub fn refuse_forgotten_sink(settings: &Settings, saved: Option<&Position>) -> Result<()> {
    match saved {
        Some(Position { sink, .. })
            if settings.text("sink").is_none() && sink != SinkKind::Stdout.name() =>
        {
            Err(Error::usage(format!(
                "this stream last went to a {sink} sink, and now no sink is named"
            ))
            .fix("Give its --config or --sink, or say --sink stdout to consume the events here"))
        }
        _ => Ok(()),
    }
}

pub fn sink_kind(settings: &Settings) -> Result<SinkKind> {
    let text = settings.text("sink").unwrap_or("stdout");
    Ok(match text.split_once(':').map(|(scheme, rest)| (scheme.to_lowercase(), rest)) {
        None if text == "stdout" => SinkKind::Stdout,
        Some((scheme, rest)) if scheme == "file" && !rest.is_empty() => SinkKind::File,
        Some((scheme, _)) if scheme == "http" || scheme == "https" => SinkKind::Webhook,
        Some((scheme, _)) if scheme == "ntfy+http" || scheme == "ntfy+https" => SinkKind::Ntfy,
        Some((scheme, _)) if scheme == "postgres" || scheme == "postgresql" => SinkKind::Copy,
        _ => {
            let error = Error::usage("this is no kind of sink").fix(
                "Use stdout, file:PATH, https://host/path, ntfy+https://host/topic or \
                 postgres://user@host/database",
            );
            return Err(settings.blame("sink", error));
        }
    })
}

fn sink(
    settings: &Settings,
    kind: SinkKind,
    source: &Source,
    http: &http::Options<'_>,
) -> Result<Box<dyn Sink>> {
    let text = settings.text("sink").unwrap_or_default();
    let blame = |error| settings.blame("sink", error);
    Ok(match kind {
        SinkKind::Stdout => Box::new(Stdout::new(source.timeout)?),
        SinkKind::File => {
            let path = &text["file:".len()..];
            let path: PathBuf = settings.path(path.strip_prefix("//").unwrap_or(path));
            Box::new(FileSink::new(path, settings.folder()?))
        }
        SinkKind::Webhook => {
            let endpoint = Endpoint::new(Address::parse(text).map_err(blame)?, http)?;
            let max_body = settings.parse("max-body", units::parse_size)?.unwrap_or(96 << 10);
            Box::new(Webhook::new(
                endpoint,
                &settings.secrets("header"),
                settings.secrets("secret").last(),
                max_body,
            )?)
        }
        SinkKind::Ntfy => {
            let [title, message, tags, priority, click] =
                ["title", "message", "tags", "priority", "click"].map(|name| settings.text(name));
            let address = Address::parse(&text["ntfy+".len()..]).map_err(blame)?;
            Box::new(Ntfy::new(
                address,
                http,
                settings.secrets("token").last(),
                &Texts { title, message, tags, priority, click },
            )?)
        }
        SinkKind::Copy => {
            let info = ConnInfo::parse(text, &settings.env).map_err(blame)?;
            Box::new(PgCopy::new(info, source.info.url(), source.timeout))
        }
    })
}

fn batch(settings: &Settings, kind: SinkKind) -> Result<usize> {
    let given = settings.parse("batch", |text| {
        text.parse().ok().filter(|&count| count > 0).ok_or("expected a number from 1 up")
    })?;
    match (kind, given) {
        (SinkKind::Ntfy, Some(2..)) if settings.is_flag("batch") => {
            Err(Error::usage("ntfy takes one event at a time").fix("Leave out --batch"))
        }
        (SinkKind::Ntfy, _) | (SinkKind::Stdout | SinkKind::Webhook, None) => Ok(1),
        (SinkKind::File | SinkKind::Copy, None) => Ok(1000),
        (_, Some(count)) => Ok(count),
    }
}
