//! From what Slurm's hooks see to a job's record. Nothing here has an effect.

use gpuguard_core::gpu::variables::mask_name;
use gpuguard_core::store::Handover;
use gpuguard_core::{Cgroup, Inventory, JobId, JobRecord, Result, Step, Uid, Vendor, Version};

use crate::allocation::Allocation;
use crate::controller::{JobReport, epoch_ms};
use crate::extern_step::ExternStep;
use crate::hostlist;
use crate::variables::{JOB_GPUS, learn_mig_uuids};

pub const BATCH_STEP: u32 = 0xffff_fffb;
const INTERACTIVE_STEP: u32 = 0xffff_fffa;
const NO_VALUE: u32 = 0xffff_fffe;

/// The prolog's environment is the only one that a user cannot forge. `variable` reads it.
pub fn handover(job: &JobId, variable: impl Fn(&str) -> String) -> Result<Handover> {
    // The parts of a heterogeneous job have consecutive ids.
    let member = || {
        let leader: u32 = variable("SLURM_HET_JOB_ID").parse().ok().filter(|&id| id != 0)?;
        Some(format!("{leader}+{}", job.as_str().parse::<u32>().ok()?.checked_sub(leader)?))
    };
    let gpus = hostlist::idx_set(&variable(JOB_GPUS))?;
    // Slurm tells it from 23.02.
    let ends_ms = epoch_ms(&variable("SLURM_JOB_END_TIME"));
    Ok(Handover { gpus, visible: variable(mask_name(Vendor::Nvidia)), member: member(), ends_ms })
}

/// A job whose GPUs are known, and that logins cannot join yet.
pub struct StartingJob {
    pub step: ExternStep,
    pub owner: Uid,
    name: Option<String>,
    member: Option<String>,
    spans_nodes: bool,
    ends_ms: Option<u64>,
    allocation: Allocation,
}

impl StartingJob {
    /// `nodes` is the job's number of nodes, where that is known. `ask` reaches the controller.
    pub fn resolve(
        (step, owner, nodes): (ExternStep, Uid, Option<u32>),
        inventory: Option<&Inventory>,
        prolog: Option<Handover>,
        ask: impl FnOnce(&JobId) -> Result<JobReport>,
    ) -> Self {
        let (mut name, mut member) =
            (None, prolog.as_ref().and_then(|prolog| prolog.member.clone()));
        let prolog_gpus = prolog.as_ref().map(|prolog| prolog.gpus.clone());
        let mut allocation = Allocation::decide(inventory, prolog_gpus, |inventory| {
            let report = ask(&step.job)?;
            (name, member) = (report.name().map(str::to_owned), report.member());
            report.gpus_on(&step.node, inventory)
        });
        let ends_ms = prolog.as_ref().and_then(|prolog| prolog.ends_ms);
        if let Some(prolog) = prolog {
            learn_mig_uuids(&mut allocation.gpus, &prolog.gpus, &prolog.visible);
        }
        let spans_nodes = nodes != Some(1) || member.as_ref().is_some_and(|id| id.contains('+'));
        Self { step, owner, name, member, spans_nodes, ends_ms, allocation }
    }

    /// What to record of a job that is already running, if anything. It may have a record with too
    /// few GPUs, or one from audit mode that lacks only its filter.
    pub fn mending(
        step: &ExternStep,
        earlier: Option<JobRecord>,
        is_auditing: bool,
        resolve: impl FnOnce() -> Self,
    ) -> Option<Self> {
        let Some(record) = earlier.filter(|record| record.supervisor == step.supervisor()) else {
            return Some(resolve());
        };
        let JobRecord { owner, name, member, spans_nodes, gpus, shortfall, unfiltered, .. } =
            record;
        let better =
            shortfall.is_some().then(resolve).filter(|job| job.allocation.improves_on(&gpus));
        let (step, allocation) = (step.clone(), Allocation { gpus, shortfall });
        let same = Self { step, owner, name, member, spans_nodes, ends_ms: None, allocation };
        better.or((unfiltered && !is_auditing).then_some(same))
    }

    /// The record as far as Slurm knows it, given the cgroups that the step's slurmstepd is in.
    pub fn record(
        self,
        inventory: &Inventory,
        (version, stepds): (Version, Vec<Cgroup>),
        started_ms: u64,
    ) -> Result<JobRecord> {
        let mut record = JobRecord {
            cgroups: self.step.login_cgroups(version, stepds)?,
            supervisor: self.step.supervisor(),
            id: self.step.job,
            owner: self.owner,
            name: None,
            started_ms,
            gpus: self.allocation.gpus,
            shortfall: self.allocation.shortfall,
            node_vendors: inventory.vendors(),
            closed: Vec::new(),
            steps: Default::default(),
            member: self.member,
            spans_nodes: self.spans_nodes,
            unfiltered: false,
            ends_ms: self.ends_ms,
        };
        record.offer_name(self.name.as_deref());
        Ok(record)
    }
}

/// What a step's own environment says. The user can forge all of it, so it never adds a GPU.
#[derive(Default)]
pub struct StepClaims {
    pub job_name: Option<String>,
    pub step_gpus: Option<String>,
    pub visible: Option<String>,
    /// The array's id and the task's, as SPANK gives them.
    pub array: Option<(u32, u32)>,
    pub announced_port: Option<u16>,
}

impl StepClaims {
    /// Adds the step to its job's record. `pid` is its slurmstepd's.
    pub fn add_to(&self, record: &mut JobRecord, step: u32, pid: u32) {
        record.offer_name(self.job_name.as_deref());
        // Other steps take these from their environment, which may be an outer job's.
        let is_needed = step == BATCH_STEP || record.spans_nodes;
        if let Some((array, task)) = self.array.filter(|&(_, task)| is_needed && task != NO_VALUE) {
            record.member.get_or_insert_with(|| format!("{array}_{task}"));
        }
        let mut gpus = record.idx_set();
        if ![BATCH_STEP, INTERACTIVE_STEP].contains(&step) {
            let claimed = self.step_gpus.as_deref().and_then(|list| hostlist::idx_set(list).ok());
            gpus = &gpus & &claimed.unwrap_or_default();
        }
        learn_mig_uuids(&mut record.gpus, &gpus, self.visible.as_deref().unwrap_or_default());
        record.steps.insert(step_name(step), Step { pid, gpus });
    }
}

pub fn step_name(step: u32) -> String {
    match step {
        BATCH_STEP => "batch".into(),
        INTERACTIVE_STEP => "interactive".into(),
        number => number.to_string(),
    }
}

#[cfg(test)]
mod tests;
