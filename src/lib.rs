//! `seff` for GPUs. `docs/architecture.md` describes the layers; each imports only from those below it.

pub mod analysis;
pub mod cli;
pub mod deliver;
pub mod gpu;
pub mod model;
pub mod os;
pub mod recorder;
pub mod report;
pub mod slurm;
pub mod store;
