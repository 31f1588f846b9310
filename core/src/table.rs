//! Fixed-capacity tables whose links are indices. Slot 0 is the null link: it can be read and
//! written, which spares the lists a branch, but it holds nothing.

use crate::capacity::slots;
use crate::platform::{Slot, Storage};
use crate::{Error, Result, TableName};
use core::ops::{Index, IndexMut};

/// Declares a typed index into a table.
macro_rules! index {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        $visibility struct $name(pub(crate) u32);

        impl $name {
            pub(crate) const NIL: Self = Self(0);

            #[inline(always)]
            #[allow(dead_code, reason = "not every table has lists")]
            pub(crate) fn some(self) -> Option<Self> {
                (self != Self::NIL).then_some(self)
            }
        }
    };
}
pub(crate) use index;

pub(crate) trait Entry: Slot {
    type Index: bytemuck::Pod;
    const TABLE: TableName;

    /// The field that chains the slot while it is vacant.
    fn vacant_link(&mut self) -> &mut Self::Index;
}

pub(crate) struct Table<S: Storage, T: Entry> {
    slots: S::Table<T>,
    /// Slots from here on have never been used.
    untouched: u32,
    vacant: u32,
    available: u32,
}

pub(crate) fn take_table<S: Storage, T: Slot>(storage: &mut S, len: usize) -> Result<S::Table<T>> {
    storage.take(len).filter(|table| table.len() == len).ok_or(Error::TableFull(TableName::Storage))
}

impl<S: Storage, T: Entry> Table<S, T> {
    pub(crate) fn new(storage: &mut S, capacity: u32) -> Result<Self> {
        let len = slots(capacity);
        let slots = take_table(storage, len)?;
        Ok(Self { slots, untouched: 1, vacant: 0, available: len as u32 - 1 })
    }

    #[inline(always)]
    pub(crate) fn available(&self) -> u32 {
        self.available
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.slots.len() as u32 - 1
    }

    pub(crate) fn in_use(&self) -> u32 {
        self.capacity() - self.available
    }

    /// One more than the highest index ever used.
    pub(crate) fn high_water(&self) -> u32 {
        self.untouched
    }

    pub(crate) fn require(&self, count: u32) -> Result<()> {
        if self.available < count { Err(Error::TableFull(T::TABLE)) } else { Ok(()) }
    }

    /// Takes a slot as its last user left it. The caller has checked that one is available.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> T::Index {
        self.available -= 1;
        let mut index = self.vacant;
        if index == 0 {
            index = self.untouched;
            self.untouched += 1;
        } else {
            self.vacant = bytemuck::cast(*self.slots[index as usize].vacant_link());
        }
        bytemuck::cast(index)
    }

    pub(crate) fn insert(&mut self, entry: T) -> Result<T::Index> {
        self.require(1)?;
        let index = self.take();
        self[index] = entry;
        Ok(index)
    }

    /// Gives a slot back, and leaves all but its link as it is.
    #[inline(always)]
    pub(crate) fn give_back(&mut self, index: T::Index) {
        *self[index].vacant_link() = bytemuck::cast(self.vacant);
        self.vacant = bytemuck::cast(index);
        self.available += 1;
    }

    pub(crate) fn remove(&mut self, index: T::Index) {
        self[index] = T::zeroed();
        self.give_back(index);
    }

    /// For an index that came from outside.
    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize)
    }

    /// Every index that has been used, vacant ones too. Borrows nothing.
    pub(crate) fn indices(&self) -> impl Iterator<Item = T::Index> + use<S, T> {
        (1..self.untouched).map(bytemuck::cast)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (T::Index, &T)> {
        self.indices().map(|index| (index, &self[index]))
    }
}

impl<S: Storage, T: Entry> Index<T::Index> for Table<S, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: T::Index) -> &T {
        &self.slots[bytemuck::cast::<_, u32>(index) as usize]
    }
}

impl<S: Storage, T: Entry> IndexMut<T::Index> for Table<S, T> {
    #[inline(always)]
    fn index_mut(&mut self, index: T::Index) -> &mut T {
        &mut self.slots[bytemuck::cast::<_, u32>(index) as usize]
    }
}

/// Says which table a slot type belongs to, and which field chains it while it is vacant.
macro_rules! entry {
    ($slot:ty, $index:ty, $table:ident, $link:ident) => {
        impl $crate::table::Entry for $slot {
            type Index = $index;
            const TABLE: $crate::TableName = $crate::TableName::$table;

            #[inline(always)]
            fn vacant_link(&mut self) -> &mut $index {
                &mut self.$link
            }
        }
    };
}
pub(crate) use entry;

/// Declares a method that reads each of these private fields.
macro_rules! getters {
    ($($field:ident: $type:ty),* $(,)?) => {
        $(
            #[inline(always)]
            pub(crate) fn $field(&self) -> $type {
                self.$field
            }
        )*
    };
}
pub(crate) use getters;

/// Lets `owner[index]` read a slot that one of its fields holds.
macro_rules! readable {
    ($owner:ty { $($index:ty => $($field:ident).+: $slot:ty),* $(,)? }) => {
        $(
            impl<S: $crate::platform::Storage> core::ops::Index<$index> for $owner {
                type Output = $slot;

                #[inline(always)]
                fn index(&self, index: $index) -> &$slot {
                    &self.$($field).+[index]
                }
            }
        )*
    };
}
pub(crate) use readable;

/// Tables on the heap, for unit tests.
#[cfg(test)]
pub(crate) struct Vectors;

#[cfg(test)]
impl Storage for Vectors {
    type Table<T: Slot> = std::vec::Vec<T>;

    fn take<T: Slot>(&mut self, len: usize) -> Option<std::vec::Vec<T>> {
        Some(std::vec![T::zeroed(); len])
    }
}
