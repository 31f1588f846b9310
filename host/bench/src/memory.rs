//! One pass of a workload on the mock.

use crate::Result;
use crate::workloads::Workload;
use pagequilt_files::trace::Event;
use pagequilt_runtime::hal::Device as _;
use pagequilt_runtime::mock::{Call, Lag, MockDevice, Profile};
use pagequilt_runtime::{Allocator, Block, Config};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// What a pass took.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Peak reserved bytes, by the device's books, over peak requested bytes.
    pub ratio: f64,
    /// Page moves a step, in the second half of the steps.
    pub late_moves: f64,
    /// Creates, maps, unmaps and releases a step, in the second half of the steps.
    pub late_calls: f64,
    /// Pages mapped in all.
    pub maps: u64,
    /// Pages unmapped in all.
    pub unmaps: u64,
    /// Requests that needed more than the cache.
    pub misses: u64,
    /// A hash of every block's address, every range that was mapped or unmapped, and every driver
    /// call, in order. A change to the core that alters no behaviour leaves it as it is.
    pub record: u64,
}

/// Runs a workload. With [`Lag::Manual`], streams finish only where somebody waits.
pub fn measure(workload: &Workload, config: &Config, lag: Lag) -> Result<Footprint> {
    let device = MockDevice::builder(Profile::Cuda).total_bytes(1 << 38).lag(lag).build();
    let allocator = Allocator::builder().config(config.clone()).build(device.clone())?;
    let record = Arc::new(Mutex::new(DefaultHasher::new()));
    let calls = record.clone();
    device.set_hook(move |call| _ = calls.lock().map(|mut record| call.hash(&mut *record)));
    allocator.record_history(true);
    let mut history = Vec::new();
    let streams: Vec<_> = (0..workload.streams)
        .map(|_| allocator.create_stream())
        .collect::<std::result::Result<_, _>>()?;
    let mut blocks: Vec<Option<Block>> = (0..workload.slots).map(|_| None).collect();
    let slow_calls = [Call::CreatePage, Call::Map, Call::Unmap, Call::ReleasePage];
    let counts = || {
        (allocator.stats().page_moves, slow_calls.map(|it| device.calls(it)).iter().sum::<u64>())
    };
    let mut at_steps = vec![counts()];
    let handles: Vec<_> = streams
        .iter()
        .map(|&id| allocator.stream_handle(id))
        .collect::<std::result::Result<_, _>>()?;
    let probe = device.probe().ok_or("the mock has a probe")?;
    let keep_busy = |stream: u16| match device.queued(handles[stream as usize]) {
        0 if lag == Lag::Manual => probe.delay(handles[stream as usize], Duration::ZERO),
        _ => Ok(()),
    };
    for &event in &workload.events {
        match event {
            Event::Alloc { slot, bytes, stream } => {
                blocks[slot as usize] = Some(allocator.allocate(bytes, streams[stream as usize])?);
                keep_busy(stream)?;
            }
            Event::Free { slot } => {
                allocator.free(blocks[slot as usize].take().ok_or("no block")?)?
            }
            Event::Use { slot, stream } => {
                let block = blocks[slot as usize].as_ref().ok_or("no block")?;
                allocator.record_stream(block, streams[stream as usize])?;
                keep_busy(stream)?;
            }
            Event::Sync { stream } => {
                device.streams().synchronize_stream(handles[stream as usize])?;
            }
            Event::Step => {
                device.streams().synchronize_device()?;
                at_steps.push(counts());
            }
            other => return Err(format!("cannot replay {other:?}").into()),
        }
        if matches!(event, Event::Step) {
            allocator.drain_history(&mut history);
        }
    }
    allocator.check()?;
    allocator.drain_history(&mut history);
    let mut record = record.lock().map_err(|_| "the hook panicked")?.clone();
    history.iter().for_each(|event| (event.kind, event.address, event.size).hash(&mut record));
    let steps = at_steps.len() - 1;
    let (from, to) = (at_steps[steps / 2], at_steps[steps]);
    let a_step = |count: u64| count as f64 / (steps - steps / 2).max(1) as f64;
    Ok(Footprint {
        ratio: device.peak_reserved_bytes() as f64 / workload.peak_bytes() as f64,
        late_moves: a_step(to.0 - from.0),
        late_calls: a_step(to.1 - from.1),
        maps: device.calls(Call::Map),
        unmaps: device.calls(Call::Unmap),
        misses: allocator.stats().misses,
        record: record.finish(),
    })
}
