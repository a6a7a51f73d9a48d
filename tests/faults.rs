//! Faults of the driver, the disk and our own processes. Each hook here must exit 0 in time, or the test fails.

use crate::support::node::{FOUR_CARDS, Node, signal};
use crate::support::*;
use nix::sys::signal::Signal;
use proptest::prelude::{Rng, RngExt};
use serde_json::json;
use std::process::Command;

#[test]
fn with_no_driver_the_cause_is_logged_and_reported() {
    for (scenario, config, said) in [
        ("0 driver set loaded=0", "", "check that nvidia-smi works"),
        ("", "nvml_library = \"/nonexistent.so\"", "install the NVIDIA driver"),
    ] {
        let node = Node::with(scenario, config);
        let job = node.job(1, "0,1");
        node.prolog(&job);
        assert_says(&node.epilog(&job), said);
        assert_says(&node.log(), said);
        let record = node.record(1);
        assert_says(message(&record, "incomplete_data"), said);
        assert_eq!((&record["summary"]["util_pct"]["mean"], codes(&record)), (&json!(null), vec!["incomplete_data"]));
        assert_eq!(node.query("SELECT gpus, util_mean_pct, energy_j FROM jobs"), json!([[2, null, null]]));
        node.await_no_sampler();
    }
}

#[test]
fn a_driver_that_never_answers_delays_no_hook_and_leaves_nothing_behind() {
    for scenario in [
        "0 driver set hang=1".into(),
        (0..4).fold(FOUR_CARDS.to_owned(), |all, gpu| format!("{all}\n0 GPU-{gpu} set hang=1")),
    ] {
        let node = Node::with(&scenario, "");
        for job in [node.job(1, "0"), node.job(2, "1")] {
            node.prolog(&job);
            node.epilog(&job);
            assert_eq!(codes(&node.record(job.id)), ["incomplete_data"]);
        }
        node.await_no_sampler();
    }
}

#[test]
fn a_hung_gpu_and_a_lost_one_do_not_spoil_the_others() {
    let node = Node::with(FOUR_CARDS, "interval = \"300ms\"");
    let job = node.job(1, "0,1,2");
    let _loads = ["GPU-0", "GPU-1", "GPU-2"].map(|gpu| node.work(&job, gpu, "util=70 mib=100"));
    sleep_ms(450);
    node.start(&job);
    sleep_ms(1000);
    node.tell("GPU-0 set hang=1");
    node.tell("GPU-1 set lost=1");
    sleep_ms(4000);
    let later = node.job(2, "3");
    node.start(&later);
    let record = node.finish(&job);
    assert_eq!(
        (each(&each(&record["gpus"], "util_pct"), "mean"), &record["gpus"][2]["coverage_pct"]),
        (json!([70.0, 70.0, 70.0]), &json!(100.0))
    );
    assert!(
        record["gpus"][0]["coverage_pct"].as_f64() < Some(30.0)
            && record["gpus"][1]["coverage_pct"].as_f64() < Some(60.0),
        "{record}"
    );
    assert_eq!(
        (codes(&record), &record["gpus"][1]["events"][0]["kind"]),
        (vec!["hardware_error", "incomplete_data"], &json!("gpu_lost"))
    );
    assert_eq!(node.finish(&later)["gpus"][0]["coverage_pct"], 100.0);
    node.await_no_sampler();
}

#[test]
fn a_state_folder_that_cannot_be_made_is_logged() {
    let node = Node::with(FOUR_CARDS, "state_dir = \"@/scenario/state\"");
    assert_says(&node.prolog(&node.job(1, "0")), "cannot create the folder");
    assert_says(&node.epilog(&node.job(1, "0")), "cannot create the folder");
}

#[test]
fn a_locked_database_delays_no_hook_and_loses_no_samples() {
    let node = Node::with(FOUR_CARDS, "interval = \"300ms\"");
    let job = node.job(1, "0");
    node.start(&job);
    let admin = rusqlite::Connection::open(node.database()).unwrap();
    admin.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_says(&node.prolog(&node.job(2, "1")), "stopped waiting");
    assert_says(&node.epilog(&node.job(2, "1")), "stopped waiting");
    admin.execute_batch("ROLLBACK").unwrap();
    assert_eq!(node.finish(&job)["gpus"][0]["coverage_pct"], 100.0);
}

#[test]
fn a_damaged_database_is_set_aside_and_recording_goes_on() {
    let node = Node::new();
    node.start(&node.job(1, "0"));
    node.finish(&node.job(1, "0"));
    node.await_no_sampler();
    std::fs::write(node.database(), "not a database".repeat(1000)).unwrap();
    std::fs::remove_file(node.path("state/n1/gpueff.db-wal")).unwrap();
    assert_says(&node.prolog(&node.job(2, "0")), "the database is damaged");
    assert_eq!(node.finish(&node.job(2, "0"))["gpus"][0]["uuid"], "GPU-0");
    let aside = names_in(node.path("state/n1"))
        .into_iter()
        .find(|name| name.starts_with("damaged-") && name.ends_with(".db"))
        .unwrap();
    assert!(read(node.path("state/n1").join(aside)).starts_with("not a database"));
}

#[test]
fn a_database_from_a_newer_version_is_left_alone() {
    let node = Node::new();
    node.epilog(&node.job(1, "0"));
    node.await_no_sampler();
    rusqlite::Connection::open(node.database()).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    assert_says(&node.prolog(&node.job(2, "0")), "a newer gpueff wrote it");
    assert_eq!(node.query("SELECT job_id FROM jobs"), json!([["1"]]));
}

#[test]
fn a_panic_in_a_hook_is_logged() {
    let node = Node::new();
    node.epilog(&node.job(1, "0"));
    node.await_no_sampler();
    // An impossible clock overflows, which in this build is a panic.
    rusqlite::Connection::open(node.database())
        .unwrap()
        .execute_batch("UPDATE boots SET offset_ms = 9223372036854775807")
        .unwrap();
    assert_says(&node.prolog(&node.job(2, "0")), "panicked");
    assert_says(&node.epilog(&node.job(2, "0")), "panicked");
}

#[test]
fn a_file_switches_everything_off() {
    let node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    node.start(&node.job(1, "0"));
    std::fs::write(node.path("disabled"), "").unwrap();
    node.await_no_sampler();
    node.configure("even a broken configuration");
    assert_eq!(node.prolog(&node.job(2, "0")) + &node.epilog(&node.job(2, "0")), "");
    assert_eq!((node.query("SELECT job_id FROM runs"), node.processes("")), (json!([["1"]]), vec![]));
}

#[test]
fn a_service_that_is_switched_off_waits_and_touches_nothing() {
    let node = Node::new();
    std::fs::write(node.path("disabled"), "").unwrap();
    let mut service = Owned(node.gpueff("sampler --service").spawn().unwrap());
    sleep_ms(500);
    assert!(service.0.try_wait().unwrap().is_none() && !node.path("state").exists());
    std::fs::remove_file(node.path("disabled")).unwrap();
    eventually("the service listens", || node.path("state/n1/sampler.sock").exists());
}

#[test]
fn repeated_and_lone_hooks_each_end_in_one_record() {
    let node = Node::new();
    let job = node.job(1, "0");
    node.start(&job);
    node.prolog(&job);
    let first = node.finish(&job);
    assert_eq!(node.finish(&job), first);
    let (batch, allocation) = (node.job(2, "1"), node.job(3, "2").with("SLURM_JOB_STDIN", ""));
    for _ in 0..2 {
        assert_eq!(
            [codes(&node.finish(&batch)), codes(&node.finish(&allocation))],
            [["incomplete_data"], ["gpu_unused"]]
        );
    }
    assert_eq!(
        node.query("SELECT job_id, util_mean_pct FROM jobs ORDER BY 1"),
        json!([["1", 0.0], ["2", null], ["3", 0.0]])
    );
    assert_eq!(names_in(node.record_folder()).len(), 3);
    node.await_no_sampler();
}

#[test]
fn with_no_epilog_and_no_controller_a_job_is_closed_after_its_time_limit() {
    let node = Node::with(FOUR_CARDS, "interval = \"100ms\"");
    node.start(&node.job(1, "0").with("SLURM_JOB_END_TIME", (now_ms() / 1000 - 7200).to_string()));
    node.await_no_sampler();
    assert_says(message(&node.record(1), "incomplete_data"), "Slurm ran no epilog");
}

#[test]
fn sixty_four_hooks_at_once_on_a_new_node_lose_no_job() {
    let node = Node::new();
    let jobs: Vec<_> = (0..64)
        .map(|id| node.job(id + 1, &(id % 4).to_string()).with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "5"))
        .collect();
    for hook in ["prolog", "epilog"] {
        let children: Vec<_> = jobs.iter().map(|job| node.hook(hook, job).spawn().unwrap()).collect();
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
    }
    node.await_no_sampler();
    assert_eq!(
        node.query("SELECT count(*), count(ended_at), count(started_at) FROM jobs"),
        json!([[64, 64, 64]]),
        "{}",
        node.log()
    );
    assert_eq!(names_in(node.path("work")).len(), 64);
}

#[test]
fn jobs_back_to_back_meet_an_exiting_sampler_and_are_all_measured() {
    let node = Node::new();
    for id in 1..=60 {
        assert_eq!(node.prolog(&node.job(id, "0")), "");
        eventually("a sampler runs", || !node.processes("sampler").is_empty());
        assert_eq!(node.epilog(&node.job(id, "0")), "");
        std::thread::sleep(std::time::Duration::from_micros(u64::from(id) * 100));
    }
    assert_eq!(node.query("SELECT count(*) FROM jobs WHERE coverage_pct = 100"), json!([[60]]));
}

#[test]
fn five_hundred_random_kills_end_in_an_intact_database_and_one_record_a_run() {
    let node = Node::with(FOUR_CARDS, "interval = \"100ms\"");
    let _loads = ["GPU-0", "GPU-1", "GPU-2", "GPU-3"].map(|gpu| node.process(&[], gpu, "util=40 mib=100"));
    sleep_ms(450);
    let mut random = proptest::test_runner::TestRng::from_seed(proptest::test_runner::RngAlgorithm::ChaCha, &[7; 32]);
    let (mut kills, mut jobs, mut running) = (0, 0, Vec::new());
    // A hook that is killed is run again, as if Slurm had repeated it.
    let mut call = |hook, id: u32, kills: &mut u32| loop {
        let mut child =
            node.hook(hook, &node.job(id, &(id % 4).to_string())).stderr(std::process::Stdio::null()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_micros(random.random_range(0..60_000)));
        let victims: Vec<u32> =
            node.processes("").into_iter().chain(child.try_wait().unwrap().is_none().then(|| child.id())).collect();
        if let Some(&victim) = victims.get(random.next_u32() as usize % victims.len().max(1)) {
            signal(victim, Signal::SIGKILL);
            *kills += 1;
        }
        if child.wait().unwrap().success() {
            return;
        }
    };
    while kills < 500 || !running.is_empty() {
        if kills < 500 {
            jobs += 1;
            call("prolog", jobs, &mut kills);
            running.push(jobs);
        }
        if running.len() > 2 || kills >= 500 {
            call("epilog", running.remove(0), &mut kills);
        }
    }
    eventually("all is delivered", || node.gpueff("sampler").finished().status.success());
    assert_eq!(node.query("PRAGMA integrity_check"), json!([["ok"]]));
    assert_eq!(
        node.query("SELECT count(*), count(DISTINCT job_id), count(ended_at) FROM jobs"),
        json!([[jobs, jobs, jobs]])
    );
    assert_eq!(
        node.query("SELECT count(*) FROM job_gpus WHERE util_mean_pct != 40 OR memory_peak_mib != 100"),
        json!([[0]]),
        "nothing is invented"
    );
    assert_near(node.query("SELECT avg(coverage_pct) FROM jobs")[0][0].clone(), 100.0, 20.0);
    for folder in [node.record_folder(), node.path("work")] {
        assert_eq!(names_in(folder).iter().filter(|name| !name.starts_with('.')).count(), jobs as usize);
    }
}

#[test]
fn a_reboot_ends_the_run_with_its_last_reading() {
    let node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    node.start(&node.job(1, "0"));
    sleep_ms(1500);
    node.kill_all();
    rusqlite::Connection::open(node.database()).unwrap().execute_batch("UPDATE boots SET boot_id = 'before'").unwrap();
    sleep_ms(1500);
    node.start(&node.job(2, "0"));
    assert_eq!(node.finish(&node.job(2, "0"))["gpus"][0]["share"], 1.0);
    let record = node.finish(&node.job(1, "0"));
    assert_says(message(&record, "incomplete_data"), "The node restarted");
    assert_near(record["job"]["elapsed_s"].clone(), 1.3, 0.6);
    assert_eq!(node.query("SELECT count(*) FROM jobs"), json!([[2]]));
}

#[test]
#[ignore = "needs libfaketime"]
fn a_step_of_the_wall_clock_changes_no_figure() {
    let node = Node::with(FOUR_CARDS, "interval = \"300ms\"");
    let library = Command::new("sh").args(["-c", "ls /usr/lib/*/faketime/libfaketimeMT.so.1"]).succeeds();
    let step = |offset: &str| std::fs::write(node.path("offset"), offset).unwrap();
    let job = node.job(1, "0").with("LD_PRELOAD", library.trim()).with("FAKETIME_TIMESTAMP_FILE", node.path("offset"));
    let job =
        job.with("FAKETIME_NO_CACHE", "1").with("FAKETIME_DONT_FAKE_MONOTONIC", "1").with("FAKETIME_DISABLE_SHM", "1");
    node.tell_at(0, "GPU-0 load pid=1 util=40 mib=100");
    step("+0");
    let began_ms = now_ms();
    node.start(&job);
    for offset in ["+3600", "-7200"] {
        sleep_ms(1000);
        step(offset);
    }
    sleep_ms(1000);
    let record = node.finish(&job);
    let possible_s = 3.0..=(now_ms() - began_ms) as f64 / 1e3;
    assert!(possible_s.contains(&record["job"]["elapsed_s"].as_f64().unwrap()), "{}", record["job"]);
    assert_eq!(
        (&record["gpus"][0]["util_pct"]["mean"], &record["gpus"][0]["coverage_pct"]),
        (&json!(40.0), &json!(100.0))
    );
    assert_near(record["gpus"][0]["metrics"]["power_w"]["mean"].clone(), 270.0, 3.0);
}

#[test]
fn an_upgrade_in_mid_job_loses_nothing() {
    let mut node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    node.program = node.path("bin/gpueff");
    let install = || Command::new("install").arg(PROGRAM).arg(&node.program).succeeds();
    install();
    node.start(&node.job(1, "0"));
    install();
    // The old sampler must be able to start a worker and a delivery from a program that is gone.
    signal(node.processes("worker")[0], Signal::SIGKILL);
    sleep_ms(1000);
    assert_says(&node.epilog(&node.job(1, "0")), "the reading process died");
    assert!(node.record(1)["gpus"][0]["coverage_pct"].as_f64() > Some(95.0));
}

#[test]
fn an_undelivered_report_is_tried_again_with_no_later_job() {
    let node = Node::new();
    std::fs::write(node.path("home"), "in the way").unwrap();
    node.start(&node.job(1, "0"));
    assert_says(&node.epilog(&node.job(1, "0")), "cannot deliver to its owner: cannot create the folder");
    assert!(node.path("work/gpueff-1.txt").exists(), "the report does not depend on the folder");
    assert_says(&String::from_utf8(node.gpueff("doctor").finished().stdout).unwrap(), "FAIL backlog 1 undelivered");
    std::fs::remove_file(node.path("home")).unwrap();
    node.await_no_sampler();
    assert_eq!(node.record(1)["job"]["id"], "1");
}

#[test]
fn samples_expire_by_age_and_by_size_and_summaries_stay() {
    let node = Node::with(FOUR_CARDS, "interval = \"100ms\"\nsamples_age = \"2s\"");
    let run = |id, ms| {
        node.start(&node.job(id, "0"));
        sleep_ms(ms);
        node.finish(&node.job(id, "0"));
        node.await_no_sampler();
    };
    run(1, 300);
    run(2, 2500);
    assert_eq!(
        node.query("SELECT job_id, sum(length_s) > 2.5 FROM job_samples GROUP BY 1"),
        json!([["2", 1]]),
        "age counts from a job's end"
    );

    let fill = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) \
        INSERT INTO samples (end_ms, gpu_id, length_ms, measured_ms) SELECT (SELECT min(start_ms) FROM runs) - i, 1, 1, 1 FROM n";
    rusqlite::Connection::open(node.database()).unwrap().execute_batch(fill).unwrap();
    node.configure("samples_age = \"7d\"\ndb_size_max = \"1MiB\"");
    run(3, 0);
    assert_eq!(
        node.query("SELECT (SELECT count(*) FROM jobs), (SELECT count(*) FROM job_samples WHERE job_id = '3')"),
        json!([[3, 1]])
    );
    let bytes: u64 = ["gpueff.db", "gpueff.db-wal"]
        .iter()
        .map(|file| node.path("state/n1").join(file).metadata().map_or(0, |file| file.len()))
        .sum();
    assert!(bytes < 2 << 20, "{bytes}");
}

#[test]
fn the_log_is_bounded() {
    let node = Node::new();
    std::fs::create_dir_all(node.path("state/n1")).unwrap();
    std::fs::write(node.path("state/n1/gpueff.log"), vec![b'x'; 2 << 20]).unwrap();
    assert_says(&node.gpueff("prolog").exits_0_within(2), "SLURM_JOB_ID is not set");
    assert_eq!(
        (node.log().lines().count(), names_in(node.path("state/n1"))),
        (1, vec!["gpueff.log".into(), "gpueff.log.old".into()])
    );
}
