//! Which GPUs a job is recorded on: UUIDs, MIG, shared cards and trespass, on the fake driver.

use crate::support::node::{FOUR_CARDS, Job, Node, signal};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const UNLIKE_CARDS: &str = "0 GPU-0 card name=T4 minor=0\n0 GPU-1 card name=H100 minor=1";
const WITH_MIG: &str = "0 GPU-0 card name=H100\n0 GPU-1 card name=H100 minor=1\n\
    0 MIG-a mig card=GPU-1 gi=1 slices=3 mib=40000 name=H100_MIG_3g.40gb\n0 MIG-b mig card=GPU-1 gi=2 slices=2 mib=20000 name=H100_MIG_2g.20gb";

fn recorded(node: &Node, job: &Job) -> Value {
    node.start(job);
    node.finish(job)
}

#[test]
fn uuids_positions_and_mixed_lists() {
    let node = Node::new();
    let record = recorded(&node, &node.job(1, "0,1").with("CUDA_VISIBLE_DEVICES", "GPU-3,1"));
    assert_eq!(
        (each(&record["gpus"], "uuid"), each(&record["gpus"], "slurm_index")),
        (json!(["GPU-1", "GPU-3"]), json!([1, 0]))
    );
    assert_eq!(each(&record["gpus"], "resolved_by"), json!(["cuda_ordinal", "uuid"]));
    let no_files = recorded(&node, &node.job(2, "2").with("CUDA_VISIBLE_DEVICES", "NoDevFiles"));
    assert_eq!(each(&no_files["gpus"], "uuid"), json!(["GPU-2"]));
}

#[test]
fn an_admin_can_map_gpus_and_record_whole_nodes() {
    let node = Node::with(FOUR_CARDS, "whole_nodes = \"n[1-2]\"\n[gpu_map]\n\"n[1,5]\" = [3, \"GPU-2\"]");
    let mapped = recorded(&node, &node.job(1, "0,1"));
    assert_eq!(
        (each(&mapped["gpus"], "index"), each(&mapped["gpus"], "resolved_by")),
        (json!([2, 3]), json!(["site_map", "site_map"]))
    );
    assert_eq!(each(&recorded(&node, &node.job(2, ""))["gpus"], "index"), json!([0, 1, 2, 3]));
}

#[test]
fn an_unknown_gpu_is_said_to_be_unknown_until_a_process_shows_it() {
    let node = Node::with(UNLIKE_CARDS, "");
    let unknown = recorded(&node, &node.job(1, "0"));
    assert_eq!(
        (&unknown["gpus"][0]["uuid"], &unknown["gpus"][0]["util_pct"]["mean"], codes(&unknown)),
        (&json!(null), &json!(null), vec!["incomplete_data"])
    );
    assert_says(message(&unknown, "incomplete_data"), "could not be told which GPU");

    let job = node.job(2, "0");
    node.start(&job);
    let _load = node.work(&job, "GPU-1", "util=90 mib=700");
    eventually("it is found", || node.query("SELECT gpu_uuid FROM job_gpus WHERE job_id = '2'") == json!([["GPU-1"]]));
    sleep_ms(500);
    let gpus = &node.finish(&job)["gpus"];
    assert_eq!(
        (each(gpus, "resolved_by"), each(gpus, "allocated"), &gpus[0]["memory_mib"]["peak"]),
        (json!(["process"]), json!([true]), &json!(700.0))
    );
}

#[test]
fn a_mig_instance_is_a_gpu_of_its_own_and_the_card_may_be_repartitioned() {
    let node = Node::with(WITH_MIG, "");
    let (keeper, job) = (
        node.job(1, "0").with("CUDA_VISIBLE_DEVICES", "GPU-0"),
        node.job(2, "1").with("CUDA_VISIBLE_DEVICES", "MIG-a"),
    );
    node.start(&keeper);
    let loads =
        [node.work(&job, "MIG-a", "util=100 sm=60 mib=9000"), node.process(&[], "MIG-b", "util=100 sm=5 mib=15000")];
    node.start(&job);
    sleep_ms(1000);
    let record = node.finish(&job);
    drop(loads);
    let gpu = &record["gpus"][0];
    assert_eq!(
        (&gpu["index"], &gpu["mig_instance"], &gpu["memory_mib"]["peak"], &gpu["memory_mib"]["total"]),
        (&json!(1), &json!(0), &json!(9000.0), &json!(40000.0))
    );
    assert_eq!(
        (&gpu["util_pct"]["mean"], &gpu["energy_j"], &gpu["metrics"]["sm_active_pct"]["mean"]),
        (&json!(null), &json!(null), &json!(60.0))
    );
    assert_near(
        record["summary"]["gpu_hours"].as_f64().unwrap() * 3600.0 / record["job"]["elapsed_s"].as_f64().unwrap(),
        3.0 / 7.0,
        0.001,
    );
    assert_eq!((&record["summary"]["unmeasured_gpu_hours"], codes(&record)), (&record["summary"]["gpu_hours"], vec![]));
    assert_says(&read(node.path("work/gpueff-2.txt")), "utilization could not be measured");

    for line in ["MIG-a set gone=1", "MIG-b set gone=1", "MIG-c mig card=GPU-1 gi=7 slices=1 mib=10000"] {
        node.tell(line);
    }
    let after = recorded(&node, &node.job(3, "1").with("CUDA_VISIBLE_DEVICES", "MIG-c"));
    assert_eq!((&after["gpus"][0]["memory_mib"]["total"], codes(&after)), (&json!(10000.0), vec!["gpu_unused"]));
    assert_eq!(node.finish(&keeper)["gpus"][0]["coverage_pct"], 100.0);
}

#[test]
fn tenants_of_a_card_get_their_own_memory_and_their_share_of_work_and_energy() {
    let node = Node::new();
    let tenant = |id, pct: &str| node.job(id, "0").with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", pct);
    let (light, heavy, idle) = (tenant(1, "30"), tenant(2, "60"), tenant(3, "10"));
    let _loads =
        [node.work(&light, "GPU-0", "util=20 mib=1000 kind=mps"), node.work(&heavy, "GPU-0", "util=60 mib=5000")];
    sleep_ms(450);
    [&light, &heavy, &idle].iter().for_each(|job| node.start(job));
    sleep_ms(1500);
    for (job, share, util_pct, peak_mib) in
        [(&light, 0.3, 20.0, 1000.0), (&idle, 0.1, 0.0, 0.0), (&heavy, 0.6, 60.0, 5000.0)]
    {
        let record = node.finish(job);
        let gpu = &record["gpus"][0];
        assert_eq!(
            (&gpu["share"], &gpu["memory_mib"]["peak"], &gpu["card"]["memory_mib"]["peak"]),
            (&json!(share), &json!(peak_mib), &json!(6000.0))
        );
        assert_near(gpu["util_pct"]["mean"].clone(), util_pct, 1.0);
        assert_near(gpu["card"]["util_pct"]["mean"].clone(), 80.0, 0.1);
        // Of the card's 470 W: by work for the 80% that it works, and by share for the rest.
        assert_near(gpu["metrics"]["power_w"]["mean"].clone(), 4.7 * (util_pct + 20.0 * share), 6.0);
        assert_eq!(
            (&gpu["metrics"]["sm_active_pct"]["mean"], codes(&record)),
            (&json!(null), if util_pct > 0.0 { vec![] } else { vec!["gpu_unused"] })
        );
        assert_eq!(gpu["processes"].as_array().unwrap().len(), usize::from(util_pct > 0.0));
    }
    assert_says(&read(node.path("work/gpueff-1.txt")), "The whole card, with all its jobs: 80% busy");
    assert_eq!(
        node.query("SELECT count(*) = count(DISTINCT end_ms) FROM samples WHERE length_ms > 1000"),
        json!([[1]]),
        "stored once"
    );
}

#[test]
fn trespass_shows_in_both_reports_and_only_the_admin_learns_whose() {
    let node = Node::new();
    let (intruder, holder) = (node.job(1, "0"), node.job(2, "1"));
    node.start(&intruder);
    node.start(&holder);
    let loads = [("GPU-0", &intruder), ("GPU-1", &intruder), ("GPU-3", &intruder), ("GPU-1", &holder)]
        .map(|(gpu, job)| node.work(job, gpu, "util=45 mib=800"));
    eventually("both are noticed", || node.query("SELECT count(*) FROM job_gpus WHERE NOT allocated") == json!([[2]]));
    sleep_ms(1000);
    let record = node.finish(&intruder);
    assert_eq!(
        (each(&record["gpus"], "index"), each(&record["gpus"], "allocated")),
        (json!([0, 1, 3]), json!([true, false, false]))
    );
    assert_eq!(
        (&record["summary"]["gpus"], &record["gpus"][1]["memory_mib"]["peak"], codes(&record)),
        (&json!(1), &json!(800.0), vec!["unallocated_gpu"])
    );
    assert_eq!(
        each(&record["gpus"][1]["processes"], "own"),
        json!([true]),
        "the holder's processes are none of the intruder's business"
    );

    let record = node.finish(&holder);
    let stranger =
        record["gpus"][0]["processes"].as_array().unwrap().iter().find(|process| process["own"] == false).unwrap();
    assert_eq!(
        (codes(&record), [&stranger["name"], &stranger["uid"], &stranger["job_id"]]),
        (vec!["foreign_process"], [&json!(null); 3])
    );
    assert_eq!(
        node.query("SELECT job_id, process_job_id, pid FROM job_processes WHERE NOT own"),
        json!([["2", "1", loads[1].pid()]])
    );
    assert_says(&node.gpueff(&format!("report 2 --db {}", node.database().display())).succeeds(), "(job 1, uid");
}

#[test]
fn display_servers_and_mps_servers_are_not_strangers() {
    let node = Node::new();
    let job = node.job(1, "0");
    let servers = ["Xorg", "nvidia-cuda-mps-server"].map(|name| {
        std::os::unix::fs::symlink("/bin/sleep", node.path(name)).unwrap();
        let server = Owned(std::process::Command::new(node.path(name)).arg("60").env_clear().spawn().unwrap());
        node.tell(&format!(
            "GPU-0 load pid={} mib=30 kind={}",
            server.0.id(),
            if name == "Xorg" { "graphics" } else { "" }
        ));
        server
    });
    let _load = node.work(&job, "GPU-0", "util=90 mib=700 kind=mps");
    sleep_ms(450);
    node.start(&job);
    sleep_ms(500);
    let record = node.finish(&job);
    drop(servers);
    assert_eq!(
        (each(&record["gpus"][0]["processes"], "service"), codes(&record)),
        (json!([false, true, true]), vec![])
    );
    assert_eq!(each(&record["gpus"][0]["processes"], "kind"), json!(["compute", "compute", "graphics"]));
}

#[test]
fn a_process_that_left_with_its_job_is_no_stranger_to_the_next_but_one_that_stayed_is() {
    for (pct, stays, strangers) in [("", false, 0), ("50", false, 0), ("", true, 1)] {
        let node = Node::new();
        let [earlier, later] = [1, 2].map(|id| node.job(id, "0").with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", pct));
        let load = node.work(&earlier, "GPU-0", "util=20 mib=1000");
        node.start(&earlier);
        if !pct.is_empty() {
            node.start(&later);
        }
        // The sampler comes late to the first job's end, and only then finds its process gone.
        let sampler = node.processes("");
        sampler.iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
        let _leftover = stays.then_some(load);
        let mut epilog = Owned(node.hook("epilog", &earlier).spawn().unwrap());
        eventually("the job has ended", || node.query("SELECT count(end_ms) FROM runs") == json!([[1]]));
        node.prolog(&later);
        let mut last_epilog = (!pct.is_empty()).then(|| Owned(node.hook("epilog", &later).spawn().unwrap()));
        sleep_ms(200);
        sampler.iter().for_each(|pid| signal(*pid, Signal::SIGCONT));
        assert!(epilog.0.wait().unwrap().success());
        last_epilog.iter_mut().for_each(|epilog| assert!(epilog.0.wait().unwrap().success()));
        sleep_ms(300);
        let gpu = &node.finish(&later)["gpus"][0];
        assert_eq!(gpu["processes"].as_array().unwrap().len(), strangers, "{pct:?} {stays}: {gpu}");
        assert_eq!(gpu["memory_mib"]["peak"].as_f64() >= Some(1000.0), stays, "{pct:?} {stays}: {gpu}");
    }
}
