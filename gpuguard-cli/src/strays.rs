//! `gpuguard strays`: who holds a GPU that their job does not. It needs nothing of ours enabled.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{
    Device, DeviceNumber, Exemptions, Filter, Gpu, Idx, Inventory, JobId, JobRecord, Process,
    Result, Settings, Store, paths_in,
};
use gpuguard_guard::events;
use gpuguard_host::{RunningJob, output, system};
use serde::Serialize;

use crate::fence;

/// Runs `gpuguard strays --record` each minute.
pub const AUDIT_TIMER: &str = "gpuguard-audit.timer";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Write each to the journal instead, as the timer of audit mode does
    #[arg(long, conflicts_with = "json")]
    record: bool,
}

#[derive(Serialize)]
struct Report {
    strays: Vec<Stray>,
}

#[derive(Serialize)]
pub struct Stray {
    user: String,
    pid: u32,
    command: String,
    job: Option<JobId>,
    device: PathBuf,
    idx: Option<Idx>,
    intruding_on: Vec<Holder>,
}

#[derive(Serialize)]
struct Holder {
    job: JobId,
    user: String,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        if self.record {
            by_the_records()?.iter().for_each(Stray::record);
            return Ok(());
        }
        let inventory = (SCHEDULER.inventory)()?;
        let strays = find(&inventory, || (SCHEDULER.running_jobs)(&inventory))?;
        if self.json {
            return output::print_json(&Report { strays });
        }
        let row = |stray: &Stray| {
            let holder = |on: &Holder| format!("job {} of {}", on.job, on.user);
            let holders = Vec::from_iter(stray.intruding_on.iter().map(holder));
            [
                stray.user.clone(),
                stray.pid.to_string(),
                stray.command.clone(),
                stray.job.as_ref().map_or("none".into(), ToString::to_string),
                stray.device.display().to_string(),
                if holders.is_empty() { "no job".into() } else { holders.join(", ") },
            ]
        };
        let heading = ["USER", "PID", "COMMAND", "JOB", "GPU", "INTRUDING ON"];
        match strays.is_empty() {
            true => output::say("No process holds a GPU that its job does not."),
            false => output::print_table(heading, strays.iter().map(row)),
        }
        Ok(())
    }
}

impl Stray {
    fn record(&self) {
        let Self { user, pid, command, device, .. } = self;
        let device = device.display().to_string();
        let message = format!("{command} of {user} has {device} open, and does not hold it");
        let mut fields = vec![
            ("USER", user.clone()),
            ("PID", pid.to_string()),
            ("COMMAND", command.clone()),
            ("GPU_DEVICE", device),
        ];
        fields.extend(self.job.iter().map(|job| ("JOB", job.to_string())));
        events::write(events::STRAY, &message, &fields);
    }
}

/// It asks the controller nothing, and so passes over a job whose record is missing or short of GPUs.
pub fn by_the_records() -> Result<Vec<Stray>> {
    let store = Store::of_this_node();
    let running = |job: JobRecord| {
        let cgroup = (SCHEDULER.dialect.job_cgroup)(&job.cgroups.adopted)
            .filter(|_| job.shortfall.is_none())?;
        Some(RunningJob { id: job.id, owner: job.owner, cgroup, gpus: job.gpus })
    };
    let jobs = || Ok(store.readable_jobs()?.into_iter().filter_map(running).collect());
    find(&store.inventory()?.unwrap_or_default(), jobs)
}

fn find(
    inventory: &Inventory,
    jobs: impl FnOnce() -> Result<Vec<RunningJob>>,
) -> Result<Vec<Stray>> {
    let (filter, exempt) =
        (Filter::deny_all_gpus(inventory), Exemptions::resolve(&Settings::load()?));
    let monitor = filter.mig_monitor();
    let filter = filter.opening(monitor);
    // The processes come first, so that the job of each is among those found afterwards.
    let suspects: Vec<_> = Process::all()
        .filter(|process| !exempt.uids.contains(&process.uid))
        .map(|process| (open_devices(&process, &filter), process))
        .filter(|(devices, _)| !devices.is_empty())
        .collect();
    let jobs = jobs()?;
    let users_units = gpuguard_guard::fence::cgroups_of(&fence::units());

    let mut strays = Vec::new();
    for (devices, process) in suspects {
        let cgroups = process.cgroups();
        let job = jobs.iter().find(|job| job.cgroup.holds(&cgroups));
        // Monitors such as DCGM hold every GPU by right.
        let runs_users_code = cgroups
            .iter()
            .any(|own| users_units.iter().any(|unit| own.path.starts_with(&unit.path)));
        if job.is_none() && !runs_users_code {
            continue;
        }
        for (number, path) in devices {
            let is_it = |gpu: &&Gpu| gpu.all_devices().any(|device| device.number == number);
            let holds_it = |job: &&RunningJob| job.gpus.iter().any(|gpu| is_it(&gpu));
            if job.filter(holds_it).is_none() {
                let holder = |job: &RunningJob| Holder {
                    job: job.id.clone(),
                    user: system::name_of(job.owner),
                };
                strays.push(Stray {
                    user: system::name_of(process.uid),
                    pid: process.pid,
                    command: process.name.clone(),
                    job: job.map(|job| job.id.clone()),
                    device: path,
                    idx: inventory.gpus.iter().find(is_it).map(|gpu| gpu.idx),
                    intruding_on: jobs.iter().filter(holds_it).map(holder).collect(),
                });
            }
        }
    }
    Ok(strays)
}

fn open_devices(process: &Process, filter: &Filter) -> BTreeMap<DeviceNumber, PathBuf> {
    let device = |descriptor: PathBuf| {
        // Examining any other file could wait on a network file system.
        let path = descriptor.read_link().ok().filter(|path| path.starts_with("/dev"))?;
        Some((Device::at(&descriptor)?.number, path))
    };
    let descriptors = paths_in(format!("/proc/{}/fd", process.pid));
    descriptors.filter_map(device).filter(|&(number, _)| filter.denies(number)).collect()
}
