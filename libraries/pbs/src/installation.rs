//! This machine's PBS, as /etc/pbs.conf describes it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuguard_core::{Error, JobId, Process, Result, Uid};
use gpuguard_host::{Presence, system};

/// Setup writes it. A hook is the whole cluster's, and does nothing on a node without this file.
pub const ENABLED: &str = "/etc/gpuguard/pbs-enabled";

pub struct Installation(BTreeMap<String, String>);

pub fn is_enabled() -> bool {
    Path::new(ENABLED).exists()
}

pub fn presence() -> Presence {
    match Installation::find() {
        _ if is_enabled() => Presence::SetUp,
        Ok(pbs) if pbs.mom_pid().is_ok() => Presence::Running,
        Ok(_) => Presence::Installed,
        Err(_) => Presence::Absent,
    }
}

impl Installation {
    pub fn find() -> Result<Self> {
        let file = std::env::var_os("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into());
        Ok(Self::parse(&system::read_text(file.as_ref())?))
    }

    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    pub fn command(&self, name: &str) -> Command {
        Command::new(self.path("PBS_EXEC", "/opt/pbs").join("bin").join(name))
    }

    pub fn server_hooks(&self) -> PathBuf {
        self.path("PBS_HOME", "/var/spool/pbs").join("server_priv/hooks")
    }

    /// The directory that only root and the node's daemon can read.
    pub fn mom_priv(&self) -> PathBuf {
        let key = if self.0.contains_key("PBS_MOM_HOME") { "PBS_MOM_HOME" } else { "PBS_HOME" };
        self.path(key, "/var/spool/pbs").join("mom_priv")
    }

    pub fn node_name(&self) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        short(self.0.get("PBS_MOM_NODE_NAME").unwrap_or(&host)).to_owned()
    }

    /// Any user can name a process pbs_mom, but only root can write the lock file.
    pub fn mom_pid(&self) -> Result<u32> {
        let lock = system::read_text(&self.mom_priv().join("mom.lock")).unwrap_or_default();
        let process = lock.trim().parse().ok().and_then(Process::with_pid);
        let mom = process.filter(|it| it.uid == Uid::ROOT && it.name == "pbs_mom");
        mom.map(|mom| mom.pid).ok_or(Error("no pbs_mom is running".into()))
    }

    /// The jobs that pbs_mom has a file for. It keeps one from just after a job's begin until its end.
    pub fn jobs(&self) -> Option<Vec<JobId>> {
        let files = std::fs::read_dir(self.mom_priv().join("jobs")).ok()?.flatten();
        let id = |name: String| name.strip_suffix(".JB")?.to_owned().try_into().ok();
        Some(files.filter_map(|file| id(file.file_name().into_string().ok()?)).collect())
    }

    fn path(&self, key: &str, usual: &str) -> PathBuf {
        self.0.get(key).map_or(usual, String::as_str).into()
    }
}

/// A host's name without its domain. An address stays whole.
pub fn short(host: &str) -> &str {
    match host.parse::<std::net::Ipv4Addr>() {
        Ok(_) => host,
        Err(_) => host.split('.').next().unwrap_or(host),
    }
}
