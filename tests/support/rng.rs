//! Random choices that a seed repeats. The generator is SplitMix64.

use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

#[derive(Clone)]
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Seeded by the variable `SEED`, else by `default`. A failing test shows which.
    pub fn from_env(default: u64) -> Self {
        let seed = std::env::var("SEED").map_or(default, |seed| seed.parse().expect("SEED"));
        println!("SEED={seed}");
        Self(seed)
    }

    /// Different each time.
    pub fn unseeded() -> Self {
        Self(RandomState::new().hash_one(std::process::id()))
    }

    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next_u64() % limit as u64) as usize
    }

    pub fn range(&mut self, range: RangeInclusive<i64>) -> i64 {
        let span = u128::from(range.end().abs_diff(*range.start())) + 1;
        range.start().wrapping_add((u128::from(self.next_u64()) % span) as i64)
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}
