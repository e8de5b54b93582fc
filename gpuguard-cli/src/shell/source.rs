//! The process of a job whose environment and directory are the job's.
//!
//! The kernel shows only the environment that a process started with. What a script has loaded or
//! activated since is therefore not in its own, but in that of the program which it is running.

use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{JobRecord, Process};
use gpuguard_login::environment::Environment;

const SHELLS: [&str; 9] = ["bash", "sh", "dash", "zsh", "tcsh", "csh", "ksh", "ksh93", "fish"];

pub struct Source {
    pub environment: Environment,
    pub directory: Option<PathBuf>,
}

impl Source {
    pub fn of(job: &JobRecord) -> Option<Self> {
        let is_its_task = |process: &Process| {
            let (dialect, cgroups) = (SCHEDULER.dialect, process.cgroups());
            process.pid != std::process::id()
                && (dialect.is_in_a_task)(&cgroups)
                && dialect.job_of(&cgroups, std::slice::from_ref(job)).is_some()
        };
        let mut tasks: Vec<Process> = Process::of_user(job.owner).filter(is_its_task).collect();
        tasks.sort_by_cached_key(|task| (task.started_at().unwrap_or(u64::MAX), task.pid));
        line_of_descent(&tasks, is_shell).into_iter().rev().find_map(Self::read)
    }

    /// A program that sets its own title overwrites its environment, and then has no job's id.
    fn read(process: &Process) -> Option<Self> {
        let block = std::fs::read(format!("/proc/{}/environ", process.pid)).ok()?;
        let environment = Environment::parse(&block);
        environment.get(SCHEDULER.dialect.job_variable)?;
        let directory = std::fs::read_link(format!("/proc/{}/cwd", process.pid)).ok();
        Some(Self { environment, directory })
    }
}

/// The first of `tasks`, which are in order of age, and after each shell its newest child.
fn line_of_descent(tasks: &[Process], is_shell: impl Fn(&Process) -> bool) -> Vec<&Process> {
    let next = |parent: &&Process| {
        is_shell(parent).then(|| tasks.iter().rfind(|task| task.parent == parent.pid))?
    };
    std::iter::successors(tasks.first(), next).take(tasks.len()).collect()
}

fn is_shell(process: &Process) -> bool {
    process.program().is_some_and(|path| SHELLS.iter().any(|shell| path.ends_with(shell)))
}

#[cfg(test)]
mod tests {
    use gpuguard_core::Uid;

    use super::*;

    #[test]
    fn the_program_that_the_script_is_running_comes_last() {
        let tasks =
            [(1, 0, "sh"), (2, 1, "monitor"), (3, 1, "sh"), (4, 3, "python"), (5, 4, "worker")]
                .map(|(pid, parent, name)| Process { pid, parent, uid: Uid(1), name: name.into() });
        let line = line_of_descent(&tasks, |task| task.name == "sh");
        assert_eq!(line.iter().map(|task| task.pid).collect::<Vec<_>>(), [1, 3, 4]);
    }
}
