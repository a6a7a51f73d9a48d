//! Gauges, which have no history. Each reading holds until the next.

use super::REACH_MS;
use crate::gpu::{Gauges, Slowdown};
use crate::model::sample::{Metric, Sample, Slice};

#[derive(Clone, Copy)]
struct Poll {
    at_ms: i64,
    gauges: Gauges,
    busy: bool,
}

#[derive(Default)]
pub struct Polls {
    polls: Vec<Poll>,
    /// Up to the latest poll.
    integrated_j: f64,
}

impl Polls {
    pub fn add(&mut self, at_ms: i64, gauges: Gauges, busy: bool) {
        self.integrated_j = self.integrated_j(at_ms);
        self.polls.push(Poll { at_ms, gauges, busy });
    }

    pub fn latest_memory_mib(&self) -> Option<f32> {
        self.polls.last()?.gauges.memory_mib
    }

    /// The integral of the power readings since measuring began, by the same rule as the slices'.
    pub fn integrated_j(&self, now_ms: i64) -> f64 {
        let since_last = self
            .polls
            .last()
            .and_then(|last| Some(f64::from(last.gauges.power_w?) * (now_ms - last.at_ms).min(REACH_MS) as f64 / 1e3));
        self.integrated_j + since_last.unwrap_or(0.0)
    }

    /// From an edge to the next poll, that poll stands in the integral and not the one before, as in the slices.
    pub fn note_edge(&mut self, edge_ms: i64) {
        let (earlier, later) = self.polls.split_at(self.polls.partition_point(|poll| poll.at_ms < edge_ms));
        let Some((before, after)) = earlier.last().zip(later.first()) else { return };
        let joules = |poll: &Poll, length_ms: i64| {
            f64::from(poll.gauges.power_w.unwrap_or(0.0)) * length_ms.clamp(0, REACH_MS) as f64 / 1e3
        };
        let stale_j = joules(before, after.at_ms - before.at_ms) - joules(before, edge_ms - before.at_ms);
        self.integrated_j += joules(after, after.at_ms - edge_ms) - stale_j;
    }

    /// Gives the sample its slices and the gauges' metrics.
    pub fn close(&mut self, sample: &mut Sample, edge: bool) {
        let mut at_ms = sample.start_ms;
        for (position, poll) in self.polls.iter().enumerate() {
            // After an edge the first poll also stands for the moment before it.
            let from_ms = if position == 0 { poll.at_ms - REACH_MS } else { poll.at_ms };
            let next_ms = self.polls.get(position + 1).map_or(i64::MAX, |next| next.at_ms);
            for (until_ms, poll) in [(from_ms, None), (next_ms.min(poll.at_ms + REACH_MS), Some(poll))] {
                at_ms = add_slice(sample, at_ms, until_ms, poll);
            }
        }
        add_slice(sample, at_ms, sample.end_ms, None);
        // What was read before an edge belongs to the run before it.
        let later = self.polls.partition_point(|poll| poll.at_ms < sample.end_ms);
        self.polls.drain(..if edge { later } else { later.saturating_sub(1) });
    }
}

/// Returns where the next slice starts.
fn add_slice(sample: &mut Sample, from_ms: i64, until_ms: i64, poll: Option<&Poll>) -> i64 {
    let length_ms = until_ms.min(sample.end_ms) - from_ms;
    if length_ms <= 0 {
        return from_ms;
    }
    let gauges = poll.map(|poll| poll.gauges).unwrap_or_default();
    sample.slices.push(Slice { length_ms, util_pct: None, memory_mib: gauges.memory_mib, power_w: gauges.power_w });
    let flag =
        |raised: fn(Slowdown) -> bool| gauges.slowdown.map(|slowdown| if raised(slowdown) { 100.0 } else { 0.0 });
    for (metric, value) in [
        (Metric::TemperatureC, gauges.temperature_c),
        (Metric::SmClockMhz, gauges.sm_clock_mhz),
        (Metric::BusySmClockMhz, gauges.sm_clock_mhz.filter(|_| poll.is_some_and(|poll| poll.busy))),
        (Metric::MemoryClockMhz, gauges.memory_clock_mhz),
        (Metric::PowerFlagPct, flag(|slowdown| slowdown.power)),
        (Metric::ThermalFlagPct, flag(|slowdown| slowdown.thermal)),
        (Metric::HardwareFlagPct, flag(|slowdown| slowdown.hardware)),
    ] {
        sample.metrics.entry(metric).or_default().add(value, length_ms);
    }
    from_ms + length_ms
}
