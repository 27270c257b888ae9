//! The filters that walstep adds: `date`, `fixed` and `fromjson`.
//!
//! Each filter gives null for null, and checks its arguments before it looks at its value. So a
//! trial run on null at startup finds an argument that could never work.

use std::fmt;
use std::fs::File;

use jiff::fmt::StdFmtWrite;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, Zoned};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, Value};
use parking_lot::Mutex;
use serde::de::IgnoredAny;

use super::budget::{self, Result, failure};
use super::document;
use super::measure;
use super::number::{as_decimal, from_decimal};
use super::print::is_missing;
use crate::format::decimal::Decimal;

const MOST_PLACES: i16 = 1000;

/// Marks an error that a filter's arguments cause, whatever value the filter gets.
#[derive(Debug)]
pub struct BadArgument;

impl fmt::Display for BadArgument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bad argument")
    }
}

impl std::error::Error for BadArgument {}

fn bad_argument(cause: String) -> Error {
    failure(cause).with_source(BadArgument)
}

pub fn install(environment: &mut Environment<'static>) {
    environment.add_filter("date", date);
    environment.add_filter("fixed", fixed);
    environment.add_filter("fromjson", fromjson);
}

fn date(value: &Value, format: Option<&str>, zone: Option<&str>, named: Kwargs) -> Result<Value> {
    let format = format.or(named.get("format")?);
    let format =
        format.ok_or_else(|| bad_argument("date needs a format, such as '%F %R'".into()))?;
    let zone = zone.or(named.get("zone")?).unwrap_or("UTC");
    named.assert_all_used()?;
    let zone = if zone == "UTC" { TimeZone::UTC } else { find_zone(zone)? };
    measure::read_value(value)?;
    let time = read_time(value, &zone);
    let shown = time.clone().unwrap_or_else(|| Timestamp::UNIX_EPOCH.to_zoned(zone));
    let mut format_error = None;
    let text = budget::text(|out| {
        format_error = BrokenDownTime::from(&shown).format(format, StdFmtWrite(out)).err();
        Ok(())
    })?;
    match (format_error, time) {
        (Some(error), _) => Err(bad_argument(format!("date cannot use its format: {error}"))),
        (None, Some(_)) => Ok(text.into()),
        (None, None) if is_missing(value) => Ok(value.clone()),
        (None, None) if value.as_str().is_some_and(is_beyond_the_calendar) => Ok(value.clone()),
        (None, None) => Err(failure("date got a value that is not a date or a timestamp")),
    }
}

/// jiff caches a zone file that it cannot open as "no such zone". So a failed lookup is retried on
/// a fresh database, and the zone counts as unknown only if this process can still open files.
fn find_zone(name: &str) -> Result<TimeZone> {
    static ZONES: Mutex<TimeZoneDatabase> = Mutex::new(TimeZoneDatabase::none());
    let mut zones = ZONES.lock();
    let found = zones.get(name).or_else(|_| {
        *zones = TimeZoneDatabase::from_env();
        zones.get(name)
    });
    found.map_err(|_| match File::open("/dev/null") {
        Ok(_) => bad_argument(format!(
            "the time zone {name:.60} is unknown; write one like 'Europe/Berlin', and check that \
             tzdata is installed"
        )),
        Err(error) => failure("a time zone cannot be read")
            .with_source(crate::error::Error::disk("read a time zone", &error)),
    })
}

/// A timestamp with no offset is in UTC, a date is that day in `zone`, and a number is Unix time.
fn read_time(value: &Value, zone: &TimeZone) -> Option<Zoned> {
    if let Some(seconds) = as_decimal(value) {
        let micros =
            seconds.times(&Decimal::parse("1e6")?)?.truncated().to_string().parse().ok()?;
        return Some(Timestamp::from_microsecond(micros).ok()?.to_zoned(zone.clone()));
    }
    let pieces = Pieces::parse(value.as_str()?).ok()?;
    let Some(time) = pieces.time() else { return pieces.date().to_zoned(zone.clone()).ok() };
    let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
    Some(offset.to_timestamp(pieces.date().to_datetime(time)).ok()?.to_zoned(zone.clone()))
}

/// Whether this is an infinite, BC or far-future date. `date` passes these on unformatted.
fn is_beyond_the_calendar(text: &str) -> bool {
    let year = text.split_once('-').and_then(|(year, _)| year.parse::<u32>().ok());
    matches!(text, "infinity" | "-infinity")
        || year.is_some_and(|year| year >= 9999 || text.ends_with(" BC"))
}

fn fixed(value: &Value, places: Option<Value>, named: Kwargs) -> Result<Value> {
    let places = places.or(named.get("places")?).and_then(|places| i16::try_from(places).ok());
    named.assert_all_used()?;
    let places = places.filter(|places| (-MOST_PLACES..=MOST_PLACES).contains(places));
    let places = places.ok_or_else(|| {
        bad_argument(format!("fixed needs a whole number of places, up to {MOST_PLACES}"))
    })?;
    measure::read_value(value)?;
    let text = value.as_str().map(str::trim);
    match as_decimal(value).or_else(|| Decimal::parse(text?)) {
        Some(number) => {
            budget::build(number.size() + usize::from(places.unsigned_abs()))?;
            Ok(from_decimal(number.rounded(places)))
        }
        None if is_missing(value) || value.is_number() => Ok(value.clone()),
        None if matches!(text, Some("NaN" | "Infinity" | "-Infinity")) => Ok(value.clone()),
        None => Err(failure("fixed got a value that is not a number")),
    }
}

/// Parses a text as JSON. Any other value, such as a `json` column's, passes unchanged.
fn fromjson(value: &Value) -> Result<Value> {
    let Some(text) = value.as_str() else { return Ok(value.clone()) };
    budget::build(text.len())?;
    match serde_json::from_str::<IgnoredAny>(text) {
        Ok(_) => Ok(document::parse(text.trim_ascii_start().to_owned())),
        Err(error) => Err(failure(format!("fromjson got a text that is not JSON: {error}"))),
    }
}
