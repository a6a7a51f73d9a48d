//! Files that may be on a network file system, or in a folder that others can write.

use anyhow::{Context, Result, bail, ensure};
use nix::libc;
use nix::sys::statfs;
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

/// Who may read a new file, beside its owner.
#[derive(Clone, Copy)]
pub enum Readers<'a> {
    Nobody,
    All,
    AllMayRun,
    /// Those who can read this one.
    Like(&'a Metadata),
}

/// Replaces `path` at once, and never follows a link there.
pub fn write_atomic(path: &Path, content: &[u8], readers: Readers) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut temporary = tempfile::Builder::new().prefix(".gpueff-").tempfile_in(folder).map_err(without_name)?;
        temporary.as_file_mut().write_all(content)?;
        let read_bits = match readers {
            Readers::Nobody => 0,
            Readers::All => 0o044,
            Readers::AllMayRun => 0o155,
            Readers::Like(like) if temporary.as_file().metadata()?.gid() == like.gid() => like.mode() & 0o044,
            Readers::Like(like) => {
                if like.mode() & 0o044 == 0o044 {
                    0o044
                } else {
                    0
                }
            }
        };
        if read_bits != 0 {
            temporary.as_file().set_permissions(Permissions::from_mode(0o600 | read_bits))?;
        }
        // NFS reports a full quota only at close.
        let (file, temporary_path) = temporary.into_parts();
        nix::unistd::close(file)?;
        Ok(temporary_path.persist(path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Whether a file can be made in the folder.
pub fn try_writing_in(folder: &Path) -> std::io::Result<()> {
    tempfile::tempfile_in(folder).map(drop).map_err(without_name)
}

/// A temporary file's name would only confuse.
fn without_name(error: std::io::Error) -> std::io::Error {
    match error.kind() {
        std::io::ErrorKind::NotFound => std::io::Error::new(error.kind(), "there is no such folder"),
        kind => kind.into(),
    }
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
    read_opened(open_regular(path, File::options().read(true))?, path, limit_mib)
}

pub fn read_opened(file: File, path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let (length, limit) = (file.metadata()?.len(), limit_mib << 20);
    ensure!(length <= limit, "{} is larger than the limit of {limit_mib} MiB", path.display());
    let mut content = Vec::with_capacity(length as usize + 1);
    file.take(limit).read_to_end(&mut content).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(content)
}

/// SQLite's locks and shared memory do not hold across hosts.
pub fn refuse_network_file_system(folder: &Path) -> Result<()> {
    const SHARED: [(u32, &str); 12] = [
        (0x6969, "NFS"),
        (0x517b, "SMB"),
        (0xff53_4d42, "CIFS"),
        (0xfe53_4d42, "SMB"),
        (0x0bd0_0bd0, "Lustre"),
        (0x4750_4653, "GPFS"),
        (0x1983_0326, "BeeGFS"),
        (0x00c3_6400, "CephFS"),
        (0xaad7_aaea, "PanFS"),
        (0x1803_1977, "WekaFS"),
        (0x5346_414f, "AFS"),
        (0x6573_5546, "a FUSE file system"),
    ];
    let magic = file_system(folder)?.filesystem_type().0 as u32;
    match SHARED.iter().find(|(shared, _)| *shared == magic) {
        Some((_, name)) => bail!("{} is on {name}, where SQLite cannot be written safely", folder.display()),
        None => Ok(()),
    }
}

/// Whether the folder's files take up memory.
pub fn is_in_memory(folder: &Path) -> bool {
    file_system(folder).is_ok_and(|found| found.filesystem_type() == statfs::TMPFS_MAGIC)
}

fn file_system(folder: &Path) -> Result<statfs::Statfs> {
    statfs::statfs(folder).with_context(|| format!("cannot examine {}", folder.display()))
}

/// The path or the first folder above it that anyone but root and `owner` could change.
pub fn first_writable_by_others(path: &Path, owner: u32) -> Option<&Path> {
    const STICKY: u32 = 0o1000;
    let is_loose = |found: Metadata| {
        let others_write = found.mode() & 0o002 != 0 || (found.mode() & 0o020 != 0 && found.gid() != 0);
        ![0, owner].contains(&found.uid()) || (others_write && found.mode() & STICKY == 0)
    };
    path.ancestors().find(|path| path.metadata().is_ok_and(is_loose))
}
