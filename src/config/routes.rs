//! Parses each route's settings: the route's own keys, and the defaults that apply to its sink.
//!
//! A *default* is a setting outside any `[[route]]`. It must never lose changes or leak a secret.
//! So with several routes, `--skip` names its route, and a credential goes to one host only.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::content::{self, Templates};
use super::gather::Settings;
use super::setting::{Group, SETTINGS, Setting};
use super::values::{SettingOrigin, Value, Values};
use crate::content::queries::Queries;
use crate::copy::{PgCopy, VerifyOptions};
use crate::error::{Error, Kind, Result};
use crate::format::lines::Format;
use crate::model::comparison::Exception;
use crate::pg::conninfo::ConnInfo;
use crate::protocol::lsn::Lsn;
use crate::route::config::{EventsConfig, RouteConfig, Target};
use crate::route::continuity::AcceptedGaps;
use crate::runtime::digest::digest;
use crate::runtime::env::Env;
use crate::runtime::secret::Secret;
use crate::runtime::units;
use crate::sink::kinds::{KINDS, Place, SinkKind};
use crate::state::limit::Limit;
use crate::state::paths::RelativePaths;
use crate::state::position::Choice;
use crate::{pipeline, route, sink, state};

const CREDENTIALS: [&str; 3] = ["token", "secret", "header"];

/// A route whose settings are not parsed yet.
struct RawRoute<'a> {
    name: &'a str,
    kind: &'static SinkKind,
    values: Values,
    settings: &'a Settings,
}

pub fn parse(settings: &Settings, stream: &pipeline::StreamOptions) -> Result<Vec<RouteConfig>> {
    settings.refuse_misspelt_exclusion()?;
    let mut raw_routes = Vec::new();
    for (name, own) in &settings.routes {
        let values = settings.top.overlaid(own);
        if settings.routes.len() > 1 && values.origin("sink").is_none() {
            return Err(Error::usage(format!("the route {name} has no sink")).fix(
                "Give the route a sink. To consume its events here, that is sink = \"stdout\"",
            ));
        }
        raw_routes.push(RawRoute { name, kind: kind(&values)?, values, settings });
    }
    for RawRoute { kind, values, .. } in &raw_routes {
        content::refuse_exclusion_in_a_mirror(kind, values)?;
    }
    for setting in SETTINGS {
        refuse_if_unused(setting, &settings.top, &raw_routes)?;
    }
    for raw in &mut raw_routes {
        let unused: Vec<_> = SETTINGS.iter().filter(|setting| !raw.takes(setting)).collect();
        raw.values.all.retain(|name, _| unused.iter().all(|setting| setting.name != *name));
        CREDENTIALS.into_iter().try_for_each(|name| raw.values.check_file_readable(name))?;
    }
    for name in CREDENTIALS {
        refuse_credential_for_several_hosts(name, &settings.top, &raw_routes)?;
    }
    refuse_shared_destinations(&raw_routes)?;
    let queries = Arc::new(Queries::new(stream.source.clone(), &stream.folder, stream.storage));
    let paths =
        Arc::new(RelativePaths::new(&stream.folder, stream.storage, settings.file.as_deref()));
    let parse = |raw: &RawRoute<'_>| raw.parse(stream, &queries, &paths);
    let routes: Vec<RouteConfig> = raw_routes.iter().map(parse).collect::<Result<_>>()?;
    route::files::refuse_shared(&routes)?;
    Ok(routes)
}

fn kind(values: &Values) -> Result<&'static SinkKind> {
    values.check_file_readable("sink")?;
    values.text("sink").map_or(KINDS.first(), SinkKind::of).ok_or_else(|| {
        let examples: Vec<_> = KINDS.iter().map(|kind| kind.example).collect();
        let fix = format!("Use one of {}", examples.join(", "));
        values.blame("sink", Error::usage("this is no kind of sink").fix(fix))
    })
}

/// Refuses a flag, a route's own key or a filter that would have no effect. Any other default that
/// is meant for another kind of sink is ignored, so that one file serves all sinks.
fn refuse_if_unused(setting: &Setting, top: &Values, raw_routes: &[RawRoute<'_>]) -> Result<()> {
    let name = setting.name;
    let is_used = raw_routes.iter().any(|raw| raw.takes(setting));
    let is_meant = top.origin(name) == Some(SettingOrigin::Flag)
        || matches!(name, "when" | "rows" | "whole-rows");
    let is_unused = |raw: &&RawRoute<'_>| match raw.values.origin(name) {
        Some(SettingOrigin::Route) => !raw.takes(setting),
        origin => origin.is_some() && is_meant && !is_used,
    };
    let Some(RawRoute { kind, values, .. }) = raw_routes.iter().find(is_unused) else {
        return Ok(());
    };
    let (cause, fix) = match (name, values.origin(name)) {
        ("when" | "rows", _) if values.text(name).is_none() => return Ok(()),
        ("whole-rows", _) if !values.switch(name)? => return Ok(()),
        ("whole-rows", _) => {
            ("a copy always holds whole rows".to_owned(), "Leave this setting out")
        }
        ("when" | "rows", _) => (
            "a copy must receive every change".to_owned(),
            "Use a row filter in the publication instead, on columns of the replica identity: on \
             any other column it makes updates fail",
        ),
        _ if setting.suits(kind) && setting.group == Group::Json => {
            ("it does nothing beside --body".to_owned(), "Leave one of the two out")
        }
        _ if setting.suits(kind) => (
            "it does nothing for a webhook that has no --body".to_owned(),
            "Add --body, or leave this setting out",
        ),
        (_, Some(SettingOrigin::Flag)) => {
            let cause = format!("--{name} does nothing for the {} sink", kind.name);
            return Err(Error::usage(cause).fix(format!("Check --sink, or leave out --{name}")));
        }
        _ => (
            format!("it does nothing for the {} sink", kind.name),
            "Check the route's sink, or leave this setting out",
        ),
    };
    Err(values.blame(name, Error::usage(cause).fix(fix)))
}

/// Refuses a default credential that routes to different hosts would inherit.
fn refuse_credential_for_several_hosts(
    name: &str,
    top: &Values,
    raw_routes: &[RawRoute<'_>],
) -> Result<()> {
    let inherits = |raw: &&RawRoute<'_>| {
        raw.values.text(name).is_some() && raw.values.origin(name) != Some(SettingOrigin::Route)
    };
    let hosts: BTreeSet<_> = raw_routes.iter().filter(inherits).map(RawRoute::host).collect();
    if hosts.len() < 2 {
        return Ok(());
    }
    let hosts = hosts.into_iter().collect::<Vec<_>>().join(", ");
    let error = Error::usage(format!("it would reach different hosts: {hosts}"));
    Err(top.blame(name, error.fix("Put it inside each [[route]] that it is meant for")))
}

/// Refuses two routes to one sink that stores the position with the data, unless it is `shareable`.
fn refuse_shared_destinations(raw_routes: &[RawRoute<'_>]) -> Result<()> {
    for (index, raw) in raw_routes.iter().enumerate() {
        let is_twin =
            |earlier: &&RawRoute<'_>| earlier.values.text("sink") == raw.values.text("sink");
        if let Some(twin) = raw_routes[..index].iter().find(is_twin)
            && raw.kind.position == Place::WithTheData
            && !raw.kind.shareable
        {
            let error = Error::usage(format!("the route {} delivers there too", twin.name));
            return Err(raw.values.blame("sink", error.fix("Give each route its own sink")));
        }
    }
    Ok(())
}

fn positive<T: FromStr + PartialOrd + Default>(text: &str) -> Result<T, &'static str> {
    text.parse().ok().filter(|count| *count > T::default()).ok_or("expected a number from 1 up")
}

/// The environment for an `exec:` or `pipe:` command, without walstep's secrets. `DATABASE_URL` is
/// removed only if it names the source, since the command may need it for another database.
pub(super) fn without_secrets(values: &Values) -> Env {
    let is_ours = |name: &str, value: &str| match (name, values.text("source")) {
        ("PGPASSWORD", _) | ("DATABASE_URL", None) => true,
        (_, source) => name.starts_with("WALSTEP_") || source == Some(value),
    };
    values.env.iter().filter(|(name, value)| !is_ours(name, value)).collect()
}

impl RawRoute<'_> {
    /// Whether the setting has an effect on this route. A webhook with `--body` ignores the `Json`
    /// settings, and a webhook without `--body` ignores the `Shape` settings.
    fn takes(&self, setting: &Setting) -> bool {
        let is_webhook = self.kind.settings.contains(&"body");
        let unused = if self.values.text("body").is_some() { Group::Json } else { Group::Shape };
        setting.suits(self.kind) && !(is_webhook && setting.group == unused)
    }

    /// The sink's host and port, without any login.
    fn host(&self) -> String {
        let address = self.values.text("sink").unwrap_or_default();
        let rest = address.split_once("://").unwrap_or_default().1;
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        authority.rsplit('@').next().unwrap_or_default().to_lowercase()
    }

    fn parse(
        &self,
        stream: &pipeline::StreamOptions,
        queries: &Arc<Queries>,
        paths: &Arc<RelativePaths>,
    ) -> Result<RouteConfig> {
        let RawRoute { name, kind, values, settings } = self;
        let folder = state::routes::folder(&stream.folder, name);
        let outbox = values.text("outbox").map(str::to_owned);
        // No message would match this prefix, so every message would be acknowledged unsent.
        if values.all.get("outbox").is_some_and(Value::seems_to_have_a_comment) {
            return Err(values.blame("outbox", Error::usage("the prefix ends in a comment")));
        }
        let timeout = values.timeout("sink-timeout")?.or(kind.timeout);
        let timeout = timeout.unwrap_or(stream.source.timeout);
        let address = values.text("sink").unwrap_or_default();
        let make = kind.make.or(KINDS[0].make.filter(|_| stream.preview));
        let target = match make {
            None => {
                let info = ConnInfo::parse(address, &values.env);
                let info =
                    info.map_err(|error| values.blame("sink", error.with_kind(Kind::Usage)))?;
                let rules = content::rules(values, queries, name)?;
                let mut copy = PgCopy::new(info, stream.source.info.url(), timeout, rules);
                copy.verify = self.verify_options()?;
                Target::Copy(Box::new(copy.mirrored(values.switch("mirror")?)))
            }
            Some(make) => {
                let format = self.format()?;
                let mut templates = Templates::new(values, queries, name)?;
                let options = sink::options::SinkOptions {
                    address: Secret::new(address),
                    route: name.to_string(),
                    routes: settings.route_names().map(str::to_owned).collect(),
                    settings_hash: self.settings_hash(),
                    folder: folder.clone(),
                    paths: paths.clone(),
                    timeout,
                    stop_within: stream.source.timeout,
                    env: without_secrets(values),
                    ca_file: values.path("ca-file"),
                    token: values.text("token").map(Secret::new),
                    headers: values.texts("header").map(Secret::new).collect(),
                    secret: values.texts("secret").last().map(Secret::new),
                    max_body: values.parse("max-body", units::parse_size)?.unwrap_or(96 << 10),
                    format,
                    stream: templates.text("stream")?,
                    max_entries: values
                        .parse("max-entries", positive::<i64>)?
                        .map(i64::unsigned_abs),
                    title: templates.text("title")?,
                    message: templates.text("message")?,
                    tags: templates.text("tags")?,
                    priority: templates.text("priority")?,
                    click: templates.text("click")?,
                    topic: templates.text("topic")?,
                    body: templates.json("body")?,
                    per: templates.per,
                    digest: templates.digest()?,
                };
                let sink = make(options).map_err(|error| match error.setting() {
                    Some(setting) => values.blame(setting, error.with_kind(Kind::Usage)),
                    None if error.kind().is_transient() => error,
                    None => error.with_kind(Kind::Usage),
                })?;
                Target::Events(Box::new(EventsConfig {
                    sink,
                    format,
                    when: templates.when()?,
                    rows: templates.rows()?,
                    whole_rows: templates.references.reads_whole_rows.is_some(),
                    outbox: outbox.clone(),
                    dead_letter: values
                        .path("dead-letter")
                        .map(|path| paths.resolve(path, None))
                        .transpose()?,
                    paths: paths.clone(),
                    on_rejection: None,
                    message_numbers: None,
                    limit: values.parse("limit", Limit::parse)?,
                    references: templates.references,
                }))
            }
        };
        let several = settings.routes.len() > 1;
        let (skip, bare_skip) = self.positions("skip")?;
        if several && bare_skip.is_some() {
            let error = Error::usage("with several routes, it must name the route that skips");
            let fix = "Write it as NAME:LSN, or inside that route";
            return Err(settings.top.blame("skip", error.fix(fix)));
        }
        let (own_gap, bare_gap) = self.positions("accept-gap")?;
        Ok(RouteConfig {
            name: name.to_string(),
            folder,
            kind,
            sink_is_named: values.text("sink").is_some(),
            target,
            batch: self.batch()?,
            skip: skip.or(bare_skip),
            accept_gap: AcceptedGaps {
                stream: bare_gap,
                route: own_gap.or(bare_gap.filter(|_| !several)),
                prefix: if several { format!("{name}:") } else { String::new() },
            },
            choice: Choice {
                when: values.text("when").map(|text| digest(text.trim())),
                rows: values.text("rows").map(|text| digest(text.trim()) as u32),
                outbox,
            },
        })
    }

    fn verify_options(&self) -> Result<VerifyOptions> {
        let values = &self.values;
        let every = values.parse("verify-every", |text| match units::parse_duration(text) {
            _ if text.eq_ignore_ascii_case("off") => Ok(None),
            Ok(Duration::ZERO) => Err("expected a duration above zero, or off".to_owned()),
            every => every.map(Some).map_err(|why| format!("{why}, or off")),
        })?;
        let except = values.texts("verify-except").filter(|text| !text.is_empty());
        Ok(VerifyOptions {
            every: every.unwrap_or(Some(Duration::from_secs(24 * 3600))),
            except: except
                .map(|text| values.parse_text("verify-except", text, Exception::parse))
                .collect::<Result<_>>()?,
        })
    }

    /// A hash of the settings that decide which event goes to which Redis stream. Redis stores it.
    fn settings_hash(&self) -> u64 {
        let text = |name| self.values.text(name).unwrap_or_default().trim();
        let mut texts = Vec::from(["stream", "when", "outbox", "format"].map(text));
        // Only if it is set, so that the hashes which earlier releases stored stay the same.
        texts.extend(self.values.text("rows").map(str::trim));
        digest(texts.join("\0"))
    }

    /// Parses `--skip` or `--accept-gap`. Gives this route's LSN, and any LSN without `NAME:`.
    fn positions(&self, setting: &str) -> Result<(Option<Lsn>, Option<Lsn>)> {
        let top = &self.settings.top;
        let mut own = None;
        let mut bare = None;
        if self.values.origin(setting) == Some(SettingOrigin::Route) {
            own = self.values.parse(setting, str::parse)?;
        }
        let parse = |text: &str| match text.split_once(':') {
            Some((route, _)) if self.settings.route_names().all(|name| name != route) => {
                Err("expected a route's name before the :")
            }
            Some((route, lsn)) => Ok((Some(route == self.name), lsn.parse()?)),
            None => Ok((None, text.parse()?)),
        };
        for text in top.texts(setting).filter(|text| !text.is_empty()) {
            match top.parse_text(setting, text, parse)? {
                (Some(true), lsn) => own = Some(lsn),
                (Some(false), _) => {}
                (None, lsn) => bare = Some(lsn),
            }
        }
        Ok((own, bare))
    }

    fn format(&self) -> Result<Format> {
        let values = &self.values;
        let format = values.parse("format", str::parse)?.unwrap_or_default();
        match (format, values.parse("decimals", str::parse)?) {
            (Format::Debezium(_), Some(decimals)) => Ok(Format::Debezium(decimals)),
            (Format::Walstep, Some(_)) if self.is_own("decimals") => {
                let error = Error::usage("it does nothing for walstep's own format");
                Err(values.blame("decimals", error.fix("Add --format debezium, or leave it out")))
            }
            _ => Ok(format),
        }
    }

    /// Whether a setting is meant for this very route, and is not just a default.
    fn is_own(&self, setting: &str) -> bool {
        match self.values.origin(setting) {
            Some(SettingOrigin::Flag) => self.settings.routes.len() == 1,
            origin => origin == Some(SettingOrigin::Route),
        }
    }

    fn batch(&self) -> Result<usize> {
        let RawRoute { kind, values, .. } = self;
        let given = values.parse("batch", positive::<usize>)?;
        if self.is_own("batch") && given > Some(kind.largest_batch) {
            let error = Error::usage(format!("{} takes one event at a time", kind.name));
            return Err(values.blame("batch", error.fix("Leave out --batch")));
        }
        Ok(given.unwrap_or(kind.default_batch).min(kind.largest_batch))
    }
}
