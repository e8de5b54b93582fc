//! A login's way into a job, as the helper and the PAM module both take it: find, adopt, verify.
//!
//! All of it runs as root. It reads root's files and talks to root's processes, and takes nothing
//! from the user but a uid and, at most, which of that user's own jobs is wanted.

pub mod choice;
mod namespaces;
mod refusal;

use std::io;
use std::time::Duration;

pub use namespaces::Namespaces;
pub use refusal::Refusal;

use crate::account::Account;
use crate::cgroup::Cgroup;
use crate::error::{Context, Error};
use crate::filter::Filter;
use crate::gpu::{Gpu, variables};
use crate::ids::{JobId, Uid, comma_list};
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
    pub gpus: Vec<Gpu>,
    pub variables: Vec<(&'static str, String)>,
    /// One line for the user, where the login has fewer GPUs than the job.
    pub notice: Option<String>,
}

impl OpenJob {
    /// The best of `owner`'s jobs that can be entered. If none can, the reason is the best one's.
    pub fn find(owner: Uid, wanted: Option<&str>, patience: Duration) -> Result<Self, Refusal> {
        let mut damage = None;
        let mut records = Vec::new();
        for record in Store::of_this_node().jobs_of(owner).map_err(Refusal::Damaged)? {
            match record {
                Ok(record) => records.push(record),
                Err(error) => {
                    tracing::error!("{error}");
                    damage = Some(Refusal::Damaged(error));
                }
            }
        }
        let mut first_refusal = None;
        for record in choice::candidates(records, wanted)
            .map_err(|refusal| damage.clone().unwrap_or(refusal))?
        {
            match Self::open(record, patience) {
                Err(refusal) if refusal.lets_another_job_serve() => {
                    first_refusal = first_refusal.or(Some(refusal))
                }
                outcome => return outcome,
            }
        }
        Err(damage.or(first_refusal).unwrap_or(Refusal::NoJob))
    }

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

    /// Moves this process into the job, and proves from inside that it is confined.
    pub fn adopt(&mut self, settings: &Settings) -> Result<Placement, Refusal> {
        let pid = std::process::id();
        self.ask(|stepd| stepd.adopt(pid))?;
        let joined =
            self.record.cgroups.joined.iter().try_for_each(|cgroup| cgroup.add_process(pid));
        // Slurm kills after the state changes. Still running now means that we will be killed too.
        self.check_running()?;
        joined
            .and_then(|()| self.verify())
            .map_err(|cause| Refusal::NotConfined(self.record.id.clone(), cause))?;

        let record = &self.record;
        let gpus: Vec<Gpu> = record.gpus.iter().filter(|gpu| gpu.is_reachable()).cloned().collect();
        let withheld = (gpus.len() < record.gpus.len()).then_some("the node denies some of them");
        let notice = record.shortfall.as_deref().or(withheld).map(|why| {
            format!("this login may have fewer GPUs than job {}, because {why}; srun --overlap has them all.", record.id)
        });
        let mut variables = slurm::variables::of_job(&record.id, &gpus);
        variables.extend(variables::masks(&gpus, &record.node_vendors, settings.gpu_ids));
        Ok(Placement { job: Some(record.id.clone()), gpus, variables, notice })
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
        match self.record.closed.iter().find(|device| device.is_reachable()) {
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
    /// For a login that stays outside every job. The fence must already be closing its GPUs.
    pub fn outside_jobs(account: &Account, settings: &Settings) -> Result<Self, Refusal> {
        let inventory =
            Store::of_this_node().inventory().map_err(Refusal::Broken)?.unwrap_or_default();
        let files = Filter::deny_all_gpus(&inventory).closed_files(&inventory);
        let paths: Vec<_> = files.iter().map(|device| device.path.as_path()).collect();
        if sys::process::any_reachable_as(account, &paths)
            .cannot("probe the GPUs")
            .map_err(Refusal::Broken)?
        {
            return Err(Refusal::Unfenced);
        }
        let variables = variables::masks(&[], &inventory.vendors(), settings.gpu_ids);
        Ok(Self { job: None, gpus: Vec::new(), variables, notice: None })
    }

    pub fn log(&self, account: &Account) {
        let (job, gpus) = (
            self.job.as_ref().map_or("none", JobId::as_str),
            comma_list(self.gpus.iter().map(|gpu| gpu.idx)),
        );
        tracing::info!(outcome = %"admitted", user = ?account.name, job = %job, gpus);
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
