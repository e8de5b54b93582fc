//! What a login must know of a scheduler: its words, its variables and the shape of its cgroups.

use std::net::SocketAddr;
use std::time::Duration;

use crate::cgroup::Cgroup;
use crate::error::Result;
use crate::ids::Uid;
use crate::queue::QueuedJob;
use crate::record::JobRecord;

/// Each scheduler's crate has one.
pub struct Dialect {
    pub name: &'static str,
    /// Whether this node's logins go by it. The last of a front's list always does.
    pub is_in_force: fn() -> bool,
    /// The commands that start a job, as they stand in a sentence.
    pub submit: &'static str,
    /// The command that lists jobs.
    pub queue: &'static str,
    /// The scheduler's own way to a shell in a job.
    pub way_in: &'static str,
    /// The command by which a job's own process reaches another job, called JOB.
    pub way_across: &'static str,
    /// How the names of the scheduler's systemd units begin.
    pub unit_prefix: &'static str,
    /// The two variables that a login gets: the job's id, and the IDX of its GPUs. A task's would
    /// make Lightning and JAX wait for peers that do not exist, and a nested job would inherit them.
    pub job_variable: &'static str,
    pub gpus_variable: &'static str,
    /// Whether a variable, in a process that comes from a job, describes that job.
    pub describes_a_job: fn(&str) -> bool,
    /// The steps that have a name instead of a number. Each holds all of its job's GPUs.
    pub named_steps: &'static [&'static str],
    /// The step that logins are in. To name it is to name the whole job.
    pub login_step: &'static str,
    /// The cgroup that has all of a job's processes, given the cgroups of one of them.
    pub job_cgroup: fn(&[Cgroup]) -> Option<Cgroup>,
    /// Whether these are the cgroups of a process in a step that runs tasks.
    pub is_in_a_task: fn(&[Cgroup]) -> bool,
    /// The job that made the connection from the first address to the second. It is only a hint.
    pub calling_job: fn([SocketAddr; 2], Duration) -> Option<String>,
    /// A user's jobs in the whole cluster. It asks the controller, so no login depends on it.
    pub jobs_of: fn(Uid, Duration) -> Result<Vec<QueuedJob>>,
}

impl Dialect {
    pub fn in_force([first, last]: [&'static Self; 2]) -> &'static Self {
        if (first.is_in_force)() { first } else { last }
    }

    /// The one of `jobs` that a process in `cgroups` belongs to, as a login or in a step.
    pub fn job_of<'a>(&self, cgroups: &[Cgroup], jobs: &'a [JobRecord]) -> Option<&'a JobRecord> {
        jobs.iter()
            .find(|job| (self.job_cgroup)(&job.cgroups.adopted).is_some_and(|it| it.holds(cgroups)))
    }
}
