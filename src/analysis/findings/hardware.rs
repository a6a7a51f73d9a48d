//! Errors and slowdowns of the GPUs themselves.

use super::{Found, cost, lost_hours, mean, select, subject, subject_was};
use crate::model::record::{EventKind, EventRecord, GpuRecord, Record};
use crate::model::stat::known_max;
use crate::model::units::{self, seconds_between};
use crate::model::xid::{self, Cause};

fn first_event(gpu: &GpuRecord, cause: Cause) -> Option<&EventRecord> {
    gpu.events.iter().find(|event| match event.kind {
        EventKind::Xid => xid::explain(event.code).0 == cause,
        EventKind::GpuLost => cause == Cause::Hardware,
    })
}

fn tell(record: &Record, event: &EventRecord) -> String {
    let code = event.code.map(|code| format!("XID {code}: ")).unwrap_or_default();
    let since_s = record.job.started_at.map_or(0.0, |start| seconds_between(start, event.at));
    format!("{} into the job ({code}{})", units::duration(since_s), event.meaning)
}

pub(super) fn hardware_error(record: &Record) -> Option<Found<'_>> {
    let uncorrected = |gpu: &GpuRecord| gpu.figures.ecc_errors.uncorrected.unwrap_or(0);
    let gpus = select(record, |gpu| Some(uncorrected(gpu) > 0 || first_event(gpu, Cause::Hardware).is_some()))?;
    let what = match gpus.iter().find_map(|gpu| first_event(gpu, Cause::Hardware)) {
        Some(event) => format!("a hardware error {}", tell(record, event)),
        None => units::count(gpus.iter().map(|gpu| uncorrected(gpu) as usize).sum(), "uncorrected memory error"),
    };
    let message = format!(
        "{} had {what}. This is not your fault, but results may be wrong: tell the admins, and run the job again.",
        subject(record, &gpus),
    );
    Some(Found { gpus, message, gpu_hours: None })
}

pub(super) fn program_fault(record: &Record) -> Option<Found<'_>> {
    // The driver does not say whose kernel it was.
    let gpus = select(record, |gpu| Some(gpu.card.is_none() && first_event(gpu, Cause::Program).is_some()))?;
    let message = format!(
        "{} reported a fault {}. That usually means a bug in the program, not in the hardware: run it under compute-sanitizer.",
        subject(record, &gpus),
        tell(record, first_event(gpus[0], Cause::Program)?),
    );
    Some(Found { gpus, message, gpu_hours: None })
}

pub(super) fn throttled(record: &Record) -> Option<Found<'_>> {
    let slowed_pct = |gpu: &GpuRecord| {
        let throttle = &gpu.figures.throttle_pct;
        let util = gpu.card.as_ref().map_or(&gpu.figures.util_pct, |card| &card.util_pct);
        let busy_pct = util.mean.filter(|_| gpu.activity.work.is_some())?;
        Some((100.0 * known_max([throttle.thermal, throttle.hardware])? / busy_pct).min(100.0))
    };
    let gpus = select(record, |gpu| Some(slowed_pct(gpu)? > record.site.thresholds.throttled_pct))?;
    let gpu_hours = lost_hours(&gpus, |gpu| Some(gpu.activity.busy_s? * slowed_pct(gpu)? / 100.0));
    let is_hot = gpus.iter().any(|gpu| gpu.figures.throttle_pct.thermal > Some(0.0));
    let message = format!(
        "{} slowed by {} for {} of the busy time{}. This is not your fault: tell the admins.",
        subject_was(record, &gpus),
        if is_hot { "heat" } else { "the card's hardware protection" },
        units::percent(mean(&gpus, slowed_pct)?),
        cost(gpu_hours),
    );
    Some(Found { gpus, message, gpu_hours })
}
