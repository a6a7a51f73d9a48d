//! Which of the cluster's GPUs are free, and who holds the rest.

use super::commands;
use super::queue::{self, QueuedJob};
use super::show_job::{self, Amount};
use crate::model::hostlist;
use anyhow::Result;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// A node in one of these states starts jobs.
const USABLE_STATES: [&str; 5] = ["idle", "mixed", "allocated", "completing", "planned"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Free,
    Held,
    /// By shards or MPS.
    Shared,
    /// Not held, on a node that starts no jobs.
    Unavailable,
}

/// One GPU, or one job's part of it.
#[derive(Clone, Debug)]
pub struct Place {
    pub node: String,
    pub node_state: String,
    pub gpu_type: Option<String>,
    /// Unknown for a free GPU among several types.
    pub slurm_index: Option<u32>,
    pub state: Use,
    pub job: Option<QueuedJob>,
}

pub fn ask() -> Result<Vec<Place>> {
    let nodes = commands::ask(
        "sinfo",
        &["--Node", "--noheader", "--all", "--Format=NodeList:0|,StateLong:0|,Gres:0|,GresUsed:0"],
        ANSWER_LIMIT,
    )?;
    let jobs = queue::on_nodes()?;
    let detail = if jobs.is_empty() {
        String::new()
    } else {
        commands::ask("scontrol", &["--all", "-d", "show", "job"], ANSWER_LIMIT)?
    };
    Ok(places(&nodes, &jobs, &detail))
}

/// `nodes` is from `sinfo`, and `detail` from `scontrol -d show job`.
pub fn places(nodes: &str, jobs: &[QueuedJob], detail: &str) -> Vec<Place> {
    // A job's name can forge another job's entry, so an id that appears twice is believed neither time.
    let mut entries: HashMap<&str, Option<String>> = HashMap::new();
    for entry in detail.strip_prefix("JobId=").unwrap_or_default().split("\nJobId=") {
        let id = entry.split(' ').next().unwrap_or_default();
        entries.entry(id).and_modify(|seen| *seen = None).or_insert_with(|| Some(format!("JobId={entry}")));
    }
    let mut jobs_on: HashMap<String, Vec<&QueuedJob>> = HashMap::new();
    for job in jobs {
        hostlist::expand(&job.node_list)
            .into_iter()
            .flatten()
            .for_each(|node| jobs_on.entry(node).or_default().push(job));
    }
    let mut lines: Vec<&str> = nodes.lines().collect();
    // A node is listed once for each of its partitions.
    lines.dedup();
    let of_node = |line: &str| {
        let [node, state, gres, used] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
            return Vec::new();
        };
        let gpus_of =
            |job: &QueuedJob| Some(show_job::parse(entries.get(job.id.as_str())?.as_ref()?, &job.id, node).ok()?.gpus);
        let jobs: Vec<_> = jobs_on.get(node).into_iter().flatten().map(|job| (*job, gpus_of(job))).collect();
        node_places(node, state, gres, used, &jobs)
    };
    lines.into_iter().flat_map(of_node).collect()
}

/// Each GPU type of `gpu:a100:4(S:0-1),shard:16`, with its count and what stands in the brackets.
fn gpu_types(gres: &str) -> impl Iterator<Item = (Option<&str>, u32, &str)> {
    hostlist::split_outside(gres, '(', ')').filter_map(|item| {
        let item = item.strip_prefix("gpu:")?;
        let item = item.strip_prefix("(null):").unwrap_or(item);
        let (head, detail) = item.split_once('(').unwrap_or((item, ""));
        let (gpu_type, count) = head.rsplit_once(':').map_or((None, head), |(gpu_type, count)| (Some(gpu_type), count));
        Some((gpu_type, count.parse().ok()?, detail.trim_end_matches(')')))
    })
}

fn node_places(
    node: &str,
    node_state: &str,
    gres: &str,
    used: &str,
    jobs: &[(&QueuedJob, Option<Vec<show_job::HeldGpu>>)],
) -> Vec<Place> {
    let mut unplaced: Vec<Option<&str>> =
        gpu_types(gres).flat_map(|(gpu_type, count, _)| (0..count.min(4096)).map(move |_| gpu_type)).collect();
    let (count, is_one_type) = (unplaced.len() as u32, unplaced.iter().all(|gpu_type| *gpu_type == unplaced[0]));
    let mut held: BTreeMap<u32, (Option<&str>, Use, Vec<&QueuedJob>)> = BTreeMap::new();
    for (gpu_type, _, detail) in gpu_types(used) {
        let positions = detail.strip_prefix("IDX:").and_then(hostlist::numbers).unwrap_or_default();
        held.extend(positions.into_iter().map(|position| (position, (gpu_type, Use::Held, Vec::new()))));
    }
    for (job, gpu) in jobs.iter().flat_map(|(job, gpus)| gpus.iter().flatten().map(move |gpu| (*job, gpu))) {
        let state = if gpu.amount == Amount::Whole { Use::Held } else { Use::Shared };
        let in_order = unplaced.get(gpu.position as usize).copied().flatten();
        held.entry(gpu.position).or_insert((in_order, state, Vec::new())).2.push(job);
    }
    let unexplained: Vec<&QueuedJob> =
        jobs.iter().filter(|(job, gpus)| gpus.is_none() || job.is_completing()).map(|(job, _)| *job).collect();
    let place = |gpu_type: Option<&str>, slurm_index, state, job: Option<&QueuedJob>| Place {
        node: node.to_owned(),
        node_state: node_state.to_owned(),
        gpu_type: gpu_type.map(str::to_owned),
        slurm_index,
        state,
        job: job.cloned(),
    };
    let mut places = Vec::new();
    for (position, (gpu_type, state, holders)) in &held {
        let taken = unplaced.iter().position(|other| other == gpu_type || is_one_type).map(|at| unplaced.remove(at));
        let gpu_type = taken.unwrap_or(*gpu_type);
        match (&holders[..], &unexplained[..]) {
            ([], [only]) => places.push(place(gpu_type, Some(*position), *state, Some(only))),
            ([], _) => places.push(place(gpu_type, Some(*position), *state, None)),
            _ => places.extend(holders.iter().map(|job| place(gpu_type, Some(*position), *state, Some(job)))),
        }
    }
    // `~` is powered down until it is needed, `#` is starting, `-` is planned for a job and `+` is completing.
    let is_usable = USABLE_STATES.contains(&node_state.trim_end_matches(['~', '#', '-', '+']));
    let mut free_positions = (0..count).filter(|position| is_one_type && !held.contains_key(position));
    let state = if is_usable { Use::Free } else { Use::Unavailable };
    places.extend(unplaced.into_iter().map(|gpu_type| place(gpu_type, free_positions.next(), state, None)));
    places
}
