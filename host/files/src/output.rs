//! Saving files.

use atomic_write_file::AtomicWriteFile;
use flate2::{Compression, write::GzEncoder};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Lets `write` fill a new file, which takes the place of the one at `path` only once it is whole.
///
/// If writing fails or the process is killed, the earlier file stays as it was. Links are followed,
/// and a pipe or a device is simply written to.
pub fn replace(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    // Opening also refuses a read-only file and a circle of links, which renaming would not.
    match File::options().write(true).open(path) {
        Ok(mut stream) if !stream.metadata()?.is_file() => return write(&mut stream),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut file = AtomicWriteFile::open(behind_links(path))?;
    write(&mut file)?;
    file.commit()
}

/// Unlike `fs::canonicalize`, this works where the last link's target does not exist yet.
fn behind_links(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    while let Ok(target) = fs::read_link(&path) {
        path.set_file_name(target);
    }
    path
}

/// As [`replace`], but gzipped if the file's name ends in `.gz`.
pub(crate) fn save(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    if !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")) {
        return replace(path, write);
    }
    replace(path, |file| {
        let mut encoder = GzEncoder::new(file, Compression::fast());
        write(&mut encoder)?;
        encoder.finish().map(drop)
    })
}
