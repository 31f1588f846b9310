//! What the readers refuse to go past.

/// The largest file, after decompression. Offsets and line numbers therefore fit in 32 bits.
pub const FILE_BYTES: u64 = u32::MAX as u64;
/// The longest row of a trace, and how far into the file its header may end.
pub const ROW_BYTES: usize = 64 << 10;
/// The most columns in a trace.
pub const COLUMNS: usize = 1024;
/// The most streams in a trace.
pub const STREAMS: usize = 4096;
/// How deeply a pickle's containers may nest. A snapshot needs seven levels.
pub const NESTING: usize = 100;
/// The most numbers, strings and containers in a pickle.
pub const VALUES: usize = 1 << 29;
/// The most values that may wait on a pickle's stack for their container.
pub const STACK: usize = 1 << 26;
