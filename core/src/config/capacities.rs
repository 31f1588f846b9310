//! Table sizes as settings, for programs that cannot pass a [`Capacity`].

use super::keys::Key;
use crate::{Capacity, TableName};

macro_rules! capacity_settings {
    ($($field:ident: $type:ty = $key:ident by $read:expr,)*) => {
        /// The `capacity_*` keys. Each replaces the field of that name in a [`Capacity`].
        ///
        /// Whoever provides the storage [applies](Self::applied_to) them, as `pagequilt-runtime`
        /// does. [`Allocator::new`](crate::Allocator::new) takes its capacity as it is given.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct CapacitySettings {
            $(
                #[doc = concat!("Replaces [`Capacity::", stringify!($field), "`].")]
                pub $field: Option<$type>,
            )*
        }

        impl CapacitySettings {
            /// `capacity`, with the sizes that are set here.
            pub fn applied_to(&self, mut capacity: Capacity) -> Capacity {
                $(capacity.$field = self.$field.unwrap_or(capacity.$field);)*
                capacity
            }

            /// `None` if the value has the wrong form, or the key is not a capacity.
            pub(super) fn set(&mut self, key: Key, value: &str) -> Option<()> {
                match key {
                    $(Key::$key => self.$field = Some($read(value)?),)*
                    _ => return None,
                }
                Some(())
            }

            pub(super) fn values(&self) -> impl Iterator<Item = (Key, Option<u64>)> {
                [$((Key::$key, self.$field.map(u64::from)),)*].into_iter()
            }
        }
    };
}

capacity_settings! {
    blocks: u32 = CapacityBlocks by count,
    mappings: u32 = CapacityMappings by count,
    regions: u32 = CapacityRegions by count,
    streams: u32 = CapacityStreams by count,
    free_lists: u32 = CapacityFreeLists by count,
    holds: u32 = CapacityHolds by count,
    pools: u32 = CapacityPools by count,
    imports: u32 = CapacityImports by count,
    history: u32 = CapacityHistory by count,
    largest_bytes: u64 = CapacityLargestBytes by super::parse::size,
}

fn count(value: &str) -> Option<u32> {
    value.parse().ok()
}

impl TableName {
    /// The key that sets this table's capacity, if one does.
    pub const fn setting(self) -> Option<&'static str> {
        let key = match self {
            Self::Blocks => Key::CapacityBlocks,
            Self::Mappings => Key::CapacityMappings,
            Self::Regions => Key::CapacityRegions,
            Self::Streams => Key::CapacityStreams,
            Self::FreeLists => Key::CapacityFreeLists,
            Self::Holds => Key::CapacityHolds,
            Self::Pools => Key::CapacityPools,
            Self::Imports => Key::CapacityImports,
            Self::SizeClasses => Key::CapacityLargestBytes,
            Self::Scopes | Self::Storage => return None,
        };
        Some(key.name())
    }
}
