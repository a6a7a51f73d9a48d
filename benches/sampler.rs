//! The sampler at its default interval on the fake driver, and the driver's share estimated from its calls.

use crate::hooks::eight_cards;
use crate::measure::{cpu_ms, pss_mib, show};
use crate::support::node::{Load, Node};
use crate::support::*;
use std::collections::BTreeMap;

/// One whole cycle of the seldom readings.
const WINDOW_S: f64 = 120.0;

/// CPU microseconds for one call on an H200 through nvml-wrapper, from the middle of each measured range. The memory
/// call's is an H100's. A list or a ring takes two calls, one for its size. `SMALL_CALL_US` is assumed for the rest.
const CALL_US: [(&str, f64); 8] = [
    ("memory", 150.0),
    ("ring", 725.0),
    ("processes", 71.0),
    ("process_util", 675.0),
    ("energy", 3200.0),
    ("fields", 600.0),
    ("gpm", 205.0),
    ("gpm_metrics", 1200.0),
];
const SMALL_CALL_US: f64 = 6.0;

/// `jobs` share the 8 GPUs evenly, and have `processes` between them.
fn start(node: &Node, jobs: u32, processes: u32) -> Vec<Load<'_>> {
    let job = |number: u32| match jobs {
        1 => node.job(1, "0,1,2,3,4,5,6,7"),
        _ => node.job(number + 1, &(number % 8).to_string()).with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "12"),
    };
    (0..jobs).for_each(|number| drop(node.prolog(&job(number))));
    (0..processes)
        .map(|number| node.work(&job(number), &format!("GPU-replay-{}", number % 8), "util=11 mib=4000"))
        .collect()
}

pub fn run() {
    let cases = [
        ("one job with a process on each GPU", 1, 8),
        ("one job with 64 processes", 1, 64),
        ("64 jobs with a process each", 64, 64),
    ];
    let nodes = cases.map(|_| eight_cards());
    let counted = eight_cards();
    counted.tell(&format!("driver set calls={}", counted.path("calls").display()));
    let _loads: Vec<_> = nodes
        .iter()
        .zip(cases)
        .map(|(node, (_, jobs, processes))| start(node, jobs, processes))
        .chain([start(&counted, 1, 8)])
        .collect();
    sleep_ms(25_000);
    let before_ms = nodes.each_ref().map(|node| cpu_ms(&node.processes("")));
    let earlier_calls = read(counted.path("calls")).lines().count();
    sleep_ms(WINDOW_S as u64 * 1000);
    let mut counts: BTreeMap<String, f64> = BTreeMap::new();
    read(counted.path("calls"))
        .lines()
        .skip(earlier_calls)
        .for_each(|call| *counts.entry(call.into()).or_default() += 1.0 / WINDOW_S / 8.0);
    for ((node, (what, ..)), before_ms) in nodes.iter().zip(cases).zip(before_ms) {
        show(
            &format!("CPU for 8 fake GPUs, {what}"),
            format!("{:.2} ms a second", (cpu_ms(&node.processes("")) - before_ms) / WINDOW_S),
        );
    }
    // Alone, so that no other sampler shares its pages.
    nodes[1..].iter().chain([&counted]).for_each(Node::kill_all);
    show("memory of supervisor and worker, with the fake", format!("{:.1} MiB PSS", pss_mib(&nodes[0].processes(""))));
    let cost_us = |call: &str| CALL_US.iter().find(|(name, _)| *name == call).map_or(SMALL_CALL_US, |(_, us)| *us);
    for (call, rate) in &counts {
        show(&format!("  calls a second for a GPU: {call}"), format!("{rate:.3} x {} us", cost_us(call)));
    }
    show(
        "the driver's share for a GPU, ESTIMATED",
        format!("{:.2} ms a second", counts.iter().map(|(call, rate)| rate * cost_us(call) / 1e3).sum::<f64>()),
    );
}
