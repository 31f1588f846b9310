//! pagequilt with no operating system and no heap: an accelerator with a fixed arena, `static`
//! tables, and a lock that an interrupt handler can take.
#![no_std]
#![forbid(unsafe_code)]

mod accelerator;

pub use accelerator::Accelerator;

use accelerator::{ARENA_BASE, ARENA_BYTES, Operation};
use core::cell::RefCell;
use critical_section::Mutex;
use pagequilt::config::Backing;
use pagequilt::platform::{Borrowed, Lock};
use pagequilt::{Allocator, Capacity, Config, Platform, Result, StreamId};
use static_cell::{ConstStaticCell, StaticCell};

/// Room for 32 live blocks on two streams.
const CAPACITY: Capacity = Capacity::for_arena(ARENA_BYTES, 32, 2);

/// All the RAM that the allocator keeps, in bytes.
pub const FOOTPRINT: usize = CAPACITY.metadata_bytes() + size_of::<Allocator<Board>>();

/// Masks interrupts while it is held.
pub struct Masking<T>(Mutex<RefCell<T>>);

impl<T> Lock<T> for Masking<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(RefCell::new(value)))
    }

    fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        critical_section::with(|section| self.0.borrow(section).with(action))
    }

    fn try_with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        critical_section::with(|section| self.0.borrow(section).try_with(action))
    }
}

/// What the allocator runs on.
pub struct Board(&'static Accelerator);

impl Platform for Board {
    type Device = Accelerator;
    type Storage = Borrowed<'static>;
    type FastLock<T> = Masking<T>;
    type SlowLock<T> = Masking<T>;

    fn device(&self) -> &Accelerator {
        self.0
    }
}

/// Sets up the one allocator, which threads and interrupt handlers can share.
///
/// # Panics
///
/// If it is called twice.
pub fn start() -> Result<&'static Allocator<Board>> {
    static ACCELERATOR: Accelerator = Accelerator::new();
    static TABLES: ConstStaticCell<[u8; CAPACITY.metadata_bytes()]> =
        ConstStaticCell::new([0; CAPACITY.metadata_bytes()]);
    static ALLOCATOR: StaticCell<Allocator<Board>> = StaticCell::new();

    let mut config = Config::default();
    config.backing = Backing::Arena { base: ARENA_BASE, bytes: ARENA_BYTES };
    config.quantum = 16;
    let tables = Borrowed(TABLES.take());
    Ok(ALLOCATOR.init(Allocator::new(Board(&ACCELERATOR), &config, &CAPACITY, tables)?))
}

/// Passes frames of changing size through three stages, each of which needs its input until its
/// output is written. Blocks are freed while their work is still queued.
pub fn process_frames(allocator: &Allocator<Board>, stream: StreamId, frames: u32) -> Result<()> {
    let accelerator = allocator.device();
    for frame in 0..frames {
        let mut value = frame as u8;
        let mut input = allocator.allocate(1 + u64::from(frame * 97 % 600), stream)?;
        accelerator.submit(Operation::Write, &input, value);
        for _ in 0..3 {
            let output = allocator.allocate(input.size().div_ceil(2), stream)?;
            accelerator.submit(Operation::Write, &output, value.wrapping_add(85));
            accelerator.submit(Operation::Expect, &input, value);
            allocator.free(core::mem::replace(&mut input, output))?;
            value = value.wrapping_add(85);
        }
        accelerator.submit(Operation::Expect, &input, value);
        allocator.free(input)?;
    }
    Ok(())
}

/// Whether every block kept its contents, and the whole arena has come together again.
pub fn is_sound(allocator: &Allocator<Board>, stream: StreamId) -> Result<bool> {
    allocator.synchronize()?;
    allocator.free(allocator.allocate(ARENA_BYTES, stream)?)?;
    Ok(allocator.check().is_ok() && allocator.device().mismatches() == 0)
}
