//! What the plugin does inside slurmd: it learns the node's GPUs, and catches up with its jobs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::controller::JobReport;
use super::extern_step::{ExternStep, own_devices_cgroups};
use super::recorder::{StartingJob, job_ended, logins_in};
use super::stepd::{self, Stepd};
use super::{command, gres_report, site};
use crate::cgroup::{Cgroup, Version};
use crate::error::{Context, Error, Result};
use crate::gpu::driver::Drivers;
use crate::gpu::{Device, Inventory};
use crate::ids::JobId;
use crate::settings::Settings;
use crate::store::Store;

/// AutoDetect can take several seconds for each GPU that the driver must wake.
const REPORT_PATIENCE: Duration = Duration::from_secs(35);
/// systemd gives slurmd 90 seconds to start, and a last query may begin just before this ends.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(15);

/// Call it just after slurmd has loaded its configuration, so that both read the same files.
pub fn refresh_inventory(store: &Store) -> Result<()> {
    let slurmd = Command::new("/proc/self/exe");
    // slurmd has put its configuration's path here, that of its cache if it is configless.
    let configuration = std::env::var_os("SLURM_CONF");
    let directory = configuration.as_ref().and_then(|file| Path::new(file).parent());
    let constrained = directory.and_then(|directory| site::constrains_devices(directory).ok());
    let refreshed = ask_for_inventory(slurmd, std::env::args_os().skip(1), configuration).and_then(
        |inventory| {
            let inventory = Inventory { constrained, ..inventory };
            tracing::info!("this node has {} GPUs", inventory.gpus.len());
            store.put_inventory(&inventory)?;
            crate::fence::catch_up_with(&inventory)
                .unwrap_or_else(|error| tracing::error!("{error}"));
            Ok(())
        },
    );
    if refreshed.is_err() {
        // An older map could name somebody else's card.
        store.remove_inventory()?;
    }
    refreshed
}

/// Runs `slurmd -G` with the `arguments` of the slurmd that is running.
pub fn ask_for_inventory(
    mut slurmd: Command,
    arguments: impl Iterator<Item = OsString>,
    configuration: Option<OsString>,
) -> Result<Inventory> {
    // Slurm tells its programs apart by this name, which Debian's file does not have.
    slurmd.arg0("slurmd").args(arguments_for_report(arguments)).args(["-G", "-v"]);
    slurmd.args(configuration.into_iter().flat_map(|path| ["-f".into(), path]));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"SLURMD_RECONF") || name == "NOTIFY_SOCKET" {
            slurmd.env_remove(name);
        }
    }
    let report = keeping_own_limits(|| command::output(slurmd, REPORT_PATIENCE))
        .cannot("learn the GPUs from slurmd -G")?;
    let mut inventory = gres_report::parse(&report, Device::at)?;
    Drivers::of_this_node().describe(&mut inventory.gpus);
    Ok(inventory)
}

/// slurmd's own arguments, which may name the node, less those that would contact anybody.
fn arguments_for_report(mut arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut kept = Vec::new();
    while let Some(argument) = arguments.next() {
        if argument == "--conf-server" {
            arguments.next();
        } else if argument != "--systemd"
            && !argument.as_encoded_bytes().starts_with(b"--conf-server=")
        {
            kept.push(argument);
        }
    }
    kept
}

/// From 24.11 any start of slurmd, `-G` too, clears the limits of the cgroup that it is in, and
/// those are the running slurmd's `CoreSpecCount` and `MemSpecLimit`.
fn keeping_own_limits<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = Cgroup::all_of("self")?.into_iter().find(|cgroup| cgroup.hierarchy.is_empty());
    let Some(own) = own else { return work() };
    let limits =
        ["cpuset.cpus", "cpuset.mems", "memory.max"].map(|control| (control, own.read(control)));
    let result = work();
    for (control, before) in limits {
        if let Some(before) = before.filter(|before| own.read(control).as_ref() != Some(before))
            && let Err(error) = own.write(control, &before)
        {
            tracing::error!("{error}");
        }
    }
    result
}

/// Drops what ended jobs left behind, and records the jobs that have no complete record, such as
/// those that started before gpuguard was installed.
pub fn catch_up(store: &Store) -> Result<()> {
    store.clear_handovers()?;
    for owner in store.owners()? {
        let is_over = |id: &JobId| {
            let record = store.job(owner, id);
            // One that cannot be read may be a later release's, and goes with its job's epilog.
            // So does one with logins left in it, since the epilog needs it to end them.
            matches!(record, Ok(Some(record)) if stepd::is_gone(&record.supervisor) && logins_in(&record).is_empty())
        };
        store.lock(owner)?.retain(|id| !is_over(id))?;
    }
    let steps = ExternStep::all()?;
    remove_unused_cgroups(&steps);

    let deadline = Instant::now() + CATCH_UP_PATIENCE;
    for step in steps {
        let job = step.job.clone();
        if let Err(error) = record_running(store, step, deadline) {
            tracing::error!("job {job} has no record, so its owner cannot log in to it: {error}");
        }
    }
    Ok(())
}

fn record_running(store: &Store, step: ExternStep, deadline: Instant) -> Result<()> {
    let patience = Duration::from_millis(if Instant::now() < deadline { 2000 } else { 50 });
    let asked = Stepd::connect(&step.supervisor, patience)
        .and_then(|mut stepd| Ok((stepd.owner()?, stepd.is_running()?)));
    let (owner, is_running) = asked.cannot_at("ask", &step.supervisor.socket)?;
    if !is_running {
        return Ok(());
    }
    let in_time = |job: &JobId| match Instant::now() < deadline {
        true => JobReport::fetch(job),
        false => {
            Err(Error("there was no time left to ask the controller; restart slurmd again".into()))
        }
    };
    let resolve = || StartingJob::resolve(store, step.clone(), owner, None, in_time);
    let earlier = store.job(owner, &step.job).ok().flatten();
    let job = match earlier.filter(|record| record.supervisor == step.supervisor) {
        None => resolve(),
        Some(record) => match record.shortfall.is_some().then(resolve) {
            Some(job) if job.improves_on(&record) => job,
            _ if record.unfiltered && !Settings::is_auditing() => {
                StartingJob::from_record(store, step.clone(), record)
            }
            _ => return Ok(()),
        },
    };
    job.publish(store, Cgroup::all_of(step.supervisor.pid)?)?;
    // The job may have ended meanwhile, with nobody left to remove the record.
    if stepd::is_gone(&step.supervisor) {
        job_ended(store, owner, &step.job)?;
    }
    Ok(())
}

fn remove_unused_cgroups(running: &[ExternStep]) {
    if Version::of_this_node() == Version::V1 {
        for cgroup in own_devices_cgroups().children() {
            if !running.iter().any(|step| step.own_devices_cgroup() == cgroup) {
                let _ = cgroup.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_keeps_the_node_name_and_contacts_nobody() {
        let arguments =
            "--systemd -N n1 --conf-server ctl --conf-server=ctl:1 -Z --conf Gres=gpu:2";
        let kept = arguments_for_report(arguments.split(' ').map(Into::into));
        assert_eq!(kept, ["-N", "n1", "-Z", "--conf", "Gres=gpu:2"]);
    }
}
