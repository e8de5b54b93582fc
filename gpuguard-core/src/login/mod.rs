//! A login's way into a job, as the helper and the PAM module both take it: find, adopt, verify.
//!
//! All of it runs as root. It reads root's files and talks to root's processes, and takes nothing
//! from the user but a uid and hints as to which of that user's own jobs is wanted.

mod choice;
mod connection;
mod greeting;
mod journal;
mod namespaces;
pub mod pam_options;
mod refusal;
pub mod selector;

use std::io;
use std::time::Duration;

pub use choice::{Choice, Hints, Why, choose};
pub use connection::Connection;
pub use journal::Visitor;
pub use namespaces::Namespaces;
pub use refusal::Refusal;

use crate::account::Account;
use crate::cgroup::Cgroup;
use crate::error::{Context, Error};
use crate::filter::Filter;
use crate::gpu::{Gpu, variables};
use crate::ids::JobId;
use crate::record::JobRecord;
use crate::settings::Settings;
use crate::slurm::stepd::{self, Stepd, X11};
use crate::store::Store;
use crate::{slurm, sys};

/// By this variable PAM's account phase tells the session phase that it admitted the user for a job,
/// and passes on its options. Under keyboard-interactive, nothing else comes back from sshd's child.
pub const ADMITTED: &str = "GPUGUARD_ADMITTED";

/// A running job of the user's, whose supervisor has just answered.
pub struct OpenJob {
    pub record: JobRecord,
    stepd: Stepd,
}

/// What a login is to be told and given.
pub struct Placement {
    pub job: Option<JobId>,
    pub why: Why,
    /// Those that the variables name: the job's, or one step's.
    pub gpus: Vec<Gpu>,
    pub variables: Vec<(&'static str, String)>,
    /// One line for the user, where the login has fewer GPUs than the job.
    pub notice: Option<String>,
    label: Option<String>,
    among: usize,
}

impl Choice {
    /// Moves this process into the chosen job, if there is one, and proves that it is confined.
    pub fn enter(&mut self, account: &Account, settings: &Settings) -> Result<Placement, Refusal> {
        let placement = match &mut self.job {
            Some(job) => {
                job.adopt()?;
                Placement::inside(&job.record, self.step.as_deref(), settings)
            }
            None => Placement::outside_jobs(account, settings)?,
        };
        Ok(Placement { why: self.why, among: self.among, ..placement })
    }
}

impl OpenJob {
    fn open(record: JobRecord, patience: Duration) -> Result<Self, Refusal> {
        let stepd = Stepd::connect(&record.supervisor, patience)
            .map_err(|error| refusal(&record.id, &error))?;
        let mut job = Self { record, stepd };
        job.check_running()?;
        if job.record.cgroups.adopted.iter().any(Cgroup::is_frozen) {
            return Err(Refusal::Suspended(job.record.id));
        }
        Ok(job)
    }

    fn adopt(&mut self) -> Result<(), Refusal> {
        let pid = std::process::id();
        self.ask(|stepd| stepd.adopt(pid))?;
        let joined =
            self.record.cgroups.joined.iter().try_for_each(|cgroup| cgroup.add_process(pid));
        // Slurm kills after the state changes. Still running now means that we will be killed too.
        self.check_running()?;
        joined
            .and_then(|()| self.verify())
            .map_err(|cause| Refusal::NotConfined(self.record.id.clone(), cause))
    }

    /// The display that Slurm forwards for the job, if any.
    pub fn x11(&mut self) -> Result<Option<X11>, Refusal> {
        self.ask(Stepd::x11)
    }

    /// Joins the job's private /tmp and the like. It comes last, since /proc may change with it.
    pub fn enter_namespaces(mut self) -> Result<Namespaces, Refusal> {
        let namespaces = self.ask(Stepd::namespaces)?;
        namespaces::enter(&namespaces, self.record.owner)
            .map_err(|cause| Refusal::NotConfined(self.record.id, cause))
    }

    fn verify(&self) -> Result<(), Error> {
        let own = Cgroup::all_of("self")?;
        let mut expected = self.record.cgroups.adopted.iter().chain(&self.record.cgroups.joined);
        if let Some(missed) = expected.find(|cgroup| !own.iter().any(|own| cgroup.contains(own))) {
            return Err(Error(format!(
                "the login did not arrive in {}",
                missed.directory().display()
            )));
        }
        match self.record.closed.iter().find(|device| !device.is_closed()) {
            Some(device) => Err(Error(format!("{} is still open", device.path.display()))),
            None => Ok(()),
        }
    }

    fn check_running(&mut self) -> Result<(), Refusal> {
        if self.ask(Stepd::is_running)? {
            Ok(())
        } else {
            Err(Refusal::Ending(self.record.id.clone()))
        }
    }

    fn ask<T>(&mut self, request: impl FnOnce(&mut Stepd) -> io::Result<T>) -> Result<T, Refusal> {
        request(&mut self.stepd).map_err(|error| refusal(&self.record.id, &error))
    }
}

impl Placement {
    fn inside(record: &JobRecord, step: Option<&str>, settings: &Settings) -> Self {
        let reachable: Vec<Gpu> = record.gpus.iter().filter(|gpu| gpu.is_open()).cloned().collect();
        let withheld =
            (reachable.len() < record.gpus.len()).then_some("the node denies some of them");
        let notice = record.shortfall.as_deref().or(withheld).map(|why| {
            format!("this login may have fewer GPUs than job {}, because {why}; srun --overlap has them all.", record.id)
        });
        let steps = step.and_then(|step| record.steps.get(step));
        let mut gpus = reachable.clone();
        gpus.retain(|gpu| steps.is_none_or(|step| step.gpus.contains(&gpu.idx)));
        let mut variables = slurm::variables::of_job(&record.id, &gpus);
        variables.extend(variables::masks_within(
            &reachable,
            &gpus,
            &record.node_vendors,
            settings.gpu_ids,
        ));
        let (job, label) = (Some(record.id.clone()), Some(Self::label_of(record, step)));
        Self { job, why: Why::OnlyJob, gpus, variables, notice, label, among: 1 }
    }

    /// For a login that stays outside every job. The fence must already be closing its GPUs.
    fn outside_jobs(account: &Account, settings: &Settings) -> Result<Self, Refusal> {
        let inventory =
            Store::of_this_node().inventory().map_err(Refusal::Broken)?.unwrap_or_default();
        let files = Filter::deny_all_gpus(&inventory).closed_files(&inventory);
        let paths: Vec<_> = files.iter().map(|device| device.path.as_path()).collect();
        if !sys::child::all_closed_to(account, &paths)
            .cannot("probe the GPUs")
            .map_err(Refusal::Broken)?
        {
            return Err(Refusal::Unfenced);
        }
        let variables = variables::masks(&[], &inventory.vendors(), settings.gpu_ids);
        Ok(Self {
            job: None,
            why: Why::NoJob,
            gpus: Vec::new(),
            variables,
            notice: None,
            label: None,
            among: 0,
        })
    }
}

fn refusal(job: &JobId, error: &io::Error) -> Refusal {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    let job = job.clone();
    match error.kind() {
        _ if stepd::means_gone(error) => Refusal::Stale(job),
        WouldBlock | TimedOut => Refusal::NoAnswer(job),
        UnexpectedEof | BrokenPipe | ConnectionReset => Refusal::Ending(job),
        _ => Refusal::NotConfined(job, Error(format!("cannot talk to slurmstepd: {error}"))),
    }
}
