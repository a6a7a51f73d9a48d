//! A job's cgroups, v1 and v2.

use crate::model::hostlist;
use crate::model::run::HostUsage;
use crate::model::stat::known_max;
use crate::os::procfs::Procfs;
use anyhow::{Context, Result};
use std::fs::File;
use std::io::Write;

/// Where a process stands in one hierarchy.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// Empty for v2.
    pub controllers: String,
    /// A job id or a SLUID.
    pub job: String,
    pub step: String,
    /// The job's cgroup, from the hierarchy's root.
    pub job_path: String,
}

pub fn placements(procfs: &Procfs, pid: u32) -> Vec<Placement> {
    procfs.text(&format!("proc/{pid}/cgroup")).unwrap_or_default().lines().filter_map(placement).collect()
}

fn placement(line: &str) -> Option<Placement> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    // Below `user@N.service` a user can make cgroups of any name.
    let names: Vec<&str> = path.split('/').take_while(|name| !name.starts_with("user@")).collect();
    let slurm_at = names.iter().position(|name| name.starts_with("slurm") || name.ends_with("slurmstepd.scope"))?;
    let step_at = slurm_at + names[slurm_at..].iter().position(|name| name.starts_with("step_"))?;
    let job = names[step_at - 1];
    let is_sluid = job.len() == 14 && job.starts_with('s') && job.bytes().all(|byte| byte.is_ascii_alphanumeric());
    Some(Placement {
        controllers: controllers.to_owned(),
        job: job.strip_prefix("job_").or(is_sluid.then_some(job))?.to_owned(),
        step: names[step_at].trim_start_matches("step_").to_owned(),
        job_path: names[..step_at].join("/"),
    })
}

/// What a reading leaves for the next. The default is that of a job that has just begun.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryMark {
    /// The kernel's high-water mark, which counts the cache too.
    peak_bytes: f64,
    cache_bytes: f64,
}

impl MemoryMark {
    /// The most that the job itself held since `earlier`, if the mark rose. The cache is taken at its larger.
    fn peak_bytes_since(self, earlier: Self) -> Option<f64> {
        (self.peak_bytes > earlier.peak_bytes).then(|| self.peak_bytes - self.cache_bytes.max(earlier.cache_bytes))
    }
}

/// The job's use now, with the peak of its memory since `mark`, which is moved on. Memory is what the kernel cannot
/// drop: the processes' own and shared memory, without the cache.
pub fn usage(procfs: &Procfs, placements: &[Placement], mark: &mut Option<MemoryMark>) -> HostUsage {
    let read = |controller: &str, file: &str| {
        let place = placements.iter().find(|place| place.controllers.split(',').any(|name| name == controller))?;
        procfs.text(&format!("sys/fs/cgroup/{}{}/{file}", place.controllers, place.job_path))
    };
    let whole = |controller, file| read(controller, file)?.trim().parse::<f64>().ok();
    let keyed = |text: &str, key: &str| {
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse::<f64>().ok())
    };
    const V2: &str = "";
    const MIB: f64 = (1 << 20) as f64;
    /// v1 writes "no limit" as a huge number.
    const NO_LIMIT_BYTES: f64 = (1u64 << 60) as f64;
    let cpu_s = read(V2, "cpu.stat").and_then(|stat| keyed(&stat, "usage_usec")).map(|us| us / 1e6);
    let cpu_set = read(V2, "cpuset.cpus.effective").or_else(|| read("cpuset", "cpuset.cpus"));

    let memory = |v2_file, v1_file| whole(V2, v2_file).or_else(|| whole("memory", v1_file));
    let held = |controller, own_key, shared_key| {
        let stat = read(controller, "memory.stat")?;
        Some(keyed(&stat, own_key)? + keyed(&stat, shared_key).unwrap_or(0.0))
    };
    let peak_bytes = memory("memory.peak", "memory.max_usage_in_bytes");
    let charged_bytes = memory("memory.current", "memory.usage_in_bytes");
    let held_bytes = held(V2, "anon", "shmem").or_else(|| held("memory", "total_rss", "total_shmem"));
    let marked = || Some(MemoryMark { peak_bytes: peak_bytes?, cache_bytes: (charged_bytes? - held_bytes?).max(0.0) });
    let between_bytes = std::mem::replace(mark, marked()).and_then(|earlier| marked()?.peak_bytes_since(earlier));
    let limit_bytes = memory("memory.max", "memory.limit_in_bytes");
    HostUsage {
        at_ms: 0,
        cpu_s: cpu_s.or_else(|| whole("cpuacct", "cpuacct.usage").map(|ns| ns / 1e9)),
        cpu_set: cpu_set.and_then(|list| hostlist::numbers(&list)).unwrap_or_default(),
        memory_peak_mib: known_max([held_bytes, between_bytes]).map(|bytes| bytes / MIB),
        memory_limit_mib: limit_bytes.filter(|&bytes| bytes < NO_LIMIT_BYTES).map(|bytes| bytes / MIB),
    }
}

/// Under `PrologFlags=RunInJob` a hook's child starts in the job's cgroups, with the job's devices, memory limit
/// and fate. Moves it to the root of each such hierarchy. Returns whether it was in one.
pub fn leave_job(procfs: &Procfs, pid: u32) -> Result<bool> {
    let placements = placements(procfs, pid);
    for place in &placements {
        let hierarchy = match place.controllers.as_str() {
            // Beside v1, the v2 hierarchy is mounted here.
            "" if procfs.path("sys/fs/cgroup/unified").is_dir() => "unified",
            controllers => controllers.trim_start_matches("name="),
        };
        let members = procfs.path(&format!("sys/fs/cgroup/{hierarchy}/cgroup.procs"));
        let moved =
            File::options().write(true).open(&members).and_then(|mut file| file.write_all(pid.to_string().as_bytes()));
        moved.with_context(|| {
            format!("cannot leave the job's cgroup through {}; run the sampler as a service", members.display())
        })?;
    }
    Ok(!placements.is_empty())
}
