//! Reading settings as leniently as PyTorch reads its own.

use crate::Config;
use crate::config::ConfigErrorKind;
use std::ffi::CString;
use std::ptr::null_mut;

/// PyTorch takes any larger value, and pagequilt's keys stop at these.
const LARGEST_SEGMENT_MB: u64 = 1 << 20;
const MOST_DIVISIONS: u64 = 1 << 15;

const SEPARATORS: [char; 4] = [':', ',', '[', ']'];

/// Settings that were written for PyTorch, in the form that [`Config::apply`] reads.
///
/// A number ends where PyTorch stops reading it, and a key that pagequilt does not know is left
/// out. What PyTorch would refuse too stays as it is, for `apply` to report.
///
/// ```
/// use pagequilt_runtime::PytorchSettings;
///
/// let settings = PytorchSettings::read("max_split_size_mb:512MB,next_years_key:[1,2]");
/// assert_eq!(settings.items, ["max_split_size_mb:512"]);
/// assert_eq!(settings.unknown_keys, ["next_years_key"]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PytorchSettings {
    /// Each `key:value`.
    pub items: Vec<String>,
    /// The keys that were left out.
    pub unknown_keys: Vec<String>,
}

impl PytorchSettings {
    /// Reads `key:value,…`.
    pub fn read(text: &str) -> Self {
        let text = text.replace(|c: char| c.is_whitespace() || "\"'`“”‘’".contains(c), "");
        let text = text.to_ascii_lowercase();
        let (mut settings, mut rest) = (Self::default(), text.trim_start_matches(','));
        while !rest.is_empty() {
            rest = settings.read_item(rest).trim_start_matches(',');
        }
        settings
    }

    /// All the items, as one text.
    pub fn text(&self) -> String {
        self.items.join(",")
    }

    /// Returns what follows the item. PyTorch steps over what follows a key or a value without
    /// looking at it, so any separator will do there, and so will anything after a final list.
    fn read_item<'a>(&mut self, text: &'a str) -> &'a str {
        let (key, rest) = text.split_once(SEPARATORS).unwrap_or((text, ""));
        let (value, rest) = split_value(rest);
        let has_colon = text[key.len()..].starts_with(':');
        match kind_of(key) {
            KeyKind::Unknown if has_colon && !key.contains('=') => {
                self.unknown_keys.push(key.to_owned());
            }
            KeyKind::Unknown if key.is_empty() => self.items.push(text.to_owned()),
            KeyKind::Unknown => self.items.push(key.to_owned()),
            KeyKind::NoEffect => self.items.push(format!("{key}:true")),
            KeyKind::Effective => self.items.push(format!("{key}:{}", read_value(key, value))),
        }
        if rest.contains(SEPARATORS) { rest.strip_prefix(SEPARATORS).unwrap_or(rest) } else { "" }
    }
}

/// A value is a list in brackets, or ends at the next separator.
fn split_value(text: &str) -> (&str, &str) {
    let end =
        if text.starts_with('[') { text.find(']').map(|at| at + 1) } else { text.find(SEPARATORS) };
    text.split_at(end.unwrap_or(text.len()))
}

enum KeyKind {
    Unknown,
    NoEffect,
    Effective,
}

fn kind_of(key: &str) -> KeyKind {
    let mut kind = KeyKind::Effective;
    match Config::default().apply(&format!("{key}:true"), |_| kind = KeyKind::NoEffect) {
        Err(error) if error.kind() != ConfigErrorKind::BadValue => KeyKind::Unknown,
        _ => kind,
    }
}

fn read_value(key: &str, value: &str) -> String {
    match key {
        "max_split_size_mb" | "max_non_split_rounding_mb" => whole_number(value, u64::MAX),
        "large_segment_size_mb" => whole_number(value, LARGEST_SEGMENT_MB),
        "roundup_power2_divisions" => divisions(value),
        // pagequilt reads 60% as 0.6, where PyTorch would stop at the sign.
        "garbage_collection_threshold" | "per_process_memory_fraction" if !value.ends_with('%') => {
            real_number(value)
        }
        _ => value.to_owned(),
    }
}

fn divisions(value: &str) -> String {
    let Some(list) = value.strip_prefix('[').and_then(|list| list.strip_suffix(']')) else {
        return whole_number(value, MOST_DIVISIONS);
    };
    let numbers: Vec<_> = list.split([':', ',']).filter(|number| !number.is_empty()).collect();
    let entries = numbers.chunks(2).map(|entry| match entry {
        [from, steps] => {
            format!("{}:{}", whole_number(from, u64::MAX), whole_number(steps, MOST_DIVISIONS))
        }
        unpaired => unpaired.concat(),
    });
    format!("[{}]", entries.collect::<Vec<_>>().join(","))
}

/// As `std::stoull` reads it: `512MB` and `512.0` are 512, and `-1` is the largest.
fn whole_number(value: &str, most: u64) -> String {
    // SAFETY: `leading_number` passes a C string, and room for a pointer.
    let number = leading_number(value, |text, end| unsafe { libc::strtoull(text, end, 10) });
    number.map_or_else(|| value.to_owned(), |number| number.min(most).to_string())
}

/// As `std::stod` reads it.
fn real_number(value: &str) -> String {
    // SAFETY: as in `whole_number`.
    let read = || leading_number(value, |text, end| unsafe { libc::strtod(text, end) });
    // The C library's decimal point follows the locale, so it gets only what Rust cannot read.
    value.parse().ok().or_else(read).map_or_else(|| value.to_owned(), |it: f64| it.to_string())
}

/// `None` unless `read` takes at least one character.
fn leading_number<T>(
    value: &str,
    read: impl FnOnce(*const libc::c_char, &mut *mut libc::c_char) -> T,
) -> Option<T> {
    let (text, mut end) = (CString::new(value).ok()?, null_mut());
    let number = read(text.as_ptr(), &mut end);
    (end.cast_const() != text.as_ptr()).then_some(number)
}
