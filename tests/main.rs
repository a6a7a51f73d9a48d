//! One binary for all integration tests. Those that need root, Slurm or another program are ignored by default.

mod support;

mod accuracy;
mod captures;
mod cluster_db;
mod configuration;
mod documents;
mod faults;
mod findings;
mod folder;
mod hooks;
mod html;
mod identity;
mod other_tools;
#[cfg(feature = "postgres")]
mod postgres;
mod processes;
mod properties;
mod reports;
mod run;
mod slurm;
mod statistics;
mod users;
