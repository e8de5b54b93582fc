//! Which of a job's variables a shell gets, and which stay the caller's.

use gpuguard_core::Dialect;
use gpuguard_login::environment::Environment;

/// A launcher sets these for one task. With them, a new program would wait for that task's peers.
const OF_A_TASK: &str = "RANK LOCAL_RANK GROUP_RANK NODE_RANK ROLE_* WORLD_SIZE LOCAL_WORLD_SIZE \
    GROUP_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_* PMI_* PMIX_* OMPI_COMM_WORLD_* MPI_LOCAL*";
/// These describe the terminal and the connection. A job has those of the day it was submitted.
const OF_A_SESSION: &str = "TERM TERM_PROGRAM* COLORTERM COLUMNS LINES DISPLAY XAUTHORITY SSH_* \
    TMUX TMUX_PANE STY WINDOW VSCODE_* XDG_RUNTIME_DIR XDG_SESSION_* DBUS_SESSION_BUS_ADDRESS \
    KRB5CCNAME PWD OLDPWD SHLVL _";

pub fn merged(
    mut jobs: Environment,
    own: &Environment,
    ours: &[(&'static str, String)],
    dialect: &Dialect,
) -> Environment {
    jobs.describe(ours, dialect);
    jobs.0.retain(|(name, _)| !is_among(name, OF_A_TASK) && !is_among(name, OF_A_SESSION));
    jobs.0.extend(own.0.iter().filter(|(name, _)| is_among(name, OF_A_SESSION)).cloned());
    // The lines that conda adds to a shell's start-up file would otherwise switch to its base.
    if jobs.get("CONDA_PREFIX").is_some() && jobs.get("CONDA_AUTO_ACTIVATE").is_none() {
        jobs.set("CONDA_AUTO_ACTIVATE_BASE", "false");
    }
    jobs
}

fn is_among(name: &std::ffi::OsStr, patterns: &str) -> bool {
    patterns.split(' ').any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => name.as_encoded_bytes().starts_with(start.as_bytes()),
        None => name == pattern,
    })
}

#[cfg(test)]
mod tests {
    use gpuguard_core::fixtures::DIALECT;

    use super::*;

    #[test]
    fn each_variable_comes_from_the_job_the_session_or_us() {
        let parsed = |words: &str| Environment::parse(words.replace(' ', "\0").as_bytes());
        let jobs = parsed(
            "BATCH_JOB=7 BATCH_NTASKS=4 RANK=3 PMIX_RANK=3 RANKING=a PATH=/env CONDA_PREFIX=/env \
             CUDA_VISIBLE_DEVICES=5 SSH_AUTH_SOCK=/old TMUX=/old",
        );
        let own = parsed("PATH=/bin ONLY_MINE=1 SSH_AUTH_SOCK=/new TERM=xterm");
        let ours = [("BATCH_JOB", "7".into()), ("CUDA_VISIBLE_DEVICES", "0".into())];
        let mut got = merged(jobs, &own, &ours, &DIALECT);
        got.0.sort();
        let expected = "BATCH_JOB=7 RANKING=a PATH=/env CONDA_PREFIX=/env CUDA_VISIBLE_DEVICES=0 \
            SSH_AUTH_SOCK=/new TERM=xterm CONDA_AUTO_ACTIVATE_BASE=false";
        assert_eq!(got, parsed(expected));
    }
}
