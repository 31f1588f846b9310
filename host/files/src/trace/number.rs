//! Whole numbers, as programs and spreadsheets write them.

use super::RowProblem;
use crate::error::excerpt;

/// Reads `4096`, `0x1000`, `4096.0`, `4096,00` or `4.096e3`.
pub(super) fn parse(column: &'static str, field: &[u8]) -> Result<u64, RowProblem> {
    if field.is_empty() {
        return Err(RowProblem::MissingField(column));
    }
    if let Some(number) = digits(field) {
        return Ok(number);
    }
    match str::from_utf8(field).ok().and_then(dressed) {
        Some(Ok(number)) => Ok(number),
        Some(Err(why)) => Err(RowProblem::Ambiguous { column, text: excerpt(field), why }),
        None => Err(RowProblem::NotANumber { column, text: excerpt(field) }),
    }
}

fn digits(field: &[u8]) -> Option<u64> {
    field.iter().try_fold(0u64, |number, &byte| {
        number.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
    })
}

/// `None` for what is no whole number, and the doubt for what could be several.
#[cold]
fn dressed(text: &str) -> Option<Result<u64, &'static str>> {
    let text = text.strip_prefix('+').unwrap_or(text).to_ascii_lowercase();
    if let Some(hex) = text.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok().map(Ok);
    }
    let (mantissa, exponent) = match text.split_once('e') {
        Some((mantissa, exponent)) => (mantissa, Some(exponent.parse::<usize>().ok()?)),
        None => (text.as_str(), None),
    };
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|b| b.is_ascii_digit()) {
        return None;
    }
    if exponent.is_none() && fraction.len() == 3 && whole.len() <= 3 && !whole.starts_with('0') {
        return Some(Err("the mark may separate thousands or decimals"));
    }
    let Some((shifted, rest)) = fraction.split_at_checked(exponent.unwrap_or(0)) else {
        return Some(Err("a spreadsheet may have rounded off its last digits"));
    };
    let number = digits([whole, shifted].concat().as_bytes())?;
    rest.bytes().all(|digit| digit == b'0').then_some(Ok(number))
}
