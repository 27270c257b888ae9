//! Decides whether a sink got what the source committed. It sees values, and no server.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use crate::backfill;
use crate::event::{Event, Row};

#[derive(Clone)]
pub struct Evidence {
    pub sink: String,
    pub looks: Vec<Look>,
    pub holdings: Holdings,
    /// For a copy, the tables that are migrated or repaired: as the source has them, and as the copy does.
    pub migrated: Option<[Vec<String>; 2]>,
    /// What other clients of its pooler have found in their sessions.
    pub leaks: Vec<String>,
    /// The positions between which each backfill was asked for and ended.
    pub backfills: Vec<RangeInclusive<u64>>,
}

/// The slot's confirmed position at one moment, and the sink's mark just afterwards.
///
/// A log's mark grows with what it holds. A copy's is its [`Tables::CHECKSUM`].
#[derive(Clone, Copy)]
pub struct Look {
    pub confirmed: u64,
    pub mark: u64,
}

/// What a sink holds at the end.
#[derive(Clone)]
pub enum Holdings {
    Log { arrivals: Vec<Arrival>, exactly_once: bool },
    Tables(Tables),
}

#[derive(Clone)]
pub struct Arrival {
    /// The sink's mark once this was in it.
    pub mark: u64,
    pub id: String,
    pub event: Event,
}

#[derive(Debug)]
#[expect(dead_code, reason = "the details are for whoever reads the failure")]
pub enum Verdict {
    Lost(String),
    Invented(String),
    OutOfOrder(String),
    Repeated(String),
    EarlyAck(String),
    Diverged(String),
    Leaked(String),
}

/// The first broken promise, or else a summary of what was checked.
pub fn examine(truth: &[Event], evidence: &Evidence) -> Result<String, Verdict> {
    let looks = &evidence.looks;
    assert!(!truth.is_empty() && !looks.is_empty(), "there is nothing to judge");
    let found = match &evidence.holdings {
        Holdings::Log { arrivals, exactly_once } => {
            let changes = backfill::examine(truth, arrivals, &evidence.backfills)?;
            let reads = arrivals.len() - changes.len();
            format!("{}, {reads} rows read", log(truth, looks, &changes, *exactly_once)?)
        }
        Holdings::Tables(tables) => copy(truth, looks, tables)?,
    };
    if !evidence.leaks.is_empty() {
        return Err(Verdict::Leaked(evidence.leaks.join(", ")));
    }
    if let Some([source, copy]) = &evidence.migrated
        && source != copy
    {
        let at = source.iter().zip(copy).take_while(|(ours, theirs)| ours == theirs).count();
        return Err(Verdict::Diverged(format!("{:?}, for {:?}", copy.get(at), source.get(at))));
    }
    Ok(format!("{found}; no early ACK in {} looks", looks.len()))
}

/// First sightings must be the truth itself, and a repeat must equal its first sighting.
fn log(
    truth: &[Event],
    looks: &[Look],
    arrivals: &[Arrival],
    exactly_once: bool,
) -> Result<String, Verdict> {
    let mut firsts: Vec<&Arrival> = Vec::new();
    for (turn, arrival @ Arrival { id, event, .. }) in arrivals.iter().enumerate() {
        let place = truth.partition_point(|it| (it.lsn, it.seq) < (event.lsn, event.seq));
        if truth.get(place) != Some(event) {
            return Err(Verdict::Invented(format!("{event:?}, for {:?}", truth.get(place))));
        }
        if let Some(first) = firsts.get(place) {
            if first.id != *id {
                return Err(Verdict::Invented(format!("the id {id}, for {}", first.id)));
            } else if exactly_once {
                return Err(Verdict::Repeated(id.clone()));
            }
        } else if place > firsts.len() {
            let due = &truth[firsts.len()];
            let comes_later = arrivals[turn..].iter().any(|it| it.event == *due);
            let verdict = if comes_later { Verdict::OutOfOrder } else { Verdict::Lost };
            return Err(verdict(format!("{due:?} was due, and {id} came")));
        } else if firsts.last().is_some_and(|previous| previous.id >= *id) {
            return Err(Verdict::OutOfOrder(format!("the id {id} sorts too low")));
        } else {
            firsts.push(arrival);
        }
    }
    // An early ACK also ends the run before the last events have arrived, so it is judged first.
    for look in looks {
        was_delivered(truth, look, firsts.partition_point(|it| it.mark <= look.mark))?;
    }
    if let Some(missing) = truth.get(firsts.len()) {
        return Err(Verdict::Lost(format!("{missing:?} and all after it")));
    }
    Ok(format!("{} events in order, {} repeats", firsts.len(), arrivals.len() - firsts.len()))
}

/// The copy must end as the source did, and each look must find it as the source once was.
fn copy(truth: &[Event], looks: &[Look], tables: &Tables) -> Result<String, Verdict> {
    let mut model = Tables::default();
    let mut journal_sum = 0;
    let mut states = HashMap::from([(0, 0)]);
    for (applied, event) in (1..).zip(truth) {
        model.apply(event);
        if event.table == "journal" {
            journal_sum += event.after.as_ref().unwrap().token;
        }
        if event.last {
            let stock_sum: i64 = model.stock.values().map(|row| row.id * row.token).sum();
            states.insert((journal_sum + stock_sum) as u64, applied);
        }
    }
    tables.compare(&model, truth)?;

    let mut seen = 0;
    for look in looks {
        let near = truth.get(seen);
        let Some(&applied) = states.get(&look.mark) else {
            return Err(Verdict::Invented(format!("a state that no commit left, after {near:?}")));
        };
        if applied < seen {
            return Err(Verdict::OutOfOrder(format!("the copy went back, from {near:?}")));
        }
        was_delivered(truth, look, applied)?;
        seen = applied;
    }
    Ok(format!("{} equal rows, never half a transaction", model.journal.len() + model.stock.len()))
}

/// A sink that held the first `held` events may be acknowledged only short of the next one.
fn was_delivered(truth: &[Event], look: &Look, held: usize) -> Result<(), Verdict> {
    match truth.get(held) {
        Some(next) if next.lsn <= look.confirmed => {
            Err(Verdict::EarlyAck(format!("{} was confirmed before {next:?}", look.confirmed)))
        }
        _ => Ok(()),
    }
}

/// The workload's two tables.
#[derive(Clone, Default)]
pub struct Tables {
    pub journal: Vec<Row>,
    pub stock: BTreeMap<i64, Row>,
}

impl Tables {
    /// Tokens are random, so this tells apart the states that the tables go through.
    pub const CHECKSUM: &str = "SELECT (SELECT coalesce(sum(token), 0) FROM journal) \
        + (SELECT coalesce(sum(id * token), 0) FROM stock)";

    pub fn apply(&mut self, event: &Event) {
        if event.table == "journal" {
            return self.journal.extend(event.after.clone());
        }
        let Some(key) = event.before.or(event.after.as_ref().map(|row| row.id)) else {
            return self.stock.clear();
        };
        let old_note = self.stock.remove(&key).and_then(|row| row.note);
        if let Some(row) = event.after.clone() {
            self.stock.insert(row.id, Row { note: row.note.or(old_note), ..row });
        }
    }

    fn compare(&self, model: &Self, truth: &[Event]) -> Result<(), Verdict> {
        let mut surplus = BTreeMap::<&Row, i64>::new();
        for (tables, sign) in [(self, 1), (model, -1)] {
            for row in tables.journal.iter().chain(tables.stock.values()) {
                *surplus.entry(row).or_default() += sign;
            }
        }
        if let Some((row, _)) = surplus.iter().find(|(_, count)| **count > 0) {
            let mut rows =
                truth.iter().filter_map(|event| Some((&event.table, event.after.as_ref()?)));
            let origin = rows.find(|(_, it)| (it.id, it.token) == (row.id, row.token));
            let verdict = match origin {
                Some((table, _)) if table == "journal" => Verdict::Repeated,
                Some(_) => Verdict::OutOfOrder,
                None => Verdict::Invented,
            };
            return Err(verdict(format!("the copy has {row:?}")));
        }
        match surplus.iter().find(|(_, count)| **count < 0) {
            Some((row, _)) => Err(Verdict::Lost(format!("the copy lacks {row:?}"))),
            None => Ok(()),
        }
    }
}
