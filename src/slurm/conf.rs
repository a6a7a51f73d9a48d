//! The few settings of `slurm.conf` and `cgroup.conf` that change what a hook's facts mean.

use anyhow::{Context, Result, ensure};
use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;

const DEEPEST_INCLUDE: u32 = 8;

/// Keys are in lower case. Only the first setting of a line is kept, which is all that global settings have.
#[derive(Debug, Default)]
pub struct SlurmConf(HashMap<String, Vec<String>>);

impl SlurmConf {
    pub fn read(slurm_conf: &Path) -> Result<Self> {
        let mut conf = Self::default();
        conf.include(slurm_conf, 0)?;
        let cgroup_conf = slurm_conf.with_file_name("cgroup.conf");
        if !cgroup_conf.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            conf.include(&cgroup_conf, 0)?;
        }
        Ok(conf)
    }

    fn include(&mut self, path: &Path, depth: u32) -> Result<()> {
        ensure!(depth < DEEPEST_INCLUDE, "{} includes itself", path.display());
        let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        for line in String::from_utf8_lossy(&content).replace("\\\n", "").lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            match line.split_once(char::is_whitespace) {
                Some((word, file)) if word.eq_ignore_ascii_case("include") => {
                    let file = file.trim().replace("%c", &self.value("clustername").to_lowercase());
                    self.include(&path.parent().unwrap_or(path).join(file), depth + 1)?;
                }
                _ => {
                    if let Some((key, rest)) = line.split_once('=') {
                        let value = rest.split_whitespace().next().unwrap_or_default().trim_matches('"');
                        self.0.entry(key.trim().to_lowercase()).or_default().push(value.to_owned());
                    }
                }
            }
        }
        Ok(())
    }

    pub fn value(&self, key: &str) -> &str {
        self.values(key).last().map_or("", String::as_str)
    }

    /// Of a key that may stand several times, as `Prolog` may.
    pub fn values(&self, key: &str) -> &[String] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn lists(&self, key: &str, word: &str) -> bool {
        self.value(key).split([',', '/']).any(|item| item.eq_ignore_ascii_case(word))
    }

    /// Whether a job can open only its own device files.
    pub fn constrains_devices(&self) -> bool {
        self.lists("taskplugin", "cgroup")
            && ["yes", "true", "1", "up"].iter().any(|yes| self.lists("constraindevices", yes))
    }

    /// Whether the prolog runs on all of a job's nodes at its start, rather than at a node's first step.
    pub fn prolog_runs_at_allocation(&self) -> bool {
        ["alloc", "contain", "x11", "runinjob", "deferbatch", "nohold"]
            .iter()
            .any(|flag| self.lists("prologflags", flag))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn devices_are_constrained_only_with_the_task_plugin() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        fs::write(&path, "ClusterName=A\n#PrologFlags=Alloc\ninclude %c.conf\n").unwrap();
        fs::write(folder.path().join("a.conf"), "TaskPlugin=task/affinity\n").unwrap();
        fs::write(folder.path().join("cgroup.conf"), "ConstrainDevices = Yes # as advised\r\n").unwrap();
        let conf = SlurmConf::read(&path).unwrap();
        assert!(!conf.constrains_devices() && !conf.prolog_runs_at_allocation());

        fs::write(folder.path().join("a.conf"), "TaskPlugin=task/affinity,\\\ntask/cgroup\nPrologFlags=Contain")
            .unwrap();
        let conf = SlurmConf::read(&path).unwrap();
        assert!(conf.constrains_devices() && conf.prolog_runs_at_allocation());
    }
}
