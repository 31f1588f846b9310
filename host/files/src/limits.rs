//! What the readers refuse to go past.

/// The largest file that is read, after decompression.
// Offsets and line numbers therefore fit in 32 bits.
pub const MAX_FILE_BYTES: u64 = u32::MAX as u64;
/// The longest row of a trace, and how far into the file its header may end.
pub(crate) const ROW_BYTES: usize = 64 << 10;
/// The most columns in a trace.
pub(crate) const COLUMNS: usize = 1024;
/// The most streams in a trace.
pub(crate) const STREAMS: usize = 4096;
/// How deeply a pickle's containers may nest. A snapshot needs seven levels.
pub(crate) const NESTING: usize = 100;
/// The most numbers, strings and containers in a pickle.
pub(crate) const VALUES: usize = 1 << 29;
/// The most values that may wait on a pickle's stack for their container.
pub(crate) const STACK: usize = 1 << 26;
/// The memory that reading any pickle may take.
pub(crate) const PICKLE_MEMORY: u64 = 256 << 20;
/// What it may take on top, for each byte of the file before decompression. The most repetitive
/// history that an allocator can record needs about three quarters of this.
pub(crate) const PICKLE_MEMORY_A_BYTE: u64 = 2048;
