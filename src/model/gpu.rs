//! What a GPU is, as opposed to what it does.

use serde::{Deserialize, Serialize};

/// A whole card or one MIG instance. The UUID is its identity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuInfo {
    pub uuid: String,
    pub name: Option<String>,
    /// The card's number in `nvidia-smi`.
    pub index: u32,
    /// The N of the card's `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub memory_total_mib: Option<u32>,
    /// The CPUs on the card's NUMA node; empty if unknown.
    pub local_cpus: Vec<u32>,
    pub mig: Option<MigInstance>,
}

impl GpuInfo {
    /// `2`, or `2.1` for a MIG instance.
    pub fn number(&self) -> String {
        self.mig.as_ref().map_or(self.index.to_string(), |mig| format!("{}.{}", self.index, mig.number))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MigInstance {
    pub card_uuid: String,
    /// The instance's number on its card in `nvidia-smi -L`.
    pub number: u32,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    /// Its compute slices over the card's.
    pub card_fraction: Option<f64>,
}

/// The node's GPUs in `nvidia-smi`'s order.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// Counts the cards that did not answer too.
    pub card_count: u32,
    pub gpus: Vec<GpuInfo>,
}
