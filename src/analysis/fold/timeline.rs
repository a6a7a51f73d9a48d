//! The timeline: buckets that double in length as the run grows, and keep their peaks.

use crate::model::record::{Levels, Timeline};
use crate::model::run::Run;
use crate::model::sample::{Metric, Sample};
use crate::model::stat::Stat;
use serde::{Deserialize, Serialize};

const MOST_BUCKETS: i64 = 180;
const FIRST_BUCKET_MS: i64 = 500;

/// Indexed by `Track`.
type Bucket = [Stat; 5];

#[derive(Clone, Copy)]
enum Track {
    Util,
    Memory,
    Power,
    SmActive,
    Tensor,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Buckets {
    doublings: u32,
    buckets: Vec<Bucket>,
}

impl Buckets {
    pub fn add(&mut self, sample: &Sample, origin_ms: i64) {
        self.reach(sample.end_ms - origin_ms);
        for (start_ms, slice) in sample.timed_slices() {
            let from_ms = start_ms - origin_ms;
            for (track, value) in
                [(Track::Util, slice.util_pct), (Track::Memory, slice.memory_mib), (Track::Power, slice.power_w)]
            {
                let mut stat = Stat::default();
                stat.add(value, slice.length_ms);
                self.spread(track, stat, from_ms + slice.length_ms);
            }
        }
        self.spread(Track::SmActive, sample.metric(Metric::SmActivePct), sample.end_ms - origin_ms);
        self.spread(Track::Tensor, sample.metric(Metric::TensorPct), sample.end_ms - origin_ms);
    }

    fn bucket_ms(&self) -> i64 {
        FIRST_BUCKET_MS << self.doublings
    }

    fn reach(&mut self, length_ms: i64) {
        while length_ms > self.bucket_ms() * MOST_BUCKETS {
            self.doublings += 1;
            let joined = self.buckets.chunks(2).map(|pair| {
                let mut bucket = pair[0];
                bucket.iter_mut().zip(pair.get(1).into_iter().flatten()).for_each(|(stat, next)| stat.merge(*next));
                bucket
            });
            self.buckets = joined.collect();
        }
        let count = (length_ms.max(0) as u64).div_ceil(self.bucket_ms() as u64) as usize;
        self.buckets.resize(count.max(self.buckets.len()), Bucket::default());
    }

    /// Shares out a value that held until `to_ms`.
    fn spread(&mut self, track: Track, stat: Stat, to_ms: i64) {
        let bucket_ms = self.bucket_ms();
        let mut at_ms = (to_ms - stat.known_ms()).max(0);
        while at_ms < to_ms {
            let next_ms = to_ms.min((at_ms / bucket_ms + 1) * bucket_ms);
            self.buckets[(at_ms / bucket_ms) as usize][track as usize].merge(stat.lasting(next_ms - at_ms));
            at_ms = next_ms;
        }
    }

    pub fn timeline(&self, run: &Run, origin_ms: i64, end_ms: i64) -> Option<Timeline> {
        let mut whole = (!self.buckets.is_empty()).then(|| self.clone())?;
        whole.reach(end_ms - origin_ms);
        let series = |track: Track, value: fn(&Stat) -> Option<f64>| {
            let values = whole.buckets.iter().map(|bucket| Some(value(&bucket[track as usize])?.round() as u32));
            let values: Vec<_> = values.collect();
            Levels::new(if values.iter().any(Option::is_some) { &values } else { &[] })
        };
        Some(Timeline {
            span: run.span((origin_ms, end_ms)),
            bucket_s: whole.bucket_ms() as f64 / 1e3,
            util_pct: series(Track::Util, Stat::mean),
            util_peak_pct: series(Track::Util, Stat::max),
            sm_active_pct: series(Track::SmActive, Stat::mean),
            tensor_pct: series(Track::Tensor, Stat::mean),
            memory_peak_mib: series(Track::Memory, Stat::max),
            power_w: series(Track::Power, Stat::mean),
            power_peak_w: series(Track::Power, Stat::max),
        })
    }
}
