//! Real GPUs, through NVIDIA's management library.

use super::{Found, Gauges, Listed, PointUtilization, ProcessLoad, RingEntry, Slowdown, Source};
use crate::model::gpu::{GpuInfo, MigInstance};
use crate::model::process::ProcessKind;
use crate::model::sample::{Counter, Event, Metric, plausible_pct};
use anyhow::{Result, anyhow};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, Sampling, TemperatureSensor};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper::{Device, EventSet, Nvml};
use std::path::Path;

const THROTTLE_FIELDS: [(Counter, u32); 6] = [
    (Counter::PowerThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_POWER),
    (Counter::ThermalThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_THERMAL),
    (Counter::SyncBoostThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_SYNC_BOOST),
    (Counter::BoardLimitThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT),
    (Counter::LowUtilizationThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION),
    (Counter::ReliabilityThrottleS, field_id::NVML_FI_DEV_PERF_POLICY_RELIABILITY),
];

const PROFILE_METRICS: [(Metric, GpmMetricId); 11] = [
    (Metric::SmActivePct, GpmMetricId::SmUtil),
    (Metric::SmOccupancyPct, GpmMetricId::SmOccupancy),
    (Metric::TensorPct, GpmMetricId::AnyTensorUtil),
    (Metric::Fp64Pct, GpmMetricId::Fp64Util),
    (Metric::Fp32Pct, GpmMetricId::Fp32Util),
    (Metric::Fp16Pct, GpmMetricId::Fp16Util),
    (Metric::DramPct, GpmMetricId::DramBwUtil),
    (Metric::PcieRxMibS, GpmMetricId::PcieRxPerSec),
    (Metric::PcieTxMibS, GpmMetricId::PcieTxPerSec),
    (Metric::NvlinkRxMibS, GpmMetricId::NvlinkTotalRxPerSec),
    (Metric::NvlinkTxMibS, GpmMetricId::NvlinkTotalTxPerSec),
];

/// Enough 64-bit words for 2,048 CPUs.
const CPU_SET_WORDS: usize = 32;
/// Keeps an error storm from holding up a poll; the rest wait for the next.
const MOST_EVENTS_A_POLL: usize = 1000;

pub struct Driver {
    nvml: Nvml,
    pub card_count: u32,
    pub version: Option<String>,
}

impl Driver {
    pub fn load(library: &Path) -> Result<Self> {
        let explain = |error| match error {
            NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
                anyhow!("cannot load {}; install the NVIDIA driver, or set nvml_library", library.display())
            }
            error => anyhow!("the NVIDIA driver does not answer ({error}); check that nvidia-smi works"),
        };
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init().map_err(explain)?;
        Ok(Self { card_count: nvml.device_count().map_err(explain)?, version: nvml.sys_driver_version().ok(), nvml })
    }

    /// The card itself or, if it is partitioned, its MIG instances.
    pub fn survey(&self, index: u32) -> Result<Vec<Found<'_>>> {
        let card = self.nvml.device_by_index(index)?;
        let info = GpuInfo {
            uuid: card.uuid()?,
            name: card.name().ok(),
            index,
            minor: card.minor_number().ok(),
            memory_total_mib: total_memory_mib(&card),
            local_cpus: local_cpus(&card),
            mig: None,
        };
        if !card.mig_mode().is_ok_and(|mode| mode.current == 1) {
            return Ok(vec![(info, Box::new(NvmlGpu::new(card, None)))]);
        }
        // The count is of slots, empty ones too, and so equals the card's compute slices.
        let slots = card.mig_device_count()?;
        let mut found: Vec<Found> = Vec::new();
        for (number, device) in (0..slots).filter_map(|slot| Some((slot, card.mig_device_by_index(slot).ok()?))) {
            let (gpu_instance, compute_instance) = instance_ids(&device);
            let slices = device.attributes().ok().map(|attributes| attributes.compute_instance_slice_count);
            let mig = MigInstance {
                card_uuid: info.uuid.clone(),
                number,
                gpu_instance,
                compute_instance,
                card_fraction: slices
                    .filter(|slices| (1..=slots).contains(slices))
                    .map(|n| f64::from(n) / f64::from(slots)),
            };
            let instance = GpuInfo {
                uuid: device.uuid()?,
                name: device.name().ok(),
                memory_total_mib: total_memory_mib(&device),
                mig: Some(mig),
                ..info.clone()
            };
            let parent = Parent { card: self.nvml.device_by_index(index)?, gpu_instance };
            found.push((instance, Box::new(NvmlGpu::new(device, Some(parent)))));
        }
        Ok(found)
    }
}

/// The one place where the wrapper falls short and the library is called directly.
#[allow(unsafe_code)]
fn instance_ids(device: &Device) -> (Option<u32>, Option<u32>) {
    let library = device.nvml().lib();
    let [gpu, compute] = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(|symbol| {
        let mut id = 0;
        // SAFETY: the handle lives as long as `device`, and the call writes one integer.
        (unsafe { symbol.as_ref().ok()?(device.handle(), &mut id) } == 0).then_some(id)
    });
    (gpu, compute)
}

fn total_memory_mib(device: &Device) -> Option<u32> {
    Some(mib(device.memory_info().ok()?.total).filter(|&total| total > 0.0)? as u32)
}

fn mib(bytes: u64) -> Option<f32> {
    const MORE_THAN_ANY_GPU_BYTES: u64 = 1 << 43;
    (bytes < MORE_THAN_ANY_GPU_BYTES).then_some((bytes >> 20) as f32)
}

fn local_cpus(card: &Device) -> Vec<u32> {
    let words = card.cpu_affinity(CPU_SET_WORDS).unwrap_or_default();
    (0..words.len() as u32 * 64).filter(|cpu| words[*cpu as usize / 64] >> (cpu % 64) & 1 == 1).collect()
}

fn number(value: &SampleValue) -> f64 {
    match *value {
        SampleValue::F64(value) => value,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value as f64,
        SampleValue::I64(value) => value as f64,
    }
}

/// A list can outgrow its buffer between the call that sizes it and the call that fills it.
fn retrying<T>(call: impl Fn() -> Result<T, NvmlError>) -> Result<T, NvmlError> {
    call().or_else(|error| if matches!(error, NvmlError::InsufficientSize(_)) { call() } else { Err(error) })
}

struct Parent<'a> {
    card: Device<'a>,
    gpu_instance: Option<u32>,
}

struct NvmlGpu<'a> {
    device: Device<'a>,
    /// Set for a MIG instance. Power, clocks and errors are then the whole card's, and stay unknown.
    parent: Option<Parent<'a>>,
    last_profile: Option<GpmSample<'a>>,
    has_fan: bool,
    /// Outer `None` until first asked for.
    xids: Option<Option<EventSet<'a>>>,
}

impl<'a> NvmlGpu<'a> {
    fn new(device: Device<'a>, parent: Option<Parent<'a>>) -> Self {
        Self { has_fan: parent.is_none(), device, parent, last_profile: None, xids: None }
    }

    fn whole_card(&self) -> Option<&Device<'a>> {
        self.parent.is_none().then_some(&self.device)
    }

    fn watch_xids(&self) -> Option<EventSet<'a>> {
        let set = self.device.nvml().create_event_set().ok()?;
        self.whole_card()?.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok()
    }
}

impl Source for NvmlGpu<'_> {
    fn utilization(&mut self) -> Option<PointUtilization> {
        let rates = self.whole_card()?.utilization_rates().ok()?;
        Some(PointUtilization {
            gpu_pct: plausible_pct(rates.gpu.into())?,
            memory_pct: plausible_pct(rates.memory.into()),
        })
    }

    fn gauges(&mut self) -> Gauges {
        let memory = self.device.memory_info();
        let gauges = Gauges {
            lost: matches!(memory, Err(NvmlError::GpuLost)),
            memory_mib: memory.ok().filter(|memory| memory.used <= memory.total).and_then(|memory| mib(memory.used)),
            ..Gauges::default()
        };
        let Some(card) = self.whole_card() else {
            return gauges;
        };
        let checked = |metric: Metric, value: Result<u32, NvmlError>| metric.plausible(value.ok()?.into());
        Gauges {
            power_w: card.power_usage().ok().and_then(|mw| Metric::PowerW.plausible(f64::from(mw) / 1e3)),
            temperature_c: checked(Metric::TemperatureC, card.temperature(TemperatureSensor::Gpu)),
            sm_clock_mhz: checked(Metric::SmClockMhz, card.clock_info(Clock::SM)),
            memory_clock_mhz: checked(Metric::MemoryClockMhz, card.clock_info(Clock::Memory)),
            slowdown: card.current_throttle_reasons().ok().map(|reasons| Slowdown::from_reasons(reasons.bits())),
            ..gauges
        }
    }

    fn fan_pct(&mut self) -> Option<f32> {
        let speed = self.has_fan.then(|| self.device.fan_speed(0))?;
        self.has_fan = !matches!(speed, Err(NvmlError::NotSupported | NvmlError::InvalidArg));
        Metric::FanPct.plausible(speed.ok()?.into())
    }

    fn events(&mut self) -> Option<Vec<Event>> {
        if self.xids.is_none() {
            self.xids = Some(self.watch_xids());
        }
        let set = self.xids.as_ref()?.as_ref()?;
        let mut events = Vec::new();
        while events.len() < MOST_EVENTS_A_POLL {
            match set.wait(0) {
                Ok(event) => events.push(Event::Xid(match event.event_data {
                    Some(XidError::Value(code)) => Some(code),
                    _ => None,
                })),
                Err(NvmlError::Timeout) => break,
                Err(_) => return (!events.is_empty()).then_some(events),
            }
        }
        Some(events)
    }

    fn processes(&mut self) -> Option<Vec<Listed>> {
        let compute = retrying(|| self.device.running_compute_processes()).ok()?;
        // Clients of an MPS server are in a list of their own, and the server is in this one.
        let through_mps = match compute.is_empty() {
            true => Vec::new(),
            false => retrying(|| self.device.mps_running_compute_processes()).unwrap_or_default(),
        };
        let graphics = retrying(|| self.device.running_graphics_processes()).unwrap_or_default();
        let mut listed: Vec<Listed> = Vec::new();
        let lists =
            [(ProcessKind::Compute, compute), (ProcessKind::Compute, through_mps), (ProcessKind::Graphics, graphics)];
        for (kind, list) in lists {
            for process in list {
                if listed.iter().all(|other| other.pid != process.pid) {
                    let memory_mib = match process.used_gpu_memory {
                        UsedGpuMemory::Used(bytes) => mib(bytes),
                        UsedGpuMemory::Unavailable => None,
                    };
                    listed.push(Listed { pid: process.pid, kind, memory_mib });
                }
            }
        }
        Some(listed)
    }

    fn ring(&mut self) -> Option<Vec<RingEntry>> {
        let card = self.whole_card()?;
        let samples = match retrying(|| card.samples(Sampling::GpuUtilization, 0)) {
            Err(NvmlError::NotFound) => Vec::new(),
            other => other.ok()?,
        };
        let entries = samples
            .iter()
            .map(|entry| RingEntry { stamp_us: entry.timestamp, pct: plausible_pct(number(&entry.value)) });
        Some(entries.collect())
    }

    fn counters(&mut self) -> Vec<(Counter, f64)> {
        let Some(card) = self.whole_card() else {
            return Vec::new();
        };
        let ecc = |kind| card.total_ecc_errors(kind, EccCounter::Volatile).ok().map(|count| count as f64);
        let mut values = vec![
            (Counter::EnergyJ, card.total_energy_consumption().ok().map(|mj| mj as f64 / 1e3)),
            (Counter::EccCorrected, ecc(MemoryError::Corrected)),
            (Counter::EccUncorrected, ecc(MemoryError::Uncorrected)),
            (Counter::PcieReplays, card.pcie_replay_counter().ok().map(f64::from)),
        ];
        // Answers are matched by position: the wrapper may translate the ids.
        let fields = card.field_values_for(&THROTTLE_FIELDS.map(|(_, id)| FieldId(id))).unwrap_or_default();
        for ((counter, _), field) in THROTTLE_FIELDS.into_iter().zip(fields) {
            values.push((counter, field.and_then(|field| field.value).ok().map(|ns| number(&ns) / 1e9)));
        }
        values.into_iter().filter_map(|(counter, value)| Some((counter, value?))).collect()
    }

    fn profile(&mut self) -> Vec<(Metric, f32)> {
        let latest = match &self.parent {
            Some(parent) => parent.gpu_instance.and_then(|id| parent.card.gpm_mig_sample(id).ok()),
            None => self.device.gpm_sample().ok(),
        };
        let earlier = std::mem::replace(&mut self.last_profile, latest);
        let (Some(earlier), Some(latest)) = (&earlier, &self.last_profile) else {
            return Vec::new();
        };
        let ids = PROFILE_METRICS.map(|(_, id)| id);
        let results = gpm_metrics_get(self.device.nvml(), earlier, latest, &ids).unwrap_or_default();
        let pairs = PROFILE_METRICS.into_iter().zip(results);
        pairs.filter_map(|((metric, _), result)| Some((metric, metric.plausible(result.ok()?.value)?))).collect()
    }

    fn process_loads(&mut self, since_us: u64) -> Vec<ProcessLoad> {
        let samples = retrying(|| self.device.process_utilization_stats(since_us)).unwrap_or_default();
        let loads = samples.into_iter().filter_map(|sample| {
            Some(ProcessLoad {
                pid: sample.pid,
                stamp_us: sample.timestamp,
                sm_pct: plausible_pct(sample.sm_util.into())?,
                memory_pct: plausible_pct(sample.mem_util.into())?,
            })
        });
        loads.collect()
    }
}
