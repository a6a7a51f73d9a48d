//! A recorded workload as a GPU on a virtual clock.

use super::trace::{PROFILE_KEYS, Point, Trace, Workload};
use super::{Gauges, Listed, PointUtilization, ProcessLoad, RingEntry, Slowdown, Source};
use crate::model::process::ProcessKind;
use crate::model::sample::{Counter, Event, Metric};
use std::cell::Cell;

/// How the replayed ring behaves. All but the first stand in for other devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ring {
    AsRecorded,
    /// Holds only this many milliseconds.
    Shallow(i64),
    /// Gets no entries while the GPU is idle.
    DryWhenIdle,
    /// Stamped with the time since boot, which was at this Unix time in milliseconds.
    SinceBoot(i64),
    Absent,
}

const RECORDED_RING_DEPTH_MS: i64 = 14_200;

/// Plays `workload` from `start_unix_ms`, and again whenever it ends.
pub struct Replay<'a> {
    pub trace: &'a Trace,
    pub workload: &'a Workload,
    pub ring: Ring,
    pub start_unix_ms: i64,
    pub now_unix_ms: &'a Cell<i64>,
    pub last_profile_us: Option<i64>,
}

impl Replay<'_> {
    fn elapsed_us(&self) -> i64 {
        (self.now_unix_ms.get() - self.start_unix_ms) * 1000
    }

    fn lap_us(&self) -> i64 {
        self.workload.end_us - self.workload.start_us
    }

    /// Completed laps, and the time in the trace.
    fn position(&self, elapsed_us: i64) -> (i64, i64) {
        let laps = (elapsed_us - 1).max(0) / self.lap_us();
        (laps, self.workload.start_us + elapsed_us - laps * self.lap_us())
    }

    fn point(&self) -> &Point {
        let (_, at_us) = self.position(self.elapsed_us());
        let later = self.trace.points.partition_point(|point| point.t_us <= at_us);
        &self.trace.points[later.saturating_sub(1)]
    }

    /// Extends a quantity that accumulates over the trace to any number of laps.
    fn accumulated(&self, elapsed_us: i64, until: impl Fn(i64) -> f64) -> f64 {
        let (laps, at_us) = self.position(elapsed_us);
        until(at_us) + laps as f64 * (until(self.workload.end_us) - until(self.workload.start_us))
    }

    /// The entries of the last `span_us`, each with its stamp on the virtual clock.
    fn recent<'e, T>(&self, entries: &'e [T], stamp_us: fn(&T) -> i64, span_us: i64) -> Vec<(u64, &'e T)> {
        let now_us = self.elapsed_us();
        let mut recent = Vec::new();
        for lap in self.position(now_us - span_us).0..=self.position(now_us).0 {
            let shift_us = lap * self.lap_us() - self.workload.start_us;
            // Before the first lap, the ring holds what was recorded before the workload.
            let lap_start_us = if lap == 0 { i64::MIN } else { self.workload.start_us };
            let from_us = (now_us - span_us - shift_us).max(lap_start_us);
            let to_us = (now_us - shift_us).min(self.workload.end_us);
            let [from, to] = [from_us, to_us].map(|at_us| entries.partition_point(|entry| stamp_us(entry) <= at_us));
            let unix_shift_us = shift_us + self.start_unix_ms * 1000;
            recent.extend(
                entries[from..to.max(from)].iter().map(|entry| ((stamp_us(entry) + unix_shift_us) as u64, entry)),
            );
        }
        recent
    }
}

fn interpolate<T>(rows: &[T], at_us: i64, point: impl Fn(&T) -> (i64, f64)) -> f64 {
    let later = rows.partition_point(|row| point(row).0 <= at_us).clamp(1, rows.len() - 1);
    let ((t0, v0), (t1, v1)) = (point(&rows[later - 1]), point(&rows[later]));
    v0 + (v1 - v0) * ((at_us - t0) as f64 / (t1 - t0) as f64).clamp(0.0, 1.0)
}

impl Source for Replay<'_> {
    fn utilization(&mut self) -> Option<PointUtilization> {
        let point = self.point();
        Some(PointUtilization { gpu_pct: point.gpu_util, memory_pct: Some(point.mem_util) })
    }

    fn gauges(&mut self) -> Gauges {
        let point = self.point();
        Gauges {
            memory_mib: Some(point.used_mib),
            power_w: Some(point.power_mw / 1e3),
            temperature_c: Some(point.temp_c),
            sm_clock_mhz: Some(point.sm_mhz),
            memory_clock_mhz: Some(point.mem_mhz),
            slowdown: Some(Slowdown::from_reasons(point.clock_reasons)),
            lost: false,
        }
    }

    fn fan_pct(&mut self) -> Option<f32> {
        None
    }

    fn events(&mut self) -> Option<Vec<Event>> {
        None
    }

    fn processes(&mut self) -> Option<Vec<Listed>> {
        let listed = |&(pid, mib)| Listed { pid, kind: ProcessKind::Compute, memory_mib: Some(mib) };
        Some(self.point().procs.iter().map(listed).collect())
    }

    fn ring(&mut self) -> Option<Vec<RingEntry>> {
        let (depth_ms, epoch_ms) = match self.ring {
            Ring::Absent => return None,
            Ring::Shallow(depth_ms) => (depth_ms, 0),
            Ring::SinceBoot(boot_unix_ms) => (RECORDED_RING_DEPTH_MS, boot_unix_ms),
            Ring::AsRecorded | Ring::DryWhenIdle => (RECORDED_RING_DEPTH_MS, 0),
        };
        let entries = self.recent(&self.trace.util_ring, |entry| entry.0, depth_ms * 1000).into_iter();
        let kept = entries.filter(|(_, entry)| self.ring != Ring::DryWhenIdle || entry.1 > 0.0);
        Some(
            kept.map(|(stamp_us, entry)| RingEntry { stamp_us: stamp_us - epoch_ms as u64 * 1000, pct: Some(entry.1) })
                .collect(),
        )
    }

    fn counters(&mut self) -> Vec<(Counter, f64)> {
        let (Trace { points, counters, .. }, now_us) = (self.trace, self.elapsed_us());
        let energy_mj = self.accumulated(now_us, |at| interpolate(points, at, |row| (row.t_us, row.energy_mj)));
        let power_ns =
            self.accumulated(now_us, |at| interpolate(counters, at, |row| (row.t_us, row.power_violation_ns)));
        let heat_ns =
            self.accumulated(now_us, |at| interpolate(counters, at, |row| (row.t_us, row.thermal_violation_ns)));
        vec![
            (Counter::EnergyJ, energy_mj / 1e3),
            (Counter::PowerThrottleS, power_ns / 1e9),
            (Counter::ThermalThrottleS, heat_ns / 1e9),
        ]
    }

    fn profile(&mut self) -> Vec<(Metric, f32)> {
        let now_us = self.elapsed_us();
        let Some(earlier_us) = self.last_profile_us.replace(now_us) else {
            return Vec::new();
        };
        let profiles = &self.trace.profiles;
        let first = profiles.partition_point(|profile| profile.t_us <= self.workload.start_us).saturating_sub(1);
        let mean = |key: &str| {
            let integral = |at_us: i64| {
                let begun = profiles[first..].windows(2).take_while(|pair| pair[0].t_us < at_us);
                begun.map(|pair| (pair[1].t_us.min(at_us) - pair[0].t_us) as f64 * pair[1].means[key]).sum()
            };
            (self.accumulated(now_us, integral) - self.accumulated(earlier_us, integral)) / (now_us - earlier_us) as f64
        };
        PROFILE_KEYS
            .into_iter()
            .filter_map(|(metric, key)| Some((metric, metric.plausible(mean(key).max(0.0))?)))
            .collect()
    }

    fn process_loads(&mut self, since_us: u64) -> Vec<ProcessLoad> {
        let span_us = (self.now_unix_ms.get() * 1000 - since_us as i64).min(RECORDED_RING_DEPTH_MS * 1000);
        let loads = self.recent(&self.trace.process_loads, |load| load.0, span_us).into_iter();
        loads
            .map(|(stamp_us, &(_, pid, sm_pct, memory_pct))| ProcessLoad { pid, stamp_us, sm_pct, memory_pct })
            .collect()
    }
}
