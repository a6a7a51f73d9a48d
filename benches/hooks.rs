//! The hooks, on the fake driver, and what a job of three weeks costs.

use crate::measure::{proc_number, quantile, show, show_command, show_times, time_and_memory, time_ms};
use crate::support::node::{Job, Node};
use crate::support::replays::TRACE;
use crate::support::*;
use gpueff::cli::config::Config;
use gpueff::gpu::replay::Ring;
use gpueff::os::procfs::Environment;
use gpueff::recorder::replay::Script;
use gpueff::store::node::NodeStore;
use std::process::Command;
use std::time::Instant;

const RUNS: u32 = 200;
const ALL_EIGHT: &str = "0,1,2,3,4,5,6,7";
const WORKLOADS: [&str; 8] =
    ["train-bf16", "train-fp32", "starved", "one-sm", "memory-bound", "periodic", "pcie", "memory-spike"];

pub fn eight_cards() -> Node {
    Node::with(
        &(0..8).map(|index| format!("0 GPU-replay-{index} card name=H100 minor={index}\n")).collect::<String>(),
        "",
    )
}

fn through_script(node: &Node, hook: &str, job: &Job) -> Command {
    node.hook_through(in_repository(&format!("{hook}.d/50-gpueff.sh")), job)
}

pub fn run() {
    show_command("an empty program, in a tight loop", RUNS as usize, Command::new("/bin/true").env_clear());
    let node = eight_cards();
    std::os::unix::fs::symlink(PROGRAM, node.path("bin/gpueff")).unwrap();
    let mut ids = 1..;
    let mut series = |what: &str, gpus: &str, is_alone: bool, hook: &dyn Fn(&str, &Job) -> Command| {
        let (mut empty, mut prologs, mut epilogs) = (Vec::new(), Vec::new(), Vec::new());
        // Each after the same pause, since a program in a tight loop finds warmer caches.
        let after_pause_ms = |command: &mut Command| {
            sleep_ms(20);
            time_ms(command)
        };
        for id in ids.by_ref().take(RUNS as usize) {
            let job = node.job(id, gpus);
            empty.push(after_pause_ms(&mut node.hook_through("/bin/true", &job)));
            prologs.push(after_pause_ms(&mut hook("prolog", &job)));
            sleep_ms(40);
            epilogs.push(after_pause_ms(&mut hook("epilog", &job)));
            assert!(node.path(&format!("work/gpueff-{id}.txt")).exists());
            if is_alone {
                node.await_no_sampler();
            }
        }
        let (empty_ms, prolog_ms) = (quantile(&empty, 0.5), quantile(&prologs, 0.5));
        show_times(&format!("prolog, {what}"), &prologs);
        show("  against an empty program", format!("{:.1} times its {empty_ms:.2} ms", prolog_ms / empty_ms));
        show_times(&format!("epilog, {what}"), &epilogs);
    };
    series("no other job, 1 GPU", "0", true, &|hook, job| node.hook(hook, job));
    series("no other job, 8 GPUs", ALL_EIGHT, true, &|hook, job| node.hook(hook, job));
    node.start(&node.job(100_000, "7"));
    series("a sampler running", "0", false, &|hook, job| node.hook(hook, job));
    series("a sampler running, through the scripts", "0", false, &|hook, job| through_script(&node, hook, job));
    show_command("prolog of a job without GPUs", RUNS as usize, &mut node.hook("prolog", &node.job(1, "")));

    let at_once = |node: &Node, hook| {
        let job = |id: u32| node.job(id + 1, &(id % 8).to_string()).with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "12");
        let began = Instant::now();
        let children: Vec<_> = (0..64).map(|id| node.hook(hook, &job(id)).spawn().unwrap()).collect();
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
        let took_ms = began.elapsed().as_secs_f64() * 1e3;
        sleep_ms(1000);
        took_ms
    };
    let (prologs, epilogs): (Vec<f64>, Vec<f64>) =
        (0..5).map(|_| eight_cards()).map(|node| (at_once(&node, "prolog"), at_once(&node, "epilog"))).unzip();
    show_times("64 prologs at once on a new node, all", &prologs);
    show_times("64 epilogs at once, all", &epilogs);
}

/// Replays three weeks on 8 GPUs into a node's database, and lets a real epilog end the job.
pub fn long_job() {
    // The last ten minutes are not folded yet, which is the most that an epilog can find.
    const LENGTH_MS: i64 = 21 * 86_400_000 + 595_000;
    let node = eight_cards();
    let (job, state_dir) = (node.job(1, ALL_EIGHT), node.path("state/n1"));
    let variables: Vec<u8> = node
        .hook("prolog", &job)
        .get_envs()
        .flat_map(|(name, value)| format!("{}={}\n", name.display(), value.unwrap().display()).into_bytes())
        .collect();
    let launch = gpueff::slurm::hook::launch(&Environment::parse(&variables, b'\n')).unwrap();
    let store = NodeStore::open(&state_dir).unwrap();
    let start_unix_ms = (store.clock().unwrap().now_ms() - LENGTH_MS) / 600_000 * 600_000;
    let script = Script {
        trace: &TRACE,
        workloads: WORKLOADS.map(|name| TRACE.workload(name).unwrap()).into(),
        ring: Ring::AsRecorded,
        start_unix_ms,
        length_ms: LENGTH_MS,
    };
    let mut settings = Config::default().settings();
    settings.keeps_series = true;
    let written = || proc_number("/proc/self/io", "wchar:").unwrap();
    let before = written();
    script.play_into(store, settings, &launch, false).unwrap();
    show(
        "written a tick for 8 GPUs, with checkpoints (replay)",
        format!("{:.1} KB", (written() - before) / (LENGTH_MS / 10_000) as f64 / 1e3),
    );
    let sizes =
        node.query("SELECT (SELECT sum(pgsize) FROM dbstat WHERE name = 'samples'), (SELECT count(*) FROM samples)");
    show(
        "a stored sample (replay)",
        format!("{:.1} bytes, over {}", sizes[0][0].as_f64().unwrap() / sizes[0][1].as_f64().unwrap(), sizes[0][1]),
    );

    let (seconds, mib) = time_and_memory(&mut node.gpueff("export 1"));
    show("export of all those samples", format!("{seconds:.1} s, {mib:.0} MiB"));
    Command::new("cp").arg("-a").arg(&state_dir).arg(node.path("kept")).succeeds();
    let epilog_ms = |_| {
        Command::new("sh")
            .args(["-c", "rm -r state/n1; cp -a kept state/n1; sync"])
            .current_dir(node.path(""))
            .succeeds();
        node.start(&job);
        let took_ms = time_ms(&mut node.hook("epilog", &job));
        node.await_no_sampler();
        took_ms
    };
    let times_ms: Vec<f64> = (0..11).map(epilog_ms).collect();
    assert!(node.record(1)["summary"]["gpu_hours"].as_f64() > Some(4000.0));
    show("epilog after 21 days on 8 GPUs", format!("median {:.1} ms (of 11)", quantile(&times_ms, 0.5)));
    show("its HTML report", format!("{} KB", node.gpueff("report 1 -f html").succeeds().len() / 1000));

    for duration in ["1h", "2d", "21d"] {
        let (seconds, mib) = time_and_memory(bare().args(["demo", "--duration", duration]).args(WORKLOADS));
        show(
            &format!("the recorder in one process over {duration} on 8 GPUs (demo)"),
            format!("{seconds:.1} s, peak {mib:.1} MiB resident"),
        );
    }
}
