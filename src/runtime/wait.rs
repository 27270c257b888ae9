//! Polling, for a condition that offers nothing to block on.

use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Calls `look` until it has an answer. Gives `None` if it still has none after `limit`.
///
/// The pauses grow with the wait, so a quick answer is seen quickly. To let a request to stop end
/// the wait, call `shutdown::check` in `look`.
pub fn poll_until<T, E>(
    limit: Duration,
    mut look: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let started = Instant::now();
    loop {
        let answer = look()?;
        if answer.is_some() || started.elapsed() > limit {
            return Ok(answer);
        }
        std::thread::sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// Gives whether the condition has come to hold within `limit`.
pub fn wait_until<E>(
    limit: Duration,
    mut holds: impl FnMut() -> Result<bool, E>,
) -> Result<bool, E> {
    Ok(poll_until(limit, || Ok(holds()?.then_some(())))?.is_some())
}
