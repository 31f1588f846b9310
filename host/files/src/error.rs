use crate::snapshot::{HOW_TO_RECORD, PickleProblem};
use crate::{ForeignKind, limits, trace::RowProblem};
use std::io;

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Reading or decompressing failed.
    #[error(transparent)]
    Io(io::Error),
    /// The file is larger than [`MAX_FILE_BYTES`](crate::MAX_FILE_BYTES).
    #[error("the file holds {} GiB or more, which is past the limit", (limits::MAX_FILE_BYTES + 1) >> 30)]
    TooLarge,
    /// The file has no content.
    #[error("the file is empty")]
    Empty,
    /// The file is neither a trace nor a snapshot.
    #[error(
        "line 1: this is neither a trace, which starts with the header `op,id,bytes,stream`, nor \
         a PyTorch memory snapshot, which is a pickle of protocol 2 to 5; either may be gzipped"
    )]
    Unrecognised,
    /// A later release wrote the file, in a format that this one does not know.
    #[error(
        "the file's format is version {found}, and this release reads up to version {newest}; \
         upgrade pagequilt"
    )]
    #[non_exhaustive]
    NewerVersion {
        /// The file's version.
        found: u64,
        /// The last version that this release reads.
        newest: u64,
    },
    /// A row of a trace is wrong or ambiguous.
    #[error("line {line}: {problem}")]
    #[non_exhaustive]
    Row {
        /// Counted from 1.
        line: u32,
        /// What is wrong there.
        problem: RowProblem,
    },
    /// A pickle is damaged, past a limit, or holds more than plain data.
    #[error("byte {offset}: {problem}")]
    #[non_exhaustive]
    Pickle {
        /// Where the faulty instruction starts, after decompression.
        offset: u64,
        /// What is wrong there.
        problem: PickleProblem,
    },
    /// A pickle does not have the shape of a memory snapshot.
    #[error("not a PyTorch memory snapshot: {place} should be {expected}")]
    #[non_exhaustive]
    Shape {
        /// The path to the value, such as `segments[3].address`.
        place: String,
        /// What a snapshot has there.
        expected: &'static str,
    },
    /// Shared references would make a snapshot far larger than its file.
    #[error("the pickle repeats the same containers too often to be a memory snapshot")]
    Repetitive,
    /// A snapshot's history cannot be a trace.
    #[error("the history of device {device}: {problem}")]
    #[non_exhaustive]
    History {
        /// The device's number in the snapshot.
        device: usize,
        /// What is wrong with it.
        problem: RowProblem,
    },
    /// The file is of a known kind, which is neither a trace nor a snapshot.
    #[error("this is {0}.\n{HOW_TO_RECORD}")]
    Foreign(ForeignKind),
    /// A small gzipped pickle would fill far more memory than any snapshot of its size.
    #[error(
        "the pickle unpacks to more values than the limit allows, which is {} MiB of memory and \
         {} KiB for each byte of the file; if it is a real snapshot, gunzip it first",
        limits::PICKLE_MEMORY >> 20,
        limits::PICKLE_MEMORY_A_BYTE >> 10
    )]
    Inflated,
}

impl Error {
    pub(crate) fn check_version(found: u64, newest: u64) -> Result<(), Self> {
        if found > newest { Err(Self::NewerVersion { found, newest }) } else { Ok(()) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::FileTooLarge { Self::TooLarge } else { Self::Io(error) }
    }
}

/// The start of a file's text, safe to print on a terminal.
pub(crate) fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut characters = text.chars();
    let start: String = characters.by_ref().take(40).flat_map(char::escape_debug).collect();
    if characters.next().is_some() { start + "…" } else { start }
}
