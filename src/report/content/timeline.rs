//! Timelines on the job's own time axis, which all its nodes share.

use crate::model::record::{GpuRecord, Levels, Record, Span, Timeline};
use crate::model::stat::{known_max, weighted_mean};
use crate::model::units::seconds_between;
use chrono::{DateTime, Utc};

pub type Series = fn(&Timeline) -> &Levels;

/// Enough to be thinned to any width.
const STRIP_COLUMNS: usize = 120;

#[derive(Clone, Debug)]
pub enum Strip {
    Levels(Vec<Option<f64>>),
    /// From and to, as fractions of the job.
    Stretch(f64, f64),
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub start: DateTime<Utc>,
    pub length_s: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Thinning {
    Mean,
    Peak,
}

impl Thinning {
    pub fn of(self, values: impl Iterator<Item = (Option<f64>, f64)>) -> Option<f64> {
        if self == Self::Mean { weighted_mean(values) } else { known_max(values.map(|(value, _)| value)) }
    }
}

impl Axis {
    pub fn of(record: &Record) -> Self {
        Self {
            start: record.job.started_at.unwrap_or(record.job.ended_at),
            length_s: record.job.elapsed_s.unwrap_or(0.0).max(1e-3),
        }
    }

    pub fn seconds(self, time: DateTime<Utc>) -> f64 {
        seconds_between(self.start, time).max(0.0)
    }

    pub fn fraction(self, time: DateTime<Utc>) -> f64 {
        (self.seconds(time) / self.length_s).min(1.0)
    }

    pub fn stretch(self, span: Span) -> Strip {
        Strip::Stretch(self.fraction(span.from), self.fraction(span.to))
    }

    /// One GPU's series in equal columns.
    pub fn columns(self, gpu: &GpuRecord, series: Series, thinning: Thinning, count: usize) -> Vec<Option<f64>> {
        let Some(timeline) = gpu.timeline.as_ref().filter(|timeline| timeline.bucket_s > 0.0) else {
            return vec![None; count];
        };
        let (values, offset_s) = (series(timeline).values(), seconds_between(self.start, timeline.span.from));
        let bucket_at = |column: usize| {
            let since_s = (self.length_s * column as f64 / count as f64 - offset_s).min(timeline.span.seconds());
            (since_s / timeline.bucket_s).clamp(0.0, values.len() as f64)
        };
        let column = |column: usize| {
            let (from, to) = (bucket_at(column), bucket_at(column + 1));
            let overlap = |bucket: usize| to.min(bucket as f64 + 1.0) - from.max(bucket as f64);
            let touched = (from as usize..to.ceil() as usize).filter(|&bucket| overlap(bucket) > 1e-9);
            thinning.of(touched.map(|bucket| (values[bucket].map(f64::from), overlap(bucket))))
        };
        (0..count).map(column).collect()
    }

    /// Utilization of what the job held, with the time before a node's first step as idle.
    pub fn busy(self, gpu: &GpuRecord, count: usize) -> Vec<Option<f64>> {
        let columns = self.columns(gpu, |timeline| &timeline.util_pct, Thinning::Mean, count).into_iter().enumerate();
        let is_before_step =
            |column: usize| gpu.no_step || self.length_s * (column + 1) as f64 / count as f64 <= gpu.before_step_s;
        columns
            .map(|(column, pct)| pct.map(|pct| gpu.of_share(pct)).or(is_before_step(column).then_some(0.0)))
            .collect()
    }

    pub fn busy_strip(self, gpus: &[&GpuRecord]) -> Strip {
        Strip::Levels(across(gpus.iter().map(|gpu| self.busy(gpu, STRIP_COLUMNS)).collect(), Thinning::Mean))
    }
}

/// Several GPUs' columns as one.
pub fn across(rows: Vec<Vec<Option<f64>>>, thinning: Thinning) -> Vec<Option<f64>> {
    (0..rows.first().map_or(0, Vec::len)).map(|column| thinning.of(rows.iter().map(|row| (row[column], 1.0)))).collect()
}
