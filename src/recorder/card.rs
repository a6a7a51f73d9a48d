//! The meters of one card: the card itself, or its MIG instances.

use super::identify::Identify;
use super::meter::Meter;
use super::protocol::{Reading, Task};
use crate::gpu::Found;
use crate::model::Moment;
use crate::model::gpu::GpuInfo;

pub struct Card<'a> {
    index: u32,
    interval_ms: i64,
    meters: Vec<(GpuInfo, Meter<'a>)>,
}

impl<'a> Card<'a> {
    pub fn new(index: u32, interval_ms: i64) -> Self {
        Self { index, interval_ms, meters: Vec::new() }
    }

    pub fn next_due_ms(&self) -> i64 {
        self.meters.iter().map(|(_, meter)| meter.next_due_ms()).min().unwrap_or(i64::MAX)
    }

    /// Does the task, or with none what is due. `survey` gives the card's GPUs, or `None` if it does not answer.
    pub fn work(
        &mut self,
        task: Option<Task>,
        now: Moment,
        identify: &dyn Identify,
        survey: impl FnOnce() -> Option<Vec<Found<'a>>>,
    ) -> Vec<Reading> {
        let answer = match task {
            None => {
                self.meters.iter_mut().for_each(|(_, meter)| meter.attend(now, identify));
                None
            }
            Some(Task::Survey) => {
                if let Some(found) = survey() {
                    self.adopt(found);
                }
                Some(Reading::Card {
                    index: self.index,
                    gpus: self.meters.iter().map(|(info, _)| info.clone()).collect(),
                })
            }
            Some(Task::Cut { uuid, at_ms, edge }) => {
                let sample = self.meter(&uuid).and_then(|meter| meter.cut(at_ms, edge, now, identify));
                Some(Reading::Cut { uuid, sample: sample.map(Box::new) })
            }
            Some(Task::Release { uuid }) => {
                self.meter(&uuid).map(Meter::release);
                None
            }
        };
        let mut readings = Vec::new();
        for (info, meter) in &mut self.meters {
            let claimed = meter.take_sightings().into_iter().filter(|process| process.claim.is_some());
            readings.extend(claimed.map(|process| Reading::Sighted { uuid: info.uuid.clone(), process }));
        }
        readings.extend(answer);
        readings
    }

    fn meter(&mut self, uuid: &str) -> Option<&mut Meter<'a>> {
        self.meters.iter_mut().find(|(info, _)| info.uuid == uuid).map(|(_, meter)| meter)
    }

    /// A GPU that is still there keeps its meter.
    fn adopt(&mut self, found: Vec<Found<'a>>) {
        let mut old = std::mem::take(&mut self.meters);
        for (info, source) in found {
            let kept = old.iter().position(|(other, _)| other.uuid == info.uuid).map(|at| old.swap_remove(at).1);
            self.meters.push((info, kept.unwrap_or_else(|| Meter::new(source, self.interval_ms))));
        }
    }
}
