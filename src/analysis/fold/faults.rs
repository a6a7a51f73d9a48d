//! Errors, slowdowns and the health that follows from them.

use super::trusted_count;
use crate::model::record::{EccErrors, EventKind, EventRecord, Figures, Health, Throttle};
use crate::model::run::Run;
use crate::model::sample::{Counter, Event, Metric, Sample};
use crate::model::stat::{Rise, Stat, kept};
use crate::model::xid::{self, Cause};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const FLAGS: [Metric; 3] = [Metric::PowerFlagPct, Metric::ThermalFlagPct, Metric::HardwareFlagPct];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    counters: BTreeMap<Counter, Rise>,
    flags: BTreeMap<Metric, Stat>,
    watched_ms: i64,
    /// One a kind, so the driver's few hundred codes bound the list.
    events: Vec<Repeated>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Repeated {
    event: Event,
    seen: (i64, i64),
    count: u64,
}

impl Faults {
    pub fn add(&mut self, sample: &Sample) {
        for (counter, rise) in sample.counters.iter().filter(|(counter, _)| **counter != Counter::EnergyJ) {
            self.counters.entry(*counter).or_default().merge(*rise);
        }
        for flag in FLAGS {
            self.flags.entry(flag).or_default().merge(sample.metric(flag));
        }
        self.watched_ms += if sample.watched_xids { sample.length_ms() } else { 0 };
        for &(at_ms, event) in &sample.events {
            match self.events.iter_mut().find(|known| known.event == event) {
                Some(known) => (known.seen.1, known.count) = (at_ms, known.count + 1),
                None => self.events.push(Repeated { event, seen: (at_ms, at_ms), count: 1 }),
            }
        }
    }

    pub fn fill(&self, figures: &mut Figures, length_ms: i64) {
        // The first reading comes a moment after the start, which in a run of seconds is over 5% of it.
        let counted_ms = length_ms - super::SHORTEST_GAP_MS;
        let count = |counter| {
            self.counters.get(&counter).and_then(|rise| trusted_count(rise.by as u64, rise.over_ms, counted_ms))
        };
        let time_pct = |counter| {
            let rise = self.counters.get(&counter).filter(|rise| rise.over_ms > 0)?;
            kept(Some((1e5 * rise.by / rise.over_ms as f64).min(100.0)))
        };
        let flag_pct = |flag| kept(self.flags.get(&flag)?.mean());
        // Some cards raise the flag and never move the counter.
        let either =
            |counter, flag| time_pct(counter).filter(|&pct| pct > 0.0).or(flag_pct(flag)).or(time_pct(counter));
        figures.throttle_pct = Throttle {
            power: either(Counter::PowerThrottleS, Metric::PowerFlagPct),
            thermal: either(Counter::ThermalThrottleS, Metric::ThermalFlagPct),
            hardware: flag_pct(Metric::HardwareFlagPct),
            reliability: time_pct(Counter::ReliabilityThrottleS),
            board_limit: time_pct(Counter::BoardLimitThrottleS),
            low_utilization: time_pct(Counter::LowUtilizationThrottleS),
            sync_boost: time_pct(Counter::SyncBoostThrottleS),
        };
        figures.ecc_errors =
            EccErrors { corrected: count(Counter::EccCorrected), uncorrected: count(Counter::EccUncorrected) };
        figures.pcie_replays = count(Counter::PcieReplays);
        let xids = self.events.iter().filter(|known| known.event != Event::Lost).map(|known| known.count).sum();
        figures.xid_errors = trusted_count(xids, self.watched_ms, length_ms);
        figures.health = self.health(figures);
    }

    fn health(&self, figures: &Figures) -> Option<Health> {
        let by_event = self.events.iter().map(|known| match known.event {
            Event::Lost => Health::Failure,
            // The driver logs 45 whenever a program is killed in mid-kernel.
            Event::Xid(Some(45)) => Health::Healthy,
            Event::Xid(code) => match xid::explain(code).0 {
                Cause::Hardware => Health::Failure,
                Cause::Unclear => Health::Warning,
                Cause::Program => Health::Healthy,
            },
        });
        let by_ecc =
            figures.ecc_errors.uncorrected.map(|count| if count > 0 { Health::Failure } else { Health::Healthy });
        let slowed =
            [figures.throttle_pct.thermal, figures.throttle_pct.hardware].into_iter().flatten().any(|pct| pct > 0.0);
        let watched = figures.xid_errors.map(|_| Health::Healthy);
        by_event.chain(by_ecc).chain(watched).chain(slowed.then_some(Health::Warning)).max()
    }

    pub fn events(&self, run: &Run) -> Vec<EventRecord> {
        let describe = |known: &Repeated| {
            let (kind, code, meaning) = match known.event {
                Event::Xid(code) => (EventKind::Xid, code, xid::explain(code).1),
                Event::Lost => (EventKind::GpuLost, None, "the driver lost the GPU"),
            };
            EventRecord {
                kind,
                code,
                meaning: meaning.into(),
                at: run.time(known.seen.0),
                last_at: run.time(known.seen.1),
                count: known.count,
            }
        };
        self.events.iter().map(describe).collect()
    }
}
