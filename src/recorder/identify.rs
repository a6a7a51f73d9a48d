//! Whose process is whose.

use crate::model::process::{Claim, Evidence, Process};
use crate::os::procfs::Procfs;
use crate::slurm::tasks;

/// Marks the descendants of `gpueff run`, also those that leave its process tree.
pub const COMMAND_MARK: &str = "GPUEFF_RUN";

pub trait Identify {
    /// `None` if there is no such process.
    fn started_ticks(&self, pid: u32) -> Option<u64>;
    fn describe(&self, pid: u32) -> Process;
}

pub fn command_job_id(pid: u32) -> String {
    format!("run-{pid}")
}

#[derive(Clone, Default)]
pub struct OnNode {
    pub procfs: Procfs,
    /// The pid of the `gpueff run` that is being served.
    pub command: Option<u32>,
}

impl OnNode {
    fn claim_of_command(&self, pid: u32) -> Option<Claim> {
        let root = self.command?;
        let job = command_job_id(root);
        let descends = self.procfs.lineage(pid).any(|ancestor| ancestor.pid == root)
            || self.procfs.environment(pid).text(COMMAND_MARK).as_ref() == Some(&job);
        descends.then_some(Claim { job, step: None, by: Evidence::Descent })
    }
}

impl Identify for OnNode {
    fn started_ticks(&self, pid: u32) -> Option<u64> {
        Some(self.procfs.stat(pid)?.started_ticks)
    }

    fn describe(&self, pid: u32) -> Process {
        let described = || {
            let stat = self.procfs.stat(pid)?;
            let uid = Some(self.procfs.uid(pid)?);
            let claim = self.claim_of_command(pid).or_else(|| tasks::claim(&self.procfs, pid));
            // A process that is ending has lost its environment, and would look like nobody's.
            let after = self.procfs.stat(pid).filter(|after| after.started_ticks == stat.started_ticks)?;
            let is_placed = claim.is_some() || after.has_memory;
            Some(Process {
                pid,
                started_ticks: Some(stat.started_ticks),
                name: Some(stat.name),
                uid: uid.filter(|_| is_placed),
                claim,
            })
        };
        described().unwrap_or(Process { pid, ..Process::default() })
    }
}
