//! The pure decisions: what may be acknowledged, when to retry, and how decimals compare.

use std::time::Duration;

use walstep::format::decimal::Decimal;
use walstep::id::{Id, Mark, Tag};
use walstep::lsn::Lsn;
use walstep::pipeline::progress::Progress;
use walstep::retry::backoff::Backoff;

use crate::rng::Rng;

/// Plays a server and a worker at random, and keeps its own list of what is undelivered.
#[test]
fn no_position_is_confirmable_before_all_below_it_is_delivered() {
    let mut rng = Rng::from_env(5);
    for _ in 0..500 {
        let (mut wal, mut open, mut waiting) = (1000, false, Vec::new());
        let (mut progress, mut done) = (Progress::starting_at(Lsn(wal)), Lsn(wal));
        for _ in 0..100 {
            match rng.below(5) {
                0 if !open => {
                    open = true;
                    progress.begin();
                }
                0 | 1 if open => {
                    (wal, open) = (wal + 1 + rng.below(50) as u64, false);
                    let has_events = !rng.one_in(4);
                    waiting.extend(has_events.then_some(Lsn(wal)));
                    progress.commit(Lsn(wal), has_events);
                }
                // One from inside a transaction must not count, however high it is.
                2 if open => progress.keepalive(Lsn(u64::MAX)),
                2 if rng.one_in(4) => progress.keepalive(Lsn(rng.below(wal as usize) as u64)),
                2 => {
                    wal += rng.below(50) as u64;
                    progress.keepalive(Lsn(wal));
                }
                3 if !waiting.is_empty() => {
                    done = waiting.drain(..=rng.below(waiting.len())).next_back().unwrap();
                    progress.delivered(done);
                }
                _ => {
                    let idle = !open && waiting.is_empty() && Lsn(wal) > done;
                    assert_eq!(progress.idle_position(), idle.then_some(Lsn(wal)));
                    done = progress.idle_position().unwrap_or(done);
                    progress.delivered(done);
                    progress.delivered(Lsn(0));
                }
            }
            assert_eq!(progress.confirmable(), done);
            assert!(waiting.iter().all(|&end_lsn| end_lsn > progress.confirmable()));
        }
    }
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
