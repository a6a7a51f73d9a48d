//! Which of slurmd's devices a job holds, and how much of each.

use super::conf::SlurmConf;
use super::devices::DeviceList;
use super::show_job::{self, Amount, HeldGpu};
use crate::model::run::{Allocation, JobFacts, Launch, Numbering, Slot, SlurmInstall};
use crate::os::log;
use crate::os::procfs::Procfs;
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// In a larger job only the first node asks the controller.
const MOST_NODES_THAT_ASK: u32 = 8;
const SETUP_KEPT: Duration = Duration::from_secs(60);

/// What the node itself knows of Slurm's devices.
#[derive(Clone, Debug, Default)]
pub struct NodeSetup {
    pub devices: Option<DeviceList>,
    /// `None` if Slurm's configuration could not be read.
    pub constrains_devices: Option<bool>,
}

impl NodeSetup {
    fn read(install: &SlurmInstall, node: &str, scratch: &Path) -> Self {
        Self {
            devices: logged(DeviceList::of_node(install, node, scratch, &Procfs::default())),
            constrains_devices: logged(SlurmConf::read(Path::new(&install.conf))).map(|conf| conf.constrains_devices()),
        }
    }

    /// For hooks that no slurmd ran: the numbers are CUDA's.
    pub fn without_slurm() -> Self {
        Self { devices: None, constrains_devices: Some(false) }
    }

    /// The hooks list only one of a job's GPU types, and do not mark shards.
    pub fn needs_controller(&self, launch: &Launch) -> bool {
        self.hook_list_may_be_short(launch) || self.may_be_sharded(launch)
    }

    fn hook_list_may_be_short(&self, launch: &Launch) -> bool {
        let short = |list: &DeviceList| list.has_several_types() && launch.gpu_positions.len() < list.devices.len();
        launch.mps_pct.is_none() && self.devices.as_ref().is_some_and(short)
    }

    fn may_be_sharded(&self, launch: &Launch) -> bool {
        launch.mps_pct.is_none() && self.devices.as_ref().is_some_and(|list| list.has_shards)
    }

    /// `held` is the controller's list, or empty if it gave none.
    pub fn allocation(&self, launch: &Launch, held: &[HeldGpu]) -> Allocation {
        if launch.whole_node {
            return Allocation { whole_node: true, ..Allocation::default() };
        }
        let hook_part = (!self.may_be_sharded(launch)).then_some(launch.mps_pct.unwrap_or(100.0) / 100.0);
        let mut slots = hook_slots(launch, hook_part);
        let device = |position: u32| self.devices.as_ref()?.devices.get(position as usize);
        if !held.is_empty() {
            let slot = |gpu: &HeldGpu| Slot {
                position: Some(gpu.position),
                uuid: slots.iter().find(|slot| slot.position == Some(gpu.position)).and_then(|slot| slot.uuid.clone()),
                file: None,
                part: match gpu.amount {
                    Amount::Whole => Some(1.0),
                    Amount::Units { held, of } => {
                        let of = of.or(device(gpu.position).map(|device| device.units));
                        of.filter(|&of| (1..=of).contains(&held)).map(|of| f64::from(held) / f64::from(of))
                    }
                    Amount::Unknown => None,
                },
            };
            slots = held.iter().map(slot).collect();
        }
        for slot in &mut slots {
            slot.file = slot.position.and_then(device).and_then(|device| device.file);
        }
        // Beside MIG instances CUDA's ordinals follow no known rule, and Slurm needs constrained devices.
        let has_mig = self.devices.as_ref().is_some_and(DeviceList::has_mig);
        Allocation {
            slots,
            numbering: match self.constrains_devices {
                _ if has_mig => Numbering::DeviceFiles,
                Some(true) => Numbering::DeviceFiles,
                Some(false) => Numbering::FastestFirst,
                None => Numbering::Unknown,
            },
            whole_node: false,
            list_incomplete: held.is_empty() && self.hook_list_may_be_short(launch),
            exclusive: self.devices.as_ref().is_some_and(|list| !list.has_shards && !list.has_mps),
        }
    }
}

/// `CUDA_VISIBLE_DEVICES` pairs with `SLURM_JOB_GPUS`: a UUID where Slurm knows one, else the position again.
fn hook_slots(launch: &Launch, part: Option<f64>) -> Vec<Slot> {
    let (positions, visible) = (&launch.gpu_positions, &launch.visible_devices);
    let paired = positions.is_empty() || positions.len() == visible.len();
    let slot = |at: usize| {
        let name = visible.get(at).filter(|_| paired);
        let ordinal = name.and_then(|name| name.parse().ok());
        Slot {
            position: positions.get(at).copied().or(ordinal),
            uuid: name.filter(|_| ordinal.is_none()).cloned(),
            file: None,
            part,
        }
    };
    (0..if paired { visible.len() } else { positions.len() }).map(slot).collect()
}

fn logged<T>(result: Result<T>) -> Option<T> {
    result.map_err(log::warn).ok()
}

/// Asks slurmd and, where the node lacks the answer, the controller. Either may take seconds.
pub struct Locator {
    scratch: PathBuf,
    kept: Option<(Instant, NodeSetup)>,
}

impl Locator {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch, kept: None }
    }

    pub fn locate(&mut self, launch: &Launch) -> (Allocation, JobFacts) {
        let Some(install) = launch.slurm.as_ref().filter(|_| !launch.whole_node) else {
            return (NodeSetup::without_slurm().allocation(launch, &[]), JobFacts::default());
        };
        self.kept.take_if(|(read_at, setup)| read_at.elapsed() > SETUP_KEPT || setup.devices.is_none());
        let read = || (Instant::now(), NodeSetup::read(install, &launch.node, &self.scratch));
        let (_, setup) = self.kept.get_or_insert_with(read);
        let may_ask = launch.node_count <= MOST_NODES_THAT_ASK || launch.is_first_node();
        let shown = (may_ask && setup.needs_controller(launch)).then(|| logged(show_job::ask(install, launch)));
        let shown = shown.flatten().unwrap_or_default();
        (setup.allocation(launch, &shown.gpus), shown.facts)
    }
}

/// For a job that ended before its processes were seen.
pub fn facts_from_controller(launch: &Launch) -> JobFacts {
    launch.slurm.as_ref().and_then(|install| logged(show_job::ask(install, launch))).unwrap_or_default().facts
}
