//! What `squeue` says of jobs, in fields that hold no user's text.

use super::commands::{self, run_installed};
use crate::model::job_ref::JobRef;
use crate::model::run::Launch;
use anyhow::Result;
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct QueuedJob {
    /// The raw id.
    pub id: String,
    /// `123`, `123_7` or `123+1`.
    pub name: String,
    pub user: String,
    pub state: String,
    pub node_count: u32,
    pub started_unix_s: Option<i64>,
    pub node_list: String,
}

impl QueuedJob {
    pub fn is_running(&self) -> bool {
        self.state == "RUNNING"
    }

    /// Its epilogs have not all finished.
    pub fn is_completing(&self) -> bool {
        self.state == "COMPLETING"
    }
}

fn list(selection: &[&str]) -> Result<Vec<QueuedJob>> {
    let arguments = [&["--noheader", "--all", "--format=%A|%i|%u|%T|%D|%S|%N"], selection].concat();
    let job = |line: &str| {
        let [id, name, user, state, nodes, start, node_list] = line.split('|').collect::<Vec<_>>()[..] else {
            return None;
        };
        let [id, name, user, state, node_list] = [id, name, user, state, node_list].map(str::to_owned);
        Some(QueuedJob {
            id,
            name,
            user,
            state,
            node_count: nodes.parse().ok()?,
            started_unix_s: start.parse().ok(),
            node_list,
        })
    };
    Ok(commands::ask("squeue", &arguments, ANSWER_LIMIT)?.lines().filter_map(job).collect())
}

const ON_NODES: &str = "--states=RUNNING,SUSPENDED,COMPLETING,CONFIGURING";

/// All that hold resources.
pub fn on_nodes() -> Result<Vec<QueuedJob>> {
    list(&[ON_NODES])
}

/// Those that a name stands for, or with none the user's that hold resources. Empty where Slurm cannot be asked.
pub fn find(job: Option<&JobRef>, uid: u32) -> Vec<QueuedJob> {
    match job {
        Some(JobRef::Id(id)) if id.parse::<u32>().is_err() => Vec::new(),
        Some(job) => list(&["--jobs", &job.to_string()]).unwrap_or_default(),
        None => list(&[ON_NODES, &format!("--user={uid}")]).unwrap_or_default(),
    }
}

/// Whether the controller is done with this attempt of the job. `None` if it cannot be asked.
pub fn has_ended(launch: &Launch) -> Option<bool> {
    const ENDED: [&str; 10] = [
        "PENDING",
        "COMPLETED",
        "CANCELLED",
        "FAILED",
        "TIMEOUT",
        "NODE_FAIL",
        "PREEMPTED",
        "BOOT_FAIL",
        "DEADLINE",
        "OUT_OF_MEMORY",
    ];
    let arguments = ["--noheader", "--states=all", "--Format=JobID:24,State:24,RestartCnt", "--jobs", &launch.job_id];
    let listing = match run_installed(launch.slurm.as_ref()?, "squeue", &arguments) {
        Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
        Err(error) => return format!("{error:#}").contains("Invalid job id").then_some(true),
    };
    listing.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [id, state, restarts] if id == launch.job_id => {
            Some(state != "COMPLETING" && (ENDED.contains(&state) || restarts.parse::<u32>().ok()? > launch.attempt))
        }
        _ => None,
    })
}
