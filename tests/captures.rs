//! What three real versions of Slurm printed (`fixtures/README.md`), through to the GPUs that it means.

use crate::support::in_repository;
use gpueff::analysis::identity;
use gpueff::model::gpu::{GpuInfo, Inventory, MigInstance};
use gpueff::model::run::{Grant, JobKind, Launch, MappedGpu, Resolution};
use gpueff::os::procfs::Environment;
use gpueff::slurm::allocation::NodeSetup;
use gpueff::slurm::devices::DeviceList;
use gpueff::slurm::queue::QueuedJob;
use gpueff::slurm::{hook, occupancy, show_job};
use std::os::unix::ffi::OsStrExt;

const VERSIONS: [&str; 3] = ["22.05", "24.11", "26.05"];
const MIG_MINORS: &str = "gpu3/gi1/access 10\ngpu3/gi1/ci0/access 11\ngpu3/gi2/access 20\ngpu3/gi2/ci0/access 21\n";

fn bytes(version: &str, name: &str) -> Vec<u8> {
    std::fs::read(in_repository(&format!("tests/fixtures/slurm/{version}/{name}")))
        .unwrap_or_else(|_| panic!("{version}/{name}"))
}

pub fn text(version: &str, name: &str) -> String {
    String::from_utf8_lossy(&bytes(version, name)).into_owned()
}

fn environment(version: &str, name: &str) -> Environment {
    Environment::parse(&bytes(version, &format!("{name}.env")), b'\n')
}

fn launch(version: &str, name: &str) -> Launch {
    hook::launch(&environment(version, name)).unwrap()
}

/// The GPUs under the captures.
fn inventory(has_mig: bool) -> Inventory {
    let card = |(index, minor)| GpuInfo {
        uuid: format!("GPU-nvml{index}-minor{minor}"),
        name: Some("A100".into()),
        index,
        minor: Some(minor),
        ..GpuInfo::default()
    };
    let mut gpus: Vec<GpuInfo> = (0..).zip([2, 3, 0, 1]).map(card).collect();
    if has_mig {
        let instance = |number: u32| {
            let mig = MigInstance {
                card_uuid: gpus[1].uuid.clone(),
                number,
                gpu_instance: Some(number + 1),
                compute_instance: Some(0),
                card_fraction: Some(3.0 / 7.0),
            };
            GpuInfo { uuid: format!("MIG-nvml1-inst{number}"), mig: Some(mig), ..gpus[1].clone() }
        };
        let instances = [instance(0), instance(1)];
        gpus.splice(1..2, instances);
    }
    Inventory { card_count: 4, gpus }
}

/// As the sampler does it: the controller is asked only where the node lacks the answer.
fn resolve(version: &str, devices: &str, job: &str, constrained: bool) -> Vec<Grant> {
    let list = DeviceList::parse(&text(version, &format!("slurmd-G.{devices}.txt")), MIG_MINORS).unwrap();
    let (setup, launch) = (
        NodeSetup { devices: Some(list), constrains_devices: Some(constrained) },
        launch(version, &format!("{job}.prolog")),
    );
    let ask = || {
        show_job::parse(
            &text(version, &format!("scontrol-show-job-{}.txt", job.split('.').next().unwrap())),
            &launch.job_id,
            "n1",
        )
        .unwrap()
        .gpus
    };
    let held = if setup.needs_controller(&launch) { ask() } else { Vec::new() };
    identity::grants(&setup.allocation(&launch, &held), &inventory(devices.contains("mig")), &[])
}

fn numbers(grants: &[Grant]) -> Vec<String> {
    grants.iter().map(|grant| grant.gpu.as_ref().map_or("?".into(), GpuInfo::number)).collect()
}

#[test]
fn positions_mean_files_when_constrained_and_ordinals_when_not() {
    for version in VERSIONS {
        for (devices, job, by_file, by_ordinal) in [
            ("file-skip", "file-skip-gpu2", &["3", "1"][..], &["0", "1"][..]),
            ("file-reversed", "file-reversed-gpu1", &["1"], &["0"]),
            ("file-typed", "file-typed-a2", &["2", "3"], &["2", "3"]),
            ("nvml", "nvml-gpu2", &["0", "1"], &["0", "1"]),
            ("nvml-file", "nvml-file-gpu2", &["0", "1"], &["0", "1"]),
        ] {
            assert_eq!(numbers(&resolve(version, devices, job, true)), by_file, "{version} {job}");
            assert_eq!(numbers(&resolve(version, devices, job, false)), by_ordinal, "{version} {job}");
        }
    }
    assert_eq!(resolve("24.11", "nvml", "nvml-gpu2", true)[0].resolved_by, Resolution::DeviceFile);
    assert_eq!(resolve("26.05", "nvml", "nvml-gpu2", true)[0].resolved_by, Resolution::Uuid);
}

#[test]
fn the_controller_completes_the_list_of_a_job_with_two_types() {
    for version in VERSIONS {
        assert_eq!(launch(version, "file-typed-any4.prolog").gpu_positions.len(), 2, "the hook lists only half");
        assert_eq!(numbers(&resolve(version, "file-typed", "file-typed-any4", true)), ["0", "1", "2", "3"]);
        assert_eq!(numbers(&resolve(version, "file-typed", "file-typed-a1b1", true)), ["0", "2"]);
        let list = DeviceList::parse(&text(version, "slurmd-G.file-typed.txt"), "").unwrap();
        let unanswered = NodeSetup { devices: Some(list), constrains_devices: Some(true) }
            .allocation(&launch(version, "file-typed-any4.prolog"), &[]);
        assert!(unanswered.list_incomplete);
    }
}

#[test]
fn mig_instances_are_found_in_each_versions_order() {
    for version in VERSIONS {
        assert_eq!(
            numbers(&resolve(version, "nvml-mig-typed", "nvml-mig-typed-mixed", true)),
            ["0", "1.0"],
            "{version}"
        );
    }
    let mixed_list = resolve("24.11", "nvml-mig", "nvml-mig-gpu5", true);
    assert_eq!(numbers(&mixed_list), ["0", "2", "1.0", "1.1"]);
    assert_eq!(mixed_list[2].card_share(), Some(3.0 / 7.0));
    let resolve_hook = |launch: Launch| {
        let list = DeviceList::parse(&text("24.11", "slurmd-G.nvml-mig.txt"), MIG_MINORS).unwrap();
        numbers(&identity::grants(
            &NodeSetup { devices: Some(list), constrains_devices: Some(true) }.allocation(&launch, &[]),
            &inventory(true),
            &[],
        ))
    };
    assert_eq!(resolve_hook(Launch { gpu_positions: vec![4], ..Launch::default() }), ["1.1"]);
    assert_eq!(
        resolve_hook(Launch { visible_devices: vec!["MIG-GPU-nvml1-minor3/2/0".into()], ..Launch::default() }),
        ["1.1"]
    );
}

#[test]
fn shards_and_mps_are_fractions() {
    for version in VERSIONS {
        let shard = &resolve(version, "shard", "shard-2.j2.n1", true)[0];
        assert_eq!((shard.slurm_index, shard.part), (Some(1), Some(0.5)), "{version}");
        assert_eq!(resolve(version, "mps", "mps-30", true)[0].part, Some(0.3));
        assert!(
            resolve(version, "shard-subset", "shard-subset-exclusive", true)
                .iter()
                .all(|grant| grant.part == Some(1.0))
        );
    }
    assert_eq!(
        resolve("22.05", "shard-subset", "shard-subset-2", true)[0].part,
        None,
        "slurmd gives this GPU no shards"
    );
}

#[test]
fn what_cannot_be_known_is_not_guessed() {
    let launch = Launch { gpu_positions: vec![1], ..Launch::default() };
    let mut unlike = inventory(false);
    unlike.gpus[3].name = Some("T4".into());
    let resolve = |constrains_devices, inventory: &Inventory, map: &[MappedGpu]| {
        numbers(&identity::grants(
            &NodeSetup { devices: None, constrains_devices }.allocation(&launch, &[]),
            inventory,
            map,
        ))
    };
    assert_eq!(resolve(Some(false), &unlike, &[]), ["?"], "CUDA puts the fastest first");
    assert_eq!(resolve(Some(true), &inventory(false), &[]), ["?"], "the device list is missing");
    assert_eq!(resolve(None, &inventory(false), &[]), ["?"]);
    assert_eq!(resolve(None, &unlike, &[MappedGpu::Index(0), MappedGpu::Index(3)]), ["3"]);
    assert_eq!(resolve(Some(false), &inventory(false), &[MappedGpu::Index(0)]), ["?"], "the site's map is too short");
}

#[test]
fn the_hooks_environments_are_understood() {
    for version in VERSIONS {
        assert!(!launch(version, "nogpu.prolog").has_gpus());
        assert_eq!(launch(version, "exclusive.prolog").gpu_positions, [0, 1, 2, 3]);
        assert_eq!(
            [launch(version, "sbatch-gpu2.prolog").kind, launch(version, "salloc-step.prolog").kind],
            [JobKind::Batch, JobKind::Interactive]
        );
        assert_eq!(
            [1, 2].map(|node| launch(version, &format!("2node.j13.n{node}.prolog")).is_first_node()),
            [true, false]
        );
        assert_eq!(launch(version, "het.j9.n2.prolog").het_job_id, Some(8));
        let ending = |name| hook::ending(&environment(version, name));
        assert_eq!(
            [ending("failed.epilog").exit_code, ending("scancel.epilog").exit_code, ending("timeout.epilog").exit_code],
            [Some(3), None, None]
        );
        assert_eq!(
            (launch(version, "requeue.j20.n1.prolog").attempt, ending("requeue.j20.n1.epilog").restart_count),
            (0, Some(1))
        );
        let weird = hook::launch(&Environment::parse(&bytes(version, "weird.prolog.env0"), 0)).unwrap();
        assert_eq!(
            (weird.gpu_positions, weird.work_dir.unwrap().as_bytes()),
            (vec![0], &b"/home/alice/we ird'\"\n\xff$(x)"[..])
        );
    }
}

#[test]
fn ambiguous_or_broken_output_is_not_believed() {
    for version in VERSIONS {
        assert!(show_job::parse(&text(version, "scontrol-show-job-weird.txt"), "17", "n1").is_err());
        let clean = text(version, "scontrol-show-job-2node.txt");
        let positions = |printed: &str, node| {
            show_job::parse(printed, "13", node)
                .map(|shown| shown.gpus.iter().map(|gpu| gpu.position).collect::<Vec<_>>())
                .ok()
        };
        assert_eq!([positions(&clean, "n1"), positions(&clean, "n2")], [Some(vec![0, 1]), Some(vec![1, 2])]);
        let forged =
            format!("{clean}   Comment=\n   JOB_GRES=gpu:1\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)\n");
        assert_eq!(
            [positions(&forged, "n1"), positions(&clean.replace("IDX:0-1", "IDX:x"), "n1"), positions("", "n1")],
            [None, None, None]
        );
    }
    assert!(DeviceList::parse("slurmd: fatal: no such node", "").is_err());
    assert!(DeviceList::parse("Gres Name=gpu Type=a Count=3 File=/dev/nvidia[0-1]", "").is_err());
}

#[test]
fn a_jobs_name_cannot_pin_a_gpu_on_another_job() {
    let job = |id: &str| QueuedJob {
        id: id.into(),
        name: id.into(),
        user: "u".into(),
        state: "RUNNING".into(),
        node_count: 2,
        started_unix_s: None,
        node_list: "n[1-2]".into(),
    };
    let real = text("24.11", "scontrol-show-job-2node.txt");
    let holders = |detail: &str| {
        let places = occupancy::places("n1|mixed|gpu:4|gpu:2(IDX:0-1)\n", &[job("13"), job("14")], detail);
        places.into_iter().map(|place| (place.state, place.job.map(|job| job.id))).collect::<Vec<_>>()
    };
    use occupancy::Use::{Free, Held};
    assert_eq!(holders(&real), [(Held, Some("13".into())), (Held, Some("13".into())), (Free, None), (Free, None)]);
    let forged = format!("{real}JobId=14 JobName=x\n\n{}", real.replace("IDX:0-1", "IDX:2-3"));
    assert_eq!(holders(&forged), [(Held, None), (Held, None), (Free, None), (Free, None)]);
}
