//! The recorder over recorded workloads on a virtual clock: `gpueff demo`, and the proof of accuracy.

use super::Settings;
use super::card::Card;
use super::engine::{Engine, Request};
use super::identify::Identify;
use super::protocol::{Reading, Task};
use crate::gpu::Found;
use crate::gpu::replay::{Replay, Ring};
use crate::gpu::trace::{Trace, Workload};
use crate::model::Moment;
use crate::model::gpu::GpuInfo;
use crate::model::process::{Claim, Evidence, Process};
use crate::model::record::Record;
use crate::model::run::{Allocation, Ending, JobFacts, JobKind, Launch};
use crate::store::node::NodeStore;
use anyhow::{Context, Result};
use std::cell::Cell;

/// How long the replayed node has been up.
pub const UPTIME_MS: i64 = 3_600_000;

pub struct Script<'a> {
    pub trace: &'a Trace,
    /// One for each GPU.
    pub workloads: Vec<&'a Workload>,
    pub ring: Ring,
    pub start_unix_ms: i64,
    pub length_ms: i64,
}

/// The trace holds one job's processes, and no more of them than their numbers.
struct AllOwn<'a>(&'a Launch);

impl Identify for AllOwn<'_> {
    fn started_ticks(&self, _: u32) -> Option<u64> {
        Some(0)
    }

    fn describe(&self, pid: u32) -> Process {
        let claim = Some(Claim { job: self.0.job_id.clone(), step: None, by: Evidence::Descent });
        Process { pid, started_ticks: Some(0), name: None, uid: Some(self.0.uid), claim }
    }
}

impl Script<'_> {
    pub fn play(&self, settings: Settings) -> Result<Record> {
        let node = String::from("replay");
        let launch = Launch {
            kind: JobKind::Replay,
            job_id: "demo".into(),
            node_list: node.clone(),
            node,
            node_count: 1,
            ..Launch::default()
        };
        self.play_into(NodeStore::in_memory()?, settings, &launch, true)?.context("the replay made no record")
    }

    /// Unless it `ends`, the run is left in the store as one that is still going.
    pub fn play_into(
        &self,
        store: NodeStore,
        settings: Settings,
        launch: &Launch,
        ends: bool,
    ) -> Result<Option<Record>> {
        let (start_ms, end_ms) = (self.start_unix_ms, self.start_unix_ms + self.length_ms);
        let clock = Cell::new(start_ms);
        let now = || Moment { node_ms: clock.get(), unix_ms: clock.get(), boot_ms: clock.get() - start_ms + UPTIME_MS };
        let card_count = self.workloads.len() as u32;
        let mut cards: Vec<Card> = (0..card_count).map(|index| Card::new(index, settings.interval_ms)).collect();
        let mut engine = Engine::new(store, settings, start_ms);
        let mut work = |engine: &mut Engine, index: u32, task| {
            let card = &mut cards[index as usize];
            let readings = card.work(task, now(), &AllOwn(launch), || Some(vec![self.gpu(index, &clock)]));
            readings.into_iter().for_each(|reading| engine.on_reading(reading, clock.get()));
            card.next_due_ms()
        };
        let id = engine.store.add_run(launch, now())?;
        engine.refresh(start_ms)?;
        engine.allocate(id, Allocation { whole_node: true, ..Allocation::default() });
        let mut names: Vec<&str> = self.workloads.iter().map(|workload| workload.name.as_str()).collect();
        if names.len() > 8 {
            names.dedup();
        }
        engine.observe(id, JobFacts { name: Some(names.join(" ")), ..JobFacts::default() }, None);
        engine.on_reading(Reading::Ready { driver: Some(self.trace.device.driver.clone()), card_count }, start_ms);
        let mut due_ms: Vec<i64> = (0..card_count).map(|index| work(&mut engine, index, Some(Task::Survey))).collect();
        loop {
            engine.advance(clock.get())?;
            let requests = engine.take_requests();
            if requests.is_empty() {
                let wake_ms = engine.wake_ms(clock.get()).min(if clock.get() < end_ms { end_ms } else { i64::MAX });
                while let Some((at_ms, index)) =
                    due_ms.iter().copied().zip(0..).min().filter(|(at_ms, _)| *at_ms < wake_ms)
                {
                    clock.set(at_ms.max(clock.get()));
                    due_ms[index as usize] = work(&mut engine, index, None);
                }
                clock.set(wake_ms);
                if wake_ms == end_ms && !ends {
                    return Ok(None);
                } else if wake_ms == end_ms {
                    engine.store.end_run(id, end_ms, &Ending::default())?;
                    engine.refresh(end_ms)?;
                }
            }
            for request in requests {
                match request {
                    Request::Order(order) => {
                        due_ms[order.card as usize] = work(&mut engine, order.card, Some(order.task))
                    }
                    Request::Finished(_, record) => return Ok(Some(*record)),
                    Request::Upkeep => engine.store.compact_log()?,
                    _ => {}
                }
            }
        }
    }

    fn gpu<'a>(&'a self, index: u32, clock: &'a Cell<i64>) -> Found<'a> {
        let device = &self.trace.device;
        let info = GpuInfo {
            uuid: format!("GPU-replay-{index}"),
            name: Some(device.name.clone()),
            index,
            memory_total_mib: Some(device.total_mib),
            ..GpuInfo::default()
        };
        let Self { trace, ring, start_unix_ms, .. } = *self;
        let workload = self.workloads[index as usize];
        (info, Box::new(Replay { trace, workload, ring, start_unix_ms, now_unix_ms: clock, last_profile_us: None }))
    }
}
