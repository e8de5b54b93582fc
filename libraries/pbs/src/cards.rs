//! PBS only counts GPUs. This finds the node's cards, and picks a job's.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuguard_core::gpu::driver::{DRM_MAJOR, Drivers, NVIDIA_MAJOR};
use gpuguard_core::{Device, DeviceNumber, Gpu, Idx, IdxSet, Inventory, Vendor};

const FIRST_RENDER_MINOR: u32 = 128;

/// The NVIDIA cards, or where there is none the AMD ones, or else Intel's. An IDX comes from its
/// device's minor, so it names the same card even after another has fallen off the bus.
pub fn inventory() -> Inventory {
    let drivers = Drivers::of_this_node();
    let (files, cards) = (drivers.device_files(), drivers.nvidia_cards());
    // A file may be there without its card, or may be made only at the card's first use.
    let mut minors: Vec<u32> = cards.iter().map(|card| card.minor).collect();
    if minors.is_empty() {
        let is_card = |file: &&Device| **file == nvidia_file(file.number.minor);
        minors = files.iter().filter(is_card).map(|file| file.number.minor).collect();
    }
    let nvidia = minors.into_iter().map(|minor| Gpu::new(Idx(minor), vec![nvidia_file(minor)]));
    let render =
        files.into_iter().filter(|file| file.number.major == DRM_MAJOR).filter_map(|file| {
            Some(Gpu::new(Idx(file.number.minor.checked_sub(FIRST_RENDER_MINOR)?), vec![file]))
        });
    let mut gpus: Vec<Gpu> = nvidia.collect();
    if gpus.is_empty() {
        gpus.extend(render);
    }
    drivers.describe(&mut gpus);
    let vendor: Option<Vendor> = gpus.iter().filter_map(|gpu| gpu.vendor).min();
    gpus.retain(|gpu| gpu.vendor.is_some() && gpu.vendor == vendor);
    gpus.sort_by_key(|gpu| gpu.idx);
    Inventory { gpus, ..Inventory::default() }
}

fn nvidia_file(minor: u32) -> Device {
    Device {
        path: format!("/dev/nvidia{minor}").into(),
        number: DeviceNumber { major: NVIDIA_MAJOR, minor },
    }
}

pub fn numa_node(gpu: &Gpu) -> Option<u32> {
    let file = format!("/sys/bus/pci/devices/{}/numa_node", gpu.pci.as_ref()?);
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// `count` of the `free` cards, each of which comes with its NUMA node. They are from the fullest
/// node that has enough, which keeps the emptier ones for larger jobs, and else from the fewest.
pub fn pick(free: impl Iterator<Item = (Idx, Option<u32>)>, count: usize) -> Option<IdxSet> {
    let mut by_node = BTreeMap::<_, Vec<Idx>>::new();
    free.for_each(|(idx, node)| by_node.entry(node).or_default().push(idx));
    let mut nodes: Vec<Vec<Idx>> = by_node.into_values().collect();
    nodes.sort_by_key(|cards| match cards.len() {
        enough if enough >= count => (false, enough, Reverse(0)),
        too_few => (true, 0, Reverse(too_few)),
    });
    let picked: IdxSet = nodes.into_iter().flatten().take(count).collect();
    (picked.len() == count).then_some(picked)
}

#[cfg(test)]
mod tests {
    use gpuguard_core::comma_list;

    use super::*;

    #[test]
    fn a_jobs_cards_are_on_one_numa_node_when_they_can_be() {
        for (free, count, expected) in [
            (&[0, 1, 2, 3, 4, 5, 6, 7][..], 2, Some("0,1")),
            (&[3, 4, 5, 6, 7], 2, Some("4,5")),
            (&[0, 1, 2, 3, 6, 7], 2, Some("6,7")),
            (&[2, 3, 5, 6, 7], 4, Some("2,5,6,7")),
            (&[3, 4], 3, None),
            (&[], 0, Some("")),
        ] {
            let picked = pick(free.iter().map(|&idx| (Idx(idx), Some(idx / 4))), count);
            assert_eq!(picked.map(comma_list).as_deref(), expected, "{count} of {free:?}");
        }
    }
}
