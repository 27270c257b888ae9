//! Writes events as JSON lines, and cuts them into the requests that a sink takes.

use crate::error::Result;
use crate::format::lines::{Encoder, Encoding};
use crate::format::template::Context;
use crate::id::{Mark, Tag};
use crate::model::Event;
use crate::model::transaction::Transaction;
use crate::sink::{Request, Subject, Unit};

/// A pipe holds this much.
const CHUNK: usize = 64 << 10;

/// Passes the events of `batch` that are not `sent` already to `send`, in order.
pub fn cut(
    batch: &[Transaction],
    tag: Tag,
    encoding: &Encoding,
    unit: Unit,
    sent: impl Fn(Mark) -> bool,
    mut send: impl FnMut(&Request) -> Result<()>,
) -> Result<()> {
    let mut encoder = encoding.encoder();
    let size = |request: &Option<Request>| request.as_ref().map_or(0, |it| it.lines.len());
    // The transactions that are whole, and the start of the one after them.
    let mut whole: Option<Request> = None;
    let mut open: Option<Request> = None;
    for transaction in batch {
        transaction.events(tag, |event| {
            if sent(event.id.mark) {
                return Ok(());
            }
            match (unit, &mut whole) {
                (Unit::Event, _) => {
                    let subject =
                        Subject { label: event.to_string(), context: Context::of(&event) };
                    send(&Request { subject: Some(subject), ..of(&event, &mut encoder) })
                }
                (Unit::Entry, _) => {
                    // Nothing logs an entry, so its label is not worth making.
                    let subject = Subject { label: String::new(), context: Context::of(&event) };
                    let mut request = Request { subject: Some(subject), ..before(&event) };
                    encoder.write(&event, &mut request.lines, Some(&mut request.keys));
                    send(&Request { count: 1, complete: event.last, ..request })
                }
                (Unit::Body(room), _) => {
                    let next = of(&event, &mut encoder);
                    if size(&whole) + size(&open) + next.lines.len() > room {
                        flush(&mut whole, &mut send)?;
                    }
                    if size(&open) + next.lines.len() > room {
                        flush(&mut open, &mut send)?;
                    }
                    join(&mut open, Some(next));
                    Ok(())
                }
                (Unit::HandOver, chunk) => {
                    match chunk {
                        Some(chunk) => push(chunk, &event, &mut encoder),
                        None => *chunk = Some(of(&event, &mut encoder)),
                    }
                    if size(chunk) < CHUNK { Ok(()) } else { flush(chunk, &mut send) }
                }
            }
        })?;
        join(&mut whole, open.take());
    }
    flush(&mut whole, &mut send)
}

/// A request of this one event.
pub fn of(event: &Event<'_>, encoder: &mut Encoder) -> Request<'static> {
    let mut request = before(event);
    push(&mut request, event, encoder);
    request
}

/// An empty request, to which this event is about to be added.
fn before(event: &Event<'_>) -> Request<'static> {
    Request {
        lines: Vec::with_capacity(512),
        keys: Vec::new(),
        count: 0,
        first: event.id,
        last: event.id,
        complete: false,
        subject: None,
    }
}

fn push(request: &mut Request, event: &Event<'_>, encoder: &mut Encoder) {
    encoder.write(event, &mut request.lines, None);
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
