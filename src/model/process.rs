//! A process seen on a GPU.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// With the pid, tells a process from a later one that reuses its number.
    pub started_ticks: Option<u64>,
    /// The program's name. Command lines can hold secrets and are never read into a record.
    pub name: Option<String>,
    /// Unknown when `/proc` does not show the process: it has gone, or is in another PID namespace.
    pub uid: Option<u32>,
    pub claim: Option<Claim>,
}

impl Process {
    pub fn key(&self) -> (u32, Option<u64>) {
        (self.pid, self.started_ticks)
    }

    /// Programs that sit on a GPU on everyone's behalf.
    pub fn is_service(&self) -> bool {
        const DISPLAY_SERVERS: [&str; 6] = ["X", "Xorg", "Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11"];
        let name = self.name.as_deref().unwrap_or_default();
        self.is_mps_server() || (self.claim.is_none() && DISPLAY_SERVERS.contains(&name))
    }

    pub fn is_mps_server(&self) -> bool {
        // The kernel cuts "nvidia-cuda-mps-server" at 15 bytes.
        self.claim.is_none() && self.name.as_ref().is_some_and(|name| name.starts_with("nvidia-cuda-mps"))
    }
}

/// The job and step that a process appears to belong to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// A job id or a SLUID.
    pub job: String,
    pub step: Option<String>,
    pub by: Evidence,
}

/// How a process was tied to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Cgroup,
    Slurmstepd,
    Environment,
    /// It descends from `gpueff run`.
    Descent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcessKind {
    #[default]
    Compute,
    Graphics,
}
