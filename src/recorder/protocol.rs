//! What the supervisor and its worker say to each other, a JSON line at a time.

use crate::model::gpu::GpuInfo;
use crate::model::process::Process;
use crate::model::sample::Sample;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub card: u32,
    pub task: Task,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// List the card's GPUs again: it may have been repartitioned.
    Survey,
    /// End the GPU's sample at this time and begin the next. At a run's edge the dear counters are read too.
    Cut { uuid: String, at_ms: i64, edge: bool },
    /// Stop measuring, and only watch for processes.
    Release { uuid: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reading {
    Ready {
        driver: Option<String>,
        card_count: u32,
    },
    Failed(String),
    /// Answers a survey.
    Card {
        index: u32,
        gpus: Vec<GpuInfo>,
    },
    /// Answers a cut. A GPU's first has no sample.
    Cut {
        uuid: String,
        sample: Option<Box<Sample>>,
    },
    /// A process has appeared on a GPU.
    Sighted {
        uuid: String,
        process: Process,
    },
}
