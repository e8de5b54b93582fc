//! `doctor --prove`: a child goes a login's way into each job, and reports what it can open.

use std::collections::BTreeSet;
use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{
    Account, Context, Device, Filter, Gpu, JobId, Result, Settings, Store, Tree, Uid, comma_list,
    devices_root,
};
use gpuguard_host::{Check, Findings, installed, output, system};
use gpuguard_login::Refusal;
use gpuguard_root::job::{CheckedJob, Failure};
use serde::Serialize;

const PROBE_CGROUP: &str = "gpuguard-probe_";

type Files = BTreeSet<PathBuf>;

#[derive(clap::Args)]
pub struct ProbeArguments {
    owner: u32,
    job: String,
}

#[derive(Serialize)]
pub struct Proof {
    job: JobId,
    user: String,
    holds: Files,
    reaches: Files,
}

impl ProbeArguments {
    /// Prints the files as JSON, or `null` for a job that is not running.
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let (account, settings) = (Account::by_uid(Uid(self.owner))?, Settings::load()?);
        let (store, id) = (Store::of_this_node(), self.job.try_into()?);
        let inventory = store.inventory()?.unwrap_or_default();
        let audited = store.job(account.uid, &id)?.filter(|job| job.unfiltered);
        let checked = CheckedJob::check(self.owner, &id, settings.answer_wait());
        match checked
            .and_then(|job| if audited.is_some() { Ok(()) } else { job.enter(false).map(drop) })
        {
            Err(Failure::Stale(_) | Failure::Ending(_) | Failure::Suspended(_)) => {
                return output::print_json(&None::<Files>);
            }
            Err(failure) => return Err(Refusal::from(failure).into_error(SCHEDULER.dialect)),
            Ok(()) => {}
        }
        // Audit mode puts no filter on a job, so the probe goes behind the one that it would have.
        if let Some(job) = audited {
            let own = devices_root().child(format!("{PROBE_CGROUP}{}", std::process::id()));
            own.create()?;
            gpuguard_guard::put_up(&Filter::for_job(&inventory, &job.gpus), &own, &job.gpus)?;
            own.add_process(std::process::id())?;
        }
        let files = Filter::deny_all_gpus(&inventory).closed_files(&inventory).into_iter();
        system::become_user(&account).cannot("act as the job's owner")?;
        output::print_json(
            &files.filter(Device::is_reachable).map(|file| file.path).collect::<Files>(),
        )
    }
}

pub fn each_job(report: &mut Findings, proofs: &mut Vec<Proof>) -> Result<()> {
    let store = Store::of_this_node();
    let inventory = store.inventory()?.unwrap_or_default();
    let program = installed::program().to_string_lossy().into_owned();
    for owner in store.owners()? {
        for job in store.readable_jobs_of(owner)? {
            let fix = "see the cause in docs/troubleshooting.md";
            let probed = system::run(&program, &["probe", &owner.to_string(), job.id.as_str()])
                .and_then(|said| {
                    serde_json::from_str::<Option<Files>>(&said).cannot("read the probe's answer")
                });
            devices_root().remove_orphans(PROBE_CGROUP);
            let reaches = match probed {
                Ok(Some(files)) => files,
                Ok(None) => continue,
                Err(error) => {
                    let message = format!("a login to job {} is refused: {error}", job.id);
                    report.problem(Check::Prove, message, fix);
                    continue;
                }
            };
            let holds: Files =
                job.gpus.iter().flat_map(Gpu::all_devices).map(|file| file.path.clone()).collect();
            let filter = Filter::for_job(&inventory, &job.gpus);
            let is_foreign =
                |file: &&PathBuf| Device::at(file).is_none_or(|file| filter.denies(file.number));
            if let Some(foreign) = reaches.difference(&holds).find(is_foreign) {
                let (id, file) = (&job.id, foreign.display());
                let message = format!("a login to job {id} reaches {file}, which it does not hold");
                report.problem(Check::Prove, message, fix);
            }
            let mut listed = job.gpus.iter().flat_map(|gpu| &gpu.devices);
            if let Some(own) = listed.find(|file| !reaches.contains(&file.path)) {
                let message =
                    format!("a login to job {} cannot open its own {}", job.id, own.path.display());
                report.advice(Check::Prove, message, "check that file's owner and mode");
            }
            proofs.push(Proof { job: job.id, user: system::name_of(owner), holds, reaches });
        }
    }
    Ok(())
}

pub fn print(proofs: &[Proof]) {
    let names = |files: &Files| match files.is_empty() {
        true => "no GPU".into(),
        false => {
            comma_list(files.iter().map(|file| file.strip_prefix("/dev").unwrap_or(file).display()))
        }
    };
    let row = |proof: &Proof| {
        [proof.job.to_string(), proof.user.clone(), names(&proof.holds), names(&proof.reaches)]
    };
    if !proofs.is_empty() {
        output::print_table(["JOB", "USER", "HOLDS", "A LOGIN REACHES"], proofs.iter().map(row));
    }
}
