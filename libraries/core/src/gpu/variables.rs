//! `CUDA_VISIBLE_DEVICES` and its kin, as the runtimes count behind a device filter.

use std::collections::BTreeSet;

use super::{Gpu, Vendor};
use crate::ids::comma_list;
use crate::settings::GpuIds;

/// Every mask that a runtime obeys. They stack, so a login starts with none and gets its vendor's.
pub const MASKS: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
];

pub fn mask_name(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Nvidia => "CUDA_VISIBLE_DEVICES",
        Vendor::Amd => "ROCR_VISIBLE_DEVICES",
        Vendor::Intel => "ZE_AFFINITY_MASK",
    }
}

/// The masks for a process that reaches exactly `gpus`, on a node with these vendors.
pub fn masks(
    gpus: &[Gpu],
    node_vendors: &BTreeSet<Vendor>,
    ids: GpuIds,
) -> Vec<(&'static str, String)> {
    masks_within(gpus, gpus, node_vendors, ids)
}

/// The masks that show only `shown` to a process that reaches `reachable`.
pub fn masks_within(
    reachable: &[Gpu],
    shown: &[Gpu],
    node_vendors: &BTreeSet<Vendor>,
    ids: GpuIds,
) -> Vec<(&'static str, String)> {
    let mut vendors: BTreeSet<Vendor> = reachable.iter().filter_map(|gpu| gpu.vendor).collect();
    if reachable.is_empty() {
        vendors.clone_from(node_vendors);
        if vendors.is_empty() {
            vendors.insert(Vendor::Nvidia);
        }
    }
    // CUDA puts faster types first, so no ordinal is certain to pick one card of a mixed set.
    let is_mixed = shown.len() < reachable.len()
        && reachable.windows(2).any(|pair| matches!(pair, [a, b] if a.kind != b.kind));
    let mask = |vendor: Vendor| {
        let own: Vec<&Gpu> = shown.iter().filter(|gpu| gpu.vendor == Some(vendor)).collect();
        // Level Zero takes no UUIDs. Without every UUID, ordinals are the only whole answer.
        let wants_uuids = vendor != Vendor::Intel
            && (ids == GpuIds::Uuid || is_mixed || own.iter().any(|gpu| gpu.mig));
        let uuids: Option<Vec<&String>> = own.iter().map(|gpu| gpu.uuid.as_ref()).collect();
        let ordinals: BTreeSet<usize> = own.iter().map(|gpu| ordinal(gpu, reachable)).collect();
        let value = uuids.filter(|_| wants_uuids).map_or_else(|| comma_list(ordinals), comma_list);
        (mask_name(vendor), value)
    };
    vendors.into_iter().map(mask).collect()
}

/// The runtimes count their own reachable cards in PCI order, which need not be the scheduler's.
pub fn ordinal(gpu: &Gpu, reachable: &[Gpu]) -> usize {
    let place = |gpu: &Gpu| (gpu.pci.clone(), gpu.devices.first().map(|file| file.number), gpu.idx);
    reachable.iter().filter(|other| other.vendor == gpu.vendor && place(other) < place(gpu)).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::nvidia;

    fn shown(gpus: &[Gpu], node: &[Vendor], ids: GpuIds) -> String {
        let masks = masks(gpus, &node.iter().copied().collect(), ids);
        masks.iter().map(|(name, value)| format!("{name}={value};")).collect()
    }

    fn with_uuid(idx: u32, uuid: &str) -> Gpu {
        Gpu { uuid: Some(uuid.into()), mig: uuid.starts_with("MIG"), ..nvidia(idx, idx) }
    }

    #[test]
    fn whole_gpus_count_from_zero_unless_uuids_are_asked_for() {
        let gpus = [with_uuid(5, "GPU-a"), with_uuid(7, "GPU-b")];
        assert_eq!(shown(&gpus, &[], GpuIds::Ordinal), "CUDA_VISIBLE_DEVICES=0,1;");
        assert_eq!(shown(&gpus, &[], GpuIds::Uuid), "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b;");
        let one_unknown = [with_uuid(5, "GPU-a"), nvidia(6, 6)];
        assert_eq!(shown(&one_unknown, &[], GpuIds::Uuid), "CUDA_VISIBLE_DEVICES=0,1;");
    }

    #[test]
    fn a_step_gets_its_places_in_pci_order_or_uuids_among_types() {
        let card =
            |idx, bus: &str| Gpu { pci: Some(bus.into()), ..with_uuid(idx, &format!("GPU-{bus}")) };
        let mut job = [card(2, "b1"), card(5, "17"), card(6, "65")];
        let step =
            |job: &[Gpu]| masks_within(job, &job[..1], &[].into(), GpuIds::Ordinal).remove(0).1;
        assert_eq!(step(&job), "2");
        job[1].kind = Some("h100".into());
        assert_eq!(step(&job), "GPU-b1");
    }

    #[test]
    fn mig_instances_go_by_uuid() {
        assert_eq!(
            shown(&[with_uuid(3, "MIG-a")], &[], GpuIds::Ordinal),
            "CUDA_VISIBLE_DEVICES=MIG-a;"
        );
    }

    #[test]
    fn only_the_vendors_own_mask_is_set() {
        let amd = [Gpu { vendor: Some(Vendor::Amd), ..nvidia(2, 2) }];
        // HIP obeys CUDA's mask too, so an empty one would hide this GPU on a mixed node.
        assert_eq!(
            shown(&amd, &[Vendor::Nvidia, Vendor::Amd], GpuIds::Ordinal),
            "ROCR_VISIBLE_DEVICES=0;"
        );
        assert_eq!(shown(&[], &[Vendor::Amd], GpuIds::Ordinal), "ROCR_VISIBLE_DEVICES=;");
        assert_eq!(shown(&[], &[], GpuIds::Ordinal), "CUDA_VISIBLE_DEVICES=;");
    }
}
