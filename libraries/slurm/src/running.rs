//! The jobs and GPUs of this node as Slurm has them, whether or not they have been recorded.

use std::time::Duration;

use gpuguard_core::{Context, Error, Inventory, JobId, Result, Settings, Store, now_ms};
use gpuguard_host::RunningJob;

use crate::controller::JobReport;
use crate::extern_step::{ExternStep, describe_if_running, job_cgroup, node_and_job, supervisors};
use crate::site::{Site, Slurmd};

pub fn inventory() -> Result<Inventory> {
    // A slurmd without the plugin has kept no inventory up to date.
    let has_plugin = Slurmd::running()?.loaded_plugin().is_some();
    let kept = Store::of_this_node().inventory()?.filter(|_| has_plugin);
    kept.map_or_else(|| Site::of_this_node(true)?.ask_for_inventory(), Ok)
}

/// A job's GPUs come from its record, else from the controller.
pub fn jobs(inventory: &Inventory) -> Result<Vec<RunningJob>> {
    let (slurmd, mut jobs) = (Slurmd::running()?, Vec::<RunningJob>::new());
    for step in supervisors()? {
        let named =
            node_and_job(&step.socket).filter(|(_, id)| jobs.iter().all(|job| job.id != *id));
        let Some((node, id)) = named else { continue };
        let described = describe_if_running(&step, Settings::default().answer_wait());
        let Ok(Some((owner, cgroups))) = described else { continue };
        let untracked = "Slurm does not track jobs in cgroups: set ProctrackType=proctrack/cgroup";
        let cgroup = job_cgroup(&cgroups).ok_or(Error(untracked.into()))?;
        let gpus = match Store::of_this_node().job(owner, &id) {
            Ok(Some(record)) if record.shortfall.is_none() => record.gpus,
            _ => {
                let show = |job: &str| slurmd.scontrol(&["--details", "show", "job", job]);
                let held = JobReport::fetch_with(&id, show)
                    .and_then(|report| report.gpus_on(&node, inventory))
                    .cannot(format_args!("learn the GPUs of job {id}"))?;
                inventory.gpus_among(&held.gpus)
            }
        };
        jobs.push(RunningJob { id, owner, cgroup, gpus });
    }
    Ok(jobs)
}

/// Running jobs, older than `grace_ms`, whose owners cannot log in for want of a record.
pub fn unrecorded_jobs(grace_ms: u64) -> Result<Vec<JobId>> {
    let (store, is_auditing) = (Store::of_this_node(), Settings::is_auditing());
    let lacks_record = |step: &ExternStep| {
        let running = || describe_if_running(&step.stepd, Duration::from_secs(1)).ok()?;
        let (owner, _) = running()?;
        let is_starting = store.listing(owner).is_ok_and(|all| all.starting.contains(&step.job));
        let record = store.job(owner, &step.job).ok().flatten();
        let has_one = record.is_some_and(|job| {
            job.supervisor == step.supervisor() && (is_auditing || !job.unfiltered)
        });
        let is_old = now_ms().saturating_sub(step.started_ms().ok()?) >= grace_ms;
        // Asked again, since a job loses its record only after it has stopped running.
        (!has_one && !is_starting && is_old && running().is_some()).then(|| step.job.clone())
    };
    Ok(ExternStep::all()?.iter().filter_map(lacks_record).collect())
}
