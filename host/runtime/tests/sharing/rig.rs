//! Allocators that act as processes or as peers.

use pagequilt_runtime::hal::{StreamHandle, Transfer};
use pagequilt_runtime::inspect::BlockState;
use pagequilt_runtime::mock::{MockDevice, Profile, Settings};
use pagequilt_runtime::{Address, Allocator, Block, Span, StreamId};
use std::ops::Deref;
use std::sync::Arc;

/// An allocator with a stream. Dropping it checks that nothing was misused or leaked.
pub(crate) struct Party {
    pub(crate) allocator: Arc<Allocator>,
    pub(crate) stream: StreamId,
    pub(crate) mock: Judged,
}

pub(crate) struct Judged(MockDevice);

impl Drop for Judged {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.clear_faults();
            self.0.assert_clean();
        }
    }
}

impl Deref for Judged {
    type Target = MockDevice;

    fn deref(&self) -> &MockDevice {
        &self.0
    }
}

impl Deref for Party {
    type Target = Allocator;

    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}

impl Party {
    pub(crate) fn on(device: MockDevice, config: &str) -> Self {
        let builder = Allocator::builder().config(config.parse().unwrap());
        let allocator = Arc::new(builder.build(device.clone()).unwrap());
        Self { stream: allocator.create_stream().unwrap(), allocator, mock: Judged(device) }
    }

    pub(crate) fn handle(&self) -> StreamHandle {
        self.stream_handle(self.stream).unwrap()
    }

    /// A block whose filling has ended.
    pub(crate) fn filled(&self, bytes: u64, word: u32) -> Block {
        let block = self.allocate(bytes, self.stream).unwrap();
        self.mock.fill(self.handle(), block.address(), bytes, word).unwrap();
        self.synchronize().unwrap();
        block
    }

    /// The first word of a span, which must be its last too.
    pub(crate) fn word_in(&self, span: Span) -> u32 {
        let [first, last] = [0, span.size() - 4].map(|offset| {
            let mut word = [0; 4];
            let at = span.range(offset, 4).unwrap().address();
            self.mock.read(self.handle(), at, &mut word).unwrap();
            u32::from_le_bytes(word)
        });
        assert_eq!(first, last);
        first
    }

    /// Whether a freed block is still pending once this allocator's own work has ended.
    pub(crate) fn keeps(&self, address: Address) -> bool {
        self.synchronize().unwrap();
        self.lookup(address).is_some_and(|info| info.state == BlockState::Pending)
    }

    /// Asserts that, after a trim, no page or address is held.
    #[track_caller]
    pub(crate) fn assert_empty(&self) {
        self.trim().unwrap();
        self.check().unwrap();
        let books = self.mock.books();
        assert_eq!((books.pages, books.mappings, books.reservations), (0, 0, 0));
    }
}

/// Processes on one GPU, whose default pools are shareable.
pub(crate) fn processes<const N: usize>(settings: Settings) -> [Party; N] {
    let mut devices = settings.build_ranks(N).into_iter();
    [(); N].map(|()| Party::on(devices.next().unwrap(), "shareable:True"))
}

pub(crate) fn cuda() -> Settings {
    Settings::new(Profile::Cuda)
}

pub(crate) fn sharing_profiles() -> impl Iterator<Item = Settings> {
    Profile::ALL.iter().filter(|profile| profile.has_sharing()).map(|&it| Settings::new(it))
}
