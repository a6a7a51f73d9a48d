//! Utilization over all of the time: from the driver's ring, and from point readings where the ring is silent.

use super::{POLL_MS, REACH_MS, next_multiple};
use crate::gpu::{PointUtilization, RingEntry, Source};
use crate::model::Moment;
use crate::model::sample::{Metric, Sample};
use crate::model::stat::Stat;

/// Both the usual period of a ring, and how often to read points without one.
const USUAL_PERIOD_MS: i64 = 200;
/// No boot clock gets this far, and no Unix time is earlier.
const EARLIEST_UNIX_US: u64 = 1_000_000_000_000_000;
/// How long entries are assumed to last in a ring that has never been seen full.
const ASSUMED_DEPTH_MS: i64 = 11_500;
const DRAIN_MARGIN_MS: i64 = 1500;
/// Far less than a CUDA context takes.
const EMPTY_MIB: f32 = 32.0;
const BUSY_FROM_PCT: f32 = 50.0;

#[derive(Clone, Copy)]
struct Piece {
    from_ms: i64,
    to_ms: i64,
    pct: f32,
}

#[derive(Default)]
pub struct Utilization {
    /// In order. The last two before the sample's start are kept, to tell a trend and how old a silence is.
    pieces: Vec<Piece>,
    points: Vec<(i64, PointUtilization)>,
    period_ms: Option<i64>,
    depth_ms: i64,
    drained_ms: i64,
    has_ring: bool,
    /// The ring is absent, or silent while the GPU works.
    needs_points: bool,
}

impl Utilization {
    fn period_ms(&self) -> i64 {
        self.period_ms.unwrap_or(USUAL_PERIOD_MS)
    }

    pub fn next_point_ms(&self) -> i64 {
        let last = self.points.last().filter(|_| self.needs_points);
        last.map_or(i64::MAX, |(at_ms, _)| next_multiple(*at_ms, USUAL_PERIOD_MS))
    }

    pub fn read_point(&mut self, source: &mut dyn Source, now: Moment) {
        match source.utilization() {
            Some(point) => self.points.push((now.node_ms, point)),
            None => self.needs_points = false,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.points.last().is_some_and(|(_, point)| point.gpu_pct >= BUSY_FROM_PCT)
    }

    pub fn drain_if_due(&mut self, source: &mut dyn Source, now: Moment) {
        let works = self.points.iter().any(|(at_ms, point)| *at_ms > self.drained_ms && point.gpu_pct > 0.0);
        let depth_ms = if self.depth_ms == 0 && !works { ASSUMED_DEPTH_MS } else { self.depth_ms };
        let due_ms = self.drained_ms + (depth_ms - DRAIN_MARGIN_MS).max(depth_ms / 2);
        // The next chance is a poll away, and the margin allows for that.
        if self.has_ring && now.node_ms >= due_ms.max(self.drained_ms + POLL_MS / 2) {
            self.drain(source, now);
        }
    }

    pub fn drain(&mut self, source: &mut dyn Source, now: Moment) {
        let ring = source.ring();
        (self.has_ring, self.drained_ms) = (ring.is_some(), now.node_ms);
        let node_ms = |entry: &RingEntry| {
            let clock_ms = if entry.stamp_us >= EARLIEST_UNIX_US { now.unix_ms } else { now.boot_ms };
            ((entry.stamp_us / 1000) as i64).saturating_add(now.node_ms - clock_ms)
        };
        let mut entries: Vec<(i64, f32)> =
            ring.iter().flatten().filter_map(|entry| Some((node_ms(entry), entry.pct?))).collect();
        // Entries from before a step of the wall clock can lie in the future.
        entries.retain(|(at_ms, _)| *at_ms <= now.node_ms + USUAL_PERIOD_MS);
        entries.sort_by_key(|(at_ms, _)| *at_ms);
        self.learn(&entries, now.node_ms);
        let period_ms = self.period_ms();
        for (to_ms, pct) in entries {
            let last_ms = self.pieces.last().map_or(i64::MIN, |last| last.to_ms);
            // Converting a stamp again can move it by a millisecond.
            if to_ms > last_ms.saturating_add(period_ms / 4) {
                let follows = to_ms <= last_ms.saturating_add(period_ms * 3 / 2);
                self.pieces.push(Piece { from_ms: if follows { last_ms } else { to_ms - period_ms }, to_ms, pct });
            }
        }
        let silent_from_ms = self.pieces.last().map_or(i64::MIN, |last| last.to_ms + 2 * period_ms);
        let unheard = |(at_ms, point): &(i64, PointUtilization)| *at_ms > silent_from_ms && point.gpu_pct > 0.0;
        self.needs_points = !self.has_ring || self.points.iter().any(unheard);
    }

    fn learn(&mut self, entries: &[(i64, f32)], now_ms: i64) {
        let mut steps_ms: Vec<i64> =
            entries.windows(2).map(|pair| pair[1].0 - pair[0].0).filter(|step| (20..=1200).contains(step)).collect();
        steps_ms.sort_unstable();
        // A dry ring's longer steps are silences, so the shorter ones are the period.
        if let Some(&step_ms) = steps_ms.get(steps_ms.len() / 4).filter(|_| steps_ms.len() >= 4) {
            self.period_ms = Some(self.period_ms.map_or(step_ms, |known_ms| known_ms.min(step_ms)));
        }
        let oldest_age_ms = entries.first().map_or(0, |(at_ms, _)| (now_ms - at_ms).min(ASSUMED_DEPTH_MS));
        self.depth_ms = self.depth_ms.max(entries.len() as i64 * self.period_ms()).max(oldest_age_ms);
    }

    /// Fills in the utilization of the sample and of its slices. `later_memory_mib` was read after its end.
    pub fn close(&mut self, sample: &mut Sample, follows_edge: bool, later_memory_mib: Option<f32>) {
        let mut known = self.known_pieces(sample.start_ms, sample.end_ms);
        // The period in which a run starts may hold the last run's work. With no memory in use, it is not this one's.
        let mut memory_mib = sample.slices.iter().map(|slice| slice.memory_mib).chain([later_memory_mib]);
        let is_empty = follows_edge && memory_mib.all(|mib| mib.is_some_and(|mib| mib < EMPTY_MIB));
        let echo_until_ms = sample.start_ms + self.period_ms() * 3 / 2;
        if is_empty && known.iter().all(|piece| piece.pct == 0.0 || piece.to_ms.min(sample.end_ms) <= echo_until_ms) {
            known.iter_mut().for_each(|piece| piece.pct = 0.0);
        }
        let over = |from_ms: i64, to_ms: i64| {
            let mut stat = Stat::default();
            let first = known.partition_point(|piece| piece.to_ms <= from_ms);
            for piece in known[first..].iter().take_while(|piece| piece.from_ms < to_ms) {
                stat.add(Some(piece.pct), piece.to_ms.min(to_ms) - piece.from_ms.max(from_ms));
            }
            stat
        };
        sample.util_pct = over(sample.start_ms, sample.end_ms);
        let mut at_ms = sample.start_ms;
        for slice in &mut sample.slices {
            let stat = over(at_ms, at_ms + slice.length_ms);
            slice.util_pct = stat
                .mean()
                .filter(|_| 2 * stat.known_ms() >= slice.length_ms)
                .map(|pct| (pct * 10.0).round() as f32 / 10.0);
            at_ms += slice.length_ms;
        }
        sample.metrics.insert(Metric::MemoryUtilPct, self.memory_traffic(sample));
        let ended = self.pieces.partition_point(|piece| piece.to_ms <= sample.end_ms);
        self.pieces.drain(..ended.saturating_sub(2));
        let read = self.points.partition_point(|(at_ms, _)| *at_ms <= sample.end_ms);
        self.points.drain(..read.saturating_sub(1));
    }

    /// The ring's pieces, and what the points say of the silences between them.
    fn known_pieces(&self, from_ms: i64, to_ms: i64) -> Vec<Piece> {
        let mut known = Vec::new();
        let mut silent_from_ms = None;
        for piece in self.pieces.iter().map(Some).chain([None]) {
            let silence = (silent_from_ms, piece.map(|piece| piece.from_ms));
            self.fill_silence(
                silence,
                silence.0.map_or(from_ms, |ms| from_ms.max(ms)),
                silence.1.map_or(to_ms, |ms| to_ms.min(ms)),
                &mut known,
            );
            known.extend(piece);
            silent_from_ms = piece.map(|piece| piece.to_ms);
        }
        known
    }

    /// Fills the part of a silence from `from_ms` to `to_ms`. A silence may be open at either end.
    fn fill_silence(&self, silence: (Option<i64>, Option<i64>), from_ms: i64, to_ms: i64, known: &mut Vec<Piece>) {
        if from_ms >= to_ms {
            return;
        }
        let period_ms = self.period_ms();
        // Nearer the silence's start, a point still shows the ring's last entry.
        let is_witness = |at_ms: i64| {
            silence.0.is_none_or(|ms| at_ms >= ms + 2 * period_ms) && silence.1.is_none_or(|ms| at_ms <= ms)
        };
        let witnesses: Vec<_> = self.points.iter().filter(|(at_ms, _)| is_witness(*at_ms)).collect();
        let mut at_ms = from_ms;
        for (position, (read_ms, point)) in witnesses.iter().enumerate() {
            // A point speaks of the time before it; the last must stand for the time after it too.
            let until_ms = to_ms.min(read_ms + if position + 1 == witnesses.len() { REACH_MS } else { 0 });
            let piece = Piece { from_ms: at_ms.max(read_ms - REACH_MS), to_ms: until_ms, pct: point.gpu_pct };
            known.extend((piece.from_ms < piece.to_ms).then_some(piece));
            at_ms = at_ms.max(until_ms);
        }
        let latest = self.points.last().filter(|(read_ms, _)| witnesses.is_empty() && read_ms - to_ms > -REACH_MS);
        let pct = latest.and_then(|(_, point)| match silence {
            // The ring lacks its next entry yet.
            (Some(since_ms), None) if self.drained_ms - since_ms < period_ms * 3 / 2 => {
                Some(point.gpu_pct.min(self.trend_pct()))
            }
            // Too short for a witness: the ring ran dry.
            _ => (self.has_ring && to_ms - from_ms <= REACH_MS).then_some(0.0),
        });
        known.extend(pct.map(|pct| Piece { from_ms, to_ms, pct }));
    }

    /// The most that the time after the ring's last entry is taken to hold. When work stops in mid-period, the
    /// point goes on showing some of it.
    fn trend_pct(&self) -> f32 {
        match self.pieces[..] {
            [.., before, last] if last.pct < before.pct => (2.0 * last.pct - before.pct).max(0.0),
            _ => 100.0,
        }
    }

    /// A second ring would double the cost. Traffic comes with work, so the points' ratio scales the first.
    fn memory_traffic(&self, sample: &Sample) -> Stat {
        let (mut gpu, mut memory) = (Stat::default(), Stat::default());
        for (_, point) in
            self.points.iter().filter(|(at_ms, point)| *at_ms > sample.start_ms && point.memory_pct.is_some())
        {
            gpu.add(Some(point.gpu_pct), 1);
            memory.add(point.memory_pct, 1);
        }
        let ratio = sample
            .util_pct
            .mean()
            .zip(gpu.mean())
            .filter(|(_, points)| *points > 0.0)
            .map_or(1.0, |(all, points)| all / points);
        memory.with_mean((memory.mean().unwrap_or(0.0) * ratio).min(100.0)).lasting(sample.util_pct.known_ms())
    }
}
