//! Tables in anonymous memory, which the operating system zeroes and commits as it is touched.

use crate::{Bytes, Capacity, Error, OpenError, TableName};
use memmap2::{MmapMut, MmapOptions};
use pagequilt::platform::{Slot, Storage};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

#[derive(Debug)]
pub struct Anonymous;

#[derive(Debug)]
pub struct Table<T> {
    memory: MmapMut,
    len: usize,
    slots: PhantomData<T>,
}

impl Storage for Anonymous {
    type Table<T: Slot> = Table<T>;

    fn take<T: Slot>(&mut self, len: usize) -> Option<Table<T>> {
        let bytes = len.checked_mul(size_of::<T>())?.max(1);
        let memory = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?;
        memory.as_ptr().cast::<T>().is_aligned().then_some(Table {
            memory,
            len,
            slots: PhantomData,
        })
    }
}

impl<T: Slot> Deref for Table<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is private to this value, aligned for `T` and `len` slots long. It
        // began as zeroes, which are a valid `Slot`, and has been written only as `T`.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Slot> DerefMut for Table<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `&mut self` makes this the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().cast(), self.len) }
    }
}

/// Why there was no room for tables of this capacity.
pub(crate) fn explain_no_room(capacity: &Capacity) -> OpenError {
    let Some((allowed, command)) = tightest_limit() else {
        return Error::TableFull(TableName::Storage).into();
    };
    let mut smaller = *capacity;
    while smaller.metadata_bytes() as u64 > allowed / 4 && smaller.blocks > 1 {
        large_tables(&mut smaller).into_iter().for_each(|(_, slots)| *slots = slots.div_ceil(2));
    }
    let settings =
        large_tables(&mut smaller).map(|(name, slots)| format!("capacity_{name}:{slots}"));
    OpenError::ProcessLimit {
        needed: Bytes(capacity.metadata_bytes() as u64),
        command,
        allowed: Bytes(allowed),
        smaller_tables: settings.join(","),
    }
}

fn large_tables(capacity: &mut Capacity) -> [(&'static str, &mut u32); 6] {
    [
        ("blocks", &mut capacity.blocks),
        ("mappings", &mut capacity.mappings),
        ("free_lists", &mut capacity.free_lists),
        ("holds", &mut capacity.holds),
        ("imports", &mut capacity.imports),
        ("history", &mut capacity.history),
    ]
}

/// Of the two limits that count anonymous mappings, touched or not.
#[cfg(target_os = "linux")]
fn tightest_limit() -> Option<(u64, &'static str)> {
    use rustix::process::{Resource, getrlimit};
    let limits = [(Resource::As, "ulimit -v"), (Resource::Data, "ulimit -d")];
    limits.into_iter().filter_map(|(limit, name)| Some((getrlimit(limit).current?, name))).min()
}

#[cfg(not(target_os = "linux"))]
fn tightest_limit() -> Option<(u64, &'static str)> {
    None
}
