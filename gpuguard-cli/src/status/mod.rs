//! `gpuguard status`. docs/commands.md describes its JSON.

mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::gpu::variables::{mask_name, ordinal};
use gpuguard_core::{
    Account, Cgroup, Exemptions, Gpu, Idx, IdxSet, Inventory, JobId, JobRecord, Phase, Process,
    QueuedJob, Result, SavedChoice, Settings, Store, Uid, comma_list,
};
use gpuguard_host::{installed, output, system};
use gpuguard_login::servers;
use serde::Serialize;

/// The records answer nearly everything, so a slow controller is not waited for.
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    jobs: Vec<Job>,
    pending: Vec<Pending>,
    logins: Vec<Login>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Job {
    id: JobId,
    member: Option<String>,
    name: Option<String>,
    user: String,
    current: bool,
    chosen: bool,
    started_ms: u64,
    time_left: Option<String>,
    gpus: Vec<ShownGpu>,
    steps: Vec<Step>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Pending {
    id: String,
    member: Option<String>,
    name: String,
    state: String,
}

#[derive(Serialize)]
struct ShownGpu {
    idx: Idx,
    devices: Vec<PathBuf>,
    ordinal: usize,
    #[serde(rename = "type")]
    kind: Option<String>,
    uuid: Option<String>,
    pci: Option<String>,
}

#[derive(Serialize)]
struct Step {
    id: String,
    gpus: IdxSet,
}

#[derive(Serialize)]
struct Login {
    user: String,
    pid: u32,
    command: String,
    job: Option<JobId>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let report = Report::gather(system::caller())?;
        if self.json {
            return output::print_json(&report);
        }
        text::print(&report);
        Ok(())
    }
}

impl Report {
    fn gather(caller: Uid) -> Result<Self> {
        let (store, mut report, mut records) = (Store::of_this_node(), Self::default(), Vec::new());
        let mut choices = BTreeMap::new();
        for owner in if caller == Uid::ROOT { store.owners()? } else { vec![caller] } {
            choices.insert(owner, store.listing(owner)?.saved_choice);
            for record in store.jobs_of(owner)? {
                match record {
                    Ok(record) if record.is_abandoned() => {}
                    Ok(record) => records.push(record),
                    Err(error) => report.warnings.push(error.0),
                }
            }
        }
        let ids: Vec<_> = records.iter().map(|job| &job.id).collect();
        let queue = match caller {
            Uid::ROOT if ids.is_empty() => Ok(Vec::new()),
            Uid::ROOT => (SCHEDULER.jobs_by_id)(&ids, CONTROLLER_PATIENCE),
            user => (SCHEDULER.dialect.jobs_of)(user, CONTROLLER_PATIENCE),
        };
        let queue = queue.unwrap_or_else(|error| {
            report.warnings.push(format!("the time left is unknown, and what is pending: {error}"));
            Vec::new()
        });
        let elsewhere = queue.iter().filter(|job| ids.iter().all(|id| id.as_str() != job.id));
        report.pending = elsewhere.filter_map(Pending::of).collect();
        let inventory = store.inventory()?.unwrap_or_default();

        let current =
            SCHEDULER.dialect.job_of(&Cgroup::all_of("self")?, &records).map(|job| &job.id);
        for record in &records {
            let queued = queue.iter().find(|job| job.id == record.id.as_str());
            let choice = choices.get(&record.owner).copied().flatten();
            report.jobs.push(Job::of(record, queued, &inventory, current, choice));
        }
        if !store.inventory_path().exists()
            && !Path::new(installed::STATE).join("undo.json").exists()
            && records.is_empty()
        {
            report
                .warnings
                .push("gpuguard is not set up on this machine, so it knows of no job here".into());
        }
        let is_exempt =
            |account| Exemptions::cover(&account, &Settings::load().unwrap_or_default());
        if caller != Uid::ROOT && Account::by_uid(caller).is_ok_and(is_exempt) {
            report.warnings.push("this shows only your own jobs, though your account is exempt; root sees everybody's".into());
        }
        report.warnings.extend(hidden_gpus(&inventory));
        if caller != Uid::ROOT {
            let servers = servers::elsewhere(caller, &records, current, SCHEDULER.dialect);
            report.warnings.extend(servers);
        }
        report.logins = logins(caller, &records);
        Ok(report)
    }
}

impl Job {
    fn of(
        record: &JobRecord,
        queued: Option<&QueuedJob>,
        inventory: &Inventory,
        current: Option<&JobId>,
        choice: Option<SavedChoice>,
    ) -> Self {
        let held = record.gpus.len();
        let asked = queued.and_then(|job| job.gpus_asked).filter(|&asked| asked < held);
        let surplus = asked.filter(|_| held == inventory.gpus.len()).map(|asked| {
            format!(
                "it asked for {asked} of the GPUs and holds all {held}, because it has the node to itself ({})", SCHEDULER.whole_node
            )
        });
        let shortfall = record
            .shortfall
            .as_ref()
            .map(|why| format!("its logins may have fewer GPUs than it holds, because {why}"));
        let shown = |gpu: &Gpu| ShownGpu {
            idx: gpu.idx,
            devices: gpu.devices.iter().map(|device| device.path.clone()).collect(),
            ordinal: ordinal(gpu, &record.gpus),
            kind: gpu.kind.clone(),
            uuid: gpu.uuid.clone(),
            pci: gpu.pci.clone(),
        };
        Self {
            id: record.id.clone(),
            member: record.member.clone(),
            name: record.name.clone(),
            user: system::name_of(record.owner),
            current: current == Some(&record.id),
            chosen: choice.is_some_and(|choice| choice.is_job(&record.id, record.started_ms)),
            started_ms: record.started_ms,
            time_left: queued.map(|job| job.time_left.clone()),
            gpus: record.gpus.iter().map(shown).collect(),
            steps: record
                .steps
                .iter()
                .map(|(id, step)| Step { id: id.clone(), gpus: step.gpus.clone() })
                .collect(),
            notes: surplus.into_iter().chain(shortfall).collect(),
        }
    }
}

impl Pending {
    fn of(job: &QueuedJob) -> Option<Self> {
        let Phase::Waiting(state) = job.phase.clone() else { return None };
        Some(Self { id: job.id.clone(), member: job.member.clone(), name: job.name.clone(), state })
    }
}

/// The command that sets a variable, as `shell` takes it.
fn assignment(shell: &str, name: &str, value: &str) -> String {
    match shell.rsplit('/').next() {
        Some("csh" | "tcsh") => format!("setenv {name} {value}"),
        Some("fish") => format!("set -gx {name} {value}"),
        _ => format!("export {name}={value}"),
    }
}

/// Site guides tell people to export the node's own numbers, which name nothing behind a filter.
fn hidden_gpus(inventory: &Inventory) -> Vec<String> {
    let of_vendor = |vendor| {
        let of_vendor = inventory.gpus.iter().filter(|gpu| gpu.vendor == Some(vendor));
        let count = of_vendor.filter(|gpu| gpu.is_reachable()).count();
        let (name, right) = (mask_name(vendor), comma_list(0..count));
        let value = std::env::var(name).ok()?;
        let is_past_the_end = |id: &str| id.trim().parse::<usize>().is_ok_and(|id| id >= count);
        (count > 0 && value.split(',').any(is_past_the_end)).then(|| {
            let advice = assignment(&std::env::var("SHELL").unwrap_or_default(), name, &right);
            format!("{name}={value} hides GPUs, since here yours are counted from 0; run: {advice}")
        })
    };
    inventory.vendors().into_iter().filter_map(of_vendor).collect()
}

/// What sshd has started: each shell or command whose parent is one of its processes.
fn logins(caller: Uid, jobs: &[JobRecord]) -> Vec<Login> {
    let (sshds, others): (Vec<_>, Vec<_>) =
        Process::all().partition(|process| process.name.starts_with("sshd"));
    let is_shown = |process: &Process| {
        [Uid::ROOT, process.uid].contains(&caller)
            && sshds.iter().any(|sshd| sshd.pid == process.parent)
    };
    let login = |process: Process| {
        let job = SCHEDULER.dialect.job_of(&process.cgroups(), jobs).map(|job| job.id.clone());
        Login { user: system::name_of(process.uid), pid: process.pid, command: process.name, job }
    };
    others.into_iter().filter(is_shown).map(login).collect()
}
