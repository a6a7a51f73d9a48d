//! Runs' records as of now, from their stored folds and the journal.

use super::Settings;
use crate::analysis::fold::Fold;
use crate::analysis::node_record;
use crate::model::record::Record;
use crate::model::run::{Holding, Run, Window};
use crate::store::node::NodeStore;
use anyhow::Result;

pub struct Tally<'a> {
    pub run: &'a Run,
    pub folds: Vec<(Holding, Fold)>,
}

impl Tally<'_> {
    pub fn record(&self, settings: &Settings, now_ms: i64) -> Record {
        node_record::build(self.run, &self.folds, &settings.site, now_ms, settings.interval_ms)
    }
}

/// Reads the journal once for all of `runs`.
pub fn tally<'a>(
    store: &NodeStore,
    runs: impl Iterator<Item = (&'a Run, &'a [Holding])>,
    settings: &Settings,
) -> Result<Vec<Tally<'a>>> {
    let stored = |(run, holdings): (&'a Run, &[Holding])| {
        let folds = holdings.iter().map(|holding| Ok((holding.clone(), store.fold(holding)?)));
        Ok(Tally { run, folds: folds.collect::<Result<_>>()? })
    };
    let mut tallies: Vec<Tally> = runs.map(stored).collect::<Result<_>>()?;
    let next_ms = |holding: &Holding, fold: &Fold| fold.until_ms.unwrap_or(holding.window.from_ms);
    let Some(after_ms) =
        tallies.iter().flat_map(|tally| &tally.folds).map(|(holding, fold)| next_ms(holding, fold)).min()
    else {
        return Ok(tallies);
    };
    store.journal_after(after_ms, |uuid, sample| {
        for Tally { run, folds } in &mut tallies {
            for (holding, fold) in folds.iter_mut().filter(|(holding, _)| holding.grant.uuid() == Some(&uuid)) {
                let unfolded = Window { from_ms: next_ms(holding, fold), to_ms: holding.window.to_ms.or(run.end_ms) };
                if unfolded.contains(sample.start_ms, sample.end_ms) {
                    fold.add(&sample, run, holding, &settings.site.thresholds);
                }
            }
        }
    })?;
    Ok(tallies)
}
