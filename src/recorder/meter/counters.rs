//! The dear readings: cumulative counters and the profile. Both are exact over any span, so seldom is enough.

use super::REACH_MS;
use crate::gpu::Source;
use crate::model::sample::{Counter, Metric, Sample};
use crate::model::stat::Rise;

const COUNTERS_EVERY_MS: i64 = 120_000;
const PROFILE_EVERY_MS: i64 = 30_000;
/// The driver needs this much between two profile samples.
const SHORTEST_PROFILE_MS: i64 = 100;
/// The energy counter moves in steps, which over less than this outweigh the power readings' error.
const SHORTEST_ENERGY_MS: i64 = 1000;
/// Ticks jitter, so what is due a moment later is read now.
const EARLY_MS: i64 = 1000;
/// More errors than this are a sentinel.
const MOST_ERRORS: f64 = 1e9;

pub struct Counters {
    read_ms: i64,
    values: Vec<(Counter, f64)>,
    integrated_j: f64,
    profiled_ms: i64,
}

impl Counters {
    pub fn begin(source: &mut dyn Source, now_ms: i64) -> Self {
        let values = source.counters();
        source.profile();
        Self { read_ms: now_ms, values, integrated_j: 0.0, profiled_ms: now_ms }
    }

    pub fn read_if_due(
        &mut self,
        source: &mut dyn Source,
        sample: &mut Sample,
        edge: bool,
        now_ms: i64,
        integrated_j: f64,
    ) {
        // Read too long after the sample's end, they would charge it with what came later.
        let is_timely = now_ms - sample.end_ms <= REACH_MS;
        let over_ms = now_ms - self.read_ms;
        if edge || (is_timely && over_ms >= COUNTERS_EVERY_MS - EARLY_MS) {
            let earlier = std::mem::replace(&mut self.values, source.counters());
            let integrated_j = integrated_j - std::mem::replace(&mut self.integrated_j, integrated_j);
            self.read_ms = now_ms;
            for &(counter, value) in self.values.iter().filter(|_| is_timely) {
                let rise = earlier.iter().find(|(other, _)| *other == counter).map(|(_, earlier)| value - earlier);
                if let Some(by) = rise.filter(|&by| is_plausible(counter, by, over_ms)) {
                    let by = if counter == Counter::EnergyJ { by - integrated_j } else { by };
                    sample.counters.insert(counter, Rise { by, over_ms });
                }
            }
        }
        let over_ms = now_ms - self.profiled_ms;
        if over_ms > SHORTEST_PROFILE_MS && (edge || (is_timely && over_ms >= PROFILE_EVERY_MS - EARLY_MS)) {
            self.profiled_ms = now_ms;
            for (metric, mean) in source.profile().into_iter().filter(|_| is_timely) {
                sample.metrics.entry(metric).or_default().add(Some(mean), over_ms);
            }
        }
    }
}

/// A counter that fell was reset; one that leapt or stuck is broken.
fn is_plausible(counter: Counter, by: f64, over_ms: i64) -> bool {
    let over_s = over_ms as f64 / 1e3;
    match counter {
        Counter::EnergyJ => {
            over_ms >= SHORTEST_ENERGY_MS && by > 0.0 && Metric::PowerW.plausible(by / over_s).is_some()
        }
        Counter::EccCorrected | Counter::EccUncorrected | Counter::PcieReplays => (0.0..MOST_ERRORS).contains(&by),
        // The driver adds to these in steps.
        _ => (0.0..=1.1 * over_s + 1.0).contains(&by),
    }
}
