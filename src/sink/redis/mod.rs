//! Entries in Redis streams, each exactly once.
//!
//! One script appends entries and moves the route's position, but only from the expected position.
//! Otherwise the script changes nothing and returns the stored position, which shows whether a call
//! whose reply was lost took effect. So any call may be repeated, and may arrive late.
//!
//! A position that has moved back means that Redis has lost entries. A replica's position
//! means nothing, so the script gives none there.

mod client;
mod durability;
mod position;
mod rename;
mod size;

use std::collections::HashMap;

use super::contract::{self, Inspect, OwnPosition, Request, Sink, SinkPosition, Stream, Unit};
use super::options::SinkOptions;
use crate::error::{Error, Result};
use crate::model::id::{Mark, Origin};
use crate::protocol::lsn::Lsn;
use crate::state::last_commit::LastCommit;
use crate::template::Template;
use client::Client;
use position::RedisPosition;
use rename::Keys;
use size::SizeLimit;

pub const NAME: &str = "redis";
const APPEND: &str = include_str!("append.lua");

struct Redis {
    client: Client,
    keys: Keys,
    size_limit: SizeLimit,
    /// `None` if every event goes to the same stream.
    template: Option<Template>,
    /// The one stream's name, if `--stream` is a constant.
    constant: Option<String>,
    /// `--max-entries` as the script takes it: empty for no trimming.
    max_entries: String,
    state: Option<State>,
}

/// What the sink knows once it has been opened.
struct State {
    origin: Origin,
    slot: String,
    key: String,
    replay: bool,
    /// The value of the position's `key` when last seen. The script appends only if it is the same.
    expected: Vec<u8>,
    /// The position up to which Redis has the route's events.
    saved: Option<RedisPosition>,
    /// The source's last commit, stored with the next position to recognise a restored source.
    last_commit: Option<LastCommit>,
    /// The Redis stream for events whose stream no template names.
    stream: String,
    /// The events that were sent, and are not known to be stored.
    waiting: Vec<Waiting>,
    /// Lost entries were already reported once, as `Reopen`. A second report is fatal.
    has_told_of_loss: bool,
}

/// One event that is not yet stored, with a line for each of its Redis entries.
struct Waiting {
    mark: Mark,
    last: bool,
    stream: Option<String>,
    lines: Vec<u8>,
    keys: Vec<u8>,
}

pub fn make(options: SinkOptions) -> Result<Box<dyn Sink>> {
    let client = Client::new(&options)?;
    let constant = options.stream.as_ref().and_then(Template::constant);
    let constant =
        constant.map(stream_name).transpose().map_err(|error| error.with_setting("stream"))?;
    let settings_hash = format!("{:016x}", options.settings_hash);
    Ok(Box::new(Redis {
        client,
        keys: Keys { route: options.route, routes: options.routes, settings_hash },
        size_limit: SizeLimit::default(),
        template: options.stream.filter(|_| constant.is_none()),
        constant,
        max_entries: options.max_entries.map(|most| most.to_string()).unwrap_or_default(),
        state: None,
    }))
}

fn stream_name(name: String) -> Result<String> {
    if name.trim().is_empty() {
        return Err(Error::rejected("--stream gives an empty name")
            .fix("Give the template a default, as in {{ table or 'messages' }}"));
    }
    Ok(name)
}

impl Redis {
    /// The stream that an event goes to, where a template names it.
    fn stream_of(&self, request: &Request) -> Result<Option<String>> {
        let subject = request.subject.as_ref().filter(|subject| !subject.is_digest);
        let name = self.template.as_ref().zip(subject);
        name.map(|(template, subject)| stream_name(template.render(&subject.context)?)).transpose()
    }

    /// Stores the `waiting` events, and moves the position to at least `through`.
    fn store(&mut self, through: Lsn) -> Result<()> {
        let state = self.state.as_mut().ok_or_else(unopened)?;
        // If a call whose reply was lost has moved the position, a second round stores the rest.
        for _ in 0..2 {
            let start = || RedisPosition::start(state.origin.clone());
            let mut next = state.saved.clone().unwrap_or_else(start);
            next.origin.clone_from(&state.origin);
            next.settings_hash = Some(self.keys.settings_hash.clone());
            next.last_commit = state.last_commit;
            state.waiting.retain(|event| !next.has(event.mark));
            if !state.replay {
                state.waiting.iter().for_each(|event| next.pass(event.mark, event.last));
                next.finish(through);
            } else if let Some(event) = state.waiting.last() {
                next.stop_inside(event.mark);
            }
            let text = next.text();
            if text == state.expected {
                return Ok(());
            }
            let found = self.client.call::<Vec<u8>>(&state.append(&text, &self.max_entries));
            let found = found.map_err(|error| {
                let lines = state.waiting.iter().map(|event| &event.lines[..]);
                self.size_limit.explain(error, &mut self.client, &state.key, lines)
            })?;
            if found == state.expected {
                state.expected = text;
                state.saved = Some(next);
                state.waiting.clear();
                return Ok(());
            }
            state.adopt(found).map_err(|error| error.context(&self.client))?;
        }
        Err(Error::temporary(format!("something else keeps moving the key {}", state.key)))
    }
}

impl State {
    fn append(&self, next: &[u8], max_entries: &str) -> redis::Cmd {
        let mut keys = vec![self.key.as_str()];
        let mut known = HashMap::new();
        let mut places = Vec::with_capacity(self.waiting.len());
        for event in &self.waiting {
            let stream = event.stream.as_ref().unwrap_or(&self.stream);
            places.push(*known.entry(stream).or_insert_with(|| {
                keys.push(stream);
                keys.len()
            }));
        }
        let mut command = redis::cmd("EVAL");
        command.arg(APPEND).arg(keys.len()).arg(keys).arg(&self.expected[..]).arg(next);
        command.arg(max_entries);
        for (event, place) in self.waiting.iter().zip(places) {
            let mut keys = event.keys.split(|&byte| byte == b'\n');
            let lines = event.lines.strip_suffix(b"\n").unwrap_or_default();
            for line in lines.split(|&byte| byte == b'\n') {
                command.arg(place).arg(line).arg(keys.next().unwrap_or_default());
            }
        }
        command
    }

    /// Accepts the unexpected position `text`, unless it is another source's or has moved back.
    fn adopt(&mut self, text: Vec<u8>) -> Result<()> {
        let found = RedisPosition::parse(&self.key, &text)?;
        if let Some(RedisPosition { origin, .. }) = &found
            && !origin.is_same_database(&self.origin)
        {
            return Err(Error::fatal(format!("another source has written the key {}", self.key))
                .fix("Give each source its own slot name, or its own database of that Redis"));
        }
        if let Some(saved) = &self.saved
            && found.as_ref().is_none_or(|found| found.is_behind(saved))
        {
            let cause =
                format!("the server has lost entries that it had up to {}", saved.delivered);
            return Err(contract::lost(cause, &mut self.has_told_of_loss));
        }
        self.expected = text;
        self.saved = found;
        Ok(())
    }
}

impl Sink for Redis {
    fn unit(&self) -> Unit {
        Unit::Entry
    }

    fn open(&mut self, stream: &Stream) -> Result<SinkPosition> {
        let key = self.keys.position(stream);
        let only = self.constant.clone().unwrap_or_else(|| stream.slot.clone());
        let keys = [&key, &only];
        let keys = &keys[..if self.template.is_some() { 1 } else { 2 }];
        // No position equals "\0", so the script makes its checks and changes nothing.
        let mut read = redis::cmd("EVAL");
        read.arg(APPEND).arg(keys.len()).arg(keys).arg("\0").arg("").arg(&self.max_entries);
        let expected: Vec<u8> = self.client.call(&read)?;
        let mut saved =
            RedisPosition::parse(&key, &expected).map_err(|error| error.context(&self.client))?;
        if stream.replay && saved.is_some() {
            log::info!(
                "Redis passes over what an earlier replay of this file has sent, to whichever \
                 stream. To send all of it again, first: DEL {key}"
            );
        }
        let position = saved.as_ref().map(|saved| (saved.origin.clone(), saved.delivered));
        let mut stored = SinkPosition::Volatile { sink: NAME, position };
        if stream.replay {
            stored = SinkPosition::Nothing;
        } else if let Some(former) =
            self.keys.position_under_former_name(&mut self.client, stream)?
            && saved.as_ref().is_none_or(|saved| saved.is_behind(&former))
        {
            stored = SinkPosition::AtLeast(former.origin.clone(), former.delivered);
            saved = Some(former);
        }
        self.state = Some(State {
            origin: stream.origin.clone(),
            slot: stream.slot.clone(),
            key,
            replay: stream.replay,
            expected,
            last_commit: saved
                .as_ref()
                .and_then(|saved| saved.last_commit.filter(|_| saved.origin == stream.origin)),
            saved,
            stream: only,
            waiting: Vec::new(),
            has_told_of_loss: false,
        });
        Ok(stored)
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        let stream = self.stream_of(request);
        let state = self.state.as_mut().ok_or_else(unopened)?;
        let Request { lines, keys, last, complete, .. } = request;
        if state.saved.as_ref().is_some_and(|saved| saved.has(last.mark)) {
            return Ok(());
        }
        size::check_room(lines.len())?;
        self.size_limit.check(&mut self.client, &state.key, lines)?;
        state.waiting.push(Waiting {
            mark: last.mark,
            last: *complete,
            stream: stream?,
            lines: lines.clone(),
            keys: keys.clone(),
        });
        Ok(())
    }

    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        self.store(through).map(|()| through)
    }

    fn abort(&mut self) {
        if let Some(state) = &mut self.state {
            state.waiting.clear();
        }
    }

    fn own_position(&mut self) -> Option<&mut dyn OwnPosition> {
        Some(self)
    }
}

impl OwnPosition for Redis {
    fn resume(&mut self, from: Lsn, after_gap: bool) -> Result<()> {
        if let Some(state) = self.state.as_mut().filter(|_| after_gap) {
            state.saved = None;
            state.last_commit = None;
        }
        self.store(from)?;
        match &self.state {
            Some(state) if !state.replay => self.keys.note_name(&mut self.client, &state.slot),
            _ => Ok(()),
        }
    }

    fn last_stored(&self) -> Option<Mark> {
        self.state.as_ref()?.saved.as_ref().map(RedisPosition::mark)
    }

    fn last_commit(&self) -> Option<LastCommit> {
        self.state.as_ref()?.last_commit
    }

    fn note_last_commit(&mut self, last_commit: Option<LastCommit>) {
        if let Some(state) = &mut self.state {
            state.last_commit = last_commit;
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.store(Lsn(0))
    }
}

impl Inspect for Redis {
    fn describe(&self) -> String {
        format!("Redis at {}", self.client)
    }

    fn render(&self, request: &Request) -> Result<Option<Vec<u8>>> {
        size::check_room(request.lines.len())?;
        let name = self.stream_of(request)?;
        Ok(name.map(|name| serde_json::json!({ "stream": name }).to_string().into()))
    }

    fn check(&mut self, stream: Option<&Stream>) -> Result<SinkPosition> {
        match stream {
            Some(stream) => self.open(stream),
            None => self.client.connect().map(|()| SinkPosition::Nothing),
        }
    }

    fn warnings(&mut self) -> Vec<Error> {
        durability::warnings(&mut self.client)
    }
}

fn unopened() -> Error {
    Error::fatal("the position in Redis has not been read")
}
