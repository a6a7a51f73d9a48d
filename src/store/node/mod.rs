//! A node's database: the whole state of the recorder.

mod damage;
mod deliveries;
mod holdings;
mod runs;
mod samples;
mod upkeep;

pub use deliveries::{Delivery, Destination};
pub use upkeep::Retention;

use super::packed::Unreadable;
use super::sql::Sql;
use super::sqlite::{self, Kind};
use crate::model::run::MissedEnd;
use crate::os::clock::{self, Clock};
use crate::os::files;
use anyhow::{Context, Result};
use rusqlite::Connection;
use std::path::{Path, PathBuf};

pub struct NodeStore {
    connection: Connection,
}

impl NodeStore {
    pub fn path_in(state_dir: &Path) -> PathBuf {
        state_dir.join("gpueff.db")
    }

    pub fn open(state_dir: &Path) -> Result<Self> {
        files::create_dir(state_dir, 0o755)?;
        files::refuse_network_file_system(state_dir).context("set state_dir to a folder on the node's own disk")?;
        let connection = sqlite::open(&Self::path_in(state_dir), Kind::Node)?;
        connection.execute_batch("PRAGMA cache_size = -512")?;
        Ok(Self { connection })
    }

    /// For a recorder whose samples nobody will query.
    pub fn in_memory() -> Result<Self> {
        Ok(Self { connection: sqlite::in_memory(Kind::Node)? })
    }

    pub fn sql(&self) -> &dyn Sql {
        &self.connection
    }

    /// All of `work`'s writes, or none.
    pub fn atomically<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        sqlite::write(&self.connection, work)
    }

    /// This boot's node clock. The first call after a boot closes the runs that the reboot cut off.
    pub fn clock(&self) -> Result<Clock> {
        let boot_id = clock::boot_id()?;
        let stored = || {
            anyhow::Ok(
                self.sql().integers("SELECT offset_ms FROM boots WHERE boot_id = ?1", &[(&boot_id).into()])?.pop(),
            )
        };
        if let Some(offset_ms) = stored()? {
            return Ok(Clock { offset_ms });
        }
        self.atomically(|| {
            if let Some(offset_ms) = stored()? {
                return Ok(Clock { offset_ms });
            }
            let latest_run_ms = self.sql().integers("SELECT max(coalesce(end_ms, start_ms)) FROM runs", &[])?.pop();
            let latest_sample_ms = self.latest_sample_ms()?;
            for (id, _) in self.unfinished_runs()?.into_iter().filter(|(_, end_ms)| end_ms.is_none()) {
                self.end_without_epilog(id, latest_sample_ms.unwrap_or(0), MissedEnd::Reboot)?;
            }
            // A wall clock that was set back must not make times repeat.
            let least_offset_ms = latest_run_ms.max(latest_sample_ms).map_or(i64::MIN, |ms| ms + 1 - clock::boot_ms());
            let offset_ms = Clock::from_wall().offset_ms.max(least_offset_ms);
            self.sql().run("DELETE FROM boots", &[])?;
            self.sql().run("INSERT INTO boots VALUES (?1, ?2)", &[(&boot_id).into(), offset_ms.into()])?;
            Ok(Clock { offset_ms })
        })
    }
}

fn with_side_files(database: &Path) -> [PathBuf; 3] {
    ["", "-wal", "-shm"].map(|suffix| {
        let mut path = database.as_os_str().to_owned();
        path.push(suffix);
        path.into()
    })
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

fn from_json<T: serde::de::DeserializeOwned>(row: &rusqlite::Row, column: &str) -> Result<T> {
    Ok(serde_json::from_slice(row.get_ref(column)?.as_bytes()?).map_err(|_| Unreadable)?)
}
