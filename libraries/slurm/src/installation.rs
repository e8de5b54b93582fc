//! Where this machine's Slurm commands are, and what they need in order to find the cluster.
//!
//! Root records that once. A login then runs no program that PATH, or any process, has named.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuguard_core::store::files;
use gpuguard_core::store::files::Readers;
use gpuguard_core::{Context, Result};
use gpuguard_host::Presence;
use gpuguard_host::installed::STATE;
use gpuguard_root::root_owned::{ROOT, RootOwned, Rules};
use serde::{Deserialize, Serialize};

const FILE: &str = "slurm.json";
const CONFIGURATION: &str = "SLURM_CONF";
const VARIABLES: [&str; 4] =
    [CONFIGURATION, "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", "LD_LIBRARY_PATH"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Installation {
    commands: PathBuf,
    environment: BTreeMap<String, String>,
}

pub fn presence() -> Presence {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_commands =
        || std::env::split_paths(&path).any(|directory| directory.join("squeue").exists());
    // systemd keeps this link while the unit is active.
    match std::fs::symlink_metadata("/run/systemd/units/invocation:slurmd.service") {
        Ok(_) => Presence::Running,
        Err(_) if Path::new(STATE).join(FILE).exists() || has_commands() => Presence::Installed,
        Err(_) => Presence::Absent,
    }
}

impl Installation {
    /// That of `program`, one of Slurm's in `bin` or `sbin`, whose environment `variable` reads.
    pub fn of(program: &Path, variable: impl Fn(&str) -> Option<String>) -> Self {
        let pair = |name: &&str| Some(((*name).to_owned(), variable(name)?));
        Self {
            commands: program.ancestors().nth(2).unwrap_or(Path::new("/usr")).join("bin"),
            environment: VARIABLES.iter().filter_map(pair).collect(),
        }
    }

    /// For the plugin, inside slurmd or slurmstepd.
    pub fn of_this_process() -> Result<Self> {
        let daemon = std::env::current_exe().cannot("find Slurm's programs")?;
        Ok(Self::of(&daemon, |name| std::env::var(name).ok()))
    }

    pub fn recorded() -> Result<Option<Self>> {
        RootOwned::open(STATE.as_ref(), Rules { owner: ROOT, follows_links: true })?
            .map_or(Ok(None), |state| files::read(&state, FILE))
    }

    pub fn record(&self) -> Result<()> {
        match Self::recorded() {
            Ok(Some(recorded)) if recorded == *self => Ok(()),
            _ => files::replace(STATE.as_ref(), FILE, self, Readers::Everyone),
        }
    }

    pub fn configuration(&self) -> Option<&Path> {
        self.environment.get(CONFIGURATION).map(Path::new)
    }

    /// The command `name`, which takes nothing from this process's environment.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.commands.join(name));
        command.env_clear().envs(&self.environment);
        command
    }

    /// For a command that a user runs, whose own PATH and variables come first.
    pub fn fill_in(&self, command: &mut Command) {
        let mut path = std::env::var_os("PATH").unwrap_or("/usr/bin".into());
        path.extend([":".as_ref(), self.commands.as_os_str()]);
        command.env("PATH", path);
        let is_usable = self.configuration().is_none_or(|file| std::fs::File::open(file).is_ok());
        let unset = self.environment.iter().filter(|(name, _)| std::env::var_os(name).is_none());
        command.envs(unset.filter(|_| is_usable));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let text = r#"{"format":1,"commands":"/opt/slurm/bin","environment":{"SLURM_CONF":"/c"}}"#;
        let variable = |name: &str| (name == CONFIGURATION).then(|| "/c".into());
        assert_eq!(
            files::decode(text.as_bytes()),
            Ok(Installation::of("/opt/slurm/sbin/slurmd".as_ref(), variable))
        );
    }
}
