//! Events as JSON lines, for stdout and files.

use crate::error::Result;
use crate::format::json::Encoder;
use crate::model::transaction::Transaction;

/// A pipe holds this much.
const CHUNK: usize = 64 << 10;

#[derive(Default)]
pub struct Lines {
    encoder: Encoder,
    buffer: Vec<u8>,
}

impl Lines {
    /// Passes all events to `write`, in chunks of whole lines.
    pub fn write(
        &mut self,
        batch: &[Transaction],
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let Lines { encoder, buffer } = self;
        let mut flush = |buffer: &mut Vec<u8>| {
            write(buffer)?;
            buffer.clear();
            buffer.shrink_to(2 * CHUNK);
            Ok(())
        };
        buffer.clear();
        for transaction in batch {
            transaction.for_each(|event| {
                encoder.write(&event, buffer);
                buffer.push(b'\n');
                if buffer.len() < CHUNK { Ok(()) } else { flush(buffer) }
            })?;
        }
        if buffer.is_empty() { Ok(()) } else { flush(buffer) }
    }
}
