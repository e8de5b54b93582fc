//! `gpuguard shell`: a shell or a command with a job's working directory and environment.
//!
//! All of it runs as the user, and reads both from the job's own processes, so nothing is stored.

mod source;
mod variables;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::gpu::variables::MASKS;
use gpuguard_core::{
    Account, Cgroup, Context, Error, Gpu, JobRecord, Named, Result, Settings, Store, fail,
};
use gpuguard_host::{installed, output, system};
use gpuguard_login::environment::Environment;
use gpuguard_login::{selector, variables_for};

use crate::jobs;
use source::Source;

#[derive(clap::Args)]
pub struct Arguments {
    /// An id or a name, perhaps with .STEP [default: the job that you are in, else your newest with GPUs]
    #[arg(value_parser = jobs::argument)]
    job: Option<String>,
    /// What to run instead of your shell
    #[arg(last = true)]
    command: Vec<OsString>,
    /// This is the second run, which the first has started in the job
    #[arg(long, hide = true)]
    inside: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let jobs = Store::of_this_node().readable_jobs_of(system::caller())?;
        let own = Cgroup::all_of("self")?;
        let (current, is_task) =
            (SCHEDULER.dialect.job_of(&own, &jobs), (SCHEDULER.dialect.is_in_a_task)(&own));
        let usual = || current.or(jobs.iter().find(|job| !job.is_abandoned()));
        // Only an exempt account still has the variable, since no helper has acted on it.
        let named = std::env::var(selector::VARIABLE).ok().filter(|name| !name.trim().is_empty());
        let (job, step) = match self.job.as_ref().or(named.as_ref()) {
            Some(typed) => jobs::select(&jobs, typed)?,
            None => (usual().ok_or(Error(jobs::NONE_HERE.into()))?, None),
        };
        let mut command = match current.is_some_and(|current| current.id == job.id) {
            true => self.as_the_job(job, step.as_deref(), is_task)?,
            false if self.inside => fail!("this process has not arrived in job {}", job.id),
            false => self.again_inside(job, step, is_task)?,
        };
        Err(command.exec()).cannot_at("run", command.get_program())
    }

    /// The helper is quick and needs no controller, but only ForceCommand mode has it.
    fn again_inside(
        &self,
        job: &JobRecord,
        step: Option<String>,
        is_task: bool,
    ) -> Result<Command> {
        let name = step.map_or(job.id.to_string(), |step| format!("{}.{step}", job.id));
        let mut command = Command::new(installed::helper());
        command.args(["--job", &name, "--"]);
        if is_task || !installed::helper_is_setuid() {
            let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
            command = (SCHEDULER.step_into)(job, has_terminal)?;
            // The scheduler sets only some anew, and the rest would be this job's.
            for name in MASKS {
                command.env_remove(name);
            }
        }
        command.arg(installed::program()).args(["shell", "--inside", &name, "--"]);
        command.args(&self.command);
        Ok(command)
    }

    fn as_the_job(&self, job: &JobRecord, step: Option<&str>, is_task: bool) -> Result<Command> {
        let own = Environment(std::env::vars_os().collect());
        let mut reachable = job.gpus.clone();
        reachable.retain(Gpu::is_reachable);
        let ids = Settings::load()?.gpu_ids;
        let (_, mut ours) = variables_for(job, &reachable, step, SCHEDULER.dialect, ids);
        // A task is not behind our filter, and may reach more. Only the scheduler's masks fit there.
        if is_task {
            if step.is_some() {
                fail!("only a login to job {} can be narrowed to one step's GPUs", job.id);
            }
            let set = |name: &&'static str| Some((*name, own.get(name)?.to_string_lossy().into()));
            ours.retain(|(name, _)| !MASKS.contains(name));
            ours.extend(MASKS.iter().filter_map(set));
        }

        let Source { environment, directory } = Source::of(job).unwrap_or_else(|| {
            let job = job.label();
            output::warn(&format!(
                "job {job} runs nothing on this node, so you keep your own environment"
            ));
            Source { environment: Environment(own.0.clone()), directory: None }
        });
        let mut environment = variables::merged(environment, &own, &ours, SCHEDULER.dialect);
        if let Some(directory) = directory {
            match std::env::set_current_dir(&directory).cannot_at("enter", &directory) {
                Ok(()) => environment.set("PWD", directory),
                Err(error) => output::warn(&error.0),
            }
        }
        // No login shell, whose profile would put the usual PATH and modules back.
        let mut command = match self.command.first() {
            Some(program) => Command::new(program),
            None => Command::new(Account::by_uid(system::caller())?.shell),
        };
        command.args(self.command.iter().skip(1)).env_clear().envs(environment.0);
        Ok(command)
    }
}
