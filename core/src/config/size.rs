//! Sizes as people write them.

use crate::Bytes;
use core::{fmt, str::FromStr};

/// Text that is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseBytesError;

impl fmt::Display for ParseBytesError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("expected a size below 16 EiB: whole bytes, or such as 8GiB, 1.5GiB or 500MB")
    }
}

impl core::error::Error for ParseBytesError {}

/// Reads whole bytes, or a number and a unit in any letter case. `KiB` to `TiB` and `K` to `T` are
/// powers of 1,024; `kB` to `TB` are powers of 1,000. A part of a byte is dropped.
///
/// ```
/// use pagequilt::Bytes;
///
/// assert_eq!("1.5GiB".parse(), Ok(Bytes(3 << 29)));
/// assert_eq!("8 GB".parse(), Ok(Bytes(8_000_000_000)));
/// ```
impl FromStr for Bytes {
    type Err = ParseBytesError;

    fn from_str(text: &str) -> Result<Self, ParseBytesError> {
        parse(text.trim()).map(Self).ok_or(ParseBytesError)
    }
}

fn parse(text: &str) -> Option<u64> {
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(number_end);
    let unit = unit_bytes(unit.trim_start())?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    // In integers, since a float cannot hold every 64-bit size.
    let (fraction, mut digits) = (fraction.trim_end_matches('0'), 0u128);
    for digit in whole.chars().chain(fraction.chars()) {
        digits = digits.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())?;
    }
    // "0.5" is more likely a share or a forgotten unit than half a byte.
    if unit == 1 && !fraction.is_empty() {
        return None;
    }
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit)? / scale).try_into().ok()
}

fn unit_bytes(unit: &str) -> Option<u128> {
    let is = |text: &str, name: &str| text.eq_ignore_ascii_case(name);
    if unit.is_empty() || is(unit, "b") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let (power, _) = (1..).zip(["k", "m", "g", "t"]).find(|(_, name)| is(prefix, name))?;
    if is(rest, "b") {
        Some(1000u128.pow(power))
    } else {
        ["", "i", "ib"].iter().any(|name| is(rest, name)).then(|| 1024u128.pow(power))
    }
}
