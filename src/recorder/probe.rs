//! What each GPU can measure, asked in a child so that a driver that hangs can be named.

use crate::gpu::Source;
use crate::gpu::nvml::Driver;
use crate::model::gpu::GpuInfo;
use crate::model::sample::Counter;
use crate::os::{child, spawn};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

const DRIVER_LIMIT: Duration = Duration::from_secs(20);
const CARD_LIMIT: Duration = Duration::from_secs(3);
const PROFILE_SPAN: Duration = Duration::from_millis(150);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Probed {
    pub driver: Option<String>,
    pub card_count: u32,
    /// Those that answered, each with every kind of reading and whether it gives it.
    pub gpus: Vec<(GpuInfo, Vec<(String, bool)>)>,
}

pub fn ask(nvml_library: &Path) -> Result<Probed> {
    let output = child::output_within(spawn::this_program("probe").arg(nvml_library), &[], DRIVER_LIMIT)
        .and_then(child::successful)?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The child's side.
pub fn serve(nvml_library: &Path) -> Result<()> {
    // A thread that is stuck in the driver is left behind, and must not outlive what it borrows.
    let driver: &'static Driver = Box::leak(Driver::load(nvml_library)?.into());
    let (post, answers) = mpsc::channel();
    for (index, post) in (0..driver.card_count).map(|index| (index, post.clone())) {
        std::thread::spawn(move || {
            driver
                .survey(index)
                .into_iter()
                .flatten()
                .try_for_each(|(info, mut source)| post.send((info, abilities(&mut *source))).ok())
        });
    }
    drop(post);
    let deadline = Instant::now() + CARD_LIMIT;
    let mut gpus: Vec<_> =
        std::iter::from_fn(|| answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()).collect();
    gpus.sort_by_key(|(info, _)| info.index);
    Ok(serde_json::to_writer(
        std::io::stdout().lock(),
        &Probed { driver: driver.version.clone(), card_count: driver.card_count, gpus },
    )?)
}

fn abilities(source: &mut dyn Source) -> Vec<(String, bool)> {
    source.profile();
    std::thread::sleep(PROFILE_SPAN);
    let (gauges, counters) = (source.gauges(), source.counters());
    let counts = |wanted| counters.iter().any(|(counter, _)| *counter == wanted);
    let abilities = [
        ("utilization", source.utilization().is_some()),
        ("utilization ring", source.ring().is_some()),
        ("memory", gauges.memory_mib.is_some()),
        ("processes", source.processes().is_some()),
        ("power", gauges.power_w.is_some()),
        ("energy counter", counts(Counter::EnergyJ)),
        ("SM and tensor activity", !source.profile().is_empty()),
        ("temperature", gauges.temperature_c.is_some()),
        ("clocks", gauges.sm_clock_mhz.is_some()),
        ("throttle time", counts(Counter::PowerThrottleS)),
        ("ECC errors", counts(Counter::EccUncorrected)),
        ("XID errors", source.events().is_some()),
    ];
    abilities.map(|(name, has)| (name.to_owned(), has)).into()
}
