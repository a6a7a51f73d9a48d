//! Files that may be on a network file system, or in a folder that others can write.

use anyhow::{Context, Result, ensure};
use nix::libc;
use std::fs::{DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
        .with_context(|| format!("cannot create the folder {}", path.display()))
}

/// Opens for appending, creating a file that only its owner can open.
pub fn open_private(path: &Path) -> Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces `path` at once, and never follows a link there. The file is readable by those who can
/// read the file `like`, or else by its owner alone.
pub fn write_atomic(path: &Path, content: &[u8], like: Option<&Metadata>) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut temporary = tempfile::Builder::new().prefix(".gpueff-").tempfile_in(folder)?;
        temporary.write_all(content)?;
        if let Some(like) = like {
            let same_group = temporary.as_file().metadata()?.gid() == like.gid();
            let readers = like.mode() & if same_group { 0o044 } else { 0o004 };
            temporary.as_file().set_permissions(Permissions::from_mode(0o600 | readers))?;
        }
        // NFS reports a full quota only at close.
        let (file, temporary_path) = temporary.into_parts();
        nix::unistd::close(file)?;
        Ok(temporary_path.persist(path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Opens a plain file; a FIFO in its place neither blocks nor is accepted.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> Result<File> {
    let file = options
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    ensure!(file.metadata()?.is_file(), "{} is not a plain file", path.display());
    Ok(file)
}

pub fn read_bounded(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let file = open_regular(path, File::options().read(true))?;
    let (length, limit) = (file.metadata()?.len(), limit_mib << 20);
    ensure!(length <= limit, "{} is larger than the limit of {limit_mib} MiB", path.display());
    let mut content = Vec::with_capacity(length as usize + 1);
    file.take(limit).read_to_end(&mut content).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(content)
}
