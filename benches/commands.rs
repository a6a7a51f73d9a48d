//! What users type, at its usual size and at ten times that.

use crate::history::{in_folder, varied_jobs};
use crate::measure::{show, show_command, time_and_memory};
use crate::support::node::Node;
use crate::support::records::{Plan, busy};
use crate::support::*;
use gpueff::model::run::ArrayTask;
use std::process::Command;

fn show_cost(what: &str, command: &mut Command) {
    let (seconds, mib) = (0..3).map(|_| time_and_memory(command)).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    show(what, format!("{:.0} ms, {mib:.0} MiB (best of 3)", seconds * 1e3));
}

pub fn run() {
    show_command("demo", 11, bare().arg("demo"));
    let node = Node::new();
    show_command(
        "run, around an empty program on 4 fake GPUs",
        21,
        node.gpueff("run --output - -- /bin/true").env("CUDA_VISIBLE_DEVICES", "0,1,2,3"),
    );
    for count in [2000, 20_000] {
        let node = in_folder(varied_jobs(count));
        for words in ["report 1000", "report 1000 -f html", "report", "jobs", "usage"] {
            show_command(
                &format!("{words}, among a user's {count} records"),
                11,
                node.elsewhere(words).stderr(std::process::Stdio::null()),
            );
        }
    }
    for nodes in [102, 1024] {
        let node = in_folder(
            Plan::new(170, nodes, 8)
                .node_records(|gpu, minute| Some(busy(((i64::from(gpu) * 31 + minute * minute) % 100) as f32))),
        );
        for words in ["report", "report -f html", "report --verbose", "export"] {
            show_cost(&format!("{words}, of {nodes} nodes with 8 GPUs each"), &mut node.elsewhere(words));
        }
    }
    for tasks in [1000, 10_000] {
        let node = in_folder(varied_jobs(tasks).zip(0..).map(|(mut record, task_id)| {
            record.job.array = Some(ArrayTask { job_id: 1, task_id });
            record
        }));
        show_cost(&format!("report, of an array of {tasks} tasks"), &mut node.elsewhere("report 1"));
    }
    for nodes in [500, 5000] {
        let node = with_canned_slurm(nodes);
        show_cost(
            &format!("gpus, of {nodes} nodes with 4 jobs each, Slurm's answers canned"),
            &mut node.gpueff("gpus"),
        );
    }
}

fn with_canned_slurm(nodes: u32) -> Node {
    let (node, entry) = (Node::new(), read(in_repository("tests/fixtures/slurm/24.11/scontrol-show-job.txt")));
    let jobs = || (0..nodes * 4).map(|number| (number + 1, number / 4, number % 4));
    let shown = |(id, host, gpu)| {
        entry
            .replace("JobId=1 ", &format!("JobId={id} "))
            .replace("Nodes=n1", &format!("Nodes=n{host}"))
            .replace("IDX:0-1", &format!("IDX:{gpu}"))
    };
    let answers: [(&str, String); 3] = [
        ("sinfo", (0..nodes).map(|host| format!("n{host}|mixed|gpu:h100:8|gpu:h100:4(IDX:0-3)\n")).collect()),
        ("squeue", jobs().map(|(id, host, _)| format!("{id}|{id}|alice|RUNNING|1|1798891279|n{host}\n")).collect()),
        ("scontrol", jobs().map(shown).collect()),
    ];
    for (program, answer) in answers {
        std::fs::write(node.path(program), answer).unwrap();
        write_script(
            &node.path(&format!("bin/{program}")),
            &format!("#!/bin/sh\nexec /bin/cat {}", node.path(program).display()),
        );
    }
    node
}
