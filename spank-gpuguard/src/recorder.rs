//! Keeps a job's record in step with Slurm's hooks. `gpuguard_slurm::recording` does the deciding.

use gpuguard_core::{Cgroup, Inventory, JobId, Result, Store, Uid, Version, processes};
use gpuguard_slurm::DIALECT;
use gpuguard_slurm::controller::JobReport;
use gpuguard_slurm::end_listener::EndListener;
use gpuguard_slurm::extern_step::{ExternStep, search_for_logins};
use gpuguard_slurm::recording::{self, BATCH_STEP, StartingJob, StepClaims};

pub fn prolog_ran(store: &Store, owner: Uid, job: &JobId) -> Result<()> {
    expect(store, owner, job);
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    store.put_handover(job, &recording::handover(job, variable)?)
}

/// Lets the owner's logins wait for the job. Without it they are only refused a little sooner.
pub fn expect(store: &Store, owner: Uid, job: &JobId) {
    if !store.is_starting(owner, job) {
        logged(store.lock(owner).and_then(|records| records.mark_starting(job)).map(Some));
    }
}

pub fn inventory(store: &Store) -> Option<Inventory> {
    logged(store.inventory())
}

pub fn resolve(
    store: &Store,
    job: (ExternStep, Uid, Option<u32>),
    inventory: Option<&Inventory>,
) -> StartingJob {
    let prolog = logged(store.take_handover(&job.0.job));
    StartingJob::resolve(job, inventory, prolog, JobReport::fetch)
}

/// `stepds` are the cgroups of the step's slurmstepd. Whatever the outcome, logins stop waiting.
pub fn publish(
    store: &Store,
    job: StartingJob,
    inventory: Option<Inventory>,
    stepds: Vec<Cgroup>,
) -> Result<()> {
    let (owner, id, inventory) = (job.owner, job.step.job.clone(), inventory.unwrap_or_default());
    let (started_ms, cgroups) = (job.step.started_ms(), (Version::of_this_node(), stepds));
    started_ms
        .and_then(|started_ms| job.record(&inventory, cgroups, started_ms))
        .and_then(|record| gpuguard_guard::publish(store, record, &inventory, &DIALECT))
        .and(store.unmark_starting(owner, &id))
}

pub fn step_started(
    store: &Store,
    owner: Uid,
    job: &JobId,
    step: u32,
    claims: &StepClaims,
) -> Result<()> {
    let records = store.lock(owner)?;
    let recorded = records.update(job, |record| {
        record.steps.retain(|_, step| processes::exists(step.pid));
        claims.add_to(record, step, std::process::id());
    })?;
    if let Some(port) = claims.announced_port.filter(|_| recorded) {
        records.announce(job, port)?;
    }
    if !recorded && step == BATCH_STEP {
        store.unmark_starting(owner, job)?;
        log::warn!(
            "job {job} has no record, so its owner cannot log in; is PrologFlags=Contain set?"
        );
    }
    Ok(())
}

pub fn step_ended(store: &Store, owner: Uid, job: &JobId, step: u32) -> Result<()> {
    let name = recording::step_name(step);
    store.lock(owner)?.update(job, |record| drop(record.steps.remove(&name))).map(drop)
}

/// Called when the extern step exits, and again by the epilog in case that step was killed.
pub fn job_ended(store: &Store, owner: Uid, job: &JobId, unique_id: Option<&str>) -> Result<()> {
    store.job(owner, job).ok().flatten().iter().for_each(EndListener::remove_socket);
    gpuguard_guard::ending::job_ended(store, owner, job, || {
        search_for_logins(owner, job, unique_id)
    })
}

/// For a job that has started no step here, and so has told nobody its name.
pub fn ask_for_missing_name(store: &Store, owner: Uid, job: &JobId) -> Result<()> {
    if store.job(owner, job)?.is_some_and(|record| record.name.is_none()) {
        let report = JobReport::fetch(job)?;
        store.lock(owner)?.update(job, |record| {
            record.offer_name(report.name());
            record.member = report.member();
        })?;
    }
    Ok(())
}

/// A source that fails is logged, and counts as silent.
fn logged<T>(source: Result<Option<T>>) -> Option<T> {
    source.inspect_err(|error| log::error!("{error}")).ok().flatten()
}
