//! A job's end: its logins go, and then all that gpuguard kept for it.

use std::time::{Duration, Instant};

use gpuguard_core::store::OwnersRecords;
use gpuguard_core::{Cgroup, JobId, JobRecord, Result, Store, Tree, Uid, own_devices_cgroups};
use rustix::process::{Pid, Signal, kill_process};

use crate::{events, v2};

const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(50);

/// `find_logins` gives the cgroups that track the job's logins, in case it has no record.
///
/// What fails is done again, since meanwhile another thread of the scheduler's may give the whole
/// process the user's effective id for a moment, as when it ends X11 forwarding.
pub fn job_ended(
    store: &Store,
    owner: Uid,
    job: &JobId,
    find_logins: impl Fn() -> Vec<Cgroup>,
) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match forget(store, owner, job, find_logins()) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}

/// Drops the record of a job whose supervisor has gone. One with logins stays until the epilog,
/// since the job itself may be running on.
pub fn drop_if_abandoned(store: &Store, record: &JobRecord) -> Result<()> {
    if !record.is_abandoned() || !pids_in(&tracking(record)).is_empty() {
        return Ok(());
    }
    let records = store.lock(record.owner)?;
    // A requeue brings the same id and the same cgroups.
    if store.job(record.owner, &record.id)?.as_ref() == Some(record)
        && !store.is_starting(record.owner, &record.id)
    {
        retire(store, &records, record.owner, &record.id)?;
        tracking(record).iter().try_for_each(tidy)?;
    }
    Ok(())
}

/// Removes the job's record. If that can be read, the journal learns that its GPUs are free.
pub fn retire(store: &Store, records: &OwnersRecords<'_>, owner: Uid, job: &JobId) -> Result<()> {
    // The rest of the tidying comes last. It can fail, and a second try has no record to tell of.
    if let Ok(Some(record)) = store.job(owner, job) {
        records.remove_record(job)?;
        events::of_job(events::JOB_END, &record);
    }
    records.retain(|id| id != job)
}

fn forget(store: &Store, owner: Uid, job: &JobId, mut cgroups: Vec<Cgroup>) -> Result<()> {
    cgroups.extend(store.job(owner, job).ok().flatten().iter().flat_map(tracking));
    // An epilog that runs inside the job must not end itself, which would drain the node.
    let own = Cgroup::all_of("self").unwrap_or_default();
    cgroups.retain(|cgroup| !cgroup.holds(&own));
    // The scheduler has ended them all, unless the supervisor was killed or a login hid in a cgroup
    // that it made, which v1 allows.
    kill_all_in(job, &cgroups);
    let tidied = cgroups.iter().try_for_each(tidy);
    retire(store, &store.lock(owner)?, owner, job)?;
    store.take_handover(job).and(tidied)
}

/// A process that outlived its job would keep GPUs that are about to be somebody else's.
///
/// It loops because `cgroup.kill` does not wait, and v1 and Linux before 5.14 lack that file.
pub fn kill_all_in(job: &JobId, cgroups: &[Cgroup]) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let pids = pids_in(cgroups);
        if pids.is_empty() {
            return;
        }
        if Instant::now() > deadline {
            return log::error!("processes of job {job} would not end");
        }
        // Where the kernel has this file, no fork escapes and no reused pid is hit.
        let mut existing = cgroups.iter().filter(|cgroup| cgroup.exists());
        if !existing.all(|cgroup| cgroup.write("cgroup.kill", "1").is_ok()) {
            for pid in pids.into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        std::thread::sleep(PAUSE);
    }
}

/// A supervisor that died has left its cgroups, which are the scheduler's, and with them our filter.
fn tidy(cgroup: &Cgroup) -> Result<()> {
    if is_ours(cgroup) {
        return cgroup.remove();
    }
    let is_empty = || pids_in(std::slice::from_ref(cgroup)).is_empty();
    match cgroup.hierarchy.is_empty() && cgroup.exists() && is_empty() {
        true => v2::clear(cgroup),
        false => Ok(()),
    }
}

/// Every process of the job's logins.
pub(crate) fn login_pids(record: &JobRecord) -> Vec<u32> {
    pids_in(&tracking(record))
}

/// The record's cgroups that hold every login, and never the supervisor itself.
fn tracking(record: &JobRecord) -> Vec<Cgroup> {
    let theirs = record.cgroups.adopted.iter().filter(|cgroup| cgroup.tracks_jobs());
    let ours = record.cgroups.joined.iter().filter(|cgroup| is_ours(cgroup));
    theirs.chain(ours).cloned().collect()
}

pub(crate) fn is_ours(cgroup: &Cgroup) -> bool {
    own_devices_cgroups().holds(std::slice::from_ref(cgroup))
}

fn pids_in(cgroups: &[Cgroup]) -> Vec<u32> {
    cgroups.iter().flat_map(Cgroup::subtree).flat_map(|cgroup| cgroup.pids()).collect()
}
