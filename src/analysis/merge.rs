//! Nodes' records into a job's. Neither their order nor their grouping changes the result.

use super::summary;
use crate::model::hostlist;
use crate::model::job_ref::JobRef;
use crate::model::record::{ArrayRecord, Document, Job, Node, Record, State, VERSION};
use crate::model::run::Presence;
use chrono::{DateTime, TimeDelta, Utc};
use std::borrow::BorrowMut;
use std::cmp::Reverse;
use std::collections::HashMap;

/// Job ids are reused, but not within this time.
const SAME_JOB_WITHIN: TimeDelta = TimeDelta::hours(1);
/// How long a job may go on after one of its nodes was last heard of.
const LONGEST_SILENCE: TimeDelta = TimeDelta::days(30);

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

/// What a name stands for, from the latest attempt of each job id that it fits: one job, or a whole array.
pub fn document(jobs: impl IntoIterator<Item = Record>, name: Option<&JobRef>, is_pruned: bool) -> Option<Document> {
    let array_job_id = match name {
        Some(JobRef::Id(id)) => id.parse().ok(),
        _ => None,
    };
    let (mut tasks, mut single) = (Vec::new(), None::<Record>);
    for record in jobs {
        if record.job.array.is_some_and(|array| Some(array.job_id) == array_job_id) {
            tasks.push(record.brief());
        } else if single.as_ref().is_none_or(|other| other.job.ended_at < record.job.ended_at) {
            single = Some(record);
        }
    }
    // An old array and a new job may have had the same id.
    if tasks.iter().map(|task| task.job.ended_at).max() <= single.as_ref().map(|record| record.job.ended_at) {
        return Some(Document::Job(single?.into()));
    }
    tasks.sort_by_key(|task| task.job.array.map(|array| array.task_id));
    Some(Document::Array(ArrayRecord { version: VERSION, array_job_id: array_job_id?, pruned: is_pruned, tasks }))
}

fn is_same_owner(a: &Job, b: &Job) -> bool {
    (&a.id, &a.cluster, a.uid) == (&b.id, &b.cluster, b.uid)
}

fn saw_start(record: &Record) -> bool {
    record.nodes.iter().any(|node| node.presence == Presence::Recorded)
}

/// The records of one attempt.
struct Group<T> {
    joint: Job,
    /// When each node's prolog ran.
    starts: HashMap<String, Option<DateTime<Utc>>>,
    members: Vec<T>,
}

impl<T> Group<T> {
    fn fits(&self, record: &Record) -> bool {
        let (job, joint) = (&record.job, &self.joint);
        // The epilog of a requeued job already counts the next attempt.
        let counts_ahead = !saw_start(record) && joint.state == State::Requeued && joint.attempt + 1 == job.attempt;
        // A record of a running job says little of when the job ended.
        let reach =
            |job: &Job| job.ended_at + if job.state == State::Running { LONGEST_SILENCE } else { SAME_JOB_WITHIN };
        let start = |job: &Job| job.started_at.unwrap_or(job.ended_at);
        let is_same_run = |node: &Node| self.starts.get(&node.name).is_none_or(|start| *start == node.started_at);
        is_same_owner(job, joint)
            && (joint.attempt == job.attempt || counts_ahead)
            && start(job) < reach(joint)
            && start(joint) < reach(job)
            && record.nodes.iter().all(is_same_run)
    }
}

/// Sorts records into attempts. Of two from one node for one attempt, the later stands.
pub fn group<T: BorrowMut<Record>>(mut records: Vec<T>) -> Vec<Vec<T>> {
    records.sort_by_key(|record| {
        let record = record.borrow();
        let job = &record.job;
        (!saw_start(record), job.state == State::Running, Reverse(job.ended_at), job.slurm_state.is_none())
    });
    let mut groups: Vec<Group<T>> = Vec::new();
    for mut member in records {
        let record = member.borrow_mut();
        let distance = |group: &Group<T>| (group.joint.ended_at - record.job.ended_at).abs();
        let nearest = (0..groups.len()).filter(|&at| groups[at].fits(record)).min_by_key(|&at| distance(&groups[at]));
        let at = nearest.unwrap_or_else(|| {
            groups.push(Group { joint: record.job.clone(), starts: HashMap::new(), members: Vec::new() });
            groups.len() - 1
        });
        let group = &mut groups[at];
        record.nodes.retain(|node| group.starts.insert(node.name.clone(), node.started_at).is_none());
        if !record.nodes.is_empty() {
            record.job.attempt = group.joint.attempt;
            join_jobs(&mut group.joint, &record.job);
            group.members.push(member);
        }
    }
    groups.into_iter().map(|group| group.members).collect()
}

fn join_jobs(joint: &mut Job, other: &Job) {
    joint.name = joint.name.take().or_else(|| other.name.clone());
    joint.slurm_state = joint.slurm_state.take().or_else(|| other.slurm_state.clone());
    joint.array = joint.array.or(other.array);
    joint.started_at = joint.started_at.into_iter().chain(other.started_at).min();
    joint.ended_at = joint.ended_at.max(other.ended_at);
    joint.state = joint.state.max(other.state);
    joint.exit_code = joint.exit_code.max(other.exit_code);
    joint.signal = joint.signal.max(other.signal);
}

/// Merges one of the groups that [`group`] made.
pub fn nodes(mut records: Vec<Record>) -> Option<Record> {
    if records.len() <= 1 {
        return records.pop();
    }
    let names = hostlist::expand(&records[0].job.node_list).unwrap_or_default();
    let positions: HashMap<&str, usize> = names.iter().map(String::as_str).zip(0..).collect();
    let order = |node: &str| (positions.get(node).copied().unwrap_or(usize::MAX), node.to_owned());
    records.sort_by_cached_key(|record| record.nodes.first().map(|node| order(&node.name)));
    for record in &mut records {
        record.gpus.retain(|gpu| record.nodes.iter().any(|node| node.name == gpu.node));
    }
    let mut merged = records.into_iter().reduce(|mut merged, record| {
        join_jobs(&mut merged.job, &record.job);
        merged.nodes.extend(record.nodes);
        merged.gpus.extend(record.gpus);
        merged
    })?;
    merged.nodes.sort_by_cached_key(|node| order(&node.name));
    merged.gpus.sort_by_cached_key(|gpu| order(&gpu.node));
    Some(summary::conclude(merged))
}
