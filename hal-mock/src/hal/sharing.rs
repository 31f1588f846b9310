use crate::descriptor::{self, Token};
use crate::model::{Page, Work};
use crate::{Call, MockDevice, ViolationKind};
use pagequilt::Address;
use pagequilt::hal::{
    ErrorKind, OsHandle, PageFlags, PageHandle, Result, Sharing, Signals, StreamHandle,
};
use std::time::Duration;

/// Only devices that were built together can import each other's pages. The mock cannot see a
/// descriptor close, so a page that only descriptors name is off the books until it is imported.
impl Sharing for MockDevice {
    fn export_page(&self, handle: PageHandle) -> Result<OsHandle> {
        let mut driver = self.enter(Call::ExportPage)?;
        let &mut Page { memory, flags, .. } = driver.page(handle)?;
        if !flags.contains(PageFlags::EXPORTABLE) {
            let detail = format_args!("{handle:?} was not created exportable");
            return Err(driver.refuse(ViolationKind::BadArgument, detail));
        }
        let token = Token { world: driver.world.id, export: driver.world.new_handle() };
        let descriptor = descriptor::open(token).map_err(|_| driver.error(ErrorKind::Other))?;
        driver.world.exports.insert(token.export, memory);
        driver.world.memories[memory].exported = true;
        Ok(descriptor)
    }

    fn import_page(&self, descriptor: OsHandle, bytes: u64) -> Result<PageHandle> {
        let mut driver = self.enter(Call::ImportPage)?;
        // A wrong descriptor or size comes from a peer, so it is no violation.
        let invalid = driver.error(ErrorKind::InvalidArgument);
        let world = &mut *driver.world;
        let token = descriptor::token_of(descriptor).filter(|token| token.world == world.id);
        let token = token.ok_or(invalid)?;
        let memory = *world.exports.get(&token.export).ok_or(invalid)?;
        let found = &world.memories[memory];
        if found.bytes != bytes {
            return Err(invalid);
        }
        if found.holders == 0 && !world.charge(found.owner, bytes) {
            return Err(driver.error(ErrorKind::OutOfMemory));
        }
        world.memories[memory].holders += 1;
        let needs_open = Some((descriptor, token));
        Ok(driver.add_page(Page { memory, bytes, imported: true, needs_open, ..Page::default() }))
    }
}

impl Signals for MockDevice {
    fn put_signal(&self, stream: StreamHandle, word: Address, timeout: Duration) -> Result<()> {
        self.submit(Call::PutSignal, stream, Work::Signal { word, raise: true, timeout })
    }

    fn wait_signal(&self, stream: StreamHandle, word: Address, timeout: Duration) -> Result<()> {
        self.submit(Call::WaitSignal, stream, Work::Signal { word, raise: false, timeout })
    }

    fn finish_signals(&self, stream: StreamHandle) -> Result<()> {
        let mut driver = self.enter(Call::FinishSignals)?;
        let slot = driver.uncaptured_stream(stream)?;
        let mut driver = driver.synchronize(slot)?;
        if std::mem::take(&mut driver.world.streams[slot].signal_timed_out) {
            return Err(driver.error(ErrorKind::TimedOut));
        }
        Ok(())
    }
}
