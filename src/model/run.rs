//! A run: one attempt of one job on one node.

use super::gpu::GpuInfo;
use super::process::{Evidence, Process};
use super::record::Span;
use super::{hostlist, units};
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

pub type RunId = i64;

/// Each part has one writer: the prolog, the sampler or the epilog.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub id: RunId,
    pub launch: Launch,
    pub observed: Observed,
    pub ending: Ending,
    pub start_ms: i64,
    pub end_ms: Option<i64>,
    /// Added to a time on the node clock, gives Unix time.
    pub unix_offset_ms: i64,
}

impl Run {
    pub fn time(&self, node_ms: i64) -> DateTime<Utc> {
        units::unix_time(node_ms + self.unix_offset_ms)
    }

    pub fn span(&self, (from_ms, to_ms): (i64, i64)) -> Span {
        Span { from: self.time(from_ms), to: self.time(to_ms) }
    }
}

/// What a hook's environment says of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub kind: JobKind,
    pub cluster: Option<String>,
    pub job_id: String,
    pub sluid: Option<String>,
    pub het_job_id: Option<u32>,
    pub within_job_id: Option<String>,
    pub attempt: u32,
    pub uid: u32,
    pub gid: Option<u32>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub node: String,
    pub node_list: String,
    pub node_count: u32,
    pub cpus: Option<u32>,
    pub slurm_start_unix_s: Option<i64>,
    /// Its time limit when it started.
    pub slurm_end_unix_s: Option<i64>,
    pub work_dir: Option<OsString>,
    /// As typed: relative, and with `%` patterns unexpanded.
    pub stdout: Option<OsString>,
    pub wish: Wish,
    /// `SLURM_JOB_GPUS`.
    pub gpu_positions: Vec<u32>,
    /// `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: Vec<String>,
    /// The job holds every GPU that the driver shows.
    pub whole_node: bool,
    pub mps_pct: Option<f64>,
    pub slurm: Option<SlurmInstall>,
    pub presence: Presence,
    /// The prolog cannot have seen a job that started before this.
    pub hooks_since_unix_s: Option<i64>,
}

impl Launch {
    pub fn has_gpus(&self) -> bool {
        self.whole_node || !self.gpu_positions.is_empty() || !self.visible_devices.is_empty()
    }

    /// The first node writes the job's one report.
    pub fn is_first_node(&self) -> bool {
        self.node_count <= 1 || hostlist::expand(&self.node_list).is_none_or(|nodes| nodes.first() == Some(&self.node))
    }

    pub fn is_named(&self, id_or_sluid: &str) -> bool {
        id_or_sluid == self.job_id || Some(id_or_sluid) == self.sluid.as_deref()
    }

    /// Unknown for a process that `/proc` did not show.
    pub fn owns(&self, process: &Process) -> Option<bool> {
        let uid = process.uid?;
        let Some(claim) = &process.claim else {
            return Some(false);
        };
        let named = self.is_named(&claim.job);
        Some(match claim.by {
            // Anyone can set a variable. In a heterogeneous step it names the first component.
            Evidence::Environment => {
                uid == self.uid && (named || self.het_job_id.is_some_and(|id| id.to_string() == claim.job))
            }
            _ => named,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    /// `sbatch`.
    #[default]
    Batch,
    /// `srun` or `salloc`.
    Interactive,
    /// `gpueff run`.
    Command,
    /// `gpueff demo`.
    Replay,
}

/// Whether the job's start was seen on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    #[default]
    Recorded,
    /// The job held the node and started nothing on it, so Slurm ran no prolog there.
    NoStep,
    /// The job ran there, but the prolog did not record it.
    StartMissed,
}

/// What the job's `--comment` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wish {
    #[default]
    SiteDefault,
    NoReport,
    Html,
}

/// Where to find the Slurm that ran a hook.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlurmInstall {
    pub conf: OsString,
    pub search_path: OsString,
    /// Whether slurmd ran the hook, and not a person.
    pub under_daemon: bool,
}

/// What the sampler learns while the job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observed {
    pub facts: JobFacts,
    pub host: Option<HostUsage>,
    pub driver: Option<String>,
    /// Whether the run's GPUs have been worked out.
    pub located: bool,
    /// The job may hold GPUs beyond those known.
    pub list_incomplete: bool,
    /// Why data is missing, as sentences for the job's owner.
    pub problems: Vec<String>,
}

/// What the hooks are never told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFacts {
    pub name: Option<String>,
    pub array: Option<ArrayTask>,
    /// Whether `array` is certain, be it present or absent.
    pub array_settled: bool,
    pub output: Option<OsString>,
    pub started_unix_s: Option<i64>,
}

impl JobFacts {
    /// Whether the controller could add nothing that a report needs.
    pub fn is_complete(&self, launch: &Launch) -> bool {
        // An allocation's prolog waits for its first step, and before 23.02 is not told when the job began.
        let has_start = launch.kind == JobKind::Batch || launch.slurm_start_unix_s.or(self.started_unix_s).is_some();
        self.name.is_some() && self.array_settled && has_start
    }

    pub fn fill_from(&mut self, other: Self) {
        self.name = self.name.take().or(other.name);
        self.started_unix_s = self.started_unix_s.or(other.started_unix_s);
        self.output = self.output.take().or(other.output);
        if !self.array_settled {
            (self.array, self.array_settled) = (other.array, other.array_settled);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ArrayTask {
    pub job_id: u32,
    pub task_id: u32,
}

/// The job's use of the node so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostUsage {
    pub at_ms: i64,
    pub cpu_s: Option<f64>,
    /// The CPUs that the job may run on; empty if unknown.
    pub cpu_set: Vec<u32>,
    pub memory_peak_mib: Option<f64>,
    pub memory_limit_mib: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// As the epilog saw it: above the attempt if the job was requeued.
    pub restart_count: Option<u32>,
    /// As the epilog saw it, which after a requeue may not be as the prolog did.
    pub slurm_start_unix_s: Option<i64>,
    /// Set if the run was closed without its epilog.
    pub missed: Option<MissedEnd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissedEnd {
    Reboot,
    NoEpilog,
}

/// A GPU that a run was given, or took.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub gpu: Option<GpuInfo>,
    pub slurm_index: Option<u32>,
    pub resolved_by: Resolution,
    pub allocated: bool,
    /// The fraction of this GPU that the job holds.
    pub part: Option<f64>,
}

impl Grant {
    pub fn uuid(&self) -> Option<&str> {
        self.gpu.as_ref().map(|gpu| gpu.uuid.as_str())
    }

    /// Whether other jobs may work on this GPU too.
    pub fn is_shared(&self) -> bool {
        self.part.is_none_or(|part| part < 1.0)
    }

    /// The fraction of a physical card that the job holds.
    pub fn card_share(&self) -> Option<f64> {
        match self.gpu.as_ref().and_then(|gpu| gpu.mig.as_ref()) {
            Some(mig) => Some(self.part? * mig.card_fraction?),
            None => self.part,
        }
    }
}

/// How a GPU was identified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// Slurm, or `CUDA_VISIBLE_DEVICES`, named its UUID.
    Uuid,
    /// Through the device file at that position in slurmd's list.
    DeviceFile,
    /// The number is a CUDA ordinal, which follows `nvidia-smi`'s order on this node.
    CudaOrdinal,
    /// By the site's `gpu_map`.
    SiteMap,
    /// The job holds all the node's GPUs.
    WholeNode,
    /// A process of the job was seen on it.
    Process,
    #[default]
    Unknown,
}

/// A grant with the samples that belong to it: those inside its window.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    /// `None` until it is stored.
    pub id: Option<i64>,
    pub grant: Grant,
    pub window: Window,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Window {
    pub from_ms: i64,
    pub to_ms: Option<i64>,
}

impl Window {
    pub fn contains(&self, start_ms: i64, end_ms: i64) -> bool {
        self.from_ms <= start_ms && self.to_ms.is_none_or(|to_ms| end_ms <= to_ms)
    }
}

/// A GPU in the site's `gpu_map`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a GPU's number in nvidia-smi, or its UUID")]
pub enum MappedGpu {
    Index(u32),
    Uuid(String),
}

/// The GPUs that a job was given, in the terms of whoever gave them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub slots: Vec<Slot>,
    pub numbering: Numbering,
    /// The job holds every GPU that the driver shows, and `slots` is empty.
    pub whole_node: bool,
    pub list_incomplete: bool,
    /// The node is known to have no shards or MPS, so two jobs never hold one GPU.
    pub exclusive: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slot {
    pub position: Option<u32>,
    pub uuid: Option<String>,
    pub file: Option<DeviceFile>,
    pub part: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceFile {
    Card {
        minor: u32,
    },
    /// `instance` is the GPU instance and the compute instance.
    Mig {
        minor: u32,
        instance: Option<(u32, u32)>,
    },
}

/// What a slot's position means to the job's programs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Numbering {
    /// The job can open only the device files at its positions.
    DeviceFiles,
    /// CUDA ordinals, in CUDA's default order: fastest first.
    FastestFirst,
    /// CUDA ordinals in PCI order.
    PciOrder,
    #[default]
    Unknown,
}
