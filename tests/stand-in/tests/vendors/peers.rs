//! Two GPUs of one process work together alike on the mock, on CUDA and on HIP.

use crate::with_stand_in;
use pagequilt::hal::{self, Device, DeviceSet, ErrorKind, PageFlags, StreamHandle};
use pagequilt::{Address, MIB};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_hip::HipDevice;
use pagequilt_hal_mock::{Lag, MockDevice, Profile, ViolationKind};

const PAGE: u64 = 2 * MIB;
const WORD: u32 = 0x0707_0707;

type Adopt<'a> = &'a dyn Fn(StreamHandle) -> hal::Result<StreamHandle>;

/// GPU 0, GPU 1, and the way in which GPU 0 adopts a stream of GPU 1.
fn on_every_hal(scenario: fn(&dyn Device, &dyn Device, Adopt<'_>)) {
    with_stand_in("cuda", || {
        let gpus = MockDevice::builder(Profile::Cuda).lag(Lag::Manual).build_peers(2);
        scenario(&gpus[0], &gpus[1], &|stream| gpus[0].adopt_peer_stream(stream));
        let mut harm = gpus.iter().flat_map(MockDevice::verdict);
        assert_eq!(harm.find(|it| !it.refused && it.kind != ViolationKind::Leak), None);

        let [owner, peer] = [0, 1].map(|ordinal| CudaDevice::open(ordinal).unwrap());
        scenario(&owner, &peer, &|stream| owner.adopt_peer_stream(stream));
        let [owner, peer] = [0, 1].map(|ordinal| HipDevice::open(ordinal).unwrap());
        scenario(&owner, &peer, &|stream| owner.adopt_peer_stream(stream));
    });
}

/// A page of the device, to which these GPUs have access.
fn page(device: &dyn Device, access: u64) -> Address {
    let memory = device.virtual_memory().unwrap();
    let at = memory.reserve(PAGE).unwrap();
    memory.map(at, PAGE, memory.create_page(PAGE, PageFlags::empty()).unwrap()).unwrap();
    memory.grant_access(at, PAGE, DeviceSet(access)).unwrap();
    at
}

fn stream(device: &dyn Device) -> StreamHandle {
    device.streams().create_stream().unwrap()
}

#[track_caller]
fn holds_the_word(device: &dyn Device, stream: StreamHandle, at: Address) {
    let mut found = [0; 4];
    device.transfer().unwrap().read(stream, at, &mut found).unwrap();
    assert_eq!(found, WORD.to_le_bytes());
}

#[track_caller]
fn refused<T>(result: hal::Result<T>) {
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::InvalidArgument));
}

#[test]
fn a_peer_copies_a_page_only_while_it_has_access() {
    on_every_hal(|owner, peer, _| {
        let (memory, transfer) = (owner.virtual_memory().unwrap(), peer.transfer().unwrap());
        let (from, to, copier) = (page(owner, 0b01), page(peer, 0b10), stream(peer));
        owner.transfer().unwrap().write(stream(owner), &WORD.to_le_bytes(), from).unwrap();
        refused(transfer.copy(copier, from, to, PAGE));
        memory.grant_access(from, PAGE, DeviceSet::only(1)).unwrap();
        transfer.copy(copier, from, to, PAGE).unwrap();
        holds_the_word(peer, copier, to);
        memory.revoke_access(from, PAGE, DeviceSet::only(1)).unwrap();
        refused(transfer.copy(copier, to, from, PAGE));
        refused(transfer.fill(copier, owner.plain_memory().unwrap().allocate(4).unwrap(), 4, 0));
    });
}

#[test]
fn a_stream_waits_for_another_gpus_fence() {
    on_every_hal(|owner, peer, _| {
        let (at, writer, reader) = (page(owner, 0b11), stream(owner), stream(peer));
        owner.transfer().unwrap().fill(writer, at, PAGE, WORD).unwrap();
        let fence = owner.streams().record_fence(writer).unwrap();
        peer.streams().wait_on_device(reader, fence).unwrap();
        holds_the_word(peer, reader, at);
        refused(peer.streams().fence_passed(fence));
    });
}

#[test]
fn a_fence_is_recorded_on_another_gpus_stream_and_outlives_it() {
    on_every_hal(|owner, peer, adopt| {
        let (at, writer, reader) = (page(owner, 0b11), stream(peer), stream(owner));
        let (streams, adopted) = (owner.streams(), adopt(writer).unwrap());
        peer.transfer().unwrap().fill(writer, at, PAGE, WORD).unwrap();
        assert_eq!(
            (streams.is_capturing(adopted), streams.is_idle(adopted)),
            (Ok(false), Ok(false))
        );
        let fence = streams.record_fence(adopted).unwrap();
        refused(owner.transfer().unwrap().fill(adopted, at, PAGE, 0));
        refused(adopt(reader));
        streams.release_stream(adopted).unwrap();
        peer.streams().release_stream(writer).unwrap();
        streams.wait_on_host(fence).unwrap();
        holds_the_word(owner, reader, at);
    });
}

#[test]
fn waiting_for_the_device_covers_an_adopted_stream_of_another_gpu() {
    on_every_hal(|owner, peer, adopt| {
        let (streams, writer, reader) = (owner.streams(), stream(peer), stream(owner));
        let adopted = adopt(writer).unwrap();
        let after_a_fill = |wait: &dyn Fn() -> hal::Result<()>| {
            let at = page(owner, 0b11);
            peer.transfer().unwrap().fill(writer, at, PAGE, WORD).unwrap();
            wait().unwrap();
            holds_the_word(owner, reader, at);
        };
        after_a_fill(&|| streams.synchronize_device());
        if let Some(fences) = owner.device_fences() {
            after_a_fill(&|| streams.wait_on_host(fences.record_device_fence()?));
        }
        after_a_fill(&|| streams.release_stream(adopted).and(streams.synchronize_device()));
    });
}
