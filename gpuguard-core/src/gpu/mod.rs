//! GPUs and their device files.

pub mod driver;
pub mod variables;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::ids::{DeviceNumber, Idx};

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

    pub fn all_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().chain(&self.dri_devices)
    }

    /// Whether this process's cgroups leave all of its files open.
    pub fn is_open(&self) -> bool {
        !self.devices.iter().any(Device::is_closed)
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

    pub fn is_closed(&self) -> bool {
        is_closed(&*self.path)
    }

    /// Whether the real user can open it now, which its mode decides too.
    pub fn is_reachable(&self) -> bool {
        MODES.into_iter().any(|mode| rustix::fs::access(&self.path, mode).is_ok())
    }
}

const MODES: [Access; 2] = [Access::READ_OK, Access::WRITE_OK];

/// Whether this process's cgroups deny the device at `path`, or there is no such file. Any other
/// error, such as SELinux's refusal of sshd, says nothing of what the user's shell will meet.
/// access(2) gives the verdict without waking the GPU.
pub fn is_closed(path: impl rustix::path::Arg + Copy) -> bool {
    let is_denied =
        |mode| matches!(rustix::fs::access(path, mode), Err(Errno::PERM | Errno::NOENT));
    MODES.into_iter().all(is_denied)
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
    pub fn vendors(&self) -> BTreeSet<Vendor> {
        self.gpus.iter().filter_map(|gpu| gpu.vendor).collect()
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.gpus.iter().flat_map(|gpu| &gpu.devices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_is_no_denial_closes_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let [absent, looping] = ["absent", "looping"].map(|name| directory.path().join(name));
        std::os::unix::fs::symlink(&looping, &looping).unwrap();
        assert_eq!([&*absent, &looping, "/dev/null".as_ref()].map(is_closed), [true, false, false]);
    }
}
