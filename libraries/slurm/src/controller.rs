//! Asking slurmctld about a job, for when the prolog cannot tell. No login ever comes here.
//!
//! `scontrol show job` prints the user's own text, such as the job's name, with its line breaks,
//! so any line after the first may be forged. But a user can only add lines, never remove the true
//! one. So every line that speaks of this node must agree, and the answer is their intersection.

use std::time::Duration;

use gpuguard_core::{Idx, IdxSet, Inventory, JobId, Result, UNLIMITED_MS, fail, now_ms};
use gpuguard_host::command;

use crate::hostlist;
use crate::installation::Installation;

const PATIENCE: Duration = Duration::from_secs(10);
/// Bounds the work that forged node lists can cause.
const MAX_NODE_NAMES: usize = 200_000;

/// The controller's description of one job. Its first line is certain to be that job's.
pub struct JobReport(String);

impl JobReport {
    pub fn fetch(id: &JobId) -> Result<Self> {
        Self::fetch_with(id, show_job)
    }

    pub fn fetch_with(id: &JobId, show: impl Fn(&str) -> Result<String>) -> Result<Self> {
        let header = format!("JobId={id} ");
        let mut text = show(id.as_str())?;
        // The id of an array or of a heterogeneous job shows all its members. Ask again for the one.
        if text.lines().filter(|line| line.starts_with("JobId=")).count() > 1 {
            let own_header = text.lines().find(|line| line.starts_with(&header));
            if let Some(member) = own_header.and_then(member_name) {
                text = show(&member)?;
            }
        }
        if !text.starts_with(&header) {
            fail!("the controller did not describe job {id}");
        }
        Ok(Self(text))
    }

    /// The job's name, up to its first line break.
    pub fn name(&self) -> Option<&str> {
        Some(self.0.lines().next()?.split_once(" JobName=")?.1)
    }

    pub fn member(&self) -> Option<String> {
        member_name(self.0.lines().next()?)
    }

    pub fn gpus_on(&self, node: &str, inventory: &Inventory) -> Result<Verdict> {
        let lines = || self.0.lines().map(str::trim_start);
        // A job in any other state has no true line for this node, only whatever was forged.
        let holds_nodes =
            |state: &str| ["RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED"].contains(&state);
        if !lines()
            .filter(|line| line.starts_with("JobState="))
            .all(|line| value(line, "JobState=").is_some_and(holds_nodes))
        {
            fail!("the controller says that the job is not running");
        }
        let mut claims = Vec::new();
        let mut names_seen = 0;
        for line in lines().filter(|line| line.starts_with("Nodes=")) {
            let nodes = hostlist::expand(value(line, "Nodes=").unwrap_or_default())?;
            names_seen += nodes.len();
            if names_seen > MAX_NODE_NAMES {
                fail!("the job's description names over {MAX_NODE_NAMES} nodes");
            }
            if nodes.iter().any(|name| name == node) {
                claims.push(gpus_in(value(line, "GRES=").unwrap_or_default(), inventory)?);
            }
        }
        match claims.iter().cloned().reduce(|agreed, claim| &agreed & &claim) {
            Some(gpus) => Ok(Verdict { disputed: claims.iter().any(|claim| *claim != gpus), gpus }),
            None => fail!("the controller does not list node {node} for the job"),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub gpus: IdxSet,
    /// The lines disagreed, so the job may hold more.
    pub disputed: bool,
}

/// When the job's time limit ends it, as the controller has it now.
pub fn end_of(id: &JobId, patience: Duration) -> Result<u64> {
    let mut squeue = Installation::of_this_process()?.command("squeue");
    squeue.env("SLURM_TIME_FORMAT", "%s");
    squeue.args(["--noheader", "--all", "--Format=JobID:|,EndTime:|", "--jobs", id.as_str()]);
    let (answer, start) = (command::output(squeue, patience)?, format!("{id}|"));
    match answer.lines().find_map(|line| line.strip_prefix(&start)?.strip_suffix('|')) {
        // A job with no limit has a word there.
        Some(end) => Ok(epoch_ms(end).unwrap_or(now_ms() + UNLIMITED_MS)),
        None => fail!("the controller did not describe job {id}"),
    }
}

pub(crate) fn epoch_ms(seconds: &str) -> Option<u64> {
    seconds.parse::<u64>().ok().filter(|&seconds| seconds > 0)?.checked_mul(1000)
}

fn show_job(name: &str) -> Result<String> {
    let mut scontrol = Installation::of_this_process()?.command("scontrol");
    scontrol.args(["--details", "show", "job", name]);
    command::output(scontrol, PATIENCE)
}

/// `ARRAY_TASK` or `HET+OFFSET`, from the part of a header that comes before the user's text.
fn member_name(header: &str) -> Option<String> {
    let ids = header.split(" JobName=").next()?;
    let number = |key: &str| value(ids, key)?.parse::<u32>().ok();
    let joined = |job: &str, separator: char, member: &str| {
        Some(format!("{}{separator}{}", number(job)?, number(member)?))
    };
    joined("ArrayJobId=", '_', "ArrayTaskId=").or_else(|| joined("HetJobId=", '+', "HetJobOffset="))
}

fn value<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key))
}

/// Reads `gpu:a100:2(IDX:0,3),gpu_mem(CNT:5),shard:2(0/4,2/4)`.
fn gpus_in(resources: &str, inventory: &Inventory) -> Result<IdxSet> {
    let mut gpus = IdxSet::new();
    for (label, detail) in resources.split_terminator(')').filter_map(|item| item.split_once('(')) {
        // Resources with no brackets of their own may stand before this one.
        let name =
            label.rsplit(',').next().and_then(|label| label.split(':').next()).unwrap_or_default();
        let indices = || match detail.strip_prefix("IDX:") {
            Some(ranges) => hostlist::idx_set(ranges),
            None if detail.starts_with("CNT:") => Ok(IdxSet::new()),
            // Held and total shares, for each index in turn.
            None => Ok(detail
                .split(',')
                .zip(0..)
                .filter(|(held, _)| !held.starts_with("0/"))
                .map(|(_, idx)| Idx(idx))
                .collect()),
        };
        if name == "gpu" {
            gpus.extend(indices()?);
        } else if let Some(behind) = inventory.shares.get(name) {
            gpus.extend(indices()?.iter().filter_map(|share| *behind.get(share.0 as usize)?));
        }
    }
    Ok(gpus)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text(name: &str, state: &str, gres: &str, comment: &str) -> String {
        format!(
            "JobId=7 JobName={name}\n   UserId=alice(1000)\n   JobState={state} Reason=None\n   \
             NumNodes=3\n     Nodes=gpu02 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:7)\n     \
             Nodes=gpu[01,03] CPU_IDs=0 Mem=1 GRES={gres}\n   Comment={comment}\n\n"
        )
    }

    fn gpus(text: &str) -> Result<Vec<u32>> {
        let inventory = Inventory {
            shares: [("shard".into(), vec![Some(Idx(4)), Some(Idx(6))])].into(),
            ..Default::default()
        };
        let verdict = JobReport::fetch_with(&7.into(), |_| Ok(text.to_owned()))?
            .gpus_on("gpu01", &inventory)?;
        Ok(verdict.gpus.iter().map(|idx| idx.0).collect())
    }

    #[test]
    fn each_form_of_resource_is_read() {
        let read = |gres| gpus(&text("x", "RUNNING", gres, "")).unwrap();
        assert_eq!(
            read("gpu:a:2(IDX:0,3),gpu_mem(CNT:5),bw:3,gpu:b:2(IDX:4-5),nic:1(IDX:1)"),
            [0, 3, 4, 5]
        );
        assert_eq!(read("shard:2(0/4,2/4)"), [6]);
        assert_eq!(read("shard:2(IDX:0)"), [4]);
        assert_eq!(read(""), [0u32; 0]);
    }

    #[test]
    fn a_job_that_is_not_running_has_no_gpus_whatever_its_name_says() {
        assert!(gpus(&text("x\n   JobState=RUNNING", "PENDING", "gpu:1(IDX:0)", "")).is_err());
    }

    #[test]
    fn an_array_is_asked_about_again_by_task() {
        let task = |id, task, idx| {
            format!(
                "JobId={id} ArrayJobId=7 ArrayTaskId={task} JobName=x\n Nodes=gpu01 GRES=gpu:1(IDX:{idx})\n\n"
            )
        };
        let show = |name: &str| {
            Ok(if name == "7_2" { task(7, 2, 5) } else { task(8, 1, 4) + &task(7, 2, 5) })
        };
        let verdict =
            JobReport::fetch_with(&7.into(), show).unwrap().gpus_on("gpu01", &Inventory::default());
        assert_eq!(verdict, Ok(Verdict { gpus: [Idx(5)].into(), disputed: false }));
    }

    fn forgery() -> impl Strategy<Value = String> {
        let line = "( *Nodes=gpu0[1-3] CPU_IDs=0 GRES=gpu:8\\(IDX:[0-3]-[4-7]\\)|JobId=[78] JobName=y|JobState=RUNNING|[ -~]{0,20})";
        prop::collection::vec(line, 0..5).prop_map(|lines| lines.join("\n"))
    }

    proptest! {
        #[test]
        fn no_text_of_the_users_adds_a_gpu(name in forgery(), comment in forgery()) {
            let granted = gpus(&text(&name, "RUNNING", "gpu:2(IDX:2,5)", &comment)).unwrap_or_default();
            prop_assert!(granted.iter().all(|idx| [2, 5].contains(idx)), "{:?}", granted);
        }
    }
}
