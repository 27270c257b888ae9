//! Durations and sizes, as people type and read them.

use std::time::Duration;

const DURATIONS: [(&str, u64); 6] =
    [("ms", 1), ("s", 1000), ("m", 60_000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];

const SIZES: [(&str, u64); 10] = [
    ("", 1),
    ("B", 1),
    ("kB", 1000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
];

/// Takes ten years at most, so that no deadline can overflow.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let millis = if text == "0" { Some(0) } else { quantity(text, &DURATIONS) };
    millis
        .filter(|&millis| millis <= 3650 * 86_400_000)
        .map(Duration::from_millis)
        .ok_or("expected a duration with its unit, such as 500ms, 5s, 10m or 1h")
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    quantity(text, &SIZES).ok_or("expected a size such as 96KiB or 1GB")
}

fn quantity(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, scale) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    let amount = number.trim().parse::<f64>().ok()? * *scale as f64;
    (0.0..1e18).contains(&amount).then_some(amount.round() as u64)
}

pub fn duration(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{} ms", span.as_millis()),
        seconds @ 1..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub fn size(bytes: u64) -> String {
    match bytes {
        0..1000 => format!("{bytes} bytes"),
        1000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} GB", bytes as f64 / 1e9),
    }
}

/// Such as `[#####...............]  25%`.
pub fn bar(fraction: f64) -> String {
    const WIDTH: usize = 20;
    let percent = (fraction * 100.0) as usize;
    format!("[{:.<WIDTH$}] {percent:>3}%", "#".repeat(percent.min(100) * WIDTH / 100))
}

/// "1 row", "2 rows".
pub fn count(amount: u64, noun: &str) -> String {
    format!("{amount} {noun}{}", if amount == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantity_needs_a_known_unit_and_a_sane_number() {
        assert_eq!(parse_duration("1.5 s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("10m"), Ok(Duration::from_secs(600)));
        assert_eq!(parse_size("96KiB"), Ok(98_304));
        assert_eq!(parse_size("1gb"), Ok(1_000_000_000));
        for bad in ["", "5", "s", "-1s", "1e9s", "infs", "1,5s", "99999999d"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }
}
