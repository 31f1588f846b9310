//! The room that the tables of every layer take.

use crate::Capacity;
use crate::capacity::slots;
use crate::heap::{self, bins_up_to};
use crate::platform::TABLE_ALIGNMENT;
use crate::slow_path::{ImportSlot, MappingSlot, MirrorSlot};

impl Capacity {
    /// The size of a buffer that holds all the tables, however it is aligned.
    pub const fn metadata_bytes(&self) -> usize {
        const fn table<T>(len: usize) -> usize {
            len.saturating_mul(size_of::<T>()).saturating_add(TABLE_ALIGNMENT)
        }
        let tables = [
            table::<heap::BlockSlot>(slots(self.blocks)),
            table::<u32>(slots(self.blocks)),
            table::<MappingSlot>(slots(self.mappings)),
            table::<heap::RegionSlot>(slots(self.regions)),
            table::<heap::StreamSlot>(slots(self.streams)),
            table::<heap::FreeList>(slots(self.free_lists)),
            table::<u32>(bins_up_to(self.largest()).saturating_mul(self.free_lists as usize)),
            table::<heap::HoldSlot>(slots(self.holds)),
            table::<heap::PoolSlot>(slots(self.pools)),
            table::<heap::ZoneSlot>(slots(self.zones())),
            table::<ImportSlot>(slots(self.imports)),
            table::<MirrorSlot>(slots(self.imports)),
            table::<heap::EventSlot>(self.history as usize),
        ];
        let (mut total, mut at) = (0usize, 0);
        while at < tables.len() {
            total = total.saturating_add(tables[at]);
            at += 1;
        }
        total
    }
}
