//! A run's record as of now, from its stored folds and the journal.

use super::Settings;
use crate::analysis::fold::Fold;
use crate::analysis::node_record;
use crate::model::record::Record;
use crate::model::run::{Holding, Run};
use crate::store::node::NodeStore;
use anyhow::Result;

pub struct Tally {
    pub folds: Vec<(Holding, Fold)>,
    pub record: Record,
}

pub fn tally(store: &NodeStore, run: &Run, holdings: &[Holding], settings: &Settings, now_ms: i64) -> Result<Tally> {
    let mut folds = Vec::new();
    for holding in holdings {
        let mut fold = store.fold(holding)?;
        let mut window = holding.window;
        window.to_ms = window.to_ms.or(run.end_ms);
        if let Some(uuid) = holding.grant.uuid() {
            store.journal_after(uuid, fold.until_ms.unwrap_or(window.from_ms), |sample| {
                if window.contains(sample.start_ms, sample.end_ms) && fold.until_ms <= Some(sample.start_ms) {
                    fold.add(&sample, run, holding, &settings.site.thresholds);
                }
            })?;
        }
        folds.push((holding.clone(), fold));
    }
    let record = node_record::build(run, &folds, &settings.site, now_ms, settings.interval_ms);
    Ok(Tally { folds, record })
}
