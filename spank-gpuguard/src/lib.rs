//! The SPANK plugin: it hands Slurm's hooks to the recorder.
//!
//! Every hook succeeds, whatever happens inside it, so that gpuguard can neither fail a job nor
//! drain a node, even from a `required` line. A job that could not be recorded admits no login.

// The entry points and the `Plugin` trait are unsafe by their nature.
#![allow(unsafe_code)]

mod caretaker;
mod farewell;
mod harmless;
mod job_start;
mod late_watchers;
mod recorder;
mod slurmd;
mod watcher;

use std::error::Error;

use gpuguard_core::{JobId, Store, Uid};
use gpuguard_slurm::recording::StepClaims;
use gpuguard_slurm::{extern_step, variables};
use log::Level;
use slurm_spank::{Context, LogLevel, Plugin, SPANK_PLUGIN, SpankHandle, spank_log};

use harmless::{Outcome, harmless};
use job_start::JobStart;

const SLURM_VERSION: u32 = match u32::from_str_radix(env!("GPUGUARD_SLURM_VERSION"), 10) {
    Ok(version) => version,
    Err(_) => panic!("build.rs sets a number"),
};

SPANK_PLUGIN!(b"gpuguard", SLURM_VERSION, Recorder);

#[derive(Default)]
struct Recorder {
    /// Carried from the extern step's `init` to its `task_post_fork`.
    start: Option<JobStart>,
}

// SAFETY: the trait asks that hooks be called only by Slurm, which the macro above arranges.
unsafe impl Plugin for Recorder {
    fn setup(&mut self, _: &mut SpankHandle) -> Outcome {
        gpuguard_core::logging::install(to_slurm_log);
        std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
        Ok(())
    }

    fn init(&mut self, spank: &mut SpankHandle) -> Outcome {
        harmless(|store| match spank.context()? {
            Context::Slurmd => start_in_slurmd(store, spank),
            Context::Remote if spank.job_stepid()? == extern_step::STEP_ID => {
                let (owner, job) = job_of(spank)?;
                self.start =
                    Some(JobStart::prepare(store, owner, job.clone(), spank.job_nnodes()?)?);
                Ok(farewell::prepare(owner, job)?)
            }
            Context::Remote => {
                let (owner, job) = job_of(spank)?;
                let variable = |name: &str| spank.getenv_lossy(name).ok().flatten();
                let claims = StepClaims {
                    job_name: variable("SLURM_JOB_NAME"),
                    step_gpus: variable("SLURM_STEP_GPUS"),
                    visible: variable("CUDA_VISIBLE_DEVICES"),
                    array: spank.job_array_id().ok().zip(spank.job_array_task_id().ok()),
                    announced_port: variable(variables::ANNOUNCED_PORT)
                        .and_then(|port| port.parse().ok()),
                };
                Ok(recorder::step_started(store, owner, &job, spank.job_stepid()?, &claims)?)
            }
            _ => Ok(()),
        })
    }

    fn job_prolog(&mut self, spank: &mut SpankHandle) -> Outcome {
        harmless(|store| {
            let (owner, job) = job_of(spank)?;
            Ok(recorder::prolog_ran(store, owner, &job)?)
        })
    }

    fn task_post_fork(&mut self, _: &mut SpankHandle) -> Outcome {
        harmless(|_| self.start.take().map_or(Ok(()), JobStart::publish))
    }

    fn exit(&mut self, spank: &mut SpankHandle) -> Outcome {
        harmless(|store| {
            if spank.context()? == Context::Remote {
                let (owner, job) = job_of(spank)?;
                match spank.job_stepid()? {
                    extern_step::STEP_ID => {
                        late_watchers::let_them_report(SLURM_VERSION);
                        recorder::job_ended(store, owner, &job, None)?;
                    }
                    step => recorder::step_ended(store, owner, &job, step)?,
                }
            }
            Ok(())
        })
    }

    fn job_epilog(&mut self, spank: &mut SpankHandle) -> Outcome {
        harmless(|store| {
            let (owner, job) = job_of(spank)?;
            let unique_id = std::env::var("SLURM_JOB_SLUID").ok();
            Ok(recorder::job_ended(store, owner, &job, unique_id.as_deref())?)
        })
    }
}

fn start_in_slurmd(store: &Store, spank: &SpankHandle) -> Outcome {
    if let Some(argument) = spank.plugin_argv()?.first() {
        log::error!("the plugin takes no arguments, and ignores {argument:?}; see gpuguard.toml");
    }
    slurmd::start(store, SLURM_VERSION)
}

fn job_of(spank: &SpankHandle) -> Result<(Uid, JobId), Box<dyn Error>> {
    Ok((Uid(spank.job_uid()?), spank.job_id()?.into()))
}

fn to_slurm_log(level: Level, line: &str) {
    let (level, prefix) = match level {
        Level::Error => (LogLevel::Error, ""),
        Level::Warn => (LogLevel::Info, "warning: "),
        Level::Info => (LogLevel::Verbose, ""),
        _ => (LogLevel::Debug, ""),
    };
    spank_log(level, &format!("gpuguard: {prefix}{line}"));
}
