//! A record's life, from the job's prolog to its epilog.

use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::allocation::Allocation;
use super::controller::JobReport;
use super::extern_step::{ExternStep, own_devices_cgroups};
use super::hostlist;
use super::variables::learn_mig_uuids;
use crate::account::Exemptions;
use crate::cgroup::{Cgroup, Version};
use crate::error::Result;
use crate::fail;
use crate::filter::{Filter, v1, v2};
use crate::gpu::{Gpu, Inventory};
use crate::ids::{JobId, Uid, comma_list};
use crate::record::{JobRecord, Step};
use crate::store::{Handover, Store};

const BATCH_STEP: u32 = 0xffff_fffb;
const INTERACTIVE_STEP: u32 = 0xffff_fffa;

/// `job_gpus` is the prolog's `SLURM_JOB_GPUS`. No other hook sees one that a user cannot forge.
pub fn prolog_ran(store: &Store, job: &JobId, job_gpus: &str, visible: String) -> Result<()> {
    store.put_handover(job, &Handover { gpus: hostlist::idx_set(job_gpus)?, visible })
}

/// A job whose GPUs are known, and that logins cannot join yet.
pub struct StartingJob {
    step: ExternStep,
    owner: Uid,
    name: Option<String>,
    inventory: Inventory,
    allocation: Allocation,
}

impl StartingJob {
    pub fn resolve(
        store: &Store,
        step: ExternStep,
        owner: Uid,
        ask: impl FnOnce(&JobId) -> Result<JobReport>,
    ) -> Self {
        let inventory = logged(store.inventory());
        let mut name = None;
        let prolog = logged(store.take_handover(&step.job));
        let prolog_gpus = prolog.as_ref().map(|prolog| prolog.gpus.clone());
        let mut allocation = Allocation::decide(inventory.as_ref(), prolog_gpus, |inventory| {
            let report = ask(&step.job)?;
            name = report.name().map(str::to_owned);
            report.gpus_on(&step.node, inventory)
        });
        if let Some(prolog) = prolog {
            learn_mig_uuids(&mut allocation.gpus, &prolog.gpus, &prolog.visible);
        }
        Self { step, owner, name, inventory: inventory.unwrap_or_default(), allocation }
    }

    /// Call it once Slurm has set its own device rules. The filter goes up before the record
    /// appears, so that no login can get in ahead of it.
    pub fn publish(self, store: &Store, stepds_cgroups: Vec<Cgroup>) -> Result<()> {
        let Self { step, owner, name, inventory, allocation: Allocation { gpus, shortfall } } =
            self;
        let version = Version::of_this_node();
        let cgroups = step.login_cgroups(version, stepds_cgroups)?;
        let filter = Filter::deny_all_gpus(&inventory).except(&gpus);
        let mut all = cgroups.adopted.iter().chain(&cgroups.joined);
        match (
            version,
            all.find(|cgroup| version == Version::V2 || cgroup.has_controller("devices")),
        ) {
            (_, None) => fail!("the devices controller of cgroup v1 is not mounted"),
            (Version::V2, Some(cgroup)) => {
                v2::keep_inherited(cgroup)?;
                v2::apply(cgroup, &filter, &Exemptions::default())?;
            }
            (Version::V1, Some(cgroup)) => {
                if *cgroup == step.own_devices_cgroup() {
                    cgroup.create()?;
                }
                v1::apply(cgroup, &filter)?;
                v1::reopen(cgroup, gpus.iter().flat_map(Gpu::all_devices));
            }
        }

        let records = store.lock(owner)?;
        let earlier = store
            .job(owner, &step.job)
            .ok()
            .flatten()
            .filter(|old| old.supervisor == step.supervisor);
        let (earlier_name, steps) = earlier.map(|old| (old.name, old.steps)).unwrap_or_default();
        let mut record = JobRecord {
            started_ms: step.started_ms()?,
            id: step.job,
            owner,
            name: earlier_name,
            supervisor: step.supervisor,
            cgroups,
            node_vendors: inventory.vendors(),
            closed: filter.closed_files(&inventory),
            gpus,
            shortfall,
            steps,
        };
        record.offer_name(name.as_deref());
        records.put(&record)?;
        let (id, gpus) = (&record.id, comma_list(record.idx_set()));
        match &record.shortfall {
            None => tracing::info!("job {id} of uid {owner} holds IDX [{gpus}]"),
            Some(why) => tracing::error!("logins to job {id} get only IDX [{gpus}], because {why}"),
        }
        Ok(())
    }
}

/// What a step's own environment says. The user can forge all of it, so it never adds a GPU.
pub struct StepClaims {
    pub job_name: Option<String>,
    pub step_gpus: Option<String>,
    pub visible: Option<String>,
}

pub fn step_started(
    store: &Store,
    owner: Uid,
    job: &JobId,
    step: u32,
    claims: &StepClaims,
) -> Result<()> {
    let recorded = store.lock(owner)?.update(job, |record| {
        record.offer_name(claims.job_name.as_deref());
        let mut gpus = record.idx_set();
        if ![BATCH_STEP, INTERACTIVE_STEP].contains(&step) {
            let claimed = claims.step_gpus.as_deref().and_then(|list| hostlist::idx_set(list).ok());
            gpus = &gpus & &claimed.unwrap_or_default();
        }
        learn_mig_uuids(&mut record.gpus, &gpus, claims.visible.as_deref().unwrap_or_default());
        record.steps.retain(|_, step| Path::new(&format!("/proc/{}", step.pid)).exists());
        record.steps.insert(step_name(step), Step { pid: std::process::id(), gpus });
    })?;
    if !recorded && step == BATCH_STEP {
        tracing::warn!(
            "job {job} has no record, so its owner cannot log in; is PrologFlags=Contain set?"
        );
    }
    Ok(())
}

pub fn step_ended(store: &Store, owner: Uid, job: &JobId, step: u32) -> Result<()> {
    store.lock(owner)?.update(job, |record| drop(record.steps.remove(&step_name(step)))).map(drop)
}

/// For a job that has started no step here, and so has told nobody its name.
pub fn ask_for_missing_name(store: &Store, owner: Uid, job: &JobId) -> Result<()> {
    if store.job(owner, job)?.is_some_and(|record| record.name.is_none()) {
        let report = JobReport::fetch(job)?;
        store.lock(owner)?.update(job, |record| record.offer_name(report.name()))?;
    }
    Ok(())
}

/// Called when the extern step exits, and again by the epilog in case that step was killed.
///
/// Meanwhile another thread of slurmstepd ends X11 forwarding, and for a moment gives the whole
/// process the user's effective id. What fails then is done again.
pub fn job_ended(store: &Store, owner: Uid, job: &JobId) -> Result<()> {
    for _ in 0..20 {
        if forget(store, owner, job).is_ok() {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    forget(store, owner, job)
}

fn forget(store: &Store, owner: Uid, job: &JobId) -> Result<()> {
    if let Ok(Some(record)) = store.job(owner, job) {
        end_logins(&record);
    }
    store.lock(owner)?.retain(|name| name != job.as_str())?;
    store.take_handover(job)?;
    let prefix = format!("job_{job}_");
    let of_this_job = |cgroup: &Cgroup| {
        cgroup
            .path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    own_devices_cgroups()
        .children()
        .into_iter()
        .filter(of_this_job)
        .try_for_each(|cgroup| cgroup.remove())
}

/// Slurm has ended them all, unless its stepd was killed or a login hid in a cgroup that it made,
/// which v1 allows. Any such login would keep GPUs that are about to be somebody else's.
fn end_logins(record: &JobRecord) {
    for _ in 0..100 {
        let pids = logins_in(record);
        if pids.is_empty() {
            return;
        }
        for pid in pids.into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    tracing::error!("processes of logins to job {} would not end", record.id);
}

/// Looks only at the cgroups that never hold the slurmstepd itself.
pub(super) fn logins_in(record: &JobRecord) -> Vec<u32> {
    let tracking = record
        .cgroups
        .adopted
        .iter()
        .filter(|cgroup| cgroup.hierarchy.is_empty() || cgroup.has_controller("freezer"));
    let ours = record.cgroups.joined.iter().filter(|cgroup| own_devices_cgroups().contains(cgroup));
    tracking.chain(ours).flat_map(Cgroup::subtree).flat_map(|cgroup| cgroup.pids()).collect()
}

fn step_name(step: u32) -> String {
    match step {
        BATCH_STEP => "batch".into(),
        INTERACTIVE_STEP => "interactive".into(),
        number => number.to_string(),
    }
}

/// A source that fails is logged, and counts as silent.
fn logged<T>(source: Result<Option<T>>) -> Option<T> {
    source.inspect_err(|error| tracing::error!("{error}")).ok().flatten()
}
