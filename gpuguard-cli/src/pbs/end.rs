//! A job's end, which may be heard of twice, late or not at all.

use gpuguard_core::{End, Result, Store, Tree, Version, now_ms};
use gpuguard_guard::ending;
use gpuguard_guard::notices;
use gpuguard_pbs::claim::Claim;
use gpuguard_pbs::event::Event;
use gpuguard_pbs::installation::Installation;

/// Held while a claim is made, and while claims are swept.
pub const LOCK: &str = "pbs";
/// pbs_mom writes a job's file only after the job has begun, and lists it to a hook a moment late.
const GRACE_SECONDS: u64 = 90;

pub fn reason(event: &Event) -> End {
    match event.exit_status.parse::<i32>() {
        Ok(0) => End::Finished,
        Ok(-29) => End::TimeLimit,
        Ok(-11) => End::Requeued,
        Ok(-14) => End::NodeFailure,
        // qdel's SIGTERM, as PBS counts it and as a shell does.
        Ok(271 | 143) => End::Cancelled,
        Ok(1..=127) => End::Failed,
        _ => End::Unexplained,
    }
}

/// It fails, and the cards stay taken, while any of the job's processes lives.
pub fn end(store: &Store, claim: &Claim, why: End) -> Result<()> {
    // First, so that no login slips in after the kill.
    claim.running().remove()?;
    // On v1 a frozen process does not die.
    let _ = freeze_logins(claim, false);
    let record = || {
        let record = store.job(claim.owner, &claim.job);
        // A rerun may have written its own by now. One that cannot be read is nobody's.
        record.map_or(Some(None), |job| {
            job.filter(|job| job.supervisor == claim.supervisor()).map(Some)
        })
    };
    record().flatten().iter().for_each(|job| notices::say_why_it_ends(job, why));
    let withdrawn = store.lock(claim.owner).and_then(|records| match record() {
        Some(_) => ending::retire(store, &records, claim.owner, &claim.job),
        None => Ok(()),
    });

    ending::kill_all_in(&claim.job, &[claim.cgroup()]);
    if Version::of_this_node() == Version::V1 {
        claim.devices().remove()?;
    }
    [claim.tasks(), claim.logins(), claim.cgroup()].iter().try_for_each(Tree::remove).and(withdrawn)
}

/// Ends each claim whose end was missed or has not succeeded. `listed` are pbs_mom's jobs, if known.
///
/// A job that has processes must be missing from those and from pbs_mom's files before it is killed.
pub fn sweep(store: &Store, pbs: &Installation, listed: Option<&[String]>) {
    let on_file = pbs.jobs();
    let is_forgotten = |claim: &Claim| {
        let is_unlisted = |ids: &[String]| ids.iter().all(|id| id != claim.job.as_str());
        claim.started + GRACE_SECONDS < now_ms() / 1000
            && on_file.as_ref().is_some_and(|jobs| !jobs.contains(&claim.job))
            && (listed.is_some_and(is_unlisted) || claim.tasks().pids().is_empty())
    };
    for claim in Claim::all().iter().filter(|claim| !claim.is_running() || is_forgotten(claim)) {
        end(store, claim, End::Unexplained).unwrap_or_else(|error| log::warn!("{error}"));
    }
}

/// PBS stops only the sessions that it knows. A suspended job keeps its cards.
pub fn freeze_logins(claim: &Claim, frozen: bool) -> Result<()> {
    match Version::of_this_node() {
        Version::V2 => claim.logins().write("cgroup.freeze", if frozen { "1" } else { "0" }),
        Version::V1 => {
            claim.logins().write("freezer.state", if frozen { "FROZEN" } else { "THAWED" })
        }
    }
}
