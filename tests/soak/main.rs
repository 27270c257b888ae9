//! The soak: a steady, light load through every sink at once, for `MINUTES` (an hour by default).
//!
//! It fails unless each walstep lives through it, its memory, threads and file descriptors stay
//! flat, and every change arrives once and in order.

#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use support::{
    Pg, Receiver, Reply, Rig, Running, SHOP, Session, Topics, Usage, json_lines, variable,
};

const PACE: Duration = Duration::from_millis(100);
const SAMPLES: u32 = 120;

/// Room for the allocator. Over an hour, a leak of 30 bytes a transaction is more.
const MEGABYTES_OF_PLAY: f64 = 0.5;

struct Watched {
    sink: &'static str,
    walstep: Running,
    samples: Vec<Usage>,
}

fn main() {
    let length = Duration::from_secs_f64(variable("MINUTES", 60.0) * 60.0);
    let (source, target, receiver) = (Pg::start(), Pg::start(), Receiver::ok());
    let ntfy = Arc::new(Topics::start());
    let publisher = ntfy.clone();
    let before_ntfy = Receiver::start(move |request| {
        publisher.publish(request);
        Reply::OK
    });
    source.sql(SHOP);
    let rig = Rig::new(&source).with_env("WALSTEP_MESSAGE", "{{ op }} {{ key.id }}");
    let watch = |(sink, address): (&'static str, &str)| {
        rig.ok(&["init", "--slot", sink, "--table", "purchases"]);
        let walstep = rig.start(&["run", "--slot", sink, "--sink", address]);
        Watched { sink, walstep, samples: Vec::new() }
    };
    let mut all = [
        ("stdout", "stdout"),
        ("file", "file:events"),
        ("webhook", &receiver.url()),
        ("ntfy", &before_ntfy.as_ntfy()),
        ("copy", target.url()),
    ]
    .map(watch);

    let (mut session, mut written, mut transactions) = (source.session(), Vec::new(), 0);
    let started = Instant::now();
    for sample in 1..=SAMPLES {
        while PACE * transactions < length * sample / SAMPLES {
            sleep((PACE * transactions).saturating_sub(started.elapsed()));
            transactions += 1;
            write(&mut session, transactions.into(), &mut written);
        }
        all.iter_mut().for_each(Watched::sample);
        if sample % 10 == 0 {
            let memory = all.each_ref().map(|it| it.samples.last().unwrap().megabytes);
            eprintln!("after {:.0?}: {memory:.1?} MB", started.elapsed());
        }
    }

    let end = source.flushed_lsn();
    let acknowledged = format!("bool_and(confirmed_flush_lsn >= '{end}')");
    source.wait_until(&format!("SELECT {acknowledged} FROM pg_replication_slots"));
    let changes = |events: Vec<Value>| -> Vec<_> {
        let name = |it: &Value| format!("{} {}", it["op"].as_str().unwrap(), it["key"]["id"]);
        events.iter().map(name).collect()
    };
    let notes = ntfy.messages();
    let file = json_lines(&rig.read("events"));
    let logs = [changes(all[0].walstep.events()), changes(file), changes(receiver.events()), notes];
    for (Watched { sink, .. }, arrived) in all.iter().zip(logs) {
        let equal = arrived.iter().zip(&written).take_while(|(got, due)| got == due).count();
        assert_eq!(arrived.get(equal), written.get(equal), "{sink}: change {equal}");
    }
    assert_eq!(target.digest("purchases"), source.digest("purchases"), "the copy");

    println!(
        "{transactions} transactions in {length:?}: each sink has all {} changes.",
        written.len()
    );
    println!("Medians of the run's second quarter, and then of its last:\n");
    println!("| sink | memory, MB | threads | file descriptors | peak MB | CPU | flat |");
    println!("|---|---|---|---|---|---|---|");
    let flat = all.map(|it| it.report(length));
    assert!(!flat.contains(&false), "something grew");
}

/// Runs the `n`th transaction, and notes its changes. Each 300th is large enough to spill.
fn write(session: &mut Session, n: i64, written: &mut Vec<String>) {
    let id = n * 100;
    let (last, width) = if n % 300 == 1 { (id + 49, 3000) } else { (id, 1) };
    let mut script = format!(
        "INSERT INTO purchases SELECT id, id % 50, 1, 19.90, repeat('a buyer ', {width})
         FROM generate_series({id}, {last}) id;
         UPDATE purchases SET quantity = 2 WHERE id = {id};"
    );
    written.extend((id..=last).map(|id| format!("insert {id}")).chain([format!("update {id}")]));
    if n % 2 == 0 {
        script += &format!("DELETE FROM purchases WHERE id = {}", id - 100);
        written.push(format!("delete {}", id - 100));
    }
    session.sql(&script);
}

impl Watched {
    fn sample(&mut self) {
        let usage = Usage::of(self.walstep.pid());
        let ended = || panic!("{} has ended:\n{}", self.sink, self.walstep.log());
        self.samples.push(usage.unwrap_or_else(ended));
    }

    /// Stops walstep, prints its row of the table, and tells whether it stayed flat.
    fn report(self, length: Duration) -> bool {
        let quarters: Vec<_> = self.samples.chunks(self.samples.len() / 4).collect();
        let medians = |measure: fn(&Usage) -> f64| {
            [quarters[1], quarters[3]].map(|quarter| {
                let mut values: Vec<_> = quarter.iter().map(measure).collect();
                values.sort_by(f64::total_cmp);
                values[values.len() / 2]
            })
        };
        let [memory, later_memory] = medians(|it| it.megabytes);
        let [threads, later_threads] = medians(|it| it.threads);
        let [files, later_files] = medians(|it| it.descriptors);
        let flat = later_memory <= memory + MEGABYTES_OF_PLAY
            && later_threads <= threads
            && later_files <= files;
        let Usage { peak_megabytes, cpu, .. } = self.samples.last().unwrap();
        println!(
            "| {} | {memory:.1}, {later_memory:.1} | {threads}, {later_threads} \
             | {files}, {later_files} | {peak_megabytes:.1} | {:.2}% | {} |",
            self.sink,
            100.0 * cpu.div_duration_f64(length),
            if flat { "yes" } else { "NO" }
        );
        self.walstep.stop();
        flat
    }
}
