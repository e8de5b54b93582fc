//! Adoption under PBS, where no daemon helps. A login enters the cgroups that gpuguard's hook made.

use std::io::{Error, Result};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::adopter::Adopter;
use crate::cgroup::Cgroup;

/// One run of a job. A rerun has other cgroups.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub logins: Cgroup,
    /// A directory of root's, which the hook removes before it kills the job's processes.
    pub running: PathBuf,
}

impl Run {
    pub fn connect(&self) -> Result<Self> {
        self.running.metadata().map(|_| self.clone())
    }
}

impl Adopter for Run {
    fn is_running(&mut self) -> Result<bool> {
        self.running.try_exists()
    }

    fn adopt(&mut self, pid: u32) -> Result<()> {
        self.connect()?.logins.add_process(pid).map_err(Error::other)
    }

    fn x11(&mut self) -> Result<Option<(i32, Option<String>)>> {
        Ok(None)
    }

    fn namespaces(&mut self) -> Result<Vec<(i32, OwnedFd)>> {
        Ok(Vec::new())
    }
}
