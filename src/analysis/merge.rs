//! Nodes' records into a job's. Neither their order nor their grouping changes the result.

use super::summary;
use crate::model::hostlist;
use crate::model::record::{GpuRecord, Job, Node, Record, State};
use crate::model::run::Presence;
use chrono::TimeDelta;
use std::collections::HashMap;

/// Job ids are reused, but not within this time.
const SAME_JOB_WITHIN: TimeDelta = TimeDelta::hours(1);

/// Records of one job id, merged into one for each attempt, oldest first.
pub fn attempts(records: Vec<Record>) -> Vec<Record> {
    let mut merged: Vec<Record> = group(records).into_iter().filter_map(nodes).collect();
    merged.sort_by_key(|record| (record.job.ended_at, record.job.attempt));
    merged
}

/// The latest attempt, with the earlier ones of the same job summed up in it.
pub fn latest(records: Vec<Record>) -> Option<Record> {
    let mut attempts = attempts(records);
    let mut latest = attempts.pop()?;
    let mut next = &latest.job;
    let mut earlier = Vec::new();
    for record in attempts.iter().rev() {
        // An old job that had this id does not continue the count of attempts.
        if is_same_owner(&record.job, next) && record.job.attempt < next.attempt {
            earlier.insert(0, record.brief());
            next = &record.job;
        }
    }
    latest.earlier_attempts = earlier;
    Some(latest)
}

fn is_same_owner(a: &Job, b: &Job) -> bool {
    (&a.id, &a.cluster, a.uid) == (&b.id, &b.cluster, b.uid)
}

fn saw_start(record: &Record) -> bool {
    record.nodes.iter().any(|node| node.presence == Presence::Recorded)
}

/// Sorts records into attempts.
pub fn group(mut records: Vec<Record>) -> Vec<Vec<Record>> {
    records.sort_by_key(|record| (!saw_start(record), record.job.started_at, record.job.ended_at));
    let mut groups: Vec<(Job, Vec<Record>)> = Vec::new();
    for mut record in records {
        let job = &record.job;
        let fits = |other: &Job| {
            // The epilog of a requeued job already counts the next attempt.
            let counts_ahead =
                !saw_start(&record) && other.state == State::Requeued && other.attempt + 1 == job.attempt;
            let [start, other_start] = [job, other].map(|job| job.started_at.unwrap_or(job.ended_at));
            let is_near = start - other.ended_at < SAME_JOB_WITHIN && other_start - job.ended_at < SAME_JOB_WITHIN;
            let either_running = job.state == State::Running || other.state == State::Running;
            let overlaps = is_near || (either_running && (start - other_start).abs() < TimeDelta::days(30));
            is_same_owner(job, other) && (other.attempt == job.attempt || counts_ahead) && overlaps
        };
        let fitting = groups.iter_mut().filter(|(other, _)| fits(other));
        match fitting.min_by_key(|(other, _)| (other.ended_at - job.ended_at).abs()) {
            Some((joint, members)) => {
                record.job.attempt = joint.attempt;
                join_jobs(joint, &record.job);
                members.push(record);
            }
            None => groups.push((job.clone(), vec![record])),
        }
    }
    groups.into_iter().map(|(_, members)| members).collect()
}

fn join_jobs(joint: &mut Job, other: &Job) {
    joint.name = joint.name.take().or_else(|| other.name.clone());
    joint.array = joint.array.or(other.array);
    joint.started_at = joint.started_at.into_iter().chain(other.started_at).min();
    joint.ended_at = joint.ended_at.max(other.ended_at);
    joint.state = joint.state.max(other.state);
    joint.exit_code = joint.exit_code.max(other.exit_code);
    joint.signal = joint.signal.max(other.signal);
}

/// Merges the records of one attempt. Of two from one node, the later stands.
pub fn nodes(mut records: Vec<Record>) -> Option<Record> {
    if records.len() <= 1 {
        return records.pop();
    }
    let names = hostlist::expand(&records[0].job.node_list).unwrap_or_default();
    let positions: HashMap<&str, usize> = names.iter().map(String::as_str).zip(0..).collect();
    let order = |node: &str| (positions.get(node).copied().unwrap_or(usize::MAX), node.to_owned());
    records.sort_by_cached_key(|record| {
        let first = record.nodes.first().map(|node| order(&node.name));
        (first, record.job.state == State::Running, std::cmp::Reverse(record.job.ended_at))
    });
    let mut merged: Option<Record> = None;
    let mut parts: HashMap<String, (Node, Vec<GpuRecord>)> = HashMap::new();
    for mut record in records {
        let (nodes, mut gpus) = (std::mem::take(&mut record.nodes), std::mem::take(&mut record.gpus));
        let new: Vec<Node> = nodes.into_iter().filter(|node| !parts.contains_key(&node.name)).collect();
        if new.is_empty() {
            continue;
        }
        for node in new {
            let own = gpus.extract_if(.., |gpu| gpu.node == node.name).collect();
            parts.insert(node.name.clone(), (node, own));
        }
        match &mut merged {
            Some(merged) => join_jobs(&mut merged.job, &record.job),
            None => merged = Some(record),
        }
    }
    let mut merged = merged?;
    let mut parts: Vec<_> = parts.into_values().collect();
    parts.sort_by_cached_key(|(node, _)| order(&node.name));
    for (node, gpus) in parts {
        merged.nodes.push(node);
        merged.gpus.extend(gpus);
    }
    Some(summary::conclude(merged))
}
