//! Which job a login goes to.

use std::cmp::Reverse;

use super::Refusal;
use crate::record::JobRecord;

/// The jobs to try, best first: those with GPUs before those without, and the newer first.
/// `records` are all one user's, so `wanted` can only ever select among that user's own.
pub fn candidates(
    mut records: Vec<JobRecord>,
    wanted: Option<&str>,
) -> Result<Vec<JobRecord>, Refusal> {
    records.sort_by_cached_key(|job| {
        Reverse((!job.gpus.is_empty(), job.started_ms, job.id.as_str().len(), job.id.clone()))
    });
    let Some(wanted) = wanted else { return Ok(records) };
    let own = records.iter().map(|job| job.id.clone()).collect();
    records.retain(|job| job.id.as_str() == wanted);
    if records.is_empty() {
        return Err(Refusal::NotYours { wanted: wanted.to_owned(), own });
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::job;

    fn order(wanted: Option<&str>) -> Result<Vec<String>, Refusal> {
        let jobs = vec![
            job(9, 20, &[0]),
            job(10, 20, &[1]),
            job(11, 30, &[]),
            job(12, 10, &[2]),
            job(13, 5, &[]),
        ];
        Ok(candidates(jobs, wanted)?.iter().map(|job| job.id.to_string()).collect())
    }

    #[test]
    fn the_newest_with_gpus_comes_first() {
        assert_eq!(order(None).unwrap(), ["10", "9", "12", "11", "13"]);
    }

    #[test]
    fn a_wanted_job_is_the_only_candidate() {
        assert_eq!(order(Some("13")).unwrap(), ["13"]);
        assert!(matches!(order(Some("1")), Err(Refusal::NotYours { .. })));
    }
}
