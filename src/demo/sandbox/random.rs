//! Randomness, for ports, folders' names and passwords.

use std::fs::File;
use std::io::{self, Read};

pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u128::from_ne_bytes(bytes))
}
