//! The ways in which a node can be protected.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// A setuid helper under sshd's ForceCommand adopts each shell and command
    ForceCommand,
    /// A PAM module adopts the whole connection; nothing is setuid
    Pam,
    /// Only log what would happen
    Audit,
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::ForceCommand => "force-command",
            Self::Pam => "pam",
            Self::Audit => "audit",
        })
    }
}
