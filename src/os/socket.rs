//! The sampler's socket. A connection is only a hint to look at the database.

use anyhow::{Context, Result};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

const NAME: &str = "sampler.sock";

/// A socket's address holds 107 bytes, and a folder's path may be longer.
fn at_short_path<T>(folder: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    act(format!("/proc/self/fd/{}/{NAME}", folder.as_raw_fd()).into())
}

/// Only for the holder of the sampler's lock, since it replaces the socket.
pub fn listen(folder: &Path) -> Result<UnixListener> {
    at_short_path(folder, |path| {
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    })
    .with_context(|| format!("cannot listen on {}", folder.join(NAME).display()))
}

/// A sampler that is not listening yet reads the database when it starts, so failure is harmless.
pub fn hint(folder: &Path) {
    let _ = at_short_path(folder, UnixStream::connect);
}
