//! Utilization, memory, energy and the other metrics over a whole run.

use super::activity::Phases;
use crate::model::record::{Activity, EnergySource, Figures, Latest, Memory, Spread, Utilization};
use crate::model::run::Run;
use crate::model::sample::{Counter, Metric, Sample};
use crate::model::site::Thresholds;
use crate::model::stat::{Rise, Stat, kept};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    util_pct: Stat,
    /// Milliseconds spent at each whole percentage.
    util_histogram: BTreeMap<u8, i64>,
    memory_mib: Stat,
    metrics: BTreeMap<Metric, Stat>,
    /// Summed apart from the power's `Stat`, which is stored with too few digits for that.
    integrated_j: f64,
    energy_correction: Rise,
    phases: Phases,
    pub latest: Latest,
}

impl Series {
    pub fn add(&mut self, sample: &Sample, limits: &Thresholds) {
        self.util_pct.merge(sample.util_pct);
        for slice in &sample.slices {
            if let Some(pct) = slice.util_pct {
                *self.util_histogram.entry(pct.round() as u8).or_default() += slice.length_ms;
            }
            self.memory_mib.add(slice.memory_mib, slice.length_ms);
        }
        let power = sample.over_slices(|slice| slice.power_w);
        self.integrated_j += power.integral();
        self.energy_correction.merge(sample.counters.get(&Counter::EnergyJ).copied().unwrap_or_default());
        for (metric, stat) in sample.metrics.iter().chain([(&Metric::PowerW, &power)]) {
            self.metrics.entry(*metric).or_default().merge(*stat);
        }
        self.phases.add(sample, limits);
        self.latest = Latest {
            util_pct: kept(sample.util_pct.mean()),
            memory_mib: sample.over_slices(|slice| slice.memory_mib).max(),
            power_w: kept(power.mean()),
            temperature_c: kept(sample.metric(Metric::TemperatureC).mean()),
        };
    }

    pub fn util_known_ms(&self) -> i64 {
        self.util_pct.known_ms()
    }

    pub fn memory_known_ms(&self) -> i64 {
        self.memory_mib.known_ms()
    }

    pub fn energy_known_ms(&self) -> i64 {
        self.metrics.get(&Metric::PowerW).map_or(0, Stat::known_ms).max(self.energy_correction.over_ms)
    }

    pub fn activity(&self, run: &Run) -> Activity {
        let known = self.util_pct.mean().is_some();
        Activity {
            measured_s: self.util_known_ms() as f64 / 1e3,
            busy_s: kept(known.then(|| self.util_pct.integral() / 100.0)),
            ..if known { self.phases.activity(run) } else { Activity::default() }
        }
    }

    pub fn figures(&self, total_mib: Option<f64>) -> Figures {
        let known_ms = self.energy_known_ms();
        let energy_j = (known_ms > 0).then(|| (self.integrated_j + self.energy_correction.by).max(0.0));
        let mut metrics = self.metrics.clone();
        // The counter knows the mean better than the readings do.
        if let Some((power, joules)) =
            metrics.get_mut(&Metric::PowerW).zip(energy_j).filter(|(power, _)| power.known_ms() > 0)
        {
            *power = power.with_mean(joules * 1e3 / known_ms as f64);
        }
        let spread = |stat: &Stat| Spread { mean: kept(stat.mean()), min: kept(stat.min()), max: kept(stat.max()) };
        let util = spread(&self.util_pct);
        Figures {
            util_pct: Utilization {
                mean: util.mean,
                min: util.min,
                max: util.max,
                median: self.util_quantile(0.5),
                p95: self.util_quantile(0.95),
                active_mean: kept(self.phases.active_mean_pct()),
            },
            memory_mib: Memory {
                peak: kept(self.memory_mib.max()),
                mean: kept(self.memory_mib.mean()),
                total: total_mib,
            },
            energy_j: kept(energy_j),
            energy_source: energy_j.map(|_| match self.energy_correction.over_ms {
                0 => EnergySource::Power,
                // The counter is read a moment after a run's edges, and not over less than a second.
                counted_ms if (known_ms - counted_ms) as f64 <= 1500.0 + 0.01 * known_ms as f64 => {
                    EnergySource::Counter
                }
                _ => EnergySource::Mixed,
            }),
            metrics: Metric::REPORTED
                .map(|metric| (metric, metrics.get(&metric).map(spread).unwrap_or_default()))
                .into(),
            ..Figures::default()
        }
    }

    fn util_quantile(&self, fraction: f64) -> Option<f64> {
        let mut left_ms = self.util_histogram.values().sum::<i64>() as f64 * fraction;
        let (pct, _) = self.util_histogram.iter().find(|(_, ms)| {
            left_ms -= **ms as f64;
            left_ms <= 0.0
        })?;
        Some((*pct).into())
    }
}
