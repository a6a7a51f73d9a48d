//! `gpueff run`, on the fake driver.

use crate::support::node::{FOUR_CARDS, Node, signal};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

fn run(node: &Node, options: &str, script: &str) -> Command {
    let mut command = node.gpueff(&format!("run {options} -- /bin/sh -c"));
    command.arg(script).env("PATH", "/usr/bin:/bin");
    command
}

fn load(gpu: &str, seconds: f64) -> String {
    format!(
        r#"say() {{ echo "$(date +%s%3N) {gpu} $1 pid=$$ util=80 mib=3000" >>"$FAKE_NVML"; }}; say load; sleep {seconds}; say end"#
    )
}

#[test]
fn it_reports_on_the_gpus_that_the_command_can_see() {
    let node = Node::new();
    let record = run(&node, "-o - -f json", &format!("{}; sleep 0.3", load("GPU-2", 2.0)))
        .env("CUDA_VISIBLE_DEVICES", "2,GPU-3")
        .json();
    assert_eq!(
        (each(&record["gpus"], "uuid"), &record["job"]["kind"], &record["job"]["exit_code"]),
        (json!(["GPU-2", "GPU-3"]), &json!("command"), &json!(0))
    );
    assert_near(record["gpus"][0]["activity"]["busy_s"].clone(), 1.6, 0.1);
    assert_eq!((&record["gpus"][0]["processes"][0]["own"], codes(&record)), (&json!(true), vec!["gpu_unused"]));
    assert_eq!(node.record(record["job"]["id"].as_str().unwrap()), record, "it is kept for `report`");
    assert!(!node.path("state").exists() && node.processes("").is_empty());

    let visible = |list: Option<&str>| {
        let mut command = run(&node, "-o - -f json", "true");
        each(&command.envs(list.map(|list| ("CUDA_VISIBLE_DEVICES", list))).json()["gpus"], "index")
    };
    assert_eq!(
        [visible(None), visible(Some("1,9,2")), visible(Some("3, 0"))],
        [json!([0, 1, 2, 3]), json!([1]), json!([0, 3])]
    );
}

#[test]
fn the_command_keeps_its_streams_and_its_exit_status() {
    let node = Node::new();
    let mut child = run(&node, "", "cat; echo said >&2; exit 42")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"through\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(42), &b"through\n"[..]));
    assert_says(&String::from_utf8(output.stderr).unwrap(), "said Command \"sh\"");
    assert_eq!(run(&node, "", "kill -SEGV $$").finished().status.signal(), Some(Signal::SIGSEGV as i32));

    // The masks' higher bits are the C library's own signals.
    let probe = "grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -c1-7,18-; ls /proc/self/fd";
    assert_eq!(run(&node, "", probe).succeeds(), Command::new("/bin/sh").args(["-c", probe]).succeeds());
}

#[test]
fn signals_reach_the_command_and_the_report_still_comes() {
    let node = Node::new();
    for (sent, script, code) in [(Signal::SIGUSR1, "trap 'exit 7' USR1;", Some(7)), (Signal::SIGTERM, "", None)] {
        let mut child = Owned(
            run(&node, "--output r.json", &format!("{script} touch {sent}; while :; do sleep 0.1; done"))
                .spawn()
                .unwrap(),
        );
        eventually("it has started", || node.path("work").join(sent.as_str()).exists());
        signal(child.0.id(), sent);
        let status = child.0.wait().unwrap();
        assert_eq!((status.code(), status.signal()), (code, code.is_none().then_some(sent as i32)));
        assert_eq!(serde_json::from_str::<Value>(&read(node.path("work/r.json"))).unwrap()["job"]["state"], "failed");
    }
}

#[test]
fn what_cannot_work_is_refused_before_the_command_runs() {
    let node = Node::new();
    assert_says(
        &run(&node, "", "touch ran").env("CUDA_VISIBLE_DEVICES", "").fails(),
        "leaves no GPU visible; unset it",
    );
    assert_says(&run(&node, "", "touch ran").env("CUDA_VISIBLE_DEVICES", "GPU-9").fails(), "names no GPU here");
    assert_says(&run(&node, "--output gone/r.txt", "touch ran").fails(), "choose another --output");
    assert_eq!(node.gpueff("run -- nonesuch").finished().status.code(), Some(127));
    node.tell("driver set loaded=0");
    assert_says(&run(&node, "", "touch ran").fails(), "check that nvidia-smi works");
    node.configure("nvml_library = \"/nonexistent.so\"");
    assert_says(&run(&node, "", "touch ran").fails(), "install the NVIDIA driver, or set nvml_library");
    assert_eq!(run(&node, "", "touch ran").finished().status.code(), Some(125));
    assert!(names_in(node.path("work")).is_empty());
}

#[test]
fn a_driver_that_hangs_meanwhile_does_not_hold_the_command_up() {
    let node = Node::with(FOUR_CARDS, "interval = \"200ms\"");
    let said = run(&node, "", r#"sleep 0.5; echo "0 GPU-0 set hang=1" >>"$FAKE_NVML"; sleep 1"#)
        .env("CUDA_VISIBLE_DEVICES", "0")
        .exits_0_within(8);
    assert_says(&said, "measured for only");
}

#[test]
fn a_process_that_leaves_the_tree_is_still_the_commands() {
    let node = Node::new();
    let script = format!("(setsid sh -c '{}' &); sleep 1.6", load("GPU-0", 1.3));
    assert_eq!(each(&run(&node, "-o - -f json", &script).json()["gpus"][0]["processes"], "own"), json!([true]));
}

#[test]
fn a_run_inside_a_recorded_job_is_not_counted_twice() {
    let node = Node::new();
    node.start(&node.job(1, "0"));
    ["1", "2"].into_iter().for_each(|job| drop(run(&node, "", "true").env("SLURM_JOB_ID", job).succeeds()));
    node.finish(&node.job(1, "0"));
    assert_eq!(node.elsewhere("usage -f json").json()[0]["jobs"], 2);
}
