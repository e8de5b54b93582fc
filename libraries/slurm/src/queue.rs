//! What squeue says of jobs, and the steps that the commands start. No login is let in on its word.

use std::process::Command;
use std::time::Duration;

use gpuguard_core::{Error, JobId, JobRecord, Phase, QueuedJob, Result, Uid, comma_list};
use gpuguard_host::command;

use crate::extern_step::{node_and_job, socket_of};
use crate::hostlist;
use crate::installation::Installation;

/// The name is last, since it may hold anything.
const FIELDS: &str = "JobID:|,JobArrayID:|,State:|,Reason:|,BatchHost:|,NodeList:|,TimeLeft:|,\
    tres-per-node:|,tres-per-job:|,tres-per-task:|,tres-per-socket:|,Name:|";
const PATIENCE: Duration = Duration::from_secs(20);
const ENDED: &str = "completing completed cancelled failed timeout preempted node_fail \
    out_of_memory boot_fail deadline revoked stage_out";

pub fn jobs_of(user: Uid, patience: Duration) -> Result<Vec<QueuedJob>> {
    fetch(["--states=all", &format!("--user={user}")], patience)
}

pub fn jobs_by_id(ids: &[&JobId], patience: Duration) -> Result<Vec<QueuedJob>> {
    fetch(["--jobs", &comma_list(ids)], patience)
}

fn fetch(filter: [&str; 2], patience: Duration) -> Result<Vec<QueuedJob>> {
    let mut squeue = without_defaults("squeue");
    squeue.args(["--noheader", "--all", "--array", "--Format", FIELDS]).args(filter);
    Ok(command::output(squeue, patience)?.lines().filter_map(parse).collect())
}

/// A name's further lines are no job.
pub fn parse(line: &str) -> Option<QueuedJob> {
    let fields: [&str; 12] = line.splitn(12, '|').collect::<Vec<_>>().try_into().ok()?;
    let [id, member, state, reason, batch_host, nodes, time_left, requests @ .., name] = fields;
    id.parse::<u32>().ok()?;
    let nodes = if nodes.is_empty() { Vec::new() } else { hostlist::expand(nodes).ok()? };
    let phase = match (state.to_lowercase(), reason) {
        (state, "Prolog") if state == "running" => Phase::Starting,
        (state, _) if state == "running" => Phase::Running,
        (state, _) if ENDED.split(' ').any(|ended| ended == state) => Phase::Ended(state),
        (state, "None") => Phase::Waiting(state),
        (state, _) => Phase::Waiting(format!("{state} ({reason})")),
    };
    Some(QueuedJob {
        id: id.into(),
        member: (member != id).then(|| member.into()),
        name: name.strip_suffix('|').unwrap_or(name).into(),
        phase,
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
    let mut srun = one_task_in(job, node);
    srun.args(["--job-name=gpuguard-connect", "/bin/true"]);
    srun.env(crate::variables::ANNOUNCED_PORT, port.to_string());
    command::output(srun, PATIENCE).map(drop)
}

pub fn step_into(job: &JobRecord, has_terminal: bool) -> Result<Command> {
    let unnamed = Error(format!("the record of job {} does not name this node", job.id));
    let mut srun =
        one_task_in(job.id.as_str(), &socket_of(job).and_then(node_and_job).ok_or(unnamed)?.0);
    srun.args(["--job-name=gpuguard-shell", "--whole"]).args(has_terminal.then_some("--pty"));
    Ok(srun)
}

fn one_task_in(job: &str, node: &str) -> Command {
    let mut srun = without_defaults("srun");
    srun.args([format!("--jobid={job}"), format!("--nodelist={node}")]);
    srun.args("--overlap --nodes=1 --ntasks=1 --mpi=none --chdir=/ --export=ALL".split(' '));
    srun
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
            let count = words.next_back().and_then(|count| count.parse::<u16>().ok());
            Some(count.map_or(1, usize::from))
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

    #[test]
    fn each_state_has_its_phase() {
        let waiting = |state: &str| Phase::Waiting(state.into());
        for (state, phase) in [
            ("RUNNING|None", Phase::Running),
            ("RUNNING|Prolog", Phase::Starting),
            ("PENDING|Resources", waiting("pending (Resources)")),
            ("SUSPENDED|None", waiting("suspended")),
            ("TIMEOUT|TimeLimit", Phase::Ended("timeout".into())),
            ("OUT_OF_MEMORY|None", Phase::Ended("out_of_memory".into())),
        ] {
            assert_eq!(parse(&format!("8|8|{state}|n1|n1|5:00|||||x|")).unwrap().phase, phase);
        }
    }

    proptest! {
        #[test]
        fn a_name_changes_no_other_field(name in "[ -~]{0,30}") {
            let job = parse(&format!("8|7_1|RUNNING|None|n2|n[1-2]|5:00|||||{name}|")).unwrap();
            prop_assert_eq!((Some(&*job.name), job.member.as_deref(), job.first_node.as_deref()), (Some(&*name), Some("7_1"), Some("n2")));
        }
    }
}
