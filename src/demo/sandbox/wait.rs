//! Bounded waits.

use std::io;
use std::time::{Duration, Instant};

/// The bound on starting or stopping a server. Generous, for a small and busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Asks `look` until it has an answer; `None` if it has none within `limit`.
pub fn poll<T>(
    limit: Duration,
    mut look: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = look()?;
        if answer.is_some() || start.elapsed() > limit {
            return Ok(answer);
        }
        let pause = start.elapsed() / 4;
        std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}
