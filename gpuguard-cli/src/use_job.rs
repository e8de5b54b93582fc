//! `gpuguard use`: saves a choice of job for later logins to this node.

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Error, Named, NoJobPolicy, Result, SavedChoice, Settings, Store};
use gpuguard_host::{output, system};
use gpuguard_login::{Refusal, selector};

use crate::jobs;

#[derive(clap::Args)]
pub struct Arguments {
    /// An id or a name, perhaps with .STEP; or "none" for outside your jobs
    #[arg(required_unless_present = "clear", value_parser = jobs::argument)]
    job: Option<String>,
    /// Go back to the newest job with GPUs
    #[arg(long, conflicts_with = "job")]
    clear: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let (store, user) = (Store::of_this_node(), system::caller());
        let jobs = store.readable_jobs_of(user)?;
        if jobs.is_empty() && self.job.as_deref().is_none_or(selector::means_outside_jobs) {
            return Err(Error(jobs::NONE_HERE.into()));
        }
        let (choice, effect) = match self.job {
            None => (SavedChoice::NOTHING, "enter your newest job with GPUs".to_owned()),
            Some(typed) if selector::means_outside_jobs(&typed) => {
                if Settings::load()?.no_job != NoJobPolicy::Admit {
                    return Err(Error(Refusal::OnlyInJobs.reason(SCHEDULER.dialect)));
                }
                let effect = "stay outside your jobs, until the last of them ends";
                (SavedChoice::OUTSIDE_JOBS, effect.into())
            }
            Some(typed) => {
                let (job, step) = jobs::select(&jobs, &typed)?;
                let narrowed: String =
                    step.iter().map(|step| format!(" with the GPUs of step {step}")).collect();
                let choice = SavedChoice::of(&job.id, job.started_ms, step.as_deref());
                (choice, format!("enter job {}{narrowed}, until it ends", job.label()))
            }
        };
        store.set_saved_choice(user, choice)?;
        output::say(&format!("Your new logins to this node will {effect}."));
        Ok(())
    }
}
