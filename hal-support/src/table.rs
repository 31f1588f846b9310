use crate::{lock, status::refused};
use pagequilt::hal::Result;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// A number that the process has not used, so a stale handle or another device's is never valid.
pub(crate) fn new_handle() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Driver objects by handle. A caller holds a clone, not the lock, while it uses one.
pub(crate) struct Table<T>(Mutex<BTreeMap<u64, Arc<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&self, value: impl Into<Arc<T>>) -> u64 {
        let handle = new_handle();
        lock(&self.0).insert(handle, value.into());
        handle
    }

    pub(crate) fn get(&self, handle: u64, call: &'static str) -> Result<Arc<T>> {
        lock(&self.0).get(&handle).cloned().ok_or(refused(call))
    }

    pub(crate) fn remove(&self, handle: u64, call: &'static str) -> Result<Arc<T>> {
        lock(&self.0).remove(&handle).ok_or(refused(call))
    }

    /// Removes an object that no other call is using. It comes back if `destroy` fails.
    pub(crate) fn destroy(
        &self,
        handle: u64,
        call: &'static str,
        destroy: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        let value = self.remove(handle, call)?;
        let idle = Arc::strong_count(&value) == 1;
        let result = if idle { destroy(&value) } else { Err(refused(call)) };
        if result.is_err() {
            lock(&self.0).insert(handle, value);
        }
        result
    }

    pub(crate) fn handles(&self) -> Vec<u64> {
        lock(&self.0).keys().copied().collect()
    }

    pub(crate) fn values(&self) -> Vec<Arc<T>> {
        lock(&self.0).values().cloned().collect()
    }

    pub(crate) fn drain(&self) -> Vec<Arc<T>> {
        std::mem::take(&mut *lock(&self.0)).into_values().collect()
    }
}
