//! GPUs that worked, but not well.

use super::{Found, cost, is_unused, lost_hours, mean, name, select, subject, subject_was};
use crate::model::record::{GpuRecord, Node, Record};
use crate::model::run::JobKind;
use crate::model::sample::Metric;
use crate::model::stat::{known_max, median};
use crate::model::units::{self, percent, seconds_between};
use std::collections::{BTreeMap, HashMap};

/// One thread that never rests, with a little beside it.
const PINNED_CORES: std::ops::RangeInclusive<f64> = 0.85..=1.25;
const IDLE_CORES: f64 = 0.5;

/// Utilization between the first work and the last, of a GPU that worked at all.
fn active_pct(record: &Record, gpu: &GpuRecord) -> Option<f64> {
    // A tenant's estimate may be too low; it cannot have done more than the whole card did.
    let util = gpu.card.as_ref().map_or(&gpu.figures.util_pct, |card| &card.util_pct);
    let judged = !is_unused(gpu, &record.site.thresholds) && gpu.share.is_some() && gpu.figures.util_pct.mean.is_some();
    let worked = gpu.activity.busy_s? > 0.0;
    Some(gpu.of_share(util.active_mean.or(util.mean)?)).filter(|_| judged && worked)
}

fn idle_while_active_s(record: &Record, gpu: &GpuRecord) -> Option<f64> {
    let activity = &gpu.activity;
    let edges_s = if activity.work.is_some() { activity.idle_start_s? + activity.idle_end_s? } else { 0.0 };
    Some((activity.measured_s - edges_s).max(0.0) * (1.0 - active_pct(record, gpu)? / 100.0))
}

/// Each node with the number of its GPUs that worked.
fn nodes(record: &Record) -> HashMap<&str, (&Node, f64)> {
    let mut nodes: HashMap<_, _> = record.nodes.iter().map(|node| (node.name.as_str(), (node, 0.0))).collect();
    for gpu in record.allocated().filter(|gpu| active_pct(record, gpu).is_some()) {
        nodes.entry(gpu.node.as_str()).and_modify(|(_, gpus)| *gpus += 1.0);
    }
    nodes
}

pub(super) fn cpu_starved(record: &Record) -> Option<Found<'_>> {
    let (limits, nodes) = (&record.site.thresholds, nodes(record));
    let is_full = |node: &Node| Some(100.0 * node.cpus_used? >= limits.starved_cpu_pct * f64::from(node.cpus?));
    let gpus = select(record, |gpu| {
        let (node, working) = nodes.get(gpu.node.as_str())?;
        let is_pinned = [1.0, *working]
            .iter()
            .any(|threads| node.cpus_used.is_some_and(|used| PINNED_CORES.contains(&(used / threads))));
        Some(active_pct(record, gpu)? < limits.starved_gpu_pct && (is_full(node)? || is_pinned))
    })?;
    let gpu_hours = lost_hours(&gpus, |gpu| idle_while_active_s(record, gpu));
    let (node, _) = nodes[gpus[0].node.as_str()];
    let (used, given) = (node.cpus_used?, node.cpus?);
    let advice = if is_full(node)? {
        format!(
            "the job's {} ran at {}. Ask for more (--cpus-per-task) and add data-loader workers.",
            units::count(given as usize, "CPU"),
            percent((100.0 * used / f64::from(given)).min(100.0)),
        )
    } else {
        format!(
            "the job kept only {used:.1} of its {given} CPUs at work. One thread may be feeding each GPU: add data-loader workers."
        )
    };
    let busy = percent(mean(&gpus, |gpu| active_pct(record, gpu))?);
    let message =
        format!("{} only {busy} busy while active{}, and {advice}", subject_was(record, &gpus), cost(gpu_hours));
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn low_utilization(record: &Record) -> Option<Found<'_>> {
    let gpus = select(record, |gpu| Some(active_pct(record, gpu)? < record.site.thresholds.low_utilization_pct))?;
    let gpu_hours = lost_hours(&gpus, |gpu| idle_while_active_s(record, gpu));
    let nodes = nodes(record);
    let cpus_used = mean(&gpus, |gpu| nodes.get(gpu.node.as_str())?.0.cpus_used);
    let advice = if record.job.kind == JobKind::Interactive {
        "That is usual in interactive work; for long runs use sbatch, and end the job when you leave it."
    } else if cpus_used.is_some_and(|used| used < IDLE_CORES) {
        "The CPUs were idle too, so the job may be waiting for files or the network: copy the data to the node's own disk."
    } else {
        "Something kept the work from arriving, most often data loading: add data-loader workers, or use larger batches."
    };
    let busy = percent(mean(&gpus, |gpu| active_pct(record, gpu))?);
    let message = format!("{} only {busy} busy while active{}. {advice}", subject_was(record, &gpus), cost(gpu_hours));
    Some(Found { gpus, message, gpu_hours })
}

/// A profiling metric over only the time in which kernels ran. A tenant has none.
fn while_busy_pct(gpu: &GpuRecord, metric: Metric) -> Option<f64> {
    let busy_pct = gpu.figures.util_pct.mean.filter(|&pct| pct >= 1.0)?;
    Some((100.0 * gpu.figures.mean(metric)? / busy_pct).min(100.0))
}

pub(super) fn low_sm_activity(record: &Record) -> Option<Found<'_>> {
    let limits = &record.site.thresholds;
    let sm_pct = |gpu: &GpuRecord| while_busy_pct(gpu, Metric::SmActivePct);
    let gpus = select(record, |gpu| {
        Some(active_pct(record, gpu)? > limits.hollow_busy_pct && sm_pct(gpu)? < limits.hollow_sm_pct)
    })?;
    let gpu_hours = lost_hours(&gpus, |gpu| Some(gpu.activity.busy_s? * (1.0 - sm_pct(gpu)? / 100.0)));
    let message = format!(
        "{} {} busy, but that is hollow: the kernels used only {} of the SMs, a GPU's cores{}. They are too small for this GPU: batch more work into each.",
        subject_was(record, &gpus),
        percent(mean(&gpus, |gpu| gpu.busy_pct())?),
        percent(mean(&gpus, sm_pct)?),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn no_tensor_cores(record: &Record) -> Option<Found<'_>> {
    let limits = &record.site.thresholds;
    let gpus = select(record, |gpu| {
        Some(
            while_busy_pct(gpu, Metric::Fp32Pct)? >= limits.fp32_busy_pct
                && while_busy_pct(gpu, Metric::TensorPct)? < limits.tensor_idle_pct,
        )
    })?;
    let message = format!(
        "While kernels ran on {}, the FP32 units were {} busy and the tensor cores {}. If this is deep learning, mixed precision (bf16 or TF32) may be much faster.",
        name(record, &gpus),
        percent(mean(&gpus, |gpu| while_busy_pct(gpu, Metric::Fp32Pct))?),
        percent(mean(&gpus, |gpu| while_busy_pct(gpu, Metric::TensorPct))?),
    );
    Some(Found { gpus, message, gpu_hours: None })
}

pub(super) fn imbalance(record: &Record) -> Option<Found<'_>> {
    let mut models: BTreeMap<Option<&String>, Vec<&GpuRecord>> = BTreeMap::new();
    let limits = &record.site.thresholds;
    let comparable = |gpu: &GpuRecord| {
        active_pct(record, gpu).map(|_| gpu.card.is_none() && gpu.figures.coverage_pct >= limits.warn_from_coverage_pct)
    };
    for gpu in select(record, comparable)? {
        models.entry(gpu.name.as_ref()).or_default().push(gpu);
    }
    models.values().find_map(|alike| slow_clock(record, alike).or_else(|| uneven_work(record, alike)))
}

fn slow_clock<'a>(record: &'a Record, alike: &[&'a GpuRecord]) -> Option<Found<'a>> {
    let clock_mhz = |gpu: &GpuRecord| gpu.figures.mean(Metric::BusySmClockMhz);
    let (slowest, slow_mhz) =
        alike.iter().filter_map(|gpu| Some((*gpu, clock_mhz(gpu)?))).min_by(|a, b| a.1.total_cmp(&b.1))?;
    let rest = || alike.iter().filter(|gpu| !std::ptr::eq(**gpu, slowest));
    let usual_mhz = median(rest().filter_map(|gpu| clock_mhz(gpu)))?;
    let below_pct = 100.0 * (1.0 - slow_mhz / usual_mhz);
    // A healthy GPU lowers its clock when heavier work takes it to its power cap.
    let peak_w = |gpu: &GpuRecord| gpu.figures.metrics.get(&Metric::PowerW)?.max;
    let works_harder =
        peak_w(slowest).zip(median(rest().filter_map(|gpu| peak_w(gpu)))).is_some_and(|(own, usual)| own > 1.1 * usual);
    if below_pct < record.site.thresholds.slow_clock_pct || works_harder {
        return None;
    }
    let gpus = vec![slowest];
    let gpu_hours = lost_hours(&gpus, |gpu| Some(gpu.activity.busy_s? * below_pct / 100.0));
    let message = format!(
        "{} ran at {slow_mhz:.0} MHz, {} below the others{}, which may have waited for it. That points to the hardware, not to your program: tell the admins.",
        subject(record, &gpus),
        percent(below_pct),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}

fn uneven_work<'a>(record: &'a Record, alike: &[&'a GpuRecord]) -> Option<Found<'a>> {
    let most_pct = known_max(alike.iter().map(|gpu| gpu.busy_pct()))?;
    let lags =
        |gpu: &&GpuRecord| gpu.busy_pct().is_some_and(|pct| most_pct - pct >= record.site.thresholds.imbalance_gap_pct);
    let gpus: Vec<&GpuRecord> = alike.iter().copied().filter(lags).collect();
    let lagging_pct = mean(&gpus, |gpu| gpu.busy_pct())?;
    let gpu_hours = lost_hours(&gpus, |gpu| Some(gpu.known_s() * (most_pct - gpu.busy_pct()?) / 100.0));
    let message = format!(
        "{} {} busy, against {} for the busiest{}. Nothing points to the hardware: divide the work more evenly.",
        subject_was(record, &gpus),
        percent(lagging_pct),
        percent(most_pct),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn possible_hang(record: &Record) -> Option<Found<'_>> {
    let spin_s = |gpu: &GpuRecord| Some(gpu.activity.longest_spin?.seconds());
    let gpus =
        select(record, |gpu| Some(gpu.card.is_none() && spin_s(gpu)? >= record.site.thresholds.hang_minutes * 60.0))?;
    let gpu_hours = lost_hours(&gpus, spin_s);
    let spin = gpus[0].activity.longest_spin?;
    let message = format!(
        "{} read as busy for {}, from {} into the job, with no memory traffic and flat power{}. A collective that waits for a lost peer looks like this: check the output, and set a time-out for collectives.",
        subject(record, &gpus),
        units::duration(spin.seconds()),
        units::duration(seconds_between(record.job.started_at?, spin.from)),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn smaller_gpu(record: &Record) -> Option<Found<'_>> {
    let limits = &record.site.thresholds;
    let gpus = select(record, |gpu| Some(record.summary.gpus == 1 && record.is_complete() && gpu.card.is_none()))?;
    let (gpu, memory) = (gpus[0], &gpus[0].figures.memory_mib);
    let (busy_pct, peak_mib, total_mib) = (active_pct(record, gpu)?, memory.peak?, memory.total?);
    let slices = record.site.gpu_slices.iter().map(|slice| (slice, slice.memory_gib * 1024.0));
    let fitting =
        slices.filter(|(_, mib)| peak_mib <= mib * limits.smaller_gpu_memory_pct / 100.0 && *mib < 0.9 * total_mib);
    let (slice, slice_mib) =
        fitting.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| busy_pct < limits.smaller_gpu_busy_pct)?;
    let gpu_hours = gpu.gpu_hours().map(|hours| hours * (1.0 - slice_mib / total_mib));
    let message = format!(
        "The GPU was {} busy and used at most {} of memory, so a smaller one would do{}. Ask for --gres={}",
        percent(busy_pct),
        units::memory(peak_mib),
        cost(gpu_hours),
        slice.gres,
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn remote_cpus(record: &Record) -> Option<Found<'_>> {
    let gpus = select(record, |gpu| Some(!gpu.near_cpus? && !is_unused(gpu, &record.site.thresholds)))?;
    let message = format!(
        "None of the job's CPUs were on the NUMA node of {}, which slows copies to and from it. Try --gres-flags=enforce-binding.",
        name(record, &gpus),
    );
    Some(Found { gpus, message, gpu_hours: None })
}
