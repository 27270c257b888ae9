//! The writers: overlapping transactions with savepoints and rollbacks, and some large ones.
//!
//! `stock` has few keys, so that order decides how it ends. `journal` has no key and only grows,
//! so that a repeat stays to be seen. A writer ignores every error, a lost commit included:
//! what counts as committed is whatever the judge's slot says.

use std::thread::sleep;
use std::time::Duration;

use crate::support::{Db, Rng, Session};
use crate::{migration, stray};

pub const SCHEMA: &str = "
    CREATE TABLE stock (id bigint PRIMARY KEY, token bigint, note text);
    ALTER TABLE stock ALTER note SET STORAGE EXTERNAL;
    CREATE TABLE journal (id bigint, token bigint, note text);
    ALTER TABLE journal REPLICA IDENTITY FULL";

/// Gives the copy's first load something to do.
pub const OPENING: &str =
    "INSERT INTO stock SELECT id, id, 'abcdefgh' FROM generate_series(1, 40) id";

/// A large transaction is over this many bytes, past which walstep spills to disk.
pub const LARGE: u64 = 1 << 20;

pub struct Writer {
    source: Db,
    session: Option<Session>,
    rng: Rng,
}

impl Writer {
    pub fn new(source: Db, rng: Rng) -> Self {
        Self { source, session: None, rng }
    }

    pub fn small_transaction(&mut self) {
        let mut steps = vec![self.entries(1, 1)];
        for _ in 0..self.rng.below(4) {
            steps.push(match self.rng.below(6) {
                0 => {
                    format!("SAVEPOINT s; {}; {}; ROLLBACK TO s", self.change(), self.entries(2, 1))
                }
                1 => format!("SAVEPOINT s; {}; RELEASE s", self.change()),
                _ => self.change(),
            });
        }
        self.perform(&steps, 100);
        if self.rng.one_in(4) {
            let write = *self.rng.pick(&[migration::write, migration::write, stray::write]);
            let step = write(&mut self.rng);
            self.perform(&[step], 0);
        }
    }

    pub fn large_transaction(&mut self) {
        let undone = format!("SAVEPOINT s; {}; ROLLBACK TO s", self.entries(5, 3000));
        let steps = [self.entries(25, 3000), undone, self.entries(25, 3000), self.change()];
        self.perform(&steps, 4000);
    }

    /// Takes the steps one by one, so that other writers get in between, and then rests.
    fn perform(&mut self, steps: &[String], longest_rest_ms: i64) {
        let end = if self.rng.one_in(8) { "ROLLBACK" } else { "COMMIT" };
        let gap = Duration::from_millis(self.rng.range(0..=8) as u64);
        let session = self.session.take().or_else(|| self.source.try_session().ok());
        self.session = session.and_then(|mut session| {
            for step in ["BEGIN"].into_iter().chain(steps.iter().map(String::as_str)).chain([end]) {
                session.try_rows(step).ok()?;
                sleep(gap);
            }
            Some(session)
        });
        sleep(Duration::from_millis(self.rng.range(0..=longest_rest_ms) as u64));
    }

    fn change(&mut self) -> String {
        let id = self.rng.range(1..=60);
        let other = self.rng.range(1..=60);
        let token = self.token();
        let units = *self.rng.pick(&[1, 1, 1, 500]);
        let note = format!("repeat('{token:08x}', {units})");
        match self.rng.below(200) {
            0 => "TRUNCATE stock".into(),
            1..20 => format!("DELETE FROM stock WHERE id = {id}"),
            20..50 => format!(
                "UPDATE stock SET id = {other} WHERE id = {id}
                 AND NOT EXISTS (SELECT FROM stock WHERE id = {other})"
            ),
            50..120 => format!("UPDATE stock SET token = {token} WHERE id = {id}"),
            _ => format!(
                "INSERT INTO stock VALUES ({id}, {token}, {note})
                 ON CONFLICT (id) DO UPDATE SET token = excluded.token, note = excluded.note"
            ),
        }
    }

    /// Journal rows whose notes are `8 * units` bytes long.
    fn entries(&mut self, rows: u32, units: u32) -> String {
        let token = self.token();
        format!(
            "INSERT INTO journal SELECT -n, {token}, repeat('{token:08x}', {units})
             FROM generate_series(1, {rows}) n"
        )
    }

    fn token(&mut self) -> i64 {
        self.rng.range(1..=0xFFFF_FFFF)
    }
}
