//! The torture run: walstep feeds every sink at once from one busy source, while faults strike.
//!
//! `cargo test` strikes each fault once for each sink. `make torture` goes on until `FAULTS` have
//! struck. `SEED` repeats the transactions and the faults, though not their timing.

// A full disk is imitated with `prlimit`.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod event;
mod fault;
mod judge;
mod lane;
mod link;
mod sink;
mod trial;
mod workload;

use std::sync::LazyLock;

use judge::{Evidence, Holdings, Verdict};
use support::variable;
use trial::{Outcome, Plan};

#[test]
fn under_faults_nothing_is_lost_invented_or_out_of_order() {
    let (seed, faults) = (variable("SEED", 1), variable("FAULTS", 0));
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
        judge::examine(&CALM.truth, &evidence).expect_err(evidence.sink)
    };
    CALM.sinks.iter().map(judge).collect()
}
