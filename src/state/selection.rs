//! The settings that decide which commits the stream has: the publication and the outbox prefixes.
//!
//! A position stores only a hash of its selection, so that its record stays within one sector. The
//! state folder keeps the latest selections in full, for reading the WAL again as it was read then.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Storage;
use super::record::{self, Record};
use crate::error::Result;
use crate::runtime::digest::digest;

const MOST_KEPT: usize = 16;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub publication: String,
    pub outboxes: BTreeSet<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Selections {
    newest_first: Vec<Selection>,
}

impl Record for Selections {
    const FILE: &'static str = "selections";
    const FORMAT: u32 = 1;
}

impl Selection {
    /// Whether any route wants the outbox messages (`pg_logical_emit_message`) with this prefix.
    pub fn wants(&self, prefix: &[u8]) -> bool {
        self.outboxes.iter().any(|wanted| wanted.as_bytes() == prefix)
    }

    pub fn hash(&self) -> u32 {
        digest(serde_json::json!([self.publication, self.outboxes]).to_string()) as u32
    }

    pub fn find(folder: &Path, hash: u32) -> Result<Option<Self>> {
        Ok(stored(folder)?.into_iter().find(|selection| selection.hash() == hash))
    }

    pub fn remember(&self, folder: &Path, storage: Storage) -> Result<()> {
        let stored = stored(folder)?;
        if stored.first() == Some(self) {
            return Ok(());
        }
        let others = stored.into_iter().filter(|other| other != self);
        let newest_first = [self.clone()].into_iter().chain(others).take(MOST_KEPT).collect();
        storage.write(folder, &Selections { newest_first })
    }
}

fn stored(folder: &Path) -> Result<Vec<Selection>> {
    Ok(record::read_if_intact::<Selections>(folder)?.unwrap_or_default().newest_first)
}
