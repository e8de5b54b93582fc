//! A thread of a job's extern slurmstepd that has the terminals of its logins told why the job ends.
//! Until the job has a terminal, it only lists /dev/pts.

use std::sync::Once;
use std::time::Duration;

use gpuguard_core::{Cgroup, End, JobId, JobRecord, Store, Uid};
use gpuguard_guard::notices;
use gpuguard_guard::terminals::Terminal;
use gpuguard_slurm::end_listener::EndListener;
use gpuguard_slurm::recording::{BATCH_STEP, step_name};

use crate::harmless::harmless;

const ROUND: Duration = Duration::from_secs(2);

pub fn prepare(owner: Uid, id: JobId) -> std::io::Result<()> {
    gpuguard_core::sys::thread::spawn(move || {
        let mut listener = None;
        loop {
            std::thread::sleep(ROUND);
            let _ = harmless(|store| {
                keep_listening(store, owner, &id, &mut listener);
                Ok(())
            });
        }
    })
}

/// What fails is tried again in the next round.
fn keep_listening(store: &Store, owner: Uid, id: &JobId, listener: &mut Option<EndListener>) {
    let terminals = Terminal::all();
    if listener.is_none() && terminals.iter().all(|terminal| terminal.owner != owner) {
        return;
    }
    let Ok(Some(job)) = store.job(owner, id) else { return };
    if job.cgroups.adopted.iter().any(Cgroup::is_frozen) {
        // slurmd learns from the last step's answer that a job is suspended, and needs no SIGTERM.
        *listener = None;
    } else if listener.is_none()
        && !job.unfiltered
        && !Terminal::of_logins(&job, &terminals).is_empty()
    {
        let (id, had_script, once) = (id.clone(), runs_script(&job), Once::new());
        let on_end = move |told| once.call_once(|| say_why(owner, &id, told, had_script));
        *listener =
            EndListener::start(&job, on_end).inspect_err(|error| log::debug!("{error}")).ok();
    }
}

fn say_why(owner: Uid, id: &JobId, told: End, had_script: bool) {
    let Ok(Some(job)) = Store::of_this_node().job(owner, id) else { return };
    let end = match told {
        // Only a node with the job's script can tell these two apart.
        End::Unexplained if runs_script(&job) => End::Cancelled,
        End::Unexplained if had_script => End::Finished,
        told => told,
    };
    notices::say_why_it_ends(&job, end);
}

fn runs_script(job: &JobRecord) -> bool {
    job.steps.contains_key(&step_name(BATCH_STEP))
}
