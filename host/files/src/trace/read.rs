//! From rows of text to events.

use super::header::Header;
use super::records::Records;
use super::{RowProblem, Trace, TraceBuilder, VERSION, number};
use crate::error::excerpt;
use crate::{Error, ForeignKind, limits};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::{BufReader, Read};

pub(crate) fn read(source: &mut dyn Read) -> Result<Trace, Error> {
    let mut text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
    let mut head = Vec::new();
    text.by_ref().take(limits::ROW_BYTES as u64).read_to_end(&mut head)?;
    let header = Header::find(&head)
        .map_err(|error| ForeignKind::of(&head).map_or(error, Error::Foreign))?;
    // The header's own line end is read again, since a line feed may follow a carriage return.
    let line_end = usize::from(matches!(head[header.end - 1], b'\r' | b'\n'));
    let mut rows = BufReader::with_capacity(1 << 16, head[header.end - line_end..].chain(text));

    let mut record = Records::new(header.separator, header.line - 1);
    let (mut builder, mut lines) = (TraceBuilder::default(), Vec::new());
    while record.advance(&mut rows)? {
        if record.field(header.op).eq_ignore_ascii_case(b"version") {
            let found = number::parse("id", record.field(header.id));
            Error::check_version(found.map_err(|problem| record.error(problem))?, VERSION)?;
            continue;
        }
        add_row(&mut builder, &header, &record).map_err(|problem| record.error(problem))?;
        lines.resize(builder.events(), record.line());
    }
    Ok(Trace { lines, ..builder.finish() })
}

fn add_row(trace: &mut TraceBuilder, header: &Header, row: &Records) -> Result<(), RowProblem> {
    let is_empty_from = |first| (first..row.len()).all(|column| row.field(column).is_empty());
    let op = row.field(header.op);
    let is = |name: &str| op.eq_ignore_ascii_case(name.as_bytes());
    let id = || number::parse("id", row.field(header.id));
    let stream_field = header.stream.map(|column| row.field(column));
    let stream = || stream_field.map_or(Ok(0), |field| number::parse("stream", field));

    let is_known = is("alloc") || is("free") || is("use") || is("sync") || is("step");
    if !is_known {
        let is_note = is_empty_from(0) || row.field(0).starts_with(b"#");
        return match op {
            _ if is_note => Ok(()),
            [] => Err(RowProblem::MissingField("op")),
            _ => Err(RowProblem::UnknownOp(excerpt(op))),
        };
    }
    if !is_empty_from(header.width) {
        return Err(RowProblem::ExtraFields);
    }
    if is("alloc") {
        trace.alloc(id()?, number::parse("bytes", row.field(header.bytes))?, stream()?)
    } else if is("free") {
        let id = id()?;
        if stream_field.is_some_and(|field| !field.is_empty()) {
            let named = stream()?;
            if trace.stream_of(id).is_some_and(|own| own != named) {
                return Err(RowProblem::OtherStream(id));
            }
        }
        trace.free(id)
    } else if is("use") {
        trace.use_on(id()?, stream()?)
    } else if is("sync") {
        trace.sync(stream()?)
    } else {
        trace.step();
        Ok(())
    }
}
