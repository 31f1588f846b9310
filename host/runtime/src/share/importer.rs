//! Mapping the blocks that other processes lend.

use super::connection::Connection;
use super::exporter::remove_stale_socket;
use super::{ImportId, ImportStatus, Message, Result, Socket, Ticket, Transport, map_page};
use crate::{Address, Allocator, Span, StreamId, Tag};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Redeems tickets. It keeps one connection to each exporter, for as long as it has an import from
/// there, and no other descriptor.
pub struct Importer {
    shared: Arc<Shared>,
    /// The program's own transport, which serves every ticket.
    only_connection: Option<Arc<Connection>>,
    connections: Mutex<HashMap<String, Weak<Connection>>>,
    timeout: Duration,
}

/// What an importer shares with its imports.
struct Shared {
    allocator: Arc<Allocator>,
    /// Releases that failed, as they do during a capture.
    postponed: Mutex<Vec<Mappings>>,
}

/// The mappings under one ticket, and the way to tell their exporter when they are gone.
struct Mappings {
    imports: Vec<ImportId>,
    token: u64,
    connection: Arc<Connection>,
    timeout: Duration,
}

/// One block of an [`Import`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportedBlock {
    /// Its addresses in this process.
    pub span: Span,
    /// Its address in the exporter.
    pub source: Address,
    /// Its label.
    pub tag: Tag,
}

impl Importer {
    /// An importer that connects to the socket that each ticket names.
    pub fn new(allocator: &Arc<Allocator>) -> Self {
        Self {
            shared: Arc::new(Shared { allocator: allocator.clone(), postponed: Mutex::default() }),
            only_connection: None,
            connections: Mutex::default(),
            timeout: Duration::from_secs(30),
        }
    }

    /// An importer for the one exporter that [serves](super::Exporter::serve) the other end.
    pub fn over(allocator: &Arc<Allocator>, transport: impl Transport + 'static) -> Self {
        Self { only_connection: Some(Arc::new(Connection::new(transport))), ..Self::new(allocator) }
    }

    /// Sets how long to wait for each of an exporter's answers: 30 s by default.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Maps every block of an export, all or nothing. A one-time ticket is spent once the exporter
    /// has seen it, even if mapping then fails.
    ///
    /// # Errors
    ///
    /// [`Closed`](super::ShareError::Closed) if the exporter has gone, and
    /// [`Refused`](super::ShareError::Refused) if the ticket is no longer good.
    pub fn import(&self, ticket: &Ticket) -> Result<Import> {
        self.shared.allocator.require_own_process()?;
        let _ = self.retry_releases();
        let (connection, token, timeout) =
            (self.connection_for(ticket)?, ticket.token, self.timeout);
        let grant = connection.request(token, timeout)?;
        let mut mappings = Mappings { imports: Vec::new(), token, connection, timeout };
        let blocks = (0..).zip(grant.blocks).map(|(block, (layout, tag))| {
            let allocator = &self.shared.allocator;
            let import = allocator.begin_import(grant.exporter, &layout)?;
            mappings.imports.push(import);
            loop {
                match allocator.import_status(import)? {
                    ImportStatus::Needs(page) => {
                        let want = Message::Want { token, block, page };
                        map_page(
                            allocator,
                            import,
                            page,
                            &mappings.connection.fetch(&want, timeout)?,
                        )?;
                    }
                    ImportStatus::Ready(span) => {
                        let source = Address(layout.region.0 + layout.offset);
                        return Ok(ImportedBlock { span, source, tag });
                    }
                }
            }
        });
        match blocks.collect() {
            Ok(blocks) => {
                Ok(Import { blocks, shared: self.shared.clone(), mappings: Some(mappings) })
            }
            Err(error) => {
                // Nothing has used the blocks. A release that fails too is tried again later.
                let _ = self.shared.end(mappings, Some(&[]));
                Err(error)
            }
        }
    }

    /// Tries again the releases that failed, as during a capture. Imports and releases do so too.
    pub fn retry_releases(&self) -> Result<()> {
        self.shared.retry()
    }

    fn connection_for(&self, ticket: &Ticket) -> Result<Arc<Connection>> {
        if let Some(connection) = &self.only_connection {
            return Ok(connection.clone());
        }
        let known = self.connections.lock().get(&ticket.socket).and_then(Weak::upgrade);
        if let Some(connection) = known.filter(|connection| !connection.is_broken()) {
            return Ok(connection);
        }
        let path = Path::new(&ticket.socket);
        let socket = Socket::connect(path, self.timeout);
        let connection =
            Arc::new(Connection::new(socket.inspect_err(|_| remove_stale_socket(path))?));
        let mut connections = self.connections.lock();
        connections.retain(|_, connection| connection.strong_count() > 0);
        connections.insert(ticket.socket.clone(), Arc::downgrade(&connection));
        Ok(connection)
    }
}

impl Shared {
    /// Unmaps after waiting for `users`, or else for the device. On failure it is postponed.
    fn end(&self, mut mappings: Mappings, mut users: Option<&[StreamId]>) -> Result<()> {
        while let Some(&import) = mappings.imports.last() {
            let released = match users {
                Some(users) => self.allocator.release_import_after(import, users),
                None => self.allocator.release_import(import),
            };
            if let Err(error) = released {
                self.postponed.lock().push(mappings);
                return Err(error.into());
            }
            mappings.imports.pop();
            // One wait covers all the blocks.
            users = Some(&[]);
        }
        mappings.connection.release(mappings.token, mappings.timeout);
        Ok(())
    }

    fn retry(&self) -> Result<()> {
        self.allocator.require_own_process()?;
        let postponed = std::mem::take(&mut *self.postponed.lock());
        postponed.into_iter().map(|mappings| self.end(mappings, None)).fold(Ok(()), Result::and)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.retry();
        // Work may still use these, so their connections must stay open until the process ends.
        std::mem::forget(std::mem::take(self.postponed.get_mut()));
    }
}

/// Another process's blocks, mapped in this one. They stay usable even if that process dies.
/// Dropping it [releases](Self::release) them.
#[must_use = "dropping an import unmaps it"]
pub struct Import {
    blocks: Vec<ImportedBlock>,
    shared: Arc<Shared>,
    /// `None` once it is released.
    mappings: Option<Mappings>,
}

impl Import {
    /// The one block that was [exported](super::Exporter::export), or those that were live in an
    /// [exported pool](super::Exporter::export_pool).
    pub fn blocks(&self) -> &[ImportedBlock] {
        &self.blocks
    }

    /// Waits for the device, unmaps the memory and tells the exporter. After an error, as during a
    /// capture, the release is [tried again](Importer::retry_releases) later.
    pub fn release(mut self) -> Result<()> {
        self.end(None)
    }

    /// [`release`](Self::release), waiting only for the streams that used the memory.
    pub fn release_after(mut self, users: &[StreamId]) -> Result<()> {
        self.end(Some(users))
    }

    fn end(&mut self, users: Option<&[StreamId]>) -> Result<()> {
        let Some(mappings) = self.mappings.take() else { return Ok(()) };
        // A release from a forked child would end the leases that its parent relies on.
        if self.shared.allocator.is_inherited() {
            return Ok(());
        }
        self.shared.end(mappings, users)?;
        let _ = self.shared.retry();
        Ok(())
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let _ = self.end(None);
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Import").field(&self.blocks).finish()
    }
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Importer").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
