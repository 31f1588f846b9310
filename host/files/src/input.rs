//! Opening and saving files, and telling the formats apart by their first bytes.

use crate::{Error, Snapshot, Trace, limits, snapshot, trace};
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const PICKLE_MAGIC: &[u8] = &[0x80];

/// What a file turned out to hold.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A CSV trace.
    Trace(Trace),
    /// A PyTorch memory snapshot.
    Snapshot(Snapshot),
}

/// Reads the trace or snapshot at `path`, as [`read`] does.
pub fn open(path: impl AsRef<Path>) -> Result<Input, Error> {
    open_with_progress(path, |_| {})
}

/// [`open`], for a long file: `progress` hears the size of each piece of it that is read.
pub fn open_with_progress(
    path: impl AsRef<Path>,
    progress: impl FnMut(usize),
) -> Result<Input, Error> {
    let source = File::open(path)?;
    if source.metadata()?.len() > limits::FILE_BYTES {
        return Err(Error::TooLarge);
    }
    read(Watched { source, progress })
}

/// Reads a trace or a snapshot, plain or gzipped. The content decides which it is.
pub fn read(source: impl Read) -> Result<Input, Error> {
    match starts_with(source, GZIP_MAGIC)? {
        (true, source) => read_plain(&mut MultiGzDecoder::new(source), limits::FILE_BYTES),
        (false, mut source) => read_plain(&mut source, limits::FILE_BYTES),
    }
}

fn read_plain(source: &mut dyn Read, limit: u64) -> Result<Input, Error> {
    match starts_with(Capped { source, left: limit }, PICKLE_MAGIC)? {
        (true, mut source) => snapshot::read(&mut source).map(Input::Snapshot),
        (false, mut source) => trace::read(&mut source).map(Input::Trace),
    }
}

/// Creates the file at `path` and lets `write` fill it, gzipped if its name ends in `.gz`.
pub fn save(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = File::create(&path)?;
    if path.as_ref().extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")) {
        let mut encoder = GzEncoder::new(file, Compression::fast());
        write(&mut encoder)?;
        encoder.finish().map(drop)
    } else {
        write(&mut file)
    }
}

/// Looks at the first bytes, and puts them back.
fn starts_with<R: Read>(mut source: R, magic: &[u8]) -> io::Result<(bool, impl Read + use<R>)> {
    let mut head = Vec::new();
    source.by_ref().take(magic.len() as u64).read_to_end(&mut head)?;
    Ok((head == magic, Cursor::new(head).chain(source)))
}

struct Watched<F> {
    source: File,
    progress: F,
}

impl<F: FnMut(usize)> Read for Watched<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|&count| (self.progress)(count))
    }
}

/// Fails past a size, where `Read::take` would pass a cut file off as a whole one.
struct Capped<R> {
    source: R,
    left: u64,
}

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.left = self.left.checked_sub(count as u64).ok_or(io::ErrorKind::FileTooLarge)?;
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
        assert!(read_plain(&mut &text[..], size).is_ok());
        assert!(matches!(read_plain(&mut &text[..], size - 1), Err(Error::TooLarge)));
    }
}
