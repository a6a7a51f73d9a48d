//! Root on one side and users on the other, and file systems that fail. All need root.

use crate::support::mounts::{Mount, OwnHierarchy, private_mounts};
use crate::support::node::{ALICE, BOB, FOUR_CARDS, Job, Node, signal};
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

fn node_with(config: &str) -> Node {
    Node::with(FOUR_CARDS, config).open_to_users()
}

fn alices(node: &Node, id: u32) -> Job {
    node.job(id, "0").of_user(ALICE).with("SLURM_JOB_WORK_DIR", node.folder_of(ALICE, "alice"))
}

/// Returns what the epilog said.
fn run(node: &Node, job: &Job) -> String {
    node.start(job);
    node.epilog(job)
}

fn shell_as(uid: u32, script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.uid(uid).gid(uid).current_dir("/").args(["-c", script]);
    command
}

fn fill_up(folder: &Path) {
    assert!(std::fs::write(folder.join("filler"), vec![0; 8 << 20]).is_err());
}

#[test]
#[ignore = "needs root"]
fn a_report_is_the_users_and_no_more_readable_than_the_output() {
    let node = node_with("");
    for (id, output_mode, output_gid, report_mode) in
        [(1, 0o644, ALICE, 0o644), (2, 0o640, ALICE, 0o640), (3, 0o600, ALICE, 0o600), (4, 0o640, BOB, 0o600)]
    {
        let (job, output) = (alices(&node, id), node.path(&format!("alice/slurm-{id}.out")));
        std::fs::write(&output, "").unwrap();
        std::os::unix::fs::chown(&output, Some(ALICE), Some(output_gid)).unwrap();
        set_mode(output, output_mode);
        assert_eq!(run(&node, &job), "");
        let report = node.path(&format!("alice/gpueff-{id}.txt"));
        assert_eq!((report.metadata().unwrap().uid(), mode_of(report)), (ALICE, report_mode));
    }
    assert_says(&node.as_user(ALICE, "report").succeeds(), "Job 4");
    assert_says(&node.as_user(ALICE, "jobs").succeeds(), "4 jobs among your own records");
    assert_says(&node.gpueff("report 2").succeeds(), "Job 2 u4242");
}

#[test]
#[ignore = "needs root"]
fn links_pipes_and_odd_bytes_get_a_user_nothing() {
    let node = node_with("append_to_output = true");
    let (secret, work) = (node.path("roots/secret"), node.folder_of(ALICE, "alice"));
    std::fs::create_dir(node.path("roots")).unwrap();
    std::fs::write(&secret, "root's").unwrap();
    symlink(&secret, work.join("gpueff-1.txt")).unwrap();
    symlink(&secret, work.join("slurm-1.out")).unwrap();
    for pipe in ["gpueff-2.txt", "slurm-2.out"] {
        shell_as(ALICE, &format!("mkfifo {}", work.join(pipe).display())).succeeds();
    }
    symlink(node.path("roots"), work.join("link")).unwrap();
    let odd = work.join(std::ffi::OsStr::from_bytes(b"we ird'\"\n\xff$(x)"));
    Command::new("install").args(["-d", "-o", &ALICE.to_string()]).arg(&odd).succeeds();
    for job in [
        alices(&node, 1),
        alices(&node, 2),
        alices(&node, 3).with("SLURM_JOB_WORK_DIR", work.join("link")),
        alices(&node, 4).with("SLURM_JOB_WORK_DIR", &odd),
    ] {
        assert_eq!(run(&node, &job.with("SLURM_JOB_ACCOUNT", odd.as_os_str())), "");
    }
    assert_eq!((read(secret), names_in(node.path("roots"))), ("root's".into(), vec!["secret".into()]));
    for report in [
        work.join("gpueff-1.txt"),
        work.join("gpueff-2.txt"),
        node.path("home/u4242/records/gpueff-3.txt"),
        odd.join("gpueff-4.txt"),
    ] {
        assert!(
            report.symlink_metadata().is_ok_and(|file| file.is_file() && file.uid() == ALICE),
            "{}",
            report.display()
        );
    }
}

#[test]
#[ignore = "needs root and strace"]
fn root_never_touches_a_path_of_the_users() {
    let node = node_with("append_to_output = true");
    let (job, trace) = (alices(&node, 1).with("SLURM_JOB_STDOUT", "out"), node.path("trace"));
    let mut traced = node.hook_through("/usr/bin/strace", &job);
    traced
        .args(["-f", "-e", "trace=%file,setresuid", "-o"])
        .arg(&trace)
        .args(["/bin/sh", "-c", r#""$0" prolog; "$0" epilog"#])
        .arg(&node.program)
        .succeeds();
    let (mut are_alice, mut touches) = (Vec::new(), 0);
    for (pid, call) in read(trace).lines().filter_map(|line| line.split_once(' ')) {
        are_alice.extend(call.contains("setresuid(4242, 4242, 4242").then(|| pid.to_owned()));
        if call.contains("/alice") || call.contains("/home/u4242") {
            assert!(are_alice.iter().any(|alice| alice == pid), "as root: {call}");
            touches += 1;
        }
    }
    assert!(touches > 3 && node.path("alice/gpueff-1.txt").exists());
}

#[test]
#[ignore = "needs root"]
fn no_user_reads_anothers_jobs_or_blocks_the_writers() {
    let node = node_with("interval = \"200ms\"");
    assert_eq!(run(&node, &alices(&node, 1)), "");
    node.start(&alices(&node, 2));
    assert_eq!(node.as_user(ALICE, "report 2 -f json").json()["job"]["state"], "running");
    for job in ["1", "2", ""] {
        assert_says(&node.as_user(BOB, &format!("report {job}")).fails(), "no record");
    }
    assert_says(&node.as_user(BOB, &format!("jobs --db {}", node.database().display())).fails(), "Permission denied");
    let private = names_in(node.path("state/n1"))
        .into_iter()
        .filter(|name| name != "sampler.sock")
        .map(|name| node.path("state/n1").join(name));
    for path in private.chain([node.path("home/u4242/records")]) {
        assert!(
            !shell_as(BOB, &format!("test -r {0} || test -w {0}", path.display())).finished().status.success(),
            "{}",
            path.display()
        );
    }
    // His own epilog cannot reach the node's database.
    let forged = node.hook("epilog", &alices(&node, 2)).uid(BOB).gid(BOB).exits_0_within(5);
    assert_says(&forged, "cannot");
    assert_eq!(node.query("SELECT state FROM jobs WHERE job_id = '2'"), json!([["running"]]));
}

#[test]
#[ignore = "needs root and sqlite3"]
fn a_named_group_can_query_the_database_after_the_sampler_has_gone() {
    let node = node_with(&format!("db_group = \"{BOB}\""));
    run(&node, &alices(&node, 1));
    node.await_no_sampler();
    assert_eq!((mode_of(node.database()), node.database().metadata().unwrap().gid()), (0o640, BOB));
    let select = format!(
        "sqlite3 {} 'SELECT job_id, user_name, gpus FROM jobs; SELECT count(*) FROM job_samples'",
        node.database().display()
    );
    assert_eq!(shell_as(BOB, &select).succeeds(), "1|u4242|1\n1\n");
    assert_says(&node.as_user(BOB, "jobs").succeeds(), "u4242");
    assert!(!shell_as(ALICE, &select).finished().status.success());
}

#[test]
#[ignore = "needs root"]
fn a_flood_on_the_socket_stalls_neither_hooks_nor_other_users() {
    let node = node_with("");
    node.start(&alices(&node, 1));
    let (state_dir, stop) = (node.path("state/n1"), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        // As root, which the socket treats as one more user. Connections are held open and never read.
        scope.spawn(|| {
            let mut held = std::collections::VecDeque::new();
            while !stop.load(std::sync::atomic::Ordering::Relaxed) {
                held.extend(gpueff::os::socket::connect(&state_dir, gpueff::os::socket::QUERIES));
                held.drain(..held.len().saturating_sub(200));
            }
        });
        let outcome = std::panic::catch_unwind(|| {
            sleep_ms(300);
            assert_eq!(run(&node, &node.job(2, "1").of_user(BOB)), "");
            node.as_user(ALICE, "report 1").exits_0_within(2);
        });
        stop.store(true, std::sync::atomic::Ordering::Relaxed);
        outcome.unwrap();
    });
    assert!(names_in(format!("/proc/{}/task", node.processes("sampler")[0])).len() < 30);
}

#[test]
#[ignore = "needs root"]
fn a_full_quota_delays_the_delivery_and_leaves_no_litter() {
    private_mounts();
    let node = node_with("");
    let home = Mount::tmpfs(&node.path("home/u4242"), "size=1m,uid=4242,mode=700");
    fill_up(&home.0);
    assert_says(&run(&node, &alices(&node, 1).with("SLURM_JOB_WORK_DIR", &home.0)), "No space left");
    assert_eq!(
        (names_in(&home.0), names_in(home.0.join("records"))),
        (vec!["filler".into(), "records".into()], vec![])
    );
    std::fs::remove_file(home.0.join("filler")).unwrap();
    node.await_no_sampler();
    assert_says(&read(home.0.join("gpueff-1.txt")), "Verdict");
}

#[test]
#[ignore = "needs root"]
fn a_full_or_read_only_disk_harms_no_job_and_recording_resumes() {
    private_mounts();
    let node = node_with("interval = \"200ms\"");
    let state = Mount::tmpfs(&node.path("state"), "size=4m,mode=755");
    node.start(&alices(&node, 1));
    fill_up(&state.0);
    sleep_ms(1500);
    assert_says(&node.prolog(&alices(&node, 2)), "full");
    assert_says(&node.epilog(&alices(&node, 2)), "full");
    assert_says(&String::from_utf8(node.gpueff("doctor").finished().stdout).unwrap(), "FAIL state");
    std::fs::remove_file(state.0.join("filler")).unwrap();
    node.epilog(&alices(&node, 1));
    assert_eq!(node.query("SELECT job_id, coverage_pct FROM jobs"), json!([["1", 100.0]]));
    node.await_no_sampler();
    Command::new("mount").args(["-o", "remount,ro"]).arg(&state.0).succeeds();
    assert_says(&node.prolog(&alices(&node, 3)), "readonly");
    assert_says(&node.epilog(&alices(&node, 3)), "readonly");
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_hung_home_or_spool_delays_no_hook_and_piles_up_no_children() {
    private_mounts();
    let node = node_with("spool_dir = \"@/spool\"");
    let hung = ["home/u4242", "spool"].map(|name| Mount::hung(&node.path(name)));
    let jobs: Vec<Job> = (1..=8).map(|id| alices(&node, id).with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "10")).collect();
    jobs.iter().for_each(|job| node.start(job));
    std::thread::scope(|scope| {
        jobs.iter().for_each(|job| drop(scope.spawn(|| assert_says(&node.epilog(job), "stopped waiting"))))
    });
    assert!(node.processes("deliver").len() <= 7);
    let bobs = node.job(9, "1").of_user(BOB).with("SLURM_JOB_WORK_DIR", node.path("home/u4343"));
    run(&node, &bobs);
    assert!(node.path("home/u4343/gpueff-9.txt").exists());
    drop(hung);
    node.await_no_sampler();
    assert_eq!(
        [node.path("alice"), node.path("spool")].map(|dir| names_in(dir)
            .iter()
            .filter(|name| name.ends_with("txt") || name.ends_with("final.json"))
            .count()),
        [8, 9]
    );
}

#[test]
#[ignore = "needs root"]
fn a_hung_name_service_or_a_stopped_child_delays_no_hook_and_the_report_still_comes() {
    private_mounts();
    let node = node_with("");
    // Opening a pipe that nobody writes blocks, as a lookup on a dead LDAP server does.
    shell_as(0, &format!("mkfifo {0} && mount --bind {0} /etc/group", node.path("group").display())).succeeds();
    let hung = Mount("/etc/group".into());
    let job = alices(&node, 1);
    assert_says(&run(&node, &job), "stopped waiting");
    let child = node.processes("deliver")[0];
    signal(child, Signal::SIGSTOP);
    drop(hung);
    node.await_no_sampler();
    assert_says(&node.log(), "no answer within 20s; will try again");
    assert!(node.path("alice/gpueff-1.txt").exists());
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_state_folder_on_a_network_file_system_is_not_used() {
    private_mounts();
    let node = node_with("");
    std::fs::create_dir(node.path("server")).unwrap();
    std::fs::create_dir(node.path("state")).unwrap();
    Command::new("bindfs").args([node.path("server"), node.path("state")]).succeeds();
    let _mounted = Mount(node.path("state"));
    assert_says(&node.prolog(&alices(&node, 1)), "set state_dir to a folder on the node's own disk");
    assert!(!node.database().exists());
    assert_says(&node.gpueff("collect --db ../state/cluster.db .").fails(), "keep the database on a local disk");
}

#[test]
#[ignore = "needs root"]
fn hooks_log_to_syslog() {
    private_mounts();
    let node = node_with("nonsense = 1");
    let _devices = Mount::tmpfs(Path::new("/dev"), "mode=755");
    Command::new("sh")
        .args(["-c", "mknod -m 666 /dev/null c 1 3"])
        .stdin(std::process::Stdio::inherit())
        .status()
        .unwrap();
    let syslog = std::os::unix::net::UnixDatagram::bind("/dev/log").unwrap();
    node.prolog(&alices(&node, 1));
    let mut line = [0; 1000];
    syslog.set_nonblocking(true).unwrap();
    let length = syslog.recv(&mut line).unwrap();
    assert_says(&String::from_utf8_lossy(&line[..length]), "prolog of job 1:");
}

#[test]
#[ignore = "needs root"]
fn the_spool_is_written_as_its_user_and_others_files_are_refused() {
    const NOBODY: u32 = 65534;
    let node = node_with("spool_dir = \"@/spool\"\nspool_user = \"nobody\"");
    let spool = node.folder_of(NOBODY, "spool");
    set_mode(&spool, 0o1777);
    assert_says(&run(&node, &alices(&node, 1)), "anyone can write in the spool folder");
    assert!(names_in(&spool).is_empty());
    assert_says(&node.gpueff("collect --db c.db").fails(), "anyone can write in the spool folder");
    set_mode(&spool, 0o755);
    node.await_no_sampler();
    let file = spool.join(names_in(&spool).iter().find(|name| name.ends_with("final.json")).unwrap());
    assert_eq!((file.metadata().unwrap().uid(), mode_of(&file)), (NOBODY, 0o600));
    std::fs::write(spool.join("forged.json"), read(&file).replace("\"id\":\"1\"", "\"id\":\"2\"")).unwrap();
    std::os::unix::fs::chown(spool.join("forged.json"), Some(BOB), None).unwrap();
    assert_says(&node.gpueff("collect --db c.db").fails(), "belongs to uid 4343");
    assert_eq!(crate::support::node::query(&node.path("work/c.db"), "SELECT job_id FROM jobs"), json!([["1"]]));
}

#[test]
#[ignore = "needs root"]
fn the_program_puts_its_own_hooks_in_place_and_leaves_the_sites() {
    let node = node_with("");
    let (install, ours) =
        (format!("install-hooks --dir {}", node.path("slurm").display()), node.path("slurm/prolog.d/50-gpueff.sh"));
    std::fs::create_dir_all(node.path("slurm/epilog.d")).unwrap();
    write_script(&node.path("slurm/epilog.d/50-gpueff.sh"), "# the site's own");
    assert_says(&node.gpueff(&install).succeeds(), "Kept, though it differs");
    assert_eq!((read(node.path("slurm/epilog.d/50-gpueff.sh")), mode_of(&ours)), ("# the site's own\n".into(), 0o755));
    assert_says(
        &node.with_environment(Command::new(&ours)).env_remove("PATH").exits_0_within(2),
        "SLURM_JOB_ID is not set",
    );
    std::os::unix::fs::chown(node.path("bin"), Some(BOB), None).unwrap();
    assert_says(&node.gpueff(&install).fails(), "another user can change");
}

#[test]
#[ignore = "needs root"]
fn doctor_gives_each_failure_its_remedy() {
    let node = node_with("spool_dir = \"@/nowhere\"\nwhole_nodes = \"n1\"");
    node.gpueff(&format!("install-hooks --dir {}", node.path("slurm").display())).succeeds();
    std::fs::write(node.path("slurm/prolog.d/10-site"), "").unwrap();
    std::fs::write(
        node.path("slurm/slurm.conf"),
        format!("Prolog={0}/prolog.d/*\nEpilog={0}/none/*\nPrologFlags=RunInJob", node.path("slurm").display()),
    )
    .unwrap();
    write_script(
        &node.path("bin/slurmd"),
        "#!/bin/sh\necho slurm 24.11.5; echo 'Gres Name=gpu Type=a Count=5 File=/dev/nvidia[0-4]' >&2",
    );
    node.tell("GPU-1 set hang=1");
    node.tell("GPU-2 set without=gpm,energy");
    let output = node.gpueff("doctor").env("SLURM_CONF", node.path("slurm/slurm.conf")).finished();
    let said = String::from_utf8(output.stdout).unwrap();
    for expected in [
        "FAIL GPU 1 it does not answer",
        "measures all but energy counter, SM and tensor activity",
        "10-site cannot be run",
        "matches no file",
        "RunInJob",
        "ok mapping Slurm's 3 is GPU 3",
        "FAIL mapping Slurm's 4",
        "FAIL spool",
        "ok state",
    ] {
        assert_says(&said, expected);
    }
    assert_eq!(
        (output.status.code(), said.matches("\nFAIL").count() + said.matches("\nwarn").count()),
        (Some(1), said.matches("Remedy: ").count())
    );
}

#[test]
#[ignore = "needs root, and a kernel with cgroup v1"]
fn under_run_in_job_the_sampler_shares_neither_the_jobs_cgroup_nor_its_mounts() {
    private_mounts();
    let node = node_with("");
    let hierarchy = OwnHierarchy::mount();
    let step = hierarchy.folder().join("slurm/uid_4242/job_1/step_extern");
    std::fs::create_dir_all(&step).unwrap();
    // A node with an init of its own, on which the prolog runs in the job's cgroup and with the job's mounts.
    let prolog = r#"echo $$ >"$STEP/cgroup.procs" && exec unshare --mount "$PROGRAM" prolog"#;
    let init = r#"readlink /proc/1/ns/mnt >mounts_of_init && sh -c "$0" && touch prolog_returned && exec sleep 600"#;
    let mut boot = node.hook_through("/usr/bin/unshare", &alices(&node, 1));
    boot.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", init, prolog]);
    let _init =
        Owned(boot.env("PATH", "/usr/bin:/bin").env("STEP", &step).env("PROGRAM", &node.program).spawn().unwrap());
    eventually("the worker runs", || node.path("work/prolog_returned").exists() && node.processes("").len() == 2);

    assert_eq!(read(step.join("cgroup.procs")), "");
    for pid in node.processes("") {
        let mounts = std::fs::read_link(format!("/proc/{pid}/ns/mnt")).unwrap();
        assert_eq!(mounts, Path::new(read(node.path("work/mounts_of_init")).trim()));
    }
    assert_eq!(node.epilog(&alices(&node, 1)), "");
}
