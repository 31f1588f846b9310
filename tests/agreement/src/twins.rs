//! The two sides, what they have handed out, and the choice of arguments.

use crate::Tally;
use arbitrary::Unstructured;
use pagequilt::hal::{
    self, Device, ErrorKind, FenceHandle, GraphHandle, HostHandle, PageHandle, StreamHandle,
};
use pagequilt::{Address, MIB};
use pagequilt_hal_mock::{MockDevice, ViolationKind};
use std::fmt::Debug;
use std::os::fd::OwnedFd;

pub(crate) const GRANULE: u64 = 2 * MIB;

/// Indexes a pair: the mock's is first, and the real HAL's second.
pub(crate) type Side = usize;

/// Something that one GPU handed out on both sides. It is remembered after it is given back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Held<T> {
    pub(crate) gpu: usize,
    pub(crate) twin: [T; 2],
    /// Its size, if it has one.
    pub(crate) bytes: u64,
    pub(crate) live: bool,
}

pub(crate) struct Twins<'a> {
    pub(crate) input: Unstructured<'a>,
    pub(crate) mocks: &'a [MockDevice],
    real: [&'a dyn Device; 2],
    pub(crate) adopt: &'a dyn Fn(usize, StreamHandle) -> hal::Result<StreamHandle>,
    pub(crate) streams: Vec<Held<StreamHandle>>,
    pub(crate) adopted: Vec<StreamHandle>,
    pub(crate) capturing: Vec<Held<StreamHandle>>,
    pub(crate) suspensions: [u64; 2],
    pub(crate) fences: Vec<Held<FenceHandle>>,
    /// Reservations and allocations.
    pub(crate) areas: Vec<Held<Address>>,
    pub(crate) mappings: Vec<Held<Address>>,
    pub(crate) pages: Vec<Held<PageHandle>>,
    pub(crate) imported: Vec<PageHandle>,
    pub(crate) host_buffers: Vec<Held<HostHandle>>,
    pub(crate) graphs: Vec<Held<GraphHandle>>,
    pub(crate) descriptors: Vec<OwnedFd>,
    log: Vec<String>,
    tally: Tally,
}

pub(crate) fn held<T>(gpu: usize, twin: [T; 2], bytes: u64) -> Held<T> {
    Held { gpu, twin, bytes, live: true }
}

/// Marks what has been given back.
pub(crate) fn retire<T: PartialEq>(list: &mut [Held<T>], twin: [T; 2]) {
    list.iter_mut().filter(|it| it.twin == twin).for_each(|it| it.live = false);
}

impl<'a> Twins<'a> {
    pub(crate) fn new(
        mocks: &'a [MockDevice],
        real: [&'a dyn Device; 2],
        adopt: &'a dyn Fn(usize, StreamHandle) -> hal::Result<StreamHandle>,
        program: &'a [u8],
    ) -> Self {
        Self {
            input: Unstructured::new(program),
            mocks,
            real,
            adopt,
            streams: Vec::new(),
            adopted: Vec::new(),
            capturing: Vec::new(),
            suspensions: [0; 2],
            fences: Vec::new(),
            areas: Vec::new(),
            mappings: Vec::new(),
            pages: Vec::new(),
            imported: Vec::new(),
            host_buffers: Vec::new(),
            graphs: Vec::new(),
            descriptors: Vec::new(),
            log: Vec::new(),
            tally: Tally::new(),
        }
    }

    pub(crate) fn devices(&self, gpu: usize) -> [&'a dyn Device; 2] {
        [&self.mocks[gpu], self.real[gpu]]
    }

    /// Makes a call on both sides, checks that they agree, and gives the results of a success.
    pub(crate) fn call<T>(
        &mut self,
        gpu: usize,
        name: &'static str,
        arguments: impl Debug,
        mut call: impl FnMut(&'a dyn Device, Side) -> hal::Result<T>,
    ) -> Option<[T; 2]> {
        let devices = self.devices(gpu);
        let [mock, real] = [0, 1].map(|side| call(devices[side], side));
        let failure = |result: &hal::Result<T>| result.as_ref().err().map(|error| error.kind());
        self.log.push(format!("GPU {gpu}: {name} {arguments:x?} -> {:?}", failure(&mock)));
        self.agree(failure(&mock), failure(&real));
        let (successes, failures) = self.tally.entry(name).or_default();
        *if mock.is_ok() { successes } else { failures } += 1;
        self.expect_no_harm(failure(&mock));
        Some([mock.ok()?, real.ok()?])
    }

    pub(crate) fn agree<T: PartialEq + Debug>(&self, mock: T, real: T) {
        assert!(mock == real, "{}\nthe mock gave {mock:?}, the HAL {real:?}", self.log.join("\n"));
    }

    /// A HAL refuses a call that would break a capture, and the mock breaks the capture as well, to
    /// show the caller's mistake. So all captures are dropped then, to keep the sides alike.
    fn expect_no_harm(&mut self, failure: Option<ErrorKind>) {
        for violation in self.mocks.iter().flat_map(MockDevice::take_violations) {
            match violation.kind {
                ViolationKind::BrokenCapture if failure.is_some() => self.drop_captures(),
                ViolationKind::WrongContents => {}
                _ => assert!(violation.refused, "{}\n{violation}", self.log.join("\n")),
            }
        }
    }

    fn drop_captures(&mut self) {
        for stream in std::mem::take(&mut self.capturing) {
            for (device, stream) in self.devices(stream.gpu).into_iter().zip(stream.twin) {
                let graphs = device.graphs().unwrap();
                _ = graphs.end_capture(stream).map(|graph| graphs.release_graph(graph).unwrap());
            }
        }
    }

    /// Leaves the rest for the real HAL's teardown. Suspensions would outlive it.
    pub(crate) fn finish(mut self) -> Tally {
        self.drop_captures();
        for (device, count) in self.real.into_iter().zip(self.suspensions) {
            (0..count).for_each(|_| device.device_fences().unwrap().resume_device_fences());
        }
        self.tally
    }
}

/// Arguments. Once the input has run out, each choice is the first.
impl Twins<'_> {
    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.input.choose(choices).unwrap_or(&choices[0])
    }

    pub(crate) fn rarely(&mut self) -> bool {
        self.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]) == 11
    }

    /// The usual value, or rarely one of the others.
    pub(crate) fn mostly<T: Copy>(&mut self, usual: T, others: &[T]) -> T {
        if self.rarely() { self.pick(others) } else { usual }
    }

    pub(crate) fn gpu(&mut self) -> usize {
        self.pick(&[0, 0, 0, 1])
    }

    /// The GPU to call about something: mostly its owner.
    pub(crate) fn caller<T>(&mut self, held: &Held<T>) -> usize {
        self.mostly(held.gpu, &[1 - held.gpu])
    }

    /// One of a list: mostly a live one, and of `gpu` if that is given.
    pub(crate) fn one_of<T: Copy>(
        &mut self,
        list: fn(&Self) -> &[Held<T>],
        gpu: Option<usize>,
    ) -> Option<Held<T>> {
        let any = self.rarely();
        let fits = |it: &&Held<T>| any || it.live && gpu.is_none_or(|gpu| gpu == it.gpu);
        let choices: Vec<_> = list(self).iter().filter(fits).copied().collect();
        self.input.choose(&choices).ok().copied()
    }

    pub(crate) fn stream(&mut self, gpu: Option<usize>) -> Option<Held<StreamHandle>> {
        self.one_of(|twins| &twins.streams, gpu)
    }

    pub(crate) fn area(&mut self) -> Option<Held<Address>> {
        self.one_of(|twins| &twins.areas, None).filter(|area| self.means_the_same(area))
    }

    pub(crate) fn mapping(&mut self) -> Option<Held<Address>> {
        self.one_of(|twins| &twins.mappings, None).filter(|it| self.means_the_same(it))
    }

    /// The sides lay their addresses out differently, so a range that was given back may since have
    /// come to mean different things on each.
    pub(crate) fn means_the_same(&self, range: &Held<Address>) -> bool {
        self.areas.iter().filter(|area| area.live).all(|area| {
            let [mock, real] = [0, 1].map(|side| {
                let (start, base) = (range.twin[side].0, area.twin[side].0);
                let overlaps = start < base + area.bytes && base < start + range.bytes;
                overlaps.then(|| start.wrapping_sub(base))
            });
            mock == real
        })
    }

    /// A range for work that starts inside a mapping or an area, and may run past its end.
    pub(crate) fn range(&mut self) -> Option<Held<Address>> {
        let whole = if self.pick(&[true, false]) { self.mapping()? } else { self.area()? };
        let offset =
            self.pick(&[0, 0, 1, 4, whole.bytes / 2, whole.bytes - 1]).min(whole.bytes - 1);
        let rest = whole.bytes - offset;
        let fitting = self.pick(&[rest, rest.min(4), rest.min(100), 1]);
        let bytes = self.mostly(fitting, &[0, rest + 1, rest + GRANULE, u64::MAX]);
        Some(Held { twin: whole.twin.map(|at| Address(at.0 + offset)), bytes, ..whole })
    }
}
