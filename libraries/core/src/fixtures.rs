//! Values that the unit tests share.

#![allow(clippy::unwrap_used)]

use crate::dialect::Dialect;
use crate::gpu::{Device, Gpu, Vendor};
use crate::ids::{DeviceNumber, Idx, Uid};
use crate::queue::{Phase, QueuedJob};
use crate::record::JobRecord;

pub const ALICE: Uid = Uid(1000);

/// A scheduler that is none of the real ones.
pub static DIALECT: Dialect = Dialect {
    name: "Batch",
    submit: "submit",
    queue: "queue",
    is_in_force: || true,
    way_in: "attach",
    way_across: "attach JOB",
    unit_prefix: "batch",
    job_variable: "BATCH_JOB",
    gpus_variable: "BATCH_GPUS",
    describes_a_job: |name| name.starts_with("BATCH_") && name != "BATCH_CONF",
    named_steps: &["script"],
    login_step: "logins",
    job_cgroup: |_| None,
    is_in_a_task: |_| false,
    calling_job: |_, _| None,
    jobs_of: |_, _| Ok(Vec::new()),
};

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
        supervisor: serde_json::from_str(r#"{"pid":1,"socket":"/nonexistent"}"#).unwrap(),
        cgroups: Default::default(),
        gpus: gpus.iter().map(|&idx| nvidia(idx, idx)).collect(),
        shortfall: None,
        node_vendors: [Vendor::Nvidia].into(),
        closed: Vec::new(),
        steps: Default::default(),
        member: None,
        spans_nodes: false,
        unfiltered: false,
        ends_ms: None,
    }
}

pub fn queued(id: u32, name: &str, phase: Phase) -> QueuedJob {
    QueuedJob {
        id: id.to_string(),
        member: None,
        name: name.into(),
        phase,
        is_later_part: false,
        nodes: vec!["n1".into()],
        first_node: Some("n1".into()),
        time_left: String::new(),
        gpus_asked: None,
    }
}

/// Writes a file of a stand-in file system.
pub fn put(root: &std::path::Path, path: &str, text: &str) {
    let path = root.join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}
