//! How many rows the next part has. Every route waits while a part is delivered, so a part is sized by
//! the time that it takes. After a rejection, halving finds the row that is to blame.

use std::time::Duration;

use crate::source::backfill::MOST_ROWS;

const LONGEST: Duration = Duration::from_millis(200);
const FIRST_ROWS: u64 = 16;
const MOST_GROWTH: f64 = 8.0;

pub struct PartSize {
    rows: u64,
    /// The quickest part so far. A sink may take this long for any part, however small.
    quickest: Duration,
    /// How many of the next rows may be the row that the sink has rejected.
    suspects: u64,
}

impl Default for PartSize {
    fn default() -> Self {
        PartSize { rows: FIRST_ROWS, quickest: Duration::MAX, suspects: 0 }
    }
}

impl PartSize {
    /// `None` unless a rejected row is being looked for.
    pub fn after_rejection(&self) -> Option<u64> {
        (self.suspects > 0).then(|| self.suspects.div_ceil(2))
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn note_delivery(&mut self, rows: u64, took: Duration) {
        if self.suspects > 0 {
            self.suspects = self.suspects.saturating_sub(rows.max(1));
            return;
        }
        self.quickest = self.quickest.min(took);
        let growth = LONGEST.max(self.quickest * 2).div_duration_f64(took).min(MOST_GROWTH);
        let fitting = ((rows as f64 * growth) as u64).clamp(1, MOST_ROWS);
        // The end of a chunk may be a small part, which says nothing against a larger one.
        self.rows = if growth >= 1.0 { self.rows.max(fitting) } else { fitting };
    }

    pub fn note_rejection(&mut self, rows: u64) {
        self.suspects = rows;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that parts settle at, for a sink that takes so many microseconds for a part and a row.
    fn settled(for_a_part: u64, for_a_row: u64) -> u64 {
        let mut size = PartSize::default();
        for _ in 0..40 {
            let took = Duration::from_micros(for_a_part + size.rows() * for_a_row);
            size.note_delivery(size.rows(), took);
        }
        size.rows()
    }

    #[test]
    fn a_part_is_brief_unless_the_sink_is_as_slow_for_a_small_one() {
        assert_eq!(settled(100, 1), MOST_ROWS);
        assert!((150..=200).contains(&settled(100, 1000)));
        assert_eq!(settled(1_000_000, 10), MOST_ROWS);
    }

    #[test]
    fn halving_ends_at_the_rejected_row_alone() {
        for bad in [0, 1, 499, 999] {
            let (mut size, mut next, mut attempts) = (PartSize::default(), 0, 0);
            size.note_rejection(1000);
            while let Some(rows) = size.after_rejection() {
                attempts += 1;
                if rows > 1 && (next..next + rows).contains(&bad) {
                    size.note_rejection(rows);
                } else {
                    size.note_delivery(rows, Duration::ZERO);
                    next += rows;
                }
            }
            assert!(next > bad && attempts <= 12, "{bad}: {attempts} attempts up to {next}");
        }
    }
}
