//! Keeping the database small, and readable by the right people.

use super::NodeStore;
use anyhow::{Context, Result};
use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Few enough that a hook never waits long for the write lock.
const ROWS_A_TRANSACTION: i64 = 5000;
/// A repeated epilog is told by its run, so runs stay this much longer than their samples.
const RUN_KEPT_MS: i64 = 86_400_000;
/// Of the limit, so that the next upkeep has nothing to do.
const SHRUNK_TO: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// After a job's end.
    pub samples_ms: i64,
    pub database_bytes: u64,
}

impl NodeStore {
    /// Syncs, so it is not for hooks.
    pub fn keep_up(&self, retention: Retention, now_ms: i64) -> Result<()> {
        self.clear_journal(self.integer("SELECT min(start_ms) FROM runs WHERE finished = 0", &[])?.unwrap_or(now_ms))?;
        self.expire(now_ms - retention.samples_ms)?;
        if self.used_bytes()? > retention.database_bytes {
            self.shrink((retention.database_bytes as f64 * SHRUNK_TO) as u64)?;
        }
        self.compact_log()
    }

    /// Moves the write-ahead log into the database. Syncs.
    pub fn compact_log(&self) -> Result<()> {
        // Most of the log is a journal that has been folded. Pages that are given back first are not copied.
        for _ in (0..self.pragma("freelist_count")?).step_by(500) {
            self.sql().run("PRAGMA incremental_vacuum(500)", &[])?;
        }
        self.sql().run("PRAGMA wal_checkpoint(PASSIVE)", &[])?;
        // The next write restarts the log and syncs its header; that must not fall to a prolog.
        Ok(self.connection.pragma_update(None, "user_version", self.pragma("user_version")?)?)
    }

    fn expire(&self, cutoff_ms: i64) -> Result<()> {
        // Runs start in the order of their ids, so the first that is kept bounds what can go.
        const FIRST_KEPT: &str =
            "FROM runs WHERE finished = 0 OR end_ms >= ?1 OR id IN (SELECT run_id FROM deliveries) ORDER BY id LIMIT 1";
        let until_ms = self.integer(&format!("SELECT start_ms {FIRST_KEPT}"), &[cutoff_ms])?.unwrap_or(cutoff_ms);
        while self.drop_oldest_samples(until_ms.min(cutoff_ms))? {}
        let until_id =
            self.integer(&format!("SELECT id {FIRST_KEPT}"), &[cutoff_ms - RUN_KEPT_MS])?.unwrap_or(i64::MAX);
        while self.drop_oldest_runs(until_id)? {}
        Ok(())
    }

    fn drop_oldest_samples(&self, until_ms: i64) -> Result<bool> {
        self.delete_some(
            "samples WHERE (end_ms, gpu_id) IN (SELECT end_ms, gpu_id FROM samples WHERE end_ms <= ?1 LIMIT ?2)",
            until_ms,
        )
    }

    fn drop_oldest_runs(&self, until_id: i64) -> Result<bool> {
        self.delete_some("holdings WHERE run_id IN (SELECT id FROM runs WHERE id < ?1 LIMIT ?2)", until_id)?;
        self.delete_some("runs WHERE id IN (SELECT id FROM runs WHERE id < ?1 LIMIT ?2)", until_id)
    }

    /// Gives up the oldest samples, then the oldest jobs' detail. The rows of `jobs` and `job_gpus` stay.
    fn shrink(&self, limit_bytes: u64) -> Result<()> {
        let old_detail = |table: &str, rows: i64| {
            let finished = format!(
                "SELECT d.rowid FROM {table} d CROSS JOIN attempts a ON a.id = d.attempt_id WHERE a.ended_at IS NOT NULL"
            );
            self.delete_some(&format!("{table} WHERE rowid IN ({finished} LIMIT min(?1, ?2))"), rows)
        };
        while self.used_bytes()? > limit_bytes
            && (self.drop_oldest_samples(i64::MAX)?
                || old_detail("attempt_records", 50)?
                || old_detail("attempt_processes", ROWS_A_TRANSACTION)?)
        {}
        Ok(())
    }

    /// Returns whether anything was deleted.
    fn delete_some(&self, rows: &str, bound: i64) -> Result<bool> {
        let deleted = self.connection.execute(&format!("DELETE FROM {rows}"), [bound, ROWS_A_TRANSACTION])? > 0;
        if deleted {
            // Lets a waiting hook in, and keeps the log from growing by all that is deleted.
            self.sql().run("PRAGMA wal_checkpoint(PASSIVE)", &[])?;
        }
        Ok(deleted)
    }

    fn integer(&self, select: &str, parameters: &[i64]) -> Result<Option<i64>> {
        Ok(self.sql().integers(select, &parameters.iter().map(|&value| value.into()).collect::<Vec<_>>())?.pop())
    }

    fn pragma(&self, name: &str) -> Result<i64> {
        Ok(self.connection.pragma_query_value(None, name, |row| row.get(0))?)
    }

    fn used_bytes(&self) -> Result<u64> {
        Ok(((self.pragma("page_count")? - self.pragma("freelist_count")?) * self.pragma("page_size")?) as u64)
    }

    pub fn log_bytes(&self) -> u64 {
        self.connection
            .path()
            .and_then(|path| std::fs::metadata(format!("{path}-wal")).ok())
            .map_or(0, |file| file.len())
    }

    /// Lets a group read the database, or nobody but its owner.
    pub fn share_with(database: &Path, group: Option<u32>) -> Result<()> {
        for path in super::with_side_files(database) {
            let mode = Permissions::from_mode(if group.is_some() { 0o640 } else { 0o600 });
            match std::os::unix::fs::chown(&path, None, group).and_then(|()| std::fs::set_permissions(&path, mode)) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(error).with_context(|| format!("cannot set who may read {}", path.display()));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
