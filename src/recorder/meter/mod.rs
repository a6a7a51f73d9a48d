//! The sampling schedule of one GPU: poll what is nearly free, drain the ring, read the dear counters seldom.

mod counters;
mod polls;
mod residents;
mod utilization;

use super::identify::Identify;
use crate::gpu::Source;
use crate::model::Moment;
use crate::model::process::Process;
use crate::model::sample::{Event, Metric, Sample};
use counters::Counters;
use polls::Polls;
use residents::Residents;
use utilization::Utilization;

/// Under a second, so that a memory level held for one second is always seen.
const POLL_MS: i64 = 900;
/// A reading says nothing of times further away than this.
const REACH_MS: i64 = 2500;
const IDLE_WATCH_MS: i64 = 2000;

pub struct Meter<'a> {
    source: Box<dyn Source + 'a>,
    poll_ms: i64,
    next_poll_ms: i64,
    residents: Residents,
    measuring: Option<Measuring>,
}

struct Measuring {
    since_ms: i64,
    follows_edge: bool,
    polls: Polls,
    utilization: Utilization,
    counters: Counters,
    events: Vec<(i64, Event)>,
    watched_xids: bool,
    lost: bool,
}

impl<'a> Meter<'a> {
    pub fn new(source: Box<dyn Source + 'a>, interval_ms: i64) -> Self {
        Self {
            source,
            poll_ms: POLL_MS.min(interval_ms),
            next_poll_ms: 0,
            residents: Residents::default(),
            measuring: None,
        }
    }

    pub fn next_due_ms(&self) -> i64 {
        self.measuring
            .as_ref()
            .map_or(i64::MAX, |measuring| measuring.utilization.next_point_ms())
            .min(self.next_poll_ms)
    }

    /// Does whatever is due.
    pub fn attend(&mut self, now: Moment, identify: &dyn Identify) {
        let source = &mut *self.source;
        match &mut self.measuring {
            None if now.node_ms >= self.next_poll_ms => {
                self.residents.list(source, now.node_ms, identify);
                self.residents.forget_past();
                self.next_poll_ms = next_multiple(now.node_ms, IDLE_WATCH_MS);
            }
            Some(measuring) if now.node_ms >= self.next_poll_ms => {
                let memory_mib = measuring.poll(source, now);
                measuring.utilization.drain_if_due(source, now);
                if self.residents.is_worth_listing(memory_mib, now.node_ms) {
                    self.residents.list(source, now.node_ms, identify);
                }
                self.next_poll_ms = next_multiple(now.node_ms, self.poll_ms);
            }
            Some(measuring) if now.node_ms >= measuring.utilization.next_point_ms() => {
                measuring.utilization.read_point(source, now)
            }
            _ => {}
        }
    }

    /// Ends the sample at `at_ms`, which is a little in the past, and begins the next. The first cut only begins.
    pub fn cut(&mut self, at_ms: i64, edge: bool, now: Moment, identify: &dyn Identify) -> Option<Sample> {
        let source = &mut *self.source;
        let Some(measuring) = &mut self.measuring else {
            self.measuring = Some(Measuring::begin(source, at_ms, now));
            self.residents.list(source, now.node_ms, identify);
            self.residents.begin(at_ms.max(now.node_ms - REACH_MS));
            self.next_poll_ms = next_multiple(now.node_ms, self.poll_ms);
            return None;
        };
        if edge || measuring.follows_edge {
            measuring.poll(source, now);
        } else {
            measuring.utilization.read_point(source, now);
        }
        if edge {
            measuring.polls.note_edge(at_ms);
        }
        measuring.utilization.drain(source, now);
        self.residents.list(source, now.node_ms, identify);
        let mut sample = measuring.close(source, at_ms, edge, now);
        sample.processes = self.residents.close(source, &sample);
        Some(sample)
    }

    pub fn release(&mut self) {
        self.measuring = None;
    }

    /// The processes that have appeared since the last call.
    pub fn take_sightings(&mut self) -> Vec<Process> {
        self.residents.take_sightings()
    }
}

/// So that all GPUs' threads wake together.
fn next_multiple(now_ms: i64, period_ms: i64) -> i64 {
    (now_ms.div_euclid(period_ms) + 1) * period_ms
}

impl Measuring {
    fn begin(source: &mut dyn Source, at_ms: i64, now: Moment) -> Self {
        let mut measuring = Self {
            since_ms: at_ms,
            follows_edge: true,
            polls: Polls::default(),
            utilization: Utilization::default(),
            counters: Counters::begin(source, now.node_ms),
            events: Vec::new(),
            watched_xids: now.node_ms - at_ms <= REACH_MS,
            lost: false,
        };
        // Errors from before the run are not its own.
        source.events();
        measuring.poll(source, now);
        measuring.utilization.drain(source, now);
        measuring
    }

    /// Returns the memory in use.
    fn poll(&mut self, source: &mut dyn Source, now: Moment) -> Option<f32> {
        let gauges = source.gauges();
        self.utilization.read_point(source, now);
        self.polls.add(now.node_ms, gauges, self.utilization.is_busy());
        let events = source.events();
        self.watched_xids &= events.is_some();
        let newly_lost = (gauges.lost && !self.lost).then_some(Event::Lost);
        self.events.extend(events.into_iter().flatten().chain(newly_lost).map(|event| (now.node_ms, event)));
        self.lost = gauges.lost;
        gauges.memory_mib
    }

    fn close(&mut self, source: &mut dyn Source, at_ms: i64, edge: bool, now: Moment) -> Sample {
        let mut sample =
            Sample { start_ms: std::mem::replace(&mut self.since_ms, at_ms), end_ms: at_ms, ..Sample::default() };
        self.counters.read_if_due(source, &mut sample, edge, now.node_ms, self.polls.integrated_j(now.node_ms));
        let later_memory_mib = self.polls.latest_memory_mib();
        self.polls.close(&mut sample, edge);
        self.utilization.close(&mut sample, std::mem::replace(&mut self.follows_edge, edge), later_memory_mib);
        let length_ms = sample.length_ms();
        sample.metrics.entry(Metric::FanPct).or_default().add(source.fan_pct(), length_ms);
        sample.metrics.retain(|_, stat| stat.known_ms() > 0);
        sample.watched_xids = std::mem::replace(&mut self.watched_xids, true);
        // What the poll at an edge finds had happened before it.
        let found_by_ms = if edge && now.node_ms - at_ms <= REACH_MS { i64::MAX } else { at_ms };
        let found = self.events.extract_if(.., |(found_ms, _)| *found_ms <= found_by_ms);
        sample.events = found.map(|(found_ms, event)| (found_ms.min(at_ms), event)).collect();
        sample
    }
}
