//! Why a login is turned away: one sentence for the user, and the cause for the log.

use crate::error::Error;
use crate::ids::JobId;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "you have no running job on this node, so start one with sbatch or salloc and log in again."
    )]
    NoJob,
    #[error("{wanted:?} is not one of your jobs on this node, so choose among yours: [{own}].")]
    NotYours { wanted: String, own: String },
    #[error(
        "{wanted:?} names several of your jobs on this node, so choose one by its id: [{matches}]."
    )]
    Ambiguous { wanted: String, matches: String },
    #[error(
        "job {job} has no step {step} on this node, so choose among its running steps: [{running}]."
    )]
    NoStep { job: JobId, step: String, running: String },
    #[error("this node admits no login outside a job, so name one of your jobs instead of `none`.")]
    OnlyInJobs,
    #[error("job {0} is still starting on this node, so try again in a moment.")]
    Starting(JobId),
    #[error("job {0} is no longer running on this node, so check it with squeue.")]
    Stale(JobId),
    #[error("job {0} is ending, so start another job to log in.")]
    Ending(JobId),
    #[error("job {0} is suspended, so log in again when it has resumed.")]
    Suspended(JobId),
    #[error(
        "Slurm is not answering for job {0}, so try again in a minute, then tell the administrator."
    )]
    NoAnswer(JobId),
    #[error(
        "the record of your job cannot be read, so use srun --overlap for now and tell the administrator."
    )]
    Damaged(Error),
    #[error(
        "this login could not be confined to job {0}, so use srun --overlap for now and tell the administrator."
    )]
    NotConfined(JobId, Error),
    #[error(
        "this node cannot keep GPUs from a login outside a job, so start a job or ask the administrator to raise the fence."
    )]
    Unfenced,
    /// What the user asked for cannot be done, for a reason that is already a sentence.
    #[error("{0}")]
    Request(String),
    #[error("{0}, so tell the administrator.")]
    Broken(Error),
}

impl Refusal {
    /// Whether the user simply has no job that runs here, which a site may choose to admit.
    pub fn means_no_job(&self) -> bool {
        matches!(self, Self::NoJob | Self::Stale(_) | Self::Ending(_))
    }

    pub(super) fn lets_another_job_serve(&self) -> bool {
        self.means_no_job() || matches!(self, Self::Suspended(_))
    }

    /// What the user reads.
    pub fn sentence(&self) -> String {
        format!("gpuguard: {}", crate::log::printable(&self.to_string()))
    }

    /// What the administrator must mend, if anything.
    pub fn cause(&self) -> Option<&Error> {
        match self {
            Self::Damaged(cause) | Self::NotConfined(_, cause) | Self::Broken(cause) => Some(cause),
            _ => None,
        }
    }
}
