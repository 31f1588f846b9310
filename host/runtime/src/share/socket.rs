//! Unix sockets that carry descriptors as `SCM_RIGHTS`, between processes of one user.

use super::error::os;
use super::transport::Deadline;
use super::{Packet, Result, ShareError, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map_err(os)
}

/// Waits until one of `watched` is ready, or a signal interrupts.
pub(super) fn wait(watched: &mut [PollFd<'_>], deadline: Deadline) -> Result<()> {
    let left = deadline.left();
    let limit = Timespec::try_from(left.min(Duration::from_secs(3600))).unwrap_or_default();
    match poll(watched, Some(&limit)) {
        _ if left.is_zero() => Err(ShareError::TimedOut),
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(os(error)),
    }
}

/// Repeats a call until it would not block.
fn when_ready<T>(
    socket: &OwnedFd,
    event: PollFlags,
    timeout: Duration,
    mut call: impl FnMut() -> rustix::io::Result<T>,
) -> Result<T> {
    let deadline = Deadline::after(timeout);
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => wait(&mut [PollFd::new(socket, event)], deadline)?,
            answer => return answer.map_err(os),
        }
    }
}

/// One end of a Unix socket whose other end belongs to the same user.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// Two ends, for threads.
    pub fn pair() -> Result<(Self, Self)> {
        let ends = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        ends.map(|(one, other)| (Self(one), Self(other))).map_err(os)
    }

    /// Connects to a [`Listener`]. Fails at once with [`ShareError::Closed`] if there is none.
    pub fn connect(path: &Path, timeout: Duration) -> Result<Self> {
        let (socket, deadline) = (new_socket()?, Deadline::after(timeout));
        let address = SocketAddrUnix::new(path).map_err(os)?;
        loop {
            match net::connect(&socket, &address) {
                Ok(()) => return Self::of_user(socket, geteuid().as_raw()),
                Err(Errno::AGAIN | Errno::INTR) => deadline.pause()?,
                Err(Errno::NOENT) => return Err(ShareError::Closed),
                Err(error) => return Err(os(error)),
            }
        }
    }

    fn of_user(socket: OwnedFd, user: u32) -> Result<Self> {
        let peer = net::sockopt::socket_peercred(&socket).map_err(os)?.uid.as_raw();
        if peer == user { Ok(Self(socket)) } else { Err(ShareError::OtherUser(peer)) }
    }

    /// An empty packet reads like the end of the connection; this tells them apart.
    fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(1)
    }
}

impl Transport for Socket {
    fn send(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let data = [IoSlice::new(bytes)];
        let send = || net::sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL);
        when_ready(&self.0, PollFlags::OUT, timeout, send).map(drop)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Packet> {
        // The extra byte shows the parser that a longer packet was cut.
        let mut bytes = vec![0; Packet::MAX_BYTES + 1];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut receive = || {
            let data = &mut [IoSliceMut::new(&mut bytes)];
            net::recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)
        };
        // If the peer closed with packets unread, the first read fails with ECONNRESET. What it sent
        // before closing comes with the next.
        let received = when_ready(&self.0, PollFlags::IN, timeout, || match receive() {
            Err(Errno::CONNRESET) => receive(),
            answer => answer,
        })?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        bytes.truncate(received.bytes);
        match (descriptors.len(), received.flags.contains(ReturnFlags::CTRUNC)) {
            (0, true) => Err(ShareError::OutOfDescriptors),
            (1, true) | (2.., _) => Err(ShareError::Unexpected),
            _ if bytes.is_empty() && self.has_hung_up() => Err(ShareError::Closed),
            _ => Ok(Packet::new(bytes, descriptors.pop())),
        }
    }
}

/// A socket file that others connect to. Dropping it removes the file.
#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
    path: PathBuf,
}

impl Listener {
    /// Listens at `path`, whose folder must be this user's alone. Replaces a dead process's socket.
    pub fn bind(path: &Path) -> Result<Self> {
        let failure = |error: io::Error| ShareError::Listen { path: path.to_owned(), error };
        let absolute = std::path::absolute(path).map_err(failure)?;
        check_private(absolute.parent().unwrap_or(&absolute))?;
        let address = SocketAddrUnix::new(path).map_err(|error| failure(error.into()))?;
        remove_if_dead(path);
        let socket = new_socket()?;
        net::bind(&socket, &address).map_err(|error| failure(error.into()))?;
        let listener = Self { socket, path: absolute };
        net::listen(&listener.socket, BACKLOG).map_err(|error| failure(error.into()))?;
        Ok(listener)
    }

    /// Waits for the next connection. Another user's is closed, with [`ShareError::OtherUser`].
    pub fn accept(&self, timeout: Duration) -> Result<Socket> {
        let accept = || net::accept_with(&self.socket, FLAGS);
        let socket = when_ready(&self.socket, PollFlags::IN, timeout, accept)?;
        Socket::of_user(socket, geteuid().as_raw())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) fn check_private(folder: &Path) -> Result<()> {
    let private = fs::symlink_metadata(folder).is_ok_and(|found| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0
    });
    if private { Ok(()) } else { Err(ShareError::NotPrivate(folder.to_owned())) }
}

/// Removes a socket file that nobody listens at, and says whether it did.
pub(super) fn remove_if_dead(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && matches!(Socket::connect(path, Duration::ZERO), Err(ShareError::Closed))
        && fs::remove_file(path).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_of_another_user_is_refused() {
        let ((one, other), user) = (Socket::pair().unwrap(), geteuid().as_raw());
        let refusal = Socket::of_user(one.0, user + 1);
        assert!(matches!(refusal, Err(ShareError::OtherUser(peer)) if peer == user));
        assert!(Socket::of_user(other.0, user).is_ok());
    }
}
