//! Opening an allocator with chosen settings, tables or device.

use crate::tables::{Anonymous, explain_no_room};
use crate::{Allocator, Capacity, Config, Device, DeviceChoice, OpenError, Os};
use crate::{Error, TableName, config_from_env, fork};

/// Sets up an [`Allocator`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    config: Option<Config>,
    capacity: Option<Capacity>,
}

impl Builder {
    /// Uses these settings, and not the environment's.
    pub fn config(mut self, config: Config) -> Self {
        self.config = Some(config);
        self
    }

    /// Uses tables of this size, and not of [`default_capacity`](Self::default_capacity). The
    /// `capacity_*` settings apply on top of either.
    pub fn capacity(mut self, capacity: Capacity) -> Self {
        self.capacity = Some(capacity);
        self
    }

    /// Room for four million live blocks, 4,096 streams, 16,384 pools and a history of a million
    /// events. That is about 1.6 GiB of addresses, of which only what is used takes memory.
    pub fn default_capacity() -> Capacity {
        let mut capacity = Capacity::for_budget(1 << 40, 1 << 22, 4096);
        (capacity.regions, capacity.holds) = (1 << 18, 1 << 22);
        (capacity.pools, capacity.free_lists) = (1 << 14, 1 << 17);
        (capacity.imports, capacity.history) = (1 << 20, 1 << 20);
        capacity
    }

    /// Opens a device, and an allocator on it.
    pub fn open(self, choice: DeviceChoice) -> Result<Allocator, OpenError> {
        self.build(Device::open(choice)?)
    }

    /// Makes an allocator for a device that is already open.
    pub fn build(self, device: impl Into<Device>) -> Result<Allocator, OpenError> {
        self.build_on(device.into())
    }

    /// Not generic, so that it is compiled here and not in every caller's crate.
    fn build_on(self, device: Device) -> Result<Allocator, OpenError> {
        let config = match self.config {
            Some(config) => config,
            None => config_from_env().inspect(|environment| environment.print_warnings())?.config,
        };
        let capacity = self.capacity.unwrap_or_else(Self::default_capacity);
        let capacity = config.capacity.applied_to(capacity);
        fork::prepare()?;
        match pagequilt::Allocator::new(Os::new(device), &config, &capacity, Anonymous) {
            Err(Error::TableFull(TableName::Storage)) => Err(explain_no_room(&capacity)),
            opened => Ok(Allocator::new(opened?)),
        }
    }
}
