//! One job's samples of one GPU, folded as they come into a state of bounded size.

mod activity;
mod census;
mod faults;
mod series;
mod tenant;
mod timeline;

use crate::model::record::{CardTotals, Figures, GpuRecord, Span};
use crate::model::run::{Holding, Run};
use crate::model::sample::Sample;
use crate::model::site::Thresholds;
use crate::model::stat::kept;
use census::Census;
use faults::Faults;
use serde::{Deserialize, Serialize};
use series::Series;
use timeline::Buckets;

const MOST_GAPS: usize = 32;
/// Shorter breaks still lower the coverage, but are not listed.
const SHORTEST_GAP_MS: i64 = 500;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fold {
    /// The end of the last sample taken in.
    pub until_ms: Option<i64>,
    own: Series,
    /// Of all tenants, where the GPU is shared.
    card: Option<Series>,
    buckets: Buckets,
    census: Census,
    faults: Faults,
    gaps: Vec<(i64, i64)>,
}

impl Fold {
    /// Samples must come in order, and lie inside the holding's window.
    pub fn add(&mut self, sample: &Sample, run: &Run, holding: &Holding, limits: &Thresholds) {
        let origin_ms = holding.window.from_ms;
        add_gap(&mut self.gaps, self.until_ms.unwrap_or(origin_ms), sample.start_ms);
        for (start_ms, slice) in
            sample.timed_slices().filter(|(_, slice)| slice.util_pct.or(slice.memory_mib).is_none())
        {
            add_gap(&mut self.gaps, start_ms, start_ms + slice.length_ms);
        }
        self.until_ms = Some(sample.end_ms);
        self.census.add(sample, &run.launch, &holding.grant);
        self.faults.add(sample);
        let tenant = holding.grant.is_shared().then(|| {
            // Until it became shared, the card was this job's alone.
            self.card.get_or_insert_with(|| self.own.clone()).add(sample, limits);
            tenant::view(sample, &run.launch, &holding.grant)
        });
        let own = tenant.as_ref().unwrap_or(sample);
        self.own.add(own, limits);
        self.buckets.add(own, origin_ms);
    }

    /// The GPU's part of a record that ends at `end_ms`. Facts of the node and the job are left to the caller.
    pub fn describe(&self, run: &Run, holding: &Holding, end_ms: i64, is_live: bool) -> GpuRecord {
        let (grant, origin_ms) = (&holding.grant, holding.window.from_ms);
        let gpu = grant.gpu.as_ref();
        let mig = gpu.and_then(|gpu| gpu.mig.as_ref());
        let total_mib = gpu.and_then(|gpu| gpu.memory_total_mib).map(f64::from);
        let length_ms = end_ms - if grant.allocated { run.start_ms } else { origin_ms };
        let share_pct =
            |known_ms: i64| kept(Some((100.0 * known_ms as f64 / length_ms.max(1) as f64).min(100.0))).unwrap_or(0.0);
        let mut gaps = self.gaps.clone();
        add_gap(&mut gaps, self.until_ms.unwrap_or(origin_ms), end_ms);
        let mut figures = Figures {
            // MIG has no utilization reading, so its absence there is no gap.
            coverage_pct: share_pct(if mig.is_some() { self.own.memory_known_ms() } else { self.own.util_known_ms() }),
            energy_coverage_pct: share_pct(self.own.energy_known_ms()),
            process_count: self.census.own_count(length_ms),
            ..self.own.figures(total_mib)
        };
        self.faults.fill(&mut figures, length_ms);
        let card = self.card.as_ref().map(|card| card.figures(total_mib));
        let (processes, processes_omitted) = self.census.processes(run);
        let (steps, steps_omitted) = self.census.steps(run);
        GpuRecord {
            node: run.launch.node.clone(),
            uuid: grant.uuid().map(str::to_owned),
            name: gpu.and_then(|gpu| gpu.name.clone()),
            index: gpu.map(|gpu| gpu.index),
            mig_instance: mig.map(|mig| mig.number),
            resolved_by: grant.resolved_by,
            allocated: grant.allocated,
            share: grant.card_share().filter(|_| grant.allocated),
            held_s: Some(length_ms as f64 / 1e3),
            figures,
            card: card.map(|card| CardTotals {
                util_pct: card.util_pct,
                memory_mib: card.memory_mib,
                energy_j: card.energy_j,
                metrics: card.metrics,
                latest: self.card.as_ref().map(|card| card.latest).filter(|_| is_live),
            }),
            activity: self.own.activity(run),
            latest: is_live.then_some(self.own.latest),
            processes,
            processes_omitted,
            steps,
            steps_omitted,
            events: self.faults.events(run),
            gaps: gaps.into_iter().map(|gap| run.span(gap)).collect::<Vec<Span>>(),
            timeline: self.buckets.timeline(run, origin_ms, end_ms),
            ..GpuRecord::default()
        }
    }
}

fn add_gap(gaps: &mut Vec<(i64, i64)>, from_ms: i64, to_ms: i64) {
    match gaps.last_mut() {
        Some(last) if last.1 == from_ms => last.1 = to_ms.max(from_ms),
        _ if to_ms - from_ms >= SHORTEST_GAP_MS => gaps.push((from_ms, to_ms)),
        _ => {}
    }
    let nearest = || (1..gaps.len()).min_by_key(|&at| gaps[at].0 - gaps[at - 1].1);
    if let Some(at) = (gaps.len() > MOST_GAPS).then(nearest).flatten() {
        gaps[at - 1].1 = gaps.remove(at).1;
    }
}

/// A count over most of the time is the count; a count of 0 over less says nothing.
fn trusted_count(count: u64, known_ms: i64, length_ms: i64) -> Option<u64> {
    (count > 0 || (known_ms > 0 && known_ms as f64 >= 0.95 * length_ms as f64)).then_some(count)
}
