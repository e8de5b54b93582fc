//! The seam between the `gpuguard` command and a scheduler's crate.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use gpuguard_core::{Cgroup, Dialect, Gpu, Inventory, JobId, JobRecord, QueuedJob, Result, Uid};

use crate::files::Files;
use crate::findings::Findings;

/// Each scheduler's crate has one.
pub struct Scheduler {
    pub dialect: &'static Dialect,
    /// The name of its daemon on a node.
    pub daemon: &'static str,
    /// Its PAM module that adopts logins, from which setup takes over.
    pub adopting_module: Option<&'static str>,
    /// Its PAM module that admits users with a job, and adopts nothing.
    pub admitting_module: &'static str,
    /// How a job comes to have a node to itself.
    pub whole_node: &'static str,

    pub presence: fn() -> Presence,
    pub jobs_by_id: fn(&[&JobId], Duration) -> Result<Vec<QueuedJob>>,
    /// The scheduler's name for a node need not be one that resolves.
    pub address_of: fn(node: &str) -> Result<String>,
    /// Tells a node that the connection from a TCP port is meant for a job.
    pub announce: fn(job: &str, node: &str, port: u16) -> Result<()>,
    /// The scheduler's own way to run a command in a job on this node. The command is still to be added.
    pub step_into: fn(&JobRecord, has_terminal: bool) -> Result<Command>,

    pub daemon_pid: fn() -> Result<u32>,
    /// This node's GPUs and jobs, also where nothing of gpuguard's is enabled.
    pub inventory: fn() -> Result<Inventory>,
    pub running_jobs: fn(&Inventory) -> Result<Vec<RunningJob>>,
    /// Doctor's checks of the scheduler, its hook and the records.
    pub examine: fn(&mut Findings, may_ask_controller: bool),
    /// The running jobs whose owners cannot log in for want of a record.
    pub unrecorded_jobs: fn() -> Result<Vec<JobId>>,

    /// What setup must do, given the files as they would be without it.
    pub needs: fn(&dyn Files) -> Result<Needs>,
    /// The same for an image, in which nothing runs, and which may lack the scheduler's configuration.
    pub needs_offline: fn(&dyn Files) -> Result<Needs>,
    /// Puts our hook for the scheduler's installed release in place.
    pub select_hook: fn() -> Result<()>,
    /// Returns once each running job has its record.
    pub start_recording: fn(has_new_files: bool) -> Result<()>,
    /// Has the daemon read the files that setup has restored.
    pub restore: fn() -> Result<()>,
}

/// How much of a scheduler this machine has. The commands go by the one that has most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Absent,
    Installed,
    Running,
    SetUp,
}

pub struct RunningJob {
    pub id: JobId,
    pub owner: Uid,
    /// The one that has all of its processes.
    pub cgroup: Cgroup,
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    /// What the administrator must do first.
    pub obstacles: Vec<String>,
    /// What the administrator should know.
    pub remark: Option<String>,
    /// A file for the daemon's systemd unit, and its lines.
    pub drop_in: Option<(PathBuf, &'static str)>,
    /// A file of the scheduler's, and the line to add to it.
    pub hook_line: Option<(PathBuf, String)>,
}
