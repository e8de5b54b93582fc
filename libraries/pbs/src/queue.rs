//! What the server says of jobs and of this node. No login is let in on its word, and no card given.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuguard_core::{Error, JobId, Phase, QueuedJob, Result, Uid};
use gpuguard_host::{command, system};

use crate::event::seconds;
use crate::installation::Installation;

/// A server may keep weeks of finished jobs, and only the latest can have been meant.
const MAX_FINISHED: usize = 20;

/// A job's id and its attributes.
type Described<'a> = (&'a str, BTreeMap<&'a str, &'a str>);

pub fn jobs_of(user: Uid, patience: Duration) -> Result<Vec<QueuedJob>> {
    let name = system::name_of(user);
    let list = || {
        let live = ask("qselect", &["-u", &name], patience)?;
        // It fails where the server keeps no history.
        let finished = ask("qselect", &["-H", "-u", &name], patience);
        let mut ids: Vec<&str> = live.lines().collect();
        ids.extend(finished.iter().flat_map(|ids| ids.lines().rev().take(MAX_FINISHED)));
        if ids.is_empty() {
            return Ok(String::new());
        }
        let options = if finished.is_ok() { "-fwtx" } else { "-fwt" };
        ask("qstat", &[&[options], &ids[..]].concat(), patience)
    };
    // qstat fails if a job has gone in between.
    Ok(parse(&list().or_else(|_: Error| list())?))
}

pub fn jobs_by_id(ids: &[&JobId], patience: Duration) -> Result<Vec<QueuedJob>> {
    let words: Vec<&str> = ["-fw"].into_iter().chain(ids.iter().map(|id| id.as_str())).collect();
    Ok(parse(&ask("qstat", &words, patience)?))
}

/// In seconds, as the server has it now, and `None` for a job with no limit.
pub fn walltime_of(job: &JobId, patience: Duration) -> Result<Option<u64>> {
    let text = ask("qstat", &["-fw", job.as_str()], patience)?;
    Ok(described(&text).next().and_then(|(_, job)| seconds(job.get("Resource_List.walltime")?)))
}

/// How many GPUs the server may promise on this node.
pub fn gpus_offered(node: &str, patience: Duration) -> Result<usize> {
    let text = ask("pbsnodes", &[node], patience)?;
    let count = |line: &str| line.trim().strip_prefix("resources_available.ngpus = ")?.parse().ok();
    Ok(text.lines().find_map(count).unwrap_or(0))
}

fn ask(program: &str, arguments: &[&str], patience: Duration) -> Result<String> {
    let mut program = Installation::find()?.command(program);
    program.args(arguments);
    command::output(program, patience)
}

/// Reads `qstat -f -w`. An array as a whole is left out, since each of its members is there.
pub fn parse(text: &str) -> Vec<QueuedJob> {
    described(text).filter(|(id, _)| !id.contains("[]")).map(queued).collect()
}

/// Of two attributes with one name the first counts, since the user's own text comes late.
fn described(text: &str) -> impl Iterator<Item = Described<'_>> {
    text.strip_prefix("Job Id: ")
        .into_iter()
        .flat_map(|text| text.split("\n\nJob Id: "))
        .filter_map(|job| {
            let pairs =
                job.lines().rev().filter_map(|line| line.strip_prefix("    ")?.split_once(" = "));
            Some((job.lines().next()?, pairs.collect()))
        })
}

fn queued((id, attributes): Described<'_>) -> QueuedJob {
    let get = |name: &str| attributes.get(name).copied().unwrap_or_default();
    let waiting = |state: &str| match get("comment").trim_start_matches("Not Running: ") {
        "" => Phase::Waiting(state.into()),
        why => Phase::Waiting(format!("{state} ({why})")),
    };
    let phase = match get("job_state") {
        "R" if get("substate") == "41" => Phase::Starting,
        "R" => Phase::Running,
        "E" => Phase::Ended("exiting".into()),
        "F" | "X" | "M" => Phase::Ended("finished".into()),
        "S" | "U" => Phase::Waiting("suspended".into()),
        "H" => {
            let refusal =
                get("Variable_List").split(',').find_map(|it| it.strip_prefix("GPUGUARD_REFUSAL="));
            refusal.map_or_else(|| waiting("held"), |why| Phase::Waiting(format!("held ({why})")))
        }
        _ => waiting("queued"),
    };
    let hosts = get("exec_host").split_terminator('+').filter_map(|chunk| chunk.split('/').next());
    let nodes: Vec<String> = hosts.map(str::to_owned).collect();
    let used = seconds(get("resources_used.walltime")).unwrap_or(0);
    let left = seconds(get("Resource_List.walltime")).map(|limit| limit.saturating_sub(used));
    let clock = |left: u64| format!("{}:{:02}:{:02}", left / 3600, left / 60 % 60, left % 60);
    QueuedJob {
        id: id.into(),
        member: None,
        name: get("Job_Name").into(),
        phase,
        is_later_part: false,
        first_node: nodes.first().cloned(),
        nodes,
        time_left: left.map_or("UNLIMITED".into(), clock),
        gpus_asked: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_job_has_its_phase_nodes_and_time() {
        let text = "Job Id: 1[].s\n    job_state = B\n\nJob Id: 1[3].s\n    Job_Name = sweep\n    \
            resources_used.walltime = 00:00:30\n    job_state = R\n    exec_host = n2/0*2+n1/0\n    \
            Resource_List.walltime = 01:00:00\n    Variable_List = A=\n    job_state = F\n\n\
            Job Id: 2.s\n    job_state = Q\n    comment = Not Running: Insufficient amount of resource: ngpus\n\n";
        let [member, waiting] = &parse(text)[..] else { panic!("{:?}", parse(text)) };
        assert_eq!(member.whereabouts(), "job 1[3].s (sweep) is running on n2");
        assert_eq!((&*member.time_left, member.nodes.len()), ("0:59:30", 2));
        assert_eq!(
            waiting.phase,
            Phase::Waiting("queued (Insufficient amount of resource: ngpus)".into())
        );
    }
}
