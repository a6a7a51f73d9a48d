//! GPUs that did nothing: at all, at the end or at the start.

use super::{Found, cost, lost_hours, mean, select, subject, subject_was};
use crate::model::record::{GpuRecord, Record, State};
use crate::model::run::JobKind;
use crate::model::site::Thresholds;
use crate::model::stat::known_max;
use crate::model::units::{self, seconds_between};

/// Less than a CUDA context takes.
const NO_CONTEXT_MIB: f64 = 200.0;
/// An idle stretch must be measured for this part of its length.
const MEASURED_PART: f64 = 0.8;

pub(super) fn is_unused(gpu: &GpuRecord, limits: &Thresholds) -> bool {
    let figures = &gpu.figures;
    let no_process = figures.process_count == Some(0);
    let never_worked = match (figures.util_pct.mean, &gpu.card) {
        // A tenant's part of the work is an estimate, too rough to call it none.
        (_, Some(card)) => no_process || card.util_pct.max == Some(0.0),
        (Some(mean_pct), None) => {
            mean_pct < limits.idle_pct && gpu.activity.busy_s.is_some_and(|busy_s| busy_s < limits.unused_busy_seconds)
        }
        (None, None) => no_process && figures.memory_mib.peak.is_some_and(|peak| peak < NO_CONTEXT_MIB),
    };
    gpu.no_step || (never_worked && figures.coverage_pct >= limits.complete_coverage_pct)
}

pub(super) fn gpu_unused(record: &Record) -> Option<Found<'_>> {
    let limits = &record.site.thresholds;
    let gpus = select(record, |gpu| Some(is_unused(gpu, limits)))?;
    let gpu_hours = lost_hours(&gpus, |gpu| gpu.held_s);
    let used =
        select(record, |gpu| Some(!is_unused(gpu, limits) && gpu.figures.coverage_pct > 0.0)).unwrap_or_default();
    let held_mib = known_max(gpus.iter().map(|gpu| gpu.figures.memory_mib.peak)).filter(|&mib| mib >= NO_CONTEXT_MIB);
    let one_node_worked = !used.is_empty() && used.iter().all(|gpu| gpu.node == used[0].node);
    let advice = if one_node_worked && gpus.iter().any(|gpu| gpu.node != used[0].node) {
        "The program ran on one node only: launch it with srun, or ask for --nodes=1.".into()
    } else if used.is_empty() && gpus.iter().all(|gpu| gpu.no_step) {
        "No job step ran there: start programs with srun, and end an allocation that you do not need.".into()
    } else if used.len() == 1 {
        "The program used one GPU only: start a process for each GPU (torchrun, or srun --gpus-per-task=1), or ask for one GPU.".into()
    } else if !used.is_empty() {
        format!(
            "The program used {}: have it start a process for each GPU, or ask for only so many.",
            units::count(used.len(), "GPU")
        )
    } else if record.job.state == State::Failed {
        "The job failed before it got that far: look at its output, and if it has none, check that the output's folder exists.".into()
    } else if let Some(held_mib) = held_mib {
        format!(
            "A program held {} of GPU memory but ran no kernels: check that the model and the data are moved to the GPU, and that it is not stuck.",
            units::memory(held_mib)
        )
    } else if record.gpus.iter().any(|gpu| !gpu.allocated) {
        "The program ran on another GPU instead: leave CUDA_VISIBLE_DEVICES as it is set.".into()
    } else if gpus.iter().all(|gpu| gpu.no_step || gpu.figures.process_count == Some(0)) {
        "No process opened a GPU: check that the program is built for CUDA and asked to use it, or run it without a GPU.".into()
    } else {
        "No kernel ran: check that the program is built for CUDA and asked to use it, or run it without a GPU."
            .to_owned()
    };
    let message = format!("{} never used{}. {advice}", subject_was(record, &gpus), cost(gpu_hours));
    Some(Found { gpus, message, gpu_hours })
}

fn is_long(idle_s: f64, gpu: &GpuRecord, minutes: f64, run_pct: f64) -> Option<bool> {
    Some(gpu.card.is_none() && idle_s >= minutes * 60.0 && idle_s >= gpu.held_s? * run_pct / 100.0)
}

pub(super) fn idle_tail(record: &Record) -> Option<Found<'_>> {
    let limits = &record.site.thresholds;
    let gpus = select(record, |gpu| {
        let (idle_s, since_s) = (gpu.activity.idle_end_s?, seconds_between(gpu.activity.work?.to, record.job.ended_at));
        Some(
            is_long(idle_s, gpu, limits.idle_tail_minutes, limits.idle_tail_run_pct)?
                && idle_s >= MEASURED_PART * since_s
                && !is_unused(gpu, limits),
        )
    })?;
    let gpu_hours = lost_hours(&gpus, |gpu| gpu.activity.idle_end_s);
    let stopped_at = gpus.iter().filter_map(|gpu| Some(gpu.activity.work?.to)).max()?;
    let advice = match mean(&gpus, |gpu| gpu.activity.idle_end_memory_mib).filter(|&mib| mib >= NO_CONTEXT_MIB) {
        _ if record.job.kind == JobKind::Interactive => "End an interactive job when you leave it.".into(),
        Some(mib) => format!(
            "{} of memory stayed in use, so the program may have hung: look at the end of its output.",
            units::memory(mib)
        ),
        None => "Move what follows the GPU work into a job without GPUs.".to_owned(),
    };
    let message = format!(
        "{} did no work in the last {}{}; the work stopped {} into the job. {advice}",
        subject(record, &gpus),
        units::duration(seconds_between(stopped_at, record.job.ended_at)),
        cost(gpu_hours),
        units::duration(seconds_between(record.job.started_at?, stopped_at)),
    );
    Some(Found { gpus, message, gpu_hours })
}

pub(super) fn slow_start(record: &Record) -> Option<Found<'_>> {
    let (limits, started_at) = (&record.site.thresholds, record.job.started_at?);
    let idle_s = |gpu: &GpuRecord| Some(gpu.before_step_s + gpu.activity.idle_start_s?);
    let gpus = select(record, |gpu| {
        let (idle_s, until_s) = (idle_s(gpu)?, seconds_between(started_at, gpu.activity.work?.from));
        Some(
            is_long(idle_s, gpu, limits.slow_start_minutes, limits.slow_start_run_pct)?
                && idle_s >= MEASURED_PART * until_s
                && !is_unused(gpu, limits),
        )
    })?;
    let gpu_hours = lost_hours(&gpus, idle_s);
    let first_at = gpus.iter().filter_map(|gpu| Some(gpu.activity.work?.from)).min()?;
    let message = format!(
        "{} got no work in the first {}{}. Download, unpack and prepare the data in a job without GPUs, and start this one after it (--dependency=afterok).",
        subject(record, &gpus),
        units::duration(seconds_between(started_at, first_at)),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}
