//! What follows from a record's nodes and GPUs: times held, the job's totals and its findings.

use super::findings;
use crate::model::record::{
    EccErrors, EnergySource, Figures, GpuRecord, Memory, Node, Record, Spread, Summary, Throttle, Utilization,
};
use crate::model::run::Presence;
use crate::model::sample::Metric;
use crate::model::stat::{kept, known_max, known_min, known_sum, weighted_mean};
use crate::model::units::{rounded, seconds_between};
use std::collections::HashMap;

/// A node's first step counts as late beyond this; less may be Slurm's rounding to seconds.
pub const LATE_STEP_S: f64 = 2.0;

/// Safe to repeat: it derives all that it sets.
pub fn conclude(mut record: Record) -> Record {
    let job = &mut record.job;
    job.elapsed_s = job.started_at.map(|start| seconds_between(start, job.ended_at).max(0.0));
    // Hooks that missed the start on one node may have missed it on the others.
    if record.nodes.iter().any(|node| node.presence == Presence::StartMissed) {
        for node in record.nodes.iter_mut().filter(|node| node.presence == Presence::NoStep) {
            node.presence = Presence::StartMissed;
        }
    }
    let nodes: HashMap<&str, &Node> = record.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    for gpu in record.gpus.iter_mut().filter(|gpu| gpu.allocated) {
        let Some(node) = nodes.get(gpu.node.as_str()) else { continue };
        let since_job_start = |time| job.started_at.map(|start| seconds_between(start, time).max(0.0));
        gpu.no_step = node.presence == Presence::NoStep;
        (gpu.held_s, gpu.before_step_s) = match node.started_at {
            Some(start) => {
                let late_s = since_job_start(start).filter(|&late_s| late_s > LATE_STEP_S).unwrap_or(0.0);
                (Some(rounded(seconds_between(start, node.ended_at) + late_s, 3)), late_s)
            }
            None => {
                let held_s = since_job_start(node.ended_at);
                (held_s, held_s.filter(|_| gpu.no_step).unwrap_or(0.0))
            }
        };
    }
    record.summary = summary(&record);
    record.findings = findings::of(&record);
    record
}

fn summary(record: &Record) -> Summary {
    let gpus: Vec<&GpuRecord> = record.allocated().collect();
    let figures = figures(&gpus);
    // One unknown share makes the total unknown, rather than too small.
    let gpu_hours = gpus.iter().map(|gpu| gpu.gpu_hours()).sum::<Option<f64>>().filter(|_| !gpus.is_empty());
    let hours =
        |part: fn(&GpuRecord) -> Option<f64>| gpu_hours.map(|_| gpus.iter().filter_map(|gpu| part(gpu)).sum::<f64>());
    let (busy_hours, idle_hours) = (hours(GpuRecord::busy_gpu_hours), hours(GpuRecord::idle_gpu_hours));
    let unmeasured_hours = || Some((gpu_hours? - busy_hours? - idle_hours?).max(0.0));
    let precise = |value: Option<f64>| value.map(|value| rounded(value, 7));

    let rates = &record.site.rates;
    let kwh = figures.energy_j.filter(|_| figures.energy_coverage_pct >= 95.0).map(|joules| joules / 3.6e6);
    let charges = [(rates.per_gpu_hour, gpu_hours), (rates.per_kwh, kwh)];
    let charges: Option<Vec<f64>> =
        charges.into_iter().filter_map(|(rate, amount)| rate.map(|rate| Some(rate * amount?))).collect();
    Summary {
        gpus: gpus.len(),
        gpu_hours: precise(gpu_hours),
        busy_gpu_hours: precise(busy_hours),
        idle_gpu_hours: precise(idle_hours),
        unmeasured_gpu_hours: precise(unmeasured_hours()),
        cost: precise(charges.and_then(|charges| known_sum(charges.into_iter().map(Some)))),
        co2_kg: precise(rates.co2_g_per_kwh.zip(kwh).map(|(grams, kwh)| grams * kwh / 1e3)),
        figures,
    }
}

/// The time after the node's first step.
fn recorded_s(gpu: &GpuRecord) -> f64 {
    gpu.held_s.unwrap_or(0.0) - gpu.before_step_s
}

fn figures(gpus: &[&GpuRecord]) -> Figures {
    // The floor lets a GPU count whose time is unknown.
    let weight = |gpu: &GpuRecord, seconds: f64| gpu.share.unwrap_or(1.0) * seconds.max(1e-3);
    let measured = || gpus.iter().filter(|gpu| !gpu.no_step);
    let each = |value: &dyn Fn(&Figures) -> Option<f64>| measured().map(|gpu| value(&gpu.figures)).collect::<Vec<_>>();
    let mean = |value: &dyn Fn(&Figures) -> Option<f64>| {
        kept(weighted_mean(
            measured()
                .map(|gpu| (value(&gpu.figures), weight(gpu, recorded_s(gpu) * gpu.figures.coverage_pct / 100.0))),
        ))
    };
    let of_share = |value: fn(&Utilization) -> Option<f64>| {
        measured().map(move |gpu| {
            (value(&gpu.figures.util_pct).map(|pct| gpu.of_share(pct)), weight(gpu, gpu.activity.measured_s))
        })
    };
    let extremes = |value| of_share(value).map(|(pct, _)| pct).chain(gpus.iter().map(|gpu| gpu.no_step.then_some(0.0)));
    let over_held = |pct: &dyn Fn(&GpuRecord) -> f64| {
        kept(weighted_mean(gpus.iter().map(|gpu| (Some(pct(gpu)), weight(gpu, gpu.held_s.unwrap_or(0.0))))))
            .unwrap_or(0.0)
    };
    let recorded_part = |gpu: &GpuRecord| {
        if gpu.before_step_s > 0.0 { recorded_s(gpu) / (recorded_s(gpu) + gpu.before_step_s) } else { 1.0 }
    };
    let count = |value: fn(&Figures) -> Option<u64>| {
        let counts = || measured().map(|gpu| value(&gpu.figures));
        known_sum(counts()).filter(|&sum| sum > 0 || counts().all(|count| count.is_some()))
    };
    let spread = |metric: Metric| Spread {
        mean: mean(&|figures| figures.mean(metric)),
        min: known_min(each(&|figures| figures.metrics.get(&metric)?.min)),
        max: known_max(each(&|figures| figures.metrics.get(&metric)?.max)),
    };
    let fullness = |memory: &Memory| memory.peak.map_or(-1.0, |peak| peak / memory.total.unwrap_or(f64::MAX));
    let fullest = gpus.iter().map(|gpu| &gpu.figures.memory_mib).max_by(|a, b| fullness(a).total_cmp(&fullness(b)));
    let sources = measured().filter_map(|gpu| gpu.figures.energy_source);
    Figures {
        coverage_pct: over_held(&|gpu| {
            if gpu.no_step { 100.0 } else { 100.0 - (100.0 - gpu.figures.coverage_pct) * recorded_part(gpu) }
        }),
        util_pct: Utilization {
            mean: kept(weighted_mean(gpus.iter().map(|gpu| (gpu.busy_pct(), weight(gpu, gpu.known_s()))))),
            min: kept(known_min(extremes(|util| util.min))),
            max: kept(known_max(extremes(|util| util.max))),
            median: kept(weighted_mean(of_share(|util| util.median))),
            p95: kept(weighted_mean(of_share(|util| util.p95))),
            active_mean: kept(weighted_mean(of_share(|util| util.active_mean))),
        },
        memory_mib: Memory { mean: mean(&|figures| figures.memory_mib.mean), ..fullest.cloned().unwrap_or_default() },
        energy_j: kept(known_sum(each(&|figures| figures.energy_j))),
        energy_source: sources.reduce(|a, b| if a == b { a } else { EnergySource::Mixed }),
        energy_coverage_pct: over_held(&|gpu| gpu.figures.energy_coverage_pct * recorded_part(gpu)),
        metrics: Metric::REPORTED.map(|metric| (metric, spread(metric))).into(),
        throttle_pct: Throttle {
            power: mean(&|figures| figures.throttle_pct.power),
            thermal: mean(&|figures| figures.throttle_pct.thermal),
            hardware: mean(&|figures| figures.throttle_pct.hardware),
            reliability: mean(&|figures| figures.throttle_pct.reliability),
            board_limit: mean(&|figures| figures.throttle_pct.board_limit),
            low_utilization: mean(&|figures| figures.throttle_pct.low_utilization),
            sync_boost: mean(&|figures| figures.throttle_pct.sync_boost),
        },
        ecc_errors: EccErrors {
            corrected: count(|figures| figures.ecc_errors.corrected),
            uncorrected: count(|figures| figures.ecc_errors.uncorrected),
        },
        pcie_replays: count(|figures| figures.pcie_replays),
        xid_errors: count(|figures| figures.xid_errors),
        process_count: count(|figures| figures.process_count).map(|sum| sum.saturating_sub(repeated_processes(gpus))),
        health: measured().filter_map(|gpu| gpu.figures.health).max(),
    }
}

/// How often a process is listed again for another GPU of its node.
fn repeated_processes(gpus: &[&GpuRecord]) -> u64 {
    let mut seen: HashMap<(&str, u32), Vec<_>> = HashMap::new();
    let mut repeated = 0;
    for gpu in gpus {
        for process in gpu.processes.iter().filter(|process| process.own == Some(true)) {
            let listed_on = seen.entry((&gpu.node, process.pid)).or_default();
            repeated += u64::from(listed_on.iter().any(|uuid| *uuid != &gpu.uuid));
            listed_on.push(&gpu.uuid);
        }
    }
    repeated
}
