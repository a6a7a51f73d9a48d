//! One unfinished run, as the recorder follows it.

use super::cutter::{Cutter, Ticket};
use crate::analysis::identity;
use crate::model::gpu::{GpuInfo, Inventory};
use crate::model::run::{Allocation, Grant, Holding, HostUsage, JobFacts, MappedGpu, Resolution, Run, Window};
use crate::model::stat::known_max;
use crate::store::node::NodeStore;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// A GPU that is being measured for the run.
#[derive(Clone, Copy)]
pub struct Watch {
    /// Its latest edge.
    pub ticket: Ticket,
    pub closed: bool,
}

pub struct Tracked {
    pub run: Run,
    pub holdings: Vec<Holding>,
    pub allocation: Option<Allocation>,
    pub watches: BTreeMap<String, Watch>,
    /// GPUs on which its processes were seen, still to be looked into.
    pub sighted: BTreeSet<String>,
    pub seen_ms: i64,
    pub end_seen_ms: Option<i64>,
    pub awaits_facts: bool,
    /// It has changed in a way that a restart must not lose.
    pub unsaved: bool,
}

impl Tracked {
    pub fn new(run: Run, holdings: Vec<Holding>, now_ms: i64) -> Self {
        let (watches, sighted) = Default::default();
        Self {
            run,
            holdings,
            allocation: None,
            watches,
            sighted,
            seen_ms: now_ms,
            end_seen_ms: None,
            awaits_facts: false,
            unsaved: false,
        }
    }

    pub fn is_located(&self) -> bool {
        self.run.observed.located
    }

    /// It runs, and exactly its GPUs are being measured: most runs, most of the time.
    pub fn is_steady(&self) -> bool {
        let is_watched = |holding: &Holding| holding.grant.uuid().is_some_and(|uuid| self.watches.contains_key(uuid));
        self.is_located()
            && self.run.end_ms.is_none()
            && self.watches.len() == self.holdings.len()
            && self.holdings.iter().all(is_watched)
    }

    pub fn holding(&self, uuid: &str) -> Option<&Holding> {
        self.holdings.iter().find(|holding| holding.grant.uuid() == Some(uuid))
    }

    /// Whether it was given the GPU, and had not ended by `at_ms`.
    pub fn grant_at(&self, uuid: &str, at_ms: i64) -> Option<&Grant> {
        let grant = &self.holding(uuid)?.grant;
        (grant.allocated && self.run.end_ms.is_none_or(|end_ms| end_ms > at_ms)).then_some(grant)
    }

    pub fn locate(&mut self, allocation: &Allocation, inventory: &Inventory, site_map: &[MappedGpu]) {
        let window = Window { from_ms: self.run.start_ms, to_ms: None };
        let grants = identity::grants(allocation, inventory, site_map);
        self.holdings = grants.into_iter().map(|grant| Holding { id: None, grant, window }).collect();
        let observed = &mut self.run.observed;
        (observed.located, observed.list_incomplete, self.unsaved) = (true, allocation.list_incomplete, true);
    }

    /// One of its processes is on a GPU that it is not known to hold: one that could not be identified, or trespass.
    pub fn take_up(&mut self, gpu: &GpuInfo, is_anothers: bool, now_ms: i64) {
        let window = Window { from_ms: now_ms, to_ms: None };
        let found = Grant { gpu: Some(gpu.clone()), resolved_by: Resolution::Process, ..Grant::default() };
        let unidentified = self.holdings.iter_mut().find(|holding| holding.grant.gpu.is_none());
        match unidentified.filter(|_| !is_anothers) {
            Some(holding) => {
                holding.grant = Grant { allocated: true, part: holding.grant.part, ..found };
                holding.window = window;
            }
            None => {
                let allocated = self.run.observed.list_incomplete && !is_anothers;
                self.holdings.push(Holding {
                    id: None,
                    grant: Grant { allocated, part: allocated.then_some(1.0), ..found },
                    window,
                });
            }
        }
        self.unsaved = true;
    }

    pub fn learn(&mut self, facts: JobFacts, host: Option<HostUsage>) {
        let observed = &mut self.run.observed;
        let before = observed.facts.clone();
        observed.facts.fill_from(facts);
        self.unsaved |= observed.facts != before;
        if let Some(host) = host {
            let earlier = observed.host.take().unwrap_or_default();
            observed.host =
                Some(HostUsage { memory_peak_mib: known_max([host.memory_peak_mib, earlier.memory_peak_mib]), ..host });
        }
    }

    pub fn note_problem(&mut self, problem: String) {
        const MOST_PROBLEMS: usize = 8;
        let problems = &mut self.run.observed.problems;
        if !problems.contains(&problem) && problems.len() < MOST_PROBLEMS {
            problems.push(problem);
            self.unsaved = true;
        }
    }

    /// The GPUs that have not answered their latest edge.
    pub fn unanswered<'a>(&'a self, cutter: &'a Cutter) -> impl Iterator<Item = &'a str> {
        self.watches
            .iter()
            .filter(|(uuid, watch)| !cutter.has_answered(uuid, watch.ticket))
            .map(|(uuid, _)| uuid.as_str())
    }

    /// To be called in a transaction. Returns the holdings with their ids, which are only good if it commits.
    pub fn save(&self, store: &NodeStore) -> Result<Vec<Holding>> {
        store.save_observed(self.run.id, &self.run.observed)?;
        let mut holdings = self.holdings.clone();
        for holding in &mut holdings {
            store.save_holding(self.run.id, holding)?;
        }
        Ok(holdings)
    }
}
