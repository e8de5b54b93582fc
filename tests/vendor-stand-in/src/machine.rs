//! The machine that a test describes, one line per device, in the library's (PCI) order:
//!
//! ```text
//! gpu <minor> <PCI address> <uuid> <model>
//! mig <GPU instance id> <compute instance id> <uuid> <profile, such as 1g.10gb>
//! ```
//!
//! A `mig` line belongs to the `gpu` line above it and puts that GPU in MIG mode. For ROCm SMI the
//! minor is the render node's, and the uuid is a 64-bit number in hexadecimal.

use std::fs;
use std::sync::LazyLock;

const PATH: &str = "/run/lab/gpus";

pub struct Gpu {
    pub minor: u32,
    pub pci: PciAddress,
    pub uuid: String,
    pub model: String,
    pub migs: Vec<Mig>,
}

pub struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub function: u32,
}

pub struct Mig {
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub uuid: String,
    pub slices: u32,
    pub gigabytes: u32,
}

/// The GPUs, or `None` if the description is missing or malformed. It is read once per load of the
/// library, so that handles keep their meaning.
pub fn gpus() -> Option<&'static [Gpu]> {
    static GPUS: LazyLock<Option<Vec<Gpu>>> = LazyLock::new(|| {
        misbehave();
        parse(&fs::read_to_string(PATH).ok()?)
    });
    GPUS.as_deref()
}

/// A driver that is slow or crashes, for `slurmd -G` alone, while a test keeps one of these files.
fn misbehave() {
    let is_told =
        |file: &str| std::env::args().any(|word| word == "-G") && fs::exists(file).unwrap_or(false);
    while is_told("/run/lab/out/driver-hangs") {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    if is_told("/run/lab/out/driver-crashes") {
        std::process::exit(1);
    }
}

pub fn gpu(index: u32) -> Option<&'static Gpu> {
    gpus()?.get(index as usize)
}

pub fn gpu_count() -> Option<u32> {
    gpus()?.len().try_into().ok()
}

/// The kernel's CPUs, whatever the caller's affinity and cgroup allow it.
pub fn cpu_count() -> usize {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    info.lines().filter(|line| line.starts_with("processor")).count().max(1)
}

fn parse(text: &str) -> Option<Vec<Gpu>> {
    let mut gpus = Vec::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["gpu", minor, pci, uuid, model] => gpus.push(Gpu {
                minor: minor.parse().ok()?,
                pci: parse_pci(pci)?,
                uuid: uuid.into(),
                model: model.into(),
                migs: Vec::new(),
            }),
            ["mig", gpu_instance, compute_instance, uuid, profile] => {
                let (slices, gigabytes) = profile.strip_suffix("gb")?.split_once("g.")?;
                gpus.last_mut()?.migs.push(Mig {
                    gpu_instance: gpu_instance.parse().ok()?,
                    compute_instance: compute_instance.parse().ok()?,
                    uuid: uuid.into(),
                    slices: slices.parse().ok()?,
                    gigabytes: gigabytes.parse().ok()?,
                });
            }
            _ => return None,
        }
    }
    Some(gpus)
}

fn parse_pci(address: &str) -> Option<PciAddress> {
    let fields = address.split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
    match fields.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus @ 0..256, device @ 0..32, function @ 0..8] => {
            Some(PciAddress { domain, bus, device, function })
        }
        _ => None,
    }
}
