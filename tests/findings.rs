//! Each finding, on a job where it fires and on a near miss.

use crate::support::assert_says;
use crate::support::records::{Minute, Plan, busy, changed, empty, text};
use gpueff::analysis::merge;
use gpueff::model::record::{ProcessRecord, Record, Severity};
use gpueff::model::run::JobKind;
use gpueff::model::sample::{Counter, Event};
use gpueff::model::site::GpuSlice;

fn one_gpu(does: impl Fn(i64) -> Minute) -> Record {
    Plan::new(120, 1, 1).record(|_, minute| does(minute))
}

fn four_gpus(does: impl Fn(u32) -> Minute) -> Record {
    Plan::new(120, 2, 2).record(|gpu, _| does(gpu))
}

#[track_caller]
fn fires(record: &Record, code: &str, words: &str) {
    let finding = record
        .findings
        .iter()
        .find(|finding| finding.code == code)
        .unwrap_or_else(|| panic!("no {code} in {:?}", record.findings));
    assert_says(&finding.message, words);
}

#[track_caller]
fn misses(record: &Record, code: &str) {
    assert!(record.findings.iter().all(|finding| finding.code != code), "{:?}", record.findings);
}

#[test]
fn a_healthy_job_is_told_so_whatever_its_power_cap_memory_dips_and_corrected_errors() {
    let counters = vec![(Counter::PowerThrottleS, 60.0), (Counter::EccCorrected, 5.0)];
    let record = Plan::new(120, 2, 2).record(|_, minute| Minute {
        counters: counters.clone(),
        memory_mib: 81_000.0,
        ..busy(if minute % 30 == 15 { 0.0 } else { 92.0 })
    });
    assert_eq!(record.findings, []);
    assert_eq!(text(&record).lines().nth(1), Some("Verdict: healthy GPU use, 89% busy; nothing to change."));
    assert_eq!(record.summary.figures.process_count, Some(2), "one process on several GPUs");
}

#[test]
fn gpu_unused_by_pattern() {
    fires(
        &one_gpu(|_| empty()),
        "gpu_unused",
        "never used (2.0 GPU-hours). No process opened a GPU: check that the program is built for CUDA",
    );
    fires(&one_gpu(|_| busy(0.0)), "gpu_unused", "held 29.3 GiB of GPU memory but ran no kernels");
    fires(
        &Plan::new(60, 1, 4).record(|gpu, _| if gpu == 0 { busy(90.0) } else { empty() }),
        "gpu_unused",
        "one GPU only: start a process for each GPU",
    );
    fires(
        &four_gpus(|gpu| if gpu < 2 { busy(90.0) } else { empty() }),
        "gpu_unused",
        "one node only: launch it with srun",
    );
    misses(&one_gpu(|minute| busy(if minute == 60 { 3.0 } else { 0.0 })), "gpu_unused");
    misses(&Plan::new(120, 1, 1).node_records(|_, minute| (minute < 100).then(empty))[0], "gpu_unused");
}

#[test]
fn idle_tail() {
    let stops_at =
        |stop: i64, then: Minute| one_gpu(move |minute| if minute < stop { busy(90.0) } else { then.clone() });
    fires(
        &stops_at(100, busy(1.0)),
        "idle_tail",
        "last 20m 00s (20 GPU-minutes); the work stopped 1h 40m into the job. 29.3 GiB of memory stayed in use",
    );
    fires(&stops_at(100, empty()), "idle_tail", "into a job without GPUs");
    misses(&stops_at(106, empty()), "idle_tail");
    misses(&Plan::new(300, 1, 1).record(|_, minute| busy(if minute < 280 { 90.0 } else { 0.0 })), "idle_tail");
    misses(&Plan::new(120, 1, 1).node_records(|_, minute| (minute < 60).then(|| busy(90.0)))[0], "idle_tail");
}

#[test]
fn slow_start() {
    let starts_at = |start: i64| one_gpu(move |minute| if minute < start { empty() } else { busy(90.0) });
    fires(&starts_at(25), "slow_start", "no work in the first 25m 00s");
    misses(&starts_at(23), "slow_start");
}

#[test]
fn cpu_starved() {
    let with_cpus = |util_pct, cpus_used| {
        changed(one_gpu(|_| busy(util_pct)), |record| record.nodes[0].cpus_used = Some(cpus_used))
    };
    fires(&with_cpus(50.0, 7.2), "cpu_starved", "8 CPUs ran at 90%. Ask for more (--cpus-per-task)");
    fires(&with_cpus(50.0, 1.0), "cpu_starved", "only 1.0 of its 8 CPUs");
    misses(&with_cpus(50.0, 6.0), "cpu_starved");
    misses(&with_cpus(61.0, 8.0), "cpu_starved");
    let both = with_cpus(20.0, 8.0);
    assert_eq!(
        both.findings.iter().map(|finding| finding.follows_from.as_deref()).collect::<Vec<_>>(),
        [None, Some("cpu_starved")]
    );
    assert_eq!(text(&both).matches("\n! ").count(), 1);
}

#[test]
fn low_utilization() {
    let low = one_gpu(|_| busy(29.0));
    fires(&low, "low_utilization", "only 29% busy while active (1.4 GPU-hours)");
    fires(
        &changed(low.clone(), |record| record.nodes[0].cpus_used = Some(0.2)),
        "low_utilization",
        "waiting for files",
    );
    fires(
        &changed(low, |record| record.job.kind = JobKind::Interactive),
        "low_utilization",
        "usual in interactive work",
    );
    misses(&one_gpu(|_| busy(31.0)), "low_utilization");
    misses(&one_gpu(|minute| busy(if minute < 20 { 90.0 } else { 0.0 })), "low_utilization");
    misses(&Plan { part: 0.25, ..Plan::new(120, 1, 1) }.record(|_, _| busy(20.0)), "low_utilization");
}

#[test]
fn low_sm_activity() {
    let with = |util_pct, sm_pct| one_gpu(move |_| Minute { sm_pct, ..busy(util_pct) });
    fires(&with(90.0, 14.0), "low_sm_activity", "hollow");
    misses(&with(90.0, 16.0), "low_sm_activity");
    misses(&with(69.0, 5.0), "low_sm_activity");
    misses(
        &Plan { part: 0.5, ..Plan::new(120, 1, 1) }.record(|_, _| Minute { sm_pct: 5.0, ..busy(90.0) }),
        "low_sm_activity",
    );
}

#[test]
fn no_tensor_cores() {
    let with = |fp32_pct, tensor_pct| one_gpu(move |_| Minute { fp32_pct, tensor_pct, ..busy(90.0) });
    fires(&with(60.0, 1.0), "no_tensor_cores", "mixed precision");
    assert_eq!(with(60.0, 1.0).findings[0].severity, Severity::Note);
    misses(&with(60.0, 6.0), "no_tensor_cores");
    misses(&with(15.0, 0.0), "no_tensor_cores");
}

#[test]
fn imbalance() {
    let one_is = |odd: Minute| four_gpus(move |gpu| if gpu == 3 { odd.clone() } else { busy(90.0) });
    fires(&one_is(busy(55.0)), "imbalance", "GPU gpu002:1 was 55% busy, against 90%");
    fires(&one_is(Minute { clock_mhz: 1500.0, ..busy(90.0) }), "imbalance", "21% below the others");
    misses(&one_is(busy(65.0)), "imbalance");
    misses(&one_is(Minute { clock_mhz: 1700.0, ..busy(90.0) }), "imbalance");
    misses(&one_is(Minute { clock_mhz: 1500.0, power_w: Some(700.0), ..busy(90.0) }), "imbalance");
    misses(&changed(one_is(busy(55.0)), |record| record.gpus[3].name = Some("T4".into())), "imbalance");
}

#[test]
fn possible_hang() {
    let spins = |from: i64, power_w: fn(i64) -> f32| {
        one_gpu(move |minute| {
            if minute < from {
                busy(90.0)
            } else {
                Minute { traffic_pct: 0.0, power_w: Some(power_w(minute)), ..busy(100.0) }
            }
        })
    };
    fires(&spins(95, |_| 130.0), "possible_hang", "busy for 25m 00s, from 1h 35m into the job");
    misses(&spins(101, |_| 130.0), "possible_hang");
    misses(&spins(60, |minute| 130.0 + 20.0 * (minute % 2) as f32), "possible_hang");
    misses(&one_gpu(|_| busy(100.0)), "possible_hang");
}

#[test]
fn smaller_gpu() {
    let with = |gpus, util_pct, memory_mib| {
        let mut plan = Plan::new(120, 1, gpus);
        plan.site.gpu_slices = [("gpu:3g.40gb:1", 40.0), ("gpu:1g.10gb:1", 10.0)]
            .map(|(gres, memory_gib)| GpuSlice { gres: gres.into(), memory_gib })
            .into();
        plan.record(move |_, _| Minute { memory_mib, ..busy(util_pct) })
    };
    fires(&with(1, 20.0, 8000.0), "smaller_gpu", "--gres=gpu:1g.10gb:1");
    fires(&with(1, 20.0, 8500.0), "smaller_gpu", "--gres=gpu:3g.40gb:1");
    [with(1, 26.0, 8000.0), with(1, 20.0, 33_000.0), with(2, 20.0, 8000.0), one_gpu(|_| busy(20.0))]
        .iter()
        .for_each(|record| misses(record, "smaller_gpu"));
}

#[test]
fn remote_cpus() {
    let near = |near_cpus| changed(one_gpu(|_| busy(90.0)), |record| record.gpus[0].near_cpus = near_cpus);
    fires(&near(Some(false)), "remote_cpus", "NUMA");
    [Some(true), None].into_iter().for_each(|near_cpus| misses(&near(near_cpus), "remote_cpus"));
}

#[test]
fn throttled() {
    let hot = |slowed_s| {
        Plan::new(2, 1, 1)
            .record(move |_, _| Minute { counters: vec![(Counter::ThermalThrottleS, slowed_s)], ..busy(50.0) })
    };
    fires(&hot(1.8), "throttled", "slowed by heat for 6% of the busy time");
    assert_eq!(hot(1.8).findings[0].severity, Severity::Warning, "even in a short run");
    misses(&hot(1.2), "throttled");
}

#[test]
fn hardware_error_and_program_fault() {
    let once = |odd: Minute| one_gpu(move |minute| if minute == 30 { odd.clone() } else { busy(90.0) });
    let xid = |code| once(Minute { event: Some(Event::Xid(Some(code))), ..busy(90.0) });
    [48, 79, 94, 95]
        .into_iter()
        .for_each(|code| fires(&xid(code), "hardware_error", &format!("30m 00s into the job (XID {code}")));
    fires(&once(Minute { event: Some(Event::Lost), ..busy(90.0) }), "hardware_error", "not your fault");
    fires(
        &once(Minute { counters: vec![(Counter::EccUncorrected, 2.0)], ..busy(90.0) }),
        "hardware_error",
        "2 uncorrected memory errors",
    );
    for code in [13, 31, 43] {
        fires(&xid(code), "program_fault", "a bug in the program");
        misses(&xid(code), "hardware_error");
    }
    assert_eq!(xid(45).findings, []);
}

#[test]
fn unallocated_gpu_and_foreign_process() {
    let healthy = four_gpus(|_| busy(90.0));
    fires(
        &changed(healthy.clone(), |record| record.gpus[1].allocated = false),
        "unallocated_gpu",
        "GPU gpu001:1, which it was not given",
    );
    misses(&healthy, "unallocated_gpu");
    let with = |own, service| {
        changed(healthy.clone(), |record| {
            record.gpus[0].processes.push(ProcessRecord { own, service, ..ProcessRecord::default() })
        })
    };
    fires(&with(Some(false), false), "foreign_process", "The figures include it");
    [with(Some(false), true), with(None, false)].iter().for_each(|record| misses(record, "foreign_process"));
}

#[test]
fn incomplete_data() {
    let until =
        |last: i64| Plan::new(100, 1, 1).node_records(|_, minute| (minute < last).then(|| busy(90.0))).remove(0);
    fires(&until(94), "incomplete_data", "measured for only 94% of the time. The sampler was not running");
    misses(&until(96), "incomplete_data");
    let mut records = Plan::new(5, 64, 1).node_records(|_, _| Some(busy(90.0)));
    records.remove(16);
    fires(&merge::latest(records).unwrap(), "incomplete_data", "63 of 64 reported; missing: gpu017.");
}

#[test]
fn short_or_thinly_measured_runs_get_notes_and_a_site_can_move_the_thresholds() {
    let severity = |record: &Record| {
        record.findings.iter().find(|finding| finding.code == "low_utilization").map(|finding| finding.severity)
    };
    assert_eq!(
        [9, 10].map(|minutes| severity(&Plan::new(minutes, 1, 1).record(|_, _| busy(20.0)))),
        [Some(Severity::Note), Some(Severity::Warning)]
    );
    assert_eq!(
        severity(&Plan::new(100, 1, 1).node_records(|_, minute| (minute < 79).then(|| busy(20.0)))[0]),
        Some(Severity::Note)
    );
    assert_eq!(
        severity(&changed(one_gpu(|_| busy(20.0)), |record| record.site.thresholds.low_utilization_pct = 10.0)),
        None
    );
}

#[test]
fn the_text_shows_the_three_costliest() {
    let mut plan = Plan::new(120, 1, 4);
    plan.site.help_url = Some("https://example.org/gpus".into());
    let record = plan.record(|gpu, minute| match gpu {
        0 => empty(),
        1 => busy(if minute < 90 { 90.0 } else { 0.0 }),
        2 => Minute { sm_pct: 10.0, ..busy(90.0) },
        _ => busy(if minute < 40 { 0.0 } else { 100.0 }),
    });
    let found: Vec<&str> = record.findings.iter().map(|finding| finding.code.as_str()).collect();
    assert_eq!(found, ["gpu_unused", "low_sm_activity", "slow_start", "idle_tail"]);
    assert_eq!(text(&record).matches("\n! ").count(), 3);
    assert_says(&text(&record), "Also found: idle_tail. See them with --verbose. Help: https://example.org/gpus");
}
