//! A row for each GPU, or for a large job the spread and the outliers.

use super::timeline::Axis;
use super::{Row, Table, known, plain};
use crate::model::record::{GpuRecord, Record};
use crate::model::run::Resolution;
use crate::model::sample::Metric;
use crate::model::stat::{known_max, known_min, median};
use crate::model::units::{self, percent};

/// More get the spread and the outliers.
pub const MOST_ROWS: usize = 16;
const OUTLIERS: usize = 4;
const ALIKE_PCT: f64 = 5.0;
const COLUMNS: [&str; 6] = ["GPU", ">busy", ">SMs", ">tensor", ">memory", ">power"];

type Figure = (fn(&GpuRecord) -> Option<f64>, fn(f64) -> String);

const FIGURES: [Figure; 5] = [
    (GpuRecord::busy_pct, percent),
    (|gpu| gpu.figures.mean(Metric::SmActivePct), percent),
    (|gpu| gpu.figures.mean(Metric::TensorPct), percent),
    (|gpu| gpu.figures.memory_mib.peak, units::memory),
    (|gpu| gpu.figures.mean(Metric::PowerW), watts),
];

pub fn watts(watts: f64) -> String {
    format!("{watts:.0} W")
}

fn row(gpu: &GpuRecord, axis: Axis) -> Row {
    let mark = if !gpu.allocated {
        " !"
    } else if gpu.card.is_some() {
        " ~"
    } else {
        ""
    };
    let cells = [gpu.label() + mark].into_iter().chain(FIGURES.map(|(value, show)| known(value(gpu), show)));
    Row { cells: cells.collect(), strip: Some(axis.busy_strip(&[gpu])) }
}

fn finish(rows: impl Iterator<Item = Row>) -> Table {
    Table::new(None, &COLUMNS, rows).without_unknown(&[">SMs", ">tensor"])
}

pub fn each(record: &Record) -> Table {
    let mut table = finish(record.gpus.iter().map(|gpu| row(gpu, Axis::of(record))));
    for gpu in record.allocated() {
        let Some(card) = &gpu.card else { continue };
        table.notes.push(format!(
            "~ {} is shared: the row is this job's estimated use of its part. The whole card, with all its jobs: {} busy, peak {}, {}.",
            gpu.label(),
            known(card.util_pct.mean, percent),
            known(card.memory_mib.peak, units::memory),
            known(card.energy_j, units::energy),
        ));
    }
    let mut note = |applies: fn(&GpuRecord) -> bool, note: &str| {
        table.notes.extend(record.gpus.iter().any(applies).then(|| note.into()))
    };
    note(|gpu| !gpu.allocated, "! marks a GPU that was not given to the job. The row is the job's use of it.");
    note(|gpu| gpu.mig_instance.is_some(), "A MIG instance (card.instance) has no reading of utilization or power.");
    note(|gpu| gpu.no_step, "On a node where the job started nothing, the GPUs count as idle.");
    table
}

pub fn spread(record: &Record) -> Table {
    let (axis, gpus) = (Axis::of(record), record.allocated().collect::<Vec<_>>());
    let summed = |label: &str, pick: fn(Vec<Option<f64>>) -> Option<f64>| -> Row {
        let cells = FIGURES.map(|(value, show)| known(pick(gpus.iter().map(|gpu| value(gpu)).collect()), show));
        [label.to_owned()].into_iter().chain(cells).collect::<Vec<_>>().into()
    };
    let middle =
        Row { strip: Some(axis.busy_strip(&gpus)), ..summed("median", |values| median(values.into_iter().flatten())) };
    let usual_pct = median(gpus.iter().filter_map(|gpu| gpu.busy_pct())).unwrap_or(0.0);
    let distance = |gpu: &GpuRecord| gpu.busy_pct().map_or(0.0, |pct| (pct - usual_pct).abs());
    let mut unusual = gpus.clone();
    unusual.sort_by(|a, b| distance(b).total_cmp(&distance(a)));
    // Many GPUs with one fault must not hide another.
    unusual.dedup_by(|a, b| (a.busy_pct().unwrap_or(0.0) - b.busy_pct().unwrap_or(0.0)).abs() < ALIKE_PCT);
    let outliers = unusual.iter().take(OUTLIERS).filter(|gpu| distance(gpu) >= ALIKE_PCT).map(|gpu| row(gpu, axis));
    let mut table =
        finish([summed("lowest", known_min), middle, summed("highest", known_max)].into_iter().chain(outliers));
    table
        .notes
        .push(format!("The spread of {} GPUs, and one of each kind of outlier; --verbose lists all.", gpus.len()));
    table
}

pub fn legend(table: &Table) -> String {
    let profiled = if table.columns.contains(&">SMs") { "; SMs, tensor: cores at work" } else { "" };
    format!("busy: time with a kernel running{profiled}; memory: peak.")
}

pub fn identities(record: &Record, says_how: bool) -> Table {
    let how = |gpu: &GpuRecord| match gpu.resolved_by {
        _ if !says_how => super::UNKNOWN,
        Resolution::Uuid => "UUID",
        Resolution::DeviceFile => "device file",
        Resolution::CudaOrdinal => "CUDA's order",
        Resolution::SiteMap => "site's map",
        Resolution::WholeNode => "whole node",
        Resolution::Process => "a process",
        Resolution::Unknown => "not found",
    };
    let row = |gpu: &GpuRecord| {
        vec![gpu.label(), plain(gpu.slurm_index), gpu.uuid.clone().unwrap_or("unknown".into()), how(gpu).into()]
    };
    Table::new(None, &["GPU", ">Slurm's", "UUID", "found by"], record.gpus.iter().map(row))
        .without_unknown(&[">Slurm's", "found by"])
}

/// Of a running job.
pub fn now(record: &Record) -> Table {
    let row = |gpu: &GpuRecord| {
        let latest = gpu.latest?;
        Some(vec![
            gpu.label(),
            known(latest.util_pct.map(|pct| gpu.of_share(pct)), percent),
            known(latest.memory_mib, units::memory),
            known(latest.power_w, watts),
            known(latest.temperature_c, |degrees| format!("{degrees:.0} C")),
            known(gpu.idle_now_s().filter(|&idle_s| idle_s >= 10.0), units::duration),
        ])
    };
    Table::new(
        Some("Now".into()),
        &["GPU", ">busy", ">memory", ">power", ">heat", ">idle for"],
        record.gpus.iter().filter_map(row),
    )
}
