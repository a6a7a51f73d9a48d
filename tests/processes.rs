//! Whose process is whose, and a job's cgroups, in a made-up `/proc` and `/sys`.

use crate::support::node::Node;
use crate::support::*;
use gpueff::model::process::Evidence;
use gpueff::model::run::{ArrayTask, Launch};
use gpueff::os::procfs::Procfs;
use gpueff::recorder::identify::{Identify, OnNode};
use gpueff::slurm::{cgroup, tasks};
use serde_json::json;
use tempfile::TempDir;

struct Root(TempDir);

impl Root {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn procfs(&self) -> Procfs {
        Procfs::under(self.0.path())
    }

    fn write(&self, path: &str, content: &str) {
        let path = self.0.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    fn process(&self, pid: u32, parent: u32, uid: u32, title: &str, files: &[(&str, &str)]) {
        let name = title.split(':').next().unwrap();
        self.write(&format!("proc/{pid}/stat"), &format!("{pid} ({name}) S {parent} {} 77 4096", "0 ".repeat(17)));
        self.write(&format!("proc/{pid}/status"), &format!("Name:\t{name}\nUid:\t{uid}\t{uid}\n"));
        self.write(&format!("proc/{pid}/cmdline"), &format!("{title}\0--token=secret\0"));
        files.iter().for_each(|(file, content)| self.write(&format!("proc/{pid}/{file}"), content));
    }
}

fn job_7() -> Launch {
    Launch { job_id: "7".into(), sluid: Some("s0PNMBB4Q74200".into()), uid: 4242, ..Launch::default() }
}

#[test]
fn a_process_is_placed_by_its_cgroup_then_its_slurmstepd_then_its_environment() {
    let root = Root::new();
    root.process(10, 1, 0, "slurmstepd: [7.3]", &[]);
    root.process(11, 10, 4242, "a (b) c", &[]);
    root.process(12, 1, 4343, "slurmstepd: [7.0]", &[]);
    let by_cgroup = |step| Some((Evidence::Cgroup, Some(step)));
    let cases = [
        (1, 4242, ("cgroup", "5:freezer:/slurm_n1/uid_4242/job_7/step_batch\n"), by_cgroup("batch")),
        (1, 4242, ("cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n"), by_cgroup("0")),
        (
            1,
            0,
            ("cgroup", "0::/hpc.slice/n1_slurmstepd.scope/s0PNMBB4Q74200/step_extern/user/task_special\n"),
            by_cgroup("extern"),
        ),
        (10, 4242, ("cgroup", "0::/system.slice/slurmstepd.scope/job_70/step_0/user\n"), None),
        (1, 4343, ("cgroup", "0::/user.slice/user@4343.service/slurmstepd.scope/job_7/step_0\n"), None),
        (11, 4242, ("environ", "SLURM_JOB_ID=8\0"), Some((Evidence::Slurmstepd, Some("3")))),
        (12, 4343, ("environ", ""), None),
        (1, 4242, ("environ", "SLURM_JOB_ID=7\0SLURM_STEP_ID=2\0"), Some((Evidence::Environment, Some("2")))),
        (1, 4343, ("environ", "SLURM_JOB_ID=7\0"), None),
    ];
    let identify = OnNode { procfs: root.procfs(), command: None };
    for (pid, (parent, uid, file, expected)) in (100..).zip(cases) {
        root.process(pid, parent, uid, "python", &[file]);
        let process = identify.describe(pid);
        assert_eq!(job_7().owns(&process), Some(expected.is_some()), "{file:?}");
        assert_eq!(expected.and(process.claim.as_ref()).map(|claim| (claim.by, claim.step.as_deref())), expected);
        assert!(!serde_json::to_string(&process).unwrap().contains("secret"));
    }
    assert_eq!(
        job_7().owns(&identify.describe(999)),
        None,
        "a process that /proc does not show is of unknown ownership"
    );
}

#[test]
fn array_variables_are_believed_only_with_a_second_witness() {
    let root = Root::new();
    for (pid, output, expected) in
        [(1, "/w/slurm-5_2.out", Some(ArrayTask { job_id: 5, task_id: 2 })), (2, "/w/slurm-7.out", None)]
    {
        root.process(
            pid,
            0,
            4242,
            "bash",
            &[
                ("environ", "SLURM_JOB_ID=7\0SLURM_JOB_NAME=n\0SLURM_ARRAY_JOB_ID=5\0SLURM_ARRAY_TASK_ID=2\0"),
                ("fd/0", ""),
            ],
        );
        std::os::unix::fs::symlink(output, root.0.path().join(format!("proc/{pid}/fd/1"))).unwrap();
        let facts = tasks::facts(&root.procfs(), pid, true, &job_7()).unwrap();
        assert_eq!(
            (facts.array, facts.is_complete(&job_7()), facts.output),
            (expected, expected.is_some(), Some(output.into()))
        );
    }
}

#[test]
fn cpu_and_memory_come_from_either_version_of_cgroups() {
    let root = Root::new();
    root.write("proc/2/cgroup", "0::/s/slurmstepd.scope/job_7/step_0/user/task_0\n");
    for (file, content) in [
        ("cpu.stat", "usage_usec 2500000\n"),
        ("memory.stat", "anon_thp 1\nanon 1073741824\nfile 9\n"),
        ("memory.max", "4294967296\n"),
        ("cpuset.cpus.effective", "4-5\n"),
    ] {
        root.write(&format!("sys/fs/cgroup/s/slurmstepd.scope/job_7/{file}"), content);
    }
    root.write(
        "proc/1/cgroup",
        &["cpu,cpuacct", "memory", "cpuset"].map(|name| format!("3:{name}:/slurm/uid_1/job_7/step_0\n")).concat(),
    );
    for (controller, file, content) in [
        ("cpu,cpuacct", "cpuacct.usage", "2500000000\n"),
        ("memory", "memory.stat", "rss 1\ntotal_rss 1073741824\n"),
        ("memory", "memory.limit_in_bytes", "9223372036854771712\n"),
        ("cpuset", "cpuset.cpus", "4,5\n"),
    ] {
        root.write(&format!("sys/fs/cgroup/{controller}/slurm/uid_1/job_7/{file}"), content);
    }
    for (pid, limit_mib) in [(2, Some(4096.0)), (1, None)] {
        let usage = cgroup::usage(&root.procfs(), &cgroup::placements(&root.procfs(), pid), &mut None);
        assert_eq!(
            (usage.cpu_s, usage.memory_peak_mib, usage.memory_limit_mib, usage.cpu_set),
            (Some(2.5), Some(1024.0), limit_mib, vec![4, 5])
        );
    }
}

#[test]
fn host_memory_counts_shared_memory_and_peaks_between_readings_but_no_cache() {
    let v2 = ("0::", "", ["memory.peak", "memory.current"], ["anon", "shmem"]);
    let v1 =
        ("3:memory:", "memory", ["memory.max_usage_in_bytes", "memory.usage_in_bytes"], ["total_rss", "total_shmem"]);
    for (hierarchy, mount, [peak_file, charged_file], [own_key, shared_key]) in [v2, v1] {
        let root = Root::new();
        root.write("proc/1/cgroup", &format!("{hierarchy}/slurm/job_7/step_0\n"));
        let (procfs, mut mark) = (root.procfs(), None);
        let mut peak_mib = |[own, shared, cache, peak]: [u64; 4]| {
            let write = |file, text: String| root.write(&format!("sys/fs/cgroup/{mount}/slurm/job_7/{file}"), &text);
            write("memory.stat", format!("{own_key} {}\n{shared_key} {}\n", own << 20, shared << 20));
            write(charged_file, ((own + shared + cache) << 20).to_string());
            write(peak_file, (peak << 20).to_string());
            cgroup::usage(&procfs, &cgroup::placements(&procfs, 1), &mut mark).memory_peak_mib.unwrap()
        };
        assert_eq!(peak_mib([100, 20, 0, 500]), 120.0, "what made an old peak is unknown");
        assert_eq!(peak_mib([100, 20, 1000, 1120]), 120.0, "files were read");
        assert_eq!(peak_mib([100, 20, 1000, 4000]), 3000.0, "a spike came and went");
        assert_eq!(peak_mib([100, 20, 5000, 5120]), 120.0, "more files were read");
        assert_eq!(peak_mib([100, 20, 0, 5130]), 130.0, "the files were removed");
        assert_eq!(peak_mib([100, 20, 0, 5130]), 120.0);
    }
}

#[test]
fn a_hook_that_runs_in_the_job_leaves_each_of_its_cgroups() {
    let root = Root::new();
    root.write("proc/5/cgroup", "4:devices:/slurm/uid_1/job_7/step_extern\n3:pids:/system.slice/slurmd.service\n0::/s/slurmstepd.scope/job_7/step_extern/user\n");
    root.write("proc/6/cgroup", "0::/system.slice/slurmd.service\n");
    assert!(cgroup::leave_job(&root.procfs(), 5).unwrap_err().to_string().contains("run the sampler as a service"));
    let members =
        ["devices/cgroup.procs", "pids/cgroup.procs", "cgroup.procs"].map(|file| format!("sys/fs/cgroup/{file}"));
    members.iter().for_each(|file| root.write(file, ""));
    assert_eq!([6, 5].map(|pid| cgroup::leave_job(&root.procfs(), pid).unwrap()), [false, true]);
    assert_eq!(members.map(|file| read(root.0.path().join(file))), ["5", "", "5"]);
}

#[test]
fn steps_on_the_fake_driver_keep_their_gpus_times_and_peaks() {
    let node = Node::with(node::FOUR_CARDS, "interval = \"200ms\"");
    let job = node.job(1, "0,1");
    node.start(&job);
    let step = |step: u32, load| {
        node.process(&[("SLURM_JOB_ID", "1".into()), ("SLURM_STEP_ID", step.to_string())], "GPU-0", load)
    };
    let first = [step(0, "util=30 mib=1000"), step(0, "util=30 mib=500")];
    sleep_ms(700);
    first[0].change("util=30 mib=3000");
    sleep_ms(700);
    drop(first);
    let second = step(1, "util=90 mib=200");
    sleep_ms(900);
    drop(second);
    let gpu = &node.finish(&job)["gpus"][0];
    assert_eq!(
        (each(&gpu["steps"], "step"), each(&gpu["steps"], "peak_memory_mib"), &gpu["process_count"]),
        (json!(["0", "1"]), json!([3500.0, 200.0]), &json!(3))
    );
    assert_near(gpu["processes"][2]["util_pct"].clone(), 85.0, 15.0);
    assert_says(&read(node.path("work/gpueff-1.txt")), "The steps ran one after another");
}

#[test]
#[ignore = "needs root"]
fn a_reused_pid_is_another_process() {
    require_root();
    let node = Node::with(node::FOUR_CARDS, "interval = \"200ms\"");
    // In a PID namespace of its own, the next pid can be chosen.
    let script = r#"
        "$0" prolog; /bin/sleep 0.5
        start() { echo 499 >/proc/sys/kernel/ns_last_pid; /usr/bin/env -i $1 /bin/sleep 9 & [ $! = 500 ] || exit 1; }
        start SLURM_JOB_ID=1; echo "0 GPU-0 load pid=500 util=90 mib=100" >>"$FAKE_NVML"; /bin/sleep 1
        for process in /proc/[0-9]*; do case $(/bin/cat $process/comm) in gpueff) ours="$ours ${process#/proc/}" ;; esac; done 2>/dev/null
        kill -STOP $ours; kill 500; wait 500; start ""; /bin/sleep 0.1; kill -CONT $ours; /bin/sleep 1
        "$0" epilog"#;
    let mut namespace = node.hook_through("/usr/bin/unshare", &node.job(1, "0"));
    namespace.args(["--pid", "--fork", "--mount-proc", "/bin/sh", "-c", script, PROGRAM]).succeeds();
    let processes = &node.record(1)["gpus"][0]["processes"];
    assert_eq!((each(processes, "pid"), each(processes, "own")), (json!([500, 500]), json!([true, false])));
}

#[test]
fn a_task_of_another_node_cluster_or_user_on_this_host_is_not_the_jobs() {
    let (root, launch) = (Root::new(), Launch { node: "n1".into(), cluster: Some("a".into()), ..job_7() });
    root.process(10, 1, 0, "slurmstepd: [7.batch]", &[]);
    let cases = [
        (4242, "SLURMD_NODENAME=n1\0SLURM_CLUSTER_NAME=a"),
        (4242, "SLURMD_NODENAME=n2"),
        (4242, "SLURM_CLUSTER_NAME=b"),
        (4343, ""),
    ];
    (11..).zip(cases).for_each(|(pid, (uid, variables))| root.process(pid, 10, uid, "bash", &[("environ", variables)]));
    let all = tasks::all(&root.procfs());
    let own: Vec<u32> =
        all.iter().filter(|task| tasks::is_of(&root.procfs(), task, &launch)).map(|(pid, _)| *pid).collect();
    assert_eq!((all.len(), own), (4, vec![11]));
}
