//! Slurm, from its events and files to jobs, findings and plans. The rest of gpuguard knows it by
//! [`DIALECT`] and [`SCHEDULER`] alone. The other public modules are for the SPANK plugin.

mod allocation;
mod callerid;
pub mod controller;
pub mod discovery;
mod doctor;
pub mod end_listener;
pub mod extern_step;
pub mod gres_report;
pub mod hostlist;
pub mod installation;
pub mod keys;
pub mod options;
mod plugin;
pub mod queue;
pub mod recording;
mod running;
mod setup;
mod site;
pub mod variables;

use gpuguard_core::Dialect;
use gpuguard_host::Scheduler;

pub static DIALECT: Dialect = Dialect {
    name: "Slurm",
    is_in_force: || true,
    submit: "sbatch or salloc",
    queue: "squeue",
    way_in: "srun --overlap",
    way_across: "srun --overlap --jobid JOB",
    unit_prefix: "slurm",
    job_variable: "SLURM_JOB_ID",
    gpus_variable: variables::JOB_GPUS,
    describes_a_job: variables::describes_a_job,
    named_steps: &["batch", "interactive"],
    login_step: "extern",
    job_cgroup: extern_step::job_cgroup,
    is_in_a_task: extern_step::is_another_step,
    calling_job: callerid::ask,
    jobs_of: queue::jobs_of,
};

pub static SCHEDULER: Scheduler = Scheduler {
    dialect: &DIALECT,
    daemon: "slurmd",
    adopting_module: Some("pam_slurm_adopt"),
    admitting_module: "pam_slurm",
    whole_node: "--exclusive, or an exclusive partition",
    presence: installation::presence,
    jobs_by_id: queue::jobs_by_id,
    address_of: queue::address_of,
    announce: queue::announce,
    step_into: queue::step_into,
    daemon_pid: || Ok(site::Slurmd::running()?.pid),
    inventory: running::inventory,
    running_jobs: running::jobs,
    examine: doctor::examine,
    unrecorded_jobs: || running::unrecorded_jobs(doctor::GRACE_MS),
    needs: setup::needs,
    needs_offline: setup::needs_offline,
    select_hook: plugin::select,
    start_recording: setup::start_recording,
    restore: setup::restore,
};
