//! Publishes a job's record from a thread of its extern slurmstepd.
//!
//! The right moment is `task_post_fork`, but under `contain_spank` that hook runs in a child inside
//! the job's namespaces, which may have another /proc and no right to load a filter. The child
//! shares the stepd's memory, so it can hand the work to a thread that was started earlier.

use std::error::Error;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use gpuguard_core::{Cgroup, JobId, Store, Uid};
use gpuguard_slurm::extern_step::ExternStep;

use crate::harmless::{Outcome, harmless};
use crate::recorder;

const PUBLISH_PATIENCE: Duration = Duration::from_secs(15);
/// How long a job has to start a step, which brings its name, before the controller is asked.
const NAME_GRACE: Duration = Duration::from_secs(3);
/// When many jobs start at once, their steps come late. The grace begins anew this often at most.
const MAX_NAME_GRACES: usize = 20;
/// How long a job's start waits for a slurmd that has only just loaded its configuration.
const INVENTORY_PATIENCE: Duration = Duration::from_secs(10);
/// A wider job would have all its nodes ask at once.
const MAX_NODES_ASKING_FOR_NAME: u32 = 16;

pub struct JobStart {
    go: Sender<()>,
    done: Receiver<()>,
}

impl JobStart {
    pub fn prepare(
        store: &Store,
        owner: Uid,
        id: JobId,
        nodes: u32,
    ) -> Result<Self, Box<dyn Error>> {
        // Under RunInJob no prolog has said so.
        recorder::expect(store, owner, &id);
        store.wait_while_learning(INVENTORY_PATIENCE);
        let inventory = recorder::inventory(store);
        let job =
            recorder::resolve(store, (ExternStep::own()?, owner, Some(nodes)), inventory.as_ref());
        let ((go, told_to_go), (tell_done, done)) = (channel(), channel());
        gpuguard_core::sys::thread::spawn(move || {
            if told_to_go.recv().is_err() {
                return;
            }
            let _ = harmless(|store| {
                Ok(recorder::publish(store, job, inventory, Cgroup::all_of("self")?)?)
            });
            let _ = tell_done.send(());
            // Afterwards, so that no job's start waits on the controller for a name.
            if nodes <= MAX_NODES_ASKING_FOR_NAME {
                let store = Store::of_this_node();
                wait_for_a_lull(&store, owner);
                if let Err(error) = recorder::ask_for_missing_name(&store, owner, &id) {
                    log::debug!("job {id} stays without a name: {error}");
                }
            }
        })?;
        Ok(Self { go, done })
    }

    /// Waits, so that the record is there before the job's first step starts.
    pub fn publish(self) -> Outcome {
        self.go.send(())?;
        Ok(self.done.recv_timeout(PUBLISH_PATIENCE).map_err(|_| "the job's record is late")?)
    }
}

fn wait_for_a_lull(store: &Store, owner: Uid) {
    for _ in 0..MAX_NAME_GRACES {
        let before = store.last_activity(owner);
        std::thread::sleep(NAME_GRACE);
        if store.last_activity(owner) == before {
            return;
        }
    }
}
