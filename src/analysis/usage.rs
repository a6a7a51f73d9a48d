//! Filters and totals over charges. A job that crosses the end of a period counts in proportion to its time inside.

use super::charge::{Charge, DIMENSIONS, Dimension, NameId, Names};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Filter {
    /// In Unix seconds.
    pub period: Range<i64>,
    /// A charge must have one of the names of each.
    pub names: Vec<(Dimension, Vec<String>)>,
}

/// A filter with its names looked up.
pub struct Sieve {
    period: Range<i64>,
    passes: Vec<(Dimension, Vec<bool>)>,
}

impl Sieve {
    pub fn new(filter: &Filter, names: &Names) -> Self {
        let fits = |dimension: Dimension, name: &str, wanted: &str| match dimension {
            Dimension::Model => name.to_lowercase().contains(&wanted.to_lowercase()),
            Dimension::Findings => name.split(' ').any(|code| code == wanted),
            _ => name == wanted,
        };
        let passes = filter.names.iter().map(|(dimension, wanted)| {
            (
                *dimension,
                names.texts().iter().map(|name| wanted.iter().any(|wanted| fits(*dimension, name, wanted))).collect(),
            )
        });
        Self { period: filter.period.clone(), passes: passes.collect() }
    }

    pub fn passes(&self, charge: &Charge) -> bool {
        let (start_s, end_s) = span(charge);
        start_s < self.period.end
            && end_s > self.period.start
            && self
                .passes
                .iter()
                .all(|(dimension, passes)| passes.get(charge.names[*dimension as usize] as usize) == Some(&true))
    }
}

/// At least a second long.
fn span(charge: &Charge) -> (i64, i64) {
    (charge.start_unix_s.into(), i64::from(charge.end_unix_s).max(i64::from(charge.start_unix_s) + 1))
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    pub jobs: u64,
    /// Those whose GPU-hours are not known, and so not counted.
    pub jobs_without_hours: u64,
    pub gpu_hours: f64,
    pub busy_gpu_hours: f64,
    pub idle_gpu_hours: f64,
    pub energy_j: Option<f64>,
    pub cost: Option<f64>,
    /// An attempt's charges come together, so this is enough to count it once.
    last_attempt: Option<u32>,
}

impl Total {
    fn add(&mut self, charge: &Charge, part: f64) {
        let is_new = self.last_attempt.replace(charge.attempt) != Some(charge.attempt);
        let known = |value: f32| (!value.is_nan()).then(|| f64::from(value) * part);
        self.join(&Self {
            jobs: is_new.into(),
            jobs_without_hours: (is_new && charge.gpu_hours.is_nan()).into(),
            gpu_hours: known(charge.gpu_hours).unwrap_or(0.0),
            busy_gpu_hours: known(charge.busy_gpu_hours).unwrap_or(0.0),
            idle_gpu_hours: known(charge.idle_gpu_hours).unwrap_or(0.0),
            energy_j: known(charge.energy_j),
            cost: known(charge.cost),
            last_attempt: None,
        });
    }

    fn join(&mut self, other: &Self) {
        let sum = |a: Option<f64>, b: Option<f64>| b.map_or(a, |b| Some(a.unwrap_or(0.0) + b));
        self.jobs += other.jobs;
        self.jobs_without_hours += other.jobs_without_hours;
        self.gpu_hours += other.gpu_hours;
        self.busy_gpu_hours += other.busy_gpu_hours;
        self.idle_gpu_hours += other.idle_gpu_hours;
        (self.energy_j, self.cost) = (sum(self.energy_j, other.energy_j), sum(self.cost, other.cost));
    }

    pub fn unmeasured_gpu_hours(&self) -> f64 {
        // Less than this is what rounding leaves.
        Some(self.gpu_hours - self.busy_gpu_hours - self.idle_gpu_hours)
            .filter(|&hours| hours > 1e-6 * self.gpu_hours)
            .unwrap_or(0.0)
    }

    /// Of the measured time.
    pub fn busy_pct(&self) -> Option<f64> {
        let measured = self.busy_gpu_hours + self.idle_gpu_hours;
        (measured > 0.0).then(|| 100.0 * self.busy_gpu_hours / measured)
    }
}

/// Consecutive days or months.
#[derive(Clone, Debug, Default)]
pub struct Calendar {
    /// Each period's start in Unix seconds, with its name. The last has no end.
    pub starts: Vec<(i64, String)>,
}

pub struct Totals {
    dimensions: Vec<Dimension>,
    calendar: Option<Calendar>,
    period: Range<i64>,
    /// By the names, and last the period's number.
    groups: HashMap<[NameId; DIMENSIONS + 1], Total, foldhash::fast::RandomState>,
    pub overall: Total,
}

impl Totals {
    pub fn new(dimensions: Vec<Dimension>, calendar: Option<Calendar>, period: Range<i64>) -> Self {
        Self { dimensions, calendar, period, groups: HashMap::default(), overall: Total::default() }
    }

    /// For a charge that has passed the filter.
    pub fn add(&mut self, charge: &Charge) {
        let (start_s, end_s) = span(charge);
        let (mut from_s, to_s) = (start_s.max(self.period.start), end_s.min(self.period.end));
        let part = |from_s: i64, to_s: i64| (to_s - from_s) as f64 / (end_s - start_s) as f64;
        self.overall.add(charge, part(from_s, to_s));
        let mut key = [0; DIMENSIONS + 1];
        for dimension in &self.dimensions {
            key[*dimension as usize] = charge.names[*dimension as usize];
        }
        let starts = self.calendar.as_ref().map_or(&[][..], |calendar| &calendar.starts);
        let mut next = starts.partition_point(|(start_s, _)| *start_s <= from_s);
        while from_s < to_s {
            let until_s = starts.get(next).map_or(to_s, |(start_s, _)| to_s.min(*start_s));
            key[DIMENSIONS] = next.saturating_sub(1) as u32;
            self.groups.entry(key).or_default().add(charge, part(from_s, until_s));
            (from_s, next) = (until_s, next + 1);
        }
    }

    /// Each group's period, if there is a calendar, and names. In the order of time, then of idle GPU-hours.
    /// By finding, a job counts under each of its findings.
    pub fn rows(&self, names: &Names) -> Vec<(Vec<String>, Total)> {
        let mut rows: BTreeMap<Vec<String>, Total> = BTreeMap::new();
        for (key, total) in &self.groups {
            let name =
                |dimension: Dimension| names.texts().get(key[dimension as usize] as usize).map_or("", String::as_str);
            let period = self.calendar.as_ref().and_then(|calendar| calendar.starts.get(key[DIMENSIONS] as usize));
            let codes = if self.dimensions.contains(&Dimension::Findings) { name(Dimension::Findings) } else { "" };
            for code in codes.split(' ') {
                let labels = self
                    .dimensions
                    .iter()
                    .map(|&dimension| if dimension == Dimension::Findings { code } else { name(dimension) });
                let labels = period.map(|(_, name)| name.as_str()).into_iter().chain(labels);
                rows.entry(labels.map(str::to_owned).collect()).or_default().join(total);
            }
        }
        let mut rows: Vec<_> = rows.into_iter().collect();
        let period_labels = usize::from(self.calendar.is_some());
        rows.sort_by(|a, b| {
            a.0[..period_labels].cmp(&b.0[..period_labels]).then(b.1.idle_gpu_hours.total_cmp(&a.1.idle_gpu_hours))
        });
        rows
    }
}
