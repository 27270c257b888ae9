//! Writes events as JSON lines, and groups them into the requests that a sink takes.

use std::borrow::Cow;
use std::slice;

use crate::error::Result;
use crate::format::lines::{Encoder, Encoding};
use crate::model::Event;
use crate::model::id::{Id, Mark, Tag};
use crate::model::summary::Summary;
use crate::model::transaction::Transaction;
use crate::pg::client::ByteWriter;
use crate::runtime::{shutdown, units};
use crate::sink::{Request, Subject, Unit};
use crate::state::limit::HeldBack;
use crate::template::{Context, HEADROOM, Unchanged};

/// For [`Unit::HandOver`], a request is sent once it has this many bytes: a pipe's buffer size.
const CHUNK: usize = 64 << 10;
/// The most events of one transaction that a template can see.
const MOST_SHOWN: u64 = 1000;

/// Groups the events of `batch` into requests as `unit` asks, and calls `send` with each, in order.
/// Skips an event if `is_sent` holds for its place in the stream.
pub fn for_each_request(
    batch: &[Transaction],
    tag: Tag,
    encoding: &Encoding,
    unit: Unit,
    is_sent: impl Fn(Mark) -> bool,
    mut send: impl FnMut(&Request) -> Result<()>,
) -> Result<()> {
    let mut encoder = encoding.encoder();
    if unit == Unit::Transaction {
        let request = |transaction| of_transaction(transaction, tag, &is_sent, &mut encoder);
        return batch.iter().map(request).try_for_each(|request| flush(&mut request?, &mut send));
    }
    let size = |request: &Option<Request>| request.as_ref().map_or(0, Request::size);
    // For `Unit::Body`, `whole` collects finished transactions, and `open` the unsent events of the
    // current transaction. `Unit::HandOver` collects its chunk in `whole`.
    let mut whole: Option<Request> = None;
    let mut open: Option<Request> = None;
    for transaction in batch {
        transaction.events(tag, |event| {
            if is_sent(event.id.mark) {
                return Ok(());
            }
            match (unit, &mut whole) {
                (Unit::Event | Unit::Transaction, _) => send(&Request {
                    subject: Some(Subject::of(&event)),
                    ..of_event(&event, &mut encoder)
                }),
                (Unit::Entry, _) => {
                    // An entry is never logged, so its subject needs no label and no summary.
                    let subject = Subject::from(Context::of(&event));
                    let mut request = Request { subject: Some(subject), ..empty_for(&event) };
                    encoder.write_entries(&event, &mut request.lines, &mut request.keys);
                    send(&Request { count: 1, complete: event.last, ..request })
                }
                (Unit::Body(room), _) => {
                    let next = of_event(&event, &mut encoder);
                    if size(&whole) + size(&open) + next.size() > room {
                        flush(&mut whole, &mut send)?;
                    }
                    if size(&open) + next.size() > room {
                        flush(&mut open, &mut send)?;
                    }
                    join(&mut open, Some(next));
                    Ok(())
                }
                (Unit::HandOver, chunk) => {
                    match chunk {
                        Some(chunk) => push(chunk, &event, &mut encoder),
                        None => *chunk = Some(of_event(&event, &mut encoder)),
                    }
                    if size(chunk) < CHUNK { Ok(()) } else { flush(chunk, &mut send) }
                }
            }
        })?;
        join(&mut whole, open.take());
    }
    flush(&mut whole, &mut send)
}

/// Calls `write` with the JSON lines of the event `first` and of the rest of its transaction.
pub fn lines_from(
    batch: &[Transaction],
    first: Id,
    encoding: &Encoding,
    write: ByteWriter<'_>,
) -> Result<()> {
    let transaction = batch.iter().find(|transaction| transaction.lsn == first.mark.lsn);
    let only = transaction.map_or(&[][..], slice::from_ref);
    let is_earlier = |mark| mark < first.mark;
    for_each_request(only, first.tag, encoding, Unit::HandOver, is_earlier, |chunk| {
        write(&chunk.lines)
    })
}

/// The request's lines, to be set aside. A Debezium record does not say which columns are its key,
/// so one that was sent with a key gains the field `key`, for `replay` to send again.
pub fn dead_letters<'a>(request: &'a Request, encoding: &Encoding) -> Cow<'a, [u8]> {
    if !encoding.with_keys || request.keys.is_empty() {
        return Cow::Borrowed(&request.lines);
    }
    let mut letters = Vec::with_capacity(request.size());
    for (line, key) in request.lines.split_inclusive(|&byte| byte == b'\n').zip(request.each_key())
    {
        match line.strip_suffix(b"}\n").filter(|_| !key.is_empty()) {
            Some(fields) => letters.extend([fields, br#","key":"#, key, b"}\n"].concat()),
            None => letters.extend_from_slice(line),
        }
    }
    Cow::Owned(letters)
}

pub fn of_event(event: &Event<'_>, encoder: &mut Encoder) -> Request<'static> {
    let mut request = empty_for(event);
    push(&mut request, event, encoder);
    request
}

fn empty_for(event: &Event<'_>) -> Request<'static> {
    Request { lines: Vec::with_capacity(512), ..Request::empty(event.id) }
}

/// One request for all events of a transaction that have not been sent. It counts them all, but
/// templates see only those up to [`MOST_SHOWN`] events or about [`HEADROOM`] bytes.
fn of_transaction(
    transaction: &Transaction,
    tag: Tag,
    is_sent: impl Fn(Mark) -> bool,
    encoder: &mut Encoder,
) -> Result<Option<Request<'static>>> {
    let mut request: Option<Request> = None;
    let mut summary = Summary::default();
    let mut unchanged = Vec::new();
    transaction.events(tag, |event| {
        shutdown::check()?;
        match &mut request {
            _ if is_sent(event.id.mark) => return Ok(()),
            None => {
                request = Some(of_event(&event, encoder));
                unchanged.push(Unchanged::of(&event));
            }
            Some(it) if it.count < MOST_SHOWN && it.lines.len() < HEADROOM => {
                push(it, &event, encoder);
                unchanged.push(Unchanged::of(&event));
            }
            Some(it) => {
                it.count += 1;
                it.last = event.id;
            }
        }
        summary.add(event.change);
        Ok(())
    })?;
    Ok(request.map(|request| {
        let Request { first, count, .. } = request;
        let context = Context::of_transaction(request.lines, unchanged, count);
        let label = format!("{first} transaction of {}", units::count(count, "event"));
        let subject = Subject { label, context, summary, is_digest: false };
        Request { lines: Vec::new(), complete: true, subject: Some(subject), ..request }
    }))
}

/// The request for a digest, which sums up the notifications that `--limit` held back. It reuses
/// the id of the last held-back event, which is free because that event is never sent.
pub fn of_digest(held: &HeldBack, tag: Tag) -> Request<'static> {
    let id = Id { tag, mark: held.last };
    let subject = Subject {
        label: format!("{id} digest of {}", units::count(held.count, "notification")),
        context: Context::of_digest(held.count, &held.events.to_string()),
        summary: held.events.clone(),
        is_digest: true,
    };
    Request { complete: true, subject: Some(subject), ..Request::empty(id) }
}

fn push(request: &mut Request, event: &Event<'_>, encoder: &mut Encoder) {
    encoder.write(event, &mut request.lines, &mut request.keys);
    request.count += 1;
    request.last = event.id;
    request.complete = event.last;
}

fn flush(
    request: &mut Option<Request>,
    send: &mut impl FnMut(&Request) -> Result<()>,
) -> Result<()> {
    request.take().map_or(Ok(()), |request| send(&request))
}

fn join<'a>(earlier: &mut Option<Request<'a>>, later: Option<Request<'a>>) {
    match (earlier.as_mut(), later) {
        (Some(earlier), Some(later)) => earlier.append(&later),
        (None, later) => *earlier = later,
        (Some(_), None) => {}
    }
}
