//! A shared card's sample, cut down to one job.

use crate::model::run::{Grant, Launch};
use crate::model::sample::{Counter, Metric, ProcessSample, Sample, Slice, joint_peak_mib};
use crate::model::stat::{Rise, Stat};

/// These describe the card's condition, which all tenants share. The rest cannot be split.
const COMMON: [Metric; 5] =
    [Metric::TemperatureC, Metric::FanPct, Metric::SmClockMhz, Metric::BusySmClockMhz, Metric::MemoryClockMhz];

pub fn view(sample: &Sample, launch: &Launch, grant: &Grant) -> Sample {
    let own = own_processes(sample, launch);
    let own = own.as_deref();
    let sum =
        |part: fn(&ProcessSample) -> Option<f32>| own?.iter().try_fold(0.0, |sum, process| Some(sum + part(process)?));
    let (work_part, traffic_part) = (sum(|process| process.work_part), sum(|process| process.traffic_part));
    // While the card works its power follows the work; while it idles, the fraction held.
    let idle_part = if grant.allocated { grant.part.map(|part| part as f32) } else { Some(0.0) };
    let power_part = |util_pct: Option<f32>| {
        let busy = util_pct? / 100.0;
        Some(idle_part? * (1.0 - busy) + work_part? * busy)
    };
    let slices: Vec<Slice> = sample
        .timed_slices()
        .map(|(start_ms, slice)| Slice {
            length_ms: slice.length_ms,
            util_pct: product(slice.util_pct, work_part),
            memory_mib: own.and_then(|own| joint_peak_mib(own, start_ms, start_ms + slice.length_ms)),
            power_w: product(slice.power_w, power_part(slice.util_pct)),
        })
        .collect();
    let mut view = Sample { start_ms: sample.start_ms, end_ms: sample.end_ms, slices, ..Sample::default() };
    view.util_pct = scaled(sample.util_pct, work_part);
    view.metrics = COMMON.map(|metric| (metric, sample.metric(metric))).into();
    view.metrics.insert(Metric::MemoryUtilPct, scaled(sample.metric(Metric::MemoryUtilPct), traffic_part));
    let mean_part = power_part(sample.util_pct.mean().map(|pct| pct as f32));
    if let Some((rise, part)) = sample.counters.get(&Counter::EnergyJ).zip(mean_part) {
        view.counters.insert(Counter::EnergyJ, Rise { by: rise.by * f64::from(part), ..*rise });
    }
    view
}

/// Unknown if the driver lists no processes, or one of them could not be placed.
fn own_processes<'a>(sample: &'a Sample, launch: &Launch) -> Option<Vec<&'a ProcessSample>> {
    let mut own = Vec::new();
    for listed in sample.processes.as_ref()? {
        if launch.owns(&listed.process)? {
            own.push(listed);
        }
    }
    // An MPS server may be doing the work of clients that the driver does not list.
    let hides_clients = sample.processes.iter().flatten().any(|listed| listed.process.is_mps_server());
    (!own.is_empty() || !hides_clients).then_some(own)
}

fn product(value: Option<f32>, part: Option<f32>) -> Option<f32> {
    Some(value? * part?)
}

fn scaled(stat: Stat, part: Option<f32>) -> Stat {
    part.map(|part| stat.times(part)).unwrap_or_default()
}
