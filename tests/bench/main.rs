//! The benchmark: walstep against what Postgres ships, on servers of its own. It prints Markdown.
//!
//! `ONLY=copy,latency` runs the rows whose names start so. `ROUNDS` (3) is how often each contender
//! runs, and `SCALE` (1) multiplies all sizes, for a trial.

#[path = "../support/mod.rs"]
mod support;

mod copy;
mod cutover;
mod footprint;
mod latency;
mod live;
mod migrate;
mod peers;
mod receiver;
mod report;
mod routes;
mod scale;
mod stage;
mod stream;
mod verify;

use report::Line;
use stage::{Backlog, scaled};
use stream::Cores::{All, One};
use support::variable;

const METHOD: &str = "\
- A figure is the median of the rounds, with their range. Contenders take turns, and each must \
deliver every row. A ratio is walstep's median over the other's.
- Each contender drains its own copy of one slot. The servers have `fsync=on`, and share the \
machine.
- `stdout` and `webhook` are timed from the start of the process to its exit. Both walstep and \
`pg_recvlogical` write to a file that is not synced. The bare client replays walstep's requests \
from memory, on another core than the receiver. In a `one-core` row only walstep is pinned.
- The ceiling is the server decoding the slot in a query, with nothing to send. pg-logical-replication writes each \
transaction as JSON lines, with its acknowledgements off.
- `copy` is timed from starting walstep, or enabling the subscription, until the last row can be \
read in the target. walstep commits synchronously; the subscription keeps its default, \
`synchronous_commit=off`.
- In a `far` row, a relay puts a round trip of 30 ms between walstep and each server, and between \
the subscription and its source.
- `migrate`, `mirror` and `verify-beside` write 100 rows a second to a small table beside the large one. A row's lag runs from \
its insert on the source to its commit in the copy.
- `verify` is timed from the start of the command to its exit, beside a `run`. In a bare scan, both \
servers sum the hashes of each row's text at once, with no parallel workers.
- `backfill-beside` and `reload` measure the same lag, in a copy beside a route to a file.
- `cutover` is the longest time between two commits of a client that commits 200 transactions a \
second through PgBouncer, while psql sends `PAUSE`, `RELOAD` and `RESUME`. Each table has two indexes.
- `latency` runs from just before the commit, on a source with `fsync=off`, until the row is read.
- `memory` runs once. Its ntfy sink gets one row in a thousand, by `--when`, and posts to a \
stand-in.
- `idle` has `--alert`, `--max-delay`, `--ping-url` and `--listen` on, and is scraped every 5 s.";

type Row = (&'static str, fn() -> Vec<Line>);

const ROWS: &[Row] = &[
    ("stdout-single", || stream::stdout(Backlog::small(100_000), 1, All, Some(2.0))),
    ("stdout-batch", || stream::stdout(Backlog::small(100_000), 1000, All, Some(2.4))),
    ("stdout-large", || stream::stdout(Backlog::large(500), 1000, All, Some(1.4))),
    ("stdout-huge", || stream::stdout(Backlog::huge(1_000_000), 1, All, None)),
    ("webhook", || stream::webhook(Backlog::small(20_000), All, Some(0.7))),
    ("redis", || scale::redis(Backlog::small(100_000), 0.8)),
    ("debezium", || scale::debezium(Backlog::large(300), 1.33)),
    ("routes-cpu", || routes::source_cpu(Backlog::small(100_000))),
    ("routes-memory", || routes::memory(Backlog::large(100))),
    ("pipe", || routes::pipe(Backlog::small(20_000))),
    ("copy-small", || copy::follow(Backlog::small(100_000), 1.5)),
    ("copy-large", || copy::follow(Backlog::large(300), 1.5)),
    ("copy-pgbench", || copy::pgbench(scaled(40_000), copy::NEAR, 1.0)),
    ("copy-load", || copy::first_load(scaled(1_000_000), 1.3)),
    ("far-pgbench", || copy::pgbench(scaled(20_000), copy::FAR, 1.0)),
    ("far-tables", || copy::small_tables(scaled(200), 4.0)),
    ("tables", || copy::many_tables(scaled(500), 11.0)),
    ("migrate-column", || migrate::add_column(scaled(1_000_000))),
    ("migrate-resync", || migrate::resync(scaled(1_000_000))),
    ("migrate-memory", || migrate::memory(scaled(1_000_000))),
    ("verify-near", || verify::against_a_scan(scaled(2_000_000), None, 0.8)),
    ("verify-narrow", || verify::against_a_scan(scaled(2_000_000), Some(100.0), 0.7)),
    ("verify-mend", || verify::mend_one_row(scaled(2_000_000))),
    ("verify-beside", || verify::beside_the_stream(scaled(2_000_000))),
    ("verify-growth", || verify::growth(scaled(2_000_000), 11.0)),
    ("backfill-rate", || live::backfill_rate(scaled(1_000_000), 0.8)),
    ("backfill-beside", || live::backfill_beside_a_copy(scaled(1_000_000))),
    ("reload", live::reload),
    ("mirror-tables", || migrate::mirror_tables(scaled(2000))),
    ("mirror-index", || migrate::mirror_index(scaled(1_000_000))),
    ("mirror-memory", || migrate::mirror_memory(scaled(5000))),
    ("cutover-small", || cutover::pause(scaled(20_000), 1, copy::NEAR, 1.0)),
    ("cutover-large", || cutover::against_restore(scaled(2_000_000), 1.0, 15.0)),
    ("cutover-tables", || cutover::pause(scaled(20_000), scaled(1000), copy::NEAR, 1.0)),
    ("cutover-far", || cutover::pause(scaled(20_000), 1, copy::FAR, 2.0)),
    ("latency", || latency::compare(scaled(1500), [1.2, 4.0])),
    ("memory", || footprint::memory(scaled(1_000_000))),
    ("idle", footprint::idle),
    ("one-core-stdout", || stream::stdout(Backlog::small(100_000), 1, One, None)),
    ("one-core-webhook", || stream::webhook(Backlog::small(20_000), One, None)),
];

fn main() {
    let only = variable("ONLY", String::new());
    let wanted = |(name, _): &&Row| only.split(',').any(|start| name.starts_with(start));
    let rows: Vec<_> = ROWS.iter().filter(wanted).collect();
    assert!(
        !rows.is_empty(),
        "ONLY={only} names none of {:?}",
        Vec::from_iter(ROWS.iter().map(|row| row.0))
    );

    println!("{}\n", report::setting());
    println!("| name | work | walstep | against | ratio |\n|---|---|---|---|---|");
    let mut misses = Vec::new();
    for (name, measure) in rows {
        for line in measure() {
            println!("| {name} | {line} |");
            misses.extend(line.miss().map(|miss| format!("{name}: {miss}")));
        }
    }
    println!("\n{METHOD}");
    misses.iter().for_each(|miss| eprintln!("{miss}"));
}
