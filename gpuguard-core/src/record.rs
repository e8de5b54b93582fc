//! The job record: all that a login needs to know about one job on this node.
//!
//! Jobs outlive upgrades. A later release may add fields that have defaults; any other change
//! takes a new [`FORMAT`] and a migration. docs/architecture.md describes the fields.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::gpu::{Device, Gpu, Vendor};
use crate::ids::{IdxSet, JobId, Uid};

pub const FORMAT: u32 = 1;
pub const MAX_NAME_CHARS: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub owner: Uid,
    /// The user's own text: escape it wherever it is shown.
    pub name: Option<String>,
    /// Milliseconds since the epoch.
    pub started_ms: u64,
    pub supervisor: Supervisor,
    pub cgroups: Cgroups,
    pub gpus: Vec<Gpu>,
    /// Why `gpus` may be fewer than the job holds.
    pub shortfall: Option<String>,
    pub node_vendors: BTreeSet<Vendor>,
    /// The GPU files that a login must find closed.
    pub closed: Vec<Device>,
    pub steps: BTreeMap<String, Step>,
    /// The job's other id, as a member of an array or of a heterogeneous job.
    #[serde(default)]
    pub member: Option<String>,
    /// Whether the job may have processes on other nodes.
    #[serde(default)]
    pub spans_nodes: bool,
    /// Recorded in audit mode, and so with no filter up.
    #[serde(default)]
    pub unfiltered: bool,
}

/// The scheduler's process that adopts logins and ends them with the job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Supervisor {
    pub pid: u32,
    pub socket: PathBuf,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroups {
    /// Adoption puts a login in or below each of these.
    pub adopted: Vec<Cgroup>,
    /// A login enters these itself. Only cgroup v1 has any.
    pub joined: Vec<Cgroup>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The step's supervisor, by which a step that ended without notice is recognised.
    pub pid: u32,
    pub gpus: IdxSet,
}

impl JobRecord {
    pub fn idx_set(&self) -> IdxSet {
        self.gpus.iter().map(|gpu| gpu.idx).collect()
    }

    /// Whether a process that is in `cgroups` belongs to this job, as a login or in a step.
    pub fn holds(&self, cgroups: &[Cgroup]) -> bool {
        crate::slurm::extern_step::job_cgroup(&self.cgroups.adopted)
            .is_some_and(|job| cgroups.iter().any(|cgroup| job.contains(cgroup)))
    }

    /// Keeps the first name that is offered.
    pub fn offer_name(&mut self, name: Option<&str>) {
        if self.name.is_none() {
            self.name = name.map(|name| name.chars().take(MAX_NAME_CHARS).collect());
        }
    }
}

pub fn now_ms() -> u64 {
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX)
}
