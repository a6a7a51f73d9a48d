//! What we hand to Prometheus, Grafana, Jobstats' readers and mail programs.

use crate::cluster_db::write_all;
use crate::support::node::{FOUR_CARDS, Node};
use crate::support::records::{MINUTE_MS, Plan, busy, changed, rendered};
use crate::support::*;
use base64::Engine;
use gpueff::report::{Format, Style};
use serde_json::{Value, json};
use std::process::Command;

fn textfile_of_a_running_job(node: &Node) -> String {
    node.configure("interval = \"200ms\"\nprometheus_file = \"@/gpueff.prom\"\nprometheus_job_labels = true");
    let jobs = [1, 2].map(|id| {
        node.job(id, "1").with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50").with("SLURM_JOB_ACCOUNT", "a\"b\\\nc")
    });
    jobs.iter().for_each(|job| node.start(job));
    let _load = node.work(&jobs[0], "GPU-1", "util=40 mib=1");
    let mut text = String::new();
    eventually("the load shows", || {
        text = std::fs::read_to_string(node.path("gpueff.prom")).unwrap_or_default();
        text.lines().any(|line| line.starts_with("gpueff_job_gpu_utilization_ratio") && line.ends_with(" 0.8"))
    });
    jobs.iter().for_each(|job| drop(node.finish(job)));
    text
}

#[test]
fn the_textfile_has_gpus_jobs_heartbeat_and_backlog() {
    let node = Node::new();
    let text = textfile_of_a_running_job(&node);
    let (gpu, user) = (r#"gpu="1",uuid="GPU-1",model="NVIDIA H100""#, Node::user_name());
    for line in [
        format!("gpueff_gpu_utilization_ratio{{{gpu}}} 0.4"),
        "gpueff_running_jobs 2".into(),
        "gpueff_delivery_backlog 0".into(),
        format!(r#"gpueff_job_gpu_utilization_ratio{{{gpu},job_id="1",user="{user}",account="a\"b\\?c"}} 0.8"#),
    ] {
        assert_eq!(text.lines().filter(|&written| written == line).count(), 1, "{line} in {text}");
    }
    node.await_no_sampler();
    let after = read(node.path("gpueff.prom"));
    assert!(
        after.contains("gpueff_running_jobs 0\n")
            && after.contains("gpueff_delivery_backlog 0\n")
            && !after.contains("GPU-1"),
        "{after}"
    );
    assert_eq!(mode_of(node.path("gpueff.prom")), 0o644);

    let dashboard = read(in_repository("packaging/grafana-dashboard.json"));
    let metrics: Vec<&str> = dashboard
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("gpueff_"))
        .collect();
    assert!(metrics.len() > 5 && metrics.iter().all(|metric| text.contains(&format!("\n{metric}"))), "{metrics:?}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_textfile_and_the_dashboards_queries() {
    let node = Node::new();
    std::fs::write(node.path("metrics"), textfile_of_a_running_job(&node)).unwrap();
    Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(node.path("metrics")).unwrap())
        .succeeds();
    let dashboard: Value = serde_json::from_str(&read(in_repository("packaging/grafana-dashboard.json"))).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = targets
        .enumerate()
        .map(|(number, target)| json!({"record": format!("panel{number}"), "expr": target["expr"]}))
        .collect();
    std::fs::write(node.path("rules.yml"), json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string())
        .unwrap();
    assert_says(&Command::new("promtool").args(["check", "rules"]).arg(node.path("rules.yml")).succeeds(), "SUCCESS");
}

#[test]
fn js1_leaves_out_what_was_not_measured() {
    let record =
        changed(Plan::new(10, 1, 2).node_records(|gpu, _| (gpu == 1).then(|| busy(62.5))).remove(0), |record| {
            let node = &mut record.nodes[0];
            (node.cpus_used, node.memory_peak_mib, node.memory_limit_mib) = (Some(2.0), Some(1.0), Some(4.0));
        });
    let line = rendered(&record, Format::Js1, Style::default());
    let packed = base64::engine::general_purpose::STANDARD.decode(line.trim().strip_prefix("JS1:").unwrap()).unwrap();
    let expected = json!({"gpus": 2, "total_time": 600, "nodes": {"gpu001": {
        "gpu_utilization": {"1": 62.5}, "gpu_used_memory": {"1": 30_000u64 << 20}, "gpu_total_memory": {"1": 81_559u64 << 20},
        "cpus": 8, "total_time": 1200.0, "used_memory": 1 << 20, "total_memory": 4 << 20,
    }}});
    assert_eq!(serde_json::from_reader::<_, Value>(flate2::read::GzDecoder::new(&packed[..])).unwrap(), expected);
    assert_eq!(
        [line.trim(), "JS1:H4sIAAAAAAACA6uuBQBDv6ajAgAAAA==", "keep"].map(gpueff::report::js1::is_ours),
        [true, false, false]
    );
}

#[test]
fn the_mail_waits_for_the_spooled_record_and_other_mail_passes_unchanged() {
    let node = Node::with(FOUR_CARDS, "spool_dir = \"@/spool\"\nmail_program = \"@/mailer\"\nmail_wait = \"3s\"");
    write_script(&node.path("mailer"), "#!/bin/sh\nprintf '[%s]' \"$@\"; /bin/cat");
    let mail = |kind: &str, uid: &str| {
        let mut command = node.gpueff("mail -- -s");
        command
            .args(["a subject", "--help"])
            .env("SLURM_JOB_ID", "100")
            .env("SLURM_JOB_UID", uid)
            .env("SLURM_JOB_MAIL_TYPE", kind);
        command
    };
    let name = format!("{} ~!touch gotcha", "x".repeat(40)).repeat(2);
    let record = changed(
        Plan { start_ms: now_ms() - 10 * MINUTE_MS, ..Plan::new(10, 1, 1) }.record(|_, _| busy(90.0)),
        |record| record.job.account = Some(name),
    );
    let waiting = mail("Ended", "4242").stdout(std::process::Stdio::piped()).spawn().unwrap();
    sleep_ms(500);
    write_all(&node.path("spool"), &[record]);
    std::fs::rename(node.path("spool/0.final.json"), node.path("spool/test.100.0.gpu001.1.final.json")).unwrap();
    let sent = String::from_utf8(waiting.wait_with_output().unwrap().stdout).unwrap();
    assert!(sent.starts_with("[-s][a subject][--help]Job 100") && sent.is_ascii() && !sent.contains("\n~"), "{sent}");
    assert_eq!(mail("Ended", "4343").succeeds(), "[-s][a subject][--help]", "another user's job with this id");
    let body = std::fs::File::open(node.path("scenario")).unwrap();
    assert_eq!(mail("Began", "4242").stdin(body).succeeds(), format!("[-s][a subject][--help]{FOUR_CARDS}\n"));
}
