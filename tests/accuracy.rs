//! The whole recorder, at the default interval, over what a real H100 did, against the workloads' own answers.

use crate::support::replays::{TRACE, replayed, with_known_answers};
use crate::support::{Run, assert_near, assert_says, bare, codes, message};
use gpueff::gpu::replay::Ring;
use gpueff::model::record::EnergySource;
use gpueff::recorder::replay::UPTIME_MS;

/// Starts that fall differently against the ticks and the polls.
fn starts_ms() -> impl Iterator<Item = i64> {
    (0..12).map(|step| 1_800_000_000_000 + step * 877)
}

fn assert_utilization(ring: impl Fn(i64) -> Ring, interval_ms: i64, tolerance: f64) {
    for ((workload, true_pct), start_ms) in
        with_known_answers().into_iter().flat_map(|known| starts_ms().map(move |start_ms| (known, start_ms)))
    {
        let figures = replayed(workload, ring(start_ms), start_ms, interval_ms);
        let error = figures.util_pct.mean.unwrap() - true_pct;
        assert!(error.abs() <= tolerance, "{} from {start_ms} is {error:+.2} points off", workload.name);
        assert_eq!(figures.coverage_pct, 100.0, "{} from {start_ms}", workload.name);
    }
}

#[test]
fn utilization_is_within_a_point() {
    assert_utilization(|_| Ring::AsRecorded, 10_000, 1.0);
}

#[test]
fn also_when_the_ring_runs_dry() {
    assert_utilization(|_| Ring::DryWhenIdle, 10_000, 1.0);
}

#[test]
fn also_with_a_shallow_ring_or_one_stamped_since_boot() {
    assert_utilization(|_| Ring::Shallow(3000), 10_000, 1.0);
    assert_utilization(|start_ms| Ring::SinceBoot(start_ms - UPTIME_MS), 10_000, 1.0);
}

#[test]
fn also_at_an_interval_longer_than_the_ring() {
    assert_utilization(|_| Ring::AsRecorded, 60_000, 1.0);
    assert_utilization(|_| Ring::DryWhenIdle, 60_000, 1.0);
}

#[test]
fn without_a_ring_point_readings_come_close() {
    assert_utilization(|_| Ring::Absent, 10_000, 4.0);
}

#[test]
fn energy_is_within_a_percent_of_the_counter() {
    for (workload, start_ms) in
        TRACE.workloads.iter().flat_map(|workload| starts_ms().take(4).map(move |start_ms| (workload, start_ms)))
    {
        let figures = replayed(workload, Ring::AsRecorded, start_ms, 10_000);
        assert_near(figures.energy_j.unwrap() / (workload.energy_mj / 1e3), 1.0, 0.01);
        assert_eq!(figures.energy_source, Some(EnergySource::Counter));
    }
}

#[test]
fn the_peak_is_any_level_held_for_a_second() {
    for workload in &TRACE.workloads {
        let during: Vec<f32> = TRACE
            .points
            .iter()
            .filter(|point| (workload.start_us..workload.end_us).contains(&point.t_us))
            .map(|point| point.used_mib)
            .collect();
        // Five readings, 200 ms apart, stand for one second.
        let held_mib =
            during.windows(5).map(|second| second.iter().copied().fold(f32::MAX, f32::min)).fold(0.0, f32::max);
        let highest_mib = during.iter().copied().fold(0.0, f32::max);
        for start_ms in starts_ms() {
            let peak_mib = replayed(workload, Ring::AsRecorded, start_ms, 10_000).memory_mib.peak.unwrap() as f32;
            assert!((held_mib..=highest_mib).contains(&peak_mib), "{}: {peak_mib} is not {held_mib}", workload.name);
        }
    }
    assert_eq!(
        replayed(TRACE.workload("memory-spike").unwrap(), Ring::AsRecorded, 1_800_000_000_000, 10_000).memory_mib.peak,
        Some(45_582.0)
    );
}

#[test]
fn each_recorded_job_gets_its_own_advice() {
    let demo = |workload| bare().args(["demo", workload, "--format", "json"]).json();
    assert_says(message(&demo("one-sm"), "low_sm_activity"), "90% busy, but that is hollow");
    assert_says(message(&demo("starved"), "low_utilization"), "data loading");
    assert_says(message(&demo("memory-held-idle"), "gpu_unused"), "held 20.5 GiB of GPU memory but ran no kernels");
    assert_says(message(&demo("unused"), "gpu_unused"), "built for CUDA");
    assert_eq!(codes(&demo("train-fp32")), ["no_tensor_cores"]);
    let capped = demo("train-bf16");
    assert!(capped["gpus"][0]["throttle_pct"]["power"].as_f64().unwrap() > 50.0);
    assert_eq!(codes(&capped), [""; 0]);
}

#[test]
fn the_demo_says_that_it_is_a_replay() {
    let text = bare().arg("demo").succeeds();
    assert_says(&text, "This is a replay of workloads recorded on a real H100");
    assert!(text.lines().nth(1).unwrap().starts_with("Verdict: "));
    assert_says(&bare().args(["demo", "nonesuch"]).fails(), "choose from unused, ");
    assert_says(&bare().args(["demo", "--duration", "9years"]).fails(), "change --duration");
}
