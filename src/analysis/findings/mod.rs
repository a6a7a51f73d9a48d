//! Advice. Each rule is a pure function of a record; `docs/findings.md` explains them to their readers.

mod hardware;
mod idle;
mod inefficient;
mod trust;

use crate::model::record::{Finding, GpuRecord, Record, Severity};
use crate::model::stat::{known_sum, weighted_mean};
use crate::model::{hostlist, units};

use idle::is_unused;
pub use trust::who_reported;

/// What a rule found.
struct Found<'a> {
    /// The GPUs that it is about.
    gpus: Vec<&'a GpuRecord>,
    message: String,
    gpu_hours: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Weight {
    /// Comes before any cost, since the job's results may be wrong.
    Urgent,
    Warning,
    /// A warning only for a run that was long and well measured.
    Efficiency,
    Note,
}

struct Rule {
    code: &'static str,
    /// For the verdict line.
    headline: &'static str,
    weight: Weight,
    check: fn(&Record) -> Option<Found<'_>>,
    /// Findings that explain this one, if they are about the same GPUs.
    follows: &'static [&'static str],
}

macro_rules! rules {
    ($($module:ident::$code:ident, $weight:ident, $headline:literal, [$($follows:ident),*];)*) => {
        &[$(Rule {
            code: stringify!($code),
            headline: $headline,
            weight: Weight::$weight,
            check: $module::$code,
            follows: &[$(stringify!($follows)),*],
        }),*]
    };
}

const RULES: &[Rule] = rules! {
    hardware::hardware_error, Urgent, "a GPU had a hardware error", [];
    hardware::program_fault, Urgent, "the program faulted on a GPU", [hardware_error];
    hardware::throttled, Warning, "a GPU was slowed by its hardware", [];
    idle::gpu_unused, Warning, "GPUs were held and never used", [];
    idle::idle_tail, Efficiency, "GPUs sat idle at the end", [hardware_error, program_fault];
    idle::slow_start, Efficiency, "GPUs waited long for their first work", [];
    inefficient::possible_hang, Efficiency, "the job may have hung", [];
    inefficient::cpu_starved, Efficiency, "GPUs waited for the CPUs", [];
    inefficient::low_utilization, Efficiency, "GPUs were mostly idle", [cpu_starved];
    inefficient::low_sm_activity, Efficiency, "GPUs looked busy but were mostly empty", [possible_hang];
    inefficient::no_tensor_cores, Note, "the tensor cores were not used", [];
    inefficient::imbalance, Efficiency, "the GPUs did not share the work evenly", [throttled, low_utilization, cpu_starved, idle_tail];
    inefficient::smaller_gpu, Efficiency, "a smaller GPU would do", [];
    inefficient::remote_cpus, Note, "the CPUs were far from the GPUs", [];
    trust::unallocated_gpu, Warning, "the job used a GPU that it was not given", [];
    trust::foreign_process, Warning, "something else ran on the job's GPUs", [];
    trust::incomplete_data, Warning, "a part of the job was not measured", [];
};

pub fn codes() -> impl Iterator<Item = &'static str> {
    RULES.iter().map(|rule| rule.code)
}

pub fn headline(code: &str) -> &str {
    RULES.iter().find(|rule| rule.code == code).map_or(code, |rule| rule.headline)
}

/// All that apply: warnings before notes, and the costliest first.
pub fn of(record: &Record) -> Vec<Finding> {
    let limits = &record.site.thresholds;
    let is_conclusive = record.job.elapsed_s.is_some_and(|elapsed_s| elapsed_s >= limits.warn_from_minutes * 60.0)
        && record.summary.figures.coverage_pct >= limits.warn_from_coverage_pct;
    let mut found: Vec<(&Rule, Found)> = RULES.iter().filter_map(|rule| Some((rule, (rule.check)(record)?))).collect();
    let severity = |rule: &Rule| match rule.weight {
        Weight::Urgent | Weight::Warning => Severity::Warning,
        Weight::Efficiency if is_conclusive => Severity::Warning,
        Weight::Efficiency | Weight::Note => Severity::Note,
    };
    found.sort_by(|(a, a_found), (b, b_found)| {
        let rank = |rule: &Rule| (rule.weight == Weight::Urgent, severity(rule));
        rank(b).cmp(&rank(a)).then(b_found.gpu_hours.unwrap_or(0.0).total_cmp(&a_found.gpu_hours.unwrap_or(0.0)))
    });
    let explains = |cause: &Found, effect: &Found| {
        let covered: std::collections::HashSet<*const GpuRecord> =
            cause.gpus.iter().map(|gpu| std::ptr::from_ref(*gpu)).collect();
        effect.gpus.iter().all(|gpu| covered.contains(&std::ptr::from_ref(*gpu)))
    };
    let finding = |(rule, this): &(&Rule, Found)| {
        let cause = found.iter().find(|(other, cause)| rule.follows.contains(&other.code) && explains(cause, this));
        Finding {
            code: rule.code.to_owned(),
            severity: severity(rule),
            message: this.message.clone(),
            gpus: this.gpus.len(),
            gpu_hours: this.gpu_hours.map(|hours| units::rounded(hours, 7)),
            follows_from: cause.map(|(other, _)| other.code.to_owned()),
        }
    };
    found.iter().map(finding).collect()
}

/// The allocated GPUs that pass `test`, if any do.
fn select(record: &Record, test: impl Fn(&GpuRecord) -> Option<bool>) -> Option<Vec<&GpuRecord>> {
    Some(record.allocated().filter(|gpu| test(gpu) == Some(true)).collect::<Vec<_>>()).filter(|gpus| !gpus.is_empty())
}

fn mean(gpus: &[&GpuRecord], value: impl Fn(&GpuRecord) -> Option<f64>) -> Option<f64> {
    weighted_mean(gpus.iter().map(|gpu| (value(gpu), 1.0)))
}

/// GPU-hours from each GPU's lost seconds.
fn lost_hours(gpus: &[&GpuRecord], lost_s: impl Fn(&GpuRecord) -> Option<f64>) -> Option<f64> {
    known_sum(gpus.iter().map(|gpu| Some(gpu.share? * lost_s(gpu)? / 3600.0)))
}

/// ` (8.9 GPU-hours)`, or nothing if unknown.
fn cost(gpu_hours: Option<f64>) -> String {
    gpu_hours.map(|hours| format!(" ({})", units::gpu_time(hours))).unwrap_or_default()
}

/// Names GPUs in mid-sentence, briefly however many they are.
fn name(record: &Record, gpus: &[&GpuRecord]) -> String {
    let total = record.summary.gpus;
    match gpus {
        [gpu] if total == 1 && gpu.allocated => "the GPU".into(),
        _ if gpus.len() == total && gpus.iter().all(|gpu| gpu.allocated) => {
            if total == 2 {
                "both GPUs".into()
            } else {
                format!("all {total} GPUs")
            }
        }
        [gpu] => format!("GPU {}", gpu.label()),
        [first @ .., last] if gpus.len() <= 3 => {
            format!("GPUs {} and {}", first.iter().map(|gpu| gpu.label()).collect::<Vec<_>>().join(", "), last.label())
        }
        _ => {
            let mut nodes: Vec<&str> = gpus.iter().map(|gpu| gpu.node.as_str()).collect();
            nodes.dedup();
            format!("{} GPUs on {}", gpus.len(), name_nodes(&nodes))
        }
    }
}

fn name_nodes<S: AsRef<str>>(nodes: &[S]) -> String {
    const LONGEST_CHARS: usize = 60;
    match hostlist::compress(nodes) {
        list if list.len() <= LONGEST_CHARS || nodes.len() <= 3 => list,
        _ => format!("{} and {} more nodes", hostlist::compress(&nodes[..3]), nodes.len() - 3),
    }
}

/// `The GPU was`, `All 4 GPUs were`.
fn subject_was(record: &Record, gpus: &[&GpuRecord]) -> String {
    format!("{} {}", subject(record, gpus), if gpus.len() == 1 { "was" } else { "were" })
}

fn subject(record: &Record, gpus: &[&GpuRecord]) -> String {
    let mut text = name(record, gpus);
    text[..1].make_ascii_uppercase();
    text
}
