//! `scontrol -d show job`. Users' text stands in its output raw, newlines and all, so it can forge lines.

use super::commands;
use crate::model::hostlist;
use crate::model::run::{ArrayTask, JobFacts, Launch, SlurmInstall};
use anyhow::{Context, Result, bail, ensure};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShownJob {
    pub facts: JobFacts,
    /// On this node. Empty once the job has ended.
    pub gpus: Vec<HeldGpu>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeldGpu {
    pub position: u32,
    pub amount: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Whole,
    /// Shards or MPS units. Older versions do not say out of how many.
    Units {
        held: u32,
        of: Option<u32>,
    },
    Unknown,
}

pub fn ask(install: &SlurmInstall, launch: &Launch) -> Result<ShownJob> {
    let show = |job: &str| -> Result<String> {
        let output = commands::run_installed(install, "scontrol", &["-d", "show", "job", job])?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let id = &launch.job_id;
    // The id of an array, or of a heterogeneous job, would show all its parts.
    let is_leader = launch.het_job_id.is_some_and(|leader| leader.to_string() == *id);
    let mut printed = show(&if is_leader { format!("{id}+0") } else { id.clone() })?;
    let own_task = format!("JobId={id} ArrayJobId={id} ArrayTaskId=");
    let task = printed.lines().find_map(|line| line.strip_prefix(&own_task)?.split(' ').next()?.parse::<u32>().ok());
    if let Some(task) = task.filter(|_| printed.matches("JobId=").count() > 2) {
        printed = show(&format!("{id}_{task}"))?;
    }
    parse(&printed, id, &launch.node).with_context(|| format!("ignored what scontrol said of job {id}"))
}

pub fn parse(printed: &str, job_id: &str, node: &str) -> Result<ShownJob> {
    let lines: Vec<&str> = printed.split('\n').collect();
    let only = |prefix: &str| {
        let mut found = lines.iter().enumerate().filter_map(|(at, line)| Some((at, line.strip_prefix(prefix)?)));
        match (found.next(), found.next()) {
            (first, None) => Ok(first),
            _ => bail!("it has several {} lines", prefix.trim()),
        }
    };
    let (ids, name) = lines[0].split_once(" JobName=").context("it has no job name")?;
    let id = |key| ids.split(' ').find_map(|field| field.strip_prefix(key));
    ensure!(id("JobId=") == Some(job_id), "it is about another job");
    only("JobId=")?;
    let (user_at, _) = only("   UserId=")?.context("it has no user")?;
    let follows_name = |line: &&str| line.starts_with("   SLUID=") || line.starts_with("   HetJobIdSet=");
    ensure!(lines[1..user_at].iter().all(follows_name), "the job's name has several lines");

    let number = |key| id(key)?.parse().ok();
    let waiting = only("   JobState=")?.is_none_or(|(_, state)| state.starts_with("PENDING"));
    let start = only("   StartTime=")?.and_then(|(_, times)| times.split(' ').next()?.parse().ok());
    let facts = JobFacts {
        name: Some(name.chars().take(256).collect()),
        array: number("ArrayJobId=").zip(number("ArrayTaskId=")).map(|(job_id, task_id)| ArrayTask { job_id, task_id }),
        array_settled: true,
        started_unix_s: start.filter(|&start| start > 0 && !waiting),
        output: None,
    };
    let details = only("   JOB_GRES=")?.map_or(&[][..], |(at, _)| &lines[at + 1..]);
    let on_node = details.iter().map_while(|line| line.strip_prefix("     Nodes=")).find_map(|line| {
        let here = hostlist::expand(line.split(' ').next()?)?.iter().any(|name| name == node);
        here.then_some(line.split_once(" GRES=")?.1.trim())
    });
    let gres = on_node.unwrap_or_default();
    Ok(ShownJob { facts, gpus: held_gpus(gres).with_context(|| format!("malformed GRES={gres}"))? })
}

/// Reads `gpu:a:2(IDX:0-1)`, `shard:2(IDX:1)` and `shard:2(0/4,2/4)`.
pub(super) fn held_gpus(gres: &str) -> Option<Vec<HeldGpu>> {
    let mut held = Vec::new();
    for item in hostlist::split_outside(gres, '(', ')') {
        let name = item.split([':', '(']).next()?;
        if !["gpu", "shard", "mps"].contains(&name) {
            continue;
        }
        let (head, detail) = item.strip_suffix(')')?.split_once('(')?;
        if let Some(positions) = detail.strip_prefix("IDX:") {
            let positions = hostlist::numbers(positions)?;
            let amount = match (name, positions.len()) {
                ("gpu", _) => Amount::Whole,
                (_, 1) => Amount::Units { held: head.rsplit(':').next()?.parse().ok()?, of: None },
                _ => Amount::Unknown,
            };
            held.extend(positions.into_iter().map(|position| HeldGpu { position, amount }));
            continue;
        }
        for (position, fraction) in (0..).zip(detail.split(',')) {
            let (units, of) = fraction.split_once('/')?;
            if units != "0" {
                held.push(HeldGpu {
                    position,
                    amount: Amount::Units { held: units.parse().ok()?, of: Some(of.parse().ok()?) },
                });
            }
        }
    }
    held.sort_by_key(|gpu| gpu.position);
    Some(held)
}
