//! PBS, from its events and files to jobs, findings and plans. The rest of gpuguard knows it by
//! [`DIALECT`] and [`SCHEDULER`] alone. The public modules are for the command that its hook runs.

pub mod cards;
pub mod claim;
pub mod doctor;
pub mod event;
pub mod hooks;
pub mod installation;
pub mod queue;
mod setup;
pub mod stock_hook;

use gpuguard_core::{Dialect, fail};
use gpuguard_host::Scheduler;

pub static DIALECT: Dialect = Dialect {
    name: "PBS",
    is_in_force: installation::is_enabled,
    submit: "qsub",
    queue: "qstat",
    way_in: "qsub -I",
    way_across: "ssh -o SetEnv=GPUGUARD_JOB=JOB localhost",
    unit_prefix: "pbs",
    job_variable: "PBS_JOBID",
    gpus_variable: "GPUGUARD_GPUS",
    describes_a_job,
    named_steps: &[],
    login_step: "logins",
    job_cgroup: claim::cgroup_of,
    is_in_a_task: claim::is_in_a_task,
    calling_job: |_, _| None,
    jobs_of: queue::jobs_of,
};

pub static SCHEDULER: Scheduler = Scheduler {
    dialect: &DIALECT,
    daemon: "pbs_mom",
    adopting_module: None,
    admitting_module: "pam_pbssimpleauth",
    whole_node: "place=excl",
    presence: installation::presence,
    jobs_by_id: queue::jobs_by_id,
    address_of: |host| Ok(host.to_owned()),
    announce: |_, _, _| fail!("if it is in PAM mode, choose there with gpuguard use"),
    step_into: |job, _| {
        fail!(
            "PBS has no way into job {0} from here, so run `gpuguard use {0}` and log in again",
            job.id
        )
    },
    daemon_pid: || installation::Installation::find()?.mom_pid(),
    inventory: || Ok(cards::inventory()),
    running_jobs: |_| Ok(claim::running_jobs()),
    examine: doctor::examine,
    unrecorded_jobs: doctor::unrecorded_jobs,
    needs: setup::needs,
    needs_offline: |_| Ok(setup::needs_offline()),
    select_hook: || Ok(()),
    start_recording: |_| setup::start_recording(),
    restore: setup::restore,
};

fn describes_a_job(name: &str) -> bool {
    const SETTINGS: [&str; 5] =
        ["PBS_CONF_FILE", "PBS_DEFAULT", "PBS_EXEC", "PBS_HOME", "PBS_SERVER"];
    name.starts_with("PBS_") && !SETTINGS.contains(&name) || name == "ENVIRONMENT"
}
