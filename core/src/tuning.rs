//! Every number that trades memory against time, with its reason. None is needed for a right
//! result. The sizes of pages are settings, and a data structure keeps its own dimensions.
//! docs/architecture.md says how to judge a change.

use crate::{KIB, MIB};

// Zones.

/// The most zones that a pool's requests are spread over: tiny, small, medium and large; and the
/// zones on giant pages, which no job under the last size has.
pub(crate) const ZONES: u64 = 4;
pub(crate) const GIANT_ZONES: u64 = 2;
pub(crate) const GIANT_JOB: u64 = 8 << 30;

/// The largest tiny request. Left among small ones, these keep nearly every page in tiny_survivors.
pub(crate) const TINY_MAX: u64 = 64 * KIB;

/// The largest small request. It is PyTorch's, whose statistics are split at this size.
pub(crate) const SMALL_MAX: u64 = MIB;

/// In a young pool, only blocks up to this size wait unmerged for a request of their size. While
/// larger ones wait, hits cut into idle pages, and each of those is a percent of such a job.
pub(crate) const YOUNG_POOL_QUICK_MAX: u64 = KIB;

/// A medium request is up to this many large pages. They are kept apart once a job has grown by the
/// second number of pages with no larger one, as churn_medium does. Growth by larger ones undoes the
/// third number of times as much; those of pins only reuse memory, and undo nothing.
pub(crate) const MEDIUM_IN_PAGES: u64 = 2;
pub(crate) const MEDIUM_RUN_IN_PAGES: u64 = 20;
pub(crate) const LARGE_OUTWEIGHS: u64 = 16;

/// Changing a pool's pages is cheap while its peak is under this many large ones. If they strand
/// the next share of the peak by then, as in vit_train, only larger blocks than that go on them.
pub(crate) const EARLY_IN_PAGES: u64 = 128;
pub(crate) const STRANDED_EARLY: f64 = 0.02;

/// Later, this share keeps only medium blocks apart, as in regrown. llama_varlen passes through 5%.
pub(crate) const STRANDED_LATE: f64 = 0.08;

/// A large page for each block, as a share of the peak. Above the first, blocks are few pages each,
/// and early stranding will last. Below the second, as in llm_decode, they are mostly giants, which
/// strand much at one moment and nothing at the next, and would be slow to move on small pages.
pub(crate) const CROWDED: f64 = 0.8;
pub(crate) const SPARSE: f64 = 0.33;

/// A giant page is this many large ones. A job goes on them if one for each block, counting at least
/// the next number of blocks, is within the last share of its peak. graph_net strands a fifth of that.
pub(crate) const GIANT_IN_PAGES: u64 = 4;
pub(crate) const FEWEST_GIANTS: u64 = 20;
pub(crate) const GIANT: f64 = 0.1;

/// Outside the default pool, a giant page also serves a block of at least this many, in a job of at
/// least the second number, while its pool has under the third number free. Such blocks lie end to
/// end, and strand one page in all. Weights that load through temporaries would strand one each.
pub(crate) const HUGE_IN_PAGES: u64 = 10;
pub(crate) const HUGE_JOB_IN_PAGES: u64 = 100;
pub(crate) const HUGE_FREE_PAGES: u64 = 2;

// The budget.

/// A job whose steps need idle pages of both sizes may hold this multiple of the peak to keep them.
pub(crate) const SETTLING_BOUND: f64 = 1.03;

/// A job whose steps repeat may hold this multiple of the peak to stop moving pages, as
/// vit_b16 does. It is known by a miss that equals one of the next number before it.
pub(crate) const RECURRING_BOUND: f64 = 1.018;
pub(crate) const MISSES_REMEMBERED: usize = 8;

/// Streams keep their own caches while the slack would hold the whole job this many times more.
pub(crate) const ROOMY_IN_JOBS: u64 = 2;

/// Old addresses may reach this multiple of the peak in use. They pile up behind a stream that
/// stands still; a job that only lags stays under six.
pub(crate) const STALE_BOUND: u64 = 8;

/// Before it grows, a miss turns to the whole device once one part in this many of the peak waits
/// for streams that cannot be fenced.
pub(crate) const OUT_OF_REACH_DIVISOR: u64 = 8;
/// Every miss looks at each such stream, so this many are worth a fence behind the whole device too.
pub(crate) const OUT_OF_REACH_STREAMS: usize = 64;

// Streams.

/// Streams compete if one grows more than one part in this many past the peak, while others have
/// as much idle but unfinished, as in prefetch_overlap.
pub(crate) const UNFINISHED_DIVISOR: u64 = 8;

/// A stream with less idle than the request, and than one part in this many of the peak, is not
/// hoarding.
pub(crate) const WORTH_MOVING_DIVISOR: u64 = 32;

/// Streams have stopped competing after this many misses in a row at which no other was behind.
pub(crate) const CALM_MISSES: u32 = 256;

/// After a miss, this many changes of stream each fence the device: several rounds of
/// serve_streams. A job that has stopped missing then pays nothing.
pub(crate) const TURNS_WATCHED: u32 = 32;

// How far a search looks. Real jobs have fewer blocks than these, which bound the worst case.

/// Holes, and free blocks of a list, at which a window is tried, largest first.
pub(crate) const HOLES_TRIED: usize = 256;
pub(crate) const FREE_TRIED: usize = 32;

/// Free blocks of a list that are looked at for a donor that ends at a hole.
pub(crate) const EDGES_TRIED: usize = 128;

/// Free blocks of a list that are tried for an aligned request, which the first may not suit.
pub(crate) const FITS_TRIED: usize = 8;

/// Blocks that wait to go back to the driver's pool, which their stream looks at for one to reuse.
pub(crate) const RETURNS_TRIED: usize = 256;

/// Donors that the policy names at once. After a full batch, it is asked for another.
pub(crate) const DONORS_PER_BATCH: usize = 64;

/// Enough of a list's blocks to tell roughly how much it holds.
pub(crate) const BLOCKS_COUNTED: usize = 512;

// Long jobs under the fast lock.

/// The blocks of one hold. Each may cost several cache misses, or a page fault.
pub(crate) const STEP: u32 = 64;
/// A job of up to this many steps is done in one hold, as nearly all of a real program's are.
pub(crate) const STEPS_AT_ONCE: u32 = 8;
/// A scan of the table in order reads this many slots in the time of one block of a chain.
pub(crate) const SLOTS_PER_BLOCK: u32 = 32;
/// After this many setbacks from other threads' hits, a job stops making way for them.
pub(crate) const MOST_SETBACKS: u32 = 16;

// Addresses.

/// A region of the default pool is this large until the pool outgrows it, whatever the device.
pub(crate) const FIRST_REGION: u64 = 128 << 30;

/// An importer mirrors a shareable region whole, so one has only this many pages.
pub(crate) const SHAREABLE_REGION_PAGES: u64 = 32;

/// A process has 128 TiB of addresses, for up to eight devices and thousands of pools. A private
/// pool's region takes one part in `ADDRESS_DIVISOR` of what is left of this much.
pub(crate) const PRIVATE_ADDRESSES: u64 = 8 << 40;
pub(crate) const ADDRESS_DIVISOR: u64 = 32;

/// It is never less than this multiple of the pool, nor than this size, so regions stay few.
pub(crate) const REGION_IN_POOLS: u64 = 4;
pub(crate) const SMALLEST_REGION: u64 = 256 * MIB;

/// Cached mappings may be this multiple of the pages, while one part in the next of their table
/// is in use.
pub(crate) const CACHED_MAPPINGS_PER_PAGE: u64 = 2;
pub(crate) const CACHED_MAPPINGS_DIVISOR: u32 = 4;

// Plain segments.

/// Past this multiple of the peak in use, idle segments go before another is taken.
pub(crate) const SEGMENT_BOUND: f64 = 1.25;

/// The driver's free is too slow to repeat each step, so that bound rises by one byte for this
/// many released.
pub(crate) const BOUND_RISE: u64 = 16;

/// If the total still passes this multiple, as in offload_train, requests over the next size get
/// segments of their own. Apart from the start, they would cost half of the other traces memory.
pub(crate) const SEGMENTS_PINNED: f64 = 1.4;
pub(crate) const GIANT_SEGMENT: u64 = 128 * MIB;

/// As in PyTorch, segments are multiples of this, and requests below the next size share one.
pub(crate) const SEGMENT_STEP: u64 = 2 * MIB;
pub(crate) const SHARED_SEGMENT_MAX: u64 = 10 * MIB;

/// A block that is never split serves a request that leaves up to one part in this many unused.
pub(crate) const UNSPLIT_WASTE_DIVISOR: u64 = 8;

// At the limit.

/// Other threads can take what a wait has freed, so the waits are repeated this often.
pub(crate) const MOST_ROUNDS: u32 = 64;

/// A hook that claims success this many times in a row, and frees nothing, is given up on.
pub(crate) const MOST_FRUITLESS_HOOK_CALLS: u32 = 1024;

/// Set-access can go on refusing however little is created, so a miss stops after this many.
pub(crate) const MOST_REFUSALS: u8 = 3;

// Spilling.

/// Creating a host page takes five times as long as mapping it, so idle ones stay this long after a
/// spill.
pub(crate) const HOST_PAGES_KEPT: core::time::Duration = core::time::Duration::from_secs(60);

/// Idle host pages of one size make way for another only past this multiple of the most that was
/// spilled at once.
pub(crate) const HOST_BOUND: f64 = 1.25;

/// After a spill, a block starts a new run of live ones only where this many pages stay free behind
/// it, and the next number of a list's blocks are tried. With 8 or 128, llama_varlen strands more.
pub(crate) const LONG_RUN_IN_PAGES: u64 = 32;
pub(crate) const PACKED_FITS_TRIED: usize = 256;

// Pausing, and guard mode.

/// The limit may be in the way of one try to resume, and a full device of the next.
pub(crate) const REFILLS: u32 = 3;

/// Mapping a page takes a third as long as copying it, so a pause overlaps the two in this many
/// chunks. One of fewer pages than the next number is not worth its fence.
pub(crate) const MOST_CHUNKS: usize = 16;
pub(crate) const LEAST_CHUNK_PAGES: u64 = 4;

/// How far a canary reaches on each side. Every free reads it back.
pub(crate) const CANARY_BYTES: u64 = 4096;

/// How many freed blocks keep their addresses unmapped.
pub(crate) const QUARANTINED_REGIONS: usize = 1024;
