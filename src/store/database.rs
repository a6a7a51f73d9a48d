//! A database that a person names: a node's, a cluster's file, or PostgreSQL.

use super::sql::{Sql, Value};
use super::sqlite::{self, Kind};
use crate::model::job_ref::JobRef;
use crate::os::files;
use anyhow::{Context, Result};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Readers and the one writer of a cluster's file wait for each other.
const BUSY_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(from = "String")]
pub enum Address {
    File(PathBuf),
    Postgres(String),
}

impl From<String> for Address {
    fn from(text: String) -> Self {
        if text.starts_with("postgres://") || text.starts_with("postgresql://") {
            Self::Postgres(text)
        } else {
            Self::File(text.into())
        }
    }
}

/// Never with a password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Postgres(url) => {
                let place = url.rsplit_once('@').or(url.split_once("://")).unwrap_or_default().1;
                write!(f, "postgres://{}", place.split('?').next().unwrap_or_default())
            }
        }
    }
}

pub struct Database {
    sql: Box<dyn Sql>,
    is_nodes: bool,
}

#[cfg(not(feature = "postgres"))]
fn connect(_: &str, _: bool) -> Result<Box<dyn Sql>> {
    anyhow::bail!("this gpueff was built without PostgreSQL; build it with --features postgres")
}

#[cfg(feature = "postgres")]
use super::postgres::connect;

impl Database {
    pub fn open(address: &Address) -> Result<Self> {
        match address {
            Address::Postgres(url) => {
                Ok(Self { sql: connect(url, false).with_context(|| format!("cannot use {address}"))?, is_nodes: false })
            }
            Address::File(path) => {
                let (connection, kind) = sqlite::open_existing(path)?;
                connection.busy_timeout(BUSY_WAIT)?;
                Ok(Self { sql: Box::new(connection), is_nodes: kind == Kind::Node })
            }
        }
    }

    /// A cluster's database, which is created if need be.
    pub fn open_for_writing(address: &Address) -> Result<Self> {
        let sql: Box<dyn Sql> = match address {
            Address::Postgres(url) => connect(url, true).with_context(|| format!("cannot use {address}"))?,
            Address::File(path) => {
                let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
                anyhow::ensure!(folder.is_dir(), "there is no folder {}; create it first", folder.display());
                files::refuse_network_file_system(folder)
                    .context("keep the database on a local disk, or use PostgreSQL")?;
                let connection = sqlite::open(path, Kind::Cluster)?;
                connection.busy_timeout(BUSY_WAIT)?;
                // A spool file is removed once it is committed, so a commit must survive a power cut.
                connection.execute_batch("PRAGMA synchronous = EXTRA; PRAGMA cache_size = -65536")?;
                Box::new(connection)
            }
        };
        Ok(Self { sql, is_nodes: false })
    }

    pub fn sql(&self) -> &dyn Sql {
        &*self.sql
    }

    pub fn is_nodes(&self) -> bool {
        self.is_nodes
    }

    /// Whatever is read in `work` is of one moment.
    pub fn consistently<T>(&self, work: impl FnOnce(&dyn Sql) -> Result<T>) -> Result<T> {
        self.sql.run("BEGIN", &[])?;
        let result = work(self.sql());
        self.sql.run("ROLLBACK", &[]).and(result)
    }

    /// Rows of `job_samples`, of one job or of all. Only a node's database has any.
    pub fn each_sample(&self, job: Option<&JobRef>, visit: &mut dyn FnMut(&[Value]) -> Result<()>) -> Result<()> {
        let select = format!("SELECT {} FROM job_samples", SAMPLE_COLUMNS.join(", "));
        match job {
            _ if !self.is_nodes => Ok(()),
            None => self.sql.each_row(&select, &[], visit),
            Some(_) => {
                let mut ids: Vec<String> =
                    super::ledger::find(self.sql(), job)?.into_iter().map(|(id, _)| id).collect();
                ids.dedup();
                ids.iter()
                    .try_for_each(|id| self.sql.each_row(&format!("{select} WHERE job_id = ?1"), &[id.into()], visit))
            }
        }
    }
}

pub const SAMPLE_COLUMNS: [&str; 24] = [
    "cluster",
    "job_id",
    "attempt",
    "node",
    "gpu_uuid",
    "gpu_index",
    "with_other_jobs",
    "started_at",
    "ended_at",
    "elapsed_s",
    "length_s",
    "measured_s",
    "util_pct",
    "util_max_pct",
    "memory_util_pct",
    "memory_mean_mib",
    "memory_peak_mib",
    "power_w",
    "temperature_c",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "sm_active_pct",
    "tensor_pct",
    "dram_pct",
];
