//! What the plugin does inside slurmd, round after round: it keeps the node's inventory, and
//! gives a complete record to each job that lacks one. A round with nothing to mend reads a few
//! files, and asks nobody anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuguard_core::{
    Error, Inventory, Result, Settings, Store, Supervisor, Tree, fail, own_devices_cgroups,
    processes,
};
use gpuguard_guard::{ending, fence};
use gpuguard_host::Retry;
use gpuguard_slurm::extern_step::{self, ExternStep};
use gpuguard_slurm::installation::Installation;
use gpuguard_slurm::options::Options;
use gpuguard_slurm::recording::StartingJob;
use gpuguard_slurm::{discovery, keys};

use crate::recorder;

const ROUND: Duration = Duration::from_secs(10);
const STEPD_PATIENCE: Duration = Duration::from_secs(2);

/// It serves one loading of slurmd's configuration.
pub struct Caretaker {
    installation: Installation,
    configuration: PathBuf,
    /// As slurmd loaded them.
    gres_lines: Option<String>,
    constrained: Option<bool>,
    inventory: Option<Inventory>,
    is_stored: bool,
    learning: Retry,
    /// `None` once the fence covers all that the inventory has.
    fencing: Option<Retry>,
    /// By the pid of each extern step that lacks a complete record.
    recording: BTreeMap<u32, Retry>,
    next_round: Instant,
}

impl Caretaker {
    /// Call it as soon as slurmd has loaded its configuration. It starts no program.
    pub fn begin(store: &Store) -> Result<Self> {
        store.begin_learning().unwrap_or_else(log);
        let installation = Installation::of_this_process()?;
        // slurmd has put its configuration's path in its environment, that of its cache if it is configless.
        let configuration = installation
            .configuration()
            .ok_or(Error("slurmd has not set SLURM_CONF".into()))?
            .to_owned();
        Ok(Self {
            gres_lines: discovery::gres_lines(&configuration).ok(),
            constrained: keys::constrains_devices(&configuration.with_file_name("")).ok(),
            installation,
            configuration,
            inventory: None,
            is_stored: false,
            learning: Retry::default(),
            fencing: None,
            recording: BTreeMap::new(),
            next_round: Instant::now(),
        })
    }

    /// Does a round if one is due, and gives the time until the next.
    pub fn work(&mut self, store: &Store) -> Duration {
        if Instant::now() >= self.next_round {
            // After the first round, the marker is a later slurmd's, and this one is about to leave.
            let is_first = self.learning.is_untried();
            if is_first || !store.is_learning() {
                self.keep_inventory(store).and_then(|()| self.extend_fence()).unwrap_or_else(log);
                if is_first {
                    store.end_learning().unwrap_or_else(log);
                }
                self.keep_records(store).unwrap_or_else(log);
            }
            self.next_round = Instant::now() + ROUND;
        }
        self.next_round.saturating_duration_since(Instant::now())
    }

    fn keep_inventory(&mut self, store: &Store) -> Result<()> {
        if self.is_stored && matches!(store.inventory(), Ok(Some(_))) {
            return Ok(());
        }
        if self.inventory.is_none() && self.learning.is_due() {
            self.installation.record().unwrap_or_else(log);
            let (slurmd, options) = (Path::new("/proc/self/exe"), Options::of_this_process());
            let Self { installation, configuration, .. } = &self;
            let learned =
                discovery::ask_for_inventory(slurmd, &options, installation, configuration)?;
            self.check_unedited()?;
            self.inventory = Some(Inventory { constrained: self.constrained, ..learned });
        }
        let Some(inventory) = &self.inventory else { return Ok(()) };
        store.put_inventory(inventory)?;
        log::info!("this node has {} GPUs", inventory.gpus.len());
        self.is_stored = true;
        self.fencing = Some(Retry::default());
        self.recording.clear();
        Ok(())
    }

    fn extend_fence(&mut self) -> Result<()> {
        if let Some(inventory) =
            self.inventory.as_ref().filter(|_| self.fencing.as_mut().is_some_and(Retry::is_due))
        {
            fence::catch_up_with(inventory)?;
            self.fencing = None;
        }
        Ok(())
    }

    fn check_unedited(&mut self) -> Result<()> {
        let now = discovery::gres_lines(&self.configuration)?;
        if *self.gres_lines.get_or_insert_with(|| now.clone()) != now {
            fail!(
                "the GPUs in Slurm's files have changed since slurmd loaded them, so logins to new jobs get none until it loads them again"
            );
        }
        Ok(())
    }

    fn keep_records(&mut self, store: &Store) -> Result<()> {
        let is_auditing = Settings::is_auditing();
        let mut lacking = extern_step::likely_sockets()?;
        // One that cannot be read is written anew if its job runs, and else goes with the epilog.
        for record in store.readable_jobs()? {
            let Supervisor::Slurm(stepd) = &record.supervisor else { continue };
            if !processes::exists(stepd.pid) || !lacking.contains(&stepd.socket) {
                ending::drop_if_abandoned(store, &record).unwrap_or_else(log);
            } else if record.shortfall.is_none() && (is_auditing || !record.unfiltered) {
                lacking.remove(&stepd.socket);
            }
        }
        own_devices_cgroups().remove_orphans("job_");
        let mut steps = if lacking.is_empty() { Vec::new() } else { ExternStep::all()? };
        steps.retain(|step| lacking.contains(&step.stepd.socket));
        let pids: BTreeSet<u32> = steps.iter().map(|step| step.stepd.pid).collect();
        self.recording.retain(|pid, _| pids.contains(pid));
        for step in &steps {
            let retry = self.recording.entry(step.stepd.pid).or_default();
            if let Err(error) = record_running(store, step, retry) {
                log::error!("job {} has no complete record yet: {error}", step.job);
            }
        }
        Ok(())
    }
}

fn record_running(store: &Store, step: &ExternStep, retry: &mut Retry) -> Result<()> {
    let is_new = retry.is_untried();
    if !retry.is_due() {
        return Ok(());
    }
    let running = || extern_step::describe_if_running(&step.stepd, STEPD_PATIENCE);
    // A job that is starting gets a round in which to write its own.
    let Some((owner, _)) =
        running()?.filter(|(owner, _)| !(is_new && store.is_starting(*owner, &step.job)))
    else {
        return Ok(());
    };
    let (inventory, earlier) =
        (recorder::inventory(store), store.job(owner, &step.job).ok().flatten());
    let resolve = || recorder::resolve(store, (step.clone(), owner, None), inventory.as_ref());
    let Some(job) = StartingJob::mending(step, earlier, Settings::is_auditing(), resolve) else {
        return Ok(());
    };
    // Asked again, since the job may have ended while the controller took its time.
    running()?.map_or(Ok(()), |(_, cgroups)| recorder::publish(store, job, inventory, cgroups))
}

fn log(error: Error) {
    log::error!("{error}");
}
