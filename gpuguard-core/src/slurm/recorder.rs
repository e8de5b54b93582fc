//! A record's life, from the job's prolog until the job ends.

use std::path::Path;

use super::allocation::Allocation;
use super::controller::JobReport;
use super::extern_step::ExternStep;
use super::hostlist;
use super::variables::{JOB_GPUS, learn_mig_uuids};
use crate::account::Exemptions;
use crate::cgroup::{Cgroup, Version};
use crate::error::Result;
use crate::fail;
use crate::filter::{Filter, v1, v2};
use crate::gpu::variables::mask_name;
use crate::gpu::{Gpu, Inventory, Vendor};
use crate::ids::{JobId, Uid, comma_list};
use crate::record::{Cgroups, JobRecord, Step};
use crate::settings::Settings;
use crate::store::{Handover, Store};

const BATCH_STEP: u32 = 0xffff_fffb;
const INTERACTIVE_STEP: u32 = 0xffff_fffa;
const NO_VALUE: u32 = 0xffff_fffe;

/// The prolog's environment is the only one that a user cannot forge. `variable` reads it.
pub fn prolog_ran(
    store: &Store,
    owner: Uid,
    job: &JobId,
    variable: impl Fn(&str) -> String,
) -> Result<()> {
    expect(store, owner, job);
    // The parts of a heterogeneous job have consecutive ids.
    let member = || {
        let leader: u32 = variable("SLURM_HET_JOB_ID").parse().ok().filter(|&id| id != 0)?;
        Some(format!("{leader}+{}", job.as_str().parse::<u32>().ok()?.checked_sub(leader)?))
    };
    let gpus = hostlist::idx_set(&variable(JOB_GPUS))?;
    let visible = variable(mask_name(Vendor::Nvidia));
    store.put_handover(job, &Handover { gpus, visible, member: member() })
}

/// Lets the owner's logins wait for the job. Without it they are only refused a little sooner.
pub fn expect(store: &Store, owner: Uid, job: &JobId) {
    if !store.is_starting(owner, job) {
        logged(store.lock(owner).and_then(|records| records.mark_starting(job)).map(Some));
    }
}

/// A job whose GPUs are known, and that logins cannot join yet.
pub struct StartingJob {
    step: ExternStep,
    owner: Uid,
    name: Option<String>,
    member: Option<String>,
    spans_nodes: bool,
    inventory: Inventory,
    allocation: Allocation,
}

impl StartingJob {
    /// `nodes` is the job's number of nodes, where that is known.
    pub fn resolve(
        store: &Store,
        step: ExternStep,
        owner: Uid,
        nodes: Option<u32>,
        ask: impl FnOnce(&JobId) -> Result<JobReport>,
    ) -> Self {
        let inventory = logged(store.inventory());
        let prolog = logged(store.take_handover(&step.job));
        let (mut name, mut member) =
            (None, prolog.as_ref().and_then(|prolog| prolog.member.clone()));
        let prolog_gpus = prolog.as_ref().map(|prolog| prolog.gpus.clone());
        let mut allocation = Allocation::decide(inventory.as_ref(), prolog_gpus, |inventory| {
            let report = ask(&step.job)?;
            (name, member) = (report.name().map(str::to_owned), report.member());
            report.gpus_on(&step.node, inventory)
        });
        if let Some(prolog) = prolog {
            learn_mig_uuids(&mut allocation.gpus, &prolog.gpus, &prolog.visible);
        }
        let spans_nodes = nodes != Some(1) || member.as_ref().is_some_and(|id| id.contains('+'));
        let inventory = inventory.unwrap_or_default();
        Self { step, owner, name, member, spans_nodes, inventory, allocation }
    }

    pub fn improves_on(&self, earlier: &JobRecord) -> bool {
        self.allocation.improves_on(&earlier.gpus)
    }

    /// For a job that was recorded in audit mode, and lacks only its filter.
    pub fn from_record(store: &Store, step: ExternStep, record: JobRecord) -> Self {
        let JobRecord { owner, name, member, spans_nodes, gpus, shortfall, .. } = record;
        let inventory = logged(store.inventory()).unwrap_or_default();
        Self {
            step,
            owner,
            name,
            member,
            spans_nodes,
            inventory,
            allocation: Allocation { gpus, shortfall },
        }
    }

    /// Call it once Slurm has set its own device rules. Whatever the outcome, logins stop waiting.
    pub fn publish(self, store: &Store, stepds_cgroups: Vec<Cgroup>) -> Result<()> {
        let (owner, job) = (self.owner, self.step.job.clone());
        let published = self.filter_and_record(store, stepds_cgroups);
        published.and(store.unmark_starting(owner, &job))
    }

    /// The filter goes up before the record appears, so that no login can get in ahead of it.
    fn filter_and_record(self, store: &Store, stepds_cgroups: Vec<Cgroup>) -> Result<()> {
        let Self { step, owner, name, member, spans_nodes, inventory, allocation } = self;
        let Allocation { gpus, shortfall } = allocation;
        let cgroups = step.login_cgroups(Version::of_this_node(), stepds_cgroups)?;
        let mut filter = Filter::for_job(&inventory, &gpus);
        if shortfall.is_some() {
            filter = filter.reopenable();
        }
        let unfiltered = Settings::is_auditing();
        if !unfiltered {
            put_up(&filter, &gpus, &cgroups, &step)?;
        }

        let closed = filter.closed_files(&inventory);
        let records = store.lock(owner)?;
        let earlier = store
            .job(owner, &step.job)
            .ok()
            .flatten()
            .filter(|old| old.supervisor == step.supervisor);
        let mut record = JobRecord {
            started_ms: step.started_ms()?,
            id: step.job,
            owner,
            name: None,
            supervisor: step.supervisor,
            cgroups,
            node_vendors: inventory.vendors(),
            closed,
            gpus,
            shortfall,
            steps: Default::default(),
            member,
            spans_nodes,
            unfiltered,
        };
        if let Some(earlier) = earlier {
            carry_over(earlier, &mut record);
        }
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

/// Keeps what the job's steps told an earlier record, which may have had fewer GPUs.
fn carry_over(earlier: JobRecord, record: &mut JobRecord) {
    for gpu in record.gpus.iter_mut().filter(|gpu| gpu.uuid.is_none()) {
        let same = earlier.gpus.iter().find(|old| old.devices == gpu.devices);
        gpu.uuid = same.and_then(|old| old.uuid.clone());
    }
    (record.name, record.steps) = (earlier.name, earlier.steps);
    record.member = record.member.take().or(earlier.member);
    let all = record.idx_set();
    for whole in [BATCH_STEP, INTERACTIVE_STEP] {
        record.steps.entry(step_name(whole)).and_modify(|step| step.gpus.clone_from(&all));
    }
}

fn put_up(filter: &Filter, gpus: &[Gpu], cgroups: &Cgroups, step: &ExternStep) -> Result<()> {
    let version = Version::of_this_node();
    let mut all = cgroups.adopted.iter().chain(&cgroups.joined);
    match (version, all.find(|cgroup| version == Version::V2 || cgroup.has_controller("devices"))) {
        (_, None) => fail!("the devices controller of cgroup v1 is not mounted"),
        (Version::V2, Some(cgroup)) => {
            v2::keep_inherited(cgroup)?;
            v2::apply(cgroup, filter, &Exemptions::default())
        }
        (Version::V1, Some(cgroup)) => {
            if *cgroup == step.own_devices_cgroup() {
                cgroup.create()?;
            }
            v1::apply(cgroup, filter)?;
            let own = gpus.iter().flat_map(Gpu::all_devices).map(|device| device.number);
            v1::reopen(
                cgroup,
                own.chain(filter.mig_monitor().filter(|&file| !filter.denies(file))),
            );
            Ok(())
        }
    }
}

/// What a step's own environment says. The user can forge all of it, so it never adds a GPU.
pub struct StepClaims {
    pub job_name: Option<String>,
    pub step_gpus: Option<String>,
    pub visible: Option<String>,
    /// The array's id and the task's, as SPANK gives them.
    pub array: Option<(u32, u32)>,
    pub announced_port: Option<u16>,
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
        record.offer_name(claims.job_name.as_deref());
        // Other steps take these from their environment, which may be an outer job's.
        let is_needed = step == BATCH_STEP || record.spans_nodes;
        if let Some((array, task)) = claims.array.filter(|&(_, task)| is_needed && task != NO_VALUE)
        {
            record.member.get_or_insert_with(|| format!("{array}_{task}"));
        }
        let mut gpus = record.idx_set();
        if ![BATCH_STEP, INTERACTIVE_STEP].contains(&step) {
            let claimed = claims.step_gpus.as_deref().and_then(|list| hostlist::idx_set(list).ok());
            gpus = &gpus & &claimed.unwrap_or_default();
        }
        learn_mig_uuids(&mut record.gpus, &gpus, claims.visible.as_deref().unwrap_or_default());
        record.steps.retain(|_, step| Path::new(&format!("/proc/{}", step.pid)).exists());
        record.steps.insert(step_name(step), Step { pid: std::process::id(), gpus });
    })?;
    if let Some(port) = claims.announced_port.filter(|_| recorded) {
        records.announce(job, port)?;
    }
    if !recorded && step == BATCH_STEP {
        store.unmark_starting(owner, job)?;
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
        store.lock(owner)?.update(job, |record| {
            record.offer_name(report.name());
            record.member = report.member();
        })?;
    }
    Ok(())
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
