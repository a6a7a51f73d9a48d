//! Real Slurm, through the shipped hook scripts. The GPUs are the fake's.

use crate::support::cluster::{Cluster, Setup};
use crate::support::*;
use serde_json::json;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

#[test]
#[ignore = "needs root and Slurm"]
fn sbatch_srun_and_salloc_each_leave_a_report() {
    let cluster = Cluster::up(Setup::default());
    cluster.alice("mkdir logs").succeeds();
    let record = cluster.run("-w n1 --gres=gpu:2 -J train -o 'logs/%x-%j.out' --wrap 'gpuload 80 9000 2'");
    assert_eq!(
        (&record["job"]["name"], &record["job"]["user"], &record["job"]["cluster"]),
        (&json!("train"), &json!("alice"), &json!("mini"))
    );
    assert_eq!(each(&record["gpus"], "uuid"), json!(["GPU-n1-0", "GPU-n1-1"]));
    assert_near(record["gpus"][0]["activity"]["busy_s"].clone(), 1.6, 0.15);
    assert_eq!(
        (&record["gpus"][0]["processes"][0]["step"], &record["gpus"][0]["processes"][0]["attributed_by"]),
        (&json!("batch"), &json!("slurmstepd"))
    );
    assert_says(message(&record, "gpu_unused"), "The program used one GPU only");
    let file = cluster.in_home("logs/gpueff-1.txt");
    assert_eq!((file.metadata().unwrap().uid(), mode_of(&file)), (4242, 0o644));
    assert_eq!(read(file), cluster.alice("gpueff report").succeeds());
    assert_says(&cluster.root("SLURMD_NODENAME=n1 gpueff report 1").succeeds(), "Job 1 \"train\" alice");

    // A bare report waits for the job that has just returned.
    let after_srun = cluster.alice("srun --gres=gpu:1 gpuload 50 100 1 && gpueff report -f json").json();
    assert_eq!(
        (&after_srun["job"]["id"], &after_srun["job"]["kind"], &after_srun["gpus"][0]["steps"][0]["step"]),
        (&json!("2"), &json!("interactive"), &json!("0"))
    );
    assert_eq!(
        cluster.alice("salloc -Q --gres=gpu:1 srun gpuload 50 100 1 && gpueff report -f json").json()["job"]["id"],
        "3"
    );
    let no_step = cluster.alice("salloc -Q -J idle --gres=gpu:1 sleep 2 && gpueff report -f json").json();
    assert_eq!((&no_step["job"]["name"], &no_step["gpus"][0]["no_step"]), (&json!("idle"), &json!(true)));
    assert_near(no_step["job"]["elapsed_s"].clone(), 2.7, 1.0);
    assert_says(&cluster.report_file("4"), "No job step ran there");

    cluster.sbatch("--wrap true");
    cluster.settle();
    assert_says(&cluster.alice("gpueff report 5").fails(), "only your own jobs with GPUs have one");
    cluster.await_no_sampler();
    assert_eq!(cluster.log(), "");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_of_two_gpu_types_gets_its_whole_list_by_device_file() {
    let cluster = Cluster::up(Setup {
        options: &["--gres", "gpu:b:2,gpu:a:2"],
        gres_conf: "Name=gpu Type=a File=@DEV@/nvidia[0-1]\nName=gpu Type=b File=@DEV@/nvidia[2-3]",
        // Slurm itself cannot constrain devices here, so only gpueff is told that it does.
        before_program: "[ ! -d @/constrained ] || export SLURM_CONF=@/constrained/slurm.conf",
        ..Setup::default()
    });
    let job = "-w n1 --gres=gpu:a:1,gpu:b:1 --wrap 'sleep 1'";
    let by_ordinal = cluster.run(job);
    assert_eq!(
        (each(&by_ordinal["gpus"], "slurm_index"), each(&by_ordinal["gpus"], "index")),
        (json!([0, 2]), json!([0, 2]))
    );
    assert_eq!(each(&by_ordinal["gpus"], "resolved_by"), json!(["cuda_ordinal", "cuda_ordinal"]));

    let constrain = "cp -r @/slurm/etc @/constrained; cd @/constrained; sed -i s,task/none,task/cgroup, slurm.conf; echo ConstrainDevices=yes >>cgroup.conf";
    cluster.root(constrain).succeeds();
    cluster.await_no_sampler();
    // Position 0 is nvidia2, whose minor number NVML's index 0 has; position 2 is nvidia0, index 2.
    let by_file = cluster.run(job);
    assert_eq!(
        (each(&by_file["gpus"], "index"), each(&by_file["gpus"], "resolved_by")),
        (json!([0, 2]), json!(["device_file", "device_file"]))
    );
    assert_eq!(cluster.log(), "");
}

#[test]
#[ignore = "needs root and Slurm"]
fn with_constrained_devices_gaps_in_the_files_are_followed() {
    let cluster = Cluster::up(Setup {
        options: &["--gres", "gpu:2"],
        gres_conf: "Name=gpu File=@DEV@/nvidia[1,3]",
        before_program: "export SLURM_CONF=@/constrained/slurm.conf",
        ..Setup::default()
    });
    cluster.root("cp -r @/slurm/etc @/constrained; cd @/constrained; sed -i s,task/none,task/cgroup, slurm.conf; echo ConstrainDevices=yes >>cgroup.conf").succeeds();
    let gpu = &cluster.run("-w n2 --gres=gpu:1 --wrap 'sleep 1'")["gpus"][0];
    assert_eq!((&gpu["slurm_index"], &gpu["uuid"]), (&json!(0), &json!("GPU-n2-3")));
    let doctor = String::from_utf8(cluster.root("SLURMD_NODENAME=n2 gpueff doctor").finished().stdout).unwrap();
    assert_says(&doctor, "ok mapping Slurm's 1 is GPU 1, by device file");
}

#[test]
#[ignore = "needs root and Slurm"]
fn shards_count_as_fractions_and_see_only_their_own() {
    let gres_conf = "Name=gpu File=@DEV@/nvidia0\nName=shard Count=4 File=@DEV@/nvidia0";
    let cluster = Cluster::up(Setup { options: &["--gres", "gpu:1,shard:4"], gres_conf, ..Setup::default() });
    let small = cluster.sbatch("-w n1 --gres=shard:1 --wrap 'gpuload 20 1000 4'");
    let large = cluster.sbatch("-w n1 --gres=shard:2 --wrap 'gpuload 40 5000 4'");
    [&small, &large].iter().for_each(|job| cluster.await_state(job, "RUNNING"));
    assert_eq!(each(&cluster.alice("gpueff gpus -N n1 -f json").json(), "state"), json!(["shared", "shared"]));
    cluster.settle();
    for (job, share, peak_mib) in [(small, 0.25, 1000.0), (large, 0.5, 5000.0)] {
        let record = cluster.record(&job);
        let gpu = &record["gpus"][0];
        assert_eq!(
            (&gpu["share"], &gpu["memory_mib"]["peak"], &gpu["card"]["memory_mib"]["peak"]),
            (&json!(share), &json!(peak_mib), &json!(6000.0))
        );
        assert_eq!((gpu["processes"].as_array().unwrap().len(), codes(&record)), (1, vec![]));
    }
    assert_eq!(cluster.run("-w n1 --gres=gpu:1 --wrap 'sleep 1'")["gpus"][0]["share"], 1.0);
}

#[test]
#[ignore = "needs root and Slurm"]
fn steps_show_where_and_when_they_ran() {
    let cluster = Cluster::up(Setup::default());
    let step = "srun -n1 -c1 --exact --gres=gpu:1 gpuload 90 500 2.5";
    let side_by_side = cluster.sbatch(&format!("-w n1 -n2 --gres=gpu:2 --wrap '{step} & {step}; wait'"));
    let in_turn = cluster.sbatch(&format!("-w n2 -n2 --gres=gpu:2 --wrap '{step}; {step}'"));
    let crowded = cluster.sbatch(&format!("-w n1 -n2 --gres=gpu:2 --wrap '{step} 2 & {step} 2; wait'"));
    cluster.settle();
    let record = cluster.record(&side_by_side);
    assert_eq!([0, 1].map(|gpu| record["gpus"][gpu]["steps"].as_array().unwrap().len()), [1, 1]);
    assert!(!cluster.report_file(&side_by_side).contains("one after another"));
    assert_says(&cluster.report_file(&in_turn), "The steps ran one after another");
    assert_says(&cluster.report_file(&crowded), "ran on one GPU, n1:2, at the same time");
}

#[test]
#[ignore = "needs root and Slurm"]
fn two_nodes_make_one_report_and_can_be_watched_from_a_login_node() {
    let cluster = Cluster::up(Setup::default());
    let first_only = cluster.run("-N2 --gres=gpu:2 --wrap 'gpuload 90 500 1 & gpuload 90 500 1 1; wait'");
    assert_eq!(each(&first_only["gpus"], "uuid"), json!(["GPU-n1-0", "GPU-n1-1", "GPU-n2-0", "GPU-n2-1"]));
    assert_says(message(&first_only, "gpu_unused"), "The program ran on one node only");
    eventually("the report has both nodes", || cluster.report_file("1").contains("n2:1"));

    let job = cluster.sbatch("-N2 --gres=gpu:1 -J long --wrap 'srun gpuload 70 500 60'");
    cluster.await_state(&job, "RUNNING");
    eventually("both nodes show their load", || {
        each(&each(&cluster.record(&job)["gpus"], "latest"), "util_pct") == json!([70.0, 70.0])
    });
    assert_eq!(cluster.record(&job)["job"]["state"], "running");
    let frames = cluster.alice(&format!("gpueff watch {job} --every 300ms --count 3")).succeeds();
    assert_eq!((frames.matches("Verdict so far").count(), frames.matches("GPU-n2-0").count()), (3, 3), "{frames}");
    eventually("the watch's step has ended", || cluster.root("squeue -h -s -o %j").succeeds() == "gpuload\nbatch\n");
    let last = cluster
        .alice(&format!("(sleep 2; scancel {job}) & gpueff watch --every 300ms | grep Verdict | tail -n 1"))
        .succeeds();
    assert!(last.starts_with("Verdict: "), "{last}");
    cluster.settle();
    let cancelled = &cluster.record(&job)["job"];
    assert!(cancelled["name"] == "long" && cancelled["exit_code"] != 0, "{cancelled}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn arrays_are_summed_up_and_cannot_flood_a_folder() {
    let cluster = Cluster::up(Setup { config: "array_reports_max = 3\nuser_jobs_max = 10", ..Setup::default() });
    let array =
        cluster.sbatch("--array=1-8 --gres=gpu:1 -J sweep --wrap 'gpuload $((SLURM_ARRAY_TASK_ID * 10)) 500 1.5'");
    cluster.settle();
    let text = cluster.alice(&format!("gpueff report {array}")).succeeds();
    assert_says(&text, "Job array 1 \"sweep\" alice 8 recorded tasks");
    let worst: Vec<&str> =
        text.lines().filter_map(|line| line.split_whitespace().next().filter(|task| task.starts_with("1_"))).collect();
    assert!(worst.len() == 5 && worst.contains(&"1_1") && !worst.contains(&"1_8"), "{text}");
    // The last task has the array's own id.
    assert_eq!(
        (&cluster.record("1_8")["job"]["id"], &cluster.record("1_7")["job"]["array"]),
        (&json!("1"), &json!({"job_id": 1, "task_id": 7}))
    );
    let reports = || names_in(cluster.in_home("")).iter().filter(|name| name.starts_with("gpueff-")).count();
    assert!((1..=3).contains(&reports()), "{}", reports());

    // These end before they can be looked at, and their output's name says nothing.
    let second = cluster.sbatch("--array=1-8 --gres=gpu:1 -o /dev/null --wrap true");
    cluster.settle();
    assert!(
        names_in(cluster.in_home(".local/state/gpueff")).iter().filter(|name| name.ends_with(".json")).count() <= 10
            && reports() <= 6
    );
    assert_says(&cluster.alice(&format!("gpueff report {array}")).succeeds(), "no longer has the whole array");
    assert_eq!(cluster.record(&second)["array_job_id"].to_string(), second);
    assert_eq!(cluster.log(), "");
}

#[test]
#[ignore = "needs root and Slurm"]
fn requeued_heterogeneous_and_oddly_named_jobs() {
    let cluster = Cluster::up(Setup { options: &["--conf", "AuthInfo=cred_expire=5"], ..Setup::default() });
    let job = cluster.sbatch("-w n1 --gres=gpu:1 --wrap 'gpuload 90 500 $((SLURM_RESTART_COUNT ? 1 : 60)); exit 3'");
    cluster.await_state(&job, "RUNNING");
    cluster.root(&format!("scontrol requeue {job}")).succeeds();
    cluster.await_state(&job, "PENDING");
    cluster.root(&format!("sleep 2; scontrol update job {job} StartTime=now")).succeeds();
    cluster.settle();
    assert_eq!(
        cluster.query("n1", "SELECT attempt, state, exit_code FROM jobs ORDER BY 1"),
        json!([[0, "requeued", null], [1, "failed", 3]])
    );
    assert_says(&cluster.report_file(&job), "Requeued: 1 earlier run");

    let het =
        cluster.sbatch("--wrap 'srun gpuload 90 500 1.5 : gpuload 40 700 1.5' -w n1 --gres=gpu:1 : -w n2 --gres=gpu:2");
    cluster.settle();
    let (leader, second) = (cluster.record(&format!("{het}+0")), cluster.record(&format!("{het}+1")));
    assert_eq!((&leader["summary"]["gpus"], &second["summary"]["gpus"]), (&json!(1), &json!(2)));
    assert_eq!(
        (&second["gpus"][0]["processes"][0]["own"], &second["gpus"][0]["memory_mib"]["peak"]),
        (&json!(true), &json!(700.0))
    );
    assert_eq!(cluster.log(), "");

    let odd = cluster.run(r#"--gres=gpu:1 -J $'a\n\e[2Jb\xff' --comment='x gpueff:html' -o odd.out --wrap 'sleep 1'"#);
    let id = odd["job"]["id"].as_str().unwrap();
    assert_says(&cluster.report_file(id), "\"a??[2Jb\u{fffd}\"");
    assert!(cluster.in_home(&format!("gpueff-{id}.html")).exists());
    // With no step, only the controller knows the name, and what it prints is ambiguous.
    let forged = cluster
        .alice("salloc -Q --gres=gpu:1 --comment=gpueff:off -J $'x\\n   UserId=root(0)' true && gpueff report -f json")
        .json();
    assert_eq!(forged["job"]["name"], json!(null));
    assert!(!cluster.in_home(&format!("gpueff-{}.txt", forged["job"]["id"].as_str().unwrap())).exists());
    assert_says(&cluster.log(), "ignored what scontrol said");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_site_can_limit_partitions_append_summaries_and_record_whole_nodes() {
    let cluster = Cluster::up(Setup {
        options: &["--conf", "PrologFlags=Alloc"],
        config: "partitions = [\"main\"]\nappend_to_output = true\nreport_formats = [\"html\"]\nwhole_nodes = \"n2\"",
        ..Setup::default()
    });
    cluster.root("scontrol create PartitionName=debug Nodes=n1").succeeds();
    cluster.sbatch("-p debug --gres=gpu:1 --wrap true");
    let record = cluster.run("-w n2 --exclusive -o out --wrap 'echo begun; sleep 1'");
    assert_eq!(record["summary"]["gpus"], 4);
    assert_eq!(names_in(cluster.in_home("")), [".local", "gpueff-2.html", "out", "slurm-1.out"]);
    assert!(read(cluster.in_home("out")).starts_with("begun\n\nJob 2"));
    assert_eq!(each(&cluster.run("-w n2 --wrap 'sleep 1'")["gpus"], "resolved_by"), json!(vec!["whole_node"; 4]));
    assert!(!cluster.path("state/n1").exists());
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_whose_epilog_never_comes_is_closed_and_the_sampler_exits() {
    let cluster = Cluster::up(Setup { before_program: "[ \"$1\" != epilog ] || exit", ..Setup::default() });
    let job = cluster.sbatch("-w n1 --gres=gpu:1 --wrap 'gpuload 90 500 1'");
    cluster.settle();
    let next = cluster.sbatch("-w n1 --gres=gpu:1 --wrap 'gpuload 90 500 1'");
    cluster.settle();
    cluster.await_no_sampler();
    for job in [job, next] {
        assert_says(message(&cluster.record(&job), "incomplete_data"), "Slurm ran no epilog");
    }
    assert_eq!(cluster.query("n1", "SELECT count(*), count(ended_at) FROM jobs"), json!([[2, 2]]));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_failed_prolog_drains_nothing_and_is_not_taken_for_an_unused_gpu() {
    let cluster = Cluster::up(Setup {
        before_program: "[ \"$1\" != prolog ] || GPUEFF_CONFIG=@/gres.conf/broken",
        ..Setup::default()
    });
    let record = cluster.alice("srun --gres=gpu:1 gpuload 90 500 1 && gpueff report -f json").json();
    cluster.settle();
    assert_eq!(codes(&record), ["incomplete_data"]);
    assert_says(message(&record, "incomplete_data"), "start was not recorded");
}

#[test]
#[ignore = "needs root and Slurm"]
fn gpus_shows_who_holds_what_and_what_is_idle() {
    let cluster = Cluster::up(Setup {
        options: &["--gres", "gpu:b:2,gpu:a:2"],
        gres_conf: "Name=gpu Type=a File=@DEV@/nvidia[0-1]\nName=gpu Type=b File=@DEV@/nvidia[2-3]",
        config: "spool_dir = \"@/spool\"",
        ..Setup::default()
    });
    cluster.root("mkdir @/spool; scontrol update NodeName=n2 State=DRAIN Reason=test").succeeds();
    let working = cluster.sbatch("--gres=gpu:a:1 --wrap 'gpuload 75 500 60'");
    let idle = cluster.sbatch("--gres=gpu:b:1 -J $'x\\n\\nJobId=99 JobName=y' --wrap 'sleep 60'");
    let held_idle = || cluster.alice("gpueff gpus --idle-for 3s | cut -d, -f1,3,4,6,8,9").succeeds();
    eventually("one GPU has been idle", || held_idle().lines().count() > 1);
    assert_eq!(
        held_idle(),
        format!("node,gpu_type,slurm_index,gpu_uuid,job_id,user_name\nn1,b,0,GPU-n1-0,{idle},alice\n")
    );
    let table = cluster.alice("gpueff gpus").succeeds();
    assert!(
        table.lines().any(|line| line.contains(&format!("held     {working}")) && line.ends_with("75%")),
        "{table}"
    );
    assert_says(&table, "a: 1 of 4 free, 1 held, 2 unavailable");
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_end_of_job_mail_carries_the_report() {
    let cluster = Cluster::up(Setup {
        options: &["--conf", "MailProg=@/mail"],
        config: "mail_program = \"@/mailer\"\nmail_wait = \"2s\"",
        ..Setup::default()
    });
    Command::new("cp").arg(in_repository("packaging/gpueff-mail")).arg(cluster.path("mail")).succeeds();
    write_script(
        &cluster.path("mailer"),
        &format!(
            "#!/bin/sh\n{{ printf '%s\\n' \"$@\"; cat; }} >{0}.part.$$ && mv {0}.part.$$ {0}.$SLURM_JOB_ID.$SLURM_JOB_MAIL_TYPE",
            cluster.path("sent").display()
        ),
    );
    cluster.sbatch("--gres=gpu:1 --mail-type=BEGIN,END --wrap 'gpuload 90 500 1'");
    cluster.sbatch("--mail-type=END --wrap true");
    let sent = |name: &str| {
        eventually(&format!("{name} is sent"), || cluster.path(name).exists());
        read(cluster.path(name))
    };
    assert!(sent("sent.1.Ended").starts_with("-s\nSlurm Job_id=1 "));
    assert_says(&sent("sent.1.Ended"), "Verdict: healthy GPU use");
    assert_eq!([sent("sent.1.Began"), sent("sent.2.Ended")].map(|mail| mail.lines().count()), [3, 3]);
}

#[test]
#[ignore = "needs root, Slurm with slurmdbd and MariaDB, and reportseff"]
fn collect_fills_in_states_and_reportseff_shows_our_figures() {
    let cluster =
        Cluster::up(Setup { options: &["--accounting", "yes"], config: "spool_dir = \"@/spool\"", ..Setup::default() });
    cluster.root("mkdir @/spool").succeeds();
    let array = cluster.sbatch("--array=1-2 --gres=gpu:1 --wrap 'gpuload $((SLURM_ARRAY_TASK_ID * 40)) 40780 2'");
    let cancelled = cluster.sbatch("--gres=gpu:1 --wrap 'gpuload 90 500 60'");
    cluster.await_state(&cancelled, "RUNNING");
    cluster.root(&format!("scontrol update job {cancelled} AdminComment=keep; scancel {cancelled}")).succeeds();
    cluster.settle();
    eventually("the accounts are whole", || cluster.root("sacct -anX -o State").succeeds().matches("ED").count() == 3);
    let mut collect = cluster.root("gpueff collect --db @/cluster.db --admin-comment");
    if cluster.root("sacctmgr -V").succeeds().contains(" 22.05") {
        assert_says(&collect.fails(), "turns comments into lower case");
        assert_eq!(cluster.root("sacct -anXP -o AdminComment | tr -d '\\n'").succeeds(), "keep");
        // So that reportseff can be tried all the same.
        let set = "SET admin_comment = '$(gpueff report 1_$task --db @/cluster.db -f js1)' WHERE id_array_task = $task";
        cluster.root(&format!("for task in 1 2; do mariadb --no-defaults -S /run/db.sock -e \"UPDATE slurm_acct_db.mini_job_table {set}\"; done")).succeeds();
    } else {
        assert_says(&collect.succeeds(), "wrote 2 AdminComments");
    }
    let states =
        crate::support::node::query(&cluster.path("cluster.db"), "SELECT state, array_task_id FROM jobs ORDER BY 2");
    assert_eq!(states, json!([["cancelled", null], ["completed", 1], ["completed", 2]]));
    assert_eq!(cluster.root(&format!("sacct -anXP -j {cancelled} -o AdminComment")).succeeds(), "keep\n");

    let reportseff = std::env::var("REPORTSEFF").expect("REPORTSEFF must name the program");
    for task in [1, 2] {
        let record = cluster.root(&format!("gpueff report {array}_{task} --db @/cluster.db -f json")).json();
        let shown = cluster
            .root(&format!("{reportseff} --parsable --format=GPUEff,GPUMem {array}_{task} | tail -n 1"))
            .succeeds();
        let figures: Vec<f64> =
            shown.trim().split('|').map(|cell| cell.trim_end_matches('%').parse().expect(&shown)).collect();
        assert_near(record["summary"]["util_pct"]["mean"].clone(), figures[0], 0.06);
        assert_eq!(figures[1], 50.0);
    }
}

#[test]
#[ignore = "needs root, Slurm, and the installed package"]
fn the_installed_package_records_a_job() {
    let cluster = Cluster::up(Setup {
        options: &["--prolog", "/etc/slurm/prolog.d/*", "--epilog", "/etc/slurm/epilog.d/*"],
        is_bare: true,
        ..Setup::default()
    });
    // Inside the cluster only: the tests' configuration, and the scenario that a hook's empty environment cannot name.
    cluster
        .root("mount --bind @/config.toml /etc/gpueff/config.toml && ln -s @/sbin/scenario-n1 /run/fake_nvml")
        .succeeds();
    assert_eq!(cluster.alice("command -v gpueff").succeeds(), "/usr/bin/gpueff\n");
    assert_near(
        cluster.run("-w n1 --gres=gpu:1 --wrap 'gpuload 80 9000 2'")["gpus"][0]["activity"]["busy_s"].clone(),
        1.6,
        0.15,
    );
    assert_says(&cluster.report_file("1"), "Verdict: healthy GPU use");
    assert_says(&cluster.root("SLURMD_NODENAME=n1 gpueff doctor").succeeds(), "0 failures");
}

#[test]
#[ignore = "needs root and Slurm"]
fn cpu_use_and_host_memory_come_from_the_jobs_cgroup() {
    let cluster = Cluster::up(Setup::default());
    cluster.root("echo 0 GPU-n1-0 set cpus=0x0f >>@/sbin/scenario-n1").succeeds();
    let last_act = "echo anon 3221225472 1<>/sys/fs/cgroup/slurmstepd.scope/job_1/memory.stat";
    let job = cluster.sbatch(&format!("-w n1 -c2 --gres=gpu:1 --wrap 'echo $$ >pid; gpuload 40 500 6; {last_act}'"));
    eventually("the script runs", || cluster.in_home("pid").exists());
    // This Slurm has no cgroups, so the job is given made-up ones, which a new sampler then finds.
    let pretend = r#"dir=/sys/fs/cgroup/slurmstepd.scope/job_1; mkdir -p $dir; echo 4-5 >$dir/cpuset.cpus.effective
        echo anon 1073741824 >$dir/memory.stat; chmod 666 $dir/memory.stat; echo 4294967296 >$dir/memory.max
        echo 0::/slurmstepd.scope/job_1/step_batch/user >$dir/own; mount --bind $dir/own /proc/$(cat pid)/cgroup
        for process in /proc/[0-9]*; do ! grep -qas '^gpueff.sampler' $process/cmdline || kill -9 ${process#/proc/}; done
        began=$(date -r pid +%s%6N)
        while [ -d /proc/$(cat pid) ]; do echo usage_usec $((2 * ($(date +%s%6N) - began))) >$dir/new; mv $dir/new $dir/cpu.stat; sleep 0.05; done"#;
    cluster.root(pretend).succeeds();
    cluster.settle();
    let record = cluster.record(&job);
    assert_near(record["nodes"][0]["cpus_used"].clone(), 1.9, 0.25);
    assert_says(&cluster.report_file(&job), "peak 3.0 GiB of 4.0 GiB");
    assert_eq!(codes(&record), ["cpu_starved", "remote_cpus"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn asking_slurmd_for_its_devices_touches_no_job() {
    let cluster = Cluster::up(Setup::default());
    // Another job's batch step at its very start: the script is written, and the socket does not listen yet.
    let script = cluster.path("slurm/spool/n1/job00999/slurm_script");
    std::fs::create_dir(script.parent().unwrap()).unwrap();
    std::fs::write(&script, "").unwrap();
    drop(std::os::unix::net::UnixListener::bind(cluster.path("slurm/spool/n1/n1_999.4294967291")).unwrap());
    // As at sites whose files include others.
    let split =
        "cd ../etc; mkdir parts; for f in slurm gres; do mv $f.conf parts; echo Include parts/$f.conf >$f.conf; done";
    cluster.root(split).succeeds();

    let job = cluster.sbatch("-w n1 --gres=gpu:1 --wrap 'gpuload 40 500 60'");
    cluster.await_state(&job, "RUNNING");
    eventually("its GPU is known", || cluster.record(&job)["gpus"][0]["uuid"] == "GPU-n1-0");
    let checks = cluster.root("SLURMD_NODENAME=n1 gpueff doctor").finished().stdout;
    assert_says(&String::from_utf8_lossy(&checks), "ok mapping Slurm's 3 is GPU 3");
    assert!(script.exists());
    assert_eq!(cluster.log(), "");
}
