//! A job's end: its logins go, and then all that gpuguard kept for it.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::extern_step::{own_devices_cgroups, search_for_logins};
use super::stepd;
use crate::cgroup::Cgroup;
use crate::error::Result;
use crate::filter::v2;
use crate::ids::{JobId, Uid};
use crate::record::JobRecord;
use crate::store::Store;

const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(50);

/// Called when the extern step exits, and again by the epilog in case that step was killed.
///
/// Meanwhile another thread of slurmstepd ends X11 forwarding, and for a moment gives the whole
/// process the user's effective id. What fails then is done again.
pub fn job_ended(store: &Store, owner: Uid, job: &JobId, unique_id: Option<&str>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match forget(store, owner, job, unique_id) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}

/// Drops the record of a job whose slurmstepd has gone. One with logins stays until the epilog,
/// since the job itself may be running on.
pub fn drop_if_abandoned(store: &Store, record: &JobRecord) -> Result<()> {
    if !stepd::is_gone(&record.supervisor) || !pids_in(&tracking(record)).is_empty() {
        return Ok(());
    }
    let records = store.lock(record.owner)?;
    // A requeue brings the same id and the same cgroups.
    if store.job(record.owner, &record.id)?.as_ref() == Some(record)
        && !store.is_starting(record.owner, &record.id)
    {
        records.retain(|id| *id != record.id)?;
        tracking(record).iter().try_for_each(tidy)?;
    }
    Ok(())
}

fn forget(store: &Store, owner: Uid, job: &JobId, unique_id: Option<&str>) -> Result<()> {
    let mut cgroups = search_for_logins(owner, job, unique_id);
    cgroups.extend(store.job(owner, job).ok().flatten().iter().flat_map(tracking));
    // An epilog that Slurm runs inside the job must not end itself, which would drain the node.
    let own = Cgroup::all_of("self").unwrap_or_default();
    cgroups.retain(|cgroup| !own.iter().any(|own| cgroup.contains(own)));
    end_logins(job, &cgroups);
    let tidied = cgroups.iter().try_for_each(tidy);
    store.lock(owner)?.retain(|id| id != job)?;
    store.take_handover(job).and(tidied)
}

/// Slurm has ended them all, unless its stepd was killed or a login hid in a cgroup that it made,
/// which v1 allows. Any such login would keep GPUs that are about to be somebody else's.
fn end_logins(job: &JobId, cgroups: &[Cgroup]) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let pids = pids_in(cgroups);
        if pids.is_empty() {
            return;
        }
        if Instant::now() > deadline {
            return tracing::error!("processes of logins to job {job} would not end");
        }
        // Where the kernel has this file, no fork escapes and no reused pid is hit.
        if !cgroups
            .iter()
            .filter(|cgroup| exists(cgroup))
            .all(|cgroup| cgroup.write("cgroup.kill", "1").is_ok())
        {
            for pid in pids.into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        std::thread::sleep(PAUSE);
    }
}

/// A slurmstepd that died has left its cgroups, which are Slurm's, and with them our filter.
fn tidy(cgroup: &Cgroup) -> Result<()> {
    if own_devices_cgroups().contains(cgroup) {
        return cgroup.remove();
    }
    let is_empty = || pids_in(std::slice::from_ref(cgroup)).is_empty();
    match cgroup.hierarchy.is_empty() && exists(cgroup) && is_empty() {
        true => v2::clear(cgroup),
        false => Ok(()),
    }
}

/// The record's cgroups that hold every login, and never the slurmstepd itself.
fn tracking(record: &JobRecord) -> Vec<Cgroup> {
    let slurms = record
        .cgroups
        .adopted
        .iter()
        .filter(|cgroup| cgroup.hierarchy.is_empty() || cgroup.has_controller("freezer"));
    let ours = record.cgroups.joined.iter().filter(|cgroup| own_devices_cgroups().contains(cgroup));
    slurms.chain(ours).cloned().collect()
}

fn pids_in(cgroups: &[Cgroup]) -> Vec<u32> {
    cgroups.iter().flat_map(Cgroup::subtree).flat_map(|cgroup| cgroup.pids()).collect()
}

fn exists(cgroup: &Cgroup) -> bool {
    cgroup.directory().exists()
}
