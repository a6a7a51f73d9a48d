//! A job's life through the hooks, on the fake driver.

use crate::support::node::{FOUR_CARDS, Node, signal};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

#[test]
fn a_job_leaves_a_true_report_and_rows() {
    let node = Node::with(FOUR_CARDS, "interval = \"1s\"");
    let job = node.job(7, "1,3");
    node.start(&job);
    eventually("the GPU is read", || node.gpueff("report 7 -f json").json()["gpus"][0]["energy_j"].is_number());
    let load = node.work(&job, "GPU-1", "util=80 mib=20000");
    let began_ms = node.last_told_ms();
    sleep_ms(2500);
    drop(load);
    let busy_s = 0.8 * (node.last_told_ms() - began_ms) as f64 / 1e3;
    sleep_ms(450);
    let record = node.finish(&job);

    let (used, elapsed_s) = (&record["gpus"][0], record["job"]["elapsed_s"].as_f64().unwrap());
    assert_eq!(each(&record["gpus"], "uuid"), json!(["GPU-1", "GPU-3"]));
    assert_near(used["util_pct"]["mean"].clone(), 100.0 * busy_s / elapsed_s, 1.0);
    let energy_j = 70.0 * elapsed_s + 500.0 * busy_s;
    assert_near(used["energy_j"].clone(), energy_j, 0.01 * energy_j);
    assert_eq!((&used["memory_mib"]["peak"], &used["coverage_pct"]), (&json!(20000.0), &json!(100.0)));
    assert_eq!((&used["processes"][0]["own"], &used["processes"][0]["name"]), (&json!(true), &json!("sleep")));
    assert_eq!(
        (&used["metrics"]["temperature_c"]["max"], &used["metrics"]["sm_clock_mhz"]["mean"]),
        (&json!(64.0), &json!(1980.0))
    );
    assert_eq!(codes(&record), ["gpu_unused"]);

    let report = read(node.path("work/gpueff-7.txt"));
    assert_eq!(report, node.elsewhere("report").succeeds());
    assert_says(&report, "GPU n1:3 was never used");
    assert_says(&report, "n1:1 1 GPU-1");

    assert_eq!(
        node.query("SELECT cluster, job_id, attempt, account, partition_name, gpus, ended_at >= started_at FROM jobs"),
        json!([["test", "7", 0, "physics", "main", 2, 1]])
    );
    assert_eq!(
        node.query("SELECT node, gpu_uuid, memory_peak_mib FROM job_gpus"),
        json!([["n1", "GPU-1", 20000.0], ["n1", "GPU-3", 0.0]])
    );
    let series = node.query("SELECT sum(length_s), sum(util_pct * length_s) / 100, sum(power_w * length_s) FROM job_samples WHERE job_id = 7 AND gpu_uuid = 'GPU-1'");
    assert_near(series[0][0].clone(), elapsed_s, 0.01);
    assert_near(series[0][1].clone(), busy_s, 0.03);
    assert_near(series[0][2].clone(), energy_j, 0.03 * energy_j);
    for file in ["gpueff.db", "gpueff.db-wal", "gpueff.db-shm", "sampler.lock", "hints.sock"] {
        assert_eq!(mode_of(node.path("state/n1").join(file)), 0o600, "{file}");
    }
    assert!(node.processes("worker").is_empty(), "the worker must end before the last epilog returns");
    node.await_no_sampler();
    assert_eq!(node.log(), "");
}

#[test]
fn one_sampler_serves_overlapping_jobs_and_outlives_the_prologs_group() {
    let node = Node::new();
    let (first, second) = (node.job(1, "0"), node.job(2, "1"));
    let prolog = node.hook("prolog", &first).process_group(0).stderr(Stdio::piped()).spawn().unwrap();
    let group = nix::unistd::Pid::from_raw(prolog.id() as i32);
    // As slurmd does: read the pipe to its end, then kill the group.
    assert!(prolog.wait_with_output().unwrap().status.success());
    let _ = nix::sys::signal::killpg(group, Signal::SIGKILL);
    node.start(&second);
    let sampler = node.processes("sampler");
    assert_eq!(sampler.len(), 1);
    assert!(gpueff::os::procfs::Procfs::default().environment(sampler[0]).raw("SLURM_JOB_ID").is_none());

    assert_eq!(node.finish(&first)["gpus"][0]["coverage_pct"], 100.0);
    assert_eq!(node.processes("sampler"), sampler);
    assert_eq!(node.finish(&second)["gpus"][0]["uuid"], "GPU-1");
    node.await_no_sampler();
}

#[test]
fn a_job_is_not_charged_with_its_neighbours_in_time() {
    let node = Node::new();
    let (before, after, keeper) = (node.job(1, "0"), node.job(2, "0"), node.job(3, "1"));
    node.start(&keeper);
    node.start(&before);
    let load = node.work(&before, "GPU-0", "util=100 mib=50000");
    sleep_ms(1200);
    drop(load);
    sleep_ms(450);
    node.finish(&before);
    node.start(&after);
    sleep_ms(1200);
    let gpu = &node.finish(&after)["gpus"][0];
    assert_eq!(
        (&gpu["util_pct"]["max"], &gpu["memory_mib"]["peak"], &gpu["processes"]),
        (&json!(0.0), &json!(0.0), &json!([]))
    );
    assert_near(gpu["metrics"]["power_w"]["mean"].clone(), 70.0, 2.0);
}

#[test]
fn jobs_without_gpus_or_in_other_partitions_write_nothing() {
    let node = Node::with(FOUR_CARDS, "partitions = [\"gpu\"]");
    let no_gpus = node.job(1, "").with("SLURM_JOB_PARTITION", "gpu");
    for job in [no_gpus.clone(), no_gpus.with("CUDA_VISIBLE_DEVICES", "NoDevFiles"), node.job(2, "0")] {
        assert_eq!(node.prolog(&job) + &node.epilog(&job), "");
    }
    assert!(!node.path("state").exists() && names_in(node.path("work")).is_empty());
    let recorded = node.job(3, "0").with("SLURM_JOB_PARTITION", "gpu");
    node.start(&recorded);
    node.finish(&recorded);
}

#[test]
fn the_report_goes_beside_the_output_or_else_to_the_next_best_place() {
    let node = Node::new();
    std::fs::create_dir(node.path("work/logs-1")).unwrap();
    let cases = [
        (node.job(1, "0").with("SLURM_JOB_STDOUT", "logs-%j/%x.out"), node.path("work/logs-1")),
        (node.job(2, "0").with("SLURM_JOB_STDOUT", "/dev/null"), node.path("work")),
        (node.job(3, "0").with("SLURM_JOB_STDOUT", "gone/out"), node.path("work")),
        (node.job(4, "0").with("SLURM_JOB_WORK_DIR", node.path("gone")), node.record_folder()),
    ];
    for (job, folder) in cases {
        node.start(&job);
        node.finish(&job);
        assert_says(&read(folder.join(format!("gpueff-{}.txt", job.id))), "Verdict");
    }
}

#[test]
fn the_comment_and_the_site_choose_the_files() {
    let node = Node::new();
    let run = |job| {
        node.start(&job);
        node.finish(&job);
    };
    run(node.job(1, "0").with("SLURM_JOB_COMMENT", "gpueff:off"));
    run(node.job(2, "0").with("SLURM_JOB_COMMENT", "sweep 3, gpueff:html"));
    assert_eq!(names_in(node.path("work")), ["gpueff-2.html", "gpueff-2.txt"]);

    node.configure("report_formats = [\"json\"]\nappend_to_output = true\nreport_ascii = true");
    std::fs::write(node.path("work/slurm-3.out"), "done\n").unwrap();
    run(node.job(3, "0"));
    assert_eq!(names_in(node.path("work")), ["gpueff-2.html", "gpueff-2.txt", "gpueff-3.json", "slurm-3.out"]);
    let output = read(node.path("work/slurm-3.out"));
    assert!(
        output.starts_with("done\n\nJob 3") && output.is_ascii() && output.matches("Verdict").count() == 1,
        "{output}"
    );
}

#[test]
fn the_first_node_rewrites_the_one_report_until_all_are_in() {
    let node = Node::new();
    let on = |here| node.job(5, "0,1").on_nodes("n[1-3]", 3, here);
    node.start(&on("n1"));
    node.start(&on("n2"));
    let load = node.work(&on("n1"), "GPU-0", "util=90 mib=900");
    sleep_ms(1000);
    drop(load);
    node.epilog(&on("n1"));
    let report = || read(node.path("work/gpueff-5.txt"));
    assert_says(&report(), "1 of 3 reported; missing: n[2-3]");
    node.epilog(&on("n2"));
    assert_says(message(&node.record(5), "incomplete_data"), "2 of 3 reported; missing: n3");
    // No step ran on the third, so it had no prolog.
    let record = node.finish(&on("n3"));
    assert_eq!(each(&record["gpus"], "no_step"), json!([false, false, false, false, true, true]));
    assert_eq!((&record["gpus"][5]["uuid"], &record["gpus"][5]["util_pct"]["mean"]), (&json!("GPU-1"), &json!(null)));
    assert_near(
        record["summary"]["gpu_hours"].as_f64().unwrap() * 3600.0 / record["job"]["elapsed_s"].as_f64().unwrap(),
        6.0,
        1.5,
    );
    assert_eq!(codes(&record), ["gpu_unused"]);
    eventually("the report is whole", || report().contains("n3:1"));
    node.await_no_sampler();
}

#[test]
fn attempts_are_kept_apart() {
    let node = Node::new();
    let again = node.job(9, "2").with("SLURM_JOB_RESTART_COUNT", "1");
    node.start(&node.job(9, "0"));
    let requeued = node.finish(&node.job(9, "0").with("SLURM_JOB_RESTART_COUNT", "1"));
    assert_eq!((&requeued["job"]["attempt"], &requeued["job"]["state"]), (&json!(0), &json!("requeued")));
    node.start(&again);
    let record = node.finish(&again.with("SLURM_JOB_EXIT_CODE2", "3:0"));
    assert_eq!(
        (&record["job"]["attempt"], &record["gpus"][0]["uuid"], &record["earlier_attempts"][0]["job"]["attempt"]),
        (&json!(1), &json!("GPU-2"), &json!(0))
    );
    assert_eq!(
        node.query("SELECT attempt, state, exit_code FROM jobs ORDER BY 1"),
        json!([[0, "requeued", null], [1, "failed", 3]])
    );
    let report = read(node.path("work/gpueff-9.txt"));
    assert_says(&report, "Requeued: 1 earlier run took");
    assert_says(&report, "run 2 failed with exit code 3");
}

#[test]
fn a_reused_job_id_is_another_job() {
    let node = Node::new();
    for gpu in ["0", "1"] {
        node.start(&node.job(4, gpu));
        assert_eq!(each(&node.finish(&node.job(4, gpu))["gpus"], "uuid"), json!([format!("GPU-{gpu}")]));
    }
    assert_eq!(node.query("SELECT count(*) FROM jobs"), json!([[2]]));
    assert_eq!(node.record(4)["earlier_attempts"], json!([]));
}

#[test]
fn an_exit_code_of_zero_is_not_called_a_success() {
    let node = Node::new();
    node.start(&node.job(1, "0"));
    let job = &node.finish(&node.job(1, "0").with("SLURM_JOB_EXIT_CODE2", "0:0"))["job"];
    assert_eq!((&job["state"], &job["exit_code"]), (&json!("ended"), &json!(null)));
}

#[test]
fn a_running_job_can_be_reported_watched_and_exported() {
    let node = Node::with(FOUR_CARDS, "interval = \"300ms\"");
    let job = node.job(6, "0");
    node.start(&job);
    let _load = node.work(&job, "GPU-0", "util=60 mib=4096");
    eventually("the load shows", || node.gpueff("report 6 -f json").json()["gpus"][0]["latest"]["util_pct"] == 60.0);
    sleep_ms(700);
    assert_says(
        &node.gpueff("watch 6 --count 1").succeeds(),
        "Now GPU busy memory power heat idle for n1:0 60% 4.0 GiB 370 W",
    );
    assert_eq!(node.query("SELECT state, ended_at FROM jobs"), json!([["running", null]]));

    let screen = std::fs::File::create(node.path("frames")).unwrap();
    let mut watch = node.gpueff("watch 6 --every 200ms").stdout(screen).spawn().unwrap();
    eventually("a frame shows", || !read(node.path("frames")).is_empty());
    node.finish(&job);
    assert!(watch.wait().unwrap().success());
    let frames = read(node.path("frames"));
    assert!(
        frames.contains("Verdict so far")
            && frames.trim_end().ends_with(read(node.path("work/gpueff-6.txt")).trim_end()),
        "{frames}"
    );

    let samples = node.gpueff("export 6").succeeds();
    assert!(
        samples.starts_with("cluster,job_id,attempt,node,gpu_uuid,") && samples.contains(",60,60,24,4096,4096,"),
        "{samples}"
    );
    assert_eq!(json!([[samples.lines().count() - 1]]), node.query("SELECT count(*) FROM job_samples"));
    let buckets = node.elsewhere("export 6 --format jsonl").succeeds();
    assert!(
        buckets.lines().any(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["util_pct"] == 60),
        "{buckets}"
    );
}

#[test]
fn as_a_service_the_sampler_stays_but_its_worker_does_not() {
    let node = Node::new();
    let mut service = Owned(node.gpueff("sampler --service").spawn().unwrap());
    eventually("it listens", || node.path("state/n1/sampler.sock").exists());
    for id in [1, 2] {
        node.start(&node.job(id, "0"));
        assert!(node.processes("sampler").is_empty(), "no second sampler");
        assert_eq!(node.finish(&node.job(id, "0"))["gpus"][0]["coverage_pct"], 100.0);
        assert!(node.processes("worker").is_empty());
    }
    assert!(service.0.try_wait().unwrap().is_none());
}

#[test]
fn the_shipped_scripts_exit_0_in_time_whatever_the_program_does() {
    let node = Node::new();
    let script = |name: &str| node.with_environment(Command::new(in_repository(&format!("{name}.d/50-gpueff.sh"))));
    for (behaviour, said) in
        [("echo $1 >&2; exit 3", true), ("kill -SEGV $$", false), ("trap '' TERM; exec /bin/sleep 60", false)]
    {
        write_script(&node.path("bin/gpueff"), &format!("#!/bin/sh\n{behaviour}"));
        let said_in_prolog = script("prolog").exits_0_within(3);
        let said_in_epilog = script("epilog").exits_0_within(6);
        assert_eq!((said_in_prolog == "prolog\n", said_in_epilog == "epilog\n"), (said, said));
    }
}

#[test]
fn a_killed_sampler_is_replaced_by_the_epilog_and_the_ring_fills_the_gap() {
    let node = Node::new();
    let job = node.job(1, "0");
    node.start(&job);
    let load = node.work(&job, "GPU-0", "util=50 mib=100");
    node.kill_all();
    sleep_ms(1500);
    let gpu = &node.finish(&job)["gpus"][0];
    drop(load);
    assert!(gpu["coverage_pct"].as_f64().unwrap() > 95.0, "{gpu}");
    assert_near(gpu["util_pct"]["mean"].clone(), 44.0, 6.0);
}

#[test]
fn a_killed_sampler_is_replaced_without_waiting_for_a_hook() {
    let node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    node.start(&node.job(1, "0"));
    signal(node.processes("sampler")[0], Signal::SIGKILL);
    eventually("samples come again", || {
        node.query("SELECT max(elapsed_s) FROM job_samples")[0][0].as_f64() > Some(2.0)
    });
    assert_eq!([node.processes("sampler").len(), node.processes("worker").len()], [1, 1]);
    assert_eq!(node.finish(&node.job(1, "0"))["gpus"][0]["coverage_pct"], 100.0);
}

#[test]
fn a_job_of_an_instant_does_not_inherit_the_load_before_it() {
    let node = Node::new();
    let load = node.process(&[], "GPU-0", "util=70 mib=500");
    sleep_ms(600);
    drop(load);
    node.prolog(&node.job(1, "0"));
    assert_eq!(node.finish(&node.job(1, "0"))["gpus"][0]["util_pct"]["max"], 0.0);
}

#[test]
fn the_time_before_a_nodes_first_step_is_held_and_idle() {
    let node = Node::new();
    let job =
        node.job(1, "0").with("SLURM_JOB_STDIN", "").with("SLURM_JOB_START_TIME", (now_ms() / 1000 - 9).to_string());
    let _load = node.work(&job, "GPU-0", "util=100 mib=500");
    sleep_ms(450);
    node.start(&job);
    assert_eq!(
        node.gpueff("report -f json").env("SLURM_JOB_ID", "1").json()["job"]["state"],
        "running",
        "the job that it runs in"
    );
    sleep_ms(900);
    let record = node.finish(&job);
    let (gpu, elapsed_s) = (&record["gpus"][0], record["job"]["elapsed_s"].as_f64().unwrap());
    assert_near(gpu["before_step_s"].clone(), 10.0, 1.0);
    assert_near(record["summary"]["gpu_hours"].as_f64().unwrap() * 3600.0, elapsed_s, 0.01);
    assert_near(
        record["summary"]["util_pct"]["mean"].clone(),
        100.0 * gpu["activity"]["busy_s"].as_f64().unwrap() / elapsed_s,
        0.1,
    );
    assert_says(&read(node.path("work/gpueff-1.txt")), "busy, from idle time before and after the work");
}

#[test]
fn a_requeued_attempt_that_had_no_prolog_is_not_taken_for_a_repeated_epilog() {
    let node = Node::new();
    let started = |ago_s: i64, count| {
        node.job(1, "0")
            .with("SLURM_JOB_START_TIME", (1_800_000_000 - ago_s).to_string())
            .with("SLURM_JOB_RESTART_COUNT", count)
    };
    node.start(&started(100, "0"));
    [started(100, "1"), started(100, "1"), started(50, "1")].iter().for_each(|job| drop(node.finish(job)));
    assert_eq!(
        node.query("SELECT attempt, state, coverage_pct FROM jobs ORDER BY 1"),
        json!([[0, "requeued", 100.0], [1, "ended", 0.0]])
    );
}

#[test]
fn a_sampler_that_leaves_while_it_is_asked_spoils_no_report() {
    let (node, socket) = (Node::new(), "state/n1/sampler.sock");
    let job = node.job(1, "0");
    node.start(&job);
    node.finish(&job);
    node.await_no_sampler();
    let leaving = std::os::unix::net::UnixListener::bind(node.path(socket)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| leaving.accept().and_then(|_asker| std::fs::remove_file(node.path(socket))).unwrap());
        assert_says(&node.gpueff("report").succeeds(), "Job 1");
    });
}

#[test]
fn work_in_a_very_short_first_sample_is_not_taken_for_the_last_jobs() {
    let node = Node::with(FOUR_CARDS, "interval = \"1s\"");
    let job = node.job(1, "0");
    // The first sample ends on the second, and the work fills its last period of the ring.
    sleep_ms((1720 - now_ms() % 1000) as u64);
    node.prolog(&job);
    sleep_ms(60);
    let load = node.work(&job, "GPU-0", "util=100 mib=900");
    let from_ms = node.last_told_ms();
    sleep_ms(1000);
    drop(load);
    let busy_s = (node.last_told_ms() - from_ms) as f64 / 1e3;
    sleep_ms(400);
    assert_near(node.finish(&job)["gpus"][0]["activity"]["busy_s"].clone(), busy_s, 0.1);
}
