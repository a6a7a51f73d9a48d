//! Wall clocks step, so durations come from the boot clock.

use crate::model::Moment;
use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// The node clock.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// Added to the boot clock.
    pub offset_ms: i64,
}

impl Clock {
    /// One that agrees with the wall clock now.
    pub fn from_wall() -> Self {
        Self { offset_ms: unix_ms() - boot_ms() }
    }

    pub fn now(self) -> Moment {
        let boot_ms = boot_ms();
        Moment { node_ms: boot_ms + self.offset_ms, boot_ms, unix_ms: unix_ms() }
    }

    pub fn now_ms(self) -> i64 {
        boot_ms() + self.offset_ms
    }

    /// The time left, for a wait.
    pub fn until(self, deadline_ms: i64) -> Duration {
        Duration::from_millis(deadline_ms.saturating_sub(self.now_ms()).clamp(0, 3_600_000) as u64)
    }
}

pub fn boot_ms() -> i64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has a boot clock");
    Duration::from(time).as_millis() as i64
}

pub fn unix_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let id = std::fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}; mount /proc"))?;
    Ok(id.trim().to_owned())
}
