//! What one GPU did during one interval. Anything that was not measured is absent, never 0.

use super::process::{Process, ProcessKind};
use super::stat::{Rise, Stat};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub start_ms: i64,
    pub end_ms: i64,
    /// The interval in consecutive pieces of about a second.
    pub slices: Vec<Slice>,
    /// Utilization at the driver's own resolution, which is finer than the slices'.
    pub util_pct: Stat,
    /// Profiling metrics are read seldom, so theirs may reach back before `start_ms`.
    pub metrics: BTreeMap<Metric, Stat>,
    /// Rises since the previous reading, which is never before a run's start.
    pub counters: BTreeMap<Counter, Rise>,
    /// `None` when the driver does not list processes.
    pub processes: Option<Vec<ProcessSample>>,
    /// Whether XID errors would have been noticed.
    pub watched_xids: bool,
    pub events: Vec<(i64, Event)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "PackedSlice", into = "PackedSlice")]
pub struct Slice {
    pub length_ms: i64,
    pub util_pct: Option<f32>,
    pub memory_mib: Option<f32>,
    pub power_w: Option<f32>,
}

type PackedSlice = (i64, Option<f32>, Option<f32>, Option<f32>);

impl From<PackedSlice> for Slice {
    fn from((length_ms, util_pct, memory_mib, power_w): PackedSlice) -> Self {
        Self { length_ms, util_pct, memory_mib, power_w }
    }
}

impl From<Slice> for PackedSlice {
    fn from(slice: Slice) -> Self {
        (slice.length_ms, slice.util_pct, slice.memory_mib, slice.power_w)
    }
}

impl Sample {
    pub fn length_ms(&self) -> i64 {
        self.end_ms - self.start_ms
    }

    /// Each slice with its start.
    pub fn timed_slices(&self) -> impl Iterator<Item = (i64, &Slice)> {
        self.slices.iter().scan(self.start_ms, |next_ms, slice| {
            let start_ms = *next_ms;
            *next_ms += slice.length_ms;
            Some((start_ms, slice))
        })
    }

    pub fn over_slices(&self, value: impl Fn(&Slice) -> Option<f32>) -> Stat {
        let mut stat = Stat::default();
        for slice in &self.slices {
            stat.add(value(slice), slice.length_ms);
        }
        stat
    }

    pub fn metric(&self, metric: Metric) -> Stat {
        self.metrics.get(&metric).copied().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessSample {
    pub process: Process,
    pub kind: ProcessKind,
    /// The spans in which it was on the GPU, split where its memory changed.
    pub stays: Vec<Stay>,
    /// Its estimated part, 0 to 1, of the GPU's work, and of its memory traffic.
    pub work_part: Option<f32>,
    pub traffic_part: Option<f32>,
    /// Its job holds this GPU, or it may have left before the sample began.
    pub excused: bool,
}

/// The most memory that `processes` held together at any moment from `from_ms` to `to_ms`.
pub fn joint_peak_mib(processes: &[&ProcessSample], from_ms: i64, to_ms: i64) -> Option<f32> {
    let stays = || processes.iter().flat_map(|process| &process.stays);
    let held_at = |at_ms: i64| -> Option<f32> {
        stays()
            .filter(|stay| (stay.from_ms..stay.to_ms).contains(&at_ms))
            .try_fold(0.0, |sum, stay| Some(sum + stay.memory_mib?))
    };
    let rises = stays().map(|stay| stay.from_ms).filter(|&at_ms| from_ms < at_ms && at_ms < to_ms);
    rises.fold(held_at(from_ms), |peak, at_ms| Some(peak?.max(held_at(at_ms)?)))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stay {
    pub from_ms: i64,
    pub to_ms: i64,
    pub memory_mib: Option<f32>,
}

/// A quantity with a mean, a minimum and a maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    MemoryUtilPct,
    PowerW,
    TemperatureC,
    FanPct,
    SmClockMhz,
    BusySmClockMhz,
    MemoryClockMhz,
    PowerFlagPct,
    ThermalFlagPct,
    HardwareFlagPct,
    SmActivePct,
    SmOccupancyPct,
    TensorPct,
    Fp64Pct,
    Fp32Pct,
    Fp16Pct,
    DramPct,
    PcieRxMibS,
    PcieTxMibS,
    NvlinkRxMibS,
    NvlinkTxMibS,
}

impl Metric {
    /// Those that a record lists. The flags appear there as `throttle_pct`.
    pub const REPORTED: [Self; 18] = [
        Self::MemoryUtilPct,
        Self::PowerW,
        Self::TemperatureC,
        Self::FanPct,
        Self::SmClockMhz,
        Self::BusySmClockMhz,
        Self::MemoryClockMhz,
        Self::SmActivePct,
        Self::SmOccupancyPct,
        Self::TensorPct,
        Self::Fp64Pct,
        Self::Fp32Pct,
        Self::Fp16Pct,
        Self::DramPct,
        Self::PcieRxMibS,
        Self::PcieTxMibS,
        Self::NvlinkRxMibS,
        Self::NvlinkTxMibS,
    ];

    /// Drivers return sentinels such as 4294967295 for "no value".
    pub fn plausible(self, value: f64) -> Option<f32> {
        let limit = match self {
            Self::PowerW => 5_000.0,
            Self::TemperatureC => 150.0,
            // A fan may be driven past its rated speed.
            Self::FanPct => 200.0,
            Self::SmClockMhz | Self::BusySmClockMhz | Self::MemoryClockMhz => 30_000.0,
            Self::PcieRxMibS | Self::PcieTxMibS | Self::NvlinkRxMibS | Self::NvlinkTxMibS => 1e7,
            _ => return plausible_pct(value),
        };
        (0.0..=limit).contains(&value).then_some(value as f32)
    }
}

pub fn plausible_pct(value: f64) -> Option<f32> {
    // Profiling metrics are quotients of two counters, and can overshoot a little.
    (0.0..101.0).contains(&value).then_some(value.min(100.0) as f32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counter {
    /// In a sample: what the energy counter adds to the integral of the power readings.
    EnergyJ,
    PowerThrottleS,
    ThermalThrottleS,
    SyncBoostThrottleS,
    BoardLimitThrottleS,
    LowUtilizationThrottleS,
    ReliabilityThrottleS,
    EccCorrected,
    EccUncorrected,
    PcieReplays,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Xid(Option<u64>),
    Lost,
}
