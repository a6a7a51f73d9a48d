//! The processes on a GPU: when each was there, its memory, and its part of the work.

use super::POLL_MS;
use crate::gpu::Source;
use crate::model::process::{Process, ProcessKind};
use crate::model::sample::{ProcessSample, Sample, Stay};
use crate::recorder::identify::Identify;

/// Memory changes whenever a process comes or goes, and each change earns a listing: so many in a burst,
/// and then one in so long.
const BURST_LISTINGS: i64 = 30;
const LISTING_EARNED_MS: i64 = 5000;
const LOADS_EVERY_MS: i64 = 29_000;
const STILL_THERE: i64 = i64::MAX;

struct Resident {
    process: Process,
    kind: ProcessKind,
    stays: Vec<Stay>,
    /// When the driver last named it.
    listed_ms: i64,
    /// SM and memory percentages by the driver's estimate.
    load: Option<[f32; 2]>,
}

impl Resident {
    fn is_there(&self) -> bool {
        self.stays.last().is_some_and(|stay| stay.to_ms == STILL_THERE)
    }

    fn leave(&mut self, now_ms: i64) {
        if let Some(stay) = self.stays.last_mut() {
            stay.to_ms = stay.to_ms.min(now_ms);
        }
    }

    /// It may have come up to a poll before it was first seen.
    fn may_have_worked(&self, from_ms: i64, to_ms: i64) -> bool {
        self.stays.iter().any(|stay| stay.from_ms - POLL_MS < to_ms && from_ms < stay.to_ms)
    }
}

#[derive(Default)]
pub struct Residents {
    residents: Vec<Resident>,
    sightings: Vec<Process>,
    is_listed: bool,
    /// The card's memory when the list was last known to match it.
    memory_mib: Option<f32>,
    peak_mib: f32,
    /// When all listings so far will have been earned.
    earned_ms: i64,
    loads_read_ms: i64,
    loads_stamp_us: u64,
}

impl Residents {
    pub fn is_worth_listing(&mut self, memory_mib: Option<f32>, now_ms: i64) -> bool {
        let is_new_peak = memory_mib.is_some_and(|mib| mib > 1.02 * self.peak_mib);
        let is_affordable = self.earned_ms - now_ms < BURST_LISTINGS * LISTING_EARNED_MS;
        let is_worth = (memory_mib.is_none() || memory_mib != self.memory_mib) && (is_affordable || is_new_peak);
        if is_worth {
            self.earned_ms = self.earned_ms.max(now_ms) + if is_affordable { LISTING_EARNED_MS } else { 0 };
            self.peak_mib = self.peak_mib.max(memory_mib.unwrap_or(0.0));
            self.memory_mib = memory_mib;
        }
        is_worth
    }

    pub fn list(&mut self, source: &mut dyn Source, now_ms: i64, identify: &dyn Identify) {
        let listing = source.processes();
        self.is_listed = listing.is_some();
        let mut listing = listing.unwrap_or_default();
        for resident in self.residents.iter_mut().filter(|resident| resident.is_there()) {
            let Process { pid, started_ticks, .. } = resident.process;
            let is_same = |listed_pid| {
                listed_pid == pid && identify.started_ticks(pid).is_none_or(|ticks| Some(ticks) == started_ticks)
            };
            let listed = listing.iter().position(|listed| is_same(listed.pid)).map(|at| listing.swap_remove(at));
            if listed
                .is_none_or(|listed| resident.stays.last().is_some_and(|stay| stay.memory_mib != listed.memory_mib))
            {
                resident.leave(now_ms);
                resident.stays.extend(listed.map(|listed| Stay {
                    from_ms: now_ms,
                    to_ms: STILL_THERE,
                    memory_mib: listed.memory_mib,
                }));
            }
        }
        for listed in listing {
            let process = identify.describe(listed.pid);
            self.sightings.push(process.clone());
            let stay = Stay { from_ms: now_ms, to_ms: STILL_THERE, memory_mib: listed.memory_mib };
            match self.residents.iter_mut().find(|resident| resident.process.key() == process.key()) {
                Some(returned) => returned.stays.push(stay),
                None => self.residents.push(Resident {
                    process,
                    kind: listed.kind,
                    stays: vec![stay],
                    listed_ms: now_ms,
                    load: None,
                }),
            }
        }
        for resident in self.residents.iter_mut().filter(|resident| resident.is_there()) {
            resident.listed_ms = now_ms;
        }
    }

    pub fn take_sightings(&mut self) -> Vec<Process> {
        std::mem::take(&mut self.sightings)
    }

    /// Keeps only what is on the GPU now.
    pub fn forget_past(&mut self) {
        self.forget_until(STILL_THERE - 1);
    }

    fn forget_until(&mut self, until_ms: i64) {
        self.residents.retain_mut(|resident| {
            resident.stays.retain(|stay| stay.to_ms > until_ms);
            !resident.stays.is_empty()
        });
    }

    /// Takes the listing just made as the state since `at_ms`.
    pub fn begin(&mut self, at_ms: i64) {
        self.forget_past();
        self.residents.iter_mut().flat_map(|resident| &mut resident.stays).for_each(|stay| stay.from_ms = at_ms);
        (self.memory_mib, self.peak_mib, self.earned_ms) = (None, 0.0, 0);
    }

    pub fn close(&mut self, source: &mut dyn Source, sample: &Sample) -> Option<Vec<ProcessSample>> {
        self.read_loads_if_needed(source, sample);
        let described = self.residents.iter().filter_map(|resident| {
            let clipped = resident.stays.iter().map(|stay| Stay {
                from_ms: stay.from_ms.max(sample.start_ms),
                to_ms: stay.to_ms.min(sample.end_ms),
                ..*stay
            });
            let stays: Vec<Stay> = clipped.filter(|stay| stay.from_ms < stay.to_ms).collect();
            (!stays.is_empty()).then(|| ProcessSample {
                process: resident.process.clone(),
                kind: resident.kind,
                stays,
                work_part: self.part(resident, sample, 0),
                traffic_part: self.part(resident, sample, 1),
                // A stay lasts until the listing that misses the process, which may come after the next job's start.
                excused: resident.listed_ms < sample.start_ms,
            })
        });
        let described = self.is_listed.then(|| described.collect());
        self.forget_until(sample.end_ms);
        described
    }

    /// One process alone did all the work, so the dear call is only for several.
    fn read_loads_if_needed(&mut self, source: &mut dyn Source, sample: &Sample) {
        let is_stale = sample.end_ms - self.loads_read_ms >= LOADS_EVERY_MS
            || self.residents.iter().any(|resident| resident.load.is_none() || !resident.is_there())
            || self.residents.iter().all(|resident| resident.load.is_some_and(|[sm_pct, _]| sm_pct == 0.0));
        if self.residents.len() < 2 || !is_stale || sample.util_pct.max().is_none_or(|pct| pct == 0.0) {
            return;
        }
        let loads = source.process_loads(self.loads_stamp_us);
        self.loads_read_ms = sample.end_ms;
        self.loads_stamp_us = loads.iter().map(|load| load.stamp_us).max().unwrap_or(self.loads_stamp_us);
        for resident in &mut self.residents {
            let own = loads.iter().filter(|load| load.pid == resident.process.pid);
            let sums = own.fold(None, |sums: Option<[f32; 2]>, load| {
                let [sm_pct, memory_pct] = sums.unwrap_or_default();
                Some([sm_pct + load.sm_pct, memory_pct + load.memory_pct])
            });
            // The driver forgets a process that has ended, and leaves out one that is idle.
            let idle = (!loads.is_empty()).then_some([0.0; 2]);
            resident.load = sums.or(resident.load.filter(|_| !resident.is_there())).or(idle);
        }
    }

    /// The resident's part of the sample's work, slice by slice. `None` if some of it cannot be shared out.
    fn part(&self, resident: &Resident, sample: &Sample, kind: usize) -> Option<f32> {
        let (mut own, mut all) = (0.0, 0.0);
        for (from_ms, slice) in sample.timed_slices() {
            let (work, to_ms) = (slice.util_pct.unwrap_or(0.0) * slice.length_ms as f32, from_ms + slice.length_ms);
            all += work;
            if work == 0.0 || !resident.may_have_worked(from_ms, to_ms) {
                continue;
            }
            let present = || self.residents.iter().filter(|other| other.may_have_worked(from_ms, to_ms));
            let by_load = |kind: usize| {
                let sum =
                    present().map(|other| Some(other.load?[kind])).sum::<Option<f32>>().filter(|&sum| sum > 0.0)?;
                Some(resident.load?[kind] / sum)
            };
            own += work * if present().count() == 1 { 1.0 } else { by_load(kind).or_else(|| by_load(0))? };
        }
        Some(if all > 0.0 { own / all } else { 0.0 })
    }
}
