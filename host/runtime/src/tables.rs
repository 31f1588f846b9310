//! Tables in anonymous memory, which the operating system zeroes and commits as it is touched.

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
