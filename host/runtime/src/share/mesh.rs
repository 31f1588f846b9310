//! Connecting ranks through a folder: each connects to the lower ranks, and accepts the higher.

use super::group::check_hello;
use super::socket::remove_if_dead;
use super::transport::Deadline;
use super::{Group, Listener, Message, Result, ShareError, Socket, Transport};
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

fn socket_path(folder: &Path, rank: u32) -> PathBuf {
    folder.join(format!("rank-{rank}"))
}

impl Group {
    /// Meets the other ranks in a folder that they all name, and that no other meeting is using. It
    /// is created if it is missing, and must be this user's alone. No socket file stays in it.
    ///
    /// This call, and each later one, waits at most `timeout` for the others.
    ///
    /// ```
    /// use pagequilt_runtime::share::Group;
    /// use std::time::Duration;
    /// # let parent = tempfile::tempdir()?;
    /// # let (folder, rank, ranks) = (parent.path().join("job"), 0, 1);
    ///
    /// let mut group = Group::meet(folder, rank, ranks, Duration::from_secs(30))?;
    /// assert_eq!(group.all_gather(b"ready")?.len(), ranks as usize);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn meet(
        folder: impl AsRef<Path>,
        rank: u32,
        ranks: u32,
        timeout: Duration,
    ) -> Result<Self> {
        let folder = folder.as_ref();
        let mut group = Self::unconnected(rank, ranks, timeout)?;
        let deadline = group.deadline();
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(ShareError::Listen { path: socket_path(folder, rank), error });
            }
            _ => {}
        }
        let listener = Listener::bind(&socket_path(folder, rank))?;
        let connected = (0..rank)
            .try_for_each(|lower| {
                group.connect_to(folder, lower, deadline).map_err(|error| error.of_rank(lower))
            })
            .and_then(|()| group.accept_all(&listener, deadline));
        drop(listener);
        // After this last round every rank's file is gone, and the folder can be used again.
        if let Err(error) = connected.and_then(|()| group.handshake(deadline)) {
            let error = group.abort(error);
            group.others().for_each(|other| _ = remove_if_dead(&socket_path(folder, other)));
            return Err(error);
        }
        Ok(group)
    }

    fn connect_to(&mut self, folder: &Path, lower: u32, deadline: Deadline) -> Result<()> {
        let mut link: Box<dyn Transport> = loop {
            match Socket::connect(&socket_path(folder, lower), deadline.left()) {
                Err(ShareError::Closed) => deadline.pause()?,
                socket => break Box::new(socket?),
            }
        };
        link.send_message(&self.hello(), None, deadline)?;
        check_hello(&link.receive_message(deadline)?.0, lower, self.ranks())?;
        self.links.insert(lower, link);
        Ok(())
    }

    fn accept_all(&mut self, listener: &Listener, deadline: Deadline) -> Result<()> {
        while let Some(missing) = self.others().find(|rank| !self.links.contains_key(rank)) {
            match self.accept_one(listener, deadline) {
                // Another user's connection, or a probe for a dead socket, is ignored.
                Ok(()) | Err(ShareError::OtherUser(_) | ShareError::Closed) => {}
                Err(ShareError::TimedOut) => return Err(ShareError::TimedOut.of_rank(missing)),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn accept_one(&mut self, listener: &Listener, deadline: Deadline) -> Result<()> {
        let mut link: Box<dyn Transport> = Box::new(listener.accept(deadline.left())?);
        let hello = link.receive_message(deadline)?.0;
        let Message::Hello { rank, .. } = hello else { return Err(ShareError::Unexpected) };
        let awaited = self.others().any(|it| it == rank) && !self.links.contains_key(&rank);
        link.send_message(&self.hello(), None, deadline)
            .and_then(|()| check_hello(&hello, rank, self.ranks()))
            .and_then(|()| if awaited { Ok(()) } else { Err(ShareError::Unexpected) })
            .map_err(|error| error.of_rank(rank))?;
        self.links.insert(rank, link);
        Ok(())
    }
}
