//! Values that the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::gpu::{Device, Gpu, Vendor};
use crate::ids::{DeviceNumber, Idx, Uid};
use crate::record::{JobRecord, Supervisor};

pub const ALICE: Uid = Uid(1000);

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(195), failure_persistence: None, ..Config::default() }
}

pub fn device(path: &str, major: u32, minor: u32) -> Device {
    Device { path: path.into(), number: DeviceNumber { major, minor } }
}

pub fn nvidia(idx: u32, minor: u32) -> Gpu {
    let file = device(&format!("/dev/nvidia{minor}"), 195, minor);
    Gpu { vendor: Some(Vendor::Nvidia), ..Gpu::new(Idx(idx), vec![file]) }
}

pub fn job(id: u32, started_ms: u64, gpus: &[u32]) -> JobRecord {
    JobRecord {
        id: id.into(),
        owner: ALICE,
        name: None,
        started_ms,
        supervisor: Supervisor { pid: 1, socket: "/nonexistent".into() },
        cgroups: Default::default(),
        gpus: gpus.iter().map(|&idx| nvidia(idx, idx)).collect(),
        shortfall: None,
        node_vendors: [Vendor::Nvidia].into(),
        closed: Vec::new(),
        steps: Default::default(),
        member: None,
        spans_nodes: false,
        unfiltered: false,
    }
}

/// Writes a file of a stand-in file system.
pub fn put(root: &std::path::Path, path: &str, text: &str) {
    let path = root.join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}
