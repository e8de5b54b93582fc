//! Servers that outlive a login, and go on serving from the job that they were started in.

use std::collections::BTreeSet;

use gpuguard_core::{Dialect, JobId, JobRecord, Process, Uid};

/// One clause for each of `owner`'s servers that lives in another job than `current`. A kind of
/// which `current` has its own is left out: that user keeps one for each job.
pub fn elsewhere(
    owner: Uid,
    jobs: &[JobRecord],
    current: Option<&JobId>,
    dialect: &Dialect,
) -> Vec<String> {
    let locate = |process: Process| {
        let kind = kind_of(&process)?;
        Some((kind, &dialect.job_of(&process.cgroups(), jobs)?.id))
    };
    let servers: BTreeSet<(&str, &JobId)> = Process::of_user(owner).filter_map(locate).collect();
    servers
        .iter()
        .filter(|&&(kind, _)| current.is_none_or(|current| !servers.contains(&(kind, current))))
        .map(|(kind, job)| format!("your {kind} server is in job {job} and serves from there"))
        .collect()
}

/// The command line is left unread, since reading it waits on the process's memory.
fn kind_of(process: &Process) -> Option<&'static str> {
    let is_editors = |part: &std::ffi::OsStr| {
        part.to_str().is_some_and(|part| part.starts_with(".vscode-server"))
    };
    match process.name.as_str() {
        "tmux: server" => Some("tmux"),
        _ => process.program()?.iter().any(is_editors).then_some("VS Code"),
    }
}
