//! slurmd's device list, as `slurmd -G` prints it. Slurm's GPU numbers are positions in this list.

use super::commands;
use super::decoy::Decoy;
use crate::model::hostlist;
use crate::model::run::{DeviceFile, SlurmInstall};
use crate::os::procfs::Procfs;
use anyhow::{Context, Result, ensure};
use std::path::Path;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceList {
    pub devices: Vec<Device>,
    pub has_shards: bool,
    pub has_mps: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub gres_type: String,
    pub path: String,
    /// `None` if the path is not an NVIDIA device's.
    pub file: Option<DeviceFile>,
    /// How many shards, or MPS units, it is divided into.
    pub units: u32,
}

impl DeviceList {
    /// `scratch` is a folder that the caller has to itself.
    pub fn of_node(install: &SlurmInstall, node: &str, scratch: &Path, procfs: &Procfs) -> Result<Self> {
        let decoy = Decoy::of(install, scratch)?;
        let output = commands::run_installed(&decoy.install, "slurmd", &["-G", "-N", node])?;
        let mig_minors = procfs.text("proc/driver/nvidia-caps/mig-minors").unwrap_or_default();
        Self::parse(&String::from_utf8_lossy(&output.stderr), &mig_minors).context("cannot read what slurmd -G printed")
    }

    pub fn parse(printed: &str, mig_minors: &str) -> Result<Self> {
        let mut list = Self::default();
        let mut divided = Vec::new();
        for (_, line) in printed.lines().filter_map(|line| line.split_once("Gres Name=")) {
            let field = |key| line.split_whitespace().find_map(|field| field.strip_prefix(key));
            let name = line.split_whitespace().next().unwrap_or_default();
            if !["gpu", "shard", "mps"].contains(&name) {
                continue;
            }
            list.has_shards |= name == "shard";
            list.has_mps |= name == "mps";
            let count: u32 = field("Count=").and_then(|count| count.parse().ok()).context("a line has no count")?;
            let Some(files) = field("File=").filter(|files| *files != "(null)") else {
                continue;
            };
            let paths = hostlist::expand(files).with_context(|| format!("malformed File={files}"))?;
            ensure!(!paths.is_empty(), "a line has no file");
            if name != "gpu" {
                divided.extend(paths.iter().map(|path| (path.clone(), count / paths.len() as u32)));
                continue;
            }
            // One device may have several files, as a MIG instance has three.
            let files_a_device = if count == 1 { paths.len() } else { 1 };
            ensure!(paths.len() == count as usize * files_a_device, "Count={count} does not fit File={files}");
            list.devices.extend(paths.chunks(files_a_device).map(|paths| Device {
                gres_type: field("Type=").unwrap_or_default().to_owned(),
                path: paths[0].clone(),
                file: device_file(paths, mig_minors),
                units: 0,
            }));
        }
        ensure!(!list.devices.is_empty(), "it lists no GPU device files");
        for device in &mut list.devices {
            device.units = divided.iter().find(|(path, _)| *path == device.path).map_or(0, |(_, units)| *units);
        }
        Ok(list)
    }

    pub fn has_several_types(&self) -> bool {
        self.devices.iter().any(|device| device.gres_type != self.devices[0].gres_type)
    }

    pub fn has_mig(&self) -> bool {
        self.devices.iter().any(|device| matches!(device.file, Some(DeviceFile::Mig { .. })))
    }
}

fn device_file(paths: &[String], mig_minors: &str) -> Option<DeviceFile> {
    let numbers = |prefix: &'static str| {
        paths.iter().filter_map(move |path| path.rsplit('/').next()?.strip_prefix(prefix)?.parse::<u32>().ok())
    };
    let minor = numbers("nvidia").next()?;
    if numbers("nvidia-cap").next().is_none() {
        return Some(DeviceFile::Card { minor });
    }
    Some(DeviceFile::Mig { minor, instance: numbers("nvidia-cap").find_map(|cap| mig_instance(cap, mig_minors)) })
}

/// Finds the line `gpu0/gi1/ci0/access 13` for the file `nvidia-cap13`.
fn mig_instance(cap: u32, mig_minors: &str) -> Option<(u32, u32)> {
    let suffix = format!("/access {cap}");
    let path = mig_minors.lines().find_map(|line| line.strip_suffix(&suffix))?;
    let (gpu_instance, compute_instance) = path.split_once("/gi")?.1.split_once("/ci")?;
    Some((gpu_instance.parse().ok()?, compute_instance.parse().ok()?))
}
