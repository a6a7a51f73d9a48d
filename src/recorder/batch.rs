//! What the engine writes in one transaction.

use super::Settings;
use super::engine::Request;
use super::tally::tally;
use super::tracked::Tracked;
use crate::model::run::{Holding, RunId};
use crate::model::sample::Sample;
use crate::store::ledger;
use crate::store::node::NodeStore;
use anyhow::Result;

pub struct Batch<'a> {
    /// Each with its GPU's UUID.
    pub samples: &'a [(String, Sample)],
    /// Those to be saved; at a checkpoint, all.
    pub runs: &'a [&'a Tracked],
    pub finishing: &'a [RunId],
    /// Whether to fold the journal away.
    pub is_checkpoint: bool,
}

/// Each saved run's holdings, now with their ids.
pub type Saved = Vec<(RunId, Vec<Holding>)>;

impl Batch<'_> {
    pub fn write(&self, store: &NodeStore, settings: &Settings, now_ms: i64) -> Result<(Saved, Vec<Request>)> {
        store.add_to_journal(self.samples)?;
        for (uuid, sample) in self.samples.iter().filter(|_| settings.keeps_series) {
            store.add_to_series(uuid, sample)?;
        }
        let saved: Saved =
            self.runs.iter().map(|tracked| Ok((tracked.run.id, tracked.save(store)?))).collect::<Result<_>>()?;
        let located = self.runs.iter().zip(&saved).filter(|(tracked, _)| tracked.is_located());
        let (mut listed, mut requests) = (Vec::new(), Vec::new());
        for tally in tally(store, located.map(|(tracked, (_, holdings))| (&tracked.run, &holdings[..])), settings)? {
            let (id, record) = (tally.run.id, tally.record(settings, now_ms));
            if self.finishing.contains(&id) {
                store.mark_finished(id)?;
                settings.destinations.iter().try_for_each(|&to| store.enqueue(id, to, &record, now_ms))?;
                requests.push(Request::Finished(id, record.clone().into()));
                listed.push(record);
                continue;
            }
            if self.is_checkpoint {
                tally.folds.iter().try_for_each(|(holding, fold)| store.save_fold(holding, fold))?;
            }
            // One that has ended is about to be finished.
            if tally.run.end_ms.is_none() {
                requests.push(Request::Checkpoint(record.clone().into()));
                listed.push(record);
            }
        }
        if self.is_checkpoint {
            let unlocated = self.runs.iter().filter(|tracked| !tracked.is_located());
            store.clear_journal(unlocated.map(|tracked| tracked.run.start_ms).min().unwrap_or(i64::MAX))?;
        }
        ledger::put(store.sql(), listed.into_iter().map(ledger::Entry::of).collect::<Result<_>>()?)?;
        Ok((saved, requests))
    }
}
