//! A damaged database is set aside, never deleted, and a new one takes its place.

use super::{NodeStore, with_side_files};
use crate::os::{lock, log};
use crate::store::packed::Unreadable;
use anyhow::{Context, Result};
use rusqlite::ErrorCode;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

impl NodeStore {
    pub fn is_damage(error: &anyhow::Error) -> bool {
        let code = error.chain().find_map(|cause| cause.downcast_ref::<rusqlite::Error>()?.sqlite_error_code());
        matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
            || error.chain().any(|cause| cause.is::<Unreadable>())
    }

    /// Runs `work`, and again on a new database if this one proves damaged.
    pub fn with_recovery<T>(state_dir: &Path, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let inode = Self::inode(state_dir);
        match Self::open(state_dir).and_then(|store| work(&store)) {
            Err(error) if Self::is_damage(&error) => {
                Self::set_aside(state_dir, inode, &error)?;
                work(&Self::open(state_dir)?)
            }
            result => result,
        }
    }

    /// Tells one database file from its replacement.
    pub fn inode(state_dir: &Path) -> Option<u64> {
        Some(Self::path_in(state_dir).metadata().ok()?.ino())
    }

    /// Does nothing if another process has already replaced the file that had this inode.
    pub fn set_aside(state_dir: &Path, inode: Option<u64>, why: &anyhow::Error) -> Result<()> {
        let _alone = lock::acquire(&state_dir.join("migrate.lock"))?;
        if inode.is_none() || Self::inode(state_dir) != inode {
            return Ok(());
        }
        let aside = state_dir.join(format!("damaged-{}.db", chrono::Utc::now().format("%Y%m%dT%H%M%S%.3f")));
        // The database goes last: a new one must not meet the old one's log.
        for (from, to) in with_side_files(&Self::path_in(state_dir)).into_iter().zip(with_side_files(&aside)).rev() {
            if from.exists() {
                std::fs::rename(&from, &to).with_context(|| format!("cannot set {} aside", from.display()))?;
            }
        }
        log::warn(format_args!("the database is damaged ({why:#}); it is kept as {}", aside.display()));
        Ok(())
    }
}
