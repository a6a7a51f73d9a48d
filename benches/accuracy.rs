//! The recorder and point sampling on the same recorded workloads, against what CUDA events measured.

use crate::measure::show;
use crate::support::replays::{TRACE, length_ms, replayed, with_known_answers};
use gpueff::gpu::replay::Ring;
use gpueff::gpu::trace::Workload;

const PHASES: i64 = 60;

fn show_errors(what: &str, estimate: impl Fn(&Workload, i64) -> Option<f64>) {
    let cases = with_known_answers().into_iter().flat_map(|known| (0..PHASES).map(move |phase| (known, phase)));
    let errors: Vec<Option<f64>> =
        cases.map(|((workload, true_pct), phase)| Some((estimate(workload, phase)? - true_pct).abs())).collect();
    let known: Vec<f64> = errors.iter().flatten().copied().collect();
    let (mean, worst) = (known.iter().sum::<f64>() / known.len() as f64, known.iter().copied().fold(0.0, f64::max));
    show(
        what,
        format!(
            "mean error {mean:.2} points, worst {worst:.2}; no reading in {} of {}",
            errors.len() - known.len(),
            errors.len()
        ),
    );
}

pub fn run() {
    show(
        "workloads",
        with_known_answers().iter().map(|(workload, _)| workload.name.as_str()).collect::<Vec<_>>().join(" "),
    );
    let start_ms = |phase: i64| 1_800_000_000_000 + phase * 167;
    for (what, ring) in [
        ("gpueff", Ring::AsRecorded),
        ("gpueff, ring dry when idle", Ring::DryWhenIdle),
        ("gpueff, no ring", Ring::Absent),
    ] {
        show_errors(what, |workload, phase| replayed(workload, ring, start_ms(phase), 10_000).util_pct.mean);
    }
    for every_s in [1, 10, 30] {
        show_errors(&format!("a point reading every {every_s} s"), |workload, phase| {
            let times_ms = (phase * every_s * 1000 / PHASES..length_ms(workload)).step_by(every_s as usize * 1000);
            let point = |at_ms: i64| {
                TRACE.points[TRACE.points.partition_point(|point| point.t_us <= workload.start_us + at_ms * 1000) - 1]
                    .gpu_util
            };
            gpueff::model::stat::weighted_mean(times_ms.map(|at_ms| (Some(point(at_ms).into()), 1.0)))
        });
    }
    let energy_error = |workload: &Workload| {
        (replayed(workload, Ring::AsRecorded, start_ms(7), 10_000).energy_j.unwrap() * 1e3 / workload.energy_mj - 1.0)
            .abs()
    };
    show(
        "energy, worst of all workloads",
        format!("{:.2}% off the counter", 100.0 * TRACE.workloads.iter().map(energy_error).fold(0.0, f64::max)),
    );
}
