//! Seeded property tests of the parts that need no server. `SEED=n` picks another seed.

#[allow(dead_code)]
#[path = "../support/rng.rs"]
mod rng;

mod decisions;
mod input;
mod parsers;
mod samples;
mod templates;
