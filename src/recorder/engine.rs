//! A run's life from its start to its record, as a state machine with no thread, clock or driver of its own.
//! The sampler, `run` and `demo` each drive it.

use super::Settings;
use super::batch::Batch;
use super::cutter::Cutter;
use super::protocol::{Order, Reading};
use super::roster::Roster;
use super::tally::tally;
use super::tracked::Tracked;
use crate::model::gpu::Inventory;
use crate::model::record::Record;
use crate::model::run::{Allocation, HostUsage, JobFacts, MissedEnd, Run, RunId};
use crate::model::sample::Sample;
use crate::slurm::allocation::NodeSetup;
use crate::store::node::NodeStore;
use anyhow::Result;

/// A tick's sample ends this long ago, so that the ring has its last entry.
const TICK_LAG_MS: i64 = 250;
/// How far back a new worker looks in the ring.
const BACKFILL_MS: i64 = 15_000;
const LOCATE_WAIT_MS: i64 = 30_000;
/// From a run's end until its record is made with whatever is known. The epilog waits a little longer.
const FINISH_WAIT_MS: i64 = 3000;
const TICKS_A_CHECKPOINT: i64 = 60;
const LONGEST_CHECKPOINT_MS: i64 = 600_000;
/// While the database cannot be written.
const MOST_UNSTORED_SAMPLES: usize = 1000;

/// What the engine wants of whoever drives it.
pub enum Request {
    Order(Order),
    /// A run is new. If it is not located, answer with [`Engine::allocate`].
    Follow(Box<Run>),
    /// Answer with [`Engine::answer_facts`].
    AskFacts(Box<Run>),
    Checkpoint(Box<Record>),
    /// The journal has been folded away, so the database is at its smallest.
    Upkeep,
    Finished(RunId, Box<Record>),
}

enum Worker {
    Starting,
    Up { cutter: Cutter, driver: Option<String> },
    Down,
}

pub struct Engine {
    pub store: NodeStore,
    pub settings: Settings,
    roster: Roster,
    worker: Worker,
    unstored: Vec<(String, Sample)>,
    requests: Vec<Request>,
    ticked_ms: i64,
    checkpoint_ms: i64,
}

impl Engine {
    pub fn new(store: NodeStore, settings: Settings, now_ms: i64) -> Self {
        let (roster, unstored, requests) = Default::default();
        Self {
            store,
            settings,
            roster,
            worker: Worker::Starting,
            unstored,
            requests,
            ticked_ms: now_ms,
            checkpoint_ms: now_ms,
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.roster.runs.values().map(|tracked| &tracked.run)
    }

    fn cutter(&self) -> Option<&Cutter> {
        match &self.worker {
            Worker::Up { cutter, .. } => Some(cutter),
            _ => None,
        }
    }

    /// `None` until the cards have been surveyed.
    pub fn inventory(&self, now_ms: i64) -> Option<Inventory> {
        self.cutter().filter(|_| self.is_surveyed(now_ms)).map(Cutter::inventory)
    }

    /// Whether the run's GPUs are known, and their counters have been read.
    pub fn is_measuring(&self, id: RunId, now_ms: i64) -> bool {
        self.roster.runs.get(&id).is_some_and(Tracked::is_located)
            && self.cutter().is_some_and(|cutter| cutter.answer_deadline_ms(now_ms).is_none())
    }

    /// The records so far of the unfinished runs that are wanted.
    pub fn records(&self, is_wanted: impl Fn(&Run) -> bool, now_ms: i64) -> Result<Vec<Record>> {
        let wanted = self.roster.runs.values().filter(|tracked| is_wanted(&tracked.run));
        let tallies = tally(&self.store, wanted.map(|tracked| (&tracked.run, &tracked.holdings[..])), &self.settings)?;
        Ok(tallies.iter().map(|tally| tally.record(&self.settings, now_ms)).collect())
    }

    /// Reads what the hooks have written. Returns whether a run has started or ended.
    pub fn refresh(&mut self, now_ms: i64) -> Result<bool> {
        let (mut any_new, mut any_ended) = (false, false);
        for (id, end_ms) in self.store.unfinished_runs()? {
            if !self.roster.runs.contains_key(&id) {
                let run = self.store.run(id)?;
                self.roster.runs.insert(id, Tracked::new(run.clone(), self.store.holdings(id)?, now_ms));
                self.requests.push(Request::Follow(run.into()));
                any_new = true;
            }
            let Some(tracked) =
                self.roster.runs.get_mut(&id).filter(|tracked| end_ms.is_some() && tracked.end_seen_ms.is_none())
            else {
                continue;
            };
            (tracked.run.end_ms, tracked.run.ending, tracked.end_seen_ms) =
                (end_ms, self.store.run(id)?.ending, Some(now_ms));
            any_ended = true;
            let Run { launch, observed, .. } = &tracked.run;
            tracked.awaits_facts =
                launch.slurm.is_some() && launch.is_first_node() && !observed.facts.is_complete(launch);
            self.requests.extend(tracked.awaits_facts.then(|| Request::AskFacts(tracked.run.clone().into())));
        }
        if let (true, Worker::Up { cutter, .. }) = (any_new, &mut self.worker) {
            cutter.survey(now_ms);
        }
        Ok(any_new || any_ended)
    }

    pub fn allocate(&mut self, id: RunId, allocation: Allocation) {
        if let Some(tracked) = self.roster.runs.get_mut(&id).filter(|tracked| !tracked.is_located()) {
            tracked.allocation = Some(allocation);
        }
    }

    pub fn observe(&mut self, id: RunId, facts: JobFacts, host: Option<HostUsage>) {
        if let Some(tracked) = self.roster.runs.get_mut(&id) {
            tracked.learn(facts, host);
        }
    }

    pub fn answer_facts(&mut self, id: RunId, facts: JobFacts) {
        self.observe(id, facts, None);
        self.roster.runs.entry(id).and_modify(|tracked| tracked.awaits_facts = false);
    }

    pub fn on_worker_start(&mut self) {
        self.worker = Worker::Starting;
    }

    pub fn on_worker_end(&mut self, problem: Option<&str>) {
        self.worker = Worker::Down;
        for tracked in self.roster.runs.values_mut() {
            tracked.watches.clear();
            if let Some(problem) = problem {
                tracked.note_problem(format!("The GPUs could not be read: {problem}."));
            }
        }
    }

    pub fn on_reading(&mut self, reading: Reading, now_ms: i64) {
        match (reading, &mut self.worker) {
            (Reading::Ready { driver, card_count }, _) => {
                let stored = self.store.sample_ends_ms(now_ms - BACKFILL_MS);
                let floor_ms = if stored.is_ok() { now_ms - BACKFILL_MS } else { now_ms };
                let mut ends_ms = stored.unwrap_or_default();
                ends_ms.extend(self.unstored.iter().map(|(uuid, sample)| (uuid.clone(), sample.end_ms)));
                self.worker = Worker::Up { cutter: Cutter::new(card_count, floor_ms, ends_ms, now_ms), driver };
            }
            (Reading::Failed(problem), _) => self.on_worker_end(Some(&problem)),
            (Reading::Card { index, gpus }, Worker::Up { cutter, .. }) => cutter.on_card(index, gpus),
            (Reading::Cut { uuid, sample }, Worker::Up { cutter, .. }) => {
                cutter.on_cut(&uuid);
                if let Some(mut sample) = sample.filter(|_| self.unstored.len() < MOST_UNSTORED_SAMPLES) {
                    self.roster.entitle(&uuid, &mut sample);
                    self.unstored.push((uuid, *sample));
                }
            }
            (Reading::Sighted { uuid, process }, _) => self.roster.on_sighting(uuid, &process),
            _ => {}
        }
    }

    pub fn take_requests(&mut self) -> Vec<Request> {
        if let Worker::Up { cutter, .. } = &mut self.worker {
            self.requests.extend(cutter.orders.drain(..).map(Request::Order));
        }
        std::mem::take(&mut self.requests)
    }

    fn next_tick_ms(&self) -> i64 {
        (self.ticked_ms.div_euclid(self.settings.interval_ms) + 1) * self.settings.interval_ms + TICK_LAG_MS
    }

    /// When [`Self::advance`] has work even if nothing arrives.
    pub fn wake_ms(&self, now_ms: i64) -> i64 {
        let cutter = self.cutter();
        let waits =
            cutter.iter().flat_map(|cutter| [cutter.survey_deadline_ms(now_ms), cutter.answer_deadline_ms(now_ms)]);
        let deadlines = self.roster.runs.values().flat_map(|tracked| {
            [
                tracked.end_seen_ms.map(|ms| ms + FINISH_WAIT_MS),
                (!tracked.is_located()).then_some(tracked.seen_ms + LOCATE_WAIT_MS),
            ]
        });
        waits.chain(deadlines).flatten().filter(|&ms| ms > now_ms).fold(self.next_tick_ms(), i64::min)
    }

    pub fn advance(&mut self, now_ms: i64) -> Result<()> {
        let is_tick = now_ms >= self.next_tick_ms();
        // A hint can be lost, and a tick must not cut past a start or an end that is not known yet.
        let refreshed = if is_tick { self.refresh(now_ms).map(drop) } else { Ok(()) };
        let located = self.locate(now_ms);
        if is_tick {
            self.ticked_ms = now_ms - TICK_LAG_MS;
        }
        if let Worker::Up { cutter, .. } = &mut self.worker {
            self.roster.follow_sightings(cutter, now_ms);
            self.roster.cut_edges(cutter, now_ms);
            if is_tick {
                cutter.tick(self.ticked_ms - self.ticked_ms.rem_euclid(self.settings.interval_ms), now_ms);
            }
        }
        refreshed.and(located).and_then(|()| self.persist(now_ms))
    }

    fn is_surveyed(&self, now_ms: i64) -> bool {
        self.cutter().is_some_and(|cutter| cutter.survey_deadline_ms(now_ms).is_none())
    }

    fn locate(&mut self, now_ms: i64) -> Result<()> {
        let (is_surveyed, is_down) = (self.is_surveyed(now_ms), matches!(self.worker, Worker::Down));
        let unlocated: Vec<RunId> = self.runs().filter(|run| !run.observed.located).map(|run| run.id).collect();
        for id in unlocated {
            let inventory = self.cutter().map(Cutter::inventory).unwrap_or_default();
            let Some(tracked) = self.roster.runs.get_mut(&id) else { continue };
            let is_overdue = is_overdue(tracked, now_ms);
            let has_inventory = is_surveyed || (is_down && tracked.run.end_ms.is_some());
            let has_allocation = tracked.allocation.is_some() || now_ms >= tracked.seen_ms + LOCATE_WAIT_MS;
            if !(is_overdue || (has_inventory && has_allocation)) {
                continue;
            }
            // Without Slurm's answer only UUIDs can be trusted.
            let allocation =
                tracked.allocation.take().unwrap_or_else(|| NodeSetup::default().allocation(&tracked.run.launch, &[]));
            tracked.locate(&allocation, &inventory, &self.settings.gpu_map);
            match &self.worker {
                Worker::Up { driver, .. } => tracked.run.observed.driver.clone_from(driver),
                Worker::Starting => tracked.note_problem("The driver did not answer.".into()),
                Worker::Down => {}
            }
            let start_ms = tracked.run.start_ms;
            for older in self.roster.settle_conflicts(id, allocation.exclusive) {
                self.store.end_without_epilog(older, start_ms, MissedEnd::NoEpilog)?;
                self.refresh(now_ms)?;
            }
        }
        Ok(())
    }

    fn is_ready_to_finish(&self, tracked: &Tracked, now_ms: i64) -> bool {
        if tracked.end_seen_ms.is_none() || !tracked.is_located() {
            return false;
        }
        let is_measured = match &self.worker {
            Worker::Starting => false,
            Worker::Up { cutter, .. } => {
                let is_known = |uuid| cutter.gpu(uuid).is_some() || self.is_surveyed(now_ms);
                tracked.unanswered(cutter).next().is_none()
                    && tracked.holdings.iter().filter_map(|holding| holding.grant.uuid()).all(is_known)
            }
            Worker::Down => true,
        };
        (is_measured && !tracked.awaits_facts) || is_overdue(tracked, now_ms)
    }

    /// Writes all that is due in one transaction, so that a failure leaves the engine as it was.
    fn persist(&mut self, now_ms: i64) -> Result<()> {
        let finishing: Vec<RunId> = self
            .roster
            .runs
            .iter()
            .filter(|(_, tracked)| self.is_ready_to_finish(tracked, now_ms))
            .map(|(id, _)| *id)
            .collect();
        let is_tick_whole = self.cutter().is_none_or(|cutter| cutter.answer_deadline_ms(now_ms).is_none());
        let stores_samples = !self.unstored.is_empty() && is_tick_whole;
        let checkpoint_every_ms = (TICKS_A_CHECKPOINT * self.settings.interval_ms).min(LONGEST_CHECKPOINT_MS);
        let is_checkpoint = is_tick_whole && now_ms - self.checkpoint_ms >= checkpoint_every_ms;
        if finishing.is_empty()
            && !stores_samples
            && !is_checkpoint
            && !self.roster.runs.values().any(|tracked| tracked.unsaved)
        {
            return Ok(());
        }
        let is_due = |tracked: &&Tracked| is_checkpoint || tracked.unsaved || finishing.contains(&tracked.run.id);
        let due: Vec<&Tracked> = self.roster.runs.values().filter(is_due).collect();
        let batch = Batch { samples: &self.unstored, runs: &due, finishing: &finishing, is_checkpoint };
        let (saved, requests) = self.store.atomically(|| batch.write(&self.store, &self.settings, now_ms))?;
        self.unstored.clear();
        self.requests.extend(requests);
        for (id, holdings) in saved {
            self.roster.runs.entry(id).and_modify(|tracked| (tracked.holdings, tracked.unsaved) = (holdings, false));
        }
        self.roster.runs.retain(|id, _| !finishing.contains(id));
        if is_checkpoint {
            self.checkpoint_ms = now_ms;
            self.requests.push(Request::Upkeep);
        }
        Ok(())
    }
}

fn is_overdue(tracked: &Tracked, now_ms: i64) -> bool {
    tracked.end_seen_ms.is_some_and(|seen_ms| now_ms >= seen_ms + FINISH_WAIT_MS)
}
