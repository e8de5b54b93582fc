//! Finding a job that is not running on this node: it may wait, run elsewhere, or have just ended.

use std::time::Duration;

use gpuguard_core::{Dialect, QueuedJob, Result, Uid, fail};

use crate::{Refusal, selector};

/// The answer is already no, and the controller can only say why.
const PATIENCE: Duration = Duration::from_secs(3);

/// A running job comes before its successors in the queue, and those before its predecessors.
pub fn find<'a>(jobs: &'a [QueuedJob], typed: &str, dialect: &Dialect) -> Result<&'a QueuedJob> {
    let (mut found, _) = selector::matches(jobs, typed, dialect);
    if found.len() > 1 {
        found.retain(|job| !job.is_later_part);
    }
    let running: Vec<&QueuedJob> =
        found.iter().copied().filter(|job| job.has_its_nodes()).collect();
    let newest = || found.iter().max_by_key(|job| (job.id.len(), &job.id));
    match (running.as_slice(), found.iter().find(|job| !job.has_ended()).or_else(newest)) {
        ([job], _) | ([], Some(job)) => Ok(job),
        ([], None) => fail!(
            "{typed:?} is not one of your jobs, so choose among yours: [{}]",
            selector::list(jobs.iter().filter(|job| !job.has_ended()))
        ),
        _ => fail!(
            "{typed:?} names several of your running jobs, so choose one by its id: [{}]",
            selector::list(running)
        ),
    }
}

/// Says where the named job is instead, if the user has not simply mistyped it.
pub fn explained(refusal: Refusal, user: Uid, dialect: &Dialect) -> Refusal {
    let Refusal::NotYours { wanted, .. } = &refusal else { return refusal };
    let jobs = (dialect.jobs_of)(user, PATIENCE).unwrap_or_default();
    find(&jobs, wanted, dialect).map_or(refusal, |job| Refusal::Request(job.whereabouts() + "."))
}

#[cfg(test)]
mod tests {
    use gpuguard_core::Phase::*;
    use gpuguard_core::fixtures::{DIALECT, queued};

    use super::*;

    #[test]
    fn a_name_means_the_job_that_is_nearest_to_running() {
        let jobs = [
            queued(9, "run", Ended("failed".into())),
            queued(10, "run", Ended("timeout".into())),
            queued(11, "run", Waiting("pending (Priority)".into())),
            queued(12, "run", Running),
            queued(13, "run", Starting),
        ];
        let said = |count: usize, typed| {
            find(&jobs[..count], typed, &DIALECT)
                .map_or_else(|error| error.0, |it| it.whereabouts())
        };
        assert_eq!(said(2, "run"), "job 10 (run) has ended (timeout)");
        assert!(said(3, "run").starts_with("job 11 (run) is pending (Priority), and"));
        assert_eq!(said(4, "run"), "job 12 (run) is running on n1");
        assert!(said(5, "run").ends_with("by its id: [12 (run), 13 (run)]"));
        assert!(said(3, "rum").ends_with("choose among yours: [11 (run)]"));
    }
}
