//! Advisory locks. They end with the last process that has the file open, however it dies.

use super::files;
use anyhow::{Context, Result};
use std::fs::File;
use std::path::Path;

/// Waits for the lock.
pub fn acquire(path: &Path) -> Result<File> {
    let file = files::open_private(path)?;
    fs2::FileExt::lock_exclusive(&file).with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(file)
}

/// `None` if another holds the lock.
pub fn try_acquire(path: &Path) -> Result<Option<File>> {
    let file = files::open_private(path)?;
    match fs2::FileExt::try_lock_exclusive(&file) {
        Ok(()) => Ok(Some(file)),
        Err(error) if error.kind() == fs2::lock_contended_error().kind() => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

/// Frees the lock even where another process still shares the open file.
pub fn release(file: &File) -> Result<()> {
    fs2::FileExt::unlock(file).context("cannot release the sampler's lock")
}
