//! On a real GPU: the sampler beside `nvidia-smi`, and its effect on a launch-bound job.
//!
//! `LAUNCH_BOUND` is a shell command that launches many tiny kernels and prints its rate as its last word.

use crate::measure::{cpu_ms, pss_mib, show};
use crate::support::node::Node;
use crate::support::*;
use std::process::{Command, Stdio};

const WINDOW_S: u64 = 120;
const FEWEST_PAIRS: usize = 10;
const MOST_PAIRS: usize = 2000;

pub fn run() {
    let Some(workload) = std::env::var("LAUNCH_BOUND")
        .ok()
        .filter(|_| Command::new("nvidia-smi").output().is_ok_and(|output| output.status.success()))
    else {
        return show("not measured", "this needs a GPU, nvidia-smi, and a command in LAUNCH_BOUND");
    };
    let node = Node::with("", "nvml_library = \"libnvidia-ml.so.1\"");
    let job = |id| node.job(id, "0").with("LD_LIBRARY_PATH", std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default());
    let rate = |id: u32| -> f64 {
        let printed = Command::new("sh")
            .args(["-c", &workload])
            .env("CUDA_VISIBLE_DEVICES", "0")
            .env("SLURM_JOB_ID", id.to_string())
            .succeeds();
        printed
            .split_whitespace()
            .last()
            .and_then(|word| word.parse().ok())
            .expect("the command's last word is its rate")
    };

    let peers = [
        "dmon -i 0 -s pucvm",
        "-i 0 --query-gpu=utilization.gpu,memory.used,power.draw,temperature.gpu,clocks.sm --format=csv -l 1",
    ];
    let running = peers
        .map(|words| Owned(Command::new("nvidia-smi").args(words.split(' ')).stdout(Stdio::null()).spawn().unwrap()));
    node.start(&job(1));
    sleep_ms(5000);
    let pids = [node.processes(""), vec![running[0].0.id()], vec![running[1].0.id()]];
    let (before_ms, began) = (pids.each_ref().map(|pids| cpu_ms(pids)), std::time::Instant::now());
    while began.elapsed().as_secs() < WINDOW_S {
        rate(1);
    }
    for ((what, pids), before_ms) in
        ["gpueff", "nvidia-smi dmon", "nvidia-smi --query-gpu -l 1"].iter().zip(&pids).zip(before_ms)
    {
        show(
            what,
            format!(
                "{:.2} ms of CPU a second, {:.1} MiB PSS",
                (cpu_ms(pids) - before_ms) / began.elapsed().as_secs_f64(),
                pss_mib(pids)
            ),
        );
    }
    drop(running);
    show("on", &node.finish(&job(1))["gpus"][0]["name"]);

    let recorded = |id| {
        node.start(&job(id));
        let rate = rate(id);
        node.epilog(&job(id));
        rate
    };
    let mut changes_pct = Vec::new();
    for id in 2.. {
        // Which goes first alternates, so that a drift cancels.
        let (with, without) = if id % 2 == 0 {
            (recorded(id), rate(id))
        } else {
            let without = rate(id);
            (recorded(id), without)
        };
        changes_pct.push(100.0 * (with / without).ln());
        let count = changes_pct.len() as f64;
        let mean = changes_pct.iter().sum::<f64>() / count;
        let margin = 2.0
            * (changes_pct.iter().map(|change| (change - mean).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt();
        if (changes_pct.len() >= FEWEST_PAIRS && margin < 1.0) || changes_pct.len() == MOST_PAIRS {
            return show(
                "the launch-bound job's rate when recorded",
                format!("{mean:+.2}% ± {margin:.2} (two standard errors, {count} pairs)"),
            );
        }
    }
}
