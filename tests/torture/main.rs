//! The torture run: walstep feeds every sink at once from one busy source, while faults strike.
//!
//! Each sink has a walstep of its own, and one more walstep has a route to most of them.
//! `make test-long` strikes each fault once for each walstep. `make torture` goes on until `FAULTS`
//! have struck. `SEED` repeats the transactions and the faults, though not their timing.

// A full disk is imitated with `prlimit`.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod backfill;
mod event;
mod fault;
mod handler;
mod judge;
mod lane;
mod link;
mod migration;
mod pooler;
mod sink;
mod stray;
mod trial;
mod workload;

use std::sync::LazyLock;

use judge::{Evidence, Holdings, Look, Verdict};
use support::variable;
use trial::{Outcome, Plan};

#[test]
fn under_faults_nothing_is_lost_invented_or_out_of_order() {
    let seed = variable("SEED", 1);
    let faults = variable("FAULTS", 0);
    let again = format!("make torture SEED={seed} FAULTS={faults}");
    println!("{again}");
    let passed = std::panic::catch_unwind(|| {
        let outcome = trial::run(seed, Plan::Faults { at_least: faults });
        print!("{outcome}");
        for evidence in &outcome.sinks {
            match judge::examine(&outcome.truth, evidence) {
                Ok(summary) => println!("{}: {summary}", evidence.sink),
                Err(verdict) => panic!("{}: {verdict:?}", evidence.sink),
            }
        }
    });
    assert!(passed.is_ok(), "the run failed; to repeat it: {again}");
}

#[test]
fn the_judge_finds_an_early_ack() {
    let outcome = trial::run(2, Plan::ForgedAcks);
    for evidence in &outcome.sinks {
        let verdict = judge::examine(&outcome.truth, evidence);
        assert!(matches!(verdict, Err(Verdict::EarlyAck(_))), "{}: {verdict:?}", evidence.sink);
    }
}

#[test]
fn the_judge_finds_a_missed_migration_a_leak_in_the_pool_and_a_second_deliverer() {
    let Outcome { truth, sinks, .. } = trial::run(4, Plan::Meddling);
    for mut evidence in sinks {
        let mut verdict = judge::examine(&truth, &evidence);
        if evidence.sink == "redis" {
            assert!(matches!(verdict, Err(Verdict::Invented(_))), "{verdict:?}");
            continue;
        }
        if evidence.sink == "pooled" {
            assert!(matches!(verdict, Err(Verdict::Leaked(_))), "{verdict:?}");
            evidence.leaks.clear();
            verdict = judge::examine(&truth, &evidence);
        }
        assert!(matches!(verdict, Err(Verdict::Diverged(_))), "{verdict:?}");
    }
}

#[test]
fn the_judge_finds_an_ack_that_leaves_any_one_route_behind() {
    let routes: Vec<_> = CALM.sinks.iter().filter(|it| it.sink.starts_with("the route")).collect();
    assert!(["exec", "pipe"].iter().all(|kind| routes.iter().any(|it| it.sink.ends_with(kind))));
    for route in routes {
        // As if the slot had been confirmed to its end while this route still held nothing.
        let mut evidence = route.clone();
        let confirmed = evidence.looks.last().unwrap().confirmed;
        evidence.looks.insert(0, Look { confirmed, mark: 0 });
        let verdict = judge::examine(&CALM.truth, &evidence);
        assert!(matches!(verdict, Err(Verdict::EarlyAck(_))), "{}: {verdict:?}", route.sink);
    }
}

#[test]
fn the_judge_finds_a_dropped_event() {
    let verdicts = verdicts_after(|holdings| match holdings {
        Holdings::Log { arrivals, .. } => {
            let dropped = arrivals[arrivals.len() / 2].id.clone();
            arrivals.retain(|it| it.id != dropped);
        }
        Holdings::Tables(tables) => drop(tables.journal.pop()),
    });
    assert!(verdicts.iter().all(|it| matches!(it, Verdict::Lost(_))), "{verdicts:?}");
}

#[test]
fn the_judge_finds_a_swapped_pair() {
    let verdicts = verdicts_after(|holdings| match holdings {
        Holdings::Log { arrivals, .. } => arrivals.swap(0, 1),
        // Two updates of one row in the wrong order leave it as the earlier one wrote it.
        Holdings::Tables(tables) => {
            let writes = CALM.truth.iter().filter(|it| it.table == "stock");
            let mut rows = writes.filter_map(|it| it.after.as_ref());
            let stale = rows.find(|row| tables.stock.get(&row.id).is_some_and(|now| now != *row));
            let stale = stale.expect("some row was written twice");
            tables.stock.insert(stale.id, stale.clone());
        }
    });
    assert!(verdicts.iter().all(|it| matches!(it, Verdict::OutOfOrder(_))), "{verdicts:?}");
}

#[test]
fn the_judge_finds_an_invented_value() {
    let verdicts = verdicts_after(|holdings| match holdings {
        Holdings::Log { arrivals, .. } => arrivals[0].event.after.as_mut().unwrap().token += 1,
        Holdings::Tables(tables) => tables.journal[0].token += 1,
    });
    assert!(verdicts.iter().all(|it| matches!(it, Verdict::Invented(_))), "{verdicts:?}");
}

#[test]
fn the_judge_finds_a_repeat_where_none_is_allowed() {
    let verdicts = verdicts_after(|holdings| match holdings {
        Holdings::Log { arrivals, exactly_once } => {
            *exactly_once = true;
            arrivals.insert(1, arrivals[0].clone());
        }
        Holdings::Tables(tables) => tables.journal.push(tables.journal[0].clone()),
    });
    assert!(verdicts.iter().all(|it| matches!(it, Verdict::Repeated(_))), "{verdicts:?}");
}

static CALM: LazyLock<Outcome> = LazyLock::new(|| trial::run(3, Plan::Calm));

/// The verdict on each sink of a good run, once what it holds has been tampered with.
fn verdicts_after(tamper: impl Fn(&mut Holdings)) -> Vec<Verdict> {
    let judge = |evidence: &Evidence| {
        judge::examine(&CALM.truth, evidence).expect("the run itself is good");
        let mut evidence = evidence.clone();
        tamper(&mut evidence.holdings);
        judge::examine(&CALM.truth, &evidence).expect_err(&evidence.sink)
    };
    CALM.sinks.iter().map(judge).collect()
}
