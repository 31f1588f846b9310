//! Naming the files that are mistaken for a trace or a snapshot.

/// A kind of file that is not read. It prints as a description for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ForeignKind {
    /// What `torch.profiler` exports.
    #[error("a profiler trace (Chrome's JSON format), which lacks the allocator's own history")]
    ProfilerTrace,
    /// A snapshot that went through `json.dump` or `print`.
    #[error("a memory snapshot saved as JSON or printed as text, and only the pickle is read")]
    SnapshotAsText,
    /// Any other JSON.
    #[error("a JSON file")]
    Json,
    /// The page that PyTorch's memory viewer makes of a snapshot.
    #[error("an HTML page of PyTorch's memory viewer, not the pickle that it was made from")]
    ViewerPage,
    /// Any other web page or drawing.
    #[error("an HTML, SVG or XML page; if it was downloaded, get the raw file instead")]
    Markup,
    /// The table of `torch.cuda.memory_summary`.
    #[error("the table of torch.cuda.memory_summary(), which has totals and no history")]
    MemorySummary,
    /// A pickle of protocol 0 or 1.
    #[error("a pickle of protocol 0 or 1, and only protocols 2 to 5 are read")]
    OldPickle,
    /// What Git leaves in place of a large file that was not fetched.
    #[error("a Git LFS pointer; `git lfs pull` fetches the file itself")]
    LfsPointer,
    /// A zip archive.
    #[error("a zip archive, as torch.save and spreadsheets write; unpack it, or export CSV")]
    Zip,
    /// Another archive or compressed stream, with its format's name.
    #[error("packed with {0}; unpack it first")]
    Packed(&'static str),
}

const PACKED: [(&str, usize, &[u8]); 6] = [
    ("gzip twice", 0, b"\x1f\x8b"),
    ("xz", 0, b"\xfd7zXZ\0"),
    ("zstd", 0, b"\x28\xb5\x2f\xfd"),
    ("bzip2", 4, b"1AY&SY"),
    ("7-Zip", 0, b"7z\xbc\xaf"),
    ("tar", 257, b"ustar"),
];
const PROFILER_KEYS: [&str; 4] = ["traceEvents", "schemaVersion", "deviceProperties", "ph"];
const SNAPSHOT_KEYS: [&str; 4] = ["segments", "device_traces", "allocator_settings", "total_size"];

impl ForeignKind {
    /// Judges by the start of a file that has no trace's header.
    pub(crate) fn of(head: &[u8]) -> Option<Self> {
        let has_at = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
        if let Some((format, ..)) = PACKED.into_iter().find(|&(_, at, magic)| has_at(at, magic)) {
            return Some(Self::Packed(format));
        }
        let text = String::from_utf8_lossy(head);
        let text = text.trim_start();
        let starts = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
        Some(match text.as_bytes().first()? {
            b'{' | b'[' => return Self::of_nested(text),
            b'<' if text.contains("local_files") || text.contains("MemoryViz") => Self::ViewerPage,
            b'<' if text.contains("</") || starts(&["<!", "<?"]) => Self::Markup,
            _ if starts(&["PK\x03\x04"]) => Self::Zip,
            _ if starts(&["(dp0\n", "(lp0\n", "}q\0", "]q\0"]) => Self::OldPickle,
            _ if starts(&["version https://git-lfs"]) => Self::LfsPointer,
            _ if text.contains("PyTorch CUDA memory summary") => Self::MemorySummary,
            _ => return None,
        })
    }

    /// For text that starts with a bracket, as JSON and Python's dicts do, but a title may too.
    fn of_nested(text: &str) -> Option<Self> {
        let has = |key: &&str| ['"', '\''].iter().any(|q| text.contains(&format!("{q}{key}{q}:")));
        if PROFILER_KEYS.iter().any(has) {
            Some(Self::ProfilerTrace)
        } else if SNAPSHOT_KEYS.iter().any(has) {
            Some(Self::SnapshotAsText)
        } else {
            text[1..].trim_start().starts_with(['"', '{', '[', '}', ']']).then_some(Self::Json)
        }
    }
}
