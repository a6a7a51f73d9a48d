//! One node's record of a run.

use super::fold::Fold;
use super::summary::{self, LATE_STEP_S};
use crate::model::record::{GpuRecord, HetComponent, Job, Node, Record, State, VERSION};
use crate::model::run::{Holding, JobKind, MissedEnd, Presence, Run};
use crate::model::site::Site;
use crate::model::stat::kept;
use crate::model::units;
use chrono::{DateTime, Utc};

/// Slurm allows no more components.
const MOST_HET_COMPONENTS: u32 = 128;

/// For a run that is still going, the record ends with its latest sample, or at `now_ms` if that is long ago.
pub fn build(run: &Run, folds: &[(Holding, Fold)], site: &Site, now_ms: i64, interval_ms: i64) -> Record {
    let latest_ms = folds.iter().filter_map(|(_, fold)| fold.until_ms).max().unwrap_or(run.start_ms);
    let is_fresh = |sampled_ms: i64| run.end_ms.is_none() && now_ms - sampled_ms < 2 * interval_ms + 2000;
    let end_ms = run.end_ms.unwrap_or(if is_fresh(latest_ms) { latest_ms } else { now_ms });
    let node = node(run, end_ms);
    let cpu_set = run.observed.host.as_ref().map_or(&[][..], |host| &host.cpu_set);
    let in_slurm = matches!(run.launch.kind, JobKind::Batch | JobKind::Interactive);
    let describe = |(holding, fold): &(Holding, Fold)| {
        let local_cpus = holding.grant.gpu.as_ref().map_or(&[][..], |gpu| &gpu.local_cpus);
        GpuRecord {
            slurm_index: holding.grant.slurm_index.filter(|_| in_slurm),
            near_cpus: (!cpu_set.is_empty() && !local_cpus.is_empty())
                .then(|| cpu_set.iter().any(|cpu| local_cpus.contains(cpu))),
            ..fold.describe(run, holding, end_ms, fold.until_ms.is_some_and(is_fresh))
        }
    };
    let mut gpus: Vec<GpuRecord> = folds.iter().map(describe).collect();
    gpus.sort_by_key(|gpu| (!gpu.allocated, gpu.index.is_none(), gpu.index, gpu.mig_instance));
    let record = Record {
        version: VERSION,
        job: job(run, &node),
        nodes: vec![node],
        gpus,
        site: site.clone(),
        ..Record::default()
    };
    summary::conclude(record)
}

fn slurm_start_unix_s(run: &Run) -> Option<i64> {
    run.launch.slurm_start_unix_s.or(run.observed.facts.started_unix_s)
}

fn job(run: &Run, node: &Node) -> Job {
    let Run { launch, observed, ending, .. } = run;
    let offset = |leader: u32| {
        launch.job_id.parse::<u32>().ok()?.checked_sub(leader).filter(|&offset| offset < MOST_HET_COMPONENTS)
    };
    let requeued = ending.restart_count.is_some_and(|count| count > launch.attempt);
    Job {
        id: launch.job_id.clone(),
        cluster: launch.cluster.clone(),
        user: launch.user.clone(),
        uid: launch.uid,
        attempt: launch.attempt,
        kind: launch.kind,
        name: observed.facts.name.clone(),
        account: launch.account.clone(),
        partition: launch.partition.clone(),
        array: observed.facts.array,
        het: launch.het_job_id.and_then(|job_id| Some(HetComponent { job_id, offset: offset(job_id)? })),
        within_job_id: launch.within_job_id.clone(),
        node_list: launch.node_list.clone(),
        node_count: launch.node_count,
        started_at: job_start(run, node),
        ended_at: node.ended_at,
        elapsed_s: None,
        state: match run.end_ms {
            None => State::Running,
            Some(_) if requeued => State::Requeued,
            Some(_) if ending.exit_code.is_some_and(|code| code != 0) || ending.signal.is_some() => State::Failed,
            Some(_) => State::Ended,
        },
        slurm_state: None,
        exit_code: ending.exit_code,
        signal: ending.signal,
    }
}

/// The prolog's time is finer than Slurm's, but on most nodes the prolog waits for the job's first step.
fn job_start(run: &Run, node: &Node) -> Option<DateTime<Utc>> {
    let slurm_start = slurm_start_unix_s(run).and_then(|start| DateTime::from_timestamp(start, 0));
    let slurm_start = slurm_start.filter(|start| *start <= node.ended_at);
    let Some(prolog) = node.started_at else { return slurm_start };
    let waits_for_step = run.launch.kind != JobKind::Batch || !run.launch.is_first_node();
    slurm_start.filter(|start| waits_for_step && units::seconds_between(*start, prolog) > LATE_STEP_S).or(Some(prolog))
}

fn node(run: &Run, end_ms: i64) -> Node {
    let Run { launch, observed, .. } = run;
    let before_hooks =
        slurm_start_unix_s(run).zip(launch.hooks_since_unix_s).is_some_and(|(start, since)| start < since);
    let presence =
        if launch.presence == Presence::NoStep && before_hooks { Presence::StartMissed } else { launch.presence };
    let host = observed.host.clone().unwrap_or_default();
    let watched_s = (host.at_ms - run.start_ms) as f64 / 1e3;
    let missed_end = run.ending.missed.map(|missed| match missed {
        MissedEnd::Reboot => "The node restarted during the job, so the record ends with its last reading.",
        MissedEnd::NoEpilog => "Slurm ran no epilog for the job, so its end is approximate.",
    });
    Node {
        name: launch.node.clone(),
        presence,
        started_at: (presence == Presence::Recorded).then(|| run.time(run.start_ms)),
        ended_at: run.time(end_ms),
        end_missed: missed_end.is_some(),
        driver: observed.driver.clone(),
        cpus: launch.cpus,
        // The cgroup goes with the job, so the last look at it must stand for most of the run.
        cpus_used: kept(
            host.cpu_s
                .filter(|_| watched_s > 0.0 && 2 * (host.at_ms - run.start_ms) >= end_ms - run.start_ms)
                .map(|cpu_s| cpu_s / watched_s),
        ),
        memory_peak_mib: kept(host.memory_peak_mib),
        memory_limit_mib: kept(host.memory_limit_mib),
        gpu_list_incomplete: observed.list_incomplete,
        problems: observed.problems.iter().cloned().chain(missed_end.map(str::to_owned)).collect(),
    }
}
