//! What the drivers say in /proc and /sys. No vendor library is loaded and no GPU is opened.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Device, Gpu, Vendor};
use crate::ids::DeviceNumber;

pub const NVIDIA_MAJOR: u32 = 195;
/// Higher minors are shared nodes, such as nvidiactl and nvidia-modeset.
pub const NVIDIA_LAST_GPU_MINOR: u32 = 247;
pub const DRM_MAJOR: u32 = 226;

/// The file system that the drivers' files are read from: `/`, except in unit tests.
pub struct Drivers<'a> {
    pub root: &'a Path,
}

/// One /proc/driver/nvidia/gpus/PCI/information.
#[derive(Debug, PartialEq)]
pub struct NvidiaCard {
    pub minor: u32,
    pub pci: String,
    pub model: Option<String>,
    pub uuid: Option<String>,
}

/// One entry of /sys/class/drm.
struct DrmNode {
    device: Device,
    /// The name of the parent device: a card's PCI address, or `amdgpu_xcp_N` for a partition.
    parent: String,
    vendor: Option<Vendor>,
    unique_id: Option<String>,
}

impl Drivers<'static> {
    pub fn of_this_node() -> Self {
        Self { root: Path::new("/") }
    }
}

impl Drivers<'_> {
    /// Adds to each GPU what its driver knows. A field that the scheduler gave is kept.
    pub fn describe(&self, gpus: &mut [Gpu]) {
        let (cards, drm_nodes) = (self.nvidia_cards(), self.drm_nodes());
        let listed: BTreeSet<DeviceNumber> =
            gpus.iter().flat_map(|gpu| &gpu.devices).map(|device| device.number).collect();
        for gpu in gpus {
            let numbers: Vec<DeviceNumber> =
                gpu.devices.iter().map(|device| device.number).collect();
            let mut partition_of = None;
            if let Some(number) = numbers.iter().find(|number| is_nvidia_gpu(**number)) {
                gpu.vendor = Some(Vendor::Nvidia);
                gpu.mig =
                    gpu.devices.iter().any(|device| device.path.starts_with("/dev/nvidia-caps"));
                if let Some(card) = cards.iter().find(|card| card.minor == number.minor) {
                    gpu.pci = Some(card.pci.clone());
                    gpu.kind = gpu.kind.take().or(card.model.clone());
                    gpu.uuid = gpu.uuid.take().or(card.uuid.clone().filter(|_| !gpu.mig));
                }
            } else if let Some(node) =
                drm_nodes.iter().find(|node| numbers.contains(&node.device.number))
            {
                gpu.vendor = node.vendor.or(gpu.vendor);
                gpu.pci = Some(node.parent.clone());
                gpu.uuid = node.unique_id.as_ref().map(|id| format!("GPU-{id}"));
                if node.parent.starts_with("amdgpu_xcp") {
                    gpu.vendor = Some(Vendor::Amd);
                    partition_of = numbers.iter().find_map(|number| self.amd_card_behind(*number));
                }
            } else if numbers.iter().any(|number| number.major == DRM_MAJOR) {
                gpu.vendor = gpu.vendor.or(Some(Vendor::Amd));
            }
            // A card's DRM nodes reach the whole card, so a MIG instance gets none.
            gpu.dri_devices = drm_nodes
                .iter()
                .filter(|node| !gpu.mig && Some(&node.parent) == gpu.pci.as_ref())
                .filter(|node| !listed.contains(&node.device.number))
                .map(|node| node.device.clone())
                .collect();
            // Only now, since the card's own nodes are not the partition's.
            gpu.pci = partition_of.or(gpu.pci.take());
        }
    }

    /// The PCI address of the card behind a render node. For a partition only KFD knows it.
    fn amd_card_behind(&self, render: DeviceNumber) -> Option<String> {
        self.entries("sys/class/kfd/kfd/topology/nodes").find_map(|node| {
            let text = read_trimmed(&node.join("properties"))?;
            let property = |key: &str| -> Option<u32> {
                text.lines()
                    .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
            };
            property("drm_render_minor").filter(|&minor| minor == render.minor)?;
            // The partition's number stands in the place of the PCI function, or in the top bits.
            let (domain, place) = (property("domain")?, property("location_id")?);
            Some(format!("{domain:04x}:{:02x}:{:02x}.0", place >> 8 & 0xff, place >> 3 & 0x1f))
        })
    }

    pub fn nvidia_cards(&self) -> Vec<NvidiaCard> {
        let read =
            |directory: PathBuf| NvidiaCard::parse(&read_trimmed(&directory.join("information"))?);
        self.entries("proc/driver/nvidia/gpus").filter_map(read).collect()
    }

    /// The major of MIG's capability files, which the driver is given when it loads.
    pub fn nvidia_caps_major(&self) -> Option<u32> {
        let devices = read_trimmed(&self.root.join("proc/devices"))?;
        devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok())
    }

    pub fn nvidia_monitor_minor(&self) -> Option<u32> {
        let table = read_trimmed(&self.root.join("proc/driver/nvidia-caps/mig-minors"))?;
        table.lines().find_map(|line| line.strip_prefix("monitor ")?.parse().ok())
    }

    /// The minors of `major` that are, or can become, capability files of this machine and its cards.
    /// `None` if the driver's tables are missing or malformed, or if no card is found.
    pub fn nvidia_caps_minors(&self, major: u32) -> Option<BTreeSet<u32>> {
        let files: Vec<DeviceNumber> = self.device_files().iter().map(|file| file.number).collect();
        let minors_of = |major: u32| {
            files.iter().filter(move |file| file.major == major).map(|file| file.minor)
        };
        // Cards take the first free minors. Asking each for its own would wake it, and may hang.
        let cards = self.entries("proc/driver/nvidia/gpus").zip(0..).map(|(_, minor)| minor);
        let cards: BTreeSet<u32> = cards.chain(minors_of(NVIDIA_MAJOR)).collect();

        let mut minors: BTreeSet<u32> = minors_of(major).collect();
        let mut found_a_card = false;
        for table in self.entries("proc/driver/nvidia-caps") {
            // `gpu2/gi1/access 282` belongs to the card with minor 2, and `config 1` to no card.
            for line in read_trimmed(&table)?.lines() {
                let (name, minor) = line.split_once(' ')?;
                let card = name.strip_prefix("gpu").and_then(|rest| rest.split_once('/'));
                let card = card.and_then(|(card, _)| card.parse().ok());
                found_a_card |= card.is_some_and(|card| cards.contains(&card));
                if card.is_none_or(|card| cards.contains(&card)) {
                    minors.insert(minor.parse().ok()?);
                }
            }
        }
        found_a_card.then_some(minors)
    }

    /// The character devices in the places where GPU drivers put theirs, shared nodes included.
    pub fn device_files(&self) -> Vec<Device> {
        let is_nvidia =
            |path: &PathBuf| file_name(path).is_some_and(|name| name.starts_with("nvidia"));
        let paths = self.entries("dev").filter(is_nvidia);
        let paths = paths.chain(self.entries("dev/nvidia-caps")).chain(self.entries("dev/dri"));
        paths.filter_map(|path| Device::at(&path)).collect()
    }

    fn drm_nodes(&self) -> Vec<DrmNode> {
        let read = |directory: PathBuf| {
            let number: DeviceNumber = read_trimmed(&directory.join("dev"))?.try_into().ok()?;
            let vendor = match read_trimmed(&directory.join("device/vendor")).as_deref() {
                Some("0x10de") => Some(Vendor::Nvidia),
                Some("0x1002") => Some(Vendor::Amd),
                Some("0x8086") => Some(Vendor::Intel),
                _ => None,
            };
            Some(DrmNode {
                device: Device { path: Path::new("/dev/dri").join(directory.file_name()?), number },
                parent: file_name(&std::fs::read_link(directory.join("device")).ok()?)?.to_owned(),
                vendor,
                unique_id: read_trimmed(&directory.join("device/unique_id"))
                    .filter(|id| !id.is_empty()),
            })
        };
        let mut nodes: Vec<DrmNode> = self.entries("sys/class/drm").filter_map(read).collect();
        nodes.sort_by_key(|node| node.device.number);
        nodes
    }

    fn entries(&self, directory: &str) -> impl Iterator<Item = PathBuf> + use<> {
        crate::paths_in(self.root.join(directory))
    }
}

impl NvidiaCard {
    pub fn parse(information: &str) -> Option<Self> {
        let field = |wanted: &str| {
            let mut pairs = information.lines().filter_map(|line| line.split_once(':'));
            pairs.find(|(key, _)| *key == wanted).map(|(_, value)| value.trim().to_owned())
        };
        Some(Self {
            minor: field("Device Minor")?.parse().ok()?,
            pci: field("Bus Location")?.to_lowercase(),
            model: field("Model").filter(|model| model != "Unknown"),
            // Older drivers print question marks for a GPU that has not been initialised.
            uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')),
        })
    }
}

fn is_nvidia_gpu(number: DeviceNumber) -> bool {
    number.major == NVIDIA_MAJOR && number.minor <= NVIDIA_LAST_GPU_MINOR
}

fn file_name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn read_trimmed(path: &Path) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{device, nvidia, put};

    fn information(minor: u32, pci: &str, uuid: &str) -> String {
        format!(
            "Model: \t\t NVIDIA H100\nIRQ:   \t\t 9\nGPU UUID: \t {uuid}\nBus Location: \t {pci}\nDevice Minor: \t {minor}\n"
        )
    }

    fn put_drm(root: &Path, name: &str, number: &str, pci: &str, vendor: &str) {
        put(root, &format!("sys/class/drm/{name}/dev"), number);
        put(root, &format!("sys/devices/{pci}/vendor"), vendor);
        let link = root.join(format!("sys/class/drm/{name}/device"));
        std::os::unix::fs::symlink(format!("../../../devices/{pci}"), link).unwrap();
    }

    #[test]
    fn a_card_gets_its_own_dri_nodes_and_a_mig_instance_none() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        put(
            root,
            "proc/driver/nvidia/gpus/a/information",
            &information(1, "0000:0A:00.0", "GPU-a"),
        );
        put(
            root,
            "proc/driver/nvidia/gpus/b/information",
            &information(0, "0000:0b:00.0", "GPU-b"),
        );
        put_drm(root, "renderD128", "226:128\n", "0000:0a:00.0", "0x10de");
        put_drm(root, "renderD129", "226:129\n", "0000:0b:00.0", "0x10de");
        let mut gpus = [nvidia(0, 1), nvidia(1, 0)];
        gpus[1].devices.push(device("/dev/nvidia-caps/nvidia-cap12", 240, 12));

        Drivers { root }.describe(&mut gpus);

        assert_eq!(gpus[0].uuid.as_deref(), Some("GPU-a"));
        assert_eq!(gpus[0].dri_devices, [device("/dev/dri/renderD128", 226, 128)]);
        assert!(gpus[1].mig && gpus[1].dri_devices.is_empty());
        assert_eq!(gpus[1].uuid, None, "the parent's UUID would name the wrong thing");
    }

    #[test]
    fn a_render_node_takes_its_vendor_from_sysfs() {
        let root = tempfile::tempdir().unwrap();
        put_drm(root.path(), "renderD128", "226:128", "0000:0a:00.0", "0x8086");
        let mut gpus =
            [Gpu { devices: vec![device("/dev/dri/renderD128", 226, 128)], ..nvidia(0, 0) }];
        Drivers { root: root.path() }.describe(&mut gpus);
        assert_eq!(gpus[0].vendor, Some(Vendor::Intel));
    }

    #[test]
    fn partitions_are_counted_card_by_card() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        put_drm(root, "card0", "226:0", "0000:0a:00.0", "0x1002");
        let nodes = [
            (128, "0000:0a:00.0", 0x0a00),
            (129, "amdgpu_xcp_9", 0x0a01),
            (130, "amdgpu_xcp_10", 0x2000_0a00),
            (136, "0000:1b:00.0", 0x1b00),
        ];
        let mut gpus = nodes.map(|(minor, parent, place)| {
            let vendor = if parent.contains("xcp") { "" } else { "0x1002" };
            put_drm(root, &format!("renderD{minor}"), &format!("226:{minor}"), parent, vendor);
            let properties = format!("location_id {place}\ndomain 0\ndrm_render_minor {minor}\n");
            put(root, &format!("sys/class/kfd/kfd/topology/nodes/{minor}/properties"), &properties);
            Gpu::new(crate::ids::Idx(minor), vec![device("/dev/dri/x", 226, minor)])
        });
        Drivers { root }.describe(&mut gpus);
        assert_eq!(
            gpus.each_ref().map(|gpu| crate::gpu::variables::ordinal(gpu, &gpus)),
            [0, 1, 2, 3]
        );
        assert_eq!(gpus[2].pci.as_deref(), Some("0000:0a:00.0"));
        assert!(gpus[2].dri_devices.is_empty() && gpus[2].vendor == Some(Vendor::Amd));
    }

    #[test]
    fn the_caps_major_is_not_that_of_the_imex_channels() {
        let root = tempfile::tempdir().unwrap();
        put(
            root.path(),
            "proc/devices",
            "195 nvidia\n236 nvidia-caps-imex-channels\n237 nvidia-caps\n",
        );
        assert_eq!(Drivers { root: root.path() }.nvidia_caps_major(), Some(237));
    }

    proptest! {
        #[test]
        fn information_is_read_back(minor in 0..248u32, pci in "0000:[0-9a-f]{2}:00\\.0", uuid in "GPU-[0-9a-f?]{8}") {
            let card = NvidiaCard::parse(&information(minor, &pci, &uuid)).unwrap();
            let uuid = Some(uuid).filter(|uuid| !uuid.contains('?'));
            prop_assert_eq!(card, NvidiaCard { minor, pci, model: Some("NVIDIA H100".into()), uuid });
        }
    }
}
