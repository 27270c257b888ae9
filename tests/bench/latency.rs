//! The time from a commit until its row is read: from a webhook, or from `pg_recvlogical`'s pipe.

use std::process::Stdio;
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use crate::receiver::{Rows, Server};
use crate::report::{Figure, Line, Target};
use crate::stage::{Contender, Source, Turn, take_turns};

/// 200 transactions a second.
const PACE: Duration = Duration::from_millis(5);

/// `bounds` are on the ratios at the 50th and the 99th percentile.
pub fn compare(transactions: i64, bounds: [f64; 2]) -> Vec<Line> {
    // A sync would add the same to both sides, and hide the difference.
    let (source, server) = (Source::shop(&[("fsync", "off")]), Server::start(false));
    let delays = take_turns(|turn| measure(&source, &server, turn, transactions));
    let line = |(percent, bound)| {
        let [walstep, theirs] = delays
            .each_ref()
            .map(|rounds| Figure::new("ms", rounds.iter().map(|it| it.percentile(percent))));
        let work = format!("commit to webhook at 200 transactions/s, p{percent}");
        let against = Some(("`pg_recvlogical` into a pipe", theirs));
        Line { work, walstep, against, target: Some(Target::AtMost(bound)) }
    };
    [50, 99].into_iter().zip(bounds).map(line).collect()
}

fn measure(source: &Source, server: &Server, turn: Turn, transactions: i64) -> Figure {
    let slot = turn.name();
    source.pg.sql("TRUNCATE purchases");
    source.rig.ok(&["init", "--slot", &slot]);
    let (consumer, pipe) = if turn.who == Contender::Walstep {
        (source.rig.start(&["run", "--slot", &slot, "--sink", &server.url()]), None)
    } else {
        let mut consumer = source.recvlogical(&slot, |command| _ = command.stdout(Stdio::piped()));
        let pipe = consumer.take_pipe();
        (consumer, Some(thread::spawn(|| Rows::read(pipe))))
    };
    let ours = format!("FROM pg_replication_slots WHERE slot_name = '{slot}'");
    source.pg.wait_until(&format!("SELECT active {ours}"));

    let mut client = source.pg.session().0;
    let insert = "INSERT INTO purchases VALUES ($1::bigint, 1, 1, 19.90, 'buyer ' || $1::bigint)
                  RETURNING clock_timestamp()";
    let (insert, started) = (client.prepare(insert).unwrap(), Instant::now());
    let commit = |id: i64| {
        sleep((PACE * id as u32).saturating_sub(started.elapsed()));
        client.query_one(&insert, &[&id]).unwrap().get(0)
    };
    let committed: Vec<SystemTime> = (1..=transactions).map(commit).collect();

    // A row that takes longer than this counts as lost.
    sleep(Duration::from_secs(1));
    consumer.kill();
    let rows = pipe.map_or_else(|| server.take().rows, |reader| reader.join().unwrap());
    rows.expect(1..=transactions);
    let delay = |(index, at)| rows.time_of(index).duration_since(at).unwrap().as_secs_f64() * 1e3;
    Figure::new("ms", committed.into_iter().enumerate().map(delay))
}
