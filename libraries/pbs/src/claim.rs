//! A run of a job, and the cards that it holds, as the name of its cgroup says them.
//!
//! The kernel removes no cgroup that has a process. So a card is taken for exactly as long as
//! anything that could have opened it lives, and no file can be lost or fall out of step.
//!
//! ```text
//! /gpuguard-pbs/JOB+RUN+UID+SECONDS+IDX,IDX/job       the job's own processes
//!                                          /logins
//!                                          /running   empty, and there until the job's end begins
//! ```
//! On cgroup v1 that is in the freezer's hierarchy, and the devices' has the first level too.

use gpuguard_core::{Cgroup, Idx, IdxSet, JobId, Supervisor, Tree, Uid, Version, comma_list};
use gpuguard_host::RunningJob;
use gpuguard_root::pbs::Run;

use crate::cards;

const TOP: &str = "/gpuguard-pbs";
const TASKS: &str = "job";

#[derive(Debug, Clone, PartialEq)]
pub struct Claim {
    pub job: JobId,
    /// PBS's `run_version`. A rerun has the same id.
    pub run: u32,
    pub owner: Uid,
    /// Seconds since the epoch.
    pub started: u64,
    pub gpus: IdxSet,
}

impl Claim {
    pub fn all() -> Vec<Self> {
        top().children().iter().filter_map(|cgroup| Self::parse(cgroup.name())).collect()
    }

    pub fn parse(name: &str) -> Option<Self> {
        let [gpus, started, owner, run, job] = name.rsplitn(5, '+').collect::<Vec<_>>()[..] else {
            return None;
        };
        let gpus = gpus.split_terminator(',').map(|idx| idx.parse().ok().map(Idx));
        Some(Self {
            job: job.to_owned().try_into().ok()?,
            run: run.parse().ok()?,
            owner: Uid(owner.parse().ok()?),
            started: started.parse().ok()?,
            gpus: gpus.collect::<Option<_>>()?,
        })
    }

    fn name(&self) -> String {
        let Self { job, run, owner, started, gpus } = self;
        format!("{job}+{run}+{owner}+{started}+{}", comma_list(gpus))
    }

    pub fn cgroup(&self) -> Cgroup {
        top().child(self.name())
    }

    pub fn tasks(&self) -> Cgroup {
        self.cgroup().child(TASKS)
    }

    pub fn logins(&self) -> Cgroup {
        self.cgroup().child("logins")
    }

    pub fn running(&self) -> Cgroup {
        self.cgroup().child("running")
    }

    pub fn is_running(&self) -> bool {
        self.running().exists()
    }

    /// Only on v1, and only where the stock hook has made none.
    pub fn devices(&self) -> Cgroup {
        Cgroup::new("devices", self.cgroup().path)
    }

    pub fn supervisor(&self) -> Supervisor {
        Supervisor::Pbs(Run { logins: self.logins(), running: self.running().directory() })
    }
}

fn top() -> Cgroup {
    Cgroup::new(if Version::of_this_node() == Version::V2 { "" } else { "freezer" }, TOP)
}

/// The claim's own cgroup, given those of a process in it.
pub fn cgroup_of(cgroups: &[Cgroup]) -> Option<Cgroup> {
    let top = top();
    let own = cgroups.iter().find(|cgroup| cgroup.hierarchy == top.hierarchy)?;
    Some(top.child(own.path.strip_prefix(TOP).ok()?.iter().next()?))
}

pub fn is_in_a_task(cgroups: &[Cgroup]) -> bool {
    cgroup_of(cgroups).is_some_and(|claim| claim.child(TASKS).holds(cgroups))
}

pub fn running_jobs() -> Vec<RunningJob> {
    let inventory = cards::inventory();
    let describe = |claim: Claim| RunningJob {
        cgroup: claim.cgroup(),
        gpus: inventory.gpus_among(&claim.gpus),
        id: claim.job,
        owner: claim.owner,
    };
    Claim::all().into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Jobs run across upgrades, so every later release must read this name.
    #[test]
    fn the_first_form_of_a_name_is_read() {
        let claim = Claim::parse("12[3].server+2+1000+1798353090+4,5").unwrap();
        assert_eq!((claim.job.as_str(), claim.run, claim.owner), ("12[3].server", 2, Uid(1000)));
        assert_eq!((claim.started, comma_list(claim.gpus)), (1_798_353_090, "4,5".into()));
    }

    proptest! {
        #[test]
        fn no_id_changes_another_field(id in "1[+,0-9a-z.]{0,12}", run: u32, gpus in prop::collection::btree_set(0..9u32, 0..3)) {
            let gpus = gpus.into_iter().map(Idx).collect();
            let claim = Claim { job: id.try_into().unwrap(), run, owner: Uid(7), started: 9, gpus };
            prop_assert_eq!(Claim::parse(&claim.name()), Some(claim));
        }
    }
}
