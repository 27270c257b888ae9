//! The pure decisions: what may be acknowledged, when to retry, and how decimals compare.

use std::time::{Duration, Instant};

use walstep::format::decimal::Decimal;
use walstep::model::id::{Id, Mark, Tag};
use walstep::pipeline::batch::{self, Batch};
use walstep::pipeline::hangs::Hangs;
use walstep::pipeline::liveness::Liveness;
use walstep::pipeline::progress::Progress;
use walstep::pipeline::reread::RereadBackoff;
use walstep::protocol::lsn::Lsn;
use walstep::runtime::retry::backoff::Backoff;

use crate::rng::Rng;

/// Plays a server and some routes at random, and keeps its own list of what each still lacks.
#[test]
fn no_position_is_confirmable_before_all_below_it_is_delivered() {
    let mut rng = Rng::from_env(5);
    for _ in 0..500 {
        let mut wal = 1000;
        let mut open = false;
        let mut routes = vec![(Lsn(wal), Vec::new()); 1 + rng.below(3)];
        let mut progress = Progress::new(Lsn(wal), Lsn(wal));
        for _ in 0..100 {
            let chosen = rng.below(routes.len());
            match rng.below(5) {
                0 if !open => {
                    open = true;
                    progress.begin();
                }
                0 | 1 if open => {
                    wal += 1 + rng.below(50) as u64;
                    open = false;
                    let has_events = !rng.one_in(4);
                    routes.iter_mut().for_each(|it| it.1.extend(has_events.then_some(Lsn(wal))));
                    progress.commit(Lsn(wal));
                }
                // One from inside a transaction must not count, however high it is.
                2 if open => progress.keepalive(Lsn(u64::MAX)),
                2 if rng.one_in(4) => progress.keepalive(Lsn(rng.below(wal as usize) as u64)),
                2 => {
                    wal += rng.below(50) as u64;
                    progress.keepalive(Lsn(wal));
                }
                _ => {
                    let (done, lacking) = &mut routes[chosen];
                    *done = match lacking.len() {
                        0 => progress.received(),
                        count => lacking.drain(..=rng.below(count)).next_back().unwrap(),
                    };
                    progress.finished(routes.iter().map(|(done, _)| *done));
                    progress.finished([Lsn(0), Lsn(u64::MAX)]);
                    progress.finished([]);
                }
            }
            assert_eq!(progress.received(), Lsn(wal));
            assert_eq!(Some(progress.confirmable()), routes.iter().map(|(done, _)| *done).min());
            let mut lacking = routes.iter().flat_map(|(_, lacking)| lacking);
            assert!(lacking.all(|&end_lsn| end_lsn > progress.confirmable()));
        }
    }
}

#[test]
fn a_batch_takes_what_has_arrived_and_never_waits_for_more() {
    let start = Instant::now();
    let mut batch = Batch::of_at_most(3);
    assert!(!batch.is_due(0, 0, start), "an empty batch");
    batch.push("a", 10);
    assert!(batch.is_due(0, 0, start), "nothing more has arrived");
    assert!(!batch.is_due(1, 0, start) && !batch.is_due(1, 0, start + batch::OLDEST));
    assert!(batch.is_due(1, 0, start + batch::OLDEST * 2), "the rest only trickles in");
    assert!(batch.is_due(1, batch::LARGEST, start), "a large transaction follows");
    batch.push("b", 10);
    assert!(!batch.is_full());
    batch.push("c", 10);
    assert!(batch.is_full());
    assert_eq!(batch.take(), ["a", "b", "c"]);

    batch.push("d", batch::LARGEST);
    assert!(!batch.is_full() && !batch.is_due(1, 0, start + batch::OLDEST * 2), "it starts afresh");
    batch.push("e", 1);
    assert!(batch.is_full());
}

#[test]
fn a_silent_server_is_asked_before_it_is_given_up_and_gets_longer_each_time() {
    let start = Instant::now();
    let at = |seconds| start + Duration::from_secs(seconds);
    let new = |silences| Liveness::new(Some(at(20) - start), at(5) - start, silences, start);
    let mut liveness = new(0);
    assert!(!liveness.should_ask(at(2)) && liveness.should_ask(at(3)));
    assert!(liveness.check_silence(at(20)).is_ok());
    assert!(liveness.check_silence(at(21)).unwrap_err().cause().ends_with("for 21 s"));
    liveness.excuse(at(100) - start);
    assert!(liveness.check_silence(at(120)).is_ok() && liveness.check_silence(at(121)).is_err());
    liveness.heard(at(121));
    assert!(liveness.check_silence(at(141)).is_ok() && !liveness.should_ask(at(122)));
    assert!(new(2).check_silence(at(80)).is_ok() && new(2).check_silence(at(81)).is_err());
}

#[test]
fn acks_are_coalesced_and_reports_come_well_within_the_servers_timeout() {
    let now = Instant::now();
    let millis = Duration::from_millis;
    let mut liveness = Liveness::new(Some(millis(2000)), millis(5000), 0, now);
    assert_eq!(liveness.report_in(Lsn(1), now), millis(0));
    liveness.reported(Lsn(1), millis(1), now);
    assert_eq!(liveness.report_in(Lsn(1), now), millis(500));
    assert_eq!(liveness.report_in(Lsn(2), now), millis(100));
    liveness.reported(Lsn(2), millis(30), now);
    assert_eq!(liveness.report_in(Lsn(3), now), millis(300), "after a slow sync");
    liveness.reported(Lsn(3), millis(900), now);
    assert_eq!(liveness.report_in(Lsn(4), now), millis(500));
}

#[test]
fn the_wal_is_read_again_for_a_route_that_flaps_in_a_fifth_of_the_others_time() {
    let mut now = Instant::now();
    let mut backoff = RereadBackoff::default();
    assert!(backoff.allows(now));
    let wait_after = |cost| {
        backoff.begin(now);
        now += Duration::from_millis(cost);
        assert!(!backoff.allows(now), "the other routes are still waiting");
        backoff.end(now);
        (0..).find(|&seconds| backoff.allows(now + Duration::from_secs(seconds))).unwrap()
    };
    assert_eq!([10, 500, 3000, 600_000, 10].map(wait_after), [1, 2, 12, 60, 1]);
}

#[test]
fn a_route_that_has_hung_is_waited_for_briefly_and_a_slow_one_for_longer() {
    let (now, millis) = (Instant::now(), Duration::from_millis);
    let mut hangs = Hangs::default();
    assert!(!hangs.note_failure(millis(3), now), "a refusal is no hang");
    assert_eq!(hangs.patience(false, now), None);
    assert!(hangs.note_failure(millis(5000), now));
    assert_eq!(hangs.patience(false, now), Some(millis(500)));
    hangs.note_success(millis(2000));
    assert_eq!(hangs.patience(false, now), Some(millis(4500)));
    assert_eq!(hangs.patience(false, now + millis(600_000)), None);
    assert_eq!(hangs.patience(true, now + millis(600_000)), Some(millis(4500)));
}

fn jitter(rng: &mut Rng) -> f64 {
    rng.below(1000) as f64 / 1000.0
}

#[test]
fn delays_double_from_100_ms_to_30_s_and_a_year_of_outage_logs_once_an_hour() {
    let (mut rng, mut backoff) = (Rng::from_env(6), Backoff::default());
    let (mut age, mut least, mut lines) = (Duration::ZERO, Duration::from_millis(100), 0);
    while age < Duration::from_secs(365 * 86_400) {
        let delay = backoff.next_delay(age, None, None, jitter(&mut rng)).unwrap();
        assert!(least <= delay && delay <= least.mul_f64(1.25).min(Duration::from_secs(30)));
        lines += u32::from(backoff.is_news(age, &rng.below(5).to_string()));
        (age, least) = (age + delay, (least * 2).min(Duration::from_secs(30)));
    }
    assert!((365 * 24..365 * 24 + 6).contains(&lines), "{lines}");
}

#[test]
fn retries_end_at_their_limit_and_never_come_sooner_than_the_server_asked() {
    let mut rng = Rng::from_env(7);
    for _ in 0..2000 {
        let limit = Duration::from_millis(rng.below(100_000) as u64);
        let (mut age, mut backoff) = (Duration::ZERO, Backoff::default());
        loop {
            let asked = rng.one_in(5).then(|| Duration::from_secs(rng.below(40) as u64));
            let Some(delay) = backoff.next_delay(age, Some(limit), asked, jitter(&mut rng)) else {
                assert!(age == limit || asked.is_some_and(|asked| age + asked > limit));
                break;
            };
            age += delay;
            assert!(!delay.is_zero() && Some(delay) >= asked && age <= limit);
        }
    }
}

#[test]
fn ids_sort_as_text_in_the_order_of_their_marks() {
    let mut rng = Rng::from_env(8);
    let mut id = || {
        let (lsn, seq) = (rng.next_u64() >> rng.below(64), (rng.next_u64() >> 31) >> rng.below(33));
        Id { tag: Tag(7), mark: Mark { lsn: Lsn(lsn), seq } }
    };
    for _ in 0..5000 {
        let (a, b) = (id(), id());
        assert_eq!(a.text().cmp(&b.text()), a.mark.cmp(&b.mark));
        assert_eq!(Id::parse(&a.text()), Some(a));
    }
}

#[test]
fn decimals_agree_with_integer_arithmetic() {
    let mut rng = Rng::from_env(9);
    let decimal = |units: i128, scale: u32| Decimal::parse(&format!("{units}e-{scale}")).unwrap();
    for _ in 0..5000 {
        let [(a, m), (b, n)] = [(); 2].map(|()| {
            (i128::from(rng.next_u64() as i64 >> (8 + rng.below(56))), rng.below(6) as u32)
        });
        let (left, right) = (decimal(a, m), decimal(b, n));
        let (wide_a, wide_b) = (a * 10_i128.pow(m.max(n) - m), b * 10_i128.pow(m.max(n) - n));
        assert_eq!(left.compare(&right), wide_a.cmp(&wide_b));
        assert_eq!(
            left.plus(&right).unwrap().to_string(),
            decimal(wide_a + wide_b, m.max(n)).to_string()
        );
        assert_eq!(left.times(&right).unwrap().to_string(), decimal(a * b, m + n).to_string());
    }
    assert_eq!(decimal(-50, 3).to_string(), "-0.050");
}
