//! A decimal number that keeps every digit, trailing zeros included.

use std::cmp::Ordering;
use std::fmt;

use num_bigint::{BigInt, Sign};

#[derive(Clone, Debug)]
pub struct Decimal {
    negative: bool,
    /// Has no leading zeros, so it is empty for zero.
    digits: String,
    /// The number of digits after the decimal point.
    scale: usize,
}

/// The largest exponent that `parse` accepts. It covers every float, and keeps an input such as
/// `1e999999999` from allocating a gigabyte of zeros.
const LARGEST_EXPONENT: i32 = 1000;

/// Postgres's own limits on the places behind the point, and on the digits in all.
const LARGEST_SCALE: usize = 16_383;
const MOST_DIGITS: usize = 131_072 + LARGEST_SCALE;

/// A quotient such as 1/3 is computed to at least this many decimal places, and at least this many
/// significant digits.
const PLACES_OF_A_QUOTIENT: usize = 16;

impl Decimal {
    /// Reads a number such as `-19.90` or `1.5e-07`.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent: i32 = exponent.parse().ok()?;
        let unsigned = number.strip_prefix('-').unwrap_or(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let mut digits = [whole, fraction].concat();
        let is_number = !whole.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        if !is_number || !(-LARGEST_EXPONENT..=LARGEST_EXPONENT).contains(&exponent) {
            return None;
        }
        let scale = fraction.len() as isize - exponent as isize;
        digits.extend((scale..0).map(|_| '0'));
        Some(Decimal::new(number.starts_with('-'), &digits, scale.max(0) as usize))
    }

    fn new(negative: bool, digits: &str, scale: usize) -> Self {
        let digits = digits.trim_start_matches('0').to_owned();
        Decimal { negative: negative && !digits.is_empty(), digits, scale }
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub fn negated(&self) -> Self {
        Decimal::new(!self.negative, &self.digits, self.scale)
    }

    /// Like all arithmetic here, gives `None` for a result that Postgres could not store.
    pub fn plus(&self, other: &Self) -> Option<Self> {
        let scale = self.scale.max(other.scale);
        Decimal::from_scaled_integer(
            &(self.scaled_integer(scale) + other.scaled_integer(scale)),
            scale,
        )
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let units = self.scaled_integer(self.scale) * other.scaled_integer(other.scale);
        Decimal::from_scaled_integer(&units, self.scale + other.scale)
    }

    /// Rounds to [`PLACES_OF_A_QUOTIENT`] decimal places, or more for a small quotient or a `self`
    /// with more places. Drops trailing zeros, but keeps one place. `None` for a divisor of 0.
    pub fn divided_by(&self, divisor: &Self) -> Option<Self> {
        let common = self.scale.max(divisor.scale);
        let length = |number: &Self| number.digits_at_scale(common).len();
        let leading_zeros = length(divisor).saturating_sub(length(self));
        let places = self.scale.max(PLACES_OF_A_QUOTIENT + leading_zeros).min(LARGEST_SCALE - 1);
        // One more place decides the rounding.
        let units = self
            .scaled_integer(common + places + 1)
            .checked_div(&divisor.scaled_integer(common))?;
        let quotient = Decimal::from_scaled_integer(&units, places + 1)?;
        Some(quotient.rounded(i16::try_from(places).ok()?).shortest_with_point())
    }

    /// Euclidean division: gives the integer quotient and the remainder. The remainder is never
    /// negative. `None` for a divisor of 0.
    pub fn euclid(&self, divisor: &Self) -> Option<(Self, Self)> {
        let scale = self.scale.max(divisor.scale);
        let (dividend, divisor) = (self.scaled_integer(scale), divisor.scaled_integer(scale));
        let mut remainder = &dividend - dividend.checked_div(&divisor)? * &divisor;
        if remainder.sign() == Sign::Minus {
            remainder += BigInt::from(divisor.magnitude().clone());
        }
        let quotient = Decimal::from_scaled_integer(&((dividend - &remainder) / divisor), 0)?;
        let quotient = if scale == 0 { quotient } else { quotient.shortest_with_point() };
        Some((quotient, Decimal::from_scaled_integer(&remainder, scale)?))
    }

    /// `None` unless the exponent is whole and not negative.
    pub fn power(&self, exponent: &Self) -> Option<Self> {
        let exponent: u16 = exponent.to_string().parse().ok()?;
        let times = usize::from(exponent);
        let fits = self.digits.len() * times <= MOST_DIGITS && self.scale * times <= LARGEST_SCALE;
        let units = fits.then(|| self.scaled_integer(self.scale).pow(exponent.into()))?;
        Decimal::from_scaled_integer(&units, self.scale * times)
    }

    /// Drops trailing zeros but keeps one decimal place: `2.50` gives `2.5`, and `3` gives `3.0`.
    pub fn shortest_with_point(&self) -> Self {
        let digits = self.digits_at_scale(self.scale + 1);
        let zeros = digits.len() - digits.trim_end_matches('0').len();
        let spare = if self.is_zero() { self.scale } else { zeros.min(self.scale) };
        let kept = &digits[..digits.len().saturating_sub(spare)];
        Decimal::new(self.negative, kept, self.scale + 1 - spare)
    }

    pub fn scale(&self) -> usize {
        self.scale
    }

    /// Rounds to `places` behind the point, or before it if negative. Halves go away from zero.
    pub fn rounded(&self, places: i16) -> Self {
        let scale = places.max(0).unsigned_abs().into();
        let Ok(dropped @ 1..) = usize::try_from(self.scale as isize - isize::from(places)) else {
            return Decimal::new(self.negative, &self.digits_at_scale(scale), scale);
        };
        // The zeros in front give the carry a place, and make sure that there are digits to drop.
        let padded = "0".repeat(dropped + 1) + &self.digits;
        let (kept, rest) = padded.split_at(padded.len() - dropped);
        let mut digits = kept.to_owned();
        if rest >= "5" {
            digits.truncate(kept.trim_end_matches('9').len());
            let raised = digits.pop().map_or('1', |digit| char::from(digit as u8 + 1));
            digits.push(raised);
            digits += &"0".repeat(kept.len() - digits.len());
        }
        digits += &"0".repeat(places.min(0).unsigned_abs().into());
        Decimal::new(self.negative, &digits, scale)
    }

    pub fn truncated(&self) -> Self {
        Decimal::new(self.negative, &self.digits[..self.digits.len().saturating_sub(self.scale)], 0)
    }

    pub fn abs(&self) -> Self {
        Decimal::new(false, &self.digits, self.scale)
    }

    /// About how many bytes the number takes to print.
    pub fn size(&self) -> usize {
        self.digits.len().max(self.scale)
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let scale = self.scale.max(other.scale);
        let ours = self.digits_at_scale(scale);
        let theirs = other.digits_at_scale(scale);
        let by_size = (ours.len(), &ours).cmp(&(theirs.len(), &theirs));
        other.negative.cmp(&self.negative).then(if self.negative {
            by_size.reverse()
        } else {
            by_size
        })
    }

    fn digits_at_scale(&self, scale: usize) -> String {
        let zeros = if self.is_zero() { 0 } else { scale - self.scale };
        self.digits.clone() + &"0".repeat(zeros)
    }

    /// The number times 10 to the power of `scale`.
    fn scaled_integer(&self, scale: usize) -> BigInt {
        // The digits of zero are an empty string, which does not parse.
        let size: BigInt = self.digits_at_scale(scale).parse().unwrap_or_default();
        if self.negative { -size } else { size }
    }

    fn from_scaled_integer(units: &BigInt, scale: usize) -> Option<Self> {
        let digits = units.magnitude().to_string();
        let fits = scale <= LARGEST_SCALE && digits.len() <= MOST_DIGITS;
        fits.then(|| Decimal::new(units.sign() == Sign::Minus, &digits, scale))
    }
}

/// As Postgres prints a `numeric`: never with an exponent.
impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let padded = "0".repeat((self.scale + 1).saturating_sub(self.digits.len())) + &self.digits;
        let (whole, fraction) = padded.split_at(padded.len() - self.scale);
        let sign = if self.negative { "-" } else { "" };
        let point = if fraction.is_empty() { "" } else { "." };
        write!(f, "{sign}{whole}{point}{fraction}")
    }
}
