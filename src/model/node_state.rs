//! A node's GPUs now, as the spool shows them to every user: no more than `squeue` and `nvidia-smi` would.

use super::record::{GpuRecord, Record};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeState {
    pub node: String,
    pub at: DateTime<Utc>,
    pub gpus: Vec<HeldNow>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldNow {
    pub job_id: String,
    pub slurm_index: Option<u32>,
    pub index: Option<u32>,
    pub uuid: Option<String>,
    pub util_pct: Option<f64>,
    pub memory_mib: Option<f64>,
    /// Measured time since the job's last work on it, or since its start.
    pub idle_s: Option<f64>,
}

impl NodeState {
    pub fn of(node: &str, running: &[Record], at: DateTime<Utc>) -> Self {
        let held = |record: &Record, gpu: &GpuRecord| {
            let latest = gpu.latest;
            HeldNow {
                job_id: record.job.id.clone(),
                slurm_index: gpu.slurm_index,
                index: gpu.index,
                uuid: gpu.uuid.clone(),
                util_pct: latest.and_then(|latest| latest.util_pct),
                memory_mib: latest.and_then(|latest| latest.memory_mib),
                idle_s: latest.and_then(|_| gpu.idle_now_s()),
            }
        };
        let gpus = running.iter().flat_map(|record| record.allocated().map(|gpu| held(record, gpu)));
        Self { node: node.to_owned(), at, gpus: gpus.collect() }
    }
}
