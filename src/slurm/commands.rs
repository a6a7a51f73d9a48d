//! Slurm's programs. Hooks get no PATH, so they are looked for beside the daemon that ran the hook.

use crate::model::run::SlurmInstall;
use crate::os::child;
use crate::os::procfs::{Environment, Procfs};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// `None` outside a hook of slurmd's, which always sets `SLURM_CONF`.
pub fn install_of_hook(env: &Environment, procfs: &Procfs) -> Option<SlurmInstall> {
    let conf = env.raw("SLURM_CONF")?;
    let daemon = procfs.lineage(std::process::id()).find(|process| process.name.starts_with("slurm"));
    let program = daemon.and_then(|daemon| procfs.link(daemon.pid, "exe"));
    let beside = program.iter().filter_map(|program| program.parent());
    let mut folders: Vec<PathBuf> = beside.flat_map(|sbin| [sbin.to_owned(), sbin.with_file_name("bin")]).collect();
    folders.extend(env.raw("PATH").iter().flat_map(std::env::split_paths));
    Some(SlurmInstall { conf, search_path: std::env::join_paths(folders).ok()?, under_daemon: program.is_some() })
}

/// Runs one of the programs of the Slurm that ran a hook.
pub fn run_installed(install: &SlurmInstall, program: &str, arguments: &[&str]) -> Result<Output> {
    let mut command = Command::new(program);
    command.env("PATH", &install.search_path).env("SLURM_CONF", &install.conf);
    run(command.args(arguments), ANSWER_LIMIT)
}

fn run(command: &mut Command, limit: Duration) -> Result<Output> {
    // These would filter or reformat the answer.
    for (name, _) in std::env::vars_os() {
        if ["SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    let program = command.get_program().to_string_lossy().into_owned();
    let output = child::output_within(command.env("SLURM_TIME_FORMAT", "%s"), &[], limit);
    output.and_then(child::successful).with_context(|| format!("{program} failed"))
}

/// What a program on the caller's PATH prints.
pub fn ask(program: &str, arguments: &[&str], limit: Duration) -> Result<String> {
    Ok(String::from_utf8_lossy(&run(Command::new(program).args(arguments), limit)?.stdout).into_owned())
}

/// Whether the failure is that there is no such program.
pub fn is_missing(error: &anyhow::Error) -> bool {
    error
        .root_cause()
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}
