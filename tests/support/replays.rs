//! The recorded H100 workloads through the whole recorder.

use gpueff::cli::config::Config;
use gpueff::gpu::replay::Ring;
use gpueff::gpu::trace::{Trace, Workload};
use gpueff::model::record::Figures;
use gpueff::recorder::replay::Script;
use std::sync::LazyLock;

pub static TRACE: LazyLock<Trace> = LazyLock::new(Trace::h100);

pub fn length_ms(workload: &Workload) -> i64 {
    (workload.end_us - workload.start_us) / 1000
}

pub fn replayed(workload: &Workload, ring: Ring, start_unix_ms: i64, interval_ms: i64) -> Figures {
    let mut settings = Config::default().settings();
    settings.interval_ms = interval_ms;
    let script =
        Script { trace: &TRACE, workloads: vec![workload], ring, start_unix_ms, length_ms: length_ms(workload) };
    script.play(settings).unwrap().gpus.remove(0).figures
}

/// Those of one process whose busy time CUDA events measured, each with its true utilization.
pub fn with_known_answers() -> Vec<(&'static Workload, f64)> {
    let answer = |workload: &Workload| match &workload.processes[..] {
        [process] => Some(1e5 * process.busy_s? / length_ms(workload) as f64),
        _ => None,
    };
    let known: Vec<_> = TRACE.workloads.iter().filter_map(|workload| Some((workload, answer(workload)?))).collect();
    assert!(
        ["short", "periodic", "starved"].iter().all(|name| known.iter().any(|(workload, _)| workload.name == *name))
    );
    known
}
