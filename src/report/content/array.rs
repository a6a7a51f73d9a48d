//! A whole job array: its totals, the spread over its tasks, and the worst of them.

use super::overview::{self, Gauge, Overview};
use super::{Table, known};
use crate::analysis::findings;
use crate::model::record::{ArrayRecord, Brief, Severity, State};
use crate::model::stat::{known_max, known_min, known_sum, median, weighted_mean};
use crate::model::units::{self, percent};
use std::collections::BTreeMap;

const WORST_TASKS: usize = 5;

pub fn overview(array: &ArrayRecord) -> Overview {
    let tasks = &array.tasks;
    let sum = |value: fn(&Brief) -> Option<f64>| known_sum(tasks.iter().map(value));
    let known_hours = |task: &Brief| {
        task.summary.busy_gpu_hours.zip(task.summary.idle_gpu_hours).map_or(0.0, |(busy, idle)| busy + idle)
    };
    let busy_pct =
        weighted_mean(tasks.iter().map(|task| (task.summary.figures.util_pct.mean, known_hours(task).max(1e-9))));
    let mut counts: BTreeMap<(Severity, &str), usize> = BTreeMap::new();
    for finding in tasks.iter().flat_map(|task| &task.findings).filter(|finding| finding.follows_from.is_none()) {
        *counts.entry((finding.severity, &finding.code)).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|((severity, _), count)| std::cmp::Reverse((*severity, *count)));
    let told = |((severity, code), count): &((Severity, &str), usize)| {
        (
            *severity,
            format!("In {count} of {}, {} ({code}).", units::count(tasks.len(), "task"), findings::headline(code)),
        )
    };
    let in_state = |state, word| {
        Some(tasks.iter().filter(|task| task.job.state == state).count())
            .filter(|&count| count > 0)
            .map(|count| format!("{count} {word}"))
    };
    let first = tasks.first().map(|task| &task.job);
    let name = first.and_then(|job| job.name.as_ref()).map(|name| format!(" \"{name}\"")).unwrap_or_default();
    let spent = overview::gpu_time_spent(
        sum(|task| task.summary.gpu_hours),
        sum(|task| task.summary.idle_gpu_hours),
        sum(|task| task.summary.unmeasured_gpu_hours),
    );
    let energy = sum(|task| task.summary.figures.energy_j).map(|joules| Gauge {
        label: "Energy",
        pct: None,
        text: units::energy(joules),
    });
    let pruned = array.pruned.then(|| {
        "The record folder no longer has the whole array: it has dropped the tasks that ended first.".to_owned()
    });
    Overview {
        title: format!("Job array {}{name}", array.array_job_id),
        context: [
            first.and_then(overview::owner),
            Some(units::count(tasks.len(), "recorded task")),
            in_state(State::Failed, "failed"),
            in_state(State::Running, "running"),
        ]
        .into_iter()
        .flatten()
        .collect(),
        verdict: format!(
            "Verdict: {}.",
            counts.first().map_or("nothing was found in any task".into(), |((_, code), count)| format!(
                "{} ({count} of {})",
                findings::headline(code),
                units::count(tasks.len(), "task")
            ))
        ),
        severity: counts.first().map(|((severity, _), _)| *severity),
        gauges: [Gauge { label: "GPU busy", pct: busy_pct, text: spent.unwrap_or("GPU time unknown".into()) }]
            .into_iter()
            .chain(energy)
            .collect(),
        findings: counts.iter().take(3).map(told).collect(),
        remarks: pruned.into_iter().collect(),
    }
}

pub fn tables(array: &ArrayRecord, lists_all: bool) -> Vec<Table> {
    type Figure = (fn(&Brief) -> Option<f64>, fn(f64) -> String);
    let figures: [Figure; 4] = [
        (|task| task.summary.figures.util_pct.mean, percent),
        (|task| task.summary.figures.memory_mib.peak, units::memory),
        (|task| task.job.elapsed_s, units::duration),
        (|task| task.summary.idle_gpu_hours, units::gpu_time),
    ];
    let summed = |label: &str, pick: fn(Vec<Option<f64>>) -> Option<f64>| {
        let cells = figures.map(|(value, show)| known(pick(array.tasks.iter().map(value).collect()), show));
        [label.to_owned()].into_iter().chain(cells).collect::<Vec<_>>()
    };
    let spread = [
        summed("lowest", known_min),
        summed("median", |values| median(values.into_iter().flatten())),
        summed("highest", known_max),
    ];
    let mut worst: Vec<&Brief> = array.tasks.iter().collect();
    worst.sort_by(|a, b| b.summary.idle_gpu_hours.unwrap_or(-1.0).total_cmp(&a.summary.idle_gpu_hours.unwrap_or(-1.0)));
    worst.truncate(if lists_all { usize::MAX } else { WORST_TASKS });
    let row = |task: &&Brief| {
        let finding =
            task.findings.iter().find(|finding| finding.follows_from.is_none()).map(|finding| finding.code.clone());
        let cells =
            [task.job.reference().to_string()].into_iter().chain(figures.map(|(value, show)| known(value(task), show)));
        cells.chain([finding.unwrap_or_default()]).collect::<Vec<_>>()
    };
    let title = if lists_all { "All tasks, by idle GPU time" } else { "The worst tasks, by idle GPU time" };
    let mut listed = Table::new(
        Some(title.into()),
        &["task", ">busy", ">memory", ">length", ">idle", "finding"],
        worst.iter().map(row),
    );
    listed
        .notes
        .extend(worst.first().map(|task| format!("For one task's report: gpueff report {}", task.job.reference())));
    vec![Table::new(None, &["tasks", ">busy", ">memory", ">length", ">idle"], spread), listed]
}
