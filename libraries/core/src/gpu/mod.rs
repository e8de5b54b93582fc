//! GPUs and their device files.

pub mod driver;
pub mod variables;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::ids::{DeviceNumber, Idx, IdxSet};

/// What the scheduler hands out as one GPU: a card, or a MIG instance of one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub idx: Idx,
    /// The files that the scheduler lists for it.
    pub devices: Vec<Device>,
    /// The same card's other nodes under /dev/dri, which the scheduler does not list.
    pub dri_devices: Vec<Device>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub vendor: Option<Vendor>,
    pub uuid: Option<String>,
    pub pci: Option<String>,
    pub mig: bool,
}

impl Gpu {
    /// A GPU of which nothing but its files is known yet.
    pub fn new(idx: Idx, devices: Vec<Device>) -> Self {
        Self {
            idx,
            devices,
            dri_devices: Vec::new(),
            kind: None,
            vendor: None,
            uuid: None,
            pci: None,
            mig: false,
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.devices.iter().all(Device::is_reachable)
    }

    pub fn all_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().chain(&self.dri_devices)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    pub path: PathBuf,
    pub number: DeviceNumber,
}

impl Device {
    /// The character device at `path`, if there is one.
    pub fn at(path: &Path) -> Option<Self> {
        let number = DeviceNumber::of(&rustix::fs::stat(path).ok()?)?;
        Some(Self { path: path.to_owned(), number })
    }

    /// Whether the real user can open it now, which its mode decides too.
    pub fn is_reachable(&self) -> bool {
        let modes = [Access::READ_OK, Access::WRITE_OK];
        modes.into_iter().any(|mode| rustix::fs::access(&self.path, mode).is_ok())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

/// The GPUs that the scheduler knows on this node, as it loaded them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    /// For each resource that shares GPUs, such as `shard`: the GPU behind each of its indices.
    pub shares: std::collections::BTreeMap<String, Vec<Option<Idx>>>,
    /// Whether the scheduler keeps jobs to their own GPUs. Only doctor goes by it.
    #[serde(default)]
    pub constrained: Option<bool>,
}

impl Inventory {
    pub fn gpus_among(&self, held: &IdxSet) -> Vec<Gpu> {
        self.gpus.iter().filter(|gpu| held.contains(&gpu.idx)).cloned().collect()
    }

    pub fn vendors(&self) -> BTreeSet<Vendor> {
        self.gpus.iter().filter_map(|gpu| gpu.vendor).collect()
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.gpus.iter().flat_map(|gpu| &gpu.devices)
    }
}
