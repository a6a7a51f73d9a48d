//! DCGM's figures and those beyond it, and drivers that misbehave, on the fake driver.

use crate::support::node::{FOUR_CARDS, Node, signal};
use crate::support::records::{Minute, Plan, busy};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// A job at 50% on the first GPU, with `before` said before it and `during` half-way through.
fn job_with(node: &Node, before: &[&str], during: &[&str]) -> Value {
    let job = node.job(1, "0");
    let _load = node.work(&job, "GPU-0", "util=50 mib=2048 sm=60 tensor=20 fp32=10 fp64=4 fp16=2 traffic=30");
    before.iter().for_each(|line| node.tell(&format!("GPU-0 {line}")));
    sleep_ms(450);
    node.start(&job);
    sleep_ms(1000);
    during.iter().for_each(|line| node.tell(&format!("GPU-0 {line}")));
    sleep_ms(1000);
    node.finish(&job)
}

#[test]
fn every_figure_is_measured_and_shown() {
    let node =
        Node::with(FOUR_CARDS, "[rates]\ncurrency = \"EUR\"\nper_gpu_hour = 3600\nper_kwh = 0\nco2_g_per_kwh = 400");
    let before = ["set ecc=7 corrected=100 replays=40 power_ns=9000000000 thermal_ns=5000000000", "xid code=48"];
    let during = [
        "set corrected=103 replays=42 power_ns=10000000000 sync_ns=200000000 board_ns=400000000 idle_ns=600000000 reliability_ns=800000000",
    ];
    let record = job_with(&node, &before, &during);
    let elapsed_s = record["job"]["elapsed_s"].as_f64().unwrap();
    for figures in [&record["gpus"][0], &record["summary"]] {
        assert_eq!(
            figures["util_pct"],
            json!({"mean": 50.0, "min": 50.0, "max": 50.0, "median": 50.0, "p95": 50.0, "active_mean": 50.0})
        );
        for (metric, value) in [
            ("power_w", 320.0),
            ("sm_clock_mhz", 1980.0),
            ("memory_clock_mhz", 2619.0),
            ("memory_util_pct", 15.0),
            ("temperature_c", 55.0),
            ("fan_pct", 35.0),
            ("sm_active_pct", 30.0),
            ("sm_occupancy_pct", 15.0),
            ("tensor_pct", 10.0),
            ("fp64_pct", 2.0),
            ("fp32_pct", 5.0),
            ("fp16_pct", 1.0),
            ("dram_pct", 15.0),
            ("pcie_tx_mib_s", 50.0),
            ("pcie_rx_mib_s", 500.0),
            ("nvlink_rx_mib_s", 5000.0),
            ("nvlink_tx_mib_s", 5000.0),
        ] {
            ["mean", "min", "max"]
                .iter()
                .for_each(|which| assert_near(figures["metrics"][metric][which].clone(), value, 0.01 * value));
        }
        // Older errors are not this job's.
        assert_eq!(
            (&figures["ecc_errors"], &figures["pcie_replays"], &figures["xid_errors"]),
            (&json!({"corrected": 3, "uncorrected": 0}), &json!(2), &json!(0))
        );
        // The counters are first read a moment after the start.
        let counted_s = 100.0 / figures["throttle_pct"]["power"].as_f64().unwrap();
        assert!((1.5..elapsed_s + 0.5).contains(&counted_s), "{counted_s} of {elapsed_s}");
        for (reason, slowed_s) in [
            ("thermal", 0.0),
            ("sync_boost", 0.2),
            ("board_limit", 0.4),
            ("low_utilization", 0.6),
            ("reliability", 0.8),
        ] {
            assert_near(figures["throttle_pct"][reason].clone(), 100.0 * slowed_s / counted_s, 0.1);
        }
        assert_eq!(
            (&figures["process_count"], &figures["health"], &figures["energy_source"]),
            (&json!(1), &json!("healthy"), &json!("counter"))
        );
    }
    assert_near(record["gpus"][0]["processes"][0]["util_pct"].clone(), 50.0, 0.1);
    assert_near(record["summary"]["cost"].clone(), elapsed_s, 0.001);
    assert_near(record["summary"]["co2_kg"].clone(), 0.4 * 320.0 * elapsed_s / 3.6e6, 1e-6);
    assert_eq!(codes(&record), [""; 0]);
    let verbose = node.elsewhere("report --verbose").succeeds();
    for line in [
        "PCIe, to the GPU 500 MiB/s 500 MiB/s 500 MiB/s",
        "ECC errors, corrected 3",
        "PCIe replays 2",
        "Health healthy",
        "sleep 50% 15% 2.0 GiB",
        "EUR",
        "g of CO2",
    ] {
        assert_says(&verbose, line);
    }
}

#[test]
fn an_xid_has_its_code_time_and_meaning() {
    let node = Node::new();
    let record = job_with(&node, &[], &["xid code=31", "xid code=31", "xid code=79"]);
    let events = &record["gpus"][0]["events"];
    assert_eq!(
        (each(events, "code"), each(events, "count"), &record["summary"]["health"]),
        (json!([31, 79]), json!([2, 1]), &json!("failure"))
    );
    assert!(events[0]["at"].as_str() > record["job"]["started_at"].as_str());
    assert_says(&read(node.path("work/gpueff-1.txt")), "XID 31: a kernel used an illegal memory address");
    assert_eq!(codes(&record), ["hardware_error", "program_fault"]);
}

#[test]
fn a_counter_that_resets_is_unknown_and_power_is_integrated_instead() {
    let node = Node::new();
    let record =
        job_with(&node, &["set ecc=7 corrected=9 replays=5"], &["set reset=1", "set ecc=0 corrected=1 replays=0"]);
    let gpu = &record["gpus"][0];
    assert_eq!(
        (&gpu["ecc_errors"], &gpu["pcie_replays"], &gpu["energy_source"]),
        (&json!({"corrected": null, "uncorrected": null}), &json!(null), &json!("power"))
    );
    assert_near(gpu["energy_j"].as_f64().unwrap() / record["job"]["elapsed_s"].as_f64().unwrap(), 320.0, 1.0);
    assert_says(&read(node.path("work/gpueff-1.txt")), "from power readings");
}

#[test]
fn values_out_of_range_are_unknown() {
    let record = job_with(
        &Node::new(),
        &["set garbage=util,power,temperature,clocks,memory,energy,fan"],
        &["set garbage=util,power,temperature,clocks,memory,energy,fan,ecc,replays"],
    );
    let gpu = &record["gpus"][0];
    let metrics = ["power_w", "temperature_c", "sm_clock_mhz", "fan_pct", "memory_util_pct"]
        .map(|metric| &gpu["metrics"][metric]["max"]);
    for value in [
        &gpu["util_pct"]["max"],
        &gpu["memory_mib"]["peak"],
        &gpu["energy_j"],
        &gpu["ecc_errors"]["uncorrected"],
        &gpu["pcie_replays"],
    ]
    .into_iter()
    .chain(metrics)
    {
        assert_eq!(value, &json!(null), "{gpu}");
    }
    assert_eq!(codes(&record), ["incomplete_data"]);
}

#[test]
fn a_field_that_vanishes_does_not_pull_its_mean_down() {
    let node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    let gpu = &job_with(&node, &[], &["set without=util,ring,power,energy,temperature,ecc"])["gpus"][0];
    assert_eq!(
        (&gpu["util_pct"]["mean"], &gpu["metrics"]["temperature_c"]["mean"], &gpu["ecc_errors"]["corrected"]),
        (&json!(50.0), &json!(55.0), &json!(null))
    );
    assert_near(gpu["energy_coverage_pct"].clone(), 55.0, 15.0);
    assert_near(gpu["coverage_pct"].clone(), 60.0, 20.0);
}

#[test]
fn an_old_card_with_no_ring_counter_or_profile_is_still_measured() {
    let gpu = &job_with(&Node::new(), &["set without=ring,energy,gpm,fields,xids,ecc reasons=0x4"], &[])["gpus"][0];
    assert_eq!(
        (&gpu["util_pct"]["mean"], &gpu["coverage_pct"], &gpu["energy_source"]),
        (&json!(50.0), &json!(100.0), &json!("power"))
    );
    assert_eq!(
        (&gpu["throttle_pct"]["power"], [&gpu["metrics"]["sm_active_pct"]["mean"], &gpu["xid_errors"], &gpu["health"]]),
        (&json!(100.0), [&json!(null); 3])
    );
}

#[test]
fn a_dry_ring_reads_as_idle_and_not_as_unknown() {
    let node = Node::with(&format!("{FOUR_CARDS}\n0 GPU-0 set dry=1"), "");
    let job = node.job(1, "0");
    node.start(&job);
    sleep_ms(1500);
    let gpu = &node.finish(&job)["gpus"][0];
    assert_eq!((&gpu["util_pct"]["mean"], &gpu["coverage_pct"]), (&json!(0.0), &json!(100.0)));
}

#[test]
fn idle_time_is_told_by_where_it_fell() {
    let gpu = Plan::new(100, 1, 1)
        .record(|_, minute| busy(if (10..40).contains(&minute) || (45..80).contains(&minute) { 80.0 } else { 0.0 }))
        .gpus
        .remove(0);
    let (activity, util) = (gpu.activity, gpu.figures.util_pct);
    assert_eq!([activity.idle_start_s, activity.idle_middle_s, activity.idle_end_s], [600.0, 300.0, 1200.0].map(Some));
    assert_eq!([util.mean, util.median, util.p95, util.active_mean], [52.0, 80.0, 80.0, 74.29].map(Some));
}

#[test]
fn past_the_limit_processes_are_counted_and_the_report_says_so() {
    let record = Plan::new(1000, 1, 1).record(|_, minute| Minute {
        step: Some(minute as u32),
        memory_mib: if minute == 3 { 70_000.0 } else { 900.0 },
        ..busy(80.0)
    });
    let gpu = &record.gpus[0];
    assert_eq!((gpu.figures.process_count, gpu.processes.len() as u64 + gpu.processes_omitted), (Some(1000), 1000));
    assert!(gpu.processes.iter().any(|process| process.peak_memory_mib == Some(70_000.0)), "the weightiest stay");
    assert_says(&records::text(&record), "744 more processes counted, but too many to keep");
}

#[test]
fn a_counter_that_is_read_late_leaves_the_energy_right() {
    let node = Node::new();
    let job = node.job(1, "0");
    node.start(&job);
    sleep_ms(1000);
    let load = node.work(&job, "GPU-0", "util=80 mib=100");
    let began_ms = node.last_told_ms();
    sleep_ms(3000);
    // The last power reading is of the busy GPU, and the next comes well after the job's end.
    let worker = node.processes("worker")[0];
    signal(worker, Signal::SIGSTOP);
    drop(load);
    let busy_s = 0.8 * (node.last_told_ms() - began_ms) as f64 / 1e3;
    let mut epilog = node.hook("epilog", &job).spawn().unwrap();
    sleep_ms(400);
    signal(worker, Signal::SIGCONT);
    assert!(epilog.wait().unwrap().success());
    let record = node.record(1);
    let energy_j = 70.0 * record["job"]["elapsed_s"].as_f64().unwrap() + 500.0 * busy_s;
    assert_near(record["gpus"][0]["energy_j"].clone(), energy_j, 0.01 * energy_j);
}
