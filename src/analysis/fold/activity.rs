//! When work began and ended, and stretches that look like a hang.

use crate::model::record::Activity;
use crate::model::run::Run;
use crate::model::sample::{Metric, Sample};
use crate::model::site::Thresholds;
use crate::model::stat::{Stat, kept};
use serde::{Deserialize, Serialize};

/// Memory-bandwidth utilization is a whole percentage, so this means "reads 0".
const NO_TRAFFIC_PCT: f64 = 0.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Phases {
    work: Option<(i64, i64)>,
    idle_start_ms: i64,
    idle_middle_ms: i64,
    active_pct: Stat,
    /// Since the last work. It joins the middle if more work comes.
    tail_pct: Stat,
    tail_memory_mib: Stat,
    spin: Option<Spin>,
    longest_spin: Option<(i64, i64)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Spin {
    from_ms: i64,
    to_ms: i64,
    power_w: Stat,
}

impl Phases {
    pub fn add(&mut self, sample: &Sample, limits: &Thresholds) {
        // Judged by the whole sample first, since allocating memory shows as a blip.
        let works = sample.util_pct.mean().is_some_and(|pct| pct >= limits.idle_pct);
        for (start_ms, slice) in sample.timed_slices() {
            let Some(pct) = slice.util_pct else { continue };
            if works && f64::from(pct) >= limits.idle_pct {
                self.idle_middle_ms += self.tail_pct.known_ms();
                self.active_pct.merge(std::mem::take(&mut self.tail_pct));
                self.active_pct.add(Some(pct), slice.length_ms);
                self.tail_memory_mib = Stat::default();
                self.work = Some((self.work.map_or(start_ms, |work| work.0), start_ms + slice.length_ms));
            } else if self.work.is_none() {
                self.idle_start_ms += slice.length_ms;
            } else {
                self.tail_pct.add(Some(pct), slice.length_ms);
                self.tail_memory_mib.add(slice.memory_mib, slice.length_ms);
            }
        }
        self.spin = self.continued_spin(sample, limits);
        if let Some(spin) =
            self.spin.filter(|spin| self.longest_spin.is_none_or(|(from, to)| spin.to_ms - spin.from_ms > to - from))
        {
            self.longest_spin = Some((spin.from_ms, spin.to_ms));
        }
    }

    fn continued_spin(&self, sample: &Sample, limits: &Thresholds) -> Option<Spin> {
        let power_w = sample.over_slices(|slice| slice.power_w).mean()?;
        if sample.util_pct.mean()? < limits.hang_busy_pct
            || sample.metric(Metric::MemoryUtilPct).mean()? >= NO_TRAFFIC_PCT
        {
            return None;
        }
        let extended = |mut spin: Spin| {
            spin.power_w.add(Some(power_w as f32), sample.length_ms());
            let swing_pct = 100.0 * (spin.power_w.max()? - spin.power_w.min()?) / spin.power_w.mean()?;
            (spin.to_ms == sample.start_ms && swing_pct <= limits.hang_power_swing_pct)
                .then_some(Spin { to_ms: sample.end_ms, ..spin })
        };
        let fresh = Spin { from_ms: sample.start_ms, to_ms: sample.start_ms, power_w: Stat::default() };
        self.spin.and_then(extended).or_else(|| extended(fresh))
    }

    pub fn active_mean_pct(&self) -> Option<f64> {
        self.active_pct.mean()
    }

    pub fn activity(&self, run: &Run) -> Activity {
        let seconds = |ms: i64| Some(ms as f64 / 1e3);
        Activity {
            work: self.work.map(|work| run.span(work)),
            idle_start_s: seconds(self.idle_start_ms),
            idle_middle_s: seconds(self.idle_middle_ms),
            idle_end_s: seconds(self.tail_pct.known_ms()),
            idle_end_memory_mib: kept(self.tail_memory_mib.mean()),
            longest_spin: self.longest_spin.map(|spin| run.span(spin)),
            ..Activity::default()
        }
    }
}
