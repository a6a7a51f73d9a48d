//! What Slurm says of a job: in a hook's environment, in `/proc`, in its files and through its commands.

pub mod accounting;
pub mod allocation;
pub mod cgroup;
pub mod commands;
pub mod conf;
mod decoy;
pub mod devices;
pub mod hook;
pub mod occupancy;
pub mod queue;
pub mod show_job;
pub mod tasks;
pub mod visit;
