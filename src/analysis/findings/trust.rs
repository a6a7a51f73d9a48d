//! Reasons why the figures are not quite the job's: trespass either way, and missing data.

use super::{Found, name, name_nodes, select, subject_was};
use crate::model::record::{GpuRecord, Node, Record, State};
use crate::model::run::Presence;
use crate::model::stat::{known_max, known_sum};
use crate::model::units;

const MOST_REASONS: usize = 2;

pub(super) fn unallocated_gpu(record: &Record) -> Option<Found<'_>> {
    let gpus =
        Some(record.gpus.iter().filter(|gpu| !gpu.allocated).collect::<Vec<_>>()).filter(|gpus| !gpus.is_empty())?;
    let gpu_hours = known_sum(gpus.iter().map(|gpu| Some(gpu.activity.busy_s? / 3600.0)));
    let message = format!(
        "The job ran on {}, which it was not given, and may have slowed or crashed another's work. Do not overwrite CUDA_VISIBLE_DEVICES: it already names your GPUs.",
        name(record, &gpus),
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn foreign_process(record: &Record) -> Option<Found<'_>> {
    let gpus = select(record, |gpu| Some(gpu.processes.iter().any(|process| process.is_foreign())))?;
    let foreign = || gpus.iter().flat_map(|gpu| &gpu.processes).filter(|process| process.is_foreign());
    let memory = known_max(foreign().map(|process| process.peak_memory_mib));
    let message = format!(
        "{} from outside this job ran on {} for up to {}{}. {} If you did not start it, tell the admins.",
        units::count(foreign().count(), "process"),
        name(record, &gpus),
        units::duration(known_max(foreign().map(|process| Some(process.seen.seconds())))?),
        memory.map(|mib| format!(", with {}", units::memory(mib))).unwrap_or_default(),
        if gpus.iter().any(|gpu| gpu.card.is_none()) {
            "The figures include it."
        } else {
            "The card's totals include it."
        },
    );
    Some(Found { gpus, message, gpu_hours: None })
}

pub fn who_reported(record: &Record) -> String {
    let missing = Some(record.missing_nodes()).filter(|missing| !missing.is_empty());
    let named = missing.map(|missing| format!("; missing: {}", name_nodes(&missing))).unwrap_or_default();
    format!("{} of {} reported{named}", record.nodes.len(), record.job.node_count)
}

pub(super) fn incomplete_data(record: &Record) -> Option<Found<'_>> {
    let mut sentences = Vec::new();
    if !record.is_complete() {
        sentences.push(format!("Of the job's nodes, {}. The figures are of those alone.", who_reported(record)));
    }
    let nodes_where = |test: &dyn Fn(&Node) -> bool| {
        let names: Vec<&str> = record.nodes.iter().filter(|node| test(node)).map(|node| node.name.as_str()).collect();
        (!names.is_empty()).then(|| name_nodes(&names))
    };
    // On a node that has only just begun, nothing is missing yet.
    let has_data = |gpu: &GpuRecord| {
        record.job.state != State::Running || gpu.held_s.is_none_or(|held_s| held_s > gpu.before_step_s + 0.01)
    };
    let is_short = |gpu: &GpuRecord| {
        has_data(gpu) && !gpu.no_step && gpu.figures.coverage_pct < record.site.thresholds.complete_coverage_pct
    };
    let gpus = select(record, |gpu| Some(is_short(gpu))).unwrap_or_default();
    if !gpus.is_empty() {
        sentences.push(match super::mean(&gpus, |gpu| Some(gpu.figures.coverage_pct))? {
            0.0 => format!("{} not measured.", subject_was(record, &gpus)),
            pct => format!("{} measured for only {} of the time.", subject_was(record, &gpus), units::percent(pct)),
        });
    }
    let mut reasons: Vec<String> = Vec::new();
    if let Some(nodes) = nodes_where(&|node| node.presence == Presence::StartMissed) {
        reasons.push(format!("The job's start was not recorded on {nodes}."));
    }
    for problem in record.nodes.iter().flat_map(|node| &node.problems) {
        if reasons.len() < MOST_REASONS && !reasons.contains(problem) {
            reasons.push(problem.clone());
        }
    }
    if reasons.is_empty() && !gpus.is_empty() {
        reasons.push(likely_reason(&gpus).into());
    }
    // A problem that cost no data is not worth the reader's time.
    let cut_short = record.nodes.iter().any(|node| node.end_missed);
    if !gpus.is_empty() || cut_short || record.gpus.is_empty() {
        sentences.extend(reasons);
    }
    if let Some(nodes) = nodes_where(&|node| node.gpu_list_incomplete) {
        sentences.push(format!("Slurm did not list all the job's GPUs on {nodes}, so it may have held more."));
    }
    let gpu_hours = record.summary.unmeasured_gpu_hours.filter(|_| !gpus.is_empty());
    (!sentences.is_empty()).then(|| Found { gpus, message: sentences.join(" "), gpu_hours })
}

fn likely_reason(gpus: &[&GpuRecord]) -> &'static str {
    if gpus.iter().any(|gpu| gpu.uuid.is_none()) {
        "It could not be told which GPU the job's number stands for; the admins can set gpu_map."
    } else if gpus.iter().any(|gpu| !gpu.gaps.is_empty()) {
        "The sampler was not running, or the GPU did not answer."
    } else if gpus.iter().any(|gpu| gpu.card.as_ref().is_some_and(|card| card.util_pct.mean.is_some())) {
        "The job's part of the shared card could not be told from the others'."
    } else {
        "The driver gave no utilization readings."
    }
}
