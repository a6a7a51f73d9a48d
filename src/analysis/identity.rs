//! Which physical GPU each of a job's numbers means. Where that cannot be known, no GPU is named.

use crate::model::gpu::{GpuInfo, Inventory};
use crate::model::run::{Allocation, DeviceFile, Grant, MappedGpu, Numbering, Resolution, Slot};

/// `site_map` lists the GPU at each of Slurm's positions, or is empty.
pub fn grants(allocation: &Allocation, inventory: &Inventory, site_map: &[MappedGpu]) -> Vec<Grant> {
    let grant = |found: Option<(&GpuInfo, Resolution)>, slot: &Slot| Grant {
        gpu: found.map(|(gpu, _)| gpu.clone()),
        resolved_by: found.map_or(Resolution::Unknown, |(_, how)| how),
        slurm_index: slot.position,
        allocated: true,
        part: slot.part,
    };
    if allocation.whole_node {
        let whole = Slot { part: Some(1.0), ..Slot::default() };
        let silent_cards =
            (0..inventory.card_count).filter(|&index| inventory.gpus.iter().all(|gpu| gpu.index != index));
        let found = inventory.gpus.iter().map(|gpu| Some((gpu, Resolution::WholeNode)));
        return found.chain(silent_cards.map(|_| None)).map(|found| grant(found, &whole)).collect();
    }
    let mut grants: Vec<Grant> = Vec::new();
    for slot in &allocation.slots {
        let found = match (slot.position, &slot.uuid) {
            (Some(position), _) if !site_map.is_empty() => {
                mapped(site_map.get(position as usize), inventory).map(|gpu| (gpu, Resolution::SiteMap))
            }
            (_, Some(uuid)) => by_uuid(uuid, inventory).map(|gpu| (gpu, Resolution::Uuid)),
            _ => by_number(slot, allocation, inventory),
        };
        let is_new = |(gpu, _): &(&GpuInfo, Resolution)| grants.iter().all(|other| other.uuid() != Some(&gpu.uuid));
        grants.push(grant(found.filter(is_new), slot));
    }
    grants
}

fn mapped<'a>(entry: Option<&MappedGpu>, inventory: &'a Inventory) -> Option<&'a GpuInfo> {
    match entry? {
        MappedGpu::Index(index) => only(inventory, |gpu| gpu.index == *index),
        MappedGpu::Uuid(uuid) => by_uuid(uuid, inventory),
    }
}

fn by_uuid<'a>(uuid: &str, inventory: &'a Inventory) -> Option<&'a GpuInfo> {
    let by_old_mig_name = |gpu: &GpuInfo| {
        let mig = gpu.mig.as_ref()?;
        Some(format!("MIG-{}/{}/{}", mig.card_uuid, mig.gpu_instance?, mig.compute_instance?))
    };
    // CUDA accepts any prefix that fits one GPU.
    only(inventory, |gpu| gpu.uuid == uuid || by_old_mig_name(gpu).as_deref() == Some(uuid))
        .or_else(|| only(inventory, |gpu| gpu.uuid.starts_with(uuid)))
}

fn by_number<'a>(slot: &Slot, allocation: &Allocation, inventory: &'a Inventory) -> Option<(&'a GpuInfo, Resolution)> {
    let position = slot.position?;
    let is_alike = |gpu: &GpuInfo| gpu.name == inventory.gpus[0].name;
    // For a job that holds every GPU, their order does not matter.
    let holds_all =
        (0..inventory.card_count).all(|index| allocation.slots.iter().any(|slot| slot.position == Some(index)));
    let has_mig = inventory.gpus.iter().any(|gpu| gpu.mig.is_some());
    let follows_pci = match allocation.numbering {
        Numbering::DeviceFiles if slot.file.is_some() => {
            return by_file(slot.file?, inventory).map(|gpu| (gpu, Resolution::DeviceFile));
        }
        _ if has_mig => false,
        Numbering::PciOrder => true,
        Numbering::FastestFirst => inventory.gpus.iter().all(is_alike),
        Numbering::DeviceFiles | Numbering::Unknown => false,
    };
    let gpu = only(inventory, |gpu| gpu.index == position)?;
    match (follows_pci, holds_all && !has_mig) {
        (true, _) => Some((gpu, Resolution::CudaOrdinal)),
        (false, true) => Some((gpu, Resolution::WholeNode)),
        (false, false) => None,
    }
}

fn by_file(file: DeviceFile, inventory: &Inventory) -> Option<&GpuInfo> {
    match file {
        DeviceFile::Card { minor } => only(inventory, |gpu| gpu.minor == Some(minor) && gpu.mig.is_none()),
        DeviceFile::Mig { minor, instance } => only(inventory, |gpu| {
            let ids = gpu.mig.as_ref().map(|mig| mig.gpu_instance.zip(mig.compute_instance));
            gpu.minor == Some(minor) && ids.is_some_and(|ids| instance.is_none() || ids == instance)
        }),
    }
}

fn only(inventory: &Inventory, fits: impl Fn(&GpuInfo) -> bool) -> Option<&GpuInfo> {
    let mut fitting = inventory.gpus.iter().filter(|gpu| fits(gpu));
    fitting.next().filter(|_| fitting.next().is_none())
}
