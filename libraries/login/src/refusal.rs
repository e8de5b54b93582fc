//! Why a login is turned away: one sentence for the user, and the cause for the log.

use gpuguard_core::{Dialect, Error, JobId, printable};
use gpuguard_root::job::Failure::{self, *};

#[derive(Debug, Clone, PartialEq)]
pub enum Refusal {
    NoJob,
    NotYours {
        wanted: String,
        own: String,
    },
    Ambiguous {
        wanted: String,
        matches: String,
    },
    NoStep {
        job: JobId,
        step: String,
        running: String,
    },
    OnlyInJobs,
    Starting(JobId),
    Killed(JobId),
    /// What the user asked for cannot be done, for a reason that is already a sentence.
    Request(String),
    /// The node has a fault.
    Broken(Error),
    /// Root turned the job down.
    Failed(Failure),
}

impl Refusal {
    /// Whether the user simply has no job that runs here, which a site may choose to admit.
    pub fn means_no_job(&self) -> bool {
        matches!(self, Self::NoJob | Self::Failed(Stale(_) | Ending(_)))
    }

    pub(crate) fn lets_another_job_serve(&self) -> bool {
        self.means_no_job() || matches!(self, Self::Failed(Suspended(_)))
    }

    /// What the user reads.
    pub fn sentence(&self, dialect: &Dialect) -> String {
        format!("gpuguard: {}", printable(&self.reason(dialect)))
    }

    /// What the administrator must mend, if anything.
    pub fn cause(&self) -> Option<&Error> {
        match self {
            Self::Failed(Damaged(cause) | NotConfined(_, cause)) | Self::Broken(cause) => {
                Some(cause)
            }
            _ => None,
        }
    }

    /// For root, who is shown the cause and not the advice to tell root.
    pub fn into_error(self, dialect: &Dialect) -> Error {
        self.cause().cloned().unwrap_or_else(|| Error(self.reason(dialect)))
    }

    /// The user's text is in it: escape it.
    #[rustfmt::skip]
    pub fn reason(&self, dialect: &Dialect) -> String {
        let Dialect { name, submit, queue, way_in, .. } = dialect;
        match self {
            Self::NoJob =>
                format!("you have no running job on this node, so start one with {submit} and log in again."),
            Self::NotYours { wanted, own } =>
                format!("{wanted:?} is not one of your jobs on this node, so choose among yours: [{own}]."),
            Self::Ambiguous { wanted, matches } =>
                format!("{wanted:?} names several of your jobs on this node, so choose one by its id: [{matches}]."),
            Self::NoStep { job, step, running } =>
                format!("job {job} has no step {step} on this node, so choose among its running steps: [{running}]."),
            Self::OnlyInJobs =>
                "this node admits no login outside a job, so name one of your jobs instead of `none`.".into(),
            Self::Starting(job) =>
                format!("job {job} is still starting on this node, so try again in a moment."),
            Self::Killed(job) =>
                format!("this login was killed as it entered job {job}, so check whether the job has ended or is out of memory."),
            Self::Failed(Stale(job)) =>
                format!("job {job} is no longer running on this node, so check it with {queue}."),
            Self::Failed(Ending(job)) =>
                format!("job {job} is ending, so start another job to log in."),
            Self::Failed(Suspended(job)) =>
                format!("job {job} is suspended, so log in again when it has resumed."),
            Self::Failed(NoAnswer(job)) =>
                format!("{name} is not answering for job {job}, so try again in a minute, then tell the administrator."),
            Self::Failed(Damaged(_)) =>
                format!("the record of your job cannot be read, so use {way_in} for now and tell the administrator."),
            Self::Failed(NotConfined(job, _)) =>
                format!("this login could not be confined to job {job}, so use {way_in} for now and tell the administrator."),
            Self::Failed(Unfenced) =>
                "this node cannot keep GPUs from a login outside a job, so start a job or ask the administrator to raise the fence.".into(),
            Self::Request(sentence) => sentence.clone(),
            Self::Broken(cause) => format!("{cause}, so tell the administrator."),
        }
    }
}

impl From<Error> for Refusal {
    fn from(cause: Error) -> Self {
        Self::Broken(cause)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
