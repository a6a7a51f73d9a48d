//! The node's unfinished runs together: who holds which GPU, and when each GPU must be cut.

use super::cutter::Cutter;
use super::tracked::{Tracked, Watch};
use crate::model::process::Process;
use crate::model::run::RunId;
use crate::model::sample::Sample;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Roster {
    pub runs: BTreeMap<RunId, Tracked>,
}

impl Roster {
    fn whole_holders(&self, uuid: &str, at_ms: i64) -> impl Iterator<Item = RunId> {
        let holds_whole =
            move |tracked: &&Tracked| tracked.grant_at(uuid, at_ms).is_some_and(|grant| !grant.is_shared());
        self.runs.values().filter(holds_whole).map(|tracked| tracked.run.id)
    }

    fn is_held_whole_by_another(&self, id: RunId, uuid: &str, at_ms: i64) -> bool {
        self.whole_holders(uuid, at_ms).any(|holder| holder != id)
    }

    /// Of two attempts of a job, the later.
    fn owner(&self, process: &Process) -> Option<RunId> {
        self.runs
            .values()
            .rev()
            .find(|tracked| tracked.run.launch.owns(process) == Some(true))
            .map(|tracked| tracked.run.id)
    }

    pub fn on_sighting(&mut self, uuid: String, process: &Process) {
        if let Some(tracked) = self.owner(process).and_then(|id| self.runs.get_mut(&id)) {
            tracked.sighted.insert(uuid);
        }
    }

    /// Gives runs the GPUs that their processes turned up on.
    pub fn follow_sightings(&mut self, cutter: &Cutter, now_ms: i64) {
        let ready = self.runs.values_mut().filter(|tracked| tracked.is_located() && !tracked.sighted.is_empty());
        let sightings: Vec<_> = ready.map(|tracked| (tracked.run.id, std::mem::take(&mut tracked.sighted))).collect();
        for (id, gpu) in
            sightings.iter().flat_map(|(id, uuids)| uuids.iter().filter_map(|uuid| Some((*id, cutter.gpu(uuid)?))))
        {
            let is_anothers = self.is_held_whole_by_another(id, &gpu.uuid, now_ms);
            if let Some(tracked) = self.runs.get_mut(&id).filter(|tracked| tracked.holding(&gpu.uuid).is_none()) {
                tracked.take_up(gpu, is_anothers, tracked.run.end_ms.unwrap_or(now_ms));
            }
        }
    }

    /// Marks the processes that have a right to be on the GPU.
    pub fn entitle(&self, uuid: &str, sample: &mut Sample) {
        for listed in sample.processes.iter_mut().flatten() {
            listed.excused |= match self.owner(&listed.process).map(|id| &self.runs[&id]) {
                Some(owner) => !owner.is_located() || owner.grant_at(uuid, sample.start_ms).is_some(),
                // On a shared card, it may be the job of a partition that is not recorded.
                None => listed.process.claim.is_some() && self.whole_holders(uuid, sample.start_ms).next().is_none(),
            };
        }
    }

    /// Two runs claim all of one GPU. Where Slurm never allows that, the older has ended unseen, and is
    /// returned. Elsewhere they share it in unknown parts.
    pub fn settle_conflicts(&mut self, id: RunId, exclusive: bool) -> Vec<RunId> {
        let new = &self.runs[&id];
        let mut overlaps = Vec::new();
        for grant in
            new.holdings.iter().map(|holding| &holding.grant).filter(|_| new.run.end_ms != Some(new.run.start_ms))
        {
            let Some(uuid) = grant.uuid() else { continue };
            for other in self.runs.values().filter(|other| other.run.id < id) {
                if other
                    .grant_at(uuid, new.run.start_ms)
                    .is_some_and(|theirs| !theirs.is_shared() || !grant.is_shared())
                {
                    overlaps.push((other.run.id, uuid.to_owned()));
                }
            }
        }
        if exclusive {
            return overlaps.into_iter().map(|(older, _)| older).collect();
        }
        for (older, uuid) in overlaps {
            for tracked in self.runs.values_mut().filter(|tracked| [older, id].contains(&tracked.run.id)) {
                let whole = tracked
                    .holdings
                    .iter_mut()
                    .filter(|holding| holding.grant.uuid() == Some(&uuid) && !holding.grant.is_shared());
                whole.for_each(|holding| holding.grant.part = None);
                tracked.unsaved = true;
            }
        }
        Vec::new()
    }

    /// The GPUs to measure for a run, each from when. Until its GPUs are known, that is all that it may hold.
    fn wanted(&self, tracked: &Tracked, cutter: &Cutter) -> BTreeMap<String, i64> {
        let run = &tracked.run;
        let from_ms = |uuid: &str| match tracked.is_located() {
            true => Some(tracked.holding(uuid)?.window.from_ms),
            false => (!self.is_held_whole_by_another(run.id, uuid, run.start_ms)).then_some(run.start_ms),
        };
        let has_time = |uuid, from_ms: i64| run.end_ms.is_none_or(|end_ms| end_ms > cutter.first_ms(uuid).max(from_ms));
        cutter
            .uuids()
            .filter_map(|uuid| Some((uuid.to_owned(), from_ms(uuid).filter(|&from_ms| has_time(uuid, from_ms))?)))
            .collect()
    }

    /// Cuts GPUs at the starts and ends that are new, in the order in which they happened.
    pub fn cut_edges(&mut self, cutter: &mut Cutter, now_ms: i64) {
        let mut edges = Vec::new();
        let changing = self.runs.values().filter(|tracked| !tracked.is_steady());
        let all_wanted: Vec<_> = changing.map(|tracked| self.wanted(tracked, cutter)).collect();
        for (tracked, wanted) in self.runs.values_mut().filter(|tracked| !tracked.is_steady()).zip(all_wanted) {
            tracked.watches.retain(|uuid, _| wanted.contains_key(uuid));
            for (uuid, from_ms) in wanted {
                let watch = tracked.watches.get(&uuid);
                let start = watch.is_none().then_some((from_ms, false));
                let end =
                    tracked.run.end_ms.filter(|_| watch.is_none_or(|watch| !watch.closed)).map(|end_ms| (end_ms, true));
                edges.extend(
                    start.into_iter().chain(end).map(|(at_ms, closes)| (at_ms, closes, tracked.run.id, uuid.clone())),
                );
            }
        }
        edges.sort();
        for (at_ms, closed, id, uuid) in edges {
            let Some(((cut_ms, ticket), tracked)) = cutter.edge(&uuid, at_ms, now_ms).zip(self.runs.get_mut(&id))
            else {
                continue;
            };
            if let Some(holding) =
                tracked.holdings.iter_mut().find(|holding| closed && holding.grant.uuid() == Some(&uuid))
            {
                // The last sample may run a moment past the end, but not into what came after.
                const LONGEST_OVERRUN_MS: i64 = 500;
                holding.window.to_ms = Some(cut_ms.min(at_ms + LONGEST_OVERRUN_MS));
            }
            tracked.watches.insert(uuid, Watch { ticket, closed });
        }
        cutter.release_unless(|uuid| {
            self.runs.values().any(|tracked| tracked.watches.get(uuid).is_some_and(|watch| !watch.closed))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::gpu::GpuInfo;
    use crate::model::process::{Claim, Evidence};
    use crate::model::run::{Grant, Holding, Run};
    use crate::model::sample::ProcessSample;

    #[test]
    fn an_unrecorded_job_is_a_stranger_only_on_a_gpu_that_is_known_to_be_held_whole() {
        let is_excused = |parts: &[f64]| {
            let gpu = Some(GpuInfo { uuid: "GPU-0".into(), ..GpuInfo::default() });
            let holdings = parts.iter().map(|&part| Holding {
                grant: Grant { gpu: gpu.clone(), allocated: true, part: Some(part), ..Grant::default() },
                ..Holding::default()
            });
            let tracked = Tracked::new(Run::default(), holdings.collect(), 0);
            let roster = Roster { runs: [(tracked.run.id, tracked)].into() };
            let claim = Some(Claim { job: "9".into(), step: None, by: Evidence::Cgroup });
            let process = Process { uid: Some(1), claim, ..Process::default() };
            let listed = ProcessSample { process, ..ProcessSample::default() };
            let mut sample = Sample { processes: Some(vec![listed]), ..Sample::default() };
            roster.entitle("GPU-0", &mut sample);
            sample.processes.unwrap()[0].excused
        };
        assert_eq!([&[][..], &[0.5], &[1.0]].map(is_excused), [true, true, false]);
    }
}
