//! A forked child, and what it inherits.

use crate::{alone, open};
use pagequilt_runtime::inspect::BlockInfo;
use pagequilt_runtime::mock::{MockDevice, Profile};
use pagequilt_runtime::pinned::PinnedAllocator;
use pagequilt_runtime::share::{Exporter, Importer};
use pagequilt_runtime::{Allocator, MIB};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier};
use std::time::Duration;

/// Gives `inherited` to `body` in a forked child, and back to the caller. Says whether it passed.
fn in_child<T>(inherited: T, body: impl FnOnce(T)) -> (T, bool) {
    let mut status = 0;
    // SAFETY: the child runs only `body`, and leaves without running the parent's exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // Turns a hang into a failure.
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body(inherited))).is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    (inherited, status == 0)
}

/// A listing is filled under the allocator's lock, so this holds that between two meetings.
struct HoldLock<'a>(&'a Barrier);

impl Extend<BlockInfo> for HoldLock<'_> {
    fn extend<T: IntoIterator<Item = BlockInfo>>(&mut self, _: T) {
        self.0.wait();
        self.0.wait();
    }
}

#[test]
fn a_child_frees_while_a_thread_of_its_parent_holds_the_lock() {
    alone(&[], || {
        let ((allocator, stream, _), both) = (open(""), Barrier::new(2));
        let blocks = [(); 3].map(|()| allocator.allocate(MIB, stream).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| allocator.blocks(&mut HoldLock(&both)));
            both.wait();
            let (_, passed) = in_child(blocks, |[first, second, third]| {
                assert_eq!(allocator.free(first), Ok(()));
                assert_eq!(allocator.free_address(second.address()), Ok(()));
                assert!(allocator.record_stream(&third, stream).is_err());
                assert_eq!(allocator.free_on(third, stream), Ok(()));
                assert!(allocator.allocate(1, stream).unwrap_err().to_string().contains("fork"));
                assert_eq!(allocator.stats().allocation.all.current, 0);
            });
            both.wait();
            assert!(passed);
        });
        assert_eq!(allocator.stats().allocation.all.current, 3);
    });
}

#[test]
fn a_child_calls_no_driver_and_can_open_its_own_allocator() {
    alone(&[], || {
        for settings in ["", "backend:cudaMallocAsync", "guard:True", "expandable_segments:False"] {
            let (allocator, stream, mock) = open(settings);
            let (block, calls) = (allocator.allocate(MIB, stream).unwrap(), mock.total_calls());
            let (_, passed) = in_child((allocator, block), |(mut allocator, block)| {
                assert_eq!(allocator.free_mut(block), Ok(()));
                assert!(allocator.allocate_mut(64 * MIB, stream).is_err());
                assert!(allocator.create_stream().unwrap_err().to_string().contains("fork"));
                assert!(
                    allocator.synchronize().is_err() && allocator.retire_stream(stream).is_err()
                );
                let _ = allocator.trim();
                drop(allocator);
                assert_eq!(mock.total_calls(), calls);

                let (own, stream, _) = open(settings);
                own.free(own.allocate(MIB, stream).unwrap()).unwrap();
                assert_eq!(own.stats().allocation.all.freed, 1);
            });
            assert!(passed, "{settings}");
        }
    });
}

#[test]
fn a_child_that_drops_its_exporter_and_imports_leaves_the_parents_working() {
    alone(&[], || {
        let devices = MockDevice::builder(Profile::Cuda).build_ranks(2);
        let builder = Allocator::builder().config("shareable:True".parse().unwrap());
        let [here, there] =
            [0, 1].map(|rank| Arc::new(builder.clone().build(devices[rank].clone()).unwrap()));
        let block = here.allocate(MIB, here.create_stream().unwrap()).unwrap();
        let exporter = Exporter::new(&here).unwrap();
        let ticket = exporter.export(&block).unwrap().into_ticket();
        let export = exporter.export(&block).unwrap();
        let import = Importer::new(&there).import(&ticket).unwrap();
        here.free(block).unwrap();

        let ((exporter, export, import), passed) = in_child((exporter, export, import), drop);
        assert!(passed);
        drop(Importer::new(&there).import(export.ticket()).unwrap());
        drop(export);
        here.synchronize().unwrap();
        assert_eq!(here.stats().pending_bytes, MIB);
        import.release().unwrap();
        exporter.wait_until_idle(Duration::from_secs(60)).unwrap();
        here.synchronize().unwrap();
        assert_eq!(here.stats().pending_bytes, 0);
    });
}

#[test]
fn a_child_gets_no_pinned_buffer_and_drops_those_it_inherits() {
    alone(&[], || {
        let (allocator, _, mock) = open("");
        let pinned = PinnedAllocator::new(allocator.device(), Default::default()).unwrap();
        let [live, spare] = [(); 2].map(|()| pinned.alloc::<u8>(100).unwrap());
        drop(spare);
        let calls = mock.total_calls();
        let ((pinned, _live), passed) = in_child((pinned, live), |(pinned, live)| {
            assert!(pinned.alloc::<u8>(100).unwrap_err().to_string().contains("fork"));
            assert!(live.as_slice().unwrap_err().to_string().contains("fork"));
            drop((live, pinned));
            assert_eq!(mock.total_calls(), calls);
        });
        assert!(passed);
        assert_eq!(pinned.stats().allocation.all.current, 1);
    });
}
