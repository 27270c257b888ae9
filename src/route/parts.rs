//! Decides when the Redis sink must flush the entries that it has queued.

/// A transaction of up to this many bytes is stored whole, and a larger one in parts of this size.
const PART: usize = 256 << 10;

#[derive(Default)]
pub struct Parts {
    /// The bytes that the sink has yet to store.
    waiting: usize,
    /// The bytes of the present transaction so far.
    transaction: usize,
}

impl Parts {
    /// Counts one entry, and gives whether the sink must store its entries now.
    pub fn add(&mut self, bytes: usize, ends_transaction: bool) -> bool {
        self.waiting += bytes;
        self.transaction += bytes;
        let is_large = self.transaction > PART;
        let is_due = match (is_large, ends_transaction) {
            // Flush a large transaction's end at once, so at most one transaction is partly stored.
            (true, true) => true,
            (false, false) => false,
            (true, false) | (false, true) => self.waiting > PART,
        };
        if ends_transaction {
            self.transaction = 0;
        }
        if is_due {
            self.waiting = 0;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_transaction_is_never_cut_and_a_large_one_ends_its_part() {
        let mut parts = Parts::default();
        assert!(!parts.add(PART - 1, true));
        assert!(!parts.add(2, false), "the part is full, but the transaction is small");
        assert!(parts.add(2, true));

        assert!(!parts.add(PART, false));
        assert!(parts.add(1, false));
        assert!(!parts.add(1, false));
        assert!(parts.add(1, true));
    }
}
