//! A position in the write-ahead log, read and printed as Postgres does.

use std::fmt;
use std::str::FromStr;

use postgres::types::PgLsn;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&PgLsn::from(self.0), f)
    }
}

impl FromStr for Lsn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `PgLsn` alone accepts a sign, and a half of more than 32 bits, which Postgres refuses.
        let is_half = |half: &str| half.len() <= 8 && !half.starts_with('+');
        let lsn = text.parse::<PgLsn>().ok().filter(|_| text.split('/').all(is_half));
        lsn.map(|lsn| Lsn(lsn.into())).ok_or("expected a WAL position such as 0/153A7C8")
    }
}

impl Serialize for Lsn {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Lsn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_prints_as_postgres_does() {
        assert_eq!("16/b374d848".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!(Lsn(0x16_0000_000A).to_string(), "16/A");
        for bad in ["", "0", "/", "0/", "+1/2", "1/2/3", "123456789/0", "0/g"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad}");
        }
    }
}
