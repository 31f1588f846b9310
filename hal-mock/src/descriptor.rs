//! Exported pages as real file descriptors: each is an empty memfd whose name is a token.
//!
//! The token is read back through `/proc`, which is safe for any number that a caller passes.

use pagequilt::hal::OsHandle;
use std::path::Path;
use std::{fs, io};

const PREFIX: &str = "pagequilt-mock-";

/// Names one export of one world.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Token {
    pub(crate) world: u64,
    pub(crate) export: u64,
}

/// The process id keeps out descriptors from other processes, whose worlds are numbered alike.
fn process_prefix() -> String {
    format!("{PREFIX}{}-", std::process::id())
}

#[cfg(target_os = "linux")]
pub(crate) fn open(token: Token) -> io::Result<OsHandle> {
    use pagequilt_hal_support::descriptor::hand_over;
    use rustix::fs::{MemfdFlags, memfd_create};

    let name = format!("{}{}-{}", process_prefix(), token.world, token.export);
    Ok(hand_over(memfd_create(name, MemfdFlags::CLOEXEC)?))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn open(_: Token) -> io::Result<OsHandle> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn token_of(descriptor: OsHandle) -> Option<Token> {
    token_behind(format!("/proc/self/fd/{}", descriptor.0).as_ref())
}

pub(crate) fn count_open(world: u64) -> usize {
    let links = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    links.filter_map(|link| token_behind(&link.path())).filter(|token| token.world == world).count()
}

fn token_behind(link: &Path) -> Option<Token> {
    let target = fs::read_link(link).ok()?;
    let (_, token) = target.to_str()?.split_once(&process_prefix())?;
    let (world, export) = token.trim_end_matches(" (deleted)").split_once('-')?;
    Some(Token { world: world.parse().ok()?, export: export.parse().ok()? })
}
