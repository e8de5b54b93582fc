//! The caller's jobs, as the commands for users find them.

use std::time::Duration;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Error, JobRecord, QueuedJob, Result};
use gpuguard_host::system;
use gpuguard_login::{queue, selector};

const CONTROLLER_PATIENCE: Duration = Duration::from_secs(20);
pub const NONE_HERE: &str =
    "you have no job on this node; run this on the node where your jobs are";

pub fn argument(typed: &str) -> Result<String, String> {
    match typed.len() <= selector::MAX_BYTES {
        true => Ok(typed.to_owned()),
        false => Err(format!("a job's id or name takes at most {} bytes", selector::MAX_BYTES)),
    }
}

pub fn in_the_cluster() -> Result<Vec<QueuedJob>> {
    (SCHEDULER.dialect.jobs_of)(system::caller(), CONTROLLER_PATIENCE)
}

/// The one of this node's `jobs` that `typed` names, and its step.
pub fn select<'a>(jobs: &'a [JobRecord], typed: &str) -> Result<(&'a JobRecord, Option<String>)> {
    let dialect = SCHEDULER.dialect;
    selector::select(jobs, typed, dialect, |job| Ok(job.is_abandoned())).map_err(|refusal| {
        match queue::explained(refusal.clone(), system::caller(), dialect) {
            same if same == refusal && jobs.is_empty() => Error(NONE_HERE.into()),
            explained => Error(explained.reason(dialect)),
        }
    })
}
