//! A view of Slurm's configuration under which a second slurmd finds nothing of the running one.
//!
//! `slurmd -G` starts as the daemon does. It has each step in its spool reconfigure, deletes the script of a batch step
//! that is not listening yet, rewrites the topology cache, and sets up cgroups.

use super::commands;
use crate::model::run::SlurmInstall;
use anyhow::{Context, Result};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use tempfile::TempDir;

const FOLDER_NAME: &str = "slurm-conf";
const OWN_FILES: [&str; 2] = ["slurm.conf", "cgroup.conf"];
const OWN_SPOOL: &str = ".gpueff-spool";

/// Removed when dropped.
pub struct Decoy {
    pub install: SlurmInstall,
    _folder: TempDir,
}

impl Decoy {
    /// Only one at a time may use `parent`.
    pub fn of(site: &SlurmInstall, parent: &Path) -> Result<Self> {
        let version = commands::run_installed(site, "slurmd", &["-V"])?.stdout;
        let cgroup_conf = idle_cgroup_conf(&String::from_utf8_lossy(&version)).context("slurmd -V named no version")?;
        let folder = mirror(Path::new(&site.conf), cgroup_conf, parent)
            .with_context(|| format!("cannot copy {} to {}", site.conf.display(), parent.display()))?;
        let install = SlurmInstall { conf: folder.path().join("slurm.conf").into(), ..site.clone() };
        Ok(Self { install, _folder: folder })
    }
}

/// Where cgroups cannot be disabled, v1's plugin does nothing at its start.
fn idle_cgroup_conf(version_line: &str) -> Option<&'static str> {
    let mut numbers = version_line.split_whitespace().nth(1)?.split('.').map(str::parse::<u32>);
    Some(match (numbers.next()?.ok()?, numbers.next()?.ok()?) {
        release if release >= (24, 11) => "CgroupPlugin=disabled\n",
        release if release >= (21, 8) => "CgroupPlugin=cgroup/v1\n",
        _ => "",
    })
}

fn mirror(site_conf: &Path, cgroup_conf: &str, parent: &Path) -> std::io::Result<TempDir> {
    let (site_conf, parent) = (std::path::absolute(site_conf)?, std::path::absolute(parent)?);
    // A killed sampler leaves one.
    let _ = fs::remove_dir_all(parent.join(FOLDER_NAME));
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix(FOLDER_NAME).rand_bytes(0).permissions(private).tempdir_in(parent)?;
    let spool = folder.path().join(OWN_SPOOL);
    fs::create_dir(&spool)?;
    fs::write(folder.path().join("slurm.conf"), with_spool(&fs::read(&site_conf)?, &spool))?;
    fs::write(folder.path().join("cgroup.conf"), cgroup_conf)?;
    // Slurm looks for its other files, and for included ones, beside slurm.conf.
    for entry in fs::read_dir(site_conf.parent().unwrap_or(&site_conf))? {
        let entry = entry?;
        if !OWN_FILES.iter().any(|own| entry.file_name() == *own) {
            symlink(entry.path(), folder.path().join(entry.file_name()))?;
        }
    }
    Ok(folder)
}

/// The last of a key's values counts. An earlier one is dropped where that is simple, since slurmd would complain of it.
fn with_spool(site_conf: &[u8], spool: &Path) -> String {
    let is_replaced = |line: &str| {
        let setting = line.split('#').next().unwrap_or_default().split_once('=');
        setting.is_some_and(|(key, value)| {
            ["SlurmdSpoolDir", "SlurmdLogFile"].iter().any(|own| key.trim().eq_ignore_ascii_case(own))
                && !value.contains(['=', '\\'])
        })
    };
    let site_conf = String::from_utf8_lossy(site_conf);
    let kept: Vec<&str> = site_conf.lines().filter(|line| !is_replaced(line)).collect();
    format!("{}\n\nSlurmdSpoolDir=\"{1}\"\nSlurmdLogFile=\"{1}/log\"\n", kept.join("\n"), spool.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_gets_a_cgroup_plugin_that_it_has() {
        let lines = ["slurm 20.11.9\n", "slurm-wlm 22.05.8\n", "slurm 24.11.5\n", "slurm 26.05.0-0rc1\n", "usage"];
        let (v1, disabled) = (Some("CgroupPlugin=cgroup/v1\n"), Some("CgroupPlugin=disabled\n"));
        assert_eq!(lines.map(idle_cgroup_conf), [Some(""), v1, disabled, disabled, None]);
    }

    #[test]
    fn only_the_spool_and_the_log_change() {
        let site = b"slurmdspooldir = /var/spool # a=b\r\nSlurmdLogFile=/log GresTypes=gpu\nInclude nodes";
        assert_eq!(
            with_spool(site, Path::new("/a b")),
            "SlurmdLogFile=/log GresTypes=gpu\nInclude nodes\n\nSlurmdSpoolDir=\"/a b\"\nSlurmdLogFile=\"/a b/log\"\n"
        );
    }
}
