//! One behaviour of pinned buffers each, on the mock. tests/pinned-calls has the random programs.

use pagequilt_runtime::config::{Backing, Limit};
use pagequilt_runtime::hal::{ErrorKind, Graphs};
use pagequilt_runtime::mock::{Call, Fault, Lag, MockBuilder, MockDevice, Profile};
use pagequilt_runtime::pinned::{PinnedAllocator, RawPinnedAllocator};
use pagequilt_runtime::typed::Stream;
use pagequilt_runtime::{Address, Allocator, Config, Device, Error, Feature, GIB, MIB, OpenError};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const LEN: usize = 4 * MIB as usize;

struct Rig {
    gpu: MockDevice,
    stream: Stream,
    pinned: PinnedAllocator,
}

fn lagging(profile: Profile) -> MockBuilder {
    MockDevice::builder(profile).lag(Lag::Manual)
}

fn stream_on(gpu: &MockDevice) -> Stream {
    let allocator = Allocator::builder().config(Config::default()).build(gpu.clone());
    Stream::new(&Arc::new(allocator.unwrap())).unwrap()
}

impl Rig {
    fn on(gpu: MockDevice, settings: &str) -> Self {
        let pinned = PinnedAllocator::new(&gpu.clone().into(), settings.parse().unwrap()).unwrap();
        Self { stream: stream_on(&gpu), gpu, pinned }
    }

    /// With host pages, and without.
    fn both(settings: &str) -> [Self; 2] {
        [Profile::Cuda, Profile::Hip70].map(|profile| Self::on(lagging(profile).build(), settings))
    }

    /// Drops a buffer whose upload is still queued, and gives its address.
    fn upload_and_drop(&self) -> Address {
        let staging = self.pinned.alloc::<u8>(LEN).unwrap();
        let mut target = self.stream.alloc(LEN).unwrap();
        staging.copy_to(0, &mut target.slice_mut(..).unwrap()).unwrap();
        staging.address()
    }

    fn end(self) {
        drop((self.pinned, self.stream));
        self.gpu.assert_clean();
    }
}

#[test]
fn a_hit_makes_no_driver_call_and_takes_none_of_the_device() {
    for rig in Rig::both("") {
        let first = rig.pinned.alloc::<u8>(LEN).unwrap().address();
        assert_eq!(rig.gpu.books().host_page_bytes > 0, rig.gpu.profile().has_host_pages());
        rig.gpu.reset_calls();
        assert_eq!(rig.pinned.alloc::<u8>(LEN).unwrap().address(), first);
        assert_eq!((rig.gpu.total_calls(), rig.gpu.peak_reserved_bytes()), (0, 0));
        rig.end();
    }
}

#[test]
fn buffers_that_are_reused_whole_count_like_any_others() {
    let rig = Rig::on(lagging(Profile::Cuda).build(), "max_split_size_mb:30");
    // More than the shelf has room for, of more sizes than it has buckets.
    let sizes: Vec<usize> = (0..1500).map(|at| 1 + at % 300 * 7).collect();
    for _ in 0..3 {
        let mut live: Vec<_> = sizes.iter().map(|&len| rig.pinned.alloc(len).unwrap()).collect();
        for (at, buffer) in live.iter_mut().enumerate() {
            buffer.as_mut_slice().unwrap().fill(at);
        }
        for (at, buffer) in live.iter().enumerate() {
            assert!(buffer.as_slice().unwrap().iter().all(|&value| value == at));
        }
    }
    (0..10).for_each(|_| drop(rig.pinned.alloc::<u8>(LEN + 1).unwrap()));
    let (stats, bytes) = (rig.pinned.stats(), size_of::<usize>() * sizes.iter().sum::<usize>());
    assert_eq!((stats.allocation.small.allocated, stats.allocation.large.freed), (4500, 10));
    assert_eq!((stats.allocation.all.current, stats.allocation.all.peak), (0, 1500));
    assert_eq!(stats.requested_bytes.all.peak, bytes as u64);
    assert_eq!(stats.allocated_bytes.large.allocated, 10 * (LEN as u64 + 512));
    (0..10).for_each(|_| drop(rig.pinned.alloc::<u8>(10 * LEN).unwrap()));
    assert_eq!(rig.pinned.stats().oversize_allocations.freed, 10);
    rig.end();
}

#[test]
fn streams_that_have_caught_up_cost_one_query_each() {
    let rig = Rig::on(lagging(Profile::Cuda).build(), "");
    let mut buffers = [(); 20].map(|()| rig.pinned.alloc::<u8>(512).unwrap());
    let mut gates = Vec::new();
    for (at, buffer) in buffers.iter_mut().enumerate() {
        gates.extend((at == 13).then(|| rig.gpu.gate(rig.stream.handle())));
        buffer.record_use(rig.stream.allocator(), rig.stream.id()).unwrap();
    }
    drop(buffers);
    rig.gpu.finish(rig.stream.handle());
    rig.pinned.poll().unwrap();
    assert_eq!(rig.pinned.stats().pending_bytes, 7 * 512);
    gates.into_iter().for_each(|gate| gate.open());
    rig.gpu.finish(rig.stream.handle());
    rig.gpu.reset_calls();
    rig.pinned.poll().unwrap();
    assert_eq!((rig.pinned.stats().pending_bytes, rig.gpu.calls(Call::FencePassed)), (0, 1));
    rig.end();
}

#[test]
fn a_buffer_that_streams_keep_coming_to_does_not_keep_their_fences() {
    let rig = Rig::on(MockDevice::builder(Profile::Cuda).lag(Lag::Idle).build(), "");
    let mut buffer = rig.pinned.alloc::<u8>(1).unwrap();
    for _ in 0..1000 {
        let passing = Stream::new(rig.stream.allocator()).unwrap();
        buffer.record_use(passing.allocator(), passing.id()).unwrap();
    }
    rig.stream.allocator().poll().unwrap();
    assert!(rig.gpu.books().fences < 200);
    drop(buffer);
    rig.end();
}

#[test]
fn a_buffer_is_reused_once_its_own_work_has_ended_and_no_sooner() {
    for rig in Rig::both("large_segment_size_mb:12") {
        let busy = [(); 3].map(|()| rig.upload_and_drop());
        assert!(busy[0] != busy[1] && busy[1] != busy[2] && busy[0] != busy[2]);
        assert_eq!(rig.pinned.stats().pending_bytes, 3 * LEN as u64);
        let later_work = rig.gpu.gate(rig.stream.handle());
        rig.gpu.finish(rig.stream.handle());
        assert!(busy.contains(&rig.pinned.alloc::<u8>(LEN).unwrap().address()));
        assert_eq!(rig.pinned.stats().reserved_bytes.all.peak, 3 * LEN as u64);
        later_work.open();
        rig.end();
    }
}

#[test]
fn the_limit_waits_for_dropped_buffers_but_not_for_live_ones() {
    for rig in Rig::both("limit:8MiB") {
        let stuck = Stream::new(rig.stream.allocator()).unwrap();
        let (gate, mut live) = (rig.gpu.gate(stuck.handle()), rig.pinned.alloc::<u8>(LEN).unwrap());
        live.record_use(stuck.allocator(), stuck.id()).unwrap();
        assert_eq!(rig.upload_and_drop(), rig.upload_and_drop());
        assert!(matches!(rig.pinned.alloc::<u8>(LEN + 1), Err(Error::OutOfMemory(_))));
        assert_eq!(rig.pinned.stats().num_ooms, 1);
        rig.pinned.set_limit(Limit::Bytes(GIB)).unwrap();
        assert_eq!(rig.pinned.alloc::<u8>(LEN + 1).unwrap().len(), LEN + 1);
        gate.open();
        drop((live, stuck));
        rig.end();
    }
}

#[test]
fn a_request_that_cannot_fit_fails_though_busy_buffers_keep_coming() {
    let rig = Arc::new(Rig::on(lagging(Profile::Cuda).build(), "limit:64MiB"));
    let (other, uploads) = (Arc::downgrade(&rig), Arc::new(AtomicU32::new(0)));
    let counted = uploads.clone();
    let upload = |rig: &Rig| {
        let mut buffer = rig.pinned.alloc::<u8>(1).unwrap();
        buffer.record_use(rig.stream.allocator(), rig.stream.id()).unwrap();
    };
    let in_the_way = rig.pinned.alloc::<u8>(LEN).unwrap();
    upload(&rig);
    rig.gpu.set_hook(move |call| {
        if call == Call::WaitOnHost && counted.fetch_add(1, Relaxed) < 1000 {
            upload(&other.upgrade().unwrap());
        }
    });
    assert!(matches!(rig.pinned.alloc::<u8>(16 * LEN), Err(Error::OutOfMemory(_))));
    rig.gpu.clear_hook();
    assert!((2..100).contains(&uploads.load(Relaxed)), "{uploads:?}");
    drop(in_the_way);
    Arc::into_inner(rig).unwrap().end();
}

#[test]
fn a_lower_limit_releases_buffers_whose_work_has_ended() {
    for rig in Rig::both("") {
        rig.upload_and_drop();
        rig.gpu.finish_all();
        rig.pinned.set_limit(Limit::Bytes(0)).unwrap();
        assert_eq!(rig.pinned.stats().reserved_bytes.all.current, 0);
        rig.end();
    }
}

#[test]
fn a_free_that_goes_straight_to_the_core_leaves_no_wrong_size_behind() {
    let raw = RawPinnedAllocator::new(&MockDevice::new(Profile::Cuda).into(), Config::default());
    let raw = raw.unwrap();
    let (core, first) = (raw.allocator(), raw.allocate(3 * MIB).unwrap());
    core.free_address(first).unwrap();
    let shorter = raw.allocate(2 * MIB).unwrap();
    assert_eq!(shorter, first);
    raw.free(shorter).unwrap();
    let longer = raw.allocate(3 * MIB).unwrap();
    assert_eq!(raw.allocator().block_at(longer).unwrap().size(), 3 * MIB);
}

#[test]
fn changing_sizes_hold_little_more_than_their_peak() {
    let rig = Rig::on(MockDevice::new(Profile::Cuda), "");
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), std::collections::VecDeque::new());
    for _ in 0..200 {
        live.truncate(3);
        live.push_front(
            rig.pinned.alloc::<u8>(2f64.powf(20.0 + 10.0 * random.f64()) as _).unwrap(),
        );
    }
    let peak = rig.pinned.stats().requested_bytes.all.peak;
    assert!(peak > GIB && rig.gpu.books().peak_host_page_bytes <= peak + peak / 10);
    drop(live);
    rig.end();
}

#[test]
fn a_download_whose_fence_fails_is_still_waited_for() {
    let rig = Rig::on(lagging(Profile::Cuda).build(), "");
    let (results, mut staging) =
        (rig.stream.upload(&[7u32]).unwrap(), rig.pinned.alloc(1).unwrap());
    rig.gpu.inject(Fault::nth(1).of(Call::RecordFence).with(ErrorKind::Other));
    assert!(matches!(staging.copy_from(0, &results.slice(..).unwrap()), Err(Error::Driver(_))));
    assert_eq!(staging.as_slice().unwrap(), [7]);
    drop((results, staging));
    rig.end();
}

#[test]
fn a_bad_copy_is_refused_and_holds_nothing() {
    let rig = Rig::on(lagging(Profile::Cuda).build(), "");
    let (mut target, staging) = (rig.stream.alloc::<u32>(2).unwrap(), rig.pinned.alloc(2).unwrap());
    let mut copy_from_index = |start| staging.copy_to(start, &mut target.slice_mut(..).unwrap());
    for start in [1, usize::MAX] {
        assert!(matches!(copy_from_index(start), Err(Error::OutOfBounds { .. })));
    }
    rig.gpu.begin_capture(rig.stream.handle()).unwrap();
    assert_eq!(copy_from_index(0), Err(Error::Capturing));
    rig.gpu.release_graph(rig.gpu.end_capture(rig.stream.handle()).unwrap()).unwrap();
    drop((target, staging));
    assert_eq!(rig.pinned.stats().pending_bytes, 0);
    rig.end();
}

#[test]
fn another_gpu_gets_access_with_its_first_copy() {
    for profile in [Profile::Cuda, Profile::Hip70] {
        let gpus = lagging(profile).build_peers(2);
        let (rig, there) = (Rig::on(gpus[0].clone(), ""), stream_on(&gpus[1]));
        let (from, mut to) = (rig.stream.upload(&[1u8, 2]).unwrap(), there.alloc(2).unwrap());
        let mut staging = rig.pinned.alloc(2).unwrap();
        staging.copy_from(0, &from.slice(..).unwrap()).unwrap();
        staging.copy_to(0, &mut to.slice_mut(..).unwrap()).unwrap();
        assert_eq!(to.to_vec().unwrap(), [1, 2]);
        drop((from, to, staging, there));
        rig.end();
        gpus[1].assert_clean();
    }
}

#[test]
fn what_pinned_memory_cannot_be_is_a_named_error() {
    let refusal = |device: Device, backing| {
        let mut config = Config::default();
        config.backing = backing;
        match PinnedAllocator::new(&device, config) {
            Err(OpenError::Allocator(Error::Unsupported(feature))) => feature,
            other => panic!("{other:?}"),
        }
    };
    let (new, old) = (MockDevice::new(Profile::Cuda), MockDevice::new(Profile::Hip70));
    assert_eq!(refusal(old.into(), Backing::Paged), Feature::HostPages);
    let anywhere = Backing::Arena { base: Address(4096), bytes: MIB };
    assert_eq!(refusal(new.clone().into(), anywhere), Feature::HostMemory);
    assert_eq!(refusal(Device::Other(Arc::new(new.clone())), Backing::Auto), Feature::HostMemory);
    assert!(PinnedAllocator::new(&new.into(), "guard:True".parse().unwrap()).is_err());
}
