//! Finding the header, which gives the separator and the order of the columns.

use super::RowProblem;
use super::records::Records;
use crate::Error;

const SEPARATORS: [u8; 4] = *b",;\t|";

/// Where each column stands in a row.
pub(super) struct Header {
    pub(super) op: usize,
    pub(super) id: usize,
    pub(super) bytes: usize,
    /// Without this column, the trace has one stream.
    pub(super) stream: Option<usize>,
    pub(super) width: usize,
    pub(super) separator: u8,
    pub(super) line: u32,
    /// Where the rows start in the text.
    pub(super) end: usize,
}

impl Header {
    /// Takes the first line of `text` that names the columns. Lines above it are a title.
    pub(super) fn find(text: &[u8]) -> Result<Self, Error> {
        if text.trim_ascii().is_empty() {
            return Err(Error::Empty);
        }
        let mut readers = SEPARATORS.map(|separator| (separator, Records::new(separator, 0)));
        let (mut line, mut end, mut near_miss) = (1, 0, None);
        for row in text.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            end += row.len();
            for (separator, records) in &mut readers {
                records.restart();
                if !matches!(records.advance(&mut &*row), Ok(true)) {
                    continue;
                }
                match Self::from_names(records, *separator, line, end) {
                    Ok(Some(header)) => return Ok(header),
                    Ok(None) => {}
                    Err(problem) => drop(near_miss.get_or_insert(Error::Row { line, problem })),
                }
            }
            line += u32::from(!text[end - 1..].starts_with(b"\r\n"));
        }
        Err(near_miss.unwrap_or(Error::Unrecognised))
    }

    fn from_names(
        names: &Records,
        separator: u8,
        line: u32,
        end: usize,
    ) -> Result<Option<Self>, RowProblem> {
        let find = |name: &'static str| {
            let is_named =
                |&column: &usize| names.field(column).eq_ignore_ascii_case(name.as_bytes());
            let mut columns = (0..names.len()).filter(is_named);
            match (columns.next(), columns.next()) {
                (column, None) => Ok(column),
                _ => Err(RowProblem::RepeatedColumn(name)),
            }
        };
        let found @ [op, id, bytes, stream] =
            [find("op")?, find("id")?, find("bytes")?, find("stream")?];
        if found.iter().flatten().count() < 2 {
            return Ok(None);
        }
        // Any other column might be the streams under another name, and ignoring those misleads.
        if stream.is_none() && names.len() > 3 {
            return Err(RowProblem::MissingColumn("stream"));
        }
        Ok(Some(Self {
            op: op.ok_or(RowProblem::MissingColumn("op"))?,
            id: id.ok_or(RowProblem::MissingColumn("id"))?,
            bytes: bytes.ok_or(RowProblem::MissingColumn("bytes"))?,
            stream,
            width: names.len(),
            separator,
            line,
            end,
        }))
    }
}
