//! The sampler's sockets. They are two, so that users who flood theirs cannot hold up a hook.

use anyhow::{Context, Result};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub struct Socket {
    name: &'static str,
    mode: u32,
}

/// A connection is only a hint to look at the database.
pub const HINTS: Socket = Socket { name: "hints.sock", mode: 0o600 };
pub const QUERIES: Socket = Socket { name: "sampler.sock", mode: 0o666 };

/// A socket's address holds 107 bytes, and a folder's path may be longer.
fn at_short_path<T>(folder: &Path, socket: Socket, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::options().read(true).custom_flags(nix::libc::O_PATH).open(folder)?;
    act(format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), socket.name).into())
}

/// Only for the holder of the sampler's lock, since it replaces the socket.
pub fn listen(folder: &Path, socket: Socket) -> Result<UnixListener> {
    withdraw(folder, socket);
    at_short_path(folder, socket, |path| {
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(socket.mode))?;
        Ok(listener)
    })
    .with_context(|| format!("cannot listen on {}", folder.join(socket.name).display()))
}

/// Only for the holder of the sampler's lock.
pub fn withdraw(folder: &Path, socket: Socket) {
    let _ = std::fs::remove_file(folder.join(socket.name));
}

pub fn connect(folder: &Path, socket: Socket) -> io::Result<UnixStream> {
    at_short_path(folder, socket, UnixStream::connect)
}

/// Never waits. A sampler that is not listening yet reads the database when it starts, so failure is harmless.
pub fn hint(folder: &Path) {
    let _ = at_short_path(folder, HINTS, |path| {
        let client = socket::socket(
            AddressFamily::Unix,
            SockType::Stream,
            SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
            None,
        )?;
        Ok(socket::connect(client.as_raw_fd(), &UnixAddr::new(&path)?)?)
    });
}

pub fn peer_uid(stream: &UnixStream) -> Option<u32> {
    Some(socket::getsockopt(stream, sockopt::PeerCredentials).ok()?.uid())
}
