//! A job's processes on this node: whose a process is, and what only they can tell of their job.

use super::cgroup;
use crate::model::process::{Claim, Evidence};
use crate::model::run::{ArrayTask, JobFacts, JobKind, Launch};
use crate::os::procfs::{ProcStat, Procfs};
use std::collections::HashMap;
use std::path::Path;

/// Set in the steps that `watch` and `report` start, which say nothing of the job.
pub const VISITOR_MARK: &str = "GPUEFF_VISITOR";
const STEP_DAEMON: &str = "slurmstepd";

/// By the best evidence that there is.
pub fn claim(procfs: &Procfs, pid: u32) -> Option<Claim> {
    if let Some(place) = cgroup::placements(procfs, pid).into_iter().next() {
        return Some(Claim { job: place.job, step: Some(place.step), by: Evidence::Cgroup });
    }
    procfs.lineage(pid).find_map(|ancestor| step_of_daemon(procfs, &ancestor)).or_else(|| {
        let env = procfs.environment(pid);
        Some(Claim {
            job: env.number::<u32>("SLURM_JOB_ID")?.to_string(),
            step: env.number::<u32>("SLURM_STEP_ID").map(|step| step.to_string()),
            by: Evidence::Environment,
        })
    })
}

/// Reads the title `slurmstepd: [123.batch]`, which only counts on a process of root's.
fn step_of_daemon(procfs: &Procfs, process: &ProcStat) -> Option<Claim> {
    if !process.name.starts_with(STEP_DAEMON) || procfs.uid(process.pid) != Some(0) {
        return None;
    }
    let title = procfs.title(process.pid)?;
    let (job, rest) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    let step = rest.split(|c: char| !c.is_ascii_alphanumeric()).next()?;
    Some(Claim { job: job.to_owned(), step: Some(step.to_owned()), by: Evidence::Slurmstepd })
}

/// Every process that a slurmstepd has started, with its job and step.
pub fn all(procfs: &Procfs) -> Vec<(u32, Claim)> {
    let processes: Vec<ProcStat> = procfs.pids().filter_map(|pid| procfs.stat(pid)).collect();
    let daemons: HashMap<u32, Claim> =
        processes.iter().filter_map(|process| Some((process.pid, step_of_daemon(procfs, process)?))).collect();
    let started = processes.iter().filter(|process| !process.name.starts_with(STEP_DAEMON));
    started.filter_map(|process| Some((process.pid, daemons.get(&process.parent)?.clone()))).collect()
}

/// One host may run the slurmds of several nodes or clusters, whose job ids overlap.
pub fn is_of(procfs: &Procfs, (pid, claim): &(u32, Claim), launch: &Launch) -> bool {
    launch.is_named(&claim.job) && {
        let env = procfs.environment(*pid);
        let agrees = |name, ours: Option<&String>| env.text(name).is_none_or(|theirs| Some(&theirs) == ours);
        // The extern step's task is root's.
        procfs.uid(*pid).is_some_and(|uid| uid == launch.uid || uid == 0)
            && agrees("SLURMD_NODENAME", Some(&launch.node))
            && agrees("SLURM_CLUSTER_NAME", launch.cluster.as_ref())
    }
}

/// What one of the job's tasks tells. `None` if it has no job environment, as the extern step's has not.
pub fn facts(procfs: &Procfs, pid: u32, is_batch_script: bool, launch: &Launch) -> Option<JobFacts> {
    let env = procfs.environment(pid);
    env.raw("SLURM_JOB_ID").filter(|_| env.raw(VISITOR_MARK).is_none())?;
    let is_file = |path: &&Path| path.is_absolute() && !path.starts_with("/dev");
    let output = is_batch_script.then(|| procfs.link(pid, "fd/1")).flatten();
    let output = output.as_deref().filter(is_file);
    let array = env.number("SLURM_ARRAY_JOB_ID").zip(env.number("SLURM_ARRAY_TASK_ID"));
    let array = array.filter(|_| launch.kind == JobKind::Batch).map(|(job_id, task_id)| ArrayTask { job_id, task_id });
    let confirmed = array.filter(|array| is_own_array(*array, launch, output));
    Some(JobFacts {
        // A step of a batch job may have a name of its own.
        name: env.text("SLURM_JOB_NAME").filter(|_| is_batch_script || launch.kind != JobKind::Batch),
        array: confirmed,
        array_settled: array == confirmed && (is_batch_script || launch.kind != JobKind::Batch),
        output: output.map(|path| path.as_os_str().to_owned()),
        started_unix_s: None,
    })
}

/// A job submitted from an array task inherits that task's variables, so they need a second witness.
fn is_own_array(array: ArrayTask, launch: &Launch, output: Option<&Path>) -> bool {
    /// What `%a` becomes outside an array.
    const NO_TASK: &str = "4294967294";
    let pattern = launch.stdout.as_deref().unwrap_or_default().to_string_lossy();
    let named = output.is_some_and(|output| {
        let default_name = format!("slurm-{}_{}.out", array.job_id, array.task_id);
        let path = output.to_string_lossy();
        let by_array_id = pattern.contains("%A") && !path.contains(&launch.job_id);
        by_array_id
            || (pattern.contains("%a") && !path.contains(NO_TASK))
            || (!pattern.contains(&default_name) && output.ends_with(&default_name))
    });
    named || array.job_id.to_string() == launch.job_id
}
