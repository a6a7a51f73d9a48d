//! One GPU's part of a record.

use super::Levels;
use crate::model::process::{Evidence, ProcessKind};
use crate::model::run::Resolution;
use crate::model::sample::Metric;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuRecord {
    pub node: String,
    /// Null if it could not be told which GPU the job was given.
    pub uuid: Option<String>,
    pub name: Option<String>,
    /// The card's number in `nvidia-smi`.
    pub index: Option<u32>,
    /// The MIG instance's number on that card.
    pub mig_instance: Option<u32>,
    /// Its number in `SLURM_JOB_GPUS`.
    pub slurm_index: Option<u32>,
    pub resolved_by: Resolution,
    /// False for a GPU that the job used without being given it.
    pub allocated: bool,
    /// The fraction of a physical card that the job held.
    pub share: Option<f64>,
    /// The job started nothing on this GPU's node, so it left the GPU idle; nothing was measured.
    pub no_step: bool,
    /// Whether any of the job's CPUs are on this GPU's NUMA node.
    pub near_cpus: Option<bool>,
    pub held_s: Option<f64>,
    /// The part of `held_s` before the job started anything on this node. The job left the GPU idle then;
    /// the figures below are of the time after.
    pub before_step_s: f64,
    #[serde(flatten)]
    pub figures: Figures,
    /// Present where other jobs may use the GPU. The job's own utilization, power and energy are then
    /// estimates, and its memory is that of its processes.
    pub card: Option<CardTotals>,
    pub activity: Activity,
    /// Of a running job: the last sample, unless the GPU has fallen silent.
    pub latest: Option<Latest>,
    /// The job's own, and strangers; never those of jobs that share the GPU by right.
    pub processes: Vec<ProcessRecord>,
    /// Counted but not listed, past the limit of the list.
    pub processes_omitted: u64,
    pub steps: Vec<StepRecord>,
    pub steps_omitted: u64,
    pub events: Vec<EventRecord>,
    /// Spans with no readings. Past 32, the nearest are joined.
    pub gaps: Vec<Span>,
    pub timeline: Option<Timeline>,
}

impl GpuRecord {
    /// The node and `nvidia-smi`'s number: `gpu01:2`, or `gpu01:2.1` for a MIG instance.
    pub fn label(&self) -> String {
        match (self.index, self.mig_instance) {
            (Some(index), Some(instance)) => format!("{}:{index}.{instance}", self.node),
            (Some(index), None) => format!("{}:{index}", self.node),
            (None, _) => format!("{}:?", self.node),
        }
    }

    pub fn gpu_hours(&self) -> Option<f64> {
        Some(self.share? * self.held_s? / 3600.0)
    }

    /// The time in which it is known whether the job kept the GPU busy.
    pub fn known_s(&self) -> f64 {
        self.activity.measured_s + self.before_step_s
    }

    /// Mean utilization of what the job held, counting the time before its first step as idle.
    pub fn busy_pct(&self) -> Option<f64> {
        if self.no_step {
            return Some(0.0);
        }
        let measured_part = if self.before_step_s > 0.0 { self.activity.measured_s / self.known_s() } else { 1.0 };
        Some(self.of_share(self.figures.util_pct.mean?) * measured_part)
    }

    /// The measured time since its last work, or since the start if it has had none.
    pub fn idle_now_s(&self) -> Option<f64> {
        if self.activity.work.is_some() { self.activity.idle_end_s } else { self.activity.idle_start_s }
    }

    fn known_gpu_hours(&self) -> Option<f64> {
        Some(self.share? * self.known_s().min(self.held_s?) / 3600.0)
    }

    pub fn busy_gpu_hours(&self) -> Option<f64> {
        Some(self.known_gpu_hours()? * self.busy_pct()? / 100.0)
    }

    pub fn idle_gpu_hours(&self) -> Option<f64> {
        Some(self.known_gpu_hours()? - self.busy_gpu_hours()?)
    }

    /// A utilization as a percentage of what the job held: a quarter of a card, 20% busy, is 80% used.
    pub fn of_share(&self, util_pct: f64) -> f64 {
        match (&self.card, self.share) {
            (Some(_), Some(share)) if share > 0.0 && self.mig_instance.is_none() => (util_pct / share).min(100.0),
            _ => util_pct,
        }
    }
}

/// The figures that a GPU and a whole job both have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// The share of the time with readings.
    pub coverage_pct: f64,
    pub util_pct: Utilization,
    pub memory_mib: Memory,
    pub energy_j: Option<f64>,
    pub energy_source: Option<EnergySource>,
    /// The share of the time that `energy_j` covers.
    pub energy_coverage_pct: f64,
    pub metrics: BTreeMap<Metric, Spread>,
    pub throttle_pct: Throttle,
    pub ecc_errors: EccErrors,
    pub pcie_replays: Option<u64>,
    pub xid_errors: Option<u64>,
    /// The job's own. A process on several GPUs counts once for the job.
    pub process_count: Option<u64>,
    pub health: Option<Health>,
}

impl Figures {
    pub fn mean(&self, metric: Metric) -> Option<f64> {
        self.metrics.get(&metric)?.mean
    }
}

/// The share of time in which some kernel was running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Utilization {
    pub mean: Option<f64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// Of one-second means. For a job, the mean over its GPUs.
    pub median: Option<f64>,
    /// Of one-second means. For a job, the mean over its GPUs.
    pub p95: Option<f64>,
    /// The mean between the first work and the last.
    pub active_mean: Option<f64>,
}

/// For a job, `peak` and `total` are those of its fullest GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub peak: Option<f64>,
    pub mean: Option<f64>,
    pub total: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    pub mean: Option<f64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EnergySource {
    /// The GPU's energy counter.
    Counter,
    /// Power readings, integrated.
    Power,
    /// The counter for part of the time.
    Mixed,
}

/// The share of time at reduced clocks, by reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Throttle {
    pub power: Option<f64>,
    pub thermal: Option<f64>,
    /// The card's emergency brake.
    pub hardware: Option<f64>,
    pub reliability: Option<f64>,
    pub board_limit: Option<f64>,
    pub low_utilization: Option<f64>,
    pub sync_boost: Option<f64>,
}

/// New during the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EccErrors {
    pub corrected: Option<u64>,
    pub uncorrected: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    /// Slowed by heat or by the hardware, or an XID error of unclear cause.
    Warning,
    /// Uncorrected ECC errors, a lost GPU, or an XID error of the hardware.
    Failure,
}

/// Of all the GPU's tenants together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CardTotals {
    pub util_pct: Utilization,
    pub memory_mib: Memory,
    pub energy_j: Option<f64>,
    pub metrics: BTreeMap<Metric, Spread>,
    pub latest: Option<Latest>,
}

/// Means over one sample, but for the memory, which is its peak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latest {
    pub util_pct: Option<f64>,
    pub memory_mib: Option<f64>,
    pub power_w: Option<f64>,
    pub temperature_c: Option<f64>,
}

/// When the GPU worked. Only measured time counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Activity {
    /// The time for which utilization is known.
    pub measured_s: f64,
    pub busy_s: Option<f64>,
    /// From the first work to the last.
    pub work: Option<Span>,
    /// Before the first work; all the time, if there was none.
    pub idle_start_s: Option<f64>,
    pub idle_middle_s: Option<f64>,
    pub idle_end_s: Option<f64>,
    /// Mean memory held after the last work.
    pub idle_end_memory_mib: Option<f64>,
    /// The longest stretch that was fully busy with no memory traffic and flat power.
    pub longest_spin: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    pub from: DateTime<Utc>,
    pub to: DateTime<Utc>,
}

impl Span {
    pub fn seconds(&self) -> f64 {
        crate::model::units::seconds_between(self.from, self.to)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.from < other.to && other.from < self.to
    }

    pub fn union(self, other: Self) -> Self {
        Self { from: self.from.min(other.from), to: self.to.max(other.to) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProcessRecord {
    pub pid: u32,
    /// Null if `/proc` did not show the process.
    pub own: Option<bool>,
    /// An MPS server or a display server.
    pub service: bool,
    pub kind: ProcessKind,
    /// Of another's process, this and the next four are shown to the admin alone.
    pub name: Option<String>,
    pub uid: Option<u32>,
    pub job_id: Option<String>,
    pub step: Option<String>,
    pub attributed_by: Option<Evidence>,
    pub seen: Span,
    pub peak_memory_mib: Option<f64>,
    /// The mean while it was on the GPU; an estimate where several processes ran at once.
    pub util_pct: Option<f64>,
    pub memory_util_pct: Option<f64>,
}

impl ProcessRecord {
    pub fn is_foreign(&self) -> bool {
        self.own == Some(false) && !self.service
    }
}

/// A job step's processes on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepRecord {
    pub step: String,
    pub seen: Span,
    pub peak_memory_mib: Option<f64>,
}

/// Repeats of one event are counted in its first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EventRecord {
    pub kind: EventKind,
    /// The XID.
    pub code: Option<u64>,
    pub meaning: String,
    pub at: DateTime<Utc>,
    pub last_at: DateTime<Utc>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Xid,
    GpuLost,
}

/// At most 180 equal buckets, the last one perhaps cut short. A series that was never measured is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timeline {
    pub span: Span,
    pub bucket_s: f64,
    pub util_pct: Levels,
    /// The busiest second in each bucket.
    pub util_peak_pct: Levels,
    pub sm_active_pct: Levels,
    pub tensor_pct: Levels,
    pub memory_peak_mib: Levels,
    pub power_w: Levels,
    pub power_peak_w: Levels,
}
