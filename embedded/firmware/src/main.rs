//! The program for a Cortex-M4: the main loop and a timer's handler share one allocator. It reports
//! through semihosting, so run it under a debugger or QEMU.
#![no_std]
#![no_main]

use core::cell::Cell;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use cortex_m::peripheral::syst::SystClkSource;
use cortex_m_rt::{entry, exception};
use cortex_m_semihosting::{debug, hprintln};
use critical_section::Mutex;
use pagequilt::{Allocator, StreamId};
use pagequilt_firmware::{Board, FOOTPRINT, is_sound, process_frames, start};
use panic_semihosting as _;

const TICKS: u32 = 50;
const CYCLES_A_TICK: u32 = 100_000;

type Job = (&'static Allocator<Board>, StreamId);

static TIMER_JOB: Mutex<Cell<Option<Job>>> = Mutex::new(Cell::new(None));
static TICKS_SEEN: AtomicU32 = AtomicU32::new(0);

#[exception]
fn SysTick() {
    if let Some((allocator, stream)) = critical_section::with(|cs| TIMER_JOB.borrow(cs).get()) {
        process_frames(allocator, stream, 2).unwrap();
        TICKS_SEEN.fetch_add(1, Relaxed);
    }
}

#[entry]
fn main() -> ! {
    let allocator = start().unwrap();
    let [stream, timer_stream] = [(); 2].map(|()| allocator.create_stream().unwrap());
    critical_section::with(|cs| TIMER_JOB.borrow(cs).set(Some((allocator, timer_stream))));

    let mut timer = cortex_m::Peripherals::take().unwrap().SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(CYCLES_A_TICK);
    timer.enable_interrupt();
    timer.enable_counter();
    while TICKS_SEEN.load(Relaxed) < TICKS {
        process_frames(allocator, stream, 100).unwrap();
    }
    critical_section::with(|cs| TIMER_JOB.borrow(cs).set(None));

    assert!(is_sound(allocator, stream).unwrap());
    let blocks = allocator.stats().allocation.all.freed;
    hprintln!("{} blocks kept their contents; the allocator takes {} bytes", blocks, FOOTPRINT);
    debug::exit(debug::EXIT_SUCCESS);
    loop {
        cortex_m::asm::wfi();
    }
}
