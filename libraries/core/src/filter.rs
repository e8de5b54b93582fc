//! Which devices a cgroup may not open.

use std::collections::BTreeSet;

use crate::gpu::driver::{DRM_MAJOR, Drivers, NVIDIA_LAST_GPU_MINOR, NVIDIA_MAJOR};
use crate::gpu::{Device, Gpu, Inventory};
use crate::ids::DeviceNumber;

/// Far more than one node has: 64 cards take the minors up to 191, and each further card three.
const LAST_DRM_MINOR: u32 = 511;
/// The size of the driver's table of capability files.
const LAST_CAPS_MINOR: u32 = 8191;

/// Character devices `major:first` to `major:last`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Range {
    pub major: u32,
    pub first: u32,
    pub last: u32,
    /// The range stands for every device of this major, which v1 can say in one rule.
    pub whole_major: bool,
}

impl Range {
    fn up_to(major: u32, last: u32, whole_major: bool) -> Self {
        Self { major, first: 0, last, whole_major }
    }

    fn contains(&self, number: DeviceNumber) -> bool {
        self.major == number.major && (self.first..=self.last).contains(&number.minor)
    }
}

/// A deny list. Whatever it does not name, such as nvidiactl or /dev/kfd, is left as it was.
#[derive(Debug, Clone, PartialEq)]
pub struct Filter {
    pub denied: Vec<Range>,
    pub caps_major: Option<u32>,
}

impl Filter {
    /// Denies every GPU of this node. Whole ranges go in, so that a GPU which the scheduler does
    /// not list, or whose node is made later, is closed too.
    pub fn deny_all_gpus(inventory: &Inventory) -> Self {
        Self::covering(inventory, Drivers::of_this_node().nvidia_caps_major())
    }

    pub fn covering(inventory: &Inventory, caps_major: Option<u32>) -> Self {
        let listed_caps =
            inventory.devices().find(|device| device.path.starts_with("/dev/nvidia-caps"));
        let caps_major = caps_major.or(listed_caps.map(|device| device.number.major));
        let mut denied = vec![
            Range::up_to(NVIDIA_MAJOR, NVIDIA_LAST_GPU_MINOR, false),
            Range::up_to(DRM_MAJOR, LAST_DRM_MINOR, true),
        ];
        denied.extend(caps_major.map(|major| Range::up_to(major, LAST_CAPS_MINOR, true)));
        for &Device { number, .. } in inventory.devices() {
            if !denied.iter().any(|range| range.contains(number)) {
                let DeviceNumber { major, minor } = number;
                denied.push(Range { major, first: minor, last: minor, whole_major: false });
            }
        }
        Self { denied, caps_major }
    }

    /// What binds the logins of a job that holds `gpus`. Without MIG's monitor file, which gives
    /// no use of any GPU, nvidia-smi cannot show an instance's state.
    pub fn for_job(inventory: &Inventory, gpus: &[Gpu]) -> Self {
        let filter = Self::deny_all_gpus(inventory).except(gpus);
        let monitor = gpus.iter().any(|gpu| gpu.mig).then(|| filter.mig_monitor()).flatten();
        filter.opening(monitor)
    }

    pub fn mig_monitor(&self) -> Option<DeviceNumber> {
        let (major, minor) = (self.caps_major?, Drivers::of_this_node().nvidia_monitor_minor()?);
        Some(DeviceNumber { major, minor })
    }

    /// The same filter with the devices of `gpus` left open.
    pub fn except(self, gpus: &[Gpu]) -> Self {
        self.opening(gpus.iter().flat_map(Gpu::all_devices).map(|device| device.number))
    }

    pub fn opening(mut self, numbers: impl IntoIterator<Item = DeviceNumber>) -> Self {
        for number in numbers {
            if let Some(position) = self.denied.iter().position(|range| range.contains(number)) {
                let range = Range { whole_major: false, ..self.denied.remove(position) };
                if range.first < number.minor {
                    self.denied.push(Range { last: number.minor - 1, ..range });
                }
                if number.minor < range.last {
                    self.denied.push(Range { first: number.minor + 1, ..range });
                }
            }
        }
        self
    }

    /// The same filter in rules that v1 can take back one device at a time.
    pub fn reopenable(mut self) -> Self {
        self.denied.iter_mut().for_each(|range| range.whole_major = false);
        self
    }

    /// Whether it has more than the ranges that are the same on every node.
    pub fn depends_on_the_node(&self) -> bool {
        *self != Self::covering(&Inventory::default(), None)
    }

    pub fn denies(&self, number: DeviceNumber) -> bool {
        self.denied.iter().any(|range| range.contains(number))
    }

    /// The files on this node that the filter closes: what a login probes to prove it is confined.
    pub fn closed_files(&self, inventory: &Inventory) -> Vec<Device> {
        let files =
            Drivers::of_this_node().device_files().into_iter().chain(inventory.devices().cloned());
        Vec::from_iter(BTreeSet::from_iter(files.filter(|device| self.denies(device.number))))
    }
}
