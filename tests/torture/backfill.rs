//! A backfill of `stock` that is killed on its way, and the judgement on its rows.

use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;

use crate::event::Event;
use crate::fault::{RECOVERY, millis};
use crate::judge::{Arrival, Tables, Verdict};
use crate::lane::Lane;
use crate::support::Rng;

/// Gives the positions between which all its parts lie.
pub fn strike(lane: &mut Lane, at: usize, rng: &mut Rng) -> RangeInclusive<u64> {
    let from = lane.await_wal_end();
    lane.command(Some(at), &["backfill", "--table=stock"]);
    lane.pass(millis(rng, 700));
    lane.end(libc::SIGKILL);
    lane.wait("the backfill ends", RECOVERY, |lane| !lane.has_requests());
    from..=lane.await_wal_end()
}

/// Judges the rows that were read, and gives the other arrivals as they would be with no backfill.
///
/// A row must come at its position, and be what the table held there. A receiver that starts with a
/// backfill must know every row by its end.
pub fn examine(
    truth: &[Event],
    arrivals: &[Arrival],
    backfills: &[RangeInclusive<u64>],
) -> Result<Vec<Arrival>, Verdict> {
    let before = |lsn| truth.partition_point(|event| event.lsn <= lsn);
    let (mut model, mut applied) = (Tables::default(), 0);
    let (mut changes, mut ids, mut furthest) = (Vec::new(), HashSet::new(), 0);
    for arrival @ Arrival { id, event, .. } in arrivals {
        if event.op != "read" {
            furthest = furthest.max(before(event.lsn));
            changes.push(without_value_read_back(truth, arrival, !backfills.is_empty()));
        } else if ids.insert(id) {
            if furthest != before(event.lsn) {
                return Err(Verdict::OutOfOrder(format!(
                    "{event:?} came after {furthest} changes"
                )));
            }
            truth[applied..furthest].iter().for_each(|change| model.apply(change));
            applied = furthest;
            let row = event.after.as_ref().and_then(|row| model.stock.get(&row.id));
            if row != event.after.as_ref() {
                return Err(Verdict::Invented(format!("{event:?}, for {row:?}")));
            }
        }
    }
    let (mut model, mut applied) = (Tables::default(), 0);
    for span in backfills {
        truth[applied..before(*span.end())].iter().for_each(|change| model.apply(change));
        applied = before(*span.end());
        let events = arrivals.iter().map(|it| &it.event).filter(|it| span.contains(&it.lsn));
        let known = BTreeSet::from_iter(events.filter_map(|it| Some(it.after.as_ref()?.id)));
        if let Some(id) = model.stock.keys().find(|id| !known.contains(id)) {
            return Err(Verdict::Lost(format!("the row {id}, in the backfill at {span:?}")));
        }
    }
    Ok(changes)
}

/// Once a route has been backfilled, a row whose key changes comes with its present large values.
fn without_value_read_back(truth: &[Event], arrival: &Arrival, is_backfilled: bool) -> Arrival {
    let mut arrival = arrival.clone();
    let Event { lsn, seq, before, after, .. } = &mut arrival.event;
    let place = truth.partition_point(|it| (it.lsn, it.seq) < (*lsn, *seq));
    let was_unchanged =
        truth.get(place).and_then(|it| it.after.as_ref()).is_some_and(|it| it.note.is_none());
    if let Some(row) = after.as_mut().filter(|_| is_backfilled && was_unchanged && before.is_some())
    {
        row.note = None;
    }
    arrival
}
