//! The record: what is kept of a job. Doc comments here become `schema/record.schema.json`.

mod gpu;
mod levels;

pub use gpu::*;
pub use levels::Levels;

use super::hostlist;
use super::job_ref::JobRef;
use super::run::{ArrayTask, JobKind, Presence};
use super::site::Site;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};

pub const VERSION: u32 = 1;

/// One attempt of one job, on one node or merged from several. A value that was not measured is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    #[schemars(extend("const" = VERSION))]
    pub version: u32,
    pub job: Job,
    pub summary: Summary,
    /// All that apply, costliest first.
    pub findings: Vec<Finding>,
    /// The nodes that have reported.
    pub nodes: Vec<Node>,
    pub gpus: Vec<GpuRecord>,
    /// Of a requeued job, oldest first.
    pub earlier_attempts: Vec<Brief>,
    pub site: Site,
}

impl Record {
    pub fn allocated(&self) -> impl Iterator<Item = &GpuRecord> + Clone {
        self.gpus.iter().filter(|gpu| gpu.allocated)
    }

    /// The job's nodes that have not reported. Empty if its node list is unreadable.
    pub fn missing_nodes(&self) -> Vec<String> {
        let reported: HashSet<&str> = self.nodes.iter().map(|node| node.name.as_str()).collect();
        let mut names = hostlist::expand(&self.job.node_list).unwrap_or_default();
        names.retain(|name| !self.is_complete() && !reported.contains(name.as_str()));
        names
    }

    /// The distinct models of its GPUs.
    pub fn models(&self) -> Vec<&str> {
        let names: BTreeSet<&str> = self.allocated().filter_map(|gpu| gpu.name.as_deref()).collect();
        names.into_iter().collect()
    }

    pub fn is_complete(&self) -> bool {
        self.nodes.len() >= self.job.node_count as usize
    }

    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        // Checking the whole text at once is faster than the parser's check of each string.
        let json = str::from_utf8(json).map_err(|error| format!("not a whole record ({error})"))?;
        let parsed = serde_json::from_str::<Self>(json);
        let version = match &parsed {
            Ok(record) => Some(record.version),
            Err(_) => serde_json::from_str::<Versioned>(json).ok().map(|head| head.version),
        };
        match version {
            Some(version) if version > VERSION => Err(format!("a record of version {version} needs a newer gpueff")),
            _ => parsed
                .map_err(|error| error.to_string())
                .and_then(Self::checked)
                .map_err(|why| format!("not a whole record ({why})")),
        }
    }

    /// What the rest of the program takes for granted.
    fn checked(self) -> Result<Self, String> {
        const MOST_ERRORS: u64 = 1 << 40;
        let job = &self.job;
        let are_counts_real = |gpu: &GpuRecord| {
            let Figures { ecc_errors: ecc, pcie_replays, xid_errors, process_count, .. } = &gpu.figures;
            let counts = [ecc.corrected, ecc.uncorrected, *pcie_replays, *xid_errors, *process_count];
            counts
                .into_iter()
                .flatten()
                .chain([gpu.processes_omitted, gpu.steps_omitted])
                .all(|count| count < MOST_ERRORS)
        };
        let fault = match () {
            () if self.version != VERSION => "its version is unknown",
            () if job.id.is_empty() || !job.id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') => {
                "its job id is malformed"
            }
            () if self.nodes.is_empty() => "it has no node",
            () if !job
                .started_at
                .into_iter()
                .chain([job.ended_at])
                .all(|time| u32::try_from(time.timestamp()).is_ok()) =>
            {
                "its times are impossible"
            }
            () if job.attempt == u32::MAX || !self.gpus.iter().all(are_counts_real) => "its counts are impossible",
            () => return Ok(self),
        };
        Err(fault.into())
    }

    pub fn brief(&self) -> Brief {
        Brief { job: self.job.clone(), summary: self.summary.clone(), findings: self.findings.clone() }
    }

    /// Only the admin learns whose a foreign process was.
    pub fn for_owner(mut self) -> Self {
        for process in self.gpus.iter_mut().flat_map(|gpu| &mut gpu.processes) {
            if process.own != Some(true) && !process.service {
                (process.name, process.uid, process.job_id) = (None, None, None);
                (process.step, process.attributed_by) = (None, None);
            }
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// Slurm's raw job id, which each array task and heterogeneous component has its own of.
    pub id: String,
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub uid: u32,
    /// 0 for the first, and one more after each requeue.
    pub attempt: u32,
    pub kind: JobKind,
    pub name: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub array: Option<ArrayTask>,
    pub het: Option<HetComponent>,
    /// Of a `gpueff run`: the Slurm job that it ran in.
    pub within_job_id: Option<String>,
    pub node_list: String,
    pub node_count: u32,
    pub started_at: Option<DateTime<Utc>>,
    /// For a running job, the end of the data.
    pub ended_at: DateTime<Utc>,
    pub elapsed_s: Option<f64>,
    pub state: State,
    /// As `sacct` has it, in lower case. Known only where `collect` could ask.
    pub slurm_state: Option<String>,
    /// Null where Slurm said 0, which it also says of a cancelled or timed-out job.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
}

impl Job {
    /// An array's id names each of its tasks.
    pub fn is_named(&self, name: &JobRef) -> bool {
        let is_id = |id: &String| *id == self.id || self.array.is_some_and(|array| id.parse() == Ok(array.job_id));
        *name == self.reference() || matches!(name, JobRef::Id(id) if is_id(id))
    }

    /// Slurm's own word where it is known.
    pub fn state_word(&self) -> String {
        self.slurm_state.clone().unwrap_or_else(|| super::word(self.state))
    }

    /// The job as `squeue` names it.
    pub fn reference(&self) -> JobRef {
        match (self.array, self.het) {
            (Some(array), _) => JobRef::Task(array.job_id, array.task_id),
            (None, Some(het)) => JobRef::Component(het.job_id, het.offset),
            (None, None) => JobRef::Id(self.id.clone()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HetComponent {
    pub job_id: u32,
    pub offset: u32,
}

/// When nodes disagree, the later variant wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Completed, cancelled or out of time: a node is not told which.
    #[default]
    Ended,
    /// With a signal or a non-zero exit code.
    Failed,
    Requeued,
    Running,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Node {
    pub name: String,
    pub presence: Presence,
    /// When its prolog ran.
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: DateTime<Utc>,
    /// The run was closed without its epilog, so `ended_at` is approximate.
    pub end_missed: bool,
    pub driver: Option<String>,
    /// CPUs given to the job on this node.
    pub cpus: Option<u32>,
    /// Their mean use, in CPUs.
    pub cpus_used: Option<f64>,
    /// With shared memory, and without the page cache.
    pub memory_peak_mib: Option<f64>,
    pub memory_limit_mib: Option<f64>,
    /// The job may hold more GPUs here than are listed.
    pub gpu_list_incomplete: bool,
    /// Why data is missing.
    pub problems: Vec<String>,
}

/// The allocated GPUs together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub gpus: usize,
    /// Shards and MIG instances count as the fraction of a card that they are.
    pub gpu_hours: Option<f64>,
    /// Busy, idle and unmeasured add up to `gpu_hours`.
    pub busy_gpu_hours: Option<f64>,
    pub idle_gpu_hours: Option<f64>,
    pub unmeasured_gpu_hours: Option<f64>,
    #[serde(flatten)]
    pub figures: Figures,
    pub cost: Option<f64>,
    pub co2_kg: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// `docs/findings.md` lists them.
    pub code: String,
    pub severity: Severity,
    pub message: String,
    /// How many GPUs it is about.
    pub gpus: usize,
    /// What it cost, where that can be told.
    pub gpu_hours: Option<f64>,
    /// The code of the finding that this one merely follows from.
    pub follows_from: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Note,
    Warning,
}

/// An attempt or an array task without its detail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Brief {
    pub job: Job,
    pub summary: Summary,
    pub findings: Vec<Finding>,
}

/// A whole job array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArrayRecord {
    #[schemars(extend("const" = VERSION))]
    pub version: u32,
    pub array_job_id: u32,
    /// The record folder has dropped some of the tasks.
    pub pruned: bool,
    /// The latest attempt of each, by task id.
    pub tasks: Vec<Brief>,
}

/// What `gpueff report --format json` prints.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Document {
    Job(Box<Record>),
    Array(ArrayRecord),
}
