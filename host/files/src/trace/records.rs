//! CSV records of bounded size, with exact line numbers under every kind of line end.

use super::RowProblem;
use crate::{Error, limits};
use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use std::io::BufRead;

/// A CSV parser, and the record that it read last.
pub(super) struct Records {
    parser: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
    line: u32,
    lines_ended: u32,
    after_return: bool,
}

impl Records {
    /// `lines_ended` counts the lines above the first record.
    pub(super) fn new(separator: u8, lines_ended: u32) -> Self {
        Self {
            parser: ReaderBuilder::new().delimiter(separator).build(),
            text: vec![0; limits::ROW_BYTES],
            ends: vec![0; limits::COLUMNS],
            len: 0,
            line: 0,
            lines_ended,
            after_return: false,
        }
    }

    /// Gets ready for another source.
    pub(super) fn restart(&mut self) {
        self.parser.reset();
    }

    /// Reads the next record, or gives `false` at the end.
    pub(super) fn advance(&mut self, source: &mut impl BufRead) -> Result<bool, Error> {
        let (mut written, mut first_line) = (0, None);
        self.len = 0;
        loop {
            let input = source.fill_buf()?;
            let at_end = input.is_empty();
            let (outcome, read, wrote, ended) = self.parser.read_record(
                input,
                &mut self.text[written..],
                &mut self.ends[self.len..],
            );
            for &byte in &input[..read] {
                if matches!(byte, b'\r' | b'\n') {
                    let new_line = byte == b'\r' || !self.after_return;
                    self.lines_ended = self.lines_ended.saturating_add(new_line.into());
                } else {
                    first_line.get_or_insert(self.lines_ended);
                }
                self.after_return = byte == b'\r';
            }
            source.consume(read);
            written += wrote;
            self.len += ended;
            self.line = first_line.unwrap_or(self.lines_ended).saturating_add(1);
            return match outcome {
                ReadRecordResult::InputEmpty => continue,
                ReadRecordResult::End => Ok(false),
                // Such a field has swallowed the rows below it.
                ReadRecordResult::Record if at_end && self.lines_ended >= self.line => {
                    Err(self.error(RowProblem::OpenQuote))
                }
                ReadRecordResult::Record => Ok(true),
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => {
                    Err(self.error(RowProblem::TooLong))
                }
            };
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The line that the record starts on.
    pub(super) fn line(&self) -> u32 {
        self.line
    }

    pub(super) fn error(&self, problem: RowProblem) -> Error {
        Error::Row { line: self.line, problem }
    }

    /// A field without the spaces and quotes around it. Fields past the end are empty.
    pub(super) fn field(&self, column: usize) -> &[u8] {
        let Some(&end) = self.ends[..self.len].get(column) else { return &[] };
        let start = column.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        let field = &self.text[start..end];
        match (field.first(), field.last()) {
            (Some(first), Some(last))
                if !(first.is_ascii_alphanumeric() && last.is_ascii_alphanumeric()) =>
            {
                let padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}');
                str::from_utf8(field).map_or(field, |text| text.trim_matches(padding).as_bytes())
            }
            _ => field,
        }
    }
}
