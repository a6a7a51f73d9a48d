//! The processes and steps seen on a GPU. Past a limit the slightest are counted and not listed.

use super::trusted_count;
use crate::model::process::{Process, ProcessKind};
use crate::model::record::{ProcessRecord, StepRecord};
use crate::model::run::{Grant, Launch, Run};
use crate::model::sample::{Metric, ProcessSample, Sample, Stay, joint_peak_mib};
use crate::model::stat::{Stat, kept, known_max};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const MOST_OWN_PROCESSES: usize = 256;
const MOST_OTHER_PROCESSES: usize = 32;
const MOST_STEPS: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Census {
    listed_ms: i64,
    own: Roll<Resident>,
    others: Roll<Resident>,
    steps: Roll<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Resident {
    process: Process,
    kind: ProcessKind,
    util_pct: Stat,
    memory_util_pct: Stat,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Roll<T> {
    entries: Vec<Entry<T>>,
    omitted: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry<T> {
    item: T,
    seen: (i64, i64),
    peak_mib: Option<f64>,
}

impl<T> Roll<T> {
    fn note(&mut self, processes: &[&ProcessSample], is_it: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> &mut T {
        let stays = processes.iter().flat_map(|process| &process.stays);
        let (from_ms, to_ms) =
            stays.fold((i64::MAX, i64::MIN), |seen, stay| (seen.0.min(stay.from_ms), seen.1.max(stay.to_ms)));
        let at = self.entries.iter().rposition(|entry| is_it(&entry.item)).unwrap_or_else(|| {
            self.entries.push(Entry { item: new(), seen: (from_ms, to_ms), peak_mib: None });
            self.entries.len() - 1
        });
        let entry = &mut self.entries[at];
        entry.seen.1 = to_ms;
        entry.peak_mib = known_max([entry.peak_mib, joint_peak_mib(processes, from_ms, to_ms).map(f64::from)]);
        &mut entry.item
    }

    /// Only what has left the GPU is dropped, so nothing is counted twice.
    fn trim(&mut self, limit: usize, now_ms: i64) {
        while self.entries.len() > limit {
            let weight = |entry: &Entry<T>| (entry.seen.1 - entry.seen.0) as f64 * entry.peak_mib.unwrap_or(1.0);
            let gone = self.entries.iter().enumerate().filter(|(_, entry)| entry.seen.1 < now_ms);
            let Some((at, _)) = gone.min_by(|a, b| weight(a.1).total_cmp(&weight(b.1))) else { return };
            self.entries.remove(at);
            self.omitted += 1;
        }
    }
}

impl Census {
    pub fn add(&mut self, sample: &Sample, launch: &Launch, grant: &Grant) {
        let Some(processes) = &sample.processes else { return };
        self.listed_ms += sample.length_ms();
        let mut by_step: BTreeMap<&String, Vec<&ProcessSample>> = BTreeMap::new();
        for listed in processes.iter().filter(|listed| !listed.stays.is_empty()) {
            let process = &listed.process;
            let roll = if launch.owns(process) == Some(true) {
                if let Some(step) = process.claim.as_ref().and_then(|claim| claim.step.as_ref()) {
                    by_step.entry(step).or_default().push(listed);
                }
                &mut self.own
            } else if grant.allocated && !listed.excused {
                &mut self.others
            } else {
                continue;
            };
            let new = || Resident { process: process.clone(), kind: listed.kind, ..Resident::default() };
            let resident = roll.note(&[listed], |other| other.process.key() == process.key(), new);
            let stay_ms: i64 = listed.stays.iter().map(|stay| stay.to_ms - stay.from_ms).sum();
            // A process is first seen up to a poll after it came, and its work from before must not swell its mean.
            let seen_part = work_during_stays(sample, listed)
                .map_or(1.0, |during| during / listed.work_part.unwrap_or(1.0).max(during));
            let while_there = |stat: Stat, part: Option<f32>| {
                stat.mean().and(part).map(|part| (stat.integral() * 1e3 / stay_ms as f64) as f32 * part * seen_part)
            };
            resident.util_pct.add(while_there(sample.util_pct, listed.work_part), stay_ms);
            resident
                .memory_util_pct
                .add(while_there(sample.metric(Metric::MemoryUtilPct), listed.traffic_part), stay_ms);
        }
        for (step, processes) in by_step {
            self.steps.note(&processes, |other| other == step, || step.clone());
        }
        self.own.trim(MOST_OWN_PROCESSES, sample.end_ms);
        self.others.trim(MOST_OTHER_PROCESSES, sample.end_ms);
        self.steps.trim(MOST_STEPS, sample.end_ms);
    }

    pub fn own_count(&self, length_ms: i64) -> Option<u64> {
        let unplaced = self
            .others
            .entries
            .iter()
            .any(|entry| entry.item.process.uid.is_none() || entry.item.process.is_mps_server());
        trusted_count(
            self.own.entries.len() as u64 + self.own.omitted,
            if unplaced { 0 } else { self.listed_ms },
            length_ms,
        )
    }

    pub fn processes(&self, run: &Run) -> (Vec<ProcessRecord>, u64) {
        let describe = |entry: &Entry<Resident>| {
            let Resident { process, kind, util_pct, memory_util_pct } = &entry.item;
            let claim = process.claim.as_ref();
            let mean_pct = |stat: &Stat| kept(stat.mean().map(|pct| pct.min(100.0)));
            ProcessRecord {
                pid: process.pid,
                own: run.launch.owns(process),
                service: process.is_service(),
                kind: *kind,
                name: process.name.clone(),
                uid: process.uid,
                job_id: claim.map(|claim| claim.job.clone()),
                step: claim.and_then(|claim| claim.step.clone()),
                attributed_by: claim.map(|claim| claim.by),
                seen: run.span(entry.seen),
                peak_memory_mib: entry.peak_mib,
                util_pct: mean_pct(util_pct),
                memory_util_pct: mean_pct(memory_util_pct),
            }
        };
        (
            self.own.entries.iter().chain(&self.others.entries).map(describe).collect(),
            self.own.omitted + self.others.omitted,
        )
    }

    pub fn steps(&self, run: &Run) -> (Vec<StepRecord>, u64) {
        let describe = |entry: &Entry<String>| StepRecord {
            step: entry.item.clone(),
            seen: run.span(entry.seen),
            peak_memory_mib: entry.peak_mib,
        };
        (self.steps.entries.iter().map(describe).collect(), self.steps.omitted)
    }
}

/// The part of the sample's work that fell while the process was listed. `None` if none did.
fn work_during_stays(sample: &Sample, listed: &ProcessSample) -> Option<f32> {
    let (mut during, mut all) = (0.0, 0.0);
    for (from_ms, slice) in sample.timed_slices() {
        let overlap_ms = |stay: &Stay| (stay.to_ms.min(from_ms + slice.length_ms) - stay.from_ms.max(from_ms)).max(0);
        during += slice.util_pct.unwrap_or(0.0) * listed.stays.iter().map(overlap_ms).sum::<i64>() as f32;
        all += slice.util_pct.unwrap_or(0.0) * slice.length_ms as f32;
    }
    (during > 0.0).then(|| during / all)
}
