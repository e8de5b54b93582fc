//! Slurm's side: its settings and release, the plugin, the IDX map and the records.

use std::time::Duration;

use gpuguard_core::gpu::driver::NVIDIA_MAJOR;
use gpuguard_core::{Device, Filter, Result, Store, Version};
use gpuguard_host::{Check, Disk, Findings, Level, SET_UP, system};

use crate::keys::{Keys, constrains_devices, with_includes};
use crate::site::{Site, release_of};
use crate::{plugin, running};

const SLURM: Check = Check::Scheduler("slurm");
const RESTART: &str = "run systemctl restart slurmd; the jobs keep running";
/// A health check must not take a job that is just starting for a fault.
pub const GRACE_MS: u64 = 5_000;

/// Slurm runs its health check as slurmd starts, and allows it a minute.
const LEARNING_PATIENCE: Duration = Duration::from_secs(30);
const MENDS_ITSELF: &str =
    "see slurmd's log; it keeps trying, and systemctl restart slurmd makes it try at once";

pub fn slurmd_is_delegated() -> Result<bool> {
    Ok(system::unit_property("slurmd", "Delegate")? == "yes")
}

pub fn examine(report: &mut Findings, may_ask_controller: bool) {
    Store::of_this_node().wait_while_learning(LEARNING_PATIENCE);
    match Site::of_this_node(may_ask_controller) {
        Ok(site) => {
            report.attempt(SLURM, |report| examine_settings(report, &site, may_ask_controller));
            report.attempt(Check::Plugin, |report| examine_plugin(report, &site));
            report.attempt(Check::IdxMap, |report| examine_map(report, &site));
        }
        Err(error) => report.problem(SLURM, error.0, "run systemctl start slurmd"),
    }
    report.attempt(Check::Records, examine_records);
}

/// The settings without which no login could be adopted: what is wrong, and what mends it.
pub fn unmet_requirements(running: &Keys) -> impl Iterator<Item = (String, String)> {
    let (unadopted, unended) =
        ("jobs have no extern step to adopt logins", "logins would not end with their jobs");
    let requirements = [
        ("prologflags", "contain", "PrologFlags=Contain", unadopted),
        ("proctracktype", "cgroup", "ProctrackType=proctrack/cgroup", unended),
    ];
    let unmet = requirements.into_iter().filter(|(key, item, ..)| !running.lists(key, item));
    unmet.map(|(_, _, line, effect)| {
        let fix = format!("add {line} to slurm.conf, and restart slurmctld and slurmd");
        (format!("Slurm runs without {line}, so {effect}"), fix)
    })
}

fn examine_settings(report: &mut Findings, site: &Site, has_asked: bool) -> Result<()> {
    if Version::of_this_node() == Version::V1 && !slurmd_is_delegated()? {
        let message = "slurmd.service lacks Delegate=yes, so a reload of systemd can move jobs out of their devices cgroups";
        report.problem(SLURM, message, SET_UP);
    }
    let open_steps = "so the jobs' own steps can open every GPU";
    let loaded = Store::of_this_node().inventory()?.and_then(|inventory| inventory.constrained);
    if loaded == Some(false) || site.settings.is_ok() && !constrains_devices(&site.directory)? {
        let message = format!("ConstrainDevices is off, {open_steps}");
        let fix = "set ConstrainDevices=yes in cgroup.conf, and restart slurmd";
        report.problem(Check::ConstrainDevices, message, fix);
    }
    match &site.settings {
        Ok(running) => {
            unmet_requirements(running)
                .for_each(|(message, fix)| report.problem(SLURM, message, fix));
            if running.lists("prologflags", "runinjob") {
                let message = "under PrologFlags=RunInJob, a job that has lost its slurmstepd stays completing, and its logins go on";
                let fix = "take RunInJob out, or clear such a job as docs/troubleshooting.md says";
                report.advice(SLURM, message, fix);
            }
            if !running.lists("taskplugin", "cgroup") {
                let fix =
                    "add task/cgroup to TaskPlugin in slurm.conf, and restart slurmctld and slurmd";
                let message = format!("Slurm runs without task/cgroup, {open_steps}");
                report.problem(Check::ConstrainDevices, message, fix);
            }
        }
        Err(_) if !has_asked => {
            let own = with_includes(&site.file).ok().filter(|text| !text.is_empty());
            if own.is_some_and(|text| !Keys::parse(&text).lists("taskplugin", "cgroup")) {
                let message = format!("slurm.conf has no task/cgroup, {open_steps}");
                report.problem(Check::ConstrainDevices, message, "add it to TaskPlugin");
            }
        }
        // Logins go on without the controller, and only it says for certain where the files are.
        Err(error) => {
            let message = format!("Slurm's settings and files were not checked: {error}");
            report.advice(SLURM, message, "start slurmctld");
        }
    }
    Ok(())
}

fn examine_plugin(report: &mut Findings, site: &Site) -> Result<()> {
    let release = release_of(&site.slurmd.program)?;
    match plugin::for_release(&release) {
        Err(_) => {
            let fix = format!(
                "upgrade gpuguard, or in its source run: {}",
                plugin::build_command(&release)
            );
            let message =
                format!("there is no plugin for Slurm {release}, so new jobs admit no login");
            report.problem(Check::Release, message, fix);
        }
        Ok(right) if plugin::link().canonicalize().ok() != right.canonicalize().ok() => {
            let message = format!("the plugin for Slurm {release} is not the one in place");
            report.problem(Check::Release, message, RESTART);
        }
        Ok(_) => {}
    }
    if site.settings.is_ok() && !plugin::is_listed(&Disk, &site.plugstack())? {
        let message = format!("{} does not load the plugin", site.plugstack().display());
        report.problem(Check::Plugin, message, SET_UP);
        return Ok(());
    }
    match site.slurmd.loaded_plugin() {
        None => {
            report.problem(Check::Plugin, "the running slurmd has not loaded the plugin", RESTART)
        }
        Some(file) if file.ends_with("(deleted)") => {
            report.advice(Check::Plugin, "slurmd itself still has the plugin from before an upgrade; new jobs have the new one", RESTART);
        }
        Some(_) => {}
    }
    Ok(())
}

fn examine_map(report: &mut Findings, site: &Site) -> Result<()> {
    let store = Store::of_this_node();
    let Some(inventory) = store.inventory()? else {
        let (level, message) = match store.is_learning() {
            true => (
                Level::Advice,
                "slurmd is still learning this node's GPUs, and until then logins to new jobs get none",
            ),
            false => {
                (Level::Problem, "slurmd has not reported this node's GPUs, so logins get none")
            }
        };
        report.add(Check::IdxMap, level, message, MENDS_ITSELF);
        return Ok(());
    };
    for gpu in &inventory.gpus {
        for device in
            gpu.devices.iter().filter(|device| Device::at(&device.path).as_ref() != Some(device))
        {
            let message = format!(
                "IDX {} was {} with the number {}, and that file has gone or changed",
                gpu.idx,
                device.path.display(),
                device.number
            );
            let fix = "mend the driver or gres.conf, and restart slurmd";
            report.problem(Check::IdxMap, message, fix);
        }
    }
    let files = Filter::deny_all_gpus(&inventory).except(&inventory.gpus).closed_files(&inventory);
    for unlisted in files.iter().filter(|file| file.number.major == NVIDIA_MAJOR) {
        let message = format!(
            "{} is not in gres.conf, so Slurm leaves it open to every job's steps",
            unlisted.path.display()
        );
        report.advice(Check::IdxMap, message, "list it in gres.conf, unless that is meant");
    }
    if system::modified(&site.directory.join("gres.conf"))
        > system::modified(&store.inventory_path())
        && !site.is_configless
    {
        report.advice(Check::IdxMap, "gres.conf has changed since slurmd loaded it", RESTART);
    }
    Ok(())
}

fn examine_records(report: &mut Findings) -> Result<()> {
    for job in running::unrecorded_jobs(GRACE_MS)? {
        let message =
            format!("job {job} is running with no usable record, so its owner cannot log in");
        report.problem(Check::Records, message, MENDS_ITSELF);
    }
    let store = Store::of_this_node();
    for owner in store.owners()? {
        for record in store.jobs_of(owner)? {
            match record {
                Err(error) => report.advice(Check::Records, error.0, MENDS_ITSELF),
                Ok(job) if job.is_abandoned() => {
                    let message = format!(
                        "the record of job {} is stale, since its slurmstepd has gone",
                        job.id
                    );
                    let fix = "cancel the job if Slurm still lists it";
                    report.advice(Check::Records, message, fix);
                }
                Ok(job) => job.shortfall.iter().for_each(|why| {
                    let message =
                        format!("logins to job {} may get too few GPUs, because {why}", job.id);
                    report.advice(Check::Records, message, MENDS_ITSELF);
                }),
            }
        }
    }
    Ok(())
}
