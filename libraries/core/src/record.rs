//! The job record: all that a login needs to know about one job on this node.
//!
//! Jobs outlive upgrades. A later release may add fields that have defaults; any other change
//! takes a new format number and a migration. docs/architecture.md describes the fields.
//! Root reads a few of them through a type of its own, in `gpuguard_root::record`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::time::Duration;

pub use gpuguard_root::record::Cgroups;
pub use gpuguard_root::supervisor::Supervisor;
use serde::{Deserialize, Serialize};

use crate::gpu::{Device, Gpu, Vendor};
use crate::ids::{IdxSet, JobId, Uid};

pub const MAX_NAME_CHARS: usize = 256;
/// A job that may run this long has no time limit. It is a day short of the year that schedulers say.
pub const UNLIMITED_MS: u64 = 364 * 86_400_000;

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
    /// When its time limit ends it, as last learned. With no limit, that is a year or more away.
    #[serde(default)]
    pub ends_ms: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The step's supervisor, by which a step that ended without notice is recognised.
    pub pid: u32,
    pub gpus: IdxSet,
}

/// Why a job ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    TimeLimit,
    Cancelled,
    Preempted,
    Requeued,
    NodeFailure,
    Failed,
    Finished,
    Unexplained,
}

impl JobRecord {
    pub fn idx_set(&self) -> IdxSet {
        self.gpus.iter().map(|gpu| gpu.idx).collect()
    }

    /// `None` where the limit is unknown, absent or past.
    pub fn time_left_ms(&self, now_ms: u64) -> Option<u64> {
        let is_limit = |end: &u64| end.saturating_sub(self.started_ms) < UNLIMITED_MS;
        self.ends_ms.filter(is_limit)?.checked_sub(now_ms)
    }

    /// Whether the supervisor has certainly ended. One that is only slow or frozen has not.
    pub fn is_abandoned(&self) -> bool {
        let answer = self.supervisor.connect(Duration::from_millis(200));
        answer.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Keeps the first name that is offered.
    pub fn offer_name(&mut self, name: Option<&str>) {
        if self.name.is_none() {
            self.name = name.map(|name| name.chars().take(MAX_NAME_CHARS).collect());
        }
    }
}

/// What a user can call a job by, whether it runs here or waits in the queue.
pub trait Named {
    fn id(&self) -> &str;
    /// `ARRAY_TASK` or `LEADER+OFFSET`.
    fn member(&self) -> Option<&str>;
    fn name(&self) -> Option<&str>;

    /// The user's text is in it: escape it.
    fn label(&self) -> String {
        let name = self.name().map(|name| format!("{name:.40}"));
        let details: Vec<&str> = self.member().into_iter().chain(name.as_deref()).collect();
        match details.is_empty() {
            true => self.id().to_owned(),
            false => format!("{} ({})", self.id(), details.join(" ")),
        }
    }
}

impl Named for JobRecord {
    fn id(&self) -> &str {
        self.id.as_str()
    }
    fn member(&self) -> Option<&str> {
        self.member.as_deref()
    }
    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

pub fn now_ms() -> u64 {
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX)
}
