//! The hooks, Slurm's settings, and the mapping from its numbers to GPUs.

use super::Checks;
use crate::analysis::identity;
use crate::cli::config::Config;
use crate::model::gpu::Inventory;
use crate::model::run::{Launch, SlurmInstall};
use crate::model::word;
use crate::os::files;
use crate::slurm::allocation::NodeSetup;
use crate::slurm::conf::SlurmConf;
use crate::slurm::devices::DeviceList;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The last two are where a configless slurmd keeps its copy.
const USUAL_CONFS: [&str; 5] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
];

pub fn check(checks: &mut Checks, config: &Config, inventory: Option<&Inventory>) {
    let path = std::env::var_os("SLURM_CONF")
        .map(PathBuf::from)
        .or_else(|| USUAL_CONFS.iter().map(PathBuf::from).find(|path| path.exists()));
    let Some(path) = path else {
        return checks.fail(
            "slurm",
            "no slurm.conf was found",
            "set SLURM_CONF; without Slurm, only `gpueff run` records",
        );
    };
    let conf = match SlurmConf::read(&path) {
        Ok(conf) => conf,
        Err(error) => return checks.fail("slurm", error, "set SLURM_CONF to the file that slurmd reads"),
    };
    for hook in ["prolog", "epilog"] {
        check_hook(checks, hook, &conf, path.parent().unwrap_or(&path), &config.node);
    }
    if conf.lists("prologflags", "runinjob") {
        let remedy = "systemctl enable --now gpueff-sampler, so that the sampler need not move itself out of a job";
        checks.warn("flags", "PrologFlags=RunInJob: the hooks run in the job's cgroup, and get no exit code", remedy);
    } else if conf.prolog_runs_at_allocation() {
        checks.pass("flags", "PrologFlags has the prolog run on every node at a job's start");
    } else {
        checks.warn(
            "flags",
            "the prolog waits for a node's first step, so the time before it counts as idle without readings",
            "add PrologFlags=Alloc to slurm.conf",
        );
    }
    let uses = |key| conf.lists(key, "cgroup");
    let is_v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    if !uses("proctracktype") && !conf.value("proctracktype").is_empty() {
        let found = "Slurm does not track jobs by cgroup, so reports lack CPU use and host memory";
        checks.warn("cgroups", found, "set ProctrackType=proctrack/cgroup and JobAcctGatherType=jobacct_gather/cgroup");
    } else if !is_v2 && !uses("jobacctgathertype") {
        checks.warn(
            "cgroups",
            "v1 without CPU accounting, so reports lack CPU use",
            "set JobAcctGatherType=jobacct_gather/cgroup",
        );
    } else {
        checks.pass("cgroups", if is_v2 { "v2" } else { "v1" });
    }
    let mut search_path = std::env::var_os("PATH").unwrap_or_default();
    search_path.push(if search_path.is_empty() { "" } else { ":" });
    search_path.push("/usr/local/sbin:/usr/sbin");
    let install = SlurmInstall { conf: path.into(), search_path, under_daemon: false };
    inventory.inspect(|inventory| check_mapping(checks, config, &install, conf.constrains_devices(), inventory));
}

fn check_hook(checks: &mut Checks, hook: &str, conf: &SlurmConf, conf_dir: &Path, node: &str) {
    let (dir, key) = (conf_dir.display(), format!("{}{}", hook[..1].to_uppercase(), &hook[1..]));
    let mut ours = None;
    for pattern in conf.values(hook) {
        let pattern = conf_dir.join(pattern.replace("%n", node));
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let scripts: Vec<PathBuf> =
            glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten().collect();
        if scripts.is_empty() {
            checks.fail(
                hook,
                format_args!("{} matches no file, which drains the node", pattern.display()),
                "run gpueff install-hooks",
            );
        }
        for script in scripts {
            if !script.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0) {
                checks.fail(
                    hook,
                    format_args!("{} cannot be run, which drains the node", script.display()),
                    "chmod +x it, or move it away",
                );
            }
            let text = String::from_utf8_lossy(&files::read_bounded(&script, 1).unwrap_or_default()).into_owned();
            if text
                .lines()
                .any(|line| !line.trim_start().starts_with('#') && line.contains("gpueff") && line.contains(hook))
            {
                ours = Some((script, text));
            }
        }
    }
    let is_on_path = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"]
        .iter()
        .any(|dir| Path::new(dir).join("gpueff").exists());
    match ours {
        None => checks.fail(
            hook,
            format_args!("no script that {key}= names calls gpueff"),
            format_args!("run gpueff install-hooks, and set {key}={dir}/{hook}.d/*"),
        ),
        Some((script, text)) if text.contains(&format!(" gpueff {hook}")) && !is_on_path => {
            checks.fail(
                hook,
                format_args!("{} will not find the program", script.display()),
                "install gpueff in /usr/local/bin",
            );
        }
        Some((script, _)) => match files::first_writable_by_others(&script, 0) {
            Some(loose) => checks.fail(
                hook,
                format_args!("other users can change {}", loose.display()),
                "make root its owner, and chmod go-w it",
            ),
            None => checks.pass(hook, script.display()),
        },
    }
}

fn check_mapping(
    checks: &mut Checks,
    config: &Config,
    install: &SlurmInstall,
    constrains_devices: bool,
    inventory: &Inventory,
) {
    let listed =
        |scratch: tempfile::TempDir| DeviceList::of_node(install, &config.node, scratch.path(), &Default::default());
    let devices = match tempfile::tempdir().map_err(Into::into).and_then(listed) {
        Ok(devices) => devices,
        Err(_) if config.is_whole_node() => {
            return checks.pass("mapping", "each job is recorded with all the node's GPUs (whole_nodes)");
        }
        Err(error) => {
            return checks.fail(
                "mapping",
                error,
                "make slurmd -G list the GPUs; if they are not a GRES, add this node to whole_nodes",
            );
        }
    };
    let (count, gpu_map) = (devices.devices.len() as u32, config.sampler_setup().settings.gpu_map);
    let setup = NodeSetup { devices: Some(devices), constrains_devices: Some(constrains_devices) };
    let mut mapped = std::collections::HashSet::new();
    for position in 0..count {
        let allocation = setup.allocation(&Launch { gpu_positions: vec![position], ..Launch::default() }, &[]);
        let grant = identity::grants(&allocation, inventory, &gpu_map).pop().unwrap_or_default();
        match &grant.gpu {
            Some(gpu) if !mapped.insert(gpu.uuid.clone()) => {
                checks.fail(
                    "mapping",
                    format_args!("Slurm's {position} is GPU {} again", gpu.number()),
                    "correct gpu_map",
                );
            }
            Some(gpu) => checks.pass(
                "mapping",
                format_args!(
                    "Slurm's {position} is GPU {}, by {}",
                    gpu.number(),
                    word(grant.resolved_by).replace('_', " ")
                ),
            ),
            None => checks.fail(
                "mapping",
                format_args!("Slurm's {position} cannot be matched to a GPU, unless Slurm gives the hooks its UUID"),
                if gpu_map.is_empty() {
                    "correct gres.conf, set ConstrainDevices=yes, or list this node in gpu_map"
                } else {
                    "correct gpu_map"
                },
            ),
        }
    }
}
