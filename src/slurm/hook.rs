//! The environment of a prolog or an epilog.

use crate::model::hostlist;
use crate::model::run::{Ending, JobKind, Launch, Wish};
use crate::os::procfs::Environment;
use crate::os::user;
use anyhow::{Context, Result};
use std::ffi::OsStr;

pub fn node_name(env: &Environment) -> String {
    env.text("SLURMD_NODENAME").unwrap_or_else(user::short_host_name)
}

pub fn launch(env: &Environment) -> Result<Launch> {
    let required = |name| {
        env.number::<u32>(name)
            .with_context(|| format!("{name} is not set to a number; the hooks are for slurmd to run"))
    };
    let job_id = required("SLURM_JOB_ID")?;
    let uid = required("SLURM_JOB_UID")?;
    let node = node_name(env);
    let node_list = env.list("SLURM_JOB_NODELIST").or(env.list("SLURM_NODELIST")).unwrap_or(node.clone());
    let nodes = hostlist::expand(&node_list).unwrap_or_default();
    let gpus = env.list("SLURM_JOB_GPUS").filter(|list| list != NO_DEVICE_FILES);
    let gpu_positions = match &gpus {
        Some(list) => hostlist::numbers(list).with_context(|| format!("cannot read SLURM_JOB_GPUS={list}"))?,
        None => Vec::new(),
    };
    let visible = env.list("CUDA_VISIBLE_DEVICES").filter(|list| list != NO_DEVICE_FILES).unwrap_or_default();
    let cpus = nodes
        .iter()
        .position(|name| *name == node)
        .and_then(|position| cpus_at(&env.list("SLURM_JOB_CPUS_PER_NODE")?, position));
    Ok(Launch {
        kind: if env.raw("SLURM_JOB_STDIN").is_some() { JobKind::Batch } else { JobKind::Interactive },
        cluster: env.text("SLURM_CLUSTER_NAME"),
        job_id: job_id.to_string(),
        sluid: env.text("SLURM_JOB_SLUID"),
        het_job_id: env.number("SLURM_HET_JOB_ID"),
        attempt: env.number("SLURM_JOB_RESTART_COUNT").unwrap_or(0),
        uid,
        gid: env.number("SLURM_JOB_GID"),
        user: env.text("SLURM_JOB_USER"),
        account: env.text("SLURM_JOB_ACCOUNT"),
        partition: env.text("SLURM_JOB_PARTITION"),
        node_count: env.number("SLURM_JOB_NUM_NODES").unwrap_or(nodes.len().max(1) as u32),
        node,
        node_list,
        cpus,
        slurm_start_unix_s: env.number("SLURM_JOB_START_TIME").filter(|&start| start > 0),
        slurm_end_unix_s: env.number("SLURM_JOB_END_TIME").filter(|&end: &i64| (1..1 << 40).contains(&end)),
        work_dir: env.raw("SLURM_JOB_WORK_DIR"),
        stdout: env.raw("SLURM_JOB_STDOUT"),
        wish: wish(&env.raw("SLURM_JOB_COMMENT").unwrap_or_default().to_string_lossy()),
        gpu_positions,
        visible_devices: visible.split(',').filter(|item| !item.is_empty()).map(str::to_owned).collect(),
        mps_pct: env.number("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").filter(|pct| *pct > 0.0 && *pct <= 100.0),
        ..Launch::default()
    })
}

/// What old versions set where a job has no device files.
const NO_DEVICE_FILES: &str = "NoDevFiles";

/// Reads one node's count from `72(x2),36`.
fn cpus_at(list: &str, mut position: usize) -> Option<u32> {
    for item in list.split(',') {
        let (count, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        match position.checked_sub(nodes.parse().ok()?) {
            Some(further) => position = further,
            None => return count.parse().ok(),
        }
    }
    None
}

fn wish(comment: &str) -> Wish {
    let comment = comment.to_ascii_lowercase();
    let has = |word| comment.split(|c: char| !c.is_ascii_alphanumeric() && c != ':').any(|part| part == word);
    if has("gpueff:off") {
        Wish::NoReport
    } else if has("gpueff:html") {
        Wish::Html
    } else {
        Wish::SiteDefault
    }
}

pub fn ending(env: &Environment) -> Ending {
    let status = env.text("SLURM_JOB_EXIT_CODE2").unwrap_or_default();
    let (code, signal) = status.split_once(':').unwrap_or_default();
    // A cancelled or timed-out job reads 0:0 too, so 0 says nothing.
    let informative = |text: &str| text.parse().ok().filter(|&number| number != 0);
    Ending {
        exit_code: informative(code),
        signal: informative(signal),
        restart_count: env.number("SLURM_JOB_RESTART_COUNT"),
        slurm_start_unix_s: env.number("SLURM_JOB_START_TIME"),
        missed: None,
    }
}

/// The sampler outlives the job that started it, and must not look like a part of it.
pub fn is_job_variable(name: &OsStr) -> bool {
    const PREFIXES: [&str; 6] = ["SLURM_", "SPANK_", "CUDA_", "ROCR_", "ZE_", "GPU_DEVICE_"];
    let name = name.to_string_lossy();
    name != "SLURM_CONF" && PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_counts_are_run_length_coded() {
        assert_eq!([0, 1, 2, 3].map(|node| cpus_at("72(x2),36", node)), [Some(72), Some(72), Some(36), None]);
    }

    #[test]
    fn a_wish_is_a_word_of_the_comment() {
        assert_eq!(wish("run 7, GPUeff:HTML"), Wish::Html);
        assert_eq!(wish("gpueff:html;gpueff:off"), Wish::NoReport);
        assert_eq!(wish("gpueff:offline"), Wish::SiteDefault);
    }
}
