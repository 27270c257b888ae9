//! Dates, times and intervals, as Debezium's `adaptive` mode gives them.
//!
//! Postgres's years run from 4713 BC to millions, past what a calendar library takes, so days are
//! counted here. Fields are parsed as narrow integers, so no sum of them can overflow.

use std::io::Write;

use super::primitive::write_integer;

/// `SECOND`, `DAY` and `MONTH` are in microseconds.
const SECOND: i128 = 1_000_000;
const DAY: i128 = 86_400 * SECOND;
/// A twelfth of 365.25 days.
const MONTH: i128 = DAY * 1461 / 48;

/// Writes a date as the number of days since 1970.
pub fn write_date(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let (text, before_christ) = split_era(text);
    let days = match text {
        // The JDBC driver's values for infinity, after Debezium has truncated them to 32 bits.
        "infinity" => days_since_1970(-5_877_611, 6, 21),
        "-infinity" => days_since_1970(-5_877_611, 6, 22),
        _ => days(text, before_christ)?,
    };
    write_integer(days, out);
    Some(())
}

pub fn write_time(text: &str, precision: i32, out: &mut Vec<u8>) -> Option<()> {
    write_in_unit(microseconds(text)?, precision, out);
    Some(())
}

pub fn write_timestamp(text: &str, precision: i32, out: &mut Vec<u8>) -> Option<()> {
    let (text, before_christ) = split_era(text);
    let since_1970 = match text {
        // The JDBC driver's infinities.
        "infinity" => 9_223_372_036_825_200_000,
        "-infinity" => -9_223_372_036_832_400_000,
        _ => {
            let (date, time) = text.split_once(' ')?;
            i128::from(days(date, before_christ)?) * DAY + microseconds(time)?
        }
    };
    write_in_unit(since_1970, precision, out);
    Some(())
}

/// Milliseconds for a column with at most three digits of fraction, and otherwise microseconds.
fn write_in_unit(microseconds: i128, precision: i32, out: &mut Vec<u8>) {
    let unit = if (0..=3).contains(&precision) { 1000 } else { 1 };
    write_integer(microseconds.div_euclid(unit), out);
}

/// ISO 8601 in UTC, with as many digits of fraction as the column has.
pub fn write_zoned_timestamp(text: &str, precision: i32, out: &mut Vec<u8>) -> Option<()> {
    let (text, before_christ) = split_era(text);
    let text = text.strip_suffix("+00")?;
    text.bytes().all(|byte| matches!(byte, b'0'..=b':' | b'-' | b'.' | b' ')).then_some(())?;
    let (date, time) = text.split_once(' ')?;
    out.push(b'"');
    if before_christ || date.len() > "2024-03-04".len() {
        let (year, rest) = date.split_once('-')?;
        let _cannot_fail = match astronomical_year(year, before_christ)? {
            0 => write!(out, "0000-{rest}"),
            year => write!(out, "{year:+05}-{rest}"),
        };
    } else {
        out.extend_from_slice(date.as_bytes());
    }
    out.push(b'T');
    let (time, fraction) = time.split_once('.').unwrap_or((time, ""));
    out.extend_from_slice(time.as_bytes());
    let width = usize::try_from(precision).unwrap_or(6).min(6).max(fraction.len());
    if width > 0 {
        out.push(b'.');
        out.extend(fraction.bytes().chain(std::iter::repeat(b'0')).take(width));
    }
    out.extend_from_slice(b"Z\"");
    Some(())
}

/// The time in UTC, with no more digits of fraction than it needs.
pub fn write_zoned_time(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let (time, offset) = text.split_at(text.find(['+', '-'])?);
    let time = (microseconds(time)? - microseconds(offset)?).rem_euclid(DAY);
    let seconds = time / SECOND;
    let fraction = format!(".{:06}", time % SECOND);
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    let [hour, minute, second] = [seconds / 3600, seconds / 60 % 60, seconds % 60];
    write!(out, r#""{hour:02}:{minute:02}:{second:02}{fraction}Z""#).ok()
}

/// Reads `1 year -2 mons +3 days 04:05:06.7`, and gives microseconds that fit 64 bits.
pub fn write_interval(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let mut total = 0;
    let mut words = text.split(' ');
    while let Some(word) = words.next() {
        let count = || word.parse::<i32>().ok().map(i128::from);
        total += match (word, words.next()) {
            ("infinity", None) => i128::from(i64::MAX),
            ("-infinity", None) => i128::from(i64::MIN),
            (_, None) => microseconds(word)?,
            (_, Some("year" | "years")) => count()? * 12 * MONTH,
            (_, Some("mon" | "mons")) => count()? * MONTH,
            (_, Some("day" | "days")) => count()? * DAY,
            (_, Some(_)) => return None,
        };
    }
    write_integer(total.clamp(i64::MIN.into(), i64::MAX.into()), out);
    Some(())
}

fn split_era(text: &str) -> (&str, bool) {
    text.strip_suffix(" BC").map_or((text, false), |text| (text, true))
}

/// 1 BC is the year 0.
fn astronomical_year(text: &str, before_christ: bool) -> Option<i64> {
    let year = i64::from(text.parse::<u32>().ok()?);
    Some(if before_christ { 1 - year } else { year })
}

fn days(date: &str, before_christ: bool) -> Option<i64> {
    let mut fields = date.splitn(3, '-');
    let year = astronomical_year(fields.next()?, before_christ)?;
    Some(days_since_1970(year, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

fn days_since_1970(year: i64, month: u8, day: u8) -> i64 {
    const FROM_MARCH_OF_YEAR_0: i64 = 719_468;
    // In a year that starts with March the leap day comes last, and five months have 153 days.
    let year = year - i64::from(month < 3);
    let months = (i64::from(month) + 9) % 12;
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    year * 365 + leap_days + (153 * months + 2) / 5 + i64::from(day) - 1 - FROM_MARCH_OF_YEAR_0
}

/// Reads `[+-]H[:MM[:SS[.ffffff]]]`.
fn microseconds(text: &str) -> Option<i128> {
    let unsigned = text.trim_start_matches(['+', '-']);
    let (clock, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let place = 10i128.pow(6u32.checked_sub(fraction.len().try_into().ok()?)?);
    let mut total = i128::from(fraction.parse::<u32>().ok()?) * place;
    for (field, seconds) in clock.splitn(3, ':').zip([3600, 60, 1]) {
        total += i128::from(field.parse::<u32>().ok()?) * seconds * SECOND;
    }
    Some(if text.starts_with('-') { -total } else { total })
}
