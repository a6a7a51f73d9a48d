//! Where readings come from. Every reading may be missing, and a source returns no implausible value.

pub mod nvml;
pub mod replay;
pub mod trace;

use crate::model::gpu::GpuInfo;
use crate::model::process::ProcessKind;
use crate::model::sample::{Counter, Event, Metric};

/// A GPU with its description.
pub type Found<'a> = (GpuInfo, Box<dyn Source + 'a>);

/// One GPU or MIG instance. Any call may block for ever.
pub trait Source {
    /// Nearly free.
    fn utilization(&mut self) -> Option<PointUtilization>;
    /// Cheap enough for every second.
    fn gauges(&mut self) -> Gauges;
    fn fan_pct(&mut self) -> Option<f32>;
    /// What happened since the last call; `None` if errors cannot be watched.
    fn events(&mut self) -> Option<Vec<Event>>;
    fn processes(&mut self) -> Option<Vec<Listed>>;

    // The rest are dear: each takes milliseconds of CPU in the driver.

    /// All that the utilization ring holds; `None` if there is no ring.
    fn ring(&mut self) -> Option<Vec<RingEntry>>;
    /// Cumulative values.
    fn counters(&mut self) -> Vec<(Counter, f64)>;
    /// Means since the last call, which gives none the first time.
    fn profile(&mut self) -> Vec<(Metric, f32)>;
    /// Means since a stamp that an earlier answer carried, or since 0.
    fn process_loads(&mut self, since_us: u64) -> Vec<ProcessLoad>;
}

#[derive(Clone, Copy, Debug)]
pub struct PointUtilization {
    pub gpu_pct: f32,
    pub memory_pct: Option<f32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub memory_mib: Option<f32>,
    pub power_w: Option<f32>,
    pub temperature_c: Option<f32>,
    pub sm_clock_mhz: Option<f32>,
    pub memory_clock_mhz: Option<f32>,
    pub slowdown: Option<Slowdown>,
    pub lost: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Slowdown {
    pub power: bool,
    pub thermal: bool,
    pub hardware: bool,
}

impl Slowdown {
    /// From NVML's mask of reasons for reduced clocks.
    fn from_reasons(mask: u64) -> Self {
        use nvml_wrapper::bitmasks::device::ThrottleReasons as Reason;
        let reasons = Reason::from_bits_truncate(mask);
        Self {
            power: reasons.contains(Reason::SW_POWER_CAP),
            thermal: reasons.intersects(Reason::SW_THERMAL_SLOWDOWN | Reason::HW_THERMAL_SLOWDOWN),
            hardware: reasons.intersects(Reason::HW_SLOWDOWN | Reason::HW_POWER_BRAKE_SLOWDOWN),
        }
    }
}

/// Utilization during the one period that ends at the stamp.
#[derive(Clone, Copy, Debug)]
pub struct RingEntry {
    /// Unix time on some devices, time since boot on others.
    pub stamp_us: u64,
    pub pct: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Listed {
    pub pid: u32,
    pub kind: ProcessKind,
    pub memory_mib: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct ProcessLoad {
    pub pid: u32,
    pub stamp_us: u64,
    pub sm_pct: f32,
    pub memory_pct: f32,
}
