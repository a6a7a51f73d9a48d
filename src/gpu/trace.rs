//! What NVML said on a real H100 while workloads with known answers ran. See `traces/README.md`.

use crate::model::sample::Metric;
use serde::Deserialize;
use std::collections::HashMap;

#[derive(Debug, Default)]
pub struct Trace {
    pub device: Device,
    pub workloads: Vec<Workload>,
    pub points: Vec<Point>,
    /// Stamp and percentage.
    pub util_ring: Vec<(i64, f32)>,
    pub memory_util_ring: Vec<(i64, f32)>,
    pub profiles: Vec<Profile>,
    pub counters: Vec<Counters>,
    /// Stamp, pid, SM percentage and memory percentage.
    pub process_loads: Vec<(i64, u32, f32, f32)>,
}

#[derive(Debug, Default, Deserialize)]
pub struct Device {
    pub name: String,
    pub driver: String,
    pub total_mib: u32,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Workload {
    pub name: String,
    #[serde(rename = "t_us")]
    pub start_us: i64,
    pub end_us: i64,
    pub energy_mj: f64,
    pub processes: Vec<Truth>,
}

/// What a workload measured of itself.
#[derive(Clone, Debug, Deserialize)]
pub struct Truth {
    pub pid: u32,
    pub busy_s: Option<f64>,
    pub allocated_mib: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Point {
    pub t_us: i64,
    pub gpu_util: f32,
    pub mem_util: f32,
    pub used_mib: f32,
    pub power_mw: f32,
    pub energy_mj: f64,
    pub temp_c: f32,
    pub sm_mhz: f32,
    pub mem_mhz: f32,
    pub clock_reasons: u64,
    pub procs: Vec<(u32, f32)>,
}

/// Means since the previous one.
#[derive(Debug, Deserialize)]
pub struct Profile {
    pub t_us: i64,
    #[serde(flatten)]
    pub means: HashMap<String, f64>,
}

pub const PROFILE_KEYS: [(Metric, &str); 11] = [
    (Metric::SmActivePct, "sm"),
    (Metric::SmOccupancyPct, "occupancy"),
    (Metric::TensorPct, "tensor"),
    (Metric::Fp64Pct, "fp64"),
    (Metric::Fp32Pct, "fp32"),
    (Metric::Fp16Pct, "fp16"),
    (Metric::DramPct, "dram"),
    (Metric::PcieRxMibS, "pcie_rx_mib_s"),
    (Metric::PcieTxMibS, "pcie_tx_mib_s"),
    (Metric::NvlinkRxMibS, "nvlink_rx_mib_s"),
    (Metric::NvlinkTxMibS, "nvlink_tx_mib_s"),
];

#[derive(Debug, Deserialize)]
pub struct Counters {
    pub t_us: i64,
    pub power_violation_ns: f64,
    pub thermal_violation_ns: f64,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Line {
    Device(Device),
    Job(Workload),
    Point(Point),
    Ring { ring: String, entries: Vec<(i64, f32)> },
    Gpm(Profile),
    Counters(Counters),
    ProcessUtil { entries: Vec<(i64, u32, f32, f32)> },
}

impl Trace {
    pub fn h100() -> Self {
        let mut trace = Self::default();
        for line in include_str!("../../traces/h100.jsonl").lines() {
            match serde_json::from_str(line).expect("the built-in trace is well-formed") {
                Line::Device(device) => trace.device = device,
                Line::Job(workload) => trace.workloads.push(workload),
                Line::Point(point) => trace.points.push(point),
                Line::Ring { ring, entries } if ring == "gpu_util" => trace.util_ring.extend(entries),
                Line::Ring { entries, .. } => trace.memory_util_ring.extend(entries),
                Line::Gpm(profile) => trace.profiles.push(profile),
                Line::Counters(counters) => trace.counters.push(counters),
                Line::ProcessUtil { entries } => trace.process_loads.extend(entries),
            }
        }
        trace
    }

    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.name == name)
    }
}
