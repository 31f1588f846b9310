//! Text for people, and getting it to them.

use std::io::{self, Write};

/// Writes to standard output. A reader that has gone away, such as `head`, is no error.
pub(crate) fn print(text: &str) -> Result<(), crate::Error> {
    let mut out = io::stdout().lock();
    match writeln!(out, "{text}").and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(crate::Error::Write { path: "standard output".into(), cause })
        }
        _ => Ok(()),
    }
}

/// Writes to standard error, which has nowhere to report its own failure.
pub(crate) fn warn(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "pagequilt: {text}");
}

pub(crate) fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("structs of numbers and strings are valid JSON")
}

/// Text from a file, cut to a length and with no character that could steer a terminal or turn
/// the text beside it around.
pub(crate) fn tame(text: &str) -> String {
    const LONGEST: usize = 200;
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut characters = text.chars().map(|c| if steers(c) { '\u{fffd}' } else { c });
    let start: String = characters.by_ref().take(LONGEST).collect();
    if characters.next().is_some() { start + "…" } else { start }
}

/// `1 step`, `2 steps`.
pub(crate) fn count(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `None` for a job that asks for nothing.
pub(crate) fn ratio(reserved: u64, requested: u64) -> Option<f64> {
    (requested > 0).then(|| reserved as f64 / requested as f64)
}

/// Indented lines in aligned columns: the first `left` to the left, and the others to the right.
pub(crate) fn table<const N: usize>(rows: &[[String; N]], left: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < left { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A config string as one word of a shell command. It has no quotes of its own.
pub(crate) fn quoted(conf: &str) -> String {
    let is_plain = conf.chars().all(|c| c.is_ascii_alphanumeric() || "_:,.%".contains(c));
    if is_plain { conf.to_owned() } else { format!("'{conf}'") }
}
