//! Opening files, and telling the formats apart by their first bytes.

use crate::snapshot::{self, Allowance};
use crate::{Error, Snapshot, Trace, limits, trace};
use flate2::read::MultiGzDecoder;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const PICKLE_MAGIC: &[u8] = &[0x80];

/// What a file turned out to hold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// A CSV trace.
    Trace(Trace),
    /// A PyTorch memory snapshot.
    Snapshot(Snapshot),
}

/// Reads the trace or snapshot at `path`, as [`read`] does.
///
/// ```no_run
/// use pagequilt_files::Input;
///
/// if let Input::Snapshot(snapshot) = pagequilt_files::open("snapshot.pickle")? {
///     snapshot.job(snapshot.busiest_device())?.trace.save("job.csv.gz")?;
/// }
/// # Ok::<(), pagequilt_files::Error>(())
/// ```
pub fn open(path: impl AsRef<Path>) -> Result<Input, Error> {
    let source = File::open(path)?;
    if source.metadata()?.len() > limits::MAX_FILE_BYTES {
        return Err(Error::TooLarge);
    }
    read(source)
}

/// Reads a trace or a snapshot, plain or gzipped. The content decides which it is.
///
/// It buffers `source` itself. The [crate's page](crate) has an example.
pub fn read(source: impl Read) -> Result<Input, Error> {
    let count = Cell::new(0);
    let allowance = || limits::PICKLE_MEMORY + limits::PICKLE_MEMORY_A_BYTE * count.get();
    let read = |source: &mut dyn Read| read_plain(source, limits::MAX_FILE_BYTES, &allowance);
    match starts_with(Counted { source, count: &count, limit: u64::MAX }, GZIP_MAGIC)? {
        (true, source) => read(&mut MultiGzDecoder::new(source)).map_err(name_cut),
        (false, mut source) => read(&mut source),
    }
}

/// The decoder's own words for a file that ends early name neither gzip nor the likely cause.
fn name_cut(error: Error) -> Error {
    match error {
        Error::Io(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
            let why = "the gzip stream is cut short; was the file still being written?";
            Error::Io(io::Error::new(cause.kind(), why))
        }
        other => other,
    }
}

fn read_plain(source: &mut dyn Read, limit: u64, allowance: Allowance) -> Result<Input, Error> {
    match starts_with(Counted { source, count: &Cell::new(0), limit }, PICKLE_MAGIC)? {
        (true, mut source) => snapshot::read(&mut source, allowance).map(Input::Snapshot),
        (false, mut source) => trace::read(&mut source).map(Input::Trace),
    }
}

/// Looks at the first bytes, and puts them back.
fn starts_with<R: Read>(mut source: R, magic: &[u8]) -> io::Result<(bool, impl Read + use<R>)> {
    let mut head = Vec::new();
    source.by_ref().take(magic.len() as u64).read_to_end(&mut head)?;
    Ok((head == magic, Cursor::new(head).chain(source)))
}

/// Counts bytes. It fails past a limit, where `Read::take` would pass a cut file off as a whole one.
struct Counted<'a, R> {
    source: R,
    count: &'a Cell<u64>,
    limit: u64,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.count.set(self.count.get() + count as u64);
        if self.count.get() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_past_the_limit_is_refused_rather_than_cut() {
        let text = b"op,id,bytes\nalloc,1,2\n";
        let size = text.len() as u64;
        assert!(read_plain(&mut &text[..], size, &|| 0).is_ok());
        assert!(matches!(read_plain(&mut &text[..], size - 1, &|| 0), Err(Error::TooLarge)));
    }

    #[test]
    fn every_way_for_a_pickle_to_fill_memory_meets_the_allowance() {
        let long_text = [&b"\x8c\xff"[..], &[b'x'; 255], b"0"].concat();
        let pieces: [(&str, &[u8]); 8] = [
            ("lists", b"]a"),
            ("dicts", b"}a"),
            ("numbers", b"K\x05a"),
            ("items", b"Na"),
            ("the stack", b"N"),
            ("the memo", b"\x94"),
            ("lists that grow", b"]NaNa0"),
            ("text", &long_text),
        ];
        for (what, piece) in pieces {
            let pickle = [b"\x80\x04]", &piece.repeat(400_000 / piece.len())[..]].concat();
            let result = read_plain(&mut &pickle[..], u64::MAX, &|| 1 << 17);
            assert!(matches!(result, Err(Error::Inflated)), "{what}: {result:?}");
        }
    }

    #[test]
    fn what_is_made_of_a_pickles_values_counts_too() {
        let segment = b"}(\x8c\x07addressK\x01\x8c\x0atotal_sizeK\x01\x8c\x06blocks]u";
        let pickle = [b"\x80\x04](", &segment[..], &b"2".repeat(10_000), b"e."].concat();
        let read = |bytes| read_plain(&mut &pickle[..], u64::MAX, &move || bytes);
        assert!(matches!(read(1 << 17), Err(Error::Inflated)) && read(1 << 21).is_ok());
    }
}
