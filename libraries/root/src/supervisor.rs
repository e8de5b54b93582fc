//! A job's supervisor is what adopts logins, and ends them with the job.

use std::io::Result;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::adopter::Adopter;

/// A case for each scheduler. A record tells them apart by their fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Supervisor {
    Slurm(crate::slurm::Address),
    Pbs(crate::pbs::Run),
}

impl Supervisor {
    /// Fails with `NotFound` where that very process no longer listens, and with `WouldBlock`
    /// where an answer takes longer than `patience`.
    pub fn connect(&self, patience: Duration) -> Result<Box<dyn Adopter>> {
        match self {
            Self::Slurm(address) => Ok(Box::new(address.connect(patience)?)),
            Self::Pbs(run) => Ok(Box::new(run.connect()?)),
        }
    }
}
