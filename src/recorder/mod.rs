//! A run's life: the hooks, the supervisor and its worker, and the same path around a command or a replay.

mod batch;
mod bulletin;
mod card;
pub mod command;
mod cutter;
mod engine;
pub mod hooks;
pub mod identify;
pub mod live;
mod meter;
mod observer;
pub mod probe;
mod protocol;
pub mod replay;
mod roster;
mod station;
pub mod supervisor;
mod tally;
mod tracked;
pub mod worker;

pub use bulletin::Textfile;

use crate::model::run::MappedGpu;
use crate::model::site::Site;
use crate::store::node::Destination;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Settings {
    pub interval_ms: i64,
    pub nvml_library: PathBuf,
    pub site: Site,
    /// The GPU at each of Slurm's positions on this node; empty unless the site overrides the mapping.
    pub gpu_map: Vec<MappedGpu>,
    /// Whether samples are kept for `job_samples`.
    pub keeps_series: bool,
    pub destinations: Vec<Destination>,
}
