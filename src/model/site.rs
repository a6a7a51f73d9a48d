//! The site's choices that shape a report. A record carries them, so it reads the same on every host.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Site {
    pub help_url: Option<String>,
    pub rates: Rates,
    pub gpu_slices: Vec<GpuSlice>,
    pub thresholds: Thresholds,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rates {
    pub currency: Option<String>,
    pub per_gpu_hour: Option<f64>,
    pub per_kwh: Option<f64>,
    pub co2_g_per_kwh: Option<f64>,
}

/// A smaller GPU that users can ask for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuSlice {
    /// The value for `--gres`.
    pub gres: String,
    pub memory_gib: f64,
}

macro_rules! thresholds {
    ($($name:ident = $default:expr,)*) => {
        /// `docs/findings.md` says how each is used.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default)]
        pub struct Thresholds {
            $(pub $name: f64,)*
        }

        impl Default for Thresholds {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Thresholds {
            pub fn by_name(&self) -> Vec<(&'static str, f64)> {
                vec![$((stringify!($name), self.$name),)*]
            }
        }
    };
}

thresholds! {
    warn_from_minutes = 10.0,
    warn_from_coverage_pct = 80.0,
    idle_pct = 2.0,
    unused_busy_seconds = 0.3,
    idle_tail_minutes = 15.0,
    idle_tail_run_pct = 10.0,
    slow_start_minutes = 10.0,
    slow_start_run_pct = 20.0,
    starved_gpu_pct = 60.0,
    starved_cpu_pct = 85.0,
    low_utilization_pct = 30.0,
    hollow_busy_pct = 70.0,
    hollow_sm_pct = 15.0,
    fp32_busy_pct = 20.0,
    tensor_idle_pct = 5.0,
    imbalance_gap_pct = 30.0,
    slow_clock_pct = 15.0,
    hang_busy_pct = 95.0,
    hang_power_swing_pct = 5.0,
    hang_minutes = 20.0,
    smaller_gpu_busy_pct = 25.0,
    smaller_gpu_memory_pct = 80.0,
    throttled_pct = 5.0,
    complete_coverage_pct = 95.0,
}
