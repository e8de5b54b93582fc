//! What squeue says of jobs, for the commands that people run. No login ever comes here.

use std::process::Command;
use std::time::Duration;

use gpuguard_core::error::{Error, Result};
use gpuguard_core::ids::{JobId, Uid, comma_list};
use gpuguard_host::command;
use gpuguard_host::scheduler::QueuedJob;

use crate::hostlist;
use crate::installation::Installation;

/// The name is last, since it may hold anything.
const FIELDS: &str = "JobID:|,JobArrayID:|,State:|,Reason:|,BatchHost:|,NodeList:|,TimeLeft:|,\
    tres-per-node:|,tres-per-job:|,tres-per-task:|,tres-per-socket:|,Name:|";
const PATIENCE: Duration = Duration::from_secs(20);

pub fn jobs_of(user: Uid) -> Result<Vec<QueuedJob>> {
    let mut jobs = fetch(["--user", &user.to_string()], PATIENCE)?;
    jobs.retain(|job| {
        job.not_running.as_ref().is_none_or(|state| !state.starts_with("completing"))
    });
    Ok(jobs)
}

pub fn jobs_by_id(ids: &[&JobId], patience: Duration) -> Result<Vec<QueuedJob>> {
    fetch(["--jobs", &comma_list(ids)], patience)
}

fn fetch(filter: [&str; 2], patience: Duration) -> Result<Vec<QueuedJob>> {
    let mut squeue = without_defaults("squeue");
    squeue.args(["--noheader", "--all", "--array", "--Format", FIELDS]).args(filter);
    Ok(command::output(squeue, patience)?.lines().filter_map(parse).collect())
}

/// A name's further lines are no job. A job that is still starting counts as running.
pub fn parse(line: &str) -> Option<QueuedJob> {
    let fields: [&str; 12] = line.splitn(12, '|').collect::<Vec<_>>().try_into().ok()?;
    let [id, member, state, reason, batch_host, nodes, time_left, requests @ .., name] = fields;
    id.parse::<u32>().ok()?;
    let nodes = if nodes.is_empty() { Vec::new() } else { hostlist::expand(nodes).ok()? };
    let reason = if reason == "None" { String::new() } else { format!(" ({reason})") };
    Some(QueuedJob {
        id: id.into(),
        member: (member != id).then(|| member.into()),
        name: name.strip_suffix('|').unwrap_or(name).into(),
        not_running: (state != "RUNNING").then(|| state.to_lowercase() + &reason),
        is_later_part: member.contains('+') && !member.ends_with("+0"),
        first_node: nodes.iter().find(|node| *node == batch_host).or(nodes.first()).cloned(),
        nodes,
        time_left: time_left.into(),
        gpus_asked: gpus_asked(requests),
    })
}

pub fn address_of(node: &str) -> Result<String> {
    let mut sinfo = without_defaults("sinfo");
    sinfo.args(["--noheader", "--all", "--Node", "--format=%o"]).arg(format!("--nodes={node}"));
    let address = command::output(sinfo, PATIENCE)?.lines().next_back().map(str::to_owned);
    address.ok_or_else(|| Error(format!("sinfo does not know node {node}")))
}

/// Tells `node`, through an empty step, that the connection from `port` is meant for `job`.
pub fn announce(job: &str, node: &str, port: u16) -> Result<()> {
    let mut srun = without_defaults("srun");
    srun.args([format!("--jobid={job}"), format!("--nodelist={node}")]);
    srun.args("--overlap --nodes=1 --ntasks=1 --mpi=none --chdir=/ --export=ALL".split(' '));
    srun.args(["--job-name=gpuguard-connect", "/bin/true"]);
    srun.env(crate::variables::ANNOUNCED_PORT, port.to_string());
    command::output(srun, PATIENCE).map(drop)
}

/// People keep filters and formats in variables, and may be inside some other job.
fn without_defaults(program: &str) -> Command {
    let mut command = Command::new(program);
    if let Ok(Some(installation)) = Installation::recorded() {
        installation.fill_in(&mut command);
    }
    let is_default = |name: &str| {
        ["SQUEUE_", "SINFO_", "SRUN_"].iter().any(|prefix| name.starts_with(prefix))
            || crate::variables::describes_a_job(name)
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_default)) {
        command.env_remove(name);
    }
    command
}

/// The requests are per node, job, task and socket, each like `gres/gpu:a100:2,gres/nic`.
fn gpus_asked([node, job, task, socket]: [&str; 4]) -> Option<usize> {
    let count = |request: &str, resource: &str| -> usize {
        let of_item = |item: &str| {
            let mut words = item.strip_prefix("gres")?.get(1..)?.split([':', '=']);
            words.next().filter(|&name| name == resource)?;
            Some(
                words
                    .next_back()
                    .and_then(|count| count.parse::<u16>().ok())
                    .map_or(1, usize::from),
            )
        };
        request.split(',').filter_map(of_item).sum()
    };
    let is_open_ended =
        count(task, "gpu") + count(socket, "gpu") + count(node, "shard") + count(node, "mps") > 0;
    let asked = [node, job].into_iter().map(|request| count(request, "gpu")).find(|&gpus| gpus > 0);
    asked.or((!is_open_ended).then_some(0))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_releases_way_of_writing_a_request_is_counted() {
        assert_eq!(gpus_asked(["gres:gpu:2", "N/A", "N/A", "N/A"]), Some(2));
        assert_eq!(
            gpus_asked(["gres/gpu:a100,gres/gpu_mem:9,gres/gpu:h100=2", "", "", ""]),
            Some(3)
        );
        assert_eq!(gpus_asked(["N/A", "gres/gpu:4", "N/A", "N/A"]), Some(4));
        assert_eq!(gpus_asked(["N/A"; 4]), Some(0));
        assert_eq!(gpus_asked(["N/A", "N/A", "cpu=2,gres/gpu=1", "N/A"]), None);
    }

    proptest! {
        #[test]
        fn a_name_changes_no_other_field(name in "[ -~]{0,30}") {
            let job = parse(&format!("8|7_1|RUNNING|None|n2|n[1-2]|5:00|||||{name}|")).unwrap();
            prop_assert_eq!((Some(&*job.name), job.member.as_deref(), job.first_node.as_deref()), (Some(&*name), Some("7_1"), Some("n2")));
        }
    }
}
