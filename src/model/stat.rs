//! Time-weighted accumulators.

use serde::{Deserialize, Serialize};

/// Mean, minimum and maximum of a value over the time for which it was known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub struct Stat {
    known_ms: i64,
    mean: f64,
    min: f32,
    max: f32,
}

/// Stats are most of what the sampler writes, so they are stored without field names.
type Packed = (i64, f32, f32, f32);

impl From<Packed> for Stat {
    fn from((known_ms, mean, min, max): Packed) -> Self {
        Self { known_ms, mean: mean.into(), min, max }
    }
}

impl From<Stat> for Packed {
    fn from(stat: Stat) -> Self {
        (stat.known_ms, stat.mean as f32, stat.min, stat.max)
    }
}

impl Stat {
    pub fn add(&mut self, value: Option<f32>, known_ms: i64) {
        if let Some(value) = value {
            self.merge(Self { known_ms, mean: value.into(), min: value, max: value });
        }
    }

    pub fn merge(&mut self, other: Self) {
        if other.known_ms <= 0 {
            return;
        }
        if self.known_ms == 0 {
            *self = other;
            return;
        }
        self.known_ms += other.known_ms;
        self.mean += (other.mean - self.mean) * other.known_ms as f64 / self.known_ms as f64;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    /// The same span and extremes around a better estimate of the mean.
    pub fn with_mean(self, mean: f64) -> Self {
        Self { mean, min: self.min.min(mean as f32), max: self.max.max(mean as f32), ..self }
    }

    pub fn times(self, factor: f32) -> Self {
        Self { mean: self.mean * f64::from(factor), min: self.min * factor, max: self.max * factor, ..self }
    }

    /// The same values over another span.
    pub fn lasting(self, known_ms: i64) -> Self {
        Self { known_ms: if self.known_ms > 0 { known_ms } else { 0 }, ..self }
    }

    pub fn known_ms(&self) -> i64 {
        self.known_ms
    }

    pub fn mean(&self) -> Option<f64> {
        (self.known_ms > 0).then_some(self.mean)
    }

    pub fn min(&self) -> Option<f64> {
        (self.known_ms > 0).then_some(self.min.into())
    }

    pub fn max(&self) -> Option<f64> {
        (self.known_ms > 0).then_some(self.max.into())
    }

    /// The value times seconds: joules for a power.
    pub fn integral(&self) -> f64 {
        self.mean * self.known_ms as f64 / 1e3
    }
}

/// How much a counter rose over the time for which it was followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rise {
    pub by: f64,
    pub over_ms: i64,
}

impl Rise {
    pub fn merge(&mut self, other: Self) {
        self.by += other.by;
        self.over_ms += other.over_ms;
    }
}

/// The mean of the known values among `(value, weight)` pairs.
pub fn weighted_mean(pairs: impl IntoIterator<Item = (Option<f64>, f64)>) -> Option<f64> {
    let (sum, weight) = pairs
        .into_iter()
        .filter_map(|(value, weight)| Some((value? * weight, weight)))
        .fold((0.0, 0.0), |total, part| (total.0 + part.0, total.1 + part.1));
    (weight > 0.0).then(|| sum / weight)
}

/// The sum of the known values; unknown when none is.
pub fn known_sum<T: std::ops::Add<Output = T>>(values: impl IntoIterator<Item = Option<T>>) -> Option<T> {
    values.into_iter().flatten().reduce(|a, b| a + b)
}

/// For a record, which needs no more digits than the driver gave.
pub fn kept(value: Option<f64>) -> Option<f64> {
    value.map(|value| super::units::rounded(value, 2))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

pub fn known_max(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    values.into_iter().flatten().reduce(f64::max)
}

pub fn known_min(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    values.into_iter().flatten().reduce(f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_time_does_not_pull_the_mean_down() {
        let mut stat = Stat::default();
        assert_eq!(stat.mean(), None);
        stat.add(Some(100.0), 1000);
        stat.add(None, 5000);
        stat.add(Some(20.0), 3000);
        assert_eq!((stat.mean(), stat.min(), stat.max()), (Some(40.0), Some(20.0), Some(100.0)));
        assert_eq!(stat.known_ms(), 4000);
    }
}
