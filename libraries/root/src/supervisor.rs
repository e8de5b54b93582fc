//! A job's supervisor is the scheduler's process that adopts logins, and ends them with the job.

use std::io::Result;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A case for each scheduler. A record tells them apart by their fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Supervisor {
    Slurm(crate::slurm::Address),
}

pub trait Adopter {
    fn is_running(&mut self) -> Result<bool>;
    /// Success does not prove that the process has moved.
    fn adopt(&mut self, pid: u32) -> Result<()>;
    /// The number of the display that the scheduler forwards, and its authority file.
    fn x11(&mut self) -> Result<Option<(i32, Option<String>)>>;
    /// The job's own namespaces, each with its `CLONE_NEW*` flag, in the order for entering them.
    fn namespaces(&mut self) -> Result<Vec<(i32, OwnedFd)>>;
}

impl Supervisor {
    /// Fails with `NotFound` where that very process no longer listens, and with `WouldBlock`
    /// where an answer takes longer than `patience`.
    pub fn connect(&self, patience: Duration) -> Result<Box<dyn Adopter>> {
        match self {
            Self::Slurm(address) => Ok(Box::new(address.connect(patience)?)),
        }
    }
}
